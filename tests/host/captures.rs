//! Captures as their owners have them: raw bytes, Arm's dumps and snapshots, and firmware with interrupts.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::cases::{snapshot_of, write_snapshot};
use crate::harness::{etmdb, public_data};
use crate::support::{assert_in_order, run, succeed};
use crate::tools::replay;
use crate::traces::{expected_ranges, merged_ranges};

fn elf(path: impl AsRef<Path>, address: &str) -> [OsString; 2] {
    ["--elf".into(), format!("{}{address}", path.as_ref().display()).into()]
}

fn raw(path: impl AsRef<Path>, tracer: &str, code: &[OsString]) -> Vec<OsString> {
    [&[path.as_ref().into(), "--tracer".into(), tracer.into()], code].concat()
}

/// Returns a listing, and what was said of the input.
#[track_caller]
fn decode(input: &[OsString], options: &[&str]) -> (String, String) {
    let output = run(etmdb().arg("decode").args(input).args(options));
    assert!(output.status.success(), "{}", output.stderr);
    (output.stdout, output.stderr)
}

#[track_caller]
fn info(input: &[OsString]) -> Value {
    serde_json::from_str(&succeed(etmdb().args(["info", "--json"]).args(input))).unwrap()
}

fn saved(directory: &TempDir, bytes: &[u8]) -> PathBuf {
    let path = directory.path().join("capture.bin");
    fs::write(&path, bytes).unwrap();
    path
}

/// Returns what OpenCSD decodes for a source of a public trace.
fn by_opencsd(trace: &str, id: &str) -> Vec<(u64, u64, u64)> {
    let files = public_data(&format!("traces/{trace}/expected")).read_dir().unwrap().map(|file| file.unwrap().path());
    let mut files = files.filter(|file| file.to_str().unwrap().ends_with(&format!("{id}.gz")));
    expected_ranges(&files.next().unwrap())
}

fn tc2_kernel() -> [OsString; 2] {
    elf(public_data("traces/TC2/kernel_dump.bin"), "@0xc0008000")
}

fn ptm_code() -> Vec<OsString> {
    let dump = |name| public_data(&format!("traces/tc2-ptm-rstk-t32/mem_Cortex-A15_0_{name}.bin"));
    [elf(dump("0_VECTORS"), "@0x80000000"), elf(dump("1_RO_CODE"), "@0x80000278")].concat()
}

#[test]
#[ignore = "needs the public traces"]
fn a_cores_name_and_the_code_give_what_opencsd_does_with_every_register() {
    let cc1 = [
        (".init", "@0x4001d8"),
        (".text", "@0x400200"),
        ("__libc_freeres_fn", "@0x5ce9c0"),
        ("__libc_thread_freeres_fn", "@0x5cf610"),
        (".fini", "@0x5cf700"),
    ];
    let cc1 = cc1.map(|(name, at)| elf(public_data(&format!("traces/bugfix-exact-match/cc1{name}_dump.bin")), at));
    for (file, core, code, id, found) in [
        ("TC2/cstrace.bin", "cortex-a7", tc2_kernel().to_vec(), "0x11", "cycle accuracy on, context IDs off"),
        ("TC2/cstrace.bin", "Cortex-A15", tc2_kernel().to_vec(), "0x13", "PTM from trace ID 0x13."),
        ("tc2-ptm-rstk-t32/PTM_0_2.bin", "a15,ETMTRACEIDR=2", ptm_code(), "0x02", "return stack on"),
        ("bugfix-exact-match/cstrace.bin", "cortex-a57", cc1.concat(), "0x12", "formatter frames, with ETMv4"),
    ] {
        let input = raw(public_data(&format!("traces/{file}")), core, &code);
        let (ranges, notes) = decode(&input, &["--format", "ranges", "--trace-id", id]);
        assert!(merged_ranges(&ranges) == by_opencsd(file.split('/').next().unwrap(), &id[2..]), "{file}");
        assert_in_order(&notes, &[found]);
    }
}

