//! A process's code, as versions of an address space.
//!
//! Code can only be read while the process is stopped. What ran in between is known where every witness agrees: the
//! stop before, the mappings made on the way, and the stop after.

use std::collections::{BTreeMap, HashMap};
use std::fs::Metadata;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use etmdb_core::{Address, ThreadId};
use etmdb_image::{AddressSpace, Content, Image, Mapping, Module, apk, map_file};

use super::maps::{Backing, Pagemap, Pages, Region, page_size, pages};

/// Fills the start of a buffer from the process, with its own bytes under breakpoints, and returns how many it read.
pub type MemoryReader<'a> = &'a mut dyn FnMut(Address, &mut [u8]) -> usize;

/// The code at one stop.
struct CodeAtStop {
    regions: Vec<Region>,
    /// What the regions hold if nothing has written to them.
    pristine: Arc<AddressSpace>,
    /// The pages that differ from that, or that have no file.
    copies: BTreeMap<Address, Bytes>,
    space: Arc<AddressSpace>,
}

/// Tells a file from another that has taken over its inode: the inode, the size and the time of change.
type FileStamp = (u64, u64, i64, i64);

/// Follows the code of a process on a board from stop to stop.
pub struct Code {
    /// The thread through which `/proc` is read.
    pid: u32,
    /// The files that have been opened. One that is not a usable ELF file has `None`.
    images: HashMap<FileStamp, Option<Arc<Image>>>,
    /// The libraries in each APK, by their offsets.
    packaged: HashMap<FileStamp, Vec<(u64, Arc<Image>)>>,
    vdso: Option<Arc<Image>>,
    last: CodeAtStop,
    /// What has been mapped since the last stop, each with its ELF file if it has one.
    events: Vec<(Region, Option<Module>)>,
    events_lost: bool,
}

impl Code {
    /// Starts to follow a process. No code is known until the first [`Self::refresh`].
    pub fn new(pid: u32) -> Self {
        let empty = AddressSpace::new([]);
        let last = CodeAtStop { regions: Vec::new(), pristine: empty.clone(), copies: BTreeMap::new(), space: empty };
        Self {
            pid,
            images: HashMap::new(),
            packaged: HashMap::new(),
            vdso: None,
            last,
            events: Vec::new(),
            events_lost: false,
        }
    }

    /// Names a thread through which `/proc` shows the process. The main one will not do once it has exited.
    pub fn read_proc_through(&mut self, thread: u32) {
        self.pid = thread;
    }

    /// Returns the code at the last look. The same space is returned until the code changes.
    pub fn now(&self) -> Arc<AddressSpace> {
        self.last.space.clone()
    }

    /// Looks again when nothing traced has run since the last look: at the start, or after a write by the debugger.
    /// `regions` are the executable ones, in address order.
    pub fn refresh(&mut self, regions: &[Region], read: MemoryReader<'_>) {
        self.last = self.snapshot(regions, read);
        self.events.clear();
        self.events_lost = false;
    }

    /// Notes that the running process has mapped `region`, or made it executable. The sooner the better, since its
    /// file may not last.
    pub fn mapped(&mut self, region: Region) {
        let module = self.module(&region, &[]);
        let module = if is_volatile(&region) { None } else { module };
        // A loop may map the same thing without end, and a third time says nothing that the second did not.
        let same = |(old, old_module): &&(Region, Option<Module>)| *old == region && *old_module == module;
        if self.events.iter().filter(same).count() < 2 {
            self.events.push((region, module));
        }
    }

    /// Notes that some calls of [`Self::mapped`] were missed.
    pub fn mappings_lost(&mut self) {
        self.events_lost = true;
    }

