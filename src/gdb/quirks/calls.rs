//! Lets GDB call a function in the past, where nothing may be changed.
//!
//! The protocol has no calls. GDB writes the link register, the arguments and the pc, resumes, reads the result, and
//! writes the old registers back. A link register that points to the program's entry is the sign of that. From there to
//! the first register that is put back, GDB is served from a scratch copy.
//!
//! Nothing says when GDB has done with the result. So what that may point to stays readable until the next move: the
//! call's own heap, and the few bytes of stack that GDB set aside for it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use etmdb_capture::system_calls::number;
use etmdb_core::aarch64::{FPSR, LR, PAUTH_CMASK, PAUTH_DMASK, PC, SP, v, x};
use etmdb_core::{Address, Register, Registers, Stop, StopReason, ThreadId};
use etmdb_history::Position;
use etmdb_image::subprogram::ResultPlace;
use etmdb_replay::{CALL_HEAP, CallFailure, MOST_CALL_INSTRUCTIONS, PastCall};
use gdbstub_target::Result;

use crate::gdb::error::failure;
use crate::gdb::explain::plain_stop;
use crate::gdb::losses::{name_address, reason_for};
use crate::gdb::session::Session;
use crate::report::Plain;

/// How far below the stack pointer GDB may put a copy of an argument.
const MOST_RESERVED: u64 = 1 << 16;

/// A version of the history, and the places of the threads in it.
type Moment = (u64, BTreeMap<ThreadId, Position>);

fn now(session: &mut Session) -> Moment {
    let view = session.view();
    (view.generation(), view.places().in_past().clone())
}

/// One call, from its first write on.
struct Call {
    past: PastCall,
    thread: ThreadId,
    moment: Moment,
    /// The thread's true registers.
    registers: Registers,
    /// The function, once GDB has written the pc.
    function: Option<Address>,
    /// The stack that GDB has set aside for arguments and the result.
    reserved: Range<Address>,
    has_returned: bool,
}

/// The call that GDB is making in the past, and what is left of the last.
#[derive(Default)]
pub struct Calls {
    current: Option<Box<Call>>,
    last: Option<Box<Call>>,
    /// Whether GDB has saved `$_siginfo` since it last resumed, as it does before a call.
    may_be_calling: bool,
}

impl Calls {
    pub fn note_signal_info_read(&mut self) {
        self.may_be_calling = true;
    }

    /// Whether GDB is being served from a scratch copy.
    pub fn is_under_way(&self) -> bool {
        self.current.is_some()
    }

    /// Notes that the script has seen the end of the command, so that GDB needs the call's stack no more.
    pub fn note_end_of_command(&mut self) {
        self.current = None;
        if let Some(call) = &mut self.last {
            call.reserved.start = call.reserved.end;
        }
    }

    /// Takes a write to a register of a thread whose true registers are given. Returns false if it is no part of a call.
    pub fn write_register(
        &mut self,
        session: &mut Session,
        (thread, registers): (ThreadId, Registers),
        register: Register,
        value: u128,
    ) -> Result<bool> {
        if let Some(call) = self.current.take_if(|call| call.has_returned) {
            self.last = Some(call);
        }
        if self.current.is_none() {
            if registers.get(register) == Some(value) {
                return Ok(true);
            } else if register != LR
                || !session.view().has_values()
                || !is_program_start(session, thread, Address(value as u64))
            {
                return Ok(false);
            }
            self.begin(session, thread, registers)?;
        }
        let Some(call) = self.current.as_mut().filter(|call| call.thread == thread) else { return Ok(false) };
        call.past.scratch().set_register(register, value);
        if register == PC {
            call.function = Some(Address(value as u64));
        } else if register == SP {
            call.reserved.start = Address(value as u64).min(call.reserved.start);
        }
        Ok(true)
    }

    /// Takes a write to memory, when the selected thread has these registers. Returns false if it is no part of a call.
    pub fn write_memory(
        &mut self,
        session: &mut Session,
        (thread, registers): (ThreadId, Registers),
        address: Address,
        bytes: &[u8],
    ) -> Result<bool> {
        let end = address + bytes.len() as u64;
        let is_below_stack =
            registers.get_u64(SP).is_some_and(|sp| Address(sp) - address < MOST_RESERVED && end.0 <= sp);
        if self.current.is_none() && self.may_be_calling && is_below_stack && session.view().has_values() {
            self.begin(session, thread, registers)?;
        }
        self.forget_unless_here(session);
        let in_heap = self.last.as_mut().filter(|_| CALL_HEAP.contains(&address) && end <= CALL_HEAP.end);
        let Some(call) = self.current.as_mut().or(in_heap) else { return Ok(false) };
        for (offset, &byte) in (0..).zip(bytes) {
            call.past.scratch().set_byte(address + offset, Ok(byte));
        }
        Ok(true)
    }

