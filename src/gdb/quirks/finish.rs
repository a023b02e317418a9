//! Keeps `finish` from showing a result that is not known.
//!
//! When the breakpoint of a `finish` is hit, GDB reads the result, and takes an unavailable register for zero. So where
//! the result is not known, the server reports a plain stop in that place instead of the hit.
//!
//! The protocol does not say which breakpoint is that of a `finish`. The Python script does. Without it, the server
//! goes by GDB's habits, and counts a breakpoint as that of a `finish` unless they rule it out.
//!
//! A `gdb.FinishBreakpoint` reads a result too, and its packets are those of any other breakpoint. So that hit is
//! reported, but GDB gets an error for an unknown register, and then leaves `return_value` at `None`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use etmdb_core::aarch64::{v, x};
use etmdb_core::{Address, Breakpoint, Register, Registers, Stop, StopReason, ThreadId};
use etmdb_history::{FrameKind, Position};
use etmdb_image::subprogram::ResultPlace;
use etmdb_image::{AddressSpace, Module};

use crate::gdb::modules::gdb_name;
use crate::gdb::unwinder::{GdbView, SymbolFiles};
use crate::inferior::is_breakpoint;
use crate::report::Plain;

/// GDB has breakpoints on these during every `finish`, `until`, `advance` and `next`, and during no `continue`.
const UNWINDERS: [&str; 5] = ["longjmp", "_longjmp", "siglongjmp", "_siglongjmp", "_Unwind_DebugHook"];

/// What the script says of the command that is about to resume.
#[derive(Clone, Copy)]
pub enum Intent {
    /// GDB will read no result.
    NoResult,
    /// GDB will read one when the thread returns to `site`, after it has let `passes` inner frames return there.
    /// The script gives the `place` of a simple result, for a file whose DWARF only GDB has.
    Finish { thread: ThreadId, site: Address, passes: usize, place: Option<ResultPlace> },
}

impl Intent {
    /// Parses `none`, or `THREAD,SITE,PASSES,REGISTER`. The numbers are decimal, and the register may be empty.
    pub fn parse(text: &str) -> Option<Self> {
        match text.split(',').collect::<Vec<_>>()[..] {
            ["none"] => Some(Self::NoResult),
            [thread, site, passes, register] => Some(Self::Finish {
                thread: ThreadId(thread.parse().ok()?),
                site: Address(site.parse().ok()?),
                passes: passes.parse().ok()?,
                place: match register {
                    "x0" => Some(ResultPlace::General(1)),
                    "v0" => Some(ResultPlace::Vector(1)),
                    _ => None,
                },
            }),
            _ => None,
        }
    }
}

/// The GDB command under way, which may be made of many moves.
#[derive(Default)]
struct Command {
    intent: Option<Intent>,
    /// The addresses of its breakpoints when it began.
    sites: Vec<Address>,
    /// The addresses that may hold the breakpoint of a `finish`, each with the finishing thread if that is known.
    suspects: Vec<(Address, Option<ThreadId>)>,
    /// Where the threads were when it began.
    starts: BTreeMap<ThreadId, Position>,
}

/// What one GDB has shown of its commands.
#[derive(Default)]
pub struct FinishDetector {
    /// The addresses from which GDB has read one instruction, as it does when it makes a breakpoint, in order.
    /// Each has the thread that was selected.
    probes: Vec<(Address, ThreadId)>,
    /// The same addresses, with those from before the last move too.
    all_probes: HashSet<Address>,
    /// The addresses of a file's [`UNWINDERS`], by the file's name and its bias.
    unwinders: HashMap<(PathBuf, u64), Vec<Address>>,
    next_intent: Option<Intent>,
    command: Command,
}

impl FinishDetector {
    /// Notes a read of memory, which may be the making of a breakpoint.
    pub fn note_read(&mut self, thread: ThreadId, address: Address, length: usize) {
        /// A script that reads an array word by word would otherwise fill the memory.
        const MOST: usize = 1 << 20;
        if matches!(length, 2 | 4) {
            if self.probes.len().max(self.all_probes.len()) == MOST {
                self.probes.clear();
                self.all_probes.clear();
            }
            self.probes.push((address, thread));
            self.all_probes.insert(address);
        }
    }

    /// Discounts the read that GDB makes of a T32 instruction each time that it inserts a breakpoint there.
    pub fn note_insertion(&mut self, breakpoint: Breakpoint) {
        if let Breakpoint::Software { address, length: 2 | 3 } = breakpoint {
            self.probes.pop_if(|(last, _)| last.0 == address);
        }
    }

