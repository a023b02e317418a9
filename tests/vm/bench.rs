//! What the tests share: guests that are booted once, test programs, and a server with GDB connected to it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, Permissions};
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::{LazyLock, Mutex, Once};
use std::thread;

use tempfile::TempDir;

use crate::guest::{GUEST_PORT, Guest, Job};
use crate::support::gdb::Gdb;
use crate::support::{assert_in_order, quoted, succeed};

pub const PARANOID: &str = "/proc/sys/kernel/perf_event_paranoid";

pub const END_OF_HISTORY: &str = "No more reverse-execution history";

/// The name, source and compiler flags of each program that an arm64 guest has in `/tmp` and `/share`.
const PROGRAMS: &[(&str, &str, &str)] = &[
    ("journey", "journey.c", "-O1 -static -nostdlib -DROUNDS=1"),
    ("long-journey", "journey.c", "-O1 -static -nostdlib -DROUNDS=1 -DDETOURS=3400"),
    ("mid-journey", "journey.c", "-O1 -static -nostdlib -DROUNDS=1 -DDETOURS=1600"),
    ("features", "features.c", "-pie -fPIE -mno-outline-atomics"),
    ("features-static", "features.c", "-static -mbranch-protection=pac-ret+leaf"),
    ("notes", "notes.c", "-O1 -static"),
    ("calm", "calm.c", "-O1 -static"),
    ("crew", "crew.c", "-O1 -static"),
    ("churn", "churn.c", "-O1 -static -fno-toplevel-reorder -Wl,--section-start=path=0x10000000"),
    ("neighbour", "churn.c", "-O1 -static -Wl,--section-start=path=0x20000000"),
    ("family", "family.c", "-static"),
    ("successor", "successor.c", "-static"),
    ("successor-pie", "successor.c", "-pie -fPIE"),
    ("ticks", "../../programs/emulator/ticks.c", "-static"),
    ("mishaps", "../../programs/mishaps.c", "-pie -fPIE"),
    ("questions", "../../programs/values/questions.c", "-O0 -static -w"),
    ("exceptions", "exceptions.c", "-O1 -static"),
    ("hardship", "hardship.c", "-O1 -static"),
    ("hypervisor", "hypervisor.c", "-O1 -static"),
    ("survivor", "survivor.c", "-static"),
    ("plugin.so", "plugin.c", "-shared -fPIC"),
];

/// The guests that no test is using, each with its options. The last was used most recently.
static IDLE: Mutex<Vec<(String, Guest)>> = Mutex::new(Vec::new());
/// The limit on idle guests, each of which holds a few hundred megabytes.
const MOST_IDLE: usize = 7;
/// The options of the boards that tests all through the suite take. Any other idle guest is stopped before these.
const COMMON_BOARDS: [&str; 4] = ["", "--topology per-core", "--topology trbe", "--topology clusters"];

/// A guest for one test at a time. Dropping it undoes the test's settings, and leaves the guest for another test.
pub struct Bench {
    options: String,
    guest: Option<Guest>,
    /// The shell commands that undo the test's changes, oldest change first.
    undo: RefCell<Vec<String>>,
}

impl Bench {
    /// Takes a board with two CPUs that share an ETF and an ETR.
    pub fn take() -> Self {
        Self::take_with("")
    }

    /// Takes an idle board that has these options of `scripts/board`, or boots one.
    pub fn take_with(options: &str) -> Self {
        let guest = take_idle(options).unwrap_or_else(|| boot(options));
        Self { options: options.into(), guest: Some(guest), undo: RefCell::default() }
    }

    /// Runs a shell command in `/tmp`.
    pub fn shell(&self, command: &str) -> (i32, String) {
        self.run(&format!("cd /tmp && {command}"))
    }

    /// Runs a shell command in `/tmp` that must succeed, and returns its output.
    #[track_caller]
    pub fn succeed(&self, command: &str) -> String {
        let (status, output) = self.shell(command);
        assert_eq!(status, 0, "`{command}` failed:\n{output}");
        output
    }

    /// Runs a shell command in `/tmp` that must exit with 1, and give these reasons in this order.
    #[track_caller]
    pub fn assert_refused(&self, command: &str, reasons: &[&str]) {
        let (status, output) = self.shell(command);
        assert_eq!(status, 1, "{output}");
        assert_in_order(&output, reasons);
    }

