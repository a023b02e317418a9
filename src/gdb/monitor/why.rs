//! `record why`, which says why a register or some memory is not known.

use etmdb_core::{Address, Register, ThreadId, aarch64, parse_number};
use etmdb_history::Position;
use etmdb_values::Explanation;
use gdbstub_target::Result;

use crate::gdb::client::Client;
use crate::gdb::error::failure;
use crate::gdb::losses::describe;
use crate::gdb::session::Session;
use crate::gdb::unwinder::GdbView;
use crate::report::Plain;

/// The most bytes that are examined.
const LONGEST: u64 = 1 << 20;

/// Runs `record why`.
pub fn why(session: &mut Session, _: &mut Client, thread: ThreadId, subject: &str) -> Result<String> {
    let view = &mut session.view();
    view.history(thread).map_err(failure)?;
    let Some(position) = view.past(thread) else {
        return Err(failure(
            "This thread is at the end of history. Go back to where a value is unknown, and ask there.",
        ));
    };
    let place = (thread, position);
    let name = subject.strip_prefix('$').unwrap_or(subject);
    if subject.is_empty() {
        return Ok(general_registers(view, place));
    } else if let Some(register) = register_named(name) {
        let histories = view.histories();
        let is_shown = view.registers(thread).is_some_and(|shown| shown.get(register).is_some());
        return Ok(match view.values().explain_register(histories, place, register) {
            Some(explanation) if !is_shown => unknown(view, name, explanation),
            None if !is_shown => unknown(view, name, Explanation::NotFollowed),
            _ => format!("{name} is known here.\n"),
        });
    }
    let (address, length) = subject.split_once(' ').unwrap_or((subject, "8"));
    match (parse_number(address), parse_number(length)) {
        (Some(address), Some(length @ 1..)) => Ok(memory(view, place, Address(address), length.min(LONGEST))),
        _ => Err(failure(format!(
            "'{}' is neither a register nor an address with a length. For expressions, load `etmdb gdb-script`.",
            Plain(subject)
        ))),
    }
}

fn unknown(view: &mut GdbView<'_>, subject: &str, explanation: Explanation) -> String {
    format!("{subject} is unknown here. {}\n", describe(view.histories(), view.cursor(), explanation))
}

/// Explains each of the general registers that is unknown.
fn general_registers(view: &mut GdbView<'_>, place: (ThreadId, Position)) -> String {
    let (histories, shown) = (view.histories(), view.registers(place.0).unwrap_or_default());
    let mut groups: Vec<(Explanation, Vec<String>)> = Vec::new();
    for n in (0..=30).filter(|&n| shown.get(aarch64::x(n)).is_none()) {
        let Some(explanation) = view.values().explain_register(histories, place, aarch64::x(n)) else { continue };
        match groups.iter_mut().find(|(own, _)| *own == explanation) {
            Some((_, names)) => names.push(format!("x{n}")),
            None => groups.push((explanation, vec![format!("x{n}")])),
        }
    }
    if groups.is_empty() {
        return "All the general registers are known here.\n".into();
    }
    let line = |(explanation, names): (_, Vec<String>)| {
        let subject = if names.len() == 1 { names.concat() } else { format!("Each of {}", names.join(", ")) };
        unknown(view, &subject, explanation)
    };
    groups.into_iter().map(line).collect()
}

fn memory(view: &mut GdbView<'_>, place: (ThreadId, Position), address: Address, length: u64) -> String {
    let Some(offset) = view.memory(place, address, length as usize).iter().position(Option::is_none) else {
        return format!("The memory at {address} is known here.\n");
    };
    let (address, histories) = (address + offset as u64, view.histories());
    let location = view.location(place, address);
    match location.and_then(|location| view.values().explain_memory(histories, place, location)) {
        Some(explanation) => unknown(view, &format!("The memory at {address}"), explanation),
        None => format!("{address} is in the artificial stack, beyond the frames whose size is known.\n"),
    }
}

/// Returns the register that holds the one with this name.
fn register_named(name: &str) -> Option<Register> {
    let numbered = || match (name.get(..1)?, name.get(1..)?.parse().ok()?) {
        ("x" | "w", n @ 0..=30) => Some(aarch64::x(n)),
        ("v" | "q" | "d" | "s" | "h" | "b", n @ 0..=31) => Some(aarch64::v(n)),
        _ => None,
    };
    match name {
        "sp" => Some(aarch64::SP),
        "pc" => Some(aarch64::PC),
        "fp" => Some(aarch64::FP),
        "lr" => Some(aarch64::LR),
        "cpsr" => Some(aarch64::CPSR),
        "fpsr" => Some(aarch64::FPSR),
        "fpcr" => Some(aarch64::FPCR),
        "tpidr" => Some(aarch64::TPIDR),
        _ => numbered(),
    }
}
