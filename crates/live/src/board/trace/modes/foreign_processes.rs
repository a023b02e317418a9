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

/// Beyond this many, the process that has been quiet for longest is forgotten, so that a long run cannot fill our
/// memory.
const MOST_PROCESSES: usize = 1 << 14;

/// What is known of another process's thread that ran on a traced CPU in one run.
pub struct ForeignRun {
    pub thread: ThreadId,
    pub foreign: ForeignThread,
    pub code: Arc<AddressSpace>,
    /// The time in which it ran on untraced CPUs too.
    pub elsewhere: Option<Range<u64>>,
}

#[derive(Default)]
struct ForeignProcess {
    regions: Vec<Region>,
    /// The first file that it mapped since its last exec.
    program: Option<PathBuf>,
    threads: BTreeMap<ThreadId, ThreadActivity>,
    last_record: u64,
}

/// Whether a thread has run on a traced CPU, and when it has run on others.
#[derive(Default)]
struct ThreadActivity {
    was_traced: bool,
    elsewhere: Option<Range<u64>>,
}

/// Follows the threads and the mappings of every process through a run.
#[derive(Default)]
pub struct ForeignProcesses {
    processes: BTreeMap<ThreadId, ForeignProcess>,
    /// Whether records are missing from this run, so that no code is known for sure.
    is_incomplete: bool,
    /// The code of the last run's foreign processes, which most will have again.
    known: BTreeMap<ThreadId, (Vec<Region>, Arc<AddressSpace>)>,
}

impl ForeignProcesses {
    /// Reads every process's mappings. Records must already be on, so that nothing falls between them and this look.
    pub fn begin_run(&mut self) {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
            let process = self.processes.entry(ThreadId(pid)).or_default();
            for region in Region::all_executable(pid) {
                process.map(region);
            }
        }
    }

    /// Takes in a record. They must come in the order of their times. `is_traced` says whether its CPU is traced.
    pub fn add(&mut self, stamp: Stamp, record: &Record, is_traced: bool) {
        let process = self.processes.entry(stamp.process).or_default();
        process.last_record = stamp.time;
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
                for region in regions {
                    child.map(region);
                }
                child.program = program;
                child.last_record = stamp.time;
            }
            Record::Lost => self.is_incomplete = true,
            _ => {}
        }
        if self.processes.len() > MOST_PROCESSES {
            let quietest = self.processes.iter().min_by_key(|(_, process)| process.last_record).map(|(&id, _)| id);
            self.processes.retain(|&id, _| Some(id) != quietest);
        }
    }

    /// Returns the threads that ran on a traced CPU, but for those of process `own`, whose `code` has most of their
    /// libraries open already.
    pub fn end_run(&mut self, own: ThreadId, code: &mut Code) -> Vec<ForeignRun> {
        let mut last = std::mem::take(&mut self.known);
        let is_incomplete = std::mem::take(&mut self.is_incomplete);
        let mut runs = Vec::new();
        for (id, ForeignProcess { mut regions, program, mut threads, .. }) in std::mem::take(&mut self.processes) {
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
            for (thread, ThreadActivity { elsewhere, .. }) in threads {
                let name = thread_name(thread).or_else(file_name);
                let foreign = ForeignThread { pid: id.0, name, program: program.clone() };
                runs.push(ForeignRun { thread, foreign, code: space.clone(), elsewhere });
            }
            self.known.insert(id, (regions, space));
        }
        runs
    }
}

impl ForeignProcess {
    fn map(&mut self, region: Region) {
        if let Backing::File { path, .. } = &region.backing {
            self.program.get_or_insert_with(|| path.clone());
        }
        if !self.regions.contains(&region) {
            self.regions.push(region);
        }
    }
}
