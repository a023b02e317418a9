//! Tests that need the virtual board. Run them with `scripts/test-vm`; see `docs/test-rig.md`.

mod aarch32;
mod android;
mod arm_replay;
mod bench;
mod crew;
mod doctor;
mod family;
mod guardian;
mod guest;
mod history;
mod kernels;
mod kvm;
mod launcher;
mod leaks;
mod notes;
mod options;
#[path = "../support/perf.rs"]
mod perf;
mod post_mortem;
mod questions;
mod recording;
mod refusals;
mod rig;
mod server;
mod sharing;
mod sinks;
mod stretches;
#[path = "../support/mod.rs"]
mod support;
mod sweep;
mod threads;
mod topologies;
mod undisturbed;
mod users;
mod values;
