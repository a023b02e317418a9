//! Reads the small text files of sysfs and procfs. A file that is absent or malformed gives nothing.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

/// Returns what `read` makes of each entry of a directory, by name.
pub fn read_directory<T>(directory: &Path, read: impl Fn(&Path) -> Option<T>) -> BTreeMap<String, T> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, read(&entry.path())?))).collect()
}

pub fn read_text(file: &Path) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().to_owned())
}

/// Reads a number that is decimal, or hexadecimal after `0x`. A sink's hash is printed as a pointer, so it may have
/// sixteen digits.
pub fn read_number(file: &Path) -> Option<u32> {
    let text = read_text(file)?;
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16)).ok()
}

/// Reads a number that is hexadecimal, with or without `0x`.
pub fn read_hex(file: &Path) -> Option<u64> {
    u64::from_str_radix(fs::read_to_string(file).ok()?.trim().trim_start_matches("0x"), 16).ok()
}
