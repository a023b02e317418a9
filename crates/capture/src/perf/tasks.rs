//! Threads and processes, and what each process mapped when.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use etmdb_core::ThreadId;

use super::apks::Apks;
use super::records::{Mmap, RecordIndex, Records, is_user_code};
use crate::limits::{INHERITED_MAPPINGS, LimitError, THREADS};
use crate::perf_event::{KernelRecord, Task};

/// A change to the code of a process.
#[derive(Clone)]
pub enum Change {
    Map(Arc<Mmap>),
    Exec,
}

/// One process, from its fork on.
#[derive(Default)]
pub struct Process {
    pub born: RecordIndex,
    /// The changes to its code: its parent's, up to the fork, and then its own.
    pub changes: Vec<(RecordIndex, Change)>,
}

impl Process {
    /// Returns the first file mapped since the last exec, as the kernel maps the program first.
    fn program(&self) -> Option<PathBuf> {
        let maps = self.changes.iter().rev().map_while(|(_, change)| match change {
            Change::Map(mmap) => Some(mmap),
            Change::Exec => None,
        });
        maps.filter(|mmap| mmap.path.is_absolute() && !mmap.path.starts_with("//anon")).last().map(|m| m.path.clone())
    }
}

/// Every thread and process that the records mention.
#[derive(Default)]
pub struct Tasks {
    /// Each process that has had the number, oldest first.
    processes: BTreeMap<u32, Vec<Process>>,
    /// The processes that each thread number has belonged to, and from when.
    owners: HashMap<ThreadId, Vec<(RecordIndex, u32)>>,
    pub names: BTreeMap<ThreadId, String>,
    pub exited: BTreeSet<ThreadId>,
}

impl Tasks {
    /// Follows the timeline. If tracing `starts_at_exec`, what the first process had mapped before that never ran.
    pub fn new(records: &Records<'_>, mut starts_at_exec: bool, apks: &mut Apks<'_>) -> Result<Self, LimitError> {
        let (mut tasks, mut inherited) = (Self::default(), 0);
        for (now, (origin, record)) in records.timeline.iter().enumerate() {
            if let Some(task) = origin.task {
                tasks.note_owner(task, now);
            }
            match record {
                KernelRecord::Mmap(record) if is_user_code(record) => {
                    let mut mmap = Mmap::of(record);
                    apks.resolve(&mut mmap);
                    mmap.build_id = mmap.build_id.or_else(|| records.build_ids.get(&mmap.path).cloned());
                    tasks.current(record.task, now).changes.push((now, Change::Map(Arc::new(mmap))));
                }
                KernelRecord::Comm { task, name, is_exec } => {
                    tasks.names.insert(task.tid, String::from_utf8_lossy(name).into_owned());
                    let process = tasks.current(*task, now);
                    if *is_exec && starts_at_exec {
                        starts_at_exec = false;
                        process.changes.clear();
                    } else if *is_exec {
                        process.changes.push((now, Change::Exec));
                    }
                }
                KernelRecord::Fork { task, parent, inherits } => {
                    tasks.note_owner(*task, now);
                    tasks.exited.remove(&task.tid);
                    if *inherits && let Some(name) = tasks.names.get(&parent.tid).cloned() {
                        tasks.names.insert(task.tid, name);
                    }
                    if task.pid != parent.pid && *inherits {
                        let changes = &tasks.current(*parent, now).changes;
                        let start = changes.iter().rposition(|(_, change)| matches!(change, Change::Exec));
                        let changes = changes[start.unwrap_or(0)..].to_vec();
                        inherited += changes.len();
                        INHERITED_MAPPINGS.check("it", inherited)?;
                        tasks.processes.entry(task.pid).or_default().push(Process { born: now, changes });
                    }
                }
                KernelRecord::Exit(task) => {
                    tasks.exited.insert(task.tid);
                }
                KernelRecord::ItraceStart(task) => tasks.note_owner(*task, now),
                _ => {}
            }
            THREADS.check("it", tasks.owners.len())?;
        }
        Ok(tasks)
    }

    fn note_owner(&mut self, task: Task, now: RecordIndex) {
        // Zero is the idle task or a record that perf made up, and -1 is a task that has gone.
        if task.pid as i32 > 0 && task.tid.0 as i32 > 0 {
            let owners = self.owners.entry(task.tid).or_default();
            if owners.last().is_none_or(|&(_, pid)| pid != task.pid) {
                owners.push((now, task.pid));
            }
        }
    }

    fn current(&mut self, task: Task, now: RecordIndex) -> &mut Process {
        self.note_owner(task, now);
        let lives = self.processes.entry(task.pid).or_default();
        if lives.is_empty() {
            lives.push(Process::default());
        }
        let last = lives.len() - 1;
        &mut lives[last]
    }

    /// Returns the process that a thread belonged to at a moment. With no thread named, there must be only one.
    pub fn process(&self, thread: Option<ThreadId>, at: RecordIndex) -> Option<&Process> {
        let lives = match thread {
            Some(thread) => {
                let owners = self.owners.get(&thread)?;
                self.processes.get(&owners.iter().rfind(|(since, _)| *since <= at).or(owners.first())?.1)?
            }
            None => {
                let mut all = self.processes.values().filter(|lives| lives.iter().any(|p| !p.changes.is_empty()));
                let (Some(only), None) = (all.next(), all.next()) else { return None };
                only
            }
        };
        lives.iter().rfind(|process| process.born <= at).or(lives.first())
    }

    /// Returns every mapping, once.
    pub fn mmaps(&self) -> impl Iterator<Item = &Mmap> {
        // What a child inherited is among its parent's.
        let changes = self
            .processes
            .values()
            .flatten()
            .flat_map(|process| &process.changes[process.changes.partition_point(|(at, _)| *at < process.born)..]);
        changes.filter_map(|(_, change)| if let Change::Map(mmap) = change { Some(&**mmap) } else { None })
    }

    /// Returns the last process of each thread.
    pub fn owners(&self) -> BTreeMap<ThreadId, u32> {
        self.owners.iter().filter_map(|(&thread, owners)| Some((thread, owners.last()?.1))).collect()
    }

    pub fn programs(&self) -> BTreeMap<u32, PathBuf> {
        self.processes.iter().filter_map(|(&pid, lives)| Some((pid, lives.last()?.program()?))).collect()
    }
}
