//! Tests of the board itself. They use no etmdb code: Linux perf records, and OpenCSD inside perf decodes.

use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::time::Duration;

use crate::bench::{Bench, compiler};
use crate::guest::{GUEST_PORT, Guest};
use crate::stretches::{assert_same_instructions, assert_stretches_ran};
use crate::support;

const PERF_RECORD: &str = "perf record -q -N -B --no-bpf-event";
const BARRIER: [u8; 4] = [0xff, 0xff, 0xff, 0x7f];

type Symbols = HashMap<String, u64>;

/// An exception's name in OpenCSD, and its preferred return address.
type Exception = (String, u64);

fn succeed(guest: &Guest, command: &str) -> String {
    let (status, output) = guest.run(command);
    assert_eq!(status, 0, "`{command}` failed:\n{output}\n{}", guest.console());
    output
}

fn hex(text: &str) -> u64 {
    u64::from_str_radix(text.trim(), 16).unwrap_or_else(|_| panic!("not an address: {text:?}"))
}

/// Builds `programs/NAME.c` as `/share/NAME`.
fn compile(guest: &Guest, name: &str, flags: &[&str]) -> Symbols {
    let program = guest.share().join(name);
    let mut gcc = compiler("aarch64-linux-gnu-gcc");
    gcc.args(["-O1", "-Wall", "-Wextra", "-Werror"]).args(flags).arg(format!("{name}.c"));
    support::succeed(gcc.arg("-o").arg(&program));

    let table = support::succeed(Command::new("aarch64-linux-gnu-nm").arg("--defined-only").arg(program));
    let symbol = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        (fields[2].to_owned(), hex(fields[0]))
    };
    table.lines().map(symbol).collect()
}

/// Writes `/share/perf.data` with these terms of the event, and with the address layout that steplog gives the program.
fn record(bench: &Bench, terms: &str, command: &str) {
    bench.set("/proc/sys/kernel/randomize_va_space", 0);
    succeed(bench, &format!("{PERF_RECORD} -e cs_etm/{terms}/u --per-thread -o perf.data {command}"));
}

/// Runs a command whose output is long: writing it straight to the host is slow.
fn long_output(guest: &Guest, command: &str) -> String {
    succeed(guest, &format!("{command} >/tmp/output && cp /tmp/output /share/output"));
    String::from_utf8_lossy(&fs::read(guest.share().join("output")).unwrap()).into_owned()
}

fn traced_instructions(guest: &Guest) -> Vec<u64> {
    long_output(guest, "perf script -i perf.data --itrace=Zi1i -F ip").lines().map(hex).collect()
}

/// Returns OpenCSD's line for each packet, from the packet's name on.
fn traced_packets(guest: &Guest) -> Vec<String> {
    let dump = long_output(guest, "perf report -D -i perf.data");
    dump.lines().filter_map(|line| Some(line.split_once(";\tI_")?.1.to_owned())).collect()
}

fn traced_exceptions(guest: &Guest) -> Vec<Exception> {
    let exception = |pair: &[String]| {
        let name = pair[0].split_once("EXCEPT : Exception.;")?.1.split(';').next()?;
        let address = pair[1].split_once("Addr=0x")?.1.split([';', ' ']).next()?;
        Some((name.trim().to_owned(), hex(address)))
    };
    traced_packets(guest).windows(2).filter_map(exception).collect()
}

/// Returns how often packets follow one another whose lines have these pieces, one each.
fn count_runs(packets: &[String], pieces: &[&str]) -> usize {
    let has_pieces = |run: &&[String]| run.iter().zip(pieces).all(|(packet, piece)| packet.contains(piece));
    packets.windows(pieces.len()).filter(has_pieces).count()
}

fn stepped_instructions(guest: &Guest, command: &str) -> Vec<u64> {
    // perf adds to the environment, which the C library's start-up code walks, so it starts this run too.
    let steplog = format!("steplog --skip-emulated steps {command}");
    succeed(guest, &format!("{PERF_RECORD} -e dummy:u --per-thread -o /tmp/dummy.data {steplog}"));
    fs::read_to_string(guest.share().join("steps")).unwrap().lines().map(hex).collect()
}

