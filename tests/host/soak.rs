//! A long random walk through history, beside a plain list of the instructions that OpenCSD decodes.

use std::collections::BTreeSet;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::harness::{Server, public_data};
use crate::support::remote::Remote;
use crate::traces::expected_ranges;

const COMMANDS: usize = 100_000;

struct Walk {
    remote: Remote,
    random: TestRng,
    pcs: Vec<u64>,
    /// The index of the instruction that is about to run, and that of the last position.
    at: usize,
    last: usize,
    breakpoints: BTreeSet<u64>,
    thread: String,
}

impl Walk {
    fn below(&mut self, limit: usize) -> usize {
        self.random.next_u64() as usize % limit
    }

    /// Returns a random index in the history. Most are close by, as people's moves are.
    fn somewhere(&mut self) -> usize {
        let reach = [30, 30, 30, 3000, 3000, 3000, 100_000, self.last][self.below(8)];
        let (low, high) = (self.at.saturating_sub(reach), self.last.min(self.at + reach));
        low + self.below(high - low + 1)
    }

    /// Returns the server's position: the index, and the pc.
    fn place(&mut self) -> (usize, u64) {
        let extent = self.remote.monitor("quietly data extent");
        let extent: serde_json::Value = serde_json::from_str(extent.trim_end_matches("OK")).unwrap();
        let pc = u64::from_str_radix(&self.remote.ask("p20"), 16).unwrap().swap_bytes();
        (extent["position"].as_u64().unwrap() as usize - 1, pc)
    }

    /// Sends a move that goes on while `goes_on`, and follows it in the list.
    fn go(&mut self, packet: &str, forward: bool, goes_on: impl Fn(u64) -> bool) {
        let (from, limit) = (self.at, if forward { self.last } else { 0 });
        let mut has_stopped = false;
        while self.at != limit && !has_stopped {
            self.at = if forward { self.at + 1 } else { self.at - 1 };
            has_stopped = self.breakpoints.contains(&self.pcs[self.at]) || !goes_on(self.pcs[self.at]);
        }
        let mut reply = self.remote.ask(packet);
        // GDB goes on by itself after a change of libraries.
        while reply.contains("library:") {
            self.remote.ask("qXfer:libraries-svr4:read::0,fff");
            reply = self.remote.ask(packet);
        }
        let (has_ended, is_hit) =
            (!has_stopped || forward && self.at == limit, self.breakpoints.contains(&self.pcs[self.at]));
        // An end that is met in a step over a breakpoint comes as a message.
        let says_ended = reply.contains("replaylog:") || reply.contains("No more reverse-execution history");
        let said = (says_ended, reply.contains("swbreak:"));
        assert_eq!(said, (has_ended, is_hit && !has_ended), "{packet} from {from} to {}: {reply}", self.at);
    }

    fn command(&mut self) {
        let (thread, pc) = (self.thread.clone(), self.pcs[self.at]);
        match self.below(100) {
            0..25 => self.go("bs", false, |_| false),
            25..50 => self.go(&format!("vCont;s:{thread}"), true, |_| false),
            50..58 => {
                let end = pc + 4 * (1 + self.below(40) as u64);
                self.go(&format!("vCont;r{pc:x},{end:x}:{thread}"), true, |next| (pc..end).contains(&next));
            }
            58..70 => self.go("bc", false, |_| true),
            70..82 => self.go("vCont;c", true, |_| true),
            82..90 => {
                self.at = self.somewhere();
                self.remote.monitor(&format!("record goto {}", self.at + 1));
            }
            _ if self.below(8) < self.breakpoints.len() => {
                let index = self.below(self.breakpoints.len());
                let address = *self.breakpoints.iter().nth(index).unwrap();
                self.breakpoints.remove(&address);
                assert_eq!(self.remote.ask(&format!("z0,{address:x},4")), "OK");
            }
            _ => {
                // Some breakpoints are on instructions that never run.
                let near = self.somewhere();
                let address = self.pcs[near] + [0, 0, 0, 4][self.below(4)];
                if self.breakpoints.insert(address) {
                    assert_eq!(self.remote.ask(&format!("Z0,{address:x},4")), "OK");
                }
            }
        }
    }
}

fn walk(name: &str, stream: &str, commands: usize) {
    let trace = public_data(&format!("traces/{name}"));
    let ranges = expected_ranges(&trace.join(format!("expected/{stream}.gz")));
    let pcs: Vec<u64> = ranges.iter().flat_map(|&(start, end, _)| (start..end).step_by(4)).collect();
    let server = Server::replay(&trace);
    let mut remote = Remote::connect(server.port);
    let thread = remote.ask("qfThreadInfo").split_off(1);
    let seed: u8 = std::env::var("ETMDB_SOAK_SEED").map_or(1, |seed| seed.parse().unwrap());
    let random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
    let mut walk = Walk { remote, random, pcs, at: 0, last: 0, breakpoints: BTreeSet::new(), thread };

    // The trace may say where its last instruction led.
    let (last, pc) = walk.place();
    if last == walk.pcs.len() {
        walk.pcs.push(pc);
    }
    assert_eq!(walk.pcs[last..], [pc]);
    walk.at = last;
    walk.last = last;
    let mut tenths = BTreeSet::new();
    for count in 0..commands {
        walk.command();
        assert_eq!(walk.place(), (walk.at, walk.pcs[walk.at]), "after command {count}");
        tenths.insert(10 * walk.at / (last + 1));
    }
    assert_eq!(tenths.len(), 10, "the walk should go everywhere");
}

#[test]
#[ignore = "needs the public traces"]
fn a_walk_across_gaps_and_libraries_lands_where_the_list_says() {
    walk("juno-uname-002", "ETB_0.0x16", COMMANDS);
}

/// Each far move works out the values of a new window, so the whole walk takes longer than the suite should.
#[test]
#[ignore = "needs the public traces"]
fn a_walk_through_millions_of_instructions_lands_where_the_list_says() {
    let commands = if std::env::var_os("ETMDB_SOAK_SEED").is_some() { COMMANDS } else { COMMANDS / 50 };
    walk("bugfix-exact-match", "etr_0.0x12", commands);
}
