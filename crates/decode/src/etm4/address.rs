//! Addresses, which packets compress against the three before them.
//!
//! Which form comes next is as hard to predict as the traced program, so a form is a set of masks and not a branch.

use std::hint::select_unpredictable;

use etmdb_core::Address;

use crate::flow::Location;
use crate::reader::{Input, ParseError, Parsed};

/// How much of an address a packet holds.
#[derive(Clone, Copy)]
pub(super) enum AddressSize {
    /// It holds none: the address is the same as this entry of the history.
    Exact(u8),
    Short,
    Long32,
    Long64,
}

/// How to make an address of the bytes after a header. Bit 0 of the result says that it is T32 code.
#[derive(Clone, Copy)]
pub(super) struct AddressForm {
    /// The bits that stay as they are in `entry` of the history, in AArch32 and in AArch64.
    kept: [u64; 2],
    entry: u8,
    /// Which of the 15 bits that the first two bytes can hold are in use.
    low: u16,
    /// How far up those bits belong.
    shift: u8,
    /// The bits that the later bytes hold in place.
    high: u64,
    thumb: bool,
    /// The length of the payload, in bytes.
    length: u8,
}

impl AddressForm {
    /// Makes a form. `continues` is bit 7 of the first byte, which says whether a short address has a second.
    const fn new(size: AddressSize, thumb: bool, continues: bool) -> Self {
        let shift = 2 - thumb as u8;
        let long = Self { kept: [0; 2], entry: 0, low: u16::MAX >> shift, shift, high: !0xffff, thumb, length: 8 };
        match size {
            AddressSize::Exact(entry) => Self { kept: [!0; 2], entry, low: 0, high: 0, thumb: false, length: 0, shift },
            AddressSize::Short => {
                let bits = if continues { 15 } else { 7 };
                let (kept, length) = ([!0 << (bits + shift); 2], 1 + continues as u8);
                Self { kept, low: (1 << bits) - 1, high: 0, length, ..long }
            }
            AddressSize::Long32 => Self { kept: [0, !0 << 32], high: 0xffff_0000, length: 4, ..long },
            AddressSize::Long64 => long,
        }
    }

    /// Returns the form of an Address packet whose next byte is `first`, and the length of the whole packet. Any other
    /// header has the length 0.
    #[inline(always)]
    pub fn of_packet(header: u8, first: u8) -> (&'static Self, usize) {
        // The next packet waits for the length, so that is looked up directly.
        static TABLES: ([[AddressForm; 16]; 2], [[u8; 256]; 2]) = {
            let (mut forms, mut lengths) =
                ([[AddressForm::new(AddressSize::Exact(0), false, false); 16]; 2], [[0; 256]; 2]);
            let mut index = 0;
            while index < 32 {
                let (continues, low) = (index / 16, index % 16);
                if let Some((size, thumb)) = packet(0x90 + low as u8) {
                    forms[continues][low] = AddressForm::new(size, thumb, continues == 1);
                    lengths[continues][0x90 + low] = 1 + forms[continues][low].length;
                }
                index += 1;
            }
            (forms, lengths)
        };
        let (continues, header) = (usize::from(first >> 7), usize::from(header));
        let length = TABLES.1[continues][header];
        (&TABLES.0[continues][select_unpredictable(length > 0, header % 16, 0)], length.into())
    }
}

/// Returns what an Address packet with this header holds, and whether that is of T32 code.
pub(super) const fn packet(header: u8) -> Option<(AddressSize, bool)> {
    Some(match header {
        0x90..=0x92 => (AddressSize::Exact(header & 3), false),
        0x95 | 0x96 => (AddressSize::Short, header == 0x96),
        0x9a | 0x9b => (AddressSize::Long32, header == 0x9b),
        0x9d | 0x9e => (AddressSize::Long64, header == 0x9e),
        _ => return None,
    })
}

/// Takes the bytes of an address.
pub(super) fn read(size: AddressSize, thumb: bool, input: &mut Input<'_>) -> Parsed<(AddressForm, u64)> {
    let form = AddressForm::new(size, thumb, input.0.first().is_some_and(|first| first & 0x80 != 0));
    let bytes = input.0.split_off(..usize::from(form.length)).ok_or(ParseError::Incomplete)?;
    Ok((form, bytes.iter().rfold(0, |payload, &byte| payload << 8 | u64::from(byte))))
}

/// The last three addresses, in a ring with room for the next.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct AddressHistory {
    ring: [u64; 4],
    newest: usize,
}

impl PartialEq for AddressHistory {
    fn eq(&self, other: &Self) -> bool {
        (0..3).all(|entry| self.get(entry) == other.get(entry))
    }
}

impl AddressHistory {
    #[inline(always)]
    fn get(&self, entry: u8) -> u64 {
        self.ring[(self.newest + usize::from(entry)) % 4]
    }

    #[inline(always)]
    fn add(&mut self, address: u64, counts: bool) {
        self.ring[self.newest.wrapping_sub(1) % 4] = address;
        self.newest = self.newest.wrapping_sub(counts.into()) % 4;
    }

    /// Adds the address 0, as the tracer does where it has no address to give.
    pub fn add_zero(&mut self) {
        self.add(0, true);
    }

    /// Returns the address in `payload`, which may go on past it. The address becomes the newest, if it `counts`.
    #[inline(always)]
    pub fn expand(&mut self, form: &AddressForm, payload: u64, aarch64: bool, counts: bool) -> Location {
        let kept = self.get(form.entry) & form.kept[usize::from(aarch64)];
        let low = (payload & 0x7f | payload >> 1 & 0x7f80) & u64::from(form.low);
        let new = kept | payload & form.high | low << form.shift | u64::from(form.thumb);
        self.add(new, counts);
        Location { address: Address(new & !1), thumb: new & 1 != 0 }
    }
}
