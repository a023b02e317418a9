//! A recording in progress: it drives the chosen mode through each run, and tells the user what comes of that.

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

use super::affinity_guard::AffinityGuard;
use super::discovery::{SinkKind, sinks};
use super::error::{BUSY_ADVICE, TraceError};
use super::modes::TraceMode;
use super::plan::{Sharing, TracePlan, buffer, features};
use super::traced_code::{KernelCode, TracedCode};
use super::{guests, modes};
use crate::code::Code;
use crate::{Error, Result, TraceSetup};

/// The open events of a process. Dropping it closes them, and gives the threads their own affinity back.
pub struct CoreSightTrace {
    request: TracePlan,
    mode: Box<dyn TraceMode>,
    traced_code: TracedCode,
    pub pins: AffinityGuard,
    _sink_locks: Vec<UnixDatagram>,
    /// The most bytes that a sink delivered at once, in the last run that wrapped.
    longest_chunk: u64,
    /// Whether the size of an ETR's buffer has been read back, which is possible only after a run.
    is_size_checked: bool,
    /// Whether the process had a virtual CPU at either end of this run.
    has_guest: bool,
    /// The warnings that have been given, which would otherwise come at every step.
    warned: BTreeSet<String>,
    warnings: Vec<String>,
}

impl CoreSightTrace {
    /// Opens the events of these threads, which must be stopped. After a failure, the request is handed back.
    pub fn open(
        threads: &[ThreadId],
        mut request: TracePlan,
        mut pins: AffinityGuard,
    ) -> std::result::Result<Self, (Error, Box<TracePlan>)> {
        let mut warnings = Vec::new();
        let mut open = || -> Result<_> {
            let locks = request.shared_sinks.iter().filter_map(|sink| lock_sink(sink).transpose());
            let locks = locks.collect::<std::result::Result<_, _>>()?;
            let mode = modes::open(threads, &mut request, &mut warnings)?;
            if let Some(cpus) = &request.pinned {
                let refusal = |errno| TraceError::CannotPin { cpus: cpus.clone(), errno };
                for &thread in threads {
                    pins.confine(thread, cpus).map_err(refusal)?;
                }
            }
            // Opening events patches the kernel, so its code is read afterwards.
            let kernel = request.options.kernel.then(KernelCode::read).transpose()?;
            Ok((mode, TracedCode::new(kernel), locks))
        };
        match open() {
            Ok((mode, traced_code, _sink_locks)) => Ok(Self {
                request,
                mode,
                traced_code,
                pins,
                _sink_locks,
                longest_chunk: 0,
                is_size_checked: false,
                has_guest: false,
                warned: BTreeSet::new(),
                warnings,
            }),
            Err(error) => Err((error, Box::new(request))),
        }
    }

    /// Closes the events and undoes the pins, and returns what it takes to open their like.
    pub fn into_request(self) -> TracePlan {
        self.request
    }

    /// Describes the recording for the user.
    pub fn setup(&self) -> TraceSetup {
        let protocols: BTreeSet<_> = self.request.pmu.tracers.values().map(|config| config.name()).collect();
        let mut notes = features::describe(&self.request.options, &self.request.routes.cpus());
        notes.extend(buffer::describe_sink(&self.request));
        TraceSetup {
            source: format!("CoreSight {}", Vec::from_iter(protocols).join(" and ")),
            sink: self.request.routes.describe(),
            buffer_size: self.request.effective_size(),
            wrap_advice: buffer::wrap_advice(&self.request, self.longest_chunk),
            mode: Some(self.request.describe_mode()),
            notes,
            has_epochs: false,
            cost: None,
            board_memory: None,
            threads: match self.request.sharing {
                Sharing::OneThread => self.mode.only_thread().map(|thread| vec![thread]),
                _ => None,
            },
        }
    }

    /// Returns how many bytes a buffer holds.
    pub fn buffer_size(&self) -> u64 {
        self.request.effective_size()
    }

    /// Returns how many bytes the sinks are known to have put in the fullest buffer in this run.
    pub fn delivered_bytes(&self) -> u64 {
        self.mode.delivered_bytes()
    }

    /// Returns how many bytes the fullest buffer had in the last run, if it held more than the trace that was kept.
    pub fn unfiltered_bytes(&self) -> u64 {
        self.mode.unfiltered_bytes()
    }

    /// Returns whether the process is kept to a single CPU.
    pub fn is_on_one_cpu(&self) -> bool {
        self.request.pinned.as_ref().is_some_and(|cpus| cpus.iter().count() == 1)
    }

    /// Returns whether the thread is traced.
    pub fn covers(&self, thread: ThreadId) -> bool {
        self.mode.covers(thread)
    }

    /// Returns whether the events must be opened afresh in order to take a second thread.
    pub fn must_reopen_for_threads(&self) -> bool {
        if self.mode.only_thread().is_some() {
            self.request.sharing != Sharing::OneThread
        } else {
            self.request.sharing.waits_for_threads() && !self.request.has_threads
        }
    }

