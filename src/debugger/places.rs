//! Jumping to places in the history: `record goto` and bookmarks.

use gdbstub_target::{Result, ThreadId};

use super::{Debugger, failure, recorded};
use crate::history::Position;
use crate::image::{Address, parse_number};
use crate::report::Plain;

pub(super) struct Bookmark {
    number: u64,
    thread: ThreadId,
    position: Position,
    pc: Address,
}

impl Debugger {
    pub(super) fn goto(&mut self, thread: ThreadId, place: &str) -> Result<String> {
        let (here, history) = (self.position(thread), recorded(&self.histories, thread)?);
        let position = match place {
            "begin" | "start" => history.first(),
            "end" => {
                // A continue has moved them all, and the process can be changed only once they are all back.
                let end = history.last();
                self.positions.retain(|&other, _| other == thread);
                self.client.bystanders.clear();
                end
            }
            "call" => (self.cursor.call_of(history, here))
                .ok_or_else(|| failure("The call of this function is not in the history."))?,
            "" => return Err(failure("Command requires an argument: begin, end, or an instruction number.")),
            _ => Position(number(place)?),
        };
        self.jump(thread, position)
    }

    fn jump(&mut self, thread: ThreadId, position: Position) -> Result<String> {
        let history = recorded(&self.histories, thread)?;
        if !(history.first()..=history.last()).contains(&position) {
            let (first, last) = (history.first(), history.last());
            return Err(failure(format!("No such instruction: the history goes from {first} to {last}.")));
        }
        let from = self.position(thread);
        self.client.jumped_from = self.cursor.pc(history, from);
        self.move_to(thread, position);
        self.current = thread;
        self.client.pagers = Default::default();
        Ok(String::new())
    }

    pub(super) fn bookmark(&mut self, thread: ThreadId) -> Result<String> {
        let position = self.position(thread);
        let history = recorded(&self.histories, thread)?;
        let pc = self.cursor.pc(history, position).unwrap_or_default();
        let line = history.space_at(position).and_then(|space| space.line(pc));
        self.bookmarks_made += 1;
        self.bookmarks.push(Bookmark { number: self.bookmarks_made, thread, position, pc });
        Ok(format!("Saved bookmark {} at {pc} (line {})\n", self.bookmarks_made, line.map_or(0, |line| line.line)))
    }

    pub(super) fn goto_bookmark(&mut self, thread: ThreadId, which: &str) -> Result<String> {
        if matches!(which, "" | "begin" | "start" | "end") {
            return self.goto(thread, which);
        }
        let &Bookmark { thread: owner, position, .. } = &self.bookmarks[self.find_bookmark(which)?];
        if owner != thread {
            return Err(failure(format!("That bookmark is in thread {owner}. Select that thread first.")));
        }
        self.jump(thread, position)
    }

    pub(super) fn list_bookmarks(&self) -> String {
        let rows = self.bookmarks.iter().map(|Bookmark { number, thread, position, pc }| {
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

fn number(text: &str) -> Result<u64> {
    parse_number(text).ok_or_else(|| failure(format!("'{}' is not a number.", Plain(text))))
}
