//! Finds the real addresses of a thread's frames: from the stack at a stop, or from recovered values.

use std::collections::BTreeMap;

use etmdb_core::aarch64::{PC, SP};
use etmdb_core::{Address, Architecture, Registers, ThreadId};
use etmdb_decode::Exit;
use etmdb_frames::placing::AnyLayouts;
use etmdb_frames::{Anchors, ThreadState};
use etmdb_history::{Histories, Position};
use etmdb_values::Location;

use crate::context::Context;
use crate::times::recorded;

/// What has been learnt of where each thread's frames really are.
#[derive(Default)]
pub(crate) struct Anchoring(BTreeMap<ThreadId, ThreadAnchors>);

#[derive(Default)]
struct ThreadAnchors {
    anchors: Anchors,
    /// The end of the history when the real stack was last looked at.
    anchored_at: Option<Position>,
}

impl Anchoring {
    pub fn of(&mut self, thread: ThreadId) -> &mut Anchors {
        &mut self.0.entry(thread).or_default().anchors
    }

    /// Forgets the frames that have been dropped from the histories.
    pub fn prune(&mut self, histories: &Histories) {
        for (&thread, state) in &mut self.0 {
            state.anchors.retain(|id| histories.get(thread).is_some_and(|history| history.has_frame(id)));
        }
    }

    /// Learns where the frames at the end of the thread's history really are, unless that is done for this stop.
    pub fn anchor_end(&mut self, cx: &mut Context<'_>, layouts: &mut impl AnyLayouts, thread: ThreadId) {
        let Some(history) = recorded(cx.histories, thread).filter(|history| history.has_end_stack()) else { return };
        let end = history.end();
        let ThreadAnchors { anchors, anchored_at } = self.0.entry(thread).or_default();
        if *anchored_at == Some(end) {
            return;
        }
        *anchored_at = Some(end);
        let Some(mut registers) = cx.end.registers(thread) else { return };
        let space = cx.end.code(thread, Some(history));
        let architecture = cx.end.architecture();
        let Some(stack) = cx.cursor.stack(history, end) else { return };
        let read = &mut |address, buffer: &mut [u8]| cx.end.read_memory(address, buffer);
        anchors.learn(&stack, ThreadState { registers: &registers, read, space: &space, architecture }, layouts);

        // A return to the wrong place has lost the call stack, but it has changed nothing except the pc.
        let last = cx.cursor.runs_in(history, end - 1..end, |visit| Err(visit.run)).err();
        if let Some(last) = last
            && last.exit == Exit::Return
            && stack.frames.is_empty()
            && !architecture.is_aarch32()
            && let Some(stack) = cx.cursor.stack(history, end - 1)
        {
            registers.set(PC, last.start.0);
            let present = ThreadState { registers: &registers, read, space: &space, architecture };
            anchors.learn_at(end - 1, &stack, present, layouts);
        }
    }

    /// Tries to find real places for the frames at a position: by the `known` registers there, or else by the nearest
    /// stops on either side. Returns `None` if nothing can have changed.
    pub fn anchor_in_past(
        &mut self,
        cx: &mut Context<'_>,
        layouts: &mut impl AnyLayouts,
        (thread, position): (ThreadId, Position),
        known: &Registers,
    ) -> Option<()> {
        const ENOUGH_FRAMES: usize = 64;
        let history = cx.histories.get(thread)?;
        let stack = cx.cursor.inner_stack(history, position, ENOUGH_FRAMES)?;
        if !self.of(thread).may_move(&stack) {
            return None;
        }
        if known.get(SP).is_some() {
            return self.anchor_at(cx, layouts, (thread, position), known.clone());
        }
        let stops = cx.values().snapshots().iter().filter_map(|snapshot| {
            let at = snapshot.positions.get(&thread).copied().unwrap_or(Position::FIRST);
            Some((at, snapshot.departure.as_ref()?.threads.get(&thread)?))
        });
        let before = stops.clone().rfind(|&(at, _)| (history.first()..=position).contains(&at));
        let after = stops.clone().find(|&(at, _)| position < at && at < history.end());
        let stops: Vec<_> = before.into_iter().chain(after).map(|(at, registers)| (at, registers.clone())).collect();
        for (at, registers) in stops {
            if cx.cursor.pc(history, at) == registers.get_u64(PC).map(Address) {
                self.anchor_at(cx, layouts, (thread, at), registers);
            }
        }
        Some(())
    }

    /// Learns where the frames at a position really are, from the thread's registers there.
    fn anchor_at(
        &mut self,
        cx: &mut Context<'_>,
        layouts: &mut impl AnyLayouts,
        (thread, position): (ThreadId, Position),
        mut registers: Registers,
    ) -> Option<()> {
        // Slots are needed only for frames of unknown size, and each costs a search.
        const MOST_READS: usize = 64;
        let histories = cx.histories;
        let history = histories.get(thread)?;
        let stack = cx.cursor.stack(history, position)?;
        let space = history.space_at(position)?;
        registers.set(PC, cx.cursor.pc(history, position)?.0);
        let values = cx.values();
        let mut reads = 0..MOST_READS;
        let read = &mut |address, buffer: &mut [u8]| {
            let length = reads.next().map_or(0, |_| buffer.len().min(16));
            let bytes = values.read(histories, thread, position, Location::At(address), length);
            let mut known = 0;
            for (out, byte) in buffer.iter_mut().zip(bytes.into_iter().map_while(|byte| byte)) {
                *out = byte;
                known += 1;
            }
            known
        };
        let present = ThreadState { registers: &registers, read, space, architecture: Architecture::BASE_AARCH64 };
        self.of(thread).learn_at(position, &stack, present, layouts);
        Some(())
    }
}
