//! `record heap`, which lists the blocks of the heap that a pointer has pointed into, and the same as data.

use etmdb_core::aarch64::x;
use etmdb_core::{Address, ThreadId, parse_number};
use etmdb_replay::{Block, HeapCall, HeapEffect, Holder, PointerCheck, PointerFacts, Verdict, View};
use etmdb_values::origin::Operand;
use gdbstub_target::Result;
use serde_json::{Value, json};

use super::questions::{HeapSubject, Question};
use crate::gdb::client::Client;
use crate::gdb::error::failure;
use crate::gdb::session::Session;
use crate::report::{Plain, Site, counted, position_in_block, short_name};

/// How many blocks are listed on each side of the thread's place.
const LISTED: usize = 8;

/// Runs `record heap`.
pub fn heap(session: &mut Session, client: &mut Client, thread: ThreadId, arguments: &str) -> Result<String> {
    begin(session, client, thread, arguments, false)
}

/// Begins the search for `ADDRESS [HOLDER]`, where the holder is the address of the pointer itself.
pub fn begin(
    session: &mut Session,
    client: &mut Client,
    thread: ThreadId,
    arguments: &str,
    wants_data: bool,
) -> Result<String> {
    let numbers: Option<Vec<_>> = arguments.split(' ').map(parse_number).collect();
    let (address, holder) = match numbers.as_deref() {
        Some(&[address]) => (Address(address), None),
        Some(&[address, holder]) => (Address(address), Some(Holder::Memory(Address(holder)))),
        _ if arguments.is_empty() => return Err(failure("Give a pointer, as in `record heap node`.")),
        _ => {
            return Err(failure(format!(
                "'{}' is not an address. For expressions, load `etmdb gdb-script`.",
                Plain(arguments)
            )));
        }
    };
    let view = &mut session.view();
    view.history(thread).map_err(failure)?;
    if !view.has_values() {
        return Err(failure("Values are not recovered in 32-bit code."));
    }
    let place = (thread, view.position(thread));
    let registers = view.recovered_registers(place);
    // A variable is likelier to be in a register that calls preserve.
    let mut candidates = (19..=28).chain(0..=18).filter(|_| holder.is_none());
    let register = candidates.find(|&n| registers.get_u64(x(n)) == Some(address.0));
    let holder = holder.or(register.map(|n| Holder::Register(Operand::general(n))));
    let check = PointerCheck::new(view, place, address, holder, true);
    client.questions().ask(Question::Heap(check, HeapSubject { address, place, register, wants_data }));
    Ok(String::new())
}

fn block_of(verdict: &Verdict) -> Option<&Block> {
    match verdict {
        Verdict::Live(block) | Verdict::Stale(block) | Verdict::OutOfBounds(block) => Some(block),
        Verdict::NotInHeap | Verdict::NoAllocator => None,
    }
}

/// Returns the blocks that have held the address, and the verdict's, oldest first.
fn all_blocks(facts: &PointerFacts) -> Vec<&Block> {
    let own = block_of(&facts.verdict).filter(|own| !facts.blocks.contains(own));
    own.into_iter().chain(&facts.blocks).collect()
}

/// Returns the verdict, and then the blocks around the thread's place.
pub fn in_words(view: &mut View<'_>, facts: &PointerFacts, subject: &HeapSubject) -> String {
    let (order, blocks) = (view.order(), all_blocks(facts));
    let mut lines = verdict(view, facts, subject, &blocks);
    let here = blocks.partition_point(|block| block.is_allocated_by(&order, subject.place) != Some(false));
    let mut left_out = 0;
    for (index, &block) in blocks.iter().enumerate() {
        if !(here.saturating_sub(LISTED)..here + LISTED).contains(&index) && Some(block) != block_of(&facts.verdict) {
            left_out += 1;
            continue;
        }
        if left_out > 0 {
            lines.push(format!("[{} not shown]", counted(std::mem::take(&mut left_out), "block")));
        }
        lines.push(format!("Block {} at {}", index + 1, block.start));
        for (action, call) in calls(block) {
            lines.extend(describe_call(view, subject, action, call));
        }
    }
    if left_out > 0 {
        lines.push(format!("[{} not shown]", counted(left_out, "block")));
    }
    if facts.unknown_calls > 0 {
        let calls = counted(facts.unknown_calls, "call");
        lines.push(format!(
            "Warning: this may be incomplete. Counting gaps, the values of {calls} of the allocator are not known."
        ));
    }
    lines.iter().map(|line| format!("{}\n", Plain(line))).collect()
}

