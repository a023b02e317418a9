//! A64 branches, by mask. A test checks the masks against Capstone.

use etmdb_core::Address;
use etmdb_image::AddressSpace;

use super::{Exit, P0, P0Options, StackSwitch};

/// The size of every A64 instruction, in bytes.
pub const INSTRUCTION_SIZE: u64 = 4;

/// Returns the `width` bits of `opcode` from bit `low` up.
#[inline]
pub fn field(opcode: u32, low: u32, width: u32) -> u32 {
    opcode >> low & ((1 << width) - 1)
}

/// Returns the same bits as [`field`], sign-extended.
#[inline]
pub fn signed_field(opcode: u32, low: u32, width: u32) -> i64 {
    i64::from((opcode << (32 - low - width)) as i32 >> (32 - width))
}

/// Describes the instruction `opcode` at `address`, if it is one that has an atom.
#[inline]
pub fn classify(opcode: u32, address: Address, options: P0Options) -> Option<P0> {
    // Every P0 instruction is in the group "branches, exception generating and system instructions".
    if field(opcode, 26, 3) != 0b101 {
        return None;
    }
    let is = |mask: u32, value: u32| opcode & mask == value;
    let direct = |exit, conditional, low, width| {
        Some(P0::direct(exit, conditional, address.offset(4 * signed_field(opcode, low, width))))
    };
    let indirect = |exit| Some(P0::indirect(exit, false));

    if is(0xfc00_0000, 0x1400_0000) {
        direct(Exit::Jump, false, 0, 26) // B
    } else if is(0xfc00_0000, 0x9400_0000) {
        direct(Exit::Call, false, 0, 26) // BL
    } else if is(0xff00_0000, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) {
        direct(Exit::Jump, true, 5, 19) // B.cond, BC.cond, CBZ, CBNZ
    } else if is(0x7e00_0000, 0x3600_0000) {
        direct(Exit::Jump, true, 5, 14) // TBZ, TBNZ
    } else if is(0x7f00_c000, 0x7400_0000) || is(0xff00_8000, 0x7400_8000) || is(0x7f00_4000, 0x7500_0000) {
        direct(Exit::Jump, true, 5, 9) // CB<cc>, CBB<cc>, CBH<cc>
    } else if is(0xffff_fc1f, 0xd61f_0000) || is(0xffff_f81f, 0xd61f_081f) || is(0xffff_f800, 0xd71f_0800) {
        indirect(if field(opcode, 5, 5) == 30 { Exit::Unwind } else { Exit::Jump }) // BR, BRAxZ, BRAx
    } else if is(0xffff_fc1f, 0xd63f_0000) || is(0xffff_f81f, 0xd63f_081f) || is(0xffff_f800, 0xd73f_0800) {
        indirect(Exit::Call) // BLR, BLRAxZ, BLRAx
    } else if is(0xffff_fc1f, 0xd65f_0000) || is(0xffff_fbe0, 0xd65f_0be0) || is(0xffc0_001f, 0x5500_001f) {
        indirect(Exit::Return) // RET, RETAx and RETAxSPPCR, RETAxSPPC
    } else if opcode == 0xd69f_03e0 || is(0xffff_fbff, 0xd69f_0bff) || is(0xffff_fbff, 0xd6ff_03e0) {
        indirect(Exit::ExceptionReturn) // ERET, ERETAx, TEXIT
    } else {
        let isb = is(0xffff_f0ff, 0xd503_30df);
        let wait = is(0xffff_ffdf, 0xd503_205f) || is(0xffff_ffc0, 0xd503_1000);
        let tstart = is(0xffff_ffe0, 0xd523_3060);
        let falls = P0::direct(Exit::Fall, true, address + INSTRUCTION_SIZE);
        (isb || wait && options.wait || tstart && options.transaction_start).then_some(falls)
    }
}

/// Looks for a switch of stack in the code that leads up to the indirect branch which ends at `end`.
pub(super) fn stack_switch_before(space: &AddressSpace, end: Address) -> Option<StackSwitch> {
    // `setcontext` restores the other registers in between.
    const REACH: u64 = 64;
    for address in (2..REACH).map(|back| end - back * INSTRUCTION_SIZE) {
        let opcode = space.word(address)?;
        if opcode & 0xbf80_03ff == 0x9100_03bf {
            // A function with arrays of variable length moves sp about, but in the end takes it from the frame pointer.
            break;
        } else if opcode & 0xffff_fc1f == 0x9100_001f && field(opcode, 5, 5) < 29 {
            return Some(StackSwitch::Move);
        } else if opcode & 0xffe0_ffff == 0x8b20_63ff {
            return Some(StackSwitch::Add);
        } else if classify(opcode, address, P0Options::default())
            .is_some_and(|p0| p0.target.is_none() || p0.exit == Exit::Call)
        {
            break;
        }
    }
    None
}

