// cause: panic. A seat is given a number beyond the last.
use std::hint::black_box;

struct Hall {
    seats: Vec<u64>,
    chosen: usize,
}

#[inline(never)]
fn choose(hall: &mut Hall, row: usize) {
    hall.chosen = 10 * row + 4; // stored
}

#[inline(never)]
fn book(hall: &mut Hall) {
    hall.seats[hall.chosen] += 1; // raised
}

fn main() {
    let mut hall = black_box(Hall { seats: vec![0; 30], chosen: 0 }); // stored, too
    choose(&mut hall, black_box(3));
    black_box((0..60_000).map(|number| black_box(number).to_string().len()).sum::<usize>());
    book(black_box(&mut hall));
}
