//! What the tests of etmdb share: guests that are booted once, test programs, and a server with GDB connected to it.

use std::fs;
use std::ops::Deref;
use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, Once};

use crate::guest::{Cpu, GUEST_PORT, Guest, Job};
use crate::support::{self, gdb};

/// The guests that no test is using.
static IDLE: Mutex<Vec<Guest>> = Mutex::new(Vec::new());

/// A guest with the test programs in `/tmp`, for one test at a time.
pub struct Bench {
    guest: Option<Guest>,
    shared: bool,
}

impl Bench {
    pub fn take() -> Self {
        static AT_EXIT: Once = Once::new();
        extern "C" fn shut_down() {
            IDLE.lock().unwrap().clear();
        }
        #[allow(unsafe_code)]
        // SAFETY: `shut_down` may run at any time. Nothing else would drop a static's guests and their directories.
        AT_EXIT.call_once(|| assert_eq!(unsafe { libc::atexit(shut_down) }, 0));

        let idle = IDLE.lock().unwrap().pop();
        idle.map_or_else(|| Self::boot(Cpu::CortexA57), |guest| Self { guest: Some(guest), shared: true })
    }

    pub fn boot(cpu: Cpu) -> Self {
        let guest = Guest::boot_with(cpu);
        install_programs(&guest);
        Self { guest: Some(guest), shared: matches!(cpu, Cpu::CortexA57) }
    }

    /// Runs a shell command in `/tmp`.
    pub fn shell(&self, command: &str) -> (i32, String) {
        self.run(&format!("cd /tmp && {command}"))
    }

    pub fn start(&self, command: &str) -> Job<'_> {
        self.spawn(&format!("cd /tmp && {command}"))
    }

    /// Loads fakecs afresh with these parameters. A test must end with none.
    pub fn rewire(&self, parameters: &str) {
        // The kernel lets go of a closed event's devices a moment later.
        let reload = format!("until rmmod fakecs 2>/dev/null; do :; done; insmod /lib/modules/fakecs.ko {parameters}");
        assert_eq!(self.run(&reload), (0, String::new()));
    }

    /// Starts `etmdb SUBCOMMAND ARGUMENTS` and waits until it listens.
    pub fn serve(&self, subcommand: &str, arguments: &str) -> Job<'_> {
        let server = self.start(&format!("exec etmdb {subcommand} --listen 0.0.0.0:{GUEST_PORT} {arguments}"));
        server.wait_for_output("Listening on");
        server
    }

    /// Connects GDB, with no file argument but with the record commands, and returns what it prints.
    pub fn gdb(&self, commands: &[&str]) -> String {
        gdb::session(self.port(), &[&[gdb::LOAD_SCRIPT], commands].concat())
    }

    /// A whole session with `etmdb run ARGUMENTS`.
    pub fn debug(&self, arguments: &str, commands: &[&str]) -> String {
        let server = self.serve("run", arguments);
        let transcript = self.gdb(commands);
        assert_eq!(server.wait(), 0, "{}\n{transcript}", server.output());
        transcript
    }

    /// The address of each instruction that a command executes, by single-stepping.
    pub fn step_log(&self, command: &str) -> Vec<u64> {
        let (_, output) = self.shell(&format!("steplog --skip-emulated steps {command}; mv steps /share"));
        let log = fs::read_to_string(self.share().join("steps")).expect(&output);
        log.lines().map(|line| u64::from_str_radix(line, 16).unwrap()).collect()
    }
}

impl Deref for Bench {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        self.guest.as_ref().unwrap()
    }
}

impl Drop for Bench {
    /// A test that failed may have left a server on the port, so its guest is not used again.
    fn drop(&mut self) {
        if self.shared && !std::thread::panicking() {
            IDLE.lock().unwrap().extend(self.guest.take());
        }
    }
}

fn install_programs(guest: &Guest) {
    let bare = "-O1 -static -nostdlib";
    for (name, source, flags) in [
        ("journey", "journey.c", format!("{bare} -DROUNDS=1")),
        ("long-journey", "journey.c", format!("{bare} -DROUNDS=150")),
        ("features", "features.c", "-pie -fPIE -mno-outline-atomics".into()),
        ("features-static", "features.c", "-static -mbranch-protection=pac-ret+leaf".into()),
        ("crew", "crew.c", "-O1 -static".into()),
        ("family", "family.c", "-static".into()),
        ("successor", "successor.c", "-static".into()),
        ("successor-pie", "successor.c", "-pie -fPIE".into()),
        ("ticks", "../../programs/emulator/ticks.c", "-static".into()),
        ("hardship", "hardship.c", "-O1 -static".into()),
        ("plugin.so", "plugin.c", "-shared -fPIC".into()),
    ] {
        let mut gcc = Command::new("aarch64-linux-gnu-gcc");
        gcc.args(["-g", "-Wall", "-Wextra", "-Werror"]).args(flags.split(' ')).arg("-o").arg(guest.share().join(name));
        support::succeed(gcc.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/vm/programs").join(source)));
    }
    assert_eq!(guest.run("cp /share/* /tmp && chmod 1777 /tmp"), (0, String::new()));
}
