//! The name by which the guardian process is started and recognised.

/// The guardian's name and whole command line. `pkill etmdb` and its like must not match it.
pub const GUARDIAN_NAME: &str = "ptrace-guardian";
