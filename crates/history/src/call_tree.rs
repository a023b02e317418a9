//! The call stack along one thread's history, as a tree in which each position names its innermost frame.
//!
//! A stack's outermost node is unknown. When a later return goes through it, it is filled in, and so every earlier
//! position learns that caller too.

use etmdb_core::Address;
use etmdb_decode::isa::{Isa, StackSwitch};
use etmdb_decode::{Exception, ExceptionKind, Exit, Gap, Place, TAIL_CHAIN};
use etmdb_image::AddressSpace;
use rustc_hash::FxHashMap;

use super::summary::StackEvent;

/// How the code above a frame boundary was entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// It was entered by a call that returns to this address.
    Call(Address),
    /// It was entered as a signal or exception handler, which returns to this trampoline if that is known.
    Handler(Option<Address>),
    /// It was entered by an exception at this pc, if that is known. The handler, or else its trampoline, runs above it.
    Interrupted(Option<Address>),
}

/// One boundary of the call stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// How the code above it was entered.
    pub kind: FrameKind,
    /// The instruction set at the address in `kind`.
    pub isa: Isa,
    /// Its name, which is the same at every position. `None` if it begins and ends within a slice.
    pub id: Option<FrameId>,
    /// Whether the history goes on to show it returning to its caller.
    pub returns: bool,
    /// Whether it is a handler that the core itself entered, and leaves with no trampoline.
    pub is_vector: bool,
}

/// Names a frame within one thread's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FrameId(u32);

/// The call stack at one position.
#[derive(Clone, Debug)]
pub struct Stack {
    /// The frames, innermost first, as far out as the trace shows them.
    pub frames: Vec<Frame>,
    /// The boundary beyond those. It keeps this ID if later trace shows what it is.
    pub root: FrameId,
}

/// A frame in the tree. A trace with many exceptions makes millions, so the kind is taken apart to fit in 24 bytes.
#[derive(Clone, Copy, Debug)]
struct Node {
    tag: Tag,
    address: Address,
    /// The instruction set at the address, once there is one.
    isa: Isa,
    parent: FrameId,
    /// The number of its tree. Stacks that share no frame, such as those on either side of a gap, are in different
    /// trees.
    tree: u32,
    /// Its depth, which is one more than its parent's.
    level: i32,
    returns: bool,
}

/// The variant of a node's [`FrameKind`].
#[derive(Clone, Copy, Debug)]
enum Tag {
    /// A root, which has no kind and no parent yet.
    Unknown,
    Call,
    /// A handler that the core itself entered.
    Vector,
    Handler {
        has_address: bool,
    },
    Interrupted {
        has_address: bool,
    },
}

impl Node {
    fn root(tree: u32, level: i32) -> Self {
        Self { tag: Tag::Unknown, address: Address(0), isa: Isa::A64, parent: FrameId(0), tree, level, returns: false }
    }

    fn linked(self, kind: FrameKind, isa: Isa, parent: FrameId) -> Self {
        let (tag, address) = match kind {
            FrameKind::Call(address) => (Tag::Call, Some(address)),
            FrameKind::Handler(address) => (Tag::Handler { has_address: address.is_some() }, address),
            FrameKind::Interrupted(address) => (Tag::Interrupted { has_address: address.is_some() }, address),
        };
        Self { tag, address: address.unwrap_or_default(), isa, parent, ..self }
    }

    /// Returns the kind and the parent, once they are known.
    fn link(&self) -> Option<(FrameKind, FrameId)> {
        let kind = match self.tag {
            Tag::Unknown => return None,
            Tag::Call => FrameKind::Call(self.address),
            Tag::Vector => FrameKind::Handler(None),
            Tag::Handler { has_address } => FrameKind::Handler(has_address.then_some(self.address)),
            Tag::Interrupted { has_address } => FrameKind::Interrupted(has_address.then_some(self.address)),
        };
        Some((kind, self.parent))
    }
}

/// Every call stack that a thread has had.
#[derive(Debug)]
pub(super) struct CallTree {
    /// The nodes from the ID `first` on.
    nodes: Vec<Node>,
    first: u32,
    /// The earlier nodes that were still on the stack when their history was dropped.
    survivors: FxHashMap<FrameId, Node>,
    /// The root of each tree from `first_tree` on.
    roots: Vec<FrameId>,
    first_tree: u32,
    /// The tree that holds the whole stack, because it began where the program did.
    whole_tree: Option<u32>,
    top: FrameId,
    /// The exception from which the thread has not come back yet.
    suspended: Option<Exception>,
    gap: Option<OpenGap>,
    /// The stacks whose innermost call has left the traced code and not come back, oldest first.
    waiting: Vec<FrameId>,
}

