//! Decodes on several threads, with exactly the results of one.
//!
//! A job starts in the middle of a chunk with no checkpoint, so it finds its way at the next synchronisation point, and
//! its checkpoints are only guesses. The calling thread goes through the segments in order with the true ones. Where a
//! guess equals the truth, the job's work stands. Elsewhere, which is usually for a job's first segment alone, the
//! segment is decoded again.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use etmdb_core::progress::Progress;

use super::decoder::Decoder;
use super::segment::Decoders;
use super::stretch::{Span, Stretch, stretch_size};
use super::{BlockCache, Chunk, Segment, SegmentObserver, TraceId};

/// Returns the usual number of jobs: one for each core, up to eight. Each job has its own cache of blocks, and one
/// thread must join the work of all.
pub fn default_jobs() -> NonZeroUsize {
    const MOST: NonZeroUsize = NonZeroUsize::new(8).unwrap();
    std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN).min(MOST)
}

/// A visitor that reduces each segment to something that depends on that segment alone.
pub trait Reducer: SegmentObserver + Send {
    /// What a segment is reduced to.
    type Output: Send;

    /// Makes another reducer like this one, for another thread.
    fn fork(&self) -> Self;

    /// Takes the result of the segment just visited.
    fn output(&mut self) -> Self::Output;
}

/// What decoding gives, in the order of the trace.
pub enum Decoded<T> {
    /// The chunk with this index begins.
    Chunk(usize),
    /// The reducer's output for the next segment.
    Segment(T),
}

/// Decodes chunks on several threads. It keeps its cache of blocks from one call to the next.
#[derive(Default)]
pub struct ParallelDecoder<R> {
    blocks: BlockCache,
    /// The reducer of the calling thread. Those of the other threads are forked from it.
    pub reducer: R,
}

/// One source's segment, as a job decoded it.
struct Guess<T> {
    source: TraceId,
    before: Decoder,
    after: Decoder,
    output: T,
}

type Guesses<T> = Vec<(Stretch, Vec<Guess<T>>)>;

impl<R: Reducer> ParallelDecoder<R> {
    /// Decodes every source that the chunks have a tracer for, or only the one named, on up to `jobs` threads. `each`
    /// receives the results on the calling thread.
    pub fn decode(
        &mut self,
        chunks: &[Arc<Chunk>],
        only: Option<TraceId>,
        jobs: NonZeroUsize,
        mut each: impl FnMut(Decoded<R::Output>),
    ) {
        let total = chunks.iter().map(|chunk| chunk.bytes.len() as u64).sum();
        let mut progress = Progress::new("Decoding", Some(total));
        let mut decoders = Decoders::new(only);
        let tasks = tasks(chunks, total / 4 / jobs.get() as u64);
        let threads = jobs.get().min(tasks.len());
        // One thread can do it all, if the system will not give more.
        let pool = (threads > 1).then(|| rayon::ThreadPoolBuilder::new().num_threads(threads).build().ok());
        let Some(pool) = pool.flatten() else {
            for (index, span) in tasks.iter().flatten() {
                if span.is_first() {
                    each(Decoded::Chunk(*index));
                }
                let _ = span.stretches(|stretch, bytes| {
                    decoders.segments(&chunks[*index], stretch, &|source| bytes.has(source), |segment, decoder| {
                        let bytes = bytes.source(segment.source);
                        each(Decoded::Segment(self.reduce(segment, Some(bytes), decoder)));
                        ControlFlow::Continue(())
                    })
                });
                progress.advance(span.len() as u64);
            }
            return;
        };

        let fork = |_| Self { blocks: BlockCache::default(), reducer: self.reducer.fork() };
        let workers: Vec<_> = (0..threads).map(fork).map(Mutex::new).collect();
        pool.in_place_scope_fifo(|scope| {
            let (mut waiting, mut started) = (tasks.iter(), VecDeque::new());
            loop {
                // Enough to keep every job busy, and few enough that their results take little room.
                for task in waiting.by_ref().take(3 * threads - started.len()) {
                    let (sender, receiver) = mpsc::channel();
                    let workers = &workers;
                    scope.spawn_fifo(move |_| {
                        let worker = &workers[rayon::current_thread_index().unwrap_or(0)];
                        let mut worker = worker.lock().unwrap_or_else(PoisonError::into_inner);
                        for (index, span) in task {
                            let _ = sender.send(worker.guess(&chunks[*index], span, only));
                        }
                    });
                    started.push_back((task, receiver));
                }
                let Some((task, receiver)) = started.pop_front() else { break };
                for ((index, span), guesses) in task.iter().zip(receiver.iter().collect::<Vec<_>>()) {
                    if span.is_first() {
                        each(Decoded::Chunk(*index));
                    }
                    self.check(&chunks[*index], guesses, &mut decoders, &mut |output| each(Decoded::Segment(output)));
                    progress.advance(span.len() as u64);
                }
            }
        });
    }

