//! GDB's backtraces at many points between a program's begin() and done(), from etmdb and from a live run.

use std::collections::BTreeSet;
use std::fmt;

use super::Script;
use super::qemu::{self, Live, hex};
use crate::cross::Program;
use crate::support::gdb::Gdb;

pub struct Frame {
    /// The pc or the return address. An inlined call or a tail call has none.
    pub address: Option<u64>,
    /// The function, and its line or else the address.
    pub description: String,
}

impl Frame {
    pub fn function(&self) -> &str {
        self.description.rsplit_once(':').map_or(&self.description, |(function, _)| function)
    }

    pub fn has_line(&self) -> bool {
        !self.description.contains(":0x")
    }
}

pub struct Backtrace {
    /// The frames, from the innermost out.
    pub frames: Vec<Frame>,
}

impl Backtrace {
    /// Parses the backtraces in the answer to a command that ran through points.
    fn all_in(answer: &str) -> Vec<Self> {
        let mut backtraces = Vec::new();
        for line in answer.lines().filter_map(|line| line.strip_prefix("point\t")) {
            let frames = line.split('\t').map(|field| {
                let (address, description) = field.split_once(' ').unwrap();
                Frame { address: (address != "-").then(|| hex(address)), description: description.into() }
            });
            backtraces.push(Self { frames: frames.collect() });
        }
        backtraces
    }

    /// Returns the pc, and then the return addresses.
    pub fn addresses(&self) -> Vec<u64> {
        self.frames.iter().filter_map(|frame| frame.address).collect()
    }
}

impl fmt::Display for Backtrace {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let descriptions: Vec<_> = self.frames.iter().map(|frame| frame.description.as_str()).collect();
        write!(f, "{:x?} {}", self.addresses(), descriptions.join(" < "))
    }
}

/// The addresses to stop at.
pub struct Points {
    pub addresses: BTreeSet<u64>,
    pub begin: u64,
    pub done: u64,
    /// Whether the backtraces there go on to the program's entry.
    pub go_past_main: bool,
}

/// Chooses points from etmdb's history and goes back through them. Returns them and the backtraces, oldest first.
pub fn in_the_past(program: &Program, script: Script) -> (Points, Vec<Backtrace>) {
    let mut gdb = program.serve().debug();
    if script == Script::With {
        gdb.load_script();
    }
    // GDB may not know which of a Rust program's functions is its main.
    let go_past_main = program.path.ends_with("closures");
    prepare(&mut gdb, go_past_main);
    run_to(&mut gdb, "continue", "done");
    let done = pc(&mut gdb);

    // Another CPU makes libc choose other routines.
    let own_only = if program.cpu == qemu::cpu(program) { "False" } else { "True" };
    let answer = gdb.run(&format!("python choose_points(own_only={own_only})"));
    let chosen = answer.lines().find_map(|line| line.strip_prefix("chosen ")).expect("no points were chosen");
    let addresses = chosen.split(' ').map(hex).collect();

    let mut backtraces = run_through(&mut gdb, &addresses, "reverse-continue", "begin");
    backtraces.reverse();
    (Points { addresses, begin: pc(&mut gdb), done, go_past_main }, backtraces)
}

/// Goes forward through the points on plain QEMU.
pub fn live(program: &Program, points: &Points) -> Vec<Backtrace> {
    let mut live = Live::start(program);
    prepare(&mut live.gdb, points.go_past_main);
    run_to(&mut live.gdb, "continue", "begin");
    assert_eq!(pc(&mut live.gdb), points.begin, "the program is at another address");
    run_through(&mut live.gdb, &points.addresses, "continue", "done")
}

fn prepare(gdb: &mut Gdb, go_past_main: bool) {
    gdb.source("tests/support/backtraces.py");
    gdb.run("handle SIGUSR1 SIGUSR2 SIGSEGV nostop noprint pass");
    if go_past_main {
        gdb.run("set backtrace past-main on");
    }
}

fn pc(gdb: &mut Gdb) -> u64 {
    hex(gdb.run("output/x $pc").trim())
}

/// Runs to the first instruction of a function, and returns the answer.
fn run_to(gdb: &mut Gdb, command: &str, function: &str) -> String {
    gdb.run(&format!("tbreak *{function}"));
    gdb.expect(command, &["Temporary breakpoint ", &format!("{function} (")])
}

fn run_through(gdb: &mut Gdb, addresses: &BTreeSet<u64>, command: &str, function: &str) -> Vec<Backtrace> {
    gdb.run(&format!("python set_points({addresses:?})"));
    Backtrace::all_in(&run_to(gdb, command, function))
}