#[test]
#[ignore = "needs the public traces"]
fn the_registers_that_it_names_leave_nothing_open() {
    let file = public_data("traces/tc2-ptm-rstk-t32/PTM_0_2.bin");
    let (ranges, notes) = decode(&raw(&file, "cortex-a15", &ptm_code()), &["--format", "ranges"]);
    let registers = notes.split_once("--tracer ").unwrap().1.split_once(".\n").unwrap().0;
    let (again, notes) = decode(&raw(&file, registers, &ptm_code()), &["--format", "ranges"]);
    assert!(again == ranges && !notes.contains("fits"), "{notes}");
}

#[test]
#[ignore = "needs the public traces"]
fn lost_bytes_cost_only_the_trace_around_them_and_add_no_instruction() {
    let (bytes, directory) = (fs::read(public_data("traces/TC2/cstrace.bin")).unwrap(), TempDir::new().unwrap());
    let executed = |bytes: &[u8]| {
        let input = raw(saved(&directory, bytes), "cortex-a7", &tc2_kernel());
        let (listing, notes) = decode(&input, &["--format", "instructions", "--trace-id", "0x10"]);
        let addresses = listing.lines().filter_map(|line| line.split_whitespace().nth(1)?.strip_prefix("0x"));
        (Vec::from_iter(addresses.map(String::from)), notes)
    };
    let (whole, _) = executed(&bytes);
    for (at, length) in [(6000, 1), (6001, 2), (7003, 7), (9000, 12)] {
        let (part, notes) = executed(&[&bytes[3..at], &bytes[at + length..]].concat());
        assert_in_order(&notes, &["the first whole one is at byte 13", "has lost bytes in one place"]);
        let head = part.iter().zip(&whole).take_while(|(a, b)| a == b).count();
        assert!(whole.ends_with(&part[head..]) && 2 * part.len() > whole.len(), "{length} bytes at {at}");
    }
}

/// The capture's program is not among the public traces, so its packets are compared.
#[test]
#[ignore = "needs the public traces"]
fn an_swo_capture_has_the_same_tail_wherever_it_is_cut_and_however_it_is_padded() {
    let (bytes, directory) = (fs::read(public_data("captures/stm32f105-swo.bin")).unwrap(), TempDir::new().unwrap());
    let packets = |input: &[OsString]| {
        let (listing, notes) = decode(input, &["--format", "packets"]);
        assert!(!notes.contains("code"), "{notes}");
        Vec::from_iter(listing.lines().skip(1).map(|line| line.trim_start().split_once("  ").unwrap().1.to_owned()))
    };
    let whole = packets(&raw(saved(&directory, &bytes), "cortex-m3", &[]));
    assert!(whole.len() > 500 && !whole.iter().any(|packet| packet.contains("bad")));
    for cut in 1..=64 {
        assert!(packets(&raw(saved(&directory, &bytes[cut..]), "cortex-m3", &[])) == whole, "cut at {cut}");
    }
    // No synchronisation point follows this loss.
    let part = packets(&raw(saved(&directory, &[&bytes[..7053], &bytes[7054..]].concat()), "cortex-m3", &[]));
    let sound = part.iter().zip(&whole).take_while(|(a, b)| a == b).count();
    assert!(sound > 400 && part[sound..].iter().all(|packet| !packet.contains("atoms")), "{:?}", &part[sound..]);
    for case in ["offset5", "half-sync"] {
        assert!(packets(&[public_data(&format!("cases/unaligned-frames/{case}")).into()]) == whole, "{case}");
    }
}

