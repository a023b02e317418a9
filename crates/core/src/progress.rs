//! Shows on a terminal how long work is getting on. It uses no other layer.

use std::cell::OnceCell;
use std::io::{
    Write, {self},
};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Shorter work shows nothing.
pub const PATIENCE: Duration = Duration::from_secs(1);

/// The progress of a thread in the background, for another to show.
#[derive(Clone, Default)]
pub struct Meter(Arc<AtomicU64>);

thread_local! {
    static METER: OnceCell<Meter> = const { OnceCell::new() };
}

impl Meter {
    /// From now on, every [`Progress`] of this thread adds to the meter and draws nothing.
    pub fn attach(self) {
        METER.with(|meter| drop(meter.set(self)));
    }

    pub fn read(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// A bar on standard error, if that is a terminal. It is wiped when dropped.
pub struct Progress {
    label: &'static str,
    total: Option<u64>,
    done: u64,
    start: Instant,
    bar: Option<ProgressBar>,
}

impl Progress {
    /// With no total, the work is counted in bytes.
    pub fn new(label: &'static str, total: Option<u64>) -> Self {
        Self { label, total, done: 0, start: Instant::now(), bar: None }
    }

    pub fn advance(&mut self, amount: u64) {
        if METER.with(|meter| meter.get().map(|meter| meter.0.fetch_add(amount, Ordering::Relaxed))).is_some() {
            return;
        }
        self.done += amount;
        if self.bar.is_none() && self.start.elapsed() >= PATIENCE {
            let style = ProgressStyle::with_template(match self.total {
                Some(_) => "etmdb: {prefix} {bar:30} {percent}%, {eta} left",
                None => "etmdb: {prefix} {binary_bytes}",
            });
            let bar = ProgressBar::with_draw_target(self.total, ProgressDrawTarget::stderr_with_hz(5));
            let bar = bar.with_style(style.expect("the template is fixed")).with_prefix(self.label);
            self.bar = Some(bar.with_position(self.done));
        }
        self.bar.iter().for_each(|bar| bar.set_position(self.done));
    }
}

/// Standard output, with its progress if it goes to a file. Any other reader may be using the terminal itself.
pub struct Output(Option<Progress>);

impl Default for Output {
    fn default() -> Self {
        let is_file =
            nix::sys::stat::fstat(io::stdout()).is_ok_and(|file| file.st_mode & libc::S_IFMT == libc::S_IFREG);
        Self(is_file.then(|| Progress::new("Writing", None)))
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = io::stdout().write(bytes)?;
        self.0.iter_mut().for_each(|progress| progress.advance(written as u64));
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}