    fn begin(&mut self, session: &mut Session, thread: ThreadId, registers: Registers) -> Result<()> {
        self.forget_unless_here(session);
        let (moment, latest) = (now(session), session.latest_code(thread));
        let view = &mut session.view();
        let is_artificial = view.frames(thread).is_some_and(|frames| frames.is_artificial);
        let sp = registers.get_u64(SP).filter(|_| !is_artificial).map(Address);
        let sp = sp.ok_or_else(|| failure("No function can be called here, since the stack pointer is not known."))?;
        let place = view.place_of_memory(thread).map(|place| view.vantage(place));
        let code = place.and_then(|(thread, position)| view.history(thread).ok()?.space_at(position));
        let mut past = PastCall::new(view, place, &registers, code.cloned().unwrap_or(latest));
        let mut reserved = sp..sp;
        if let Some(last) = &mut self.last {
            reserved.start = if last.reserved.end == sp { last.reserved.start } else { sp };
            past.inherit(&mut last.past, reserved.clone());
        }
        self.current =
            Some(Box::new(Call { past, thread, moment, registers, function: None, reserved, has_returned: false }));
        Ok(())
    }

    /// Drops what is left of the last call, if any thread has moved since.
    fn forget_unless_here(&mut self, session: &mut Session) {
        self.last.take_if(|call| call.moment != now(session));
    }

    /// Returns a thread's registers, if it is in a call.
    pub fn registers(&mut self, thread: ThreadId) -> Option<Registers> {
        let call = self.current.as_mut().filter(|call| call.thread == thread)?;
        let (mut registers, results) = (call.past.scratch().registers(), call.results());
        // GDB puts back only the registers that it had, and would go on showing the call's value of any other.
        for register in (0..=PAUTH_CMASK.0).map(Register) {
            match call.registers.get(register) {
                Some(mask) if register >= PAUTH_DMASK => registers.set(register, mask),
                None if register == FPSR || call.has_returned && !results.contains(&register) => {
                    registers.forget(register)
                }
                _ => {}
            }
        }
        Some(registers)
    }

    /// Fills the start of a buffer if that memory is a call's, and returns how many bytes that was.
    pub fn read_memory(&mut self, session: &mut Session, address: Address, buffer: &mut [u8]) -> Option<usize> {
        self.forget_unless_here(session);
        let (call, room) = match (&mut self.current, &mut self.last) {
            (Some(call), _) => (call, u64::MAX),
            (None, Some(call)) => {
                let range = [CALL_HEAP, call.reserved.clone()].into_iter().find(|range| range.contains(&address))?;
                (call, range.end - address)
            }
            (None, None) => return None,
        };
        let scratch = call.past.scratch();
        let known =
            Vec::from_iter((0..room.min(buffer.len() as u64)).map_while(|offset| scratch.byte(address + offset).ok()));
        buffer[..known.len()].copy_from_slice(&known);
        Some(if known.is_empty() { scratch.space().read(address, buffer) } else { known.len() })
    }

    /// Notes that GDB resumes, and returns whether that is to run a call.
    pub fn note_resume(&mut self) -> bool {
        self.may_be_calling = false;
        self.current.take_if(|call| call.function.is_none() || call.has_returned);
        if self.current.is_none() {
            self.last = None;
        }
        self.current.is_some()
    }

    /// Runs the call until the deadline. Returns the stop to report, if it has ended.
    pub fn advance(&mut self, session: &mut Session, deadline: Instant) -> Option<Stop> {
        let Some(call) = &mut self.current else { return Some(plain_stop(session.current())) };
        let mut outcome = call.past.advance();
        while outcome == Ok(false) && Instant::now() < deadline {
            outcome = call.past.advance();
        }
        session.console().print(&String::from_utf8_lossy(&call.past.take_output()));
        let failure = match outcome {
            Ok(false) => return None,
            Ok(true) => match call.finish(session) {
                Ok(()) => return Some(Stop { thread: call.thread, reason: StopReason::SoftwareBreakpoint }),
                Err(reason) => reason,
            },
            Err(failure) => {
                let scratch = call.past.scratch();
                format!("at {}, {}", name_address(scratch.space(), scratch.pc()), describe(failure))
            }
        };
        Some(self.give_up(session, &failure))
    }

