//! What GDB needs to know of a file and cannot find in it, added to the copy that GDB reads from the server.
//!
//! GDB cannot unwind a function that has neither a symbol nor an unwind table, whatever registers it is given, nor
//! glibc's lazy resolver, whose table is wrong. And it cannot `reverse-finish` or `next` without a function's bounds,
//! which it takes from symbols alone. With a symbol and no table it guesses, and at a return its versions guess
//! differently, so that no registers suit them all. With a table that leaves out the epilogues, it misplaces the frame
//! in those.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use etmdb_core::Address;
use etmdb_decode::Exit;
use etmdb_decode::isa::{P0Options, a64};
use etmdb_frames::placing::aarch64::{Analysis, FramePointer, State, is_padding, pushed_by_plt};
use etmdb_image::{AddressSpace, Image, Module, Saved, UnwindRow};
use gimli::AArch64;
use gimli::write::{
    CallFrameInstruction as Rule, CommonInformationEntry, DebugFrame, EndianVec, FrameDescriptionEntry, FrameTable,
    Writer,
};

use super::view::{FrameViews, States};

/// What a table of ours says of the callee-saved registers that we do not follow.
#[derive(Clone, Copy)]
enum OtherRegisters {
    /// Their callers' values cannot be found.
    Lost,
    /// The function does not change them.
    Untouched,
    /// The file's own table has them, wherever it is right.
    AsDescribed,
}

/// Returns a copy of a file with the tables that it lacks, and tells `views` of them. `with_bounds` adds symbols too.
pub fn supplement(views: &mut FrameViews, image: &Arc<Image>, with_bounds: bool) -> Option<Vec<u8>> {
    let space = AddressSpace::new(Module { image: image.clone(), bias: 0 }.mappings());
    let described = image.described_functions();
    let is_stripped = !image.has_section(".symtab");
    let (mut found, mut states) = if is_stripped { find_unknown_functions(image, &space) } else { Default::default() };
    let mut functions: Vec<_> = found.iter().map(|function| (function.clone(), OtherRegisters::Lost)).collect();
    for (function, reached) in functions_without_tables(image, &space) {
        functions.push((function, OtherRegisters::Lost));
        states.extend(reached);
    }
    for resolver in described.iter().filter(|function| pushed_by_plt(&space, Address(function.start)).is_some()) {
        states.extend(
            resolver.clone().step_by(4).map(|address| (address, views.at(&space, Address(address), None).state)),
        );
        functions.push((resolver.clone(), OtherRegisters::Untouched));
    }
    for function in &described {
        if let Some(completed) = complete_table(views, image, &space, function) {
            functions.push((function.clone(), OtherRegisters::AsDescribed));
            states.extend(completed);
        }
    }
    found.extend(described.into_iter().filter(|function| space.function(Address(function.start)).is_none()));
    if !(with_bounds && is_stripped) || image.has_section(".gnu_debugdata") {
        found.clear();
    }
    if found.is_empty() && functions.is_empty() {
        return None;
    }
    let bytes = image.appended(&found, &debug_frame(image, &space, &functions, &states)?)?;
    views.describe(image, states);
    Some(bytes)
}

/// Returns the true frame at each instruction of a function whose table still has a frame at its last return.
fn complete_table(
    views: &mut FrameViews,
    image: &Image,
    space: &AddressSpace,
    function: &Range<u64>,
) -> Option<States> {
    const RET: u32 = 0xd65f_03c0;
    let instructions =
        || (0..function.end.saturating_sub(function.start) / 4).map(|index| Address(function.start + 4 * index));
    // A damaged table may claim any size, so the search ends with the code.
    let last =
        instructions().rev().take_while(|&at| space.word(at).is_some()).find(|&at| space.word(at) == Some(RET))?;
    if space.unwind_row(last)?.cfa == Some((AArch64::SP.0, 0)) {
        return None;
    }
    // GDB prefers a `.debug_frame` to an `.eh_frame`, but not one entry of it to another.
    if views.without_supplement(space, last, None).real?.sp != Some(0) || image.is_in_debug_frame(function.start) {
        return None;
    }
    let true_state = |address: Address| {
        space.unwind_row(address)?;
        let view = views.without_supplement(space, address, None);
        view.gdb_follows.then(|| (address.0, view.real.unwrap_or(view.state)))
    };
    instructions().map(true_state).collect()
}

/// Finds the functions that have neither a table nor a symbol: those that are called, and what is left between them.
fn find_unknown_functions(image: &Image, space: &AddressSpace) -> (Vec<Range<u64>>, States) {
    let is_unknown = |address: Address| space.function_extent(address).is_none();
    let instructions = || image.text().into_iter().flat_map(|range| range.step_by(4)).map(Address);
    let calls = instructions().filter_map(|address| a64::classify(space.word(address)?, address, P0Options::default()));
    let called: BTreeSet<Address> = calls.filter(|p0| p0.exit == Exit::Call).filter_map(|p0| p0.target).collect();

    let (mut functions, mut states) = (Vec::new(), States::new());
    for text in image.text() {
        let (mut start, end) = (Address(text.start), Address(text.end));
        let mut limit = start;
        while start < end {
            if let Some(known) = space.function_extent(start) {
                start = known.end;
            } else if space.word(start).is_none_or(is_padding) && !called.contains(&start) {
                start = start + a64::INSTRUCTION_SIZE;
            } else {
                while limit <= start || limit < end && is_unknown(limit) && !called.contains(&limit) {
                    limit = limit.max(start) + a64::INSTRUCTION_SIZE;
                }
                let reached: States =
                    Analysis::new(space, start, State::ENTRY, Some(start..limit)).into_states().collect();
                let last = reached.last_key_value().map_or(start.0, |(&address, _)| address);
                functions.push(start.0..last + a64::INSTRUCTION_SIZE);
                states.extend(reached);
                start = Address(last) + a64::INSTRUCTION_SIZE;
            }
        }
    }
    (functions, states)
}

