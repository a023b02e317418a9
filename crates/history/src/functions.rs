//! History as a sequence of function segments: the rows of a history of function calls.

use std::ops::Range;
use std::sync::Arc;

use etmdb_core::Address;
use etmdb_core::progress::Progress;
use etmdb_decode::Exit;
use etmdb_image::AddressSpace;

use super::{Cursor, History, Position};

/// A function segment: consecutive instructions of one activation. A call ends a segment, and its return begins
/// another.
pub struct FunctionSegment {
    /// Its number, from one.
    pub number: u64,
    /// Its instructions.
    pub positions: Range<Position>,
    /// How many frames are outside it, counted from the outermost in which any instruction of the history ran.
    pub depth: u64,
    /// The address of its first instruction.
    pub address: Address,
    /// The code as it was then.
    pub space: Arc<AddressSpace>,
}

/// Numbers the segments of one history on demand, and remembers enough to find each again quickly.
#[derive(Default)]
pub struct FunctionIndex {
    /// Where segment 1 starts, and every [`Self::STRIDE`]th after it.
    starts: Vec<Position>,
    /// The extent of the history when it was last counted, and how far the count has got.
    counted: Option<(Range<Position>, Scan)>,
    /// The extent of the history for which [`least_depths`] was last worked out, and its result.
    least_depths: Option<(Range<Position>, LeastDepths)>,
}

/// Where each call stack of a history begins, with the least depth at which an instruction ran on it.
type LeastDepths = Vec<(Position, u64)>;

/// A pass over the segments, which can be put down between any two runs.
struct Scan {
    position: Position,
    /// How many segments have begun.
    number: u64,
    open: Option<OpenSegment>,
}

/// The segment that a scan is in.
struct OpenSegment {
    segment: FunctionSegment,
    /// The bounds of its function, if that has any.
    bounds: Option<Range<Address>>,
    /// Whether its last run was a call or a return.
    has_ended: bool,
}

impl FunctionIndex {
    const STRIDE: u64 = 1024;
    /// How many instructions can be counted in about a tenth of a second.
    pub const BATCH_INSTRUCTIONS: u64 = 1 << 24;

    /// Returns how many segments there are. This decodes all that has not been counted before.
    pub fn count(&mut self, cursor: &mut Cursor, history: &History) -> u64 {
        let (mut count, mut left) = self.count_some(cursor, history, 0);
        let mut progress = Progress::new("Counting functions", Some(left));
        while left > 0 {
            let before = left;
            (count, left) = self.count_some(cursor, history, Self::BATCH_INSTRUCTIONS);
            progress.advance(before - left);
        }
        count
    }

    /// Counts on through about so many instructions. Returns the count so far, and how many instructions are left.
    pub fn count_some(&mut self, cursor: &mut Cursor, history: &History, instructions: u64) -> (u64, u64) {
        self.revalidate(history);
        let extent = history.first()..history.end();
        let known = self.counted.take().filter(|(counted, _)| *counted == extent);
        let mut scan = known.map_or_else(|| self.scan_from(self.starts.len() - 1), |(_, scan)| scan);
        let limit = scan.position + instructions;
        self.advance(cursor, history, &mut scan, limit, |_| true);
        let result = (scan.number, history.end() - scan.position);
        self.counted = Some((extent, scan));
        result
    }

    /// Returns the number of the segment that holds a position, or of the last.
    pub fn number_at(&mut self, cursor: &mut Cursor, history: &History, position: Position) -> u64 {
        self.revalidate(history);
        let mut number = 0;
        self.scan(
            cursor,
            history,
            self.starts.partition_point(|&start| start <= position).saturating_sub(1),
            |segment| {
                number = segment.number;
                segment.positions.end <= position
            },
        );
        number
    }

