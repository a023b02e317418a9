//! Packets to the elements that the flow follows.

use super::packet::Packet;
use super::speculation::{BadSequence, Element, Speculation};
use super::{Config, Parser};
use crate::flow::{Atoms, Follower, Location, TAIL_CHAIN};
use crate::reader::{Alignment, PacketHandler, PacketReader};
use crate::{ExceptionKind, Gap, Observer};

/// The part of a decoder that is particular to ETMv4 and ETE.
#[derive(Clone, Debug, PartialEq)]
pub struct FrontEnd {
    reader: PacketReader<Parser>,
    state: Etm4State,
}

#[derive(Clone, Debug, PartialEq)]
struct Etm4State {
    config: Config,
    phase: Phase,
    speculation: Speculation,
    /// Whether only the packets of a synchronisation point have come since Trace Info.
    is_at_sync: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Packets mean nothing until a Trace Info resets what they are compressed against.
    AwaitingInfo,
    /// Nothing is ever held back, because the tracer does not speculate.
    Direct,
    Speculating,
    /// The next address is this exception's preferred return address.
    Exception {
        kind: ExceptionKind,
        at_target: bool,
    },
    /// The next address is where this Q element ends.
    Q {
        count: Option<u32>,
    },
}

impl FrontEnd {
    pub fn new(config: Config) -> Self {
        let state =
            Etm4State { config, phase: Phase::AwaitingInfo, speculation: Speculation::default(), is_at_sync: false };
        Self { reader: PacketReader::new(Parser::new(config)), state }
    }

    pub(crate) fn feed<O: Observer>(&mut self, bytes: &[u8], follower: &mut Follower<'_, O>) {
        self.reader.feed(bytes, &mut Etm4Handler { state: &mut self.state, follower });
    }

    /// Ends the stream. What is still uncommitted may never have run.
    pub(crate) fn finish<O: Observer>(&mut self, follower: &mut Follower<'_, O>) {
        let unfinished = matches!(self.state.phase, Phase::Exception { .. } | Phase::Q { .. });
        if unfinished || self.reader.is_cut_short() || self.state.speculation.depth() > 0 {
            follower.gap(Gap::NotTraced);
        }
        follower.trace_off();
    }
}

struct Etm4Handler<'a, 'b, O: Observer> {
    state: &'a mut Etm4State,
    follower: &'a mut Follower<'b, O>,
}

impl<O: Observer> PacketHandler<Parser> for Etm4Handler<'_, '_, O> {
    #[inline(always)]
    fn packet(&mut self, _offset: u64, packet: Packet) {
        match packet {
            Packet::Atoms(atoms) if self.state.phase == Phase::Direct && !self.state.is_at_sync => {
                self.follower.atoms(atoms)
            }
            _ => {
                let resolved = self.resolve(packet);
                if resolved.is_err() || self.state.speculation.is_full() {
                    self.lose(Gap::BadSequence);
                }
            }
        }
    }

    #[inline]
    fn burst<'a>(&mut self, parser: &mut Parser, mut bytes: &'a [u8]) -> &'a [u8] {
        if self.state.phase == Phase::Direct && !self.state.is_at_sync {
            self.follower.batches(|hops| parser.hops(&mut bytes, hops));
        }
        bytes
    }
}

