//! A timeline as a flame chart: one SVG file, with no script and no links.

use std::fmt::{self, Display, Write as _};
use std::io::{self, Write};
use std::ops::Range;

use etmdb_history::Position;

use super::Timeline;
use super::axis::STEPS;
use super::track::Track;
use crate::report::activations::Activation;
use crate::report::kernel::describe_event;
use crate::report::{Causes, Plain, counted};

const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 12.0;
const ROW: usize = 18;
/// The rows above the first thread: the title, the axis's label and its numbers.
const HEADER_ROWS: usize = 4;
/// How many levels of calls are drawn. Runaway recursion would make a chart that no viewer opens.
const MAX_LEVELS: usize = 200;
/// The width in pixels below which neighbouring calls are drawn as one grey bar.
const MIN_BAR_WIDTH: f64 = 1.0;
/// The width in pixels of a character of a 12-pixel monospaced font.
const CHARACTER_WIDTH: f64 = 7.3;

/// Text with the characters escaped that XML would take for markup.
struct Xml<T>(T);

impl<T: Display> Display for Xml<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Plain(&self.0).to_string().chars().try_for_each(|character| match character {
            '&' | '<' | '>' | '"' => write!(f, "&#{};", u32::from(character)),
            '\u{fffe}' | '\u{ffff}' => write!(f, "{}", character.escape_default()),
            _ => f.write_char(character),
        })
    }
}

struct Chart<'a> {
    out: &'a mut dyn Write,
    timeline: &'a Timeline<'a>,
    axis: Range<u64>,
}

/// Neighbouring calls at one depth, each too narrow to draw.
struct NarrowCalls {
    pixels: Range<f64>,
    count: u64,
    first_instruction: u64,
}

impl Timeline<'_> {
    pub fn write_svg(&self, out: &mut dyn Write) -> io::Result<()> {
        let spans = || self.tracks.iter().map(|track| self.span(track, &track.positions));
        let axis = spans().map(|span| span.start).min().unwrap_or(0)..spans().map(|span| span.end).max().unwrap_or(0);
        let rows = |track: &Track<'_>| levels(track).min(MAX_LEVELS) + 2;
        let height = ROW * (HEADER_ROWS + self.tracks.iter().map(rows).sum::<usize>());
        writeln!(
            out,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="monospace" font-size="12">"#
        )?;
        writeln!(out, r#"<style>text{{pointer-events:none}}</style><rect width="100%" height="100%" fill="white"/>"#)?;
        let mut chart = Chart { out, timeline: self, axis };
        chart.heading(0, format_args!("Calls in {}", self.summary.capture.description))?;
        let legend = "Orange has source lines, blue has none, and grey is too narrow to draw. Red lines are gaps, and green ones system calls and signals.";
        chart.text(MARGIN..WIDTH, 1, &format!("Across: {}.", self.axis_label()))?;
        chart.text(MARGIN..WIDTH, 2, legend)?;
        chart.grid(height)?;
        let mut row = HEADER_ROWS;
        for track in &self.tracks {
            chart.track(track, row)?;
            row += rows(track);
        }
        writeln!(chart.out, "</svg>")
    }
}

fn levels(track: &Track<'_>) -> usize {
    track.calls.iter().map(|call| call.depth + 1).max().unwrap_or(0)
}

