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

use self::clock::Clock;
use self::etr::{Etr, Run};
use super::buffer;
use super::error::Limitation;
use super::event::{Failure, now};
use super::pins::set_affinity;
use super::pmu::Pmu;
use super::records::Record;
use super::request::Request;
use super::trial::{on_own_thread, own_thread};
use super::watchers::Watchers;
use crate::Cpus;
use crate::code::Code;

/// Other processes must take at least this long to fill the buffer, or they would push our own trace out.
const LEAST_FILL_TIME: Duration = Duration::from_secs(10);
/// How long the machine is listened to before a recording.
const SAMPLE_TIME: Duration = Duration::from_millis(50);

/// Nanoseconds of the records' clock.
type Time = u64;

pub struct Continuous {
    etrs: Vec<Etr>,
    traced: Cpus,
    watchers: Watchers,
    clock: Clock,
    /// The tracer in whose name we write timestamps of our own.
    clock_source: Tracer,
    size: u64,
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
    pub strays: BTreeMap<ThreadId, u32>,
    pub start_failed: bool,
    /// Why the next run should be traced in another way.
    pub obstacle: Option<Limitation>,
}

/// The trace of our threads on one CPU.
struct Lane {
    tracer: Tracer,
    excerpt: Excerpt,
    /// What is missing before its first timestamp.
    loss: Option<Loss>,
}

