//! The table of the buffers that each system call fills.

use syscalls::aarch64::Sysno;

use super::flags::{CLONE_PARENT_SETTID, CLONE_PIDFD};
use super::output::{Count, Output};
use super::requests;

/// The calls that only read memory, or touch none.
#[rustfmt::skip]
const WRITE_NO_MEMORY: &[Sysno] = {
    use Sysno::*;
    &[
        // Files.
        openat, openat2, open_by_handle_at, close, close_range, dup, dup3, lseek, write, writev, pwrite64, pwritev,
        pwritev2, tee, flock, mknodat, mkdirat, unlinkat, symlinkat, linkat, renameat, renameat2, truncate, ftruncate,
        fallocate, faccessat, faccessat2, chdir, fchdir, chroot, fchmod, fchmodat, fchmodat2, fchownat, fchown, sync,
        syncfs, fsync, fdatasync, sync_file_range, utimensat, umask, readahead, fadvise64, memfd_create, memfd_secret,
        setxattr, lsetxattr, fsetxattr, setxattrat, removexattr, lremovexattr, fremovexattr, removexattrat,
        file_setattr, ioprio_set, ioprio_get,
        // Events and timers.
        eventfd2, epoll_create1, epoll_ctl, inotify_init1, inotify_add_watch, inotify_rm_watch, fanotify_init,
        fanotify_mark, signalfd4, timerfd_create, timer_getoverrun, timer_delete, clock_settime, settimeofday,
        // Processes and signals.
        execve, execveat, exit_group, set_tid_address, set_robust_list, unshare, setns, personality, kcmp, kill, tkill,
        tgkill, rt_sigsuspend, rt_sigqueueinfo, rt_tgsigqueueinfo, pidfd_open, pidfd_getfd, pidfd_send_signal,
        process_mrelease, setpgid, getpgid, getsid, setsid, getpid, getppid, gettid, setrlimit,
        // Scheduling.
        sched_setaffinity, sched_yield, sched_setparam, sched_setscheduler, sched_getscheduler, sched_get_priority_max,
        sched_get_priority_min, setpriority, getpriority, membarrier, futex_wait, futex_waitv, futex_wake,
        futex_requeue,
        // Credentials.
        setregid, setgid, setreuid, setuid, setresuid, setresgid, setfsuid, setfsgid, setgroups, getuid, geteuid,
        getgid, getegid, add_key, request_key, landlock_create_ruleset, landlock_add_rule, landlock_restrict_self,
        lsm_set_self_attr,
        // Sockets, queues and semaphores.
        socket, bind, listen, connect, sendto, sendmsg, setsockopt, shutdown, mq_open, mq_unlink, mq_timedsend,
        mq_notify, msgget, msgsnd, semget, semop, semtimedop, shmget,
        // The placing of memory.
        msync, mlock, mlock2, munlock, mlockall, munlockall, mseal, mbind, set_mempolicy, set_mempolicy_home_node,
        migrate_pages, pkey_alloc, pkey_free, userfaultfd,
        // Administration.
        mount, umount2, pivot_root, open_tree, open_tree_attr, move_mount, mount_setattr, fsopen, fsconfig, fsmount,
        fspick, swapon, swapoff, acct, reboot, vhangup, nfsservctl, sethostname, setdomainname, kexec_load,
        kexec_file_load, init_module, finit_module, delete_module,
    ]
};

