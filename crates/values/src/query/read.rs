//! Reads memory at a time within a solved window.

use etmdb_history::Direction;

use super::overlap::Overlap;
use crate::algebra::{Graph, Value, Word};
use crate::interpreter::{Content, Effect, EffectKind, Extent, Time, Transcript, intersect};
use crate::solver::Window;

/// Sets the bytes of `buffer` that are known at a time, and leaves the others.
pub fn read_memory(window: &Window, address: Value, time: Time, buffer: &mut [Option<u8>]) {
    let Transcript { graph, effects, environment, .. } = &window.transcript;
    let wanted = Extent::new(graph, address, buffer.len() as u64);
    let buffer = &mut buffer[..wanted.len() as usize];
    let (earlier, later) = effects.split_at(effects.partition_point(|effect| effect.time <= time));
    read_side(window, &wanted, earlier.iter().rev(), Direction::Backward, buffer);
    if buffer.contains(&None) {
        read_side(window, &wanted, later.iter(), Direction::Forward, buffer);
    }
    if environment.is_volatile(graph, &wanted, time) {
        for (offset, byte) in (0..).zip(&mut *buffer) {
            let own = Extent::new(graph, address.plus(offset), 1);
            let is_read_only = own.is_concrete() && window.exit.memory.is_read_only(&own.range);
            if !is_read_only && environment.is_volatile(graph, &own, time) {
                *byte = None;
            }
        }
    }
}

/// Fills in bytes from the effects on one side of a time, nearest first, and then from the state beyond them.
///
/// A load on either side shows a byte, and so does an earlier store. Nothing beyond a write to the byte does.
fn read_side<'a>(
    window: &Window,
    wanted: &Extent,
    effects: impl Iterator<Item = &'a Effect>,
    side: Direction,
    buffer: &mut [Option<u8>],
) {
    let graph = &window.transcript.graph;
    let edge = if side == Direction::Backward { &window.entry.memory } else { &window.exit.memory };
    let mut is_read_only = wanted.is_concrete() && edge.is_read_only(&wanted.range);
    // The bytes that were not known, and that no write has been met for yet.
    let mut open: Vec<bool> = buffer.iter().map(Option::is_none).collect();
    // Whether a write to an unknown place has been met. Only read-only memory can be known beyond that.
    let mut is_clobbered = false;
    for effect in effects {
        match effect.kind {
            EffectKind::Load { access, value, is_volatile, .. } => {
                if !is_volatile && !is_clobbered {
                    let extent = Extent::new(graph, access.address, access.size.into());
                    for (to, from) in shared_bytes(wanted, &extent).filter(|&(to, _)| open[to]) {
                        buffer[to] = buffer[to].or(graph.bits(value).byte(from as u32));
                    }
                }
                continue;
            }
            EffectKind::Remap { address, length } => {
                is_read_only &= !intersect(&Extent::up_to(graph, address, length).bounds, &wanted.bounds);
            }
            EffectKind::Gap => return,
            _ => match Overlap::of_write(graph, effect, wanted) {
                Overlap::None => continue,
                Overlap::Maybe => is_clobbered = true,
                Overlap::Within(extent) => {
                    for (to, _) in shared_bytes(wanted, &extent) {
                        open[to] = false;
                    }
                }
                Overlap::Exactly(extent) => {
                    for (to, from) in shared_bytes(wanted, &extent) {
                        if open[to] && side == Direction::Backward && !is_clobbered {
                            buffer[to] = buffer[to].or(written_byte(graph, effect, from));
                        }
                        open[to] = false;
                    }
                }
            },
        }
        if (is_clobbered && !is_read_only) || !open.contains(&true) {
            return;
        }
    }
    if wanted.is_concrete() {
        let mut at_edge = vec![None; buffer.len()];
        edge.read(wanted.range.start, &mut at_edge);
        for ((out, byte), is_open) in buffer.iter_mut().zip(at_edge).zip(open) {
            if is_open {
                *out = out.or(byte);
            }
        }
    }
}

/// Returns the bytes that two extents share, by their indexes in each.
fn shared_bytes(a: &Extent, b: &Extent) -> impl Iterator<Item = (usize, usize)> + use<> {
    let (a_start, b_start) = (a.range.start, b.range.start);
    let shared = if a.class == b.class { a_start.max(b_start)..a.range.end.min(b.range.end) } else { 0..0 };
    shared.map(move |at| ((at - a_start) as usize, (at - b_start) as usize))
}

/// Returns one byte of what an effect wrote, if that is known.
fn written_byte(graph: &Graph, effect: &Effect, index: usize) -> Option<u8> {
    match &effect.kind {
        EffectKind::Store { value, .. } => graph.bits(*value).byte(index as u32),
        EffectKind::Fill { content: Content::Zero, .. } => Some(0),
        EffectKind::Fill { content: Content::Bytes(bytes), .. } => bytes.get(index).copied(),
        _ => None,
    }
}
