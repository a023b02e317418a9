//! One thing to fuzz.

use std::fs;
use std::path::PathBuf;

/// A way in for arbitrary bytes, with what to start from.
pub struct Target {
    /// Returns whether the input got past the parser, to instructions or to an answer.
    pub run: fn(&[u8]) -> bool,
    /// Returns sound inputs: the project's own, and some from the public test data if that is there.
    pub(super) seeds: fn() -> Vec<Vec<u8>>,
    /// What a mutation is unlikely to spell.
    pub(super) words: &'static [&'static [u8]],
}

impl Target {
    /// Writes `seeds/` and `dictionary` into the directory that `ETMDB_FUZZ_SEEDS` names, if it is set.
    pub fn write_seeds(&self) {
        let Some(directory) = std::env::var_os("ETMDB_FUZZ_SEEDS").map(PathBuf::from) else { return };
        fs::create_dir_all(directory.join("seeds")).unwrap();
        for (index, seed) in (self.seeds)().iter().enumerate() {
            fs::write(directory.join(format!("seeds/{index}")), seed).unwrap();
        }
        let quoted = |word: &[u8]| word.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>();
        let lines: String = self.words.iter().map(|word| format!("\"{}\"\n", quoted(word))).collect();
        fs::write(directory.join("dictionary"), lines).unwrap();
    }
}
