//! CoreSight trace of a process, through the kernel's `cs_etm` PMU.
//!
//! A `lone` thread has one event that follows it, and its `ledger` accounts for each time slice. A `team` of threads
//! has a ring for each CPU, and a `roster`. So does a `wide` trace, of whole CPUs. A `continuous` one traces whole CPUs
//! too, but keeps only the process's own threads.

mod buffer;
mod continuous;
mod coverage;
mod errors;
mod event;
mod features;
mod filter;
mod kernel;
mod ledger;
mod lone;
mod newest;
mod openings;
mod pins;
mod pmu;
mod records;
mod request;
mod roster;
mod routes;
mod sharing;
mod sink_kind;
mod sinks;
mod survey;
mod team;
mod trampoline;
mod trial;
mod watchers;
mod wide;

use std::collections::BTreeSet;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;

use gdbstub_target::{Error, Result, ThreadId};

pub use self::buffer::let_buffers_go;
use self::continuous::Continuous;
use self::coverage::Coverage;
use self::errors::BUSY_ADVICE;
pub use self::errors::paranoid_level;
use self::event::now;
use self::kernel::Kernel;
use self::lone::Lone;
pub use self::lone::end_marker;
pub use self::pins::{Pin, Pins, affinity, set_affinity};
pub use self::pmu::Pmu;
pub use self::request::Request;
use self::sharing::Sharing;
pub use self::sharing::Subject;
use self::sink_kind::SinkKind;
pub use self::survey::Survey;
use self::team::Team;
use self::wide::Wide;
use crate::capture::Entry;
use crate::decode::Loss;
use crate::image::AddressSpace;
use crate::live::TraceSetup;
use crate::live::code::Code;

enum Events {
    Lone(Lone),
    Team(Team),
    Wide(Wide),
    Continuous(Box<Continuous>),
}

impl Events {
    /// Opens those that suit the request and the number of threads, and tells the user of a mode that they did not ask for.
    fn open(threads: &[ThreadId], request: &mut Request, warnings: &mut Vec<String>) -> Result<Self> {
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
}

pub struct Trace {
    request: Request,
    events: Events,
    coverage: Coverage,
    pub pins: Pins,
    _claims: Vec<UnixDatagram>,
    /// The most bytes that a sink delivered at once, in the last run that wrapped.
    longest_chunk: u64,
    /// Whether the size of an ETR's buffer has been read back, which is possible only after a run.
    is_size_checked: bool,
    /// The warnings that have been given, which would otherwise come at every step.
    warned: BTreeSet<String>,
    warnings: Vec<String>,
}

impl Trace {
    /// The threads must be stopped. After a failure, the request is handed back.
    pub fn open(
        threads: &[ThreadId],
        mut request: Request,
        mut pins: Pins,
    ) -> std::result::Result<Self, (Error, Box<Request>)> {
        let mut warnings = Vec::new();
        let mut open = || -> Result<_> {
            let claims = request.shared_sinks.iter().filter_map(|sink| claim(sink).transpose());
            let claims = claims.collect::<Result<_>>()?;
            let events = Events::open(threads, &mut request, &mut warnings)?;
            if let Some(cpus) = &request.pinned {
                let refusal = |errno| Error::Failed(format!("cannot keep the process to {}: {errno}", cpus.named()));
                threads.iter().try_for_each(|&thread| pins.confine(thread, cpus)).map_err(refusal)?;
            }
            // Opening events patches the kernel, so its code is read afterwards.
            let kernel = request.options.kernel.then(Kernel::read).transpose()?;
            Ok((events, Coverage::new(kernel), claims))
        };
        match open() {
            Ok((events, coverage, _claims)) => {
                let (longest_chunk, is_size_checked, warned) = (0, false, BTreeSet::new());
                Ok(Self { request, events, coverage, pins, _claims, longest_chunk, is_size_checked, warned, warnings })
            }
            Err(error) => Err((error, Box::new(request))),
        }
    }

    /// Closes the events and undoes the pins, and returns what it takes to open their like.
    pub fn into_request(self) -> Request {
        self.request
    }