/// A gap from which the thread has not come back yet. Each kind hides more than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum OpenGap {
    /// The gap is only for missing code, so the call stack may be the same after it.
    CodeMissing,
    /// Tracing was off, as it is outside a filter. A call that has led there may yet return.
    Untraced,
    TraceLost,
}

impl CallTree {
    pub fn new() -> Self {
        let mut calls = Self {
            nodes: Vec::new(),
            first: 0,
            survivors: FxHashMap::default(),
            roots: Vec::new(),
            first_tree: 0,
            whole_tree: None,
            top: FrameId(0),
            suspended: None,
            gap: None,
            waiting: Vec::new(),
        };
        calls.start_new_tree();
        calls
    }

    pub fn top(&self) -> FrameId {
        self.top
    }

    /// Returns the other stacks that the thread may come back to.
    pub fn waiting(&self) -> &[FrameId] {
        &self.waiting
    }

    pub fn suspended(&self) -> Option<Exception> {
        if self.gap.is_none() { self.suspended } else { None }
    }

    /// Returns the stack with `inner` on top of `top`, with no more than `limit` frames.
    pub fn stack(&self, mut inner: Vec<Frame>, top: FrameId, limit: usize) -> Stack {
        inner.truncate(limit);
        let outer = self.walk(top).take(limit - inner.len());
        inner.extend(outer.map(|(id, kind, _)| Frame {
            kind,
            isa: self.node(id).isa,
            id: Some(id),
            returns: self.node(id).returns,
            is_vector: matches!(self.node(id).tag, Tag::Vector),
        }));
        Stack { frames: inner, root: self.root(top) }
    }

    /// Returns how many frames the stack has.
    pub fn depth(&self, top: FrameId) -> u64 {
        self.node(top).level.abs_diff(self.node(self.root(top)).level).into()
    }

    #[inline]
    fn node(&self, id: FrameId) -> &Node {
        id.0.checked_sub(self.first).map_or_else(|| self.survivor(id), |index| &self.nodes[index as usize])
    }

    #[cold]
    fn survivor(&self, id: FrameId) -> &Node {
        &self.survivors[&id]
    }

    /// Returns the ID that the next frame will have.
    pub fn next_id(&self) -> FrameId {
        FrameId(self.first + self.nodes.len() as u32)
    }

    pub fn has(&self, id: FrameId) -> bool {
        id.0 >= self.first || self.survivors.contains_key(&id)
    }

    /// Forgets the frames from before `first`, apart from those on the stacks that are `kept`.
    pub fn forget_before(&mut self, first: FrameId, kept: &[FrameId]) {
        let stacks = kept.iter().flat_map(|&top| self.walk(top).map(|(_, _, parent)| parent).chain([top]));
        let survivors = stacks.filter(|id| id.0 < first.0).map(|id| (id, *self.node(id))).collect();
        let first_tree = kept.iter().map(|&top| self.node(top).tree).min().unwrap_or(self.first_tree);
        self.nodes.drain(..(first.0 - self.first) as usize);
        self.roots.drain(..(first_tree - self.first_tree) as usize);
        self.first = first.0;
        self.survivors = survivors;
        self.first_tree = first_tree;
    }

    fn root(&self, id: FrameId) -> FrameId {
        self.roots[(self.node(id).tree - self.first_tree) as usize]
    }

    /// Returns each node from `top` outwards, with its kind and its parent.
    fn walk(&self, top: FrameId) -> impl Iterator<Item = (FrameId, FrameKind, FrameId)> {
        let known = |id: FrameId| self.node(id).link().map(|(kind, parent)| (id, kind, parent));
        std::iter::successors(known(top), move |&(_, _, parent)| known(parent))
    }

    /// Goes back to an earlier stack.
    pub fn rewind(&mut self, top: FrameId) {
        self.top = top;
    }

