//! What can be checked of a file for which the trace has no build ID.

use std::collections::{BTreeSet, HashMap};
use std::fs::Metadata;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use etmdb_image::{Image, LoadSegment, apk};

use crate::core_file::{Core, FilePart, differences};

const PAGE_SIZES: [u64; 3] = [4 << 10, 16 << 10, 64 << 10];

/// A file as the traced machine's kernel numbered it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Inode {
    pub device: u64,
    pub number: u64,
}

/// Who chose a candidate file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChosenBy {
    /// The user pointed to it, with `--elf` or `--sysroot`.
    User,
    /// It was at the path that the trace names, or in a cache.
    Default,
}

/// Why a file is not the one that was traced.
#[derive(Debug, thiserror::Error)]
pub enum Mismatch {
    #[error("it differs from the core at file offset {0:#x}")]
    CoreBytes(usize),
    #[error("its code has another size than the mapping that was traced")]
    MappingSize,
    #[error("it has inode {own}, and the traced file had {traced}")]
    Inode { own: u64, traced: u64 },
    #[error("it is newer than the trace")]
    Newer,
    #[error("nothing shows that it is older than the trace")]
    UnknownAge,
}

/// How far a file that passes every check can be trusted.
#[derive(PartialEq, Eq)]
pub enum Agreement {
    /// The core has all of its code and constants.
    Proven,
    /// Nothing speaks against it.
    Plausible,
}

/// What the trace and the core show of one file.
#[derive(Default)]
struct TracedFile {
    /// The file offsets of its executable mappings, as starts and ends.
    mapped: BTreeSet<(u64, u64)>,
    inodes: BTreeSet<Inode>,
    in_core: Vec<FilePart>,
}

/// Checks files that have no build ID against what else is known of the traced ones.
#[derive(Default)]
pub struct FileChecker {
    files: HashMap<PathBuf, TracedFile>,
    /// The time when the trace's file was last written. A pipe has no such time.
    written: Option<SystemTime>,
}

impl FileChecker {
    pub fn new(written: Option<SystemTime>, core: Option<&Core>) -> Self {
        let mut checker = Self { written, ..Self::default() };
        for (path, part) in core.into_iter().flat_map(Core::file_parts) {
            checker.files.entry(path.into()).or_default().in_core.push(part);
        }
        checker
    }

    pub fn add_mapping(&mut self, path: &Path, offsets: Range<u64>, inode: Option<Inode>) {
        let file = self.files.entry(path.into()).or_default();
        file.mapped.insert((offsets.start, offsets.end));
        file.inodes.extend(inode);
    }

    /// Checks `image`, which is still under its name on this machine, against what is known of `traced`.
    pub fn check(&self, image: &Image, traced: &Path, found: ChosenBy) -> Result<Agreement, Mismatch> {
        let Some(file) = self.files.get(traced) else { return Ok(Agreement::Plausible) };
        if file.compare_with_core(image)? == Agreement::Proven {
            return Ok(Agreement::Proven);
        }
        if !file.could_be_mappings_of(image) {
            return Err(Mismatch::MappingSize);
        }
        let metadata =
            apk::archive_of(&image.path).unwrap_or(&image.path).metadata().map_err(|_| Mismatch::UnknownAge)?;
        // A copy has an inode of its own. Only the file at the traced path, on the traced device, must be the same.
        let is_in_place = image.path.canonicalize().is_ok_and(|path| path == traced)
            && file.inodes.iter().any(|inode| inode.device == metadata.dev());
        if found == ChosenBy::Default {
            self.check_age(file, &metadata)?;
        }
        if found == ChosenBy::Default || is_in_place {
            file.check_inode(&metadata)?;
        }
        Ok(Agreement::Plausible)
    }

    fn check_age(&self, file: &TracedFile, metadata: &Metadata) -> Result<(), Mismatch> {
        match self.written.zip(metadata.modified().ok()) {
            Some((written, modified)) if modified > written => Err(Mismatch::Newer),
            None if file.inodes.is_empty() => Err(Mismatch::UnknownAge),
            _ => Ok(()),
        }
    }
}