    /// Returns whether the events must be opened afresh before the next run, because their mode no longer does. If so,
    /// the request now says that the threads take turns.
    pub fn fall_back_if_needed(&mut self) -> bool {
        let Some(reason) = self.mode.obstacle() else { return false };
        self.request.sharing = Sharing::ExactBecause(reason);
        true
    }

    /// Takes on a thread that has yet to run. Returns whether it could.
    pub fn add(&mut self, parent: ThreadId, thread: ThreadId) -> bool {
        self.pins.inherit(parent, thread);
        let result = self.mode.add(thread, &self.request);
        if let Err(error) = &result {
            self.warn(format!("A new thread is not recorded: {error}."));
        }
        result.is_ok()
    }

    /// Lets go of a thread that has run its last instruction.
    pub fn remove(&mut self, thread: ThreadId) {
        self.pins.release(thread);
        self.mode.remove(thread);
    }

    /// Begins a run.
    pub fn enable(&mut self) -> io::Result<()> {
        self.mode.enable()
    }

    /// Notes that the process has a KVM guest, at the start or the end of a run.
    pub fn note_guest(&mut self) {
        self.has_guest = true;
    }

    /// Returns the descriptors that become readable when it is time to drain.
    pub fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        self.mode.alarms()
    }

    /// Reads the records so far, so that their rings do not fill while the process runs.
    pub fn drain(&mut self, code: &mut Code) {
        self.mode.drain(code);
        self.handle_losses();
    }

    /// Marks a gap before a signal is delivered, since a handler outside the filter would leave no sign in the trace.
    /// The thread must be stopped.
    pub fn signal_arrives(&mut self, thread: ThreadId, code: &mut Code) {
        if self.request.filter.range_count() == 0 || !self.covers(thread) {
            return;
        }
        self.drain(code);
        self.mode.leaves_filter(thread);
    }

    /// Ends a run.
    pub fn disable(&mut self, code: &mut Code) {
        self.mode.disable(code);
    }

    /// Returns the trace of the run that [`Self::disable`] ended. `own` is the process's code in that run.
    pub fn take(&mut self, own: Arc<AddressSpace>, code: &mut Code) -> Vec<Entry> {
        self.traced_code.end_run();
        let may_have_guest = std::mem::take(&mut self.has_guest) || self.mode.may_have_traced_guest();
        if may_have_guest {
            self.warn("A KVM guest may have been traced, and its code cannot be told from the host's. Each such run is a gap.".into());
        }
        let mut complete = |space: Arc<AddressSpace>| {
            if may_have_guest {
                guests::without_code(&space)
            } else {
                self.traced_code.complete(space, &self.request.filter)
            }
        };
        let traced = self.mode.take(own, code, &mut complete);
        let chunks = || traced.iter().flat_map(Entry::chunks);
        let longest_chunk = chunks().map(|chunk| chunk.bytes.len() as u64).max().unwrap_or(0);
        if chunks().any(|chunk| chunk.loss == Some(Loss::Wrapped)) {
            self.longest_chunk = longest_chunk;
        }
        if longest_chunk > 0 && !self.is_size_checked {
            self.is_size_checked = true;
            self.check_size();
        }
        self.handle_losses();
        traced
    }

    /// Warns if the ETR's buffer is smaller than expected. The driver may have had less memory for our events than for
    /// the probe before them.
    fn check_size(&mut self) {
        let expected = self.request.effective_size();
        if let [sink] = *Vec::from_iter(self.request.routes.by_sink().into_keys())
            && SinkKind::of(sink) == SinkKind::Etr
            && let Some(given) = sinks::capacity(sink).filter(|&given| given < expected)
        {
            self.request.etr_limit = Some(given);
            self.warn(buffer::shortfall(given, expected));
        }
    }

    /// Returns the warnings that the user has yet to see.
    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    /// Tells the user the causes of losses, and brings back threads that have changed their own affinity.
    fn handle_losses(&mut self) {
        for (thread, cpu) in self.mode.take_strays() {
            if let Some(cpus) = &self.request.pinned
                && self.covers(thread)
            {
                // If this fails, each further visit is a gap too.
                let _ = self.pins.confine(thread, cpus);
            }
            let cure = match &self.request.pinned {
                Some(cpus) => format!("The program sets its own affinity, and is moved back to {}.", cpus.named()),
                None => "Choose another sink, or keep the process off that CPU with cpus=.".into(),
            };
            self.warn(format!("A thread ran on CPU {cpu}, which is not traced. {cure}"));
        }
        if self.mode.misses_a_cpu() {
            self.warn("A CPU has come online, and is not traced. Use `record btrace etm` to take it in.".into());
        }
        let start_failed = self.mode.start_failed();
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

/// Takes the lock of a shared sink. The kernel lends such a sink to whoever asks first in each time slice, so two
/// recordings would both be full of gaps. The name of an abstract socket makes a lock that any user can take, and that
/// goes with its holder.
fn lock_sink(sink: &str) -> std::result::Result<Option<UnixDatagram>, TraceError> {
    match SocketAddr::from_abstract_name(format!("etmdb/{sink}")).and_then(|name| UnixDatagram::bind_addr(&name)) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(TraceError::SinkLocked(sink.into())),
        // Without the lock, a clash still shows as gaps.
        result => Ok(result.ok()),
    }
}
