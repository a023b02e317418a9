//! Runs a window's instructions and system calls once, on symbolic values.
//!
//! The [`Interpreter`] leaves a [`Transcript`]: a graph of partly known numbers, and a list of each [`Effect`] on
//! memory. A [`MemoryView`] ties loads to stores, both in that first pass and in the solver's later sweeps. It makes no
//! tie in memory that the [`Environment`] says may change unseen.

mod cells;
mod constants;
mod effect;
mod environment;
mod extent;
mod kernel;
mod memory_view;
pub mod rseq;
mod run;
mod symbolic;
mod time;
mod transcript;

pub use self::constants::Constants;
pub use self::effect::{Content, Effect, EffectKind};
pub use self::environment::{Environment, PendingSyscalls};
pub use self::extent::{Extent, intersect};
pub use self::kernel::KernelFacts;
pub use self::memory_view::MemoryView;
pub use self::run::Interpreter;
pub use self::time::Time;
pub use self::transcript::{RegisterLog, Transcript};
