//! Turns a block's micro-operations into Cranelift's instructions. `micro::evaluate` defines what each must do.

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I16, I32, I64};
use cranelift_codegen::ir::{self, InstBuilder, InstructionData, MemFlagsData, Opcode, Type, Value};
use cranelift_codegen::isa::CallConv;
use cranelift_frontend::FunctionBuilder;
use etmdb_history::Step;
use rustc_hash::FxHashMap;

use super::abi::{self, Code, Context};
use crate::algebra::Comparison;
use crate::forward::blocks::{Block, Ending, Kind, MicroOp, Slot};
use crate::forward::memory::{PAGE, Tlb, TlbEntry, UNTAGGED};
use crate::forward::registers::RegisterSet;
use crate::semantics::Reg;

/// The flags for an access that cannot fault, and need not be aligned.
const VALID: MemFlagsData = MemFlagsData::new().with_notrap();

/// Writes the function for a run of `count` instructions, of which `block` has the first or all.
///
/// `host` is the calling convention of C.
pub fn translate(builder: &mut FunctionBuilder<'_>, parameters: &[Value], host: CallConv, block: &Block, count: u32) {
    let &[context, registers, tlb] = parameters else { unreachable!("the signature has three parameters") };
    let mut translation = Translation {
        builder,
        block,
        host,
        context,
        registers,
        tlb,
        slots: [None; 256],
        places: FxHashMap::default(),
        exits: Vec::new(),
    };
    translation.check_start();
    // A block that is shorter than its run may end with a branch, which only the interpreter can check there.
    let done = if block.count == count { count } else { block.count.saturating_sub(1) };
    for op in block.ops.iter().take_while(|op| u32::from(op.instruction) < done) {
        translation.operation(op);
    }
    if done == count {
        translation.go_on();
    } else {
        translation.stop(done);
    }
    for (instruction, exit) in std::mem::take(&mut translation.exits) {
        translation.builder.switch_to_block(exit);
        translation.stop(instruction.into());
    }
}

struct Translation<'a, 'b> {
    builder: &'a mut FunctionBuilder<'b>,
    block: &'a Block,
    host: CallConv,
    context: Value,
    registers: Value,
    tlb: Value,
    /// The value of each slot that has been read or written. A register is also stored at once, so a stop has no work.
    slots: [Option<Value>; 256],
    /// Where the host has the bytes of each access so far, by its base, offset and type. A run changes no marks.
    places: FxHashMap<(Value, u64, Type), Value>,
    /// The way back to the interpreter for each instruction that may stop.
    exits: Vec<(u16, ir::Block)>,
}

impl Translation<'_, '_> {
    fn constant(&mut self, number: u64) -> Value {
        self.builder.ins().iconst(I64, number as i64)
    }

    /// Returns a value's number, if it is a constant. The arithmetic of an access to a global variable then goes.
    fn number(&self, value: Value) -> Option<u64> {
        let graph = &self.builder.func.dfg;
        match graph.insts[graph.value_def(value).inst()?] {
            InstructionData::UnaryImm { opcode: Opcode::Iconst, imm } => Some(imm.bits() as u64),
            _ => None,
        }
    }

    fn load(&mut self, base: Value, offset: usize) -> Value {
        self.builder.ins().load(I64, VALID, base, offset as i32)
    }

    fn store(&mut self, base: Value, offset: usize, value: Value) {
        self.builder.ins().store(VALID, value, base, offset as i32);
    }

    fn get(&mut self, slot: Slot) -> Value {
        let index = usize::from(slot);
        let value = self.slots[index].unwrap_or_else(|| self.load(self.registers, RegisterSet::SLOTS + 8 * index));
        self.slots[index] = Some(value);
        value
    }

    fn set(&mut self, slot: Slot, value: Value) {
        let index = usize::from(slot);
        self.slots[index] = Some(value);
        if index < Reg::COUNT {
            self.store(self.registers, RegisterSet::SLOTS + 8 * index, value);
        }
    }

    fn plus(&mut self, value: Value, number: u64) -> Value {
        if number == 0 {
            return value;
        }
        if let Some(own) = self.number(value) {
            return self.constant(own.wrapping_add(number));
        }
        let number = self.constant(number);
        self.builder.ins().iadd(value, number)
    }