impl Continuous {
    /// Fails with the reason why the threads cannot be traced in this way just now.
    pub fn open(threads: &[ThreadId], request: &mut Request, warnings: &mut Vec<String>) -> Result<Self, Limitation> {
        let open = |request: &Request| -> Result<_, Failure> {
            let etrs = request.routes.by_sink().into_values().map(|cpus| Etr::open(&cpus, request));
            Ok((etrs.collect::<Result<Vec<_>, _>>()?, Watchers::open(&request.pmu.online)?))
        };
        let (mut etrs, watchers) = buffer::fit(request, warnings, open).map_err(|_| Limitation::CpuEventsRefused)?;
        let (clock_source, first_reading) = etrs[0].read_clock()?;
        let traced = request.routes.cpus();
        // A second try excuses a brief burst.
        let mut try_once = || listen(&mut etrs, &traced, request.true_size());
        try_once().or_else(|_| try_once())?;
        let clock = Clock::between(&first_reading, &etrs[0].read_clock()?.1).ok_or(Limitation::ClockStopped)?;
        Ok(Self {
            etrs,
            traced,
            clock_source,
            watchers,
            clock,
            size: request.true_size(),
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

    pub fn add(&mut self, thread: ThreadId) {
        self.threads.insert(thread);
        self.exited.remove(&thread);
    }

    pub fn remove(&mut self, thread: ThreadId) {
        self.exited.insert(thread);
    }

    pub fn enable(&mut self) -> io::Result<()> {
        self.enabled = true;
        self.watchers.enable()?;
        self.etrs.iter().try_for_each(Etr::start)
    }

    pub fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        self.watchers.alarms().collect()
    }

    pub fn drain(&mut self, code: &mut Code) {
        for (cpu, stamp, record) in self.watchers.take() {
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

    pub fn disable(&mut self, code: &mut Code) {
        self.etrs.iter().for_each(Etr::stop);
        if std::mem::take(&mut self.enabled) && self.watchers.miss_a_cpu() {
            self.obstacle = Some(Limitation::CpuCameOnline);
            self.unsure.extend(self.threads.iter().map(|&thread| (thread, Loss::Untraced)));
            code.mappings_lost();
        } else if Pmu::online_now().is_some_and(|online| !self.traced.without(&online).is_empty()) {
            self.obstacle = Some(Limitation::CpuWentOffline);
        }
        self.watchers.disable();
        self.drain(code);
    }

    /// Returns the trace of the run that [`Self::disable`] ended.
    pub fn take(&mut self, code: Arc<AddressSpace>) -> Entry {
        let runs: Vec<_> = self.etrs.iter_mut().map(Etr::take).collect();
        let namesakes = self.namesakes(&runs);
        self.unsure.extend(namesakes.iter().map(|&thread| (thread, Loss::Untraced)));
        let kept = &self.threads - &namesakes;
        let lanes = runs.into_iter().flat_map(|run| self.excerpts(&run, &kept)).collect();
        let losses = self.losses(&lanes);
        self.threads = &self.threads - &std::mem::take(&mut self.exited);

        let code: Arc<dyn CodeMap> = Arc::new(code);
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
        let lanes = lanes.into_values().filter(|lane| !lane.excerpt.bytes.is_empty());
        chunks.extend(lanes.map(|lane| chunk(lane.tracer, lane.excerpt.bytes)));
        let periods =
            (0..chunks.len() as u32).map(|stream| Period { stream, span: 0..1, shared_clock: true }).collect();
        Entry::Together(chunks, periods)
    }

    /// Returns the threads whose numbers belonged to another process, so lately that the trace may have both.
    fn namesakes(&mut self, runs: &[Run]) -> BTreeSet<ThreadId> {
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

    /// Returns the lane of each CPU that was traced in the run, and whose trace says which threads ran.
    fn excerpts(&mut self, run: &Run, kept: &BTreeSet<ThreadId>) -> BTreeMap<u32, Lane> {
        self.start_failed |= run.start_failed;
        let is_own = |thread| kept.contains(&thread);
        let started = run.streams.iter().filter(|stream| run.loss.is_some() || !stream.is_empty());
        let lanes = started.map(|stream| {
            (stream.cpu, Lane { tracer: stream.tracer, excerpt: stream.excerpt(&is_own), loss: run.loss })
        });
        let lanes: BTreeMap<_, _> = lanes.filter(|(_, lane)| !lane.excerpt.lacks_context_ids).collect();
        if run.loss == Some(Loss::Wrapped) && self.was_crowded_out(run, &lanes) {
            self.obstacle = Some(Limitation::OthersBusy);
        }
        lanes
    }

    /// Returns whether other processes took most of a full buffer, at a rate that will do so again.
    fn was_crowded_out(&self, run: &Run, lanes: &BTreeMap<u32, Lane>) -> bool {
        let own: u64 = lanes.values().map(|lane| lane.excerpt.bytes.len() as u64).sum();
        let others = run.length().saturating_sub(own);
        let times = || lanes.values().filter_map(|lane| lane.excerpt.times.as_ref());
        let (first, last) = (times().map(|times| *times.start()).min(), times().map(|times| *times.end()).max());
        let time = self.clock.duration(last.unwrap_or(0).saturating_sub(first.unwrap_or(0)));
        others > own && is_too_fast(others, time, self.size)
    }

    /// Returns each thread that may have run unseen, with the timestamp up to which it may have, if there is one.
    ///
    /// After a wrap, a CPU's trace can be read only from its next synchronisation point, and an idle CPU may have none.
    /// So the scheduler's records also bound the loss: it ends by the thread's last visit there.
    fn losses(&mut self, lanes: &BTreeMap<u32, Lane>) -> BTreeMap<ThreadId, (Option<u64>, Loss)> {
        let mut unseen = Vec::new();
        for ((thread, cpu), time) in std::mem::take(&mut self.visits) {
            match lanes.get(&cpu) {
                Some(Lane { loss: None, .. }) => {}
                Some(Lane { loss: Some(loss), excerpt, .. }) => {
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
        let bounded = |until| Some(until).filter(|&until| until != u64::MAX);
        losses.into_iter().map(|(thread, (until, loss))| (thread, (bounded(until), loss))).collect()
    }
}

/// Traces the CPUs for a moment while our process is stopped. Fails if they leave no room for it in a buffer of `size`
/// bytes, or if a tracer does not outlast the sleep of its CPU.
fn listen(etrs: &mut [Etr], cpus: &Cpus, size: u64) -> Result<(), Limitation> {
    let start = now();
    let started = etrs.iter().try_for_each(Etr::start);
    thread::sleep(SAMPLE_TIME);
    let (visitor, visited) = on_own_thread(|| {
        let visit = |&cpu: &u32| set_affinity(ThreadId(0), &Cpus([cpu].into())).is_ok();
        (own_thread(), cpus.iter().filter(visit).collect::<Cpus>())
    });
    etrs.iter().for_each(Etr::stop);
    let time = Duration::from_nanos(now().saturating_sub(start));
    let runs: Vec<_> = etrs.iter_mut().map(Etr::take).collect();
    if started.is_err() || runs.iter().any(|run| run.start_failed) {
        return Err(Limitation::CpuEventsRefused);
    }
    let ours = [visitor, own_thread()];
    for run in runs {
        let own = run.streams.iter().map(|stream| stream.excerpt(&|thread| ours.contains(&thread)).bytes.len() as u64);
        if run.loss.is_some() || is_too_fast(run.length().saturating_sub(own.sum()), time, size) {
            return Err(Limitation::OthersBusy);
        }
        let mut streams = run.streams.iter().filter(|stream| visited.contains(stream.cpu));
        if !streams.all(|stream| stream.excerpt(&|thread| thread == visitor).has_thread) {
            return Err(Limitation::TracerSleeps);
        }
    }
    Ok(())
}

/// Returns whether so many bytes in that time would fill a buffer of this size too soon.
fn is_too_fast(bytes: u64, time: Duration, size: u64) -> bool {
    bytes as f64 * LEAST_FILL_TIME.as_secs_f64() > size as f64 * time.as_secs_f64()
}
