//! What DWARF says of a function: its parameters, where their values are, and what is inlined into it.

mod entry;
mod location;
mod result;
mod scalar;

use etmdb_core::Address;
use gimli::AttributeValue;

use self::entry::Entry;
use self::location::Location;
pub use self::location::Machine;
pub use self::result::ResultPlace;
pub use self::scalar::Scalar;
use super::demangle::demangle;
use super::sections::Reader;
use super::{AddressSpace, SourceLine};

pub struct Subprogram {
    /// The first instruction after the prologue.
    pub body: Address,
    pub parameters: Vec<Parameter>,
}

pub struct Parameter {
    pub name: String,
    /// `None` for a structure, or anything else that is not one number.
    pub scalar: Option<Scalar>,
    /// Whether its location holds from the function's entry, rather than from its body.
    pub is_set_at_entry: bool,
    location: Option<Location>,
}

impl Parameter {
    /// Its bits, if the machine knows them. That must stand at the entry or at the body, as the parameter says.
    pub fn value(&self, machine: &mut dyn Machine) -> Option<u64> {
        self.location.as_ref()?.read(self.scalar.as_ref()?.size, machine)
    }
}

/// One of the functions that an instruction belongs to.
pub struct Scope {
    /// `None` for the outermost, which is the real function.
    pub inlined: Option<String>,
    pub line: Option<SourceLine>,
}

impl AddressSpace {
    /// Innermost first. There is at least one.
    pub fn scopes(&self, address: Address) -> Vec<Scope> {
        let described = self.module(address).and_then(|module| {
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
        });
        described.unwrap_or_else(|| vec![Scope { inlined: None, line: None }])
    }

    /// The function that is entered at `start`.
    pub fn subprogram(&self, start: Address) -> Option<Subprogram> {
        let module = self.module(start)?;
        let (context, linked) = (module.image.lines()?.context()?, module.linked(start));
        let mut frames = context.find_frames(linked).skip_all_loads().ok()?;
        let offset = std::iter::from_fn(|| frames.next().ok()?).last()?.dw_die_offset?;
        let unit = context.find_dwarf_and_unit(linked).skip_all_loads()?;
        // The first range of a function in several parts is the one with its entry.
        let function = Entry::new(unit, offset)?;
        let range = function.unit().die_ranges(&function.die).ok()?.next().ok()??;
        if range.begin & !1 != linked {
            return None;
        }

        let mut rows = context.find_location_range(linked, range.end).ok()?;
        let second_row = rows.find(|(address, _, row)| *address > linked && row.line.is_some());
        let body = second_row.map_or(linked, |(address, ..)| address);
        let parameter = |entry: Entry<'_>| {
            let is_set_at_entry =
                !matches!(entry.die.attr_value(gimli::DW_AT_location), Some(AttributeValue::Exprloc(_)));
            Parameter {
                name: entry.name().unwrap_or("?".into()),
                scalar: Scalar::of(&entry),
                is_set_at_entry,
                location: Location::new(&entry, &function, if is_set_at_entry { linked } else { body }, module.bias),
            }
        };
        let parameters = function.children(gimli::DW_TAG_formal_parameter).into_iter().map(parameter).collect();
        Some(Subprogram { body: module.loaded(body), parameters })
    }
}

type Value = AttributeValue<Reader>;
