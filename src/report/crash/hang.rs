//! What each thread of a process that has not ended is waiting for, and who holds that.

use std::collections::BTreeMap;

use etmdb_capture::system_calls::{is_futex_wait, is_svc, number};
use etmdb_core::aarch64::x;
use etmdb_core::{Address, Registers, ThreadId};
use etmdb_history::Position;
use etmdb_replay::Write;
use etmdb_values::Location;

use super::backtrace::backtrace;
use super::model::{Cause, CauseKind, Role, Wait};
use super::past::Past;
use crate::report::counted;
use crate::report::levels::few_places;

/// Where glibc's mutex has the ID of its owner.
const OWNER_OFFSET: u64 = 8;
/// How many writes to a mutex are looked through for the one that took it.
const MOST_WRITES: usize = 256;

/// A thread's wait, with the write by which the holder took its mutex.
struct Waiter {
    wait: Wait,
    place: Option<(ThreadId, Position)>,
    lock: Option<Write>,
    /// Whether the holder is proven, and the wait has no time-out.
    is_stuck: bool,
}

/// Returns the waits of the threads in the core, unless none is waiting.
pub fn hang(past: &mut Past<'_>) -> Option<Cause> {
    let threads = &past.capture.core.as_ref()?.threads;
    let waiters = Vec::from_iter(threads.iter().filter_map(|(thread, registers)| waiter(past, *thread, registers)));
    let holders = waiters
        .iter()
        .filter(|waiter| waiter.is_stuck)
        .filter_map(|Waiter { wait, .. }| Some((wait.thread, wait.holder?)));
    let holders: BTreeMap<_, _> = holders.collect();
    let is_in_cycle = |&thread: &u32| {
        let chain = std::iter::successors(holders.get(&thread), |holder| holders.get(holder));
        chain.take(holders.len()).any(|&holder| holder == thread)
    };
    let cycle = Vec::from_iter(holders.keys().copied().filter(is_in_cycle).map(|thread| thread.to_string()));
    let mut cause = match &cycle[..] {
        _ if waiters.is_empty() => return None,
        [] => {
            let summary = format!(
                "Of {}, {} waiting.",
                counted(threads.len() as u64, "thread"),
                if waiters.len() == 1 { "1 is".into() } else { format!("{} are", waiters.len()) }
            );
            Cause::new(CauseKind::Hang, false, summary, Vec::new())
        }
        [thread] => Cause::new(
            CauseKind::Deadlock,
            true,
            format!("Thread {thread} waits for a mutex that it holds."),
            Vec::new(),
        ),
        _ => Cause::new(
            CauseKind::Deadlock,
            true,
            format!("Threads {} wait for each other.", cycle.join(", ")),
            Vec::new(),
        ),
    };
    for Waiter { wait, place, lock, .. } in waiters {
        cause.events.extend(place.map(|place| past.event(Role::Waits, place, true)));
        cause.events.extend(lock.map(|write| past.write_event(Role::Locked, &write)));
        cause.waits.push(wait);
    }
    Some(cause)
}

/// Returns the wait of a thread that has these registers in the core, if it is in a system call.
fn waiter(past: &mut Past<'_>, thread: ThreadId, in_core: &Registers) -> Option<Waiter> {
    let (core, code) = (past.capture.core.as_ref()?, past.histories.latest_code(thread));
    let place = past.history(thread).map(|history| (history, history.end() - 1));
    let (svc, registers) = match place {
        Some((history, last)) => (past.cursor().pc(history, last)?, past.registers(thread, last)),
        None => (core.pc(thread).map(|pc| if is_svc(&code, pc) { pc } else { pc - 4 })?, Registers::default()),
    };
    if core.class.architecture().is_aarch32() || !is_svc(&code, svc) {
        return None;
    }
    // A stop takes a thread back to its SVC, with the arguments in place.
    let restarts = core.pc(thread) == Some(svc);
    let register = |n| registers.get_u64(x(n)).or(in_core.get_u64(x(n)).filter(|_| n != 0 || restarts));
    let (call, place) = (register(8)?, place.map(|(_, last)| (thread, last)));
    let mut waiter = Waiter {
        wait: Wait { thread: thread.0, kind: number::name(call), address: None, variable: None, holder: None },
        place,
        lock: None,
        is_stuck: false,
    };
    let Some(address) =
        register(0).map(Address).filter(|_| call == number::FUTEX && register(1).is_some_and(is_futex_wait))
    else {
        return Some(waiter);
    };
    waiter.wait.address = Some(address);
    waiter.wait.variable =
        code.variable(address).map(|(name, offset)| if offset == 0 { name } else { format!("{name}+{offset}") });

    let is_thread = |&id: &u32| core.registers(ThreadId(id)).is_some() || past.histories.get(ThreadId(id)).is_some();
    let joined = register(2).map(|value| value as u32).filter(|&id| id > 2).filter(is_thread);
    let mut word = [0; 4];
    let owner = (core.read(address + OWNER_OFFSET, &mut word, &code) == word.len())
        .then(|| u32::from_le_bytes(word))
        .filter(is_thread);
    let frames = few_places(&backtrace(past, thread, false), |_| true);
    let is_in = |word| {
        frames.iter().filter_map(|place| place.function.as_ref()).take(4).any(|name| name.to_lowercase().contains(word))
    };
    let has_no_timeout = register(3) == Some(0);
    if is_in("mutex") || is_in("lll_lock_wait") {
        waiter.lock = place.and_then(|_| acquisition(past, thread, address, owner));
        let proven = owner.or(waiter.lock.as_ref().filter(|write| write.doubts.is_empty()).map(|write| write.thread.0));
        waiter.wait.kind = "mutex".into();
        waiter.wait.holder = proven;
        waiter.is_stuck = has_no_timeout;
    } else if is_in("cond") {
        waiter.wait.kind = "condition".into();
    } else if joined.is_some() {
        waiter.wait = Wait { kind: "thread".into(), holder: joined, ..waiter.wait };
        waiter.is_stuck = has_no_timeout;
    }
    Some(waiter)
}

/// Returns the last write that changed the word of a mutex from zero, unless it has been unlocked since.
fn acquisition(past: &mut Past<'_>, waiter: ThreadId, address: Address, owner: Option<u32>) -> Option<Write> {
    let is_zero = |bytes: &Option<Vec<u8>>| Some(bytes.as_ref()?.iter().all(|&byte| byte == 0));
    let thread = owner.map(ThreadId).filter(|&owner| past.history(owner).is_some()).unwrap_or(waiter);
    let end = past.history(thread)?.end();
    let mut writes = past.writes((thread, end), Location::At(address), 4).take(MOST_WRITES);
    let write = writes.find(|write| is_zero(&write.old) != Some(false) || is_zero(&write.new) == Some(true))?;
    let takes_lock = is_zero(&write.old)? && !is_zero(&write.new)?;
    (takes_lock && owner.is_none_or(|owner| owner == write.thread.0)).then_some(write)
}
