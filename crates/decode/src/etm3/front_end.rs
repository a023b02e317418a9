//! Packets to the elements that the flow follows.

use etmdb_core::{Address, ThreadId};

use super::packet::{ExceptionInfo, IsaState, Packet, SyncReason, Target};
use super::{Config, Parser};
use crate::flow::{Atoms, Follower, Location};
use crate::reader::{Alignment, PacketHandler, PacketReader};
use crate::{Context, ExceptionKind, Gap, Observer};

/// The part of a decoder that is particular to ETMv3 and PTM.
#[derive(Clone, Debug, PartialEq)]
pub struct FrontEnd {
    reader: PacketReader<Parser>,
    state: Etm3State,
}

#[derive(Clone, Debug, PartialEq)]
struct Etm3State {
    config: Config,
    /// The thread that is known to have run. It outranks a context ID: Linux never asks these tracers for any, so they
    /// are left over from another tool, and may hold anything.
    thread: Option<ThreadId>,
    /// Packets mean nothing until an I-sync gives a whole address.
    synchronised: bool,
    held: Option<HeldInstruction>,
    /// ETMv3: how many instructions of the present block have had their atoms, and how many it has.
    progress: (u32, u32),
}

/// The newest instruction, which an exception may yet take back, and what has been said since of where it led.
#[derive(Clone, Copy, Debug, PartialEq)]
struct HeldInstruction {
    instruction: Instruction,
    /// Whether it returns from an M-profile handler.
    leaves_handler: bool,
    context: Option<Context>,
    target: Option<Target>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Instruction {
    /// ETMv3: the next one, and whether it passed its condition.
    Atom(bool),
    /// PTM: the one at this address, which all before it lead to.
    Waypoint(Address),
}

impl FrontEnd {
    /// Makes a front end. `thread` is the one that ran, if that is known without the trace.
    pub fn new(config: Config, thread: Option<ThreadId>) -> Self {
        let state = Etm3State { config, thread, synchronised: false, held: None, progress: (0, 0) };
        Self { reader: PacketReader::new(Parser::new(config)), state }
    }

    pub(crate) fn feed<O: Observer>(&mut self, bytes: &[u8], follower: &mut Follower<'_, O>) {
        self.reader.feed(bytes, &mut Etm3Handler { state: &mut self.state, follower });
    }

    /// Passes on what is held back, since no more packets will come to cancel it.
    pub(crate) fn flush<O: Observer>(&mut self, follower: &mut Follower<'_, O>) {
        Etm3Handler { state: &mut self.state, follower }.catch_up();
    }

    pub(crate) fn finish<O: Observer>(&mut self, follower: &mut Follower<'_, O>) {
        self.flush(follower);
        if self.reader.is_cut_short() {
            follower.gap(Gap::NotTraced);
        }
        follower.trace_off();
    }
}

struct Etm3Handler<'a, 'b, O: Observer> {
    state: &'a mut Etm3State,
    follower: &'a mut Follower<'b, O>,
}

impl<O: Observer> PacketHandler<Parser> for Etm3Handler<'_, '_, O> {
    #[inline]
    fn packet(&mut self, _offset: u64, packet: Packet) {
        let ptm = self.state.config.is_ptm();
        match packet {
            Packet::Alignment(Alignment::Bad { header }) => self.lose(Gap::BadPacket { header }),
            Packet::Alignment(Alignment::Unsynchronised) => self.lose(Gap::Unsynchronised),
            Packet::ISync { reason, target, context } => self.i_sync(reason, target, context),
            Packet::Atoms(Atoms::NONE) => {}
            Packet::Atoms(_) | Packet::Branch(..) if !self.state.synchronised => {
                self.follower.lose_position();
            }
            _ if !self.state.synchronised => {}

            Packet::Atoms(atoms) if ptm => {
                self.release();
                self.follower.atoms(atoms);
            }
            Packet::Atoms(atoms) => self.instructions(atoms),
            Packet::WaypointUpdate(target) => self.hold(Instruction::Waypoint(target.address)),
            Packet::Branch(vector, Some(exception @ ExceptionInfo { number: 1.., .. })) => {
                self.exception(exception, vector);
            }
            Packet::Branch(target, change) => {
                // PTM's packet also stands for the branch's atom.
                if ptm {
                    self.release();
                    self.follower.atoms(Atoms::one(true));
                }
                self.continue_at(change.map(|change| change.context), Some(target));
            }
            Packet::ContextId(_, context) => self.continue_at(Some(context), None),
            Packet::Timestamp(time) => self.follower.timestamp(time),
            Packet::ExceptionReturn if self.state.config.m_profile => {
                if let Some(held) = &mut self.state.held {
                    held.leaves_handler = true;
                }
            }
            Packet::Alignment(Alignment::ASync)
            | Packet::Vmid(_)
            | Packet::CycleCount(_)
            | Packet::ExceptionEntry
            | Packet::ExceptionReturn
            | Packet::Trigger
            | Packet::Ignore => {}
        }
    }

