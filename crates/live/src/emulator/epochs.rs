//! Decides where an epoch ends, and holds the process there for a snapshot.

use std::time::Instant;

use etmdb_capture::system_calls::number;
use etmdb_core::{Address, Signal, aarch64};

use super::channel::PluginChannel;
use super::model::{Flow, Model, classify};
use super::recorder::Recorder;
use super::registers::CoreRegisters;
use super::stub::Stub;
use crate::Result;
use crate::process::EpochLength;

/// The most bytes of system calls that wait to be taken.
const CALL_BYTES: u64 = 16 << 20;

/// The epoch under way.
struct Epoch {
    length: EpochLength,
    start: Instant,
    /// The model's count of instructions at its start.
    first_instruction: u64,
    /// Whether the plugin has been asked to stop the process.
    is_over: bool,
}

/// How far a pause between two epochs has got.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Pause {
    #[default]
    None,
    /// A thread is held in the stub.
    Reached,
    /// A wait has returned since, so the snapshot has had its chance.
    Reported,
}

/// Ends the epochs of a recording.
#[derive(Default)]
pub struct Epochs {
    current: Option<Epoch>,
    pub pause: Pause,
    /// Whether a system call of this epoch has made memory unknown.
    is_snapshot_wanted: bool,
    /// A breakpoint of our own, on an SVC that may end the process.
    exit_breakpoint: Option<Address>,
}

impl Epochs {
    /// Begins an epoch of this length. With none, the process is no longer paused.
    pub fn begin(&mut self, length: Option<EpochLength>, recorder: &Recorder, channel: &PluginChannel) {
        let first_instruction = recorder.model().map_or(0, Model::time);
        self.current = length.map(|length| Epoch { length, start: Instant::now(), first_instruction, is_over: false });
        self.is_snapshot_wanted = false;
        channel.set_pause(false);
        channel.set_stops_before_exit(length.is_some());
    }

    /// Asks the plugin for a stop if the epoch is long enough. It needs no instructions if memory has become unknown.
    pub fn check_length(&mut self, recorder: &mut Recorder, channel: &PluginChannel) {
        self.is_snapshot_wanted |= recorder.take_wants_snapshot();
        let (Some(epoch), Some(model)) = (&mut self.current, recorder.model()) else { return };
        let EpochLength { instructions, duration, bytes } = epoch.length;
        let is_due = self.is_snapshot_wanted || model.time() - epoch.first_instruction >= instructions;
        let is_long = is_due && epoch.start.elapsed() >= duration;
        let calls = recorder.kernel.bytes();
        let is_large = calls >= CALL_BYTES.min(bytes) || model.needs_draining(bytes.saturating_sub(calls));
        if !epoch.is_over && (is_long || is_large) {
            epoch.is_over = true;
            channel.set_pause(true);
        }
    }

    /// Notes a stop at `pc`, and moves our own breakpoint. Returns whether that was there.
    pub fn note_stop(&mut self, pc: Address, stub: &mut Stub, channel: &PluginChannel) -> Result<bool> {
        let was_here = self.exit_breakpoint == Some(pc);
        let wanted = channel.take_exit_site().or(self.exit_breakpoint).filter(|&site| site != pc);
        if wanted != self.exit_breakpoint {
            if let Some(old) = std::mem::replace(&mut self.exit_breakpoint, wanted) {
                stub.set_breakpoint(old, false)?;
            }
            if let Some(new) = wanted {
                stub.set_breakpoint(new, true)?;
            }
        }
        Ok(was_here)
    }

    /// Whether the thread that is in the stub is about to end the process, by its next instruction or by `signal`.
    pub fn is_ending(
        &self,
        core: &CoreRegisters,
        signal: Option<Signal>,
        stub: &mut Stub,
        channel: &PluginChannel,
    ) -> Result<bool> {
        if self.current.is_none() {
            return Ok(false);
        }
        if let Some(signal) = signal {
            return Ok(signal.is_fatal_by_default() && !channel.is_handled(signal));
        }
        let call = core.get(aarch64::x(8));
        if call != number::EXIT_GROUP && call != number::EXIT {
            return Ok(false);
        }
        let next = classify(core.pc(), &stub.read_code(core.pc().address));
        Ok(matches!(next, Some((Flow::SupervisorCall, _)))
            && (call == number::EXIT_GROUP || stub.threads()?.len() == 1))
    }

    /// Whether the epoch ends at this stop.
    pub fn ends_here(&self, is_ending: bool, recorder: &Recorder) -> bool {
        let (Some(epoch), Some(model)) = (&self.current, recorder.model()) else { return false };
        epoch.is_over || is_ending && model.time() > epoch.first_instruction
    }
}
