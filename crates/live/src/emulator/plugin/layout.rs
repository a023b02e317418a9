// What etmdb and the plugin agree on. channel.rs makes constants of these, and build.rs makes C macros.
layout! {
    // The shared memory is an array of 32-bit words. These are indexes, spaced to keep cache lines apart.

    /// How many words the plugin has written to the ring.
    HEAD: usize = 0;
    /// How many of them etmdb has dealt with.
    TAIL: usize = 32;
    /// Nonzero to have ENTER and LAST events.
    RECORDING: usize = 64;
    /// The only thread that may take a turn, or zero for any.
    ONLY: usize = 65;
    /// A thread that is to stop as soon as it can, even if that interrupts a system call.
    SUMMONED: usize = 66;
    /// A thread that is to stop when its system call returns.
    STEPPING: usize = 67;
    /// Nonzero to have any thread stop.
    INTERRUPT: usize = 68;
    /// Nonzero if the stop made a system call fail with EINTR. The next two words are its first argument.
    RESTART: usize = 69;
    /// Nonzero once the program has called execve, unless the call has failed.
    EXECUTED: usize = 72;
    /// Nonzero once the stub is waiting for its first packet.
    CONNECTED: usize = 73;
    /// A userfaultfd for etmdb to take, or -1. It is open while the stub waits for its first packet.
    USERFAULTFD: usize = 94;
    /// Nonzero while the thread that has the turn has had its share, and another is waiting.
    TURN_IS_OVER: usize = 74;
    /// Nonzero to have the thread in the stub come back to it before its next instruction, having taken its signal.
    STOP_AGAIN: usize = 75;
    /// Nonzero to have a thread stop once it runs. Unlike INTERRUPT, this never cuts a system call short.
    PAUSE: usize = 88;
    /// Nonzero to have every thread stop when its system call returns.
    CATCHING: usize = 95;
    /// Nonzero to have a thread stop the first time that it comes near an SVC that may end the process.
    STOPS_BEFORE_EXIT: usize = 89;
    /// Two words: the address of that SVC.
    EXIT_SITE: usize = 90;
    /// Two words: a bit for each signal that the program ignores or has set a handler for, from signal 1 on.
    HANDLED: usize = 92;
    /// How many bytes have been sent to the stub, and how many it has sent. Each is a futex.
    TO_STUB_COUNT: usize = 96;
    FROM_STUB_COUNT: usize = 112;
    /// Nonzero while the plugin sleeps until the ring is empty. It wakes etmdb through FROM_STUB_COUNT, and is woken
    /// through TAIL.
    WAITING: usize = 76;
    /// The answer to a CALL that waits, which says what to do at such calls: a bit for each argument that makes a call
    /// one of those, the STOPS bits, a count, and that many descriptions of buffers to copy at the return. Each of
    /// those has the index of the argument that points to it, its least size, one of the COUNT values, the index of an
    /// argument, and how many bits to add for each that is counted.
    PLAN: usize = 128;
    MOST_COPIES: usize = 4;
    STOPS_AT_ENTRY: u32 = 1;
    STOPS_AT_RETURN: u32 = 2;
    /// What to count: the 32-bit argument, the call's result, or the 32-bit word that the argument points to.
    COUNT_ARGUMENT: u32 = 0;
    COUNT_RESULT: u32 = 1;
    COUNT_BEHIND: u32 = 2;
    /// Nonzero once an instruction has been translated whose accesses QEMU does not report exactly.
    HAS_HIDDEN_ACCESSES: usize = 79;
    /// 1 while there are watchpoints. Each RETURN then waits.
    WATCHING: usize = 80;
    /// The answer to such a RETURN: nonzero to have the thread stop.
    CALL_HAS_HIT: usize = 81;
    /// How many bytes DC ZVA clears.
    ZEROED_BYTES: usize = 82;
    /// How far the search for QEMU's own structure for a CPU has got. Watchpoints need it. A failure
    /// leaves zero.
    CPU_SEARCH: usize = 83;
    SEARCH_WANTED: u32 = 1;
    SEARCH_SUCCEEDED: u32 = 2;
    /// Four words to know it by: the general registers of the thread in the stub that end with the pc.
    CPU_SAMPLE: usize = 84;
    /// Two tables of watched memory, all 64-bit: a count, and the starts and ends of that many ranges, in order.
    WATCHED_LOADS: usize = 1 << 10;
    WATCHED_STORES: usize = 4 << 10;
    MOST_WATCHED: usize = 512;
    /// Two rings with a byte in each word. Each packet waits for an answer, so they never fill.
    TO_STUB: usize = 1 << 13;
    FROM_STUB: usize = 2 << 13;
    LINK_BYTES: usize = 1 << 13;
    RING: usize = 3 << 13;
    RING_WORDS: usize = 1 << 20;

    // Events. A 64-bit operand takes two words, low first. A word below LAST is ENTER: that block has begun.

    /// The block has reached its last instruction.
    LAST: u32 = 0x8000_0000;
    /// The following events are another thread's. Operand: its ID.
    THREAD: u32 = 0x8000_0001;
    /// A new block. Operands: its number, its 64-bit address, one of the ISA values, how many instructions it has, a
    /// count, and that many halfwords of code. There may be one more of those than the instructions take.
    TRANSLATE: u32 = 0x8000_0002;
    /// What was in a range is gone. Operands: 64-bit address and length.
    UNMAP: u32 = 0x8000_0003;
    /// A file is mapped. Operands: 64-bit address, length and offset, its descriptor, and whether it is executable.
    MAP: u32 = 0x8000_0004;
    /// A 32-bit program has called one of the kernel's helpers, which QEMU carries out with no code.
    HELPER: u32 = 0x8000_0005;
    /// A 64-bit program has made a system call. Operands: whether it waits, and then, all 64-bit, the host's address of
    /// the program's address zero, the call's number and six arguments.
    CALL: u32 = 0x8000_0006;
    /// It has returned. Operands, all 64-bit: its number, six arguments and its result. Then, until an address of zero,
    /// copies of memory: a 64-bit address, a length, and that many bytes in words. Last, whether it waits.
    RETURN: u32 = 0x8000_0007;
    /// The thread is about to exit. Operand: whether all the others go with it.
    EXITING: u32 = 0x8000_0008;
    /// A range has been mapped or protected. Operands: 64-bit address and length, and its PROT bits.
    PROTECT: u32 = 0x8000_0009;
    /// A mapping has moved. Operands, all 64-bit: its old address and length, and its new ones.
    REMAP: u32 = 0x8000_000a;
    /// The program has asked for its break or moved it. Operand: the 64-bit break.
    BREAK: u32 = 0x8000_000b;
    /// A range has been marked MADV_DONTDUMP. Operands: 64-bit address and length.
    DONT_DUMP: u32 = 0x8000_000c;
    /// The instruction that is running touches watched memory, and the thread will stop after it. Operands: one of the
    /// ACCESS values, and a 64-bit address and length.
    ACCESS: u32 = 0x8000_000d;
    ACCESS_LOAD: u32 = 0;
    ACCESS_STORE: u32 = 1;
    ACCESS_POSSIBLE_STORE: u32 = 2;
    /// The most bytes that a copy has. For more, the plugin waits while etmdb reads them.
    LONGEST_COPY: usize = 1 << 18;
    /// The address of the kernel's helpers for 32-bit programs.
    HELPER_PAGE: u64 = 0xffff_0000;

    ISA_A64: u32 = 0;
    ISA_A32: u32 = 1;
    ISA_T32: u32 = 2;
    /// The block is A32 or T32. The first time that an address has this first word, the thread stops there.
    ISA_UNSURE: u32 = 3;

    /// The number of a system call that no kernel has. It gives up the turn, and the thread stops on getting it back.
    PARK: u64 = 0x7_e7db;
}