    /// Whether the thread, having entered the kernel, can now be about to execute `pc` with nothing run in between.
    pub fn can_be_at(&self, pc: Address, space: &AddressSpace) -> bool {
        self.suspended.is_some_and(|exception| {
            let (is_call, next) = (exception.kind == ExceptionKind::Call, exception.place());
            let is_sigreturn = is_call && next.isa.ends_signal_trampoline(space, next.address);
            stopped_before(next, pc) && (is_call || pc != next.address - next.isa.alignment())
                || is_sigreturn
                || is_entry(space, pc)
        })
    }

    pub fn gap(&mut self, gap: &Gap) {
        let kind = match gap {
            Gap::MissingCode { .. } | Gap::ChangedCode(_) => OpenGap::CodeMissing,
            Gap::NotTraced => OpenGap::Untraced,
            _ => OpenGap::TraceLost,
        };
        self.gap = self.gap.max(Some(kind));
    }

    /// Applies an event to the stack. Returns false if the thread turned up somewhere that nothing accounts for.
    pub fn step(&mut self, step: StackEvent, space: &AddressSpace) -> bool {
        match step {
            StackEvent::Call { return_address, isa } => self.push(FrameKind::Call(return_address), isa),
            StackEvent::Leave { target: Place { address: TAIL_CHAIN, isa: Isa::T32 }, .. } => {
                self.leave_for_next_handler()
            }
            StackEvent::Leave { exit: Exit::Return, from, target } => self.returned(from, target, space),
            StackEvent::Leave { exit: Exit::Unwind, from, target } => self.unwound(from, target, space),
            StackEvent::Leave { target, .. } => self.return_from_exception(target, space),
            StackEvent::Exception(_) if self.gap.is_some() => {}
            StackEvent::Exception(exception) => self.suspended = Some(exception),
            StackEvent::Resume { address, isa, vector } => return self.resumed(Place { address, isa }, vector, space),
        }
        true
    }

    fn add(&mut self, node: Node) -> FrameId {
        let id = self.next_id();
        self.nodes.push(node);
        id
    }

    fn push(&mut self, kind: FrameKind, isa: Isa) {
        let parent = self.node(self.top);
        self.top = self.add(Node::root(parent.tree, parent.level + 1).linked(kind, isa, self.top));
    }

    /// Starts a stack that has nothing to do with the one before.
    fn start_new_tree(&mut self) {
        self.top = self.add(Node::root(self.first_tree + self.roots.len() as u32, 0));
        self.roots.push(self.top);
    }

    /// Records what has been learnt about the innermost frame, and returns its parent.
    fn fill_in_top(&mut self, kind: FrameKind, isa: Isa, returns: bool) -> FrameId {
        let node = *self.node(self.top);
        let parent = match node.link() {
            Some((_, parent)) => parent,
            None => {
                let root = self.add(Node::root(node.tree, node.level - 1));
                self.roots[(node.tree - self.first_tree) as usize] = root;
                root
            }
        };
        let learnt = Node { returns, ..node.linked(kind, isa, parent) };
        match self.top.0.checked_sub(self.first) {
            Some(index) => self.nodes[index as usize] = learnt,
            None => {
                self.survivors.insert(self.top, learnt);
            }
        }
        parent
    }

    fn pop_as(&mut self, kind: FrameKind, isa: Isa) {
        self.top = self.fill_in_top(kind, isa, true);
    }

    /// Goes back to the stack that was interrupted most recently, if that was at `place`.
    fn return_from_exception(&mut self, place: Place, space: &AddressSpace) {
        let interrupted = self.walk(self.top).find(|(_, kind, _)| matches!(kind, FrameKind::Interrupted(_)));
        match interrupted {
            Some((_, FrameKind::Interrupted(Some(pc)), parent)) if goes_on_from(pc, place, space) => self.top = parent,
            _ => self.start_new_tree(),
        }
    }

    /// Follows an M-profile core that goes from one handler straight into the next. The interrupted code stays so.
    fn leave_for_next_handler(&mut self) {
        let interrupted = self.walk(self.top).find(|(_, kind, _)| matches!(kind, FrameKind::Interrupted(_)));
        match interrupted {
            Some((id, ..)) => self.top = id,
            None => {
                self.start_new_tree();
                self.push(FrameKind::Interrupted(None), Isa::T32);
            }
        }
    }

    fn push_vector(&mut self, isa: Isa) {
        self.push(FrameKind::Handler(None), isa);
        self.nodes[(self.top.0 - self.first) as usize].tag = Tag::Vector;
    }

