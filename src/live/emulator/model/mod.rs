//! A model of one core's ETM, formatter and sink: blocks of executed instructions to chunks of ETMv4 trace.

mod formatter;
mod opcode;
mod sink;
mod unit;

use std::sync::Arc;

use gdbstub_target::ThreadId;

pub use self::opcode::{Flow, flow};
use self::sink::Sink;
use self::unit::TraceUnit;
pub use self::unit::{Exception, Options};
use crate::decode::{Chunk, Protocol, TraceId, Tracer};
use crate::image::{Address, AddressSpace};

/// The ID that Linux gives to the first core's tracer.
const TRACE_ID: TraceId = TraceId(0x10);

/// Consecutive instructions, of which only the last may be anything but sequential.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub start: Address,
    /// The address of the last instruction.
    pub last: Address,
    pub flow: Flow,
}

impl Block {
    /// There is at least one opcode.
    pub fn new(start: Address, opcodes: &[u32]) -> Self {
        let last = start + 4 * (opcodes.len() as u64 - 1);
        Self { start, last, flow: flow(last, opcodes[opcodes.len() - 1]) }
    }

    fn end(&self) -> Address {
        self.last + 4
    }
}

/// What a block did is known only from where the thread is seen next, so the model is always one block behind.
pub struct Model {
    unit: TraceUnit,
    sink: Sink,
    /// `None` while the core is in the kernel.
    block: Option<Block>,
    reached_last: bool,
}

impl Model {
    /// `capacity` is the sink's, in bytes, and timestamps go on from `time`.
    pub fn new(options: Options, capacity: usize, time: u64) -> Self {
        let tracer = Tracer { id: TRACE_ID, protocol: Protocol::Etm4(options.config()) };
        Self {
            unit: TraceUnit::new(options, time),
            sink: Sink::new(tracer, capacity),
            block: None,
            reached_last: false,
        }
    }

    pub fn time(&self) -> u64 {
        self.unit.time
    }

    /// Whether the block that was last entered has an instruction at `pc`.
    pub fn is_running(&self, pc: Address) -> bool {
        self.block.is_some_and(|block| pc.0.is_multiple_of(4) && (block.start..block.end()).contains(&pc))
    }

    /// Threads change only in the kernel.
    #[inline]
    pub fn enter(&mut self, thread: ThreadId, block: Block) {
        self.arrive(thread, block.start);
        self.unit.time += (block.end() - block.start) / 4;
        self.block = Some(block);
        self.reached_last = false;
    }

    /// The block's last instruction is about to run.
    #[inline]
    pub fn reach_last(&mut self) {
        self.reached_last = true;
        if let Some(block) = self.block.take_if(|block| matches!(block.flow, Flow::SupervisorCall)) {
            self.unit.exception(Exception::Call, block.end());
        }
    }

    /// `thread` has entered the kernel, and the instruction at `pc` has not run.
    pub fn exception(&mut self, thread: ThreadId, exception: Exception, pc: Address) {
        // A branch that traps looks like one that has branched to itself.
        if exception == Exception::Trap && self.block.is_some_and(|block| block.last == pc) {
            self.reached_last = false;
        }
        self.arrive(thread, pc);
        self.unit.exception(exception, pc);
    }

    /// Moves packets to the sink. Calling it often keeps memory bounded.
    pub fn flush(&mut self) {
        self.unit.drain(|packets| self.sink.write(packets));
    }

    /// Ends the chunk, which ran `code`.
    pub fn cut(&mut self, code: impl FnOnce() -> Arc<AddressSpace>) {
        // The core is in user mode here only if the process was killed. What it surely ran is kept.
        if let Some(block) = self.block.take() {
            self.unit.exception(Exception::Irq, if self.reached_last { block.last } else { block.start });
        }
        self.flush();
        self.sink.cut(code);
        self.unit.restart();
    }

    /// The chunks that have been cut and not overwritten.
    pub fn take(&mut self) -> Vec<Chunk> {
        self.sink.take()
    }

    /// Traces how the thread came to be at `next`.
    #[inline]
    fn arrive(&mut self, thread: ThreadId, next: Address) {
        let Some(block) = self.block.take() else { return self.unit.trace_on(thread, next) };
        let end = block.end();
        match (self.reached_last, block.flow) {
            (true, Flow::Direct { target, conditional, link }) if next == target || conditional && next == end => {
                self.unit.direct_branch(next == target, next, link.then_some(end));
            }
            (true, Flow::Indirect { link }) => self.unit.indirect_branch(next, link.then_some(end)),
            (true, Flow::Sequential) if next == end => {}
            // A fault, or an atomic instruction that QEMU starts again in a block of its own.
            (false, _) | (true, Flow::Sequential | Flow::Breakpoint) if (block.start..end).contains(&next) => {}
            // The opcodes do not explain this, so there is no true trace for it.
            _ => {
                self.unit.overflow();
                self.unit.trace_on(thread, next);
            }
        }
    }
}

#[cfg(test)]
mod tests;
