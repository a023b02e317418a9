//! The text of source lines, from wherever the files are now.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use etmdb_image::{SourceLine, map_file};

#[derive(Default)]
pub struct Sources {
    directories: Vec<PathBuf>,
    files: HashMap<String, Vec<String>>,
}

impl Sources {
    pub fn new(directories: Vec<PathBuf>) -> Self {
        Self { directories, files: HashMap::new() }
    }

    /// With spaces for tabs, and otherwise as the file has it.
    pub fn text(&mut self, line: &SourceLine) -> Option<&str> {
        let lines = self.files.entry(line.file.clone()).or_insert_with(|| {
            let bytes = candidates(&self.directories, line.file.as_ref()).find_map(|path| map_file(&path).ok());
            let bytes = bytes.unwrap_or_default();
            String::from_utf8_lossy(&bytes).lines().map(|line| line.replace('\t', "        ")).collect()
        });
        lines.get((line.line as usize).checked_sub(1)?).map(String::as_str)
    }
}

/// Each ending of the path under each directory, the longest first, and then the path itself.
fn candidates<'a>(directories: &'a [PathBuf], path: &Path) -> impl Iterator<Item = PathBuf> + use<'a> {
    let mut parts = Vec::new();
    for component in path.components() {
        match component {
            Component::Normal(part) => parts.push(part),
            Component::ParentDir => drop(parts.pop()),
            _ => {}
        }
    }
    let endings: Vec<PathBuf> = (0..parts.len()).map(|start| parts[start..].iter().collect()).collect();
    let moved = endings.into_iter().flat_map(|ending| directories.iter().map(move |directory| directory.join(&ending)));
    moved.chain([path.into()])
}
