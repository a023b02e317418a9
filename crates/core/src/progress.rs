//! Reports how far long work has got. Nothing is shown unless the program calls [`set_display`].

use std::cell::OnceCell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// How long work must last before it is shown.
pub const PATIENCE: Duration = Duration::from_secs(1);

/// Shows the progress of one piece of work, for example as a bar. It is dropped when the work ends.
pub trait Indicator: Send {
    /// Shows that `done` units of the work are complete.
    fn update(&mut self, done: u64);
}

/// Makes the indicator for work that has outlasted [`PATIENCE`], of which `done` units are complete.
pub type NewIndicator = fn(label: &'static str, total: Option<u64>, done: u64) -> Box<dyn Indicator>;

static DISPLAY: OnceLock<NewIndicator> = OnceLock::new();

/// Chooses how the whole process shows progress. Only the first call has an effect.
pub fn set_display(new_indicator: NewIndicator) {
    DISPLAY.get_or_init(|| new_indicator);
}

/// Counts the progress of a background thread, so that another thread can show it.
#[derive(Clone, Default)]
pub struct Meter(Arc<AtomicU64>);

thread_local! {
    static METER: OnceCell<Meter> = const { OnceCell::new() };
}

impl Meter {
    /// Makes every [`Progress`] of the calling thread add to this meter from now on, and show nothing.
    pub fn attach(self) {
        METER.with(|meter| {
            meter.get_or_init(|| self);
        });
    }

    /// Returns the amount of work done so far.
    pub fn read(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    /// Adds to the calling thread's meter. Returns whether the thread has one.
    fn add_to_attached(amount: u64) -> bool {
        METER.with(|meter| {
            let Some(meter) = meter.get() else { return false };
            meter.0.fetch_add(amount, Ordering::Relaxed);
            true
        })
    }
}

/// One piece of work under way. Dropping it ends the work.
pub struct Progress {
    label: &'static str,
    total: Option<u64>,
    done: u64,
    start: Instant,
    indicator: Option<Box<dyn Indicator>>,
}

impl Progress {
    /// Begins work of `total` units. Work with no total is counted in bytes.
    pub fn new(label: &'static str, total: Option<u64>) -> Self {
        Self { label, total, done: 0, start: Instant::now(), indicator: None }
    }

    /// Reports that `amount` more units are complete.
    pub fn advance(&mut self, amount: u64) {
        if Meter::add_to_attached(amount) {
            return;
        }
        self.done += amount;
        if self.indicator.is_none()
            && let Some(new_indicator) = DISPLAY.get()
            && self.start.elapsed() >= PATIENCE
        {
            self.indicator = Some(new_indicator(self.label, self.total, self.done));
        }
        if let Some(indicator) = &mut self.indicator {
            indicator.update(self.done);
        }
    }
}
