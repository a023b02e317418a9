//! A model of one core's ETM, formatter and sink: blocks of executed instructions to chunks of ETMv4 trace.

mod a64;
mod aarch32;
mod flow;
mod formatter;
mod opcode;
mod sink;
mod unit;

use std::sync::Arc;

use etmdb_core::{Address, ThreadId};
use etmdb_decode::isa::Isa;
use etmdb_decode::{Chunk, Place, Protocol, TraceId, Tracer};
use etmdb_image::AddressSpace;

pub use self::flow::Flow;
pub use self::opcode::classify;
use self::sink::CircularBuffer;
pub use self::sink::DRAINED;
use self::unit::TraceUnit;
pub use self::unit::{Exception, ModelOptions};

/// The ID that Linux gives to the first core's tracer.
const TRACE_ID: TraceId = TraceId(0x10);

/// Consecutive instructions, of which only the last may be anything but sequential.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub start: Address,
    /// The address of the last instruction.
    pub last: Address,
    pub end: Address,
    count: u32,
    pub isa: Isa,
    pub flow: Flow,
}

impl Block {
    /// Describes the first `count` instructions of `code`, if it has that many.
    pub fn new(Place { address: start, isa }: Place, count: u32, mut code: &[u16]) -> Option<Self> {
        let mut block = Self { start, last: start, end: start, count, isa, flow: Flow::Sequential };
        for _ in 0..count {
            let (flow, length) = classify(block.at(block.end), code)?;
            let flow = if let Flow::Direct { .. } | Flow::Unseen = block.flow { Flow::Unseen } else { flow };
            block.last = block.end;
            block.end = block.end + 2 * length as u64;
            block.flow = flow;
            code = &code[length..];
        }
        Some(block)
    }

    /// Looks in the code for an IT instruction that governs the block's branch. It may be in an earlier block.
    pub fn find_condition(&mut self, halfword: impl Fn(Address) -> Option<u16>) {
        if let (Isa::T32, Flow::Indirect { conditional, .. }) = (self.isa, &mut self.flow) {
            *conditional = aarch32::is_in_it_block(self.last, halfword);
        }
    }

    pub fn at(&self, address: Address) -> Place {
        Place { address, isa: self.isa }
    }
}

/// One core's trace unit and sink. What a block did is known only from where the thread is seen next, so the model is
/// always one block behind.
pub struct Model {
    unit: TraceUnit,
    sink: CircularBuffer,
    /// The block that was last entered, or `None` while the core is in the kernel.
    block: Option<Block>,
    reached_last: bool,
}

impl Model {
    /// Makes a model with an empty sink. `capacity` is the sink's, in bytes, and timestamps go on from `time`.
    pub fn new(options: ModelOptions, capacity: usize, time: u64) -> Self {
        let tracer = Tracer { id: TRACE_ID, protocol: Protocol::Etm4(options.config()) };
        Self {
            unit: TraceUnit::new(options, time),
            sink: CircularBuffer::new(tracer, capacity),
            block: None,
            reached_last: false,
        }
    }

    pub fn time(&self) -> u64 {
        self.unit.time
    }

    /// Whether the sink never wraps, and holds `bytes` or as many chunks as it should.
    pub fn needs_draining(&self, bytes: u64) -> bool {
        self.sink.needs_draining(bytes)
    }

    /// Whether the block that was last entered has an instruction at `pc`.
    pub fn is_running(&self, pc: Address) -> bool {
        self.block
            .is_some_and(|block| pc.0.is_multiple_of(block.isa.alignment()) && (block.start..block.end).contains(&pc))
    }

    /// Notes that `thread` has begun a block. Threads change only in the kernel.
    #[inline]
    pub fn enter(&mut self, thread: ThreadId, block: Block) {
        self.arrive(thread, block.at(block.start));
        self.unit.time += u64::from(block.count);
        self.block = Some(block);
        self.reached_last = false;
    }

    /// Notes that the block's last instruction is about to run.
    #[inline]
    pub fn reach_last(&mut self) {
        self.reached_last = true;
        if let Some(block) = self.block.take_if(|block| matches!(block.flow, Flow::SupervisorCall)) {
            self.unit.exception(Exception::Call, block.at(block.end));
        }
    }

    /// Notes that `thread` has entered the kernel, and that the instruction at `pc` has not run.
    pub fn exception(&mut self, thread: ThreadId, exception: Exception, pc: Place) {
        // A branch that faults looks like one that has branched to itself.
        if matches!(exception, Exception::Trap | Exception::DataFault)
            && self.block.is_some_and(|block| block.last == pc.address)
        {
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
            self.unit.exception(Exception::Irq, block.at(if self.reached_last { block.last } else { block.start }));
        }
        self.flush();
        self.sink.cut(code);
        self.unit.restart();
    }

    /// Takes the chunks that have been cut and not overwritten.
    pub fn take(&mut self) -> Vec<Chunk> {
        self.sink.take()
    }

    /// Traces how the thread came to be at `next`.
    #[inline]
    fn arrive(&mut self, thread: ThreadId, next: Place) {
        let Some(block) = self.block.take() else { return self.unit.trace_on(thread, next) };
        let end = block.at(block.end);
        match (self.reached_last, block.flow) {
            (true, Flow::Direct { target, link, .. }) if next.address == target => {
                self.unit.direct_branch(true, next, link.then_some(end));
            }
            (true, Flow::Direct { conditional: true, .. } | Flow::Indirect { conditional: true, .. })
                if next == end =>
            {
                self.unit.direct_branch(false, next, None);
            }
            (true, Flow::Indirect { link, .. }) => self.unit.indirect_branch(next, link.then_some(end)),
            (true, Flow::Sequential | Flow::Breakpoint) if next == end => {}
            // A fault, or an atomic instruction that QEMU starts again in a block of its own.
            (false, _) | (true, Flow::Sequential | Flow::Breakpoint)
                if block.flow != Flow::Unseen && (block.start..block.end).contains(&next.address) => {}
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