    /// Rules out a `finish`, which never moves through a range of addresses as `step` and `next` do.
    pub fn note_range_step(&mut self) {
        self.command.suspects.clear();
    }

    /// Notes what the script says of the next command, or with `None`, that it has said nothing.
    pub fn note_intent(&mut self, intent: Option<Intent>) {
        self.next_intent = intent;
    }

    /// Returns where a thread was when the command began, unless that was the present.
    pub fn start_of(&self, thread: ThreadId) -> Option<Position> {
        self.command.starts.get(&thread).copied()
    }

    /// Whether the command had a breakpoint at this address when it began.
    pub fn began_with(&self, address: Address) -> bool {
        self.command.sites.binary_search(&address).is_ok()
    }

    fn unwinder_addresses(&mut self, space: &AddressSpace) -> Vec<Address> {
        let mut all = Vec::new();
        for module in space.modules() {
            let addresses = self.unwinders.entry((module.image.path.clone(), module.bias)).or_insert_with(|| {
                let linked = UNWINDERS.iter().filter_map(|name| module.image.symbol_address(name));
                linked.map(|address| module.loaded(address & !1)).collect()
            });
            all.extend_from_slice(addresses);
        }
        all
    }

    /// Whether the command began with a breakpoint on one of the [`UNWINDERS`].
    pub fn has_unwinder_breakpoint(&mut self, space: &AddressSpace) -> bool {
        self.unwinder_addresses(space).into_iter().any(|address| self.began_with(address))
    }

    /// Whether GDB has such a breakpoint, and began the command without it.
    fn lacks_unwinder_breakpoint(&mut self, space: &AddressSpace) -> bool {
        !self.has_unwinder_breakpoint(space)
            && self.unwinder_addresses(space).iter().any(|address| self.all_probes.contains(address))
    }

    /// Looks at the first move of a command.
    pub fn begin_command(&mut self, view: &mut GdbView<'_>, thread: ThreadId) {
        let sites = view.breakpoints().sites();
        let pc = view.pc(thread);
        // `finish` makes its breakpoint last. `until` and `advance` make the one for their location after that.
        let newest = self.probes.iter().rev().find(|(address, _)| sites.binary_search(address).is_ok());
        let mut suspects = Vec::from_iter(newest.map(|&(address, thread)| (address, Some(thread))));
        // A breakpoint at the pc is out while GDB steps over it.
        suspects.extend(pc.filter(|pc| !sites.contains(pc)).map(|pc| (pc, Some(thread))));
        // With `trust-readonly-sections` on, GDB makes breakpoints without reading from the server.
        let probed: HashSet<_> = self.probes.iter().map(|&(address, _)| address).collect();
        for &site in &sites {
            if self.command.sites.binary_search(&site).is_err() && !probed.contains(&site) {
                suspects.push((site, None));
            }
        }
        self.probes.clear();
        let intent = self.next_intent.take();
        self.command = Command { intent, sites, suspects, starts: view.places().in_past().clone() };
    }

    /// Returns what to tell the user, if a thread's hit of a breakpoint may end a `finish` whose result is not known.
    pub fn unknown_result(&mut self, view: &mut GdbView<'_>, thread: ThreadId) -> Option<String> {
        let here = view.past(thread)?;
        let site = view.pc(thread)?;
        let Command { intent, suspects, starts, .. } = &self.command;
        let (intent, start) = (*intent, *starts.get(&thread)?);
        let (passes, place) = match intent {
            Some(Intent::Finish { thread: own, site: end, passes, place }) if (own, end) == (thread, site) => {
                (passes, place)
            }
            None if suspects.contains(&(site, Some(thread))) || suspects.contains(&(site, None)) => (0, None),
            _ => return None,
        };
        let (callee, space) = returned_function(view, thread, start, site, passes)?;
        let place = place.or_else(|| space.result_place(callee));
        if intent.is_none() {
            let has_no_types = |module| !may_have_types(view.symbol_files(), module) && !module.image.has_debug_info();
            let has_no_result = matches!(place, Some(ResultPlace::Void | ResultPlace::Undescribed))
                || space.module(callee).is_none_or(has_no_types);
            if has_no_result || self.lacks_unwinder_breakpoint(&space) {
                return None;
            }
        }
        if is_result_known(view, thread, here, place) {
            return None;
        }
        let name = space.function(callee).map_or("The function".into(), |function| function.name());
        Some(format!("{} has returned. Its result is not known here.", Plain(name)))
    }
}

