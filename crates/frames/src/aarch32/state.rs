//! What an A32 or T32 instruction does to a frame, from Capstone's text, which is the same for both.

use etmdb_image::{ArmRow, Saved};

use crate::shape::{LINK, Layout, Shape, Tracked};

const SP: u16 = 13;
pub const LR: u16 = 14;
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

    /// Returns the register that the frame hangs from, and its offset: the first of r11, r7 and sp that has a known one.
    pub fn base(&self) -> Option<(u16, i64)> {
        [11, 7, SP].into_iter().find_map(|number| Some((number, self.value(number)?)))
    }

    /// Returns what is true on both of two paths.
    pub fn meet(mut self, other: Self) -> Self {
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
    pub fn write(&mut self, number: u16, value: Option<i64>) {
        if number == SP {
            self.sp = value;
        } else if let Some(register) = index(number).map(|index| &mut self.registers[index]) {
            let saved = if register.saved == Saved::InPlace { Saved::Elsewhere } else { register.saved };
            *register = Tracked { saved, is_intact: false, points: if number == LR { None } else { value } };
        }
    }

    /// A load or store of whole registers at ascending addresses. Returns how many bytes they take.
    fn transfer(&mut self, load: bool, names: &[&str], start: Option<i64>) -> i64 {
        for (name, step) in names.iter().zip((0..).step_by(4)) {
            let (Some(number), address) = (number(name), start.map(|start| start + step)) else { continue };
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
        size(names)
    }

    /// `name` has no condition, and no suffix for the width. Only the pc is left as it was.
    pub fn execute(&mut self, name: &str, operands: &str) {
        let words = split(operands);
        let first = words.first().and_then(|word| number(word));
        let is = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        let is_multiple = is(&["ldm", "stm", "vldm", "vstm", "fldm", "fstm"]);
        let on_stack = is_multiple && operands.starts_with("sp!");
        let list = words.get(usize::from(is_multiple)..).unwrap_or_default();

        if is(&["push", "vpush"]) || on_stack && matches!(name, "stmdb" | "vstmdb") {
            self.sp = self.sp.map(|sp| sp - size(list));
            // The entry points of GCC's unwinder push lr twice. They and debuggers use the second copy.
            if self.lr().is_intact && list.contains(&"lr") {
                self.registers[LINK].saved = Saved::InPlace;
            }
            self.transfer(false, list, self.sp);
        } else if is(&["pop", "vpop"]) || on_stack && matches!(name, "ldm" | "vldmia") {
            let size = self.transfer(true, list, self.sp);
            self.sp = self.sp.map(|sp| sp + size);
        } else if is_multiple {
            self.transfer(is(&["ldm"]), list, None);
            self.transfer(operands.contains('!'), &words[..words.len().min(1)], None);
        } else if let Some((data, address)) =
            operands.split_once('[').filter(|_| is(&["ld", "st", "vld", "vst", "swp"]))
        {
            // A lane of a vector is in brackets too.
            self.access(name, &split(data), address.rsplit('[').next().unwrap_or(address));
        } else if is(&["mrc", "mrrc"]) {
            self.transfer(true, &words, None);
        } else if is(&["um", "smull", "smlal", "smlsl", "vmov"]) && first.is_some() {
            self.transfer(true, &words[..words.len().min(2)], None);
        } else if let Some(target) = first.filter(|_| !is(&["cm", "tst", "teq", "pl", "cb", "bx", "blx", "tb"])) {
            let from = |word: &str| self.value(number(word)?);
            let sum = |source, amount| from(source).zip(immediate(amount));
            let value = match (name.trim_end_matches(['s', 'w']), &words[1..]) {
                ("mov", &[source]) => from(source),
                ("add", &[amount]) => sum(words[0], amount).map(|(a, b)| a + b),
                ("sub", &[amount]) => sum(words[0], amount).map(|(a, b)| a - b),
                ("add", &[source, amount]) => sum(source, amount).map(|(a, b)| a + b),
                ("sub", &[source, amount]) => sum(source, amount).map(|(a, b)| a - b),
                _ => None,
            };
            self.write(target, value);
        }
    }

    /// `address` is what follows the bracket.
    fn access(&mut self, name: &str, data: &[&str], address: &str) {
        let parts = split(address);
        let Some(base) = parts.first().and_then(|word| number(word.split(':').next()?)) else { return };
        let offset = match parts[1..] {
            [] if !address.ends_with('!') => Some(0),
            [amount] => immediate(amount),
            _ => None,
        };
        let (is_post_indexed, before) = (address.contains("],"), self.value(base));
        let after = before.zip(offset).map(|(base, offset)| base + offset);
        let slot = if is_post_indexed { before } else { after };
        let slot = slot.filter(|_| matches!(name, "ldr" | "str" | "ldrd" | "strd"));
        // An exclusive store writes its status.
        self.transfer(name.starts_with("ld") || name.contains("ex") || name.starts_with("swp"), data, slot);
        if is_post_indexed || address.ends_with('!') {
            self.write(base, after);
        }
    }
}

fn index(number: u16) -> Option<usize> {
    TRACKED.iter().position(|&followed| followed == number)
}

fn split(operands: &str) -> Vec<&str> {
    operands.split([',', ' ', '{', '}', '[', ']', '!', '^']).filter(|word| !word.is_empty()).collect()
}

fn size(names: &[&str]) -> i64 {
    names.iter().map(|name| if name.starts_with('d') { 8 } else { 4 }).sum()
}

fn number(name: &str) -> Option<u16> {
    let special = ["sb", "sl", "fp", "ip", "sp", "lr", "pc"].into_iter().zip(9..).find(|(known, _)| *known == name);
    special.map(|(_, number)| number).or_else(|| name.strip_prefix('r')?.parse().ok())
}

fn immediate(word: &str) -> Option<i64> {
    let digits = word.strip_prefix('#')?;
    let magnitude = etmdb_core::parse_number(digits.trim_start_matches('-'))? as i32;
    Some(if digits.starts_with('-') { -i64::from(magnitude) } else { magnitude.into() })
}