    /// Throws the call away, and returns the stop that leaves GDB where it was.
    pub fn give_up(&mut self, session: &mut Session, reason: &str) -> Stop {
        session.console().say(format_args!("The call was given up: {reason}. Nothing has changed."));
        plain_stop(self.current.take().map_or(session.current(), |call| call.thread))
    }
}

impl Call {
    fn result_place(&mut self) -> Option<ResultPlace> {
        self.past.scratch().space().result_place(self.function?)
    }

    /// Returns the registers in which GDB may look for the result.
    fn results(&mut self) -> Vec<Register> {
        match self.result_place() {
            Some(ResultPlace::Void | ResultPlace::Memory(_)) => Vec::new(),
            Some(ResultPlace::General(count)) => (0..count).map(x).collect(),
            Some(ResultPlace::Vector(count)) => (0..count).map(v).collect(),
            Some(ResultPlace::Object(_)) => vec![x(0), x(1)],
            Some(ResultPlace::Undescribed) | None => vec![x(0), v(0)],
        }
    }

    /// Notes that the function has returned, unless GDB would take its unknown result for zero. Then it returns why.
    fn finish(&mut self, session: &mut Session) -> std::result::Result<(), String> {
        let is_described = matches!(self.result_place(), Some(ResultPlace::General(_) | ResultPlace::Vector(_)));
        for register in self.results() {
            let (value, was_known) = (self.past.scratch().register(register), self.registers.get(register).is_some());
            match value {
                Err(cause) if is_described || was_known || register == x(0) => {
                    return Err(format!("its result depends on a value that is not known here: {}", reason_for(cause)));
                }
                // The upper half of a vector register is seldom part of a result.
                Ok(low) if self.past.scratch().registers().get(register).is_none() => {
                    self.past.scratch().set_register(register, low.into())
                }
                _ => {}
            }
            if value.is_ok() && !was_known {
                session
                    .console()
                    .say("Warning: a register that is unknown here may show the call's result, until GDB next stops.");
            }
        }
        self.has_returned = true;
        let warning = self.changed_result(session);
        session.console().say_all(warning);
        Ok(())
    }

    /// Returns a warning if the result points to the program's own memory, and the call has changed that.
    fn changed_result(&mut self, session: &mut Session) -> Option<String> {
        const COMPARED: usize = 200;
        let address = Address(self.past.scratch().register(x(0)).ok()?);
        if !self.results().contains(&x(0)) || CALL_HEAP.contains(&address) || self.reserved.contains(&address) {
            return None;
        }
        let own = (0..COMPARED as u64).map_while(|offset| self.past.scratch().byte(address + offset).ok());
        let text = Vec::from_iter(own.take_while(|&byte| byte != 0));
        let view = &mut session.view();
        let past = match view.place_of_memory(self.thread) {
            Some(place) => view.memory(place, address, text.len()).into_iter().collect(),
            None => view.known_bytes(self.thread, address, text.len() as u64),
        };
        (past? != text).then(|| {
            let text = Plain(format!("{:?}", String::from_utf8_lossy(&text)));
            format!(
                "Warning: the call left {text} at {address}. That is thrown away, so GDB shows what was there before."
            )
        })
    }
}

fn is_program_start(session: &mut Session, thread: ThreadId, address: Address) -> bool {
    session.latest_code(thread).is_program_start(address)
}

fn describe(failure: CallFailure) -> String {
    match failure {
        CallFailure::Unknown(cause) => format!("it needs a value that is not known here: {}", reason_for(cause)),
        CallFailure::SystemCall(call) => {
            format!(
                "it makes the system call {}, and in the past it may only write to standard output and error",
                number::name(call)
            )
        }
        CallFailure::Fault(address) => format!("it would crash, since {address} is not mapped"),
        CallFailure::Trap => "it comes to an instruction that traps, or is not modelled".into(),
        CallFailure::Runaway => format!("it has run {MOST_CALL_INSTRUCTIONS} instructions, and may never end"),
        CallFailure::OutOfMemory => {
            format!("it has allocated more than {} MiB", (CALL_HEAP.end - CALL_HEAP.start) >> 20)
        }
        CallFailure::TooMuchOutput => "it has written more than 1 MiB".into(),
    }
}
