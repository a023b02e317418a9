//! Traces a single thread, with one event that follows it from CPU to CPU. It has any sink to itself.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use etmdb_core::ThreadId;
use etmdb_decode::{Chunk, Loss};
use etmdb_image::AddressSpace;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::buffer;
use super::event::{Area, Ring};
use super::ledger::{Ledger, Piece};
use super::records::{
    Record, {self},
};
use super::request::Request;
use crate::Result;
use crate::code::Code;

pub struct Lone {
    pub thread: ThreadId,
    ring: Ring,
    pub ledger: Ledger,
    enabled: bool,
    /// Whether the thread has called exec. What it maps from then on is no part of the run that this traced.
    executed: bool,
}

impl Lone {
    pub fn open(thread: ThreadId, request: &mut Request, warnings: &mut Vec<String>) -> Result<Self> {
        let ring = buffer::fit(request, warnings, |request| {
            let area = Area { size: request.size, is_drained: request.is_drained() };
            Ring::map(request.open(request.lone_config(), thread, None)?, Some(area))
        })?;
        let ledger = Ledger::new(request.tracers(&request.words), request.size);
        Ok(Self { thread, ring, ledger, enabled: false, executed: false })
    }

    pub fn enable(&mut self) -> io::Result<()> {
        self.enabled = true;
        self.ring.event.enable()
    }

    /// What becomes readable when records pile up. Nothing once the thread has exited, or it would always be ready.
    pub fn alarm(&self) -> Option<BorrowedFd<'_>> {
        let mut hang_up = [PollFd::new(self.ring.event.as_fd(), PollFlags::empty())];
        (poll(&mut hang_up, PollTimeout::ZERO) == Ok(0)).then(|| self.ring.event.as_fd())
    }

    /// Reads the records so far, so that their ring does not fill while the thread runs.
    pub fn drain(&mut self, code: &mut Code) {
        for (_, record) in records::take(&mut self.ring) {
            self.ledger.add(&record);
            match record {
                Record::Exec => self.executed = true,
                Record::Mmap(region) if !self.executed => code.mapped(region),
                // A disabled event reports no mappings either.
                _ if self.ledger.may_be_disabled() => code.mappings_lost(),
                _ => {}
            }
        }
        if self.enabled && self.ledger.may_be_disabled() {
            // If this fails, the loss that is already noted goes on.
            let _ = self.ring.event.enable();
        }
    }

    pub fn disable(&mut self, code: &mut Code) {
        self.enabled = false;
        if self.ring.event.disable().is_err() {
            self.ledger.add(&Record::Lost);
        }
        self.drain(code);
    }

    /// The trace of the run that [`Self::disable`] ended.
    pub fn take_chunks(&mut self, code: Arc<AddressSpace>) -> Vec<Chunk> {
        let pieces = self.ledger.take(self.ring.aux_window(), |positions| self.ring.read_aux(positions));
        pieces.into_iter().map(|piece| chunk(piece, self.thread, code.clone())).collect()
    }
}

/// Says that what `thread` does from now on is not traced.
pub fn end_marker(thread: ThreadId) -> Chunk {
    chunk(Piece::lost(Loss::Truncated), thread, AddressSpace::new([]))
}

fn chunk(piece: Piece, thread: ThreadId, code: Arc<AddressSpace>) -> Chunk {
    let Piece { bytes, framing, tracers, loss } = piece;
    Chunk { bytes: bytes.into(), framing, tracers, code: Arc::new(code), thread: Some(thread), loss }
}
