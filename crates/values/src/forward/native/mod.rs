//! Machine code for the runs that a replay meets most often, which Cranelift makes from their micro-operations.
//!
//! Each run becomes one function. It checks that the thread is at its start and knows its registers, does its work, and
//! jumps to the function of the path's next step. Anything else returns to the interpreter, at the start of an
//! instruction: a run that has no code, a branch that disagrees with the trace, an access that is not plain.

#![allow(unsafe_code)]

mod abi;
mod compiler;
#[cfg(test)]
mod tests;
mod translation;

use etmdb_core::Address;
use etmdb_history::{Path, Step};

use self::abi::{Code, Context, NO_ADDRESS};
use self::compiler::Compiler;
use super::blocks::Block;
use super::memory::Memory;
use super::process::Thread;

/// How often a run is interpreted before it is compiled. By then it has cost about as much as compiling it does.
const HOT: u32 = if cfg!(test) { 20 } else { 1000 };
/// How many steps are interpreted between two batches of compiling. Each batch starts a new page.
const BATCH: u32 = if cfg!(test) { 200 } else { 10_000 };
/// How many instructions of a run are compiled. The interpreter has the rest.
const LONGEST_RUN: usize = 2048;
/// How much machine code is kept, in bytes.
const MOST_CODE: usize = 32 << 20;

/// How far machine code has run.
pub struct Ran {
    /// How many whole steps it has run.
    pub steps: usize,
    /// How many instructions it has run of the next step.
    pub skip: u32,
    /// How many instructions it has run in all.
    pub instructions: u64,
}

/// Whether there is a compiler.
enum Compiling {
    NotYet,
    With(Box<Compiler>),
    /// The host has refused, as it may if memory cannot be made executable. The interpreter does all the work.
    Refused,
}

/// The machine code for one numbering of runs, and one version of the code.
pub struct NativeCode {
    /// The numbering of runs and the version of the code that the rest belongs to.
    key: Option<(u64, u64)>,
    compiling: Compiling,
    /// The code of each run. It is empty if there is no compiler.
    code: Vec<Code>,
    /// How often each run has been interpreted.
    heat: Vec<u32>,
    /// The runs of the next batch.
    hot: Vec<usize>,
    /// How many steps have been interpreted since the first of those became hot.
    waited: u32,
    signature_bits: u64,
}

impl NativeCode {
    pub fn new(signature_bits: u64) -> Self {
        let (code, heat, hot) = Default::default();
        Self { key: None, compiling: Compiling::NotYet, code, heat, hot, waited: 0, signature_bits }
    }

    /// Makes ready for the steps of a path.
    pub fn use_path(&mut self, path: &Path<'_>) {
        let key = Some((path.numbering, path.space.version()));
        if self.key != key || matches!(&self.compiling, Compiling::With(compiler) if compiler.size() > MOST_CODE) {
            *self = Self { key, ..Self::new(self.signature_bits) };
        }
        self.heat.resize(path.runs.len(), 0);
        if let Compiling::With(compiler) = &self.compiling {
            self.code.resize(path.runs.len(), compiler.no_code());
        }
    }

    /// Notes that the interpreter is running a step of the path, and compiles the hot runs now and then.
    #[inline(always)]
    pub fn note(&mut self, path: &Path<'_>, step: Step) {
        let heat = &mut self.heat[step.run()];
        *heat = heat.saturating_add(1);
        if *heat == HOT {
            self.hot.push(step.run());
        }
        self.waited += u32::from(!self.hot.is_empty());
        if self.waited == BATCH {
            self.compile(path);
        }
    }

    #[cold]
    fn compile(&mut self, path: &Path<'_>) {
        self.waited = 0;
        let hot = std::mem::take(&mut self.hot);
        if matches!(self.compiling, Compiling::NotYet) {
            self.compiling = Compiler::new().map_or(Compiling::Refused, |compiler| Compiling::With(compiler.into()));
        }
        let Compiling::With(compiler) = &mut self.compiling else { return };
        let runs = hot.iter().map(|&index| &path.runs[index]);
        let blocks = runs.map(|run| {
            (Block::new(path.space, run.start, LONGEST_RUN.min(run.count as usize), self.signature_bits), run.count)
        });
        match compiler.compile(blocks) {
            Some(compiled) => {
                self.code.resize(path.runs.len(), compiler.no_code());
                for (index, code) in hot.into_iter().zip(compiled) {
                    self.code[index] = code;
                }
            }
            None => (self.code, self.compiling) = (Vec::new(), Compiling::Refused),
        }
    }

    /// Runs a thread along `steps` for fewer than `limit` instructions. Returns `None` if the first has no code.
    ///
    /// The steps are the last of the path in use, and have at least `limit` instructions.
    #[inline(always)]
    pub fn run(&self, steps: &[Step], limit: u64, thread: &mut Thread, memory: &mut Memory) -> Option<Ran> {
        let Compiling::With(compiler) = &self.compiling else { return None };
        let code = Some(self.code[steps[0].run()]).filter(|&code| code != compiler.no_code())?;
        let mut context = Context {
            step: steps.as_ptr(),
            left: limit,
            pc: thread.next?.0,
            handler: thread.handler.map_or(NO_ADDRESS, |handler| handler.0),
            code: self.code.as_ptr(),
            result: 0,
        };
        // SAFETY: The code is the compiler's, and there is code for every run of the path. It reads a step only while
        // instructions are left, so within `steps`. It reaches only the pages in the table, which `memory` keeps.
        let skip = unsafe { compiler.enter(code, &mut context, &mut thread.registers, memory.tlb()) };
        thread.next = Some(Address(context.pc) + 4 * u64::from(skip));
        let steps = (context.step.addr() - steps.as_ptr().addr()) / size_of::<Step>();
        Some(Ran { steps, skip, instructions: limit - context.left + u64::from(skip) })
    }
}