/// Returns the buffers that a call fills, by its manual page and the kernel's structures.
///
/// Returns `None` if it may write anywhere, or if that depends on an argument that is not known. The calls that map
/// memory or end a thread are not here.
pub fn outputs(number: u64, argument: impl Fn(usize) -> Option<u64>) -> Option<Vec<Output>> {
    use Sysno::*;
    const TIME: u64 = 16;
    const TIMER: u64 = 2 * TIME;
    const TIMEX: u64 = 208;
    const SIGNAL_INFO: u64 = 128;
    const USAGE: u64 = 144;
    const SOCKET_ADDRESS: u64 = 128;
    /// The list of a peer's groups is the longest.
    const SOCKET_OPTION: u64 = 4 << 16;
    const FILE_HANDLE: u64 = 8 + 128;
    const MMSGHDR: u64 = 64;
    let (one, array) = (Output::fixed, Output::array);
    let filled = |pointer, limit, unit| array(pointer, unit, Count::Result(limit));
    let with_length = |pointer, length, limit| vec![array(pointer, 1, Count::Behind { length, limit }), one(length, 4)];
    let word = |index| argument(index).map(|value| value as u32);
    Some(match Sysno::new(usize::try_from(number).ok()?)? {
        // Files.
        read | pread64 | getdents64 | listxattr | llistxattr | flistxattr | lookup_dcookie => vec![filled(1, 2, 1)],
        readv | preadv | preadv2 | vmsplice => vec![array(1, 1, Count::Vector(2))],
        getcwd | getrandom => vec![filled(0, 1, 1)],
        readlinkat | getxattr | lgetxattr | fgetxattr => vec![filled(2, 3, 1)],
        listxattrat => vec![filled(3, 4, 1)],
        file_getattr => vec![array(2, 1, Count::Argument(3))],
        fstat => vec![one(1, 128)],
        fstatat => vec![one(2, 128)],
        statx => vec![one(4, 256)],
        statfs | fstatfs => vec![one(1, 120)],
        statmount => vec![array(1, 1, Count::Argument(2))],
        listmount => vec![filled(1, 2, 8)],
        cachestat => vec![one(2, 40)],
        name_to_handle_at => vec![one(2, FILE_HANDLE), one(3, 8)],
        pipe2 => vec![one(0, 8)],
        sendfile => vec![one(2, 8)],
        splice | copy_file_range => vec![one(1, 8), one(3, 8)],
        fcntl => sized(2, requests::fcntl(word(1)?)?),
        ioctl => sized(2, requests::ioctl(word(1)?)?),

        // Waits.
        epoll_pwait | epoll_pwait2 => vec![filled(1, 2, 16)],
        ppoll => vec![array(0, 8, Count::Argument(1)), one(2, TIME)],
        pselect6 => (1..=3).map(|set| array(set, 8, Count::Bits(0))).chain([one(4, TIME)]).collect(),
        futex => requests::futex(word(1)?)?,
        wait4 => vec![one(1, 4), one(3, USAGE)],
        waitid => vec![one(2, SIGNAL_INFO), one(4, USAGE)],

        // Time.
        nanosleep | clock_gettime | clock_getres | sched_rr_get_interval => vec![one(1, TIME)],
        clock_nanosleep => vec![one(3, TIME)],
        gettimeofday => vec![one(0, TIME), one(1, 8)],
        times => vec![one(0, 32)],
        getitimer | timer_gettime | timerfd_gettime => vec![one(1, TIMER)],
        setitimer => vec![one(2, TIMER)],
        timer_settime | timerfd_settime => vec![one(3, TIMER)],
        timer_create => vec![one(2, 4)],
        adjtimex => vec![one(0, TIMEX)],
        clock_adjtime => vec![one(1, TIMEX)],

        // Signals.
        sigaltstack => vec![one(1, 24)],
        rt_sigaction => vec![one(2, 32)],
        rt_sigprocmask => vec![one(2, 8)],
        rt_sigpending => vec![one(0, 8)],
        rt_sigtimedwait => vec![one(1, SIGNAL_INFO)],

        // The process. With either flag of `clone`, the kernel stores an `int` through the third argument.
        clone if argument(0)? & (CLONE_PARENT_SETTID | CLONE_PIDFD) != 0 => vec![one(2, 4)],
        clone => vec![],
        prctl => requests::prctl(word(0)?)?,
        getrlimit => vec![one(1, 16)],
        prlimit64 => vec![one(3, 16)],
        getrusage => vec![one(1, USAGE)],
        get_robust_list => vec![one(1, 8), one(2, 8)],
        getcpu => vec![one(0, 4), one(1, 4)],
        sched_getaffinity => vec![filled(2, 1, 1)],
        sched_getparam => vec![one(1, 4)],
        sched_getattr => vec![array(1, 1, Count::Argument(2))],
        process_vm_readv => vec![array(1, 1, Count::Vector(2))],
        // These correct the size or the version in a structure that they cannot read.
        sched_setattr => vec![one(1, 4)],
        perf_event_open => vec![one(0, 8)],
        capset => vec![one(0, 4)],

        // Credentials.
        capget => vec![one(0, 4), one(1, 24)],
        getresuid | getresgid => vec![one(0, 4), one(1, 4), one(2, 4)],
        getgroups => vec![filled(1, 0, 4)],
        seccomp => sized(2, requests::seccomp(word(0)?)?),
        lsm_get_self_attr => with_length(1, 2, u32::MAX.into()),
        lsm_list_modules => with_length(0, 1, u32::MAX.into()),

        // The system.
        uname => vec![one(0, 390)],
        sysinfo => vec![one(0, 112)],
        syslog if requests::reads_kernel_log(word(0)?) => vec![filled(1, 2, 1)],
        syslog => vec![],
        mincore => vec![array(2, 1, Count::Pages(1))],
        get_mempolicy => vec![one(0, 4), array(1, 8, Count::Bits(2))],
        move_pages => vec![array(4, 4, Count::Argument(1))],
        io_setup => vec![one(1, 8)],
        io_getevents | io_pgetevents => vec![filled(3, 2, 32)],
        io_uring_setup => vec![one(1, 120)],

        // Sockets.
        socketpair => vec![one(3, 8)],
        accept | accept4 | getsockname | getpeername => with_length(1, 2, SOCKET_ADDRESS),
        getsockopt if requests::is_plain_socket_option(word(1)?, word(2)?) => with_length(3, 4, SOCKET_OPTION),
        recvfrom => [vec![filled(1, 2, 1)], with_length(4, 5, SOCKET_ADDRESS)].concat(),
        recvmsg => vec![array(1, 1, Count::Message)],
        recvmmsg => vec![array(1, 1, Count::Messages(2)), one(4, TIME)],
        sendmmsg => vec![filled(1, 2, MMSGHDR)],

        // Queues and semaphores.
        mq_timedreceive => vec![filled(1, 2, 1), one(3, 4)],
        mq_getsetattr => vec![one(2, 64)],
        msgrcv => vec![Output { header: 8, ..filled(1, 2, 1) }],
        msgctl => sized(2, requests::ipc_control(word(1)?, 120)?),
        shmctl => sized(2, requests::ipc_control(word(1)?, 112)?),
        semctl => sized(3, requests::semaphore_control(word(2)?)?),

        call if WRITE_NO_MEMORY.contains(&call) => vec![],
        _ => return None,
    })
}

