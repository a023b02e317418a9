//! The variables that are in scope at an instruction.

use etmdb_core::Address;

use super::entry::{Entry, LONGEST_CHAIN};
use super::location::Location;
use super::{Machine, Scalar};
use crate::Module;

/// A local variable or a parameter that is one number, with its place at one instruction.
pub struct Local {
    /// Its name.
    pub name: String,
    /// Its type.
    pub scalar: Scalar,
    location: Option<Location>,
}

impl Local {
    /// Returns its bits, if it has a place at that instruction and the machine knows them.
    pub fn value(&self, machine: &mut dyn Machine) -> Option<u64> {
        self.location.as_ref()?.read(self.scalar.size, machine)
    }

    /// Returns the variables of each function that the instruction at `address` belongs to, innermost function first.
    pub(crate) fn all_at(module: &Module, address: Address) -> Option<Vec<Vec<Self>>> {
        let (context, linked) = (module.image.lines()?.context()?, module.linked(address));
        let mut frames = context.find_frames(linked).skip_all_loads().ok()?;
        let offsets = std::iter::from_fn(|| frames.next().ok()?).map(|frame| frame.dw_die_offset);
        let offsets: Vec<_> = offsets.collect::<Option<_>>()?;
        let unit = context.find_dwarf_and_unit(linked).skip_all_loads()?;
        let function = Entry::new(unit, *offsets.last()?)?;
        let local = |entry: Entry<'_>| {
            let location = Location::new(&entry, &function, linked, module.bias);
            Some(Self { name: entry.name()?, scalar: Scalar::of(&entry)?, location })
        };
        let of_function =
            |&offset| Some(variables(Entry::new(unit, offset)?, linked).into_iter().filter_map(local).collect());
        offsets.iter().map(of_function).collect()
    }
}

/// Returns the parameters and variables of a function, and of its blocks that hold a link-time address.
fn variables(function: Entry<'_>, pc: u64) -> Vec<Entry<'_>> {
    let holds_pc = |block: &Entry<'_>| {
        let Ok(mut ranges) = block.unit().die_ranges(&block.die) else { return false };
        std::iter::from_fn(|| ranges.next().ok()?).any(|range| (range.begin..range.end).contains(&pc))
    };
    let mut found = function.children(gimli::DW_TAG_formal_parameter);
    let mut scope = function;
    for _ in 0..LONGEST_CHAIN {
        found.extend(scope.children(gimli::DW_TAG_variable));
        let Some(block) = scope.children(gimli::DW_TAG_lexical_block).into_iter().find(holds_pc) else { break };
        scope = block;
    }
    found
}