/// Returns the registers that GDB may have, if a stop is at a breakpoint just after a call whose result is not known.
pub fn registers_short_of_result(view: &mut GdbView<'_>, Stop { thread, reason }: Stop) -> Option<Registers> {
    if !is_breakpoint(reason) && !matches!(reason, StopReason::Watchpoint(..)) {
        return None;
    }
    let here = view.past(thread)?;
    view.breakpoint_hit(thread)?;
    let history = view.histories().get(thread).filter(|history| history.first() < here)?;
    let next = view.cursor().instruction(history, here)?;
    next.isa.call_before(&next.space, next.address)?;
    let has_returned = view.cursor().innermost(history, here - 1) == Some(FrameKind::Call(next.address));
    let last = if has_returned { view.cursor().instruction(history, here - 1) } else { None };
    let place = last.and_then(|last| last.space.result_place(last.address));
    if matches!(place, Some(ResultPlace::Void)) || is_result_known(view, thread, here, place) {
        return None;
    }
    let mut registers = view.registers(thread)?;
    if matches!(place, Some(ResultPlace::Memory(_) | ResultPlace::Object(_))) && view.has_values() {
        registers.forget(x(8));
    }
    Some(registers)
}

/// Returns an address in the function whose return has brought a thread to `site`, with the code that holds it.
/// That is `None` for a call made since `start`, and for the `passes` innermost frames that were to return there.
fn returned_function(
    view: &mut GdbView<'_>,
    thread: ThreadId,
    start: Position,
    site: Address,
    passes: usize,
) -> Option<(Address, Arc<AddressSpace>)> {
    let (here, history) = (view.position(thread), view.histories().get(thread)?);
    let (before, now) = (view.cursor().stack(history, start)?.frames, view.cursor().stack(history, here)?.frames);
    let levels: Vec<_> = (0..before.len()).filter(|&level| before[level].kind == FrameKind::Call(site)).collect();
    let left = now.iter().filter(|frame| frame.kind == FrameKind::Call(site)).count();
    if levels.is_empty() {
        // A gap hides the frame from the call stack, but GDB may have found it in memory.
        let is_return = history.gaps_between(start, here).next().is_some()
            && view.cursor().innermost(history, here - 1) == Some(FrameKind::Call(site));
        if !is_return {
            return None;
        }
        let last = view.cursor().instruction(history, here - 1)?;
        return Some((last.address, last.space));
    }
    let index = levels.len().checked_sub(left + 1).filter(|&index| index >= passes)?;
    // The function is the one that was in the frame at the start. It may have ended in a tail call since.
    let callee = match levels[index].checked_sub(1).map(|inner| before[inner].kind) {
        None => view.cursor().pc(history, start)?,
        Some(FrameKind::Call(return_address)) => return_address - 1,
        Some(FrameKind::Interrupted(Some(pc))) => pc,
        Some(_) => view.cursor().pc(history, here - 1)?,
    };
    Some((callee, history.space_at(start)?.clone()))
}

/// Whether all that GDB would read of a result is known. With no `place`, the result may be of any type.
fn is_result_known(view: &mut GdbView<'_>, thread: ThreadId, here: Position, place: Option<ResultPlace>) -> bool {
    let Some(registers) = view.registers(thread) else { return false };
    if !view.has_values() {
        return false;
    }
    let has = |register: fn(u16) -> Register, count| (0..count).all(|n| registers.get(register(n)).is_some());
    match place {
        Some(ResultPlace::General(count)) => has(x, count),
        Some(ResultPlace::Vector(count)) => has(v, count),
        Some(ResultPlace::Memory(size)) => is_indirect_result_known(view, thread, here, size),
        Some(ResultPlace::Object(size)) => {
            (size > 16 || has(x, size.div_ceil(8) as u16)) && is_indirect_result_known(view, thread, here, size)
        }
        Some(ResultPlace::Void | ResultPlace::Undescribed) | None => false,
    }
}

/// Whether a result in memory is known. GDB takes its address from x8, though the function was free to change that.
fn is_indirect_result_known(view: &mut GdbView<'_>, thread: ThreadId, here: Position, size: u64) -> bool {
    let address = view.registers(thread).and_then(|registers| registers.get_u64(x(8)));
    let call = view.histories().get(thread).and_then(|history| view.cursor().call_of(history, here - 1));
    let (Some(address), Some(call)) = (address, call) else { return false };
    let histories = view.histories();
    view.values().registers(histories, thread, call).get_u64(x(8)) == Some(address)
        && view.known_bytes(thread, Address(address), size).is_some()
}

/// Whether GDB may have debugging information for a file in which the server has found none.
fn may_have_types(symbol_files: &SymbolFiles, module: &Module) -> bool {
    let is_stripped = module.image.debug_link().is_some() || !module.image.has_section(".symtab");
    is_stripped || !symbol_files.is_kept(&gdb_name(module))
}
