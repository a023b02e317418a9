//! GDB's habits, and what the server does so that they show nothing false. Each file opens with the habit.

pub mod calls;
pub mod conditions;
pub mod finish;
pub mod hold;
pub mod nameless;
mod old_values;
pub mod past_signals;
pub mod shown_place;
pub mod stack_cache;
pub mod stand_ins;
pub mod thumb_entry;
pub mod watchpoints;
