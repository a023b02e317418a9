//! What the calls write that do many things, by the argument that chooses one.
//!
//! Each function returns `None` for a request that it does not know.

use super::output::{Count, Output};

/// Returns how many bytes an `ioctl` request writes.
///
/// The size that a request's number encodes is not trusted, because the structure may hold pointers.
pub fn ioctl(request: u32) -> Option<u64> {
    const IFREQ: u64 = 40;
    Some(match request {
        // Terminals.
        0x5401 => 36,                   // TCGETS
        0x802c_542a => 44,              // TCGETS2
        0x5405 => 18,                   // TCGETA
        0x5402..=0x5404 => 0,           // TCSETS to TCSETSF
        0x402c_542b..=0x402c_542d => 0, // TCSETS2 to TCSETSF2
        0x5406..=0x540e => 0,           // TCSETA to TIOCSCTTY
        0x540f | 0x5411 | 0x5415 => 4,  // TIOCGPGRP, TIOCOUTQ, TIOCMGET
        0x5419 | 0x5424 | 0x5429 => 4,  // TIOCGSOFTCAR, TIOCGETD, TIOCGSID
        0x5413 => 8,                    // TIOCGWINSZ
        0x5410 | 0x5412 | 0x5414 => 0,  // TIOCSPGRP, TIOCSTI, TIOCSWINSZ
        0x5416..=0x5418 => 0,           // TIOCMBIS to TIOCMSET
        0x541d | 0x5420 | 0x5422 => 0,  // TIOCCONS, TIOCPKT, TIOCNOTTY
        0x5423 | 0x5425 => 0,           // TIOCSETD, TCSBRKP
        0x5427 | 0x5428 => 0,           // TIOCSBRK, TIOCCBRK
        0x8004_5430 | 0x8004_5432 => 4, // TIOCGPTN, TIOCGDEV
        0x4004_5431 | 0x5441 => 0,      // TIOCSPTLCK, TIOCGPTPEER

        // Any file.
        0x541b => 4,                    // FIONREAD
        0x5460 => 8,                    // FIOQSIZE
        0x5421 => 0,                    // FIONBIO
        0x5450..=0x5452 => 0,           // FIONCLEX to FIOASYNC
        0x8008_6601 => 8,               // FS_IOC_GETFLAGS
        0x801c_581f => 28,              // FS_IOC_FSGETXATTR
        0x4008_6602 => 0,               // FS_IOC_SETFLAGS
        0x4004_9409 | 0x4020_940d => 0, // FICLONE, FICLONERANGE

        // Devices.
        0x1268 | 0x8004_5200 => 4, // BLKSSZGET, RNDGETENTCNT
        0x8008_1272 => 8,          // BLKGETSIZE64

        // Sockets.
        0x8901 | 0x8902 => 0,              // FIOSETOWN, SIOCSPGRP
        0x8903..=0x8905 => 4,              // FIOGETOWN to SIOCATMARK
        0x894b => 4,                       // SIOCOUTQNSD
        0x8906 | 0x8907 => 16,             // SIOCGSTAMP_OLD, SIOCGSTAMPNS_OLD
        0x8910 | 0x8913 | 0x8915 => IFREQ, // SIOCGIFNAME, SIOCGIFFLAGS, SIOCGIFADDR
        0x8917 | 0x8919 | 0x891b => IFREQ, // SIOCGIFDSTADDR, SIOCGIFBRDADDR, SIOCGIFNETMASK
        0x891d | 0x8921 | 0x8927 => IFREQ, // SIOCGIFMETRIC, SIOCGIFMTU, SIOCGIFHWADDR
        0x8933 | 0x8942 => IFREQ,          // SIOCGIFINDEX, SIOCGIFTXQLEN
        _ => return None,
    })
}

/// Returns how many bytes an `fcntl` command writes.
pub fn fcntl(command: u32) -> Option<u64> {
    Some(match command {
        5 | 36 => 32,      // F_GETLK, F_OFD_GETLK
        16 | 17 => 8,      // F_GETOWN_EX, F_GETOWNER_UIDS
        1035 => 8,         // F_GET_RW_HINT
        0..=4 => 0,        // F_DUPFD to F_SETFL
        6..=11 => 0,       // F_SETLK to F_GETSIG
        15 | 37 | 38 => 0, // F_SETOWN_EX, F_OFD_SETLK, F_OFD_SETLKW
        1024..=1034 => 0,  // F_SETLEASE to F_GET_SEALS
        1036 => 0,         // F_SET_RW_HINT
        _ => return None,
    })
}

