//! The A32 and T32 masks against Capstone.

use capstone::arch::arm::{ArchExtraMode, ArchMode, ArmCC};
use capstone::prelude::*;
use etmdb_core::Address;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;

const OPTIONS: P0Options = P0Options { return_stack: false, wait: true, transaction_start: false, data_barriers: true };

/// Returns what Capstone says that an instruction is, or `None` where it does not know it or the architecture does not
/// say.
fn by_capstone(capstone: &Capstone, isa: Isa, bytes: &[u8], address: Address) -> Option<Option<P0>> {
    let decoded = capstone.disasm_count(bytes, address.0, 1).ok()?;
    let instruction = decoded.first().filter(|instruction| instruction.len() == bytes.len())?;
    let detail = capstone.insn_detail(instruction).ok()?;
    let detail = detail.arch_detail();
    let conditional = !matches!(detail.arm()?.cc(), ArmCC::ARM_CC_AL | ArmCC::ARM_CC_INVALID);
    let operands = instruction.op_str()?;
    let mnemonic = instruction.mnemonic()?;
    // Capstone files these under other instructions.
    let alias = ["wfi", "wfe", "rfe", "eret", "sub"].into_iter().find(|alias| mnemonic.starts_with(alias));
    let name = alias.map(Into::into).or(capstone.insn_name(instruction.id()))?;
    let sets_flags = mnemonic.strip_prefix(&name).is_some_and(|suffix| suffix.starts_with('s'));

    let target = operands.rsplit_once("#0x").and_then(|(_, digits)| u64::from_str_radix(digits, 16).ok()).map(Address);
    let indirect = |exit| Some(P0::indirect(exit, conditional));
    let jump_unless = |returns| indirect(if returns { Exit::Return } else { Exit::Jump });
    let falls = Some(P0::direct(Exit::Fall, true, address + bytes.len() as u64));
    let writes_pc = operands.starts_with("pc,");
    Some(match name.as_str() {
        "b" => Some(P0::direct(Exit::Jump, conditional, target?)),
        "bl" => Some(P0::direct(Exit::Call, conditional, target?)),
        "cbz" | "cbnz" => Some(P0::direct(Exit::Jump, true, target?)),
        "blx" if target.is_some() => Some(P0 { exchanges: true, ..P0::direct(Exit::Call, false, target?) }),
        "blx" | "blxns" => indirect(Exit::Call),
        "bx" | "bxns" => jump_unless(operands == "lr"),
        "bxj" | "tbb" | "tbh" => indirect(Exit::Jump),
        "eret" | "rfe" => indirect(Exit::ExceptionReturn),
        "isb" | "dsb" | "dmb" | "dfb" | "wfi" | "wfe" => falls,
        "pop" if operands.contains("pc}") => indirect(Exit::Return),
        "ldm" | "ldmda" | "ldmdb" | "ldmib" if operands.contains("pc}") => match operands {
            _ if operands.starts_with("pc") => return None,
            _ if operands.ends_with('^') => indirect(Exit::ExceptionReturn),
            _ if operands.starts_with("fp") && operands.contains("sp,") => jump_unless(isa == Isa::A32),
            _ => jump_unless(operands.starts_with("sp")),
        },
        "ldr" if writes_pc => jump_unless(operands.starts_with("pc, [sp], #") && !operands.contains('-')),
        "sub" if mnemonic.starts_with("subw") => None,
        "adc" | "add" | "adr" | "and" | "asr" | "bic" | "eor" | "lsl" | "lsr" | "mov" | "mvn" | "orr" | "ror"
        | "rrx" | "rsb" | "rsc" | "sbc" | "sub"
            if writes_pc =>
        {
            if sets_flags {
                indirect(Exit::ExceptionReturn)
            } else {
                jump_unless(operands == "pc, lr" && name == "mov")
            }
        }
        "mcr" if operands.starts_with("p15, #0,") => {
            let is_barrier = ["c7, c5, #4", "c7, c10, #4", "c7, c10, #5"].iter().any(|end| operands.ends_with(end));
            if is_barrier { falls } else { None }
        }
        // Any other write to the pc is UNPREDICTABLE.
        "ldrt" if writes_pc => return None,
        _ => None,
    })
}

fn compare(isa: Isa, opcodes: impl Iterator<Item = Opcode>) {
    let mode = if isa == Isa::T32 { ArchMode::Thumb } else { ArchMode::Arm };
    let capstone = Capstone::new().arm().mode(mode).extra_mode([ArchExtraMode::V8].into_iter()).detail(true);
    let capstone = capstone.build().unwrap();
    let (mut branches, mut wrong) = (0, Vec::new());
    for (opcode, index) in opcodes.zip(0..) {
        let address = Address(0x4000_0000 + index % 2 * isa.alignment());
        let (ours, bytes) = match (isa, opcode.size) {
            (Isa::T32, 4) => (t32::classify(opcode, address, OPTIONS), opcode.bits.rotate_left(16).to_le_bytes()),
            (Isa::T32, _) => (t32::classify(opcode, address, OPTIONS), opcode.bits.to_le_bytes()),
            _ => (a32::classify(opcode.bits, address, OPTIONS), opcode.bits.to_le_bytes()),
        };
        let Some(expected) = by_capstone(&capstone, isa, &bytes[..opcode.size as usize], address) else { continue };
        branches += usize::from(expected.is_some());
        // MOVW and wide T32 data processing cannot write the pc, though Capstone lets them.
        let unpredictable = match isa {
            Isa::T32 => opcode.bits & 0xee00_0f00 == 0xea00_0f00 || opcode.bits & 0xf800_8f00 == 0xf000_0f00,
            _ => opcode.bits & 0x0ff0_f000 == 0x0300_f000,
        };
        if ours != expected && !(unpredictable && ours.is_none()) {
            wrong.push(format!("{:#x}: {ours:?}, not {expected:?}", opcode.bits));
        }
    }
    assert!(wrong.is_empty(), "{} differ:\n{}", wrong.len(), wrong[..wrong.len().min(30)].join("\n"));
    assert!(branches > 20_000, "only {branches} branches were compared");
}

/// Returns random words, and then every value of the low 12 bits under each of `rare`, which chance would not reach.
fn words(rare: &[u32]) -> impl Iterator<Item = u32> {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let rare = rare.iter().flat_map(|high| (0..1 << 12).map(move |low| high << 12 | low));
    (0..300_000).map(move |_| random.next_u32()).chain(rare)
}

#[test]
fn a32_masks_agree_with_capstone() {
    let rare = [0xe12ff, 0x112ff, 0xe1600, 0xe1a0f, 0xe1b0f, 0xe320f, 0xe49df, 0xee070, 0xf57ff, 0xf8bd0];
    compare(Isa::A32, words(&rare).map(|bits| Opcode { bits, size: 4 }));
}

#[test]
fn t32_masks_agree_with_capstone() {
    let rare = [0xe8d1f, 0xe81dc, 0xe9bdc, 0xee070, 0xf3af8, 0xf3bf8, 0xf3c18, 0xf3de8, 0xf85df, 0xf85ff, 0xf8ddf];
    let wide = words(&rare).map(|bits| bits | 0xe000_0000).filter(|bits| bits >> 16 >= 0xe800);
    let narrow = 0..0xe800;
    compare(Isa::T32, wide.map(|bits| Opcode { bits, size: 4 }).chain(narrow.map(|bits| Opcode { bits, size: 2 })));
}
