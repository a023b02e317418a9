//! The text of source lines, from wherever the files are now.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use etmdb_image::{SourceLine, map_file};

/// The lines of source files. Each file is read once, and one that cannot be found has no lines.
#[derive(Default)]
pub struct Sources {
    directories: Vec<PathBuf>,
    files: HashMap<String, Vec<String>>,
}

impl Sources {
    /// Looks under `directories` for files that have moved.
    pub fn new(directories: Vec<PathBuf>) -> Self {
        Self { directories, files: HashMap::new() }
    }

    /// Returns the text of a line, with spaces for its tabs.
    pub fn text(&mut self, line: &SourceLine) -> Option<&str> {
        let lines = self.files.entry(line.file.clone()).or_insert_with(|| {
            let Some(bytes) = candidates(&self.directories, line.file.as_ref()).find_map(|path| map_file(&path).ok())
            else {
                return Vec::new();
            };
            String::from_utf8_lossy(&bytes).lines().map(|line| line.replace('\t', "        ")).collect()
        });
        lines.get((line.line as usize).checked_sub(1)?).map(String::as_str)
    }
}

/// Returns the paths to try: each ending of `path` under each directory, the longest first, and then `path` itself.
fn candidates<'a>(directories: &'a [PathBuf], path: &Path) -> impl Iterator<Item = PathBuf> + use<'a> {
    let mut parts = Vec::new();
    for component in path.components() {
        match component {
            Component::Normal(part) => parts.push(part),
            Component::ParentDir => {
                parts.pop();
            }
            _ => {}
        }
    }
    let endings: Vec<PathBuf> = (0..parts.len()).map(|start| parts[start..].iter().collect()).collect();
    let moved = endings.into_iter().flat_map(|ending| directories.iter().map(move |directory| directory.join(&ending)));
    moved.chain([path.into()])
}