    /// Follows the thread back into a filter. It takes up the stack of the call that returns there, if one has left it.
    fn come_back(&mut self, place: Place, space: &AddressSpace) {
        const MOST_WAITING: usize = 64;
        if let Some(FrameKind::Call(_)) = self.innermost() {
            self.waiting.push(self.top);
        }
        let call = FrameKind::Call(place.address);
        match self.waiting.iter().rposition(|&top| self.node(top).link().is_some_and(|(kind, _)| kind == call)) {
            Some(index) => {
                self.top = self.waiting[index];
                self.waiting.truncate(index);
                self.pop_as(call, place.isa);
            }
            None => {
                self.waiting.drain(..self.waiting.len().saturating_sub(MOST_WAITING));
                self.start_afresh(place.address, space);
            }
        }
    }

    /// Starts a new stack at an address that nothing leads to.
    fn start_afresh(&mut self, address: Address, space: &AddressSpace) {
        self.start_new_tree();
        self.whole_tree = space.is_program_start(address).then_some(self.node(self.top).tree);
    }

    fn innermost(&self) -> Option<FrameKind> {
        self.node(self.top).link().map(|(kind, _)| kind)
    }

    /// Follows a return instruction.
    fn returned(&mut self, from: Place, to: Place, space: &AddressSpace) {
        let target = to.address;
        match self.innermost() {
            Some(FrameKind::Call(expected)) if expected == target => self.pop_as(FrameKind::Call(target), to.isa),
            // GCC's unwinder enters a landing pad by returning to it.
            _ if space.is_landing_pad(target) && from.isa.stack_switch_before(space, from.address).is_some() => {
                self.unwound(from, to, space);
            }
            // An M-profile core leaves a handler by an ordinary return.
            _ if matches!(self.node(self.top).tag, Tag::Vector) => self.return_from_exception(to, space),
            Some(FrameKind::Handler(_)) => self.pop_as(FrameKind::Handler(Some(target)), to.isa),
            None if to.isa.is_signal_trampoline(space, target) => {
                self.pop_as(FrameKind::Handler(Some(target)), to.isa);
                self.fill_in_top(FrameKind::Interrupted(None), to.isa, false);
            }
            None if follows_call(space, to) => self.pop_as(FrameKind::Call(target), to.isa),
            None if space.is_program_start(target) => {
                self.fill_in_top(FrameKind::Call(target), to.isa, true);
                self.start_new_tree();
            }
            // A smashed return address, or a switch of stacks that we did not recognise.
            _ => self.start_new_tree(),
        }
    }

    /// Follows a jump that may have left any number of frames, or this stack altogether.
    fn unwound(&mut self, from: Place, to: Place, space: &AddressSpace) {
        let target = to.address;
        let keeps_stack = || from.isa.stack_switch_before(space, from.address) != Some(StackSwitch::Move);
        if self.innermost() == Some(FrameKind::Call(target)) && keeps_stack() {
            return self.pop_as(FrameKind::Call(target), to.isa);
        }
        let function = space.function_extent(target);
        let within = |address: Address| function.as_ref().is_some_and(|function| function.contains(&(address - 1)));
        let is_tail_call = function.as_ref().is_some_and(|function| function.start == target);
        if is_tail_call && keeps_stack() || within(from.address) && !space.is_landing_pad(target) {
            return;
        }

        if function.is_none() {
            return self.start_new_tree();
        }

        // The frames that are running the target's function, each by where it is and by the stack below it.
        let mut candidates = self.walk(self.top).filter_map(|(_, kind, parent)| match kind {
            FrameKind::Call(address) if within(address) => Some((address - 1, parent)),
            FrameKind::Interrupted(Some(address)) if within(address + 1) => Some((address, parent)),
            _ => None,
        });
        let found = if space.is_landing_pad(target) {
            candidates.find(|&(site, _)| space.landing_pad(site) == Some(target))
        } else {
            // `longjmp`, if it goes through the link register to another call site. The trace does not say which
            // activation called `setjmp`, so there must be only one, with none hidden beyond the root.
            let is_longjmp = from.isa.leaves_by_link_register(space, from.address)
                && follows_call(space, to)
                && self.whole_tree == Some(self.node(self.top).tree);
            match (candidates.next(), candidates.next()) {
                (Some((site, stack)), None) if is_longjmp && site + 1 != target => Some((site, stack)),
                _ => None,
            }
        };
        drop(candidates);
        match found {
            Some((_, stack)) => self.top = stack,
            None => self.start_new_tree(),
        }
    }

