//! Writes the member of one epoch.

use std::io::{self, Write};
use std::sync::Arc;

use bytes::Bytes;
use etmdb_image::Image;
use rangemap::RangeSet;

use super::blocks::{BlockWriter, pack_index, unpack_index};
use super::index::{self, DoubtName, Event, Index, RegisterList, Span};
use super::pages::{self, Newer, PAGE};
use crate::journal::{Entry, Journal};
use crate::recording::code_table::FIRST_IMAGE;
use crate::state::{LogState, ProcessState};
use crate::system_calls::number::MMAP;
use crate::system_calls::{Change, Doubt};

/// A snapshot, and the system calls and signals from there to the next. Only the first epoch may lack a snapshot.
pub struct Epoch<'a> {
    pub snapshot: Option<&'a Arc<ProcessState>>,
    events: Vec<&'a Entry>,
}

impl<'a> Epoch<'a> {
    /// Returns a journal's epochs, oldest first.
    pub fn all_in(journal: &'a Journal) -> Vec<Self> {
        let mut epochs: Vec<Self> = Vec::new();
        for entry in &journal.entries {
            match (entry, epochs.last_mut()) {
                (Entry::Snapshot { state, .. }, _) => epochs.push(Self { snapshot: Some(state), events: Vec::new() }),
                (Entry::Syscall(_) | Entry::Signal(_), Some(epoch)) => epoch.events.push(entry),
                (Entry::Syscall(_) | Entry::Signal(_), None) => {
                    epochs.push(Self { snapshot: None, events: vec![entry] });
                }
                _ => {}
            }
        }
        epochs
    }

    /// Writes the member's contents. Returns the addresses of its extents, which are `next_extents` for the one before.
    ///
    /// The bytes of mapped files that it stores come out of `mapped_room`, and are left out once that is used up.
    pub fn write(
        &self,
        out: &mut dyn Write,
        number: usize,
        newer: &Newer<'_>,
        next_extents: &RangeSet<u64>,
        images: &[Arc<Image>],
        mapped_room: &mut u64,
    ) -> io::Result<RangeSet<u64>> {
        let mut data = BlockWriter::new(out);
        let snapshot = self.snapshot.map(|state| snapshot(state, newer, images, &mut data)).transpose()?;
        let mut events = Vec::new();
        let clocks = self.snapshot.and_then(|state| state.log.as_ref()).map(|log| log.clocks.words());
        events.extend(clocks.filter(|words| !words.is_empty()).map(|words| Event::SnapshotClocks(words.into())));
        for entry in &self.events {
            if let Entry::Syscall(call) = entry
                && call.clocks.iter().any(|clocks| !clocks.words().is_empty())
            {
                events.push(Event::CallClocks(call.clocks.each_ref().map(|clocks| clocks.words().into())));
            }
            match entry {
                Entry::Syscall(call) => events.push(Event::Syscall {
                    thread: call.thread.0,
                    ordinal: call.ordinal,
                    number: call.number,
                    arguments: call.arguments,
                    result: call.result,
                    is_overlapped: call.is_overlapped,
                    changes: changes(
                        &call.changes,
                        call.arguments[5],
                        images,
                        (call.number == MMAP).then_some(&mut *mapped_room),
                        &mut data,
                    )?,
                }),
                Entry::Signal(delivery) => {
                    events.extend(delivery.info.clone().map(Event::SignalInfo));
                    events.push(Event::Signal {
                        thread: delivery.thread.0,
                        ordinal: delivery.ordinal,
                        signal: delivery.signal,
                        registers: RegisterList::of(&delivery.registers),
                        changes: changes(&delivery.changes, 0, &[], None, &mut data)?,
                    });
                }
                _ => {}
            }
        }
        let blocks = data.finish()?;
        let index = Index { number: number as u64, blocks, next_extents: spans(next_extents), snapshot, events };
        out.write_all(&pack_index(&postcard::to_allocvec(&index).map_err(io::Error::other)?))?;
        Ok(index.snapshot.iter().flat_map(|snapshot| &snapshot.extents).filter_map(|(span, _)| span.range()).collect())
    }
}

