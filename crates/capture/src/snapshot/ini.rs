//! The `.ini` files of a snapshot, as tools and people write them.

use std::path::{Path, PathBuf};

use etmdb_image::map_file;
use ini::{Ini, ParseOption};

use super::error::SnapshotError;
use crate::limits::{INI_BYTES, INI_SECTIONS};

/// A parsed `.ini` file. Names of sections and keys match in any letter case.
pub struct IniFile {
    pub path: PathBuf,
    ini: Ini,
}

#[derive(Clone, Copy)]
pub struct Section<'a> {
    file: &'a IniFile,
    pub name: &'a str,
    properties: &'a ini::Properties,
}

impl IniFile {
    /// Reads a file in UTF-8, or in UTF-16 with a byte order mark. Any other byte becomes U+FFFD.
    pub fn open(path: &Path) -> Result<Self, SnapshotError> {
        let bytes = map_file(path).map_err(|source| SnapshotError::Unreadable { path: path.into(), source })?;
        INI_BYTES.check(path.display(), bytes.len())?;
        let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
        // The parser knows neither a lone CR nor an indented comment.
        let lines: Vec<_> =
            text.replace("\r\n", "\n").split(['\r', '\n']).map(|line| without_register_note(line.trim())).collect();
        if let Some((number, line)) = (1..).zip(&lines).find(|(_, line)| !is_complete(line)) {
            return Err(SnapshotError::BadLine { path: path.into(), number, line: line.clone() });
        }
        // A backslash is a Windows path separator, not an escape.
        let options = ParseOption { enabled_escape: false, ..ParseOption::default() };
        let ini = Ini::load_from_str_opt(&lines.join("\n"), options)
            .map_err(|source| SnapshotError::Syntax { path: path.into(), source })?;
        let file = Self { path: path.into(), ini };
        INI_SECTIONS.check(path.display(), file.sections().count())?;
        Ok(file)
    }

    pub fn sections(&self) -> impl Iterator<Item = Section<'_>> {
        self.ini.iter().filter_map(|(name, properties)| Some(Section { file: self, name: name?.trim(), properties }))
    }

    pub fn section(&self, name: &str) -> Result<Option<Section<'_>>, SnapshotError> {
        let mut named = self.sections().filter(|section| section.name.eq_ignore_ascii_case(name));
        match (named.next(), named.next()) {
            (_, Some(_)) => Err(SnapshotError::RepeatedSection { path: self.path.clone(), section: name.into() }),
            (section, None) => Ok(section),
        }
    }

    pub fn require(&self, name: &str) -> Result<Section<'_>, SnapshotError> {
        self.section(name)?
            .ok_or_else(|| SnapshotError::MissingSection { path: self.path.clone(), section: name.into() })
    }

    /// Returns the path of a file that this one names.
    pub fn neighbour(&self, name: &str) -> Result<PathBuf, SnapshotError> {
        let directory = self.path.parent().unwrap_or(Path::new("."));
        let literal = directory.join(name);
        if literal.exists() {
            return Ok(literal);
        } else if name.contains(char::REPLACEMENT_CHARACTER) {
            return Err(SnapshotError::NameNotUtf8 { path: self.path.clone(), name: name.into() });
        }
        // It may have been written on Windows, where case does not matter.
        let found = name.split(['/', '\\']).try_fold(directory.to_owned(), |directory, part| {
            Some(directory.join(part)).filter(|path| path.exists()).or_else(|| entry_ignoring_case(&directory, part))
        });
        Ok(found.unwrap_or(literal))
    }
}

pub fn entry_ignoring_case(directory: &Path, name: &str) -> Option<PathBuf> {
    let (entries, name) = (directory.read_dir().ok()?.flatten(), name.to_lowercase());
    entries.filter(|entry| entry.file_name().to_string_lossy().to_lowercase() == name).map(|entry| entry.path()).min()
}

/// Returns whether a line says all that it has to. The parser would silently join to the next line one that has no `=`,
/// an open bracket or quote, or a final backslash, and a setting would be lost.
fn is_complete(line: &str) -> bool {
    // The parser copies a section's name for each key.
    const LONGEST_NAME: usize = 256;
    if line.is_empty() || line.starts_with([';', '#']) {
        return true;
    }
    if let Some(section) = line.strip_prefix('[') {
        return section
            .split_once(']')
            .is_some_and(|(name, rest)| name.len() <= LONGEST_NAME && is_complete(rest.trim()));
    }
    let Some((_, value)) = line.split_once(['=', ':']) else { return false };
    let mut value = value.trim();
    while let Some(quote @ ('"' | '\'')) = value.chars().next() {
        let Some((_, rest)) = value[1..].split_once(quote) else { return false };
        value = rest.trim();
    }
    let has_comment = [" ;", " #", "\t;", "\t#"].iter().any(|start| value.contains(start));
    has_comment || !value.ends_with('\\')
}

/// Turns `TRCIDR0(id:0x78)=` into `TRCIDR0=`. The colon would be read as the end of the key.
fn without_register_note(line: &str) -> String {
    match line.split_once('=') {
        Some((key, value)) if key.trim_end().ends_with(')') && !key.starts_with([';', '#', '[']) => {
            format!("{}={value}", key.split('(').next().unwrap_or(key))
        }
        _ => line.into(),
    }
}

impl<'a> Section<'a> {
    /// Returns every key and value, repeats included.
    pub fn entries(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        self.properties.iter().map(|(key, value)| (key.trim(), value.trim()))
    }

    /// Returns the value of a key, unless it is absent or empty. Fails if it has two different values.
    pub fn get(&self, key: &'static str) -> Result<Option<&'a str>, SnapshotError> {
        let entries = self.entries().filter(|(name, value)| name.eq_ignore_ascii_case(key) && !value.is_empty());
        let mut values = entries.map(|(_, value)| value);
        let Some(first) = values.next() else { return Ok(None) };
        if let Some(other) = values.find(|&value| value != first) {
            let values = Box::new([first.into(), other.into()]);
            return Err(SnapshotError::TwoValues {
                path: self.file.path.clone(),
                section: self.name.into(),
                key,
                values,
            });
        }
        Ok(Some(first))
    }

    pub fn require(&self, key: &'static str) -> Result<&'a str, SnapshotError> {
        self.get(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn number<T: TryFrom<u64>>(&self, key: &'static str) -> Result<Option<T>, SnapshotError> {
        let Some(text) = self.get(key)? else { return Ok(None) };
        match etmdb_core::parse_number(text).map(T::try_from) {
            Some(Ok(number)) => Ok(Some(number)),
            _ => Err(SnapshotError::BadNumber {
                path: self.file.path.clone(),
                section: self.name.into(),
                key,
                value: text.into(),
            }),
        }
    }

    pub fn require_number<T: TryFrom<u64>>(&self, key: &'static str) -> Result<T, SnapshotError> {
        self.number(key)?.ok_or_else(|| self.missing(key))
    }

    fn missing(&self, key: &'static str) -> SnapshotError {
        SnapshotError::MissingKey { path: self.file.path.clone(), section: self.name.into(), key }
    }
}

/// Returns the items of a comma-separated list, which may end in a comma.
pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}
