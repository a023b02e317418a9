//! What each real program is given to do. Its scripts are in tests/programs/real.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};

use super::clients::{self, Client};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/programs/real");

/// A command that runs in a directory of its own.
pub struct Workload {
    /// The program's file name, in one of the sysroot's directories of programs.
    program: &'static str,
    pub arguments: Vec<String>,
    /// The status with which it exits when it has done its work.
    pub status: u8,
    /// The client of a server. The server is sent SIGTERM once that has finished.
    pub client: Option<Client>,
    /// The port on which a server listens. Its client connects to the same port on loopback.
    pub port: u16,
}

impl Workload {
    /// Returns the workload of this name, and writes its input into `directory`. At 100 `percent` it takes about 200
    /// million instructions. A server listens on `address`.
    pub fn new(name: &str, percent: usize, directory: &Path, address: Ipv4Addr) -> Self {
        let scaled = |size: usize| size * percent / 100;
        let size = |size| scaled(size).to_string();
        let file = |name: &'static str, contents: String| {
            fs::write(directory.join(name), contents).unwrap();
            name
        };
        let script = |name| file(name, fs::read_to_string(format!("{SCRIPTS}/{name}")).unwrap());
        let text = |lines| file("text", prose(scaled(lines)));
        match name {
            "jq" => Self::of("jq", &["-n", "--argjson", "size", &size(1100), "-f", script("orders.jq")]),
            "python3" => Self::of("python3", &["-B", "-S", script("orbits.py"), &size(6000)]),
            "bash" => Self::of("bash", &[script("primes.bash"), &size(400)]),
            "perl" => Self::of("perl", &[script("words.pl"), text(1300)]),
            "gawk" => Self::of("gawk", &["-f", script("columns.awk"), text(6500)]),
            "sqlite3" => {
                let set_size = format!(".parameter set @size {}", size(9000));
                Self::of("sqlite3", &["-bail", "ledger.db", &set_size, &format!(".read '{}'", script("ledger.sql"))])
            }
            "git" => {
                let (old, new) = (text(10_000), file("new", prose(scaled(10_000)).replace(" ka", " qua")));
                let arguments = ["diff", "--no-index", "--histogram", "--word-diff", "--stat", "--patch", old, new];
                Self { status: 1, ..Self::of("git", &arguments) }
            }
            "xz" => Self::of("xz", &["-2", "--threads=3", "--block-size=16KiB", "--stdout", text(10_000)]),
            "redis" => {
                let (port, rounds) = (free_port(), scaled(1500));
                let settings = format!(
                    "bind {address}\nport {port}\nprotected-mode no\nsave 3600 1\nignore-warnings ARM64-COW-BUG\n"
                );
                let client: Client = Box::new(move || clients::use_redis(port, rounds));
                Self { client: Some(client), port, ..Self::of("redis-server", &[file("redis.conf", settings)]) }
            }
            "lighttpd" => {
                let (port, rounds, page) = (free_port(), scaled(8000), prose(40));
                file("page.txt", page.clone());
                let settings = format!(
                    "server.bind = \"{address}\"\nserver.port = {port}\nserver.document-root = var.CWD\n\
                     server.upload-dirs = (var.CWD)\nserver.modules = (\"mod_accesslog\")\n\
                     accesslog.filename = var.CWD + \"/access.log\"\n"
                );
                let client: Client = Box::new(move || clients::fetch_pages(port, rounds, &page));
                Self {
                    client: Some(client),
                    port,
                    ..Self::of("lighttpd", &["-D", "-f", file("lighttpd.conf", settings)])
                }
            }
            "queue" => Self::of("queue-program", &[&size(60_000)]),
            "ring" => Self::of("ring-program", &[&size(60_000)]),
            "go" => Self::of("go-program", &[text(20_000)]),
            "rust" => Self::of("rust-program", &[text(16_000)]),
            "musl" => Self::of("musl-program", &[text(20_000)]),
            _ => panic!("there is no workload for {name}"),
        }
    }

    fn of(program: &'static str, arguments: &[&str]) -> Self {
        Self {
            program,
            arguments: arguments.iter().map(ToString::to_string).collect(),
            status: 0,
            client: None,
            port: 0,
        }
    }

    /// Returns the program's path.
    pub fn program(&self, sysroot: &Path) -> PathBuf {
        let paths = ["usr/bin", "usr/sbin", "usr/local/bin", "bin"].map(|bin| sysroot.join(bin).join(self.program));
        paths.into_iter().find(|path| path.exists()).expect("the program is not in the sysroot")
    }
}

fn free_port() -> u16 {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port()
}

/// Returns numbered lines of made-up words, the same each time.
fn prose(lines: usize) -> String {
    const SYLLABLES: [&str; 12] = ["ka", "mor", "ti", "len", "su", "bra", "ne", "vol", "di", "ash", "po", "rek"];
    let mut state = 1_u32;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 16) as usize % limit
    };
    let mut text = String::new();
    for line in 1..=lines {
        text += &line.to_string();
        for _ in 0..4 + below(6) {
            text.push(' ');
            for _ in 0..=below(3) {
                text += SYLLABLES[below(SYLLABLES.len())];
            }
        }
        text.push('\n');
    }
    text
}
