//! Tests that need an arm64 kernel. Run them with `scripts/test-vm`; see `docs/test-rig.md`.

mod guest;
mod rig;
