//! The unwind tables of 32-bit Arm's exception handling ABI: `.ARM.exidx` and `.ARM.extab`.

use object::{Object, ObjectSection};

use super::{ArmRow, Saved};

/// Each entry's first address, in order, and its rules unless it has none that we follow. They hold only at calls.
#[derive(Default)]
pub struct Exidx(Vec<(u64, Option<ArmRow>)>);

impl Exidx {
    pub fn read(file: &object::File<'_>) -> Self {
        let contents = |name| file.section_by_name(name).and_then(|part| Some((part.address(), part.data().ok()?)));
        let (start, index) = contents(".ARM.exidx").unwrap_or_default();
        let (table_start, table) = contents(".ARM.extab").unwrap_or_default();
        let entries = index.as_chunks::<4>().0.as_chunks::<2>().0.iter().zip(0..).map(|(&[function, data], number)| {
            const CANNOT_UNWIND: u32 = 1;
            let place = start.wrapping_add(8 * number);
            let instructions = match u32::from_le_bytes(data) {
                CANNOT_UNWIND => None,
                0x8000_0000.. => instructions(&data),
                _ => {
                    let offset = prel31(place.wrapping_add(4), data).wrapping_sub(table_start);
                    table.get(offset as usize..).and_then(instructions)
                }
            };
            (prel31(place, function), instructions.and_then(|bytes| interpret(&bytes)))
        });
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by_key(|(start, _)| *start);
        Self(entries)
    }

    pub fn row(&self, address: u64) -> Option<ArmRow> {
        self.0[..self.0.partition_point(|(start, _)| *start <= address)].last()?.1
    }
}

fn prel31(place: u64, word: [u8; 4]) -> u64 {
    (place as u32).wrapping_add_signed(i32::from_le_bytes(word) << 1 >> 1).into()
}

/// Returns the unwinding instructions of a table entry. GCC and LLVM give their own personality routines the compact
/// model's.
fn instructions(entry: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = entry.as_chunks::<4>().0.iter().flat_map(|word| word.iter().rev().copied());
    let length = match bytes.next()? {
        0x80 => 3,
        0x81 | 0x82 => 2 + 4 * usize::from(bytes.next()?),
        0x83.. => return None,
        _ => 3 + 4 * usize::from(bytes.nth(3)?),
    };
    Some(bytes.take(length).collect::<Vec<_>>()).filter(|found| found.len() == length)
}

fn interpret(instructions: &[u8]) -> Option<ArmRow> {
    const SP: u16 = 13;
    // The virtual stack pointer, as a register and an offset. So are the slots, until the end.
    let (mut base, mut vsp, mut slots) = (SP, 0_i64, [None; 16]);
    let mut bytes = instructions.iter().map(|&byte| i64::from(byte));
    while let Some(byte) = bytes.next() {
        let (skipped, popped) = match byte {
            0x00..=0x3f => (4 * byte + 4, 0),
            0x40..=0x7f => (-4 * (byte & 0x3f) - 4, 0),
            0x80..=0x8f => (0, Some((byte & 0xf) << 12 | bytes.next()? << 4).filter(|&mask| mask != 0)?),
            0x90..=0x9c | 0x9e if slots == [None; 16] => {
                base = byte as u16 & 0xf;
                vsp = 0;
                continue;
            }
            0xa0..=0xaf => (0, ((2 << (byte & 7)) - 1) << 4 | (byte & 8) << 11),
            0xb0 => break,
            0xb1 => (0, bytes.next().filter(|mask| (1..16).contains(mask))?),
            0xb2 => {
                let mut words = 0;
                for shift in (0..28).step_by(7) {
                    let part = bytes.next()?;
                    words |= (part & 0x7f) << shift;
                    if part < 0x80 {
                        break;
                    }
                }
                (0x204 + 4 * words, 0)
            }
            // Floating-point registers. FSTMFDX stores one word more.
            0xb3 => (8 * (bytes.next()? & 0xf) + 12, 0),
            0xb8..=0xbf => (8 * (byte & 7) + 12, 0),
            0xc8 | 0xc9 => (8 * (bytes.next()? & 0xf) + 8, 0),
            0xd0..=0xd7 => (8 * (byte & 7) + 8, 0),
            _ => return None,
        };
        vsp += skipped;
        for register in (0..16).filter(|register| popped >> register & 1 != 0) {
            slots[register] = Some(vsp);
            vsp += 4;
        }
    }
    let saved = slots.map(|slot| slot.map_or(Saved::InPlace, |slot| Saved::At(slot - vsp)));
    // Only a signal frame or a switch of context restores sp or the pc from memory.
    (slots[13].is_none() && slots[15].is_none()).then_some(ArmRow { cfa: (base, vsp), saved })
}