    pub fn start(&self, command: &str) -> Job<'_> {
        self.spawn(&format!("cd /tmp && {command}"))
    }

    /// Starts a command that runs a `journey`, and waits until that reads from `gate`. Its addresses are steplog's.
    pub fn start_at_gate(&self, command: &str) -> Job<'_> {
        self.succeed("rm -f gate && mkfifo gate");
        let job = self.start(&format!("exec linux64 -R {command} <>gate"));
        let process = format!("/proc/{}", job.pid());
        self.succeed(&format!(
            "until grep -q journey {process}/comm && grep -q '^63 0x0 ' {process}/syscall; do :; done"
        ));
        job
    }

    /// Writes a file of `/proc` or `/sys`, which gets its old value back when the test ends.
    #[track_caller]
    pub fn set(&self, file: &str, value: impl Display) {
        let old = self.succeed(&format!("cat {file} && echo {value} >{file}"));
        self.undo_with(format!("echo {} >{file}", old.trim()));
    }

    /// Gives the tracers and sinks these habits and no others, until the test ends.
    #[track_caller]
    pub fn habits(&self, habits: &str) {
        self.succeed(&format!("habits {habits}"));
        self.undo_with("habits".into());
    }

    /// Returns how many overflows and faults the board has had since it was given its habits.
    pub fn losses(&self) -> usize {
        self.succeed("habits --losses").trim().parse().unwrap()
    }

    /// Unloads these kernel modules, until the test ends.
    #[track_caller]
    pub fn unload(&self, modules: &str) {
        // The kernel lets go of a closed event's devices a moment later.
        self.succeed(&format!("for module in {modules}; do until rmmod $module; do sleep 0.1; done; done"));
        self.undo_with("load-drivers".into());
    }

    fn undo_with(&self, command: String) {
        let mut undo = self.undo.borrow_mut();
        if !undo.contains(&command) {
            undo.push(command);
        }
    }

    /// Starts `etmdb SUBCOMMAND ARGUMENTS` and waits until it listens.
    pub fn serve(&self, subcommand: &str, arguments: &str) -> Job<'_> {
        let server = self.start(&format!("exec etmdb {subcommand} --listen 0.0.0.0:{GUEST_PORT} {arguments}"));
        server.wait_for_output("Listening on");
        server
    }

    /// Connects a GDB that has no file argument but has the record commands.
    #[track_caller]
    pub fn connect(&self) -> Gdb {
        let mut gdb = Gdb::connect(self.port());
        gdb.load_script();
        gdb
    }

    /// Starts `etmdb run ARGUMENTS` and connects to it.
    #[track_caller]
    pub fn debug(&self, arguments: &str) -> Session<'_> {
        self.session(self.serve("run", arguments))
    }

    /// Connects to a server that is to end with this connection.
    #[track_caller]
    pub fn session<'a>(&self, server: Job<'a>) -> Session<'a> {
        server.wait_for_output("Listening on");
        Session { gdb: self.connect(), server }
    }

    /// Returns the address of each instruction that a command executes, by single-stepping. That is slow, so it is
    /// done once for each kernel. Kernels differ in the address of the vDSO.
    pub fn step_log(&self, command: &str) -> Vec<u64> {
        static LOGS: Mutex<BTreeMap<(String, String), Vec<u64>>> = Mutex::new(BTreeMap::new());

        let kernel = self.options.split(' ').skip_while(|&word| word != "--kernel").nth(1).unwrap_or_default();
        let key = (kernel.to_owned(), command.to_owned());
        if let Some(log) = LOGS.lock().unwrap().get(&key) {
            return log.clone();
        }
        let (_, output) = self.shell(&format!("steplog --skip-emulated steps {command}; mv steps /share"));
        let log = fs::read_to_string(self.share().join("steps")).expect(&output);
        let log = Vec::from_iter(log.lines().map(|line| u64::from_str_radix(line, 16).unwrap()));
        LOGS.lock().unwrap().insert(key, log.clone());
        log
    }

    /// Returns the CPUs on which each thread of a process may run, a line to a thread.
    pub fn affinities(&self, pid: impl Display) -> String {
        self.succeed(&format!("cat /proc/{pid}/task/*/status | sed -n 's/^Cpus_allowed_list:.//p'"))
    }
}

impl Deref for Bench {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        self.guest.as_ref().unwrap()
    }
}

impl Drop for Bench {
    /// Gives the guest back. A test that failed may have left a server on the port, so its guest is not used again.
    fn drop(&mut self) {
        if thread::panicking() {
            return;
        }
        for command in self.undo.take().iter().rev() {
            self.succeed(command);
        }
        let mut idle = IDLE.lock().unwrap();
        idle.push((self.options.clone(), self.guest.take().unwrap()));
        if idle.len() > MOST_IDLE {
            let oldest_rare = idle.iter().position(|(options, _)| !COMMON_BOARDS.contains(&options.as_str()));
            idle.remove(oldest_rare.unwrap_or(0));
        }
    }
}

