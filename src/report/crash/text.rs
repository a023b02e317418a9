//! A crash report for a person.

use std::fmt::Display;
use std::io::{self, Write};

use anstyle::Style;

use super::cause_text::{cause_heading, cause_lines, chain, quote};
use super::model::{Argument, CauseKind, Fault, Pointer, Report, Step, Store};
use super::signature::is_rust_start;
use crate::report::levels::FrameSource;
use crate::report::{Place, Plain, counted};

/// The output of a report. Every line goes through [`Plain`], so no name or source line can drive the terminal.
struct Page<'a> {
    out: &'a mut dyn Write,
    emphasis: Style,
}

impl Page<'_> {
    fn line(&mut self, text: impl Display) -> io::Result<()> {
        writeln!(self.out, "{}", Plain(text.to_string().trim_end()))
    }

    fn strong(&mut self, text: impl Display) -> io::Result<()> {
        writeln!(self.out, "{0}{1}{0:#}", self.emphasis, Plain(text))
    }

    /// Writes a heading and its lines, or nothing if there are no lines.
    fn section(&mut self, heading: &str, lines: impl IntoIterator<Item = String>) -> io::Result<()> {
        for (index, line) in lines.into_iter().enumerate() {
            if index == 0 {
                self.line("")?;
                self.strong(heading)?;
            }
            self.line(format_args!("  {line}"))?;
        }
        Ok(())
    }
}

impl Report {
    pub fn write_text(&self, out: &mut dyn Write, colour: bool) -> io::Result<()> {
        let mut page = Page { out, emphasis: if colour { Style::new().bold() } else { Style::new() } };
        for doubt in &self.doubts {
            page.strong(format_args!("Warning: {doubt}"))?;
        }
        page.strong(format_args!("{}: {}", self.input, self.headline()))?;
        let process = self.pid.map(|pid| format!(" of process {pid}")).unwrap_or_default();
        let program = self.program.as_ref().map(|program| format!(", {program}")).unwrap_or_default();
        page.line(format_args!("Thread {}{process}{program}", self.thread))?;
        if let Some(signature) = &self.signature {
            page.line(format_args!("Signature: {signature}"))?;
        }
        if let Some(cause) = &self.cause {
            page.section(&cause_heading(cause), cause_lines(cause, self.threads.len() > 1))?;
        }
        page.section("Backtrace, with the arguments that each function was called with", self.backtrace_lines())?;
        page.section("Where the pointer came from", self.pointer.iter().flat_map(pointer_lines))?;

        let outermost = self.calls.iter().map(|call| call.depth).min().unwrap_or(0);
        let calls = self.calls.iter().map(|call| {
            let indent = 2 * (call.depth - outermost);
            let open = if call.returned { "" } else { "  [did not return]" };
            format!("{:>9}  {:indent$}{}{open}", call.instruction.0, "", with_arguments(&call.place, &call.arguments))
        });
        page.section("Last calls, each by its number for `record goto`", calls)?;
        let width = self.lines.iter().map(|step| step.place.brief().chars().count()).max().unwrap_or(0);
        let lines = self.lines.iter().map(|step| {
            let source = step.place.source.as_deref().unwrap_or("");
            format!("{:>9}  {:width$}  {source}", step.instruction.0, step.place.brief())
        });
        page.section("Last source lines", lines)?;

        let threads = self.threads.iter().map(|thread| {
            let name = thread.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
            let position = thread.instruction.map_or("has no trace".into(), |at| format!("at instruction {at}"));
            format!("{}{name} {position}, in {}", thread.id, chain(&thread.frames))
        });
        page.section("Threads", threads)?;
        let gaps = self
            .gaps
            .iter()
            .map(|gap| format!("Thread {}, before instruction {}: {}", gap.thread, gap.instruction, gap.description));
        let more = (self.omitted_gaps > 0).then(|| format!("and {} more", self.omitted_gaps));
        page.section("Gaps", gaps.chain(more).chain(self.gaps.is_empty().then(|| "None".into())))
    }

