//! Decodes a long run on another thread, so that the server can go on answering its client.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use etmdb_core::progress::{Meter, Progress};
use etmdb_history::Histories;

/// The bytes of trace from which a run is decoded in the background. A shorter one is not worth interrupting.
pub(crate) const LONG_RUN: u64 = 8 << 20;

/// The histories, which may be away on another thread to have a run added.
pub(crate) struct BackgroundDecoder(State);

#[allow(clippy::large_enum_variant, reason = "there is only ever one")]
enum State {
    Ready(Histories),
    Decoding { result: Receiver<Histories>, meter: Meter, bytes: u64 },
}

impl BackgroundDecoder {
    pub fn new(histories: Histories) -> Self {
        Self(State::Ready(histories))
    }

    /// Starts `work`, which decodes so many bytes of trace: at once if that is less than `long`. It first waits for any
    /// earlier work.
    pub fn start<W: FnOnce(&mut Histories) + Send + 'static>(&mut self, bytes: u64, long: u64, work: W) {
        let histories = self.wait();
        if bytes < long {
            return work(histories);
        }
        let (give, take) = mpsc::channel::<(Histories, W)>();
        let (finish, result) = mpsc::channel();
        let meter = Meter::default();
        let decoding = State::Decoding { result, meter: meter.clone(), bytes };
        // The work is handed over afterwards, so that it is not lost if the system has no thread to give.
        let started = thread::Builder::new().spawn(move || {
            meter.attach();
            if let Ok((mut histories, work)) = take.recv() {
                work(&mut histories);
                let _ = finish.send(histories);
            }
        });
        if started.is_err() {
            return work(histories);
        }
        if let State::Ready(histories) = std::mem::replace(&mut self.0, decoding) {
            let _ = give.send((histories, work));
        }
    }

    /// Returns the histories if they are here. It never waits.
    pub fn ready(&self) -> Option<&Histories> {
        match &self.0 {
            State::Ready(histories) => Some(histories),
            State::Decoding { .. } => None,
        }
    }

    /// Waits no longer than `patience`, and returns whether the histories are here.
    pub fn wait_for(&mut self, patience: Duration) -> bool {
        if let State::Decoding { result, .. } = &self.0 {
            match result.recv_timeout(patience) {
                Ok(histories) => self.0 = State::Ready(histories),
                Err(RecvTimeoutError::Timeout) => return false,
                Err(RecvTimeoutError::Disconnected) => panic!("the thread that was decoding has failed"),
            }
        }
        true
    }

    /// Waits for the histories, and meanwhile shows progress on the server's terminal.
    pub fn wait(&mut self) -> &mut Histories {
        if self.ready().is_none() {
            let mut progress = Progress::new("Decoding", Some(100));
            let mut shown = 0;
            while !self.wait_for(Duration::from_millis(100)) {
                let percent = self.percent();
                progress.advance(percent - shown);
                shown = percent;
            }
        }
        match &mut self.0 {
            State::Ready(histories) => histories,
            State::Decoding { .. } => unreachable!("the wait is over"),
        }
    }

    /// Returns how much of the run is decoded, which is 100 only when the histories are back.
    pub fn percent(&self) -> u64 {
        match &self.0 {
            State::Ready(_) => 100,
            State::Decoding { meter, bytes, .. } => (100 * meter.read() / bytes).min(99),
        }
    }
}

#[cfg(test)]
mod tests {
    use etmdb_core::ThreadId;
    use etmdb_history::Attribution;

    use super::*;

    #[test]
    fn a_long_run_reports_its_progress_and_is_whole_when_it_is_first_used() {
        let mut decoder = BackgroundDecoder::new(Histories::new(Attribution::ByContext));
        let ((reach, reached), (open, gate)) = (mpsc::channel(), mpsc::channel());
        decoder.start(LONG_RUN, LONG_RUN, move |histories| {
            Progress::new("Decoding", None).advance(LONG_RUN / 4);
            reach.send(()).unwrap();
            gate.recv().unwrap();
            histories.thread(ThreadId(7));
        });
        reached.recv().unwrap();
        assert_eq!((decoder.wait_for(Duration::ZERO), decoder.percent()), (false, 25));
        assert!(decoder.ready().is_none());
        open.send(()).unwrap();
        assert!(decoder.wait().get(ThreadId(7)).is_some());
        assert_eq!((decoder.wait_for(Duration::ZERO), decoder.percent()), (true, 100));
    }
}
