//! All-stop run control, built from a stub that controls one thread and a plugin that lets one thread run.
//!
//! While the process is stopped, one thread (the holder) is in the stub and has the turn. Each of the others is in a
//! system call: its own, or PARK, to which we have sent it and from which we restore its registers.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use etmdb_capture::Delivery;
use etmdb_core::{Action, Address, Architecture, Register, Signal, Stop, StopReason, ThreadId};

use super::catcher::Catcher;
use super::channel::{CorruptRing, PARK, PluginChannel, Schedule};
use super::epochs::{Epochs, Pause};
use super::error::EmulatorError;
use super::model::{Exception, Flow, classify};
use super::recorder::Recorder;
use super::registers::{CoreRegisters, RegisterLayout};
use super::stub::{Report, Stub};
use crate::Result;

/// How the stub reports a stop that the plugin made. A real SIGSTOP never reaches QEMU.
const PLUGIN_STOP: Signal = Signal(libc::SIGSTOP);

/// How a run has ended.
pub enum Outcome {
    Stopped(Stop),
    Ended(StopReason),
}

/// A step that the debugger has asked for.
struct Step {
    thread: ThreadId,
    /// Stepping goes on while the pc is in here.
    range: Range<u64>,
    progress: StepProgress,
}

/// How far a [`Step`] has got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum StepProgress {
    /// The thread has not been in the stub since the step was asked for.
    Wanted,
    /// It will come back to the stub by itself.
    Queued,
    /// QEMU is stepping an instruction of this kind.
    Instruction(Flow),
    /// It is running the SVC at this address. QEMU's own step would run the next instruction too, and kill a child.
    SystemCall(Address),
    /// It is taking a signal, and will come back before its next instruction.
    Delivery,
}

/// Decides which thread runs, and which of the stub's stops the debugger hears of.
pub struct Scheduler {
    pub stub: Stub,
    pub channel: PluginChannel,
    pub recorder: Recorder,
    pub epochs: Epochs,
    pub catcher: Catcher,
    /// How to report a stop at each breakpoint in the stub.
    pub breakpoints: HashMap<Address, StopReason>,
    pub passed_signals: HashSet<Signal>,
    /// The thread that is in the stub, or was last.
    holder: ThreadId,
    /// The holder's registers.
    core: CoreRegisters,
    /// The true registers of the threads that are in PARK.
    parked: HashMap<ThreadId, CoreRegisters>,
    /// The one thread that may run, unless all may.
    only: Option<ThreadId>,
    step: Option<Step>,
    /// The signal that each thread is to take when it next leaves the stub.
    owed_signals: HashMap<ThreadId, Signal>,
    /// The stop of a thread that the debugger had not resumed. It is reported when the debugger does.
    deferred_stops: HashMap<ThreadId, Signal>,
    interrupting: bool,
    /// A breakpoint of our own, which ends the step of an SVC that the plugin may not hear of.
    after_call: Option<Address>,
    /// The signal with which the holder has left the stub, if it is to come back at once so that we can log that. Its
    /// `siginfo_t` is there too, if this QEMU gives it.
    delivering: Option<(Signal, Option<Vec<u8>>)>,
    layout: RegisterLayout,
    architecture: Architecture,
}

impl Scheduler {
    pub fn new(
        mut stub: Stub,
        channel: PluginChannel,
        recorder: Recorder,
        main: ThreadId,
        layout: RegisterLayout,
    ) -> Result<Self> {
        let architecture = layout.architecture;
        Ok(Self {
            core: CoreRegisters::read(&mut stub, main, architecture)?,
            stub,
            channel,
            recorder,
            epochs: Epochs::default(),
            catcher: Catcher::default(),
            breakpoints: HashMap::new(),
            passed_signals: HashSet::new(),
            holder: main,
            parked: HashMap::new(),
            only: None,
            step: None,
            owed_signals: HashMap::new(),
            deferred_stops: HashMap::new(),
            interrupting: false,
            after_call: None,
            delivering: None,
            layout,
            architecture,
        })
    }