    fn masked(&mut self, value: Value, mask: u64) -> Value {
        if mask == u64::MAX {
            return value;
        }
        if let Some(own) = self.number(value) {
            return self.constant(own & mask);
        }
        if mask == u64::from(u32::MAX) {
            let low = self.builder.ins().ireduce(I32, value);
            return self.builder.ins().uextend(I64, low);
        }
        let mask = self.constant(mask);
        self.builder.ins().band(value, mask)
    }

    fn moved_left(&mut self, value: Value, amount: u32) -> Value {
        if amount == 0 {
            return value;
        }
        let amount = self.constant(amount.into());
        self.builder.ins().ishl(value, amount)
    }

    fn moved_right(&mut self, value: Value, amount: u32) -> Value {
        if let Some(own) = self.number(value) {
            return self.constant(own >> amount);
        }
        let amount = self.constant(amount.into());
        self.builder.ins().ushr(value, amount)
    }

    fn compare(&mut self, condition: IntCC, value: Value, number: u64) -> Value {
        let number = self.constant(number);
        self.builder.ins().icmp(condition, value, number)
    }

    /// Returns to the interpreter, with so many instructions of the run done.
    fn stop(&mut self, done: u32) {
        let done = self.constant(done.into());
        self.builder.ins().return_(&[done]);
    }

    /// Leaves an instruction to the interpreter, unless `value` is zero.
    fn stop_if(&mut self, value: Value, instruction: u16) {
        if self.exits.last().is_none_or(|&(last, _)| last != instruction) {
            let exit = self.builder.create_block();
            self.builder.set_cold_block(exit);
            self.exits.push((instruction, exit));
        }
        let (exit, next) = (self.exits[self.exits.len() - 1].1, self.builder.create_block());
        self.builder.ins().brif(value, exit, &[], next, &[]);
        self.builder.switch_to_block(next);
    }

    /// Stops unless the block may run. All that it reads or writes must be known, so that it need not mark any so.
    fn check_start(&mut self) {
        let start = self.constant(self.block.start.0);
        let pc = self.load(self.context, offset_of!(Context, pc));
        let mut obstacles = self.builder.ins().bxor(pc, start);
        let used = self.block.inputs.words().into_iter().zip(self.block.outputs.words()).map(|(read, set)| read | set);
        for (index, used) in used.enumerate().filter(|&(_, used)| used != 0) {
            let incomplete = self.load(self.registers, RegisterSet::INCOMPLETE + 8 * index);
            let unknown = self.masked(incomplete, used);
            obstacles = self.builder.ins().bor(obstacles, unknown);
        }
        self.stop_if(obstacles, 0);

        let handler = self.load(self.context, offset_of!(Context, handler));
        let is_handler = self.builder.ins().icmp(IntCC::Equal, handler, start);
        self.stop_if(is_handler, 0);
        let left = self.load(self.context, offset_of!(Context, left));
        let is_last = self.compare(IntCC::UnsignedLessThanOrEqual, left, self.block.count.into());
        self.stop_if(is_last, 0);
    }

    /// Finishes the step, and jumps to the code of the next.
    fn go_on(&mut self) {
        let pc = match self.block.ending {
            Ending::Jump(target) => self.constant(target.0),
            Ending::Test { slot, mask, targets } => {
                let tested = self.get(slot);
                let tested = self.masked(tested, mask);
                let [if_zero, otherwise] = targets.map(|target| self.constant(target.0));
                self.builder.ins().select(tested, otherwise, if_zero)
            }
            Ending::Indirect(slot) => {
                let target = self.get(slot);
                self.masked(target, UNTAGGED)
            }
        };
        self.store(self.context, offset_of!(Context, pc), pc);
        self.advance(offset_of!(Context, left), u64::from(self.block.count).wrapping_neg());
        let step = self.advance(offset_of!(Context, step), size_of::<Step>() as u64);

        let step = self.builder.ins().uload32(VALID, step, 0);
        let run = self.moved_right(step, 1);
        let offset = self.moved_left(run, size_of::<Code>().ilog2());
        let table = self.load(self.context, offset_of!(Context, code));
        let entry = self.builder.ins().iadd(table, offset);
        let (code, signature) = (self.load(entry, 0), self.builder.import_signature(abi::code_signature()));
        self.builder.ins().return_call_indirect(signature, code, &[self.context, self.registers, self.tlb]);
    }

