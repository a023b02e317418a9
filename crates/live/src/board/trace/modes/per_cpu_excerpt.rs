//! Traces threads in parallel on a shared ETR, by keeping the tracers on from one stop to the next.
//!
//! Events that follow threads start and stop the sink at context switches, where its driver can lose trace. Events for
//! whole CPUs never do, but they trace every process. So only an excerpt with our own threads leaves this module.

mod clock;
mod etr;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use bytes::Bytes;
use etmdb_capture::{Entry, Period};
use etmdb_core::ThreadId;
use etmdb_decode::etm4::{Excerpt, time_mark};
use etmdb_decode::{Chunk, CodeMap, Framing, Loss, Tracer};
use etmdb_image::AddressSpace;
use nix::unistd::Uid;

use self::clock::TimestampClock;
use self::etr::{Etr, EtrContents};
use super::guest_watch::GuestWatch;
use super::mode::{CompleteCode, TraceMode};
use super::sideband::Sideband;
use crate::Cpus;
use crate::board::trace::affinity::set_affinity;
use crate::board::trace::discovery::Pmu;
use crate::board::trace::discovery::probe::{on_own_thread, own_thread};
use crate::board::trace::error::Limitation;
use crate::board::trace::event::{OpenFailure, Time, now};
use crate::board::trace::guests::has_kvm;
use crate::board::trace::plan::{TracePlan, buffer};
use crate::board::trace::records::Record;
use crate::code::Code;

/// Other processes must take at least this long to fill the buffer, or they would push our own trace out.
const LEAST_FILL_TIME: Duration = Duration::from_secs(10);
/// How long the machine is sampled before a recording.
const SAMPLE_TIME: Duration = Duration::from_millis(50);

/// The events of whole CPUs, and what is needed to cut one process's trace out of theirs.
pub struct PerCpuExcerpt {
    etrs: Vec<Etr>,
    traced: Cpus,
    sideband: Sideband,
    guests: GuestWatch,
    clock: TimestampClock,
    /// The tracer in whose name we write timestamps of our own.
    clock_source: Tracer,
    /// The size of each ETR's buffer.
    size: u64,
    /// How much of the fullest was used in the last run.
    used: u64,
    process: ThreadId,
    /// The process's threads, with those that have exited since the last stop.
    threads: BTreeSet<ThreadId>,
    exited: BTreeSet<ThreadId>,
    /// When the threads of other processes exited in this run. One of ours may get the same number.
    other_exits: BTreeMap<ThreadId, Time>,
    /// When each thread was last on each CPU in this run.
    visits: BTreeMap<(ThreadId, u32), Time>,
    /// The threads whose trace cannot be trusted at any time in this run.
    unsure: BTreeMap<ThreadId, Loss>,
    enabled: bool,
    /// Whether the process has called exec. What it maps from then on is no part of the run that this traced.
    executed: bool,
    /// The threads that have been seen on a CPU that is not traced.
    strays: BTreeMap<ThreadId, u32>,
    start_failed: bool,
    /// Why the next run should be traced in another way.
    obstacle: Option<Limitation>,
}

/// The trace of our threads on one CPU.
struct CpuExcerpt {
    tracer: Tracer,
    excerpt: Excerpt,
    /// What is missing before its first timestamp.
    loss: Option<Loss>,
}

