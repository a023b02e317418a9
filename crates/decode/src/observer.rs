//! The trait that receives the decoder's output, which is the same for every protocol.

use super::{Event, Exit, Place, Run, Walk};

/// Receives what one source executed, in order.
pub trait Observer {
    fn run(&mut self, run: &Run, taken: bool);

    /// Runs that are whole cached blocks, as nearly all are, and the arrivals between them. It must go to its end.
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

    /// The indirect branch that ends at `from` went to `target`.
    #[inline]
    fn arrive(&mut self, _exit: Exit, _from: Place, _target: Place) {}

    /// The timestamp just reported is the first after an exception, so it says when that was taken.
    fn exception_time(&mut self, _time: u64) {}

    fn event(&mut self, event: Event);
}
