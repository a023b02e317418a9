//! What an input holds: threads, instructions, gaps and images.

use std::collections::BTreeMap;
use std::fmt;

use etmdb_capture::{ANONYMOUS, Capture, GUEST};
use etmdb_core::ThreadId;
use etmdb_decode::Gap;
use etmdb_history::{Histories, History};
use etmdb_image::{Module, hex};
use serde_json::{Value, json};

use super::{Causes, Plain, counted, doubts, wrong_builds};

/// A decoded input, as `etmdb info` describes it.
pub struct Summary<'a> {
    pub capture: &'a Capture,
    pub histories: &'a Histories,
    /// The only thread to describe, if one is chosen.
    pub thread: Option<ThreadId>,
}

impl Summary<'_> {
    /// Returns the chosen threads that executed something.
    pub fn threads(&self) -> impl Iterator<Item = (ThreadId, &History)> {
        let chosen = |thread| self.thread.is_none_or(|only| only == thread);
        self.histories.iter().filter(move |(thread, history)| history.instructions() > 0 && chosen(*thread))
    }

    /// Returns a thread's number, with its name if it has one.
    pub fn thread_label(&self, thread: ThreadId) -> String {
        match self.capture.thread_names.get(&thread) {
            Some(name) => format!("{thread} ({})", Plain(name)),
            None => thread.to_string(),
        }
    }

    pub fn instructions(&self) -> u64 {
        self.threads().map(|(_, history)| history.instructions()).sum()
    }

    fn gaps(&self) -> u64 {
        self.threads().map(|(_, history)| history.gaps().count() as u64).sum()
    }

    fn protocols(&self) -> Vec<&'static str> {
        let tracers = self.capture.chunks.iter().flat_map(|chunk| chunk.tracers.iter());
        let names = tracers.map(|tracer| tracer.protocol.name());
        names.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    fn trace_bytes(&self) -> u64 {
        // Neighbours may be the same bytes, each for another source.
        let distinct = self.capture.chunks.chunk_by(|a, b| std::ptr::eq(&*a.bytes, &*b.bytes));
        distinct.map(|same| same[0].bytes.len() as u64).sum()
    }

    fn modules(&self) -> Vec<&Module> {
        let mut modules: Vec<&Module> = Vec::new();
        for module in self.threads().flat_map(|(_, history)| history.spaces()).flat_map(|space| space.modules()) {
            if !modules.contains(&module) {
                modules.push(module);
            }
        }
        modules
    }

    /// Returns a sentence for each image that the trace needs and that we lack, and for an input with no instructions.
    pub fn problems(&self) -> Vec<String> {
        let missing = self.histories.missing_code().map(|(file, missing)| {
            let cost =
                format!("the trace entered it {}, first at {}", counted(missing.visits, "time"), missing.first_address);
            let is_kernel = missing.first_address.0 >> 63 == 1;
            match file {
                Some(GUEST) => {
                    format!("A KVM guest's code cannot be decoded, nor can the user code of its threads: {cost}.")
                }
                Some(file) if is_kernel && self.capture.images.is_some() => {
                    format!("{} is missing: {cost}. Record with perf's --kcore, or use --vmlinux.", Plain(file))
                }
                Some(ANONYMOUS) => format!("Code with no file, such as a JIT's, cannot be decoded: {cost}."),
                Some(file) => format!("{} is missing: {cost}. Give it with --elf or --sysroot.", Plain(file)),
                None => format!("Some code is in no image: {cost}. Give it with --elf FILE@ADDRESS."),
            }
        });
        let mut problems: Vec<_> = missing.collect();
        let unattributed = self.histories.unattributed();
        if unattributed > 0 {
            let count = counted(unattributed, "instruction");
            problems.push(format!("{count} ran in the idle task or in no known thread. See them with --trace-id."));
        }
        if self.instructions() == 0 {
            problems.push(format!("No instructions: {}.", self.why_empty()));
        }
        problems
    }

    /// Returns the doubts about the build, and then the problems.
    pub fn warnings(&self) -> Vec<String> {
        [doubts(self.capture), self.problems()].concat()
    }

    fn why_empty(&self) -> String {
        let chunks = &self.capture.chunks;
        let lost = self.histories.iter().map(|(_, history)| history.lost_before()).find(|causes| !causes.is_empty());
        if chunks.iter().all(|chunk| chunk.tracers.is_empty()) {
            return "there is no source of instruction trace that can be decoded".into();
        } else if self.trace_bytes() == 0 {
            let why = lost.map(|causes| format!(", because {}", Causes(causes)));
            return format!("the trace is empty{}", why.unwrap_or_default());
        } else if let Some(causes) = lost {
            return Causes(causes).to_string();
        } else if self.histories.missing_code().next().is_some() {
            return "the code that ran is missing".into();
        }
        let mut undescribed = BTreeMap::new();
        for chunk in chunks {
            let sources = etmdb_decode::sources_in(chunk);
            if chunk.tracers.iter().any(|tracer| sources.contains_key(&tracer.id)) {
                return "the trace has packets, but none says that an instruction ran".into();
            }
            undescribed.extend(sources);
        }
        match undescribed.keys().map(ToString::to_string).collect::<Vec<_>>().join(", ").as_str() {
            "" => "the trace holds only padding".into(),
            ids => format!("the trace is from the trace IDs {ids}, and no tracer is described with those"),
        }
    }

    pub fn json(&self) -> Value {
        let kinds = |causes: &[Gap]| causes.iter().map(Gap::kind).collect::<Vec<_>>();
        let threads = self.threads().map(|(thread, history)| {
            json!({
                "id": thread.0,
                "pid": self.capture.processes.get(&thread),
                "name": self.capture.thread_names.get(&thread),
                "instructions": history.instructions(),
                "gaps": history.gaps().count(),
                "gap_causes": gap_causes(history).into_iter().map(|(kind, (count, _))| (kind, count)).collect::<BTreeMap<_, _>>(),
                "lost_before": kinds(history.lost_before()),
                "lost_after": kinds(history.lost_after()),
            })
        });
        let images = self.modules().into_iter().map(|module| {
            json!({
                "path": module.image.path.to_string_lossy(),
                "load_address": module.range().start.to_string(),
                "build_id": build_id(module),
            })
        });
        let missing = self.histories.missing_code().map(|(file, missing)| {
            json!({ "file": file, "first_address": missing.first_address.to_string(), "visits": missing.visits })
        });
        let contradicted = self.capture.contradicted.iter().map(|entry| {
            json!({
                "file": &*entry.file.name,
                "contradictions": entry.count,
                "places": entry.places,
                "wrong_build": entry.is_wrong_build,
            })
        });
        json!({
            "contradicted": contradicted.collect::<Vec<_>>(),
            "warnings": self.warnings(),
            "input": self.capture.description,
            "protocols": self.protocols(),
            "trace_bytes": self.trace_bytes(),
            "instructions": self.instructions(),
            "gaps": self.gaps(),
            "threads": threads.collect::<Vec<_>>(),
            "images": images.collect::<Vec<_>>(),
            "missing_code": missing.collect::<Vec<_>>(),
        })
    }
}

