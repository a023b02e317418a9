//! The etmdb binary, its servers, and the files that tests give them.

use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

use crate::support;
use crate::support::gdb::Gdb;

pub fn etmdb() -> Command {
    Command::new(env!("CARGO_BIN_EXE_etmdb"))
}

/// Returns the folder of the perf.data files and the core that were made on the test rig.
pub fn samples() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/samples")
}

/// Returns the path of a file of the public traces, which are kept beside the project or where `ETMDB_TEST_DATA` says.
///
/// A test that calls this is marked `#[ignore = "needs the public traces"]`, and `scripts/test` runs it if they are
/// there.
pub fn public_data(name: &str) -> PathBuf {
    let root = std::env::var_os("ETMDB_TEST_DATA")
        .map_or(Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared"), PathBuf::from);
    let path = root.join(name);
    path.canonicalize().unwrap_or_else(|error| panic!("{}: {error}. See docs/testing.md.", path.display()))
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < support::TIME_LIMIT);
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// An etmdb server on a free loopback port. It is killed when dropped.
pub struct Server {
    pub child: Child,
    pub port: u16,
    log: NamedTempFile,
}

impl Server {
    /// Starts a server. `subcommand` is `replay`, `run` or `attach`. `configure` adds the other arguments.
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

    /// Returns all that the server and its program have printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap()).into_owned()
    }

    /// Connects a GDB that has no file argument and no script.
    pub fn connect(&self) -> Gdb {
        Gdb::connect(self.port)
    }

    /// Connects a GDB that takes the server with it when it is dropped.
    pub fn debug(self) -> Session {
        Session { gdb: self.connect(), server: self }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A GDB, and the server that only it uses.
pub struct Session {
    // This field is first, so that GDB quits while the server is still there.
    gdb: Gdb,
    pub server: Server,
}

impl Deref for Session {
    type Target = Gdb;

    fn deref(&self) -> &Gdb {
        &self.gdb
    }
}

impl DerefMut for Session {
    fn deref_mut(&mut self) -> &mut Gdb {
        &mut self.gdb
    }
}
