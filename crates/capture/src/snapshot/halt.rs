//! The state in which a core has halted: the `[regs]` of its file, and the dumps that are not code.

use etmdb_core::{Address, Register, Registers, aarch64, arm, parse_number};
use etmdb_image::{Content, Mapping};

use super::ini::Section;
use super::memory_spaces::MemorySpaces;
use crate::elf_class::Class;

/// The Thumb bit of an M-profile core's xPSR, and the bits that it shares with a CPSR.
const XPSR_THUMB: u64 = 1 << 24;
const XPSR_FLAGS: u64 = 0xfe0f_fc00;

/// Returns a core's registers. Tools that have none write only a pc and an sp, to suit the format, and those are left out.
pub fn halted_registers(section: &Section<'_>) -> Option<(Class, Registers)> {
    let value = |name: &str| parse_number(section.entries().find(|(own, _)| own.eq_ignore_ascii_case(name))?.1);
    let (class, prefix, count, named): (_, _, _, &[(&str, Register)]) = if value("X0").is_some() {
        (
            Class::AArch64,
            'X',
            31,
            &[("LR", aarch64::LR), ("SP", aarch64::SP), ("PC", aarch64::PC), ("CPSR", aarch64::CPSR)],
        )
    } else {
        value("R0")?;
        (Class::Arm, 'R', 16, &[("SP", arm::SP), ("LR", arm::LR), ("PC", arm::PC), ("CPSR", arm::CPSR)])
    };
    let mut registers = Registers::default();
    let numbered = (0..count).map(|number| (value(&format!("{prefix}{number}")), Register(number)));
    for (value, register) in numbered.chain(named.iter().map(|&(name, register)| (value(name), register))) {
        if let Some(value) = value {
            registers.set(register, value);
        }
    }
    if let Some(xpsr) = value("xPSR").filter(|_| class == Class::Arm) {
        let thumb = if xpsr & XPSR_THUMB == 0 { 0 } else { arm::CPSR_THUMB };
        registers.set(arm::CPSR, xpsr & XPSR_FLAGS | u64::from(thumb));
    }
    Some((class, registers))
}

/// Keeps dumps of variables from passing for constants, which would show their last values throughout the past. They are
/// the dumps that hold a halted core's stack but not its pc, and whatever a given ELF file says is data.
pub fn hide_variables(
    dumps: &mut Vec<(MemorySpaces, Mapping)>,
    given: &[Mapping],
    class: Class,
    registers: &Registers,
) {
    let architecture = class.architecture();
    let value = |register| registers.get_u64(register).map(Address);
    let is_stack = |Mapping { range, module, .. }: &Mapping| {
        module.is_none()
            && value(architecture.sp()).is_some_and(|sp| range.start <= sp && sp <= range.end)
            && value(architecture.pc()).is_some_and(|pc| !range.contains(&pc))
    };
    let mut hidden =
        Vec::from_iter(dumps.iter().filter(|(_, dump)| is_stack(dump)).map(|(_, dump)| dump.range.clone()));
    for module in given.iter().filter_map(|mapping| mapping.module.as_ref()) {
        let data = module.image.headers.segments.iter().filter(|segment| segment.writable && !segment.executable);
        hidden.extend(
            data.map(|data| module.loaded(data.address)..module.loaded(data.address.saturating_add(data.memory_size))),
        );
    }
    let changed = |range| (MemorySpaces::ANY, Mapping { range, content: Content::Changed, module: None });
    dumps.extend(hidden.into_iter().map(changed));
}
