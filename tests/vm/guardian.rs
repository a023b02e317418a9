//! An attached process outlives a SIGKILL of etmdb, whatever GDB had it doing.

use crate::bench::{Bench, unprivileged};
use crate::guest::{GUEST_PORT, Job};
use crate::support::assert_in_order;
use crate::support::gdb::Gdb;

const YAMA: &str = "/proc/sys/kernel/yama/ptrace_scope";

fn start_survivor<'a>(bench: &'a Bench, command: &str) -> Job<'a> {
    let program = bench.start(command);
    program.wait_for_output("ready");
    program
}

/// Defines `$tenth()`, which is always false. At its tenth call, the guest runs `kill`.
fn kill_at_tenth_call<'a>(bench: &'a Bench, gdb: &mut Gdb, kill: &str) -> Job<'a> {
    let signal = bench.share().join("tenth");
    gdb.run(&format!(
        "python
class Tenth(gdb.Function):
    calls = 0
    def invoke(self) -> bool:
        self.calls += 1
        if self.calls == 10:
            open({signal:?}, 'w').close()
        return False
Tenth('tenth')
end"
    ));
    bench.start(&format!("until rm /share/tenth 2>/dev/null; do sleep 0.1; done; {kill}"))
}

/// Waits until the process has no tracer, checks that no thread is pinned or stopped, and lets it run to its end.
fn assert_unharmed(bench: &Bench, program: &Job<'_>) {
    let pid = program.pid();
    let status = format!("cat /proc/{pid}/task/*/status 2>/dev/null");
    bench.succeed(&format!("while {status} | grep -q '^TracerPid:.[1-9]'; do sleep 0.1; done"));
    let affinities = bench.succeed(&format!("{status} | sed -n 's/^Cpus_allowed_list:.//p' | sort -u"));
    assert_eq!(affinities, "0-1\n");
    assert_eq!(bench.succeed(&format!("{status} | grep stop; kill -USR1 {pid}")), "");
    assert_eq!(program.wait(), 10);
}

#[test]
fn a_process_that_is_running_into_traps_outlives_each_kind_of_kill() {
    let bench = Bench::take();
    for (options, setting, command, kill) in [
        ("--no-record", "break hit if $tenth()", "continue", "kill -9 $SERVER"),
        ("--no-record", "hbreak hit if $tenth()", "continue", "kill -9 -$SERVER"),
        ("--no-record", "watch stores if $tenth()", "continue", "killall -9 etmdb"),
        ("--no-record", "thread 2", "while !$tenth()\nstepi\nend", "kill -9 $(pidof etmdb)"),
        ("--mode exact", "break hit if $tenth()", "continue", "kill -9 $(ps | awk '/[e]tmdb attach/ { print $1 }')"),
    ] {
        let program = start_survivor(&bench, "exec ./survivor");
        let server = bench.serve("attach", &format!("{options} {}", program.pid()));
        let mut gdb = bench.connect();
        let killer = kill_at_tenth_call(&bench, &mut gdb, &kill.replace("$SERVER", &server.pid().to_string()));
        gdb.run(setting);
        gdb.attempt(command);
        assert_eq!((killer.wait(), server.wait()), (0, 128 + 9), "{}", server.output());
        assert_unharmed(&bench, &program);
    }
}

#[test]
fn a_process_that_is_stopped_at_a_breakpoint_outlives_a_kill_where_yama_restricts_ptrace() {
    let bench = Bench::take();
    bench.set(YAMA, 1);
    let program = start_survivor(&bench, &unprivileged("exec ./survivor anyone"));
    let attach = format!("exec etmdb attach --no-record --listen 0.0.0.0:{GUEST_PORT} {}", program.pid());
    let server = bench.start(&unprivileged(&attach));
    server.wait_for_output("Listening on");
    let mut gdb = bench.connect();
    gdb.run_all(&["set breakpoint always-inserted on", "break hit"]);
    gdb.expect("continue", &["Breakpoint 1, hit ("]);
    let second = format!("etmdb attach --listen :0 {}", program.pid());
    bench.assert_refused(&second, &[&format!("process {} is already tracing it", server.pid())]);
    bench.succeed(&format!("kill -9 {}", server.pid()));
    assert_eq!(server.wait(), 128 + 9);
    assert_unharmed(&bench, &program);
}

#[test]
fn etmdb_attaches_by_itself_where_yama_allows_only_that_and_never_to_itself() {
    let bench = Bench::take();
    bench.set(YAMA, 1);
    let attach = format!("sleep 1000 & exec etmdb attach --no-record --listen 0.0.0.0:{GUEST_PORT} $!");
    let mut gdb = bench.session(bench.start(&unprivileged(&attach)));
    assert_in_order(&gdb.server.output(), &["There is no guardian process", "a breakpoint can kill"]);
    gdb.expect("kill", &["killed]"]);
    gdb.end();
    bench.assert_refused("exec etmdb attach --listen :0 $$", &["it is etmdb itself"]);
}
