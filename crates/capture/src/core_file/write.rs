//! Writes the core of a stopped process.

use std::io::{
    Seek, SeekFrom, Write, {self},
};
use std::os::unix::ffi::OsStrExt;

use bytes::BufMut;
use etmdb_core::{Address, Registers, Signal, ThreadId};
use etmdb_image::{Area, Keep};
use object::elf;

use super::layout::{
    Layout, note, {self},
};
use crate::elf_writer::{FileHeader, ProgramHeader};

const PAGE: u64 = 4096;

/// Fills the start of a buffer, and returns how many bytes it could read.
pub type ReadMemory<'a> = &'a mut dyn FnMut(Address, &mut [u8]) -> usize;

pub struct CoreSource {
    pub is_32_bit: bool,
    pub pid: u32,
    pub name: String,
    /// The one that took the signal is first.
    pub threads: Vec<(ThreadId, Registers)>,
    pub signal: Option<Signal>,
    pub signal_info: Option<Vec<u8>>,
    pub auxv: Vec<u8>,
    pub areas: Vec<Area>,
}

impl CoreSource {
    /// A core has no way to say that one of a thread's general registers is not known.
    pub fn can_hold(is_32_bit: bool, registers: &Registers) -> bool {
        (Layout::of(is_32_bit).registers)(note::PRSTATUS)
            .into_iter()
            .all(|(register, _)| registers.get(register).is_some())
    }

    /// Writes at the current position, a piece of memory at a time, and leaves `out` at the end.
    pub fn write(&self, out: &mut (impl Write + Seek), read: ReadMemory<'_>) -> io::Result<()> {
        let (base, notes, count) = (out.stream_position()?, self.notes(), self.listed_areas().len() + 1);
        let (mut head, class) = (Vec::new(), self.layout().class);
        let program_headers = (class.file_header_size() as u64, count as u16);
        FileHeader { kind: elf::ET_CORE.0, entry: 0, program_headers, sections: (0, 0) }.put(class, &mut head);
        let offset = (class.file_header_size() + count * class.program_header_size()) as u64;
        let file_size = notes.len() as u64;
        ProgramHeader { kind: elf::PT_NOTE.0, flags: 0, offset, address: 0, file_size, memory_size: 0 }
            .put(class, &mut head);
        out.seek(SeekFrom::Start(base + offset))?;
        out.write_all(&notes)?;

        let (mut offset, mut buffer) = (offset + file_size, vec![0; 1 << 20]);
        for area in self.listed_areas() {
            let memory_size = area.range.end - area.range.start;
            let wanted = match area.keep {
                Keep::All => memory_size,
                Keep::Headers => PAGE.min(memory_size),
                Keep::Zero | Keep::Nothing => 0,
            };
            let mut file_size = 0;
            loop {
                let room = (wanted - file_size).min(buffer.len() as u64) as usize;
                let length = read(area.range.start + file_size, &mut buffer[..room]);
                out.write_all(&buffer[..length])?;
                file_size += length as u64;
                if length < room || file_size == wanted {
                    break;
                }
            }
            let flags = elf::PF_R.0
                | if area.writable { elf::PF_W.0 } else { 0 }
                | if area.executable { elf::PF_X.0 } else { 0 }
                | if area.keep == Keep::Zero { layout::PF_ZERO_FILLED } else { 0 };
            let address = area.range.start.0;
            ProgramHeader { kind: elf::PT_LOAD.0, flags, offset, address, file_size, memory_size }
                .put(class, &mut head);
            offset += file_size;
        }
        out.seek(SeekFrom::Start(base))?;
        out.write_all(&head)?;
        out.seek(SeekFrom::Start(base + offset)).map(drop)
    }

    /// The count of program headers has 16 bits, and its last value is reserved.
    fn listed_areas(&self) -> &[Area] {
        &self.areas[..self.areas.len().min(0xfffd)]
    }

    fn layout(&self) -> &'static Layout {
        Layout::of(self.is_32_bit)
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
        self.signal_info.iter().for_each(|info| put_note(notes, "CORE", note::SIGINFO, info));
        put_note(notes, "CORE", note::AUXV, &self.auxv);

        let files = || self.listed_areas().iter().filter_map(|area| Some((&area.range, area.file.as_ref()?)));
        let places = files().flat_map(|(range, (_, offset))| [range.start.0, range.end.0, offset / PAGE]);
        let mut list = Vec::new();
        layout.class.put_words(&mut list, [files().count() as u64, PAGE].into_iter().chain(places));
        list.extend(files().flat_map(|(_, (path, _))| path.as_os_str().as_bytes().iter().chain(&[0])));
        put_note(notes, "CORE", note::FILE, &list);
    }
}

/// `None` unless every register of the note is known: a zero would pass for a value.
fn with_registers(layout: &Layout, kind: u32, size: usize, registers: &Registers) -> Option<Vec<u8>> {
    let mut content = vec![0; size];
    for (register, place) in (layout.registers)(kind) {
        content[place.clone()].copy_from_slice(&registers.get(register)?.to_le_bytes()[..place.len()]);
    }
    Some(content)
}

fn put_note(notes: &mut Vec<u8>, owner: &str, kind: u32, content: &[u8]) {
    [owner.len() as u32 + 1, content.len() as u32, kind].iter().for_each(|&field| notes.put_u32_le(field));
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
        (0..=FPCR.0).for_each(|number| registers.set(etmdb_core::Register(number), value));
        registers
    }

    #[test]
    fn a_thread_with_an_unknown_register_has_no_place_in_a_core() {
        let mut registers = all_of(1);
        assert!(CoreSource::can_hold(false, &registers));
        registers.forget(x(0));
        assert!(!CoreSource::can_hold(false, &registers));
    }

    #[test]
    fn the_registers_of_a_damaged_thread_go_to_no_other() {
        let threads = vec![(ThreadId(1), all_of(1)), (ThreadId(0), all_of(2))];
        let (name, auxv, areas) = Default::default();
        let source =
            CoreSource { is_32_bit: false, pid: 1, name, threads, signal: None, signal_info: None, auxv, areas };
        let mut out = io::Cursor::new(Vec::new());
        source.write(&mut out, &mut |_, _| 0).unwrap();
        let core = Core::parse(&out.into_inner().into(), &mut Vec::new()).unwrap();
        assert_eq!(Vec::from_iter(core.threads.iter().map(|(_, registers)| registers.get(v(0)))), [Some(1)]);
    }
}
