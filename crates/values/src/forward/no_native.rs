//! What stands for `native` on a host that Cranelift makes no code for. The interpreter does all the work there.

use etmdb_history::{Path, Step};

use super::memory::Memory;
use super::process::Thread;

pub struct Ran {
    pub steps: usize,
    pub skip: u32,
    pub instructions: u64,
}

pub struct NativeCode;

impl NativeCode {
    pub fn new(_signature_bits: u64) -> Self {
        Self
    }

    pub fn use_path(&mut self, _: &Path<'_>) {}

    pub fn note(&mut self, _: &Path<'_>, _: Step) {}

    pub fn run(&self, _: &[Step], _limit: u64, _: &mut Thread, _: &mut Memory) -> Option<Ran> {
        None
    }
}
