//! Tests that need an arm64 kernel. Run them with `scripts/test-vm`; see `docs/test-rig.md`.

mod aarch32;
mod bench;
mod crew;
mod doctor;
mod family;
mod guardian;
mod guest;
mod history;
mod leaks;
mod options;
#[path = "../support/perf.rs"]
mod perf;
mod post_mortem;
mod recording;
mod refusals;
mod rig;
mod server;
#[path = "../support/mod.rs"]
mod support;
mod threads;
mod topologies;
mod users;
