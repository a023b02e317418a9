//! What the way that a branch took says of the unknown register that it tested.

use super::bounds::Bounds;
use crate::algebra::{Comparison, Condition, ones};
use crate::semantics::Reg;
use crate::semantics::a64::Opcode;

const EQUAL: u8 = 0;
const MINUS: u8 = 4;

/// A comparison of an unknown register with a known number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BranchTest {
    pub register: Reg,
    width: u32,
    constant: u64,
    form: Form,
}

/// How the flags come from the register and the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    RegisterFirst,
    RegisterSecond,
    /// The register is a result and the number is zero. Only N and Z are those of that comparison.
    Result,
}

impl BranchTest {
    /// Returns the test that an ADDS or a SUBS has made, if it has made one. `value` gives a register that is known.
    pub fn of_arithmetic(i: Opcode, value: impl Fn(Reg) -> Option<u64>) -> Option<Self> {
        let (has_immediate, has_register) = (i.is(0x3f80_0000, 0x3100_0000), i.is(0x3f00_0000, 0x2b00_0000));
        let (width, first, second) = (i.width(), Reg::x(i.rn()), Reg::x(i.rm()));
        let (register, constant, form) = if (has_immediate || has_register) && i.rd() != 31 {
            (Reg::x(i.rd()), 0, Form::Result)
        } else if has_immediate && i.bit(30) {
            (first, u64::from(i.bits(21, 10) << (12 * i.bits(22, 22))), Form::RegisterFirst)
        } else if !i.is(0x7fe0_fc1f, 0x6b00_001f) || i.rn() == 31 || i.rm() == 31 {
            // It is no CMP of two plain registers.
            return None;
        } else if let Some(known) = value(first) {
            (second, known, Form::RegisterSecond)
        } else {
            (first, value(second)?, Form::RegisterFirst)
        };
        value(register).is_none().then_some(Self { register, width, constant: constant & ones(width), form })
    }

    /// Returns the test that a conditional branch goes by, and the condition on which it is taken. `flags` is the test
    /// that has set those, if one has.
    pub fn of_branch(i: Opcode, flags: Option<Self>) -> Option<(Self, Condition)> {
        let with_zero = |width| Self { register: Reg::x(i.rd()), width, constant: 0, form: Form::Result };
        let (is_negated, bit) = (u8::from(i.bit(24)), i.bits(31, 31) << 5 | i.bits(23, 19));
        match i.bits(30, 25) {
            0b10_1010 => Some((flags?, Condition(i.bits(3, 0) as u8))),
            _ if i.rd() == 31 => None,
            0b01_1010 => Some((with_zero(i.width()), Condition(EQUAL + is_negated))),
            0b01_1011 => Some((with_zero(bit + 1), Condition(MINUS + 1 - is_negated))),
            _ => None,
        }
    }

    /// Returns the bounds of the register, given those that it had and whether a condition holds of the test.
    pub fn narrow(self, bounds: Bounds, condition: Condition, holds: bool) -> Option<Bounds> {
        let (mask, sign) = (ones(self.width), 1 << (self.width - 1));
        if *bounds.range().end() > mask || self.form == Form::Result && ![EQUAL, MINUS].contains(&(condition.0 & !1)) {
            return None;
        }
        let agrees = |&value: &u64| {
            let [a, b] =
                if self.form == Form::RegisterSecond { [self.constant, value] } else { [value, self.constant] };
            condition.holds(Comparison { subtracts: true, width: self.width as u8 }.evaluate(a, b)) == holds
        };
        // The flags are the same from each of these numbers up to the next.
        let opposite = self.constant ^ sign;
        let starts = [0, sign, self.constant, self.constant.wrapping_add(1), opposite, opposite.wrapping_add(1)]
            .map(|start| start & mask);
        let span = |min| [min, starts.iter().filter(|&&next| next > min).min().map_or(mask, |next| next - 1)];
        Bounds::covering(starts.into_iter().filter(agrees).map(span))?.and(bounds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algebra::KnownBits;

    #[test]
    fn a_branch_never_rules_out_the_true_number() {
        let bounds = Bounds::of(KnownBits::at_most(31));
        for (value, constant) in (0..32).flat_map(|value| (0..32).map(move |constant| (value, constant))) {
            for (form, [a, b]) in [(Form::RegisterFirst, [value, constant]), (Form::RegisterSecond, [constant, value])]
            {
                let test = BranchTest { register: Reg::x(0), width: 5, constant, form };
                let flags = Comparison { subtracts: true, width: 5 }.evaluate(a, b);
                for condition in (0..16).map(Condition) {
                    let narrowed = test.narrow(bounds, condition, condition.holds(flags)).unwrap();
                    assert!(narrowed.and(Bounds::exactly(value)).is_some(), "{value}, {test:?}, {condition:?}");
                }
            }
        }
    }

    /// Returns the range of a 32-bit index after pairs of an instruction and a branch that is not taken. w4 is 3000.
    fn range_after(checks: &[[u32; 2]]) -> std::ops::RangeInclusive<u64> {
        let mut bounds = Bounds::of(KnownBits::at_most(u32::MAX.into()));
        for &[first, branch] in checks {
            let flags = BranchTest::of_arithmetic(Opcode(first), |register| (register == Reg::x(4)).then_some(3000));
            let (test, condition) = BranchTest::of_branch(Opcode(branch), flags).unwrap();
            assert_eq!(test.register, Reg::x(3));
            bounds = test.narrow(bounds, condition, false).unwrap_or(bounds);
        }
        bounds.range()
    }

    #[test]
    fn a_check_of_an_index_leaves_just_the_indexes_of_the_table() {
        const NOP: u32 = 0xd503_201f;
        const ADDS_W3: u32 = 0x2b04_0063;
        const CMP_W4_W3: u32 = 0x6b03_009f;
        const CMP_W3_9: u32 = 0x7100_247f;
        const TBNZ_W3_31: u32 = 0x37f8_0043;
        const CBZ_W3: u32 = 0x3400_0043;
        let [b_mi, b_hi, b_le] = [4, 8, 13].map(|condition| 0x5400_0040 | condition);
        assert_eq!(range_after(&[[ADDS_W3, b_mi], [CMP_W4_W3, b_le]]), 0..=2999);
        assert_eq!(range_after(&[[CMP_W4_W3, b_le], [NOP, TBNZ_W3_31]]), 0..=2999);
        assert_eq!(range_after(&[[CMP_W3_9, b_hi], [NOP, CBZ_W3]]), 1..=9);
        // The carry of a sum says nothing of its result.
        assert_eq!(range_after(&[[ADDS_W3, b_hi]]), 0..=u32::MAX.into());
    }
}
