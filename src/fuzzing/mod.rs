//! Any bytes into each parser, and on through what users would do with the result.
//!
//! The targets in `fuzz/` run these under libFuzzer, and `tests` runs them on seeded mutations. A panic is a finding.

mod conditions;
mod elf;
mod epochs;
mod examine;
mod files;
mod material;
mod monitor;
mod parts;
mod target;
#[cfg(test)]
mod tests;
mod trace;

pub use conditions::CONDITIONS;
pub use elf::ELF;
pub use epochs::EPOCHS;
pub use files::{APK, CORE, PERF_DATA, RAW, RECORDING, SNAPSHOT};
pub use monitor::MONITOR;
pub use target::Target;
pub use trace::{ETE, ETM3, ETM4, FRAMES, PTM};