#[test]
fn what_cannot_be_read_as_a_raw_capture_says_what_to_do() {
    let (directory, snapshot) = (TempDir::new().unwrap(), snapshot_of("m-profile-tail-chain"));
    let file = saved(&directory, b"0x00000000 0x80000000\n");
    for (input, status, words) in [
        (vec![file.clone().into()], 1, "capture.bin --tracer cortex-m4 --elf firmware.elf"),
        (raw(&file, "cortex-m4", &[]), 1, "no synchronisation point of ETMv3"),
        (raw(&file, "cortex-m0", &[]), 2, "no core is known as \"cortex-m0\". These are: cortex-m3, "),
        (raw(&file, "m4,TRCIDR2=0x4", &[]), 2, "Those are: ETMCR, "),
        (raw(&file, "ETMCR=980", &[]), 2, "in hex after 0x"),
        (raw(&file, "a7,ETMCR=0xc", &[]), 2, "data trace cannot be decoded"),
        (raw(&file, "m4", &elf("code.bin", "@400000")), 2, "the base of 400000 is in doubt"),
        (raw(snapshot.path(), "m4", &[]), 1, "leave out --tracer"),
    ] {
        let output = run(etmdb().arg("info").args(&input));
        assert_eq!(output.status.code(), Some(status), "{}", output.stderr);
        assert_in_order(&output.stderr, &[words]);
    }
}

#[test]
fn a_setting_that_the_code_does_not_settle_is_asked_for() {
    // In nops, the header 0xa4 is nine instructions, or with cycle accuracy none.
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("code"), [0x00, 0xbf].repeat(256)).unwrap();
    let trace = [&[0, 0, 0, 0, 0, 0x80, 0x08, 0x21, 0x01, 0x10, 0, 0][..], &[0x88, 0xa4, 0x88]].concat();
    let input = raw(saved(&directory, &trace), "cortex-a7", &elf(directory.path().join("code"), "@0x1000"));
    let output = run(etmdb().arg("info").args(&input));
    assert_in_order(&output.stderr, &["does not settle the tracer's cycle accuracy", "ETMCR=0x0,", "ETMCR=0x1000,"]);
    assert_eq!(output.status.code(), Some(1));
}

#[test]
#[ignore = "needs the public traces"]
fn a_trace_dump_has_the_instructions_of_the_snapshot_of_the_same_run() {
    let snapshot = public_data("captures/arm-ds-snapshot");
    let code = elf(snapshot.join("mem_Cortex-M4_0_APP_CODE.bin"), "@0");
    let dump = [&[public_data("captures/arm-debugger-dump").into()], &code[..]].concat();
    assert_eq!(info(&dump)["instructions"], 679);
    let ranges = |input| merged_ranges(&decode(input, &["--format", "ranges"]).0);
    assert_eq!(ranges(&dump), ranges(&[snapshot.into()]));
}

#[test]
#[ignore = "needs the public traces"]
fn a_halted_core_is_the_end_of_history_and_its_stack_is_not_the_pasts() {
    let mut gdb = replay(&[public_data("captures/arm-ds-snapshot").into()]).debug();
    gdb.expect("output/x {$r0, $sp, $pc, $cpsr}", &["{0xbf4, 0x18000, 0xb84, 0x60000020}"]);
    gdb.expect("x/x 0x17ff0", &["0x80000000"]);
    assert!(!gdb.run("reverse-stepi").contains("gap"));
    gdb.expect_error("x/x 0x17ff0", &["Cannot access memory"]);
}

#[test]
fn the_registers_of_a_core_that_halted_elsewhere_are_not_used() {
    let snapshot = snapshot_of("m-profile-tail-chain");
    let (file, input) = (snapshot.path().join("cpu.ini"), [snapshot.path().into()]);
    let core = fs::read_to_string(&file).unwrap();
    for (pc, r0) in [("0x1000", "7"), ("0x1002", "<unavailable>")] {
        fs::write(&file, format!("{core}[regs]\nR0=7\nPC={pc}\nxPSR=0x01000000\n")).unwrap();
        let mut gdb = replay(&input).debug();
        assert_eq!(gdb.run("output $r0").trim(), r0);
        assert_eq!(gdb.server.log().contains("halted at 0x1002, and its trace does not end there"), r0 != "7");
    }
}

