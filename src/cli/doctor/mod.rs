//! `etmdb doctor`: can this machine trace, and if not, what to do next.
//!
//! After a survey of the machine, the `checks` trace a `program` in a `session`, and make a `comparison` with its known
//! path. `diagnosis` runs them and judges the result, and `output` shows it.

mod checks;
mod comparison;
mod diagnosis;
mod output;
mod program;
mod session;

use std::io::Write;

use etmdb_capture::Destination;

use self::diagnosis::Diagnosis;
use super::arguments::Doctor;
use super::messages::tell;
use crate::report::{Json, Plain};

/// Prints the diagnosis, and returns whether hardware tracing works.
pub fn doctor(out: &mut dyn Write, options: &Doctor) -> anyhow::Result<bool> {
    let destination = options.save.as_deref().map(Destination::for_bundle).transpose()?;
    let diagnosis = Diagnosis::of_this_machine(options.sink.clone().flatten());

    // The file is wanted even if the reader of the output has gone.
    let saved = destination.map(|destination| diagnosis.save(&destination).map(|()| destination.path)).transpose();
    if options.json {
        writeln!(out, "{:#}", Json(diagnosis.json()))?;
    } else {
        diagnosis.write(out)?;
    }
    out.flush()?;
    if let Some(path) = saved? {
        tell(format_args!("Saved the findings and the trace of each check to {}", Plain(path.display())));
    }
    Ok(diagnosis.problem.is_none())
}