    /// Returns a thread's true general registers, even while it is parked.
    pub fn core(&mut self, thread: ThreadId) -> Result<CoreRegisters> {
        match self.parked.get(&thread) {
            Some(core) => Ok(core.clone()),
            None if thread == self.holder => Ok(self.core.clone()),
            None => CoreRegisters::read(&mut self.stub, thread, self.architecture),
        }
    }

    pub fn write_core(&mut self, thread: ThreadId, register: Register, value: u64) -> Result<()> {
        if register == self.architecture.pc() {
            self.recorder.watchpoints.forget_hits(thread);
            self.catcher.note_diversion(thread);
        }
        if let Some(core) = self.parked.get_mut(&thread) {
            core.set(register, value);
        } else if thread == self.holder {
            self.core.set(register, value);
            self.core.write(&mut self.stub, thread)?;
            self.core = CoreRegisters::read(&mut self.stub, thread, self.architecture)?;
        } else {
            return Err(EmulatorError::InSystemCall(thread).into());
        }
        Ok(())
    }

    pub fn holder(&self) -> ThreadId {
        self.holder
    }

    /// Says what the threads are to do at the next [`Self::go`].
    pub fn plan(&mut self, actions: &[(ThreadId, Action)], others_continue: bool) {
        self.step = None;
        for &(thread, ref action) in actions {
            let (signal, range) = match action {
                Action::Continue(signal) => (*signal, None),
                Action::Step(signal) => (*signal, Some(0..0)),
                Action::RangeStep(range) => (None, Some(range.clone())),
            };
            if let Some(signal) = signal {
                self.owed_signals.insert(thread, signal);
            }
            if let Some(range) = range
                && self.step.is_none()
            {
                self.step = Some(Step { thread, range, progress: StepProgress::Wanted });
            }
        }
        // The plugin knows "one" and "all", and the debugger asks for nothing in between.
        self.only = match actions {
            [(thread, _)] if !others_continue => Some(*thread),
            _ => None,
        };
    }

    /// Sets the process running, unless there is a stop to report first.
    pub fn go(&mut self) -> Result<Option<Stop>> {
        let (watchpoints, only) = (&mut self.recorder.watchpoints, self.only);
        // A debugger steps over an access, or runs the thread alone to the end of an exclusive pair that comes next.
        if let Some(thread) = watchpoints.take_beyond_access()
            && (only == Some(thread) || self.step.as_ref().is_some_and(|step| step.thread == thread))
        {
            return Ok(Some(Stop { thread, reason: StopReason::Stepped }));
        }
        if let Some(stop) = watchpoints.take_hit(|thread| only.is_none_or(|only| only == thread)) {
            return Ok(Some(stop));
        }
        watchpoints.publish();
        if let Some(thread) = self.deferred_stops.keys().copied().find(|&thread| self.may_run(thread)) {
            return Ok(self
                .deferred_stops
                .remove(&thread)
                .map(|signal| Stop { thread, reason: StopReason::Signal(signal) }));
        }
        self.plant_catches()?;
        if let Some(reason) = self.caught_entry() {
            return Ok(Some(Stop { thread: self.holder, reason }));
        }
        self.pause_or_release()?;
        Ok(None)
    }

    fn plant_catches(&mut self) -> Result<()> {
        self.channel.set_catching(self.catcher.is_catching());
        if self.catcher.is_in_use() { self.catcher.plant(&mut self.stub, &self.recorder.code()) } else { Ok(()) }
    }

    /// Returns the stop for the holder, if it is about to make a caught call.
    fn caught_entry(&mut self) -> Option<StopReason> {
        let goes_on = self.may_run(self.holder) && !self.owed_signals.contains_key(&self.holder);
        if goes_on { self.catcher.entry(self.holder, &self.core) } else { None }
    }

    fn may_run(&self, thread: ThreadId) -> bool {
        self.only.is_none_or(|only| only == thread)
    }

    pub fn interrupt(&mut self) {
        self.interrupting = true;
        self.channel.set_interrupt(true);
    }

