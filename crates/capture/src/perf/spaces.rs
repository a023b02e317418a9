//! The address space that a thread had while a chunk was being traced.
//!
//! Records say when code was mapped, but not where in a chunk that was. Code that was only added is known throughout.
//! Code that took the place of other code is not.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use etmdb_core::{Address, ThreadId};
use etmdb_decode::{CodeMap, Context, TraceId};
use etmdb_image::{AddressSpace, Content, Layers, Mapping, Module};
use rangemap::RangeSet;

use super::kernel::Kernel;
use super::records::{Mmap, RecordIndex};
use super::tasks::{Change, Tasks};
use crate::guests::Guests;
use crate::images::ImageFinder;
use crate::names::ANONYMOUS;

/// The changes that make up a space, by the first and the last. A child has the same ones as its parent.
type Version = (Option<(RecordIndex, RecordIndex)>, Range<usize>);

/// What has been writable of each module.
type Written = HashMap<(usize, u64), RangeSet<Address>>;

/// Builds address spaces on demand, because a CPU-wide file describes every process and few of them run.
pub struct SpaceBuilder {
    pub tasks: Tasks,
    pub kernel: Kernel,
    pub guests: Option<Arc<Guests>>,
    pub images: Arc<ImageFinder>,
    /// What `--elf FILE@ADDRESS` puts in every space.
    pub placed: Vec<Module>,
    pub cache: Mutex<SpaceCache>,
}

/// The spaces that have been built.
#[derive(Default)]
pub struct SpaceCache {
    /// The key is the version, with the first change that falls within the chunk.
    by_span: HashMap<(Version, Option<RecordIndex>), Arc<AddressSpace>>,
    /// The key is the version, with the ranges whose code was replaced within the chunk.
    by_code: HashMap<(Version, Vec<Range<Address>>), Arc<AddressSpace>>,
}

/// The code map of one chunk.
pub struct ChunkCode {
    pub spaces: Arc<SpaceBuilder>,
    pub span: Range<RecordIndex>,
    pub thread: Option<ThreadId>,
}

impl CodeMap for ChunkCode {
    fn space(&self, _: TraceId, context: &Context) -> Arc<AddressSpace> {
        let thread = context.thread.or(self.thread);
        let guest = self.spaces.guests.as_ref().and_then(|guests| guests.space(thread, context.exception_level));
        guest.unwrap_or_else(|| self.spaces.during(thread, self.span.clone()))
    }
}

impl SpaceBuilder {
    fn during(&self, thread: Option<ThreadId>, span: Range<RecordIndex>) -> Arc<AddressSpace> {
        let process = self.tasks.process(thread, span.end);
        let (born, changes) = process.map_or((0, &[][..]), |process| (process.born, &process.changes));
        let changes = &changes[..changes.partition_point(|(at, _)| *at <= span.end)];
        let settled = changes.partition_point(|(at, _)| *at < span.start.max(born));
        let exec = changes[..settled].iter().rposition(|(_, change)| matches!(change, Change::Exec));
        let (before, within) = (&changes[exec.map_or(0, |exec| exec + 1)..settled], &changes[settled..]);

        let mut moments = before.iter().chain(within).map(|(at, _)| *at);
        let ends = moments.next().map(|first| (first, moments.next_back().unwrap_or(first)));
        let pokes = self.kernel.pokes_within(&span);
        let key = ((ends, pokes.clone()), within.first().map(|(at, _)| *at));
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(space) = cache.by_span.get(&key) {
            return space.clone();
        }

        let (mut layers, mut written) = (Vec::new(), Written::new());
        for (_, change) in before {
            layers.extend(self.layer(change, &mut written));
        }
        let (mut shown, mut replaced) = (Layers::default(), Vec::new());
        if !within.is_empty() {
            for layer in &layers {
                shown.lay(layer.clone());
            }
        }
        for (_, change) in within {
            let new = self.layer(change, &mut written);
            replaced.extend(new.iter().flat_map(|new| shown.within(&new.range).filter_map(|old| conflict(old, new))));
            for layer in &new {
                shown.lay(layer.clone());
            }
            layers.extend(new);
        }
        let space = cache.by_code.entry((key.0.clone(), replaced.clone())).or_insert_with(|| {
            layers.extend(replaced.into_iter().map(|range| Mapping { range, content: Content::Changed, module: None }));
            layers.extend(self.kernel.mappings(pokes));
            AddressSpace::new(layers.into_iter().chain(self.placed.iter().flat_map(Module::mappings)))
        });
        let space = space.clone();
        cache.by_span.insert(key, space.clone());
        space
    }

    /// Returns what one record lays over the earlier mappings.
    fn layer(&self, change: &Change, written: &mut Written) -> Vec<Mapping> {
        let Change::Map(mmap) = change else { return Vec::new() };
        let image = self.images.find(&mmap.path, mmap.build_id.as_deref(), mmap.range.start);
        let module =
            image.and_then(|image| Some(Module { bias: image.bias_for(mmap.range.start, mmap.offset)?, image }));
        let Some(module) = module else {
            return vec![Mapping { range: mmap.range.clone(), content: Content::Missing(name(mmap)), module: None }];
        };
        let changed = |range: &Range<Address>| Mapping {
            range: range.clone(),
            content: Content::Changed,
            module: Some(module.clone()),
        };
        let written = written.entry(module.key()).or_default();
        if mmap.writable {
            if !mmap.range.is_empty() {
                written.insert(mmap.range.clone());
            }
            return vec![changed(&mmap.range)];
        }
        // Taking the right to write away again does not undo what was written.
        module.mappings().chain(written.iter().map(changed)).collect()
    }
}

fn name(mmap: &Mmap) -> Arc<str> {
    match mmap.path.to_string_lossy().as_ref() {
        "//anon" | "" | "[heap]" | "[stack]" => ANONYMOUS.into(),
        path if path.starts_with("[anon:") => ANONYMOUS.into(),
        path => path.into(),
    }
}

/// Returns where two mappings put different code at the same address.
fn conflict(old: &Mapping, new: &Mapping) -> Option<Range<Address>> {
    let same = match (&old.content, &new.content) {
        (Content::Bytes(_), Content::Bytes(_)) => old.module == new.module,
        // Unknown either way, and the name of the file is the better reason.
        (_, Content::Missing(_) | Content::Changed) => true,
        _ => false,
    };
    Some(old.range.start.max(new.range.start)..old.range.end.min(new.range.end))
        .filter(|both| !same && !both.is_empty())
}
