//! All-stop run control, built from a stub that controls one thread and a plugin that lets one thread run.
//!
//! While the process is stopped, one thread (the holder) is in the stub and has the turn. Each of the others is in a
//! system call: its own, or PARK, to which we have sent it and from which we restore its registers.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use etmdb_core::{Action, Address, Register, Signal, Stop, StopReason, ThreadId};

use super::channel::{Channel, Corrupt, PARK, Schedule};
use super::error::EmulatorError;
use super::model::{Exception, Flow, flow};
use super::recorder::Recorder;
use super::registers::Core;
use super::stub::{Report, Stub};
use crate::Result;

/// How the stub reports a stop that the plugin made. A real SIGSTOP never reaches QEMU.
const PLUGIN_STOP: Signal = Signal(libc::SIGSTOP);

pub enum Outcome {
    Stopped(Stop),
    Ended(StopReason),
}

struct Step {
    thread: ThreadId,
    /// Stepping goes on while the pc is in here.
    range: Range<u64>,
    progress: Progress,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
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

pub struct Scheduler {
    pub stub: Stub,
    pub channel: Channel,
    pub recorder: Recorder,
    /// How to report a stop at each breakpoint in the stub.
    pub breakpoints: HashMap<Address, StopReason>,
    pub passed_signals: HashSet<Signal>,
    holder: ThreadId,
    /// The holder's registers.
    core: Core,
    /// The true registers of the threads that are in PARK.
    parked: HashMap<ThreadId, Core>,
    /// The one thread that may run, unless all may.
    only: Option<ThreadId>,
    step: Option<Step>,
    /// The signal that each thread is to take when it next leaves the stub.
    owed: HashMap<ThreadId, Signal>,
    /// The stop of a thread that GDB had not resumed. It is reported when GDB does.
    deferred: HashMap<ThreadId, Signal>,
    interrupting: bool,
    /// A breakpoint of our own, which ends the step of an SVC that the plugin may not hear of.
    after_call: Option<Address>,
    is_32_bit: bool,
}

impl Scheduler {
    pub fn new(mut stub: Stub, channel: Channel, recorder: Recorder, main: ThreadId, is_32_bit: bool) -> Result<Self> {
        Ok(Self {
            core: Core::read(&mut stub, main, is_32_bit)?,
            stub,
            channel,
            recorder,
            breakpoints: HashMap::new(),
            passed_signals: HashSet::new(),
            holder: main,
            parked: HashMap::new(),
            only: None,
            step: None,
            owed: HashMap::new(),
            deferred: HashMap::new(),
            interrupting: false,
            after_call: None,
            is_32_bit,
        })
    }

    pub fn core(&mut self, thread: ThreadId) -> Result<Core> {
        match self.parked.get(&thread) {
            Some(core) => Ok(core.clone()),
            None if thread == self.holder => Ok(self.core.clone()),
            None => Core::read(&mut self.stub, thread, self.is_32_bit),
        }
    }

    pub fn write_core(&mut self, thread: ThreadId, register: Register, value: u64) -> Result<()> {
        if let Some(core) = self.parked.get_mut(&thread) {
            core.set(register, value);
        } else if thread == self.holder {
            self.core.set(register, value);
            self.core.write(&mut self.stub, thread)?;
            self.core = Core::read(&mut self.stub, thread, self.is_32_bit)?;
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
            self.owed.extend(signal.map(|signal| (thread, signal)));
            if let Some(range) = range {
                self.step.get_or_insert(Step { thread, range, progress: Progress::Wanted });
            }
        }
        // The plugin knows "one" and "all", and GDB asks for nothing in between.
        self.only = match actions {
            [(thread, _)] if !others_continue => Some(*thread),
            _ => None,
        };
    }

    /// Sets the process running, unless there is a stop to report first.
    pub fn go(&mut self) -> Result<Option<Stop>> {
        if let Some(thread) = self.deferred.keys().copied().find(|&thread| self.may_run(thread)) {
            return Ok(self.deferred.remove(&thread).map(|signal| Stop { thread, reason: StopReason::Signal(signal) }));
        }
        self.release().map(|()| None)
    }

    fn may_run(&self, thread: ThreadId) -> bool {
        self.only.is_none_or(|only| only == thread)
    }

    pub fn interrupt(&mut self) {
        self.interrupting = true;
        self.channel.set_interrupt(true);
    }

    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Outcome>> {
        let start = Instant::now();
        loop {
            // The plugin does not wake us for its events, which would cost it a system call.
            let busy = self.drain()? > 1 << 16;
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
            if start.elapsed() >= timeout {
                return Ok(None);
            }
        }
    }

    fn drain(&mut self) -> Result<u32> {
        let words = self.channel.drain(|event| self.recorder.handle(event));
        self.recorder.flush();
        words.map_err(|Corrupt| EmulatorError::CorruptRing.into())
    }

