//! Finds the files that a trace names, and their debug information, on this machine.
//!
//! A file of another build would decode to plausible nonsense, so one is refused wherever the build ID is known,
//! and otherwise wherever the `clues` speak against it.

use std::collections::{BTreeSet, HashMap};
use std::env;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::bail;
use etmdb_core::Address;
use etmdb_image::{Image, Module, hex};

use super::clues::{Agreement, Clues, Found};
use super::{CodeFile, Core, ElfOption, InputOptions};

/// perf's names for two images that have no file.
pub const KERNEL: &str = "[kernel.kallsyms]";
pub const VDSO: &str = "[vdso]";
/// Ours for executable memory with nothing behind it.
pub const ANONYMOUS: &str = "[anonymous memory]";

pub struct Images {
    sysroot: Option<PathBuf>,
    given: Vec<(ElfOption, Arc<Image>)>,
    /// What the core knows and the trace may not.
    core_build_ids: HashMap<PathBuf, Vec<u8>>,
    core_vdso: Option<Module>,
    clues: Clues,
    state: Mutex<State>,
}

/// A path and a build ID.
type Wanted = (PathBuf, Option<Vec<u8>>);

#[derive(Default)]
struct State {
    found: HashMap<Wanted, Option<Arc<Image>>>,
    refusals: BTreeSet<String>,
    unchecked: Vec<CodeFile>,
}