/// Whether the branch that ends at `end` goes to the address in x30.
pub(super) fn leaves_by_link_register(space: &AddressSpace, end: Address) -> bool {
    space.word(end - INSTRUCTION_SIZE).is_some_and(|opcode| field(opcode, 5, 5) == 30)
}

/// Whether the instruction before `address` is a call.
pub fn follows_call(space: &AddressSpace, address: Address) -> bool {
    let call = address - INSTRUCTION_SIZE;
    space
        .word(call)
        .and_then(|opcode| classify(opcode, call, P0Options::default()))
        .is_some_and(|p0| p0.exit == Exit::Call)
}

/// `mov x8, #__NR_rt_sigreturn; svc #0`: where Linux has a signal handler return to.
pub const SIGNAL_TRAMPOLINE: [u32; 2] = [0xd280_1168, 0xd400_0001];

/// Whether the code at `address` is [`SIGNAL_TRAMPOLINE`].
pub fn is_signal_trampoline(space: &AddressSpace, address: Address) -> bool {
    [space.word(address), space.word(address + INSTRUCTION_SIZE)] == SIGNAL_TRAMPOLINE.map(Some)
}

#[cfg(test)]
mod tests {
    use capstone::prelude::*;
    use proptest::prelude::Rng;
    use proptest::test_runner::{RngAlgorithm, TestRng};

    use super::*;

    /// Returns what Capstone's text says that an instruction is, or `None` where Capstone does not know it.
    fn by_capstone(capstone: &Capstone, opcode: u32, address: Address) -> Option<Option<P0>> {
        let decoded = capstone.disasm_count(&opcode.to_le_bytes(), address.0, 1).ok()?;
        let instruction = decoded.first()?;
        let operands = instruction.op_str()?;
        let target = || Some(Address(u64::from_str_radix(operands.rsplit("#0x").next().unwrap(), 16).unwrap()));
        let p0 = |exit, conditional, target| Some(P0 { exit, conditional, target, exchanges: false });
        Some(match instruction.mnemonic()? {
            "b" => p0(Exit::Jump, false, target()),
            "bl" => p0(Exit::Call, false, target()),
            "cbz" | "cbnz" | "tbz" | "tbnz" => p0(Exit::Jump, true, target()),
            name if name.starts_with("b.") || name.starts_with("bc.") => p0(Exit::Jump, true, target()),
            "br" | "braa" | "brab" | "braaz" | "brabz" if operands.starts_with("x30") => p0(Exit::Unwind, false, None),
            "br" | "braa" | "brab" | "braaz" | "brabz" => p0(Exit::Jump, false, None),
            "blr" | "blraa" | "blrab" | "blraaz" | "blrabz" => p0(Exit::Call, false, None),
            "ret" | "retaa" | "retab" => p0(Exit::Return, false, None),
            "eret" | "eretaa" | "eretab" => p0(Exit::ExceptionReturn, false, None),
            "isb" => p0(Exit::Fall, true, Some(address + 4)),
            _ => None,
        })
    }

    #[test]
    fn masks_agree_with_capstone() {
        let capstone = Capstone::new().arm64().mode(arch::arm64::ArchMode::Arm).build().unwrap();
        let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
        // Register branches and barriers are too rare to meet by chance.
        let rare = (0..1 << 12).flat_map(|low| {
            [0xd61f, 0xd63f, 0xd65f, 0xd69f, 0xd71f, 0xd73f]
                .map(|high| high << 16 | low)
                .into_iter()
                .chain([0xd503_3000 | low])
        });
        let address = Address(0x7f_0000_0000);
        let mut branches = 0;
        for opcode in rare.chain((0..400_000).map(|_| random.next_u32())) {
            if let Some(expected) = by_capstone(&capstone, opcode, address) {
                assert_eq!(classify(opcode, address, P0Options::default()), expected, "{opcode:#010x}");
                branches += usize::from(expected.is_some());
            }
        }
        assert!(branches > 20_000, "only {branches} branches were compared");
    }
}