    fn reduce(&mut self, segment: Segment, bytes: Option<&[u8]>, decoder: &mut Decoder) -> R::Output {
        let _ = segment.visit(bytes, decoder, &mut self.blocks, &mut self.reducer);
        self.reducer.output()
    }

    /// Decodes a span with no checkpoint to start from.
    fn guess(&mut self, chunk: &Arc<Chunk>, span: &Span, only: Option<TraceId>) -> Guesses<R::Output> {
        let (mut decoders, mut stretches) = (Decoders::new(only), Vec::new());
        let _ = span.stretches(|stretch, bytes| {
            let mut guesses = Vec::new();
            let _ = decoders.segments(chunk, stretch, &|source| bytes.has(source), |segment, decoder| {
                let (source, before) = (segment.source, decoder.clone());
                let output = self.reduce(segment, Some(bytes.source(source)), decoder);
                guesses.push(Guess { source, before, after: decoder.clone(), output });
                ControlFlow::Continue(())
            });
            stretches.push((stretch.clone(), guesses));
            ControlFlow::Continue(())
        });
        stretches
    }

    /// Takes the true decoders through a span. It keeps each guess that began in the true state, and decodes the other
    /// segments again.
    fn check(
        &mut self,
        chunk: &Arc<Chunk>,
        stretches: Guesses<R::Output>,
        decoders: &mut Decoders,
        each: &mut impl FnMut(R::Output),
    ) {
        for (stretch, mut guesses) in stretches {
            let sources: Vec<_> = guesses.iter().map(|guess| guess.source).collect();
            let _ = decoders.segments(chunk, &stretch, &|source| sources.contains(&source), |segment, decoder| {
                let is_right = |guess: &mut Guess<_>| guess.source == segment.source && guess.before == *decoder;
                let right = guesses.extract_if(.., is_right).next();
                each(match right {
                    Some(Guess { after, output, .. }) => {
                        *decoder = after;
                        output
                    }
                    None => self.reduce(segment, None, decoder),
                });
                ControlFlow::Continue(())
            });
        }
    }
}

/// Cuts up large chunks and gathers small ones, to about the size wanted. Each span comes with the index of its chunk.
fn tasks(chunks: &[Arc<Chunk>], wanted: u64) -> Vec<Vec<(usize, Span<'_>)>> {
    // Each start wastes a segment, and each task holds its results in memory.
    let size = (wanted.min(2 << 20) as usize / stretch_size()).max(8) * stretch_size();
    let (mut tasks, mut room) = (Vec::<Vec<_>>::new(), 0);
    for (index, chunk) in chunks.iter().enumerate() {
        for span in Span::cut(chunk, size) {
            let length = span.len();
            match tasks.last_mut() {
                Some(task) if length <= room => task.push((index, span)),
                _ => {
                    tasks.push(vec![(index, span)]);
                    room = size;
                }
            }
            room -= length;
        }
    }
    tasks
}
