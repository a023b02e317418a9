//! The code that a run is decoded with: the process's own, the kernel's if that is traced, and the filter's ranges.

mod cache;
mod kernel;
mod trampoline;

pub use self::cache::TracedCode;
pub use self::kernel::KernelCode;
