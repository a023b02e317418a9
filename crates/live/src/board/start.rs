//! Getting hold of a process, by starting it or by attaching to it.

use std::ffi::{CString, OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use etmdb_core::ThreadId;
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::{AccessFlags, access, gettid};

use super::guardian::GUARDIAN_NAME;
use super::memory::Memory;
use super::start_error::{BoardStartError, Obstacle};
use super::status::{status_field, status_number};
use super::sys::{self, Restart, WaitStatus};
use super::tracee::Tracee;

const OPTIONS: Options = Options::PTRACE_O_TRACECLONE
    .union(Options::PTRACE_O_TRACEFORK)
    .union(Options::PTRACE_O_TRACEVFORK)
    .union(Options::PTRACE_O_TRACEVFORKDONE)
    .union(Options::PTRACE_O_TRACEEXEC)
    .union(Options::PTRACE_O_TRACESYSGOOD)
    .union(Options::PTRACE_O_TRACEEXIT);

/// Starts a program, which will stop before its first instruction.
pub fn launch(program: &OsStr, args: &[OsString], stdio_is_protocol: bool) -> Result<Tracee, BoardStartError> {
    let cannot_run = |obstacle| BoardStartError::CannotRun(program.into(), obstacle);
    let path = find_program(program).map_err(cannot_run)?;
    check_architecture(&path).map_err(cannot_run)?;
    let arguments = [program].into_iter().chain(args.iter().map(OsString::as_os_str));
    let arguments: Vec<_> = arguments.map(|argument| CString::new(argument.as_bytes())).collect::<Result<_, _>>()?;
    let stdin = stdio_is_protocol.then(|| File::open("/dev/null")).transpose()?;

    // The child waits for us, since only a thread that was seized can be interrupted without a signal.
    let (gate, mut opener) = io::pipe()?;
    let child =
        sys::fork_gated(&CString::new(path.as_os_str().as_bytes())?, &arguments, stdin.as_ref(), (&gate, &opener))?;
    if let Err(cause) = ptrace::seize(sys::pid(child), OPTIONS | Options::PTRACE_O_EXITKILL) {
        let refusal = explain_refusal(child, cause);
        drop(opener);
        sys::wait(Some(child), true)?;
        return Err(cannot_run(refusal));
    }
    opener.write_all(&[0])?;
    loop {
        match sys::wait(Some(child), true)?.map(|(_, status)| status) {
            Some(WaitStatus::Event(libc::PTRACE_EVENT_EXEC)) => break,
            Some(WaitStatus::Exited(errno)) => return Err(cannot_run(explain_exec(Errno::from_raw(errno.into())))),
            Some(WaitStatus::Killed(signal)) => return Err(cannot_run(Obstacle::Killed(signal))),
            Some(WaitStatus::Signal(signal)) => sys::restart(child, Restart::Continue, Some(signal))?,
            _ => sys::restart(child, Restart::Continue, None)?,
        }
    }
    let memory = Memory::open(child).map_err(|cause| cannot_run(cause.into()))?;
    ptrace::interrupt(sys::pid(child))?;
    sys::restart(child, Restart::Continue, None)?;
    Ok(Tracee::new(child, &[child], memory))
}

/// Seizes every thread of a process. They are still running afterwards.
pub fn attach(pid: u32) -> Result<Tracee, BoardStartError> {
    seize_all(ThreadId(pid)).map_err(|obstacle| BoardStartError::CannotAttach(pid, obstacle))
}

pub fn is_thread_of(thread: u32, process: u32) -> bool {
    status_number(ThreadId(thread), "Tgid") == Some(process)
}

fn seize_all(thread: ThreadId) -> Result<Tracee, Obstacle> {
    let process = ThreadId(status_number(thread, "Tgid").ok_or(Obstacle::NoSuchProcess)?);
    ptrace::seize(sys::pid(process), OPTIONS).map_err(|cause| explain_refusal(process, cause))?;
    check_architecture(Path::new(&format!("/proc/{process}/exe")))?;
    let memory = Memory::open(process)?;

    // A thread that is not yet seized can start another, so look until nothing is new.
    let mut threads = vec![process];
    loop {
        let known = threads.len();
        for entry in fs::read_dir(format!("/proc/{process}/task"))? {
            let thread = ThreadId(entry?.file_name().to_string_lossy().parse()?);
            if threads.contains(&thread) {
                continue;
            }
            match ptrace::seize(sys::pid(thread), OPTIONS) {
                Ok(()) => threads.push(thread),
                // A thread that we hold has started it, and will report it.
                Err(_) if status_number(thread, "TracerPid") == Some(gettid().as_raw() as u32) => {}
                Err(_) if has_exited(thread) => {}
                Err(cause) => return Err(explain_refusal(thread, cause)),
            }
        }
        if threads.len() == known {
            return Ok(Tracee::new(process, &threads, memory));
        }
    }
}

/// Looks along PATH as a shell does. `execvp` would hand a program for another machine to the shell as a script.
fn find_program(program: &OsStr) -> Result<PathBuf, Obstacle> {
    if program.as_bytes().contains(&b'/') {
        fs::metadata(program).map_err(|cause| Obstacle::BadFile(Errno::from_raw(cause.raw_os_error().unwrap_or(0))))?;
        return Ok(program.into());
    }
    let directories = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let mut candidates = std::env::split_paths(&directories).map(|directory| directory.join(program));
    candidates
        .find(|path| path.is_file() && access(path, AccessFlags::X_OK).is_ok())
        .ok_or_else(|| Obstacle::NotInPath(program.into()))
}

/// Refuses an ELF file that is not for little-endian Arm. The kernel is the judge of anything else, such as a script.
fn check_architecture(path: &Path) -> Result<(), Obstacle> {
    let mut header = [0; 20];
    if !path.is_file() || File::open(path).and_then(|mut file| file.read_exact(&mut header)).is_err() {
        return Ok(());
    }
    let [0x7f, b'E', b'L', b'F', class, byte_order, .., low, high] = header else { return Ok(()) };
    match (class, byte_order, u16::from_le_bytes([low, high])) {
        (libc::ELFCLASS64, libc::ELFDATA2LSB, libc::EM_AARCH64) if cfg!(target_arch = "arm") => {
            Err(Obstacle::NeedsAArch64Build)
        }
        (libc::ELFCLASS64, libc::ELFDATA2LSB, libc::EM_AARCH64)
        | (libc::ELFCLASS32, libc::ELFDATA2LSB, libc::EM_ARM) => Ok(()),
        _ => Err(Obstacle::NotArm),
    }
}

fn explain_exec(errno: Errno) -> Obstacle {
    match errno {
        Errno::ENOENT => Obstacle::NoInterpreter,
        Errno::ENOEXEC => Obstacle::UnknownFormat,
        other => Obstacle::BadFile(other),
    }
}

/// Works out why the kernel would not let `thread` be seized. It gives `EPERM` for most causes.
fn explain_refusal(thread: ThreadId, cause: Errno) -> Obstacle {
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let us = ThreadId(std::process::id());
    match (cause, status_number(thread, "TracerPid"), yama.trim().parse()) {
        (Errno::ESRCH, ..) => Obstacle::NoSuchProcess,
        (_, Some(tracer @ 1..), _) => Obstacle::AlreadyTraced(debugger_behind(ThreadId(tracer))),
        _ if has_exited(thread) => Obstacle::MainThreadExited,
        _ if thread == us || status_field(thread, "VmSize").is_none() => Obstacle::SelfOrKernelThread,
        (Errno::EPERM, _, Ok(3)) => Obstacle::YamaForbidsAll,
        (Errno::EPERM, ..) if status_number(thread, "Uid") != status_number(us, "Uid") => Obstacle::OtherUser,
        (Errno::EPERM, _, Ok(scope @ (1 | 2))) => Obstacle::YamaRestricts(scope),
        _ => Obstacle::PtraceRefused(cause),
    }
}

/// Returns the process that a user would end to be rid of a tracer. For a guardian, that is its etmdb.
fn debugger_behind(tracer: ThreadId) -> ThreadId {
    match status_field(tracer, "Name").as_deref() {
        Some(GUARDIAN_NAME) => status_number(tracer, "PPid").map_or(tracer, ThreadId),
        _ => tracer,
    }
}

fn has_exited(thread: ThreadId) -> bool {
    status_field(thread, "State").is_none_or(|state| state == "Z" || state == "X")
}
