//! A32 branches, by mask. A test checks the masks against Capstone.

use etmdb_core::Address;

use super::a64::{field, signed_field};
use super::aarch32::{aarch32_target, is_cp15_barrier};
use super::{Exit, P0, P0Options};

pub const BX_LR: u32 = 0xe12f_ff1e;

pub fn classify(opcode: u32, address: Address, options: P0Options) -> Option<P0> {
    let is = |mask: u32, value: u32| opcode & mask == value;
    let target = aarch32_target(address + 8, 4 * signed_field(opcode, 0, 24));
    let falls = P0::direct(Exit::Fall, true, address + 4);

    if opcode >> 28 == 0xf {
        return if is(0x0e00_0000, 0x0a00_0000) {
            let target = target + u64::from(2 * field(opcode, 24, 1));
            Some(P0 { exchanges: true, ..P0::direct(Exit::Call, false, target) }) // BLX
        } else if is(0x0e50_0000, 0x0810_0000) {
            Some(P0::indirect(Exit::ExceptionReturn, false)) // RFE
        } else {
            let (isb, dsb_or_dmb) = (is(0x0ff0_00f0, 0x0570_0060), is(0x0ff0_00e0, 0x0570_0040));
            (isb || dsb_or_dmb && options.data_barriers).then_some(falls)
        };
    }
    let conditional = opcode >> 28 != 0xe;
    let indirect = |exit| Some(P0::indirect(exit, conditional));
    let jump_unless = |returns| indirect(if returns { Exit::Return } else { Exit::Jump });

    if is(0x0e00_0000, 0x0a00_0000) {
        Some(P0::direct(if is(1 << 24, 0) { Exit::Jump } else { Exit::Call }, conditional, target)) // B, BL
    } else if is(0x0ff0_00f0, 0x0120_0030) {
        indirect(Exit::Call) // BLX
    } else if is(0x0ff0_00f0, 0x0120_0010) || is(0x0ff0_00f0, 0x0120_0020) {
        jump_unless(is(0x3f, 0x1e)) // BX, BXJ
    } else if is(0x0ff0_00f0, 0x0160_0060) || is(0x0e50_8000, 0x0850_8000) {
        indirect(Exit::ExceptionReturn) // ERET, LDM (exception return)
    } else if is(0x0e10_8000, 0x0810_8000) {
        // LDM. An APCS frame is popped through the frame pointer, and sp with it.
        jump_unless(field(opcode, 16, 4) == 13 || is(0x000f_2000, 0x000b_2000))
    } else if is(0x0e50_f000, 0x0410_f000) || is(0x0e50_f010, 0x0610_f000) {
        jump_unless(is(0x03af_0000, 0x008d_0000)) // LDR
    } else if is(0x0c00_f000, 0x0000_f000) && is_data_processing(opcode) {
        if is(1 << 20, 0) { jump_unless(is(0x0fff_ffff, 0x01a0_f00e)) } else { indirect(Exit::ExceptionReturn) }
    } else {
        (is(0x0fff_00fe, 0x0320_0002) && options.wait || is_cp15_barrier(opcode, options)).then_some(falls)
    }
}

/// Whether the instruction writes a register, unlike the tests, multiplies, extra loads and others that share its
/// space.
fn is_data_processing(opcode: u32) -> bool {
    field(opcode, 23, 2) != 0b10 && opcode & 0x0200_0090 != 0x0000_0090
}

/// Whether an instruction is `mov sp, rN`, other than from the frame pointer.
pub fn moves_to_sp(opcode: u32) -> bool {
    opcode & !0xf == 0xe1a0_d000 && opcode & 0xf != 11
}

/// Whether an instruction is `ldr sp, [...]`, or an LDM that loads sp, as in `setcontext`.
pub fn loads_sp(opcode: u32) -> bool {
    let is_apcs_epilogue = matches!(field(opcode, 16, 4), 11 | 13);
    opcode & 0xfc50_f000 == 0xe410_d000 || opcode & 0xfe50_2000 == 0xe810_2000 && !is_apcs_epilogue
}