    /// Returns those of the segments with these numbers that exist.
    pub fn get(&mut self, cursor: &mut Cursor, history: &History, numbers: Range<u64>) -> Vec<FunctionSegment> {
        self.revalidate(history);
        let mut segments = Vec::new();
        let stride = (numbers.start.saturating_sub(1) / Self::STRIDE).min(self.starts.len() as u64 - 1);
        self.scan(cursor, history, stride as usize, |segment| {
            let more = segment.number + 1 < numbers.end;
            if numbers.contains(&segment.number) {
                segments.push(segment);
            }
            more
        });
        let extent = history.first()..history.end();
        self.least_depths.take_if(|(known, _)| *known != extent);
        let (_, least) = self.least_depths.get_or_insert_with(|| (extent, least_depths(history)));
        for segment in &mut segments {
            let stacks = &least[..least.partition_point(|&(start, _)| start <= segment.positions.start)];
            segment.depth = segment.depth.saturating_sub(stacks.last().map_or(0, |&(_, depth)| depth));
        }
        segments
    }

    /// Forgets the starts that the history has lost, at either end, since the last call.
    fn revalidate(&mut self, history: &History) {
        self.starts.retain(|&start| start < history.end());
        if self.starts.first() != Some(&history.first()) {
            self.starts = vec![history.first()];
        }
    }

    fn scan_from(&self, stride: usize) -> Scan {
        Scan { position: self.starts[stride], number: stride as u64 * Self::STRIDE, open: None }
    }

    /// Passes on the segments from a remembered start, for as long as `each` returns true.
    fn scan(
        &mut self,
        cursor: &mut Cursor,
        history: &History,
        stride: usize,
        mut each: impl FnMut(FunctionSegment) -> bool,
    ) {
        let mut scan = self.scan_from(stride);
        if self.advance(cursor, history, &mut scan, history.end(), &mut each)
            && let Some(open) = scan.open
        {
            each(open.segment);
        }
    }

    /// Passes on each segment that ends, up to the first run at or after `limit`. Returns whether it came to the end.
    fn advance(
        &mut self,
        cursor: &mut Cursor,
        history: &History,
        Scan { position, number, open }: &mut Scan,
        limit: Position,
        mut each: impl FnMut(FunctionSegment) -> bool,
    ) -> bool {
        let from = *position;
        let mut gaps = history.gaps_between(from - 1, history.end()).map(|(after, _)| after).peekable();
        let finished = cursor.runs_in(history, from..history.end(), |visit| {
            if visit.position >= limit {
                return Err(());
            }
            let (start, end) = (visit.run.start, visit.position + u64::from(visit.run.count));
            *position = end;
            let leaves = matches!(visit.run.exit, Exit::Call | Exit::Return | Exit::ExceptionReturn);
            let after_gap = gaps.next_if_eq(&visit.position).is_some();
            if let Some(OpenSegment { segment, bounds, has_ended: has_ended @ false }) = open
                && !after_gap
                && segment.depth == visit.depth
                && bounds
                    .as_ref()
                    .map_or_else(|| visit.space.function_bounds(start).is_none(), |bounds| bounds.contains(&start))
            {
                segment.positions.end = end;
                *has_ended = leaves;
                return Ok(());
            }
            if *number == self.starts.len() as u64 * Self::STRIDE {
                self.starts.push(visit.position);
            }
            *number += 1;
            let segment = FunctionSegment {
                number: *number,
                positions: visit.position..end,
                depth: visit.depth,
                address: start,
                space: visit.space.clone(),
            };
            let previous =
                open.replace(OpenSegment { segment, bounds: visit.space.function_bounds(start), has_ended: leaves });
            if previous.is_none_or(|open| each(open.segment)) { Ok(()) } else { Err(()) }
        });
        finished.is_ok()
    }
}

/// Returns the least depth on each call stack of a history.
///
/// That is not always zero: a return shows a caller even if nothing more runs there, as at the end of history.
fn least_depths(history: &History) -> LeastDepths {
    let (mut stacks, mut last_root) = (Vec::new(), None);
    for slice in &history.slices {
        let mut tops = [(0, slice.entry)].into_iter().chain(slice.stack_changes.iter().copied()).peekable();
        while let Some((offset, top)) = tops.next() {
            if offset >= tops.peek().map_or(slice.count, |&(next, _)| next) {
                continue;
            }
            let (root, depth) = (history.calls.stack(Vec::new(), top, 0).root, history.calls.depth(top));
            match stacks.last_mut() {
                Some((_, least)) if last_root == Some(root) => *least = depth.min(*least),
                _ => stacks.push((slice.first + offset, depth)),
            }
            last_root = Some(root);
        }
    }
    stacks
}
