//! Value recovery against QEMU. `scripts/bench-values` makes a table of what these tests print.

mod contradiction;
mod instructions;
mod oracles;
mod programs;
mod qemu_log;
mod real_programs;
mod recording;
mod skipping;
mod truth;
mod unseen;
