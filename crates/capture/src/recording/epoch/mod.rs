//! The members that hold what was known of values: one for each snapshot, with the kernel's work up to the next.
//!
//! A snapshot is stored as its differences from the next *newer* one, and the newest as its differences from the core.
//! So the final state is stored once, and a file that ends early still has its newest epochs whole.

mod blocks;
mod index;
mod memory;
mod pages;
mod read;
mod write;

pub use self::index::Area as SavedArea;
pub use self::pages::{Newer, equal_pages};
pub use self::read::Epochs;
pub use self::write::{Epoch, rewrite_member};
