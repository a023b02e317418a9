//! Drives Cranelift, and owns the code that it makes.

use std::mem::ManuallyDrop;

use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{InstBuilder, Signature, Value};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{FuncId, Module, default_libcall_names};
use rustix::thread::{MembarrierQuery, membarrier_query};

use super::abi::{Code, Context, code_signature, signature};
use super::translation::translate;
use crate::forward::blocks::Block;
use crate::forward::memory::{Tlb, TlbEntry};
use crate::forward::registers::RegisterSet;

const SETTINGS: [(&str, &str); 4] = [
    // The micro-operations are tight already, so optimising them costs more time than it saves.
    ("opt_level", "none"),
    // Tail calls need this.
    ("preserve_frame_pointers", "true"),
    ("unwind_info", "false"),
    ("enable_verifier", if cfg!(test) { "true" } else { "false" }),
];

/// The function that leads from Rust into a run's [`Code`], which has a calling convention of Cranelift's own.
type Entry = unsafe extern "C" fn(*mut Context, *mut RegisterSet, *const TlbEntry, Code) -> u64;

/// Makes machine code, which lasts as long as it does. Its methods return `None` if Cranelift or the host refuses.
pub struct Compiler {
    functions: Functions,
    entry: Entry,
    no_code: Code,
}

impl Compiler {
    pub fn new() -> Option<Self> {
        let mut functions = Functions::new()?;
        let entry = functions.define(signature(functions.module.isa().default_call_conv(), 4), |builder, words| {
            let signature = builder.import_signature(code_signature());
            let call = builder.ins().call_indirect(signature, words[3], &words[..3]);
            let result = builder.inst_results(call)[0];
            builder.ins().return_(&[result]);
        })?;
        let no_code = functions.define(code_signature(), |builder, _| {
            let nothing = builder.ins().iconst(I64, 0);
            builder.ins().return_(&[nothing]);
        })?;
        functions.finish_batch()?;
        // SAFETY: The function has just been made with this signature, in the host's calling convention.
        let entry = unsafe { std::mem::transmute::<*const u8, Entry>(functions.module.get_finalized_function(entry)) };
        Some(Self { no_code: functions.code(no_code), entry, functions })
    }

    /// Returns the function for a run that has not been compiled. It returns at once.
    pub fn no_code(&self) -> Code {
        self.no_code
    }

    /// Returns how much room its code takes, in bytes.
    pub fn size(&self) -> usize {
        self.functions.size
    }

    /// Compiles runs, each of which is given as the block at its start and its number of instructions.
    pub fn compile(&mut self, runs: impl Iterator<Item = (Block, u32)>) -> Option<Vec<Code>> {
        let host = self.functions.module.isa().default_call_conv();
        let define = |(block, count): (Block, u32)| {
            self.functions.define(code_signature(), |builder, words| translate(builder, words, host, &block, count))
        };
        let defined: Vec<_> = runs.map(define).collect::<Option<_>>()?;
        self.functions.finish_batch()?;
        Some(defined.into_iter().map(|function| self.functions.code(function)).collect())
    }

    /// Runs code from a step on, and returns how many instructions have run of the step at which it stops.
    ///
    /// # Safety
    ///
    /// All the code must be this compiler's, and the pointers of the context and the table must be valid.
    #[inline(always)]
    pub unsafe fn enter(&self, code: Code, context: &mut Context, registers: &mut RegisterSet, tlb: &Tlb) -> u32 {
        // SAFETY: The caller has promised all that the code relies on.
        unsafe { (self.entry)(context, registers, tlb.entries().as_ptr(), code) as u32 }
    }
}

/// A module of functions, with the buffers that making one takes.
struct Functions {
    module: ManuallyDrop<JITModule>,
    context: cranelift_codegen::Context,
    builder: FunctionBuilderContext,
    size: usize,
}

impl Functions {
    fn new() -> Option<Self> {
        // On AArch64 Cranelift needs this system call to publish code, and panics without it.
        if cfg!(target_arch = "aarch64") && !membarrier_query().contains(MembarrierQuery::PRIVATE_EXPEDITED_SYNC_CORE) {
            return None;
        }
        let module = JITModule::new(JITBuilder::with_flags(&SETTINGS, default_libcall_names()).ok()?);
        let (context, builder) = (module.make_context(), FunctionBuilderContext::new());
        Some(Self { module: ManuallyDrop::new(module), context, builder, size: 0 })
    }

    /// Adds a function. `body` is given its parameters.
    fn define(
        &mut self,
        signature: Signature,
        body: impl FnOnce(&mut FunctionBuilder<'_>, &[Value]),
    ) -> Option<FuncId> {
        let function = self.module.declare_anonymous_function(&signature).ok()?;
        self.module.clear_context(&mut self.context);
        self.context.func.signature = signature;
        let mut builder = FunctionBuilder::new(&mut self.context.func, &mut self.builder);
        let first = builder.create_block();
        builder.append_block_params_for_function_params(first);
        builder.switch_to_block(first);
        let parameters = builder.block_params(first).to_vec();
        body(&mut builder, &parameters);
        builder.seal_all_blocks();
        builder.finalize(self.module.target_config());
        self.module.define_function(function, &mut self.context).ok()?;
        self.size += self.context.compiled_code()?.code_buffer().len();
        Some(function)
    }

    /// Makes the functions so far executable. The next will start a new page.
    fn finish_batch(&mut self) -> Option<()> {
        self.size = self.size.next_multiple_of(rustix::param::page_size());
        self.module.finalize_definitions().ok()
    }

    fn code(&self, function: FuncId) -> Code {
        Code(self.module.get_finalized_function(function).expose_provenance())
    }
}

impl Drop for Functions {
    fn drop(&mut self) {
        // SAFETY: The module is not used again. Its code runs only within `Compiler::enter`, which borrows the owner.
        unsafe { ManuallyDrop::take(&mut self.module).free_memory() }
    }
}
