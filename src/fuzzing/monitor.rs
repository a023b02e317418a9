//! Lines after `monitor`, one after another, in a replay of a crash.

use std::sync::LazyLock;

use gdbstub_target::Target as _;

use super::material::Scratch;
use super::target::Target;
use super::{examine, files};
use crate::gdb::{COMMANDS, SETTINGS};

pub const MONITOR: Target = Target {
    run,
    seeds,
    words: &[
        b"18446744073709551615",
        b"0xffffffffffffffff",
        b"4294967295",
        b"script ",
        b"quietly ",
        b"thread 1 ",
        b"\x1b",
        b"\xc3\xa9",
    ],
};

fn run(input: &[u8]) -> bool {
    static RECORDING: LazyLock<Vec<u8>> = LazyLock::new(|| files::archive(Vec::new()));
    let mut opened = examine::open(&examine::input(Scratch::new().file("recording", &RECORDING)));
    let thread = opened.as_mut().unwrap().choose_for_replay().unwrap();
    let mut frontend = examine::frontend(opened.unwrap(), thread);
    let mut is_answered = false;
    // `maintenance internal-error` is meant to panic.
    for line in String::from_utf8_lossy(input).lines().take(16).filter(|line| !line.contains("internal-error")) {
        let answer = frontend.monitor(&thread.into(), line);
        is_answered |= answer.is_ok();
        examine::assert_plain(&answer.unwrap_or_else(|error| error.to_string()));
    }
    examine::stop(&mut frontend, thread);
    is_answered
}

fn seeds() -> Vec<Vec<u8>> {
    const SESSIONS: [&str; 6] = [
        "record goto 20\nbookmark\nrecord goto call\ngoto-bookmark 1\ninfo bookmarks\ndelete bookmark 1\nrec goto end",
        "record instruction-history /mr 3,+5\nrecord instruction-history -\nrecord function-call-history /lic 2,9",
        "maintenance btrace packet-history 5,-3\nmaintenance btrace packet-history +\nhelp set record",
        "record btrace etm sink=@tmc_etr0 buffer-size=64K mode=exact cpus=0,2-3 filter=f@g kernel=on\nshow record btrace",
        "script hello\nscript options\nquietly count\nscript hold\nscript @1 info record",
        "script data extent\nscript data 1 count 9\nscript data 1 gaps\nscript data 1 instructions 2 3\n\
         script data 1 calls 2 3",
    ];
    let commands = COMMANDS.iter().map(|command| format!("{0}\n{0} 2\nhelp {0}", command.name));
    let settings = SETTINGS.iter().map(|setting| format!("set {0} 0x10\nshow {0}\n{1}", setting.name, SESSIONS[1]));
    SESSIONS.map(String::from).into_iter().chain(commands).chain(settings).map(String::into_bytes).collect()
}