    /// Either says what to tell GDB, or sets the process running again.
    fn on_stop(&mut self, thread: ThreadId, signal: Signal) -> Result<Option<StopReason>> {
        let step = self.step.as_mut().filter(|step| step.thread == thread);
        let progress = step.map(|step| std::mem::replace(&mut step.progress, Progress::Queued));
        // QEMU 7.2 ends a step without running the instruction if a signal arrives just before it.
        let empty_step = !self.recorder.take_has_run() && matches!(progress, Some(Progress::Instruction(_)));
        let signal = if signal == Signal::TRAP && empty_step { PLUGIN_STOP } else { signal };
        let before = self.core.pc_and_sp();
        self.take_hold(thread, signal)?;
        let pc = self.core.pc().address;
        self.recorder.learn_isa(self.core.pc().isa);
        let after_call = self.after_call.take();
        after_call.iter().try_for_each(|&address| self.stub.set_breakpoint(address, false))?;

        let stepped = match progress {
            Some(Progress::Instruction(flow)) => signal == Signal::TRAP && flow != Flow::Breakpoint,
            Some(Progress::SystemCall(svc)) => (signal == PLUGIN_STOP || signal == Signal::TRAP) && pc != svc,
            // As under Linux, a step ends at the first instruction of a handler. Without one, it has yet to begin.
            Some(Progress::Delivery) => signal == PLUGIN_STOP && self.core.pc_and_sp() != before,
            _ => false,
        };
        let exception = if stepped { Exception::InstructionDebug } else { self.exception_for(signal) };
        self.recorder.exception(thread, exception, self.core.pc());

        if !self.may_run(thread) && !self.stub.threads()?.iter().any(|&other| self.may_run(other)) {
            if self.passed_signals.contains(&signal) && signal != PLUGIN_STOP {
                self.owed.insert(thread, signal);
            } else if signal != PLUGIN_STOP {
                self.deferred.insert(thread, signal);
            }
            return Ok(Some(StopReason::NoneResumed));
        }
        let breakpoint = self.breakpoints.get(&pc).copied();
        let in_range = self.step.as_ref().is_some_and(|step| step.range.contains(&pc.0));
        let reason = match signal {
            _ if stepped && !in_range => Some(StopReason::Stepped),
            _ if (stepped || signal == Signal::TRAP) && breakpoint.is_some() => breakpoint,
            _ if stepped || signal == PLUGIN_STOP => self.interrupting.then_some(StopReason::Signal(Signal::INT)),
            // GDB must see a signal that arrives during a step, or the step would end in the handler.
            _ if self.passed_signals.contains(&signal) && signal != Signal::TRAP && progress.is_none() => {
                self.owed.insert(thread, signal);
                None
            }
            _ => Some(StopReason::Signal(signal)),
        };
        if reason.is_none() {
            self.release()?;
        }
        Ok(reason)
    }

    /// Makes `thread` the holder, and undoes whatever was done to bring it to the stub.
    fn take_hold(&mut self, thread: ThreadId, signal: Signal) -> Result<()> {
        self.holder = thread;
        let restart = self.channel.take_restart().filter(|_| signal == PLUGIN_STOP);
        if let Some(core) = self.parked.remove(&thread) {
            self.recorder.set_hidden(thread, false);
            self.core = core;
            return self.core.write(&mut self.stub, thread);
        }
        self.core = Core::read(&mut self.stub, thread, self.is_32_bit)?;
        // As Linux does for a debugger's stop, so that the program sees no EINTR.
        if let Some(first_argument) = restart {
            self.core.restart_call(first_argument);
            self.core.write(&mut self.stub, thread)?;
        }
        Ok(())
    }

    /// The exception by which a core would have entered the kernel to get this signal.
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
        let stepper = self.step.as_ref().filter(|step| step.progress == Progress::Wanted).map(|step| step.thread);
        let summoned = self.owed.keys().copied().chain(stepper).find(|&other| other != holder && self.may_run(other));
        let mut schedule = Schedule { only: summoned.or(self.only), summoned, stepping: None };

        // A turn goes on through stops, or a thread that keeps hitting a breakpoint would keep it for ever.
        let gives_way = summoned.is_some() || self.only.is_none() && self.channel.is_turn_over();
        let parks = !self.may_run(holder) || gives_way && !self.owed.contains_key(&holder);
        let svc = self.recorder.first_svc().filter(|_| parks);
        let mut single_step = false;
        if let Some(step) = &mut self.step {
            if step.thread == holder && svc.is_none() {
                let pc = self.core.pc();
                let code = self.stub.read_code(pc.address);
                let (flow, length) = flow(pc, &code).unwrap_or((Flow::Sequential, 0));
                step.progress = match flow {
                    _ if self.owed.contains_key(&holder) => {
                        self.channel.stop_again();
                        Progress::Delivery
                    }
                    Flow::SupervisorCall => {
                        let next = pc.address + 2 * length as u64;
                        if !self.core.call_is_seen(code[length - 1]) && !self.breakpoints.contains_key(&next) {
                            self.stub.set_breakpoint(next, true)?;
                            self.after_call = Some(next);
                        }
                        Progress::SystemCall(pc.address)
                    }
                    flow => Progress::Instruction(flow),
                };
                single_step = matches!(step.progress, Progress::Instruction(_));
            }
            schedule.stepping = matches!(step.progress, Progress::SystemCall(_)).then_some(step.thread);
        }
        self.channel.set_schedule(schedule);
        self.channel.set_recording(self.recorder.is_on() || single_step);

        let Some(svc) = svc else { return self.stub.resume(holder, single_step, self.owed.remove(&holder)) };
        let mut errand = self.core.clone();
        errand.prepare_call(svc, PARK);
        errand.write(&mut self.stub, holder)?;
        self.parked.insert(holder, self.core.clone());
        self.recorder.set_hidden(holder, true);
        self.stub.resume(holder, false, None)
    }

    /// Waiting for a thread that has exited would never end.
    fn forget_dead_threads(&mut self) -> Result<()> {
        let stepper = self.step.as_ref().map(|step| step.thread);
        if self.owed.keys().chain(&self.only).chain(&stepper).any(|&thread| thread != self.holder) {
            let alive = self.stub.threads()?;
            self.owed.retain(|thread, _| alive.contains(thread));
            self.only.take_if(|thread| !alive.contains(thread));
            self.step.take_if(|step| !alive.contains(&step.thread));
        }
        Ok(())
    }
}
