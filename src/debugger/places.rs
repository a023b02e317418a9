//! Jumping to places in the history: `record goto` and bookmarks.

use std::collections::BTreeMap;

use etmdb_core::{Address, ThreadId, parse_number};
use etmdb_history::{History, Position};
use gdbstub_target::Result;

use super::{Debugger, failure, recorded};
use crate::report::Plain;

type Places = BTreeMap<ThreadId, Position>;

#[derive(Clone)]
pub(super) struct Bookmark {
    number: u64,
    thread: ThreadId,
    pc: Address,
    /// Of every thread, and the one whose place gave the time.
    places: Places,
    lead: ThreadId,
    /// A history that starts again gives its last number to a new place.
    is_lost: bool,
}

impl Debugger {
    pub(super) fn goto(&mut self, thread: ThreadId, place: &str) -> Result<String> {
        // A thread that has no history can bring the others back too.
        if place == "end" && !self.positions.is_empty() {
            return Ok(self.jump(thread, thread, &self.ends()));
        }
        let (here, history) = (self.position(thread), recorded(&self.histories, thread)?);
        let position = match place {
            "begin" | "start" => history.first(),
            "end" => history.last(),
            "call" => (self.cursor.call_of(history, here))
                .ok_or_else(|| failure("The call of this function is not in the history."))?,
            "" => return Err(failure("Command requires an argument: begin, end, or an instruction number.")),
            _ => Position(number(place)?),
        };
        check(history, position)?;
        let mut places = if position == history.last() { self.ends() } else { self.others_when(thread, position) };
        places.insert(thread, position);
        Ok(self.jump(thread, thread, &places))
    }

    fn ends(&self) -> Places {
        self.histories.iter().map(|(thread, history)| (thread, history.last())).collect()
    }

    /// All the threads go along, so that a continue from there meets the hits that are nearest in time.
    fn jump(&mut self, selected: ThreadId, lead: ThreadId, places: &Places) -> String {
        let from = self.position(selected);
        self.client.jumped_from = self.histories.get(selected).and_then(|history| self.cursor.pc(history, from));
        for (&thread, &position) in places {
            let Some(history) = self.history(thread) else { continue };
            self.move_to(thread, position.clamp(history.first(), history.last()));
        }
        self.client.bystanders = self.positions.keys().copied().filter(|&thread| thread != lead).collect();
        (self.current, self.lead) = (selected, Some(lead));
        (self.client.pagers, self.client.has_drifted, self.client.had_drifted) = Default::default();
        self.client.has_gone_back = true;
        self.client.old_values.note_jump();
        let mut lines = self.explain_frames(selected);
        lines.extend(self.announce_stand_ins(selected));
        lines.extend(self.explain_exit(selected).filter(|_| !self.positions.contains_key(&selected)));
        lines.into_iter().map(|line| line + "\n").collect()
    }

    pub(super) fn bookmark(&mut self, thread: ThreadId) -> Result<String> {
        let position = self.position(thread);
        let history = recorded(&self.histories, thread)?;
        let pc = self.cursor.pc(history, position).unwrap_or_default();
        let line = history.space_at(position).and_then(|space| space.line(pc));
        self.bookmarks_made += 1;
        let places = self.histories.iter().map(|(thread, _)| (thread, self.position(thread))).collect();
        self.bookmarks.push(Bookmark {
            number: self.bookmarks_made,
            thread,
            pc,
            places,
            lead: self.lead(),
            is_lost: false,
        });
        Ok(format!("Saved bookmark {} at {pc} (line {})\n", self.bookmarks_made, line.map_or(0, |line| line.line)))
    }

    pub(super) fn goto_bookmark(&mut self, thread: ThreadId, which: &str) -> Result<String> {
        if matches!(which, "" | "begin" | "start" | "end") {
            return self.goto(thread, which);
        }
        let Bookmark { thread: owner, lead, places, is_lost, .. } = self.bookmarks[self.find_bookmark(which)?].clone();
        if is_lost {
            return Err(failure("History has started again since that bookmark was made, so its place is gone."));
        }
        check(recorded(&self.histories, owner)?, places[&owner])?;
        // A thread that was born later goes to its start.
        let place =
            |(thread, history): (_, &History)| (thread, places.get(&thread).copied().unwrap_or(history.first()));
        let text = self.jump(thread, lead, &self.histories.iter().map(place).collect());
        Ok(if owner == thread {
            text
        } else {
            format!("That bookmark is in another thread: see `thread find {owner}`.\n")
        })
    }

    pub(super) fn lose_bookmarks(&mut self) {
        self.bookmarks.iter_mut().for_each(|bookmark| bookmark.is_lost = true);
    }

    pub(super) fn list_bookmarks(&self) -> String {
        let rows = self.bookmarks.iter().map(|Bookmark { number, thread, pc, places, .. }| {
            let position = places[thread];
            format!("   {number}       {pc}    instruction {position} of thread {thread}\n")
        });
        if self.bookmarks.is_empty() { "No bookmarks.\n".into() } else { rows.collect() }
    }

    pub(super) fn delete_bookmarks(&mut self, numbers: &str) -> Result<String> {
        if numbers.is_empty() {
            self.bookmarks.clear();
        }
        for which in numbers.split_whitespace() {
            self.bookmarks.remove(self.find_bookmark(which)?);
        }
        Ok(String::new())
    }

    fn find_bookmark(&self, which: &str) -> Result<usize> {
        let wanted = number(which)?;
        let index = self.bookmarks.iter().position(|bookmark| bookmark.number == wanted);
        index.ok_or_else(|| failure(format!("No bookmark #{wanted}. `info bookmarks` lists them.")))
    }
}

fn check(history: &History, position: Position) -> Result<()> {
    let (first, last) = (history.first(), history.last());
    let is_inside = (first..=last).contains(&position);
    is_inside
        .then_some(())
        .ok_or_else(|| failure(format!("No such instruction: the history goes from {first} to {last}.")))
}

fn number(text: &str) -> Result<u64> {
    parse_number(text).ok_or_else(|| failure(format!("'{}' is not a number.", Plain(text))))
}