    /// Looks again after a run, and returns the code to decode that run with. After an exit there are no `regions`.
    pub fn end_run(&mut self, regions: &[Region], read: MemoryReader<'_>) -> Arc<AddressSpace> {
        let stop = self.snapshot(regions, read);
        let start = std::mem::replace(&mut self.last, stop);
        let events = std::mem::take(&mut self.events);
        let lost = std::mem::take(&mut self.events_lost);
        let stop = &self.last;
        if events.is_empty() && Arc::ptr_eq(&start.space, &stop.space) {
            return start.space;
        }

        let mut witnesses = start.space.mappings().to_vec();
        witnesses.extend(events.iter().flat_map(|(_, module)| module).flat_map(Module::mappings));
        // A file that is new was mapped as it is on disk, whatever has been written over it since.
        let is_new = |mapping: &&Mapping| mapping.module.as_ref().is_some_and(|m| !start.space.modules().contains(m));
        witnesses.extend(stop.pristine.mappings().iter().filter(is_new).cloned());
        witnesses.extend(stop.space.mappings().iter().cloned());

        let mut changed = disagreements(&witnesses);
        for (one, other) in [(&start, stop), (stop, &start)] {
            // Only a look at both ends says anything about memory that can change with no event.
            let unwatched =
                one.regions.iter().filter(|region| lost && region.backing != Backing::Vdso || is_volatile(region));
            changed.extend(unwatched.flat_map(|region| uncovered(region.range.clone(), &other.regions)));
        }
        for (index, (region, module)) in events.iter().enumerate() {
            if is_volatile(region) {
                changed.push(region.range.clone());
            } else if module.is_none() && region.backing != Backing::Vdso {
                // The stop shows what this held, unless it is gone or something else was here first.
                let earlier = start.regions.iter().chain(events[..index].iter().map(|(region, _)| region));
                changed.extend(earlier.filter_map(|other| overlap(&region.range, &other.range)));
                let content = unreadable(region);
                let gone = uncovered(region.range.clone(), &stop.regions).into_iter();
                witnesses.splice(..0, gone.map(|range| Mapping { range, content: content.clone(), module: None }));
            }
        }
        let changed = changed.into_iter().map(|range| Mapping { range, content: Content::Changed, module: None });
        AddressSpace::new(witnesses.into_iter().chain(changed))
    }

    /// Returns the code of another process, which is known only by its files. `regions` are all that process `pid` had
    /// executable at any time in a run.
    pub fn of_another(&mut self, pid: u32, regions: &[Region]) -> Arc<AddressSpace> {
        let own = std::mem::replace(&mut self.pid, pid);
        let mut modules = Vec::new();
        let mut unknown = Vec::new();
        for region in regions {
            // The kernel has one vDSO for 32-bit programs, and another for the rest.
            let is_below_4_gib = region.range.start.0 >> 32 == 0;
            let fits = |module: &Module| {
                region.backing != Backing::Vdso
                    || is_below_4_gib == (module.image.headers.architecture == object::Architecture::Arm)
            };
            match self.module(region, &modules).filter(fits) {
                _ if is_copied(region) => unknown.push((region.range.clone(), Content::Changed)),
                Some(module) if modules.contains(&module) => {}
                Some(module) => modules.push(module),
                None => unknown.push((region.range.clone(), unreadable(region))),
            }
        }
        self.pid = own;
        let mapping = |(range, content)| Mapping { range, content, module: None };
        let layers: Vec<_> =
            modules.iter().flat_map(Module::mappings).chain(unknown.into_iter().map(mapping)).collect();
        let changed = disagreements(&layers).into_iter().map(|range| mapping((range, Content::Changed)));
        AddressSpace::new(layers.iter().cloned().chain(changed))
    }

    /// Reads the code as it is now.
    fn snapshot(&mut self, regions: &[Region], read: MemoryReader<'_>) -> CodeAtStop {
        let same_regions = regions == self.last.regions && self.events.is_empty();
        let pristine = if same_regions { self.last.pristine.clone() } else { self.pristine(regions, read) };

        let pagemap = Pagemap::open(self.pid);
        let known = pristine.mappings().iter().filter(|mapping| matches!(mapping.content, Content::Bytes(_)));
        let mut suspects: Vec<_> = known.flat_map(|m| pagemap.select(m.range.clone(), Pages::Private)).collect();
        for region in regions.iter().filter(|region| is_copied(region)) {
            match region.backing {
                Backing::File { .. } if !region.shared => suspects.extend(pages(region.range.clone())),
                // A JIT reserves far more than it uses, and reading the rest could allocate it.
                _ => suspects.extend(pagemap.select(region.range.clone(), Pages::Populated)),
            }
        }
        let mut copies = BTreeMap::new();
        for page in suspects {
            let Some(bytes) = copy(page.clone(), read) else { continue };
            if !pristine.bytes_at(page.start).starts_with(&bytes) {
                let old = self.last.copies.get(&page.start).filter(|old| **old == bytes);
                copies.insert(page.start, old.cloned().unwrap_or(bytes));
            }
        }

        let space = if Arc::ptr_eq(&pristine, &self.last.pristine) && copies == self.last.copies {
            self.last.space.clone()
        } else {
            let overlay = copies.iter().map(|(&start, bytes)| Mapping {
                module: pristine.module(start).cloned(),
                ..Mapping::of_bytes(start, bytes.clone())
            });
            AddressSpace::new(pristine.mappings().iter().cloned().chain(overlay))
        };
        CodeAtStop { regions: regions.to_vec(), pristine, copies, space }
    }

