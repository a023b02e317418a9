//! Steps a thread where the hardware will not do: always on Armv7, through an exclusive sequence of 32-bit code, and
//! through a system call that is to be logged.

use etmdb_core::{Address, ThreadId};
use etmdb_decode::Place;
use etmdb_decode::isa::Opcode;
use etmdb_image::{AddressSpace, Mapping};
use nix::sys::ptrace;

use super::memory::{Memory, ReadMemory};
use super::next_pc::{self, Cpsr, NextPc, ThreadState, interworking};
use super::registers::{self, AArch32Registers};
use super::sys::{self, Restart};

/// Whether the kernel has PTRACE_SINGLESTEP. Only an arm64 kernel does.
const HAS_HARDWARE_STEP: bool = !cfg!(target_arch = "arm");
/// The kernel's helper routines, in which no trap can be put. Each returns to lr.
const HELPERS: Address = Address(0xffff_0000);

/// A step that is under way, by the way in which the thread will come to a stop.
pub enum SoftStep {
    /// It runs into a trap.
    Trap(Box<StepTraps>),
    /// It stops as it enters the call that the instruction at `from` makes, and as it leaves.
    SystemCall { from: Address, has_entered: bool },
    /// It stops before its next instruction, which is a handler's first if the signal has moved sp.
    Delivery { sp: u32 },
    /// It is at a branch to itself, which would change nothing.
    Idle,
}

/// The traps that end a step, and whatever else was changed so that the thread would reach one.
pub struct StepTraps {
    places: Vec<Place>,
    /// The registers as they were, before the changes below.
    before: AArch32Registers,
    /// What was changed so that a trap in an IT block would pass its condition.
    changed: Option<CpsrChange>,
    /// A word through which the instruction would come back to itself, and what it held. Meanwhile it leads to the
    /// trap.
    detour: Option<(Address, u32)>,
}

/// A change to CPSR that makes a trap in an IT block pass its condition.
#[derive(Clone, Copy)]
enum CpsrChange {
    /// The instruction is the IT itself, and the flags are set so that the block's first condition passes.
    Flags,
    /// The block is made to end with this instruction. This is ITSTATE after it.
    ItState(u32),
}

impl SoftStep {
    /// Prepares a step, unless the hardware can take it.
    pub fn begin(thread: ThreadId, memory: &mut Memory, with_signal: bool) -> nix::Result<Option<Self>> {
        let before = AArch32Registers::read(thread)?;
        if with_signal {
            return if HAS_HARDWARE_STEP {
                Ok(None)
            } else {
                Self::stop_at_once(thread, Self::Delivery { sp: before.r[13] })
            };
        }
        let mut code = vec![0; next_pc::CODE_SIZE];
        let length = memory.read(before.pc(), &mut code);
        code.truncate(length);
        let code = AddressSpace::new([Mapping::of_bytes(before.pc(), code.into())]);
        let read = |address, size| memory.read_number(address, size);
        let state = ThreadState { registers: before.r, cpsr: before.cpsr, code: &code, read: &read };
        let mut traps = StepTraps { places: Vec::new(), before, changed: None, detour: None };

        match (state.exits_of_exclusive(), state.opcode()) {
            (Some(exits), _) => traps.places = exits,
            _ if HAS_HARDWARE_STEP => return Ok(None),
            _ if before.pc() >= HELPERS => traps.places.push(interworking(before.r[14])),
            // The fetch will fault.
            (None, None) => {}
            (None, Some(opcode)) => {
                let next = Place { address: before.pc() + opcode.size, ..state.pc() };
                let target = match state.next_pc(opcode) {
                    NextPc::SystemCall => {
                        return Ok(Some(Self::SystemCall { from: before.pc(), has_entered: false }));
                    }
                    NextPc::At(place) if place == state.pc() => return Self::stop_at_once(thread, Self::Idle),
                    NextPc::At(place) => Some(place),
                    NextPc::Loaded(slot) => match read(slot, 4) {
                        Some(word) if interworking(word) == state.pc() => {
                            traps.detour = Some((slot, word));
                            Some(next)
                        }
                        word => word.map(interworking),
                    },
                };
                match target {
                    Some(place) if place.address >= HELPERS => traps.places.extend([next, interworking(before.r[14])]),
                    _ => traps.places.extend(target),
                }
                traps.pass_condition(thread, opcode)?;
            }
        }
        traps.places.retain(|place| place.address != before.pc());
        if let Some((slot, word)) = traps.detour {
            memory.write(slot, &(traps.places[0].address.0 as u32 | word & 1).to_le_bytes()).ok();
        }
        for &place in &traps.places {
            memory.insert_step_trap(place);
        }
        Ok(Some(Self::Trap(Box::new(traps))))
    }

