//! The memory shared with the plugin: a ring of events from it, and a few words of requests to it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};

use etmdb_capture::system_calls::{Count, Needs, Output};
use etmdb_core::{Address, Signal, ThreadId};
use etmdb_decode::isa::Isa;
use memmap2::MmapRaw;
use nix::sys::mman::ProtFlags;
use rustix::thread::futex::{self, Flags};

use crate::kernel_log::{CallEntry, CallReturn};

macro_rules! layout {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: $type = $value;)*
    };
}
include!("plugin/layout.rs");

/// QEMU translates no more instructions than this at a time.
const MAX_BLOCK: u32 = 512;

/// An event from the plugin. `plugin/layout.rs` says what each one means.
#[derive(Debug)]
pub enum PluginEvent {
    Enter(u32),
    Last,
    Thread(ThreadId),
    Translate { number: u32, address: Address, isa: Option<Isa>, count: u32, code: Vec<u16> },
    Helper,
    Access(Access),
    Call(Box<CallEntry>),
    Return(Box<CallReturn>),
    Exiting { is_group: bool },
    Unmap(Range<Address>),
    Protect { range: Range<Address>, protection: ProtFlags },
    Remap { from: Range<Address>, to: Range<Address> },
    Break(Address),
    DontDump(Range<Address>),
    Map { range: Range<Address>, offset: u64, descriptor: u32, executable: bool },
}

/// An access to memory.
#[derive(Debug)]
pub struct Access {
    pub kind: AccessKind,
    pub range: Range<u64>,
}

/// What an [`Access`] does.
#[derive(Clone, Copy, Debug)]
pub enum AccessKind {
    Load,
    Store,
    /// It may write any part of the range, or none.
    PossibleStore,
}

/// The error for a ring that held something that the plugin never writes. It has no size, for the hot loop's sake.
#[derive(Debug)]
pub struct CorruptRing;

/// Which threads may run and which must stop. It may change only while a thread is in the stub.
#[derive(Clone, Copy, Debug, Default)]
pub struct Schedule {
    pub only: Option<ThreadId>,
    pub summoned: Option<ThreadId>,
    pub stepping: Option<ThreadId>,
}

/// A handle on the memory that is shared with the plugin.
#[derive(Clone)]
pub struct SharedMemory(Rc<MmapRaw>);

impl SharedMemory {
    pub fn new(file: &File) -> io::Result<Self> {
        file.set_len(((RING + RING_WORDS) * size_of::<u32>()) as u64)?;
        Ok(Self(Rc::new(MmapRaw::map_raw(file)?)))
    }

