//! `etmdb report`: each input in turn, whatever becomes of the others.

use std::io::{self, Write};
use std::process::ExitCode;

use serde_json::json;

use super::arguments::{Input, ReportOptions};
use super::input::Opened;
use super::messages::tell;
use super::usage::misuse;
use crate::report::{Json, Plain, REPORT_VERSION, Report, Sources};

/// Writes a report on each input, and returns failure if any input could not be examined.
pub fn report(out: &mut dyn Write, options: &ReportOptions) -> anyhow::Result<ExitCode> {
    if let Some(directory) = options.source_dir.iter().find(|directory| !directory.is_dir()) {
        misuse("report", &format!("--source-dir {} is not a directory", Plain(directory.display())));
    }
    let colour = anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
    let mut sources = Sources::new(options.source_dir.clone());
    let mut input = options.input.clone();
    let mut code = ExitCode::SUCCESS;
    for path in [&options.input.path].into_iter().chain(&options.more) {
        if !options.more.is_empty() {
            // What follows on standard error is then plainly about this input.
            tell(Plain(format_args!("Reading {}", path.display())));
        }
        input.path.clone_from(path);
        let mut warnings = Vec::new();
        let report = Opened::new(&input).and_then(|opened| {
            warnings = opened.summary().warnings();
            examine(&input, opened, options.last, &mut sources)
        });
        match report {
            Ok(report) if options.json => writeln!(out, "{}", Json(serde_json::to_value(report)?))?,
            Ok(report) => {
                report.write_text(out, colour)?;
                if !options.more.is_empty() {
                    writeln!(out)?;
                }
            }
            Err(error) => {
                let error = format!("{error:#}");
                for line in error.lines() {
                    tell(Plain(line));
                }
                if options.json {
                    let input = path.to_string_lossy();
                    let record =
                        json!({ "version": REPORT_VERSION, "input": input, "error": error, "warnings": warnings });
                    writeln!(out, "{}", Json(record))?;
                }
                code = ExitCode::FAILURE;
            }
        }
        out.flush()?;
    }
    Ok(code)
}

fn examine(input: &Input, mut opened: Opened, last: usize, sources: &mut Sources) -> anyhow::Result<Report> {
    let summary = opened.summary();
    if summary.instructions() == 0 {
        anyhow::bail!("{} has nothing to report on. {}", input.path.display(), summary.problems().join(" "));
    }
    let thread = Report::crashed_thread(&summary).map_or_else(|| opened.choose_for_replay(), Ok)?;
    Ok(opened.report(&input.path, thread, last, sources))
}
