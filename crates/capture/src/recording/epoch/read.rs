//! Turns the members of epochs back into a journal's entries.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_core::ThreadId;
use rangemap::RangeSet;

use super::blocks::{Blocks, unpack_index};
use super::index::{self, Contents, Event, Index, Span};
use super::memory::{Layer, Memory, Source};
use crate::clocks::Clocks;
use crate::core_file::Core;
use crate::delivery::Delivery;
use crate::journal::Entry;
use crate::limits::{KERNEL_BYTES, THREADS};
use crate::recording::archive::EPOCHS;
use crate::state::{LogState, ProcessState};
use crate::system_calls::{Call, Change, Doubt};
use crate::unstable::EVERYWHERE;

/// The entries of each epoch that have not yet been given their place in the journal. A lost epoch has none.
pub struct Epochs(Vec<std::vec::IntoIter<Entry>>);

impl Epochs {
    /// Reads `count` epochs, and notes any that are lost. `files` are the manifest's, where they are sound.
    pub fn read(
        count: usize,
        members: &HashMap<String, Bytes>,
        files: &[Option<Bytes>],
        core: Option<Core>,
        notes: &mut Vec<String>,
    ) -> Self {
        let member = |number: usize| members.get(&format!("{EPOCHS}{number}"));
        let (mut layers, mut indexes, mut damaged) = (Vec::new(), Vec::<Option<Outline>>::new(), Vec::new());
        for number in 0..count {
            match member(number).and_then(|bytes| parse(bytes, number, files)) {
                Some((layer, outline)) => {
                    if layer.blocks.has_damage() {
                        damaged.push(number);
                    }
                    layers.push(layer);
                    indexes.push(Some(outline));
                }
                None => {
                    let before = indexes.last().and_then(Option::as_ref);
                    let lost = before.map_or(vec![EVERYWHERE], |before| before.next_extents.iter().cloned().collect());
                    let extents = lost.into_iter().map(|range| (range, Source::Unknown)).collect();
                    layers.push(Layer { extents, ..Layer::default() });
                    indexes.push(None);
                }
            }
        }

        let memory = Arc::new(Memory::new(layers, core));
        let mut reader = EntryReader { memory, files, epoch: 0, offset: 0, room: KERNEL_BYTES, is_full: false };
        let left_out = (0..count).take_while(|&number| member(number).is_none()).count();
        let mut epochs = Vec::new();
        // The newest have first call on the room for what the kernel wrote.
        while let Some(outline) = indexes.pop() {
            let number = indexes.len();
            let entries = outline.and_then(|outline| reader.entries(number, outline));
            if entries.is_none() && number >= left_out {
                damaged.push(number);
            }
            epochs.push(entries.unwrap_or_default());
        }
        epochs.reverse();
        // A snapshot's changes are from the one before, so they say nothing of any that came before a loss.
        for number in 1..count {
            if epochs[number - 1].is_empty()
                && let Some(Entry::Snapshot { state, .. }) = epochs[number].first_mut()
                && let Some(state) = Arc::get_mut(state)
            {
                state.changed = None;
                state.unwritten.clear();
            }
        }

        if left_out > 0 {
            notes.push(format!(
                "The recording lacks the oldest {left_out} of its {count} epochs: the disk was short, or the file is \
                 cut. The path is whole, but most values there are unknown."
            ));
        }
        damaged.sort_unstable();
        damaged.dedup();
        notes.extend(damaged.first().map(|first| damage_note(*first, damaged.len())));
        if reader.is_full {
            notes.push("The recording's system calls wrote too much to load. What the oldest wrote is unknown.".into());
        }
        Self(epochs.into_iter().map(Vec::into_iter).collect())
    }

    /// Returns the next `count` entries of an epoch, as far as it has them. Returns `None` if there is no such epoch.
    pub fn take(&mut self, number: usize, count: usize) -> Option<impl Iterator<Item = Entry>> {
        Some(self.0.get_mut(number)?.take(count))
    }
}

fn damage_note(first: usize, count: usize) -> String {
    let others = if count > 1 { format!(", and so are {} later epochs", count - 1) } else { String::new() };
    format!(
        "The recording's {EPOCHS}{first} is cut short or damaged{others}. The path is whole, but the values that \
         came from the damaged part are unknown."
    )
}

