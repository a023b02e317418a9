//! The QEMU process: starting it with the plugin and the stub, and making sure that it ends.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Child, Command, Stdio};
use std::time::{Duration, Instant};

use etmdb_core::{Signal, StopReason};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::personality::{self, Persona};
use nix::sys::prctl;
use nix::sys::signal::{self, SigHandler};
use nix::unistd::{Pid, getppid};

use super::channel::{PluginChannel, SharedMemory};
use super::link::Link;
use super::program::Program;
use super::qemu_choice;
use super::start_error::EmulatorStartError;
use super::stub::Stub;
use super::system_registers::SystemRegisters;
use super::target::Target;
use crate::inherited::ignored_signals;
use crate::states::WriteTracker;

const STARTUP_LIMIT: Duration = Duration::from_secs(60);
/// The name given for the stub's socket. The plugin sees to it that the stub binds no socket, but QEMU still removes
/// the name. No file can have this one.
const STUB_SOCKET: &str = "/proc/self/etmdb-stub";

/// A running QEMU, which is killed when this is dropped.
pub struct Qemu {
    child: Child,
    pub system_registers: SystemRegisters,
    pub write_tracker: Option<WriteTracker>,
}

impl Qemu {
    pub fn command(target: &Target) -> Command {
        Command::new(qemu_choice::choose(target))
    }

    /// Starts QEMU, and leaves `program` stopped before its first instruction. QEMU dies with the thread that calls
    /// this.
    pub fn start(
        mut command: Command,
        program: &Program,
        argv0: &OsStr,
        args: &[OsString],
        stdio_is_protocol: bool,
    ) -> Result<(Self, Stub, PluginChannel), EmulatorStartError> {
        let executable = command.get_program().to_owned();
        let version = qemu_choice::check_version(&executable, program.target)?;

        // QEMU opens these through our /proc entry. They need no executable directory, and the program inherits none.
        let mut plugin = File::from(memfd_create("etmdb-plugin", MFdFlags::MFD_CLOEXEC)?);
        plugin.write_all(version.plugin()).map_err(EmulatorStartError::NoRoomForFiles)?;
        let memory = File::from(memfd_create("etmdb-channel", MFdFlags::MFD_CLOEXEC)?);
        let shared = SharedMemory::new(&memory).map_err(EmulatorStartError::NoRoomForFiles)?;
        let [plugin_path, memory_path] =
            [&plugin, &memory].map(|f| format!("/proc/{}/fd/{}", process::id(), f.as_raw_fd()));
        let channel = PluginChannel::new(shared.clone());
        let link = Link::new(shared, memory);

        if env::var_os("QEMU_CPU").is_none() {
            command.args(["-cpu", program.target.default_cpu]);
        }
        let is_32_bit = program.target.architecture.is_aarch32();
        let system_registers = if is_32_bit { SystemRegisters::default() } else { SystemRegisters::probe(&command) };
        command.arg("-plugin").arg(format!("{plugin_path},channel={memory_path}"));
        command.arg("-g").arg(STUB_SOCKET).arg("-L").arg(&program.sysroot);
        command.arg("-0").arg(argv0).arg(&program.image.path).args(args);
        if stdio_is_protocol {
            command.stdin(Stdio::null()).stdout(io::stderr());
        }
        prepare_child(&mut command);

        let child = command.spawn().map_err(|cause| EmulatorStartError::CannotRun(executable.clone(), cause))?;
        let mut qemu = Self { child, system_registers, write_tracker: None };
        let start = Instant::now();
        while !link.is_connected() {
            if qemu.child.try_wait()?.is_some() || start.elapsed() > STARTUP_LIMIT {
                return Err(qemu_choice::explain_failed_start(&executable, version, program.target));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        qemu.write_tracker = link.userfaultfd().and_then(|descriptor| WriteTracker::adopt(qemu.id(), descriptor));
        let stub = Stub::new(link).map_err(|cause| EmulatorStartError::CannotControl(executable, cause))?;
        Ok((qemu, stub, channel))
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Returns how it ended, if it has.
    pub fn status(&mut self) -> io::Result<Option<StopReason>> {
        Ok(self.child.try_wait()?.map(|status| match status.signal() {
            Some(signal) => StopReason::Killed(Signal(signal)),
            None => StopReason::Exited(status.code().unwrap_or(0) as u8),
        }))
    }

    pub fn interrupt(&mut self) -> io::Result<()> {
        if self.child.try_wait()?.is_none() {
            signal::kill(Pid::from_raw(self.id() as i32), signal::SIGINT)?;
        }
        Ok(())
    }

    pub fn kill(&mut self) -> io::Result<()> {
        self.child.kill()?;
        self.child.wait()?;
        Ok(())
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        self.kill().ok();
    }
}

#[allow(unsafe_code)]
fn prepare_child(command: &mut Command) {
    let us = Pid::this();
    let ignored_signals = ignored_signals();
    let prepare = move || {
        prctl::set_pdeathsig(signal::SIGKILL)?;
        // This gives the same addresses in every run, as debuggers do. A container may forbid it.
        personality::get().and_then(|old| personality::set(old | Persona::ADDR_NO_RANDOMIZE)).ok();
        for &ignored in ignored_signals {
            // SAFETY: no handler is installed.
            unsafe { signal::signal(ignored, SigHandler::SigIgn) }?;
        }
        // We may have died before the request was made.
        if getppid() == us { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: the closure makes only async-signal-safe system calls, and does not allocate.
    unsafe { command.pre_exec(prepare) };
}
