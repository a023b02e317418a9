//! The `.ini` files of a snapshot, as tools and people write them.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use ini::{Ini, ParseOption, Properties};

use crate::image::map_file;

/// Names of sections and keys match in any letter case.
pub struct IniFile {
    pub path: PathBuf,
    ini: Ini,
}

#[derive(Clone, Copy)]
pub struct Section<'a> {
    file: &'a IniFile,
    pub name: &'a str,
    properties: &'a Properties,
}

impl IniFile {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let bytes = map_file(path).with_context(|| format!("cannot read {}", path.display()))?;
        let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
        // The parser takes a comment only at the very start of a line.
        let text: String =
            text.replace("\r\n", "\n").split(['\r', '\n']).flat_map(|line| [line.trim(), "\n"]).collect();
        // A backslash is a Windows path separator, not an escape.
        let options = ParseOption { enabled_escape: false, ..ParseOption::default() };
        let ini = Ini::load_from_str_opt(&without_register_notes(&text), options)
            .map_err(|error| anyhow!("{}, line {}: {}", path.display(), error.line, error.msg))?;
        Ok(Self { path: path.into(), ini })
    }

    pub fn sections(&self) -> impl Iterator<Item = Section<'_>> {
        self.ini.iter().filter_map(|(name, properties)| Some(Section { file: self, name: name?.trim(), properties }))
    }

    pub fn section(&self, name: &str) -> Option<Section<'_>> {
        self.sections().find(|section| section.name.eq_ignore_ascii_case(name))
    }

    pub fn require(&self, name: &str) -> anyhow::Result<Section<'_>> {
        self.section(name).ok_or_else(|| anyhow!("{} has no [{name}] section", self.path.display()))
    }

    /// A file that this one names.
    pub fn neighbour(&self, name: &str) -> PathBuf {
        let directory = self.path.parent().unwrap_or(Path::new("."));
        let literal = directory.join(name);
        if literal.exists() {
            return literal;
        }
        // It may have been written on Windows, where case does not matter.
        name.split(['/', '\\']).fold(directory.to_owned(), |directory, part| {
            entry_ignoring_case(&directory, part).unwrap_or_else(|| directory.join(part))
        })
    }
}

pub fn entry_ignoring_case(directory: &Path, name: &str) -> Option<PathBuf> {
    let entries = directory.read_dir().ok()?.flatten();
    entries.filter(|entry| entry.file_name().eq_ignore_ascii_case(name)).map(|entry| entry.path()).min()
}

/// Turns `TRCIDR0(id:0x78)=` into `TRCIDR0=`. The colon would be read as the end of the key.
fn without_register_notes(text: &str) -> String {
    let plain = text.lines().map(|line| match line.split_once('=') {
        Some((key, value)) if key.trim_end().ends_with(')') && !key.starts_with([';', '#']) => {
            format!("{}={value}\n", key.split('(').next().unwrap_or(key))
        }
        _ => format!("{line}\n"),
    });
    plain.collect()
}

impl<'a> Section<'a> {
    /// Every key and value, repeats included.
    pub fn entries(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        self.properties.iter().map(|(key, value)| (key.trim(), value.trim()))
    }

    pub fn get(&self, key: &str) -> Option<&'a str> {
        self.properties.get(key).map(str::trim).filter(|value| !value.is_empty())
    }

    pub fn require(&self, key: &str) -> anyhow::Result<&'a str> {
        self.get(key).ok_or_else(|| self.missing(key))
    }

    pub fn number<T: TryFrom<u64>>(&self, key: &str) -> anyhow::Result<Option<T>> {
        let parse = |text: &str| {
            let number = crate::image::parse_number(text).and_then(|number| T::try_from(number).ok());
            number.ok_or_else(|| {
                let place = format!("{}, [{}]", self.file.path.display(), self.name);
                anyhow!("{place}: {key}={text} is not a number that fits: write it in decimal, or in hex after 0x")
            })
        };
        self.get(key).map(parse).transpose()
    }

    pub fn require_number<T: TryFrom<u64>>(&self, key: &str) -> anyhow::Result<T> {
        self.number(key)?.ok_or_else(|| self.missing(key))
    }

    fn missing(&self, key: &str) -> anyhow::Error {
        anyhow!("{}: [{}] has no value for {key}", self.file.path.display(), self.name)
    }
}

/// The items of a comma-separated list, which may end in a comma.
pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}
