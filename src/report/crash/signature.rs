//! A key that is the same for crashes of one cause, whatever the addresses, lines and data.

use std::collections::BTreeMap;

use crate::report::activations::HANDLER_FRAME;
use crate::report::levels::{Level, few_places};

const MAX_NAMES: usize = 8;
/// A function that is on the stack this often has run away.
const RUNAWAY_DEPTH: usize = 200;

/// Returns the signature of a crash with this stack.
///
/// `kind` is the signal's name, or what went wrong if that could raise one of several.
pub fn signature(kind: &str, levels: &[Level]) -> String {
    // A stack overflows wherever it happens to, so only the cycle tells one overflow from another.
    let mut counts = BTreeMap::new();
    for level in levels {
        counts.entry(level.pc).or_insert((0, level)).0 += 1;
    }
    let mut cycle: Vec<_> =
        counts.values().filter(|(count, _)| *count >= RUNAWAY_DEPTH).flat_map(|(_, level)| names(level)).collect();
    cycle.sort();
    cycle.dedup();
    if !cycle.is_empty() {
        return format!("{kind}: recursion in {}", cycle.join(", "));
    }

    let mut all: Vec<String> = Vec::new();
    let mut was_raised = false;
    for name in levels.iter().flat_map(names) {
        match name.as_str() {
            // What lies inside these differs between C libraries, and says nothing.
            "abort" | "raise" => {
                all.clear();
                was_raised = true;
            }
            // What a signal interrupted is a matter of chance, unless its handler only gave up.
            HANDLER_FRAME if was_raised => {
                all.clear();
                was_raised = false;
            }
            HANDLER_FRAME => break,
            _ if is_rust_start(&name) => {
                all.pop_if(|last| last.ends_with("::call_once"));
                break;
            }
            _ if all.last().is_some_and(|last| last == "main") => break,
            _ if all.last() != Some(&name) => all.push(name),
            _ => {}
        }
    }
    all.truncate(MAX_NAMES);
    format!("{kind}: {}", all.join(" < "))
}

/// Returns the signature of a failure that was raised with this stack. A language's own functions are left out, since they
/// change with its releases.
pub fn signature_of_raise(kind: &str, levels: &[Level]) -> String {
    let places = few_places(levels, |place| !place.is_in_system());
    let mut names =
        Vec::from_iter(places.iter().filter_map(|place| Some(without_clone_suffix(place.function.as_ref()?))));
    names.dedup();
    format!("{kind}: {}", names.join(" < "))
}

/// Whether a function is the one by which Rust's library marks where a thread's own frames begin.
pub fn is_rust_start(name: &str) -> bool {
    name.contains("__rust_begin_short_backtrace")
}

/// Returns the names of a level's functions, innermost first.
///
/// A function with no name is known by its place in its file. One of the C library's is left out, because that place
/// changes with every update of the system.
fn names(level: &Level) -> Vec<String> {
    let by_offset = || {
        let (site, space) = (level.site()?, &level.space);
        let (module, start) =
            (space.module(site)?, space.function_extent(site).map_or(site, |function| function.start));
        let file = module.image.path.file_name()?.to_string_lossy();
        let is_system = ["libc.so", "ld-linux", "ld-musl"].iter().any(|prefix| file.starts_with(prefix));
        (!is_system).then(|| format!("{file}+{}", start - module.bias))
    };
    let names = level.places().into_iter().filter_map(|place| place.function.or_else(by_offset));
    names.map(|name| without_clone_suffix(&name).to_owned()).collect()
}

/// Returns the name of the function that this one was made from.
///
/// The compiler's copies and parts of `f` are named `f.constprop.0`, or in C++ `f() [clone .cold]`.
fn without_clone_suffix(name: &str) -> &str {
    let suffixes = [" [clone .", ".constprop", ".isra", ".part.", ".cold", ".lto_priv", ".llvm."];
    &name[..suffixes.iter().filter_map(|suffix| name.find(suffix)).min().unwrap_or(name.len())]
}
