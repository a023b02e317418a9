//! Decodes a chunk into a list, for callers that need no observer of their own.

use std::sync::Arc;

use super::{BlockCache, Chunk, Event, Gap, Observer, Run, SegmentObserver, TraceId, decode_chunk};

/// Returns what one source of a chunk executed, in order: each run, and an `Err` wherever there is a gap.
///
/// Runs that a later gap withdraws are left out. The list has an item for every branch, and so takes far more memory
/// than the trace. For long trace, or for contexts, exceptions and timestamps, use [`decode_chunk`].
pub fn decode_runs(chunk: &Chunk, source: TraceId) -> Vec<Result<Run, Gap>> {
    let mut list = RunList(Vec::from_iter(chunk.loss.map(|loss| Err(Gap::Lost(loss)))));
    // This observer never stops the decoding.
    let _ = decode_chunk(&Arc::new(chunk.clone()), Some(source), &mut BlockCache::default(), &mut list);
    list.0
}

struct RunList(Vec<Result<Run, Gap>>);

impl RunList {
    /// Drops the last `count` instructions, which are always whole runs. Gaps among them stay.
    fn withdraw(&mut self, mut count: u64) {
        let mut gaps = Vec::new();
        while count > 0 {
            match self.0.pop() {
                Some(Ok(run)) => count = count.saturating_sub(run.count.into()),
                Some(gap) => gaps.push(gap),
                None => break,
            }
        }
        self.0.extend(gaps.into_iter().rev());
    }
}

impl Observer for RunList {
    fn run(&mut self, run: &Run, _taken: bool) {
        self.0.push(Ok(*run));
    }

    fn event(&mut self, event: Event) {
        let Event::Gap { gap, .. } = event else { return };
        if let Gap::Contradiction { suspect: count, .. } | Gap::TransactionFailure { undone: count } = gap {
            self.withdraw(count);
        }
        self.0.push(Err(gap));
    }
}

impl SegmentObserver for RunList {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Address, AddressSpace, Loss, Protocol, etm4};

    /// Returns the trace of `b 1f; nop; 1: b.ne 2f; nop; 2: b .-16` at 0x1000, with one packet of atoms.
    fn chunk(atoms: u8) -> Chunk {
        let code = [0x1400_0002, 0xd503_201f, 0x5400_0041, 0xd503_201f, 0x17ff_fffc].map(u32::to_le_bytes).concat();
        let start = [0x01, 0x01, 0x00, 0x04, 0x85, 0x00, 0x08, 0, 0, 0, 0, 0, 0, 0x30];
        let trace = [&etm4::ASYNC[..], &start, &[atoms]].concat();
        Chunk::raw(trace, Protocol::Etm4(etm4::Config::default()), AddressSpace::of_bytes(Address(0x1000), code))
    }

    fn starts(chunk: &Chunk) -> Vec<Result<u64, Gap>> {
        decode_runs(chunk, TraceId(1)).into_iter().map(|item| item.map(|run| run.start.0)).collect()
    }

    #[test]
    fn a_loss_before_the_chunk_is_the_first_gap() {
        let all_taken = Chunk { loss: Some(Loss::Wrapped), ..chunk(0xff) };
        // The trace ends with no exception, so what ran after its last atom is a gap too.
        let expected = [Err(Gap::Lost(Loss::Wrapped)), Ok(0x1000), Ok(0x1008), Ok(0x1010), Err(Gap::NotTraced)];
        assert_eq!(starts(&all_taken), expected);
    }

    #[test]
    fn runs_that_a_contradiction_withdraws_are_left_out() {
        let last_not_taken = chunk(0xfb);
        assert_eq!(starts(&last_not_taken), [Err(Gap::Contradiction { address: Address(0x1010), suspect: 2 })]);
    }
}