#[track_caller]
fn assert_exceptions(traced: &[Exception], expected: &[(&str, u64)]) {
    let mut rest = traced.iter();
    for &(name, address) in expected {
        let found = rest.any(|exception| exception.0 == name && exception.1 == address);
        assert!(found, "no {name} at {address:#x}, in order, in {traced:x?}");
    }
}

fn check_trace_against_steps(options: &str, flags: &[&str]) {
    let guest = Bench::take_with(options);
    let symbols = compile(&guest, "exceptions", flags);
    let stepped = stepped_instructions(&guest, "./exceptions");
    record(&guest, "", "./exceptions");

    let runs = |label: &str| stepped.iter().filter(|&&pc| pc == symbols[label]).count();
    assert_eq!(["main", "at_page_fault"].map(runs), [1, 1]);
    assert_eq!(["at_bad_store", "at_undefined", "at_emulated", "at_brk"].map(runs), [0; 4]);
    assert_eq!(runs("skip_fault"), 4);
    assert_same_instructions(&traced_instructions(&guest), &stepped);

    let expected = [
        ("Call", symbols["after_system_call"]),
        ("Data Fault", symbols["at_page_fault"]),
        ("Data Fault", symbols["at_bad_store"]),
        ("Trap", symbols["at_undefined"]),
        ("Trap", symbols["at_emulated"]),
        ("Inst Debug", symbols["at_brk"]),
        ("Inst Fault", 0xdead_0000),
    ];
    assert_exceptions(&traced_exceptions(&guest), &expected);
}

#[test]
fn trace_equals_single_step_log() {
    check_trace_against_steps("", &["-static"]);
}

#[test]
fn trace_equals_single_step_log_with_pointer_authentication() {
    check_trace_against_steps("--cpu max", &["-static", "-march=armv8.3-a", "-mbranch-protection=pac-ret+leaf"]);
}

/// The packets of the first two habits and of the short exception are those of OpenCSD's trace `juno-uname-002`.
#[test]
fn each_habit_shows_in_the_packets_and_leaves_the_trace_true() {
    let guest = Bench::take();
    compile(&guest, "exceptions", &["-static"]);
    let stepped = stepped_instructions(&guest, "./exceptions");
    let sync = ["ASYNC", "TRACE_INFO"];
    let habits: [(&str, &[&str]); 7] = [
        ("a53-zero-opening", &[sync[0], sync[1], "Addr=0x0000000000000000", "TRACE_ON", "ADDR_CTXT"]),
        ("a53-opening", &[sync[0], sync[1], "64 bit, IS0.; Addr=0xFFFF", "TRACE_ON", "ADDR_CTXT"]),
        ("trace-on-in-sync", &[sync[0], sync[1], "TRACE_ON", "CTXT :", "ADDR_L_64", "ATOM", "TIMESTAMP"]),
        ("dense-timestamps", &["ATOM_F1", "TIMESTAMP", "ATOM_F1", "TIMESTAMP", "ATOM_F1", "TIMESTAMP"]),
        ("short-exception", &["ATOM", "Inst Fault; Ret Addr Follows, Match Prev", "Addr=0x00000000DEAD0000"]),
        ("leaving-address", &["EXCEPT :", "ADDR", "EL1"]),
        ("early-exception", &[]),
    ];
    record(&guest, "timestamp", "./exceptions");
    let plain = traced_packets(&guest);
    for (habit, run) in habits {
        guest.habits(habit);
        record(&guest, "timestamp", "./exceptions");
        assert_same_instructions(&traced_instructions(&guest), &stepped);
        if !run.is_empty() {
            let packets = traced_packets(&guest);
            assert!(count_runs(&plain, run) == 0 && count_runs(&packets, run) > 0, "{habit}: {packets:#?}");
        }
    }

    // Only a long time slice has a periodic point. A slice ends with a timestamp, and such a point follows a branch.
    guest.habits("trace-on-in-sync");
    record(&guest, "timestamp", "/tmp/churn 8 alone");
    let packets = traced_packets(&guest);
    let periodic = |before| count_runs(&packets, &[before, sync[0], sync[1], "TRACE_ON", "CTXT :", "ADDR_L_64"]);
    assert!(periodic("ATOM") + periodic("ADDR") > 0);
}

