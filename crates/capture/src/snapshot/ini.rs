//! The `.ini` files of a snapshot, as tools and people write them.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use etmdb_image::map_file;
use ini::{Ini, ParseOption, Properties};

use crate::limits::{INI_BYTES, INI_SECTIONS};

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
        INI_BYTES.check(path.display(), bytes.len())?;
        let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
        // The parser takes a comment only at the very start of a line.
        let lines: Vec<_> =
            text.replace("\r\n", "\n").split(['\r', '\n']).map(|line| without_register_note(line.trim())).collect();
        if let Some((number, line)) = (1..).zip(&lines).find(|(_, line)| !stands_alone(line)) {
            bail!(
                "{}, line {number}: `{line:.60}` is neither [SECTION] nor KEY=VALUE. Correct it, or put ; before it.",
                path.display()
            );
        }
        let ini = parse(&lines.join("\n")).with_context(|| format!("cannot read {}", path.display()))?;
        let file = Self { path: path.into(), ini };
        INI_SECTIONS.check(path.display(), file.sections().count())?;
        Ok(file)
    }

    pub fn sections(&self) -> impl Iterator<Item = Section<'_>> {
        self.ini.iter().filter_map(|(name, properties)| Some(Section { file: self, name: name?.trim(), properties }))
    }

    pub fn section(&self, name: &str) -> anyhow::Result<Option<Section<'_>>> {
        let mut named = self.sections().filter(|section| section.name.eq_ignore_ascii_case(name));
        match (named.next(), named.next()) {
            (_, Some(_)) => bail!("{} has two [{name}] sections: make them one", self.path.display()),
            (section, None) => Ok(section),
        }
    }

    pub fn require(&self, name: &str) -> anyhow::Result<Section<'_>> {
        self.section(name)?.ok_or_else(|| anyhow!("{} has no [{name}] section", self.path.display()))
    }

    /// A file that this one names.
    pub fn neighbour(&self, name: &str) -> anyhow::Result<PathBuf> {
        let directory = self.path.parent().unwrap_or(Path::new("."));
        let literal = directory.join(name);
        if literal.exists() {
            return Ok(literal);
        } else if name.contains(char::REPLACEMENT_CHARACTER) {
            bail!("{}: the name {name} is not in UTF-8. Save that file as UTF-8.", self.path.display());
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

fn parse(text: &str) -> Result<Ini, ini::ParseError> {
    // A backslash is a Windows path separator, not an escape.
    Ini::load_from_str_opt(text, ParseOption { enabled_escape: false, ..ParseOption::default() })
}

/// The parser would silently join to the next line one that has no `=`, an open bracket or quote, or a final backslash.
fn stands_alone(line: &str) -> bool {
    // It also copies a section's name for each key.
    const LONGEST_NAME: usize = 256;
    let is_whole = |(name, keys): (Option<&str>, &Properties)| {
        keys.contains_key("next line") && name.is_none_or(|name| name.len() <= LONGEST_NAME)
    };
    line.is_empty() || parse(&format!("{line}\nnext line=")).is_ok_and(|ini| ini.iter().any(is_whole))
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
    /// Every key and value, repeats included.
    pub fn entries(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        self.properties.iter().map(|(key, value)| (key.trim(), value.trim()))
    }

    pub fn get(&self, key: &str) -> anyhow::Result<Option<&'a str>> {
        let mut values = self.properties.get_all(key).map(str::trim).filter(|value| !value.is_empty());
        let first = values.next();
        match first.zip(values.find(|&value| Some(value) != first)) {
            Some((first, other)) => bail!("{}: {key} is both {first} and {other}: remove one", self.place()),
            None => Ok(first),
        }
    }

    pub fn require(&self, key: &str) -> anyhow::Result<&'a str> {
        self.get(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn number<T: TryFrom<u64>>(&self, key: &str) -> anyhow::Result<Option<T>> {
        let parse = |text: &str| {
            let number = etmdb_core::parse_number(text).and_then(|number| T::try_from(number).ok());
            number.ok_or_else(|| {
                const ADVICE: &str = "write it in hex after 0x, or in decimal with no leading zero";
                anyhow!("{}: {key}={text} is not a number that fits: {ADVICE}", self.place())
            })
        };
        self.get(key)?.map(parse).transpose()
    }

    pub fn require_number<T: TryFrom<u64>>(&self, key: &str) -> anyhow::Result<T> {
        self.number(key)?.ok_or_else(|| self.missing(key))
    }

    fn place(&self) -> String {
        format!("{}, [{}]", self.file.path.display(), self.name)
    }

    fn missing(&self, key: &str) -> anyhow::Error {
        anyhow!("{}: [{}] has no value for {key}", self.file.path.display(), self.name)
    }
}

/// The items of a comma-separated list, which may end in a comma.
pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}
