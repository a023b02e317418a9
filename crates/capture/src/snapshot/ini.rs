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
        // A backslash is a Windows path separator, not an escape.
        let ini = Ini::load_from_str_opt(&text, ParseOption { enabled_escape: false, ..ParseOption::default() });
        let file =
            Self { path: path.into(), ini: ini.map_err(|cause| SnapshotError::Syntax { path: path.into(), cause })? };
        INI_SECTIONS.check(path.display(), file.sections().count())?;
        file.check_names_and_values()?;
        Ok(file)
    }

    /// Refuses a name or a value that holds more than one line's worth.
    ///
    /// The `.ini` syntax lets them run on, but no snapshot has a use for that, and a setting would be lost in silence.
    fn check_names_and_values(&self) -> Result<(), SnapshotError> {
        const LINE_ENDS: [char; 2] = ['\r', '\n'];
        let path = || self.path.clone();
        for (name, properties) in &self.ini {
            if let Some((line, _)) = name.and_then(|name| name.split_once(LINE_ENDS)) {
                return Err(SnapshotError::BadLine { path: path(), line: format!("[{line}") });
            }
            for (key, value) in properties {
                // The parser takes an indented comment for the start of a key.
                if key.starts_with([';', '#']) {
                    let comment = key.lines().next().unwrap_or(key).into();
                    return Err(SnapshotError::IndentedComment { path: path(), comment });
                }
                if let Some((line, _)) = key.split_once(LINE_ENDS) {
                    return Err(SnapshotError::BadLine { path: path(), line: line.into() });
                }
                let (key, value) = without_register_note(key, value);
                if value.contains(LINE_ENDS) || value.contains('=') && !key.eq_ignore_ascii_case("description") {
                    return Err(SnapshotError::BadValue { path: path(), key: key.into() });
                }
            }
        }
        Ok(())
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

/// Returns a key and its value, trimmed, and without the note that a register's name may have: `TRCIDR0(id:0x78)=`.
///
/// A colon ends a key just as `=` does, so the rest of a note that has one is at the start of the value.
fn without_register_note<'a>(key: &'a str, value: &'a str) -> (&'a str, &'a str) {
    let (key, value) = match (key.split_once('('), value.split_once('=')) {
        (Some((name, _)), _) if key.ends_with(')') => (name, value),
        (Some((name, _)), Some((note, value))) if note.trim_end().ends_with(')') => (name, value),
        _ => (key, value),
    };
    (key.trim(), value.trim())
}

impl<'a> Section<'a> {
    /// Returns every key and value, repeats included.
    pub fn entries(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        self.properties.iter().map(|(key, value)| without_register_note(key, value))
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
