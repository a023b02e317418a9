//! The headers of the Arm ELF files that we write.

use bytes::BufMut;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Arm,
    AArch64,
}

impl Class {
    pub fn word_size(self) -> usize {
        if self == Self::Arm { 4 } else { 8 }
    }

    pub fn file_header_size(self) -> usize {
        40 + 3 * self.word_size()
    }

    pub fn program_header_size(self) -> usize {
        8 + 6 * self.word_size()
    }

    pub fn put_words(self, out: &mut impl BufMut, words: impl IntoIterator<Item = u64>) {
        words.into_iter().for_each(|word| out.put_uint_le(word, self.word_size()));
    }
}

pub struct FileHeader {
    pub kind: u16,
    pub entry: u64,
    /// Offset and count.
    pub program_headers: (u64, u16),
    /// Offset and count. The last one holds the names.
    pub sections: (u64, u16),
}

impl FileHeader {
    pub fn put(&self, class: Class, out: &mut impl BufMut) {
        const EABI_VERSION_5: u32 = 5 << 24;
        let (number, machine, flags, section_size) = match class {
            Class::Arm => (1, object::elf::EM_ARM, EABI_VERSION_5, 40),
            Class::AArch64 => (2, object::elf::EM_AARCH64, 0, 64),
        };
        out.put_slice(&[0x7f, b'E', b'L', b'F', number, 1, 1]);
        out.put_bytes(0, 9);
        out.put_u16_le(self.kind);
        out.put_u16_le(machine.0);
        out.put_u32_le(1);
        class.put_words(out, [self.entry, self.program_headers.0, self.sections.0]);
        out.put_u32_le(flags);
        let (own_size, program_size) = (class.file_header_size() as u16, class.program_header_size() as u16);
        let (programs, sections) = (self.program_headers.1, self.sections.1);
        let sizes = [own_size, program_size, programs, section_size, sections, sections.saturating_sub(1)];
        sizes.iter().for_each(|&field| out.put_u16_le(field));
    }
}

pub struct ProgramHeader {
    pub kind: u32,
    pub flags: u32,
    pub offset: u64,
    pub address: u64,
    pub file_size: u64,
    pub memory_size: u64,
}

impl ProgramHeader {
    pub fn put(&self, class: Class, out: &mut impl BufMut) {
        out.put_u32_le(self.kind);
        if class == Class::AArch64 {
            out.put_u32_le(self.flags);
        }
        class.put_words(out, [self.offset, self.address, 0, self.file_size, self.memory_size]);
        class.put_words(out, (class == Class::Arm).then_some(self.flags.into()).into_iter().chain([1]));
    }
}
