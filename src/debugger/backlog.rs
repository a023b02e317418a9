//! Decodes a long run on another thread, so that the server can go on answering GDB.

use std::cell::{OnceCell, RefCell};
use std::ops::{Deref, DerefMut};
use std::sync::mpsc::{
    Receiver, RecvTimeoutError, {self},
};
use std::thread;
use std::time::Duration;

use etmdb_core::progress::{Meter, Progress};
use etmdb_history::Histories;

/// Less trace than this is decoded at once. It is not worth interrupting.
const LONG_RUN: u64 = 8 << 20;

/// The histories, which may be away to have a run added. Any use of them waits for that, so none sees a part of it.
pub(super) struct Backlog {
    /// Exactly one of these is set.
    ready: OnceCell<Histories>,
    job: RefCell<Option<Job>>,
}

struct Job {
    result: Receiver<Histories>,
    meter: Meter,
    bytes: u64,
}

impl From<Histories> for Backlog {
    fn from(histories: Histories) -> Self {
        Self { ready: histories.into(), job: RefCell::new(None) }
    }
}

impl Backlog {
    /// Starts `work`, which decodes so many bytes of trace.
    pub fn extend<W: FnOnce(&mut Histories) + Send + 'static>(&mut self, bytes: u64, work: W) {
        if bytes < LONG_RUN {
            return work(self);
        }
        let ((give, take), (finish, result)) = (mpsc::channel::<(Histories, W)>(), mpsc::channel());
        let meter = Meter::default();
        let job = Job { result, meter: meter.clone(), bytes };
        // The work is handed over afterwards, so that it is not lost if the system has no thread to give.
        let started = thread::Builder::new().spawn(move || {
            meter.attach();
            if let Ok((mut histories, work)) = take.recv() {
                work(&mut histories);
                drop(finish.send(histories));
            }
        });
        if started.is_err() {
            return work(self);
        }
        self.wait();
        drop(give.send((self.ready.take().expect("the wait is over"), work)));
        *self.job.get_mut() = Some(job);
    }

    pub fn is_ready_within(&self, patience: Duration) -> bool {
        let mut job = self.job.borrow_mut();
        match job.as_ref().map(|job| job.result.recv_timeout(patience)) {
            Some(Ok(histories)) => (*job, _) = (None, self.ready.set(histories)),
            Some(Err(RecvTimeoutError::Disconnected)) => panic!("the thread that was decoding has failed"),
            Some(Err(RecvTimeoutError::Timeout)) | None => {}
        }
        job.is_none()
    }

    /// Shows progress on the server's terminal.
    pub fn wait(&self) {
        if self.ready.get().is_none() {
            let (mut progress, mut shown) = (Progress::new("Decoding", Some(100)), 0);
            while !self.is_ready_within(Duration::from_millis(100)) {
                let percent = self.percent();
                progress.advance(percent - std::mem::replace(&mut shown, percent));
            }
        }
    }

    /// 100 only when the histories are back.
    pub fn percent(&self) -> u64 {
        self.job.borrow().as_ref().map_or(100, |job| (100 * job.meter.read() / job.bytes).min(99))
    }
}

impl Deref for Backlog {
    type Target = Histories;

    fn deref(&self) -> &Histories {
        self.wait();
        self.ready.get().expect("the wait is over")
    }
}

impl DerefMut for Backlog {
    fn deref_mut(&mut self) -> &mut Histories {
        self.wait();
        self.ready.get_mut().expect("the wait is over")
    }
}

#[cfg(test)]
mod tests {
    use etmdb_core::ThreadId;
    use etmdb_history::Attribution;

    use super::*;

    #[test]
    fn a_long_run_reports_its_progress_and_is_whole_when_it_is_first_used() {
        let mut backlog = Backlog::from(Histories::new(Attribution::ByContext));
        let ((reach, reached), (open, gate)) = (mpsc::channel(), mpsc::channel());
        backlog.extend(LONG_RUN, move |histories| {
            Progress::new("Decoding", None).advance(LONG_RUN / 4);
            reach.send(()).unwrap();
            gate.recv().unwrap();
            histories.thread(ThreadId(7));
        });
        reached.recv().unwrap();
        assert_eq!((backlog.is_ready_within(Duration::ZERO), backlog.percent()), (false, 25));
        open.send(()).unwrap();
        assert!(backlog.get(ThreadId(7)).is_some());
        assert_eq!((backlog.is_ready_within(Duration::ZERO), backlog.percent()), (true, 100));
    }
}
