// cause: use-after-free. Unsafe code keeps a pointer to a box that is dropped.
use std::hint::black_box;

struct Job {
    steps: [u64; 4],
    total: &'static u64,
}

#[inline(never)]
fn start() -> Box<Job> {
    Box::new(Job { steps: [1; 4], total: &4 }) // allocated
}

#[inline(never)]
fn cancel(job: Box<Job>) {
    drop(black_box(job)); // freed
}

#[inline(never)]
fn progress(job: *const Job) -> u64 {
    let job = black_box(job);
    unsafe { (*job).steps[0] + *(*job).total } // used
}

fn main() {
    let job = start();
    let watched = black_box(&raw const *job);
    cancel(job);
    let banner = black_box(vec![b'*'; 40]); // reused
    black_box((0..60_000).map(|number| black_box(number).to_string().len()).sum::<usize>());
    println!("{} {}", progress(watched), banner.len());
}
