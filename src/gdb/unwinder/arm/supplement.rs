//! Unwind rows for the epilogues that have none, added to the copy of a file that GDB reads from the server.
//!
//! By itself GDB misplaces the frame there, and knows it by another ID than in the rest of its function. `reverse-next`
//! enters every call by its epilogue, and would then never find the way out.

use std::sync::Arc;

use etmdb_core::Address;
use etmdb_decode::Place;
use etmdb_decode::isa::Isa;
use etmdb_frames::placing::aarch32::{State, TRACKED, analyse};
use etmdb_image::{AddressSpace, Image, Module, Saved};
use gimli::write::{
    CallFrameInstruction as Rule, CommonInformationEntry, DebugFrame, EndianVec, FrameDescriptionEntry, FrameTable,
    Writer,
};
use gimli::{Arm, Register};

use super::scan::sees_epilogue;
use super::view::{FrameViews, is_describable};

/// Returns a copy of a file with those rows, and tells `views` of them.
pub fn supplement(views: &mut FrameViews, image: &Arc<Image>) -> Option<Vec<u8>> {
    let space = AddressSpace::new(Module { image: image.clone(), bias: 0 }.mappings());
    let encoding = gimli::Encoding { address_size: 4, format: gimli::Format::Dwarf32, version: 1 };
    let mut table = FrameTable::default();
    let common = table.add_cie(CommonInformationEntry::new(encoding, 1, -1, Arm::LR));
    for symbol in image.function_addresses() {
        let entry = Place { address: Address(symbol & !1), isa: if symbol & 1 != 0 { Isa::T32 } else { Isa::A32 } };
        let function = space.function(entry.address).filter(|function| function.range.start == entry.address);
        let Some(function) = function else { continue };
        if space.arm_debug_frame_row(entry.address).is_some() {
            continue;
        }
        for (address, state) in analyse(&space, entry, Some(function.range)) {
            if is_describable(&state) && sees_epilogue(&space, Place { address, ..entry }, entry.address) {
                table.add_fde(common, row(address, &state)?);
            }
        }
    }
    let mut section = DebugFrame(EndianVec::new(gimli::LittleEndian));
    section.0.write(&image.debug_frame()).ok()?;
    table.write_debug_frame(&mut section).ok()?;
    let bytes = image.with_debug_frame_32(section.0.slice())?;
    views.describe(image);
    Some(bytes)
}

/// Returns an entry that describes the one instruction at `address`.
fn row(address: Address, state: &State) -> Option<FrameDescriptionEntry> {
    let mut entry = FrameDescriptionEntry::new(gimli::write::Address::Constant(address.0), 2);
    entry.add_instruction(0, Rule::Cfa(Arm::SP, -state.sp? as i32));
    // GDB would take the callee-saved registers to be unchanged, and show wrong variables in outer frames.
    for number in [4, 5, 6, 8, 9, 10].into_iter().chain(Arm::D8.0..=Arm::D15.0) {
        entry.add_instruction(0, Rule::Undefined(Register(number)));
    }
    for (register, number) in state.registers.into_iter().zip(TRACKED.map(Register)) {
        let rule = match register.saved {
            Saved::InPlace => Rule::SameValue(number),
            Saved::At(offset) => Rule::Offset(number, offset as i32),
            _ => Rule::Undefined(number),
        };
        entry.add_instruction(0, rule);
    }
    Some(entry)
}
