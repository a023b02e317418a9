//! The kernel's code: from the `kcore_dir` that `perf record --kcore` saves, or from vmlinux.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_core::Address;
use etmdb_image::{AddressSpace, Content, Image, Mapping, Module, map_file};

use super::error::PerfError;
use super::records::{Mmap, RecordIndex, Records, is_kernel_code};
use crate::images::ImageFinder;
use crate::kallsyms::Kallsyms;
use crate::names::KERNEL;
use crate::perf_event::KernelRecord;

/// The lowest address that a 64-bit kernel can have.
const KERNEL_HALF: Address = Address(1 << 63);

/// A patch that the kernel made to its own code.
struct Poke {
    at: RecordIndex,
    old: Mapping,
    new: Mapping,
}

/// The kernel's code, and its changes over time.
#[derive(Default)]
pub struct Kernel {
    base: Vec<Mapping>,
    pokes: Vec<Poke>,
    /// Whether pokes can be placed among the chunks.
    is_timed: bool,
    /// The module that its symbols come from.
    pub module: Option<Module>,
}

impl Kernel {
    pub fn new(
        records: &Records<'_>,
        kcore_dir: Option<&Path>,
        images: &ImageFinder,
        notes: &mut Vec<String>,
    ) -> Result<Self, PerfError> {
        let mut kernel = Self { is_timed: records.is_timed, ..Self::default() };
        let (mut text, mut whole) = (None, Vec::new());
        for (at, (_, record)) in records.timeline.iter().enumerate() {
            match record {
                KernelRecord::Mmap(record) if is_kernel_code(record) => {
                    let mmap = Mmap::of(record);
                    if reference_symbol(&mmap).is_some() {
                        // Where simpleperf may not read the kernel's address, it gives the kernel all of them.
                        let start = if mmap.range.start.0 == 0 { KERNEL_HALF } else { mmap.range.start };
                        whole.push(missing(start..mmap.range.end.max(start), KERNEL));
                        text = Some(mmap);
                    } else {
                        kernel.base.push(missing(mmap.range, &mmap.path.to_string_lossy()));
                    }
                }
                KernelRecord::TextPoke { address, old, new } => {
                    let mapping = |bytes: &[u8]| Mapping::of_bytes(*address, Bytes::copy_from_slice(bytes));
                    kernel.pokes.push(Poke { at, old: mapping(old), new: mapping(new) });
                }
                _ => {}
            }
        }
        let text = text.as_ref();
        // The kernel's own mapping may run over the modules.
        kernel.base.splice(..0, whole);
        let read = |name| kcore_dir.and_then(|directory| map_file(&directory.join(name)).ok()).unwrap_or_default();
        let symbols = Kallsyms::parse(&read("kallsyms"));
        kernel.base.extend(String::from_utf8_lossy(&read("modules")).lines().filter_map(module_line));

        let reference = text.and_then(|mmap| Some((reference_symbol(mmap)?, mmap))).map(|(name, mmap)| {
            // simpleperf leaves the offset zero, and starts the mapping at the symbol.
            (name, if mmap.offset == 0 { mmap.range.start.0 } else { mmap.offset })
        });
        let reference = reference.or(["_text", "_stext"].iter().find_map(|&name| Some((name, symbols.address(name)?))));
        let build_id = text.and_then(|mmap| mmap.build_id.as_ref()).or(records.build_ids.get(Path::new(KERNEL)));
        let vmlinux = images.kernel(build_id.map(Vec::as_slice))?.map(|image| {
            let linked = reference.and_then(|(name, loaded)| Some((image.symbol_address(name)?, loaded)));
            Module { bias: linked.map_or(0, |(linked, loaded)| loaded.wrapping_sub(linked)), image }
        });
        kernel.base.extend(vmlinux.iter().flat_map(Module::mappings));
        kernel.module = vmlinux.clone();

        let kcore = kcore_dir.map(|directory| Image::open(&directory.join("kcore"))).transpose();
        match kcore.unwrap_or_else(|error| {
            notes.push(format!("The kernel's code is not used: {error}."));
            None
        }) {
            Some(kcore) => {
                let image = Image::parse(KERNEL.into(), symbols.with_code(&kcore)).map_err(PerfError::DamagedKcore)?;
                let copy = Module { image: Arc::new(image), bias: 0 };
                kernel.base.extend(copy.mappings());
                // The copy has the code as it ran, and vmlinux has the source lines.
                for described in vmlinux.iter().flat_map(Module::mappings) {
                    let parts = copy.mappings().filter_map(|mapping| mapping.clipped(described.range.clone()));
                    kernel.base.extend(parts.map(|part| Mapping { module: vmlinux.clone(), ..part }));
                }
                kernel.module = vmlinux.or(Some(copy));
            }
            None if vmlinux.is_some() => notes.push(
                "vmlinux lacks the patches that the kernel makes to itself, so the trace may be misread near them. \
                 Record with --kcore to get the code as it ran."
                    .into(),
            ),
            None => {}
        }
        let base = AddressSpace::new(kernel.base.iter().cloned());
        let owner = |address| base.module(address).cloned();
        for poke in &mut kernel.pokes {
            poke.old.module = owner(poke.old.range.start);
            poke.new.module = owner(poke.new.range.start);
        }
        Ok(kernel)
    }

    /// Returns which of the pokes may have happened during a span.
    pub fn pokes_within(&self, span: &Range<RecordIndex>) -> Range<usize> {
        let count = |moment| self.pokes.partition_point(|poke| poke.at < moment);
        if self.is_timed { count(span.start)..count(span.end.max(span.start)) } else { 0..self.pokes.len() }
    }

    /// Returns the layers of its code, after the pokes before `within` and before those after it.
    pub fn mappings(&self, within: Range<usize>) -> impl Iterator<Item = Mapping> {
        let undone = self.pokes[within.end..].iter().rev().map(|poke| &poke.old);
        let done = self.pokes[..within.start].iter().map(|poke| &poke.new);
        let unsure = self.pokes[within].iter().flat_map(|poke| [&poke.old, &poke.new]);
        let unsure = unsure.map(|mapping| Mapping { content: Content::Changed, ..mapping.clone() });
        self.base.iter().chain(undone).chain(done).cloned().chain(unsure)
    }
}

/// Returns the symbol whose address the kernel's mapping gives.
///
/// perf puts it in the name: `[kernel.kallsyms]_text`.
fn reference_symbol(mmap: &Mmap) -> Option<&str> {
    mmap.path.to_str()?.strip_prefix(KERNEL)
}

fn missing(range: Range<Address>, name: &str) -> Mapping {
    Mapping { range, content: Content::Missing(name.into()), module: None }
}

/// Parses a line of `/proc/modules`: name, size, users, dependants, state and address.
fn module_line(line: &str) -> Option<Mapping> {
    let [name, size, _, _, _, address, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let start = etmdb_core::parse_number(address).filter(|&start| start != 0)?;
    Some(missing(Address(start)..Address(start.saturating_add(size.parse().ok()?)), &format!("[{name}]")))
}
