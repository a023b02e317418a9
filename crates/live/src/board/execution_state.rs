//! Whether a traced process is 64-bit or 32-bit.

use serde::{Deserialize, Serialize};

/// The Arm execution state of a process. It chooses the register sets in `registers.rs`, the trap instructions in
/// `memory.rs` and the encoding of debug registers in `debug_registers.rs`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExecutionState {
    /// The process runs A64 code.
    #[default]
    AArch64,
    /// The process runs A32 and T32 code, under a 32-bit kernel or a 64-bit one.
    AArch32,
}
