//! Numbered instructions, in the layout of GDB's `record instruction-history`.

use std::io::{self, Write};
use std::ops::Range;

use etmdb_history::{Cursor, History, Position};

use super::disassembly::Disassembler;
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

/// Lists the instructions at these positions, and the gaps between them.
pub fn list_instructions(
    out: &mut dyn Write,
    cursor: &mut Cursor,
    history: &History,
    positions: Range<Position>,
    style: InstructionStyle,
) -> io::Result<()> {
    let disassembler = Disassembler::new()?;
    let mut last_line = None;
    let mut sources = Sources::default();
    for position in (positions.start.0..positions.end.0).map(Position) {
        let Some(instruction) = cursor.instruction(history, position) else { break };
        let (address, space) = (instruction.address, &instruction.space);
        if let Some((_, causes)) = history.gaps_between(position - 1, position).next() {
            writeln!(out, "[gap: {}]", Causes(causes))?;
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
        let mark = if history.is_rolled_back(position) { "\t[rolled back]" } else { "" };
        writeln!(out, "{}{mark}", disassembler.text(space, address, instruction.isa))?;
    }
    Ok(())
}
