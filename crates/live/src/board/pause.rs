//! Brings a process to a standstill that it cannot notice, so that its trace or its memory can be taken.
//!
//! A stop would wake the threads that are in system calls. Those run no instruction before they stop at the call's end
//! anyway, so they are left alone, and their registers are those of its start. The others are parked.

use std::io;
use std::time::{Duration, Instant};

use super::task::Task;

/// How long a thread may run on, in case it comes to a system call by itself. An interrupt could overtake that.
const GRACE: Duration = Duration::from_millis(1);
/// How long parked threads wait for one that is in a call which should soon return. It may be waiting for them.
const PATIENCE: Duration = Duration::from_millis(200);

/// How far a pause has got.
#[derive(Clone, Copy, Default)]
pub enum Pause {
    #[default]
    None,
    /// Threads are parked as they stop. A pause that `is_final` is the last chance to see the program.
    Wanted { is_final: bool, first_parked: Option<Instant> },
    /// A pause was given up, and the next must not begin before this time.
    Deferred(Instant),
}

/// What a look at the threads has found of a pause.
pub enum Standstill {
    /// It is not there yet, or not wanted. There is more to do after this long, unless a thread stops first.
    Pending(Option<Duration>),
    Reached {
        is_final: bool,
    },
    /// The parked threads must go on without it.
    GivenUp,
}

impl Pause {
    pub fn is_wanted(self) -> bool {
        matches!(self, Self::Wanted { .. })
    }

    /// Asks for an ordinary pause.
    pub fn request(&mut self) {
        match *self {
            Self::Wanted { .. } => {}
            Self::Deferred(until) if Instant::now() < until => {}
            Self::None | Self::Deferred(_) => *self = Self::Wanted { is_final: false, first_parked: None },
        }
    }

    /// Asks for a pause before the program ends.
    pub fn request_final(&mut self) {
        *self = Self::Wanted { is_final: true, first_parked: None };
    }

    /// Interrupts the threads that have run for long enough, and says how the pause stands.
    pub fn advance(&mut self, tasks: &mut [Task]) -> io::Result<Standstill> {
        let Self::Wanted { is_final, first_parked } = self else { return Ok(Standstill::Pending(None)) };
        if !tasks.is_empty() && tasks.iter().all(Task::stands_still) {
            return Ok(Standstill::Reached { is_final: *is_final });
        }
        let mut next_look = None;
        if tasks.iter().any(|task| task.is_parked) {
            next_look = PATIENCE.checked_sub(first_parked.get_or_insert_with(Instant::now).elapsed());
            if next_look.is_none() {
                *self = Self::Deferred(Instant::now() + PATIENCE);
                return Ok(Standstill::GivenUp);
            }
        }
        for task in tasks.iter_mut().filter(|task| !task.is_interrupted) {
            match task.unbroken_run() {
                Some(time) if time >= GRACE => {
                    task.interrupt()?;
                    task.is_interrupted = true;
                }
                Some(_) => next_look = Some(GRACE),
                None => {}
            }
        }
        Ok(Standstill::Pending(next_look))
    }
}
