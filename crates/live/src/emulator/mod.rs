//! A process under qemu-user, traced by a model of an ETM. docs/emulator.md has the whole picture.
//!
//! [`Emulator`] starts `qemu` with our plugin. The `scheduler` controls the threads through QEMU's `stub`, and passes
//! the plugin's events from the `channel` to the `recorder`, which drives the `model`.

mod catcher;
mod channel;
mod code;
mod epochs;
mod error;
mod guest;
mod host;
mod link;
mod mappings;
mod memory;
mod model;
mod process;
mod procfs;
mod program;
mod qemu;
mod qemu_choice;
mod qemu_version;
mod recorder;
mod registers;
mod scheduler;
mod setup;
mod smaps;
mod start_error;
mod stub;
mod system_registers;
mod target;
mod thread_names;
mod watchpoints;

pub use self::error::EmulatorError;
pub use self::process::Emulator;
pub use self::qemu_version::QemuVersion;
pub use self::start_error::{EmulatorStartError, QemuProblem};

#[cfg(test)]
pub mod tests;
