//! The trace unit: ETMv4 elements to packets, for a core that does not speculate and traces EL0 only.

use etmdb_core::ThreadId;
use etmdb_decode::Place;
use etmdb_decode::etm4::Config;
use etmdb_decode::isa::Isa;

/// The TYPE field of an Exception packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exception {
    Call = 2,
    Trap = 3,
    InstructionDebug = 6,
    InstructionFault = 11,
    DataFault = 12,
    Irq = 14,
}

/// How the trace unit is set up.
#[derive(Clone, Copy, Debug)]
pub struct ModelOptions {
    pub return_stack: bool,
    /// How many bytes there are between synchronization points.
    pub sync_period: usize,
}

impl ModelOptions {
    /// Returns the registers that a decoder needs. The ID registers are those of an ETMv4.0 unit with 64-bit timestamps
    /// and 32-bit context IDs.
    pub fn config(self) -> Config {
        const RES1: u32 = 1;
        const TS: u32 = 1 << 11;
        Config {
            trcconfigr: RES1 | Config::CID | TS | if self.return_stack { Config::RS } else { 0 },
            trcidr0: 0x2800_0ea1,
            trcidr1: 0x4100_f400,
            trcidr2: 0x0000_0488,
            trcidr8: 0,
            trcdevarch: 0,
        }
    }
}

const RETURN_STACK_DEPTH: usize = 15;
/// The most that a format 6 Atom packet holds.
const MAX_ATOMS: u32 = 24;

/// Encodes elements as ETMv4 packets.
pub struct TraceUnit {
    options: ModelOptions,
    /// Packets that have not yet gone to the formatter.
    bytes: Vec<u8>,
    /// The length of `bytes` at which a synchronization point is due.
    sync_at: usize,
    /// Atoms that wait for a packet, the oldest in bit 0. A set bit is E.
    atoms: u32,
    atom_count: u32,
    /// The last three addresses traced, the newest first. Bit 0 is set for T32.
    history: [u64; 3],
    return_stack: Vec<Place>,
    thread: ThreadId,
    /// The last timestamp traced since a Trace Info packet.
    timestamp: Option<u64>,
    /// The system counter.
    pub time: u64,
}

impl TraceUnit {
    pub fn new(options: ModelOptions, time: u64) -> Self {
        Self {
            options,
            bytes: Vec::new(),
            sync_at: 0,
            atoms: 0,
            atom_count: 0,
            history: [0; 3],
            return_stack: Vec::new(),
            thread: ThreadId(0),
            timestamp: None,
            time,
        }
    }

    /// Hands over the finished packets.
    pub fn drain(&mut self, consume: impl FnOnce(&[u8])) {
        consume(&self.bytes);
        self.sync_at = self.sync_at.saturating_sub(self.bytes.len());
        self.bytes.clear();
    }

    /// Makes the next Trace On decodable with no earlier byte.
    pub fn restart(&mut self) {
        self.sync_at = 0;
    }

    /// Traces that `thread` has entered user mode at `address`.
    pub fn trace_on(&mut self, thread: ThreadId, address: Place) {
        let sync = self.sync_is_due();
        if sync {
            self.sync();
        }
        self.bytes.push(0x04);
        self.return_stack.clear();
        let changed = self.thread != thread;
        self.thread = thread;
        self.address_with_context(address, sync || changed);
        self.timestamp();
    }

    /// Traces a direct branch that has gone to `next`. `link` is the return address that it wrote, if any.
    #[inline]
    pub fn direct_branch(&mut self, taken: bool, next: Place, link: Option<Place>) {
        self.atom(taken);
        self.push_return(link);
        if self.sync_is_due() {
            self.periodic_sync(next);
        }
    }

    pub fn indirect_branch(&mut self, target: Place, link: Option<Place>) {
        self.atom(true);
        let sync = self.sync_is_due();
        if link.is_none() && !sync && self.return_stack.last() == Some(&target) {
            self.return_stack.pop();
        } else {
            self.flush_atoms();
            self.address(target);
        }
        self.push_return(link);
        if sync {
            self.periodic_sync(target);
        }
    }

    /// Traces an exception. The instructions before `preferred_return` have run. Nothing more is traced until
    /// [`Self::trace_on`].
    pub fn exception(&mut self, exception: Exception, preferred_return: Place) {
        self.flush_atoms();
        self.bytes.extend([0x06, (exception as u8) << 1 | 1]);
        self.address(preferred_return);
        self.timestamp();
    }

    /// Traces a loss. Nothing more is traced until [`Self::trace_on`].
    pub fn overflow(&mut self) {
        self.flush_atoms();
        self.bytes.extend([0x00, 0x05]);
        self.restart();
    }

    fn sync_is_due(&self) -> bool {
        self.bytes.len() >= self.sync_at
    }

    /// Emits A-sync and Trace Info, after which the decoder knows nothing of what came before.
    fn sync(&mut self) {
        self.sync_at = self.bytes.len() + self.options.sync_period;
        self.bytes.extend([0; 11]);
        self.bytes.extend([0x80, 0x01, 0x01, 0x00]);
        self.history = [0; 3];
        self.return_stack.clear();
        self.timestamp = None;
    }