impl PerCpuExcerpt {
    /// Opens the events, or fails with the reason why the threads cannot be traced in this way just now.
    pub fn open(threads: &[ThreadId], request: &mut TracePlan, warnings: &mut Vec<String>) -> Result<Self, Limitation> {
        if has_kvm() && !Uid::effective().is_root() {
            return Err(Limitation::GuestsHidden);
        }
        let open = |request: &TracePlan| -> Result<_, OpenFailure> {
            let etrs = request.routes.by_sink().into_values().map(|cpus| Etr::open(&cpus, request));
            let online = &request.pmu.online;
            Ok((etrs.collect::<Result<Vec<_>, _>>()?, Sideband::open(online)?, GuestWatch::open(online)?))
        };
        let (mut etrs, sideband, guests) =
            buffer::fit(request, warnings, open).map_err(|_| Limitation::CpuEventsRefused)?;
        if guests.has_seen_guest() {
            return Err(Limitation::GuestRuns);
        }
        let (clock_source, first_reading) = etrs[0].read_clock()?;
        let traced = request.routes.cpus();
        // A second try excuses a brief burst.
        let mut try_once = || sample_cpus(&mut etrs, &traced, request.effective_size());
        try_once().or_else(|_| try_once())?;
        let clock =
            TimestampClock::between(&first_reading, &etrs[0].read_clock()?.1).ok_or(Limitation::ClockStopped)?;
        Ok(Self {
            etrs,
            traced,
            clock_source,
            sideband,
            guests,
            clock,
            size: request.effective_size(),
            used: 0,
            process: request.process,
            threads: threads.iter().copied().collect(),
            exited: BTreeSet::new(),
            other_exits: BTreeMap::new(),
            visits: BTreeMap::new(),
            unsure: BTreeMap::new(),
            enabled: false,
            executed: false,
            strays: BTreeMap::new(),
            start_failed: false,
            obstacle: None,
        })
    }

    /// Returns the threads whose numbers belonged to another process, so lately that the trace may have both.
    fn reused_ids(&mut self, runs: &[EtrContents]) -> BTreeSet<ThreadId> {
        let mut exits = std::mem::take(&mut self.other_exits);
        exits.retain(|thread, _| self.threads.contains(thread));
        if !exits.is_empty()
            && let Ok((_, reading)) = self.etrs[0].read_clock()
        {
            let times = runs.iter().flat_map(|run| &run.streams).filter_map(|stream| stream.excerpt(&|_| false).times);
            let oldest = times.map(|times| *times.start()).min().unwrap_or(0);
            exits.retain(|_, time| self.clock.latest_stamp(*time, &reading) >= oldest);
        }
        exits.into_keys().collect()
    }

    /// Returns the excerpt of each CPU that was traced in the run, and whose trace says which threads ran.
    fn excerpts(&mut self, run: &EtrContents, kept: &BTreeSet<ThreadId>) -> BTreeMap<u32, CpuExcerpt> {
        self.start_failed |= run.start_failed;
        let is_own = |thread| kept.contains(&thread);
        let started = run.streams.iter().filter(|stream| run.loss.is_some() || !stream.is_empty());
        let excerpts = started.map(|stream| {
            (stream.cpu, CpuExcerpt { tracer: stream.tracer, excerpt: stream.excerpt(&is_own), loss: run.loss })
        });
        let excerpts: BTreeMap<_, _> = excerpts.filter(|(_, traced)| !traced.excerpt.lacks_context_ids).collect();
        if run.loss == Some(Loss::Wrapped) && self.was_crowded_out(run, &excerpts) {
            self.obstacle = Some(Limitation::OthersBusy);
        }
        excerpts
    }

    /// Returns whether other processes took most of a full buffer, at a rate that will do so again.
    fn was_crowded_out(&self, run: &EtrContents, excerpts: &BTreeMap<u32, CpuExcerpt>) -> bool {
        let own: u64 = excerpts.values().map(|traced| traced.excerpt.bytes.len() as u64).sum();
        let others = run.length().saturating_sub(own);
        let times = || excerpts.values().filter_map(|traced| traced.excerpt.times.as_ref());
        let (first, last) = (times().map(|times| *times.start()).min(), times().map(|times| *times.end()).max());
        let time = self.clock.duration(last.unwrap_or(0).saturating_sub(first.unwrap_or(0)));
        others > own && is_too_fast(others, time, self.size)
    }

