//! The trait that receives the decoder's output, which is the same for every protocol.

use super::{Event, Exit, Place, Run, Walk};

/// Receives what one source executed, in order.
pub trait Observer {
    /// Receives instructions that ran. `taken` says whether the last one branched.
    fn run(&mut self, run: &Run, taken: bool);

    /// Receives runs that are whole cached blocks, as nearly all are, and the arrivals between them. The default passes
    /// them to [`Self::run`] and [`Self::arrive`]. An override can be faster, and must take the walk to its end.
    #[inline(always)]
    fn walk(&mut self, walk: &mut Walk<'_, '_>) {
        let runs = walk.runs();
        loop {
            walk.for_each(|step| self.run(&runs[step.block.0 as usize], step.taken));
            walk.tally = walk.tally.without_calls();
            let Some(arrival) = walk.hop() else { return };
            if let Some((exit, from, target)) = arrival.map(|arrival| arrival.parts()) {
                self.arrive(exit, from, target);
            }
        }
    }

    /// Receives the target of the indirect branch that ends at `from`.
    #[inline]
    fn arrive(&mut self, _exit: Exit, _from: Place, _target: Place) {}

    /// Receives the timestamp just reported again, if it is the first after an exception and so says when that was
    /// taken.
    fn exception_time(&mut self, _time: u64) {}

    /// Receives anything else that the trace reports.
    fn event(&mut self, event: Event);
}