    fn headline(&self) -> String {
        let place = |index: usize| self.backtrace.get(index).map_or("??".into(), |frame| frame.place.brief());
        let pc = self.backtrace.first().and_then(|frame| frame.place.address).unwrap_or_default();
        // The trace has no room for the low bits of a wild address.
        let pc = if self.signal.is_some() { pc.to_string() } else { format!("about {pc}") };
        let address = self.signal.as_ref().and_then(|signal| signal.address);
        let own = self.backtrace.iter().position(|frame| !frame.place.is_in_system()).unwrap_or(0);
        let innermost = if own == 0 { place(0) } else { format!("{}, under {}", place(0), place(own)) };
        let what = match self.fault {
            Some(Fault::WildJump) => format!("a wild jump to {pc} from {}", place(1)),
            Some(Fault::WildReturn) => format!("a wild return to {pc} from {}", place(1)),
            Some(Fault::BadAccess) => {
                format!("a bad access{} in {}", address.map(|at| format!(" to {at}")).unwrap_or_default(), innermost)
            }
            None => format!("in {innermost}"),
        };
        let raised = self.signature.as_ref().and_then(|signature| signature.split_once(':')).map(|(kind, _)| kind);
        match (&self.signal, self.exit_status) {
            _ if raised == Some("panic") => format!("a panic in {}", place(own)),
            _ if raised == Some("uncaught-exception") => format!("an uncaught exception from {}", place(own)),
            _ if self.cause.as_ref().is_some_and(|cause| cause.kind == CauseKind::Deadlock) => "a deadlock".into(),
            (Some(signal), _) if self.fault.is_some() => format!("{}, {what}", signal.name),
            (Some(signal), _) => format!("{} {what}", signal.name),
            (None, Some(status)) => format!("no crash: the process exited with status {status}"),
            (None, None) if self.fault.is_some() => format!("{what}. Without a core, the signal is not known"),
            (None, None) => format!("no signal is recorded for this thread. Its history ends {what}"),
        }
    }

    fn backtrace_lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        let mut previous = FrameSource::Stop;
        let hidden = self.omitted_frames - self.outer_frames.len();
        let first_outer = self.backtrace.len() + hidden;
        for (number, frame) in (0..).zip(&self.backtrace).chain((first_outer..).zip(&self.outer_frames)) {
            if number == first_outer && hidden > 0 {
                lines.push(format!("[{} not shown]", counted(hidden as u64, "frame")));
            }
            if frame.place.function.as_deref().is_some_and(is_rust_start) {
                lines.push("[the rest is Rust's runtime]".into());
                break;
            }
            match frame.from {
                source if source == previous => {}
                FrameSource::StrayReturn => lines.push("[reached by a return that did not go to its caller:]".into()),
                FrameSource::Core => lines.push("[the trace shows no more; these are from the core's stack:]".into()),
                _ => {}
            }
            previous = frame.from;
            let place = &frame.place;
            let address = place.address.map(|address| format!("{address} in ")).unwrap_or_default();
            let origin = match (&place.file, place.line, &place.image) {
                (Some(file), Some(line), _) => format!(" at {file}:{line}"),
                (.., Some(image)) => format!(" from {image}"),
                _ => String::new(),
            };
            let inlined = if frame.inlined { " [inlined]" } else { "" };
            lines.push(format!("#{number:<2} {address}{}{origin}{inlined}", with_arguments(place, &frame.arguments)));
            if let Some(source) = &place.source {
                lines.push(format!("        {source}"));
            }
            let known = variables(frame.locals.iter().flatten().filter(|local| local.value.is_some()));
            if !known.is_empty() {
                lines.push(format!("    with {known}"));
            }
        }
        lines
    }
}

fn pointer_lines(pointer: &Pointer) -> Vec<String> {
    let mut lines = Vec::from_iter(pointer.value.map(|value| format!("Its value is {value}.")));
    let mut add = |what: String, step: &Step, callers: &[Place]| {
        lines.push(format!("{what} instruction {}, in {}", step.instruction, step.place.brief()));
        lines.extend(quote(&step.place, callers));
    };
    let at = |store: &Store| store.target.map(|target| format!(" at {target}")).unwrap_or_default();
    for (index, store) in pointer.stores.iter().enumerate() {
        let subject = if index == 0 { "It" } else { "What that copied" };
        let last = if store.certain { "last " } else { "" };
        add(format!("{subject} was {last}stored{} by", at(store)), &store.step, &store.callers);
    }
    if let Some(origin) = &pointer.origin {
        add("The value was made by".into(), origin, &[]);
    }
    for store in &pointer.other_threads {
        add(format!("Earlier or later, thread {} stored{} by", store.thread, at(store)), &store.step, &store.callers);
    }
    lines.extend(pointer.notes.iter().cloned());
    lines
}

fn with_arguments(place: &Place, arguments: &Option<Vec<Argument>>) -> String {
    arguments.as_ref().map_or(place.name(), |arguments| format!("{} ({})", place.name(), variables(arguments.iter())))
}

fn variables<'a>(variables: impl Iterator<Item = &'a Argument>) -> String {
    let each = variables.map(|variable| {
        let text = variable.text.as_ref().map(|text| format!(" {text:?}")).unwrap_or_default();
        format!("{}={}{text}", variable.name, variable.value.as_deref().unwrap_or("?"))
    });
    each.collect::<Vec<_>>().join(", ")
}