    /// Returns what `regions` hold if nothing has written to them.
    fn pristine(&mut self, regions: &[Region], read: MemoryReader<'_>) -> Arc<AddressSpace> {
        let mut modules: Vec<Module> = Vec::new();
        let mut others = Vec::new();
        for region in regions {
            if region.backing == Backing::Vdso && self.vdso.is_none() {
                // The kernel patches it at boot, so no file has these bytes.
                let image = copy(region.range.clone(), read).map(|bytes| Image::parse("[vdso]".into(), bytes));
                self.vdso = image.and_then(Result::ok).map(Arc::new);
            }
            // A mapping that has stayed keeps its file, even if the name has since gone to another.
            let stayed = self.last.regions.contains(region)
                && !self.events.iter().any(|(event, _)| overlap(&event.range, &region.range).is_some());
            let mut old = self.last.pristine.mappings().iter().filter(|m| overlap(&m.range, &region.range).is_some());
            let kept = if stayed { old.find_map(|mapping| mapping.module.clone()) } else { None };
            let module = kept.or_else(|| self.module(region, &modules));
            if let Some(module) = &module
                && !modules.contains(module)
            {
                modules.push(module.clone());
            }

            let content = match &module {
                _ if is_copied(region) => Content::Changed,
                Some(_) => continue,
                None => copy(region.range.clone(), read).map_or_else(|| unreadable(region), Content::Bytes),
            };
            others.push(Mapping { range: region.range.clone(), content, module });
        }
        AddressSpace::new(modules.iter().flat_map(Module::mappings).chain(others))
    }

    /// Returns the ELF file that `region` is a part of. `known` holds those at lower addresses.
    fn module(&mut self, region: &Region, known: &[Module]) -> Option<Module> {
        let (image, offset) = match &region.backing {
            Backing::File { path, inode, offset } if !region.shared => self.open(region, path, *inode, *offset)?,
            Backing::Vdso => (self.vdso.clone()?, 0),
            _ => return None,
        };
        // Data that was made executable can share a page of the file with code, and would suggest a false bias.
        let mut loaded = known.iter().chain(self.last.space.modules()).filter(|m| Arc::ptr_eq(&m.image, &image));
        let owner = loaded.find(|module| {
            image.headers.segments.iter().any(|segment| {
                let (first, end) = (segment.file_range.start as u64, segment.file_range.end as u64);
                (first - first % page_size()..end).contains(&offset)
                    && Address(segment.address) + module.bias - first + offset == region.range.start
            })
        });
        owner.cloned().or_else(|| Some(Module { bias: image.bias_for(region.range.start, offset)?, image }))
    }

    /// Returns the ELF file that is at an offset in a mapped file, and the offset within that.
    fn open(&mut self, region: &Region, path: &Path, inode: u64, offset: u64) -> Option<(Arc<Image>, u64)> {
        let process = PathBuf::from(format!("/proc/{}", self.pid));
        let names = [
            process.join("root").join(path.strip_prefix("/").ok()?),
            // These two reach a deleted file, the first only for a privileged user.
            process.join(format!("map_files/{:x}-{:x}", region.range.start.0, region.range.end.0)),
            process.join("exe"),
            // This is all that is left after an exit.
            path.to_owned(),
        ];
        // Devices are not compared, because on overlayfs and btrfs `stat` and `maps` disagree about them.
        let (name, file) = names.iter().find_map(|n| Some((n, n.metadata().ok().filter(|f| f.ino() == inode)?)))?;
        if path.extension().is_none_or(|extension| extension != "apk") {
            return Some((self.parse(path, name, &file)?, offset));
        }
        let libraries = self.packaged.entry(stamp(&file)).or_insert_with(|| {
            let bytes = map_file(name).unwrap_or_default();
            let parse = |library: apk::Library| {
                Some((
                    library.range.start as u64,
                    Arc::new(Image::parse(library.path, bytes.slice(library.range)).ok()?),
                ))
            };
            apk::libraries(path, &bytes).into_iter().filter_map(parse).collect()
        });
        libraries.iter().find_map(|(start, image)| {
            let within = offset.checked_sub(*start).filter(|&within| within < image.bytes.len() as u64)?;
            Some((image.clone(), within))
        })
    }