/// An epoch whose extents have been checked.
struct Outline {
    index: Index,
    next_extents: RangeSet<u64>,
    /// The offset in its data at which the extents' bytes end.
    stored: u64,
}

/// Returns an epoch's layer and the rest of it, or `None` if its index is damaged.
fn parse(member: &Bytes, number: usize, files: &[Option<Bytes>]) -> Option<(Layer, Outline)> {
    let (data, encoded) = unpack_index(member)?;
    let mut index: Index = postcard::from_bytes(&encoded).ok()?;
    if index.number != number as u64 || number > 0 && index.snapshot.is_none() {
        return None;
    }
    let saved = index.snapshot.as_mut().map(|snapshot| std::mem::take(&mut snapshot.extents)).unwrap_or_default();
    let (mut extents, mut stored, mut end) = (Vec::new(), 0, 0);
    for (span, contents) in saved {
        let range = span.range().filter(|range| range.start >= end && !range.is_empty())?;
        end = range.end;
        let source = match contents {
            Contents::Unknown => Source::Unknown,
            Contents::Zero => Source::Zero,
            Contents::Stored => {
                // Extents do not overlap, so their lengths have a sum.
                stored += span.length;
                Source::Stored(stored - span.length)
            }
            Contents::File { file, offset } => part(files, file, offset, span).map_or(Source::Unknown, Source::File),
        };
        extents.push((range, source));
    }
    let layer = Layer { extents, blocks: Blocks::check(data, &index.blocks)? };
    Some((layer, Outline { next_extents: ranges(&index.next_extents)?, index, stored }))
}

/// Returns the bytes of a file that a span holds, unless the file is damaged or too short.
fn part(files: &[Option<Bytes>], file: usize, offset: u64, span: Span) -> Option<Bytes> {
    let bytes = files.get(file)?.as_ref()?;
    Some(bytes.slice_ref(bytes.get(usize::try_from(offset).ok()?..)?.get(..usize::try_from(span.length).ok()?)?))
}

fn filled(span: Span) -> Option<Range<u64>> {
    span.range().filter(|range| !range.is_empty())
}

fn ranges(spans: &[Span]) -> Option<RangeSet<u64>> {
    spans.iter().copied().map(filled).collect()
}

fn thread_id(id: u32) -> Option<ThreadId> {
    (id != 0).then_some(ThreadId(id))
}

fn log_state(log: &index::Log) -> Option<LogState> {
    let calls = log.calls_in_progress.iter().map(|(id, outputs)| Some((thread_id(*id)?, ranges(outputs)?)));
    let volatile = log.volatile.iter().map(|(span, name)| Some((filled(*span)?, name.doubt())));
    Some(LogState {
        counts: log.counts.iter().map(|&(id, count)| Some((thread_id(id)?, ordinal(count)?))).collect::<Option<_>>()?,
        calls_in_progress: calls.collect::<Option<_>>()?,
        volatile: volatile.collect::<Option<_>>()?,
        clocks: Clocks::default(),
    })
}

/// Returns a count of calls, unless it is so large that counting on from it could overflow.
fn ordinal(count: u64) -> Option<u64> {
    (count < 1 << 62).then_some(count)
}

/// Makes entries of indexes. Each method returns `None` for what no writer puts in one.
struct EntryReader<'a> {
    memory: Arc<Memory>,
    files: &'a [Option<Bytes>],
    /// The epoch that is being read, and the offset in its data of the next write's bytes.
    epoch: usize,
    offset: u64,
    /// How many more bytes of writes may be unpacked, and whether any have been refused.
    room: u64,
    is_full: bool,
}

