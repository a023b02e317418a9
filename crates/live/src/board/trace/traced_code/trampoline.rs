//! The trampoline by which a kernel with page table isolation (KPTI) is entered and left.
//!
//! It runs at an alias, which neither `/proc/kcore` nor `/proc/kallsyms` has. Most kernels list no symbol for the
//! original either, so both are found from the code.

use std::ops::Range;

use etmdb_capture::Kallsyms;

const PAGE: u64 = 4096;
const VECTOR_TABLE_SIZE: u64 = 0x800;
/// The offset in a vector table of the first entry for a lower exception level.
const LOWER_LEVEL: u64 = 0x400;
/// The first instruction there, `msr tpidrro_el0, x30`, after a word of the empty entries before it.
const SIGNATURE: [u8; 8] = (0xd51b_d07e_u64 << 32).to_le_bytes();

type ReadKernel<'a> = &'a dyn Fn(Range<u64>) -> Option<Vec<u8>>;

/// The place of the trampoline in a running kernel.
#[derive(Debug, PartialEq, Eq)]
pub struct Trampoline {
    /// Where the kernel's image has it.
    pub original: Range<u64>,
    /// Where it runs.
    pub alias: u64,
    /// The offset of the code that leaves the kernel, which follows the vector tables.
    exit: u64,
}

impl Trampoline {
    /// Finds the trampoline. Returns `None` for a kernel that was built without one.
    pub fn find(symbols: &Kallsyms, read: ReadKernel<'_>) -> Option<Self> {
        let way_out = symbols.address("ret_to_user")?;
        let (register, target) = address_loaded(&read(way_out..way_out + 1024)?)?;

        // It is at the end of the code in older kernels, and of the read-only data in newer ones.
        let is_table = |at: u64| read(at + LOWER_LEVEL - 4..at + LOWER_LEVEL + 4).is_some_and(|code| code == SIGNATURE);
        let pages = symbols.address("_stext")? / PAGE..symbols.address("_sinittext")? / PAGE;
        let start =
            pages.rev().map(|page| page * PAGE).find(|&at| is_table(at) && !is_table(at - VECTOR_TABLE_SIZE))?;
        let exit = (0..).map(|count| count * VECTOR_TABLE_SIZE).find(|offset| !is_table(start + offset))?;

        // Older kernels load the start of the alias into x30, and newer ones the address of its exit into x29.
        let alias = if register == 29 { target - exit } else { target };
        let original = start..start + (exit + 1).next_multiple_of(PAGE);
        alias.is_multiple_of(PAGE).then_some(Self { original, alias, exit })
    }

    /// Returns the kernel's names for its parts, and where they run.
    pub fn functions(&self) -> [(&'static str, u64); 2] {
        [("tramp_vectors", self.alias), ("tramp_exit", self.alias + self.exit)]
    }
}

/// Returns the first kernel address that the code builds in x29 or x30 with a MOVN or MOVZ and then MOVKs, and the
/// number of that register.
fn address_loaded(code: &[u8]) -> Option<(u32, u64)> {
    const MOVN: u32 = 0x9280_0000;
    const MOVZ: u32 = 0xd280_0000;
    const MOVK: u32 = 0xf280_0000;
    let mut loading: Option<(u32, u64)> = None;
    for &bytes in code.as_chunks().0 {
        let instruction = u32::from_le_bytes(bytes);
        let (register, shift) = (instruction & 0x1f, 16 * (instruction >> 21 & 3));
        let bits = u64::from(instruction >> 5 & 0xffff) << shift;
        loading = match (instruction & 0xff80_0000, loading) {
            (MOVK, Some((own, value))) if own == register => Some((own, value & !(0xffff << shift) | bits)),
            (_, Some((29 | 30, value))) if value >> 48 == 0xffff => return loading,
            (MOVN, _) => Some((register, !bits)),
            (MOVZ, _) => Some((register, bits)),
            _ => None,
        };
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: u64 = 0xffff_8000_0801_0000;

    /// Finds the trampoline of a kernel that has these instructions in `ret_to_user`, and so many vector tables.
    fn find(way_out: &[u32], tables: usize) -> Option<Trampoline> {
        let mut image = vec![0; 0x8000];
        image.splice(..4 * way_out.len(), way_out.iter().flat_map(|instruction| instruction.to_le_bytes()));
        for table in 0..tables {
            image[0x33fc + 0x800 * table..][..8].copy_from_slice(&SIGNATURE);
        }
        let symbols = format!("{TEXT:x} T _stext\n{TEXT:x} t ret_to_user\n{:x} T _sinittext\n", TEXT + 0x8000);
        let read =
            |range: Range<u64>| Some(image.get((range.start - TEXT) as usize..(range.end - TEXT) as usize)?.into());
        Trampoline::find(&Kallsyms::parse(symbols.as_bytes()), &read)
    }

    #[test]
    fn the_alias_is_found_from_either_way_of_loading_it() {
        // These load x0 with -1, and then x29 with 0xffffffffff5f8000.
        let newer = [0x9280_0000, 0x92c0_001d, 0xf2bf_ebfd, 0xf290_001d];
        let original = TEXT + 0x3000..TEXT + 0x6000;
        assert_eq!(find(&newer, 4), Some(Trampoline { original, alias: 0xffff_ffff_ff5f_6000, exit: 0x2000 }));

        // These load x30 with 0xffff7dfffe7fa000.
        let older = [0xd2ff_fffe, 0xf2cf_bffe, 0xf2bf_cffe, 0xf294_001e];
        let original = TEXT + 0x3000..TEXT + 0x4000;
        assert_eq!(find(&older, 1), Some(Trampoline { original, alias: 0xffff_7dff_fe7f_a000, exit: 0x800 }));
        assert_eq!(find(&[], 0), None);
    }
}
