//! The registers of an ETMv3 or PTM trace unit that decoding depends on.

use crate::isa::P0Options;

/// The register values of an ETMv3 or PTM trace unit, under the specification's names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Config {
    /// The Main Control Register, which holds the options.
    pub etmcr: u32,
    /// The ID Register, which holds the architecture version.
    pub etmidr: u32,
    /// The Configuration Code Extension Register, which describes timestamps, barriers and virtualization.
    pub etmccer: u32,
    /// Whether the core is M-profile. No register says so, but such cores number their exceptions differently.
    pub m_profile: bool,
}

impl Config {
    /// Whether the trace unit is a PTM, by the major architecture version in ETMIDR.
    #[inline]
    pub fn is_ptm(&self) -> bool {
        self.etmidr >> 8 & 0xf == 3
    }

    /// Returns "PTM" or "ETMv3".
    pub fn name(&self) -> &'static str {
        if self.is_ptm() { "PTM" } else { "ETMv3" }
    }

    /// Names a setting that changes the meaning of the instruction trace in a way that we do not follow.
    pub fn unsupported(&self) -> Option<&'static str> {
        // Data values, data addresses, coprocessor transfers and data-only mode.
        const DATA: u32 = 0b111 << 1 | 0b11 << 19;
        match self.etmidr >> 8 & 0xf {
            2 if self.etmcr & DATA != 0 => Some("data trace"),
            2 | 3 => None,
            _ => Some("trace from a unit whose ETMIDR is neither ETMv3's nor PTM's"),
        }
    }

    pub(crate) fn p0_options(&self) -> P0Options {
        let return_stack = self.is_ptm() && self.etmcr & 1 << 29 != 0;
        let data_barriers = self.is_ptm() && self.etmccer & 1 << 24 != 0;
        P0Options { return_stack, data_barriers, ..P0Options::default() }
    }

    fn minor_version(&self) -> u32 {
        self.etmidr >> 4 & 0xf
    }

    #[inline]
    pub(super) fn is_cycle_accurate(&self) -> bool {
        self.etmcr & 1 << 12 != 0
    }

    pub(super) fn context_id_bytes(&self) -> usize {
        [0, 1, 2, 4][(self.etmcr >> 14 & 3) as usize]
    }

    /// Whether exception bytes can follow a compressed branch address.
    pub(super) fn has_alternative_branches(&self) -> bool {
        self.is_ptm() || self.minor_version() >= 4 && self.etmidr & 1 << 20 != 0
    }

    /// Whether I-sync has the AltISA bit.
    pub(super) fn has_alt_isa(&self) -> bool {
        self.is_ptm() || self.minor_version() >= 3
    }

    pub(super) fn has_virtualization(&self) -> bool {
        self.etmccer & 1 << 26 != 0
    }

    pub(super) fn timestamp_bits(&self) -> u32 {
        if self.etmccer & 1 << 29 != 0 { 64 } else { 48 }
    }

    /// Whether timestamps are Gray-coded, as those of PFTv1.0 always are.
    pub(super) fn has_gray_timestamps(&self) -> bool {
        self.etmccer & 1 << 28 == 0
    }
}
