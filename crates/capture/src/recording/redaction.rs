//! Takes out of a recording the memory that the program has kept from cores with `MADV_DONTDUMP`.
//!
//! An address is left out at all times, whichever mapping had it. That errs on the side of hiding too much. Only the
//! core is known to be from after any exec, and so to have nothing of an earlier program.

use std::ops::Range;
use std::sync::Arc;

use etmdb_core::Address;
use etmdb_image::{Area, CoreContents};
use rangemap::RangeSet;

use crate::core_file::CoreSource;
use crate::delivery::Delivery;
use crate::journal::{Entry, Journal};
use crate::state::ProcessState;
use crate::system_calls::{Call, Change, Doubt};

/// The addresses that a process is known to have marked `MADV_DONTDUMP` at any time.
#[derive(Clone, Debug, Default)]
pub struct DontDumpMarks {
    /// The addresses that its present program has marked.
    own: RangeSet<u64>,
    /// The addresses that were marked by programs which an exec has replaced.
    earlier: RangeSet<u64>,
}

impl DontDumpMarks {
    /// Notes that the present program has marked some addresses.
    pub fn add(&mut self, ranges: impl IntoIterator<Item = Range<u64>>) {
        self.own.extend(ranges);
    }

    /// Notes that another program has replaced the present one.
    pub fn note_exec(&mut self) {
        self.earlier.extend(std::mem::take(&mut self.own));
    }
}

/// Makes copies of a journal and a core in which some memory is unknown.
pub struct Redaction {
    hidden: Arc<RangeSet<u64>>,
}

impl Redaction {
    /// Returns the one for a journal, which may reach back to any program.
    pub fn for_journal(marks: &DontDumpMarks, journal: &Journal) -> Self {
        Self::new(&marks.own | &marks.earlier, journal)
    }

    /// Returns the one for the core at the end of a journal.
    pub fn for_core(marks: &DontDumpMarks, journal: &Journal) -> Self {
        Self::new(marks.own.clone(), journal)
    }

    /// Returns one that hides some addresses, and those from which the journal shows memory moving to them.
    fn new(mut hidden: RangeSet<u64>, journal: &Journal) -> Self {
        for entry in journal.entries.iter().rev() {
            let Entry::Syscall(call) = entry else { continue };
            for change in &call.changes {
                let Change::Move(from, to) = change else { continue };
                let target = *to..to.saturating_add(from.end.saturating_sub(from.start));
                for (part, is_hidden) in divide(&target, &hidden) {
                    if is_hidden {
                        hidden.insert(from.start + (part.start - to)..from.start + (part.end - to));
                    }
                }
            }
        }
        Self { hidden: Arc::new(hidden) }
    }

    pub fn journal(&self, journal: &Journal) -> Journal {
        let mut journal = journal.clone();
        if self.hidden.is_empty() {
            return journal;
        }
        for entry in &mut journal.entries {
            match entry {
                Entry::Snapshot { state, .. } => *state = Arc::new(self.snapshot(state.clone())),
                Entry::Syscall(call) => {
                    *call = Arc::new(Call { changes: self.changes(&call.changes), ..Call::clone(call) });
                }
                Entry::Signal(delivery) => {
                    let changes = self.changes(&delivery.changes);
                    *delivery = Arc::new(Delivery { changes, ..Delivery::clone(delivery) });
                }
                Entry::Trace(_) | Entry::Together(..) | Entry::Stop { .. } | Entry::Moved(_) | Entry::Edit { .. } => {}
            }
        }
        journal
    }

    pub fn core(&self, core: &CoreSource) -> CoreSource {
        CoreSource { areas: self.areas(&core.areas), ..core.clone() }
    }

    fn snapshot(&self, state: Arc<ProcessState>) -> ProcessState {
        let hidden = self.hidden.clone();
        ProcessState {
            threads: state.threads.clone(),
            areas: self.areas(&state.areas),
            log: state.log.clone(),
            changed: state.changed.clone(),
            unwritten: state.unwritten.clone(),
            read: Box::new(move |address, buffer| {
                let wanted = address.0..address.0.saturating_add(buffer.len() as u64);
                let end = hidden.overlapping(&wanted).next().map_or(wanted.end, |range| range.start);
                (state.read)(address, &mut buffer[..end.saturating_sub(wanted.start) as usize])
            }),
        }
    }

    /// Returns the areas, divided so that each hidden part is one of which nothing is kept.
    fn areas(&self, areas: &[Area]) -> Vec<Area> {
        let mut parts = Vec::new();
        for area in areas {
            for (range, is_hidden) in divide(&(area.range.start.0..area.range.end.0), &self.hidden) {
                let skipped = range.start - area.range.start.0;
                let is_dropped = is_hidden || area.keep == CoreContents::Headers && skipped > 0;
                // A core's reader takes a read-only part that has no bytes from its file, which this may differ from.
                let may_differ_from_file = is_hidden && area.file.is_some() && area.keep == CoreContents::All;
                parts.push(Area {
                    range: Address(range.start)..Address(range.end),
                    writable: area.writable || may_differ_from_file,
                    file: area.file.clone().map(|(path, offset)| (path, offset.saturating_add(skipped))),
                    keep: if is_dropped { CoreContents::Nothing } else { area.keep },
                    ..*area
                });
            }
        }
        parts
    }

    /// Returns the changes, with a `Forget` wherever one gives the contents of hidden memory.
    fn changes(&self, changes: &[Change]) -> Vec<Change> {
        let mut parts = Vec::new();
        for change in changes {
            let (range, bytes) = match change {
                Change::Write(start, bytes) => (*start..start.saturating_add(bytes.len() as u64), Some(bytes)),
                Change::Zero(range) => (range.clone(), None),
                Change::Forget(..) | Change::Move(..) | Change::Volatile(..) | Change::Stable(_) => {
                    parts.push(change.clone());
                    continue;
                }
            };
            let offset = |address: u64| (address - range.start) as usize;
            for (part, is_hidden) in divide(&range, &self.hidden) {
                parts.push(match bytes {
                    _ if is_hidden => Change::Forget(part, Doubt::KeptFromCores),
                    Some(bytes) => Change::Write(part.start, bytes.slice(offset(part.start)..offset(part.end))),
                    None => Change::Zero(part),
                });
            }
        }
        parts
    }
}

/// Returns the parts of a range in order, each with whether it is in `set`.
fn divide(range: &Range<u64>, set: &RangeSet<u64>) -> Vec<(Range<u64>, bool)> {
    let (mut parts, mut done) = (Vec::new(), range.start);
    for inside in set.overlapping(range) {
        let (start, end) = (inside.start.max(range.start), inside.end.min(range.end));
        parts.extend([(done..start, false), (start..end, true)]);
        done = end;
    }
    parts.push((done..range.end, false));
    parts.retain(|(part, _)| !part.is_empty());
    parts
}
