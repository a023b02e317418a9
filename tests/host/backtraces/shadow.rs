//! The true call stack, worked out from the pc, sp and lr in QEMU's log. It uses no unwind table and none of etmdb.

use super::points::Points;
use super::qemu::{Block, InstructionSet};

/// No frame of the test programs is larger than this, and no two stacks that they switch between are closer.
const LARGEST_FRAME: u64 = 1 << 20;

/// Returns the stack at each arrival at a point: the pc, and then the return addresses from the innermost out.
pub fn stacks_at(points: &Points, blocks: &[Block]) -> Vec<Vec<u64>> {
    let mut shadow = Shadow { running: Stack { first_sp: blocks[0].sp, calls: Vec::new() }, suspended: Vec::new() };
    let begin = blocks.iter().position(|block| block.addresses.start == points.begin).expect("begin() did not run");
    for pair in blocks[..=begin].windows(2) {
        shadow.follow(&pair[0], &pair[1]);
    }
    if !points.go_past_main {
        // It is main that calls begin().
        shadow.running = Stack::entered_at(&blocks[begin]);
    }

    let mut stacks = Vec::new();
    for (index, block) in blocks.iter().enumerate().skip(begin) {
        for &pc in points.addresses.range(block.addresses.clone()) {
            let callers = shadow.running.calls.iter().rev().map(|call| call.return_address);
            stacks.push([pc].into_iter().chain(callers).collect());
        }
        if let Some(next) = blocks.get(index + 1) {
            shadow.follow(block, next);
        }
    }
    stacks
}

/// A call that has not returned, or a signal's interruption. It ends when the pc and sp have these values.
struct Call {
    return_address: u64,
    sp: u64,
}

/// The calls of main or of a coroutine, from the outermost in.
struct Stack {
    first_sp: u64,
    calls: Vec<Call>,
}

impl Stack {
    fn entered_at(block: &Block) -> Self {
        // glibc 2.41 starts a coroutine with no return address.
        let calls = if block.lr == 0 { Vec::new() } else { vec![Call { return_address: block.lr, sp: block.sp }] };
        Self { first_sp: block.sp, calls }
    }

    fn is_in_innermost_frame(&self, sp: u64) -> bool {
        let top = self.calls.last().map_or(self.first_sp, |call| call.sp);
        sp <= top && top - sp < LARGEST_FRAME
    }

    fn call_made_at(&self, sp: u64) -> Option<usize> {
        self.calls.iter().position(|call| call.sp == sp)
    }

    /// Ends the innermost call, if that returns to this block.
    fn return_to(&mut self, block: &Block) -> bool {
        self.calls.pop_if(|call| call.return_address == block.addresses.start && call.sp == block.sp).is_some()
    }
}

struct Shadow {
    running: Stack,
    suspended: Vec<Stack>,
}

impl Shadow {
    /// Follows control from the end of one block to the start of the next.
    fn follow(&mut self, from: &Block, to: &Block) {
        let end = from.addresses.end;
        if let Some(signal) = &to.signal {
            assert!(from.code.len() <= 4, "a program that has signals must be logged in single steps");
            // A fault comes before its instruction, and the other signals after the system call that raises them.
            let interrupted = if signal == "SIGSEGV" { from.addresses.start } else { end };
            self.running.calls.push(Call { return_address: interrupted, sp: from.sp });
            self.running.calls.push(Call { return_address: to.lr, sp: to.sp });
        } else if self.running.return_to(to) {
            // The jump was a return from a function or from a signal.
        } else if to.lr == end && (to.addresses.start != end || from.lr != end) {
            // Only a call leaves its own end in lr. One whose condition fails goes straight on, with lr as it was.
            self.running.calls.push(Call { return_address: end, sp: to.sp });
        } else if ends_in_indirect_jump(from) && !self.running.is_in_innermost_frame(to.sp) {
            self.leave_frame(to);
        }
    }

    /// Follows a jump that is not a return, and that takes sp out of the innermost frame.
    fn leave_frame(&mut self, to: &Block) {
        // An exception or a longjmp lands in the frame that has this sp.
        if let Some(index) = self.running.call_made_at(to.sp) {
            self.running.calls.truncate(index);
            return;
        }

        // A coroutine either goes on in its call of swapcontext, or starts.
        let next = match self.suspended.iter().position(|stack| stack.call_made_at(to.sp).is_some()) {
            Some(index) => {
                let mut stack = self.suspended.remove(index);
                stack.calls.truncate(stack.call_made_at(to.sp).unwrap() + 1);
                stack.return_to(to);
                stack
            }
            None => Stack::entered_at(to),
        };
        self.suspended.push(std::mem::replace(&mut self.running, next));
    }
}

/// Whether the last instruction takes the pc from a register or from memory.
fn ends_in_indirect_jump(block: &Block) -> bool {
    let opcode = last_opcode(block);
    let is = |mask: u32, value: u32| opcode & mask == value;
    match block.set {
        // These are BR, RET and their kin.
        InstructionSet::A64 => is(0xfe00_0000, 0xd600_0000),
        // These are BX, LDM and LDR.
        InstructionSet::A32 => {
            is(0x0fff_fff0, 0x012f_ff10) || is(0x0e10_8000, 0x0810_8000) || is(0x0c10_f000, 0x0410_f000)
        }
        // These are BX, POP, LDM and LDR.
        InstructionSet::T32 => {
            is(0xffff_ff80, 0x4700)
                || is(0xffff_ff00, 0xbd00)
                || is(0xfe50_8000, 0xe810_8000)
                || is(0xff70_f000, 0xf850_f000)
        }
    }
}

fn last_opcode(block: &Block) -> u32 {
    if !matches!(block.set, InstructionSet::T32) {
        return u32::from_le_bytes(*block.code.last_chunk().unwrap());
    }
    let mut halves = block.code.chunks(2).map(|half| u32::from(u16::from_le_bytes([half[0], half[1]])));
    let mut opcode = 0;
    while let Some(first) = halves.next() {
        opcode = if first >= 0xe800 { first << 16 | halves.next().unwrap() } else { first };
    }
    opcode
}
