//! CoreSight trace of one thread, through the kernel's `cs_etm` PMU.

mod event;
mod ledger;
mod pmu;
mod records;
mod request;

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use gdbstub_target::{Result, ThreadId};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use self::event::Event;
use self::ledger::{Ledger, Piece};
pub use self::pmu::Pmu;
use self::records::Record;
pub use self::request::Request;
use crate::decode::{Chunk, Loss};
use crate::image::AddressSpace;
use crate::live::TraceSetup;
use crate::live::code::Code;

pub struct Trace {
    thread: ThreadId,
    request: Request,
    event: Event,
    ledger: Ledger,
    enabled: bool,
    /// Whether the thread has called exec. What it maps from then on is no part of the run that this traced.
    executed: bool,
    /// The warnings that have been given, which would otherwise come at every step.
    warned: BTreeSet<String>,
}

impl Trace {
    pub fn open(thread: ThreadId, mut request: Request, warnings: &mut Vec<String>) -> Result<Self> {
        let event = request.open(thread, warnings)?;
        let ledger = Ledger::new(request.tracers(), event.aux_size());
        Ok(Self { thread, request, event, ledger, enabled: false, executed: false, warned: BTreeSet::new() })
    }

    /// Closes the event, and returns what it takes to open its like.
    pub fn into_request(self) -> Request {
        self.request
    }

    pub fn setup(&self) -> TraceSetup {
        let protocols: BTreeSet<_> = self.request.tracers().values().map(|config| config.name()).collect();
        TraceSetup {
            source: format!("CoreSight {}", Vec::from_iter(protocols).join(" and ")),
            sink: self.request.sink.clone(),
            buffer_size: self.event.aux_size(),
            threads: Some(vec![self.thread]),
        }
    }

    pub fn enable(&mut self) -> io::Result<()> {
        self.enabled = true;
        self.event.enable()
    }

    /// What becomes readable when records pile up. Nothing once the thread has exited, or it would always be ready.
    pub fn alarm(&self) -> Option<BorrowedFd<'_>> {
        let mut hang_up = [PollFd::new(self.event.as_fd(), PollFlags::empty())];
        (poll(&mut hang_up, PollTimeout::ZERO) == Ok(0)).then(|| self.event.as_fd())
    }

    /// Reads the records so far, so that their ring does not fill while the thread runs.
    pub fn drain(&mut self, code: &mut Code) {
        let (bytes, was_full) = self.event.take_records();
        for record in records::parse(&bytes).into_iter().chain(was_full.then_some(Record::Lost)) {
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
            let _ = self.event.enable();
        }
    }

    pub fn disable(&mut self, code: &mut Code) {
        self.enabled = false;
        if self.event.disable().is_err() {
            self.ledger.add(&Record::Lost);
        }
        self.drain(code);
    }

    /// The trace of the run that [`Self::disable`] ended.
    pub fn take_chunks(&mut self, code: Arc<AddressSpace>, warnings: &mut Vec<String>) -> Vec<Chunk> {
        let pieces = self.ledger.take(self.event.aux_window(), |positions| self.event.read_aux(positions));
        let silent = self.ledger.silent.iter().map(|cpu| {
            format!(
                "Nothing is traced while the thread runs on CPU {cpu}, which has no tracer or cannot reach the sink. \
                 Choose another sink, or keep the thread off that CPU with taskset."
            )
        });
        let refused = self.ledger.start_failed.then(|| {
            "The kernel could not start the tracer. Is perf, a capture through sysfs or an external debugger using it \
             or its sink?"
                .to_owned()
        });
        warnings.extend(silent.chain(refused).filter(|warning| self.warned.insert(warning.clone())));
        pieces.into_iter().map(|piece| chunk(piece, self.thread, code.clone())).collect()
    }

    /// Says that what `thread` does from now on is not traced.
    pub fn end_marker(thread: ThreadId) -> Chunk {
        chunk(Piece::lost(Loss::Truncated), thread, AddressSpace::new([]))
    }
}

fn chunk(piece: Piece, thread: ThreadId, code: Arc<AddressSpace>) -> Chunk {
    let Piece { bytes, framing, tracers, loss } = piece;
    Chunk { bytes: bytes.into(), framing, tracers, code: Arc::new(code), thread: Some(thread), loss }
}
