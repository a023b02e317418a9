//! The quickest way through the runs of A64 code in a history, with no call stacks.

use std::ops::{ControlFlow, Range};

use etmdb_decode::Run;
use etmdb_history::{Cursor, History, Position};
use etmdb_image::AddressSpace;

/// Passes on each run at some positions, cut to fit, with its code and whether it branched.
pub fn visit_runs(
    cursor: &mut Cursor,
    history: &History,
    Range { start: mut position, end }: Range<Position>,
    mut each: impl FnMut(&AddressSpace, Run, bool) -> ControlFlow<()>,
) {
    while position < end
        && let Some(path) = cursor.path_from(history, position)
    {
        let (last, mut skip) = (path.end.min(end), path.skip);
        for step in path.steps {
            let whole = path.runs[step.run()];
            let count = u64::from(whole.count - skip).min(last - position);
            let start = whole.start + 4 * u64::from(std::mem::take(&mut skip));
            let run = Run { start, end: start + 4 * count, count: count as u32, ..whole };
            if count == 0 {
                break;
            } else if each(path.space, run, step.is_taken() && run.end == whole.end).is_break() {
                return;
            }
            position = position + count;
        }
    }
}
