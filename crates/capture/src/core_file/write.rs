//! Writes the core of a stopped process.

use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;

use bytes::BufMut;
use etmdb_core::{Address, Registers, Signal, ThreadId};
use etmdb_image::{Area, CoreContents};
use object::elf;
use object::write::elf::{FileHeaderLayout, ProgramHeader};

use super::checksums::{PIECE, checksum};
use super::layout::{self, Layout, note};
use crate::elf_class::Class;
use crate::executable::FileRange;

const PAGE: u64 = 4096;

/// Fills the start of a buffer, and returns how many bytes it could read.
pub type ReadMemory<'a> = &'a mut dyn FnMut(Address, &mut [u8]) -> usize;

/// All that goes into a core, except the contents of memory.
#[derive(Clone)]
pub struct CoreSource {
    /// Whether the process is 32-bit Arm or AArch64.
    pub class: Class,
    /// The process ID.
    pub pid: u32,
    /// The name of the process.
    pub name: String,
    /// The threads and their registers. The one that took the signal is first.
    pub threads: Vec<(ThreadId, Registers)>,
    /// The signal that stopped the process.
    pub signal: Option<Signal>,
    /// The bytes of that signal's `siginfo_t`.
    pub signal_info: Option<Vec<u8>>,
    /// The bytes of the auxiliary vector.
    pub auxv: Vec<u8>,
    /// The mappings, and how much to keep of each.
    pub areas: Vec<Area>,
}

impl CoreSource {
    /// Whether a core can hold a thread. It has no way to say that one of the general registers is not known.
    pub fn can_hold(class: Class, registers: &Registers) -> bool {
        (Layout::of(class).registers)(note::PRSTATUS).into_iter().all(|(register, _)| registers.get(register).is_some())
    }

    /// Writes at the current position, a piece of memory at a time, and leaves `out` at the end. Returns the
    /// checksums of the memory.
    pub fn write(&self, out: &mut (impl Write + Seek), read: ReadMemory<'_>) -> io::Result<Vec<u8>> {
        let (base, notes, count) = (out.stream_position()?, self.notes(), self.listed_areas().len() + 1);
        let class = self.layout().class;
        let encoder = class.encoder();
        let places =
            FileHeaderLayout { e_phoff: encoder.file_header_size(), segment_num: count as u32, ..Default::default() };
        let mut head = class.file_header(elf::ET_CORE, 0, &places);
        let (offset, file_size) = (class.headers_size(count), notes.len() as u64);
        let note_segment =
            FileRange { address: 0, offset, size: file_size }.segment(elf::PT_NOTE, elf::ProgramFlags(0));
        encoder.program_header(&mut head, &ProgramHeader { p_memsz: 0, ..note_segment });
        out.seek(SeekFrom::Start(base + offset))?;
        out.write_all(&notes)?;

        let (mut offset, mut buffer) = (offset + file_size, vec![0; 16 * PIECE]);
        let mut checksums = Vec::new();
        for area in self.listed_areas() {
            let memory_size = area.range.end - area.range.start;
            let wanted = match area.keep {
                CoreContents::All => memory_size,
                CoreContents::Headers => PAGE.min(memory_size),
                CoreContents::Zero | CoreContents::Nothing => 0,
            };
            let mut file_size = 0;
            loop {
                let room = (wanted - file_size).min(buffer.len() as u64) as usize;
                let length = read(area.range.start + file_size, &mut buffer[..room]);
                write_sparsely(out, &buffer[..length])?;
                for piece in buffer[..length].chunks(PIECE) {
                    checksums.extend(checksum(area.range.start + file_size, piece));
                    file_size += piece.len() as u64;
                }
                if length < room || file_size == wanted {
                    break;
                }
            }
            let flags = elf::PF_R.0
                | if area.writable { elf::PF_W.0 } else { 0 }
                | if area.executable { elf::PF_X.0 } else { 0 }
                | if area.keep == CoreContents::Zero { layout::PF_ZERO_FILLED } else { 0 };
            let stored = FileRange { address: area.range.start.0, offset, size: file_size };
            let segment = stored.segment(elf::PT_LOAD, elf::ProgramFlags(flags));
            encoder.program_header(&mut head, &ProgramHeader { p_memsz: memory_size, ..segment });
            offset += file_size;
        }
        out.seek(SeekFrom::Start(base))?;
        out.write_all(&head)?;
        out.seek(SeekFrom::Start(base + offset))?;
        Ok(checksums)
    }

    /// Returns the areas that fit in a core. The count of program headers has 16 bits, and its last value is reserved.
    fn listed_areas(&self) -> &[Area] {
        &self.areas[..self.areas.len().min(0xfffd)]
    }

