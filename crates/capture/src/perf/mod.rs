//! perf.data, from Linux perf and from Android's simpleperf.
//!
//! `file` opens the container and `records` puts its contents in order. From those, `rings` makes the chunks, with
//! their `tracers`, and `spaces` gives each the code that `tasks` and the `kernel` had at its time.
//! `write` makes the perf.data of a recording, with shared trace cut into `slices`.

mod apks;
mod error;
mod file;
mod kernel;
mod records;
mod rings;
mod slices;
mod spaces;
mod tasks;
mod tracers;
mod write;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use etmdb_decode::Chunk;

use self::apks::Apks;
pub use self::error::PerfError;
use self::file::PerfFile;
use self::kernel::Kernel;
use self::records::{RecordIndex, Records};
use self::rings::ChunkBuilder;
pub use self::slices::slices;
use self::spaces::{ChunkCode, SpaceBuilder};
use self::tasks::Tasks;
use self::tracers::Tracers;
pub use self::write::PerfWriter;
use crate::capture::{Capture, Order};
use crate::core_file::Core;
use crate::file_checks::FileChecker;
use crate::guests::Guests;
use crate::images::ImageFinder;
use crate::options::InputOptions;
use crate::perf_event::KernelRecord;
use crate::perf_event::abi::Flag;

pub fn recognises(bytes: &[u8]) -> bool {
    PerfFile::recognises(bytes)
}

/// Reads a perf.data that was last `written` at that time. `kcore_dir` is what `perf record --kcore` saved with it.
pub fn open(
    bytes: &Bytes,
    written: Option<SystemTime>,
    kcore_dir: Option<&Path>,
    options: &InputOptions,
    core: Option<&Core>,
) -> Result<Capture, PerfError> {
    let mut notes = Vec::new();
    let file = PerfFile::parse(bytes, &mut notes)?;
    let records = Records::parse(&file);
    if file.is_stripped && records.payloads.is_empty() {
        return Err(PerfError::Stripped);
    }
    let tracers = Tracers::parse(&records, &mut notes).map_err(|error| match notes.first() {
        Some(note) => PerfError::InDamagedFile { error: error.into(), note: note.clone() },
        None => error,
    })?;
    if records.malformed > 0 {
        notes.push(format!("Some records are damaged, and are skipped: {}.", records.malformed));
    }
    if records.timeline.iter().any(|(_, record)| matches!(record, KernelRecord::Lost)) {
        notes.push("The kernel dropped records, so trace and mappings may be missing. Give perf a larger -m.".into());
    }
    let event = file.attrs.iter().find(|attr| attr.pmu == tracers.pmu).copied().unwrap_or_default();
    let mut apks = Apks::new(options.sysroot.as_deref());
    let tasks = Tasks::new(&records, event.has(Flag::EnableOnExec), &mut apks)?;
    let chunks = ChunkBuilder::chunks(&file, &records, &tracers, &mut notes)?;

    let mut checker = FileChecker::new(written, core);
    for mmap in tasks.mmaps().filter(|mmap| mmap.build_id.is_none()) {
        let end = mmap.offset.saturating_add(mmap.range.end - mmap.range.start);
        checker.add_mapping(&mmap.path, mmap.offset..end, mmap.inode);
    }
    let images = Arc::new(ImageFinder::new(options, core, checker)?);
    let mapped: BTreeSet<_> = tasks.mmaps().map(|mmap| (&*mmap.path, mmap.build_id.as_deref())).collect();
    images.check_given(&mapped)?;
    let kernel = match event.has(Flag::ExcludeKernel) {
        true => Kernel::default(),
        false => Kernel::new(&records, kcore_dir, &images, &mut notes)?,
    };
    let mut capture = Capture {
        description: if file.is_simpleperf { "perf.data from simpleperf" } else { "perf.data" }.into(),
        thread_names: tasks.names.clone(),
        processes: tasks.owners(),
        programs: tasks.programs(),
        exited: tasks.exited.clone(),
        program: kernel.module.clone(),
        images: Some(images.clone()),
        notes,
        ..Capture::default()
    };

    let placed = images.place(&mapped);
    capture.guests = Guests::of(chunks.iter().map(|(chunk, _)| chunk)).map(Arc::new);
    let guests = capture.guests.clone();
    let spaces = Arc::new(SpaceBuilder { tasks, kernel, guests, placed, images, cache: Default::default() });
    // Without times, a mapping in one ring cannot be placed among the chunks of another.
    let is_ordered = records.is_timed || chunks.windows(2).all(|pair| pair[0].1.stream == pair[1].1.stream);
    let mut periods = Vec::new();
    for (chunk, period) in chunks {
        let span = if is_ordered { period.span.clone() } else { 0..RecordIndex::MAX };
        let code = Arc::new(ChunkCode { spaces: spaces.clone(), span, thread: chunk.thread });
        capture.chunks.push(Chunk { code, ..chunk });
        periods.push(period);
    }
    capture.order = Order::Concurrent(periods);
    Ok(capture)
}
