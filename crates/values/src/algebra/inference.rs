//! What each operation implies: of its result from its operands, and of its operands from its result.

use super::bits::{KnownBits, ones};
use super::flags::{C, Comparison, Z};
use super::graph::{Graph, Operation};
use super::op::{Op, Word, shift_amount};
use super::value::{Class, Value};

impl Graph {
    /// Returns the result of an operation, and records the operation if more may be learnt of it later.
    pub fn apply(&mut self, op: Op, operands: [Value; 3]) -> Value {
        let operands = operands.map(|operand| self.resolve(operand));
        if let Some(result) = op.simplified(self, operands) {
            return result;
        }
        let result = self.new_value(op.forward(self, operands));
        if matches!(op, Op::Add) {
            self.track_thread_local(operands[0], operands[1], result);
        }
        if result.class != Class::CONSTANTS && !self.is_full() {
            self.operations.push(Operation { op, operands, result });
        }
        result
    }

    /// Learns what the recorded operations with these indexes now imply, of their results and of their operands.
    pub fn propagate(&mut self, indexes: impl Iterator<Item = usize>) {
        for index in indexes {
            self.operations[index].propagate(self);
        }
    }
}

impl Op {
    /// Returns the result, if that needs no new unknown. The operands must be resolved.
    #[inline]
    fn simplified(self, graph: &Graph, [a, b, c]: [Value; 3]) -> Option<Value> {
        match (self, a.constant(), b.constant()) {
            (Self::Add, _, Some(b)) => Some(a.plus(b)),
            (Self::Add, Some(a), _) => Some(b.plus(a)),
            (Self::Sub, _, Some(b)) => Some(a.plus(b.wrapping_neg())),
            (Self::Sub, ..) => graph.difference(a, b).map(Value::of),
            (Self::Select, Some(condition), _) => Some(if condition == 0 { c } else { b }),
            (Self::Select, ..) => (b == c).then_some(b),
            (Self::Equal, ..) => graph.difference(a, b).map(|difference| Value::of((difference == 0).into())),
            (_, Some(_), Some(_)) => None,
            (Self::And | Self::Or | Self::Xor | Self::Mul, Some(_), None) => self.simplified(graph, [b, a, c]),
            (Self::And | Self::Or | Self::Xor, _, Some(mask)) => {
                // Changing only bits that are known is the same as adding a constant.
                let (before, after) = (graph.bits(a), self.forward(graph, [a, b, c]));
                let changed = if let Self::And = self { !mask } else { mask };
                let step = (after.value & changed).wrapping_sub(before.value & changed);
                (changed & !before.known == 0).then(|| a.plus(step))
            }
            (Self::And | Self::Or, ..) => (a == b).then_some(a),
            (Self::Xor, ..) => (a == b).then_some(Value::ZERO),
            (Self::Mul, _, Some(1)) | (Self::Lsl | Self::Lsr | Self::Asr, _, Some(0)) => Some(a),
            _ => None,
        }
    }

    /// Returns what the operands say of the result.
    #[inline]
    fn forward(self, graph: &Graph, [first, second, third]: [Value; 3]) -> KnownBits {
        let (a, b) = (graph.bits(first), graph.bits(second));
        if let Self::Flags(comparison) = self
            && comparison.subtracts
            && let Some(difference) = graph.difference(first, second)
        {
            return comparison.flags(a, b, KnownBits::exactly(difference));
        }
        self.known_result([a, b, graph.bits(third)])
    }
}

impl Operation {
    /// Learns all that the operation now implies, in both directions.
    fn propagate(self, graph: &mut Graph) {
        let operands = self.operands.map(|operand| graph.resolve(operand));
        match self.op.simplified(graph, operands) {
            Some(result) => graph.equate(self.result, result),
            None => {
                graph.learn(self.result, self.op.forward(graph, operands));
                self.backward(graph);
            }
        }
    }

    /// Learns what the result says of the operands.
    fn backward(self, graph: &mut Graph) {
        let Self { op, operands: [first, second, third], result } = self;
        let (a, b, out) = (graph.bits(first), graph.bits(second), graph.bits(result));
        let both_ways = [(first, second, b), (second, first, a)];
        match op {
            Op::Add => {
                for (own, other, bits) in both_ways {
                    match graph.difference(result, other) {
                        Some(difference) => graph.equate(own, Value::of(difference)),
                        None => graph.learn(own, out.minus(bits)),
                    }
                }
            }
            Op::Sub => {
                if let Some(difference) = out.exact() {
                    graph.equate(first, second.plus(difference));
                }
                if let Some(difference) = graph.difference(first, result) {
                    graph.equate(second, Value::of(difference));
                }
                graph.learn(first, out.plus(b));
                graph.learn(second, a.minus(out));
            }
            Op::Mul => {
                for (own, _, factor) in both_ways {
                    if let Some(factor @ 1..) = factor.exact() {
                        graph.learn(own, quotient(out, factor));
                    }
                }
            }
            Op::And => {
                for (own, _, other) in both_ways {
                    graph.learn(own, out.within(other.value | out.value));
                }
            }
            Op::Or => {
                for (own, _, other) in both_ways {
                    graph.learn(own, out.within(other.zeros() | out.zeros()));
                }
            }
            Op::Xor if out.exact() == Some(0) => graph.equate(first, second),
            Op::Xor => {
                for (own, _, other) in both_ways {
                    graph.learn(own, out.xor(other));
                }
            }
            Op::Lsl => graph.learn(first, shift_amount(b).map_or(KnownBits::UNKNOWN, |amount| out.moved_right(amount))),
            Op::Lsr | Op::Asr => {
                graph.learn(first, shift_amount(b).map_or(KnownBits::UNKNOWN, |amount| out.moved_left(amount)))
            }
            Op::Equal => {
                if let Some(equal) = out.exact() {
                    learn_equality(graph, first, second, equal == 1);
                }
            }
            Op::Select if out.differs_from(b) => graph.equate(first, Value::ZERO),
            Op::Select if out.differs_from(graph.bits(third)) => graph.equate(first, Value::of(1)),
            Op::Flags(comparison) => learn_from_flags(graph, comparison, first, second, out),
            Op::Holds(condition) if out.exact().is_some() => match condition.narrow(a, out) {
                Some((flags, _)) => graph.learn(first, flags),
                None => graph.contradict(),
            },
            Op::Select | Op::Holds(_) | Op::Function(_) => {}
        }
    }
}

