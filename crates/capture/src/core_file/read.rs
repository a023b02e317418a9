//! Reads a core file.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use etmdb_core::{Address, Registers, Signal, ThreadId};
use etmdb_image::auxv::{AT_ENTRY, AT_SYSINFO_EHDR, Auxv};
use etmdb_image::{AddressSpace, Area, Content, CoreContents, Image, Mapping, Module, hex};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader};
use object::{LittleEndian, elf};
use rangemap::RangeSet;

use super::checksums::{Checksums, PIECE};
use super::file_part::FilePart;
use super::layout::{self, Layout, note};
use crate::elf_class::Class;
use crate::fields::{mapped_path, section, until_nul};
use crate::limits::{LimitError, THREADS};
use crate::names::VDSO;
use crate::state::ProcessState;

/// Why a file cannot be used as a core.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum CoreError {
    #[error("it is not a little-endian ELF core file")]
    NotCore,
    #[error("it is not the core of an AArch64 process, nor of a 32-bit Arm one")]
    NotArm { machine: u16 },
    #[error("it is cut short or damaged")]
    DamagedHeaders,
    #[error("its notes overlap, so it is damaged")]
    OverlappingNotes,
    #[error("it holds no thread's registers, so it is cut short or damaged")]
    NoThreads,
    #[error(transparent)]
    Limit(#[from] LimitError),
}

/// A PT_LOAD segment: one mapping of the process.
#[derive(Clone)]
struct Segment {
    range: Range<Address>,
    /// The mapping's bytes: all of them, or only the first.
    bytes: Bytes,
    /// Whether the rest is known to be zero, rather than left out.
    rest_is_zero: bool,
    flags: u32,
    /// The checksums of `bytes`, if a recording has them.
    checksums: Option<Arc<Checksums>>,
}

impl Segment {
    /// Returns bytes from `offset` on: all that there are, or as many as one checksum vouches for.
    fn bytes_from(&self, offset: usize) -> &[u8] {
        match &self.checksums {
            Some(checksums) => checksums.sound_part(self.range.start, &self.bytes, offset),
            None => self.bytes.get(offset..).unwrap_or_default(),
        }
    }
}

/// The registers and memory of a process, as a core file holds them.
#[derive(Clone, Default)]
pub struct Core {
    /// Whether the process is 32-bit Arm or AArch64.
    pub class: Class,
    /// The process ID.
    pub pid: u32,
    /// The name of the process.
    pub name: String,
    /// The threads and their registers. The one that took the signal is first. There is at least one.
    pub threads: Vec<(ThreadId, Registers)>,
    /// The signal that stopped the process.
    pub signal: Option<Signal>,
    /// The bytes of that signal's `siginfo_t`.
    pub signal_info: Option<Vec<u8>>,
    /// The bytes of the auxiliary vector.
    pub auxv: Vec<u8>,
    /// The index of each thread in `threads`.
    thread_indices: HashMap<ThreadId, usize>,
    /// The file and offset of each mapping that has them, by its start.
    files: HashMap<Address, (PathBuf, u64)>,
    /// The mappings, in address order.
    segments: Vec<Segment>,
}

impl Core {
    /// Parses a core. One that is cut short after its notes is usable, and adds a sentence to `notes`.
    pub fn parse(bytes: &Bytes, notes: &mut Vec<String>) -> Result<Self, CoreError> {
        match object::FileKind::parse(&**bytes) {
            Ok(object::FileKind::Elf32) => Self::parse_as::<elf::FileHeader32<LittleEndian>>(bytes, notes),
            _ => Self::parse_as::<elf::FileHeader64<LittleEndian>>(bytes, notes),
        }
    }

