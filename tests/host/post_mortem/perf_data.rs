//! The forms that a perf.data takes, and the address spaces that it describes.

use super::model::{
    AT, BARRIER, Board, CODE, COLLISION, CONTEXT_IDS, OVERWRITE, PerfData, RAW, Trace, with_library, words,
};
use super::{info, refusal, run};

const ETM3: u64 = 0x3030_3030_3030_3030;
const ETM4: u64 = 0x4040_4040_4040_4040;
const ETE: u64 = 0x5050_5050_5050_5050;

fn registers(id: u64) -> [u64; 7] {
    [CONTEXT_IDS, id, 0x2800_0ea1, 0x4100_f403, 0x488, 0, 0xcc]
}

fn per_thread() -> PerfData {
    let mut data = with_library(PerfData::new(0));
    data.per_thread = true;
    data.start(100, 0);
    data
}

fn stay(start: u64) -> Trace {
    Trace::new().runs(None, AT + start..AT + start + 8)
}

#[test]
fn every_header_version_is_read() {
    let board = Board::new();
    let headers = [
        (0, vec![vec![ETM3, 0, 0b1100, 0x10, 0, 0x410c_f250], [&[ETM4, 3][..], &registers(0x16)].concat()]),
        // The ID is marked as provisional, and a later perf has added parameters.
        (1, vec![[&[ETM4, 3, 9][..], &registers(0x8000_0016), &[1, 7]].concat()]),
        (2, vec![[&[ETE, 3, 9][..], &registers(0x16), &[0x4770_5a13, 1]].concat()]),
    ];
    for (version, blocks) in headers {
        let mut data = with_library(PerfData::with_tracers(version, &blocks));
        data.slice(100, 3, AT..AT + 8);
        let (history, said) = board.history(&data, AT, &[]);
        assert_eq!(history, "100: 0-8");
        assert_eq!(said.contains("data trace cannot be decoded"), version == 0, "{said}");
        assert_eq!(info(&[&board.path("perf.data")]).0["protocols"][0], if version == 2 { "ETE" } else { "ETMv4" });
    }
    PerfData::with_tracers(3, &[]).write(&board.path("future"));
    assert!(refusal(&[&board.path("future")]).contains("use a newer etmdb"));
}

#[test]
fn trace_ids_come_from_the_kernel_and_may_repeat_across_sinks() {
    let board = Board::new();
    let mut data = with_library(PerfData::new(CONTEXT_IDS));
    for (cpu, sink) in [(0, 0xaaaa), (1, 0xbbbb)] {
        data.start(100, cpu);
        data.event(21, 0, (100, cpu), &words(&[1 << 56 | sink << 8 | 0x01]));
    }
    let stay = |start: u64, at| Trace::new().time(at).runs(Some(100), AT + start..AT + start + 8).time(at + 1);
    data.chunk(100, 0, &stay(8, 20).framed_as(1), 0);
    data.chunk(100, 1, &stay(0, 10).framed_as(1), 0);
    assert_eq!(board.history(&data, AT, &[]).0, "100: 0-8 8-10");
}

#[test]
fn decoding_starts_afresh_at_each_aux_record_of_a_payload() {
    let board = Board::new();
    // The first chunk ends in the middle of an address, which must not swallow the start of the second.
    let (first, second) = (stay(0).bytes(&[0x04, 0x85, 0x01]).0, stay(32).0);
    let mut data = per_thread();
    data.aux(100, 0, first.len(), RAW);
    data.aux(100, 0, second.len(), RAW);
    data.payload(100, 0, 0, &[first, second].concat());
    assert_eq!(board.history(&data, AT, &[]).0, "100: 0-8 gap 20-28");
}

#[test]
fn unframed_chunks_may_have_any_length_and_a_collision_is_a_gap() {
    let board = Board::new();
    let mut data = per_thread();
    assert_ne!(stay(0).0.len() % 8, 0);
    for (start, flags) in [(0, RAW), (8, RAW | COLLISION), (16, RAW)] {
        data.chunk(100, 0, &stay(start).0, flags);
    }
    assert_eq!(board.history(&data, AT, &[]).0, "100: 0-8 8-10 gap 10-18");
}

