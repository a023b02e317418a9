//! The true state of a frame at one instruction, from the unwind tables and from the function's instructions.

use std::rc::Rc;

use etmdb_core::Address;
use etmdb_decode::isa::P0Options;
use etmdb_decode::isa::a64::{self, INSTRUCTION_SIZE};
use etmdb_image::{AddressSpace, Saved, UnwindRow};
use rustc_hash::FxHashMap;

use super::analysis::Analysis;
use super::state::{FramePointer, State};
use crate::arch::{Pause, Site};

/// The DWARF number of x29.
pub const DWARF_FP: u16 = 29;
/// The DWARF number of sp.
pub const DWARF_SP: u16 = 31;

/// The state of a frame, with how it was found.
pub enum Derivation {
    /// An unwind table describes the instruction.
    Table {
        /// What the table says, with what the instructions add to it.
        state: State,
        /// The DWARF number of the register from which the table takes the CFA.
        base: Option<u16>,
        /// The state by the instructions, where the table lags behind them in a prologue or an epilogue.
        by_instructions: Option<State>,
    },
    /// The function is the lazy resolver, and this is its table once corrected. See [`pushed_by_plt`].
    Resolver(State),
    /// There is no code, so nothing can have run, as after a call through a wild pointer.
    Unmapped,
    /// The instruction is in a stub of the PLT.
    Plt(State),
    /// There is no table, and the instructions were followed from the function's entry.
    Instructions {
        /// The state at the instruction.
        state: State,
        /// The states throughout the function.
        analysis: Rc<Analysis>,
        /// The function's entry, if a symbol gave it.
        symbol: Option<Address>,
    },
    /// The function's entry is not known, or does not lead to the instruction.
    Unknown,
}

impl Derivation {
    /// Returns the true state.
    pub fn state(&self) -> State {
        match *self {
            Self::Table { state, by_instructions, .. } => by_instructions.unwrap_or(state),
            Self::Resolver(state) | Self::Plt(state) | Self::Instructions { state, .. } => state,
            Self::Unmapped => State::ENTRY,
            Self::Unknown => State::UNKNOWN,
        }
    }
}

/// Returns the instruction whose state a frame has: its call if it is in one, and otherwise its next.
pub fn instruction_of(site: Site) -> Address {
    if site.pause == Pause::InCall { site.pc.address - INSTRUCTION_SIZE } else { site.pc.address }
}

/// Works out the states of frames. It caches the analysis of each function, by version of the code.
#[derive(Default)]
pub struct Analyser {
    functions: FxHashMap<(u64, Address), Rc<Analysis>>,
}

impl Analyser {
    /// Returns the state just before the instruction at `pc`. `return_address` helps to find the start of a function
    /// that has no symbol.
    pub fn derive(&mut self, space: &AddressSpace, pc: Address, return_address: Option<Address>) -> Derivation {
        match space.unwind_row(pc) {
            Some(row) => self.by_table(space, pc, row),
            None => self.by_instructions(space, pc, return_address),
        }
    }

    fn analyse(&mut self, space: &AddressSpace, entry: Address) -> Rc<Analysis> {
        let analysis = self.functions.entry((space.version(), entry)).or_insert_with(|| {
            // The cold part of a function starts with its frame in place.
            let state = space.unwind_row(entry).map_or(State::ENTRY, |row| state_of(row, None));
            Rc::new(Analysis::new(space, entry, state, space.function_extent(entry)))
        });
        analysis.clone()
    }

    fn by_table(&mut self, space: &AddressSpace, pc: Address, row: UnwindRow) -> Derivation {
        let entry = space.function_extent(pc).map_or(pc, |function| function.start);
        let analysed = self.analyse(space, entry).at(pc);
        let mut state = state_of(row, analysed);

        if let Some(pushed) = pushed_by_plt(space, entry) {
            state.sp = state.sp.map(|sp| sp - pushed);
            state.saved_lr =
                if let Saved::At(slot) = state.saved_lr { Saved::At(slot - pushed) } else { state.saved_lr };
            return Derivation::Resolver(state);
        }
        let by_instructions = analysed.filter(|real| match row.cfa {
            Some((DWARF_SP, _)) => real.sp.is_some() && real.sp != state.sp,
            _ => real.fp == FramePointer::Inherited,
        });
        Derivation::Table { state, base: row.cfa.map(|(base, _)| base), by_instructions }
    }

    fn by_instructions(&mut self, space: &AddressSpace, pc: Address, return_address: Option<Address>) -> Derivation {
        if space.mapping(pc).is_none() {
            return Derivation::Unmapped;
        }
        if space.is_in_plt(pc) {
            let is_branch = |address: &Address| space.word(*address).is_none_or(|opcode| opcode >> 25 == 0x6b);
            let stub = (1..8)
                .map(|back| pc - back * INSTRUCTION_SIZE)
                .take_while(|address| space.is_in_plt(*address) && !is_branch(address));
            let state = self.analyse(space, stub.last().unwrap_or(pc)).at(pc).unwrap_or(State::ENTRY);
            return Derivation::Plt(state);
        }
        let symbol = space.function(pc).map(|function| function.range.start);
        let called = return_address.and_then(|address| {
            let call = address - INSTRUCTION_SIZE;
            a64::classify(space.word(call)?, call, P0Options::default())?.target
        });
        let Some(entry) = symbol.or(called) else { return Derivation::Unknown };
        let analysis = self.analyse(space, entry);
        match analysis.at(pc) {
            Some(state) => Derivation::Instructions { state, analysis, symbol },
            None => Derivation::Unknown,
        }
    }
}

/// Returns how many bytes the PLT has pushed for the function at `entry`, if its table leaves them out.
///
/// glibc's lazy resolver is entered with bytes that the PLT pushed, and many releases leave those out of its table. The
/// sign is a return address above the CFA.
pub fn pushed_by_plt(space: &AddressSpace, entry: Address) -> Option<i64> {
    match space.unwind_row(entry + INSTRUCTION_SIZE)? {
        UnwindRow { cfa: Some((DWARF_SP, _)), return_address: Saved::At(slot @ 0..0x100), .. } => {
            Some((slot + 8 + 15) & !15)
        }
        _ => None,
    }
}

/// Returns the state that a row of a table describes. A table gives one of sp and x29. The instructions may give the
/// other.
fn state_of(row: UnwindRow, analysed: Option<State>) -> State {
    let sp = match row.cfa {
        Some((DWARF_SP, offset)) => Some(-offset),
        _ => analysed.and_then(|state| state.sp),
    };
    let fp = match (row.cfa, row.frame_pointer) {
        (Some((DWARF_FP, offset)), _) => FramePointer::At(-offset),
        (_, Saved::InPlace) => FramePointer::Inherited,
        _ => analysed.map_or(FramePointer::Unknown, |state| state.fp),
    };
    let lr_is_intact = row.return_address == Saved::InPlace || analysed.is_some_and(|state| state.lr_is_intact);
    let lr_is_signed = analysed.map_or(row.is_signed, |state| state.lr_is_signed);
    State { sp, fp, saved_fp: row.frame_pointer, saved_lr: row.return_address, lr_is_intact, lr_is_signed }
}
