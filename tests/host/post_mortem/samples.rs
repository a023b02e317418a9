//! Files that Linux perf and simpleperf wrote.

use std::fs;
use std::process::Command;

use super::{info, perf, refusal, run, survives_damage};
use crate::harness::{public_data, samples};
use crate::support::succeed;

#[test]
fn samples_equal_perf_script_instruction_for_instruction() {
    let samples = samples();
    let decode = |name: &str| {
        let decoded = perf::decoded(&[&samples.join(name), &"--sysroot", &samples], &[]);
        perf::assert_same(&decoded, &perf::script(&samples.join(name), &samples));
        assert_eq!(info(&[&samples.join(name), &"--sysroot", &samples]).0["gaps"], 0, "{name}");
        decoded
    };
    for name in ["ledger.perf.data", "ledger-zstd.perf.data"] {
        let pcs = decode(name).into_values().next().unwrap();
        assert_eq!((pcs.len(), pcs.last()), (15_634, Some(&0x40_0888)), "{name}");
    }

    let symbols = succeed(Command::new("aarch64-linux-gnu-nm").arg(samples.join("opt/workers")));
    let take_turn = u64::from_str_radix(&symbols.lines().find(|line| line.ends_with(" take_turn")).unwrap()[..16], 16);
    let calls = |name| -> Vec<(u32, usize)> {
        let count = |pcs: Vec<u64>| pcs.into_iter().filter(|&pc| Ok(pc) == take_turn).count();
        decode(name).into_iter().map(|(thread, pcs)| (thread, count(pcs))).collect()
    };
    assert_eq!(calls("workers.perf.data"), [(161, 30), (162, 70)]);
    assert_eq!(calls("workers-pipe.perf.data"), [(166, 30)]);
}

#[test]
fn a_pipe_is_read_from_standard_input() {
    let samples = samples();
    let file = samples.join("workers-pipe.perf.data");
    let mut piped = Command::new("sh");
    piped.args(["-c", r#"cat "$1" | "$0" info --json - --sysroot "$2""#, env!("CARGO_BIN_EXE_etmdb")]);
    let json: serde_json::Value = serde_json::from_str(&succeed(piped.arg(&file).arg(&samples))).unwrap();
    assert_eq!(json, info(&[&file, &"--sysroot", &samples]).0);
}

#[test]
fn a_cut_file_gives_the_history_that_it_still_has() {
    let samples = samples();
    let (whole, cut) = (samples.join("ledger.perf.data"), tempfile::NamedTempFile::new().unwrap());
    fs::write(cut.path(), &fs::read(&whole).unwrap()[..7000]).unwrap();
    let [all, some] =
        [&*whole, cut.path()].map(|file| perf::decoded(&[&file, &"--sysroot", &samples], &[]).remove(&156).unwrap());
    assert!(some.len() > 5000 && some.len() < all.len() && all.starts_with(&some));
    let (json, said) = info(&[&cut.path(), &"--sysroot", &samples]);
    assert_eq!(json["gaps"], 0);
    assert!(json["threads"][0]["lost_after"].as_array().unwrap().contains(&"file-cut".into()), "{json}");
    assert!(said.contains("cut short"), "{said}");
}

#[test]
fn damage_to_a_perf_data_never_panics() {
    let samples = samples();
    for (name, step) in [("ledger.perf.data", 19), ("ledger-zstd.perf.data", 37), ("workers.perf.data", 29)] {
        let bytes = fs::read(samples.join(name)).unwrap();
        let places = (0..2000).step_by(step).chain((2000..bytes.len()).step_by(37 * step));
        survives_damage(&bytes, places, |file| run(&[&"info", &file, &"--sysroot", &samples]));
    }
}

#[test]
#[ignore = "needs the public traces"]
fn each_simpleperf_file_opens_or_is_explained() {
    let directory = public_data("traces/simpleperf");
    let program = "/data/local/tmp/etm_test_loop is missing";
    for (name, protocol, bytes, reason) in [
        ("perf_etm.data", "ETMv4", 384, program),
        ("perf_with_unformatted_trace.data", "ETE", 76, program),
        ("perf_kernel.data", "ETMv4", 39_200, "[kernel.kallsyms] is missing"),
        ("perf_with_missing_aux_data.data", "ETMv4", 0, "delivered 1535344 bytes of trace that the file lacks"),
    ] {
        let (json, said) = info(&[&directory.join(name)]);
        assert_eq!((&json["protocols"][0], &json["trace_bytes"]), (&protocol.into(), &bytes.into()), "{name}");
        assert!(said.contains(reason) && said.contains("No instructions: "), "{name}: {said}");
    }
    assert!(refusal(&[&directory.join("perf_inject.data")]).contains("is not a trace"));
}
