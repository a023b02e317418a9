//! All-stop control of a process's threads.
//!
//! The first thread with something to report stops the rest, which may have events of their own by then. A signal
//! among those waits for the next resume. A trap of ours is dropped: on Arm, breakpoints and watchpoints trap
//! before the instruction, so the thread traps again if the debugger still wants it to, and the debugger sees a step
//! from the new pc. A fork or an exec cannot happen again, so it is reported before anything else.

use std::num::NonZeroUsize;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{io, thread};

use etmdb_core::{Action, Address, Breakpoint, CaughtCalls, Registers, Signal, Stop, StopReason, ThreadId, aarch64};
use nix::sys::signal::{SIGKILL, kill};
use serde::{Deserialize, Serialize};

use super::debug_registers::DebugRegisters;
use super::error::BoardError;
use super::execution_state::ExecutionState;
use super::memory::Memory;
use super::observer::{Observer, TraceeEvent};
use super::pause::Standstill;
use super::registers;
use super::relatives::{HeldParent, Relatives, detach_stopped};
use super::stop_choice::StopChoice;
use super::sys::{self, SignalInfo};
use super::task::{Motion, Task, unless_dying};
use super::waiter::{WaitState, Waiter};
use super::waits::EarlierWait;
use super::wakeup::{Muffle, Wakeup};
use crate::Result;
use crate::kernel_log::ThreadFacts;

/// How long one poll stays with a process that keeps making system calls.
const LINGER: Duration = Duration::from_millis(4);
/// How long it looks for the next stop without sleeping, if it may. To be woken costs more than a stop.
const SPIN: Duration = Duration::from_micros(400);

static CPUS: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, NonZeroUsize::get));

/// What a poll of the running process found.
#[derive(Serialize, Deserialize)]
pub enum Progress {
    Stopped(Stop),
    /// The process stands still for a pause. If that `is_final`, the program is about to end.
    Paused {
        is_final: bool,
    },
    Running {
        /// How soon to poll again, if nothing happens before.
        next_poll: Option<Duration>,
        /// Whether any thread has stopped since the last poll.
        had_event: bool,
        /// The longest that a thread has now been running with no stop, unless all are in system calls.
        unbroken_run: Option<Duration>,
    },
}

/// A process that this thread has seized with ptrace.
pub struct Tracee {
    pub id: ThreadId,
    pub memory: Memory,
    /// The signals that are delivered without a stop.
    pub passed_signals: Vec<Signal>,
    /// The threads, the main one first. Those that have begun to exit are left out.
    tasks: Vec<Task>,
    /// What the debug registers of every thread should hold.
    debug_registers: DebugRegisters,
    stop: StopChoice,
    /// Whether an interrupt has had to wait for the report of an event.
    owes_interrupt: bool,
    has_had_threads: bool,
    relatives: Relatives,
    waits: WaitState,
}

impl Tracee {
    /// Takes over threads that have been seized and are running. The main thread comes first.
    pub fn new(id: ThreadId, threads: &[ThreadId], memory: Memory) -> Self {
        let mut tasks: Vec<_> = threads.iter().map(|&thread| Task::new(thread, Motion::Held)).collect();
        for task in tasks.iter_mut().filter(|_| memory.state == ExecutionState::AArch64) {
            task.earlier_wait = EarlierWait::of(task.id);
        }
        Self {
            id,
            memory,
            passed_signals: Vec::new(),
            tasks,
            debug_registers: DebugRegisters::default(),
            stop: StopChoice::default(),
            owes_interrupt: false,
            has_had_threads: false,
            relatives: Relatives::default(),
            waits: WaitState::default(),
        }
    }

    pub fn threads(&self) -> impl Iterator<Item = ThreadId> {
        self.tasks.iter().map(|task| task.id)
    }

    /// Returns a thread through which `/proc` shows the process. The main one will not do once it has exited.
    pub fn live_thread(&self) -> ThreadId {
        self.threads().next().unwrap_or(self.id)
    }

    pub fn registers(&self, thread: ThreadId) -> Result<Registers> {
        let task = self.tasks.iter().find(|task| task.id == thread);
        if let Some(saved) = task.and_then(|task| task.call()?.registers.clone()) {
            return Ok(saved);
        }
        let mut registers = registers::read(thread, self.memory.state)?;
        // The pc is past the call, but the first register still holds its argument.
        if task.is_some_and(|task| task.in_vfork) || self.relatives.is_in_vfork(thread) {
            registers.forget(aarch64::x(0));
        }
        Ok(registers)
    }

