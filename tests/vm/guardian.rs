//! An attached process outlives a SIGKILL of etmdb, whatever GDB had it doing.

use crate::bench::{Bench, unprivileged};
use crate::guest::{GUEST_PORT, Job};
use crate::options::symbol;
use crate::support::assert_in_order;
use crate::support::remote::{Remote, frame};

const YAMA: &str = "/proc/sys/kernel/yama/ptrace_scope";

fn start_survivor<'a>(bench: &'a Bench, command: &str) -> Job<'a> {
    let program = bench.start(command);
    program.wait_for_output("ready");
    program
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
fn a_process_with_traps_set_or_a_step_under_way_outlives_each_kind_of_kill() {
    let bench = Bench::take();
    let (hit, stores) = (symbol(&bench, "survivor", "hit").start, symbol(&bench, "survivor", "stores").start);
    let endless_step = "vCont;r0,ffffffff:$THREAD;c";
    for (options, trap, last, kill) in [
        ("--no-record", Some(format!("Z0,{hit:x},4")), "vCont;c", "kill -9 $SERVER"),
        ("--no-record", Some(format!("Z1,{hit:x},4")), "vCont;c", "kill -9 -$SERVER"),
        ("--no-record", Some(format!("Z2,{stores:x},4")), "vCont;s:$THREAD", "killall -9 etmdb"),
        ("--no-record", None, endless_step, "kill -9 $(pidof etmdb)"),
        ("--mode exact", None, endless_step, "kill -9 $(ps | awk '/[e]tmdb attach/ { print $1 }')"),
    ] {
        let program = start_survivor(&bench, "exec ./survivor");
        let pid = program.pid();
        let second_thread = format!("cd /proc/{pid}/task && printf '%s\\n' * | sort -n | sed -n 2p");
        let spinner: u32 = bench.succeed(&second_thread).trim().parse().unwrap();
        let server = bench.serve("attach", &format!("{options} {pid}"));
        // GDB can crash when its server does. This client hears of no forks, so they do not end a run.
        let mut remote = Remote::open(bench.port());
        remote.ask("qSupported:multiprocess+;swbreak+");
        assert_eq!(remote.ask("QStartNoAckMode"), "OK");
        if let Some(trap) = trap {
            assert_eq!(remote.ask(&trap), "OK");
            assert_in_order(&remote.ask("vCont;c"), &["T05"]);
        }
        remote.send(frame(&last.replace("$THREAD", &format!("p{pid:x}.{spinner:x}"))).as_bytes());
        bench.succeed(&kill.replace("$SERVER", &server.pid().to_string()));
        assert_eq!(server.wait(), 128 + 9, "{}", server.output());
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
