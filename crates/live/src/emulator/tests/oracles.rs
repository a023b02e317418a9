//! The decoded trace against QEMU's own log of each instruction, and against OpenCSD's reading of the same bytes.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::Command;

use etmdb_core::{Address, Signal, StopReason};

use super::past::{Past, assert_same};
use super::{Built, Qemu, Session, build, opencsd, repeatable};

/// The log has a line for each instruction that QEMU set out to run, and another if it then did not.
fn logged(log: &Path) -> Vec<Address> {
    let mut addresses = Vec::new();
    for line in fs::read_to_string(log).unwrap().lines() {
        if line.starts_with("Trace ") {
            addresses.push(Address(u64::from_str_radix(line.split('/').nth(1).unwrap(), 16).unwrap()));
        } else if line.starts_with("Stopped execution") {
            addresses.pop();
        }
    }
    addresses
}

/// Records with one instruction to a block, which is what makes the log exact.
fn record_beside_log(program: &Built, args: &[OsString]) -> Past {
    let log = program.directory.path().join("log");
    let help = Qemu::command(program.target).arg("-h").output().unwrap().stdout;
    let newer = String::from_utf8_lossy(&help).contains("-one-insn-per-tb");
    let qemu = |qemu: &mut Command| {
        repeatable(qemu);
        qemu.arg(if newer { "-one-insn-per-tb" } else { "-singlestep" }).args(["-d", "exec,nochain", "-D"]).arg(&log);
    };

    let mut session = Session::start_under(qemu, program, args, false);
    let mut faults = Vec::new();
    session.finish(None, |_, stop| {
        if matches!(stop.reason, StopReason::Signal(Signal(libc::SIGSEGV | libc::SIGILL))) {
            faults.push(logged(&log).len() - 1);
        }
    });
    let mut expected = logged(&log);
    for &fault in faults.iter().rev() {
        expected.remove(fault);
    }
    let past = Past::of(&session.chunks);
    assert_same(&past.addresses(), &expected);
    past
}

pub fn check(program: &Built, args: &[OsString]) -> Past {
    let past = check_any_length(program, args);
    assert!(past.instructions.len() > 1000);
    past
}

pub fn check_any_length(program: &Built, args: &[OsString]) -> Past {
    let expected = record_beside_log(program, args);
    let [past, _] = [false, true].map(|return_stack| {
        let mut session = Session::start_under(repeatable, program, args, return_stack);
        session.finish(None, |_, _| {});
        let past = Past::of(&session.chunks);
        assert_same(&past.addresses(), &expected.addresses());
        assert_same(&session.chunks.iter().flat_map(opencsd::instructions).collect::<Vec<_>>(), &past.addresses());
        past
    });
    past
}

#[test]
fn branches_static_unoptimised() {
    check(&build("branches.c", &["-O0", "-static"]), &[]);
}

#[test]
fn branches_dynamic_optimised() {
    check(&build("branches.c", &["-O2", "-march=armv8.1-a"]), &[]);
}

#[test]
fn cpp_exceptions_static_pie_unoptimised() {
    check(&build("exceptions.cpp", &["-O0", "-static-pie"]), &[]);
}

#[test]
fn cpp_exceptions_dynamic_optimised() {
    check(&build("exceptions.cpp", &["-O2", "-no-pie"]), &[]);
}

#[test]
fn signals_and_faults_unoptimised() {
    check(&build("signals.c", &["-O0"]), &[]);
}

#[test]
fn signals_and_faults_optimised() {
    check(&build("signals.c", &["-O2", "-static"]), &[]);
}

#[test]
fn rewritten_code_is_exact() {
    let past = check(&build("jit.c", &["-O2", "-static"]), &[]);
    let generated = past.addresses().into_iter().enumerate().filter(|&(i, at)| past.code_at(i).module(at).is_none());
    // Each round is a move, one more addition than the last, a branch and a return.
    assert_eq!(generated.count(), 4 + 5 + 6 + 7 + 8);
}

#[test]
fn libraries_that_share_an_address_keep_their_own_code() {
    // QEMU does not reuse a freed address unless it is asked for.
    let at = "-Wl,-Ttext-segment=0x20000000";
    let libraries = ["-DFIRST", "-DSECOND"].map(|which| build("library.c", &["-shared", "-fPIC", at, which]));
    let args = [0, 1, 0].map(|index| libraries[index].path.clone().into());
    let past = check(&build("loader.c", &["-O0"]), &args);
    let entered = past.addresses().into_iter().enumerate().filter_map(|(index, address)| {
        let function = past.code_at(index).function(address).filter(|function| function.range.start == address)?;
        Some(function.name().to_string()).filter(|name| name == "first_work" || name == "second_work")
    });
    assert_eq!(entered.collect::<Vec<_>>(), ["first_work", "second_work", "first_work"]);
}
