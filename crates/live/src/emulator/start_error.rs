//! Why a program could not be started under QEMU.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use nix::errno::Errno;

use super::qemu_version::QemuVersion;
use crate::error::Error;

/// Why a program could not be started under QEMU.
#[derive(Debug, thiserror::Error)]
pub enum EmulatorStartError {
    /// This file, which is the program or QEMU, cannot be found or started.
    #[error("cannot run {name}: {1}", name = .0.display())]
    CannotRun(OsString, io::Error),
    /// The program or its loader is not a usable ELF file.
    #[error(transparent)]
    Image(#[from] etmdb_image::ImageError),
    /// This program is for another architecture.
    #[error(
        "{name} is a program for {1:?}, not for Arm. Build it with aarch64-linux-gnu-gcc (apt install \
         gcc-aarch64-linux-gnu).",
        name = .0.display()
    )]
    NotArm(OsString, object::Architecture),
    /// This program lacks the permission to be executed.
    #[error("{name} is not executable. Run: chmod +x {name}", name = .0.display())]
    NotExecutable(OsString),
    /// The sysroot that the user named cannot be reached.
    #[error("no sysroot at {path}: {1}", path = .0.display())]
    NoSysroot(PathBuf, io::Error),
    /// The sysroot that the user named lacks the program's loader.
    #[error(
        "{} needs the loader {}, which is not in the sysroot {}. Give --sysroot the directory that stands for the \
         target's \"/\".",
        program.display(), loader.display(), sysroot.display()
    )]
    LoaderNotInSysroot {
        /// The program, as the user named it.
        program: OsString,
        /// The path of the loader that it asks for.
        loader: PathBuf,
        /// The sysroot.
        sysroot: PathBuf,
    },
    /// None of the usual sysroots has the program's loader.
    #[error(
        "{} needs the loader {}, which is not installed. Install its C library (apt install {package}), give \
         --sysroot a copy of the target's files, or link with -static.",
        program.display(), loader.display()
    )]
    LoaderNotInstalled {
        /// The program, as the user named it.
        program: OsString,
        /// The path of the loader that it asks for.
        loader: PathBuf,
        /// The Debian package that has the loader.
        package: &'static str,
    },
    /// The QEMU that was chosen will not do.
    #[error("{problem}. {remedy}")]
    UnusableQemu {
        /// What is wrong with it.
        problem: QemuProblem,
        /// How to get one that works on this system.
        remedy: String,
    },
    /// This QEMU, which should work, ended or hung before it had opened its stub.
    #[error(
        "{name} (QEMU {1}) did not start the program. Its own message, if it gave one, is above.",
        name = .0.display()
    )]
    QemuDidNotStart(OsString, QemuVersion),
    /// The files that hold the plugin and the shared memory could not be filled.
    #[error("cannot make the emulator's files in memory, which need `ulimit -f` to allow 5 MiB: {0}")]
    NoRoomForFiles(io::Error),
    /// The stub of this QEMU did not answer its first packets as it should.
    #[error("cannot control {name}: {1}", name = .0.display())]
    CannotControl(OsString, Error),
    /// A first request to the stub failed.
    #[error(transparent)]
    Request(#[from] Error),
    /// A file or the child process could not be used.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A system call such as `memfd_create` failed.
    #[error(transparent)]
    SystemCall(#[from] Errno),
}

/// What is wrong with a QEMU. Each variant starts with the name of its executable.
#[derive(Debug, thiserror::Error)]
pub enum QemuProblem {
    /// It cannot be started.
    #[error("cannot run {name}: {1}", name = .0.display())]
    CannotRun(OsString, io::Error),
    /// It prints no version.
    #[error("{} does not answer -version as QEMU does", .0.display())]
    NotQemu(OsString),
    /// It is older than any that the plugin is built for.
    #[error("{name} is QEMU {1}, which is too old", name = .0.display())]
    TooOld(OsString, QemuVersion),
    /// It was built without support for plugins.
    #[error("{name} (QEMU {1}) cannot load plugins. No static build can", name = .0.display())]
    NoPlugins(OsString, QemuVersion),
    /// It failed to start, and is newer than any that has been tested.
    #[error("{name} did not start the program, and QEMU {1} is newer than etmdb knows", name = .0.display())]
    TooNew(OsString, QemuVersion),
}
