//! The program's `maps` and `smaps`, made from QEMU's.

use std::fs;
use std::io::{self, Write};
use std::ops::Range;

use etmdb_core::{Address, ThreadId};
use nix::sys::mman::ProtFlags;
use rangemap::RangeMap;

use crate::maps::{Backing, Region};

/// One mapping of the program's.
pub struct GuestMapping {
    range: Range<Address>,
    protection: ProtFlags,
    host: HostMapping,
}

/// One entry of QEMU's `smaps`.
#[derive(Clone)]
struct HostMapping {
    region: Region,
    device: String,
    /// The path of its file, or the label of a special mapping.
    name: Vec<u8>,
    resident_kb: u64,
    anonymous_kb: u64,
    is_kept_from_cores: bool,
}

/// What it takes to tell the program's mappings from QEMU's.
pub struct AddressLayout {
    pub protections: RangeMap<Address, ProtFlags>,
    /// What to add to an address of the program's to get QEMU's.
    pub base: u64,
    /// The labels of the mappings that hold these addresses, such as `[stack]`.
    pub labels: Vec<(Address, &'static str)>,
}

impl AddressLayout {
    /// Returns the program's mappings, in address order. `thread` must be alive.
    pub fn mappings(&self, thread: ThreadId) -> io::Result<Vec<GuestMapping>> {
        let mut mappings: Vec<GuestMapping> = Vec::new();
        for host in host_mappings(thread)? {
            let guest = |address: Address| Address(address.0.saturating_sub(self.base));
            let whole = guest(host.region.range.start)..guest(host.region.range.end);
            if whole.is_empty() {
                continue;
            }
            for (part, &protection) in self.protections.overlapping(&whole) {
                let range = part.start.max(whole.start)..part.end.min(whole.end);
                let mapping =
                    GuestMapping { host: host.part(range.start + self.base..range.end + self.base), range, protection };
                match mappings.last_mut() {
                    Some(last) if last.continues_in(&mapping) => last.extend(&mapping),
                    _ => mappings.push(mapping),
                }
            }
        }
        for &(address, label) in &self.labels {
            if let Some(mapping) = mappings.iter_mut().find(|mapping| mapping.range.contains(&address)) {
                mapping.host.name = label.into();
            }
        }
        Ok(mappings)
    }
}

fn host_mappings(thread: ThreadId) -> io::Result<Vec<HostMapping>> {
    let text = fs::read(format!("/proc/{thread}/smaps")).or_else(|_| fs::read(format!("/proc/{thread}/maps")))?;
    let mut mappings: Vec<HostMapping> = Vec::new();
    for line in text.split(|&byte| byte == b'\n') {
        if let Some(region) = Region::parse(line) {
            let fields: Vec<_> = line.splitn(6, |&byte| byte == b' ').collect();
            let name = if region.backing == Backing::Anonymous { None } else { fields.get(5) };
            mappings.push(HostMapping {
                device: String::from_utf8_lossy(fields[3]).into(),
                name: name.map(|name| name.trim_ascii_start().into()).unwrap_or_default(),
                region,
                resident_kb: 0,
                anonymous_kb: 0,
                is_kept_from_cores: false,
            });
        } else if let Some(mapping) = mappings.last_mut() {
            match String::from_utf8_lossy(line).split_whitespace().collect::<Vec<_>>()[..] {
                ["Rss:", size, _] => mapping.resident_kb = size.parse().unwrap_or(0),
                ["Anonymous:" | "Swap:", size, _] => mapping.anonymous_kb += size.parse().unwrap_or(0),
                ["VmFlags:", ref flags @ ..] => {
                    mapping.is_kept_from_cores = flags.contains(&"dd") || flags.contains(&"io")
                }
                _ => {}
            }
        }
    }
    Ok(mappings)
}

impl HostMapping {
    /// Returns the part that lies in `range`. Its figures are upper bounds.
    fn part(&self, range: Range<Address>) -> Self {
        let mut part = self.clone();
        if let Backing::File { offset, .. } = &mut part.region.backing {
            *offset += range.start - self.region.range.start;
        }
        let size_kb = (range.end - range.start) / 1024;
        part.resident_kb = self.resident_kb.min(size_kb);
        part.anonymous_kb = self.anonymous_kb.min(size_kb);
        part.region.range = range;
        part
    }

