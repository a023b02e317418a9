//! What the user says about an input.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use etmdb_core::Address;
use etmdb_image::{Image, ImageError, Mapping, Module, hex, map_file};
use object::elf::ELFMAG;

use crate::code_file::CodeFile;
use crate::tracer_option::TracerOption;

/// An ELF file that the user gave, as `--elf PATH[@LOAD_ADDRESS]`.
#[derive(Clone, Debug)]
pub struct ElfOption {
    /// The file on this machine.
    pub path: PathBuf,
    /// Where the start of the file was mapped.
    pub load_address: Option<Address>,
}

impl ElfOption {
    pub(crate) fn open(&self) -> Result<Arc<Image>, ElfOptionError> {
        // A debugger asks for files by absolute names.
        let image = Image::open(&std::path::absolute(&self.path).map_err(ElfOptionError::NoAbsolutePath)?)?;
        if !image.is_arm() {
            return Err(ElfOptionError::NotArm(self.path.clone()));
        }
        Ok(Arc::new(image))
    }

    /// Opens the file as the code of a whole machine. With an address, it may also be a plain image of memory.
    pub(crate) fn open_code(&self) -> Result<GivenCode, ElfOptionError> {
        match (self.open(), self.load_address) {
            (Err(ElfOptionError::Unusable(error @ ImageError::NotElf { .. })), Some(address)) => {
                let bytes = map_file(&self.path).ok().filter(|bytes| !bytes.starts_with(&ELFMAG)).ok_or(error)?;
                Ok(GivenCode::Binary(address, CodeFile { name: self.path.to_string_lossy().into(), bytes }))
            }
            (image, _) => Ok(GivenCode::Elf(self.clone(), image?)),
        }
    }

    /// Places the file's `image` where the option says, or where the same build is among the `known` modules, or where
    /// it was linked.
    pub(crate) fn place(&self, image: &Arc<Image>, known: &[Module]) -> Result<Module, ElfOptionError> {
        let same_build = |module: &&Module| {
            image.headers.build_id.is_some() && module.image.headers.build_id == image.headers.build_id
        };
        let bias = match (self.load_address, known.iter().find(same_build)) {
            (Some(address), _) => (address - image.base()).0,
            (None, Some(module)) => module.bias,
            // A relocatable kernel is linked at the address where it normally runs.
            (None, None) if !image.headers.relocatable || image.base() != 0 => 0,
            (None, None) => return Err(ElfOptionError::NoLoadAddress(self.path.clone())),
        };
        Ok(Module { image: image.clone(), bias })
    }
}

/// A file of code for a capture that names no files.
pub(crate) enum GivenCode {
    Elf(ElfOption, Arc<Image>),
    /// The bytes of memory from this address on.
    Binary(Address, CodeFile),
}

impl GivenCode {
    pub fn file(&self) -> CodeFile {
        match self {
            Self::Elf(_, image) => CodeFile::of(image),
            Self::Binary(_, file) => file.clone(),
        }
    }

    /// Returns its mappings. `known` is as for [`ElfOption::place`].
    pub fn mappings(&self, known: &[Module]) -> Result<Vec<Mapping>, ElfOptionError> {
        Ok(match self {
            Self::Elf(option, image) => option.place(image, known)?.mappings().collect(),
            Self::Binary(address, file) => vec![Mapping::of_bytes(*address, file.bytes.clone())],
        })
    }
}

/// The options with which an input is opened.
#[derive(Clone, Debug, Default)]
pub struct InputOptions {
    /// The traced machine's files, under the names that they had there.
    pub sysroot: Option<PathBuf>,
    /// The ELF files to use before any that are found by searching.
    pub elfs: Vec<ElfOption>,
    /// Which of a snapshot's trace buffers to read.
    pub buffer: Option<String>,
    /// A core of the traced process, to go with an input that has none.
    pub core: Option<PathBuf>,
    /// What made the input, if that is a raw capture.
    pub tracer: Option<TracerOption>,
}

/// Why a file that was given with `--elf` or `--vmlinux` cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum ElfOptionError {
    #[error(transparent)]
    NoAbsolutePath(io::Error),
    #[error(transparent)]
    Unusable(#[from] ImageError),
    #[error("{0} is not an Arm program: give --elf the file that ran on the traced machine")]
    NotArm(PathBuf),
    #[error("{0}. Give --elf the build that ran.")]
    WrongBuild(BuildIdMismatch),
    #[error("{0}. Give --vmlinux the build that ran.")]
    WrongKernel(BuildIdMismatch),
    #[error("no file in the trace has the name or the build ID of {0}. To place it, use --elf {0}@ADDRESS.")]
    NotInTrace(PathBuf),
    #[error("{0} can be loaded anywhere: say where it was, with --elf {0}@ADDRESS")]
    NoLoadAddress(PathBuf),
}

/// A file on this machine whose build ID is not that of the traced file.
#[derive(Debug, thiserror::Error)]
#[error(
    "{path} has {}, but {traced_path} had {} when it was traced",
    .id.as_deref().map_or("no build ID".into(), |id| format!("build ID {}", hex(id))),
    hex(.traced_id)
)]
pub struct BuildIdMismatch {
    path: PathBuf,
    id: Option<Box<[u8]>>,
    traced_path: PathBuf,
    traced_id: Box<[u8]>,
}

impl BuildIdMismatch {
    pub(crate) fn new(image: &Image, traced_path: &Path, traced_id: &[u8]) -> Self {
        let id = image.headers.build_id.as_deref().map(Box::from);
        Self { path: image.path.clone(), id, traced_path: traced_path.into(), traced_id: traced_id.into() }
    }
}
