//! The instruction sets, and the questions about code that each answers in its own way.

use etmdb_core::Address;
use etmdb_image::AddressSpace;

use super::{Exit, Opcode, P0, P0Options, StackSwitch, a32, a64, t32};

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// The instruction set of AArch64.
    A64,
    /// The fixed-width instruction set of AArch32, once called Arm.
    A32,
    /// The variable-width instruction set of AArch32, once called Thumb.
    T32,
}

impl Isa {
    /// Returns the size of the smallest instruction, which is also that of SVC.
    #[inline]
    pub fn alignment(self) -> u64 {
        if self == Self::T32 { 2 } else { 4 }
    }

    /// Returns the instruction at `address`, if the space has its bytes.
    #[inline]
    pub fn fetch(self, space: &AddressSpace, address: Address) -> Option<Opcode> {
        match self {
            Self::A64 | Self::A32 => space.word(address).map(|bits| Opcode { bits, size: 4 }),
            Self::T32 => t32::fetch(space, address),
        }
    }

    /// Returns the address of the instruction after the one at `address`.
    #[inline]
    pub fn next(self, space: &AddressSpace, address: Address) -> Address {
        match self {
            Self::A64 | Self::A32 => address + 4,
            Self::T32 => t32::next(space, address),
        }
    }

    /// Describes the instruction `opcode` at `address`, if it is one that has an atom.
    #[inline]
    pub fn classify(self, space: &AddressSpace, opcode: Opcode, address: Address, options: P0Options) -> Option<P0> {
        match self {
            Self::A64 => a64::classify(opcode.bits, address, options),
            Self::A32 => a32::classify(opcode.bits, address, options),
            Self::T32 => t32::classify(opcode, address, options)
                .map(|p0| P0 { conditional: p0.conditional || t32::it_before(space, address).is_some(), ..p0 }),
        }
    }

    /// Whether an instruction is a load-exclusive. A stop before its store-exclusive makes that fail.
    pub fn is_load_exclusive(self, opcode: u32) -> bool {
        self.is_exclusive(opcode) && opcode & if self == Self::A64 { 1 << 22 } else { 1 << 20 } != 0
    }

    /// Whether an instruction is a load-exclusive or a store-exclusive, of any size.
    pub fn is_exclusive(self, opcode: u32) -> bool {
        match self {
            Self::A64 => opcode & 0x3f80_0000 == 0x0800_0000,
            Self::A32 => opcode & 0x0f80_0ef0 == 0x0180_0e90,
            Self::T32 => opcode >> 21 == 0xe84 >> 1 || opcode >> 21 == 0xe8c >> 1 && opcode & 0x40 != 0,
        }
    }

    /// Returns each reading of the bytes before `end` as one instruction. T32 can have two.
    fn ending_at(self, space: &AddressSpace, end: Address) -> impl Iterator<Item = (Address, Opcode)> {
        [4, 2].into_iter().filter_map(move |size| {
            Some((end - size, self.fetch(space, end - size).filter(|opcode| opcode.size == size)?))
        })
    }

    /// Returns the call that returns to `address`, and where it is.
    pub fn call_before(self, space: &AddressSpace, address: Address) -> Option<(Address, P0)> {
        self.ending_at(space, address).find_map(|(call, opcode)| {
            let p0 = self.classify(space, opcode, call, P0Options::default())?;
            (p0.exit == Exit::Call).then_some((call, p0))
        })
    }

    /// Whether the branch that ends at `end` goes to the address in the link register.
    pub fn leaves_by_link_register(self, space: &AddressSpace, end: Address) -> bool {
        match self {
            Self::A64 => a64::leaves_by_link_register(space, end),
            Self::A32 => space.word(end - 4) == Some(a32::BX_LR),
            Self::T32 => t32::fetch(space, end - 2).is_some_and(|opcode| opcode.bits == t32::BX_LR),
        }
    }

    /// Whether the indirect jump at `address` may be a return: an LDM, or the BX after a POP with which Armv4T returns.
    pub(crate) fn may_return(self, space: &AddressSpace, opcode: Opcode, address: Address) -> bool {
        match (self, opcode.size) {
            (Self::A64, _) => false,
            (Self::T32, 2) => {
                let pop = 0xbc00 | 1 << (opcode.bits >> 3 & 7);
                let is_pop = |back| self.fetch(space, address - back).is_some_and(|earlier| earlier.bits == pop);
                opcode.bits & !0x38 == 0x4700 && (is_pop(2) || is_pop(4))
            }
            _ => opcode.bits & 0x0e40_0000 == 0x0800_0000 && opcode.bits >> 28 != 0xf,
        }
    }

    /// Looks for a switch of stack in the code that leads up to the indirect branch which ends at `end`.
    pub fn stack_switch_before(self, space: &AddressSpace, end: Address) -> Option<StackSwitch> {
        // `longjmp` restores the floating-point registers in between.
        const REACH: u64 = 64;
        let [moves_to_sp, loads_sp]: [fn(u32) -> bool; 2] = match self {
            Self::A64 => return a64::stack_switch_before(space, end),
            Self::A32 => [a32::moves_to_sp, a32::loads_sp],
            Self::T32 => [t32::moves_to_sp, t32::loads_sp],
        };
        // Epilogues also take sp from a register, but they go on to pop the pc.
        let by_link_register = self.leaves_by_link_register(space, end);
        for address in (2..REACH).map(|back| end - back * self.alignment()) {
            // A wide branch starts two halfwords back.
            let opcode = self.fetch(space, address)?;
            if address + opcode.size >= end {
                continue;
            }
            let p0 = self.classify(space, opcode, address, P0Options::default());
            if loads_sp(opcode.bits) || by_link_register && moves_to_sp(opcode.bits) {
                return Some(StackSwitch::Move);
            } else if p0.is_some_and(|p0| p0.target.is_none() || p0.exit == Exit::Call) {
                break;
            }
        }
        None
    }

    /// Whether this is the start of the two instructions that Linux has a signal handler return to.
    pub fn is_signal_trampoline(self, space: &AddressSpace, address: Address) -> bool {
        let is_one_of = |loads: &[u32], is_svc: fn(u32) -> bool| {
            let second = self.fetch(space, self.next(space, address));
            self.fetch(space, address).is_some_and(|first| loads.contains(&first.bits))
                && second.is_some_and(|second| is_svc(second.bits))
        };
        // In AArch32 they load r7 with the number of `sigreturn` or of `rt_sigreturn`.
        match self {
            Self::A64 => a64::is_signal_trampoline(space, address),
            Self::A32 => is_one_of(&[0xe3a0_7077, 0xe3a0_70ad], |bits| bits >> 24 == 0xef),
            Self::T32 => is_one_of(&[0x2777, 0x27ad, 0xf04f_0777, 0xf04f_07ad], |bits| bits >> 8 == 0xdf),
        }
    }

    /// Whether the SVC that ends at `end` is that of a signal trampoline.
    pub fn ends_signal_trampoline(self, space: &AddressSpace, end: Address) -> bool {
        self.ending_at(space, end - self.alignment()).any(|(start, _)| self.is_signal_trampoline(space, start))
    }
}
