//! The files that an input's code comes from, and how one that does not fit the trace is taken out.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use etmdb_decode::{CodeMap, Context, TraceId};
use etmdb_image::{AddressSpace, Content, Image, Mapping};

/// An ELF file, or a snapshot's dump of memory.
#[derive(Clone)]
pub struct CodeFile {
    /// The name by which the user knows the file.
    pub name: Arc<str>,
    /// All of the file. Two files are equal only if these are the same memory.
    pub bytes: Bytes,
}

impl CodeFile {
    /// Returns the file that an image was read from.
    pub fn of(image: &Image) -> Self {
        Self { name: image.path.to_string_lossy().into(), bytes: image.bytes.clone() }
    }

    /// Whether a mapping has its code or its symbols from this file.
    pub fn supplies(&self, mapping: &Mapping) -> bool {
        let bytes = match (&mapping.module, &mapping.content) {
            (Some(module), _) => &module.image.bytes,
            (None, Content::Bytes(bytes)) => bytes,
            (None, _) => return false,
        };
        self.bytes.as_ptr_range().contains(&bytes.as_ptr())
    }
}

impl PartialEq for CodeFile {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(&*self.bytes, &*other.bytes)
    }
}

/// A file whose code the trace contradicts.
pub struct ContradictedFile {
    /// The file.
    pub file: CodeFile,
    /// The number of times that the trace contradicts it.
    pub count: u64,
    /// The number of different instructions that are contradicted.
    pub places: u64,
    /// Whether that is enough to show that other code ran.
    pub is_wrong_build: bool,
}

/// Some files, which are to count as missing.
pub(super) struct Withheld {
    files: Vec<CodeFile>,
    /// The address spaces without these files, keyed by the version of the whole space. Decoders compare spaces by
    /// identity, so each is made only once.
    spaces: Mutex<HashMap<u64, Arc<AddressSpace>>>,
}

impl Withheld {
    pub fn new(files: Vec<CodeFile>) -> Arc<Self> {
        Arc::new(Self { files, spaces: Mutex::default() })
    }

    /// Returns `code` without these files.
    pub fn remove_from(self: &Arc<Self>, code: Arc<dyn CodeMap>) -> Arc<dyn CodeMap> {
        Arc::new(CodeWithout { code, withheld: self.clone() })
    }

    fn mapping(&self, mapping: &Mapping) -> Mapping {
        match self.files.iter().find(|file| file.supplies(mapping)) {
            Some(file) => {
                Mapping { range: mapping.range.clone(), content: Content::Missing(file.name.clone()), module: None }
            }
            None => mapping.clone(),
        }
    }
}

/// A code map from which some files are withheld.
struct CodeWithout {
    code: Arc<dyn CodeMap>,
    withheld: Arc<Withheld>,
}

impl CodeMap for CodeWithout {
    fn space(&self, source: TraceId, context: &Context) -> Arc<AddressSpace> {
        let whole = self.code.space(source, context);
        let mut spaces = self.withheld.spaces.lock().unwrap_or_else(PoisonError::into_inner);
        let make = || AddressSpace::new(whole.mappings().iter().map(|mapping| self.withheld.mapping(mapping)));
        spaces.entry(whole.version()).or_insert_with(make).clone()
    }
}
