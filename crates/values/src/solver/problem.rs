//! Solves one window, dropping assumptions until its facts agree.

use std::ops::Range;

use etmdb_capture::EVERYWHERE;

use super::context::{Goal, SolverContext};
use super::window::Window;
use crate::evidence::Evidence;
use crate::interpreter::{Environment, Interpreter, KernelFacts};
use crate::path::{ExecutedRange, Moment};
use crate::state::State;

/// One window's instructions, with all that holds throughout them.
pub struct WindowProblem {
    pub span: Range<Moment>,
    pub executed: Vec<ExecutedRange>,
    pub environment: Environment,
    /// Whether the timeline has every thread.
    pub follows_new_threads: bool,
    pub goal: Goal,
}

impl WindowProblem {
    /// Solves the window between two states.
    ///
    /// A contradiction means that an assumption has failed. So it tries again without the stack pointers that the
    /// frames give, and then without the states or any trust in memory.
    pub fn solve(self, cx: &mut SolverContext<'_>, entry: &State, exit: &State) -> Window {
        let mut nothing = State::unknown(cx.page_counter);
        nothing.volatile.insert(EVERYWHERE);
        for (entry, exit, trusts_frames) in [(entry, exit, true), (entry, exit, false), (&nothing, &nothing, false)] {
            let mut window = self.interpret(cx.evidence, entry, exit);
            if self.goal == Goal::Values || window.has_unresolved_stores() {
                let stack_pointers =
                    if trusts_frames { cx.reader.stack_pointers(cx.histories, &self.executed) } else { Vec::new() };
                window.solve(&stack_pointers);
            }
            if window.is_consistent() {
                return window;
            }
        }
        // Even the path alone is impossible, so this is not the code that ran.
        Window::unknown(self.span, nothing)
    }

    /// Returns the window after the first forward pass.
    fn interpret(&self, evidence: &Evidence, entry: &State, exit: &State) -> Window {
        let kernel = KernelFacts {
            platform: evidence.platform(),
            syscalls: &evidence.syscalls,
            follows_new_threads: self.follows_new_threads,
        };
        let (transcript, view) = Interpreter::new(entry, self.environment.clone(), kernel).run(&self.executed);
        Window::new(self.span.clone(), transcript, view, entry.clone(), exit.clone())
    }
}