/// Returns the functions that have a symbol and a frame but no table, if all of their instructions can be followed.
fn functions_without_tables(image: &Image, space: &AddressSpace) -> Vec<(Range<u64>, States)> {
    let mut found = Vec::new();
    for text in image.text() {
        let mut address = Address(text.start);
        while address < Address(text.end) {
            let extent = space.function_extent(address).unwrap_or(address..address);
            if extent.start == address && !extent.is_empty() && space.unwind_row(address).is_none() {
                let range = extent.start.0..extent.end.0.min(text.end);
                let reached: States =
                    Analysis::new(space, address, State::ENTRY, Some(extent.clone())).into_states().collect();
                let is_followed = |at| reached.contains_key(&at) || space.word(Address(at)).is_none_or(is_padding);
                if reached.values().any(|state| state.sp != Some(0)) && range.clone().step_by(4).all(is_followed) {
                    found.push((range, reached));
                }
            }
            address = extent.end.max(address + a64::INSTRUCTION_SIZE);
        }
    }
    found
}

/// Returns the file's own `.debug_frame`, with tables for these functions after it.
fn debug_frame(
    image: &Image,
    space: &AddressSpace,
    functions: &[(Range<u64>, OtherRegisters)],
    states: &States,
) -> Option<Vec<u8>> {
    let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 1 };
    let mut table = FrameTable::default();
    let common = table.add_cie(CommonInformationEntry::new(encoding, 4, -1, AArch64::X30));
    for (function, others) in functions {
        let start = gimli::write::Address::Constant(function.start);
        let mut entry = FrameDescriptionEntry::new(start, (function.end - function.start).try_into().ok()?);
        let (mut last, mut last_state, mut was_signed) = (Vec::new(), None, false);
        for address in function.clone().step_by(4) {
            let (state, offset) = (states.get(&address), (address - function.start) as u32);
            if last_state == Some(state) && !matches!(others, OtherRegisters::AsDescribed) {
                continue;
            }
            last_state = Some(state);
            let rules = [&rules(state)[..], &rules_of_others(image, space, address, state, *others)].concat();
            for rule in rules.iter().filter(|rule| !last.contains(*rule)) {
                entry.add_instruction(offset, rule.clone());
            }
            let is_signed = state.is_some_and(|state| state.lr_is_signed);
            if is_signed != was_signed {
                entry.add_instruction(offset, Rule::NegateRaState);
            }
            last = rules;
            was_signed = is_signed;
        }
        table.add_fde(common, entry);
    }
    let mut section = DebugFrame(EndianVec::new(gimli::LittleEndian));
    section.0.write(&image.debug_frame()).ok()?;
    table.write_debug_frame(&mut section).ok()?;
    Some(section.0.into_vec())
}

/// Returns the rules for the CFA, x29 and x30.
fn rules(state: Option<&State>) -> [Rule; 3] {
    let cfa = state.and_then(|state| match (state.sp, state.fp) {
        (Some(offset), _) => Some(Rule::Cfa(AArch64::SP, -offset as i32)),
        (None, FramePointer::At(offset)) => Some(Rule::Cfa(AArch64::X29, -offset as i32)),
        (None, _) => None,
    });
    let state = if cfa.is_some() { state } else { None };
    let (fp, lr) = state.map_or((Saved::Lost, Saved::Lost), |state| (state.saved_fp, state.saved_lr));
    [cfa.unwrap_or(Rule::Cfa(AArch64::SP, 0)), rule(AArch64::X29, fp), rule(AArch64::X30, lr)]
}

/// Returns the rules for the other callee-saved registers. With no rule, GDB would take one to be unchanged, and show
/// wrong variables in outer frames.
fn rules_of_others(
    image: &Image,
    space: &AddressSpace,
    address: u64,
    state: Option<&State>,
    others: OtherRegisters,
) -> Vec<Rule> {
    const CALLEE_SAVED: [u16; 18] = [19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 72, 73, 74, 75, 76, 77, 78, 79];
    let is_described = |row: UnwindRow| match (row.cfa, state) {
        (Some((base, offset)), Some(state)) if base == AArch64::SP.0 => state.sp == Some(-offset),
        (Some((_, offset)), Some(state)) => state.fp == FramePointer::At(-offset),
        _ => false,
    };
    let saved = match others {
        OtherRegisters::Untouched => return Vec::new(),
        OtherRegisters::AsDescribed if space.unwind_row(Address(address)).is_some_and(is_described) => {
            image.saved_registers(address, CALLEE_SAVED)
        }
        OtherRegisters::AsDescribed | OtherRegisters::Lost => None,
    };
    let saved = saved.unwrap_or([Saved::Lost; CALLEE_SAVED.len()]);
    CALLEE_SAVED.into_iter().zip(saved).map(|(number, saved)| rule(gimli::Register(number), saved)).collect()
}

fn rule(register: gimli::Register, saved: Saved) -> Rule {
    match saved {
        Saved::InPlace => Rule::SameValue(register),
        Saved::At(offset) => Rule::Offset(register, offset as i32),
        _ => Rule::Undefined(register),
    }
}
