//! The names of C++ and Rust functions as their languages write them.

use std::borrow::Cow;
use std::fmt::{self, Write};

/// The longest name to write out. A mangled name can refer back to its own parts, and so double in length every few
/// bytes.
const LONGEST: usize = 64 << 10;

struct BoundedString(String);

impl Write for BoundedString {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > LONGEST { Err(fmt::Error) } else { self.0.write_str(text) }
    }
}

/// Demangles a C++ or Rust name. Any other name, and one that would be too long, stays as it is.
pub(super) fn demangle(name: &str) -> Cow<'_, str> {
    let cpp = || {
        let mut out = BoundedString(String::new());
        cpp_demangle::Symbol::new(name).ok()?.structured_demangle(&mut out, &Default::default()).ok()?;
        Some(out.0)
    };
    // The demangler also takes bare types, and would turn a C function named `f` into `float`.
    let plain = name.starts_with('_').then(|| addr2line::demangle(name, gimli::DW_LANG_Rust).or_else(cpp));
    plain.flatten().map_or(name.into(), Cow::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_doubles_at_each_step_stays_mangled() {
        // Each parameter is a pair of the one before.
        let pair = |step| format!("S_IS{0}_S{0}_E", char::from_digit(step, 36).unwrap().to_ascii_uppercase());
        let nested = |steps| format!("_Z1f1PIiiE{}", (0..steps).map(pair).collect::<String>());
        assert_eq!(demangle(&nested(1)), "f(P<int, int>, P<P<int, int>, P<int, int> >)");
        assert_eq!(demangle(&nested(36)), nested(36));
    }
}