fn verdict(view: &mut View<'_>, facts: &PointerFacts, subject: &HeapSubject, blocks: &[&Block]) -> Vec<String> {
    let (order, &HeapSubject { address, place, register, .. }) = (view.order(), subject);
    let number = |block: &Block| blocks.iter().position(|&own| own == block).map_or(0, |index| index + 1);
    let located = |block: &Block| {
        format!(
            "{address} is {} block {}",
            position_in_block(address, block.start, block.size_at(&order, place)),
            number(block)
        )
    };
    let pointer = register.map_or("The pointer".into(), |n| format!("The pointer in x{n}"));
    let is = if facts.is_proven { "is" } else { "seems to be" };
    let mut lines = match &facts.verdict {
        Verdict::Live(block) => vec![format!("{}, which is in use here.", located(block))],
        Verdict::Stale(block) => vec![format!("{}, which has been released. {pointer} {is} stale.", located(block))],
        Verdict::OutOfBounds(block) => vec![format!("{}. {pointer} {is} out of bounds.", located(block))],
        Verdict::NotInHeap => vec![format!("No block that the history has allocated so far holds {address}.")],
        Verdict::NoAllocator => vec!["No allocator is known by its symbols in this program.".into()],
    };
    match (&facts.verdict, &facts.live) {
        (Verdict::Live(block), _) if facts.is_proven => {
            lines.push(format!("{pointer} is from the allocation of block {}.", number(block)))
        }
        (Verdict::Live(block), _) if number(block) > 1 => {
            lines.push(
                "Earlier blocks have held that address too, and it is not known which of them the pointer is from."
                    .into(),
            );
        }
        (Verdict::Stale(_) | Verdict::OutOfBounds(_), Some(live)) => {
            lines.push(format!("Block {} holds that address here.", number(live)))
        }
        _ => {}
    }
    lines
}

/// Returns a block's calls in order, each with what it did to the block.
fn calls(block: &Block) -> impl Iterator<Item = (&'static str, &HeapCall)> {
    let allocations = block.allocations.iter().map(|call| match call.effect {
        HeapEffect::Allocation { start, replaces, .. } if replaces == Some(start) => ("resized", call),
        _ => ("allocated", call),
    });
    allocations.chain(block.releases.iter().map(|call| ("released", call)))
}

fn size_given(action: &str, call: &HeapCall) -> Option<u64> {
    match call.effect {
        HeapEffect::Allocation { size, .. } if action != "released" => Some(size),
        _ => None,
    }
}

fn describe_call(view: &mut View<'_>, subject: &HeapSubject, action: &str, call: &HeapCall) -> Vec<String> {
    let site = Site::of(view, call.place());
    let size = size_given(action, call).map(|size| format!(" with {}", counted(size, "byte"))).unwrap_or_default();
    let function = site.by.as_ref().map(|name| format!(" by {}", short_name(name))).unwrap_or_default();
    let is_later = view.order().is_before(call.place(), subject.place) == Some(false);
    let later = if is_later { ", after this place" } else { "" };
    let heading = format!("  {action}{size}{function} at instruction {} of thread {}{later}", call.entry, call.thread);
    let frames = site.frames.iter().enumerate().map(|(number, place)| format!("    #{number:<2} {}", place.brief()));
    [heading].into_iter().chain(frames).collect()
}

/// Returns the fields of the script's `Heap`.
pub fn as_data(facts: &PointerFacts) -> Value {
    let (blocks, mut events) = (all_blocks(facts), Vec::new());
    for (number, &block) in (1..).zip(&blocks) {
        for (action, call) in calls(block) {
            events.push(json!({
                "block": number,
                "address": block.start.0,
                "action": action,
                "size": size_given(action, call),
                "thread": call.thread.0,
                "instruction": call.entry.0,
            }));
        }
    }
    let verdict = match facts.verdict {
        Verdict::Live(_) => "live",
        Verdict::Stale(_) => "stale",
        Verdict::OutOfBounds(_) => "out-of-bounds",
        Verdict::NotInHeap | Verdict::NoAllocator => "unknown",
    };
    let block = blocks.iter().position(|&own| Some(own) == block_of(&facts.verdict)).map(|index| index + 1);
    json!({ "verdict": verdict, "block": block, "certain": facts.is_proven, "complete": facts.unknown_calls == 0, "events": events })
}
