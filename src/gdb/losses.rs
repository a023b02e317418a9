//! The wording of why a value is not known, and of what would keep it.

use etmdb_capture::system_calls::Doubt;
use etmdb_core::{Address, ThreadId};
use etmdb_history::{Cursor, Histories, Position};
use etmdb_image::AddressSpace;
use etmdb_values::{Cause, Explanation, Obstacle, Racer};

use crate::report::Plain;

const STOP_LATER: &str = "A stop after that instruction, as at a breakpoint, takes a snapshot that has it again.";
const LOSE_LESS: &str = "Less trace is lost with retstack=on, with fewer CPUs, and in an ETR.";
const TAKE_TURNS: &str = "With mode=exact the threads take turns, and their order is known.";
const KEEP_PRIVATE: &str = "Memory is known only where nothing but the program and its system calls can write it.";

/// Returns "instruction N of thread T, PC in FUNCTION at FILE:LINE", with as much of that as is known and needed.
pub fn name_instruction(histories: &Histories, thread: ThreadId, position: Position, pc: Option<Address>) -> String {
    let mut text = format!("instruction {position}");
    if histories.iter().count() > 1 {
        text += &format!(" of thread {thread}");
    }
    match pc {
        Some(pc) => format!("{text}, {}", name_code(histories, (thread, position), pc)),
        None => text,
    }
}

/// Returns "PC in FUNCTION at FILE:LINE" for the code that a thread had at a position, with as much as is known.
pub fn name_code(histories: &Histories, (thread, position): (ThreadId, Position), pc: Address) -> String {
    let space = histories.get(thread).and_then(|history| history.space_at(position));
    space.map_or(pc.to_string(), |space| name_address(space, pc))
}

/// Returns the same for an address in some code.
pub fn name_address(space: &AddressSpace, pc: Address) -> String {
    let mut text = pc.to_string();
    if let Some(function) = space.function(pc) {
        text += &format!(" in {}", function.name());
    }
    if let Some(line) = space.line(pc) {
        text += &format!(" at {}:{}", line.file, line.line);
    }
    Plain(text).to_string()
}

/// Returns why a value is not known, where nothing says at which instruction it was lost.
pub fn reason_for(cause: Cause) -> &'static str {
    match cause {
        Cause::NotInSnapshot => "no snapshot has it",
        _ => of_cause(cause).0,
    }
}

/// Returns where and why a value was lost, and what would keep it, in sentences on one line.
pub fn describe(histories: &Histories, cursor: &mut Cursor, explanation: Explanation) -> String {
    match explanation {
        Explanation::Lost { thread, position, cause } => {
            let pc = histories.get(thread).and_then(|history| cursor.pc(history, position));
            let (reason, remedy) = of_cause(cause);
            format!("It was lost at {}: {reason}. {remedy}", name_instruction(histories, thread, position, pc))
        }
        Explanation::Race(racers) => {
            let [first, second] = racers.map(|Racer { thread, position, is_store }| {
                let pc = histories.get(thread).and_then(|history| cursor.pc(history, position));
                let access = if is_store { "store" } else { "load" };
                format!("the {access} at {}", name_instruction(histories, thread, position, pc))
            });
            format!("It comes from a race: nothing orders {first} and {second}. {TAKE_TURNS}")
        }
        Explanation::NotReplayed(obstacle) => of_obstacle(obstacle).into(),
        Explanation::NotFollowed => "That register is not given in the past.".into(),
    }
}

