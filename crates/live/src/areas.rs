//! Which of a process's memory belongs in a core. The choice is the one that Linux makes by default.

use std::fs;

use etmdb_image::{Area, CoreContents};
use rangemap::RangeSet;

use super::maps::{Backing, Pagemap, Pages, Region};

/// The shortest stretch of untouched memory that is worth a program header of its own.
const WORTH_SKIPPING: u64 = 64 << 10;

/// What `smaps` adds to a line of `maps`. A kernel may be built without it.
#[derive(Default)]
struct Usage {
    /// Kilobytes that no file has.
    private: Option<u64>,
    /// Device memory, which even a read may disturb, or memory that the program has asked to keep out of cores.
    excluded: bool,
}

/// Which areas are to have their contents.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Selection {
    /// The areas that the process can read, and has not asked to keep out of cores.
    Readable,
    /// All areas but those of devices.
    Mapped,
}

/// The memory of a process at one moment.
pub struct Listing {
    /// Its parts, in address order.
    pub areas: Vec<Area>,
    /// The addresses that are marked `MADV_DONTDUMP`, apart from devices.
    pub kept_from_cores: RangeSet<u64>,
}

impl Listing {
    /// Lists the memory of a process, with the contents of the areas that are selected. Any live thread names it.
    pub fn read(pid: u32, selection: Selection) -> Self {
        let mut kept_from_cores = RangeSet::new();
        let excluded: &[&str] = if selection == Selection::Mapped { &["io", "pf"] } else { &["dd", "io", "pf"] };
        let text = fs::read(format!("/proc/{pid}/smaps")).or_else(|_| fs::read(format!("/proc/{pid}/maps")));
        let mut regions: Vec<(Region, Usage)> = Vec::new();
        for line in text.unwrap_or_default().split(|&byte| byte == b'\n') {
            if let Some(region) = Region::parse(line) {
                let is_readable = line.split(|&byte| byte == b' ').nth(1).is_some_and(|mode| mode.starts_with(b"r"));
                regions.push((
                    region,
                    Usage { private: None, excluded: !is_readable && selection == Selection::Readable },
                ));
            } else if let Some((region, usage)) = regions.last_mut() {
                match String::from_utf8_lossy(line).split_whitespace().collect::<Vec<_>>()[..] {
                    ["Anonymous:" | "Swap:" | "Private_Hugetlb:", size, _] => {
                        *usage.private.get_or_insert(0) += size.parse().unwrap_or(1);
                    }
                    ["VmFlags:", ref flags @ ..] => {
                        usage.excluded |= flags.iter().any(|f| excluded.contains(f));
                        let is_device = flags.contains(&"io") || flags.contains(&"pf");
                        if flags.contains(&"dd") && !is_device && !region.range.is_empty() {
                            kept_from_cores.insert(region.range.start.0..region.range.end.0);
                        }
                    }
                    _ => {}
                }
            }
        }
        let pagemap = Pagemap::open(pid);
        let areas = regions.iter().flat_map(|(region, usage)| parts(region, usage, &pagemap)).collect();
        Self { areas, kept_from_cores }
    }
}

/// Divides a region by what a core must keep of it.
fn parts(region: &Region, usage: &Usage, pagemap: &Pagemap) -> Vec<Area> {
    let &Region { writable, executable, shared, .. } = region;
    let area = |range, file, keep| Area { range, writable, executable, shared, file, keep };
    let whole = |file, keep| vec![area(region.range.clone(), file, keep)];
    match &region.backing {
        Backing::Vdso => whole(None, CoreContents::All),
        Backing::File { path, offset, .. } => {
            let name = path.to_string_lossy();
            let is_memory = ["/dev/zero", "/dev/shm/", "/memfd:", "/SYSV"].iter().any(|start| name.starts_with(start));
            let keep = if usage.excluded || path.starts_with("/dev") && !is_memory {
                CoreContents::Nothing
            } else if is_memory || !shared && (writable || usage.private != Some(0)) {
                CoreContents::All
            } else if *offset == 0 {
                CoreContents::Headers
            } else {
                CoreContents::Nothing
            };
            whole(Some((path.clone(), *offset)), keep)
        }
        Backing::Anonymous if usage.excluded => whole(None, CoreContents::Nothing),
        Backing::Anonymous if usage.private == Some(0) => whole(None, CoreContents::Zero),
        Backing::Anonymous => {
            let mut parts = Vec::new();
            let mut done = region.range.start;
            for used in pagemap.runs(region.range.clone(), Pages::Populated, WORTH_SKIPPING) {
                parts.extend([
                    area(done..used.start, None, CoreContents::Zero),
                    area(used.clone(), None, CoreContents::All),
                ]);
                done = used.end;
            }
            parts.push(area(done..region.range.end, None, CoreContents::Zero));
            parts.retain(|part| !part.range.is_empty());
            parts
        }
    }
}