#[test]
#[ignore = "needs the public traces"]
fn a_file_at_a_fixed_address_does_not_move() {
    let case = public_data("cases/elf-dump-shifted");
    for input in [vec![case.clone().into()], [&[case.clone().into()], &elf(case.join("fw.elf"), "")[..]].concat()] {
        let summary = info(&input);
        assert!(summary["instructions"] == 13 && summary["images"][0]["load_address"] == "0x0", "{summary}");
    }
}

#[test]
#[ignore = "needs the public traces"]
fn an_interrupt_on_an_m_profile_core_leaves_no_frame_behind() {
    let case = public_data("cases/interrupt-frames");
    let mut gdb = replay(&[&[case.join("snapshot").into()], &elf(case.join("c.elf"), "")[..]].concat()).debug();
    gdb.run_all(&["break *0x1014", "reverse-continue"]);
    assert_eq!(gdb.expect("backtrace", &["#0", " work (", "#1", " _start ("]).lines().count(), 2);
    gdb.run_all(&["reverse-nexti", "reverse-nexti"]);
    gdb.expect("output $pc", &["0x1010 <work>"]);
    gdb.run_all(&["break *0x1020", "continue"]);
    gdb.expect("backtrace", &["SysTick_Handler", "<signal handler called>", "0x00001012 in work", "_start"]);
}

/// Links functions, each at its own address, into an ELF file with unwind tables.
fn firmware(directory: &Path, tools: &str, header: &str, functions: &[(u64, &str, &str)]) -> [OsString; 2] {
    let source = functions.iter().map(|(address, name, code)| {
        format!(".org {}\n.type {name}, %function\n{name}: .cfi_startproc; {code}; .cfi_endproc\n.size {name}, . - {name}\n", address - 0x1000)
    });
    fs::write(
        directory.join("firmware.s"),
        format!("{header}\n.cfi_sections .debug_frame\n{}", source.collect::<String>()),
    )
    .unwrap();
    let link = ["-nostdlib", "-static", "-Wl,-Ttext=0x1000,-e,0x1000,--build-id=none", "firmware.s", "-o", "firmware"];
    succeed(Command::new(format!("{tools}-gcc")).args(link).current_dir(directory));
    elf(directory.join("firmware"), "")
}

#[test]
fn a_chained_handler_has_the_same_interrupted_code_below_it() {
    for (case, main) in
        [("m-profile-tail-chain", "nop; nop; nop; b main"), ("etm3-m-profile-tail-chain", "nop; nop; nop; nop")]
    {
        let snapshot = snapshot_of(case);
        let functions = [(0x1000, "main", main), (0x1010, "tick", "nop; bx lr"), (0x1018, "uart", "nop; nop; bx lr")];
        let code = firmware(snapshot.path(), "arm-linux-gnueabihf", ".syntax unified; .thumb", &functions);
        let mut gdb = replay(&[&[snapshot.path().into()], &code[..]].concat()).debug();
        for (address, handler) in [("0x101a", "uart"), ("0x1012", "tick")] {
            gdb.run_all(&[&format!("tbreak *{address}"), "reverse-continue"]);
            let stack = gdb.expect("backtrace", &[handler, "#1  <signal handler called>", "#2  0x00001004 in main"]);
            assert!(!stack.contains("#3"), "{stack}");
        }
        gdb.run_all(&["tbreak *0x1004", "continue"]);
        assert!(!gdb.expect("backtrace", &["#0  0x00001004 in main"]).contains("#1"));
        gdb.run("reverse-nexti");
        gdb.expect("output $pc", &["0x1002 <main+2>"]);
        gdb.run("nexti");
        gdb.expect("output $pc", &["0x1004 <main+4>"]);
    }
}