impl Images {
    pub fn new(options: &InputOptions, core: Option<&Core>, clues: Clues) -> anyhow::Result<Self> {
        Ok(Self {
            sysroot: options.sysroot.clone(),
            given: options.elfs.iter().map(|elf| Ok((elf.clone(), elf.open()?))).collect::<anyhow::Result<_>>()?,
            core_build_ids: core.map(Core::build_ids).unwrap_or_default(),
            core_vdso: core.and_then(Core::vdso),
            clues,
            state: Mutex::default(),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A sentence for each file that has been looked for so far, and of which only another build was found.
    pub fn refusals(&self) -> Vec<String> {
        self.state().refusals.iter().cloned().collect()
    }

    /// The files in use that nothing proves to be the build that ran.
    pub fn unchecked(&self) -> Vec<CodeFile> {
        self.state().unchecked.clone()
    }

    /// Loads the `--elf` files that were given an address.
    pub fn place(&self, mapped: &BTreeSet<(&Path, Option<&[u8]>)>) -> Vec<Module> {
        let mut modules = Vec::new();
        for (elf, image) in &self.given {
            let Some(address) = elf.load_address else { continue };
            let mut ids = mapped.iter().filter_map(|&(path, id)| self.expected_id(path, id));
            if !ids.any(|id| image.has_build_id(id)) {
                self.state().unchecked.push(CodeFile::of(image));
            }
            modules.push(Module { bias: (address - image.base()).0, image: image.clone() });
        }
        modules
    }

    /// Fails unless each `--elf` file has a place among the files that were mapped.
    pub fn check_given(&self, mapped: &BTreeSet<(&Path, Option<&[u8]>)>) -> anyhow::Result<()> {
        for (elf, image) in self.given.iter().filter(|(_, image)| !is_kernel(image)) {
            let known = mapped.iter().map(|&(path, id)| (path, self.expected_id(path, id)));
            if known.clone().any(|(path, id)| stands_for(image, path, id)) {
                continue;
            }
            let mut namesakes = known.filter(|(path, _)| path.file_name() == image.path.file_name());
            if let Some((path, Some(id))) = namesakes.next() {
                bail!("{}. Give --elf the build that ran.", difference(image, path, id));
            } else if elf.load_address.is_none() {
                bail!(
                    "no file in the trace has the name or the build ID of {0}. To place it, use --elf {0}@ADDRESS.",
                    elf.path.display()
                );
            }
        }
        Ok(())
    }

    fn expected_id<'a>(&'a self, path: &Path, traced: Option<&'a [u8]>) -> Option<&'a [u8]> {
        traced.or(self.core_build_ids.get(path).map(Vec::as_slice))
    }

    /// The file that was mapped from `path` at `address`. It is the same `Arc` each time.
    pub fn find(&self, path: &Path, build_id: Option<&[u8]>, address: Address) -> Option<Arc<Image>> {
        match &self.core_vdso {
            Some(vdso) if path == Path::new(VDSO) && vdso.range().start == address => return Some(vdso.image.clone()),
            _ => {}
        }
        let build_id = self.expected_id(path, build_id);
        let key = (path.to_owned(), build_id.map(<[u8]>::to_vec));
        if let Some(found) = self.state().found.get(&key) {
            return found.clone();
        }
        let given =
            self.given.iter().filter(|(elf, image)| elf.load_address.is_none() && stands_for(image, path, build_id));
        let mut places: Vec<_> = given.map(|(_, image)| (image.path.clone(), Found::ByUser)).collect();
        if let Some(relative) = path.strip_prefix("/").ok().filter(|_| !path.starts_with("//anon")) {
            places.extend(self.sysroot.as_ref().map(|root| (root.join(relative), Found::ByUser)));
            // With a sysroot, this machine's file of the same name must prove itself.
            if self.sysroot.is_none() || build_id.is_some() {
                places.push((path.to_owned(), Found::ByDefault));
            }
        }
        let found = self.search(path, build_id, places);
        self.state().found.insert(key, found.clone());
        found
    }

    pub fn kernel(&self, build_id: Option<&[u8]>) -> anyhow::Result<Option<Arc<Image>>> {
        let name = Path::new("vmlinux");
        let given = self.given.iter().find(|(elf, image)| elf.load_address.is_none() && is_kernel(image));
        match (given, build_id) {
            (Some((_, image)), Some(id)) if !image.has_build_id(id) => {
                bail!("{}. Give --vmlinux the build that ran.", difference(image, Path::new("the kernel"), id))
            }
            (Some((_, image)), Some(_)) => Ok(Some(image.clone())),
            (Some((_, image)), None) => {
                self.state().unchecked.push(CodeFile::of(image));
                Ok(Some(image.clone()))
            }
            (None, Some(_)) => {
                let places = self.sysroot.iter().flat_map(|root| [root.join(name), root.join("boot").join(name)]);
                Ok(self.search(name, build_id, places.map(|place| (place, Found::ByUser)).collect()))
            }
            (None, None) => Ok(None),
        }
    }

    /// The first usable file among `places` and in the caches, under the name `path`.
    fn search(&self, path: &Path, build_id: Option<&[u8]>, mut places: Vec<(PathBuf, Found)>) -> Option<Arc<Image>> {
        let cached = build_id.iter().flat_map(|id| self.cached(id, &["elf", "vdso", ""], "executable"));
        places.extend(cached.map(|place| (place, Found::ByDefault)));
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
                        self.state().unchecked.push(CodeFile::of(&image));
                    }
                    return Some(Arc::new(image));
                }
                Err(reason) => refusal = refusal.or(Some(reason)),
            }
        }
        self.state().refusals.extend(refusal);
        None
    }

    /// Whether `image` is the file that was mapped from `path`. An error is the sentence that says why not.
    fn check(&self, image: &Image, path: &Path, build_id: Option<&[u8]>, found: Found) -> Result<Agreement, String> {
        match build_id {
            Some(id) if image.has_build_id(id) => Ok(Agreement::Proven),
            Some(id) => Err(format!("{}, so it is not used.", difference(image, path, id))),
            None => self.clues.check(image, path, found).map_err(|mismatch| {
                format!("{} is not used: the trace has no build ID for it, and {mismatch}.", image.path.display())
            }),
        }
    }

    /// The file that holds what was stripped from `image`, which was at `path` on the traced machine.
    pub fn debug_file(&self, image: &Image, path: &Path) -> Option<Image> {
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

    /// Where perf's build-ID cache and a debuginfod client's would keep a file.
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

/// Linux is linked in the top half of the address space.
fn is_kernel(image: &Image) -> bool {
    image.headers.segments.iter().any(|segment| segment.executable && segment.address >> 63 == 1)
}

/// Whether `image` is the file that was mapped: by build ID, or by name if the trace has none.
fn stands_for(image: &Image, path: &Path, build_id: Option<&[u8]>) -> bool {
    build_id.map_or(path.file_name() == image.path.file_name(), |id| image.has_build_id(id))
}

fn difference(image: &Image, path: &Path, id: &[u8]) -> String {
    let own = image.headers.build_id.as_deref().map_or("no build ID".into(), |id| format!("build ID {}", hex(id)));
    format!("{} has {own}, but {} had {} when it was traced", image.path.display(), path.display(), hex(id))
}
