//! The headers of the AArch64 ELF files that we write.

use bytes::BufMut;

pub const FILE_HEADER_SIZE: usize = 64;
pub const PROGRAM_HEADER_SIZE: usize = 56;

pub struct FileHeader {
    pub kind: u16,
    pub entry: u64,
    /// Offset and count.
    pub program_headers: (u64, u16),
    /// Offset and count. The last one holds the names.
    pub sections: (u64, u16),
}

impl FileHeader {
    pub fn put(&self, out: &mut impl BufMut) {
        out.put_slice(b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0");
        out.put_u16_le(self.kind);
        out.put_u16_le(object::elf::EM_AARCH64.0);
        out.put_u32_le(1);
        [self.entry, self.program_headers.0, self.sections.0].iter().for_each(|&field| out.put_u64_le(field));
        out.put_u32_le(0);
        let sizes = [64, 56, self.program_headers.1, 64, self.sections.1, self.sections.1.saturating_sub(1)];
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
    pub fn put(&self, out: &mut impl BufMut) {
        out.put_u32_le(self.kind);
        out.put_u32_le(self.flags);
        let fields = [self.offset, self.address, 0, self.file_size, self.memory_size, 1];
        fields.iter().for_each(|&field| out.put_u64_le(field));
    }
}
