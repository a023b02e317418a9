//! The classes of opcodes that are tried, and the exceptions to what is expected of them.

use self::Kind::{Access, Bulk, Float, Plain, Recent, RecentAccess, Scalable};

/// How the cases of a class are made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    /// The operands are mostly floating-point numbers, and FPCR has any mode.
    Float,
    /// Rn is an address.
    Access,
    /// The cases are as for `Plain`, of an extension that QEMU 7.2 lacks.
    Recent,
    /// The cases are as for `Access`, of an extension that QEMU 7.2 lacks.
    RecentAccess,
    /// The three instructions of a memory copy or set, which QEMU 7.2 lacks.
    Bulk,
    /// An SVE instruction, between others that set its operands and show its results.
    Scalable,
}

/// Fixed bits, their values, the kind, and how many to try.
pub type Class = (u32, u32, Kind, usize);

pub const INTEGER: &[Class] = &[
    (0x1c00_0000, 0x1000_0000, Plain, 4000), // with an immediate
    (0x1e00_0000, 0x0a00_0000, Plain, 3000), // with a shifted or extended register
    (0x1f00_0000, 0x1a00_0000, Plain, 4000),
    (0x1fe0_fc00, 0x1a00_0000, Plain, 400),  // with carry
    (0x7fe0_8000, 0x1ac0_0000, Plain, 2000), // two sources
    (0x7ffe_8000, 0x5ac0_0000, Plain, 1200), // one source
    (0x7f00_0000, 0x1b00_0000, Plain, 1500), // three sources
    (0xffe0_7c10, 0xba00_0400, Plain, 100),  // RMIF
    (0xffff_bc1f, 0x3a00_080d, Plain, 100),  // SETF
    (0xdfe0_fc00, 0x9ac0_0000, Plain, 100),  // SUBP
    (0xffff_fbe0, 0xdac1_43e0, Plain, 100),  // XPAC
    (0x7ff0_0000, 0x11c0_0000, Recent, 200), // CSSC
    (0x7fe0_f000, 0x1ac0_6000, Recent, 200),
    (0x7fff_f800, 0x5ac0_1800, Recent, 100),
    (0x7fff_fc00, 0x5ac0_2000, Recent, 50),
    (0xffff_ff10, 0x5400_0100, Plain, 300),  // B.cond
    (0xffff_ff10, 0x5400_0110, Recent, 100), // BC.cond
    (0x7c07_ff00, 0x3400_0100, Plain, 600),  // CBZ, TBZ
    (0x7fff_ff08, 0x1400_0008, Plain, 50),   // B, BL
    (0xffff_f01f, 0xd503_201f, Plain, 400),  // hints
    (0xffff_ffc0, 0xd503_1000, Recent, 10),  // WFET, WFIT
    (0xffff_ff9f, 0xd500_401f, Plain, 200),  // CFINV, XAFLAG, AXFLAG
    (0xffff_fe1f, 0xd503_401f, Plain, 100),  // MSR to a bit of PSTATE
    (0xffdf_ff00, 0xd51b_4200, Plain, 400),  // NZCV, DIT, SSBS, TCO
    (0xffdf_ffc0, 0xd51b_4400, Float, 400),  // FPCR, FPSR
];

pub const MEMORY: &[Class] = &[
    (0xffff_ff00, 0xd50b_7400, Access, 100), // DC ZVA, GVA, GZVA
    (0xffff_f800, 0xd50b_7800, Access, 200), // cleaning caches
    (0x3f00_0000, 0x0800_0000, Access, 1000),
    (0x3f00_7c00, 0x0800_7c00, Access, 2000), // exclusive, ordered, compare and swap
    (0x3bff_f020, 0x1800_0020, Plain, 100),   // literal
    (0x3a00_0000, 0x2800_0000, Access, 2000), // pairs
    (0x3b00_0000, 0x3800_0000, Access, 9000), // unscaled, indexed, register offset, atomic
    (0x3fff_fc00, 0x38bf_c000, Access, 50),   // LDAPR
    (0xff70_0400, 0xf820_0400, Access, 300),  // LDRAA
    (0xff70_0400, 0xf870_0400, Access, 300),
    (0x3b3f_0000, 0x3900_0000, Access, 1000),      // unsigned offset
    (0x3f20_0c00, 0x1900_0000, Access, 300),       // LDAPUR
    (0xff3c_0000, 0xd920_0000, Access, 400),       // tags
    (0xff20_4c00, 0x1920_0000, RecentAccess, 400), // LSE128
    (0xbe00_0000, 0x0c00_0000, Access, 3000),      // structures
    (0xbe9f_0000, 0x0c00_0000, Access, 2000),
    (0xfb20_0c00, 0x1900_0400, Bulk, 600),
];

pub const SCALAR_FLOAT: &[Class] = &[
    (0x5e00_0000, 0x1e00_0000, Float, 2000),
    (0xff00_0000, 0x1f00_0000, Float, 6000), // fused
    (0xff20_0000, 0x1e20_0000, Float, 3000),
    (0xff20_0c00, 0x1e20_0800, Float, 10_000), // two sources
    (0xff30_7c00, 0x1e20_4000, Float, 8000),   // one source
    (0xff20_fc07, 0x1e20_2000, Float, 600),    // comparisons
    (0xff20_1fe0, 0x1e20_1000, Float, 200),    // immediates
    (0x7f20_fc00, 0x1e20_0000, Float, 8000),   // to and from integers
    (0xffff_fc00, 0x1e7e_0000, Float, 400),    // FJCVTZS
    (0x7f3e_0000, 0x1e02_0000, Float, 1000),   // fixed point
    (0x7f3e_0000, 0x1e18_0000, Float, 1000),
];

