//! What machine code is given, and what it calls.

use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{AbiParam, Signature};
use cranelift_codegen::isa::CallConv;
use etmdb_history::Step;

use crate::algebra::Function;

/// No instruction has this address.
pub const NO_ADDRESS: u64 = u64::MAX;

/// The address of a run's function.
///
/// That takes a [`Context`], a thread's registers and the entries of a TLB. It returns how many instructions of the
/// context's step have run.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Code(pub usize);

/// Where machine code stands. Each function brings it up to date as it finishes its run.
#[repr(C)]
pub struct Context {
    /// The step that is running.
    pub step: *const Step,
    /// The limit on the instructions from the start of that step. The last of them is left to the interpreter.
    pub left: u64,
    /// Where the thread's own instructions had sent it before that step.
    pub pc: u64,
    /// The address at which a signal's handler may start. The interpreter decides whether one does.
    pub handler: u64,
    /// The code of each run.
    pub code: *const Code,
    /// What [`call`] last gave.
    pub result: u64,
}

/// Returns the signature of a function that takes so many words, and returns one.
pub fn signature(convention: CallConv, parameters: usize) -> Signature {
    let word = AbiParam::new(I64);
    Signature { params: vec![word; parameters], returns: vec![word], call_conv: convention }
}

/// Returns the signature of a run's function.
pub fn code_signature() -> Signature {
    signature(CallConv::Tail, 3)
}

/// Calls a function of the semantics for machine code. Returns 0 if it has given a result.
#[expect(improper_ctypes_definitions, reason = "machine code only passes the function's address on")]
pub extern "C" fn call(context: &mut Context, function: Function, a: u64, b: u64, c: u64) -> u64 {
    let Some(result) = function(a, b, c) else { return 1 };
    context.result = result;
    0
}
