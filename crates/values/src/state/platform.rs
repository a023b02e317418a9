//! What is known of the processor and the kernel that a process ran on.

/// What is known of the core and the kernel.
#[derive(Clone, Copy)]
pub struct Platform {
    /// The bits of a pointer that authentication may change. They are exact if bit 55 is not among them.
    pub signature_bits: u64,
    pub page_size: Option<u64>,
    /// Whether the recorder has listed all the volatile memory, so that no system call can add to it.
    pub knows_volatile_memory: bool,
}