pub const VECTOR_FLOAT: &[Class] = &[
    (0x8f20_c400, 0x0e20_c400, Float, 10_000), // three of the same size
    (0x8f60_c400, 0x0e40_0400, Float, 4000),
    (0x8f3e_4c00, 0x0e20_4800, Float, 4000), // two registers
    (0x8f3f_8c00, 0x0e21_8800, Float, 10_000),
    (0x8f7e_8c00, 0x0e78_8800, Float, 6000),
    (0x8f3f_cc00, 0x0e30_c800, Float, 3000), // across lanes
    (0x8f80_e400, 0x0f00_e400, Float, 3000), // fixed point
    (0x8f00_0400, 0x0f00_0000, Float, 8000), // by element
    (0xbf20_c400, 0x2e00_c400, Float, 3000), // complex, BFloat16
    (0xbfff_fc00, 0x0ea1_6800, Float, 400),  // BFCVTN
];

pub const VECTOR_INTEGER: &[Class] = &[
    (0x9e00_0000, 0x0e00_0000, Plain, 10_000),
    (0xde00_0000, 0x5e00_0000, Plain, 5000),
    (0x8f20_0400, 0x0e20_0400, Plain, 10_000), // three of the same size
    (0x8f20_8400, 0x0e00_8400, Plain, 4000),
    (0x8f20_0c00, 0x0e20_0000, Plain, 5000),   // three of different sizes
    (0x8f80_0400, 0x0f00_0400, Plain, 8000),   // shifts
    (0x8f00_0400, 0x0f00_0000, Plain, 5000),   // by element
    (0x8fe0_8400, 0x0e00_0400, Plain, 2000),   // copies
    (0x9ff8_0400, 0x0f00_0400, Plain, 1000),   // immediates
    (0x8f2e_0c00, 0x0e20_0800, Plain, 12_000), // two registers, across lanes
    (0xbf20_8c00, 0x0e00_0800, Plain, 600),    // UZP, TRN, ZIP
    (0xbfe0_8400, 0x2e00_0000, Plain, 200),    // EXT
    (0xbfe0_8c00, 0x0e00_0000, Plain, 300),    // TBL, TBX
    (0xffff_cc00, 0x4e28_4800, Plain, 200),    // AES
    (0xffe0_8c00, 0x5e00_0000, Plain, 200),    // SHA-1, SHA-256
    (0xffff_cc00, 0x5e28_0800, Plain, 100),
    (0xff00_0000, 0xce00_0000, Plain, 600), // SHA-3, SM3
    (0xffe0_b000, 0xce60_8000, Plain, 200), // SHA-512, SM3, SM4
    (0xffff_f800, 0xcec0_8000, Plain, 100),
];

pub const SVE: &[Class] = &[
    (0xff20_f800, 0x0420_e000, Scalable, 200), // CNT, INC, DEC
    (0xffff_f800, 0x04bf_5000, Scalable, 20),  // RDVL
    (0xffa0_f800, 0x0420_5000, Scalable, 40),  // ADDVL, ADDPL
    (0xff3f_fc1c, 0x2518_e000, Scalable, 150), // PTRUE
    (0xff20_e41c, 0x2520_0400, Scalable, 300), // WHILELO, WHILELT
    (0xff3f_fc18, 0x0520_3800, Scalable, 50),  // DUP
    (0xfff0_f018, 0xa400_a000, Scalable, 100), // LD1B
    (0xffe0_f018, 0xa400_4000, Scalable, 100),
    (0xfff0_f018, 0xe400_e000, Scalable, 100), // ST1B
    (0xffe0_f018, 0xe400_4000, Scalable, 100),
    (0xbf20_fc18, 0x0e20_8400, Scalable, 30), // a write to a SIMD register
    (0xffe0_fc18, 0x4e00_1c00, Scalable, 30),
];

/// The rest of SVE, of which nothing may be wrong.
pub const OTHER_SVE: &[Class] =
    &[(0x9e00_0018, 0x0400_0000, Scalable, 3000), (0x9e00_0018, 0x8400_0000, Scalable, 1000)];

/// The opcodes of these classes that may be unmodelled, as fixed bits and their values.
pub const UNMODELLED: &[(u32, u32)] = &[
    (0xffff_f01f, 0xd503_201f), // hints that are not allocated
    (0xffdf_ffe0, 0xd51b_4240), // SVCR
    (0xfff0_fc00, 0x5f10_fc00), // scalar FCVTZS of a half to fixed point
];

/// The opcodes whose results do not all follow from their operands.
pub const OPEN: &[(u32, u32)] = &[
    (0xffff_f01f, 0xd503_201f), // hints that sign
    (0xffff_c000, 0xdac1_0000), // PAC, AUT
    (0xffff_f800, 0xdac1_4000), // XPAC of the kernel's pointers
    (0xffe0_fc00, 0x9ac0_3000), // PACGA
    (0xffe0_fc00, 0x9ac0_1000), // IRG
    (0xbfc0_0000, 0x9180_0000), // ADDG, SUBG
    (0xffe0_0c00, 0xd960_0000), // LDG
    (0x3fc0_0000, 0x0800_0000), // exclusive stores
    (0xffff_ffc0, 0xd51b_4400), // bits of FPCR and FPSR that a core may lack
];
