//! One line for each executed range: `0xSTART 0xEND COUNT`. No other line starts with `0x`.

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::sync::Arc;

use etmdb_capture::CodeFile;
use etmdb_decode::{BlockCache, Chunk, Context, Event, Gap, Observer, Run, Segment, SegmentObserver, TraceId};
use etmdb_history::{Cursor, History};
use etmdb_image::AddressSpace;

use super::{Causes, Plain};

/// Lists all that one source executed, in trace order.
///
/// Unlike a history, this carries on where the trace contradicts the code.
/// What it finds there, and all that it finds in `wrong_builds`, is marked as doubtful.
pub fn list_source_ranges(
    out: &mut dyn Write,
    chunks: &[Chunk],
    source: TraceId,
    wrong_builds: &[CodeFile],
) -> io::Result<()> {
    let mut writer = RangeWriter { out, wrong_builds, result: Ok(()), last_gap: None, context: None, space: None };
    let mut blocks = BlockCache::default();
    for chunk in chunks {
        if let Some(loss) = chunk.loss {
            writer.event(Event::Gap { gap: Gap::Lost(loss), next: None });
        }
        if etmdb_decode::decode_chunk(&Arc::new(chunk.clone()), Some(source), &mut blocks, &mut writer).is_break() {
            break;
        }
    }
    writer.result
}

/// Lists the ranges and gaps of a thread's history.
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

/// Writes a line for each range and event that the decoder reports.
struct RangeWriter<'a> {
    out: &'a mut dyn Write,
    wrong_builds: &'a [CodeFile],
    /// The first failure to write.
    result: io::Result<()>,
    /// The kind of the gap just listed, so that a long stay in missing code is one line.
    last_gap: Option<&'static str>,
    context: Option<Context>,
    space: Option<Arc<AddressSpace>>,
}

impl RangeWriter<'_> {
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

impl Observer for RangeWriter<'_> {
    fn run(&mut self, run: &Run, _taken: bool) {
        if self.is_in_wrong_build(run) {
            return self.event(Event::Doubtful(*run));
        }
        self.last_gap = None;
        self.write(|out| write_run(out, run));
    }

    fn event(&mut self, event: Event) {
        match event {
            Event::Doubtful(run) => {
                self.last_gap = None;
                self.write(|out| writeln!(out, "{} {} {} doubtful", run.start, run.end, run.count));
            }
            Event::Gap { gap, .. } if self.last_gap != Some(gap.kind()) => {
                self.last_gap = Some(gap.kind());
                let label = if let Gap::Contradiction { .. } = gap { "note" } else { "gap" };
                self.write(|out| writeln!(out, "{label}: {}", Plain(gap)));
            }
            Event::Exception(exception) => {
                self.write(|out| writeln!(out, "exception: {}, before {}", exception.kind, exception.return_address));
            }
            Event::Context(context, space) => {
                self.space = Some(space);
                if self.context != Some(context) {
                    self.context = Some(context);
                    self.write(|out| writeln!(out, "context: {context}"));
                }
            }
            Event::Gap { .. } | Event::Resume { .. } | Event::Timestamp(_) => {}
        }
    }
}

impl SegmentObserver for RangeWriter<'_> {
    fn begin_segment(&mut self, _: Segment) {}

    fn end_segment(&mut self) -> ControlFlow<()> {
        if self.result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }
}