/// Returns for each kind of gap how many gaps have it as a cause, and the first such cause.
fn gap_causes(history: &History) -> BTreeMap<&'static str, (u64, &Gap)> {
    let mut causes = BTreeMap::new();
    for gap in history.gaps().flat_map(|(_, causes)| causes) {
        causes.entry(gap.kind()).or_insert((0, gap)).0 += 1;
    }
    causes
}

fn build_id(module: &Module) -> Option<String> {
    module.image.headers.build_id.as_deref().map(hex)
}

impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for sentence in wrong_builds(self.capture) {
            writeln!(f, "{sentence}")?;
        }
        writeln!(f, "Input:        {}", Plain(&self.capture.description))?;
        writeln!(f, "Trace:        {} {}", counted(self.trace_bytes(), "byte"), self.protocols().join(", "))?;
        writeln!(f, "Instructions: {}", self.instructions())?;
        writeln!(f, "Gaps:         {}", self.gaps())?;
        for (thread, history) in self.threads() {
            let counts =
                [counted(history.instructions(), "instruction"), counted(history.gaps().count() as u64, "gap")];
            let process = self.capture.processes.get(&thread).map(|pid| format!(" of process {pid}"));
            writeln!(f, "Thread {}{}: {}", self.thread_label(thread), process.unwrap_or_default(), counts.join(", "))?;
            if !history.lost_before().is_empty() {
                writeln!(f, "  before the start: {}", Causes(history.lost_before()))?;
            }
            for (count, first) in gap_causes(history).into_values() {
                writeln!(
                    f,
                    "  {}{}: {}",
                    counted(count, "gap"),
                    if count > 1 { ", the first" } else { "" },
                    Plain(first)
                )?;
            }
            if !history.lost_after().is_empty() {
                writeln!(f, "  after the end: {}", Causes(history.lost_after()))?;
            }
        }
        for module in self.modules() {
            let id = build_id(module).map(|id| format!(", build ID {id}")).unwrap_or_default();
            writeln!(f, "Image {} at {}{id}", Plain(module.image.path.display()), module.range().start)?;
        }
        Ok(())
    }
}
