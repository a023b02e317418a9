//! What a server holds after many recordings with real perf events.

use crate::bench::Bench;
use crate::guest::GUEST_PORT;
use crate::support::leaks;

#[test]
fn rounds_of_record_stop_and_reconnect_leak_nothing() {
    let bench = Bench::take();
    let address = leaks::tick_address(&bench.share().join("ticks"));
    let process = bench.start("exec ./ticks");
    for (subcommand, arguments) in [("run", "./ticks".into()), ("attach", format!("--cpus 0 {}", process.pid()))] {
        let (name, value) = leaks::MARK_HOLES;
        let options = format!("--listen 0.0.0.0:{GUEST_PORT} --no-record {arguments}");
        let server = bench.start(&format!("exec env {name}={value} etmdb {subcommand} {options}"));
        server.wait_for_output("Listening on");
        let measure = || bench.shell(&format!("set {}; ({}) </proc/$1/mem", server.pid(), leaks::MEASURE)).1;
        leaks::assert_none(bench.port(), address, 50, measure);
        bench.session(server).expect("kill", &["killed]"]);
    }
}
