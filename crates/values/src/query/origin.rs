//! Where one instruction takes its operands from, for following a value back through registers and memory.

use etmdb_core::aarch64::x;
use etmdb_core::{Address, Registers};

use super::location::Location;
use crate::algebra::{Graph, KnownBits, Op, Value, Word, ones};
use crate::semantics::a64::{Flow, Opcode};
use crate::semantics::{Access, Machine, Reg, a64};

/// A register, or half of a vector register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operand(Reg);

impl Operand {
    /// x0, which holds a function's first argument and its result.
    pub const FIRST: Self = Self(Reg::x(0));
    /// The condition flags.
    pub const FLAGS: Self = Self(Reg::NZCV);

    /// Returns one of x0 to x30.
    pub fn general(number: u16) -> Self {
        Self(Reg::x(number.into()))
    }

    /// Whether it is a general register that a function leaves as it found it.
    pub fn is_preserved(self) -> bool {
        (19..=28).contains(&self.0.0)
    }

    /// Whether it is sp.
    pub fn is_stack_pointer(self) -> bool {
        self.0 == Reg::SP
    }

    /// Returns its value among some registers, if it is a general register or sp, and is known.
    pub fn value(self, registers: &Registers) -> Option<u64> {
        let Reg(number) = self.0;
        if number <= Reg::SP.0 { registers.get_u64(etmdb_core::Register(number.into())) } else { None }
    }
}

/// What an instruction leaves in a register.
#[derive(Clone, Copy)]
pub enum Source {
    /// The register is not written.
    Unchanged,
    /// The register gets what another held, plus a constant.
    Register(Operand, u64),
    /// The register gets what the load with this index read.
    Load(usize),
    /// The register gets anything else.
    Computed,
}

/// One of an instruction's loads or stores.
pub struct Transfer {
    /// Where it accesses, if that is known.
    pub location: Option<Location>,
    /// Its size, in bytes.
    pub size: u64,
    /// The register that it saves for a caller, or restores, if it may be doing that.
    pub preserves: Option<Operand>,
}

/// An instruction, run on unknown operands unless it is given some.
pub struct InstructionProbe {
    graph: Graph,
    opcode: u32,
    flow: Flow<Value>,
    inputs: Vec<(Reg, Value)>,
    outputs: Vec<(Reg, Value)>,
    loads: Vec<(Access<Value>, Value)>,
    stores: Vec<(Access<Value>, Value)>,
}

impl InstructionProbe {
    /// Runs the instruction `opcode` at `pc`, on those general registers that are `known`.
    pub fn new(opcode: u32, pc: Address, known: &Registers) -> Self {
        let general = (0..=30).map(|n| (Reg::x(n.into()), x(n))).chain([(Reg::SP, etmdb_core::aarch64::SP)]);
        let inputs = general.filter_map(|(own, theirs)| Some((own, Value::of(known.get_u64(theirs)?)))).collect();
        let mut probe = Self {
            graph: Graph::default(),
            opcode,
            flow: Flow::Next,
            inputs,
            outputs: Vec::new(),
            loads: Vec::new(),
            stores: Vec::new(),
        };
        probe.flow = a64::execute(&mut probe, Opcode(opcode), pc).0;
        probe
    }

    /// Whether the instruction at `next` can follow this one, which is at `pc`, with no help from the kernel.
    pub fn leads_to(&self, pc: Address, next: Address) -> bool {
        match self.flow {
            Flow::Direct { target, .. } if target == next => true,
            Flow::Indirect(_) => true,
            _ => next == pc + 4,
        }
    }

    /// Whether it is an SVC.
    pub fn is_system_call(&self) -> bool {
        matches!(self.flow, Flow::SystemCall)
    }

    /// Returns the input register that a value equals, give or take a constant.
    fn holder(&self, value: Value) -> Option<Operand> {
        let is_same_class = |(_, input): &&(Reg, Value)| self.graph.difference(value, *input).is_some();
        self.inputs.iter().find(is_same_class).map(|&(register, _)| Operand(register))
    }

    /// Returns the register that it jumps through.
    pub fn target(&self) -> Option<Operand> {
        if let Flow::Indirect(target) = self.flow { self.holder(target) } else { None }
    }

    /// Returns the base register of the address that it accesses, and whether an index register is added to that.
    pub fn base(&self) -> Option<(Operand, bool)> {
        let (access, _) =
            self.loads.iter().chain(&self.stores).find(|(access, _)| access.address.constant().is_none())?;
        let rn = Operand(Reg::x(self.opcode >> 5 & 31));
        Some(self.holder(access.address).map_or((rn, true), |base| (base, false)))
    }

