//! What an A32 or T32 instruction does to a frame.

use etmdb_image::{ArmRow, Saved};

use super::instruction::{LR, Operand, Operation, SP};
use crate::shape::{LINK, Layout, Shape, Tracked};

/// The registers that unwinding depends on: the frame pointers of T32 and of A32, and the link register.
pub const TRACKED: [u16; 3] = [7, 11, LR];

/// The frame just before one instruction. Offsets are from the CFA, which is sp at the function's entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State {
    /// The offset of the stack pointer.
    pub sp: Option<i64>,
    /// What has become of each of the [`TRACKED`] registers.
    pub registers: [Tracked; 3],
}

impl Layout for State {
    #[inline]
    fn shape(&self) -> Shape {
        // A frame pointer lies inside its frame, however large that is.
        Shape { sp: self.sp, inside: self.base().map_or(0, |(_, offset)| offset), registers: self.registers }
    }
}

impl State {
    /// The state at a function's first instruction.
    pub const ENTRY: Self = Self { sp: Some(0), registers: [Tracked::UNTOUCHED; 3] };
    /// The state of a frame of which nothing is known.
    pub const UNKNOWN: Self = Self { sp: None, registers: [Tracked::UNKNOWN; 3] };

    /// Returns the state that a table's rules describe, with what the instructions add to them.
    pub fn of_row(row: &ArmRow, analysed: Option<Self>) -> Self {
        let mut state = analysed.unwrap_or(Self::UNKNOWN);
        for (register, number) in state.registers.iter_mut().zip(TRACKED) {
            register.saved = row.saved[usize::from(number)];
            register.is_intact |= register.saved == Saved::InPlace && analysed.is_none();
            if row.cfa.0 == number {
                register.points = Some(-row.cfa.1);
            }
        }
        if row.cfa.0 == SP {
            state.sp = Some(-row.cfa.1);
        }
        state
    }

    /// Returns what has become of the link register.
    pub fn lr(&self) -> Tracked {
        self.registers[LINK]
    }

    /// Returns the register that the frame hangs from, and its offset: the first of r11, r7 and sp that has a known
    /// one.
    pub fn base(&self) -> Option<(u16, i64)> {
        [11, 7, SP].into_iter().find_map(|number| Some((number, self.value(number)?)))
    }

    /// Returns what is true on both of two paths.
    pub(crate) fn meet(mut self, other: Self) -> Self {
        if self.sp != other.sp {
            self.sp = None;
        }
        for (ours, theirs) in self.registers.iter_mut().zip(other.registers) {
            ours.is_intact &= theirs.is_intact;
            if ours.points != theirs.points {
                ours.points = None;
            }
            if ours.saved != theirs.saved {
                ours.saved = if ours.is_intact { Saved::InPlace } else { Saved::Elsewhere };
            }
        }
        self
    }

    /// Returns the offset that a register holds, if that is known.
    pub fn value(&self, number: u16) -> Option<i64> {
        if number == SP { self.sp } else { self.registers[index(number)?].points }
    }

    /// Gives a register an offset, or an unknown value.
    pub(crate) fn write(&mut self, number: u16, value: Option<i64>) {
        if number == SP {
            self.sp = value;
        } else if let Some(register) = index(number).map(|index| &mut self.registers[index]) {
            let saved = if register.saved == Saved::InPlace { Saved::Elsewhere } else { register.saved };
            *register = Tracked { saved, is_intact: false, points: if number == LR { None } else { value } };
        }
    }

    /// Applies a load or store of whole registers at ascending addresses.
    fn transfer(&mut self, load: bool, operands: &[Operand], start: Option<i64>) {
        for (operand, step) in operands.iter().zip((0..).step_by(4)) {
            let &Operand::Core(number) = operand else { continue };
            let address = start.map(|start| start + step);
            match (load, index(number).map(|index| &mut self.registers[index]), address) {
                (false, Some(register @ Tracked { saved: Saved::InPlace, .. }), Some(address)) => {
                    register.saved = Saved::At(address);
                }
                (false, ..) => {}
                (true, Some(register), Some(address)) if register.saved == Saved::At(address) => {
                    *register = Tracked::UNTOUCHED;
                }
                (true, ..) => self.write(number, None),
            }
        }
    }

    /// Gives unknown values to those of the operands that are core registers.
    fn clobber(&mut self, operands: &[Operand]) {
        self.transfer(true, operands, None);
    }