    #[allow(unsafe_code)]
    pub fn words(&self) -> &[AtomicU32; RING + RING_WORDS] {
        // SAFETY: the mapping is page-aligned, has this size and lives as long as `self`. Every bit pattern is a valid
        // atomic, and the other process may change atomics at any time.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

/// Our end of the ring, and of the requests to the plugin.
pub struct PluginChannel {
    memory: SharedMemory,
    /// Our own copy of TAIL, which the program could overwrite.
    tail: u32,
}

impl PluginChannel {
    pub fn new(memory: SharedMemory) -> Self {
        Self { memory, tail: 0 }
    }

    pub fn memory(&self) -> SharedMemory {
        self.memory.clone()
    }

    fn words(&self) -> &[AtomicU32; RING + RING_WORDS] {
        self.memory.words()
    }

    fn set(&self, index: usize, value: u32) {
        self.words()[index].store(value, Ordering::SeqCst);
    }

    pub fn set_recording(&self, on: bool) {
        self.set(RECORDING, on.into());
    }

    pub fn set_interrupt(&self, on: bool) {
        self.set(INTERRUPT, on.into());
    }

    pub fn set_pause(&self, on: bool) {
        self.set(PAUSE, on.into());
    }

    pub fn set_catching(&self, on: bool) {
        self.set(CATCHING, on.into());
    }

    pub fn set_stops_before_exit(&self, on: bool) {
        self.set(STOPS_BEFORE_EXIT, on.into());
    }

    /// Returns the address of an SVC that may end the process, if this stop was made for that.
    pub fn take_exit_site(&self) -> Option<Address> {
        let [low, high] = [0, 1].map(|word| self.words()[EXIT_SITE + word].swap(0, Ordering::SeqCst));
        Some(Address(u64::from(high) << 32 | u64::from(low))).filter(|address| address.0 != 0)
    }

    /// Whether the program ignores a signal, or has a handler for it that stays.
    pub fn is_handled(&self, Signal(number): Signal) -> bool {
        let bit = (number - 1) as usize % 64;
        self.words()[HANDLED + bit / 32].load(Ordering::SeqCst) >> (bit % 32) & 1 != 0
    }

    pub fn set_schedule(&self, schedule: Schedule) {
        for (index, thread) in [(ONLY, schedule.only), (SUMMONED, schedule.summoned), (STEPPING, schedule.stepping)] {
            self.set(index, thread.map_or(0, |thread| thread.0));
        }
    }

    /// Makes the thread that is in the stub come back to it before its next instruction.
    pub fn stop_again(&self) {
        self.set(STOP_AGAIN, true.into());
    }

    /// Whether the thread that has the turn has had its share, and another is waiting.
    pub fn is_turn_over(&self) -> bool {
        self.words()[TURN_IS_OVER].load(Ordering::SeqCst) != 0
    }

    /// Whether another program has replaced QEMU.
    pub fn has_executed(&self) -> bool {
        self.words()[EXECUTED].load(Ordering::SeqCst) != 0
    }

    /// Returns the first argument of the system call that this stop has made fail, if it has.
    pub fn take_restart(&self) -> Option<u64> {
        let [wanted, low, high] = [0, 1, 2].map(|word| self.words()[RESTART + word].swap(0, Ordering::SeqCst));
        (wanted != 0).then_some(u64::from(high) << 32 | u64::from(low))
    }

    /// Passes on the events that are in the ring now. Returns how many words they took.
    pub fn drain(
        &mut self,
        mut handle: impl FnMut(PluginEvent) -> Result<(), CorruptRing>,
    ) -> Result<u32, CorruptRing> {
        let length = self.words()[HEAD].load(Ordering::Acquire).wrapping_sub(self.tail);
        if length as usize > RING_WORDS {
            return Err(CorruptRing);
        }
        let mut reader = RingReader { words: self.words(), position: self.tail };
        while reader.position.wrapping_sub(self.tail) < length {
            match reader.word() {
                number @ ..LAST => handle(PluginEvent::Enter(number))?,
                LAST => handle(PluginEvent::Last)?,
                tag => handle(reader.rare_event(tag)?)?,
            }
        }
        self.tail = reader.position;
        self.set(TAIL, self.tail);
        if length != 0 && self.words()[WAITING].load(Ordering::SeqCst) != 0 {
            futex::wake(&self.words()[TAIL], Flags::empty(), 1).ok();
        }
        Ok(length)
    }
}

/// A cursor in the ring.
struct RingReader<'a> {
    words: &'a [AtomicU32; RING + RING_WORDS],
    position: u32,
}

impl RingReader<'_> {
    fn word(&mut self) -> u32 {
        let word = self.words[RING + self.position as usize % RING_WORDS].load(Ordering::Relaxed);
        self.position = self.position.wrapping_add(1);
        word
    }

    fn long(&mut self) -> u64 {
        u64::from(self.word()) | u64::from(self.word()) << 32
    }

    /// Reads an address and a length, and rounds the length up, since the kernel maps and unmaps whole pages.
    fn pages(&mut self) -> Range<Address> {
        let start = Address(self.long());
        start..start + (self.long().wrapping_add(0xfff) & !0xfff)
    }

    /// Reads a CALL. If the plugin is waiting, also tells it what to do at such calls.
    fn call_entry(&mut self) -> CallEntry {
        let (is_waiting, guest_base, number) = (self.word() != 0, self.long(), self.long());
        let arguments = [(); 6].map(|()| self.long());
        if is_waiting {
            for (place, word) in self.words[PLAN..].iter().zip(plan(&Needs::of(number, arguments))) {
                place.store(word, Ordering::Relaxed);
            }
        }
        CallEntry { is_waiting, guest_base, number, arguments }
    }

