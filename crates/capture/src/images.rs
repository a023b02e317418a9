//! Finds the files that a trace names, and their debug information, on this machine.
//!
//! A file of another build would decode to plausible nonsense, so one is refused wherever the build ID is known,
//! and otherwise wherever it fails the `file_checks`.

use std::collections::{BTreeSet, HashMap};
use std::env;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use etmdb_core::Address;
use etmdb_image::{Image, Module, hex};

use crate::code_file::CodeFile;
use crate::core_file::Core;
use crate::file_checks::{Agreement, ChosenBy, FileChecker, Mismatch};
use crate::names::VDSO;
use crate::options::{BuildIdMismatch, ElfOption, ElfOptionError, InputOptions};

/// Finds the files that a trace names, and remembers which it has refused or could not check.
pub struct ImageFinder {
    sysroot: Option<PathBuf>,
    given: Vec<(ElfOption, Arc<Image>)>,
    /// The build IDs in the core, which the trace may lack.
    core_build_ids: HashMap<PathBuf, Vec<u8>>,
    core_vdso: Option<Module>,
    checker: FileChecker,
    results: Mutex<SearchResults>,
}

/// A path and a build ID.
type Wanted = (PathBuf, Option<Vec<u8>>);

/// Why a file that was found is not used.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("{0}, so it is not used.")]
    BuildId(BuildIdMismatch),
    #[error("{0} is not used: the trace has no build ID for it, and {1}.")]
    FailedCheck(PathBuf, Mismatch),
}

#[derive(Default)]
struct SearchResults {
    found: HashMap<Wanted, Option<Arc<Image>>>,
    refusals: BTreeSet<String>,
    unchecked: Vec<CodeFile>,
}

impl ImageFinder {
    pub(crate) fn new(
        options: &InputOptions,
        core: Option<&Core>,
        checker: FileChecker,
    ) -> Result<Self, ElfOptionError> {
        Ok(Self {
            sysroot: options.sysroot.clone(),
            given: options
                .elfs
                .iter()
                .map(|elf| Ok((elf.clone(), elf.open()?)))
                .collect::<Result<_, ElfOptionError>>()?,
            core_build_ids: core.map(Core::build_ids).unwrap_or_default(),
            core_vdso: core.and_then(Core::vdso),
            checker,
            results: Mutex::default(),
        })
    }

    fn results(&self) -> MutexGuard<'_, SearchResults> {
        self.results.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns a sentence for each file that has been looked for so far, and of which only another build was found.
    pub fn refusals(&self) -> Vec<String> {
        self.results().refusals.iter().cloned().collect()
    }

    /// Returns the files in use that nothing proves to be the build that ran.
    pub fn unchecked(&self) -> Vec<CodeFile> {
        self.results().unchecked.clone()
    }

    /// Loads the `--elf` files that were given an address.
    pub(crate) fn place(&self, mapped: &BTreeSet<(&Path, Option<&[u8]>)>) -> Vec<Module> {
        let mut modules = Vec::new();
        for (elf, image) in &self.given {
            let Some(address) = elf.load_address else { continue };
            let mut ids = mapped.iter().filter_map(|&(path, id)| self.expected_id(path, id));
            if !ids.any(|id| image.has_build_id(id)) {
                self.results().unchecked.push(CodeFile::of(image));
            }
            modules.push(Module { bias: (address - image.base()).0, image: image.clone() });
        }
        modules
    }

    /// Fails unless each `--elf` file has a place among the files that were mapped.
    pub(crate) fn check_given(&self, mapped: &BTreeSet<(&Path, Option<&[u8]>)>) -> Result<(), ElfOptionError> {
        for (elf, image) in self.given.iter().filter(|(_, image)| !is_kernel(image)) {
            let known = mapped.iter().map(|&(path, id)| (path, self.expected_id(path, id)));
            if known.clone().any(|(path, id)| is_mapped_file(image, path, id)) {
                continue;
            }
            let mut namesakes = known.filter(|(path, _)| path.file_name() == image.path.file_name());
            if let Some((path, Some(id))) = namesakes.next() {
                return Err(ElfOptionError::WrongBuild(BuildIdMismatch::new(image, path, id)));
            } else if elf.load_address.is_none() {
                return Err(ElfOptionError::NotInTrace(elf.path.clone()));
            }
        }
        Ok(())
    }