    pub fn setup(&self) -> TraceSetup {
        let protocols: BTreeSet<_> = self.request.pmu.tracers.values().map(|config| config.name()).collect();
        let mut notes = features::describe(&self.request.options, &self.request.routes.cpus());
        notes.extend(buffer::describe_sink(&self.request));
        TraceSetup {
            source: format!("CoreSight {}", Vec::from_iter(protocols).join(" and ")),
            sink: self.request.routes.describe(),
            buffer_size: self.request.true_size(),
            wrap_advice: buffer::wrap_advice(&self.request, self.longest_chunk),
            mode: Some(self.request.describe_mode()),
            notes,
            threads: match (&self.events, self.request.sharing) {
                (Events::Lone(lone), Sharing::Lacking) => Some(vec![lone.thread]),
                _ => None,
            },
        }
    }

    pub fn covers(&self, thread: ThreadId) -> bool {
        match &self.events {
            Events::Lone(lone) => lone.thread == thread,
            Events::Team(team) => team.covers(thread),
            Events::Wide(_) | Events::Continuous(_) => true,
        }
    }

    /// Whether it must be opened afresh in order to take a second thread.
    pub fn must_grow(&self) -> bool {
        match self.events {
            Events::Lone(_) => self.request.sharing != Sharing::Lacking,
            _ => self.request.sharing.waits_for_threads() && !self.request.has_threads,
        }
    }

    /// Returns whether it must be opened afresh before the next run, because its way of tracing no longer does.
    pub fn must_change(&mut self) -> bool {
        let Events::Continuous(continuous) = &self.events else { return false };
        if let Some(reason) = continuous.obstacle {
            self.request.sharing = Sharing::ExactBecause(reason);
        }
        continuous.obstacle.is_some()
    }

    /// Takes on a thread that has yet to run. Returns whether it could.
    pub fn add(&mut self, parent: ThreadId, thread: ThreadId) -> bool {
        self.pins.inherit(parent, thread);
        let reason = match &mut self.events {
            Events::Team(team) => team.add(thread, &self.request).err().map(|error| error.to_string()),
            Events::Wide(wide) => {
                wide.add(thread);
                None
            }
            Events::Continuous(continuous) => {
                continuous.add(thread);
                None
            }
            Events::Lone(_) => Some("only one thread is being traced".into()),
        };
        reason.map(|reason| self.warn(format!("A new thread is not recorded: {reason}."))).is_none()
    }

    pub fn remove(&mut self, thread: ThreadId) {
        self.pins.release(thread);
        match &mut self.events {
            Events::Team(team) => team.remove(thread),
            Events::Continuous(continuous) => continuous.remove(thread),
            Events::Lone(_) | Events::Wide(_) => {}
        }
    }

    pub fn enable(&mut self) -> io::Result<()> {
        match &mut self.events {
            Events::Lone(lone) => lone.enable(),
            Events::Team(team) => team.enable(),
            Events::Wide(wide) => wide.enable(),
            Events::Continuous(continuous) => continuous.enable(),
        }
    }

    /// What becomes readable when records pile up.
    pub fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        match &self.events {
            Events::Lone(lone) => lone.alarm().into_iter().collect(),
            Events::Team(team) => team.alarms(),
            Events::Wide(wide) => wide.alarms(),
            Events::Continuous(continuous) => continuous.alarms(),
        }
    }

    /// Reads the records so far, so that their rings do not fill while the process runs.
    pub fn drain(&mut self, code: &mut Code) {
        match &mut self.events {
            Events::Lone(lone) => lone.drain(code),
            Events::Team(team) => team.drain(code),
            Events::Wide(wide) => wide.drain(code),
            Events::Continuous(continuous) => continuous.drain(code),
        }
        self.react();
    }

    /// A handler outside the filter would leave no sign in the trace. The thread must be stopped.
    pub fn signal_arrives(&mut self, thread: ThreadId, code: &mut Code) {
        if self.request.filter.range_count() == 0 || !self.covers(thread) {
            return;
        }
        self.drain(code);
        match (&mut self.events, now()) {
            (Events::Lone(lone), _) => lone.ledger.goes_unseen(),
            (Events::Team(team), time) => team.roster.lose(thread, time..time, Loss::Untraced),
            (Events::Wide(_) | Events::Continuous(_), _) => {}
        }
    }

    pub fn disable(&mut self, code: &mut Code) {
        match &mut self.events {
            Events::Lone(lone) => lone.disable(code),
            Events::Team(team) => team.disable(code),
            Events::Wide(wide) => wide.disable(code),
            Events::Continuous(continuous) => continuous.disable(code),
        }
    }