impl TracedFile {
    /// Compares an image with the parts of its file that the core holds.
    ///
    /// Only segments that are never writable count, because the loader relocates the others. The program may still have
    /// changed its own constants, so a difference there only keeps the file from being proven.
    fn compare_with_core(&self, image: &Image) -> Result<Agreement, Mismatch> {
        let (ignored, constants) = (section_table_fields(image), image.constants());
        let mut agreement = Agreement::Proven;
        for segment in image.headers.segments.iter().filter(|segment| segment.executable || !segment.writable) {
            let mut unseen = rangemap::RangeSet::new();
            if !segment.file_range.is_empty() {
                unseen.insert(segment.file_range.clone());
            }
            let comparable = if segment.writable { &[] } else { &self.in_core[..] };
            for FilePart { offset, bytes, is_whole } in comparable {
                let start = usize::try_from(*offset).unwrap_or(usize::MAX);
                let common =
                    start.max(segment.file_range.start)..start.saturating_add(bytes.len()).min(segment.file_range.end);
                if common.is_empty() {
                    continue;
                }
                let different = differences(&image.bytes[common.clone()], &bytes[common.start - start..]);
                for at in different.map(|index| common.start + index) {
                    if *is_whole && constants.iter().any(|section| section.contains(&(at as u64))) {
                        agreement = Agreement::Plausible;
                    } else if !ignored.iter().any(|field| field.contains(&at)) {
                        return Err(Mismatch::CoreBytes(at));
                    }
                }
                unseen.remove(common);
            }
            if !unseen.is_empty() {
                agreement = Agreement::Plausible;
            }
        }
        Ok(agreement)
    }

    /// Whether the traced mappings have sizes that loading `image` could give.
    ///
    /// `mprotect` cuts a mapping into pieces, so it is enough that one of them ends where a loader would end it.
    fn could_be_mappings_of(&self, image: &Image) -> bool {
        let is_paged = |&&(start, end): &&(u64, u64), page| start.is_multiple_of(page) && end.is_multiple_of(page);
        let mut by_loader = self.mapped.iter().filter(|offsets| is_paged(offsets, PAGE_SIZES[0])).peekable();
        let fits = |offsets: &(u64, u64)| {
            let mut pages = PAGE_SIZES.into_iter().filter(|&page| is_paged(&offsets, page));
            pages.any(|page| mapping_ends(&image.headers.segments, page).any(|end| end == offsets.1))
        };
        by_loader.peek().is_none() || by_loader.any(fits)
    }

    /// Fails if the trace gives the file another inode.
    ///
    /// Devices are not compared, because on btrfs and overlayfs `stat` gives another number than perf does.
    fn check_inode(&self, metadata: &Metadata) -> Result<(), Mismatch> {
        match self.inodes.iter().find(|inode| inode.number != metadata.ino()) {
            Some(traced) => Err(Mismatch::Inode { own: metadata.ino(), traced: traced.number }),
            None => Ok(()),
        }
    }
}

/// Returns the file offsets at which an executable mapping of these segments can end.
///
/// That is the end of the code; or of the whole image, which loaders map first and then cover with the other segments;
/// or the start of the next segment, where that covering leaves it.
fn mapping_ends(segments: &[LoadSegment], page: u64) -> impl Iterator<Item = u64> {
    let end_of = move |segment: &LoadSegment| segment.address.wrapping_add(segment.memory_size).wrapping_add(page - 1);
    let code = segments.iter().enumerate().filter(|(_, segment)| segment.executable);
    code.flat_map(move |(index, segment)| {
        let ends = [Some(end_of(segment)), segments.last().map(end_of), segments.get(index + 1).map(|s| s.address)];
        let shift = segment.address.wrapping_sub(segment.file_range.start as u64);
        ends.into_iter().flatten().map(move |end| (end & !(page - 1)).wrapping_sub(shift))
    })
}

/// Returns where the ELF header describes the section table, which `strip` changes and no program uses.
fn section_table_fields(image: &Image) -> [Range<usize>; 2] {
    match image.headers.architecture {
        object::Architecture::Arm => [0x20..0x24, 0x2e..0x34],
        _ => [0x28..0x30, 0x3a..0x40],
    }
}
