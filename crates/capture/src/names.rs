//! The names of code that has no file.

/// perf's name for the kernel.
pub const KERNEL: &str = "[kernel.kallsyms]";
/// The kernel's and perf's name for the vDSO.
pub const VDSO: &str = "[vdso]";
/// Our name for executable memory with no file behind it.
pub const ANONYMOUS: &str = "[anonymous memory]";
/// Our name for the code that a KVM guest ran, or may have.
pub const GUEST: &str = "[KVM guest]";