    /// Makes a core of a halted machine, with its plain dumps of memory. It is whole once it has a thread.
    pub(crate) fn of_memory<'a>(class: Class, dumps: impl Iterator<Item = &'a Mapping>) -> Self {
        let layers = AddressSpace::new(dumps.filter(|dump| dump.module.is_none()).cloned());
        let segment = |Mapping { range, content, .. }: &Mapping| {
            let Content::Bytes(bytes) = content else { return None };
            let flags = elf::PF_R.0 | elf::PF_W.0;
            Some(Segment { range: range.clone(), bytes: bytes.clone(), rest_is_zero: false, flags, checksums: None })
        };
        Self { class, pid: 1, segments: layers.mappings().iter().filter_map(segment).collect(), ..Self::default() }
    }

    pub(crate) fn add_thread(&mut self, thread: ThreadId, registers: Registers) {
        self.thread_indices.entry(thread).or_insert(self.threads.len());
        self.threads.push((thread, registers));
    }

    /// Returns the core with only some of its threads, chosen by their IDs and pcs, unless that leaves none.
    pub fn with_threads(mut self, mut is_kept: impl FnMut(ThreadId, Address) -> bool) -> Option<Self> {
        let pc = self.layout().pc;
        self.thread_indices.clear();
        for (thread, registers) in std::mem::take(&mut self.threads) {
            if registers.get_u64(pc).is_some_and(|pc| is_kept(thread, Address(pc))) {
                self.add_thread(thread, registers);
            }
        }
        (!self.threads.is_empty()).then_some(self)
    }

    fn parse_as<Elf: FileHeader<Endian = LittleEndian>>(
        bytes: &Bytes,
        notes: &mut Vec<String>,
    ) -> Result<Self, CoreError> {
        let header = Elf::parse(&**bytes).ok();
        let header = header.filter(|header| header.endian().is_ok() && header.e_type(LittleEndian) == elf::ET_CORE);
        let header = header.ok_or(CoreError::NotCore)?;
        let class = if header.is_class_64() { Class::AArch64 } else { Class::Arm };
        let machine = header.e_machine(LittleEndian);
        if machine != class.machine() {
            return Err(CoreError::NotArm { machine: machine.0 });
        }
        let programs = header.program_headers(LittleEndian, &**bytes).map_err(|_| CoreError::DamagedHeaders)?;
        let mut core = Self { class, ..Self::default() };
        let mut lacking = 0_u64;
        let (mut unread, mut has_thread) = (bytes.len(), false);
        for program in programs {
            let (offset, size) = program.file_range(LittleEndian);
            let content = section(bytes, offset, size);
            lacking = lacking.saturating_add(size - content.len() as u64);
            if program.p_type(LittleEndian) == elf::PT_LOAD {
                let (start, flags): (u64, _) = (program.p_vaddr(LittleEndian).into(), program.p_flags(LittleEndian));
                core.segments.push(Segment {
                    range: Address(start)..Address(start.saturating_add(program.p_memsz(LittleEndian).into())),
                    rest_is_zero: flags.0 & layout::PF_ZERO_FILLED != 0 && content.len() as u64 == size,
                    flags: flags.0,
                    bytes: content,
                    checksums: None,
                });
            } else if program.p_type(LittleEndian) == elf::PT_NOTE {
                unread = unread.checked_sub(content.len()).ok_or(CoreError::OverlappingNotes)?;
                let list = NoteIterator::<Elf>::new(LittleEndian, program.p_align(LittleEndian), &content);
                for entry in list.into_iter().flatten().map_while(Result::ok) {
                    if [&b"CORE"[..], b"LINUX"].contains(&entry.name()) {
                        let (kind, count) = (entry.n_type(LittleEndian).0, core.threads.len());
                        core.add_note(kind, entry.desc());
                        // Register notes follow the status of their thread, and are skipped if that is.
                        if kind == note::PRSTATUS {
                            has_thread = core.threads.len() > count;
                        }
                        if has_thread {
                            core.add_registers(kind, entry.desc());
                        }
                        THREADS.check("it", core.threads.len())?;
                    }
                }
            }
        }
        let (first, _) = core.threads.first().ok_or(CoreError::NoThreads)?;
        if core.pid == 0 {
            core.pid = first.0;
        }
        if lacking > 0 {
            notes.push(format!("The core is cut short by {lacking} bytes. That memory cannot be read."));
        }
        core.segments.sort_by_key(|segment| segment.range.start);
        Ok(core)
    }

    /// Makes memory unreadable where it fails these checksums. A small core is checked at once, and any damage is
    /// noted.
    pub(crate) fn check_against(&mut self, mut list: Bytes, notes: &mut Vec<String>) {
        const CHECKED_AT_ONCE: usize = 64 << 20;
        let mut size = 0_usize;
        for segment in &mut self.segments {
            // A list that is too short vouches for nothing more.
            let vouched = list.len().div_ceil(4).saturating_mul(PIECE);
            if vouched < segment.bytes.len() {
                segment.bytes.truncate(vouched);
                segment.rest_is_zero = false;
            }
            segment.checksums = Some(Arc::new(Checksums::take(&mut list, segment.bytes.len())));
            size = size.saturating_add(segment.bytes.len());
        }
        let is_damaged =
            |segment: &Segment| (0..segment.bytes.len()).step_by(PIECE).any(|at| segment.bytes_from(at).is_empty());
        if size <= CHECKED_AT_ONCE && self.segments.iter().any(is_damaged) {
            notes.push("Some of the core's memory is damaged, and cannot be read.".into());
        }
    }

    /// Takes what a note says of the process, or starts a thread. A note that is too short is skipped.
    fn add_note(&mut self, kind: u32, content: &[u8]) -> Option<()> {
        let number = |at: usize| content.get(at..)?.try_get_u32_le().ok();
        let layout = self.layout();
        match kind {
            note::PRSTATUS => {
                let thread = ThreadId(number(layout.pr_pid).filter(|&id| id as i32 > 0)?);
                if self.threads.is_empty() {
                    self.signal = Some(Signal(number(layout::PR_CURSIG)? as i16 as i32)).filter(|signal| signal.0 > 0);
                }
                self.add_thread(thread, Registers::default());
            }
            note::PRPSINFO => {
                self.pid = number(layout.ps_pid).filter(|&id| id as i32 > 0)?;
                self.name = String::from_utf8_lossy(until_nul(content.get(layout.ps_name.clone())?)).into_owned();
            }
            note::SIGINFO if self.signal_info.is_none() => self.signal_info = Some(content.to_vec()),
            note::AUXV => self.auxv = content.to_vec(),
            note::FILE => {
                let (mut rest, size) = (content, self.word_size());
                let (count, page_size) = (rest.try_get_uint_le(size).ok()?, rest.try_get_uint_le(size).ok()?);
                let (entries, names) = rest.split_at_checked(usize::try_from(count).ok()?.checked_mul(3 * size)?)?;
                for (mut entry, name) in entries.chunks_exact(3 * size).zip(names.split(|&byte| byte == 0)) {
                    let [start, _end, page] = [(); 3].map(|()| entry.get_uint_le(size));
                    self.files.insert(Address(start), (mapped_path(name), page.saturating_mul(page_size)));
                }
            }
            _ => {}
        }
        Some(())
    }

    fn add_registers(&mut self, kind: u32, content: &[u8]) -> Option<()> {
        let places = (self.layout().registers)(kind);
        let (_, registers) = self.threads.last_mut()?;
        for (register, place) in places {
            registers.set(register, content.get(place)?.iter().rfold(0, |value, &byte| value << 8 | u128::from(byte)));
        }
        Some(())
    }

    fn layout(&self) -> &'static Layout {
        Layout::of(self.class)
    }

    fn word_size(&self) -> usize {
        self.layout().class.word_size()
    }

    /// Returns a thread's registers, if the core has the thread.
    pub fn registers(&self, thread: ThreadId) -> Option<&Registers> {
        self.threads.get(*self.thread_indices.get(&thread)?).map(|(_, registers)| registers)
    }

    /// Returns a thread's program counter.
    pub fn pc(&self, thread: ThreadId) -> Option<Address> {
        self.registers(thread)?.get_u64(self.layout().pc).map(Address)
    }

    /// Fills the start of `buffer` and returns how many bytes were known. A core leaves out what `code` can supply.
    pub fn read(&self, address: Address, buffer: &mut [u8], code: &AddressSpace) -> usize {
        let mut done = 0;
        while done < buffer.len() {
            // The top byte of a pointer is a tag. Bit 55 says whether the address is the kernel's.
            let at = Address((((address + done as u64).0 << 8) as i64 >> 8) as u64);
            let segment = self.segment(at);
            let room = segment.map_or(u64::MAX, |segment| segment.range.end - at).min((buffer.len() - done) as u64);
            let out = &mut buffer[done..][..room as usize];
            let length = match (self.bytes_at(at), segment) {
                // The core has these bytes, but they are damaged.
                ([], Some(segment)) if at - segment.range.start < segment.bytes.len() as u64 => 0,
                ([], Some(Segment { rest_is_zero: true, .. })) => {
                    out.fill(0);
                    out.len()
                }
                ([], Some(segment)) if segment.flags & elf::PF_W.0 != 0 => 0,
                ([], _) => code.read(at, out),
                (bytes, _) => {
                    let length = bytes.len().min(out.len());
                    out[..length].copy_from_slice(&bytes[..length]);
                    length
                }
            };
            if length == 0 {
                break;
            }
            done += length;
        }
        done
    }

    /// Returns the state of the process, whose last code was `code`.
    ///
    /// A core does not say what was shared, so any file that is not among it may have been.
    pub fn state(&self, code: Arc<AddressSpace>) -> ProcessState {
        let loaded: RangeSet<_> = code.modules().iter().map(Module::range).filter(|range| !range.is_empty()).collect();
        let area = |segment: &Segment| {
            let (file, is_loaded) = (self.files.get(&segment.range.start).cloned(), loaded.overlaps(&segment.range));
            Area {
                range: segment.range.clone(),
                writable: segment.flags & elf::PF_W.0 != 0,
                executable: segment.flags & elf::PF_X.0 != 0,
                shared: file.is_some() && !is_loaded,
                keep: match (segment.bytes.len(), &file) {
                    (0, _) => CoreContents::Nothing,
                    (..=4096, Some((_, 0))) => CoreContents::Headers,
                    _ => CoreContents::All,
                },
                file,
            }
        };
        let (areas, core) = (self.segments.iter().map(area).collect(), self.clone());
        let read = Box::new(move |address, buffer: &mut [u8]| core.read(address, buffer, &code));
        ProcessState {
            threads: self.threads.iter().cloned().collect(),
            areas,
            read,
            log: None,
            changed: None,
            unwritten: Default::default(),
        }
    }

    fn segment(&self, address: Address) -> Option<&Segment> {
        let after = self.segments.partition_point(|segment| segment.range.start <= address);
        self.segments[..after].last().filter(|segment| segment.range.contains(&address))
    }

    /// Returns bytes that the core itself holds from `address` on. More may follow them.
    pub(crate) fn bytes_at(&self, address: Address) -> &[u8] {
        let bytes =
            self.segment(address).and_then(|s| Some(s.bytes_from(usize::try_from(address - s.range.start).ok()?)));
        bytes.unwrap_or_default()
    }

    fn auxv_entry(&self, key: u64) -> Option<Address> {
        Auxv(&self.auxv).entry(key, self.word_size()).map(Address)
    }

    /// Parses up to `size` bytes of the ELF file that is mapped at `address`.
    fn image_at(&self, address: Address, size: usize, name: PathBuf) -> Option<Image> {
        let bytes = self.bytes_at(address).chunks(size).next()?;
        Image::parse(name, self.segment(address)?.bytes.slice_ref(bytes)).ok()
    }

    /// Returns the build ID of the file at `address`. Linux keeps at least the first page of each ELF file.
    fn build_id_at(&self, address: Address) -> Option<Vec<u8>> {
        const LARGEST_PAGE: usize = 64 << 10;
        self.image_at(address, LARGEST_PAGE, PathBuf::new())?.headers.build_id
    }

    /// Returns its mappings in the form of `/proc/PID/maps`.
    pub fn maps(&self) -> String {
        let line = |segment: &Segment| {
            let Range { start, end } = segment.range;
            let flag = |bit: u32, letter| if segment.flags & bit != 0 { letter } else { '-' };
            let (read, write, run) = (flag(elf::PF_R.0, 'r'), flag(elf::PF_W.0, 'w'), flag(elf::PF_X.0, 'x'));
            let (name, offset) = match self.files.get(&start) {
                Some((path, offset)) => (path.to_string_lossy().replace(char::is_control, "?"), *offset),
                None => (if self.auxv_entry(AT_SYSINFO_EHDR) == Some(start) { VDSO } else { "" }.into(), 0),
            };
            format!("{:08x}-{:08x} {read}{write}{run}p {offset:08x} 00:00 0 {name}\n", start.0, end.0)
        };
        self.segments.iter().map(line).collect()
    }

    /// Returns the build ID of each mapped file that has one.
    pub fn build_ids(&self) -> HashMap<PathBuf, Vec<u8>> {
        let starts = self.files.iter().filter(|(_, (_, offset))| *offset == 0);
        starts.filter_map(|(address, (path, _))| Some((path.clone(), self.build_id_at(*address)?))).collect()
    }

    /// Returns the parts of files that it holds from mappings that cannot be written, each with its file.
    pub(crate) fn file_parts(&self) -> impl Iterator<Item = (&Path, FilePart)> {
        let fixed = self.segments.iter().filter(|segment| segment.flags & elf::PF_W.0 == 0);
        fixed.filter_map(|segment| {
            let (path, offset) = self.files.get(&segment.range.start)?;
            let is_whole = segment.bytes.len() as u64 >= segment.range.end - segment.range.start;
            Some((path.as_path(), FilePart { offset: *offset, bytes: segment.bytes.clone(), is_whole }))
        })
    }

    /// Returns the vDSO, from the core's own copy.
    pub fn vdso(&self) -> Option<Module> {
        let address = self.auxv_entry(AT_SYSINFO_EHDR)?;
        let image = self.image_at(address, usize::MAX, VDSO.into())?;
        Some(Module { bias: (address - image.base()).0, image: Arc::new(image) })
    }

    /// Returns, in words, anything that shows that this is not the core of the process whose last code was `code`.
    pub fn contradiction(&self, code: &AddressSpace) -> Option<String> {
        let vdsos = code.mappings().iter().filter(|mapping| match (&mapping.content, &mapping.module) {
            (Content::Missing(name), _) => &**name == VDSO,
            (_, module) => module.as_ref().is_some_and(|module| module.image.path.as_os_str() == VDSO),
        });
        let vdsos: Vec<Address> = vdsos.map(|mapping| mapping.range.start).collect();
        if let Some((own, traced)) = self.auxv_entry(AT_SYSINFO_EHDR).zip(vdsos.first())
            && !vdsos.contains(&own)
        {
            return Some(format!("its vDSO is at {own}, and that of the traced process was at {traced}"));
        }
        let entry = self.auxv_entry(AT_ENTRY)?;
        let Some(mapping) = code.mapping(entry) else {
            return Some(format!("its program starts at {entry}, where the traced process had no code"));
        };
        let program = mapping.module.as_ref()?;
        let own = self.build_id_at(program.range().start);
        let name = program.image.path.display();
        match own {
            Some(id) if !program.image.has_build_id(&id) => {
                Some(format!("its program has build ID {}, which is not that of {name}", hex(&id)))
            }
            _ => None,
        }
    }
}