    /// Returns each thread that may have run unseen, with the timestamp up to which it may have, if there is one.
    ///
    /// After a wrap, a CPU's trace can be read only from its next synchronisation point, and an idle CPU may have none.
    /// So the scheduler's records also bound the loss: it ends by the thread's last visit there.
    fn losses(&mut self, excerpts: &BTreeMap<u32, CpuExcerpt>) -> BTreeMap<ThreadId, (Option<u64>, Loss)> {
        let mut unseen = Vec::new();
        for ((thread, cpu), time) in std::mem::take(&mut self.visits) {
            match excerpts.get(&cpu) {
                Some(CpuExcerpt { loss: None, .. }) => {}
                Some(CpuExcerpt { loss: Some(loss), excerpt, .. }) => {
                    unseen.push((thread, time, excerpt.times.as_ref().map(|times| *times.start()), *loss));
                }
                None => unseen.push((thread, time, None, Loss::Truncated)),
            }
        }
        let reading = if unseen.is_empty() { None } else { self.etrs[0].read_clock().ok() };
        let mut losses = BTreeMap::new();
        for (thread, time, readable_from, loss) in unseen {
            let left_by = reading.as_ref().map(|(_, reading)| self.clock.latest_stamp(time, reading));
            let until = readable_from.into_iter().chain(left_by).min().unwrap_or(u64::MAX);
            let (longest, _) = losses.entry(thread).or_insert((until, loss));
            *longest = until.max(*longest);
        }
        losses.extend(std::mem::take(&mut self.unsure).into_iter().map(|(thread, loss)| (thread, (u64::MAX, loss))));
        let bounded = |until| (until != u64::MAX).then_some(until);
        losses.into_iter().map(|(thread, (until, loss))| (thread, (bounded(until), loss))).collect()
    }
}

impl TraceMode for PerCpuExcerpt {
    fn covers(&self, _: ThreadId) -> bool {
        true
    }

    fn add(&mut self, thread: ThreadId, _: &TracePlan) -> crate::Result<()> {
        self.threads.insert(thread);
        self.exited.remove(&thread);
        Ok(())
    }

    fn remove(&mut self, thread: ThreadId) {
        self.exited.insert(thread);
    }

    fn enable(&mut self) -> io::Result<()> {
        self.enabled = true;
        self.guests.drain();
        self.sideband.enable()?;
        self.etrs.iter().try_for_each(Etr::start)
    }

    fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        self.sideband.alarms().chain(self.guests.alarms()).collect()
    }

    fn drain(&mut self, code: &mut Code) {
        self.guests.drain();
        for (cpu, stamp, record) in self.sideband.take() {
            let is_own = stamp.process == self.process;
            match record {
                Record::Exec if is_own => self.executed = true,
                Record::Mmap(region) if is_own && !self.executed => code.mapped(region),
                Record::Switch if is_own => {
                    self.visits.insert((stamp.thread, cpu), stamp.time);
                    if !self.traced.contains(cpu) {
                        self.strays.insert(stamp.thread, cpu);
                    }
                }
                // The number of a thread that has exited now means another process's too.
                Record::Fork { child, thread } if child != self.process && self.threads.contains(&thread) => {
                    self.threads.remove(&thread);
                    self.unsure.insert(thread, Loss::Untraced);
                }
                Record::Exit if !is_own => {
                    self.other_exits.insert(stamp.thread, stamp.time);
                }
                Record::Lost => {
                    code.mappings_lost();
                    self.visits.extend(self.threads.iter().map(|&thread| ((thread, cpu), stamp.time)));
                }
                _ => {}
            }
        }
    }

    fn disable(&mut self, code: &mut Code) {
        for etr in &self.etrs {
            etr.stop();
        }
        let was_enabled = std::mem::take(&mut self.enabled);
        if was_enabled && self.sideband.misses_a_cpu() {
            self.obstacle = Some(Limitation::CpuCameOnline);
            self.unsure.extend(self.threads.iter().map(|&thread| (thread, Loss::Untraced)));
            code.mappings_lost();
        } else if Pmu::online_now().is_some_and(|online| !self.traced.without(&online).is_empty()) {
            self.obstacle = Some(Limitation::CpuWentOffline);
        }
        self.sideband.disable();
        self.drain(code);
    }

    fn take(&mut self, own: Arc<AddressSpace>, _: &mut Code, complete: CompleteCode<'_>) -> Vec<Entry> {
        let code: Arc<dyn CodeMap> = Arc::new(complete(own));
        let runs: Vec<_> = self.etrs.iter_mut().map(Etr::take).collect();
        self.used = runs.iter().map(EtrContents::length).max().unwrap_or(0);
        let reused_ids = self.reused_ids(&runs);
        self.unsure.extend(reused_ids.iter().map(|&thread| (thread, Loss::Untraced)));
        let kept = &self.threads - &reused_ids;
        let mut excerpts = BTreeMap::new();
        for run in runs {
            excerpts.extend(self.excerpts(&run, &kept));
        }
        let losses = self.losses(&excerpts);
        self.threads = &self.threads - &std::mem::take(&mut self.exited);

        let chunk = |tracer: Tracer, bytes: Vec<u8>| Chunk {
            bytes: Bytes::from(bytes),
            framing: Framing::Raw(tracer.id),
            tracers: Arc::new([tracer]),
            code: code.clone(),
            thread: None,
            loss: None,
        };
        // A loss lasts up to the next timestamp in its own stream, or else throughout.
        let mut chunks = Vec::new();
        for (thread, (until, loss)) in losses {
            let mark = until.map(time_mark).unwrap_or_default();
            chunks.push(Chunk { thread: Some(thread), loss: Some(loss), ..chunk(self.clock_source, mark) });
        }
        let excerpts = excerpts.into_values().filter(|traced| !traced.excerpt.bytes.is_empty());
        chunks.extend(excerpts.map(|traced| chunk(traced.tracer, traced.excerpt.bytes)));
        let periods =
            (0..chunks.len() as u32).map(|stream| Period { stream, span: 0..1, shared_clock: true }).collect();
        vec![Entry::Together(chunks, periods)]
    }

    fn unfiltered_bytes(&self) -> u64 {
        self.used
    }

    fn may_have_traced_guest(&self) -> bool {
        self.guests.has_seen_guest()
    }

    fn take_strays(&mut self) -> Vec<(ThreadId, u32)> {
        std::mem::take(&mut self.strays).into_iter().collect()
    }

    fn start_failed(&self) -> bool {
        self.start_failed
    }

    fn obstacle(&self) -> Option<Limitation> {
        if self.guests.has_seen_guest() { Some(Limitation::GuestRuns) } else { self.obstacle }
    }
}

