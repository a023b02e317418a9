//! Stays in functions, in the layout of GDB's `record function-call-history`.

use std::collections::HashSet;
use std::convert::Infallible;
use std::io::{self, Write};
use std::ops::Range;

use etmdb_history::{Cursor, FunctionIndex, FunctionSegment, History};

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

/// Lists the stays in functions that have these numbers.
pub fn list_calls(
    out: &mut dyn Write,
    cursor: &mut Cursor,
    functions: &mut FunctionIndex,
    history: &History,
    numbers: Range<u64>,
    style: CallStyle,
) -> io::Result<()> {
    const PAGE: u64 = 4096;
    for first in numbers.clone().step_by(PAGE as usize) {
        let stays = functions.get(cursor, history, first..numbers.end.min(first + PAGE));
        if stays.is_empty() {
            break;
        }
        for stay in stays {
            let Range { start, end } = stay.positions;
            if let Some((_, causes)) = history.gaps_between(start - 1, start).next() {
                writeln!(out, "[gap: {}]", Causes(causes))?;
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
            let span = if style.lines { line_span(cursor, history, &stay) } else { None };
            match span {
                Some((file, low, high)) if low == high => writeln!(out, "\tat {}:{low}", Plain(file))?,
                Some((file, low, high)) => writeln!(out, "\tat {}:{low},{high}", Plain(file))?,
                None => writeln!(out)?,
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