    fn layout(&self) -> &'static Layout {
        Layout::of(self.class)
    }

    fn notes(&self) -> Vec<u8> {
        let (mut notes, layout) = (Vec::new(), self.layout());
        for (index, (thread, registers)) in self.threads.iter().enumerate() {
            let mut status =
                with_registers(layout, note::PRSTATUS, layout.prstatus_size, registers).unwrap_or_default();
            status.resize(layout.prstatus_size, 0);
            let signal = self.signal.map_or(0, |signal| signal.0);
            (&mut status[..]).put_i32_le(signal);
            (&mut status[layout::PR_CURSIG..]).put_i16_le(signal as i16);
            (&mut status[layout.pr_pid..]).put_u32_le(thread.0);
            put_note(&mut notes, "CORE", note::PRSTATUS, &status);
            if index == 0 {
                self.process_notes(&mut notes);
            }
            for &(owner, kind, size) in layout.register_notes {
                if let Some(content) = with_registers(layout, kind, size, registers) {
                    put_note(&mut notes, owner, kind, &content);
                }
            }
        }
        notes
    }

    fn process_notes(&self, notes: &mut Vec<u8>) {
        let layout = self.layout();
        let mut info = vec![0; layout.ps_arguments.end];
        (&mut info[layout.ps_pid..]).put_u32_le(self.pid);
        for field in [&layout.ps_name, &layout.ps_arguments] {
            (&mut info[field.clone()]).put_slice(&self.name.as_bytes()[..self.name.len().min(field.len() - 1)]);
        }
        put_note(notes, "CORE", note::PRPSINFO, &info);
        if let Some(info) = &self.signal_info {
            put_note(notes, "CORE", note::SIGINFO, info);
        }
        put_note(notes, "CORE", note::AUXV, &self.auxv);

        let files = || self.listed_areas().iter().filter_map(|area| Some((&area.range, area.file.as_ref()?)));
        let places = files().flat_map(|(range, (_, offset))| [range.start.0, range.end.0, offset / PAGE]);
        let mut list = Vec::new();
        for word in [files().count() as u64, PAGE].into_iter().chain(places) {
            list.put_uint_le(word, layout.class.word_size());
        }
        list.extend(files().flat_map(|(_, (path, _))| path.as_os_str().as_bytes().iter().chain(&[0])));
        put_note(notes, "CORE", note::FILE, &list);
    }
}

/// Writes bytes at the end of a file, and leaves a hole if they are many and all zero.
fn write_sparsely(out: &mut (impl Write + Seek), bytes: &[u8]) -> io::Result<()> {
    let is_zero = |page: &[u8]| *page == [0; PAGE as usize][..page.len()];
    if bytes.len() < PIECE || !bytes.chunks(PAGE as usize).all(is_zero) {
        return out.write_all(bytes);
    }
    // A seek alone would not make the file longer.
    out.seek(SeekFrom::Current(bytes.len() as i64 - 1))?;
    out.write_all(&[0])
}

/// Returns a note's content, or `None` unless all of its registers are known: a zero would pass for a value.
fn with_registers(layout: &Layout, kind: u32, size: usize, registers: &Registers) -> Option<Vec<u8>> {
    let mut content = vec![0; size];
    for (register, place) in (layout.registers)(kind) {
        content[place.clone()].copy_from_slice(&registers.get(register)?.to_le_bytes()[..place.len()]);
    }
    Some(content)
}

fn put_note(notes: &mut Vec<u8>, owner: &str, kind: u32, content: &[u8]) {
    for field in [owner.len() as u32 + 1, content.len() as u32, kind] {
        notes.put_u32_le(field);
    }
    for part in [&[owner.as_bytes(), &[0]].concat(), content] {
        notes.put_slice(part);
        notes.resize(notes.len().next_multiple_of(4), 0);
    }
}

#[cfg(test)]
mod tests {
    use etmdb_core::aarch64::{FPCR, v, x};

    use super::*;
    use crate::Core;

    fn all_of(value: u32) -> Registers {
        let mut registers = Registers::default();
        for number in 0..=FPCR.0 {
            registers.set(etmdb_core::Register(number), value);
        }
        registers
    }

    #[test]
    fn a_thread_with_an_unknown_register_has_no_place_in_a_core() {
        let mut registers = all_of(1);
        assert!(CoreSource::can_hold(Class::AArch64, &registers));
        registers.forget(x(0));
        assert!(!CoreSource::can_hold(Class::AArch64, &registers));
    }

    #[test]
    fn the_registers_of_a_damaged_thread_go_to_no_other() {
        let threads = vec![(ThreadId(1), all_of(1)), (ThreadId(0), all_of(2))];
        let (name, auxv, areas) = Default::default();
        let source =
            CoreSource { class: Class::AArch64, pid: 1, name, threads, signal: None, signal_info: None, auxv, areas };
        let mut out = io::Cursor::new(Vec::new());
        source.write(&mut out, &mut |_, _| 0).unwrap();
        let core = Core::parse(&out.into_inner().into(), &mut Vec::new()).unwrap();
        assert_eq!(Vec::from_iter(core.threads.iter().map(|(_, registers)| registers.get(v(0)))), [Some(1)]);
    }
}