    /// The trace of the run that [`Self::disable`] ended.
    pub fn take(&mut self, own: Arc<AddressSpace>, code: &mut Code) -> Vec<Entry> {
        self.coverage.end_run();
        let mut complete = |space| self.coverage.complete(space, &self.request.filter);
        let traced = match &mut self.events {
            Events::Lone(lone) => lone.take_chunks(complete(own)).into_iter().map(Entry::Trace).collect(),
            Events::Team(team) => {
                let (chunks, periods) = team.take(complete(own));
                vec![Entry::Together(chunks, periods)]
            }
            Events::Wide(wide) => vec![wide.take(own, code, &mut complete)],
            Events::Continuous(continuous) => vec![continuous.take(complete(own))],
        };
        let chunks = || traced.iter().flat_map(Entry::chunks);
        let longest_chunk = chunks().map(|chunk| chunk.bytes.len() as u64).max().unwrap_or(0);
        if chunks().any(|chunk| chunk.loss == Some(Loss::Wrapped)) {
            self.longest_chunk = longest_chunk;
        }
        if longest_chunk > 0 && !std::mem::replace(&mut self.is_size_checked, true) {
            self.check_size();
        }
        self.react();
        traced
    }

    /// The driver may have had less memory for our events than for the trial before them.
    fn check_size(&mut self) {
        let expected = self.request.true_size();
        if let [sink] = *Vec::from_iter(self.request.routes.by_sink().into_keys())
            && SinkKind::of(sink) == SinkKind::Etr
            && let Some(given) = sinks::capacity(sink).filter(|&given| given < expected)
        {
            self.request.etr_limit = Some(given);
            self.warn(buffer::shortfall(given, expected));
        }
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    /// Tells the user the causes of losses, and brings back threads that have changed their own affinity.
    fn react(&mut self) {
        let (strays, start_failed): (Vec<_>, _) = match &mut self.events {
            Events::Lone(lone) => {
                let silent = std::mem::take(&mut lone.ledger.silent).into_iter();
                (silent.map(|cpu| (lone.thread, cpu)).collect(), lone.ledger.start_failed)
            }
            Events::Team(Team { roster, .. }) | Events::Wide(Wide { roster, .. }) => {
                (std::mem::take(&mut roster.strays).into_iter().collect(), roster.start_failed)
            }
            Events::Continuous(continuous) => {
                (std::mem::take(&mut continuous.strays).into_iter().collect(), continuous.start_failed)
            }
        };
        for (thread, cpu) in strays {
            if let Some(cpus) = self.request.pinned.as_ref().filter(|_| self.covers(thread)) {
                // If this fails, each further visit is a gap too.
                let _ = self.pins.confine(thread, cpus);
            }
            let cure = match &self.request.pinned {
                Some(cpus) => format!("The program sets its own affinity, and is moved back to {}.", cpus.named()),
                None => "Choose another sink, or keep the process off that CPU with cpus=.".into(),
            };
            self.warn(format!("A thread ran on CPU {cpu}, which is not traced. {cure}"));
        }
        if matches!(&self.events, Events::Wide(wide) if wide.cpus_changed) {
            self.warn("A CPU has come online, and is not traced. Use `record btrace etm` to take it in.".into());
        }
        if start_failed && self.request.is_drained() {
            let cure = "A larger buffer-size gives it more time";
            self.warn(format!(
                "The kernel could not start a tracer, as when etmdb is late to empty the buffer. {cure}."
            ));
        } else if start_failed {
            self.warn(format!("The kernel could not start a tracer: it or its sink was in use. {BUSY_ADVICE}."));
        }
    }

    fn warn(&mut self, warning: String) {
        if self.warned.insert(warning.clone()) {
            self.warnings.push(warning);
        }
    }
}

/// The kernel lends a shared sink to whoever asks first in each time slice, so two recordings would both be full of
/// gaps. The name of an abstract socket makes a lock that any user can take, and that goes with its holder.
fn claim(sink: &str) -> Result<Option<UnixDatagram>> {
    match SocketAddr::from_abstract_name(format!("etmdb/{sink}")).and_then(|name| UnixDatagram::bind_addr(&name)) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(Error::Failed(format!(
            "another etmdb is recording into {sink}, which serves one at a time. Stop that recording first"
        ))),
        // Without the lock, a clash still shows as gaps.
        result => Ok(result.ok()),
    }
}
