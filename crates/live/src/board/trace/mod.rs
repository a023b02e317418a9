//! CoreSight trace of a process, through the kernel's `cs_etm` PMU.
//!
//! A `request` says how the process can be traced on this machine, and `events` do so. This file tells the user what
//! comes of that.

mod buffer;
mod continuous;
mod coverage;
mod error;
mod errors;
mod event;
mod events;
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

use etmdb_capture::Entry;
use etmdb_core::ThreadId;
use etmdb_decode::Loss;
use etmdb_image::AddressSpace;

pub use self::buffer::let_buffers_go;
use self::coverage::Coverage;
use self::error::BUSY_ADVICE;
pub use self::error::TraceError;
pub use self::errors::paranoid_level;
use self::events::Events;
use self::kernel::Kernel;
pub use self::lone::end_marker;
pub use self::pins::{Pin, Pins, affinity, set_affinity};
pub use self::pmu::Pmu;
pub use self::request::Request;
use self::sharing::Sharing;
pub use self::sharing::Subject;
use self::sink_kind::SinkKind;
pub use self::survey::Survey;
use crate::code::Code;
use crate::{Error, Result, TraceSetup};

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
            let claims = claims.collect::<std::result::Result<_, _>>()?;
            let events = Events::open(threads, &mut request, &mut warnings)?;
            if let Some(cpus) = &request.pinned {
                let refusal = |errno| TraceError::CannotPin { cpus: cpus.clone(), errno };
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
        self.events.covers(thread)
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
        let result = self.events.add(thread, &self.request);
        if let Err(error) = &result {
            self.warn(format!("A new thread is not recorded: {error}."));
        }
        result.is_ok()
    }

    pub fn remove(&mut self, thread: ThreadId) {
        self.pins.release(thread);
        self.events.remove(thread);
    }

    pub fn enable(&mut self) -> io::Result<()> {
        self.events.enable()
    }

    /// What becomes readable when records pile up.
    pub fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        self.events.alarms()
    }

    /// Reads the records so far, so that their rings do not fill while the process runs.
    pub fn drain(&mut self, code: &mut Code) {
        self.events.drain(code);
        self.react();
    }

    /// A handler outside the filter would leave no sign in the trace. The thread must be stopped.
    pub fn signal_arrives(&mut self, thread: ThreadId, code: &mut Code) {
        if self.request.filter.range_count() == 0 || !self.covers(thread) {
            return;
        }
        self.drain(code);
        self.events.goes_unseen(thread);
    }

    pub fn disable(&mut self, code: &mut Code) {
        self.events.disable(code);
    }

    /// The trace of the run that [`Self::disable`] ended.
    pub fn take(&mut self, own: Arc<AddressSpace>, code: &mut Code) -> Vec<Entry> {
        self.coverage.end_run();
        let mut complete = |space| self.coverage.complete(space, &self.request.filter);
        let traced = self.events.take(own, code, &mut complete);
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
        for (thread, cpu) in self.events.take_strays() {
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
        let start_failed = self.events.start_failed();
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
fn claim(sink: &str) -> std::result::Result<Option<UnixDatagram>, TraceError> {
    match SocketAddr::from_abstract_name(format!("etmdb/{sink}")).and_then(|name| UnixDatagram::bind_addr(&name)) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(TraceError::SinkLocked(sink.into())),
        // Without the lock, a clash still shows as gaps.
        result => Ok(result.ok()),
    }
}
