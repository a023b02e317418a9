//! The questions that callers ask: registers and memory at a position, watchpoints, the kernel's events, and where a value came from.

mod explanation;
mod invocations;
mod kernel_events;
mod kernel_history;
mod location;
mod order;
pub mod origin;
mod overlap;
mod probe;
mod protection;
mod read;
mod values;
mod watch;
mod windows;

pub use self::explanation::{Explanation, Obstacle};
pub use self::invocations::invocations;
pub use self::kernel_events::{KernelEvent, KernelEventKind};
pub use self::kernel_history::{KernelHistory, WantedEvents};
pub use self::location::Location;
pub use self::order::Order;
pub use self::probe::Probe;
pub use self::values::Values;
pub use self::watch::{SearchProgress, Suspect, Suspects, Watched};
