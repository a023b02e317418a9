//! The AArch64 build as the host of a replay, for which Cranelift makes other code. QEMU's user mode runs it.

use std::process::Command;

use crate::bench::compiler;
use crate::launcher::ETMDB;
use crate::support::gdb::Gdb;
use crate::support::{self, quoted};

#[test]
fn machine_code_for_aarch64_gives_the_values_that_the_program_computed() {
    let directory = tempfile::tempdir().unwrap();
    let [program, recording, calls] = ["service", "run.etmdb", "calls"].map(|name| directory.path().join(name));
    let flags = ["../../programs/values/long_service.c", "-g", "-O0", "-static", "-o"];
    support::succeed(compiler("aarch64-linux-gnu-gcc").args(flags).arg(&program));
    let mut record = Command::new(env!("CARGO_BIN_EXE_etmdb"));
    record.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    support::run(record.args(["record", "--emulate", "-o"]).arg(&recording).arg(&program).arg("100000"));

    let mut gdb = Gdb::start();
    let server = format!("qemu-aarch64 -strace -D {} {}", quoted(&calls), quoted(ETMDB));
    gdb.run(&format!("target remote | {server} replay --stdio {}", quoted(&recording)));
    gdb.run_all(&["break reload", "reverse-continue"]);
    let digest = (0..100_000).fold(0_u32, |digest, round| digest.wrapping_mul(33).wrapping_add(round));
    gdb.expect("print service->digest", &[&format!("= {digest}\n")]);
    gdb.quit();
    let calls = std::fs::read_to_string(calls).unwrap();
    assert!(calls.lines().any(|call| call.contains("mprotect(") && call.contains("PROT_EXEC")), "nothing was compiled");
}
