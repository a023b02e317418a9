//! The program that the checks trace, and the paths that it is known to take.
//!
//! Its A64 and A32 forms match instruction for instruction, so both have the same paths.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;
use etmdb_capture::{Class, executable};
use etmdb_core::Address;
use etmdb_live::{Board, Process};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{SIGUSR1, SigSet};

/// The number of an instruction in [`CODE`].
pub type InstructionIndex = u8;

const NAME: &str = "etmdb-doctor";
/// The address of the first instruction.
const START: u64 = 0x40_1000;

/// Each instruction in A64 and in A32. The comments give the A64, in which x7 and x8 stand for r8 and r7.
const CODE: [(u32, u32); 51] = [
    (0xd65f_03c0, 0xe12f_ff1e), // 0  leaf:       ret
    (0xd280_0c80, 0xe3a0_0064), // 1  short_path: mov x0, #100
    (0x97ff_fffe, 0xebff_fffc), // 2              bl leaf
    (0xf100_0400, 0xe250_0001), // 3              subs x0, x0, #1
    (0x54ff_ffc1, 0x1aff_fffc), // 4              b.ne 2
    (0xd420_0000, 0xe7f0_01f0), // 5              brk #0
    (0xd280_10c8, 0xe3a0_70ae), // 6  signalled:  mov x8, #SYS_rt_sigaction
    (0xd400_0001, 0xef00_0000), // 7              svc #0
    (0xaa05_03e0, 0xe1a0_0005), // 8              mov x0, x5
    (0xd280_0141, 0xe3a0_100a), // 9              mov x1, #SIGUSR1
    (0xd280_1028, 0xe3a0_7025), // 10             mov x8, #SYS_kill
    (0xd400_0001, 0xef00_0000), // 11             svc #0
    (0x17ff_fff5, 0xeaff_fff3), // 12             b short_path
    (0xd503_201f, 0xe320_f000), // 13 handler:    nop
    (0xd65f_03c0, 0xe12f_ff1e), // 14             ret
    (0xd280_1168, 0xe3a0_70ad), // 15 restorer:   mov x8, #SYS_rt_sigreturn
    (0xd400_0001, 0xef00_0000), // 16             svc #0
    (0xaa1e_03ec, 0xe1a0_c00e), // 17 wander:     mov x12, lr
    (0x1b09_7cc6, 0xe006_0996), // 18             mul w6, w6, w9
    (0x1b09_7cc6, 0xe006_0996), // 19             mul w6, w6, w9
    (0x1b09_7cc6, 0xe006_0996), // 20             mul w6, w6, w9
    (0x1b09_7cc6, 0xe006_0996), // 21             mul w6, w6, w9
    (0x97ff_ffea, 0xebff_ffe8), // 22             bl leaf
    (0x7100_00df, 0xe356_0000), // 23             cmp w6, #0
    (0x5400_004a, 0xaa00_0000), // 24             b.ge 26
    (0xd503_201f, 0xe320_f000), // 25             nop
    (0xf100_04a5, 0xe255_5001), // 26             subs x5, x5, #1
    (0x54ff_fee1, 0x1aff_fff5), // 27             b.ne 18
    (0xaa0c_03fe, 0xe1a0_e00c), // 28             mov lr, x12
    (0xd65f_03c0, 0xe12f_ff1e), // 29             ret
    (0x97ff_fff3, 0xebff_fff1), // 30 long_path:  bl wander
    (0xd420_0000, 0xe7f0_01f0), // 31             brk #0
    (0xd280_1b88, 0xe3a0_7078), // 32 threads:    mov x8, #SYS_clone
    (0xd400_0001, 0xef00_0000), // 33             svc #0
    (0xaa00_03e7, 0xe1a0_8000), // 34             mov x7, x0
    (0x8b00_04c6, 0xe086_6080), // 35             add x6, x6, x0, lsl #1
    (0xd280_3205, 0xe3a0_5e19), // 36             mov x5, #400
    (0x97ff_ffec, 0xebff_ffea), // 37             bl wander
    (0xaa0b_03e0, 0xe1a0_000b), // 38             mov x0, x11
    (0xd280_0ca8, 0xe3a0_70a2), // 39             mov x8, #SYS_nanosleep
    (0xd400_0001, 0xef00_0000), // 40             svc #0
    (0xf100_054a, 0xe25a_a001), // 41             subs x10, x10, #1
    (0x54ff_ff41, 0x1aff_fff8), // 42             b.ne 36
    (0xf100_00ff, 0xe358_0000), // 43             cmp x7, #0
    (0x5400_0061, 0x1a00_0001), // 44             b.ne 47
    (0xd280_0ba8, 0xe3a0_7001), // 45             mov x8, #SYS_exit
    (0xd400_0001, 0xef00_0000), // 46             svc #0
    (0xaa04_03e0, 0xe1a0_0004), // 47             mov x0, x4
    (0xd280_0c48, 0xe3a0_70f0), // 48             mov x8, #SYS_futex
    (0xd400_0001, 0xef00_0000), // 49             svc #0
    (0xd420_0000, 0xe7f0_01f0), // 50             brk #0
];

