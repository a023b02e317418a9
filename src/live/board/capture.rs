//! Pairs the trace of each run with the code that it ran.

use std::fs;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use gdbstub_target::{Error, Result, ThreadId};

use super::memory::Memory;
use super::trace::{Pmu, Request, Trace};
use super::tracee::Observer;
use crate::decode::Chunk;
use crate::image::AddressSpace;
use crate::live::code::Code;
use crate::live::maps::Region;
use crate::live::{TraceOptions, TraceSetup};

pub struct Capture {
    /// The main thread, which is the one that is traced.
    thread: ThreadId,
    code: Code,
    /// Whether the process has run, or been written to, since `code` last looked.
    code_is_stale: bool,
    trace: Option<Trace>,
    pub chunks: Vec<Chunk>,
    pub warnings: Vec<String>,
}

impl Capture {
    pub fn new(thread: ThreadId) -> Self {
        let code = Code::new(thread.0);
        Self { thread, code, code_is_stale: true, trace: None, chunks: Vec::new(), warnings: Vec::new() }
    }

    /// The code of the stopped process, of which `live_thread` is any thread.
    pub fn code(&mut self, live_thread: ThreadId, memory: &Memory) -> Arc<AddressSpace> {
        if std::mem::take(&mut self.code_is_stale) {
            self.code.refresh(&executable_regions(live_thread), &mut |address, buffer| memory.read(address, buffer));
        }
        self.code.now()
    }

    pub fn memory_written(&mut self) {
        self.code_is_stale = true;
    }

    pub fn start(&mut self, options: &TraceOptions) -> Result<TraceSetup> {
        let request = Request::new(Pmu::discover()?, options)?;
        // A thread can have only one cs_etm event, so the old one goes first. Nothing runs in between.
        let old = self.trace.take().map(Trace::into_request);
        match Trace::open(self.thread, request, &mut self.warnings) {
            Ok(trace) => Ok(self.trace.insert(trace).setup()),
            Err(error) => {
                old.into_iter().for_each(|request| self.reopen(request));
                Err(error)
            }
        }
    }

    pub fn stop(&mut self) {
        self.trace = None;
    }

    pub fn begin_run(&mut self, live_thread: ThreadId, memory: &Memory) -> Result<()> {
        if self.trace.is_some() {
            self.code(live_thread, memory);
        }
        self.code_is_stale = true;
        self.trace.as_mut().map_or(Ok(()), Trace::enable).map_err(Error::from)
    }

    /// What becomes readable when it is time to [`Self::drain`].
    pub fn alarm(&self) -> Option<BorrowedFd<'_>> {
        self.trace.as_ref().and_then(Trace::alarm)
    }

    pub fn drain(&mut self) {
        if let Some(trace) = &mut self.trace {
            trace.drain(&mut self.code);
        }
    }

    pub fn end_run(&mut self, live_thread: ThreadId, memory: &Memory) {
        if self.trace.is_some() {
            self.collect(&executable_regions(live_thread), memory);
        }
    }

    fn collect(&mut self, regions: &[Region], memory: &Memory) {
        let Some(trace) = &mut self.trace else { return };
        trace.disable(&mut self.code);
        let code = self.code.end_run(regions, &mut |address, buffer| memory.read(address, buffer));
        self.code_is_stale = false;
        self.chunks.extend(trace.take_chunks(code, &mut self.warnings));
    }

    fn reopen(&mut self, request: Request) {
        match Trace::open(self.thread, request, &mut self.warnings) {
            Ok(trace) => self.trace = Some(trace),
            Err(error) => self.lose_trace(&error),
        }
    }

    fn lose_trace(&mut self, error: &Error) {
        self.trace = None;
        self.chunks.push(Trace::end_marker(self.thread));
        self.warnings.push(format!("Tracing has stopped: {error}."));
    }
}

impl Observer for Capture {
    fn main_thread_exiting(&mut self, memory: &Memory) {
        self.end_run(self.thread, memory);
        self.code_is_stale = true;
    }

    fn executed(&mut self, memory: &Memory) {
        let program = fs::read_link(format!("/proc/{}/exe", self.thread)).unwrap_or_default();
        self.warnings.push(format!(
            "The process is now running {}, and its breakpoints are gone. GDB still has the old program's symbols: \
             use `file` to load the new ones.",
            program.display()
        ));
        self.collect(&[], memory);
        self.code_is_stale = true;
        // The event does not survive an exec by another thread, nor one that gains privileges.
        if let Some(request) = self.trace.take().map(Trace::into_request) {
            self.reopen(request);
        }
        if let Err(error) = self.begin_run(self.thread, memory) {
            self.lose_trace(&error);
        }
    }

    /// Ends the run here, so that the libraries loaded so far are known before unseen mappings can put them in doubt.
    fn second_thread_born(&mut self, memory: &Memory) {
        self.end_run(self.thread, memory);
        if let Err(error) = self.begin_run(self.thread, memory) {
            self.lose_trace(&error);
        }
    }

    /// The event reports the mappings of its own thread alone.
    fn other_thread_runs(&mut self) {
        self.code.mappings_lost();
    }
}

/// None, once the process has exited.
fn executable_regions(thread: ThreadId) -> Vec<Region> {
    Region::all(thread.0).unwrap_or_default().into_iter().filter(|region| region.executable).collect()
}
