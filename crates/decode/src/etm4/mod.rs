//! ETMv4 instruction trace (Arm IHI 0064), and ETE, which extends it.

mod address;
mod config;
mod excerpt;
mod front_end;
mod packet;
mod parser;
mod speculation;
mod starts;

pub use config::Config;
pub use excerpt::{Excerpt, time_mark};
pub(super) use front_end::FrontEnd;
pub use packet::ASYNC;
pub(super) use parser::Parser;
pub use starts::count_starts;