impl Chart<'_> {
    fn x(&self, steps: u64) -> f64 {
        let fraction = steps.saturating_sub(self.axis.start) as f64 / (self.axis.end - self.axis.start).max(1) as f64;
        MARGIN + fraction * (WIDTH - 2.0 * MARGIN)
    }

    fn heading(&mut self, row: usize, text: impl Display) -> io::Result<()> {
        writeln!(self.out, r#"<text x="{MARGIN}" y="{}" font-weight="bold">{}</text>"#, row * ROW + 13, Xml(text))
    }

    /// Draws text, shortened to fit. It is left out if there is next to no room.
    fn text(&mut self, pixels: Range<f64>, row: usize, text: &str) -> io::Result<()> {
        let room = ((pixels.end - pixels.start) / CHARACTER_WIDTH) as usize;
        let mut text = Plain(text).to_string();
        if text.chars().count() > room {
            if room < 4 {
                return Ok(());
            }
            text = text.chars().take(room - 1).chain(['…']).collect();
        }
        writeln!(self.out, r#"<text x="{:.1}" y="{}">{}</text>"#, pixels.start, row * ROW + 13, Xml(text))
    }

    /// Draws a line at each round number.
    fn grid(&mut self, height: usize) -> io::Result<()> {
        let (start, end) = (self.axis.start.div_ceil(STEPS), self.axis.end / STEPS);
        let round = (0..17).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_u64.pow(power)));
        let interval = round.into_iter().find(|interval| end.saturating_sub(start) / interval < 10).unwrap_or(u64::MAX);
        for number in (start.div_ceil(interval)..=end / interval).map(|index| index * interval) {
            let x = self.x(number * STEPS);
            writeln!(self.out, r##"<path d="M{x:.1} {}V{height}" stroke="#ddd"/>"##, (HEADER_ROWS - 1) * ROW + 2)?;
            let label = number.to_string();
            if x + 3.0 + label.len() as f64 * CHARACTER_WIDTH < WIDTH {
                self.text(x + 3.0..WIDTH, HEADER_ROWS - 1, &label)?;
            }
        }
        Ok(())
    }

    fn track(&mut self, track: &Track<'_>, row: usize) -> io::Result<()> {
        let (all, shown) = (levels(track), levels(track).min(MAX_LEVELS));
        let hidden = if shown < all { format!(", the outermost {shown} of {all} levels") } else { String::new() };
        let label = self.timeline.summary.thread_label(track.thread);
        self.heading(row, format_args!("Thread {label}: {}{hidden}", track.extent()))?;

        let mut groups: Vec<Vec<NarrowCalls>> = (0..shown).map(|_| Vec::new()).collect();
        for call in track.calls.iter().filter(|call| call.depth < shown) {
            let span = self.timeline.span(track, &call.positions);
            let pixels = self.x(span.start)..self.x(span.end);
            let groups = &mut groups[call.depth];
            if pixels.end - pixels.start >= MIN_BAR_WIDTH {
                self.call(call, pixels, row + 1 + call.depth)?;
            } else if let Some(group) =
                groups.last_mut().filter(|group| pixels.start - group.pixels.end < MIN_BAR_WIDTH)
            {
                group.pixels.end = pixels.end;
                group.count += 1;
            } else {
                groups.push(NarrowCalls { pixels, count: 1, first_instruction: call.positions.start.0 });
            }
        }
        for (groups, row) in groups.into_iter().zip(row + 1..) {
            for NarrowCalls { pixels, count, first_instruction } in groups {
                let title = format!("{}: record goto {first_instruction}", counted(count, "short call"));
                self.bar(pixels, row, "#b8b8b8", &title)?;
            }
        }

        let events = track
            .events
            .iter()
            .map(|event| (event.position, format!("{}: record goto {}", describe_event(event), event.position)));
        self.lines(track, row + 1..row + 1 + shown, r##"stroke="#080""##, events)?;
        let gaps =
            track.gaps().map(|(after, causes)| (after, format!("Gap before instruction {after}: {}", Causes(causes))));
        self.lines(track, row + 1..row + 1 + shown, r##"stroke="#d00" stroke-width="2""##, gaps)
    }

    /// Draws a line across some rows at each position, with its title, unless the one before is too near.
    fn lines(
        &mut self,
        track: &Track<'_>,
        rows: Range<usize>,
        style: &str,
        marks: impl Iterator<Item = (Position, String)>,
    ) -> io::Result<()> {
        let mut last = f64::MIN;
        for (position, title) in marks {
            let x = self.x(self.timeline.span(track, &(position..position + 1)).start);
            if x - last >= MIN_BAR_WIDTH {
                let line = format!("M{x:.1} {}v{}", rows.start * ROW, rows.len() * ROW);
                writeln!(self.out, r#"<path d="{line}" {style}><title>{}</title></path>"#, Xml(title))?;
                last = x;
            }
        }
        Ok(())
    }

    fn call(&mut self, call: &Activation, pixels: Range<f64>, row: usize) -> io::Result<()> {
        let name = call.name().unwrap_or("??".into());
        let line = call.address.and_then(|address| call.space.line(address));
        // A function has the same shade wherever it appears.
        let shade = (crc32fast::hash(name.as_bytes()) % 56) as u8;
        let [red, green, blue] =
            if line.is_some() { [252, 160 + shade, 70 + shade] } else { [135 + shade, 180 + shade / 2, 235] };
        let title = format!(
            "{name}{}, {}{}: record goto {}",
            line.map(|line| format!(" at {}:{}", line.file, line.line)).unwrap_or_default(),
            if call.has_start && call.has_end { "" } else { "at least " },
            counted(call.positions.end - call.positions.start, "instruction"),
            call.positions.start,
        );
        self.bar(pixels.clone(), row, &format!("#{red:02x}{green:02x}{blue:02x}"), &title)?;
        self.text(pixels.start + 2.0..pixels.end - 1.0, row, &name)
    }

    fn bar(&mut self, pixels: Range<f64>, row: usize, colour: &str, title: &str) -> io::Result<()> {
        // A sliver is left free, so that two calls of one function do not look like one.
        let width = (pixels.end - pixels.start - 0.4).max(0.4);
        let place = format!(r#"x="{:.1}" y="{}" width="{width:.1}" height="{}""#, pixels.start, row * ROW, ROW - 1);
        writeln!(self.out, r#"<rect {place} fill="{colour}"><title>{}</title></rect>"#, Xml(title))
    }
}
