//! One line for each executed range: `0xSTART 0xEND COUNT`. No other line starts with `0x`.

use std::io::{
    Write, {self},
};
use std::ops::ControlFlow;
use std::sync::Arc;

use etmdb_capture::CodeFile;
use etmdb_decode::{Blocks, Chunk, Context, Event, Gap, Observer, Run, Segment, TraceId, Visitor};
use etmdb_history::{Cursor, History};
use etmdb_image::AddressSpace;

use super::{Causes, Plain};

/// All that one source executed, in trace order. Unlike a history, this carries on where the trace contradicts the
/// code. What it finds there, and all that it finds in `wrong_builds`, is marked as doubtful.
pub fn list_source_ranges(
    out: &mut dyn Write,
    chunks: &[Chunk],
    source: TraceId,
    wrong_builds: &[CodeFile],
) -> io::Result<()> {
    let mut lister = Lister { out, wrong_builds, result: Ok(()), last_gap: None, context: None, space: None };
    let mut blocks = Blocks::default();
    for chunk in chunks {
        if let Some(loss) = chunk.loss {
            lister.event(Event::Gap { gap: Gap::Lost(loss), next: None });
        }
        if etmdb_decode::decode_chunk(&Arc::new(chunk.clone()), Some(source), &mut blocks, &mut lister).is_break() {
            break;
        }
    }
    lister.result
}

pub fn list_thread_ranges(out: &mut dyn Write, cursor: &mut Cursor, history: &History) -> io::Result<()> {
    let mut gaps = history.gaps().peekable();
    cursor.runs_in(history, history.first()..history.end(), |visit| {
        if let Some((_, causes)) = gaps.next_if(|(after, _)| *after == visit.position) {
            writeln!(out, "gap: {}", Causes(causes))?;
        }
        write_run(out, &visit.run)
    })
}

fn write_run(out: &mut dyn Write, run: &Run) -> io::Result<()> {
    writeln!(out, "{} {} {}", run.start, run.end, run.count)
}

struct Lister<'a> {
    out: &'a mut dyn Write,
    wrong_builds: &'a [CodeFile],
    /// The first failure to write.
    result: io::Result<()>,
    /// The kind of the gap just listed, so that a long stay in missing code is one line.
    last_gap: Option<&'static str>,
    context: Option<Context>,
    space: Option<Arc<AddressSpace>>,
}

impl Lister<'_> {
    fn is_in_wrong_build(&self, run: &Run) -> bool {
        let mapping = || self.space.as_ref()?.mapping(run.start);
        self.wrong_builds.iter().any(|file| mapping().is_some_and(|mapping| file.supplies(mapping)))
    }

    fn write(&mut self, line: impl FnOnce(&mut dyn Write) -> io::Result<()>) {
        if self.result.is_ok() {
            self.result = line(self.out);
        }
    }
}

impl Observer for Lister<'_> {
    fn run(&mut self, run: &Run, _taken: bool) {
        if self.is_in_wrong_build(run) {
            return self.event(Event::Astray(*run));
        }
        self.last_gap = None;
        self.write(|out| write_run(out, run));
    }

    fn event(&mut self, event: Event) {
        match event {
            Event::Astray(run) => {
                self.last_gap = None;
                self.write(|out| writeln!(out, "{} {} {} doubtful", run.start, run.end, run.count));
            }
            Event::Gap { gap, .. } if self.last_gap.replace(gap.kind()) != Some(gap.kind()) => {
                let label = if let Gap::Contradiction { .. } = gap { "note" } else { "gap" };
                self.write(|out| writeln!(out, "{label}: {}", Plain(gap)));
            }
            Event::Exception(exception) => {
                self.write(|out| writeln!(out, "exception: {}, before {}", exception.kind, exception.return_address));
            }
            Event::Context(context, space) => {
                self.space = Some(space);
                if self.context.replace(context) != Some(context) {
                    self.write(|out| writeln!(out, "context: {context}"));
                }
            }
            Event::Gap { .. } | Event::Resume { .. } | Event::Timestamp(_) => {}
        }
    }
}

impl Visitor for Lister<'_> {
    fn begin_segment(&mut self, _: Segment) {}

    fn end_segment(&mut self) -> ControlFlow<()> {
        if self.result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }
}
