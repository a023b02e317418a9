//! Types that are one number, and their values as text.

use gimli::AttributeValue;

use super::entry::Entry;

/// A type whose values are one number: an integer, a float, a pointer or an enumeration.
pub struct Scalar {
    /// The size in bytes, from 1 to 8.
    pub(super) size: usize,
    kind: ScalarKind,
}

enum ScalarKind {
    Signed,
    Unsigned,
    Boolean,
    Float,
    Pointer { to_text: bool },
    Enumeration { names: Vec<(u64, String)>, is_signed: bool },
}

fn encoding(entry: &Entry<'_>) -> Option<gimli::DwAte> {
    if let AttributeValue::Encoding(encoding) = entry.die.attr_value(gimli::DW_AT_encoding)? {
        Some(encoding)
    } else {
        None
    }
}

impl Scalar {
    /// Returns the type of a variable.
    pub(super) fn of(variable: &Entry<'_>) -> Option<Self> {
        let entry = variable.plain_type()?;
        let mut size = entry.number(gimli::DW_AT_byte_size);
        let inner = entry.plain_type();
        let inner_encoding = inner.as_ref().and_then(encoding);
        let kind = match (entry.die.tag(), encoding(&entry)) {
            (gimli::DW_TAG_pointer_type | gimli::DW_TAG_reference_type | gimli::DW_TAG_rvalue_reference_type, _) => {
                size = size.or(Some(entry.unit().encoding().address_size.into()));
                let to_char = inner.and_then(|inner| inner.name()).is_some_and(|name| name == "char");
                ScalarKind::Pointer { to_text: to_char && entry.die.tag() == gimli::DW_TAG_pointer_type }
            }
            (gimli::DW_TAG_enumeration_type, own) => {
                let members = entry.children(gimli::DW_TAG_enumerator).into_iter();
                let names = members.filter_map(|member| member.number(gimli::DW_AT_const_value).zip(member.name()));
                let is_signed =
                    matches!(own.or(inner_encoding), Some(gimli::DW_ATE_signed | gimli::DW_ATE_signed_char));
                ScalarKind::Enumeration { names: names.collect(), is_signed }
            }
            (_, Some(gimli::DW_ATE_signed | gimli::DW_ATE_signed_char)) => ScalarKind::Signed,
            (_, Some(gimli::DW_ATE_unsigned | gimli::DW_ATE_unsigned_char | gimli::DW_ATE_UTF)) => ScalarKind::Unsigned,
            (_, Some(gimli::DW_ATE_boolean)) => ScalarKind::Boolean,
            (_, Some(gimli::DW_ATE_float)) if matches!(size, Some(4 | 8)) => ScalarKind::Float,
            _ => return None,
        };
        Some(Self { size: size.filter(|size| (1..=8).contains(size))? as usize, kind })
    }

    /// Whether it is C's `char *`.
    pub fn points_to_text(&self) -> bool {
        matches!(self.kind, ScalarKind::Pointer { to_text: true })
    }

    /// Returns a value of this type as text.
    pub fn text(&self, bits: u64) -> String {
        let unused = 64 - 8 * self.size;
        let (bits, signed) = (bits << unused >> unused, ((bits << unused) as i64) >> unused);
        match &self.kind {
            ScalarKind::Signed => signed.to_string(),
            ScalarKind::Boolean if bits < 2 => (bits == 1).to_string(),
            ScalarKind::Unsigned | ScalarKind::Boolean => bits.to_string(),
            ScalarKind::Float if self.size == 4 => format!("{:?}", f32::from_bits(bits as u32)),
            ScalarKind::Float => format!("{:?}", f64::from_bits(bits)),
            ScalarKind::Pointer { .. } => format!("{bits:#x}"),
            ScalarKind::Enumeration { names, is_signed } => {
                match names.iter().find(|(value, _)| value << unused == bits << unused) {
                    Some((_, name)) => name.clone(),
                    None if *is_signed => signed.to_string(),
                    None => bits.to_string(),
                }
            }
        }
    }
}