    /// Passes the plugin's events to the recorder until the run ends. Returns `None` after `timeout`, and at a pause
    /// between epochs, which lasts until the next call.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Outcome>> {
        let start = Instant::now();
        if self.epochs.pause == Pause::Reported {
            self.epochs.pause = Pause::None;
            self.release()?;
        }
        while self.epochs.pause == Pause::None {
            // The plugin does not wake us for its events, which would cost it a system call.
            let busy = self.drain()? > 1 << 16;
            self.epochs.check_length(&mut self.recorder, &self.channel);
            if let Some(report) = self.stub.report(Duration::from_millis((!busy).into())).transpose() {
                self.drain()?;
                let reason = match report? {
                    Report::Stopped(thread, signal) => self.on_stop(thread, signal)?,
                    Report::Exited(status) => return Ok(Some(Outcome::Ended(StopReason::Exited(status)))),
                    Report::Killed(signal) => return Ok(Some(Outcome::Ended(StopReason::Killed(signal)))),
                };
                if let Some(reason) = reason {
                    self.interrupting = false;
                    self.channel.set_interrupt(false);
                    return Ok(Some(Outcome::Stopped(Stop { thread: self.holder, reason })));
                }
            }
            if self.epochs.pause == Pause::None && start.elapsed() >= timeout {
                return Ok(None);
            }
        }
        self.epochs.pause = Pause::Reported;
        Ok(None)
    }

    /// Empties the ring into the recorder. Returns how many words it held.
    fn drain(&mut self) -> Result<u32> {
        let words = self.channel.drain(
            #[inline(always)]
            |event| self.recorder.handle(event),
        );
        self.recorder.flush();
        words.map_err(|CorruptRing| EmulatorError::CorruptRing.into())
    }

    /// Handles a stop in the stub. Returns what to tell the debugger, or else sets the process running again.
    fn on_stop(&mut self, thread: ThreadId, signal: Signal) -> Result<Option<StopReason>> {
        let mut progress = None;
        if let Some(step) = &mut self.step
            && step.thread == thread
        {
            progress = Some(step.progress);
            step.progress = StepProgress::Queued;
        }
        let has_run = self.recorder.take_has_run();
        // QEMU 7.2 ends a step without running the instruction if a signal arrives just before it.
        let empty_step = !has_run && matches!(progress, Some(StepProgress::Instruction(_)));
        let signal = if signal == Signal::TRAP && empty_step { PLUGIN_STOP } else { signal };
        let before = self.core.pc_and_sp();
        self.take_hold(thread, signal)?;
        self.recorder.kernel.note_stop(thread);
        if let Some((delivered, info)) = self.delivering.take() {
            // A signal that is ignored leaves the thread where it was.
            if self.core.pc_and_sp() != before {
                let registers = self.layout.read_all(&mut self.stub, thread, &self.core)?;
                self.recorder.kernel.deliver(thread, delivered, info, registers);
            }
            // A stop that only the log wanted leaves no mark in the trace.
            if signal == PLUGIN_STOP && progress.is_none() && !self.interrupting {
                self.stub.resume(thread, false, None)?;
                return Ok(None);
            }
        }
        let pc = self.core.pc().address;
        self.recorder.learn_isa(self.core.pc().isa);
        if let Some(address) = self.after_call.take() {
            self.stub.set_breakpoint(address, false)?;
        }

        let stepped = match progress {
            Some(StepProgress::Instruction(flow)) => signal == Signal::TRAP && flow != Flow::Breakpoint,
            Some(StepProgress::SystemCall(svc)) => (signal == PLUGIN_STOP || signal == Signal::TRAP) && pc != svc,
            // As under Linux, a step ends at the first instruction of a handler. Without one, it has yet to begin.
            Some(StepProgress::Delivery) => signal == PLUGIN_STOP && self.core.pc_and_sp() != before,
            _ => false,
        };
        self.plant_catches()?;
        let is_own_trap = (self.epochs.note_stop(pc, &mut self.stub, &self.channel)? || self.catcher.has_site(pc))
            && signal == Signal::TRAP
            && !stepped
            && !self.breakpoints.contains_key(&pc);
        let signal = if is_own_trap { PLUGIN_STOP } else { signal };
        let exception = if stepped { Exception::InstructionDebug } else { self.exception_for(signal) };
        self.recorder.exception(thread, exception, self.core.pc());

        if !self.may_run(thread) && !self.stub.threads()?.iter().any(|&other| self.may_run(other)) {
            if self.passed_signals.contains(&signal) && signal != PLUGIN_STOP {
                self.owed_signals.insert(thread, signal);
            } else if signal != PLUGIN_STOP {
                self.deferred_stops.insert(thread, signal);
            }
            return Ok(Some(StopReason::NoneResumed));
        }
        let breakpoint = self.breakpoints.get(&pc).copied();
        let in_range = self.step.as_ref().is_some_and(|step| step.range.contains(&pc.0));
        let reason = match signal {
            _ if stepped && !in_range => Some(StopReason::Stepped),
            _ if (stepped || signal == Signal::TRAP) && breakpoint.is_some() => breakpoint,
            _ if stepped || signal == PLUGIN_STOP => self.interrupting.then_some(StopReason::Signal(Signal::INT)),
            // The debugger must see a signal that arrives during a step, or the step would end in the handler.
            _ if self.passed_signals.contains(&signal) && signal != Signal::TRAP && progress.is_none() => {
                self.owed_signals.insert(thread, signal);
                None
            }
            _ => Some(StopReason::Signal(signal)),
        };
        if let Some(hit) = self.recorder.watchpoints.take_hit(|other| other == thread) {
            if reason == Some(StopReason::Signal(signal)) {
                self.deferred_stops.insert(thread, signal);
            }
            return Ok(Some(hit.reason));
        }
        if let Some(returned) = self.catcher.exit(thread, pc) {
            if reason == Some(StopReason::Signal(signal)) {
                self.deferred_stops.insert(thread, signal);
            }
            return Ok(Some(returned));
        }
        let reason = reason.or_else(|| self.caught_entry());
        if reason.is_none() {
            self.pause_or_release()?;
        }
        Ok(reason)
    }

    /// Holds the process if an epoch ends here, and otherwise sets it running.
    fn pause_or_release(&mut self) -> Result<()> {
        let is_ending = self.is_ending()?;
        if self.epochs.ends_here(is_ending, &self.recorder) {
            self.epochs.pause = Pause::Reached;
            return Ok(());
        }
        self.release()
    }

    /// Whether there are epochs, and the holder is about to end the process.
    fn is_ending(&mut self) -> Result<bool> {
        let signal = self.owed_signals.get(&self.holder).copied();
        self.epochs.is_ending(&self.core, signal, &mut self.stub, &self.channel)
    }

    /// Makes `thread` the holder, and undoes whatever was done to bring it to the stub.
    fn take_hold(&mut self, thread: ThreadId, signal: Signal) -> Result<()> {
        self.holder = thread;
        let restart = self.channel.take_restart();
        if let Some(core) = self.parked.remove(&thread) {
            self.recorder.set_hidden(thread, false);
            self.core = core;
            return self.core.write(&mut self.stub, thread);
        }
        self.core = CoreRegisters::read(&mut self.stub, thread, self.architecture)?;
        // The call is restarted, as Linux does for a debugger's stop, so that the program sees no EINTR.
        if let Some(first_argument) = restart
            && signal == PLUGIN_STOP
        {
            self.core.restart_call(first_argument);
            self.recorder.kernel.note_restart(thread);
            self.core.write(&mut self.stub, thread)?;
        }
        Ok(())
    }

    /// Returns the exception by which a core would have entered the kernel to get this signal.
    fn exception_for(&self, signal: Signal) -> Exception {
        let pc = self.core.pc().address;
        match signal.0 {
            libc::SIGTRAP => Exception::InstructionDebug,
            libc::SIGILL | libc::SIGFPE => Exception::Trap,
            libc::SIGSEGV | libc::SIGBUS if self.recorder.was_fetched(pc) => Exception::DataFault,
            libc::SIGSEGV | libc::SIGBUS => Exception::InstructionFault,
            _ => Exception::Irq,
        }
    }

    /// Sends the holder out of the stub: on its way if it may go, and otherwise to wait for another turn.
    fn release(&mut self) -> Result<()> {
        self.forget_dead_threads()?;
        let holder = self.holder;
        let stepper = self.step.as_ref().filter(|step| step.progress == StepProgress::Wanted).map(|step| step.thread);
        let summoned =
            self.owed_signals.keys().copied().chain(stepper).find(|&other| other != holder && self.may_run(other));
        let mut schedule = Schedule { only: summoned.or(self.only), summoned, stepping: None };

        // A turn goes on through stops, or a thread that keeps hitting a breakpoint would keep it for ever.
        let gives_way =
            summoned.is_some() || self.only.is_none() && self.channel.is_turn_over() && !self.is_ending()?;
        let parks = !self.may_run(holder) || gives_way && !self.owed_signals.contains_key(&holder);
        let svc = if parks { self.recorder.first_svc() } else { None };
        let mut single_step = false;
        if let Some(step) = &mut self.step {
            if step.thread == holder && svc.is_none() {
                let pc = self.core.pc();
                let code = self.stub.read_code(pc.address);
                let (flow, length) = classify(pc, &code).unwrap_or((Flow::Sequential, 0));
                step.progress = match flow {
                    _ if self.owed_signals.contains_key(&holder) => {
                        self.channel.stop_again();
                        StepProgress::Delivery
                    }
                    Flow::SupervisorCall => {
                        let next = pc.address + 2 * length as u64;
                        if !self.core.call_is_seen(code[length - 1]) && !self.breakpoints.contains_key(&next) {
                            self.stub.set_breakpoint(next, true)?;
                            self.after_call = Some(next);
                        }
                        StepProgress::SystemCall(pc.address)
                    }
                    flow => StepProgress::Instruction(flow),
                };
                single_step = matches!(step.progress, StepProgress::Instruction(_));
            }
            schedule.stepping = matches!(step.progress, StepProgress::SystemCall(_)).then_some(step.thread);
        }
        self.channel.set_schedule(schedule);
        self.channel.set_recording(self.recorder.is_recording() || single_step);

        let Some(svc) = svc else {
            let signal = self.owed_signals.remove(&holder);
            if signal.is_some() && self.recorder.kernel.is_logging() && !self.architecture.is_aarch32() {
                self.channel.stop_again();
                let info = self.stub.read_object("siginfo", "", Delivery::INFO_SIZE).ok();
                self.delivering = signal.map(|signal| (signal, info));
            }
            if signal.is_some() {
                self.catcher.note_diversion(holder);
            } else {
                self.catcher.let_pass(&mut self.stub, self.core.pc().address)?;
            }
            return self.stub.resume(holder, single_step, signal);
        };
        self.catcher.let_pass(&mut self.stub, svc.address)?;
        let mut parking = self.core.clone();
        parking.prepare_call(svc, PARK);
        parking.write(&mut self.stub, holder)?;
        self.parked.insert(holder, self.core.clone());
        self.recorder.set_hidden(holder, true);
        self.stub.resume(holder, false, None)
    }

    /// Drops any plan for a thread that has exited, since waiting for it would never end.
    fn forget_dead_threads(&mut self) -> Result<()> {
        let stepper = self.step.as_ref().map(|step| step.thread);
        if self.owed_signals.keys().chain(&self.only).chain(&stepper).any(|&thread| thread != self.holder) {
            let alive = self.stub.threads()?;
            self.owed_signals.retain(|thread, _| alive.contains(thread));
            self.only.take_if(|thread| !alive.contains(thread));
            self.step.take_if(|step| !alive.contains(&step.thread));
        }
        Ok(())
    }
}
