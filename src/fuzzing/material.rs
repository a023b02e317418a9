//! What seeds are made of, and a place for the files of one run.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use tempfile::TempDir;

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

/// The member of the recording that is its program.
pub const PROGRAM: &str = "sysroot/tmp/example/settings";

pub fn packed_recording() -> Vec<u8> {
    fs::read(Path::new(PROJECT).join("tests/fixtures/settings-v1.etmdb.xz")).unwrap()
}

/// The members of a small recording of a crash.
pub static MEMBERS: LazyLock<BTreeMap<String, Vec<u8>>> =
    LazyLock::new(|| members(lzma_rust2::XzReader::new(&packed_recording()[..], false)));

/// Returns the members of an archive.
pub fn members(archive: impl Read) -> BTreeMap<String, Vec<u8>> {
    let mut archive = tar::Archive::new(archive);
    let members = archive.entries().unwrap().map(Result::unwrap).map(|mut entry| {
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).unwrap();
        (entry.path().unwrap().display().to_string(), bytes)
    });
    members.collect()
}

/// Returns the texts in tests/cases.
pub fn cases() -> Vec<String> {
    entries(&Path::new(PROJECT).join("tests/cases")).iter().map(|path| fs::read_to_string(path).unwrap()).collect()
}

/// Returns the folder of the files that Linux perf wrote on the test rig.
pub fn samples() -> PathBuf {
    Path::new(PROJECT).join("examples/samples")
}

/// Returns a path in the public test data, which may not be there.
pub fn public(name: &str) -> PathBuf {
    std::env::var_os("ETMDB_TEST_DATA").map_or(Path::new(PROJECT).join("../shared"), PathBuf::from).join(name)
}

/// Returns the entries of a directory in order, or none if it is missing.
pub fn entries(directory: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = directory.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

/// A temporary directory for the files of one run.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn file(&self, name: &str, bytes: &[u8]) -> PathBuf {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }
}
