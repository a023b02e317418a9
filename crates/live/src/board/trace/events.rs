//! The perf events of a process, in each of the ways that they can be laid out.
//!
//! A `lone` thread has one event that follows it, and its `ledger` accounts for each time slice. A `team` of threads
//! has a ring for each CPU, and a `roster`. So does a `wide` trace, of whole CPUs. A `continuous` one traces whole CPUs
//! too, but keeps only the process's own threads.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use etmdb_capture::Entry;
use etmdb_core::ThreadId;
use etmdb_decode::Loss;
use etmdb_image::AddressSpace;

use super::buffer::let_buffers_go;
use super::continuous::Continuous;
use super::error::TraceError;
use super::event::now;
use super::lone::Lone;
use super::request::Request;
use super::sharing::Sharing;
use super::team::Team;
use super::wide::Wide;
use crate::Result;
use crate::code::Code;

pub enum Events {
    Lone(Lone),
    Team(Team),
    Wide(Wide),
    Continuous(Box<Continuous>),
}

impl Events {
    /// Opens those that suit the request and the number of threads. It warns of a mode that the user did not ask for.
    pub fn open(threads: &[ThreadId], request: &mut Request, warnings: &mut Vec<String>) -> Result<Self> {
        request.prepare(threads.len());
        if request.has_threads && request.sharing == Sharing::Continuous {
            let mut own_warnings = Vec::new();
            match Continuous::open(threads, request, &mut own_warnings) {
                Ok(continuous) => {
                    warnings.extend(own_warnings);
                    return Ok(Self::Continuous(Box::new(continuous)));
                }
                Err(reason) => request.sharing = Sharing::ExactBecause(reason),
            }
            let_buffers_go();
            request.prepare(threads.len());
        }
        if let (Sharing::ExactBecause(reason), Some(cpus), true) =
            (request.sharing, &request.pinned, request.has_threads)
        {
            warnings.push(format!(
                "The threads take turns on {} (mode=exact), which changes their timing. In parallel they could lose \
                 trace, because {reason}. To run them in parallel all the same, use mode=parallel.",
                cpus.named()
            ));
        }
        let can_roam = !request.has_threads && request.pinned.is_none() && request.routes.is_uniform();
        Ok(match threads {
            _ if request.sharing == Sharing::Wide => Self::Wide(Wide::open(threads, request, warnings)?),
            [first, ..] if can_roam || request.sharing == Sharing::Lacking => {
                Self::Lone(Lone::open(*first, request, warnings)?)
            }
            _ => Self::Team(Team::open(threads, request, warnings)?),
        })
    }

    pub fn covers(&self, thread: ThreadId) -> bool {
        match self {
            Self::Lone(lone) => lone.thread == thread,
            Self::Team(team) => team.covers(thread),
            Self::Wide(_) | Self::Continuous(_) => true,
        }
    }

    /// Takes on a thread that has yet to run.
    pub fn add(&mut self, thread: ThreadId, request: &Request) -> Result<()> {
        match self {
            Self::Lone(_) => return Err(TraceError::OnlyOneThread.into()),
            Self::Team(team) => team.add(thread, request)?,
            Self::Wide(wide) => wide.add(thread),
            Self::Continuous(continuous) => continuous.add(thread),
        }
        Ok(())
    }

    /// The thread must have run its last instruction.
    pub fn remove(&mut self, thread: ThreadId) {
        match self {
            Self::Team(team) => team.remove(thread),
            Self::Continuous(continuous) => continuous.remove(thread),
            Self::Lone(_) | Self::Wide(_) => {}
        }
    }

    pub fn enable(&mut self) -> io::Result<()> {
        match self {
            Self::Lone(lone) => lone.enable(),
            Self::Team(team) => team.enable(),
            Self::Wide(wide) => wide.enable(),
            Self::Continuous(continuous) => continuous.enable(),
        }
    }

    /// Returns what becomes readable when records pile up.
    pub fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        match self {
            Self::Lone(lone) => lone.alarm().into_iter().collect(),
            Self::Team(team) => team.alarms(),
            Self::Wide(wide) => wide.alarms(),
            Self::Continuous(continuous) => continuous.alarms(),
        }
    }

    /// Reads the records so far, so that their rings do not fill while the process runs.
    pub fn drain(&mut self, code: &mut Code) {
        match self {
            Self::Lone(lone) => lone.drain(code),
            Self::Team(team) => team.drain(code),
            Self::Wide(wide) => wide.drain(code),
            Self::Continuous(continuous) => continuous.drain(code),
        }
    }

    /// Notes that a thread is about to run code outside the filter. Whole CPUs have no filter.
    pub fn goes_unseen(&mut self, thread: ThreadId) {
        match (self, now()) {
            (Self::Lone(lone), _) => lone.ledger.goes_unseen(),
            (Self::Team(team), time) => team.roster.lose(thread, time..time, Loss::Untraced),
            (Self::Wide(_) | Self::Continuous(_), _) => {}
        }
    }

    pub fn disable(&mut self, code: &mut Code) {
        match self {
            Self::Lone(lone) => lone.disable(code),
            Self::Team(team) => team.disable(code),
            Self::Wide(wide) => wide.disable(code),
            Self::Continuous(continuous) => continuous.disable(code),
        }
    }

    /// Returns the trace of the run that [`Self::disable`] ended. `complete` turns a process's code into all that was
    /// traced.
    pub fn take(
        &mut self,
        own: Arc<AddressSpace>,
        code: &mut Code,
        complete: &mut dyn FnMut(Arc<AddressSpace>) -> Arc<AddressSpace>,
    ) -> Vec<Entry> {
        match self {
            Self::Lone(lone) => lone.take_chunks(complete(own)).into_iter().map(Entry::Trace).collect(),
            Self::Team(team) => {
                let (chunks, periods) = team.take(complete(own));
                vec![Entry::Together(chunks, periods)]
            }
            Self::Wide(wide) => vec![wide.take(own, code, complete)],
            Self::Continuous(continuous) => vec![continuous.take(complete(own))],
        }
    }

    /// Returns each thread that has run on a CPU that is not traced since the last call, with that CPU.
    pub fn take_strays(&mut self) -> Vec<(ThreadId, u32)> {
        match self {
            Self::Lone(lone) => {
                std::mem::take(&mut lone.ledger.silent).into_iter().map(|cpu| (lone.thread, cpu)).collect()
            }
            Self::Team(Team { roster, .. }) | Self::Wide(Wide { roster, .. }) => {
                std::mem::take(&mut roster.strays).into_iter().collect()
            }
            Self::Continuous(continuous) => std::mem::take(&mut continuous.strays).into_iter().collect(),
        }
    }

    /// Returns whether a tracer has ever failed to start.
    pub fn start_failed(&self) -> bool {
        match self {
            Self::Lone(lone) => lone.ledger.start_failed,
            Self::Team(Team { roster, .. }) | Self::Wide(Wide { roster, .. }) => roster.start_failed,
            Self::Continuous(continuous) => continuous.start_failed,
        }
    }
}
