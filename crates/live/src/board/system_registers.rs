//! What a program on this machine reads from the system registers that never change.

use std::collections::BTreeMap;

/// Returns the values by bits 19 to 5 of MRS. One in which the CPUs differ is left out.
#[cfg(target_arch = "aarch64")]
#[allow(unsafe_code)]
pub fn read() -> BTreeMap<u32, u64> {
    use std::collections::BTreeSet;

    const MIDR: u32 = 1 << 14;
    let mut values = BTreeMap::new();
    macro_rules! read {
        ($(($op1:literal, $crn:literal, $crm:literal, $op2:literal)),*) => {$(
            let value: u64;
            // SAFETY: the instruction only reads a register, which the core or the kernel gives to any program.
            unsafe {
                std::arch::asm!(
                    concat!("mrs {}, s3_", $op1, "_c", $crn, "_c", $crm, "_", $op2),
                    out(reg) value,
                    options(nomem, nostack, preserves_flags),
                );
            }
            values.insert(1 << 14 | $op1 << 11 | $crn << 7 | $crm << 3 | $op2, value);
        )*};
    }
    // CTR_EL0, DCZID_EL0 and CNTFRQ_EL0.
    read!((3, 0, 0, 1), (3, 0, 0, 7), (3, 14, 0, 0));
    // SAFETY: the call takes no pointers.
    if unsafe { libc::getauxval(libc::AT_HWCAP) } & libc::HWCAP_CPUID != 0 {
        // The ID_AA64 registers PFR0, PFR1, ZFR0 and ISAR0 to ISAR2, which Linux shows alike on every CPU.
        read!((0, 0, 4, 0), (0, 0, 4, 1), (0, 0, 4, 4), (0, 0, 6, 0), (0, 0, 6, 1), (0, 0, 6, 2));
    }
    let cpus = std::fs::read_dir("/sys/devices/system/cpu").into_iter().flatten().flatten();
    let texts = cpus.filter_map(|cpu| std::fs::read_to_string(cpu.path().join("regs/identification/midr_el1")).ok());
    let midrs = BTreeSet::from_iter(texts.map(|text| u64::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()));
    if let [Some(midr)] = Vec::from_iter(midrs)[..] {
        values.insert(MIDR, midr);
    }
    values
}

/// Returns none, since only a 64-bit etmdb runs 64-bit programs.
#[cfg(not(target_arch = "aarch64"))]
pub fn read() -> BTreeMap<u32, u64> {
    BTreeMap::new()
}