    /// Returns what it leaves in a register.
    pub fn source_of(&self, Operand(register): Operand) -> Source {
        let is_result = self.is_system_call() && register == Reg::x(0);
        let Some(&(_, value)) = self.outputs.iter().rfind(|(written, _)| *written == register) else {
            return if is_result { Source::Computed } else { Source::Unchanged };
        };
        let load = self.loads.iter().position(|&(_, loaded)| self.graph.difference(value, loaded) == Some(0));
        let mut inputs = self.inputs.iter();
        let copied =
            inputs.find_map(|&(own, input)| Some(Source::Register(Operand(own), self.graph.difference(value, input)?)));
        // A load of one value may extend it.
        let extended = (self.loads.len() == 1 && register == Reg::x(self.opcode & 31)).then_some(Source::Load(0));
        load.map(Source::Load).or(copied).or(extended).unwrap_or(Source::Computed)
    }

    /// Returns the general registers that it reads, sp among them, if it was given none.
    pub fn inputs(&self) -> Vec<Operand> {
        self.inputs
            .iter()
            .filter(|(register, _)| register.0 <= Reg::SP.0)
            .map(|&(register, _)| Operand(register))
            .collect()
    }

    /// Whether it is a branch that has a condition.
    pub fn is_conditional_branch(&self) -> bool {
        matches!(self.flow, Flow::Direct { taken, .. } if self.graph.constant(taken).is_none())
    }

    /// Returns the index register of the address that it accesses, if it has one.
    pub fn index(&self) -> Option<Operand> {
        self.base().filter(|&(_, is_indexed)| is_indexed).map(|_| Operand(Reg::x(self.opcode >> 16 & 31)))
    }

    /// Returns its loads, in order.
    pub fn loads(&self) -> impl Iterator<Item = Transfer> {
        self.loads.iter().map(|(access, _)| self.transfer(access))
    }

    /// Returns the load with this index.
    pub fn load(&self, index: usize) -> Option<Transfer> {
        self.loads.get(index).map(|(access, _)| self.transfer(access))
    }

    /// Returns its stores, in order.
    pub fn stores(&self) -> impl Iterator<Item = Transfer> {
        self.stores.iter().map(|(access, _)| self.transfer(access))
    }

    /// Returns the register that the store with this index writes out, or the low part of which it does.
    pub fn stored(&self, index: usize) -> Option<Operand> {
        let (_, value) = self.stores.get(index)?;
        let named = Reg::x(self.opcode >> (10 * index.min(1)) & 31);
        let is_plain = self.loads.is_empty() && self.opcode >> 26 & 1 == 0 && named != Reg::SP;
        self.holder(*value).or(is_plain.then_some(Operand(named)))
    }

    fn transfer(&self, access: &Access<Value>) -> Transfer {
        let sp = self.inputs.iter().find(|(register, _)| *register == Reg::SP);
        let above_sp = || self.graph.difference(access.address, sp?.1).map(Location::AboveSp);
        Transfer {
            location: self
                .graph
                .constant(access.address)
                .map(|address| Location::At(Address(address)))
                .or_else(above_sp),
            size: access.size.into(),
            preserves: access.spills.filter(|register| register.preserved().is_some()).map(Operand),
        }
    }
}

impl Machine for InstructionProbe {
    type Value = Value;

    #[inline]
    fn apply(&mut self, op: Op, operands: [Value; 3]) -> Value {
        self.graph.apply(op, operands)
    }

    fn unknown(&mut self, width: u32) -> Value {
        self.graph.new_value(KnownBits::at_most(ones(width)))
    }

    #[inline]
    fn known_bits(&self, value: Value) -> KnownBits {
        self.graph.bits(value)
    }

    fn assume(&mut self, value: Value, bits: KnownBits) {
        self.graph.learn(value, bits);
    }

    fn get(&mut self, register: Reg) -> Value {
        let known = self.inputs.iter().chain(&self.outputs).rfind(|(read, _)| *read == register);
        if let Some(&(_, value)) = known {
            return value;
        }
        let value = self.graph.unknown();
        self.inputs.push((register, value));
        value
    }

    fn set(&mut self, register: Reg, value: Value) {
        self.outputs.push((register, value));
    }

    fn load(&mut self, access: Access<Value>) -> Value {
        let value = self.unknown(8 * access.size);
        self.loads.push((access, value));
        value
    }

    fn store_if(&mut self, _: Value, access: Access<Value>, value: Value) {
        self.stores.push((access, value));
    }

    fn fill(&mut self, _: Value, _: u64, _: bool) {}

    fn clobber_memory(&mut self) {}

    /// Returns no bits, since a signed pointer is still the same pointer.
    fn signature_bits(&self) -> u64 {
        0
    }
}