    /// Returns what a log that begins now must know of each thread.
    pub fn thread_facts(&self) -> Vec<ThreadFacts> {
        let facts = |id| {
            let registers = self.registers(id).ok()?;
            let (last_call, thread_pointer) = (registers.get_u64(aarch64::x(8))?, registers.get_u64(aarch64::TPIDR)?);
            Some(ThreadFacts { id, last_call, thread_pointer, rseq: sys::rseq_area(id).ok() })
        };
        self.threads().filter_map(facts).collect()
    }

    /// Names the system calls at which to stop, from the next resume on.
    pub fn catch_calls(&mut self, calls: CaughtCalls) {
        self.waits.caught_calls = calls;
    }

    /// Sets whether system calls and the starts of handlers are reported, and pauses are possible. They are in any case
    /// while calls are caught.
    pub fn follow_calls(&mut self, is_logged: bool) {
        let is_wanted = is_logged || self.waits.caught_calls != CaughtCalls::None;
        if self.waits.follows_calls != is_wanted {
            self.waits.follows_calls = is_wanted;
            for task in &mut self.tasks {
                task.calls = self.waits.new_calls(&self.memory);
            }
        }
    }

    pub fn signal_info(&self, thread: ThreadId) -> Result<SignalInfo> {
        if !self.tasks.iter().any(|task| task.id == thread && task.is_at_signal_delivery()) {
            return Err(BoardError::NotAtSignal(thread).into());
        }
        let info = SignalInfo::of(thread).map_err(io::Error::from)?;
        Ok(match self.memory.state {
            ExecutionState::AArch64 => info,
            ExecutionState::AArch32 => info.narrowed(),
        })
    }

    pub fn insert_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()> {
        if let Breakpoint::Software { address, length } = breakpoint {
            return self.memory.insert_breakpoint(Address(address), length);
        }
        let task = self.tasks.first_mut().ok_or(BoardError::Ended)?;
        let wanted = self.debug_registers.with(breakpoint, task.id, self.memory.state)?;
        // One thread shows whether the kernel accepts it. The others get it when they run.
        task.debug_registers.update(task.id, &wanted).map_err(io::Error::from)?;
        self.debug_registers = wanted;
        Ok(())
    }

    pub fn remove_breakpoint(&mut self, breakpoint: Breakpoint) {
        match breakpoint {
            Breakpoint::Software { address, .. } => self.memory.remove_breakpoint(Address(address)),
            _ => self.debug_registers = self.debug_registers.without(breakpoint),
        }
    }

    /// Sets the threads moving as `actions` say, unless one of them already has something to report.
    pub fn resume(
        &mut self,
        actions: &[(ThreadId, Action)],
        others_continue: bool,
        observer: &mut dyn Observer,
    ) -> io::Result<()> {
        self.stop.clear();
        self.memory.forget_step_traps();
        let ends_vfork = self.tasks.iter().any(|task| task.vfork_child.is_some());
        let others = if others_continue { Motion::Continue } else { Motion::Held };
        self.waits.begin_run(others.clone());
        for task in &mut self.tasks {
            let (motion, signal) = match actions.iter().find(|(id, _)| *id == task.id).map(|(_, action)| action) {
                Some(Action::Continue(signal)) => (Motion::Continue, *signal),
                Some(Action::Step(signal)) => (Motion::Step(0..0), *signal),
                Some(Action::RangeStep(range)) => (Motion::Step(range.clone()), None),
                None => (others.clone(), None),
            };
            if let Some(signal) = signal {
                task.owed.push_back(signal);
                observer.notify(TraceeEvent::SignalArrives(task.id), &self.memory);
            }
            task.is_resumed = motion != Motion::Held;
            // It must leave the call as it entered it, or a step's trap would be taken for the program's own.
            if task.in_vfork {
                continue;
            }
            task.motion = motion;
            if task.motion == Motion::Held {
                continue;
            }
            let step_is_done = task.event.is_none() && task.owes_step;
            if step_is_done {
                task.owes_step = false;
            }
            if task.motion != Motion::Continue {
                if step_is_done {
                    self.stop.offer(task.id, StopReason::Stepped);
                } else {
                    task.begin_step(&self.memory)?;
                }
            }
            match task.unreported_signal() {
                Some(signal) => self.stop.offer(task.id, StopReason::Signal(signal)),
                None => task.settle_signal(),
            }
        }
        if ends_vfork || self.tasks.iter().any(Task::has_event_due) {
            return Ok(());
        }
        if self.owes_interrupt {
            self.owes_interrupt = false;
            self.interrupt();
        }
        if self.stop.is_made() { Ok(()) } else { self.run_all(observer) }
    }

