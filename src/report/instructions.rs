//! Numbered instructions, in the layout of GDB's `record instruction-history`.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::ops::Range;

use etmdb_core::ThreadId;
use etmdb_history::Position;
use etmdb_replay::View;
use etmdb_values::{KernelEventKind, WantedEvents};

use super::disassembly::Disassembler;
use super::kernel::describe_event;
use super::{Causes, Plain, Sources};

/// What a listing of instructions shows.
#[derive(Clone, Copy, Debug, Default)]
pub struct InstructionStyle {
    /// Name the source line whenever it changes.
    pub source: bool,
    /// Quote the line too, if its file is on this machine.
    pub source_text: bool,
    pub raw_opcodes: bool,
    pub omit_function: bool,
    /// Leave out the arrow that marks `current`.
    pub omit_marker: bool,
    pub current: Option<Position>,
}

/// Lists the instructions at these positions, with the gaps, the signals and the results of system calls.
pub fn list_instructions(
    out: &mut dyn Write,
    view: &mut View<'_>,
    thread: ThreadId,
    positions: Range<Position>,
    style: InstructionStyle,
) -> io::Result<()> {
    /// How many instructions' events are fetched at a time.
    const PAGE: u64 = 1 << 20;
    let Ok(history) = view.history(thread) else { return Ok(()) };
    let mut events = VecDeque::new();
    let disassembler = Disassembler::new()?;
    let mut last_line = None;
    let mut sources = Sources::default();
    for position in (positions.start.0..positions.end.0).map(Position) {
        if (position - positions.start).is_multiple_of(PAGE) {
            events = view.kernel_events(thread, position..positions.end.min(position + PAGE), WantedEvents::ALL).into();
        }
        let Some(instruction) = view.cursor().instruction(history, position) else { break };
        let (address, space) = (instruction.address, &instruction.space);
        if let Some((_, causes)) = history.gaps_between(position - 1, position).next() {
            writeln!(out, "[gap: {}]", Causes(causes))?;
        }
        let mut mark = if history.is_rolled_back(position) { "\t[rolled back]".into() } else { String::new() };
        while let Some(event) = events.pop_front_if(|event| event.position == position) {
            match event.kind {
                KernelEventKind::Signal(_) => writeln!(out, "[{}]", describe_event(&event))?,
                _ => mark += &format!("\t[{}]", describe_event(&event)),
            }
        }
        if style.source {
            let line = space.line(address);
            if let Some(line) = line.as_ref().filter(|&line| Some(line) != last_line.as_ref()) {
                write!(out, "{}:{}", Plain(&line.file), line.line)?;
                if style.source_text
                    && let Some(text) = sources.text(line)
                {
                    write!(out, "\t{}", Plain(text))?;
                }
                writeln!(out)?;
            }
            last_line = line;
        }
        let marker = match (style.omit_marker, style.current == Some(position)) {
            (true, _) => "",
            (false, true) => "=> ",
            (false, false) => "   ",
        };
        write!(out, "{position}\t{marker}{:#018x}", address.0)?;
        if let Some(function) = space.function(address) {
            let name = if style.omit_function { "".into() } else { function.name() };
            write!(out, " <{}+{}>", Plain(name), address - function.range.start)?;
        }
        write!(out, ":\t")?;
        if style.raw_opcodes
            && let Some(opcode) = instruction.isa.fetch(space, address)
        {
            write!(out, "{:01$x}\t", opcode.bits, 2 * opcode.size as usize)?;
        }
        writeln!(out, "{}{mark}", disassembler.text(space, address, instruction.isa))?;
    }
    Ok(())
}