/// The recovery is that of `juno-uname-002` too.
#[test]
fn an_overflow_loses_trace_and_says_so() {
    let guest = Bench::take();
    compile(&guest, "exceptions", &["-static"]);
    let stepped = stepped_instructions(&guest, "./exceptions");
    guest.habits("overflow=100");
    record(&guest, "", "./exceptions");
    let packets = traced_packets(&guest);
    assert_eq!(count_runs(&packets, &["OVERFLOW"]), guest.losses());
    assert!(count_runs(&packets, &["OVERFLOW", "ASYNC", "TRACE_INFO", "TRACE_ON", "ADDR_CTXT"]) > 0);

    // perf does not mark the gaps, so each instruction is a stretch here.
    let traced = traced_instructions(&guest);
    assert!((stepped.len() / 4..stepped.len()).contains(&traced.len()), "{} of {}", traced.len(), stepped.len());
    assert_stretches_ran(&Vec::from_iter(traced.iter().map(|&pc| vec![pc])), &stepped);
}

#[test]
fn debugger_adds_only_exceptions_to_the_trace() {
    let guest = Bench::take();
    let symbols = compile(&guest, "debugged", &["-static"]);
    let between_marks = |all: Vec<u64>| all.split(|&pc| pc == symbols["mark"]).nth(1).unwrap().to_vec();

    let mut expected = between_marks(stepped_instructions(&guest, "./debugged"));
    let read = expected.iter().position(|&pc| pc == symbols["at_read"]).unwrap();
    expected.insert(read, symbols["at_read"]);
    record(&guest, "", "./debugged under-debugger");
    assert_same_instructions(&between_marks(traced_instructions(&guest)), &expected);

    let expected = [
        ("Inst Debug", symbols["after_steps"]),
        ("Inst Debug", symbols["at_breakpoint"]),
        ("Inst Debug", symbols["at_breakpoint"] + 4),
        ("Data Debug", symbols["at_watched_store"]),
        ("Inst Debug", symbols["at_watched_store"] + 4),
    ];
    assert_exceptions(&traced_exceptions(&guest), &expected);
}

#[test]
fn sinks_keep_the_newest_frames() {
    const ETF_SIZE: usize = 64 << 10;
    let guest = Bench::take();
    let frames: Vec<u8> = (0..ETF_SIZE as u128 / 8).flat_map(|n| (n | 0xfeed << 112).to_le_bytes()).collect();
    fs::write(guest.share().join("frames"), &frames).unwrap();
    guest.habits("silent");

    let recording = |sink| {
        succeed(&guest, "feed frames");
        record(&guest, sink, "true");
        fs::read(guest.share().join("perf.data")).unwrap()
    };
    let holds = |file: &[u8], part: &[u8]| file.windows(part.len()).any(|window| window == part);

    assert!(holds(&recording("@tmc_etr0"), &frames));

    let wrapped = recording("@tmc_etf0");
    let (lost, kept) = frames.split_at(frames.len() - ETF_SIZE + 16);
    assert!(holds(&wrapped, &[&BARRIER.repeat(4), kept].concat()));
    assert!(!holds(&wrapped, &lost[..16]));
}

#[test]
fn jobs_run_dynamic_programs_and_take_signals() {
    let guest = Bench::take();
    compile(&guest, "exceptions", &[]);
    assert_eq!(guest.run("./exceptions"), (0, String::new()));
    assert_eq!(guest.run("echo out; echo error >&2; exit 3"), (3, "out\nerror\n".to_owned()));

    let job = guest.spawn("echo started; exec sleep 1000");
    job.wait_for_output("started");
    succeed(&guest, &format!("kill -INT {}", job.pid()));
    assert_eq!(job.wait(), 130);
}

#[test]
fn port_leads_to_the_guest() {
    let guest = Bench::take();
    let listener = guest.spawn(&format!("nc -l -p {GUEST_PORT} -e echo hello"));
    guest.wait_for_listener();

    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, guest.port())).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let mut greeting = [0; 6];
    stream.read_exact(&mut greeting).unwrap();
    assert_eq!(&greeting, b"hello\n");
    assert_eq!(listener.wait(), 0);
}
