//! Closures, generics, trait objects and a caught panic. LLVM's frames hang from x29, unlike GCC's.

use std::hint::black_box;

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn begin() {
    black_box(0);
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn done() {
    black_box(1);
}

trait Shape {
    fn area(&self) -> u64;
}

struct Square(u64);

impl Shape for Square {
    #[inline(never)]
    fn area(&self) -> u64 {
        triangle(self.0) * 2
    }
}

#[inline(never)]
fn triangle(n: u64) -> u64 {
    if n == 0 { 0 } else { black_box(triangle(n - 1)) + n }
}

#[inline(never)]
fn apply<T>(values: &[T], weigh: impl Fn(&T) -> u64) -> u64 {
    values.iter().map(weigh).sum()
}

#[inline(never)]
fn give_up() -> u64 {
    std::panic::resume_unwind(Box::new(black_box(3_u8)))
}

fn main() {
    let shapes: [&dyn Shape; 2] = [&Square(2), &Square(1)];
    black_box(std::panic::catch_unwind(give_up).is_err());
    begin();
    black_box(apply(black_box(&shapes), |shape| shape.area()));
    black_box(std::panic::catch_unwind(give_up).is_err());
    done();
}
