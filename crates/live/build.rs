//! Compiles the QEMU plugin, which the etmdb binary carries as bytes.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const PLUGIN: &str = "src/emulator/plugin";
const SOURCES: [&str; 10] =
    ["plugin.c", "aarch32.c", "cpu.c", "ending.c", "link.c", "patch.c", "plans.c", "stop.c", "turns.c", "watch.c"];

macro_rules! layout {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $value:expr;)*) => {
        const LAYOUT: &[(&str, u64)] = &[$((stringify!($name), $value)),*];
    };
}
include!("src/emulator/plugin/layout.rs");

/// The versions of QEMU's plugin interface that there is a build for. qemu_version.rs picks one.
const INTERFACES: [u32; 3] = [1, 2, 7];

/// Returns a C header that names the guest's system calls: `NR_EXIT` for AArch64, and `ARM_NR_EXIT` for 32-bit Arm. The
/// compiler's own headers have only the host's.
fn system_calls_header() -> String {
    let aarch64 = syscalls::aarch64::Sysno::iter().map(|call| ("NR", call.name(), call.id()));
    let arm = syscalls::arm::Sysno::iter().map(|call| ("ARM_NR", call.name(), call.id()));
    aarch64
        .chain(arm)
        .map(|(prefix, name, number)| format!("#define {prefix}_{} {number}\n", name.to_uppercase()))
        .collect()
}

fn main() {
    println!("cargo::rerun-if-changed={PLUGIN}");
    let directory = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    fs::write(directory.join("system_calls.h"), system_calls_header()).expect("OUT_DIR is writable");
    // Only the compiler's name: for a static etmdb its flags include -static, and the plugin is always shared.
    let compiler = cc::Build::new().get_compiler();
    for interface in INTERFACES {
        let status = Command::new(compiler.path())
            .args(["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-Wall", "-Wextra", "-Wno-unused-parameter"])
            .args(["-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-s"])
            .arg(format!("-DINTERFACE={interface}"))
            .args(LAYOUT.iter().map(|(name, value)| format!("-D{name}={value}u")))
            .arg("-I")
            .arg(&directory)
            .args(SOURCES.map(|file| format!("{PLUGIN}/{file}")))
            .arg("-o")
            .arg(directory.join(format!("plugin-{interface}.so")))
            .status()
            .unwrap_or_else(|error| panic!("cannot run {}: {error}", compiler.path().display()));
        assert!(status.success(), "cannot compile the QEMU plugin");
    }
}
