//! Kernel trace, against a `--kcore` directory and against vmlinux.

use std::fs;
use std::path::PathBuf;

use super::model::{Board, CONTEXT_IDS, PerfData, Trace, words};
use super::{compile, run};
use crate::harness::{Server, public_data};
use crate::support::assert_in_order;
use crate::traces::{expected_ranges, merged_ranges};

const JUNO_TEXT: u64 = 0xffff_ffc0_0008_1000;
const LINKED: u64 = 0xffff_8000_0801_0000;
const LOADED: u64 = 0xffff_a123_4561_0000;
const MODULE: u64 = 0xffff_a123_0000_0000;
const NOP: [u8; 4] = 0xd503_201f_u32.to_le_bytes();

/// Returns an ELF core with one segment.
fn kcore(address: u64, code: &[u8]) -> Vec<u8> {
    let header = words(&[0x0001_0102_464c_457f, 0, 0x1_00b7_0004, 0, 64, 0, 0x0038_0040_0000_0000, 1]);
    let size = code.len() as u64;
    [&header[..], &words(&[7 << 32 | 1, 120, address, 0, size, size, 4096]), code].concat()
}

fn directory(board: &Board, data: &PerfData, kcore: &[u8], kallsyms: &str, modules: &str) -> PathBuf {
    fs::create_dir_all(board.path("out/kcore_dir")).unwrap();
    data.write(&board.path("out/data"));
    for (name, content) in [("kcore", kcore), ("kallsyms", kallsyms.as_bytes()), ("modules", modules.as_bytes())] {
        fs::write(board.path("out/kcore_dir").join(name), content).unwrap();
    }
    board.path("out")
}

fn in_kernel(mut data: PerfData, text: u64) -> PerfData {
    data.flags &= !PerfData::EXCLUDE_KERNEL;
    data.kernel_mmap(text..text + 0x100_0000, "[kernel.kallsyms]_text");
    data
}

#[test]
#[ignore = "needs the public traces"]
fn junos_kernel_decodes_as_in_opencsd() {
    let (board, juno) = (Board::new(), public_data("traces/juno_r1_1"));
    let mut data = in_kernel(PerfData::new(0xc1), JUNO_TEXT);
    for cpu in 0..6 {
        data.event(21, 0, (0, cpu), &words(&[0x10 + u64::from(cpu)]));
    }
    data.chunk(0, 0, &fs::read(juno.join("cstrace.bin")).unwrap(), 0);
    let image = kcore(JUNO_TEXT, &fs::read(juno.join("kernel_dump.bin")).unwrap());
    let out = directory(&board, &data, &image, "", "");

    for id in ["0x10", "0x11", "0x13", "0x15"] {
        let listing = run(&[&"decode", &out, &"--format=ranges", &"--trace-id", &id]).stdout;
        assert!(merged_ranges(&listing) == expected_ranges(&juno.join(format!("expected/ETB_0.{id}.gz"))), "{id}");
    }
}

#[test]
fn a_copy_of_the_kernel_replays_in_gdb_with_symbols() {
    let board = Board::new();
    let mut data = in_kernel(PerfData::new(CONTEXT_IDS), LOADED);
    data.slice(100, 0, LOADED + 0x7c..LOADED + 0x90);
    let kallsyms = format!("{LOADED:x} T first\n{:x} t second\n{:x} T third\n", LOADED + 0x80, LOADED + 0xc0);
    let out = directory(&board, &data, &kcore(LOADED, &NOP.repeat(64)), &kallsyms, "");

    let mut gdb = Server::replay(&out).debug();
    gdb.expect("reverse-continue", &["No more reverse-execution history"]);
    gdb.expect("info symbol $pc", &["first + 124 in section .text"]);
    gdb.run("stepi");
    gdb.expect("bt 1", &["#0 ", " in second"]);
}

#[test]
fn vmlinux_is_moved_to_where_the_kernel_was() {
    let board = Board::new();
    let source = ".globl _text\n_text:\nnop\n.globl schedule\nschedule:\n.rept 64\nnop\n.endr\n";
    fs::write(board.path("head.s"), source).unwrap();
    let mut data = in_kernel(PerfData::new(CONTEXT_IDS), LOADED);
    data.kernel_mmap(MODULE..MODULE + 0x1000, "/lib/modules/sound.ko");
    data.slice(100, 0, MODULE..MODULE + 8);
    data.slice(100, 0, LOADED + 4..LOADED + 16);
    // Kernels are linked both ways.
    for kind in ["-static", "-shared"] {
        let link = format!("-Wl,-e,_text,-Ttext={LINKED:#x},-Ttext-segment={:#x}", LINKED - 0x1_0000);
        compile(&board.path("head.s"), &board.path("vmlinux"), &["-nostdlib", kind, &link]);
        let (history, said) = board.history(&data, LOADED, &[&"--vmlinux", &board.path("vmlinux")]);
        assert_eq!(history, "100: 4-10");
        assert_in_order(&said, &["vmlinux lacks the patches", "/lib/modules/sound.ko is missing", "--kcore"]);

        let server = Server::start("replay", |etmdb| {
            etmdb.arg(board.path("perf.data")).arg("--vmlinux").arg(board.path("vmlinux"))
        });
        let mut gdb = server.debug();
        gdb.run("reverse-stepi");
        gdb.expect("info symbol $pc", &["schedule + 8 in section .text"]);
    }
}

#[test]
fn text_pokes_apply_from_their_own_time() {
    let board = Board::new();
    let jump = 0x1400_0004_u32.to_le_bytes();
    let mut data = in_kernel(PerfData::new(CONTEXT_IDS), LOADED);
    data.slice(100, 0, LOADED..LOADED + 12);
    data.start(100, 0);
    data.event(20, 1, (100, 0), &[&words(&[LOADED + 4])[..], &[4, 0, 4, 0], &NOP, &jump, &[0; 4]].concat());
    data.chunk(100, 0, &Trace::new().runs(Some(100), LOADED..LOADED + 12).framed(0), 0);
    data.start(100, 0);
    let taken = Trace::new().bytes(&[0x04]).at(Some(100), LOADED).bytes(&[0xf7]).interrupt(LOADED + 24);
    data.chunk(100, 0, &taken.framed(0), 0);
    data.slice(100, 0, MODULE..MODULE + 4);

    let modules = format!("sound 4096 0 - Live {MODULE:#x}\n");
    let out = directory(&board, &data, &kcore(LOADED, &NOP.repeat(64)), "", &modules);
    let output = run(&[&"decode", &out, &"--format=ranges"]);
    let range = |start: u64, end: u64| format!("{:#x} {:#x} ", LOADED + start, LOADED + end);
    assert_in_order(&output.stdout, &[&range(0, 12), &range(0, 4), "may have changed", &range(0, 8), &range(20, 24)]);
    assert!(output.stderr.contains("[sound] is missing"), "{}", output.stderr);
}
