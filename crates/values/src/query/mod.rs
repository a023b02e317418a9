//! The questions that callers ask: registers and memory at a position, watchpoints, and where a value came from.

mod explanation;
mod location;
pub mod origin;
mod overlap;
mod probe;
mod protection;
mod read;
mod values;
mod watch;
mod windows;

pub use self::explanation::{Explanation, Obstacle};
pub use self::location::Location;
pub use self::probe::Probe;
pub use self::values::Values;
pub use self::watch::{SearchProgress, Suspect, Suspects, Watched};
