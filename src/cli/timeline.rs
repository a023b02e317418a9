//! The formats of `decode` that show calls along an axis.

use std::io::Write;

use anyhow::bail;

use super::arguments::{Axis, Format, Input, TimelineOptions};
use super::input::Opened;
use super::messages::tell;
use super::usage::misuse;
use crate::report::{Timeline, Window};

/// Writes a timeline. Returns false, having done nothing, for a format that is not a timeline.
pub fn write(out: &mut dyn Write, input: &Input, format: Format, options: &TimelineOptions) -> anyhow::Result<bool> {
    let write: fn(&Timeline<'_>, &mut dyn Write) -> _ = match format {
        Format::Json => |timeline, out| timeline.write_json(out),
        Format::Perfetto => |timeline, out| timeline.write_perfetto(out),
        Format::Svg => |timeline, out| timeline.write_svg(out),
        _ if options.window.is_none() && options.axis.is_none() => return Ok(false),
        _ => misuse("decode", "--window and --axis need --format json, perfetto or svg"),
    };
    Opened::new(input)?.list(|summary, mut view| {
        let window = options.window.unwrap_or(Window::DEFAULT);
        let timeline = Timeline::new(summary, &mut view, window, options.axis != Some(Axis::Instructions));
        if timeline.is_empty() && summary.instructions() > 0 {
            let ranges = summary
                .threads()
                .map(|(id, history)| format!("{},{} in thread {id}", history.first(), history.end() - 1));
            bail!("no instruction is in that window. There are: {}", ranges.take(10).collect::<Vec<_>>().join("; "));
        } else if options.axis == Some(Axis::Time) && !timeline.is_timed() {
            bail!(
                "a thread here has too few timestamps for --axis time. Record with --timestamps on, or leave --axis out"
            );
        }
        for cut in timeline.cuts() {
            tell(cut);
        }
        write(&timeline, out)?;
        Ok(true)
    })
}