/// Returns one buffer of a fixed size, or none if that is zero.
fn sized(pointer: usize, size: u64) -> Vec<Output> {
    if size == 0 { Vec::new() } else { vec![Output::fixed(pointer, size)] }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clone_writes_its_pidfd() {
        let written = outputs(Sysno::clone as u64, |_| Some(CLONE_PIDFD)).unwrap();
        assert_eq!(Vec::from_iter(written.iter().map(|output| (output.pointer, output.header))), [(2, 4)]);
    }

    #[test]
    fn only_these_calls_are_not_in_the_table() {
        let followed =
            "exit rt_sigreturn shmat shmdt brk munmap mremap mmap mprotect madvise pkey_mprotect rseq clone3";
        let compared = "io_destroy io_submit io_cancel ioctl quotactl ptrace restart_syscall prctl getsockopt keyctl \
            remap_file_pages process_vm_writev bpf io_uring_enter io_uring_register process_madvise quotactl_fd \
            map_shadow_stack getxattrat";
        let mut expected = Vec::from_iter(followed.split(' ').chain(compared.split(' ')));
        // Only 32-bit machines have the calls with these numbers.
        let calls = Sysno::iter().filter(|call| !(403..=423).contains(&call.id()));
        let missing = calls.filter(|&call| outputs(call as u64, |_| Some(0)).is_none());
        let mut missing = Vec::from_iter(missing.map(|call| call.name()));
        missing.sort_unstable();
        expected.sort_unstable();
        assert_eq!(missing, expected);
    }
}
