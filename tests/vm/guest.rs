//! Boots the virtual board that `tests/board/build` makes, and runs shell commands in it.
//!
//! A command is a directory that both sides see. The host writes `command` there and names the directory on the
//! console; `run-job` answers with `pid`, `output` and `status`.

use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempDir;

/// The guest's end of [`Guest::port`]. A server must listen on `0.0.0.0` to be reached through it.
pub const GUEST_PORT: u16 = 2345;

/// The limit on every wait.
const TIMEOUT: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const BOOT_ATTEMPTS: u32 = 3;

/// A running board. Dropping it kills QEMU.
pub struct Guest {
    qemu: Mutex<Child>,
    _keep_parent_thread: mpsc::Sender<()>,
    port: u16,
    next_job: AtomicU32,
    share: TempDir,
    control: TempDir,
}

impl Guest {
    /// Boots the board that these options of `scripts/board` describe.
    pub fn boot(options: &str) -> Guest {
        for _ in 0..BOOT_ATTEMPTS {
            let guest = Guest::start(options);
            // Another process can take the port before QEMU binds it.
            let booted = guest.wait_until("the guest to boot", String::new, || {
                let port_taken = guest.console().contains("Could not set up host forwarding");
                let ready = guest.control.path().join("ready").exists();
                (ready || port_taken).then_some(ready)
            });
            if booted {
                return guest;
            }
        }
        panic!("QEMU could not bind a free port in {BOOT_ATTEMPTS} attempts");
    }

    fn start(options: &str) -> Guest {
        let checkout = Path::new(env!("CARGO_MANIFEST_DIR"));
        assert!(checkout.join("target/board/plugin.so").exists(), "the board is not built: run scripts/test-vm");

        let share = TempDir::with_prefix("etmdb-share-").unwrap();
        let control = TempDir::with_prefix("etmdb-control-").unwrap();
        let console = File::create(control.path().join("console")).unwrap();
        let port = free_port();

        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig", "KILL", "python3", "-B"])
            .arg(checkout.join("tests/board/host/machine.py"))
            // The kernel's unmapping of itself slows QEMU. A later `kpti=1` brings it back.
            .args(["--append", "kpti=off", "--port", &format!("{port}:{GUEST_PORT}")])
            .args(options.split_whitespace())
            .arg("--share")
            .args([share.path(), control.path()])
            .stdin(Stdio::piped())
            .stdout(console.try_clone().unwrap())
            .stderr(console);

        let (qemu, _keep_parent_thread) = spawn_from_own_thread(qemu);
        Guest { qemu: Mutex::new(qemu), _keep_parent_thread, port, next_job: AtomicU32::new(0), share, control }
    }

    /// Returns a host directory that the guest sees as `/share`. Commands start there.
    pub fn share(&self) -> &Path {
        self.share.path()
    }

    /// Returns the host's loopback port that leads to [`GUEST_PORT`]. It accepts connections even when nothing listens
    /// there.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Waits until something in the guest listens on [`GUEST_PORT`].
    pub fn wait_for_listener(&self) {
        self.run(&format!("until netstat -ltn | grep -q :{GUEST_PORT}; do sleep 0.1; done"));
    }

    /// Runs a shell command as root, and returns its exit status and its output on both streams.
    pub fn run(&self, command: &str) -> (i32, String) {
        let job = self.spawn(command);
        (job.wait(), job.output())
    }

    /// Starts a shell command as root, in its own session and with no input.
    pub fn spawn(&self, command: &str) -> Job<'_> {
        let name = self.next_job.fetch_add(1, Ordering::Relaxed).to_string();
        let directory = self.control.path().join(&name);
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("command"), command).unwrap();

        let sent = writeln!(self.qemu().stdin.as_mut().unwrap(), "{name}");
        if let Err(error) = sent {
            self.fail(&format!("cannot start `{command}`: {error}"));
        }
        Job { guest: self, command: command.to_owned(), directory }
    }

    /// Returns what the kernel and QEMU have printed.
    pub fn console(&self) -> String {
        read_text(&self.control.path().join("console"))
    }

    fn qemu(&self) -> MutexGuard<'_, Child> {
        self.qemu.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_until<T>(&self, what: &str, details: impl Fn() -> String, poll: impl Fn() -> Option<T>) -> T {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let exit = self.qemu().try_wait().unwrap();
            if let Some(result) = poll() {
                return result;
            }
            if let Some(status) = exit {
                self.fail(&format!("QEMU ended ({status}) while waiting for {what}\n{}", details()));
            }
            if Instant::now() > deadline {
                self.fail(&format!("waited {TIMEOUT:?} for {what}\n{}", details()));
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    fn fail(&self, message: &str) -> ! {
        panic!("{message}\n--- console ---\n{}", self.console());
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let mut qemu = self.qemu();
        // These fail only if QEMU is already gone.
        let _ = qemu.kill();
        let _ = qemu.wait();
    }
}

/// A command in the guest. It runs on when this is dropped.
pub struct Job<'a> {
    guest: &'a Guest,
    command: String,
    directory: PathBuf,
}

impl Job<'_> {
    /// Returns the shell's process ID in the guest. A single command, or one after `exec`, takes that process over.
    pub fn pid(&self) -> i32 {
        self.wait_until("to start", || self.number("pid"))
    }

    /// Returns standard output and standard error so far.
    pub fn output(&self) -> String {
        read_text(&self.directory.join("output"))
    }

    /// Returns the output so far, once it contains `text`. Panics if the command ends without printing it.
    pub fn wait_for_output(&self, text: &str) -> String {
        self.wait_until(&format!("to print {text:?}"), || {
            let status = self.number("status");
            let output = self.output();
            if output.contains(text) {
                return Some(output);
            }
            let (command, status) = (&self.command, status?);
            self.guest.fail(&format!("`{command}` ended ({status}) without printing {text:?}\n{}", self.details()))
        })
    }

    /// Returns the exit status, or 128 plus the number of the fatal signal.
    pub fn wait(&self) -> i32 {
        self.wait_until("to end", || self.number("status"))
    }

    fn wait_until<T>(&self, event: &str, poll: impl Fn() -> Option<T>) -> T {
        self.guest.wait_until(&format!("`{}` {event}", self.command), || self.details(), poll)
    }

    fn details(&self) -> String {
        format!("--- output ---\n{}", self.output())
    }

    /// Returns the number in one of the job's files, once its line is complete.
    fn number(&self, file: &str) -> Option<i32> {
        read_text(&self.directory.join(file)).strip_suffix('\n')?.parse().ok()
    }
}

/// Spawns QEMU from a thread of its own. The parent-death signal comes when the spawning *thread* ends, so that thread
/// lasts as long as the sender.
fn spawn_from_own_thread(mut command: Command) -> (Child, mpsc::Sender<()>) {
    let (send_child, child) = mpsc::channel();
    let (keep_thread, released) = mpsc::channel();
    thread::spawn(move || {
        send_child.send(command.spawn()).unwrap();
        let _ = released.recv();
    });
    (child.recv().unwrap().expect("cannot run setpriv"), keep_thread)
}

/// Returns a loopback port that nothing is using at this moment.
pub fn free_port() -> u16 {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port()
}

/// Returns a file's text. A file that the guest has not yet created reads as empty.
fn read_text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
