//! The inlined functions that an instruction belongs to.

use etmdb_core::Address;

use crate::demangle::demangle;
use crate::{Module, SourceLine};

/// One of the functions that an instruction belongs to.
pub struct Scope {
    /// The name of the inlined function, or `None` for the outermost scope, which is the real function.
    pub inlined: Option<String>,
    /// The line that this function is at.
    pub line: Option<SourceLine>,
}

impl Scope {
    /// Returns the scopes that DWARF describes at `address`, innermost first.
    pub(crate) fn all_at(module: &Module, address: Address) -> Option<Vec<Self>> {
        let context = module.image.lines()?.context()?;
        let mut frames = context.find_frames(module.linked(address)).skip_all_loads().ok()?;
        let mut scopes = Vec::new();
        while let Some(frame) = frames.next().ok()? {
            let name = frame.function.and_then(|name| Some(demangle(&name.raw_name().ok()?).into_owned()));
            let line = frame.location.and_then(|at| Some(SourceLine { file: at.file?.into(), line: at.line? }));
            scopes.push(Scope { inlined: Some(name.unwrap_or("??".into())), line });
        }
        scopes.last_mut()?.inlined = None;
        Some(scopes)
    }
}
