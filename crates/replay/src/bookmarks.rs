//! Places in the history that the user has asked to remember.

use std::collections::BTreeMap;

use etmdb_core::{Address, ThreadId};
use etmdb_history::{Cursor, Histories, History, Position};

use crate::error::{Error, Result};
use crate::jump::{Jump, check_inside};
use crate::places::Places;
use crate::times::recorded;

/// The places of all the threads at one moment.
#[derive(Clone)]
pub struct Bookmark {
    /// The number by which the user knows it.
    pub number: u64,
    /// The thread that it was made in.
    pub thread: ThreadId,
    /// The position in that thread's history.
    pub position: Position,
    /// The pc at that position.
    pub pc: Address,
    positions: BTreeMap<ThreadId, Position>,
    /// The thread whose place gave the time.
    lead: ThreadId,
    /// [`Bookmarks::restarts`] when it was made.
    restarts: u64,
}

/// The bookmarks, oldest first.
#[derive(Default)]
pub struct Bookmarks {
    list: Vec<Bookmark>,
    made: u64,
    /// How often the history has started again. It then gives its last number to a new place.
    restarts: u64,
}

impl Bookmarks {
    /// Returns all of them.
    pub fn all(&self) -> &[Bookmark] {
        &self.list
    }

    /// Returns the one with this number.
    pub fn get(&self, number: u64) -> Result<&Bookmark> {
        Ok(&self.list[self.index(number)?])
    }

    /// Deletes the one with this number.
    pub fn delete(&mut self, number: u64) -> Result<()> {
        self.list.remove(self.index(number)?);
        Ok(())
    }

    /// Deletes all of them. Their numbers are not used again.
    pub fn delete_all(&mut self) {
        self.list.clear();
    }

    pub(crate) fn note_restart(&mut self) {
        self.restarts += 1;
    }

    pub(crate) fn add(
        &mut self,
        histories: &Histories,
        cursor: &mut Cursor,
        places: &Places,
        thread: ThreadId,
    ) -> Result<Bookmark> {
        let history = recorded(histories, thread).ok_or(Error::NoTrace)?;
        let position = places.position(histories, thread);
        self.made += 1;
        let bookmark = Bookmark {
            number: self.made,
            thread,
            position,
            pc: cursor.pc(history, position).unwrap_or_default(),
            positions: histories.iter().map(|(thread, _)| (thread, places.position(histories, thread))).collect(),
            lead: places.lead(),
            restarts: self.restarts,
        };
        self.list.push(bookmark.clone());
        Ok(bookmark)
    }

    pub(crate) fn jump_to(&self, histories: &Histories, number: u64) -> Result<Jump> {
        let bookmark = self.get(number)?;
        if bookmark.restarts != self.restarts {
            return Err(Error::BookmarkLost(number));
        }
        check_inside(recorded(histories, bookmark.thread).ok_or(Error::NoTrace)?, bookmark.position)?;
        // A thread that was born later goes to its start.
        let place = |(thread, history): (_, &History)| {
            (thread, bookmark.positions.get(&thread).copied().unwrap_or(history.first()))
        };
        Ok(Jump { lead: bookmark.lead, positions: histories.iter().map(place).collect() })
    }

    fn index(&self, number: u64) -> Result<usize> {
        self.list.iter().position(|bookmark| bookmark.number == number).ok_or(Error::NoSuchBookmark(number))
    }
}
