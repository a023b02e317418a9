//! What etmdb's backtraces must be, and the few places where they may fall short of that.

use std::collections::BTreeMap;

use super::Script;
use super::points::{Backtrace, Frame};

/// The address that etmdb gives a 32-bit caller which it does not know.
const UNKNOWN_CALLER: u64 = 0xaff_f000;
/// The addresses that etmdb gives a signal's trampoline which never ran, in 64-bit and in 32-bit code.
const UNKNOWN_TRAMPOLINES: [u64; 2] = [0xa_ffff_fff0, 0xaff_fff0];

/// A place where etmdb's backtrace is not the whole of the true one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Shortfall {
    /// Between switches of coroutines, the trace shows only the frames that later return. The outermost one is lost.
    Coroutine,
    /// The unwind table of longjmp describes the jump buffer, and in 32-bit code there is none. The backtrace ends
    /// there.
    Longjmp,
    /// No table describes the header of the PLT. The backtrace ends at the caller.
    PltHeader,
    /// etmdb cannot follow some 32-bit assembly that has no table, such as memcpy. It says that the caller is unknown.
    Assembly,
    /// A case of an A32 jump table that GCC 14 enters by `add pc, pc, rN`. With no DWARF, the backtrace ends there.
    JumpTable,
    /// Nothing has called the code that a coroutine returns to, so its second frame is false. In 32-bit code that is an
    /// unknown caller. In 64-bit code it is the start of that same code, which is still in lr, as in a live GDB.
    CoroutineExit,
}

impl Shortfall {
    /// Returns the most points that one build may have in this place. The number varies with the compiler and the C
    /// library.
    fn limit(self) -> usize {
        match self {
            Self::Coroutine => 100,
            Self::Longjmp => 130,
            Self::PltHeader => 12,
            Self::Assembly => 6,
            Self::JumpTable => 8,
            Self::CoroutineExit => 6,
        }
    }

    /// Names the place of a backtrace whose addresses are not the true ones, if it may be as it is.
    fn of(past: &Backtrace, addresses: &[u64], truth: &[u64], script: Script) -> Option<Self> {
        let innermost = &past.frames[0];
        if let (&[pc], &[_, caller]) = (truth, addresses)
            && ["__startcontext", "??"].contains(&innermost.function())
            && (caller == UNKNOWN_CALLER || (pc - 16..=pc).contains(&caller))
        {
            return Some(Self::CoroutineExit);
        }

        let known = addresses.strip_suffix(&[UNKNOWN_CALLER]).unwrap_or(addresses);
        if !truth.starts_with(known) || known.len() == truth.len() {
            return None;
        }
        let outermost = frames_of_calls(past, known.len()).last()?.function();
        if ["produce", "consume"].contains(&outermost) && known.len() == truth.len() - 1 {
            Some(Self::Coroutine)
        } else if script == Script::With {
            None
        } else if outermost.ends_with("longjmp") {
            Some(Self::Longjmp)
        } else if innermost.function() == "<PLT header>" && known.len() == 2 {
            Some(Self::PltHeader)
        } else if !innermost.has_line() && addresses[1..] == [UNKNOWN_CALLER] {
            Some(Self::Assembly)
        } else if innermost.function() == "by_table" && !innermost.has_line() && addresses.len() == 1 {
            Some(Self::JumpTable)
        } else {
            None
        }
    }
}

/// Checks etmdb's backtrace at each point: its addresses against the shadow stack's, and its names against live GDB's.
pub fn judge(truth: &[Vec<u64>], past: &[Backtrace], live: &[Backtrace], script: Script) {
    assert_same_points("etmdb", past, truth);
    assert_same_points("live GDB", live, truth);
    assert!(truth.len() >= 50, "there are only {} points", truth.len());

    let mut shortfalls = BTreeMap::<Shortfall, usize>::new();
    let mut right_in_live_gdb = 0;
    let mut faults = String::new();
    for ((truth, past), live) in truth.iter().zip(past).zip(live) {
        let mut report = |fault| faults += &format!("{fault}\n  true:  {truth:x?}\n  etmdb: {past}\n  live:  {live}\n");
        let addresses = addresses_with_trampoline(past, truth);
        if addresses != *truth {
            match Shortfall::of(past, &addresses, truth, script) {
                Some(shortfall) => *shortfalls.entry(shortfall).or_default() += 1,
                None => report("The return addresses are not the true ones."),
            }
        }

        // The log has no functions, lines, inlined calls or tail calls. Live GDB has them, for as far as it is right.
        let depth = common_length(&addresses, truth).min(common_length(&live.addresses(), truth));
        let [past_frames, live_frames] = [past, live].map(|backtrace| frames_of_calls(backtrace, depth).iter());
        if !past_frames.map(|frame| &frame.description).eq(live_frames.map(|frame| &frame.description)) {
            report("The functions or lines are not those of live GDB.");
        }
        if live.addresses() == *truth {
            right_in_live_gdb += 1;
        }
    }

    println!("figures: {} points, {right_in_live_gdb} right in live GDB, shortfalls {shortfalls:?}", truth.len());
    assert!(faults.is_empty(), "{faults}");
    for (shortfall, count) in shortfalls {
        assert!(count <= shortfall.limit(), "{count} points fall short as {shortfall:?}");
    }
    assert!(right_in_live_gdb > truth.len() / 2, "live GDB is right too seldom to check the names");
}

fn assert_same_points(who: &str, backtraces: &[Backtrace], truth: &[Vec<u64>]) {
    for (index, (backtrace, stack)) in backtraces.iter().zip(truth).enumerate() {
        assert!(backtrace.addresses()[0] == stack[0], "point {index} is {stack:x?}, but {who} was at {backtrace}");
    }
    assert_eq!(backtraces.len(), truth.len(), "{who} stopped at another number of points than the log has");
}

/// Returns the addresses of etmdb's frames, with the true one for the trampoline of on_fault().
///
/// That handler leaves by longjmp, so the trace never shows where it would have returned to.
fn addresses_with_trampoline(past: &Backtrace, truth: &[u64]) -> Vec<u64> {
    let mut addresses = past.addresses();
    let calls: Vec<_> = past.frames.iter().filter(|frame| frame.address.is_some()).map(Frame::function).collect();
    if let Some(handler) = calls.windows(2).position(|pair| pair == ["on_fault", "<signal>"])
        && UNKNOWN_TRAMPOLINES.contains(&addresses[handler + 1])
        && let Some(&trampoline) = truth.get(handler + 1)
    {
        addresses[handler + 1] = trampoline;
    }
    addresses
}

fn common_length(left: &[u64], right: &[u64]) -> usize {
    left.iter().zip(right).take_while(|(left, right)| left == right).count()
}

/// Returns the innermost `count` frames that have addresses, with the inlined calls and tail calls among them.
fn frames_of_calls(backtrace: &Backtrace, count: usize) -> &[Frame] {
    let calls = backtrace.frames.iter().enumerate().filter(|(_, frame)| frame.address.is_some());
    let end = calls.take(count).last().map_or(0, |(index, _)| index + 1);
    &backtrace.frames[..end]
}