    #[inline]
    fn burst<'a>(&mut self, parser: &mut Parser, mut bytes: &'a [u8]) -> &'a [u8] {
        if self.state.synchronised && !self.state.config.is_ptm() {
            while let atoms = parser.merged_atoms(&mut bytes)
                && !atoms.is_empty()
            {
                self.instructions(atoms);
            }
        } else if self.state.synchronised && self.state.held.is_none() {
            self.follower.batches(|hops| parser.hops(&mut bytes, hops));
        }
        bytes
    }
}

impl<O: Observer> Etm3Handler<'_, '_, O> {
    fn lose(&mut self, gap: Gap) {
        self.catch_up();
        self.state.synchronised = false;
        self.follower.lose_trace(gap);
    }

    fn i_sync(&mut self, reason: SyncReason, target: Target, context: Context) {
        match reason {
            SyncReason::Periodic => self.follower.synchronise(),
            SyncReason::Overflow => self.lose(Gap::Overflow),
            SyncReason::TraceOn | SyncReason::DebugExit => {
                self.catch_up();
                self.follower.trace_on();
            }
        }
        self.state.synchronised = true;
        self.continue_at(Some(context), Some(target));
    }

    fn exception(&mut self, exception: ExceptionInfo, vector: Target) {
        let kind = exception_kind(exception.number, self.state.config.m_profile);
        // An undefined instruction is traced as if it had run.
        let undone =
            |held: &mut HeldInstruction| exception.cancel || kind == ExceptionKind::Trap && held.target.is_none();
        if let Some(HeldInstruction { instruction: Instruction::Waypoint(address), .. }) =
            self.state.held.take_if(undone)
        {
            self.follower.run_up_to(address);
        }
        self.catch_up();
        if self.state.config.m_profile {
            self.follower.m_profile_exception(kind);
        } else {
            self.follower.exception_here(kind);
        }
        self.continue_at(Some(exception.context), Some(vector));
    }

    fn hold(&mut self, instruction: Instruction) {
        self.release();
        self.state.held = Some(HeldInstruction { instruction, leaves_handler: false, context: None, target: None });
    }

    /// Notes that the next instruction is in this context, or at this address.
    fn continue_at(&mut self, context: Option<Context>, target: Option<Target>) {
        match &mut self.state.held {
            Some(held) if held.target.is_none() || target.is_none() || held.target == target => {
                held.context = context.or(held.context);
                held.target = target.or(held.target);
                return;
            }
            _ => self.catch_up(),
        }
        if let Some(context) = context {
            let thread = context.thread.map(|traced| self.state.thread.unwrap_or(traced));
            self.follower.context(Context { thread, ..context });
        }
        let Some(Target { address, state }) = target else { return };
        match state {
            IsaState::Arm | IsaState::Thumb => {
                self.follower.address(Location { address, thumb: state == IsaState::Thumb });
            }
            IsaState::ThumbEE => self.follower.gap(Gap::UnsupportedIsa("ThumbEE")),
            IsaState::Jazelle => self.follower.gap(Gap::UnsupportedIsa("Jazelle")),
        }
    }

    /// Passes on the instruction that is held back.
    #[inline]
    fn release(&mut self) {
        let Some(held) = self.state.held.take() else { return };
        match held.instruction {
            Instruction::Atom(executed) => self.count(executed),
            Instruction::Waypoint(address) => self.follower.run_through(address),
        }
        if held.leaves_handler {
            self.follower.m_profile_return();
        }
        if held.context.is_some() || held.target.is_some() {
            self.continue_at(held.context, held.target);
        }
    }

    /// Follows ETMv3's atoms, of which each instruction has one. The last is held back.
    #[inline]
    fn instructions(&mut self, mut atoms: Atoms) {
        self.release();
        while atoms.len() > 1 {
            let (done, length) = &mut self.state.progress;
            if *done > 0 {
                let plain = (*length - *done - 1).min(atoms.len() - 1);
                *done += plain;
                atoms = atoms.without(plain);
            }
            if atoms.len() > 1 {
                self.count(atoms.next() == Some(true));
            }
        }
        self.hold(Instruction::Atom(atoms.next() == Some(true)));
    }

    /// Counts one of ETMv3's atoms. Only that of a block's last instruction says anything about the path.
    #[inline]
    fn count(&mut self, executed: bool) {
        let (done, length) = &mut self.state.progress;
        if *done == 0 {
            let Some(found) = self.follower.block_length() else { return };
            *length = found;
        }
        *done += 1;
        if done == length {
            *done = 0;
            self.follower.atoms(Atoms::one(executed));
        }
    }

    /// Brings the flow up to the last instruction traced.
    fn catch_up(&mut self) {
        self.release();
        let done = std::mem::take(&mut self.state.progress.0);
        if done > 0 {
            self.follower.run_into_block(done);
        }
    }
}

fn exception_kind(number: u16, m_profile: bool) -> ExceptionKind {
    match number {
        _ if m_profile => ExceptionKind::Other(number),
        1 => ExceptionKind::Debug,
        2 | 10 => ExceptionKind::Call,
        9 => ExceptionKind::Trap,
        11 => ExceptionKind::InstructionFault,
        12 => ExceptionKind::DataFault,
        14 | 15 => ExceptionKind::Interrupt,
        other => ExceptionKind::Other(other),
    }
}