    /// Makes the run end as if a SIGINT had come, unless it is ending already.
    pub fn interrupt(&mut self) {
        if let Some(task) = self.tasks.iter().find(|task| task.is_resumed) {
            self.stop.offer(task.id, StopReason::Signal(Signal::INT));
        }
    }

    /// Handles the next event of the running process, and for a moment those after it if they are system calls.
    pub fn poll(&mut self, wants_pause: bool, wakeup: &Wakeup, observer: &mut dyn Observer) -> io::Result<Progress> {
        if wants_pause && self.waits.follows_calls {
            self.waits.pause.request();
        }
        let (start, call_stops, mut had_event) = (Instant::now(), self.waits.call_stops, false);
        let (mut last_event, mut muffle) = (start, None);
        loop {
            let has_event = self.waiter(observer).poll()?;
            had_event |= has_event;
            self.has_had_threads |= self.tasks.len() > 1;
            if let Some(stop) = self.conclude(observer)? {
                return Ok(Progress::Stopped(stop));
            }
            let linger = LINGER.checked_sub(start.elapsed()).filter(|_| self.waits.call_stops != call_stops);
            if linger.is_some() && (has_event || last_event.elapsed() < SPIN && self.may_spin()) {
                if muffle.is_none() {
                    muffle = Some(Muffle::new()?);
                }
                if has_event {
                    last_event = Instant::now();
                }
                continue;
            }
            muffle = None;
            let next_poll = match self.waiter(observer).keep_time()? {
                Standstill::Reached { is_final } => return Ok(Progress::Paused { is_final }),
                Standstill::Pending(next_look) if !has_event => next_look,
                _ => Some(Duration::ZERO),
            };
            match linger {
                Some(left) => wakeup.sleep(Vec::new(), left.min(next_poll.unwrap_or(left)))?,
                None => {
                    let unbroken_run = self.tasks.iter().filter_map(Task::unbroken_run).max();
                    return Ok(Progress::Running { next_poll, had_event, unbroken_run });
                }
            }
        }
    }

    /// Whether to look for the next stop without sleeping. That takes a CPU, and for threads the tracers may stay on for
    /// whole CPUs, whose buffer it would fill.
    fn may_spin(&self) -> bool {
        *CPUS > 1 && !self.has_had_threads && !self.waits.pause.is_wanted()
    }

    /// Lets the process go on from a pause.
    pub fn end_pause(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        self.waiter(observer).end_pause()
    }

    /// Stops every thread if the run is over, and returns the stop to report.
    fn conclude(&mut self, observer: &mut dyn Observer) -> io::Result<Option<Stop>> {
        let is_due = |task: &Task| task.vfork_child.is_some() || task.has_event_due();
        if self.stop.is_made() || self.tasks.iter().any(is_due) || self.all_held() {
            self.stop_all(observer)?;
            self.tasks.retain(|task| !task.is_dying());
            self.relatives.release_orphans(&mut self.tasks, &self.memory)?;
            if let Some(stop) = self.take_event() {
                return Ok(Some(stop));
            }
            if let Some(stop) = self.stop.take()
                && let Some(task) = self.tasks.iter_mut().find(|task| task.id == stop.thread)
            {
                task.note_reported(stop.reason);
                self.stop.note_reported(stop);
                return Ok(Some(stop));
            }
            if self.all_held() {
                // The only thread that the debugger resumed has exited, so nothing else would ever end the run.
                return Ok(Some(Stop { thread: self.live_thread(), reason: StopReason::NoneResumed }));
            }
            let mut moving = self.tasks.iter().filter(|task| task.motion != Motion::Held);
            if let Some((thread, signal)) = moving.find_map(|task| Some((task.id, task.unreported_signal()?))) {
                self.stop.offer(thread, StopReason::Signal(signal));
                return self.conclude(observer);
            }
            self.run_all(observer)?;
        }
        Ok(self.waits.end().map(|reason| Stop { thread: self.id, reason }))
    }

    /// Takes the fork, exec, end of a vfork or caught call that is to be reported next, in place of any other stop.
    fn take_event(&mut self) -> Option<Stop> {
        // The debugger waits for the end of a vfork before it will hear of anything else.
        let due = self.tasks.iter_mut().filter(|task| task.has_event_due());
        let task = due.min_by_key(|task| task.event != Some(StopReason::VforkDone))?;
        let stop = Stop { thread: task.id, reason: task.event.take()? };
        if let Some(Stop { thread, reason: StopReason::Signal(Signal::INT) }) = self.stop.take() {
            // The debugger runs on from an event by itself. A real SIGINT waits like any signal.
            let is_real = self.tasks.iter().any(|task| task.id == thread && task.program_signal() == Some(Signal::INT));
            self.owes_interrupt |= self.relatives.are_reported() && !is_real;
        }
        Some(stop)
    }

