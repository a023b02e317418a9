//! The program to emulate, and the sysroot that holds its loader and libraries.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use etmdb_core::Address;
use etmdb_image::auxv::{AT_BASE, AT_ENTRY, AT_SYSINFO_EHDR, Auxv};
use etmdb_image::{Image, Module};
use nix::unistd::{AccessFlags, access};
use object::Architecture;

use super::start_error::EmulatorStartError;
use super::target::{self, Target};

/// A program that can be emulated, with the sysroot and the loader that it will get.
pub struct Program {
    pub image: Arc<Image>,
    pub target: &'static Target,
    pub sysroot: PathBuf,
    loader: Option<Arc<Image>>,
}

impl Program {
    /// Finds the program, and a sysroot that has its loader. `sysroot` is the user's choice, if any.
    pub fn find(name: &OsStr, sysroot: Option<&Path>) -> Result<Self, EmulatorStartError> {
        let path = locate(name)?;
        let image = Image::open(&path)?;
        let target = match image.headers.architecture {
            Architecture::Aarch64 => &target::AARCH64,
            Architecture::Arm => &target::ARM,
            other => return Err(EmulatorStartError::NotArm(name.into(), other)),
        };
        if access(&path, AccessFlags::X_OK).is_err() {
            return Err(EmulatorStartError::NotExecutable(name.into()));
        }

        let chosen = sysroot.map(PathBuf::from).or_else(|| env::var_os("QEMU_LD_PREFIX").map(PathBuf::from));
        let chosen = chosen.map(|dir| dir.canonicalize().map_err(|cause| EmulatorStartError::NoSysroot(dir, cause)));
        let chosen = chosen.transpose()?;
        let Some(interpreter) = &image.headers.interpreter else {
            return Ok(Self { image: Arc::new(image), target, sysroot: chosen.unwrap_or("/".into()), loader: None });
        };
        let has_loader = |sysroot: &PathBuf| under(sysroot, interpreter).is_some();
        let sysroot = match chosen {
            Some(sysroot) if has_loader(&sysroot) || interpreter.exists() => sysroot,
            Some(sysroot) => {
                return Err(EmulatorStartError::LoaderNotInSysroot {
                    program: name.into(),
                    loader: interpreter.clone(),
                    sysroot,
                });
            }
            None => {
                default_sysroots(target).find(has_loader).ok_or_else(|| EmulatorStartError::LoaderNotInstalled {
                    program: name.into(),
                    loader: interpreter.clone(),
                    package: target.libc_package,
                })?
            }
        };
        let loader = Image::open(&under(&sysroot, interpreter).unwrap_or(interpreter.clone()).canonicalize()?)?;
        Ok(Self { image: Arc::new(image), target, sysroot, loader: Some(Arc::new(loader)) })
    }

    /// Returns the file that the program gets when it opens `path`: QEMU looks in the sysroot first.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        under(&self.sysroot, path).unwrap_or(path.into())
    }

    /// Returns what QEMU has loaded before the first instruction, the program first.
    pub fn modules(&self, auxv: &[u8], read: impl FnOnce(Address, &mut [u8]) -> usize) -> Vec<Module> {
        let entry = |key| Auxv(auxv).get(key);
        let at_base = |image: Arc<Image>, base: u64| Module { bias: base.wrapping_sub(image.base()), image };

        let bias = entry(AT_ENTRY).map_or(0, |entry| entry.wrapping_sub(self.image.headers.entry));
        let loader = self.loader.clone().zip(entry(AT_BASE)).map(|(image, base)| at_base(image, base));
        let vdso = entry(AT_SYSINFO_EHDR).and_then(|base| {
            // QEMU's is one page long.
            let mut bytes = vec![0; 4096];
            let length = read(Address(base), &mut bytes);
            bytes.truncate(length);
            Some(at_base(Arc::new(Image::parse("[vdso]".into(), bytes.into()).ok()?), base))
        });
        [Some(Module { image: self.image.clone(), bias }), loader, vdso].into_iter().flatten().collect()
    }
}

/// Returns the program's full path. A bare name is looked for in the current directory and then on PATH, as debuggers
/// do.
fn locate(name: &OsStr) -> Result<PathBuf, EmulatorStartError> {
    let path = Path::new(name);
    let found = if path.parent() == Some(Path::new("")) && !path.exists() { on_path(name) } else { None };
    found.as_deref().unwrap_or(path).canonicalize().map_err(|cause| EmulatorStartError::CannotRun(name.into(), cause))
}

/// Returns the first file of this name on PATH.
pub fn on_path(name: impl AsRef<Path>) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(&name)).find(|file| file.is_file())
}

/// Returns the usual sysroots. The host's own root comes first: an Arm host has the loader there, and so has one with
/// multiarch packages.
fn default_sysroots(target: &'static Target) -> impl Iterator<Item = PathBuf> {
    let compilers = std::iter::once_with(|| {
        let output = Command::new(format!("{}-gcc", target.triple)).arg("-print-sysroot").output().ok()?;
        Path::new(str::from_utf8(&output.stdout).ok()?.trim_end()).canonicalize().ok()
    });
    ["/".into(), Path::new("/usr").join(target.triple)].into_iter().chain(compilers.flatten())
}

/// Returns the place of an absolute `path` in `sysroot`, if there is a file there.
fn under(sysroot: &Path, path: &Path) -> Option<PathBuf> {
    Some(sysroot.join(path.strip_prefix("/").ok()?)).filter(|path| path.exists())
}
