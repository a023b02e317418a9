//! Who else ran on the traced CPUs, and with what code.
//!
//! Other processes cannot be stopped to be looked at. Their code is what they had mapped when the run began, or what
//! their parent had, and all that they mapped during it. Where two of those overlap, the code is not known.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use etmdb_capture::ForeignThread;
use etmdb_core::ThreadId;
use etmdb_image::AddressSpace;

use crate::board::task::thread_name;
use crate::board::trace::records::{Record, Stamp};
use crate::code::Code;
use crate::maps::{Backing, Region};

/// Beyond this many, the process that has been quiet for longest is forgotten, so that a long run cannot fill our memory.
const MOST_PROCESSES: usize = 1 << 14;

/// A thread of another process that ran on a traced CPU.
pub struct Visitor {
    pub thread: ThreadId,
    pub foreign: ForeignThread,
    pub code: Arc<AddressSpace>,
    /// When it ran on other CPUs too.
    pub elsewhere: Option<Range<u64>>,
}

#[derive(Default)]
struct Process {
    regions: Vec<Region>,
    /// The first file that it mapped since its last exec.
    program: Option<PathBuf>,
    threads: BTreeMap<ThreadId, Sightings>,
    heard: u64,
}

#[derive(Default)]
struct Sightings {
    was_traced: bool,
    elsewhere: Option<Range<u64>>,
}

#[derive(Default)]
pub struct Census {
    processes: BTreeMap<ThreadId, Process>,
    is_incomplete: bool,
    /// The code of the last run's visitors, which most will have again.
    known: BTreeMap<ThreadId, (Vec<Region>, Arc<AddressSpace>)>,
}

impl Census {
    /// Records must already be on, so that nothing falls between them and this look.
    pub fn begin_run(&mut self) {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
            let process = self.processes.entry(ThreadId(pid)).or_default();
            Region::all_executable(pid).into_iter().for_each(|region| process.map(region));
        }
    }

    /// Records must come in the order of their times. `is_traced` says whether the record's CPU is.
    pub fn add(&mut self, stamp: Stamp, record: &Record, is_traced: bool) {
        let process = self.processes.entry(stamp.process).or_default();
        process.heard = stamp.time;
        match record {
            Record::Switch => {
                let seen = process.threads.entry(stamp.thread).or_default();
                seen.was_traced |= is_traced;
                if !is_traced {
                    seen.elsewhere.get_or_insert(stamp.time..stamp.time).end = stamp.time;
                }
            }
            Record::Mmap(region) => process.map(region.clone()),
            Record::Exec => process.program = None,
            &Record::Fork { child, .. } if child != stamp.process => {
                let (regions, program) = (process.regions.clone(), process.program.clone());
                let child = self.processes.entry(child).or_default();
                regions.into_iter().for_each(|region| child.map(region));
                (child.program, child.heard) = (program, stamp.time);
            }
            Record::Lost => self.is_incomplete = true,
            _ => {}
        }
        if self.processes.len() > MOST_PROCESSES {
            let quietest = self.processes.iter().min_by_key(|(_, process)| process.heard).map(|(&id, _)| id);
            self.processes.retain(|&id, _| Some(id) != quietest);
        }
    }

    /// All but the threads of process `own`, whose `code` has most of their libraries open already.
    pub fn end_run(&mut self, own: ThreadId, code: &mut Code) -> Vec<Visitor> {
        let (mut last, is_incomplete) = (std::mem::take(&mut self.known), std::mem::take(&mut self.is_incomplete));
        let mut visitors = Vec::new();
        for (id, Process { mut regions, program, mut threads, .. }) in std::mem::take(&mut self.processes) {
            threads.retain(|_, seen| seen.was_traced);
            // The idle task is 0, and a task that has been reaped is -1.
            if id == own || id.0 as i32 <= 0 || threads.is_empty() {
                continue;
            }
            if is_incomplete {
                regions.clear();
            }
            let same = last.remove(&id).filter(|(old, _)| *old == regions);
            let space = same.map_or_else(|| code.of_another(id.0, &regions), |(_, space)| space);
            let file_name = || Some(program.as_ref()?.file_name()?.to_string_lossy().into_owned());
            for (thread, Sightings { elsewhere, .. }) in threads {
                let name = thread_name(thread).or_else(file_name);
                let foreign = ForeignThread { pid: id.0, name, program: program.clone() };
                visitors.push(Visitor { thread, foreign, code: space.clone(), elsewhere });
            }
            self.known.insert(id, (regions, space));
        }
        visitors
    }
}

impl Process {
    fn map(&mut self, region: Region) {
        if let Backing::File { path, .. } = &region.backing {
            self.program.get_or_insert_with(|| path.clone());
        }
        if !self.regions.contains(&region) {
            self.regions.push(region);
        }
    }
}