impl<O: Observer> Etm4Handler<'_, '_, O> {
    #[inline(never)]
    fn resolve(&mut self, packet: Packet) -> Result<(), BadSequence> {
        let phase = self.state.phase;
        let awaits_address = matches!(phase, Phase::Exception { .. } | Phase::Q { .. });
        let was_at_sync = self.state.is_at_sync;
        self.state.is_at_sync = match packet {
            Packet::TraceInfo { .. } => true,
            Packet::Address(_) | Packet::Timestamp { .. } | Packet::TimestampMarker | Packet::Ignore => was_at_sync,
            _ => false,
        };
        match packet {
            Packet::Alignment(Alignment::Bad { header }) => self.lose(Gap::BadPacket { header }),
            Packet::Alignment(Alignment::Unsynchronised) => self.lose(Gap::Unsynchronised),
            Packet::Overflow => self.lose(Gap::Overflow),
            Packet::Discard if awaits_address || self.state.speculation.depth() > 0 => self.lose(Gap::Discard),
            Packet::Discard => {
                self.follower.trace_off();
                self.state.phase = Phase::AwaitingInfo;
            }
            Packet::TraceInfo { speculation, in_transaction } if phase == Phase::AwaitingInfo => {
                self.state.phase = self.running();
                if speculation > self.state.config.max_speculation().min(Speculation::LIMIT as u32) {
                    return Err(BadSequence);
                }
                if in_transaction {
                    self.follower.start_transaction();
                }
                for _ in 0..speculation {
                    self.push(Element::Unseen);
                }
            }
            Packet::Atoms(_) | Packet::Exception { .. } if phase == Phase::AwaitingInfo => {
                self.follower.lose_position()
            }
            _ if phase == Phase::AwaitingInfo => {}

            Packet::Atoms(_) | Packet::Exception { .. } | Packet::Q { .. } | Packet::SourceAddress(_)
                if awaits_address =>
            {
                return Err(BadSequence);
            }
            Packet::Atoms(atoms) => self.push_atoms(atoms),
            Packet::Address(location) => self.address(location),
            Packet::AddressWithContext(location, context) => {
                self.push(Element::Context(context));
                self.address(location);
            }
            Packet::Context(Some(context)) => self.push(Element::Context(context)),
            Packet::Exception { number, at_target } => {
                let kind = exception_kind(number, self.state.config.is_m_profile());
                self.state.phase = Phase::Exception { kind, at_target };
            }
            Packet::Q { count, next: None } => self.state.phase = Phase::Q { count },
            Packet::Q { count, next: Some(next) } => self.push(Element::Q { count, next }),
            Packet::SourceAddress(location) => self.push(Element::SourceAddress(location)),
            Packet::TraceOn if was_at_sync => self.push(Element::TraceOnAtSync),
            Packet::TraceOn | Packet::PeReset => self.push(Element::TraceOn),
            Packet::TraceInfo { .. } => self.push(Element::TraceInfo),
            Packet::Timestamp { time, .. } => self.push(Element::Timestamp(time)),
            Packet::FunctionReturn => self.push(Element::Filler),
            Packet::ExceptionReturn if self.state.config.is_m_profile() => self.push(Element::ExceptionReturn),
            Packet::TransactionStart => {
                self.push(Element::TransactionStart { is_p0: self.state.config.transaction_start_is_p0() });
            }
            Packet::TransactionCommit => self.push(Element::TransactionCommit),
            Packet::TransactionFailure => self.push(Element::TransactionFailure),
            Packet::Commit(count) | Packet::CycleCount { commit: count, .. } => self.commit(count)?,
            Packet::Cancel { atoms, count, mispredict } => {
                self.push_atoms(atoms);
                self.commit_excess()?;
                self.state.speculation.cancel(count)?;
                if mispredict {
                    self.state.speculation.mispredict()?;
                }
            }
            Packet::Alignment(Alignment::ASync)
            | Packet::Context(None)
            | Packet::Ignore
            | Packet::Event(_)
            | Packet::ExceptionReturn
            | Packet::TimestampMarker
            | Packet::Instrumentation(_) => {}
        }
        self.commit_excess()
    }

    fn running(&self) -> Phase {
        if self.state.config.max_speculation() == 0 { Phase::Direct } else { Phase::Speculating }
    }

    fn lose(&mut self, gap: Gap) {
        self.state.phase = Phase::AwaitingInfo;
        self.state.speculation = Speculation::default();
        self.follower.lose_trace(gap);
    }

    fn push(&mut self, element: Element) {
        self.state.speculation.push(element);
    }

    fn push_atoms(&mut self, atoms: Atoms) {
        for taken in atoms {
            self.push(Element::Atom { taken });
        }
    }

    fn address(&mut self, location: Location) {
        self.push(match self.state.phase {
            Phase::Exception { kind, at_target } => Element::Exception { kind, return_address: location, at_target },
            Phase::Q { count } => Element::Q { count, next: location },
            _ => Element::Address(location),
        });
        self.state.phase = self.running();
    }

    /// Commits the elements beyond the tracer's maximum depth, for which no packet is sent.
    fn commit_excess(&mut self) -> Result<(), BadSequence> {
        self.commit(self.state.speculation.depth().saturating_sub(self.state.config.max_speculation()))
    }

    fn commit(&mut self, count: u32) -> Result<(), BadSequence> {
        // With no speculation, a cycle count commits elements that have already been passed on.
        let count = if self.state.config.max_speculation() == 0 { self.state.speculation.depth() } else { count };
        let (follower, m_profile) = (&mut *self.follower, self.state.config.is_m_profile());
        self.state.speculation.commit(count, |element| match element {
            Element::Atom { taken } => follower.atoms(Atoms::one(taken)),
            Element::Exception { kind, return_address, .. } if m_profile && return_address.address == TAIL_CHAIN => {
                follower.m_profile_exception(kind)
            }
            Element::Exception { kind, return_address, at_target } => {
                follower.exception(kind, return_address, at_target)
            }
            Element::Q { count, next } => follower.q_element(count, next),
            Element::SourceAddress(location) => follower.source_address(location),
            Element::Address(location) => follower.address(location),
            Element::Context(context) => follower.context(context),
            Element::TraceOn => follower.trace_on(),
            Element::TraceOnAtSync => follower.trace_on_at_sync(),
            Element::TraceInfo => follower.synchronise(),
            Element::Timestamp(time) => follower.timestamp(time),
            Element::TransactionStart { .. } => follower.start_transaction(),
            Element::TransactionCommit => follower.commit_transaction(),
            Element::TransactionFailure => follower.fail_transaction(),
            Element::ExceptionReturn => follower.m_profile_return(),
            Element::Filler | Element::Unseen => {}
        })
    }
}

fn exception_kind(number: u16, m_profile: bool) -> ExceptionKind {
    match number {
        _ if m_profile => ExceptionKind::Other(number),
        2 => ExceptionKind::Call,
        3 => ExceptionKind::Trap,
        1 | 6 | 7 => ExceptionKind::Debug,
        11 => ExceptionKind::InstructionFault,
        12 => ExceptionKind::DataFault,
        14 | 15 => ExceptionKind::Interrupt,
        other => ExceptionKind::Other(other),
    }
}
