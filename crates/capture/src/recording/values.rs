//! Appends the members that hold a process's memory: the core, its checksums, and as many epochs as fit.

use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::sync::Arc;

use etmdb_core::Address;
use etmdb_image::Image;
use rangemap::RangeSet;

use super::archive::{BUFFER, CORE, CORE_CHECKSUMS, END, EPOCHS, append};
use super::destination::is_lack_of_room;
use super::epoch::{Epoch, Newer, equal_pages};
use crate::core_file::{CoreSource, ReadMemory};
use crate::state::StateReader;

/// How many of a recording's epochs there was room for, if that is not all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortfall {
    /// The number that were saved. They are the newest.
    pub saved: usize,
    /// The number that the journal has.
    pub total: usize,
}

impl std::fmt::Display for Shortfall {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { saved, total } = self;
        write!(out, "There was room for only the newest {saved} of {total} epochs. ")?;
        write!(out, "The path is whole, but most values before those are unknown.")
    }
}

/// A quick source of the memory for a core.
pub enum CoreMemory {
    /// The journal's last snapshot, which is of the same moment.
    LastSnapshot,
    /// A reader of the process.
    Process(Box<StateReader>),
}

/// Appends a core and its checksums. Returns the addresses at which it has the bytes of the `newest` epoch's snapshot.
///
/// `read` gives the memory that `quick` lacks.
pub fn append_core(
    out: &mut (impl Write + Seek),
    core: &CoreSource,
    quick: Option<&CoreMemory>,
    read: ReadMemory<'_>,
    newest: Option<&Epoch<'_>>,
) -> io::Result<RangeSet<u64>> {
    let (snapshot, mut equal) = (newest.and_then(|epoch| epoch.snapshot), RangeSet::new());
    let mut read_and_compare = |address: Address, buffer: &mut [u8]| {
        let (from_snapshot, from_process) = match quick {
            Some(CoreMemory::LastSnapshot) => (snapshot.map_or(0, |state| (state.read)(address, buffer)), 0),
            Some(CoreMemory::Process(read)) => (0, read(address, buffer)),
            None => (0, 0),
        };
        let mut length = from_snapshot + from_process;
        if length < buffer.len() {
            length += read(address + length as u64, &mut buffer[length..]);
        }
        if let Some(state) = snapshot {
            let rest = address + from_snapshot as u64;
            if address < rest {
                equal.insert(address.0..rest.0);
            }
            equal_pages(state, rest, &buffer[from_snapshot..length], &mut equal);
        }
        length
    };
    let checksums = append(out, CORE, |out| core.write(out, &mut read_and_compare))?;
    append(out, CORE_CHECKSUMS, |out| out.write_all(&checksums))?;
    Ok(equal)
}

/// Appends the epochs, newest first, while there is room. Then it ends the archive, and leaves `out` at that end.
///
/// `in_core` is where the core has the bytes of the newest snapshot.
pub fn append_epochs(
    out: &mut (impl Write + Seek),
    epochs: &[Epoch<'_>],
    in_core: &RangeSet<u64>,
    images: &[Arc<Image>],
) -> io::Result<Option<Shortfall>> {
    out.write_all(&END)?;
    let (mut newer, mut next_extents) = (Newer::Core(in_core), RangeSet::new());
    // A journal has one copy of a file however often it is mapped, so its own bound does not limit these bytes.
    let mut mapped_room = 2 << 30;
    for (number, epoch) in epochs.iter().enumerate().rev() {
        // Each takes the place of the archive's end, and brings a new one. So there is always room to go back.
        let start = out.seek(SeekFrom::Current(-(END.len() as i64)))?;
        let mut buffered = BufWriter::with_capacity(BUFFER, &mut *out);
        let name = format!("{EPOCHS}{number}");
        let result = append(&mut buffered, &name, |out| {
            epoch.write(out, number, &newer, &next_extents, images, &mut mapped_room)
        })
        .and_then(|extents| buffered.write_all(&END).and_then(|()| buffered.flush()).map(|()| extents));
        // What could not be written must not be tried again.
        drop(buffered.into_parts());
        match result {
            Ok(extents) => next_extents = extents,
            Err(error) if is_lack_of_room(error.kind()) => {
                out.seek(SeekFrom::Start(start))?;
                out.write_all(&END)?;
                return Ok(Some(Shortfall { saved: epochs.len() - 1 - number, total: epochs.len() }));
            }
            Err(error) => return Err(error),
        }
        if let Some(state) = epoch.snapshot {
            newer = Newer::Snapshot(state);
        }
    }
    Ok(None)
}
