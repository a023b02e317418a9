//! The flow of A64 instructions.

use etmdb_core::Address;

use super::flow::{Flow, bits, signed_bits};

pub fn flow(address: Address, opcode: u32) -> Flow {
    let field = |high, low| bits(opcode, high, low);
    let relative = |high, low| address.offset(4 * signed_bits(opcode, high, low));
    let conditional = |target| Flow::Direct { target, conditional: true, link: false };

    // The group "Branches, Exception Generating and System instructions".
    if field(28, 26) != 0b101 {
        return Flow::Sequential;
    }
    match (field(31, 29), field(25, 24)) {
        (op0 @ (0b000 | 0b100), _) => Flow::Direct { target: relative(25, 0), conditional: false, link: op0 == 0b100 },
        // CBZ and CBNZ; B.cond and BC.cond.
        (0b001 | 0b101, 0b00 | 0b01) | (0b010, 0b00) => conditional(relative(23, 5)),
        // TBZ and TBNZ.
        (0b001 | 0b101, _) => conditional(relative(18, 5)),
        // RETAASPPC and RETABSPPC.
        (0b010, 0b01) => Flow::Indirect { conditional: false, link: false },
        // CB<cc>, CBB<cc> and CBH<cc>.
        (0b011 | 0b111, 0b00 | 0b01) => conditional(relative(13, 5)),
        (0b110, 0b00) => match (field(23, 21), field(4, 0)) {
            (0b000, 0b00001) => Flow::SupervisorCall,
            (0b001, 0b00000) => Flow::Breakpoint,
            _ => Flow::Sequential,
        },
        (0b110, 0b01) if field(23, 12) == 0b0000_0011_0011 && field(7, 0) == 0b1101_1111 => {
            Flow::Direct { target: address + 4, conditional: false, link: false }
        }
        // BR, BLR and RET, with or without authentication.
        (0b110, 0b10 | 0b11) => Flow::Indirect { conditional: false, link: field(23, 21) == 0b001 },
        _ => Flow::Sequential,
    }
}
