//! What is made up so that GDB's own unwinder finds the call stack that the trace shows.
//!
//! GDB finds frames by itself, from a few registers and the slots in which functions save them. It is given registers
//! and slots that lead it along the call stack, at plainly artificial addresses where the real ones are not known. The
//! libraries know nothing of this: they have only true frames.
//!
//! [`GdbView`] is the entry point: the replayer's view, with what is made up laid over it.
//!
//! | Where | What |
//! |---|---|
//! | `builder` | Builds and caches the frames of a place, and says what their artificial addresses stand for |
//! | `frames` | The frames at one position: their return addresses, and their synthetic stack |
//! | `stack`, `build`, `longjmp` | The registers and slots that are made up, and how, in any architecture |
//! | `request` | Who they are for |
//! | `layouts` | The view that GDB will take of each frame, which may differ from the truth |
//! | `symbol_files` | Which of the unwind tables that we add to files GDB really has |
//! | `aarch64/`, `arm/` | All that differs between the architectures |

pub mod aarch64;
pub mod arm;
mod build;
mod builder;
mod frames;
mod gdb_view;
mod interrupts;
mod layouts;
mod longjmp;
mod request;
mod stack;
mod symbol_files;

pub use builder::FrameBuilder;
pub use frames::Frames;
pub use gdb_view::GdbView;
pub use request::{Unwinder, UnwinderStyle};
pub use stack::{SlotKind, StandIn};
pub use symbol_files::SymbolFiles;
