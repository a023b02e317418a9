//! Reverse execution for GDB from Arm CoreSight ETM trace.

mod decode;
mod image;
mod live;

fn main() {}