    fn expected_id<'a>(&'a self, path: &Path, traced: Option<&'a [u8]>) -> Option<&'a [u8]> {
        traced.or(self.core_build_ids.get(path).map(Vec::as_slice))
    }

    /// Returns the file that was mapped from `path` at `address`. It is the same `Arc` each time.
    pub(crate) fn find(&self, path: &Path, build_id: Option<&[u8]>, address: Address) -> Option<Arc<Image>> {
        if let Some(vdso) = &self.core_vdso
            && path == Path::new(VDSO)
            && vdso.range().start == address
        {
            return Some(vdso.image.clone());
        }
        let build_id = self.expected_id(path, build_id);
        let key = (path.to_owned(), build_id.map(<[u8]>::to_vec));
        if let Some(found) = self.results().found.get(&key) {
            return found.clone();
        }
        let given = self
            .given
            .iter()
            .filter(|(elf, image)| elf.load_address.is_none() && is_mapped_file(image, path, build_id));
        let mut places: Vec<_> = given.map(|(_, image)| (image.path.clone(), ChosenBy::User)).collect();
        if let Ok(relative) = path.strip_prefix("/")
            && !path.starts_with("//anon")
        {
            places.extend(self.sysroot.as_ref().map(|root| (root.join(relative), ChosenBy::User)));
            // With a sysroot, this machine's file of the same name must prove itself.
            if self.sysroot.is_none() || build_id.is_some() {
                places.push((path.to_owned(), ChosenBy::Default));
            }
        }
        let found = self.search(path, build_id, places);
        self.results().found.insert(key, found.clone());
        found
    }

    /// Returns the vmlinux that was given, or else one with the kernel's build ID.
    pub(crate) fn kernel(&self, build_id: Option<&[u8]>) -> Result<Option<Arc<Image>>, ElfOptionError> {
        let name = Path::new("vmlinux");
        let given = self.given.iter().find(|(elf, image)| elf.load_address.is_none() && is_kernel(image));
        match (given, build_id) {
            (Some((_, image)), Some(id)) if !image.has_build_id(id) => {
                Err(ElfOptionError::WrongKernel(BuildIdMismatch::new(image, Path::new("the kernel"), id)))
            }
            (Some((_, image)), Some(_)) => Ok(Some(image.clone())),
            (Some((_, image)), None) => {
                self.results().unchecked.push(CodeFile::of(image));
                Ok(Some(image.clone()))
            }
            (None, Some(_)) => {
                let places = self.sysroot.iter().flat_map(|root| [root.join(name), root.join("boot").join(name)]);
                Ok(self.search(name, build_id, places.map(|place| (place, ChosenBy::User)).collect()))
            }
            (None, None) => Ok(None),
        }
    }

    /// Returns the first usable file among `places` and in the caches, under the name `path`.
    fn search(&self, path: &Path, build_id: Option<&[u8]>, mut places: Vec<(PathBuf, ChosenBy)>) -> Option<Arc<Image>> {
        let cached = build_id.iter().flat_map(|id| self.cached(id, &["elf", "vdso", ""], "executable"));
        places.extend(cached.map(|place| (place, ChosenBy::Default)));
        let mut refusal = None;
        for (place, found) in places {
            let Some(image) = Image::open(&place).ok().filter(|image| image.has_code() && image.is_arm()) else {
                continue;
            };
            match self.check(&image, path, build_id, found) {
                Ok(agreement) => {
                    let debug = self.debug_file(&image, path);
                    let image = image.renamed(path.into()).with_debug_file(debug);
                    if agreement == Agreement::Plausible {
                        self.results().unchecked.push(CodeFile::of(&image));
                    }
                    return Some(Arc::new(image));
                }
                Err(reason) => refusal = refusal.or(Some(reason)),
            }
        }
        self.results().refusals.extend(refusal.map(|refusal| refusal.to_string()));
        None
    }

