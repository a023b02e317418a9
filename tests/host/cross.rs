//! Arm programs built from tests/programs/frames, and etmdb running them under the emulator.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::harness::Server;
use crate::support::succeed;

pub const SYSROOT: &str = "/usr/aarch64-linux-gnu";

pub struct Program {
    pub path: PathBuf,
    pub args: Vec<String>,
    /// QEMU's CPU model.
    pub cpu: &'static str,
    pub directory: TempDir,
    /// Whether the libraries are bound at the start, as the program is.
    pub binds_now: bool,
    /// The cross compiler's prefix.
    pub triple: &'static str,
}

pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs/frames").join(name)
}

impl Program {
    /// Builds a program. `ETMDB_CROSS_RUSTC` names a rustc that has the AArch64 standard library. The program is 32-bit
    /// if the flags name one of those instruction sets.
    pub fn build(name: &str, flags: &[&str]) -> Self {
        let is_32_bit = flags.iter().any(|flag| ["-marm", "-mthumb"].contains(flag));
        let (triple, cpu) =
            if is_32_bit { ("arm-linux-gnueabihf", "max") } else { ("aarch64-linux-gnu", "cortex-a57") };
        let directory = TempDir::new().unwrap();
        let path = directory.path().join(Path::new(name).file_stem().unwrap());
        let program = Self { path, args: Vec::new(), cpu, directory, triple, binds_now: flags.contains(&"-Wl,-z,now") };
        let mut compiler = match name.rsplit_once('.').unwrap().1 {
            "rs" => {
                let rustc = std::env::var("ETMDB_CROSS_RUSTC").unwrap_or("rustc".into());
                let mut rustc = Command::new(rustc);
                rustc.args(["--edition=2024", "--target=aarch64-unknown-linux-gnu", "-Clinker=aarch64-linux-gnu-gcc"]);
                rustc
            }
            "cpp" => Command::new(format!("{triple}-g++")),
            _ => Command::new(format!("{triple}-gcc")),
        };
        if name == "calls.c" {
            let bare = ["-c", "-g0", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables"];
            compiler.arg(program.compile("bare.c", "bare.o", &[flags, &bare].concat()));
        }
        succeed(compiler.arg("-g").arg(source(name)).args(flags).arg("-o").arg(&program.path));
        program
    }

    /// Builds another C file beside the program, and returns its path.
    pub fn compile(&self, name: &str, output: &str, flags: &[&str]) -> String {
        let output = self.directory.path().join(output);
        succeed(Command::new(format!("{}-gcc", self.triple)).arg(source(name)).args(flags).arg("-o").arg(&output));
        output.to_str().unwrap().into()
    }

    pub fn with_args(self, args: &[&str]) -> Self {
        Self { args: args.iter().map(ToString::to_string).collect(), ..self }
    }

    /// Gives a command a fixed environment. Start-up code walks the environment, so runs that are to be compared need
    /// the same one.
    pub fn environment<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .envs(std::env::vars_os().filter(|(name, _)| name == "ETMDB_QEMU" || name == "ETMDB_QEMU_ARM"))
            .env("QEMU_CPU", self.cpu)
            .envs(self.binds_now.then_some(("LD_BIND_NOW", "1")))
    }

    pub fn serve(&self) -> Server {
        self.serve_with(&[])
    }

    pub fn serve_with(&self, options: &[&str]) -> Server {
        Server::start("run", |command| {
            self.environment(command).args(options).args(["--emulate", "--"]).arg(&self.path).args(&self.args)
        })
    }
}
