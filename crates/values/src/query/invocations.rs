//! The calls of some functions, with their arguments and results.

use etmdb_core::aarch64::x;
use etmdb_history::{Cursor, Histories};

use super::values::Values;
use crate::forward::Place;
use crate::path::{Invocation, Spied, find_invocations};

/// How far back from the end of a span that cannot be replayed the values are inferred.
const INFERRED: u64 = 2_000_000;

/// Does a little of the search for the calls of some functions in a span, and returns them in order once that is done.
pub fn invocations(values: &mut Values, histories: &Histories, span: usize, spied: &Spied) -> Option<Vec<Invocation>> {
    let evidence = values.evidence().clone();
    let parts = histories.iter().map(|(thread, history)| (thread, history, evidence.part(span, thread, history)));
    let parts = Vec::from_iter(parts.filter(|(.., part)| !part.is_empty()));
    let Some((thread, _, part)) = parts.first() else { return Some(Vec::new()) };
    let place = Place { thread: *thread, instruction: part.start, is_after: false };
    let mut calls = Vec::new();
    if let Some((engine, sources)) = values.engine(histories).filter(|(engine, _)| engine.has(place)) {
        calls = engine.invocations(sources, place, spied)?;
        // A call may return in the next epoch.
        for call in calls.iter_mut().filter(|call| call.result.is_none()) {
            if call.returned.is_some_and(|position| evidence.span_of(call.thread, position) != span) {
                add_result(values, histories, call, spied);
            }
        }
        return Some(calls);
    }
    let cursor = &mut Cursor::default();
    for (thread, history, part) in parts {
        let (mut own, first) = (find_invocations(cursor, (thread, history), part.clone(), spied), part.end - INFERRED);
        for call in own.iter_mut().filter(|call| call.function.is_some() && call.entry >= first) {
            let registers = values.registers(histories, thread, call.entry);
            call.arguments = [0, 1, 2, 3].map(|n| registers.get_u64(x(n)));
            add_result(values, histories, call, spied);
        }
        calls.extend(own);
    }
    let order = values.order(histories);
    calls.sort_by_key(|call| *order.time((call.thread, call.entry)).start());
    Some(calls)
}

fn add_result(values: &mut Values, histories: &Histories, call: &mut Invocation, spied: &Spied) {
    if let Some((function, position)) = call.function.zip(call.returned)
        && spied.wants_result(function)
    {
        call.result = values.registers(histories, call.thread, position).get_u64(x(0));
    }
}
