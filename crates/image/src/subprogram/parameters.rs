//! A function's parameters, and where their values are.

use etmdb_core::Address;
use gimli::AttributeValue;

use super::entry::Entry;
use super::location::{Location, is_changed_at_once};
use super::{Machine, Scalar};
use crate::Module;

/// A function, as DWARF describes it.
pub struct Subprogram {
    /// The first instruction after the prologue.
    pub body: Address,
    /// The formal parameters, in order.
    pub parameters: Vec<Parameter>,
}

/// A formal parameter of a function.
pub struct Parameter {
    /// Its name, or "?" if it has none.
    pub name: String,
    /// Its type, or `None` for a structure or anything else that is not one number.
    pub scalar: Option<Scalar>,
    /// Whether its location holds from the function's entry, rather than from its body.
    pub is_set_at_entry: bool,
    location: Option<Location>,
}

impl Parameter {
    /// Returns the parameter's bits, if the machine knows them. The machine must stand at the function's entry or at
    /// its body, as [`Self::is_set_at_entry`] says.
    pub fn value(&self, machine: &mut dyn Machine) -> Option<u64> {
        self.location.as_ref()?.read(self.scalar.as_ref()?.size, machine)
    }
}

impl Subprogram {
    /// Reads the description of the function that is entered at `start`.
    pub(crate) fn read(module: &Module, start: Address) -> Option<Self> {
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
            let location = Location::new(&entry, &function, if is_set_at_entry { linked } else { body }, module.bias);
            Parameter {
                name: entry.name().unwrap_or("?".into()),
                scalar: Scalar::of(&entry),
                is_set_at_entry,
                location: if is_changed_at_once(&entry) { None } else { location },
            }
        };
        let parameters = function.children(gimli::DW_TAG_formal_parameter).into_iter().map(parameter).collect();
        Some(Subprogram { body: module.loaded(body), parameters })
    }
}
