//! Stays in functions, in the layout of GDB's `record function-call-history`.

use std::collections::{HashSet, VecDeque};
use std::convert::Infallible;
use std::io::{self, Write};
use std::ops::Range;

use etmdb_core::ThreadId;
use etmdb_history::{Cursor, FunctionSegment, History};
use etmdb_replay::View;
use etmdb_values::{KernelEvent, KernelEventKind, WantedEvents};

use super::kernel::describe_event;
use super::{Causes, Plain};

/// What a listing of calls shows besides the names.
#[derive(Clone, Copy, Debug, Default)]
pub struct CallStyle {
    pub lines: bool,
    pub instructions: bool,
    pub indent: bool,
}

/// The deepest indentation. Deeper frames are numbered instead, or runaway recursion would print mostly spaces.
const MAX_INDENT: u64 = 100;

/// Lists the stays in functions that have these numbers, with the gaps, the signals and the system calls.
pub fn list_calls(
    out: &mut dyn Write,
    view: &mut View<'_>,
    thread: ThreadId,
    numbers: Range<u64>,
    style: CallStyle,
) -> io::Result<()> {
    const PAGE: u64 = 4096;
    let Ok(history) = view.history(thread) else { return Ok(()) };
    for first in numbers.clone().step_by(PAGE as usize) {
        let (functions, cursor) = view.functions(thread);
        let stays = functions.get(cursor, history, first..numbers.end.min(first + PAGE));
        let Some((oldest, newest)) = stays.first().zip(stays.last()) else { break };
        let positions = oldest.positions.start..newest.positions.end;
        let mut events = VecDeque::from(view.kernel_events(thread, positions, WantedEvents::ALL));
        for stay in stays {
            let Range { start, end } = stay.positions;
            if let Some((_, causes)) = history.gaps_between(start - 1, start).next() {
                writeln!(out, "[gap: {}]", Causes(causes))?;
            }
            let is_signal = |event: &KernelEvent| matches!(event.kind, KernelEventKind::Signal(_));
            while let Some(event) = events.pop_front_if(|event| event.position == start && is_signal(event)) {
                writeln!(out, "[{}]", describe_event(&event))?;
            }
            let depth = if style.indent { stay.depth } else { 0 };
            write!(out, "{}\t{:2$}", stay.number, "", 2 * depth.min(MAX_INDENT) as usize)?;
            if depth > MAX_INDENT {
                write!(out, "[{depth}] ")?;
            }
            write!(
                out,
                "{}",
                Plain(stay.space.function(stay.address).map_or("??".into(), |function| function.name()))
            )?;
            if style.instructions {
                write!(out, "\tinst {start},{}", end - 1)?;
            }
            let span = if style.lines { line_span(view.cursor(), history, &stay) } else { None };
            match span {
                Some((file, low, high)) if low == high => writeln!(out, "\tat {}:{low}", Plain(file))?,
                Some((file, low, high)) => writeln!(out, "\tat {}:{low},{high}", Plain(file))?,
                None => writeln!(out)?,
            }
            while let Some(event) = events.pop_front_if(|event| event.position < end) {
                writeln!(out, "[{}]", describe_event(&event))?;
            }
        }
    }
    Ok(())
}

/// Returns the function's file, and the lowest and highest line of it that ran.
fn line_span(cursor: &mut Cursor, history: &History, stay: &FunctionSegment) -> Option<(String, u32, u32)> {
    let entry = stay.space.function(stay.address).map_or(stay.address, |function| function.range.start);
    let file = stay.space.line(entry)?.file;
    let mut runs = HashSet::new();
    let Ok(()) = cursor.runs_in(history, stay.positions.clone(), |visit| {
        runs.insert(visit.run);
        Ok::<(), Infallible>(())
    });
    let lines = runs.iter().flat_map(|run| run.addresses(&stay.space)).filter_map(|address| stay.space.line(address));
    let lines: Vec<u32> = lines.filter(|line| line.file == file).map(|line| line.line).collect();
    Some((file, *lines.iter().min()?, *lines.iter().max()?))
}