/// Traces the CPUs for a moment while our process is stopped. Fails if they leave no room for it in a buffer of `size`
/// bytes, or if a tracer does not outlast the sleep of its CPU.
fn sample_cpus(etrs: &mut [Etr], cpus: &Cpus, size: u64) -> Result<(), Limitation> {
    let start = now();
    let started = etrs.iter().try_for_each(Etr::start);
    thread::sleep(SAMPLE_TIME);
    let (prober, visited) = on_own_thread(|| {
        let visit = |&cpu: &u32| set_affinity(ThreadId(0), &Cpus([cpu].into())).is_ok();
        (own_thread(), cpus.iter().filter(visit).collect::<Cpus>())
    });
    for etr in etrs.iter() {
        etr.stop();
    }
    let time = Duration::from_nanos(now().saturating_sub(start));
    let runs: Vec<_> = etrs.iter_mut().map(Etr::take).collect();
    if started.is_err() || runs.iter().any(|run| run.start_failed) {
        return Err(Limitation::CpuEventsRefused);
    }
    let ours = [prober, own_thread()];
    for run in runs {
        let own = run.streams.iter().map(|stream| stream.excerpt(&|thread| ours.contains(&thread)).bytes.len() as u64);
        if run.loss.is_some() || is_too_fast(run.length().saturating_sub(own.sum()), time, size) {
            return Err(Limitation::OthersBusy);
        }
        let mut streams = run.streams.iter().filter(|stream| visited.contains(stream.cpu));
        if !streams.all(|stream| stream.excerpt(&|thread| thread == prober).has_thread) {
            return Err(Limitation::TracerSleeps);
        }
    }
    Ok(())
}

/// Returns whether so many bytes in that time would fill a buffer of this size too soon.
fn is_too_fast(bytes: u64, time: Duration, size: u64) -> bool {
    bytes as f64 * LEAST_FILL_TIME.as_secs_f64() > size as f64 * time.as_secs_f64()
}
