//! What is known of registers and memory at one moment, and of the platform and the loaded files.

mod checkpoints;
mod known_state;
mod memory;
mod page_counter;
mod platform;
pub mod segments;

pub use self::checkpoints::Checkpoints;
pub use self::known_state::{State, parts_of, to_cpsr, to_register_file, to_registers};
pub use self::memory::Memory;
pub use self::page_counter::{Counted, PageCounter};
pub use self::platform::Platform;
pub use self::segments::{loaded_ranges, read_only_data, read_only_segments, segment_range};
