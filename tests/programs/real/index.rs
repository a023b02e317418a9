//! Threads index the words of a file by line, with maps, a channel, formatting and a panic that is caught.

use std::collections::{BTreeMap, HashMap};
use std::sync::mpsc;
use std::{env, fs, panic, thread};

fn index(lines: &[&str]) -> HashMap<String, Vec<f64>> {
    let mut places: HashMap<_, Vec<_>> = HashMap::new();
    for line in lines {
        let (number, words) = line.split_once(' ').unwrap();
        for word in words.split_whitespace() {
            places.entry(word.to_uppercase()).or_default().push(number.parse().unwrap());
        }
    }
    places
}

fn main() {
    let text = fs::read_to_string(env::args().nth(1).unwrap()).unwrap();
    let lines: Vec<_> = text.lines().collect();
    let (sender, receiver) = mpsc::channel();
    thread::scope(|scope| {
        for part in lines.chunks(lines.len().div_ceil(3)) {
            let sender = sender.clone();
            scope.spawn(move || sender.send(index(part)).unwrap());
        }
    });
    drop(sender);

    let mut whole: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (word, places) in receiver.into_iter().flatten() {
        whole.entry(word).or_default().extend(places);
    }
    for (word, places) in &mut whole {
        places.sort_by(f64::total_cmp);
        println!("{word:12} {:.3}", places.iter().map(|place| place.ln_1p()).sum::<f64>());
    }
    assert!(panic::catch_unwind(|| index(&["unnumbered"])).is_err());
}
