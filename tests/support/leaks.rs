//! Rounds of connecting, recording and stopping, and what the server holds afterwards.

use std::path::Path;
use std::process::Command;

use super::remote::{Remote, hex};
use super::{assert_in_order, succeed};

/// A variable for the server's environment. The holes in a heap come and go by more than a slow leak, so glibc is told
/// to keep one heap, and to fill what is free there with `Z`.
pub const MARK_HOLES: (&str, &str) = (
    "GLIBC_TUNABLES",
    "glibc.malloc.perturb=90:glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1:glibc.malloc.mmap_threshold=65536",
);

/// A shell script that prints the descriptors, mapped files, threads and anonymous kilobytes of the process `$1`, less
/// the holes in its heap. Its input is that process's `mem`, which Yama lets only an ancestor open.
pub const MEASURE: &str = r#"cd /proc/$1; ls fd | wc -l; grep -c / maps; ls task | wc -l
    resident=$(sed -n 's/^RssAnon:\(.*\)kB/\1/p' status)
    set -- $(sed -n 's/^\([0-9a-f]*\)-\([0-9a-f]*\).*\[heap\]/0x\1 0x\2/p' maps); start=$1; shift $(($# - 1))
    holes=$(dd bs=4096 skip=$((start / 4096)) count=$((($1 - start) / 4096)) 2>/dev/null | tr -cd Z | wc -c)
    echo $((resident - holes / 1024))"#;

const WARM_UP: usize = 20;
/// The growth that is allowed, for the deepest stack so far and for pages that are partly used. Over a thousand rounds,
/// it is 8 bytes in each.
const SLACK_KB: u64 = 8;

/// Asserts that the server holds no more after many rounds than after a few. `ETMDB_LEAK_ROUNDS` overrides `rounds`.
/// The program must call the function at `address` for ever. `measure` runs [`MEASURE`] on the server.
pub fn assert_none(port: u16, address: u64, rounds: usize, measure: impl Fn() -> String) {
    let rounds = std::env::var("ETMDB_LEAK_ROUNDS").map_or(rounds, |text| text.parse().unwrap());
    let usage_after = |rounds| -> [u64; 4] {
        for number in 0..rounds {
            round(port, address, number);
        }
        // With a client being served, the server is done with the one before.
        let _client = Remote::connect(port);
        let text = measure();
        Vec::from_iter(text.split_whitespace().map(|word| word.parse().expect(&text))).try_into().expect(&text)
    };
    let (before, after) = (usage_after(WARM_UP), usage_after(rounds));
    let figures = format!("descriptors, mapped files, threads and kB: {before:?}, and {after:?} after {rounds} rounds");
    println!("{figures}");
    assert!(after[..3] == before[..3] && after[3] <= before[3] + SLACK_KB, "{figures}");
}

/// Connects, records and stops once. Every other round drops the connection in the past, with a breakpoint in and the
/// recording on.
fn round(port: u16, address: u64, number: usize) {
    let mut remote = Remote::connect(port);
    let thread = remote.ask("?").split_once("thread:").unwrap().1.trim_end_matches(';').to_owned();
    assert_in_order(&remote.monitor("record btrace etm"), &["Recording ETM trace", "OK"]);
    for _ in 0..2 {
        assert_eq!(remote.ask(&format!("z0,{address:x},4")), "OK");
        assert_in_order(&remote.ask(&format!("vCont;s:{thread}")), &["T05"]);
        assert_eq!(remote.ask(&format!("Z0,{address:x},4")), "OK");
        assert_in_order(&remote.ask("vCont;c"), &["swbreak"]);
    }
    assert_in_order(&remote.ask("bc"), &["swbreak"]);
    assert_in_order(&remote.ask("g"), &[&format!("{:016x}", address.swap_bytes())]);
    assert_in_order(&remote.monitor("info record"), &["Replay in progress"]);
    let program = remote.ask("qXfer:exec-file:read::0,1000");
    assert_eq!(remote.ask(&format!("vFile:open:{},0,0", hex(&program[1..]))), "F03");
    if number % 2 == 1 {
        assert_in_order(&remote.monitor("record stop"), &["Process record is stopped"]);
    }
}

/// Returns the address of `tick` in a static build of `ticks.c`.
pub fn tick_address(program: &Path) -> u64 {
    let symbols = succeed(Command::new("aarch64-linux-gnu-nm").arg(program));
    u64::from_str_radix(symbols.lines().find_map(|line| line.strip_suffix(" T tick")).unwrap(), 16).unwrap()
}