    fn call_return(&mut self) -> CallReturn {
        let number = self.long();
        let arguments = [(); 6].map(|()| self.long());
        let result = self.long();
        let copy = || {
            let address = Some(self.long()).filter(|&address| address != 0)?;
            let length = LONGEST_COPY.min(self.word() as usize);
            let mut bytes = vec![0; length.next_multiple_of(4)];
            for word in bytes.as_chunks_mut().0 {
                *word = self.word().to_le_bytes();
            }
            bytes.truncate(length);
            Some((address, bytes))
        };
        let copies = std::iter::from_fn(copy).take(MOST_COPIES + 1).collect();
        CallReturn { number, arguments, result, copies, clocks: Default::default(), is_waiting: self.word() != 0 }
    }

    #[cold]
    fn rare_event(&mut self, tag: u32) -> Result<PluginEvent, CorruptRing> {
        Ok(match tag {
            THREAD => PluginEvent::Thread(ThreadId(self.word())),
            TRANSLATE => {
                let number = self.word();
                let address = Address(self.long());
                let isa = match self.word() {
                    ISA_A64 => Some(Isa::A64),
                    ISA_A32 => Some(Isa::A32),
                    ISA_T32 => Some(Isa::T32),
                    ISA_UNSURE => None,
                    _ => return Err(CorruptRing),
                };
                let count @ 1..=MAX_BLOCK = self.word() else { return Err(CorruptRing) };
                let length = self.word().min(2 * count + 1);
                PluginEvent::Translate {
                    number,
                    address,
                    isa,
                    count,
                    code: (0..length).map(|_| self.word() as u16).collect(),
                }
            }
            HELPER => PluginEvent::Helper,
            ACCESS => {
                let kind = match self.word() {
                    ACCESS_LOAD => AccessKind::Load,
                    ACCESS_STORE => AccessKind::Store,
                    ACCESS_POSSIBLE_STORE => AccessKind::PossibleStore,
                    _ => return Err(CorruptRing),
                };
                let start = self.long();
                PluginEvent::Access(Access { kind, range: start..start.saturating_add(self.long()) })
            }
            CALL => PluginEvent::Call(Box::new(self.call_entry())),
            RETURN => PluginEvent::Return(Box::new(self.call_return())),
            EXITING => PluginEvent::Exiting { is_group: self.word() != 0 },
            UNMAP => PluginEvent::Unmap(self.pages()),
            PROTECT => PluginEvent::Protect {
                range: self.pages(),
                protection: ProtFlags::from_bits_truncate(self.word() as i32),
            },
            REMAP => PluginEvent::Remap { from: self.pages(), to: self.pages() },
            BREAK => PluginEvent::Break(Address(self.long())),
            DONT_DUMP => PluginEvent::DontDump(self.pages()),
            MAP => PluginEvent::Map {
                range: self.pages(),
                offset: self.long(),
                descriptor: self.word(),
                executable: self.word() != 0,
            },
            _ => return Err(CorruptRing),
        })
    }
}

/// Returns the words of a PLAN.
fn plan(needs: &Needs) -> Vec<u32> {
    let describe = |&Output { pointer, header, unit, count }: &Output| {
        let (least_size, counted, argument, bits) = match count {
            Count::Zero => (header, COUNT_ARGUMENT, 0, 0),
            Count::Argument(index) => (header, COUNT_ARGUMENT, index, 8 * unit),
            Count::Bits(index) => (header + unit, COUNT_ARGUMENT, index, unit.div_ceil(8)),
            Count::Result(_) => (header, COUNT_RESULT, 0, 8 * unit),
            Count::Behind { length, .. } => (header, COUNT_BEHIND, length, 8 * unit),
            Count::Pages(_) | Count::Vector(_) | Count::Message | Count::Messages(_) => return None,
        };
        Some([pointer as u32, least_size as u32, counted, argument as u32, bits as u32])
    };
    let copies: Vec<_> = needs.buffers.iter().filter_map(describe).take(MOST_COPIES).collect();
    let stops_at_return = needs.stops_at_return || copies.len() < needs.buffers.len();
    let stops = u32::from(needs.stops_at_entry) * STOPS_AT_ENTRY + u32::from(stops_at_return) * STOPS_AT_RETURN;
    [needs.deciding_arguments, stops, copies.len() as u32].into_iter().chain(copies.into_iter().flatten()).collect()
}