#[test]
fn next_goes_over_an_interrupt_on_an_a_profile_core() {
    let a64 = (
        "aarch64-linux-gnu",
        0x31,
        [
            "nop; bl work; b main",
            "str x30, [sp, -16]!; .cfi_def_cfa_offset 16; .cfi_offset 30, -16; nop; nop; nop; ldr x30, [sp], 16; ret",
            "nop; eret",
        ],
    );
    let a32 = (
        "arm-linux-gnueabihf",
        0x21,
        [
            "nop; bl work; b main",
            "push {r4, lr}; .cfi_def_cfa_offset 8; .cfi_offset 14, -4; nop; nop; nop; nop; pop {r4, pc}",
            "nop; subs pc, lr, #4",
        ],
    );
    for (tools, context, [main, work, handler]) in [a64, a32] {
        let directory = TempDir::new().unwrap();
        let functions =
            [(0x1000, "main", main), (0x1020, "work", work), (0x1040, "vector", "b irq"), (0x1060, "irq", handler)];
        let code = firmware(directory.path(), tools, "", &functions);
        let address = |header, address: u32| [header, (address >> 2) as u8 & 0x7f, (address >> 9) as u8, 0, 0];
        let trace: [&[u8]; 11] = [
            &[0; 11],
            &[0x80, 0x01, 0x01, 0x00, 0x04],
            &address(0x82, 0x1000),
            &[context, 0xf7, 0x06, 0x1d],
            &address(0x9a, 0x1028),
            &address(0x9a, 0x1040),
            &[0xf7, 0xf7],
            &address(0x9a, 0x1028),
            &[0xf7],
            &address(0x9a, 0x1008),
            &[0xf7],
        ];
        write_snapshot(directory.path(), &trace.concat(), &[]);
        fs::write(directory.path().join("code.bin"), []).unwrap();
        let mut gdb = replay(&[&[directory.path().into()], &code[..]].concat()).debug();
        gdb.run_all(&["tbreak *0x1064", "reverse-continue"]);
        gdb.expect("backtrace", &["irq", "#1  <signal handler called>", "1028 in work", "1008 in main"]);
        gdb.run_all(&["tbreak *0x1028", "continue", "reverse-nexti"]);
        gdb.expect("output $pc", &["0x1024 <work+4>"]);
        gdb.run("nexti");
        gdb.expect("output $pc", &["0x1028 <work+8>"]);
        gdb.run("reverse-stepi");
        gdb.expect("backtrace", &["1064 in irq", "1028 in work", "1008 in main"]);
    }
}

#[test]
#[ignore = "needs the public traces"]
fn callers_outlast_a_call_that_left_the_filter() {
    let case = public_data("cases/filtered-trace-backtrace");
    let mut gdb = replay(&[&[case.join("perf.data").into()], &elf(case.join("call"), "")[..]].concat()).debug();
    gdb.run_all(&["break compare", "reverse-continue"]);
    assert!(!gdb.run("backtrace").contains("outer"));
    gdb.run_all(&["delete", "break leaf", "reverse-continue"]);
    gdb.expect("backtrace", &["#0  leaf", "#1", " inner", "#2", " outer", "#3", " main"]);
}

#[test]
#[ignore = "needs the public traces"]
fn perf_data_files_give_their_instructions_or_the_true_reason() {
    let case = public_data("cases/kernel-map-hides-user-code");
    assert_eq!(
        info(&[&[case.join("perf.data").into()], &elf(case.join("call"), "")[..]].concat())["instructions"],
        191
    );

    // The C library that it ran may not be on this machine, so the packets are counted.
    let (listing, _) = decode(&[public_data("cases/reserved-trace-ids/perf.data").into()], &["--format", "packets"]);
    assert!(listing.split("source: trace ID 0x7").nth(1).is_some_and(|packets| packets.contains("atoms")));

    let summary = info(&[public_data("captures/perf_with_recording_process.data").into()]);
    let missing = summary["missing_code"].as_array().unwrap();
    assert!(missing.iter().any(|it| it["file"] == "/data/local/tmp/simpleperf" && it["first_address"] == "0x503f40"));
    let output = run(etmdb().arg("info").arg(public_data("captures/stripped-perf.data")));
    assert_in_order(&output.stderr, &["`perf inject --strip` removed its trace"]);
}
