//! Where a function leaves its result under AAPCS64, by the type that DWARF gives it.

use etmdb_core::Address;
use gimli::AttributeValue;

use super::entry::{Entry, LONGEST_CHAIN};
use crate::Module;

/// The place of a function's result when it returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResultPlace {
    /// The function returns nothing.
    Void,
    /// The function has no DWARF, though its file has.
    Undescribed,
    /// This many registers from x0.
    General(u16),
    /// This many registers from v0.
    Vector(u16),
    /// This many bytes at the address that was in x8 at the call.
    Memory(u64),
    /// A small C++ object of this size, which is in registers only if it can be copied bit by bit.
    Object(u64),
}

/// The members of a type that consists of one floating-point or vector type alone.
#[derive(Clone, Copy)]
struct Homogeneous {
    member_size: u64,
    count: u64,
}

impl ResultPlace {
    /// Reads the place of the result of the function that holds `address`.
    pub(crate) fn read(module: &Module, address: Address) -> Option<Self> {
        let (context, linked) = (module.image.lines()?.context()?, module.linked(address));
        let mut frames = context.find_frames(linked).skip_all_loads().ok()?;
        let outermost = std::iter::from_fn(|| frames.next().ok()?).last();
        let Some(offset) = outermost.and_then(|frame| frame.dw_die_offset) else {
            // Split DWARF keeps its functions in other files, which a debugger may have.
            return (!module.image.has_section(".debug_addr")).then_some(ResultPlace::Undescribed);
        };
        let function = Entry::new(context.find_dwarf_and_unit(linked).skip_all_loads()?, offset)?;
        if function.is_void()? { Some(ResultPlace::Void) } else { place_of(&function.plain_type()?) }
    }
}

fn place_of(kind: &Entry<'_>) -> Option<ResultPlace> {
    let size = size_of(kind, 0)?;
    let mut budget = MOST_MEMBERS;
    let is_object = has_special_members(kind, &mut budget);
    Some(match homogeneous(kind, &mut budget) {
        _ if is_object && size <= 64 => ResultPlace::Object(size),
        Some(Homogeneous { count: count @ 1..=4, .. }) => ResultPlace::Vector(count as u16),
        _ if size > 16 => ResultPlace::Memory(size),
        _ if budget == 0 => return None,
        _ => ResultPlace::General(size.div_ceil(8) as u16),
    })
}

/// How many members are looked at in one type. Damaged DWARF may make a type contain itself.
const MOST_MEMBERS: usize = 256;

fn size_of(kind: &Entry<'_>, depth: usize) -> Option<u64> {
    match (kind.number(gimli::DW_AT_byte_size), kind.die.tag()) {
        (Some(size), _) => Some(size),
        (None, gimli::DW_TAG_pointer_type | gimli::DW_TAG_reference_type | gimli::DW_TAG_rvalue_reference_type) => {
            Some(kind.unit().encoding().address_size.into())
        }
        (None, gimli::DW_TAG_array_type) if depth < LONGEST_CHAIN => {
            size_of(&kind.plain_type()?, depth + 1)?.checked_mul(length_of(kind)?)
        }
        _ => None,
    }
}

/// Returns the number of elements of an array, in all its dimensions.
fn length_of(array: &Entry<'_>) -> Option<u64> {
    array.children(gimli::DW_TAG_subrange_type).iter().try_fold(1, |length: u64, range| {
        let from_bound = || range.number(gimli::DW_AT_upper_bound)?.checked_add(1);
        length.checked_mul(range.number(gimli::DW_AT_count).or_else(from_bound)?)
    })
}

/// Returns the types of a structure's bases and of its members, other than static ones.
fn parts<'a>(kind: &Entry<'a>, budget: &mut usize) -> Vec<Entry<'a>> {
    let members = kind.children(gimli::DW_TAG_inheritance).into_iter().chain(kind.children(gimli::DW_TAG_member));
    let members = members.filter(|member| member.die.attr_value(gimli::DW_AT_declaration).is_none());
    let types: Vec<_> = members.filter_map(|member| member.plain_type()).take(*budget).collect();
    *budget -= types.len();
    types
}

/// Whether a type has a destructor, a virtual function, or what may be a copy or move constructor.
fn has_special_members(kind: &Entry<'_>, budget: &mut usize) -> bool {
    let class = kind.name().unwrap_or_default();
    let constructor = class.split('<').next().unwrap_or_default();
    let is_special = |function: &Entry<'_>| {
        let name = function.name().unwrap_or_default();
        let takes_reference = function.children(gimli::DW_TAG_formal_parameter).iter().any(|parameter| {
            let tag = parameter.plain_type().map(|kind| kind.die.tag());
            matches!(tag, Some(gimli::DW_TAG_reference_type | gimli::DW_TAG_rvalue_reference_type))
        });
        let is_defaulted = function.number(gimli::DW_AT_defaulted) == Some(gimli::DW_DEFAULTED_in_class.0.into());
        function.die.attr_value(gimli::DW_AT_virtuality).is_some()
            || !is_defaulted && (name.starts_with('~') || name == constructor && takes_reference)
    };
    kind.children(gimli::DW_TAG_subprogram).iter().any(is_special)
        || parts(kind, budget).iter().any(|part| has_special_members(part, budget))
}

fn homogeneous(kind: &Entry<'_>, budget: &mut usize) -> Option<Homogeneous> {
    *budget = budget.checked_sub(1)?;
    let size = size_of(kind, 0)?;
    let whole = Homogeneous { member_size: size, count: 1 };
    match (kind.die.tag(), kind.die.attr_value(gimli::DW_AT_encoding)) {
        (_, Some(AttributeValue::Encoding(gimli::DW_ATE_float | gimli::DW_ATE_decimal_float))) => Some(whole),
        (_, Some(AttributeValue::Encoding(gimli::DW_ATE_complex_float))) => {
            Some(Homogeneous { member_size: size / 2, count: 2 })
        }
        (gimli::DW_TAG_array_type, _) if kind.die.attr_value(gimli::DW_AT_GNU_vector).is_some() => {
            matches!(size, 8 | 16).then_some(whole)
        }
        (gimli::DW_TAG_array_type, _) => {
            let element = homogeneous(&kind.plain_type()?, budget)?;
            Some(Homogeneous { count: element.count.checked_mul(length_of(kind)?)?, ..element })
        }
        (tag @ (gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type | gimli::DW_TAG_union_type), _) => {
            let mut sum: Option<Homogeneous> = None;
            for part in parts(kind, budget).iter().filter(|part| !is_empty_class(part)) {
                let part = homogeneous(part, budget)?;
                let sum = sum.get_or_insert(Homogeneous { count: 0, ..part });
                if sum.member_size != part.member_size {
                    return None;
                }
                let is_union = tag == gimli::DW_TAG_union_type;
                sum.count = if is_union { sum.count.max(part.count) } else { sum.count.checked_add(part.count)? };
            }
            // Padding makes it an ordinary structure.
            sum.filter(|sum| sum.member_size.checked_mul(sum.count) == Some(size))
        }
        _ => None,
    }
}

fn is_empty_class(kind: &Entry<'_>) -> bool {
    matches!(kind.die.tag(), gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type)
        && kind.children(gimli::DW_TAG_member).is_empty()
        && kind.children(gimli::DW_TAG_inheritance).is_empty()
}
