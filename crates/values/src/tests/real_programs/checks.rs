//! Compares past values with dumps, and measures how many of them are known.

use std::collections::BTreeMap;
use std::ops::Range;

use etmdb_core::aarch64::{self, CPSR, PC};
use etmdb_core::{Address, Registers, ThreadId};
use etmdb_history::{Cursor, Histories, History, Position};

use super::run::{Dump, follows_system_call};
use crate::tests::oracles::{OperandFinder, Share, compare_memory, compare_registers};
use crate::{Evidence, Explanation, Values};

/// The number of windows in which operands are counted.
const WINDOWS: u64 = 200;
/// The number of consecutive instructions in each.
const WINDOW: u64 = 2000;
/// How many unknown operands are described, at most one from each window.
const EXAMPLES: usize = 8;

/// What was known of a run.
#[derive(Default)]
pub struct Findings {
    pub operands: Share,
    /// The first few operands that were unknown.
    pub unknown: Vec<String>,
    /// How many were unknown, by the cause of the first in each window.
    pub causes: BTreeMap<String, u64>,
    pub bytes: Share,
    /// The number of registers that were compared with a dump's.
    pub registers: usize,
    /// The number of dumps whose memory was compared.
    pub dumps: usize,
}

/// The past of a run, live or from a recording.
pub struct Past<'a> {
    name: &'static str,
    histories: &'a Histories,
    /// The turns of the threads, or each thread as a whole if they ran in parallel.
    turns: Vec<(ThreadId, Range<Position>)>,
    values: Values,
    cursor: Cursor,
}

impl<'a> Past<'a> {
    pub fn new(name: &'static str, histories: &'a Histories, evidence: Evidence) -> Self {
        let whole = |(thread, history): (_, &History)| (thread, history.first()..history.end());
        let turns = histories.turns().unwrap_or_else(|| histories.iter().map(whole).collect());
        Self { name, histories, turns, values: Values::new(histories, evidence), cursor: Cursor::default() }
    }

    /// Returns how much is known. Panics at a value that differs from a dump's.
    pub fn examine(mut self, dumps: &[Dump]) -> Findings {
        let mut findings = self.compare_all(dumps);
        self.count_operands(&mut findings);
        findings
    }

    /// Does the same, but counts no operands.
    pub fn compare_all(&mut self, dumps: &[Dump]) -> Findings {
        let mut findings = Findings::default();
        for dump in dumps {
            self.compare(dump, &mut findings);
        }
        findings
    }

    fn registers(&mut self, thread: ThreadId, position: Position) -> Registers {
        while !self.values.prepare(self.histories, thread, position) {}
        self.values.registers(self.histories, thread, position)
    }

    fn compare(&mut self, dump: &Dump, findings: &mut Findings) {
        // Only the thread that ran next is sure to have seen the dump's memory.
        let is_later = |(thread, turn): &&(_, Range<Position>)| dump.at.get(thread).is_none_or(|&at| turn.end.0 > at);
        let is_ordered = self.turns.len() == 1 || self.histories.turns().is_some();
        let next = self.turns.iter().find(is_later).filter(|_| is_ordered).map(|&(thread, _)| thread);
        for (&thread, truth) in &dump.state.threads {
            let (Some(history), Some(&at)) = (self.histories.get(thread), dump.at.get(&thread)) else { continue };
            let position = Position(at);
            // The thread may have gone on in a signal handler, or not at all.
            if position == history.end() || self.cursor.pc(history, position) != truth.get_u64(PC).map(Address) {
                continue;
            }
            // The dump may be from anywhere in a gap.
            if !history.gap_before(position).is_empty() {
                continue;
            }
            let is_in_call = follows_system_call(history, position);
            let mut ours = self.registers(thread, position);
            if is_in_call {
                ours.set(aarch64::x(0), truth.get(aarch64::x(0)).unwrap());
            }
            let (place, mut truth) = (format!("{}, thread {thread} at {position}", self.name), truth.clone());
            truth.set(CPSR, truth.get_u64(CPSR).unwrap() & !dump.false_cpsr_bits);
            findings.registers += compare_registers(&ours, &truth, &place);
            if next == Some(thread) && !is_in_call {
                let read = |location, length| self.values.read(self.histories, thread, position, location, length);
                findings.bytes += compare_memory(read, &dump.state, &place);
                findings.dumps += 1;
            }
        }
    }

    fn count_operands(&mut self, findings: &mut Findings) {
        let mut finder = OperandFinder::new();
        for window in self.windows() {
            let (mut example, mut unknown) = (None, 0);
            for (thread, position) in window {
                let instruction = self.cursor.instruction(self.histories.get(thread).unwrap(), position).unwrap();
                let operands = finder.of(instruction.space.word(instruction.address).unwrap());
                let ours = self.registers(thread, position);
                for &register in operands {
                    findings.operands.total += 1;
                    if ours.get(register).is_some() {
                        findings.operands.known += 1;
                    } else {
                        unknown += 1;
                        example.get_or_insert((thread, position, register));
                    }
                }
            }
            let Some((thread, position, register)) = example else { continue };
            let why = self.values.explain_register(self.histories, (thread, position), register);
            let (cause, origin) = match why {
                Some(Explanation::Lost { thread, position, cause }) => (format!("{cause:?}"), Some((thread, position))),
                Some(Explanation::Race([racer, _])) => ("Race".into(), Some((racer.thread, racer.position))),
                other => (format!("{other:?}"), None),
            };
            if findings.unknown.len() < EXAMPLES {
                let (place, origin) = (self.describe((thread, position)), origin.map(|origin| self.describe(origin)));
                findings.unknown.push(format!("{}: {register:?} of {place}: {cause} {origin:?}", self.name));
            }
            *findings.causes.entry(cause).or_default() += unknown;
        }
    }

    /// Returns the instructions of windows that are spread evenly over the timeline, in order.
    fn windows(&self) -> Vec<Vec<(ThreadId, Position)>> {
        let total: u64 = self.turns.iter().map(|(_, turn)| turn.end - turn.start).sum();
        let stride = (total / WINDOWS).max(WINDOW);
        let mut windows = vec![Vec::new(); total.div_ceil(stride) as usize];
        let mut start = 0;
        for (thread, turn) in &self.turns {
            let end = start + (turn.end - turn.start);
            for number in start / stride..end.div_ceil(stride) {
                let moments = (number * stride).max(start)..(number * stride + WINDOW).min(end);
                windows[number as usize].extend(moments.map(|moment| (*thread, turn.start + (moment - start))));
            }
            start = end;
        }
        windows
    }

    fn describe(&mut self, (thread, position): (ThreadId, Position)) -> String {
        let Some(instruction) = self.cursor.instruction(self.histories.get(thread).unwrap(), position) else {
            return format!("thread {thread} at its end");
        };
        let (space, pc) = (&instruction.space, instruction.address);
        let symbol = space.function(pc).map_or("??".into(), |function| function.name());
        let file = space
            .module(pc)
            .map(|module| format!("{}+{:#x}", module.image.path.file_name().unwrap().display(), pc.0 - module.bias));
        let (opcode, file) = (space.word(pc).unwrap(), file.unwrap_or_default());
        format!("thread {thread} at {position}, pc {pc} ({opcode:08x}) in {symbol} {file}")
    }
}