/// Returns the low bits of the number that gives `product` when multiplied by `factor`.
fn quotient(product: KnownBits, factor: u64) -> KnownBits {
    let twos = factor.trailing_zeros();
    let (product, odd) = (product.moved_right(twos), factor >> twos);
    // Each step of Newton's method doubles the number of right bits in the inverse, from three.
    let inverse = (0..5).fold(odd, |x, _| x.wrapping_mul(2_u64.wrapping_sub(odd.wrapping_mul(x))));
    KnownBits::new(product.value.wrapping_mul(inverse), ones(product.known.trailing_ones()))
}

/// Learns that two values are equal, or that they are not.
fn learn_equality(graph: &mut Graph, a: Value, b: Value, are_equal: bool) {
    if are_equal {
        return graph.equate(a, b);
    }
    // To be unequal is informative only if a single bit is left to differ.
    for (own, other) in [(a, b), (b, a)] {
        let (bits, other) = (graph.bits(own), graph.bits(other));
        if other.exact().is_some() && bits.known.count_zeros() == 1 && !bits.differs_from(other) {
            graph.learn(own, KnownBits::new(!other.value, !bits.known));
        }
    }
}

/// Learns what the flags of a comparison say of its operands.
fn learn_from_flags(graph: &mut Graph, comparison: Comparison, a: Value, b: Value, flags: KnownBits) {
    let flag = |flag: u64| (flags.known & flag != 0).then_some(flags.value & flag != 0);
    if !comparison.subtracts {
        let negated = KnownBits::exactly(0).minus(graph.bits(b)).within(comparison.mask());
        return graph.learn(a, if flag(Z) == Some(true) { negated } else { KnownBits::UNKNOWN });
    }
    if let Some(are_equal) = flag(Z) {
        learn_equality(graph, a, b, are_equal);
    }
    if let Some((lesser, greater)) = flag(C).map(|is_higher_or_same| if is_higher_or_same { (b, a) } else { (a, b) }) {
        graph.learn(lesser, KnownBits::at_most(graph.bits(greater).max()));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::algebra::Condition;

    fn op() -> impl Strategy<Value = Op> {
        let plain = [Op::Add, Op::Sub, Op::Mul, Op::And, Op::Or, Op::Xor, Op::Lsl, Op::Lsr, Op::Asr, Op::Equal];
        let flags = [(false, 32), (false, 64), (true, 32), (true, 64)]
            .map(|(subtracts, width)| Op::Flags(Comparison { subtracts, width }));
        let holds = (0..16).map(|code| Op::Holds(Condition(code)));
        prop::sample::select(plain.into_iter().chain([Op::Select]).chain(flags).chain(holds).collect::<Vec<_>>())
    }

    fn number() -> impl Strategy<Value = u64> {
        prop_oneof![0..4_u64, (0..4_u64).prop_map(|n| !n), (any::<u64>(), 0..64_u32).prop_map(|(n, shift)| n >> shift)]
    }

    fn mask() -> impl Strategy<Value = u64> {
        prop_oneof![Just(u64::MAX), (0..64_u32).prop_map(|bit| !(1_u64 << bit)), number(), number().prop_map(|n| !n)]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 30_000, ..Default::default() })]

        /// The results on known numbers are checked against QEMU, by the tests of the instructions.
        #[test]
        fn inference_never_departs_from_the_true_numbers(
            op in op(), numbers in [number(), number(), number()], masks in [mask(), mask(), mask(), mask()],
        ) {
            let limit = match op {
                Op::Flags(comparison) => [comparison.mask(); 3],
                Op::Holds(_) => [15; 3],
                Op::Select => [1, u64::MAX, u64::MAX],
                _ => [u64::MAX; 3],
            };
            let numbers = [0, 1, 2].map(|index| numbers[index] & limit[index]);
            let mut graph = Graph::default();
            let truth = graph.apply(op, numbers.map(Value::of)).constant().unwrap();
            let operands = [0, 1, 2].map(|index| graph.new_value(KnownBits::new(numbers[index], masks[index] | !limit[index])));
            let result = graph.apply(op, operands);
            graph.learn(result, KnownBits::new(truth, masks[3]));
            graph.propagate([0..graph.operation_count(), 0..graph.operation_count()].into_iter().flatten());

            prop_assert!(!graph.is_contradicted());
            for (value, number) in operands.into_iter().zip(numbers).chain([(result, truth)]) {
                prop_assert!(!graph.bits(value).differs_from(KnownBits::exactly(number)));
            }
        }
    }
}
