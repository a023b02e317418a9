//! Tests through the etmdb binary and real GDB, on this machine. They are one target so that they link once.

mod access;
mod backtraces;
mod cases;
mod changing_memory;
mod cli;
mod commands;
mod connections;
mod cross;
mod emulator;
mod finish;
mod harness;
mod interrupts;
mod lifetimes;
mod long_histories;
mod meddling;
mod nameless;
mod options;
mod post_mortem;
mod protocols;
mod readme;
mod recursion;
mod replay;
mod selection;
mod snapshots;
mod soak;
mod stepping;
#[path = "../support/mod.rs"]
mod support;
mod tools;
mod traces;
mod true_frames;
mod true_registers;
mod values;
mod watchpoints;
mod whole_history;
mod why;
