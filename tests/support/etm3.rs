//! The ETMv3 trace that an Armv7 core would write for a run that qemu-arm has logged.

use std::path::Path;

use object::{Object, ObjectSegment};

pub const UNDEFINED: u8 = 9;
const SVC: u8 = 10;
const DATA_ABORT: u8 = 12;

/// The registers before one instruction.
#[derive(Clone)]
pub struct Step {
    pub registers: [u32; 16],
    pub thumb: bool,
    /// The number of the exception that it takes, other than a system call.
    pub exception: Option<u8>,
}

impl Step {
    pub fn all(log: &str) -> Vec<Self> {
        let (mut steps, mut registers) = (Vec::<Self>::new(), [0; 16]);
        for line in log.lines() {
            if line.contains("--- SIGSEGV") {
                steps.last_mut().unwrap().exception = Some(DATA_ABORT);
            } else if line.starts_with("PSR=") {
                steps.push(Self { registers, thumb: line.contains(" T "), exception: None });
            }
            for (number, value) in line.split(' ').filter_map(|word| word.strip_prefix('R')?.split_once('=')) {
                registers[number.parse::<usize>().unwrap()] = u32::from_str_radix(value, 16).unwrap();
            }
        }
        steps
    }

    pub fn pc(&self) -> u32 {
        self.registers[15]
    }
}

/// A file's first segment, which holds the code, and where it is.
pub struct Module {
    pub start: u32,
    pub code: Vec<u8>,
}

impl Module {
    pub fn new(path: &Path, bias: u32) -> Self {
        let bytes = std::fs::read(path).unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let first = file.segments().next().unwrap();
        Self { start: bias + first.address() as u32, code: first.data().unwrap().into() }
    }
}

/// The variables that make qemu-arm write what [`Step::all`] reads. QEMU 8.1 renamed the variable that makes each
/// instruction a block.
pub const LOG_STEPS: &str = "QEMU_SINGLESTEP=1 QEMU_ONE_INSN_PER_TB=1 QEMU_LOG=cpu,nochain,strace";

/// Returns a full branch address packet.
fn branch(address: u32, thumb: bool) -> [u8; 5] {
    let bits = if thumb { address >> 1 | 1 << 31 } else { address >> 2 | 1 << 30 };
    [bits << 1 | 0x81, bits >> 6 | 0x80, bits >> 13 | 0x80, bits >> 20 | 0x80, bits >> 27].map(|byte| byte as u8)
}

/// Returns user-only trace from a tracer that broadcasts every branch. It needs to know nothing of branch instructions.
pub fn encode(steps: &[Step], modules: &[Module]) -> Vec<u8> {
    const EXECUTED: u8 = 0x84;
    const FAILED_CONDITION: u8 = 0xc0;
    let (mut trace, mut is_on) = (vec![0, 0, 0, 0, 0, 0x80], false);
    for (index, step) in steps.iter().enumerate() {
        if !is_on {
            is_on = true;
            trace.extend([0x08, 0x29].into_iter().chain((step.pc() | u32::from(step.thumb)).to_le_bytes()));
        }
        let code = modules.iter().find_map(|module| module.code.get(step.pc().checked_sub(module.start)? as usize..));
        let code = code.unwrap_or_else(|| panic!("no code at {:#x}", step.pc()));
        let is_svc = if step.thumb { code[1] == 0xdf } else { code[3] == 0xef };
        let size = if step.thumb && code[1] < 0xe8 { 2 } else { 4 };
        match steps.get(index + 1) {
            _ if step.exception.is_some() || is_svc => {
                const CANCEL: u8 = 0x20;
                // An undefined instruction is traced as if it had run, and is not cancelled.
                let (vector, number, cancel) = match step.exception {
                    Some(UNDEFINED) => (0x04, UNDEFINED, 0),
                    Some(number) => (0x10, number, CANCEL),
                    None => (0x08, SVC, 0),
                };
                let [a, b, c, d, last] = branch(0xffff_0000 + vector, false);
                trace.extend([EXECUTED, a, b, c, d, last | 0x40, cancel | number << 1 | 1]);
                is_on = false;
            }
            Some(next) if next.pc() != step.pc() + size || next.thumb != step.thumb => {
                trace.extend([EXECUTED].into_iter().chain(branch(next.pc(), next.thumb)));
            }
            _ => trace.push(FAILED_CONDITION),
        }
    }
    trace
}
