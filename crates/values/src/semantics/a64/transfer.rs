//! One load or store of one register, whatever its addressing mode.

use super::opcode::Opcode;
use super::operands::Operands;
use crate::algebra::Word;
use crate::semantics::{Access, Machine, Reg};

/// What moves between one register and memory.
#[derive(Clone, Copy)]
pub struct RegisterTransfer {
    /// The size, in bytes.
    pub size: u32,
    pub kind: TransferKind,
    pub is_vector: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TransferKind {
    Store,
    Load,
    /// A load that sign-extends to this many bits.
    LoadSigned(u32),
    Prefetch,
}

impl RegisterTransfer {
    /// Decodes the transfer of a single register, from the `size`, `V` and `opc` fields.
    pub fn single(i: Opcode) -> Self {
        let (is_vector, size) = (i.bit(26), 1 << i.bits(31, 30));
        let (size, kind) = match (i.bits(23, 22), is_vector) {
            (0b00, _) => (size, TransferKind::Store),
            (0b01, _) => (size, TransferKind::Load),
            (opc, true) => (16, if opc == 0b10 { TransferKind::Store } else { TransferKind::Load }),
            _ if size == 8 => (size, TransferKind::Prefetch),
            (opc, false) => (size, TransferKind::LoadSigned(if opc == 0b10 { 64 } else { 32 })),
        };
        Self { size, kind, is_vector }
    }

    /// Decodes the transfer of a pair or a literal, from the `opc` field.
    pub fn by_opc(i: Opcode, is_load: bool) -> Option<Self> {
        let (is_vector, plain) = (i.bit(26), if is_load { TransferKind::Load } else { TransferKind::Store });
        let (size, kind) = match (i.bits(31, 30), is_vector, i.bit(29)) {
            (opc @ 0..=2, true, _) => (4 << opc, plain),
            (0b00, ..) => (4, plain),
            (0b10, _, true) | (0b01, _, false) => (8, plain),
            (0b01 | 0b10, ..) if is_load => (4, TransferKind::LoadSigned(64)),
            (0b11, false, false) => (8, TransferKind::Prefetch),
            _ => return None,
        };
        Some(Self { size, kind, is_vector })
    }

    /// Moves a register to or from an address. `is_from_sp` says that the address is sp plus a constant.
    pub fn run<M: Machine>(self, m: &mut M, register: u32, address: M::Value, is_from_sp: bool) {
        let whole = if self.is_vector { Reg::v(register, 0) } else { Reg::x(register) };
        let spills = (is_from_sp && self.size >= 8 && whole != Reg::SP).then_some(whole);
        let low = Access { address, size: self.size.min(8), spills };
        let high = (self.size == 16).then(|| Access::new(address.plus(8), 8));
        match (self.kind, self.is_vector) {
            (TransferKind::Prefetch, _) => {}
            (TransferKind::Store, false) => {
                let value = m.x(register, 64);
                m.store(low, value);
            }
            (TransferKind::Store, true) => {
                let halves = m.v(register);
                for (access, value) in [low].into_iter().chain(high).zip(halves) {
                    m.store(access, value);
                }
            }
            (_, true) => {
                let halves = [m.load(low), high.map_or(M::Value::ZERO, |high| m.load(high))];
                m.set_v(register, halves);
            }
            (TransferKind::Load, false) => {
                let value = m.load(low);
                m.set_x(register, value, 64);
            }
            (TransferKind::LoadSigned(width), false) => {
                let value = m.load(low);
                let value = m.sign_extend(value, 8 * self.size);
                m.set_x(register, value, width);
            }
        }
    }
}