    /// Leaves every thread between two instructions, with no trap of ours still to come.
    pub fn stop_all(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        self.waiter(observer).stop_all()
    }

    /// Makes the first stop of a process that has been seized, and undoes what that does to its waits.
    pub fn stop_first(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        self.stop_all(observer)?;
        for task in &mut self.tasks {
            task.earlier_wait = task.earlier_wait.filter(|wait| wait.restart(task.id));
        }
        Ok(())
    }

    /// Forgets the threads that are in the middle of a call, which a stop would disturb. The kernel lets go of those
    /// unnoticed once their tracer has exited, so it must do that next.
    pub fn leave_waiting_threads(&mut self) {
        self.tasks.retain(|task| !task.can_be_left());
    }

    pub fn detach(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        // Whatever fails, the program must get its own code back.
        let stopped = self.report_children(false, observer);
        stopped.and(detach_stopped(self.id, &mut self.tasks, &self.memory, &mut self.relatives))
    }

    pub fn kill(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        if self.waits.end().is_none() {
            unless_dying(kill(sys::pid(self.id), SIGKILL))?;
        }
        self.waiter(observer).wait_for_end()
    }

    fn waiter<'a>(&'a mut self, observer: &'a mut dyn Observer) -> Waiter<'a> {
        let Self { id, memory, passed_signals, tasks, debug_registers, stop, relatives, waits, .. } = self;
        Waiter { id: *id, memory, passed_signals, tasks, debug_registers, stop, relatives, state: waits, observer }
    }

    fn all_held(&self) -> bool {
        !self.tasks.is_empty() && self.tasks.iter().all(|task| !task.is_resumed)
    }

    fn run_all(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        if self.tasks.iter().any(|task| task.is_resumed && task.is_doomed()) {
            self.waits.pause.request_final();
        }
        for task in self.tasks.iter_mut().filter(|task| task.is_resumed) {
            observer.notify(TraceeEvent::ThreadRuns(task.id), &self.memory);
            if self.waits.pause.is_wanted() {
                task.is_parked = true;
            } else {
                task.run(self.id, &self.debug_registers, &mut self.memory)?;
            }
        }
        Ok(())
    }
}

/// The debugger's choices about forks.
impl Tracee {
    /// Sets whether the debugger hears of forks. Turning the reports off lets go of every child that is held.
    pub fn report_children(&mut self, wanted: bool, observer: &mut dyn Observer) -> io::Result<()> {
        self.relatives.report(wanted);
        if wanted {
            return Ok(());
        }
        self.owes_interrupt = false;
        for task in &mut self.tasks {
            if task.event != Some(StopReason::Executed) {
                task.event = None;
            }
            task.owes_step = false;
        }
        self.relatives.release_children(|_| true, &mut self.tasks, &self.memory).and(self.stop_all(observer))
    }

    /// Lets a child go, or kills it. The parent of a vfork has to wait for the end of their shared memory anyway.
    pub fn release_relative(&mut self, process: ThreadId, kills: bool) -> io::Result<()> {
        if kills {
            self.relatives.kill(process)?;
        }
        self.relatives.release_children(|child| child.id == process, &mut self.tasks, &self.memory)
    }

    /// Turns to a child that is held, and lets this process go.
    pub fn follow(&mut self, process: ThreadId, observer: &mut dyn Observer) -> io::Result<()> {
        let child = self.relatives.child(process)?;
        let mut new = Self::new(process, &[process], Memory::open(process)?);
        self.relatives.forget_child(process);
        new.tasks[0].note_stopped();
        new.tasks[0].owes_step = self.tasks.iter().any(|task| task.id == child.parent && task.owes_step);
        new.passed_signals = self.passed_signals.clone();
        new.waits.caught_calls = self.waits.caught_calls.clone();
        new.relatives.report(self.relatives.are_reported());

        let mut parent = std::mem::replace(self, new);
        if !child.is_vfork {
            return parent.detach(observer);
        }
        // Its other threads would run into the child's breakpoints.
        let result = parent.report_children(false, observer);
        parent.memory.lift_breakpoints(&parent.memory);
        let Self { id, tasks, memory, relatives, .. } = parent;
        self.relatives.hold_parent(HeldParent { id, tasks, memory, relatives });
        result
    }
}