    /// Checks that `image` is the file that was mapped from `path`.
    fn check(
        &self,
        image: &Image,
        path: &Path,
        build_id: Option<&[u8]>,
        found: ChosenBy,
    ) -> Result<Agreement, Refusal> {
        match build_id {
            Some(id) if image.has_build_id(id) => Ok(Agreement::Proven),
            Some(id) => Err(Refusal::BuildId(BuildIdMismatch::new(image, path, id))),
            None => self
                .checker
                .check(image, path, found)
                .map_err(|mismatch| Refusal::FailedCheck(image.path.clone(), mismatch)),
        }
    }

    /// Returns the file that holds what was stripped from `image`, which was at `path` on the traced machine.
    pub(crate) fn debug_file(&self, image: &Image, path: &Path) -> Option<Image> {
        if image.has_debug_info() {
            return None;
        }
        let roots =
            || self.sysroot.iter().map(PathBuf::as_path).chain([Path::new("/")]).map(|r| r.join("usr/lib/debug"));
        let (id, link) = (image.headers.build_id.as_deref(), image.debug_link());
        let mut places: Vec<PathBuf> = self.given.iter().map(|(_, image)| image.path.clone()).collect();
        if let Some(id @ [first, rest @ ..]) = id {
            places.extend(roots().map(|root| root.join(format!(".build-id/{first:02x}/{}.debug", hex(rest)))));
            places.extend(self.cached(id, &["debug", "elf"], "debuginfo"));
        }
        if let Some((name, _)) = &link {
            let below_root = path.strip_prefix("/").unwrap_or(path);
            places.push(image.path.with_file_name(name));
            places.push(image.path.with_file_name(".debug").join(name));
            places.extend(roots().map(|root| root.join(below_root).with_file_name(name)));
        }
        let belongs = |debug: &Image| match id {
            Some(id) => debug.has_build_id(id),
            None => link.as_ref().is_some_and(|(_, checksum)| crc32fast::hash(&debug.bytes) == *checksum),
        };
        places.iter().filter_map(|place| Image::open(place).ok()).find(|debug| debug.has_debug_info() && belongs(debug))
    }

    /// Returns where perf's build-ID cache and a debuginfod client's would keep a file.
    fn cached(&self, id: &[u8], perf_names: &[&str], debuginfod_name: &str) -> Vec<PathBuf> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let in_home = |name| env::home_dir().map(|home| home.join(name));
        let perf = [variable("PERF_BUILDID_DIR"), in_home(".debug"), self.sysroot.as_ref().map(|r| r.join(".debug"))];
        let debuginfod = [
            variable("DEBUGINFOD_CACHE_PATH"),
            variable("XDG_CACHE_HOME").or(in_home(".cache")).map(|cache| cache.join("debuginfod_client")),
            in_home(".debuginfod_client_cache"),
        ];
        // Older recorders pad an ID to 20 bytes.
        let is_padded = |&length: &usize| id.get(length..).is_some_and(|rest| rest.iter().all(|&byte| byte == 0));
        let lengths: BTreeSet<usize> = [8, 16, id.len()].into_iter().filter(is_padded).filter(|&n| n > 0).collect();
        let mut places = Vec::new();
        for text in lengths.into_iter().map(|length| hex(&id[..length])) {
            for entry in perf.iter().flatten().map(|cache| cache.join(".build-id").join(&text[..2]).join(&text[2..])) {
                places.extend(
                    perf_names.iter().map(|name| if name.is_empty() { entry.clone() } else { entry.join(name) }),
                );
            }
            places.extend(debuginfod.iter().flatten().map(|cache| cache.join(&text).join(debuginfod_name)));
        }
        places
    }
}

/// Whether an image is a kernel. Linux is linked in the top half of the address space.
fn is_kernel(image: &Image) -> bool {
    image.headers.segments.iter().any(|segment| segment.executable && segment.address >> 63 == 1)
}

/// Whether `image` is the file that was mapped: by build ID, or by name if the trace has none.
fn is_mapped_file(image: &Image, path: &Path, build_id: Option<&[u8]>) -> bool {
    build_id.map_or(path.file_name() == image.path.file_name(), |id| image.has_build_id(id))
}