pub const LEAF: InstructionIndex = 0;
pub const SHORT_PATH: InstructionIndex = 1;
pub const SHORT_CALL: InstructionIndex = 2;
pub const SHORT_BRANCH: InstructionIndex = 4;
pub const SHORT_END: InstructionIndex = 5;
/// The entry that signals itself. It takes the arguments of `rt_sigaction`, and its process ID in x5.
pub const SIGNALLED: InstructionIndex = 6;
pub const AFTER_KILL: InstructionIndex = 12;
pub const HANDLER: InstructionIndex = 13;
pub const RESTORER: InstructionIndex = 15;
/// A loop that branches at random. It takes a number of rounds in x5, a seed in x6 and [`MULTIPLIER`] in x9. The
/// multiplications also slow it down, so that its trace is no denser than that of ordinary code.
const WANDER: InstructionIndex = 17;
/// The entry that calls [`WANDER`] once, and takes the same arguments.
pub const LONG_PATH: InstructionIndex = 30;
pub const LONG_END: InstructionIndex = 31;
/// The entry that starts a second thread.
///
/// It takes the arguments of `clone`, a seed and the multiplier, a number of naps in x10 and their length at x11. The
/// parent waits at the end for the word at x4 to differ from x2.
pub const THREADS: InstructionIndex = 32;
pub const AFTER_CLONE: InstructionIndex = 34;
pub const THREADS_END: InstructionIndex = 50;

pub const SEED: u32 = 1;
pub const MULTIPLIER: u32 = 69069;
pub const NAPS: u32 = 20;

pub fn address(line: InstructionIndex) -> Address {
    Address(START + 4 * u64::from(line))
}

/// Returns the line at an address, or one that is in no path if there is none.
pub fn line_at(address: Address) -> InstructionIndex {
    let offset = address.0.wrapping_sub(START);
    if offset.is_multiple_of(4) {
        InstructionIndex::try_from(offset / 4).unwrap_or(InstructionIndex::MAX)
    } else {
        InstructionIndex::MAX
    }
}

/// Returns the program as an ELF file that starts at `entry`.
pub fn file(class: Class, entry: InstructionIndex) -> Vec<u8> {
    let code = CODE.map(|(a64, a32)| if class == Class::Arm { a32 } else { a64 }.to_le_bytes());
    let functions = [
        ("leaf", LEAF),
        ("short_path", SHORT_PATH),
        ("signalled", SIGNALLED),
        ("handler", HANDLER),
        ("restorer", RESTORER),
        ("wander", WANDER),
        ("long_path", LONG_PATH),
        ("threads", THREADS),
    ];
    let functions = functions.map(|(name, line)| (name, address(line)));
    executable(class, address(0), code.as_flattened(), &functions, address(entry))
}

/// Starts the program on this machine, and stops it at `entry`.
pub fn launch(entry: InstructionIndex) -> anyhow::Result<Box<dyn Process>> {
    let bytes = file(if cfg!(target_arch = "arm") { Class::Arm } else { Class::AArch64 }, entry);
    // The program inherits our mask, and could not otherwise take its signal.
    SigSet::from(SIGUSR1).thread_unblock()?;
    let run = |path: &Path| Board::launch(path.as_os_str(), &[], false);
    let from_memory = || {
        let mut file = File::from(memfd_create(NAME, MFdFlags::MFD_CLOEXEC)?);
        file.write_all(&bytes)?;
        run(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref())
    };
    // `vm.memfd_noexec` or a security module may forbid that.
    let from_file = || {
        let mut file = tempfile::Builder::new().prefix(NAME).permissions(Permissions::from_mode(0o700)).tempfile()?;
        file.write_all(&bytes)?;
        run(&file.into_temp_path())
    };
    let board = from_memory().or_else(|error| from_file().map_err(|_| error));
    Ok(Box::new(board.context("the test program will not start, from memory or from $TMPDIR")?))
}

pub fn short_path() -> Vec<InstructionIndex> {
    [&[SHORT_PATH][..], &[2, LEAF, 3, 4].repeat(100)].concat()
}

pub fn signalled_path() -> Vec<InstructionIndex> {
    (SIGNALLED..AFTER_KILL).chain(HANDLER..WANDER).chain([AFTER_KILL]).chain(short_path()).collect()
}

pub fn long_path(rounds: u32) -> Vec<InstructionIndex> {
    let mut path = vec![LONG_PATH];
    wander(&mut path, rounds, SEED);
    path
}

/// Returns the path of the thread to which `clone` returns `result`.
pub fn thread_path(result: u32) -> Vec<InstructionIndex> {
    let is_child = result == 0;
    let mut path = Vec::from_iter(if is_child { AFTER_CLONE } else { THREADS }..36);
    let mut state = SEED + 2 * result;
    for _ in 0..NAPS {
        path.extend([36, 37]);
        state = wander(&mut path, 400, state);
        path.extend(38..=42);
    }
    path.extend([43, 44]);
    path.extend(if is_child { 45..47 } else { 47..THREADS_END });
    path
}

/// Adds a call of [`WANDER`] to a path, and returns the next seed.
fn wander(path: &mut Vec<InstructionIndex>, rounds: u32, mut state: u32) -> u32 {
    let multiplier = MULTIPLIER.wrapping_pow(4);
    path.push(WANDER);
    for _ in 0..rounds {
        state = state.wrapping_mul(multiplier);
        if state.cast_signed() < 0 {
            path.extend_from_slice(&[18, 19, 20, 21, 22, LEAF, 23, 24, 25, 26, 27]);
        } else {
            path.extend_from_slice(&[18, 19, 20, 21, 22, LEAF, 23, 24, 26, 27]);
        }
    }
    path.extend([28, 29]);
    state
}