/// Returns an epoch's member with its encoded index changed by `change`, and its checksum right for that. This lets a
/// fuzzer reach the parser behind the checksum.
pub fn rewrite_member(member: &Bytes, change: impl FnOnce(&mut Vec<u8>)) -> Option<Vec<u8>> {
    let (data, mut index) = unpack_index(member)?;
    change(&mut index);
    Some([&data[..], &pack_index(&index)].concat())
}

fn spans(ranges: &RangeSet<u64>) -> Vec<Span> {
    ranges.iter().map(Span::of).collect()
}

fn snapshot(
    state: &ProcessState,
    newer: &Newer<'_>,
    images: &[Arc<Image>],
    data: &mut BlockWriter<'_>,
) -> io::Result<index::Snapshot> {
    Ok(index::Snapshot {
        threads: state.threads.iter().map(|(thread, registers)| (thread.0, RegisterList::of(registers))).collect(),
        areas: state.areas.iter().map(index::Area::of).collect(),
        log: state.log.as_ref().map(log),
        changed: state.changed.as_ref().map(spans),
        unwritten: spans(&state.unwritten),
        extents: pages::extents(state, newer, images, data)?,
    })
}

fn log(LogState { counts, calls_in_progress, volatile, .. }: &LogState) -> index::Log {
    index::Log {
        counts: counts.iter().map(|(thread, &count)| (thread.0, count)).collect(),
        calls_in_progress: calls_in_progress.iter().map(|(thread, outputs)| (thread.0, spans(outputs))).collect(),
        volatile: volatile.iter().map(|(range, &doubt)| (Span::of(range), DoubtName::of(doubt))).collect(),
    }
}

/// Returns changes as they are saved, and writes their bytes. Any that `mmap` took from an image start at `offset`.
///
/// If there is a `room`, it limits the bytes that are written.
fn changes(
    changes: &[Change],
    offset: u64,
    images: &[Arc<Image>],
    mut room: Option<&mut u64>,
    data: &mut BlockWriter<'_>,
) -> io::Result<Vec<index::Change>> {
    let mut saved = Vec::new();
    for change in changes {
        match change {
            Change::Write(address, bytes) => {
                let (mut start, mut rest) = (*address, &bytes[..]);
                if let Some((file, length)) = longest_match(bytes, offset, images) {
                    saved.push(index::Change::WriteFile { span: Span { start, length: length as u64 }, file, offset });
                    (start, rest) = (start + length as u64, &rest[length..]);
                }
                let length = rest.len() as u64;
                if room.as_deref().is_some_and(|&room| room < length) {
                    saved.push(index::Change::Forget(Span { start, length }, DoubtName::of(Doubt::NotLogged)));
                } else if length > 0 {
                    if let Some(room) = &mut room {
                        **room -= length;
                    }
                    saved.push(index::Change::Write(Span { start, length }));
                    data.push(rest)?;
                }
            }
            Change::Zero(range) => saved.push(index::Change::Zero(Span::of(range))),
            Change::Forget(range, doubt) => saved.push(index::Change::Forget(Span::of(range), DoubtName::of(*doubt))),
            Change::Move(range, to) => saved.push(index::Change::Move(Span::of(range), *to)),
            Change::Volatile(range, doubt) => {
                saved.push(index::Change::Volatile(Span::of(range), DoubtName::of(*doubt)));
            }
            Change::Stable(range) => saved.push(index::Change::Stable(Span::of(range))),
        }
    }
    Ok(saved)
}

/// Returns the file that has most of the first pages of `bytes` at `offset`, and how many bytes those are.
fn longest_match(bytes: &[u8], offset: u64, images: &[Arc<Image>]) -> Option<(usize, usize)> {
    let matches = images.iter().enumerate().filter_map(|(index, image)| {
        let pages = image.bytes.get(usize::try_from(offset).ok()?..)?.chunks_exact(PAGE).zip(bytes.chunks_exact(PAGE));
        let count = pages.take_while(|(theirs, ours)| theirs == ours).count();
        (count > 0).then_some((FIRST_IMAGE + index, count * PAGE))
    });
    matches.max_by_key(|&(_, length)| length)
}