impl EntryReader<'_> {
    fn entries(&mut self, epoch: usize, Outline { index, stored, .. }: Outline) -> Option<Vec<Entry>> {
        (self.epoch, self.offset) = (epoch, stored);
        let mut entries = Vec::new();
        if let Some(snapshot) = &index.snapshot {
            let mut state = self.state(snapshot)?;
            if let (Some(log), Some(Event::SnapshotClocks(words))) = (&mut state.log, index.events.first()) {
                log.clocks = words.iter().copied().collect();
            }
            entries.push(Entry::snapshot(state, 0));
        }
        let mut next_clocks: [Clocks; 2] = Default::default();
        let mut next_info = None;
        for event in index.events {
            match event {
                Event::Syscall { thread, ordinal: count, number, arguments, result, is_overlapped, changes } => {
                    let (thread, ordinal, changes) = (thread_id(thread)?, ordinal(count)?, self.changes(changes)?);
                    let clocks = std::mem::take(&mut next_clocks);
                    let call = Call { thread, ordinal, number, arguments, result, is_overlapped, changes, clocks };
                    entries.push(Entry::Syscall(Arc::new(call)));
                }
                Event::Signal { thread, ordinal: count, signal, registers, changes } => {
                    let (thread, ordinal, changes) = (thread_id(thread)?, ordinal(count)?, self.changes(changes)?);
                    let (info, registers) = (next_info.take(), registers.registers());
                    let delivery = Delivery { thread, ordinal, signal, info, registers, changes };
                    entries.push(Entry::Signal(Arc::new(delivery)));
                }
                Event::CallClocks(ends) => next_clocks = ends.map(Clocks::from_iter),
                Event::SignalInfo(info) => next_info = Some(info),
                Event::SnapshotClocks(_) => {}
            }
        }
        Some(entries)
    }

    fn state(&self, snapshot: &index::Snapshot) -> Option<ProcessState> {
        THREADS.check("it", snapshot.threads.len()).ok()?;
        let threads = snapshot.threads.iter().map(|(id, list)| Some((thread_id(*id)?, list.registers())));
        let areas = index::Area::list(&snapshot.areas)?;
        let addresses: Vec<_> = areas.iter().map(|area| area.range.start.0..area.range.end.0).collect();
        let (memory, epoch) = (self.memory.clone(), self.epoch);
        Some(ProcessState {
            threads: threads.collect::<Option<_>>()?,
            areas,
            read: Box::new(move |address, buffer| memory.read(epoch, &addresses, address, buffer)),
            log: match &snapshot.log {
                Some(log) => Some(log_state(log)?),
                None => None,
            },
            changed: snapshot.changed.as_deref().and_then(ranges),
            unwritten: ranges(&snapshot.unwritten).unwrap_or_default(),
        })
    }

    fn changes(&mut self, saved: Vec<index::Change>) -> Option<Vec<Change>> {
        let mut changes = Vec::with_capacity(saved.len());
        for change in saved {
            let Some(range) = Some(change.span().range()?).filter(|range| !range.is_empty()) else { continue };
            let write = |bytes: Option<Bytes>| match bytes {
                Some(bytes) => Change::Write(range.start, bytes),
                None => Change::Forget(range.clone(), Doubt::NotLogged),
            };
            changes.push(match change {
                index::Change::Write(span) => {
                    let start = self.offset;
                    self.offset = start.checked_add(span.length)?;
                    write(self.unpack(start..self.offset))
                }
                index::Change::WriteFile { span, file, offset } => write(part(self.files, file, offset, span)),
                index::Change::Zero(_) => Change::Zero(range),
                index::Change::Forget(_, name) => Change::Forget(range, name.doubt()),
                index::Change::Move(span, to) => Change::Move(range, Span { start: to, ..span }.range()?.start),
                index::Change::Volatile(_, name) => Change::Volatile(range, name.doubt()),
                index::Change::Stable(_) => Change::Stable(range),
            });
        }
        Some(changes)
    }

    /// Returns a part of the epoch's data, unless it is damaged or there is no more room.
    fn unpack(&mut self, mut part: Range<u64>) -> Option<Bytes> {
        if part.end - part.start > self.room {
            self.is_full = true;
            return None;
        }
        let mut bytes = Vec::new();
        while !part.is_empty() {
            let piece = Some(self.memory.stored(self.epoch, part.start)).filter(|piece| !piece.is_empty())?;
            let length = (part.end - part.start).min(piece.len() as u64);
            bytes.extend_from_slice(&piece[..length as usize]);
            part.start += length;
            self.room -= length;
        }
        bytes.shrink_to_fit();
        Some(bytes.into())
    }
}
