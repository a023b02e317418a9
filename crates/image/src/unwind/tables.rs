//! Call frame information from `.eh_frame` and `.debug_frame`, and the landing pads of C++ and Rust.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, FrameDescriptionEntry, Pointer, Reader as _, RegisterRule,
    UnwindContext, UnwindSection,
};
use object::{Object, ObjectSection};

use super::exidx::Exidx;
use super::{ArmRow, Saved, UnwindRow};
use crate::sections::{Reader, section};

/// The frame description entry of one function.
struct FunctionEntry {
    range: Range<u64>,
    fde: FrameDescriptionEntry<Reader>,
    in_eh_frame: bool,
    /// Whether `.debug_frame` has the function, alone or as well.
    in_debug_frame: bool,
}

/// The unwind tables of one file. All addresses are link-time addresses.
pub struct UnwindTables {
    eh_frame: EhFrame<Reader>,
    debug_frame: DebugFrame<Reader>,
    bases: BaseAddresses,
    /// `.gcc_except_table` and its address.
    call_sites: (Reader, u64),
    pub plt: Range<u64>,
    pub exidx: Exidx,
    /// The functions, sorted by address.
    entries: Vec<FunctionEntry>,
}

impl UnwindTables {
    pub fn read(file: &object::File<'_>) -> Self {
        let address = |name| file.section_by_name(name).map_or(0, |section| section.address());
        let bases = BaseAddresses::default().set_eh_frame(address(".eh_frame")).set_text(address(".text"));
        let address_size = if file.is_64() { 8 } else { 4 };
        let mut eh_frame = EhFrame::from(section(file, ".eh_frame"));
        let mut debug_frame = DebugFrame::from(section(file, ".debug_frame"));
        eh_frame.set_address_size(address_size);
        debug_frame.set_address_size(address_size);
        eh_frame.set_vendor(gimli::Vendor::AArch64);
        debug_frame.set_vendor(gimli::Vendor::AArch64);

        let mut entries = entries(&eh_frame, &bases, true);
        entries.extend(self::entries(&debug_frame, &bases, false));
        entries.sort_by_key(|entry| entry.range.start);
        entries.dedup_by(|later, kept| {
            let is_same = later.range.start == kept.range.start;
            kept.in_debug_frame |= is_same && later.in_debug_frame;
            is_same
        });
        let call_sites = (section(file, ".gcc_except_table"), address(".gcc_except_table"));
        let plt =
            file.section_by_name(".plt").map_or(0..0, |plt| plt.address()..plt.address().saturating_add(plt.size()));
        Self { eh_frame, debug_frame, bases, call_sites, plt, exidx: Exidx::read(file), entries }
    }

    fn entry(&self, address: u64) -> Option<&FunctionEntry> {
        let after = self.entries.partition_point(|entry| entry.range.start <= address);
        self.entries[..after].last().filter(|entry| entry.range.contains(&address))
    }

    pub fn function(&self, address: u64) -> Option<Range<u64>> {
        self.entry(address).map(|entry| entry.range.clone())
    }

    pub fn functions(&self) -> impl Iterator<Item = Range<u64>> {
        self.entries.iter().map(|entry| entry.range.clone())
    }

    pub fn row(&self, address: u64) -> Option<UnwindRow> {
        self.with_rules(address, |cfa, saved, column| {
            let is_signed = saved(gimli::AArch64::RA_SIGN_STATE) != Saved::InPlace;
            let return_address = match saved(column) {
                Saved::InPlace if column != gimli::AArch64::X30 => Saved::InRegister(column.0),
                rule => rule,
            };
            Some(UnwindRow { cfa, frame_pointer: saved(gimli::AArch64::X29), return_address, is_signed })
        })
    }

    pub fn is_in_debug_frame(&self, address: u64) -> bool {
        self.entry(address).is_some_and(|entry| entry.in_debug_frame)
    }

    pub fn saved<const N: usize>(&self, address: u64, numbers: [u16; N]) -> Option<[Saved; N]> {
        self.with_rules(address, |_, saved, _| Some(numbers.map(|number| saved(gimli::Register(number)))))
    }

    pub fn arm_row(&self, address: u64) -> Option<ArmRow> {
        self.with_rules(address, |cfa, saved, _| {
            Some(ArmRow { cfa: cfa?, saved: std::array::from_fn(|number| saved(gimli::Register(number as u16))) })
        })
    }

