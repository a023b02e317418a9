//! The registers of an ETMv4 or ETE trace unit that decoding depends on.

use crate::isa::P0Options;

/// The register values of an ETMv4 or ETE trace unit, under the specification's names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Config {
    /// The Trace Configuration Register, which holds the options.
    pub trcconfigr: u32,
    /// ID Register 0, which says how commits and transactions are traced.
    pub trcidr0: u32,
    /// ID Register 1, which holds the architecture version.
    pub trcidr1: u32,
    /// ID Register 2, which holds the sizes of addresses, context IDs and VMIDs.
    pub trcidr2: u32,
    /// ID Register 8, which holds the greatest depth of speculation.
    pub trcidr8: u32,
    /// The Device Architecture Register, which tells ETE from ETMv4. It is zero where it is not known.
    pub trcdevarch: u32,
}

impl Config {
    /// TRCCONFIGR.CID: trace CONTEXTIDR_EL1.
    pub const CID: u32 = 1 << 6;
    /// TRCCONFIGR.VMID: trace the virtual context identifier.
    pub const VMID: u32 = 1 << 7;
    /// TRCCONFIGR.RS: leave out return addresses that the return stack predicts.
    pub const RS: u32 = 1 << 12;
    /// TRCCONFIGR.VMIDOPT: the virtual context identifier is CONTEXTIDR_EL2.
    pub const VMIDOPT: u32 = 1 << 15;

    /// Whether the trace unit is ETE.
    #[inline]
    pub fn is_ete(&self) -> bool {
        self.trcdevarch & 0xffff == 0x5a13
    }

    /// Returns "ETE" or "ETMv4".
    pub fn name(&self) -> &'static str {
        if self.is_ete() { "ETE" } else { "ETMv4" }
    }

    /// Names a setting that changes the meaning of the instruction trace in a way that we do not follow.
    pub fn unsupported(&self) -> Option<&'static str> {
        // These fields are RES0 in ETE and in A-profile ETMv4.
        [(0b11 << 16, "data trace"), (0b11 << 1, "loads and stores as P0 elements"), (0b111 << 8, "conditional trace")]
            .into_iter()
            .find_map(|(field, name)| (self.trcconfigr & field != 0).then_some(name))
    }

    pub(crate) fn p0_options(&self) -> P0Options {
        let return_stack = self.trcconfigr & Self::RS != 0;
        let wfxmode = self.trcidr2 >> 31 != 0;
        let transaction_start = self.is_ete();
        P0Options { return_stack, wait: wfxmode, transaction_start, data_barriers: false }
    }

    /// Whether the core is M-profile. By TRCIDR2, only those have both 32-bit addresses and no context ID.
    #[inline]
    pub(super) fn is_m_profile(&self) -> bool {
        self.trcidr2 & 0x3ff == 4
    }

    /// Whether Transaction Start is a P0 element, which is the inverse of TRCIDR0.COMMTRANS.
    pub(super) fn transaction_start_is_p0(&self) -> bool {
        self.trcidr0 & 1 << 30 == 0
    }

    /// Whether Linux's thread ID arrives as the VMID, as it does when the kernel runs at EL2.
    pub(super) fn thread_is_vmid(&self) -> bool {
        self.trcconfigr & (Self::VMID | Self::VMIDOPT) == Self::VMID | Self::VMIDOPT
    }

    pub(super) fn thread_is_context_id(&self) -> bool {
        self.trcconfigr & Self::CID != 0
    }

    /// Whether the trace itself says which thread runs.
    pub fn names_threads(&self) -> bool {
        self.thread_is_vmid() || self.thread_is_context_id()
    }

    /// Whether cycle count packets also commit, which is the inverse of TRCIDR0.COMMOPT.
    pub(super) fn cycle_counts_commit(&self) -> bool {
        self.trcidr0 & 1 << 29 == 0
    }

    /// Returns the size of a context ID, from TRCIDR2.CIDSIZE.
    pub(super) fn context_id_bytes(&self) -> usize {
        if self.trcidr2 >> 5 & 0x1f == 4 { 4 } else { 0 }
    }

    /// Returns the size of a VMID, from TRCIDR2.VMIDSIZE.
    pub(super) fn vmid_bytes(&self) -> usize {
        match self.trcidr2 >> 10 & 0x1f {
            size @ (1 | 2 | 4) => size as usize,
            _ => 0,
        }
    }

    /// Returns how many P0 elements can be uncommitted, from TRCIDR8.MAXSPEC.
    #[inline]
    pub fn max_speculation(&self) -> u32 {
        self.trcidr8
    }
}