    /// Follows the thread back into traced code. Returns false if nothing accounts for the place.
    fn resumed(&mut self, place: Place, vector: bool, space: &AddressSpace) -> bool {
        let address = place.address;
        let suspended = self.suspended.take();
        let carries_on = suspended.is_some_and(|exception| match exception.kind {
            ExceptionKind::Call | ExceptionKind::Trap => goes_on_from(exception.return_address, place, space),
            _ => exception.return_address == address,
        });
        // Where history starts inside a signal trampoline, its system call is the first sign of the signal.
        if self.gap.is_none()
            && !vector
            && self.innermost().is_none()
            && let Some(Exception { kind: ExceptionKind::Call, isa, return_address, .. }) = suspended
            && !carries_on
            && isa.ends_signal_trampoline(space, return_address)
        {
            self.fill_in_top(FrameKind::Interrupted(None), isa, false);
        }
        match (self.gap.take(), suspended, self.innermost()) {
            (None | Some(OpenGap::CodeMissing), ..) if carries_on => {}
            (Some(OpenGap::CodeMissing), _, Some(FrameKind::Call(expected))) if expected == address => {
                self.pop_as(FrameKind::Call(address), place.isa)
            }
            (Some(OpenGap::CodeMissing), ..) => self.return_from_exception(place, space),
            (Some(OpenGap::Untraced), ..) => self.come_back(place, space),
            (Some(OpenGap::TraceLost), ..) | (None, None, _) => {
                self.waiting.clear();
                self.start_afresh(address, space);
            }
            // The system call of a signal trampoline.
            (None, Some(Exception { kind: ExceptionKind::Call, .. }), Some(FrameKind::Interrupted(pc))) if !vector => {
                let isa = if pc.is_some() { self.node(self.top).isa } else { place.isa };
                let pc = pc.or((!is_entry(space, address)).then_some(address));
                self.pop_as(FrameKind::Interrupted(pc), isa);
                // A handler may send the thread on elsewhere in the function, to recover from a fault.
                let is_near = |pc| space.function_extent(pc).is_some_and(|f| f.start < address && address < f.end);
                if !pc.is_some_and(|pc| goes_on_from(pc, place, space) || is_near(pc)) {
                    return self.enter_handler(pc, isa, address, space);
                }
            }
            (None, Some(exception), _) if vector => {
                if exception.return_address == TAIL_CHAIN {
                    self.leave_for_next_handler();
                } else {
                    self.push(FrameKind::Interrupted(Some(exception.return_address)), exception.isa);
                }
                self.push_vector(place.isa);
            }
            (None, Some(exception), _) => {
                return self.enter_handler(Some(exception.return_address), exception.isa, address, space);
            }
        }
        true
    }

    /// Follows a thread that the kernel sent somewhere else. Returns whether that is the start of a function, as a
    /// signal handler must be.
    fn enter_handler(&mut self, pc: Option<Address>, isa: Isa, address: Address, space: &AddressSpace) -> bool {
        let is_handler = is_entry(space, address) && !space.is_program_start(address);
        if is_handler {
            self.push(FrameKind::Interrupted(pc), isa);
            self.push(FrameKind::Handler(None), isa);
        } else {
            self.start_new_tree();
        }
        is_handler
    }
}

/// Whether a thread whose trace leads to `next` is at that place, or just before it to restart a system call.
pub(super) fn stopped_before(next: Place, pc: Address) -> bool {
    let step = next.isa.alignment();
    // The trace has no room for the low bits or the tag of a wild address.
    (next.address.0 ^ pc.0) & 0x00ff_ffff_ffff_ffff < step || pc == next.address - step
}

/// Whether `place` is `pc`, or the instruction before to restart a system call, or the one after to skip a trap.
fn goes_on_from(pc: Address, place: Place, space: &AddressSpace) -> bool {
    [pc, pc - place.isa.alignment(), place.isa.next(space, pc)].contains(&place.address)
}

fn follows_call(space: &AddressSpace, place: Place) -> bool {
    place.isa.call_before(space, place.address).is_some()
}

fn is_entry(space: &AddressSpace, address: Address) -> bool {
    space.function_extent(address).is_some_and(|function| function.start == address)
}
