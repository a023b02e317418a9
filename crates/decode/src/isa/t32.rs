//! T32 branches, by mask. A test checks the masks against Capstone.

use etmdb_core::Address;
use etmdb_image::AddressSpace;

use super::a64::{field, signed_field};
use super::aarch32::{aarch32_target, is_cp15_barrier};
use super::{Exit, Opcode, P0, P0Options};

pub const BX_LR: u32 = 0x4770;

fn halfword(space: &AddressSpace, address: Address) -> Option<u32> {
    let mut bytes = [0; 2];
    (space.read(address, &mut bytes) == 2).then(|| u16::from_le_bytes(bytes).into())
}

pub fn fetch(space: &AddressSpace, address: Address) -> Option<Opcode> {
    Some(match halfword(space, address)? {
        first @ 0xe800.. => Opcode { bits: first << 16 | halfword(space, address + 2)?, size: 4 },
        bits => Opcode { bits, size: 2 },
    })
}

/// Returns the address of the instruction after the one at `address`.
#[inline]
pub fn next(space: &AddressSpace, address: Address) -> Address {
    let wide = fetch(space, address).is_some_and(|opcode| opcode.size == 4);
    address + if wide { 4 } else { 2 }
}

/// Returns the address of the IT instruction that covers `address`, if one does. Trace can start inside an IT block, so
/// this looks back. Half of a wide instruction may then pass for an IT, which only makes us accept a not-taken atom
/// that we could have refused.
pub fn it_before(space: &AddressSpace, address: Address) -> Option<Address> {
    (1..=7).map(|back| address - 2 * back).find(|&start| {
        let Some(it) = halfword(space, start).filter(|bits| bits >> 8 == 0xbf && bits & 0xf != 0) else { return false };
        let covered = std::iter::successors(Some(start + 2), |&at| Some(next(space, at)));
        covered.take(4 - it.trailing_zeros() as usize).any(|at| at == address)
    })
}

/// Describes an instruction that has an atom. It takes no account of IT blocks.
pub fn classify(opcode: Opcode, address: Address, options: P0Options) -> Option<P0> {
    if opcode.size == 2 { narrow(opcode.bits, address, options) } else { wide(opcode.bits, address, options) }
}

fn jump_unless(returns: bool) -> Option<P0> {
    Some(P0::indirect(if returns { Exit::Return } else { Exit::Jump }, false))
}

fn narrow(opcode: u32, address: Address, options: P0Options) -> Option<P0> {
    let is = |mask: u32, value: u32| opcode & mask == value;
    let jump = |conditional, halfwords: i64| {
        Some(P0::direct(Exit::Jump, conditional, aarch32_target(address + 4, 2 * halfwords)))
    };
    if is(0xf000, 0xd000) && field(opcode, 8, 4) < 0xe {
        jump(true, signed_field(opcode, 0, 8)) // B<c>
    } else if is(0xf800, 0xe000) {
        jump(false, signed_field(opcode, 0, 11)) // B
    } else if is(0xf500, 0xb100) {
        jump(true, (field(opcode, 9, 1) << 5 | field(opcode, 3, 5)).into()) // CBZ, CBNZ
    } else if is(0xff80, 0x4780) {
        Some(P0::indirect(Exit::Call, false)) // BLX, BLXNS
    } else if is(0xff80, 0x4700) || is(0xff87, 0x4687) {
        jump_unless(field(opcode, 3, 4) == 14) // BX, BXNS, MOV
    } else if is(0xff87, 0x4487) || is(0xff00, 0xbd00) {
        jump_unless(is(0xff00, 0xbd00)) // ADD, POP
    } else {
        (is(0xffef, 0xbf20) && options.wait).then_some(P0::direct(Exit::Fall, true, address + 2))
    }
}

fn wide(opcode: u32, address: Address, options: P0Options) -> Option<P0> {
    let is = |mask: u32, value: u32| opcode & mask == value;
    let bit = |position| field(opcode, position, 1);
    let from_pc = |halfwords: i64| aarch32_target(address + 4, 2 * halfwords);
    let (sign, j1, j2, low) = (bit(26), bit(13), bit(11), field(opcode, 0, 11));
    let far = sign << 23 | (1 ^ j1 ^ sign) << 22 | (1 ^ j2 ^ sign) << 21 | field(opcode, 16, 10) << 11 | low;
    let far = from_pc(signed_field(far, 0, 24));
    let loop_length = i64::from(low & !1 | j2);

    if is(0xf800_d000, 0xf000_8000) && field(opcode, 22, 4) < 0xe {
        let near = sign << 19 | j2 << 18 | j1 << 17 | field(opcode, 16, 6) << 11 | low;
        Some(P0::direct(Exit::Jump, true, from_pc(signed_field(near, 0, 20)))) // B<c>
    } else if is(0xf800_9000, 0xf000_9000) {
        Some(P0::direct(if bit(14) == 0 { Exit::Jump } else { Exit::Call }, false, far)) // B, BL
    } else if is(0xf800_d001, 0xf000_c000) {
        Some(P0 { exchanges: true, ..P0::direct(Exit::Call, false, Address(far.0 & !3)) }) // BLX
    } else if is(0xffcf_f001, 0xf00f_c001) && field(opcode, 20, 2) != 3 {
        Some(P0::direct(Exit::Jump, true, from_pc(-loop_length))) // LE, LETP
    } else if is(0xfff0_f001, 0xf040_c001) || is(0xffc0_f001, 0xf000_c001) {
        Some(P0::direct(Exit::Jump, true, from_pc(loop_length))) // WLS, WLSTP
    } else if is(0xfff0_d000, 0xf3c0_8000) || is(0xfff0_00e0, 0xe8d0_0000) {
        jump_unless(false) // BXJ, TBB, TBH
    } else if is(0xffd0_ffff, 0xe810_c000) || is(0xffd0_ffff, 0xe990_c000) || is(0xfff0_d000, 0xf3d0_8000) {
        Some(P0::indirect(Exit::ExceptionReturn, false)) // RFE, SUBS PC, LR and ERET
    } else if is(0xff70_f000, 0xf850_f000) {
        jump_unless(is(0x008f_0f00, 0x000d_0b00)) // LDR
    } else if (is(0xffd0_8000, 0xe890_8000) || is(0xffd0_8000, 0xe910_8000)) && field(opcode, 16, 4) != 15 {
        jump_unless(field(opcode, 16, 4) == 13) // LDM, but not CLRM
    } else {
        let (isb, dsb_or_dmb) = (is(0xfff0_d0f0, 0xf3b0_8060), is(0xfff0_d0e0, 0xf3b0_8040));
        let wait = is(0xfff0_d7fe, 0xf3a0_8002);
        let cp15 = opcode >> 28 == 0xe && is_cp15_barrier(opcode, options);
        let falls = P0::direct(Exit::Fall, true, address + 4);
        (isb || cp15 || dsb_or_dmb && options.data_barriers || wait && options.wait).then_some(falls)
    }
}

/// Whether an instruction is `mov sp, rN`, other than from a frame pointer.
pub fn moves_to_sp(opcode: u32) -> bool {
    opcode & !0x78 == 0x4685 && !matches!(field(opcode, 3, 4), 7 | 11)
}

/// Whether an instruction is `ldr sp, [...]`, as in `setcontext`, or the `mov sp, ip` after which GCC's unwinder pops a
/// landing pad's address.
pub fn loads_sp(opcode: u32) -> bool {
    opcode & 0xff70_f000 == 0xf850_d000 || opcode == 0x46e5
}
