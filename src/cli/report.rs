//! `etmdb report`: each input in turn, whatever becomes of the others.

use std::io::{
    Write, {self},
};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use serde_json::json;

use super::arguments::Input;
use super::input::Opened;
use super::{misuse, tell};
use crate::report::{Json, Plain, REPORT_VERSION, Report, Sources};

#[derive(Args)]
pub struct ReportOptions {
    #[command(flatten)]
    input: Input,
    /// More inputs, each of which gets a report of its own
    #[arg(value_name = "MORE", conflicts_with = "core")]
    more: Vec<PathBuf>,
    /// Print a line of JSON for each input
    #[arg(long)]
    json: bool,
    /// Look here for source files that have moved. May be repeated
    #[arg(long, value_name = "DIR")]
    source_dir: Vec<PathBuf>,
    /// How many of the last calls, and of the last source lines, to show
    #[arg(long, value_name = "N", default_value_t = 12)]
    last: usize,
}

pub fn report(out: &mut dyn Write, options: &ReportOptions) -> anyhow::Result<ExitCode> {
    if let Some(directory) = options.source_dir.iter().find(|directory| !directory.is_dir()) {
        misuse("report", &format!("--source-dir {} is not a directory", Plain(directory.display())));
    }
    let colour = anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
    let mut sources = Sources::new(options.source_dir.clone());
    let (mut input, mut code) = (options.input.clone(), ExitCode::SUCCESS);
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
                write!(out, "{}", if options.more.is_empty() { "" } else { "\n" })?;
            }
            Err(error) => {
                let error = format!("{error:#}");
                error.lines().map(Plain).for_each(tell);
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
    Ok(Report::new(&input.path, &opened.summary(), thread, last, sources))
}