    /// Gives `make` the CFA, the rule of any register, and the column of the return address.
    fn with_rules<T>(
        &self,
        address: u64,
        make: impl FnOnce(Option<(u16, i64)>, &dyn Fn(gimli::Register) -> Saved, gimli::Register) -> Option<T>,
    ) -> Option<T> {
        let FunctionEntry { fde, in_eh_frame, .. } = self.entry(address)?;
        let mut context = UnwindContext::new();
        let row = match in_eh_frame {
            true => fde.unwind_info_for_address(&self.eh_frame, &self.bases, &mut context, address),
            false => fde.unwind_info_for_address(&self.debug_frame, &self.bases, &mut context, address),
        };
        let row = row.ok()?;
        let saved = |register| match row.register(register) {
            None | Some(RegisterRule::SameValue | RegisterRule::Constant(0)) => Saved::InPlace,
            Some(RegisterRule::Offset(offset)) => Saved::At(offset),
            Some(RegisterRule::Register(other)) => Saved::InRegister(other.0),
            Some(RegisterRule::Undefined) => Saved::Lost,
            Some(_) => Saved::Elsewhere,
        };
        let cfa = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => Some((register.0, offset)),
            CfaRule::Expression(_) => None,
        };
        make(cfa, &saved, fde.cie().return_address_register())
    }

    /// Returns the function's call sites that have a landing pad, each with its pad.
    pub fn landing_pads(&self, address: u64) -> Vec<(Range<u64>, u64)> {
        let Some(entry) = self.entry(address) else { return Vec::new() };
        let Some(Pointer::Direct(table)) = entry.fde.lsda() else { return Vec::new() };
        let mut input = self.call_sites.0.clone();
        let offset = table.wrapping_sub(self.call_sites.1) as usize;
        input.skip(offset).and_then(|()| call_site_table(input, entry.range.start)).unwrap_or_default()
    }
}

fn entries<S: UnwindSection<Reader>>(section: &S, bases: &BaseAddresses, in_eh_frame: bool) -> Vec<FunctionEntry> {
    let mut found = Vec::new();
    let mut all = section.entries(bases);
    while let Ok(Some(entry)) = all.next() {
        // The linker leaves the entries of discarded functions at address 0.
        if let CieOrFde::Fde(partial) = entry
            && let Ok(fde) = partial.parse(S::cie_from_offset)
            && fde.initial_address() != 0
        {
            found.push(FunctionEntry {
                range: fde.initial_address()..fde.end_address(),
                fde,
                in_eh_frame,
                in_debug_frame: !in_eh_frame,
            });
        }
    }
    found
}

/// Reads the start of a language-specific data area, in the encodings that GCC and LLVM write.
fn call_site_table(mut input: Reader, function: u64) -> gimli::Result<Vec<(Range<u64>, u64)>> {
    let omitted = gimli::DW_EH_PE_omit.0;
    if input.read_u8()? != omitted {
        return Ok(Vec::new());
    }
    if input.read_u8()? != omitted {
        input.read_uleb128()?;
    }
    let encoding = input.read_u8()?;
    let length = input.read_uleb128()?;
    let mut table = input.split(length as usize)?;
    let mut sites = Vec::new();
    while !table.is_empty() {
        let mut field = || match gimli::DwEhPe(encoding) {
            gimli::DW_EH_PE_uleb128 => table.read_uleb128(),
            gimli::DW_EH_PE_udata4 | gimli::DW_EH_PE_sdata4 => table.read_u32().map(u64::from),
            gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => table.read_u64(),
            other => Err(gimli::Error::UnknownPointerEncoding(other)),
        };
        let (start, length, pad) = (function.wrapping_add(field()?), field()?, field()?);
        let _action = table.read_uleb128()?;
        if pad != 0 {
            sites.push((start..start.wrapping_add(length), function.wrapping_add(pad)));
        }
    }
    Ok(sites)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn call_sites_are_read_in_their_own_encoding_or_not_at_all() {
        let read = |encoding: u8, size: usize| {
            let fields = [4_u64, 8, 0x20].map(|field| field.to_le_bytes()[..size].to_vec()).concat();
            let table = [&[0xff, 0xff, encoding, fields.len() as u8 + 1], &fields[..], &[0]].concat();
            call_site_table(Reader::new(table.into(), gimli::LittleEndian), 0x100).ok()
        };
        for (encoding, size) in [(0x01, 1), (0x03, 4), (0x04, 8)] {
            assert_eq!(read(encoding, size), Some(vec![(0x104..0x10c, 0x120)]));
        }
        assert_eq!(read(0x1b, 4), None);
    }
}