fn of_cause(cause: Cause) -> (&'static str, &'static str) {
    match cause {
        Cause::Memory(doubt) => of_doubt(doubt),
        Cause::NotInSnapshot => ("the snapshot that was taken there lacks it", "It is known again once it is written."),
        Cause::Instruction => {
            ("that instruction is not modelled, or depends on state that is not recorded", STOP_LATER)
        }
        Cause::SystemRegister => ("it comes from a system register that is not recorded, such as a timer", STOP_LATER),
        Cause::Exclusive => ("the trace does not show whether that store-exclusive succeeded", STOP_LATER),
        Cause::StoreToUnknownAddress => (
            "that store has an unknown address, so it may have overwritten anything",
            "Go to it, and ask why its address is unknown.",
        ),
        Cause::CallInProgress => {
            ("a system call that had not returned may have been writing it", "It is known again after the call.")
        }
        Cause::CallNotLogged => ("the log lacks the system call before it", STOP_LATER),
        Cause::TooMuchWritten => ("more than 2 GiB had been written since the last snapshot", STOP_LATER),
        Cause::UnseenWrite => (
            "it comes from memory that the next snapshot shows to have been written with no store or system call",
            KEEP_PRIVATE,
        ),
        Cause::LostTrace => (
            "trace was lost just before it, and the replay could not find its way through every gap up to the next snapshot",
            LOSE_LESS,
        ),
        Cause::Unplaced => (
            "it lies between two gaps in code that repeats itself, so nothing shows how many rounds were lost on each side",
            LOSE_LESS,
        ),
        Cause::UntracedBranch => ("it depends on a branch in the gap just before, whose way nothing shows", LOSE_LESS),
        Cause::Race => ("it comes from memory that two threads accessed in an order that nothing shows", TAKE_TURNS),
        Cause::ConcurrentStore => {
            ("that store ran at about the same time as this place, and nothing shows which came first", TAKE_TURNS)
        }
        Cause::AmbiguousOrder => (
            "it depends on which thread took a lock or changed an atomic word first, and more than one order fits the trace",
            TAKE_TURNS,
        ),
        Cause::NoOrder => (
            "from there to the next snapshot, no order of the threads fits the trace, or too many do to be followed",
            TAKE_TURNS,
        ),
        Cause::Divergence => (
            "by then the replay disagreed with the trace or with a snapshot, so none of it is shown between those snapshots",
            "Unless another process writes to this one, this is a fault in etmdb: please report it.",
        ),
    }
}

fn of_doubt(doubt: Doubt) -> (&'static str, &'static str) {
    match doubt {
        Doubt::Unmapped => ("it comes from memory that was not mapped", "Check the pointer."),
        Doubt::NotLogged => ("a system call wrote it, and that could not be logged", STOP_LATER),
        Doubt::UndescribedCall => ("a system call whose outputs are not known may have written it", STOP_LATER),
        Doubt::Shared => ("it comes from memory that is shared with other processes or a device", KEEP_PRIVATE),
        Doubt::ChangedFile => ("it comes from a file that was written while it was mapped", KEEP_PRIVATE),
        Doubt::Discarded => ("it comes from memory that the kernel was free to discard", KEEP_PRIVATE),
        Doubt::ThreadExit => ("it comes from the word that the kernel clears after a thread exits", KEEP_PRIVATE),
        Doubt::Asynchronous => ("it comes from memory that the kernel writes with no system call", KEEP_PRIVATE),
        Doubt::Clock => ("it comes from the clock, which the vDSO reads with no system call", STOP_LATER),
        Doubt::KeptFromCores => (
            "it comes from memory that the program marked MADV_DONTDUMP, which a recording leaves out",
            "A live session has it.",
        ),
    }
}

fn of_obstacle(obstacle: Obstacle) -> &'static str {
    match obstacle {
        Obstacle::AArch32 => "Values are not recovered in 32-bit code.",
        Obstacle::NoLog => {
            "This history has no log of system calls, so values are only inferred from the path and the nearest stops. \
             A stop nearer to this place gives more. etmdb keeps a log unless it records with values=off, or on a board with filter=, kernel=on or scope=cpu."
        }
        Obstacle::HiddenThreads => {
            "Some threads may have run untraced, so values are only inferred from the path and the nearest stops. \
             Record all of the process, with no filter."
        }
        Obstacle::NoSnapshot => {
            "The snapshot before this place is missing, so values are only inferred from the path and later stops. \
             Record with no sink that wraps."
        }
    }
}