#[test]
fn a_barrier_is_a_gap_even_if_the_trace_seems_to_go_on() {
    let board = Board::new();
    let mut data = per_thread();
    data.chunk(100, 0, &stay(0).framed(0), OVERWRITE);
    let no_trace_on = Trace::new().at(None, AT + 8).interrupt(AT + 16);
    data.chunk(100, 0, &[&BARRIER[..], &no_trace_on.framed(0)].concat(), OVERWRITE);
    let (history, said) = board.history(&data, AT, &[]);
    assert_eq!(history, "100: 0-8 gap 8-10");
    assert!(said.contains("wrapped"), "{said}");
}

#[test]
fn a_snapshot_keeps_the_chunks_that_were_not_overwritten() {
    let board = Board::new();
    let mut data = per_thread();
    let chunks = [stay(0).framed(0), [stay(8).framed(0), stay(16).framed(0)].concat(), stay(24).framed(0)];
    for chunk in &chunks {
        data.aux(100, 0, chunk.len(), OVERWRITE);
    }
    let kept = 2 * chunks[0].len() - 16;
    data.payload(100, 0, kept as u64, &chunks.concat()[kept..]);
    assert_eq!(board.history(&data, AT, &[]).0, "100: 10-18 18-20");
    let (json, _) = info(&[&board.path("perf.data"), &"--sysroot", &board.0.path()]);
    assert_eq!(json["threads"][0]["lost_before"][0], "wrapped");
}

#[test]
fn payloads_without_aux_records_are_decoded_whole() {
    let board = Board::new();
    let mut data = per_thread();
    data.payload(100, 0, 0, &[stay(0).framed(0), stay(8).framed(0)].concat());
    assert_eq!(board.history(&data, AT, &[]).0, "100: 0-8 8-10");
}

#[test]
fn lost_records_are_a_gap() {
    let board = Board::new();
    let mut data = per_thread();
    data.chunk(100, 0, &stay(0).framed(0), 0);
    data.event(2, 0, (100, 0), &words(&[1, 5]));
    data.chunk(100, 0, &stay(8).framed(0), 0);
    let (history, said) = board.history(&data, AT, &[]);
    assert_eq!(history, "100: 0-8 gap 8-10");
    assert!(said.contains("Give perf a larger -m"), "{said}");
}

#[test]
fn kernel_addresses_in_user_trace_and_chunks_without_instructions_are_silent() {
    let board = Board::new();
    let mut data = per_thread();
    let sync = || Trace::new().at(None, 0xffff_8000_0810_0000);
    data.chunk(100, 0, &sync().runs(None, AT..AT + 8).framed(0), 0);
    data.chunk(100, 0, &sync().framed(0), 0);
    data.chunk(100, 0, &sync().runs(None, AT + 8..AT + 16).framed(0), 0);
    assert_eq!(board.history(&data, AT, &[]).0, "100: 0-8 8-10");
    assert_eq!(info(&[&board.path("perf.data"), &"--sysroot", &board.0.path()]).1, "");
}

#[test]
fn code_with_no_file_is_a_gap_that_is_reported() {
    let board = Board::new();
    let mut data = with_library(PerfData::new(CONTEXT_IDS));
    data.mmap(100, 0x90_0000, 7, "//anon", &[]);
    for range in [AT..AT + 8, 0x90_0000..0x90_0010, AT + 8..AT + 16] {
        data.slice(100, 0, range);
    }
    let (history, said) = board.history(&data, AT, &[]);
    assert_eq!(history, "100: 0-8 gap 8-10");
    assert!(
        said.contains("such as a JIT's, cannot be decoded: the trace entered it 1 time, first at 0x900000"),
        "{said}"
    );
}

