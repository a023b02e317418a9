//! Each target on mutations of its seeds. They are the same ones on every run.

use std::{fs, panic};

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;

fn mutate(input: &mut Vec<u8>, words: &[&[u8]], random: &mut TestRng) {
    let mut below = |limit: usize| random.next_u32() as usize % limit.max(1);
    // Much of an ELF file or a core is padding.
    let near_data = |at: &usize| input.iter().skip(*at).take(16).any(|&byte| byte != 0);
    let at = (0..64).map(|_| below(input.len())).find(near_data).unwrap_or(0);
    let (word, from) = (words[below(words.len())], below(input.len()));
    let (replaced, new) = match below(16) {
        0 => (input.len(), Vec::new()),
        1 => (1 + below(16), Vec::new()),
        2 => (0, word.to_vec()),
        3 => (0, input.iter().copied().skip(from).take(below(64)).collect()),
        4..8 => (word.len(), word.to_vec()),
        8..12 => (1, input.get(at).map(|byte| byte ^ 1 << below(8)).into_iter().collect()),
        _ => (1, vec![below(256) as u8]),
    };
    input.splice(at..input.len().min(at + replaced), new);
}

fn survives(target: &Target, rounds: usize) {
    etmdb_decode::use_tiny_segments();
    let (seeds, mut random) = ((target.seeds)(), TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    // Some seeds are of damaged input. Every other round starts from one of the rest.
    let sound: Vec<_> = seeds.iter().filter(|seed| (target.run)(seed)).collect();
    assert!(!sound.is_empty(), "every seed is refused");
    let turns = seeds.iter().cycle().zip(sound.into_iter().cycle()).flat_map(<[_; 2]>::from);
    let mut accepted = 0;
    for (round, seed) in turns.take(rounds).enumerate() {
        let mut input = seed.clone();
        for _ in 0..1 + round % 3 {
            mutate(&mut input, target.words, &mut random);
        }
        let Ok(is_accepted) = panic::catch_unwind(|| (target.run)(&input)) else {
            let (_, path) = tempfile::NamedTempFile::new().unwrap().keep().unwrap();
            fs::write(&path, input).unwrap();
            panic!("the input of round {round} is in {}", path.display());
        };
        accepted += usize::from(is_accepted);
    }
    // Otherwise this would test little more than a magic number or a checksum.
    assert!(accepted > rounds / 20, "only {accepted} of {rounds} got past the parser");
}

macro_rules! survive {
    ($($name:ident: $target:ident, $rounds:literal;)*) => {
        $(#[test]
        fn $name() {
            survives(&$target, $rounds);
        })*
    };
}

survive! {
    frames: FRAMES, 400;
    etm4: ETM4, 400;
    ete: ETE, 400;
    etm3: ETM3, 400;
    ptm: PTM, 400;
    perf_data: PERF_DATA, 200;
    snapshot: SNAPSHOT, 400;
    raw: RAW, 200;
    apk: APK, 400;
    core: CORE, 100;
    recording: RECORDING, 300;
    epochs: EPOCHS, 300;
    elf: ELF, 100;
    monitor: MONITOR, 300;
    conditions: CONDITIONS, 5000;
}