    #[cold]
    fn periodic_sync(&mut self, next: Place) {
        self.flush_atoms();
        self.sync();
        self.address_with_context(next, true);
        self.timestamp();
    }

    fn push_return(&mut self, link: Option<Place>) {
        if let Some(address) = link
            && self.options.return_stack
        {
            if self.return_stack.len() == RETURN_STACK_DEPTH {
                self.return_stack.remove(0);
            }
            self.return_stack.push(address);
        }
    }

    #[inline]
    fn atom(&mut self, taken: bool) {
        self.atoms |= u32::from(taken) << self.atom_count;
        self.atom_count += 1;
        if self.atom_count == MAX_ATOMS {
            // A packet's worth is kept back, since the next atoms may lengthen it.
            while self.atom_count > MAX_ATOMS - 5 {
                self.atom_packet();
            }
        }
    }

    fn flush_atoms(&mut self) {
        while self.atom_count > 0 {
            self.atom_packet();
        }
    }

    /// Emits as many of the oldest atoms as one packet can hold.
    fn atom_packet(&mut self) {
        let (atoms, available) = (self.atoms, self.atom_count);
        // Format 6 is three or more E, and one more atom of either kind.
        let run = atoms.trailing_ones().min(available - 1);
        let (header, count) = match (available, atoms & 0b11111, atoms & 0b1111) {
            _ if run >= 3 => (0xc0 | (!atoms >> run & 1) << 5 | (run - 3), run + 1),
            (5.., 0b11110, _) => (0xf5, 5),
            (5.., 0b00000, _) => (0xd5, 5),
            (5.., 0b01010, _) => (0xd6, 5),
            (5.., 0b10101, _) => (0xd7, 5),
            (4.., _, 0b1110) => (0xdc, 4),
            (4.., _, 0b0000) => (0xdd, 4),
            (4.., _, 0b1010) => (0xde, 4),
            (4.., _, 0b0101) => (0xdf, 4),
            (3.., ..) => (0xf8 | atoms & 0b111, 3),
            (2, ..) => (0xd8 | atoms, 2),
            _ => (0xf6 | atoms, 1),
        };
        self.bytes.push(header as u8);
        self.atoms >>= count;
        self.atom_count -= count;
    }

    /// Adds `place` to the history. Returns it as it is there, and the bits in which it differs from the last.
    fn remember(&mut self, place: Place) -> (u64, u64) {
        let address = if place.isa == Isa::T32 { place.address.0 | 1 } else { place.address.0 & !3 };
        self.history = [address, self.history[0], self.history[1]];
        (address, address ^ self.history[1])
    }

    /// Emits the shortest Address packet for `place`. The header of each packet for T32 is one more than that for the
    /// other instruction sets.
    fn address(&mut self, place: Place) {
        let history = self.history;
        let (address, changed) = self.remember(place);
        let (thumb, shift) = ((address & 1) as u8, 2 - (address & 1));
        let low = (address >> shift) as u8 & 0x7f;
        match (history.iter().position(|&old| old == address), changed >> shift) {
            (Some(index), _) => self.bytes.push(0x90 | index as u8),
            // A change of instruction set may leave a low bit that a short address does not reach.
            _ if changed & 1 != 0 => self.long_address(0x9a, address, 4),
            (_, ..0x80) => self.bytes.extend([0x95 + thumb, low]),
            (_, ..0x8000) => self.bytes.extend([0x95 + thumb, low | 0x80, (address >> (shift + 7)) as u8]),
            _ if changed >> 32 == 0 => self.long_address(0x9a, address, 4),
            _ => self.long_address(0x9d, address, 8),
        }
    }

    fn long_address(&mut self, header: u8, address: u64, length: usize) {
        self.bytes.extend(match address & 1 {
            0 => [header, (address >> 2) as u8 & 0x7f, (address >> 9) as u8 & 0x7f],
            _ => [header + 1, (address >> 1) as u8 & 0x7f, (address >> 8) as u8],
        });
        self.bytes.extend(&address.to_le_bytes()[2..length]);
    }

    fn address_with_context(&mut self, place: Place, context_id: bool) {
        const NON_SECURE_EL0: u8 = 0x20;
        const AARCH64: u8 = 0x10;
        let (address, _) = self.remember(place);
        let (header, length, state) = if place.isa == Isa::A64 { (0x85, 8, AARCH64) } else { (0x82, 4, 0) };
        self.long_address(header, address, length);
        self.bytes.push(NON_SECURE_EL0 | state | u8::from(context_id) << 7);
        if context_id {
            self.bytes.extend(self.thread.0.to_le_bytes());
        }
    }

    /// Emits a Timestamp packet. Only the low bits that have changed are sent, seven to a byte and eight in the ninth.
    fn timestamp(&mut self) {
        self.time += 1;
        let changed = self.timestamp.map_or(u64::MAX, |old| old ^ self.time);
        self.timestamp = Some(self.time);
        self.bytes.push(0x02);
        for shift in (0..56).step_by(7) {
            let more = changed >> (shift + 7) != 0;
            self.bytes.push((self.time >> shift) as u8 & 0x7f | u8::from(more) << 7);
            if !more {
                return;
            }
        }
        self.bytes.push((self.time >> 56) as u8);
    }
}
