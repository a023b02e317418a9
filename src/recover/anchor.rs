//! Ties frames of the call stack to the real stack of a process or a core.
//!
//! A frame stays where it is for as long as it lives. So what is learnt at a stop holds for all the past in which that
//! frame was on the stack, and for good.

use std::rc::Rc;

use gdbstub_target::Registers;
use rustc_hash::FxHashMap;

use super::Layouts;
use super::outline::Bases;
use crate::decode::isa::Isa;
use crate::history::{Frame, FrameId, FrameKind, Stack};
use crate::image::{Address, AddressSpace};

/// A thread as it really is at the end of its history.
pub struct Present<'a> {
    pub registers: &'a Registers,
    /// Fills the start of a buffer, and says how much.
    pub read: &'a mut dyn FnMut(Address, &mut [u8]) -> usize,
    pub space: &'a AddressSpace,
    pub is_32_bit: bool,
}

/// The same, with its memory in words.
pub(super) struct Thread<'a> {
    pub registers: &'a Registers,
    pub read_word: &'a mut dyn FnMut(Address) -> Option<u64>,
    pub space: &'a AddressSpace,
}

/// Where an activation really is, and how it was entered.
#[derive(Clone, Copy, Debug)]
pub(super) struct Anchor {
    pub cfa: Address,
    /// `None` for the outermost one.
    pub kind: Option<FrameKind>,
    /// That of the address in `kind`.
    pub isa: Isa,
}

/// For one thread.
#[derive(Default)]
pub struct Anchors {
    /// By the boundary through which the activation was entered.
    pub(super) frames: FxHashMap<FrameId, Anchor>,
    /// The activations from an unknown end of the call stack outwards, which only the real stack shows.
    pub(super) beyond: FxHashMap<FrameId, Rc<[Anchor]>>,
    pub(super) bases: Bases,
}

impl Anchors {
    /// Longer stacks than this are corrupt, or loop.
    const LIMIT: usize = 1 << 24;

    /// `stack` is the call stack at the end of history. If the real stack disagrees with it, nothing is learnt.
    pub fn learn(&mut self, stack: &Stack, present: Present<'_>, layouts: &mut Layouts) {
        let Present { registers, read, space, is_32_bit } = present;
        let size = if is_32_bit { 4 } else { 8 };
        // A stack that has overflowed has a quarter of a million frames, so read ahead.
        let (mut ahead, mut start, mut length) = ([0; 4096], Address(0), 0);
        let read_word = &mut |address: Address| {
            if (address - start).saturating_add(size as u64) > length as u64 {
                let rest_of_page = ahead.len() - address.0 as usize % ahead.len();
                (start, length) = (address, read(address, &mut ahead[..rest_of_page.max(size)]));
            }
            let mut bytes = [0; 8];
            bytes[..size].copy_from_slice(ahead[..length][(address - start) as usize..].get(..size)?);
            Some(u64::from_le_bytes(bytes))
        };
        let thread = &mut Thread { registers, read_word, space };
        if is_32_bit {
            self.learn_aarch32(stack, thread, &mut layouts.arm);
        } else {
            self.learn_aarch64(stack, thread, &mut layouts.aarch64);
        }
    }

    pub fn retain(&mut self, keep: impl Fn(FrameId) -> bool) {
        self.frames.retain(|&id, _| keep(id));
        self.beyond.retain(|&id, _| keep(id));
    }

    /// `unwind` gives a level's CFA and the level outside it, with the boundary between them.
    pub(super) fn learn_by<L: Copy>(
        &mut self,
        stack: &Stack,
        mut level: Option<L>,
        mut unwind: impl FnMut(L, Option<Frame>) -> Option<(Address, Option<(FrameKind, Isa, L)>)>,
    ) {
        let mut found = Vec::new();
        while let Some(inner) = level.filter(|_| found.len() < Self::LIMIT) {
            let traced = stack.frames.get(found.len()).copied();
            let Some((cfa, outer)) = unwind(inner, traced) else { break };
            match (traced, outer) {
                (Some(traced), Some((real, ..))) if contradicts(traced.kind, real) => return,
                (Some(_), None) => return,
                _ => {}
            }
            let (kind, isa) = outer.map_or((None, Isa::A64), |(kind, isa, _)| (Some(kind), isa));
            found.push(Anchor { cfa, kind, isa });
            level = outer.map(|(.., level)| level);
        }
        self.bases = Bases::default();
        let ids = stack.frames.iter().map(|frame| frame.id).chain([Some(stack.root)]);
        self.frames.extend(ids.zip(&found).filter_map(|(id, &anchor)| Some((id?, anchor))));
        if let Some(beyond) = found.get(stack.frames.len()..) {
            self.beyond.insert(stack.root, beyond.into());
        }
    }
}

/// A handler may change where it returns to, and a system call may be set to restart, so only calls must agree.
fn contradicts(traced: FrameKind, real: FrameKind) -> bool {
    match (traced, real) {
        (FrameKind::Call(a), FrameKind::Call(b)) => a != b,
        _ => std::mem::discriminant(&traced) != std::mem::discriminant(&real),
    }
}
