//! What simpleperf writes, and Android's libraries.

use std::fs;
use std::process::Command;

use super::model::{AT, Board, CODE, PerfData, Trace, with_library, words};
use super::run;
use crate::support::{assert_in_order, succeed};

/// Returns a zstd frame of one raw block.
fn zstd(bytes: &[u8]) -> Vec<u8> {
    [b"\x28\xb5\x2f\xfd\0\0", &(bytes.len() << 3 | 1).to_le_bytes()[..3], bytes].concat()
}

/// Lists the calls of a file that has simpleperf's features: its meta information, and these records as `init_map`.
fn calls(board: &Board, data: &PerfData, init_map: &[u8]) -> String {
    let file = board.path("perf.data");
    data.write(&file);
    let mut bytes = fs::read(&file).unwrap();
    bytes[72 + 16] = 1 << 1 | 1 << 6;
    let start = bytes.len() as u64 + 32;
    bytes.extend([&words(&[start, 0, start, init_map.len() as u64]), init_map].concat());
    fs::write(&file, bytes).unwrap();
    let output = run(&[&"decode", &file, &"--sysroot", &board.0.path()]);
    output.stdout + &output.stderr
}

fn with_four_instructions(mut data: PerfData) -> PerfData {
    data.slice(100, 0, AT..AT + 16);
    data
}

fn new_file() -> PerfData {
    PerfData::new(0xc1)
}

#[test]
fn compressed_trace_and_the_mappings_of_running_processes_are_read() {
    let (board, trace) = (Board::new(), Trace::new().runs(Some(100), AT..AT + 16).framed(0));
    let mappings = &with_library(new_file()).records[new_file().records.len()..];
    let mut packed = new_file();
    packed.records.clear();
    packed.record(81, 0, &zstd(mappings));
    for init_map in [mappings, &packed.records] {
        let mut data = new_file();
        // These are later than the records of the mappings.
        data.exec(200, "first");
        data.exec(300, "second");
        data.start(100, 0);
        let offset = data.aux(100, 0, trace.len(), 0);
        data.payload(100, 0, offset, &zstd(&trace));
        assert_in_order(&calls(&board, &data, init_map), &["thread: 100", "\ta\tinst 1,4\n"]);
    }
}

#[test]
fn a_library_in_an_apk_is_found_by_its_offset_and_by_its_name() {
    let board = Board::new();
    let store = "import zipfile
with zipfile.ZipFile('base.apk', 'w') as apk:
    apk.writestr('classes.dex', 'dex')
    apk.write('b.so', 'lib/b.so')
    apk.write('a.so', 'lib/a.so')";
    succeed(Command::new("python3").args(["-c", store]).current_dir(board.0.path()));
    let (apk, library) = (fs::read(board.path("base.apk")).unwrap(), fs::read(board.path("a.so")).unwrap());
    let offset = memchr::memmem::find(&apk, &library).unwrap() as u64;
    for (path, offset) in [("/base.apk", offset), ("/base.apk!/lib/a.so", 0)] {
        let mut data = new_file();
        let mut name = path.as_bytes().to_vec();
        name.resize(24, 0);
        data.event(1, 2, (100, 0), &[words(&[100 << 32 | 100, AT - CODE, 0x1800, offset]), name].concat());
        assert_in_order(&calls(&board, &with_four_instructions(data), &[]), &["thread: 100", "\ta\tinst 1,4\n"]);
    }
}

#[test]
fn a_local_function_has_its_name_from_mini_debug_info() {
    let (board, data) = (Board::new(), with_four_instructions(with_library(new_file())));
    let shell = |command| succeed(Command::new("sh").args(["-ec", command]).current_dir(board.0.path()));
    shell("aarch64-linux-gnu-objcopy --only-keep-debug a.so symbols; xz symbols; aarch64-linux-gnu-strip a.so");
    assert_in_order(&calls(&board, &data, &[]), &["\t??\tinst 1,4\n"]);
    shell("aarch64-linux-gnu-objcopy --add-section .gnu_debugdata=symbols.xz a.so");
    assert_in_order(&calls(&board, &data, &[]), &["\ta\tinst 1,4\n"]);
}
