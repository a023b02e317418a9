//! The code that a slice of history touched, so that a search can skip the slice without decoding it.

use std::hint::select_unpredictable;
use std::ops::Range;

use etmdb_core::Address;

/// A set of sorted, disjoint ranges, stored as the LEB128 distances between their edges: two or three bytes to a range.
#[derive(Debug, Default)]
pub(super) struct CodeSet(Box<[u8]>);

impl CodeSet {
    /// Makes a set of the ranges, and leaves the vector empty for reuse.
    pub fn new(ranges: &mut Vec<Range<Address>>) -> Self {
        // This sort is quick when most are in order already.
        ranges.sort_by_key(|range| range.start);
        merge(ranges);
        let mut bytes = Vec::with_capacity(3 * ranges.len());
        let mut last = Address(0);
        for edge in ranges.drain(..).flat_map(|range| [range.start, range.end]) {
            let mut distance = edge - last;
            while distance >= 0x80 {
                bytes.push(distance as u8 | 0x80);
                distance >>= 7;
            }
            bytes.push(distance as u8);
            last = edge;
        }
        Self(bytes.into())
    }

    pub fn weight(&self) -> usize {
        self.0.len()
    }

    /// Returns the start of each range, and then its end.
    pub fn edges(&self) -> impl Iterator<Item = Address> {
        self.0.split_inclusive(|byte| byte & 0x80 == 0).scan(Address(0), |edge, bytes| {
            *edge = *edge + bytes.iter().rfold(0, |distance, byte| distance << 7 | u64::from(byte & 0x7f));
            Some(*edge)
        })
    }

    /// Whether any of the addresses, which must be sorted, is in the set.
    pub fn contains_any(&self, addresses: &[Address]) -> bool {
        let mut edges = self.edges().peekable();
        let mut inside = false;
        addresses.iter().any(|&address| {
            while edges.next_if(|&edge| edge <= address).is_some() {
                inside = !inside;
            }
            inside
        })
    }
}

/// Joins sorted ranges that touch. Whether they do is unpredictable, so nothing branches on it.
pub(super) fn merge(ranges: &mut Vec<Range<Address>>) {
    let Some(mut open) = ranges.first().cloned() else { return };
    let mut closed = 0;
    for index in 1..ranges.len() {
        let (next, is_apart) = (ranges[index].clone(), ranges[index].start > open.end);
        ranges[closed] = open.clone();
        closed += usize::from(is_apart);
        open = select_unpredictable(is_apart, next.start, open.start)..open.end.max(next.end);
    }
    ranges.truncate(closed);
    ranges.push(open);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holds_exactly_its_ranges() {
        let high = 0xffff_ffc0_0000_0000;
        let ranges = [0x20..0x28, high..high + 8, 0x10..0x18, 0x14..0x1c, 0x10..0x14, 0x1000..0x1004];
        let set = CodeSet::new(&mut ranges.iter().map(|range| Address(range.start)..Address(range.end)).collect());
        for address in (0..0x1010).chain(high - 8..high + 16) {
            let expected = ranges.iter().any(|range| range.contains(&address));
            assert_eq!(set.contains_any(&[Address(address)]), expected, "{address:#x}");
        }
        assert!(set.contains_any(&[Address(4), Address(0x1c), Address(high)]));
        assert!(!set.contains_any(&[Address(4), Address(0x1c), Address(high + 8)]));
    }
}
