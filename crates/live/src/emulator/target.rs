//! What it takes to emulate a program of each architecture.

use etmdb_core::Architecture;

/// What it takes to emulate a program of one architecture.
pub struct Target {
    /// The architecture without its optional features, which only the running QEMU can tell.
    pub architecture: Architecture,
    /// The names of QEMU's executable. The second is conda-forge's.
    pub qemu: [&'static str; 2],
    /// The environment variable that names another executable.
    pub qemu_variable: &'static str,
    pub default_cpu: &'static str,
    /// Debian, Ubuntu and Arch name the cross compiler after this, and put its C library in `/usr` under it.
    pub triple: &'static str,
    pub libc_package: &'static str,
}

pub const AARCH64: Target = Target {
    architecture: Architecture::AArch64 { pointer_authentication: false },
    qemu: ["qemu-aarch64", "qemu-execve-aarch64"],
    qemu_variable: "ETMDB_QEMU",
    // Armv8.2 with LSE atomics. It has no SVE, which our register layout lacks.
    default_cpu: "neoverse-n1",
    triple: "aarch64-linux-gnu",
    libc_package: "libc6-arm64-cross",
};

pub const ARM: Target = Target {
    architecture: Architecture::Arm,
    qemu: ["qemu-arm", "qemu-execve-arm"],
    qemu_variable: "ETMDB_QEMU_ARM",
    // Armv8, which is what has an ETMv4.
    default_cpu: "max",
    triple: "arm-linux-gnueabihf",
    libc_package: "libc6-armhf-cross",
};
