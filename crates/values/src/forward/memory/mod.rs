//! The memory of a replay.
//!
//! [`Contents`] is a cheap copy of all of it. A [`Memory`] works on its own copies of the pages in use, and gives the
//! changed ones back when it is asked for its contents. [`Guards`] are the addresses at which an access needs care.
//! A memory can keep an [`AccessLog`], and gathers `hindsight` of what it does not know.

mod access_log;
mod contents;
mod guards;
mod hindsight;
mod page;
mod spills;
mod tlb;
mod working;

pub use self::access_log::{Access, AccessLog, Footprint, MOST_VALUES, Outcome, Picks, Stores};
pub use self::contents::{Contents, Source};
pub use self::guards::{Finding, GapFinding, PendingOutputs, WatchedRange};
pub use self::hindsight::{Foresight, Hindsight};
pub use self::page::{Byte, PAGE, page_range};
pub use self::tlb::{Tlb, TlbEntry};
pub use self::working::Memory;
pub use crate::algebra::UNTAGGED;
