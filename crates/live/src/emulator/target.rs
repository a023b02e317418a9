//! What it takes to emulate a program of each architecture.

pub struct Target {
    pub is_32_bit: bool,
    /// The names of QEMU's executable. The second is conda-forge's.
    pub qemu: [&'static str; 2],
    /// The variable that names another.
    pub qemu_variable: &'static str,
    pub default_cpu: &'static str,
    /// Debian, Ubuntu and Arch name the cross compiler after this, and put its C library in `/usr` under it.
    pub triple: &'static str,
    pub libc_package: &'static str,
}

pub const AARCH64: Target = Target {
    is_32_bit: false,
    qemu: ["qemu-aarch64", "qemu-execve-aarch64"],
    qemu_variable: "ETMDB_QEMU",
    // Armv8.2 with LSE atomics. It has no SVE, which our register layout lacks.
    default_cpu: "neoverse-n1",
    triple: "aarch64-linux-gnu",
    libc_package: "libc6-arm64-cross",
};

pub const ARM: Target = Target {
    is_32_bit: true,
    qemu: ["qemu-arm", "qemu-execve-arm"],
    qemu_variable: "ETMDB_QEMU_ARM",
    // Armv8, which is what has an ETMv4.
    default_cpu: "max",
    triple: "arm-linux-gnueabihf",
    libc_package: "libc6-armhf-cross",
};
