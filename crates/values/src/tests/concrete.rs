//! The A64 semantics on plain 64-bit registers, with no graph and no symbolic values.

use etmdb_core::Address;

use crate::algebra::{Comparison, KnownBits, Op, Word, ones};
use crate::semantics::a64::{self, Flow, Opcode};
use crate::semantics::{Access, Machine, Reg, RegisterFile};

impl Word for u64 {
    const ZERO: Self = 0;

    fn of(constant: u64) -> Self {
        constant
    }

    fn plus(self, constant: u64) -> Self {
        self.wrapping_add(constant)
    }

    fn constant(self) -> Option<u64> {
        Some(self)
    }
}

/// A machine that knows everything. Its memory starts at address zero.
struct ConcreteMachine {
    registers: RegisterFile<u64>,
    memory: [u8; 64],
}

impl ConcreteMachine {
    /// Runs code that starts at address zero, until control leaves it.
    fn run(code: &[u32]) -> Self {
        let mut machine = Self { registers: [0; Reg::COUNT], memory: [0; 64] };
        let mut pc = Address(0);
        while let Some(&opcode) = code.get(pc.0 as usize / 4) {
            let (flow, is_modelled) = a64::execute(&mut machine, Opcode(opcode), pc);
            assert!(is_modelled, "{opcode:08x}");
            pc = match flow {
                Flow::Direct { taken: 1, target } => target,
                Flow::Indirect(target) => Address(target),
                _ => pc + 4,
            };
        }
        machine
    }

    fn bytes(&mut self, address: u64, length: u64) -> &mut [u8] {
        &mut self.memory[address as usize..][..length as usize]
    }
}

/// Returns NZCV after an addition or a subtraction.
fn flags(Comparison { subtracts, width }: Comparison, a: u64, b: u64) -> u64 {
    // At the top of a word, narrower operands carry and overflow as 64-bit ones do.
    let (a, b) = (a << (64 - width), b << (64 - width));
    let (result, carry, overflow) = if subtracts {
        (a.wrapping_sub(b), a >= b, (a as i64).checked_sub(b as i64).is_none())
    } else {
        (a.wrapping_add(b), a.checked_add(b).is_none(), (a as i64).checked_add(b as i64).is_none())
    };
    (result >> 63) << 3 | u64::from(result == 0) << 2 | u64::from(carry) << 1 | u64::from(overflow)
}

impl Machine for ConcreteMachine {
    type Value = u64;

    fn apply(&mut self, op: Op, [a, b, c]: [u64; 3]) -> u64 {
        match op {
            Op::Add => a.wrapping_add(b),
            Op::Sub => a.wrapping_sub(b),
            Op::Mul => a.wrapping_mul(b),
            Op::And => a & b,
            Op::Or => a | b,
            Op::Xor => a ^ b,
            Op::Lsl => a << (b & 63),
            Op::Lsr => a >> (b & 63),
            Op::Asr => (a as i64 >> (b & 63)) as u64,
            Op::Equal => (a == b).into(),
            Op::Select if a == 1 => b,
            Op::Select => c,
            Op::Flags(comparison) => flags(comparison, a, b),
            Op::Holds(condition) => condition.holds(a).into(),
            Op::Function(function) => function(a, b, c).unwrap(),
        }
    }

    fn unknown(&mut self, _: u32) -> u64 {
        panic!("these instructions have no unknown results")
    }

    fn known_bits(&self, value: u64) -> KnownBits {
        KnownBits::exactly(value)
    }

    fn assume(&mut self, value: u64, bits: KnownBits) {
        assert!(!bits.differs_from(KnownBits::exactly(value)));
    }

    fn get(&mut self, register: Reg) -> u64 {
        self.registers[register.index()]
    }

    fn set(&mut self, register: Reg, value: u64) {
        self.registers[register.index()] = value;
    }

    fn load(&mut self, access: Access<u64>) -> u64 {
        self.bytes(access.address, access.size.into()).iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    fn store_if(&mut self, condition: u64, access: Access<u64>, value: u64) {
        if condition == 1 {
            self.bytes(access.address, access.size.into())
                .copy_from_slice(&value.to_le_bytes()[..access.size as usize]);
        }
    }

    fn fill(&mut self, address: u64, length: u64, is_zeroed: bool) {
        assert!(is_zeroed);
        self.bytes(address, length).fill(0);
    }

    fn clobber_memory(&mut self) {
        panic!("these instructions write only to known places")
    }

    fn signature_bits(&self) -> u64 {
        0
    }
}

#[test]
fn a_concrete_machine_shares_the_semantics() {
    let machine = ConcreteMachine::run(&[
        0xd280_00a0, // mov x0, #5
        0x8b00_0021, // 1: add x1, x1, x0
        0xf100_0400, // subs x0, x0, #1
        0x54ff_ffc1, // b.ne 1b
        0x9a9f_17e2, // cset x2, eq
        0x4b01_03e3, // neg w3, w1
        0xd280_0404, // mov x4, #32
        0xa9bf_0c81, // stp x1, x3, [x4, #-16]!
        0xb980_0885, // ldrsw x5, [x4, #8]
        0x3940_2486, // ldrb w6, [x4, #9]
        0x9ac1_0ca7, // sdiv x7, x5, x1
        0x6b01_007f, // cmp w3, w1
    ]);
    assert_eq!(machine.registers[..8], [0, 15, 1, ones(32) - 14, 16, -15_i64 as u64, 0xff, u64::MAX]);
    assert_eq!(machine.registers[Reg::NZCV.index()], 0b1010);
    assert_eq!(machine.memory[16..32], [15, 0, 0, 0, 0, 0, 0, 0, 0xf1, 0xff, 0xff, 0xff, 0, 0, 0, 0]);
}