/// Returns the buffers that a `prctl` option fills.
pub fn prctl(option: u32) -> Option<Vec<Output>> {
    const PR_GET_AUXV: u32 = 0x4155_5856;
    let size = match option {
        PR_GET_AUXV => return Some(vec![Output::array(1, 1, Count::Argument(2))]),
        16 => 16,          // PR_GET_NAME
        40 => 8,           // PR_GET_TID_ADDRESS
        2 | 5 | 9 => 4,    // PR_GET_PDEATHSIG, PR_GET_UNALIGN, PR_GET_FPEMU
        11 | 19 => 4,      // PR_GET_FPEXC, PR_GET_ENDIAN
        25 | 37 => 4,      // PR_GET_TSC, PR_GET_CHILD_SUBREAPER
        35 => return None, // PR_SET_MM
        59 => return None, // PR_SET_SYSCALL_USER_DISPATCH
        62 => return None, // PR_SCHED_CORE
        1..=68 => 0,       // The others below this set something, or return it.
        0x5356_4d41 => 0,  // PR_SET_VMA
        0x5961_6d61 => 0,  // PR_SET_PTRACER
        _ => return None,
    };
    Some(if size == 0 { Vec::new() } else { vec![Output::fixed(1, size)] })
}

/// Returns the words that a `futex` operation writes.
pub fn futex(operation: u32) -> Option<Vec<Output>> {
    let (first, second) = (Output::fixed(0, 4), Output::fixed(4, 4));
    Some(match operation & FUTEX_COMMAND {
        0 | 1 | 9 | 10 => vec![],    // FUTEX_WAIT, FUTEX_WAKE, FUTEX_WAIT_BITSET, FUTEX_WAKE_BITSET
        3 | 4 => vec![],             // FUTEX_REQUEUE, FUTEX_CMP_REQUEUE
        6..=8 => vec![first],        // FUTEX_LOCK_PI to FUTEX_TRYLOCK_PI
        13 => vec![first],           // FUTEX_LOCK_PI2
        5 | 11 | 12 => vec![second], // FUTEX_WAKE_OP, FUTEX_WAIT_REQUEUE_PI, FUTEX_CMP_REQUEUE_PI
        _ => return None,
    })
}

/// The bits of a `futex` operation that are not flags.
const FUTEX_COMMAND: u32 = 0x7f;

/// Whether a `futex` operation only waits.
pub fn is_futex_wait(operation: u64) -> bool {
    matches!(operation as u32 & FUTEX_COMMAND, 0 | 9) // FUTEX_WAIT, FUTEX_WAIT_BITSET
}

/// Whether `getsockopt` writes no more of this option than the length in bytes that it gives back.
pub fn is_plain_socket_option(level: u32, name: u32) -> bool {
    const SOL_IP: u32 = 0;
    const SOL_SOCKET: u32 = 1;
    const SOL_TCP: u32 = 6;
    const SOL_UDP: u32 = 17;
    const SOL_IPV6: u32 = 41;
    const SO_GET_FILTER: u32 = 26;
    const TCP_ZEROCOPY_RECEIVE: u32 = 35;
    match level {
        SOL_SOCKET => name != SO_GET_FILTER,
        SOL_TCP => name != TCP_ZEROCOPY_RECEIVE,
        SOL_UDP => true,
        // Multicast filters and the firewall come later.
        SOL_IP | SOL_IPV6 => (1..=40).contains(&name),
        _ => false,
    }
}

/// Returns how many bytes a `seccomp` operation writes.
pub fn seccomp(operation: u32) -> Option<u64> {
    match operation {
        0..=2 => Some(0), // SECCOMP_SET_MODE_STRICT to SECCOMP_GET_ACTION_AVAIL
        3 => Some(6),     // SECCOMP_GET_NOTIF_SIZES
        _ => None,
    }
}

/// Whether a `syslog` action is one of the three that read.
pub fn reads_kernel_log(action: u32) -> bool {
    (2..=4).contains(&action)
}

/// Returns how many bytes a command of System V's writes, if an object's description has `size`.
pub fn ipc_control(command: u32, size: u64) -> Option<u64> {
    // QEMU writes back the description that it is given to set.
    match command {
        0 => Some(0),        // IPC_RMID
        1 | 2 => Some(size), // IPC_SET, IPC_STAT
        _ => None,
    }
}

/// Returns how many bytes a `semctl` command writes.
pub fn semaphore_control(command: u32) -> Option<u64> {
    match command {
        11 | 12 => Some(0), // GETPID, GETVAL
        14..=17 => Some(0), // GETNCNT to SETALL
        _ => ipc_control(command, 88),
    }
}
