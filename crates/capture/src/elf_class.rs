//! The two kinds of Arm ELF file, and their settings for `object`'s encoder.

use etmdb_core::Architecture;
use object::write::elf::{Encoder, FileHeader, FileHeaderLayout};
use object::{LittleEndian, elf};

/// The class and machine of a little-endian ELF file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Class {
    /// 32-bit Arm.
    Arm,
    /// 64-bit Arm.
    #[default]
    AArch64,
}

impl Class {
    /// Returns the class of an architecture's files.
    pub fn of(architecture: Architecture) -> Self {
        match architecture {
            Architecture::Arm => Self::Arm,
            Architecture::AArch64 { .. } => Self::AArch64,
        }
    }

    /// Returns its architecture, with no optional feature.
    pub fn architecture(self) -> Architecture {
        match self {
            Self::Arm => Architecture::Arm,
            Self::AArch64 => Architecture::BASE_AARCH64,
        }
    }

    pub(crate) fn machine(self) -> elf::Machine {
        match self {
            Self::Arm => elf::EM_ARM,
            Self::AArch64 => elf::EM_AARCH64,
        }
    }

    pub(crate) fn encoder(self) -> Encoder<LittleEndian> {
        Encoder::new(LittleEndian, self == Self::AArch64, self.machine())
    }

    pub(crate) fn word_size(self) -> usize {
        self.encoder().address_size() as usize
    }

    /// Returns the size of a file header that is followed by `segments` program headers.
    pub(crate) fn headers_size(self, segments: usize) -> u64 {
        self.encoder().file_header_size() + segments as u64 * self.encoder().program_header_size()
    }

    /// Returns an encoded file header. `layout` must count fewer than 0xffff segments.
    pub(crate) fn file_header(self, e_type: elf::FileType, e_entry: u64, layout: &FileHeaderLayout) -> Vec<u8> {
        let e_flags = if self == Self::Arm { elf::EF_ARM_EABI_VER5 } else { elf::FileFlags(0) };
        let header = FileHeader { e_type, e_machine: self.machine(), e_entry, e_flags, ..FileHeader::default() };
        let mut bytes = Vec::new();
        self.encoder().file_header(&mut bytes, &header, layout).expect("callers limit the number of segments");
        bytes
    }
}
