//! `-v`: what etmdb is doing, on standard error.

use std::io::Write;
use std::time::Instant;

use log::LevelFilter;

use crate::report::Plain;

/// Starts to log. A verbosity of 1 logs each stage, and 2 each packet to and from GDB as well.
pub fn start(verbosity: u8) {
    let level = match verbosity {
        0 => return,
        1 => LevelFilter::Info,
        _ => LevelFilter::Debug,
    };
    let start = Instant::now();
    env_logger::Builder::new()
        .filter_module("etmdb", level)
        .filter_module("gdbstub_target", level)
        .format(move |out, record| {
            writeln!(out, "etmdb [{:8.3}] {}", start.elapsed().as_secs_f64(), Plain(record.args()))
        })
        .init();
    log::info!("version {} for {}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
}