    fn inode_and_offset(&self) -> (u64, u64) {
        match self.region.backing {
            Backing::File { inode, offset, .. } => (inode, offset),
            _ => (0, 0),
        }
    }
}

impl GuestMapping {
    fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Whether the two are apart only because QEMU protects the pages that it has translated.
    fn continues_in(&self, next: &Self) -> bool {
        let kind = |mapping: &Self| (mapping.protection, mapping.host.region.shared, mapping.host.is_kept_from_cores);
        let (inode, offset) = self.host.inode_and_offset();
        let next_offset = if inode == 0 { 0 } else { offset + self.size() };
        self.range.end == next.range.start
            && kind(self) == kind(next)
            && self.host.name == next.host.name
            && next.host.inode_and_offset() == (inode, next_offset)
    }

    fn extend(&mut self, next: &Self) {
        self.range.end = next.range.end;
        self.host.resident_kb += next.host.resident_kb;
        self.host.anonymous_kb += next.host.anonymous_kb;
    }

    fn write_line(&self, text: &mut Vec<u8>) -> io::Result<()> {
        let letter = |flag, letter| if self.protection.contains(flag) { letter } else { '-' };
        let (inode, offset) = self.host.inode_and_offset();
        let fields = format!(
            "{:08x}-{:08x} {}{}{}{} {offset:08x} {} {inode} ",
            self.range.start.0,
            self.range.end.0,
            letter(ProtFlags::PROT_READ, 'r'),
            letter(ProtFlags::PROT_WRITE, 'w'),
            letter(ProtFlags::PROT_EXEC, 'x'),
            if self.host.region.shared { 's' } else { 'p' },
            self.host.device,
        );
        let width = if self.host.name.is_empty() { 0 } else { 73 };
        write!(text, "{fields:width$}")?;
        text.write_all(&self.host.name)?;
        writeln!(text)
    }

    fn write_details(&self, text: &mut Vec<u8>) -> io::Result<()> {
        let HostMapping { resident_kb, anonymous_kb, .. } = self.host;
        for (name, kb) in [("Size:", self.size() / 1024), ("Rss:", resident_kb), ("Anonymous:", anonymous_kb)] {
            writeln!(text, "{name:16}{kb:8} kB")?;
        }
        let is_readable = self.protection.contains(ProtFlags::PROT_READ);
        let flags = [
            (is_readable, "rd "),
            (self.protection.contains(ProtFlags::PROT_WRITE), "wr "),
            (self.protection.contains(ProtFlags::PROT_EXEC), "ex "),
            (self.host.region.shared, "sh "),
            // The stub reads only what the program can, so `gcore` must not try the rest.
            (self.host.is_kept_from_cores || !is_readable, "dd "),
        ];
        let flags: String = flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)).collect();
        writeln!(text, "VmFlags: {flags}")
    }
}

pub fn maps(mappings: &[GuestMapping]) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    for mapping in mappings {
        mapping.write_line(&mut text)?;
    }
    Ok(text)
}

pub fn smaps(mappings: &[GuestMapping]) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    for mapping in mappings {
        mapping.write_line(&mut text)?;
        mapping.write_details(&mut text)?;
    }
    Ok(text)
}

/// Returns the bytes that the mappings span, and those of them that are resident.
pub fn sizes(mappings: &[GuestMapping]) -> (u64, u64) {
    (
        mappings.iter().map(GuestMapping::size).sum(),
        mappings.iter().map(|mapping| mapping.host.resident_kb * 1024).sum(),
    )
}
