//! What recovered values say of the link register.

/// What is known of x30 at one position.
#[derive(Clone, Copy)]
pub enum Link {
    /// Its value is not known, but no recent instruction has written it.
    Untouched,
    /// It has been given a value that is not known, as from a slot that may have been overwritten.
    Lost,
    /// It is known, and these are its [`Self::COMPARED`] bits.
    Holds(u64),
}

impl Link {
    /// The bits that are no part of an authentication code, and that the trace has of any branch's target.
    pub const COMPARED: u64 = 0xf_ffff_fffc;
}
