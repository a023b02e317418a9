//! Where the program's memory lies in QEMU's process, and whether QEMU can read it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use etmdb_core::{Address, Architecture};
use etmdb_image::Module;

use crate::maps::{Backing, Region};

/// A direct view of the program's memory, inside QEMU's process.
pub struct HostMemory {
    /// QEMU's `/proc/PID/mem`. It is `None` if the system does not let us read it, or if `base` proves wrong.
    memory: Option<File>,
    /// What to add to an address of the program's.
    pub base: u64,
}

impl HostMemory {
    /// Finds the program in QEMU's process. A 32-bit program has 4 GiB of QEMU's addresses, at an offset that the place
    /// of its own file shows. `read` is the stub's, against which the offset is checked.
    pub fn find(
        pid: u32,
        program: &Module,
        architecture: Architecture,
        read: impl FnOnce(Address, &mut [u8]) -> usize,
    ) -> Option<Self> {
        let is_start = |region: &Region| matches!(&region.backing, Backing::File { path, offset: 0, .. } if *path == program.image.path);
        let start = program.range().start;
        let base = if architecture.is_aarch32() { Region::all(pid).find(is_start)?.range.start - start } else { 0 };
        let (mut ours, mut theirs) = ([0; 64], [0; 64]);
        read(start, &mut theirs);
        let agrees = |memory: &File| memory.read_exact_at(&mut ours, (start + base).0).is_ok() && ours == theirs;
        Some(Self { memory: File::open(format!("/proc/{pid}/mem")).ok().filter(agrees), base })
    }

    /// Fills `buffer` from the kernel, which is quicker than the stub but takes QEMU's memory for the program's too.
    /// Returns whether it could.
    pub fn read(&self, address: Address, buffer: &mut [u8]) -> bool {
        self.memory.as_ref().is_some_and(|memory| memory.read_exact_at(buffer, (address + self.base).0).is_ok())
    }

    /// Whether the stub can safely be asked for `address`. QEMU dies of SIGBUS if its stub touches a page that is
    /// mapped beyond the end of its file.
    pub fn may_read(&self, address: Address) -> bool {
        self.memory.is_none() || self.read(address, &mut [0])
    }
}