/// A GDB, and the server that only it uses. When this is dropped, GDB quits and the server must exit with 0.
pub struct Session<'a> {
    pub gdb: Gdb,
    pub server: Job<'a>,
}

impl Session<'_> {
    /// Ends the session now, which frees the guest's port for another.
    pub fn end(self) {
        drop(self);
    }
}

impl Deref for Session<'_> {
    type Target = Gdb;

    fn deref(&self) -> &Gdb {
        &self.gdb
    }
}

impl DerefMut for Session<'_> {
    fn deref_mut(&mut self) -> &mut Gdb {
        &mut self.gdb
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            println!("--- server ---\n{}", self.server.output());
        } else {
            self.gdb.quit();
            assert_eq!(self.server.wait(), 0, "{}", self.server.output());
        }
    }
}

/// Connects a GDB through a pipe to `etmdb ARGUMENTS --stdio FILE` on the host.
#[track_caller]
pub fn debug_on_host(arguments: &str, file: &Path) -> Gdb {
    let mut gdb = Gdb::start();
    gdb.run(&format!("target remote | {} {arguments} --stdio {}", quoted(env!("CARGO_BIN_EXE_etmdb")), quoted(file)));
    gdb
}

/// Repeats a run until it gives a result. This is for what only the drivers' races or the scheduler can bring about.
/// The run asserts all that must hold every time, and returns `None` if chance did not give it the case that it is for.
#[track_caller]
pub fn provoke<T>(case: &str, mut run: impl FnMut() -> Option<T>) -> T {
    const ATTEMPTS: usize = 8;
    (0..ATTEMPTS).find_map(|_| run()).unwrap_or_else(|| panic!("none of {ATTEMPTS} runs had {case}"))
}

/// Returns a command that ends once the main thread of a process has slept or stopped ten more times.
pub fn await_progress(pid: impl Display) -> String {
    let sleeps = format!("$(sed -n 's/^voluntary_ctxt_switches:.//p' /proc/{pid}/status)");
    format!("goal=$(({sleeps} + 10)); until [ {sleeps} -ge $goal ]; do :; done")
}

/// Returns a command that runs `command` as a user with no privileges, who may lock only what perf itself allows.
pub fn unprivileged(command: &str) -> String {
    format!("echo user:x:1000:1000::/tmp:/bin/sh >/etc/passwd && ulimit -l 0 && exec su user -c '{command}'")
}

/// Returns a command for a compiler that runs in `tests/vm/programs`, so that GDB names the sources without the path of
/// the checkout.
pub fn compiler(name: &str) -> Command {
    let mut compiler = Command::new(name);
    compiler.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/vm/programs"));
    compiler
}

fn take_idle(options: &str) -> Option<Guest> {
    static AT_EXIT: Once = Once::new();
    extern "C" fn shut_down() {
        IDLE.lock().unwrap().clear();
    }
    #[allow(unsafe_code)]
    // SAFETY: `shut_down` may run at any time. Nothing else would drop a static's guests and their directories.
    AT_EXIT.call_once(|| assert_eq!(unsafe { libc::atexit(shut_down) }, 0));

    let mut idle = IDLE.lock().unwrap();
    let index = idle.iter().position(|(kind, _)| kind == options)?;
    Some(idle.remove(index).1)
}

fn boot(options: &str) -> Guest {
    static BINARIES: LazyLock<Vec<(&str, Vec<u8>)>> = LazyLock::new(compile_programs);

    let guest = Guest::boot(options);
    if !options.contains("armv7") {
        for (name, binary) in BINARIES.iter() {
            let path = guest.share().join(name);
            fs::write(&path, binary).unwrap();
            fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
        }
        assert_eq!(guest.run("cp /share/* /tmp"), (0, String::new()));
    }
    guest
}

fn compile_programs() -> Vec<(&'static str, Vec<u8>)> {
    let directory = TempDir::new().unwrap();
    let mut binaries = Vec::new();
    for &(name, source, flags) in PROGRAMS {
        let path = directory.path().join(name);
        let mut gcc = compiler("aarch64-linux-gnu-gcc");
        succeed(gcc.args(["-g", "-Wall", "-Wextra", "-Werror", source]).args(flags.split(' ')).arg("-o").arg(&path));
        binaries.push((name, fs::read(path).unwrap()));
    }
    binaries
}
