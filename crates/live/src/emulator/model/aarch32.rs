//! The flow of A32 and T32 instructions, for an A-profile core at EL0.

use etmdb_core::Address;

use super::flow::{Flow, bits, signed_bits};

/// The lowest halfword that starts a 32-bit T32 instruction.
pub const FIRST_WIDE: u16 = 0xe800;

const PC: u32 = 15;

fn direct(base: Address, offset: i64, conditional: bool, link: bool) -> Flow {
    Flow::Direct { target: Address(base.offset(offset).0 & 0xffff_ffff), conditional, link }
}

/// Whether this is CP15ISB, going by the fields that A32 and T32 have in common.
fn is_cp15_isb(opcode: u32) -> bool {
    (bits(opcode, 27, 16), bits(opcode, 11, 0)) == (0xe07, 0xf95)
}

pub fn a32(address: Address, opcode: u32) -> Flow {
    let field = |high, low| bits(opcode, high, low);
    let offset = 8 + 4 * signed_bits(opcode, 23, 0);
    if field(31, 28) == 0b1111 {
        return match field(27, 25) {
            0b101 => direct(address, offset + 2 * i64::from(field(24, 24)), false, true),
            0b010 if (field(24, 20), field(7, 4)) == (0b10111, 0b0110) => direct(address, 4, false, false),
            _ => Flow::Sequential,
        };
    }
    let conditional = field(31, 28) != 0b1110;
    let jump = Flow::Indirect { conditional, link: false };
    let writes_pc = field(15, 12) == PC;
    match field(27, 25) {
        // Miscellaneous instructions.
        0b000 if field(24, 20) == 0b10010 => match field(7, 4) {
            0b0001 | 0b0010 => jump,
            0b0011 => Flow::Indirect { conditional, link: true },
            0b0111 => Flow::Breakpoint,
            _ => Flow::Sequential,
        },
        // Multiplies and extra loads; tests, moves of 16 bits and hints.
        0b000 if field(7, 7) & field(4, 4) == 1 => Flow::Sequential,
        0b000 | 0b001 if writes_pc && field(24, 23) != 0b10 => jump,
        // Media instructions, among them the UDF that Linux takes for a breakpoint.
        0b011 if field(27, 0) == 0x7f0_01f0 => Flow::Breakpoint,
        0b011 if field(4, 4) == 1 => Flow::Sequential,
        // LDR and LDM.
        0b010 | 0b011 if writes_pc && (field(22, 22), field(20, 20)) == (0, 1) => jump,
        0b100 if field(20, 20) & field(15, 15) == 1 => jump,
        0b101 => direct(address, offset, conditional, field(24, 24) == 1),
        0b111 if field(24, 24) == 1 => Flow::SupervisorCall,
        0b111 if is_cp15_isb(opcode) => direct(address, 4, false, false),
        _ => Flow::Sequential,
    }
}

/// Returns the flow of a 16-bit T32 instruction. An IT block can make any T32 branch conditional. That needs telling
/// only for an indirect one: see [`is_in_it_block`].
pub fn narrow(address: Address, opcode: u32) -> Flow {
    let field = |high, low| bits(opcode, high, low);
    let branch = |halfwords: i64| direct(address, 4 + 2 * halfwords, true, false);
    match (field(15, 12), field(11, 8)) {
        // ADD and MOV; BX and BLX; POP.
        (0b0100, 0b0100 | 0b0110) if field(7, 7) << 3 | field(2, 0) == PC => {
            Flow::Indirect { conditional: false, link: false }
        }
        (0b0100, 0b0111) => Flow::Indirect { conditional: false, link: field(7, 7) == 1 },
        (0b1011, 0b1101) => Flow::Indirect { conditional: false, link: false },
        // CBZ and CBNZ.
        (0b1011, 0b0001 | 0b0011 | 0b1001 | 0b1011) => branch((field(9, 9) << 5 | field(7, 3)).into()),
        (0b1011, 0b1110) => Flow::Breakpoint,
        (0b1101, 0b1110) if field(7, 0) == 1 => Flow::Breakpoint,
        (0b1101, 0b1111) => Flow::SupervisorCall,
        (0b1101, ..0b1110) => branch(signed_bits(opcode, 7, 0)),
        (0b1110, _) => branch(signed_bits(opcode, 10, 0)),
        _ => Flow::Sequential,
    }
}

/// Returns the flow of a 32-bit T32 instruction, whose first halfword is the high one.
pub fn wide(address: Address, opcode: u32) -> Flow {
    let field = |high, low| bits(opcode, high, low);
    let jump = Flow::Indirect { conditional: false, link: false };
    // The group "Branches and miscellaneous control".
    if (field(31, 27), field(15, 15)) == (0b11110, 1) {
        let (sign, j1, j2) = (signed_bits(opcode, 26, 26), i64::from(field(13, 13)), i64::from(field(11, 11)));
        let (i1, i2, low) = (!(j1 ^ sign) & 1, !(j2 ^ sign) & 1, i64::from(field(10, 0)) << 1);
        let far = 4 + (sign << 24 | i1 << 23 | i2 << 22 | i64::from(field(25, 16)) << 12 | low);
        let near = 4 + (sign << 20 | j2 << 19 | j1 << 18 | i64::from(field(21, 16)) << 12 | low);
        return match (field(14, 14), field(12, 12), field(26, 20)) {
            (link, 1, _) => direct(address, far, true, link == 1),
            (1, ..) => direct(Address(address.0 & !3), far, true, true),
            _ if field(25, 23) != 0b111 => direct(address, near, true, false),
            (.., 0b011_1011) if field(7, 4) == 0b0110 => direct(address, 4, false, false),
            (.., 0b011_1100) => jump,
            _ if opcode == 0xf7f0_a000 => Flow::Breakpoint,
            _ => Flow::Sequential,
        };
    }
    match field(31, 20) {
        // LDM and LDMDB; TBB and TBH; LDR.
        0xe89 | 0xe8b | 0xe91 | 0xe93 if field(15, 15) == 1 => jump,
        0xe8d if field(7, 5) == 0 => jump,
        0xf85 | 0xf8d if field(15, 12) == PC => jump,
        0xee0 if is_cp15_isb(opcode) => direct(address, 4, false, false),
        _ => Flow::Sequential,
    }
}

/// Whether the code before the T32 instruction at `address` can be read as an IT block that ends with it.
pub fn is_in_it_block(address: Address, halfword: impl Fn(Address) -> Option<u16>) -> bool {
    (1..=7).map(|back| address - 2 * back).any(|it| {
        let Some(opcode @ 0xbf01..=0xbfff) = halfword(it) else { return false };
        let next = |&at: &Address| Some(at + if halfword(at)? < FIRST_WIDE { 2 } else { 4 });
        let length = 4_usize.saturating_sub(opcode.trailing_zeros() as usize);
        length > 0 && std::iter::successors(Some(it), next).nth(length) == Some(address)
    })
}