    /// Adds to a field of the context, and returns the sum.
    fn advance(&mut self, field: usize, amount: u64) -> Value {
        let before = self.load(self.context, field);
        let after = self.plus(before, amount);
        self.store(self.context, field, after);
        after
    }

    fn operation(&mut self, op: &MicroOp) {
        if op.kind == Kind::Constant {
            let constant = self.constant(op.constant);
            return self.set(op.to, constant);
        }
        let (a, k, shift) = (self.get(op.a), op.constant, u32::from(op.shift));
        let result = match op.kind {
            Kind::Constant => unreachable!("it has no operands"),
            Kind::AddConstant => self.plus(a, k),
            Kind::AddConstant32 => {
                let sum = self.plus(a, k);
                self.masked(sum, u32::MAX.into())
            }
            Kind::AndConstant => self.masked(a, k),
            Kind::OrConstant | Kind::XorConstant => {
                let b = self.constant(k);
                self.binary(op.kind, a, b)
            }
            Kind::Add | Kind::Sub | Kind::Mul | Kind::And | Kind::Or | Kind::Xor => {
                let b = self.get(op.b);
                let b = self.moved_left(b, shift);
                let result = self.binary(op.kind, a, b);
                self.masked(result, k)
            }
            Kind::LslConstant | Kind::LsrConstant | Kind::AsrConstant => {
                let a = if op.kind == Kind::AsrConstant { self.moved_left(a, op.c.into()) } else { a };
                let b = self.constant(shift.into());
                let result = self.binary(op.kind, a, b);
                self.masked(result, k)
            }
            Kind::Lsl | Kind::Lsr | Kind::Asr | Kind::Equal => {
                let b = self.get(op.b);
                self.binary(op.kind, a, b)
            }
            Kind::Select => {
                let (b, c) = (self.get(op.b), self.get(op.c));
                self.builder.ins().select(a, b, c)
            }
            Kind::AddFlags | Kind::SubFlags | Kind::SubConstantFlags => {
                let b = if op.kind == Kind::SubConstantFlags { self.constant(k) } else { self.get(op.b) };
                self.flags(Comparison { subtracts: op.kind != Kind::AddFlags, width: op.shift }, a, b)
            }
            Kind::Holds => {
                let (table, flags) = (self.constant(k), self.masked(a, 15));
                let moved = self.builder.ins().ushr(table, flags);
                self.masked(moved, 1)
            }
            Kind::Call => self.call(op, a),
            Kind::Load8 | Kind::Load16 | Kind::Load32 | Kind::Load64 => {
                let (place, size) = self.locate(op, a, false);
                self.load_unsigned(size, place)
            }
            Kind::Store8 | Kind::Store16 | Kind::Store32 | Kind::Store64 => {
                let (place, size) = self.locate(op, a, true);
                let value = self.get(op.b);
                let value = if size == I64 { value } else { self.builder.ins().ireduce(size, value) };
                return self.store(place, 0, value);
            }
        };
        self.set(op.to, result);
    }

    /// Returns the result of the operation that a kind is named for.
    fn binary(&mut self, kind: Kind, a: Value, b: Value) -> Value {
        let instruction = self.builder.ins();
        match kind {
            Kind::Add => instruction.iadd(a, b),
            Kind::Sub => instruction.isub(a, b),
            Kind::Mul => instruction.imul(a, b),
            Kind::And => instruction.band(a, b),
            Kind::Or | Kind::OrConstant => instruction.bor(a, b),
            Kind::Xor | Kind::XorConstant => instruction.bxor(a, b),
            Kind::Lsl | Kind::LslConstant => instruction.ishl(a, b),
            Kind::Lsr | Kind::LsrConstant => instruction.ushr(a, b),
            Kind::Asr | Kind::AsrConstant => instruction.sshr(a, b),
            Kind::Equal => {
                let is_equal = instruction.icmp(IntCC::Equal, a, b);
                self.builder.ins().uextend(I64, is_equal)
            }
            _ => unreachable!("{kind:?} is no operation on two numbers"),
        }
    }

