//! The GDB remote protocol, with reverse execution, over one small trait.
//!
//! Implement [`Target`] for a process or a recording, and give it to [`serve`], or to a [`Connection`] from a
//! [`Listener`]. This crate knows nothing of how the past is recorded.
//!
//! | File | Job |
//! |---|---|
//! | `listener` | Chooses which connection to a port is served |
//! | `server` | The loop of one connection: reads packets, moves the target, and reports its stops |
//! | `extensions`, `host_io` | The extension traits of the `gdbstub` crate, which speaks the protocol |
//! | `workarounds` | Everything that `gdbstub` cannot do, with a table of the packets and the reasons |
//! | `session` | The state of one connection, made of `fork`, `layout`, `resume` and `selection` |
//! | `bytecode`, `conditions` | Parses and evaluates the conditions of breakpoints |
//! | `packet`, `xml` | Encodings |
//!
//! To support another packet, implement its extension trait in `extensions`. Only if `gdbstub` has none that will do,
//! add it to `workarounds` and to the table there.
//!
//! The target is in all-stop mode, and is one process at a time. No error of the target's ends a connection, except a
//! failure to interrupt it or to detach from it.

#![deny(missing_docs, missing_debug_implementations, unnameable_types)]
#![forbid(unsafe_code)]

mod bytecode;
mod conditions;
mod extensions;
mod fork;
mod host_io;
mod interrupt;
mod layout;
mod listener;
mod packet;
mod resume;
mod selection;
mod server;
mod session;
mod target;
mod workarounds;
mod xml;

pub use conditions::Conditions;
pub use listener::{Connection, Listener};
pub use selection::Selection;
pub use server::{Disconnect, serve};
pub use target::{ClientKind, Error, Result, Resume, Target};
