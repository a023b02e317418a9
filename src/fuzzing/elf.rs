//! An ELF file's symbols, lines and unwind tables, and the copy of it that GDB is given.

use std::sync::Arc;

use bytes::Bytes;
use etmdb_core::Address;
use etmdb_image::{AddressSpace, Image, Module};

use super::examine;
use super::examine::Depth;
use super::files::{EXTREMES, perf_input};
use super::material::{MEMBERS, PROGRAM, Scratch};
use super::target::Target;
use crate::cli::Input;

pub const ELF: Target = Target { run, seeds: || vec![MEMBERS[PROGRAM].clone()], words: EXTREMES };

fn run(input: &[u8]) -> bool {
    let Ok(image) = Image::parse("program".into(), Bytes::copy_from_slice(input)) else { return false };
    let functions = image.described_functions();
    let _ = (image.debug_link(), image.functions_named("main"), image.text());
    let _ = (image.appended(&functions, b"frame"), image.with_debug_frame_32(&image.debug_frame()));
    let starts: Vec<_> = functions.iter().map(|range| range.start).chain(image.function_addresses()).take(12).collect();

    let space = AddressSpace::new(Module { image: Arc::new(image), bias: 0 }.mappings());
    for address in starts.into_iter().flat_map(|start| [Address(start), Address(start) + 12]) {
        let _ = (space.function(address).map(|function| function.name()), space.function_extent(address));
        let _ = (space.unwind_row(address), space.arm_debug_frame_row(address), space.exidx_row(address));
        let _ = (space.landing_pad(address), space.is_in_plt(address), space.line(address));
        let _ = (space.scopes(address), space.subprogram(address));
    }

    // Use it as the program of a crash, whose frames and variables are then worked out from it.
    if Depth::of(input) == Depth::Everything {
        let scratch = Scratch::new();
        let trace = perf_input(&scratch, &MEMBERS["perf.data"], input);
        examine::file(&Input { core: Some(scratch.file("core", &MEMBERS["core"])), ..trace }, Depth::Everything);
    }
    true
}