    /// Applies an instruction. What it does to the pc is ignored.
    pub fn execute(&mut self, operation: &Operation) {
        let Operation { name, operands, writes_back } = operation;
        let first = if let [Operand::Core(first), ..] = operands[..] { Some(first) } else { None };
        let is_multiple = operation.is_any(&["ldm", "stm", "vldm", "vstm", "fldm", "fstm"]);
        let on_stack = is_multiple && *writes_back && first == Some(SP);
        let list = operands.get(usize::from(is_multiple)..).unwrap_or_default();

        if operation.is_any(&["push", "vpush"]) || on_stack && matches!(name.as_str(), "stmdb" | "vstmdb") {
            self.sp = self.sp.map(|sp| sp - size(list));
            // The entry points of GCC's unwinder push lr twice. They and debuggers use the second copy.
            if self.lr().is_intact && list.contains(&Operand::Core(LR)) {
                self.registers[LINK].saved = Saved::InPlace;
            }
            self.transfer(false, list, self.sp);
        } else if operation.is_any(&["pop", "vpop"]) || on_stack && matches!(name.as_str(), "ldm" | "vldmia") {
            self.transfer(true, list, self.sp);
            self.sp = self.sp.map(|sp| sp + size(list));
        } else if is_multiple {
            if operation.is_any(&["ldm"]) {
                self.clobber(list);
            }
            if *writes_back && let Some(base) = first {
                self.write(base, None);
            }
        } else if operation.is_any(&["ld", "st", "vld", "vst", "swp"]) {
            self.access(operation);
        } else if operation.is_any(&["mrc", "mrrc"]) {
            self.clobber(operands);
        } else if operation.is_any(&["um", "smull", "smlal", "smlsl", "vmov"]) && first.is_some() {
            self.clobber(&operands[..operands.len().min(2)]);
        } else if let Some(target) = first
            && !operation.is_any(&["cm", "tst", "teq", "pl", "cb", "bx", "blx", "tb", "msr"])
        {
            self.write(target, self.result(operation));
        }
    }

    /// Returns the offset that a move, an addition or a subtraction computes.
    fn result(&self, operation: &Operation) -> Option<i64> {
        use Operand::{Core, Immediate};
        match (operation.name.trim_end_matches(['s', 'w']), &operation.operands[..]) {
            ("mov", &[_, Core(source)]) => self.value(source),
            ("add", &[Core(source), Immediate(amount)] | &[_, Core(source), Immediate(amount)]) => {
                Some(self.value(source)? + amount)
            }
            ("sub", &[Core(source), Immediate(amount)] | &[_, Core(source), Immediate(amount)]) => {
                Some(self.value(source)? - amount)
            }
            _ => None,
        }
    }

    /// Applies a load or store that has an address operand.
    fn access(&mut self, operation: &Operation) {
        let mut parts = operation.operands.iter().enumerate();
        let Some((at, &Operand::Memory { base, offset })) =
            parts.find(|(_, part)| matches!(part, Operand::Memory { .. }))
        else {
            return;
        };
        let before = self.value(base);
        let plus = |offset: Option<i64>| Some(before? + offset?);
        // After the address of a coprocessor's transfer there may be an option, which is no offset.
        let has_option = operation.is_any(&["ldc", "stc"]) && !operation.writes_back;
        let post_index = operation.operands.get(at + 1);
        let (slot, after) = match post_index {
            Some(&Operand::Immediate(amount)) if !has_option => (before, plus(Some(amount))),
            Some(_) => (before, None),
            // The base moves on by the size of the vectors.
            None if operation.writes_back && operation.is_any(&["v"]) => (None, None),
            None => (plus(offset), plus(offset)),
        };
        let is_whole = matches!(operation.name.as_str(), "ldr" | "str" | "ldrd" | "strd");
        // An exclusive store writes its status.
        let is_load = operation.is_any(&["ld", "swp"]) || operation.name.contains("ex");
        self.transfer(is_load, &operation.operands[..at], if is_whole { slot } else { None });
        if post_index.is_some() || operation.writes_back {
            self.write(base, after);
        }
    }
}

/// Returns the index of a register in [`TRACKED`].
fn index(number: u16) -> Option<usize> {
    TRACKED.iter().position(|&tracked| tracked == number)
}

/// Returns how many bytes some registers take up.
fn size(registers: &[Operand]) -> i64 {
    registers.iter().map(|&register| if register == Operand::Double { 8 } else { 4 }).sum()
}
