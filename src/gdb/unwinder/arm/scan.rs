//! What GDB makes of a function's instructions where it has no unwind table.

use etmdb_core::Address;
use etmdb_decode::isa::{Isa, Opcode, P0Options};
use etmdb_decode::{Exit, Place};
use etmdb_frames::placing::aarch32::{Reader, State};
use etmdb_image::AddressSpace;

/// Returns the state that GDB's scan of a prologue arrives at.
///
/// GDB reads up to 64 bytes, and stops at `pc`, at a branch and at anything that undoes the frame.
pub fn scan_prologue(space: &AddressSpace, entry: Place, pc: Address) -> Option<State> {
    let reader = Reader::new(space, entry.isa)?;
    let (mut address, mut state) = (entry.address, State::ENTRY);
    while address < pc.min(entry.address + 64) {
        let instruction = reader.at(address)?;
        let mut after = state;
        // GDB does not know the floating-point instructions.
        if !instruction.operation.is_any(&["v"]) {
            after.execute(&instruction.operation);
        }
        if instruction.p0.is_some_and(|p0| p0.exit != Exit::Fall) || after.sp > state.sp {
            break;
        }
        address = address + instruction.opcode.size;
        state = after;
    }
    Some(state)
}

/// Returns whether GDB takes sp to be the CFA, as it does between an instruction that raises sp and the return.
pub fn sees_epilogue(space: &AddressSpace, pc: Place, entry: Address) -> bool {
    if pc.address - entry < 4 {
        return false;
    }
    let (Some(previous), Some(here)) = (space.word(pc.address - 4), pc.isa.fetch(space, pc.address)) else {
        return false;
    };
    if pc.isa == Isa::A32 {
        let any = |opcode: u32, forms: &[(u32, u32)]| forms.iter().any(|&(mask, value)| opcode & mask == value);
        let pop = (0x0fff_0000, 0x08bd_0000);
        let returns = any(here.bits, &[(0x0fff_fff0, 0x012f_ff10), (0x0fff_fff0, 0x01a0_f000)])
            || any(here.bits, &[pop]) && here.bits & 0xc000 != 0;
        let arithmetic = [(0x0df0_f000, 0x0080_d000), (0x0df0_f000, 0x0040_d000), (0x0fff_fff0, 0x01a0_d000)];
        return returns && (any(previous, &arithmetic) || any(previous, &[pop, (0x0fff_0000, 0x049d_0000)]));
    }
    let narrow = |bits: u32| bits == 0x46bd || bits & 0xff80 == 0xb000 || bits & 0xfe00 == 0xbc00;
    let wide =
        |bits: u32| bits >> 16 == 0xe8bd || bits & 0xffff_0f00 == 0xf85d_0b00 || bits & 0xffbf_0e00 == 0xecbd_0a00;
    let mut address = pc.address;
    while let Some(Opcode { bits, size }) = pc.isa.fetch(space, address) {
        let raises_sp = if size == 2 { narrow(bits) } else { wide(bits) };
        let branches = pc.isa.classify(space, Opcode { bits, size }, address, P0Options::default()).is_some();
        if branches && raises_sp || bits & !0x7f == 0x4700 || bits == 0x46f7 {
            return narrow(previous >> 16) || wide(previous.rotate_left(16));
        } else if !raises_sp {
            break;
        }
        address = address + size;
    }
    false
}

/// Returns whether the instruction before `pc` is a system call, where GDB trusts an exception table.
pub fn follows_svc(space: &AddressSpace, pc: Place) -> bool {
    let before = pc.isa.fetch(space, pc.address - pc.isa.alignment());
    before.is_some_and(
        |opcode| if pc.isa == Isa::T32 { opcode.bits >> 8 == 0xdf } else { opcode.bits >> 24 & 0xf == 0xf },
    )
}
