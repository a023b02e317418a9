//! A process cannot tell that its values are being recorded, and comes to no harm when that ends.

use crate::bench::Bench;

#[test]
fn pauses_interrupt_no_call_and_stretch_no_time_out() {
    let bench = Bench::take();
    // A small buffer brings a pause every few milliseconds.
    for options in ["--buffer-size 256K", "--mode exact"] {
        let output = bench.succeed(&format!("etmdb record --no-core -o calm.etmdb {options} ./calm 4 bulk"));
        assert!(output.contains("\ncalm\n"), "{output}");
    }
}

#[test]
fn a_process_runs_on_after_an_attach_and_a_detach_or_etmdbs_death() {
    let bench = Bench::take();
    // A stop to save the recording cuts a blocked write short, as that of the attach does.
    for (signal, writes) in [("TERM", ""), ("KILL", "bulk")] {
        bench.succeed("touch hold");
        let program = bench.start(&format!("exec ./calm 16 {writes}"));
        program.wait_for_output("started");
        let recorder = bench.start(&format!("exec etmdb record --no-core -o calm.etmdb --pid {}", program.pid()));
        recorder.wait_for_output("For past values");
        bench.succeed(&format!("rm hold; sleep 0.5; kill -{signal} {}", recorder.pid()));
        recorder.wait();
        assert_eq!((program.wait(), program.output()), (0, "started\ncalm\n".into()), "after SIG{signal}");
    }
}