    /// Returns the ELF file that a thread has open, which is the same that a mapping of it will have.
    pub fn open_descriptor(&mut self, thread: ThreadId, descriptor: u32) -> Option<Arc<Image>> {
        let name = PathBuf::from(format!("/proc/{thread}/fd/{descriptor}"));
        let (path, file) = (name.read_link().ok()?, name.metadata().ok()?);
        // The link of a deleted file is not its path.
        if file.nlink() > 0 { self.parse(&path, &name, &file) } else { None }
    }

    /// Returns the ELF file that the process knows as `path`, and to which `name` leads now.
    fn parse(&mut self, path: &Path, name: &Path, file: &Metadata) -> Option<Arc<Image>> {
        let parse = || Image::parse(path.to_owned(), map_file(name).ok()?).ok().map(Arc::new);
        self.images.entry(stamp(file)).or_insert_with(parse).clone()
    }
}

fn stamp(file: &Metadata) -> FileStamp {
    (file.ino(), file.len(), file.mtime(), file.mtime_nsec())
}

/// Whether a region's bytes can change with no system call.
fn is_volatile(region: &Region) -> bool {
    region.writable || region.shared
}

/// Whether a region's bytes must be copied from the process at each stop, because no file can be trusted for them.
fn is_copied(region: &Region) -> bool {
    is_volatile(region) || region.backing == Backing::Anonymous
}

fn unreadable(region: &Region) -> Content {
    match &region.backing {
        Backing::File { path, .. } => Content::Missing(path.to_string_lossy().into()),
        Backing::Vdso => Content::Missing("[vdso]".into()),
        Backing::Anonymous => Content::Changed,
    }
}

fn copy(range: Range<Address>, read: MemoryReader<'_>) -> Option<Bytes> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    (read(range.start, &mut bytes) == bytes.len()).then(|| bytes.into())
}

fn overlap(a: &Range<Address>, b: &Range<Address>) -> Option<Range<Address>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|range| !range.is_empty())
}

/// Returns the parts of `range` that lie in none of `regions`, which are in address order.
fn uncovered(mut range: Range<Address>, regions: &[Region]) -> Vec<Range<Address>> {
    let mut parts = Vec::new();
    for region in regions {
        if let Some(covered) = overlap(&range, &region.range) {
            parts.push(range.start..covered.start);
            range.start = covered.end;
        }
    }
    parts.into_iter().chain([range]).filter(|part| !part.is_empty()).collect()
}

/// Returns the ranges for which two of the mappings give different code.
fn disagreements(witnesses: &[Mapping]) -> Vec<Range<Address>> {
    let mut sorted: Vec<_> = witnesses.iter().collect();
    sorted.sort_by_key(|mapping| mapping.range.start);
    let mut found = Vec::new();
    for (index, a) in sorted.iter().enumerate() {
        for b in sorted[index + 1..].iter().take_while(|b| b.range.start < a.range.end) {
            let Some(both) = overlap(&a.range, &b.range) else { continue };
            match (&a.content, &b.content) {
                (Content::Bytes(x), Content::Bytes(y)) if a.module == b.module => {
                    let within = |mapping: &Mapping, page: &Range<Address>| {
                        (page.start - mapping.range.start) as usize..(page.end - mapping.range.start) as usize
                    };
                    found.extend(pages(both).filter(|page| {
                        let (x, y) = (&x[within(a, page)], &y[within(b, page)]);
                        !std::ptr::eq(x, y) && x != y
                    }));
                }
                (Content::Missing(x), Content::Missing(y)) if x == y => {}
                _ => found.push(both),
            }
        }
    }
    found
}

#[cfg(test)]
mod tests;
