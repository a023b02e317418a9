//! Runs the example, which checks its own result. `scripts/test` does not run doctests.

#[path = "../examples/decode_buffer.rs"]
mod decode_buffer;

#[test]
fn the_example_decodes_its_loop() {
    decode_buffer::main();
}