/// Returns the functions that each thread was in, with the gaps between them.
fn functions(board: &Board, data: &PerfData, options: &[&str]) -> String {
    let file = board.path("perf.data");
    data.write(&file);
    let options: Vec<&dyn AsRef<std::ffi::OsStr>> = options.iter().map(|option| option as _).collect();
    let fixed: super::Arguments<'_> = &[&"decode", &"--format=instructions", &file, &"--sysroot", &board.0.path()];
    let listing = run(&[fixed, &options].concat()).stdout;
    let word = |line: &str| match line.split_once('<') {
        _ if line.starts_with("thread: ") => Some(line[8..11].to_owned()),
        _ if line.contains("may have changed") => Some("changed".into()),
        Some((_, symbol)) => Some(symbol[..1].into()),
        None => None,
    };
    listing.lines().filter_map(word).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_chunk_is_decoded_with_the_mappings_of_its_time() {
    let board = Board::new();
    let mut data = with_library(PerfData::new(CONTEXT_IDS));
    data.slice(100, 0, AT..AT + 4);
    // The mapping is replaced somewhere within this chunk.
    data.start(100, 0);
    data.mmap(100, AT - CODE, 5, "/b.so", &[]);
    data.chunk(100, 0, &Trace::new().runs(Some(100), AT + 4..AT + 8).framed(0), 0);
    data.slice(100, 0, AT + 8..AT + 12);
    assert_eq!(functions(&board, &data, &[]), "100 a changed b");
}

#[test]
fn code_that_was_writable_is_not_trusted_again() {
    let board = Board::new();
    let mut data = with_library(PerfData::new(CONTEXT_IDS));
    data.slice(100, 0, AT..AT + 4);
    data.mmap(100, AT - CODE, 7, "/a.so", &Board::A);
    data.mmap(100, AT - CODE, 5, "/a.so", &Board::A);
    data.slice(100, 0, AT + 4..AT + 8);
    assert_eq!(board.history(&data, AT, &[]).0, "100: 0-4");
    let (json, _) = info(&[&board.path("perf.data"), &"--sysroot", &board.0.path()]);
    assert_eq!(json["threads"][0]["lost_after"][0], "changed-code");
}

#[test]
fn a_child_has_its_parents_code_until_it_calls_exec() {
    let board = Board::new();
    let mut data = with_library(PerfData::new(CONTEXT_IDS));
    data.fork(100, 200);
    data.slice(200, 1, AT..AT + 4);
    data.exec(200, "other");
    data.mmap(200, AT - CODE, 5, "/b.so", &[]);
    data.slice(200, 1, AT + 4..AT + 8);
    data.slice(100, 0, AT..AT + 4);
    assert_eq!(functions(&board, &data, &[]), "100 a 200 a b");
    assert_eq!(functions(&board, &data, &["--pid=200"]), "200 a b");
    assert!(refusal(&[&board.path("perf.data"), &"--pid=7"]).contains("no process 7: it has 100, 200"));
    let (json, _) = info(&[&board.path("perf.data"), &"--sysroot", &board.0.path()]);
    assert_eq!((&json["threads"][1]["pid"], &json["threads"][1]["name"]), (&200.into(), &"other".into()));
}

#[test]
fn a_file_with_nothing_to_decode_says_why() {
    let board = Board::new();
    let file = board.path("perf.data");
    let mut data = per_thread();
    data.aux(100, 0, 64, OVERWRITE);
    assert!(board.history(&data, AT, &[]).1.contains("No snapshot was taken"));

    let mut data = per_thread();
    data.chunk(100, 0, &stay(0).framed_as(0x33), 0);
    assert!(board.history(&data, AT, &[]).1.contains("the trace is from the trace IDs 0x33"));

    data.records.clear();
    data.record(68, 0, &[]);
    data.write(&file);
    assert!(refusal(&[&file]).contains("it holds no ETM trace. Record it with `perf record -e cs_etm//u`"));
    data.record(70, 0, &words(&[4]));
    data.write(&file);
    assert!(refusal(&[&file]).contains("Arm SPE"));
}

#[test]
fn names_cannot_control_the_terminal() {
    let board = Board::new();
    let mut data = with_library(PerfData::new(CONTEXT_IDS));
    data.exec(100, "\x1b[2J");
    data.mmap(100, AT - CODE, 5, "/a.so", &[]);
    data.mmap(100, 0x90_0000, 5, "/\x1b[31m", &[]);
    data.slice(100, 0, AT..AT + 4);
    data.slice(100, 0, 0x90_0000..0x90_0004);
    let (_, said) = board.history(&data, AT, &[]);
    assert!(said.contains("[2J") && said.contains("[31m") && !said.contains('\x1b'), "{said:?}");
}
