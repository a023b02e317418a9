//! The etmdb binary, its servers, and the things that a test may find missing.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

use crate::support::{self, gdb};

pub fn etmdb() -> Command {
    Command::new(env!("CARGO_BIN_EXE_etmdb"))
}

/// Ends the test as skipped unless each of the `Option`s is `Some`, or gives the value of a single one.
macro_rules! need {
    ($found:expr) => {
        match $found {
            Some(value) => value,
            None => return,
        }
    };
    ($($found:expr),+) => {
        $(need!($found);)+
    };
}
pub(crate) use need;

/// Reports the test as skipped, or fails it in CI.
fn missing<T>(reason: &str) -> Option<T> {
    assert!(std::env::var_os("CI").is_none(), "{reason}");
    report(&format!("SKIPPED {}: {reason}", std::thread::current().name().unwrap_or("a test")));
    None
}

/// Prints a line that is seen even if the test passes, as one from `eprintln!` is not.
pub fn report(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// A file of the public test data, which is kept beside the project or where `ETMDB_TEST_DATA` says.
pub fn shared(name: &str) -> Option<PathBuf> {
    let root = std::env::var_os("ETMDB_TEST_DATA")
        .map_or(Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared"), PathBuf::from);
    root.join(name).canonicalize().ok().or_else(|| missing(&format!("{} is missing", root.join(name).display())))
}

pub fn tool(name: &str) -> Option<()> {
    let on_path = std::env::split_paths(&std::env::var_os("PATH")?).any(|directory| directory.join(name).is_file());
    if on_path { Some(()) } else { missing(&format!("{name} is not installed; scripts/test installs it")) }
}

pub fn have_gdb() -> Option<()> {
    tool(&gdb::program())
}

/// An etmdb server on a free loopback port. It is killed when dropped.
pub struct Server {
    pub child: Child,
    pub port: u16,
    log: NamedTempFile,
}

impl Server {
    /// `subcommand` is `replay`, `run` or `attach`. `configure` adds the other arguments.
    pub fn start(subcommand: &str, configure: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let output = || std::fs::OpenOptions::new().append(true).open(log.path()).unwrap();
        let mut command = etmdb();
        command.args([subcommand, "--listen", ":0"]).stdin(Stdio::null()).stdout(output()).stderr(output());
        let mut server = Self { child: configure(&mut command).spawn().unwrap(), port: 0, log };
        let start = Instant::now();
        loop {
            let log = server.log();
            if let Some((port, _)) =
                log.split_once("Listening on 127.0.0.1:").and_then(|(_, rest)| rest.split_once('\n'))
            {
                server.port = port.parse().unwrap();
                return server;
            }
            let is_alive = server.child.try_wait().unwrap().is_none();
            assert!(is_alive && start.elapsed() < support::TIME_LIMIT, "the server did not start:\n{}", server.log());
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn replay(input: &Path) -> Self {
        Self::start("replay", |command| command.arg(input))
    }

    /// All that it and its program have printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap()).into_owned()
    }

    pub fn gdb(&self, commands: &[&str]) -> String {
        gdb::session(self.port, commands)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
