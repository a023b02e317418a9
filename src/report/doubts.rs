//! What the user is told when the code at hand is not, or may not be, the code that ran.

use std::collections::BTreeSet;

use etmdb_capture::{Capture, ContradictedFile};

use super::{Plain, counted};

/// How many unchecked files are named.
const MAX_NAMES: usize = 3;

/// Returns a sentence for each file that the trace has shown to be wrong.
pub fn wrong_builds(capture: &Capture) -> impl Iterator<Item = String> {
    capture.contradicted.iter().filter(|entry| entry.is_wrong_build).map(|entry| {
        format!(
            "{} does not fit the trace: {}. It is not the build that ran, so none of its instructions is trusted.",
            Plain(&entry.file.name),
            tally(entry)
        )
    })
}

/// Returns the sentences of [`wrong_builds`], and then one for each lesser doubt.
pub fn doubts(capture: &Capture) -> Vec<String> {
    let contradicted = capture.contradicted.iter().filter(|entry| !entry.is_wrong_build).map(|entry| {
        format!(
            "{} disagrees with the trace: {}. The trace may be damaged, or the code patched or of another build.",
            Plain(&entry.file.name),
            tally(entry)
        )
    });
    let refusals = capture.images.iter().flat_map(|images| images.refusals()).map(|text| Plain(text).to_string());
    wrong_builds(capture).chain(contradicted).chain(refusals).chain(unchecked(capture)).collect()
}

fn tally(entry: &ContradictedFile) -> String {
    format!("{} at {}", counted(entry.count, "contradiction"), counted(entry.places, "place"))
}

/// Returns a sentence that names the files in use that have no build ID to check, if there are any.
fn unchecked(capture: &Capture) -> Option<String> {
    let wrong = capture.wrong_builds();
    let in_use = capture.unchecked_files().into_iter().filter(|file| !wrong.contains(file));
    let names: BTreeSet<_> = in_use.map(|file| file.name).collect();
    let listed: Vec<_> = names.iter().take(MAX_NAMES).map(|name| Plain(name).to_string()).collect();
    let others = match names.len() - listed.len() {
        0 => String::new(),
        count => format!(" and {}", counted(count as u64, "other file")),
    };
    (!listed.is_empty()).then(|| {
        format!(
            "The trace has no build ID for {}{others}. If another build ran, the code and constants shown are wrong.",
            listed.join(", ")
        )
    })
}
