//! A library that is mapped out of an APK.

use std::fs;
use std::process::Command;

use crate::bench::{Bench, compiler, debug_on_host};
use crate::support::succeed;

/// Stores `draw.so` so that it begins on the second page.
const STORE: &str = "import zipfile
entry = zipfile.ZipInfo('draw.so')
entry.extra = bytes(4096 - 30 - 7)
with zipfile.ZipFile('base.apk', 'w') as apk:
    apk.writestr(entry, open('draw.so', 'rb').read())";

#[test]
fn a_recording_has_its_names_and_lines() {
    let bench = Bench::take();
    let share = bench.share();
    fs::write(share.join("draw.c"), "void draw(void) {}").unwrap();
    let library = ["-g", "-shared", "-nostdlib", "-Wl,--section-start=.text=0x1000", "draw.c", "-o", "draw.so"];
    succeed(compiler("aarch64-linux-gnu-gcc").args(library).current_dir(share));
    succeed(compiler("aarch64-linux-gnu-gcc").args(["-g", "packaged.c", "-o"]).arg(share.join("packaged")));
    succeed(Command::new("python3").args(["-c", STORE]).current_dir(share));
    bench.shell(
        "cp /share/base.apk /share/packaged . && etmdb record -o /share/apk.etmdb ./packaged base.apk 4096 4096",
    );

    let mut gdb = debug_on_host("replay", &share.join("apk.etmdb"));
    gdb.run_all(&["set breakpoint pending on", "break draw", "reverse-continue"]);
    gdb.expect("backtrace", &["draw () at draw.c:1", " in main ("]);
}
