//! A DWARF entry that can follow its references, into other units too.

use std::rc::Rc;

use gimli::{AttributeValue, DebuggingInformationEntry, DwAt, DwTag, Dwarf, Reader as _, Unit, UnitOffset, UnitRef};

use crate::sections::Reader;

/// The value of an attribute.
pub type Value = AttributeValue<Reader>;

/// The most references to follow. A longer chain is damaged, and may loop.
pub const LONGEST_CHAIN: usize = 32;

#[derive(Clone)]
pub struct Entry<'a> {
    dwarf: &'a Dwarf<Reader>,
    unit: Rc<Unit<Reader>>,
    pub die: DebuggingInformationEntry<Reader>,
}

impl<'a> Entry<'a> {
    pub fn new(unit: UnitRef<'a, Reader>, offset: UnitOffset) -> Option<Self> {
        let own = Rc::new(unit.dwarf.unit(unit.header.clone()).ok()?);
        Some(Self { dwarf: unit.dwarf, die: own.entry(offset).ok()?, unit: own })
    }

    pub fn unit(&self) -> UnitRef<'_, Reader> {
        self.unit.unit_ref(self.dwarf)
    }

    pub fn children(&self, tag: DwTag) -> Vec<Self> {
        let mut found = Vec::new();
        let Ok(mut tree) = self.unit.entries_tree(Some(self.die.offset())) else { return found };
        let Ok(mut children) = tree.root().map(|root| root.children()) else { return found };
        while let Ok(Some(child)) = children.next() {
            if child.entry().tag() == tag {
                found.push(Self { dwarf: self.dwarf, unit: self.unit.clone(), die: child.entry().clone() });
            }
        }
        found
    }

    fn follow(&self, reference: Value) -> Option<Self> {
        let (unit, offset) = match reference {
            AttributeValue::UnitRef(offset) => (self.unit.clone(), offset),
            AttributeValue::DebugInfoRef(target) => {
                let mut headers = self.dwarf.units();
                let (offset, header) = std::iter::from_fn(|| headers.next().ok()?)
                    .find_map(|header| Some((target.to_unit_offset(&header)?, header)))?;
                (Rc::new(self.dwarf.unit(header).ok()?), offset)
            }
            _ => return None,
        };
        Some(Self { dwarf: self.dwarf, die: unit.entry(offset).ok()?, unit })
    }

    /// Returns the reference to the entry of which this one is an instance or the definition.
    fn origin(&self) -> Option<Value> {
        self.die.attr_value(gimli::DW_AT_abstract_origin).or_else(|| self.die.attr_value(gimli::DW_AT_specification))
    }

    /// Returns this entry, and then each origin in turn.
    fn lineage(&self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self.clone()), |entry| entry.follow(entry.origin()?)).take(LONGEST_CHAIN)
    }

    /// Returns the attribute and the entry that has it: this one, or an origin.
    fn inherited(&self, name: DwAt) -> Option<(Value, Self)> {
        self.lineage().find_map(|entry| Some((entry.die.attr_value(name)?, entry)))
    }

    /// Whether it has no type, under any typedefs. `None` if a reference cannot be followed.
    pub fn is_void(&self) -> Option<bool> {
        let mut entry = self.clone();
        for _ in 0..LONGEST_CHAIN {
            let Some((reference, owner)) = entry.inherited(gimli::DW_AT_type) else {
                return entry.lineage().any(|entry| entry.origin().is_none()).then_some(true);
            };
            entry = owner.follow(reference)?;
            if entry.die.tag() != gimli::DW_TAG_typedef {
                return Some(false);
            }
        }
        None
    }

    pub fn name(&self) -> Option<String> {
        let (name, owner) = self.inherited(gimli::DW_AT_name)?;
        Some(owner.unit().attr_string(name).ok()?.to_string_lossy().ok()?.into_owned())
    }

    /// Returns its type, without typedefs and qualifiers.
    pub fn plain_type(&self) -> Option<Self> {
        use gimli::{
            DW_TAG_atomic_type, DW_TAG_const_type, DW_TAG_restrict_type, DW_TAG_typedef, DW_TAG_volatile_type,
        };
        let aliases =
            [DW_TAG_typedef, DW_TAG_const_type, DW_TAG_volatile_type, DW_TAG_restrict_type, DW_TAG_atomic_type];
        let type_of = |entry: &Self| entry.inherited(gimli::DW_AT_type).and_then(|(value, owner)| owner.follow(value));
        let mut chain = std::iter::successors(type_of(self), type_of).take(LONGEST_CHAIN);
        chain.find(|entry| !aliases.contains(&entry.die.tag()))
    }

    /// Returns a constant's bits.
    pub fn number(&self, name: DwAt) -> Option<u64> {
        match self.die.attr_value(name)? {
            AttributeValue::Sdata(number) => Some(number as u64),
            other => other.udata_value(),
        }
    }
}
