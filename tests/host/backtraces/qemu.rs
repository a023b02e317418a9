//! Plain QEMU, with none of etmdb in it: as the target of a live GDB, and as the writer of a log of the run.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

use crate::cross::Program;
use crate::support::gdb::Gdb;
use crate::support::{TIME_LIMIT, quoted, succeed};

/// Returns the CPU that plain QEMU runs a program on. It signs no addresses, because a live GDB could not strip them.
pub fn cpu(program: &Program) -> &'static str {
    if is_32_bit(program) { program.cpu } else { "cortex-a57" }
}

fn is_32_bit(program: &Program) -> bool {
    program.triple.starts_with("arm")
}

fn sysroot(program: &Program) -> String {
    format!("/usr/{}", program.triple)
}

/// Returns a command for QEMU, with the environment that the program has under etmdb. The caller adds the program.
fn command(program: &Program) -> Command {
    let (variable, default) =
        if is_32_bit(program) { ("ETMDB_QEMU_ARM", "qemu-arm") } else { ("ETMDB_QEMU", "qemu-aarch64") };
    let mut qemu = Command::new(std::env::var_os(variable).filter(|name| !name.is_empty()).unwrap_or(default.into()));
    program.environment(&mut qemu).env("QEMU_CPU", cpu(program)).arg("-L").arg(sysroot(program));
    qemu
}

/// A GDB on a program that is stopped before its first instruction.
pub struct Live {
    // This field is first, so that GDB quits while QEMU is still there.
    pub gdb: Gdb,
    _qemu: KilledOnDrop,
}

struct KilledOnDrop(Child);

impl Drop for KilledOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Live {
    pub fn start(program: &Program) -> Self {
        let socket = program.path.with_extension("socket");
        let mut qemu = command(program);
        qemu.arg("-g").arg(&socket).arg(&program.path).args(&program.args);
        let qemu = KilledOnDrop(qemu.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());

        // This GDB reads files itself: the system's libraries from the sysroot, and the test's from beside the program.
        let mut gdb = Gdb::start();
        gdb.run(&format!("set sysroot {}", sysroot(program)));
        gdb.run(&format!("set solib-search-path {}", program.directory.path().display()));
        gdb.run(&format!("file {}", quoted(&program.path)));
        let start = Instant::now();
        while !socket.exists() {
            assert!(start.elapsed() < TIME_LIMIT, "QEMU did not start");
            std::thread::sleep(Duration::from_millis(5));
        }
        gdb.run(&format!("target remote {}", socket.display()));
        Self { gdb, _qemu: qemu }
    }
}

#[derive(Clone, Copy, Default)]
pub enum InstructionSet {
    #[default]
    A64,
    A32,
    T32,
}

/// One run of a block of instructions, of which only the last can branch. The registers are those before the first.
#[derive(Clone, Default)]
pub struct Block {
    pub addresses: Range<u64>,
    pub code: Vec<u8>,
    pub set: InstructionSet,
    pub sp: u64,
    /// The link register, without the bit that stands for Thumb.
    pub lr: u64,
    /// The name of the signal whose handler starts with this block.
    pub signal: Option<String>,
}

/// Runs the program to its end, and returns QEMU's log.
///
/// The log does not say where in a block a signal came, so a program that has signals needs `single_step`.
pub fn log(program: &Program, single_step: bool) -> NamedTempFile {
    // A program that throws makes hundreds of megabytes of log, and /tmp may be in memory.
    let log = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut qemu = command(program);
    if single_step {
        // QEMU 8.1 renamed the setting.
        qemu.env("QEMU_SINGLESTEP", "1").env("QEMU_ONE_INSN_PER_TB", "1");
    }
    qemu.args(["-d", "in_asm,cpu,nochain,strace", "-D"]).arg(log.path());
    succeed(qemu.arg(&program.path).args(&program.args));
    log
}

/// Returns the blocks that ran before the program reached `done`.
pub fn blocks(log: NamedTempFile, done: u64) -> Vec<Block> {
    let mut log = BufReader::with_capacity(1 << 20, log);
    let (mut parser, mut line, mut blocks) = (Parser::default(), Vec::new(), Vec::new());
    loop {
        line.clear();
        assert!(log.read_until(b'\n', &mut line).unwrap() > 0, "the log ends before done()");
        // Most lines have only registers that do not matter here.
        if line.starts_with(b"X") && !line.starts_with(b"X29") {
            continue;
        }
        let Some(mut block) = parser.read(&String::from_utf8_lossy(&line)) else { continue };
        let pc = block.addresses.start;
        if pc == done {
            return blocks;
        }
        block.code = parser.code[&pc].clone();
        block.addresses.end = pc + block.code.len() as u64;
        blocks.push(block);
    }
}

/// The log lists a block's code when it is translated, and the registers each time that it runs.
#[derive(Default)]
struct Parser {
    /// The bytes of the latest block that was translated at each address.
    code: HashMap<u64, Vec<u8>>,
    /// The start of the block that is being listed, once its first line has been read.
    listed: Option<u64>,
    next: Block,
}

impl Parser {
    /// Returns the block whose registers this line completes, as yet without its code.
    fn read(&mut self, line: &str) -> Option<Block> {
        let register = |name: &str| hex(line.split_once(name).unwrap().1.split_whitespace().next().unwrap());
        if line.starts_with("IN:") {
            self.listed = None;
        } else if let Some(rest) = line.strip_prefix("0x") {
            self.read_instruction(rest);
        } else if let Some(digits) = line.strip_prefix("OBJD-T: ") {
            // A QEMU that has no disassembler lists plain bytes.
            let bytes = (0..digits.trim_end().len()).step_by(2).map(|i| hex(&digits[i..i + 2]) as u8);
            self.code.get_mut(&self.listed.unwrap()).unwrap().extend(bytes);
        } else if let Some(rest) = line.strip_prefix("--- ") {
            self.next.signal = rest.split(' ').next().map(Into::into);
        } else if line.starts_with(" PC=") {
            self.next.addresses.start = register("PC=");
        } else if line.starts_with("X29=") {
            self.next.lr = register("X30=");
            self.next.sp = register("SP=");
        } else if line.starts_with("R12=") {
            self.next.sp = register("R13=");
            self.next.lr = register("R14=") & !1;
            self.next.addresses.start = register("R15=");
        } else if line.starts_with("PSR=") {
            self.next.set = if line.contains(" T ") { InstructionSet::T32 } else { InstructionSet::A32 };
            return Some(std::mem::take(&mut self.next));
        } else if line.starts_with("PSTATE=") {
            return Some(std::mem::take(&mut self.next));
        }
        None
    }

    /// Reads a line such as `0001040c:  f04f 0b00  mov.w fp, #0`.
    fn read_instruction(&mut self, line: &str) {
        let (address, rest) = line.split_once(':').unwrap();
        if self.listed.is_none() {
            self.listed = Some(hex(address));
            self.code.insert(hex(address), Vec::new());
        }
        let code = self.code.get_mut(&self.listed.unwrap()).unwrap();
        for unit in rest.trim_start().split("  ").next().unwrap().split_whitespace() {
            code.extend(&hex(unit).to_le_bytes()[..unit.len() / 2]);
        }
    }
}

pub fn hex(digits: &str) -> u64 {
    u64::from_str_radix(digits.trim_start_matches("0x"), 16).unwrap_or_else(|_| panic!("{digits:?} is not a number"))
}
