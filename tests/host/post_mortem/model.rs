//! perf.data files built by hand, for what the virtual board cannot record. Their programs are NOPs, so any range is a
//! valid run.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::{Arguments, compile, run};

pub const CONTEXT_IDS: u64 = 0x40;
pub const TRUNCATED: u64 = 1;
pub const OVERWRITE: u64 = 2;
pub const COLLISION: u64 = 8;
pub const RAW: u64 = 0x100;
pub const BARRIER: [u8; 16] = 0x7fff_ffff_7fff_ffff_7fff_ffff_7fff_ffff_u128.to_le_bytes();
/// Where the NOPs of a library are, from its load address.
pub const CODE: u64 = 0x1000;

pub fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn pair(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn padded(text: &str) -> Vec<u8> {
    text.bytes().chain(std::iter::repeat(0)).take((text.len() + 1).next_multiple_of(8)).collect()
}

/// One source's ETMv4 packets.
#[derive(Clone)]
pub struct Trace(pub Vec<u8>);

impl Trace {
    /// Starts a trace with A-sync and Trace Info.
    pub fn new() -> Self {
        Self([&[0; 11][..], &[0x80, 0x01, 0x01, 0x00]].concat())
    }

    pub fn address(mut self, header: u8, address: u64) -> Self {
        self.0.extend([header, (address >> 2) as u8 & 0x7f, (address >> 9) as u8 & 0x7f]);
        self.0.extend(&address.to_le_bytes()[2..]);
        self
    }

    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    /// Adds an address with its context.
    pub fn at(self, thread: Option<u32>, address: u64) -> Self {
        let context = thread.map_or(vec![0x30], |thread| [&[0xb0][..], &thread.to_le_bytes()].concat());
        self.address(0x85, address).bytes(&context)
    }

    pub fn interrupt(self, return_address: u64) -> Self {
        self.bytes(&[0x06, 14 << 1 | 1]).address(0x9d, return_address)
    }

    pub fn time(self, time: u8) -> Self {
        self.bytes(&[0x02, 0x80 | time, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0])
    }

    /// Adds a run in which the thread comes out of the kernel, executes `range`, and is interrupted.
    pub fn runs(self, thread: Option<u32>, range: Range<u64>) -> Self {
        self.bytes(&[0x04]).at(thread, range.start).interrupt(range.end)
    }

    /// Returns the packets in formatter frames, under the trace ID that perf expects of the CPU.
    pub fn framed(&self, cpu: u8) -> Vec<u8> {
        self.framed_as(0x10 + 2 * cpu)
    }

    pub fn framed_as(&self, id: u8) -> Vec<u8> {
        super::perf::frames(id, &self.0)
    }
}

/// A file with one event, whose records carry a thread, a time and a CPU.
pub struct PerfData {
    pub records: Vec<u8>,
    /// The bit fields of the event's attribute.
    pub flags: u64,
    /// Whether the ring is the thread's, rather than the CPU's.
    pub per_thread: bool,
    time: u64,
    heads: [u64; 8],
}

impl PerfData {
    pub const EXCLUDE_KERNEL: u64 = 1 << 5;
    pub const CONTEXT_SWITCH: u64 = 1 << 26;

    /// Starts a file with six ETMv4 tracers like Juno's.
    pub fn new(trcconfigr: u64) -> Self {
        let block = |cpu: u64| {
            [0x4040_4040_4040_4040, cpu, 7, trcconfigr, 0x10 + 2 * cpu, 0x2800_0ea1, 0x4100_f403, 0x488, 0, 0xcc]
        };
        Self::with_tracers(1, &(0..6).map(|cpu| block(cpu).to_vec()).collect::<Vec<_>>())
    }

    pub fn with_tracers(version: u64, blocks: &[Vec<u64>]) -> Self {
        let flags = 1 << 18 | Self::EXCLUDE_KERNEL;
        let mut data = Self { records: Vec::new(), flags, per_thread: false, time: 0, heads: [0; 8] };
        data.record(70, 0, &[words(&[3, version, pair(blocks.len() as u32, 8), 0]), words(&blocks.concat())].concat());
        data
    }

    pub fn record(&mut self, kind: u32, misc: u16, body: &[u8]) {
        self.records.extend(words(&[pair(kind, u32::from(misc) | (body.len() as u32 + 8) << 16)]));
        self.records.extend(body);
    }

    /// Adds a record from the kernel. A thread's process is its number rounded down to a hundred.
    pub fn event(&mut self, kind: u32, misc: u16, (thread, cpu): (u32, u8), body: &[u8]) {
        self.time += 1000;
        let trailer = words(&[pair(thread / 100 * 100, thread), self.time, cpu.into(), 1]);
        self.record(kind, misc, &[body, &trailer].concat());
    }

    pub fn mmap(&mut self, pid: u32, address: u64, protection: u32, path: &str, build_id: &[u8]) {
        let mut id = [&[build_id.len() as u8, 0, 0, 0], build_id].concat();
        id.resize(24, 0);
        let body = [words(&[pair(pid, pid), address, 0x2000, 0]), id, words(&[pair(protection, 2)]), padded(path)];
        self.event(10, if build_id.is_empty() { 2 } else { 0x4002 }, (pid, 0), &body.concat());
    }

    /// Adds a mapping of code from the start of a file, which is known by its device and inode and not by a build ID.
    pub fn mmap_inode(&mut self, pid: u32, range: Range<u64>, path: &str, device: u64, inode: u64) {
        let device = pair(libc::major(device), libc::minor(device));
        let fields = [pair(pid, pid), range.start, range.end - range.start, 0, device, inode, 0, pair(5, 2)];
        self.event(10, 2, (pid, 0), &[words(&fields), padded(path)].concat());
    }

    pub fn kernel_mmap(&mut self, range: Range<u64>, name: &str) {
        let body = [words(&[pair(u32::MAX, 0), range.start, range.end - range.start, range.start]), padded(name)];
        self.event(1, 1, (0, 0), &body.concat());
    }

    pub fn exec(&mut self, pid: u32, name: &str) {
        self.event(3, 0x2000, (pid, 0), &[words(&[pair(pid, pid)]), padded(name)].concat());
    }

    pub fn fork(&mut self, parent: u32, child: u32) {
        self.event(7, 0, (parent, 0), &words(&[pair(child / 100 * 100, parent), pair(child, parent), 0]));
    }

    pub fn start(&mut self, thread: u32, cpu: u8) {
        self.event(12, 0, (thread, cpu), &words(&[pair(thread / 100 * 100, thread)]));
    }

    /// Adds an AUX record alone. Returns the offset of the chunk in its ring.
    pub fn aux(&mut self, thread: u32, cpu: u8, size: usize, flags: u64) -> u64 {
        let head = &mut self.heads[if self.per_thread { 0 } else { usize::from(cpu) }];
        let start = *head;
        *head += size as u64;
        let offset = if flags & OVERWRITE != 0 { *head } else { start };
        self.event(11, 0, (thread, cpu), &words(&[offset, size as u64, flags]));
        start
    }

    pub fn payload(&mut self, thread: u32, cpu: u8, offset: u64, bytes: &[u8]) {
        let (thread, cpu) = if self.per_thread { (thread, u32::MAX) } else { (u32::MAX, cpu.into()) };
        let size = bytes.len().next_multiple_of(8);
        self.record(71, 0, &words(&[size as u64, offset, 0, pair(0, thread), pair(cpu, 0)]));
        self.records.extend(bytes.iter().chain(&[0; 8]).take(size));
    }

    pub fn chunk(&mut self, thread: u32, cpu: u8, bytes: &[u8], flags: u64) {
        let offset = self.aux(thread, cpu, bytes.len(), flags);
        self.payload(thread, cpu, offset, bytes);
    }

    /// Adds a whole time slice of a thread on a CPU.
    pub fn slice(&mut self, thread: u32, cpu: u8, range: Range<u64>) {
        self.start(thread, cpu);
        self.chunk(thread, cpu, &Trace::new().runs(Some(thread), range).framed(cpu), 0);
    }

    pub fn write(&self, path: &Path) {
        let mut attr = words(&[pair(8, 128), 0, 1, 0x1_0087, 0, self.flags]);
        attr.resize(128, 0);
        let header = words(&[104, 144, 112, 144, 256, self.records.len() as u64, 0, 0, 0, 0, 0, 0]);
        fs::write(path, [b"PERFILE2", &header[..], &words(&[1]), &attr, &words(&[104, 8]), &self.records].concat())
            .unwrap();
    }
}

/// A sysroot with two libraries, `/a.so` and `/b.so`. Each has one function, named after it.
pub struct Board(pub TempDir);

impl Board {
    pub fn new() -> Self {
        let board = Self(TempDir::new().unwrap());
        board.build("a", "aa11223344556677", "a.so");
        board.build("b", "bb11223344556677", "b.so");
        board
    }

    pub const A: [u8; 8] = 0xaa11_2233_4455_6677_u64.to_be_bytes();

    pub fn build(&self, function: &str, build_id: &str, name: &str) {
        let source = self.path(&format!("{function}.s"));
        let text = format!(".type {function}, %function\n{function}:\n.rept 512\nnop\n.endr\n.size {function}, 2048\n");
        fs::write(&source, text).unwrap();
        let link = format!("-Wl,--build-id=0x{build_id},--section-start=.text={CODE:#x}");
        compile(&source, &self.path(name), &["-shared", "-nostdlib", &link]);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Returns the history, with a word for each thread, range and gap: `100: 0-8 gap 20-28`. Ranges are in hex from
    /// `origin`.
    pub fn history(&self, data: &PerfData, origin: u64, options: Arguments<'_>) -> (String, String) {
        let (file, root) = (self.path("perf.data"), self.0.path());
        data.write(&file);
        let output =
            run(&[&[&"decode" as _, &"--format=ranges" as _, &file as _, &"--sysroot" as _, &root as _], options]
                .concat());
        assert!(output.status.success(), "{}", output.stderr);
        let offset = |word: &str| u64::from_str_radix(&word[2..], 16).unwrap().wrapping_sub(origin);
        let word = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
            ["thread:", thread, ..] => format!("{thread}:"),
            ["gap:", ..] => "gap".into(),
            [start, end, ..] => format!("{:x}-{:x}", offset(start), offset(end)),
            _ => panic!("{line}"),
        };
        (output.stdout.lines().map(word).collect::<Vec<_>>().join(" "), output.stdout + &output.stderr)
    }
}

/// Where process 100 has the code of `/a.so`, in a file from [`with_library`].
pub const AT: u64 = 0x70_0000 + CODE;

pub fn with_library(mut data: PerfData) -> PerfData {
    data.mmap(100, AT - CODE, 5, "/a.so", &Board::A);
    data.fork(100, 101);
    data
}
