//! Unwinds a real stack along the call stack that the trace shows, to find where its frames are.

use etmdb_core::{Address, Architecture, Registers};
use etmdb_decode::isa::Isa;
use etmdb_history::{FrameKind, Stack};
use etmdb_image::AddressSpace;

use crate::arch::{Arch, LayoutSource, Thread, Unwound};
use crate::dispatch::{AnyLayouts, with_arch};

/// A thread as it really is at one position.
pub struct ThreadState<'a> {
    /// The registers that are known.
    pub registers: &'a Registers,
    /// Reads memory into the start of a buffer, and returns how many bytes it read.
    pub read: &'a mut dyn FnMut(Address, &mut [u8]) -> usize,
    /// The code of its process.
    pub space: &'a AddressSpace,
    /// The architecture of the process.
    pub architecture: Architecture,
}

/// Where an activation really is, and how it was entered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Anchor {
    pub cfa: Address,
    /// How the activation was entered, or `None` for the outermost one.
    pub kind: Option<FrameKind>,
    /// The instruction set of the address in `kind`.
    pub isa: Isa,
}

/// The result of unwinding a real stack.
#[derive(Default)]
pub(crate) struct Walk {
    /// The anchors, innermost first.
    pub found: Vec<Anchor>,
    /// How many of them lead to their callers by what is really in the registers and slots.
    pub intact: usize,
}

impl Walk {
    /// The most frames that are followed. Longer stacks are corrupt, or loop.
    const LIMIT: usize = 1 << 24;

    /// Unwinds a thread whose call stack, by the trace, is `stack`. If the two disagree, nothing is found.
    pub fn new(stack: &Stack, present: ThreadState<'_>, layouts: &mut impl AnyLayouts) -> Self {
        with_arch!(present.architecture, A => Self::unwind::<A>(stack, present, layouts))
    }

    fn unwind<A: Arch>(stack: &Stack, present: ThreadState<'_>, layouts: &mut impl LayoutSource<A>) -> Self {
        let ThreadState { registers, read, space, .. } = present;
        let thread = &mut Thread { registers, read_word: &mut word_reader(read, A::WORD_SIZE), space };
        let mut walk = Self::default();
        let mut is_smashed = false;
        let mut next = A::innermost(registers);
        while let Some(inner) = next
            && walk.found.len() < Self::LIMIT
        {
            let traced = stack.frames.get(walk.found.len()).copied();
            let Some(Unwound { cfa, mut caller }) = A::unwind(inner, traced, thread, layouts) else { break };
            is_smashed |= caller.as_ref().is_some_and(|caller| caller.is_by_trace);
            if !is_smashed {
                walk.intact += 1;
            } else if traced.is_none() {
                // Beyond the trace there is only the stack, and what has smashed part of that may have smashed more.
                caller = None;
            }
            if let Some(traced) = traced
                && caller.as_ref().is_none_or(|caller| contradicts(traced.kind, caller.kind))
            {
                return Self::default();
            }
            walk.found.push(match &caller {
                Some(caller) => Anchor { cfa, kind: Some(caller.kind), isa: caller.isa },
                None => Anchor { cfa, kind: None, isa: Isa::A64 },
            });
            next = caller.map(|caller| caller.registers);
        }
        walk
    }
}

/// Returns a reader of words of `size` bytes. It reads ahead, since a stack that has overflowed has a quarter of a
/// million frames.
fn word_reader(read: &mut dyn FnMut(Address, &mut [u8]) -> usize, size: usize) -> impl FnMut(Address) -> Option<u64> {
    let mut ahead = [0; 4096];
    let mut start = Address(0);
    let mut length = 0;
    move |address| {
        if (address - start).saturating_add(size as u64) > length as u64 {
            let rest_of_page = ahead.len() - address.0 as usize % ahead.len();
            start = address;
            length = read(address, &mut ahead[..rest_of_page.max(size)]);
        }
        let mut bytes = [0; 8];
        bytes[..size].copy_from_slice(ahead[..length][(address - start) as usize..].get(..size)?);
        Some(u64::from_le_bytes(bytes))
    }
}

/// Returns whether the real stack disagrees with the trace on how a frame was entered. A handler may change where it
/// returns to, and a system call may be set to restart, so only the addresses of calls must agree.
fn contradicts(traced: FrameKind, real: FrameKind) -> bool {
    match (traced, real) {
        (FrameKind::Call(a), FrameKind::Call(b)) => a != b,
        _ => std::mem::discriminant(&traced) != std::mem::discriminant(&real),
    }
}