    /// Returns NZCV, as [`Comparison::evaluate`] does.
    fn flags(&mut self, Comparison { subtracts, width }: Comparison, a: Value, b: Value) -> Value {
        let [a, b] = [a, b].map(|operand| self.moved_left(operand, 64 - u32::from(width)));
        let ((result, overflow), carry) = if subtracts {
            (self.builder.ins().ssub_overflow(a, b), self.builder.ins().icmp(IntCC::UnsignedGreaterThanOrEqual, a, b))
        } else {
            (self.builder.ins().sadd_overflow(a, b), self.builder.ins().uadd_overflow(a, b).1)
        };
        let (mut flags, zero) = (self.moved_right(result, 63), self.compare(IntCC::Equal, result, 0));
        for flag in [zero, carry, overflow] {
            let (others, flag) = (self.moved_left(flags, 1), self.builder.ins().uextend(I64, flag));
            flags = self.builder.ins().iadd(flag, others);
        }
        flags
    }

    fn call(&mut self, op: &MicroOp, a: Value) -> Value {
        let function = self.constant(self.block.functions[op.constant as usize] as usize as u64);
        let arguments = [self.context, function, a, self.get(op.b), self.get(op.c)];
        let callee = self.constant((abi::call as *const ()).expose_provenance() as u64);
        let signature = self.builder.import_signature(abi::signature(self.host, arguments.len()));
        let call = self.builder.ins().call_indirect(signature, callee, &arguments);
        self.stop_if(self.builder.inst_results(call)[0], op.instruction);
        self.load(self.context, offset_of!(Context, result))
    }

    fn load_unsigned(&mut self, size: Type, place: Value) -> Value {
        let value = self.builder.ins().load(size, VALID, place, 0);
        if size == I64 { value } else { self.builder.ins().uextend(I64, value) }
    }

    /// Returns where the host has the bytes of an access, and their type.
    ///
    /// It stops unless the TLB has their page for that kind of access, and none of them is marked.
    fn locate(&mut self, op: &MicroOp, base: Value, is_store: bool) -> (Value, Type) {
        let size = match op.kind {
            Kind::Load8 | Kind::Store8 => I8,
            Kind::Load16 | Kind::Store16 => I16,
            Kind::Load32 | Kind::Store32 => I32,
            _ => I64,
        };
        let key = (base, op.constant, size);
        if !is_store && let Some(&place) = self.places.get(&key) {
            return (place, size);
        }
        let address = self.plus(base, op.constant);
        let scaled = self.moved_right(address, (PAGE / size_of::<TlbEntry>()).ilog2());
        let entry = self.masked(scaled, ((Tlb::ENTRIES - 1) * size_of::<TlbEntry>()) as u64);
        let (entry, offset) = (self.builder.ins().iadd(self.tlb, entry), self.masked(address, PAGE as u64 - 1));

        // The entry is that of the first byte, so an access that passes the end of its page finds another address.
        let last = self.plus(address, u64::from(size.bytes()) - 1);
        let tag = if is_store { offset_of!(TlbEntry, writable) } else { offset_of!(TlbEntry, readable) };
        let (page, tag) = (self.masked(last, UNTAGGED & !(PAGE as u64 - 1)), self.load(entry, tag));
        let is_missing = self.builder.ins().bxor(page, tag);
        let marks = self.load(entry, offset_of!(TlbEntry, marks));
        let marks = self.builder.ins().iadd(marks, offset);
        let marks = self.load_unsigned(size, marks);
        let obstacles = self.builder.ins().bor(is_missing, marks);
        self.stop_if(obstacles, op.instruction);

        let bytes = self.load(entry, offset_of!(TlbEntry, bytes));
        let place = self.builder.ins().iadd(bytes, offset);
        self.places.insert(key, place);
        (place, size)
    }
}