    /// Prepares a step of a 64-bit thread that stops at both ends of a system call, if it is about to make one.
    pub fn through_call(thread: ThreadId, memory: &Memory) -> Option<Self> {
        let from = registers::pc(thread, memory.state).ok()?;
        memory.is_svc(from).then_some(Self::SystemCall { from, has_entered: false })
    }

    fn stop_at_once(thread: ThreadId, step: Self) -> nix::Result<Option<Self>> {
        ptrace::interrupt(sys::pid(thread))?;
        Ok(Some(step))
    }

    /// Returns the ptrace request that sets the thread off on this step.
    pub fn restart(&self) -> Restart {
        if let Self::SystemCall { .. } = self { Restart::SystemCall } else { Restart::Continue }
    }

    /// Undoes the preparations at the thread's next stop outside a system call. Returns whether the step is complete.
    pub fn end(self, thread: ThreadId, memory: &mut Memory) -> bool {
        let now = AArch32Registers::read(thread).ok();
        match self {
            Self::Trap(traps) => traps.undo(thread, now, memory),
            // A call that a signal has interrupted starts again.
            Self::SystemCall { from, has_entered } => has_entered && registers::pc(thread, memory.state) != Ok(from),
            Self::Delivery { sp } => now.is_some_and(|now| now.r[13] != sp),
            Self::Idle => true,
        }
    }
}

impl StepTraps {
    /// Makes sure that a trap after `opcode` is executed. An undefined instruction in an IT block does nothing if its
    /// condition fails, and the step would run on.
    fn pass_condition(&mut self, thread: ThreadId, opcode: Opcode) -> nix::Result<()> {
        let cpsr = self.before.cpsr;
        let after = next_pc::it_state_after(cpsr.it_state(), opcode);
        let (change, cpsr) = match after {
            0 => return Ok(()),
            _ if next_pc::is_it(opcode) => {
                let passing = (0..16).map(|flags| cpsr.with_flags(flags)).find(|cpsr| cpsr.passes(after >> 4));
                (CpsrChange::Flags, passing.unwrap_or(cpsr))
            }
            _ => (CpsrChange::ItState(after), cpsr.with_it_state(cpsr.it_state() & 0xf0 | 8)),
        };
        self.changed = Some(change);
        AArch32Registers { cpsr, ..self.before }.write(thread)
    }

    /// Takes the traps out and restores what was changed. Returns whether the thread is at one of them.
    fn undo(self, thread: ThreadId, now: Option<AArch32Registers>, memory: &mut Memory) -> bool {
        for place in &self.places {
            memory.remove_step_trap(place.address);
        }
        if let Some((slot, word)) = self.detour {
            memory.write(slot, &word.to_le_bytes()).ok();
        }
        let Some(found) = now else { return false };
        let mut now = found;
        let Cpsr(old) = self.before.cpsr;
        let has_run = now.pc() != self.before.pc();
        now.cpsr = match self.changed {
            None => now.cpsr,
            Some(CpsrChange::Flags) => now.cpsr.with_flags(old >> 28),
            Some(CpsrChange::ItState(after)) => {
                now.cpsr.with_it_state(if has_run { after } else { Cpsr(old).it_state() })
            }
        };
        if self.detour.is_some() {
            now.r[15] = self.before.r[15];
        }
        // The write fails only if the thread is dying.
        if now != found && now.write(thread).is_err() {
            return false;
        }
        self.places.iter().any(|place| place.address == found.pc())
    }
}
