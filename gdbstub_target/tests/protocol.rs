//! The exact replies to the packets that `gdbstub` cannot handle alone, from a scripted target.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use etmdb_core::{
    Architecture, Breakpoint, LibraryList, OpenFile, Register, Registers, Signal, Stop, StopReason, Thread, ThreadId,
};
use gdbstub_target::{Conditions, Error, Result, Resume, Selection, Target, serve};

const GDB: &str = "qSupported:multiprocess+;qRelocInsn+;fork-events+;vfork-events+;exec-events+;no-resumed+";
const PARENT: u32 = 0x10;
const CHILD: u32 = 0x20;

/// A process of one thread that stops for each of a list of reasons in turn, and notes what is done to it.
struct Scripted {
    process: u32,
    stops: VecDeque<StopReason>,
    calls: Vec<String>,
}

impl Scripted {
    fn note(&mut self, call: String) -> Result<()> {
        self.calls.push(call);
        Ok(())
    }
}

impl Target for Scripted {
    fn architecture(&self) -> Architecture {
        Architecture::Arm
    }

    fn process_id(&self) -> u32 {
        self.process
    }

    fn is_attached(&self) -> bool {
        false
    }

    fn threads(&mut self) -> Vec<Thread> {
        vec![Thread { id: self.current_thread(), name: String::new() }]
    }

    fn current_thread(&self) -> ThreadId {
        ThreadId(self.process)
    }

    fn read_registers(&mut self, _: ThreadId) -> Result<Registers> {
        let mut registers = Registers::default();
        registers.set(Register(15), 0x1234_u64);
        Ok(registers)
    }

    fn guard_registers(&mut self, stop: Stop) -> Option<Registers> {
        if stop.reason == StopReason::SoftwareBreakpoint { self.read_registers(stop.thread).ok() } else { None }
    }

    fn write_register(&mut self, _: ThreadId, _: Register, _: u128) -> Result<()> {
        Err(Error::Failed("read-only".into()))
    }

    fn read_memory(&mut self, _: ThreadId, _: u64, _: &mut [u8]) -> usize {
        0
    }

    fn write_memory(&mut self, _: ThreadId, address: u64, _: &[u8]) -> Result<()> {
        self.note(format!("write {address:x}"))
    }

    fn insert_breakpoint(&mut self, breakpoint: Breakpoint, conditions: Option<Conditions>) -> Result<()> {
        match breakpoint {
            Breakpoint::Software { address, .. } if conditions.is_some() => self.note(format!("insert {address:x} if")),
            Breakpoint::Software { address, .. } => self.note(format!("insert {address:x}")),
            Breakpoint::Hardware { .. } => Err(Error::Failed("none left".into())),
            Breakpoint::Watchpoint { .. } => Err(Error::Unsupported),
        }
    }

    fn remove_breakpoint(&mut self, _: Breakpoint) -> Result<()> {
        Err(Error::Failed("not set".into()))
    }

    fn resume(&mut self, resume: Resume) -> Result<()> {
        match resume {
            Resume::Forward { .. } => Ok(()),
            Resume::ReverseStep(thread) => self.note(format!("reverse-step {:x}", thread.0)),
            Resume::ReverseContinue(thread) => self.note(format!("reverse-continue {:x}", thread.0)),
        }
    }

    fn wait(&mut self, _: Duration) -> Result<Option<Stop>> {
        Ok(Some(Stop { thread: self.current_thread(), reason: self.stops.pop_front().unwrap() }))
    }

    fn interrupt(&mut self) -> Result<()> {
        Ok(())
    }

    fn detach(&mut self) -> Result<()> {
        self.note("detach".into())
    }

    fn kill(&mut self) -> Result<()> {
        self.note("kill".into())
    }

    fn report_events(&mut self) -> Result<()> {
        Ok(())
    }

    fn follow_child(&mut self, child: u32) -> Result<()> {
        self.process = child;
        self.note(format!("follow {child:x}"))
    }

    fn detach_relative(&mut self, process: u32) -> Result<()> {
        self.note(format!("detach {process:x}"))
    }

    fn monitor(&mut self, _: &Selection, _: &str) -> Result<String> {
        Err(Error::Failed("no".into()))
    }

    fn executable(&mut self) -> Option<PathBuf> {
        Some("/a".into())
    }

    fn auxv(&mut self) -> Result<Vec<u8>> {
        Err(Error::Unsupported)
    }

    fn libraries(&mut self) -> Result<LibraryList> {
        Err(Error::Unsupported)
    }

    fn open_file(&mut self, _: &Path) -> Result<Box<dyn OpenFile>> {
        Err(Error::Unsupported)
    }
}

/// Sends a packet, and returns the first reply that is not console output.
fn ask(client: &mut BufReader<UnixStream>, packet: &str) -> String {
    let checksum = packet.bytes().fold(0, u8::wrapping_add);
    write!(client.get_mut(), "${packet}#{checksum:02x}").unwrap();
    loop {
        client.skip_until(b'$').unwrap();
        let mut body = Vec::new();
        client.read_until(b'#', &mut body).unwrap();
        client.read_exact(&mut [0; 2]).unwrap();
        body.pop();
        if body == b"OK" || !body.starts_with(b"O") {
            return String::from_utf8(body).unwrap();
        }
    }
}

/// Opens with `greeting`, checks the reply to each packet, and returns what was done to the target.
fn converse(greeting: &str, stops: &[StopReason], exchanges: &[(&str, &str)]) -> Vec<String> {
    let (client, server) = UnixStream::pair().unwrap();
    client.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    let mut target = Scripted { process: PARENT, stops: stops.iter().copied().collect(), calls: Vec::new() };
    let server = std::thread::spawn(move || {
        serve(&mut target, server.as_fd(), &mut &server, &AtomicBool::new(false)).unwrap();
        target.calls
    });
    let mut client = BufReader::new(client);
    ask(&mut client, greeting);
    for (packet, reply) in exchanges {
        assert_eq!(ask(&mut client, packet), *reply, "{packet}");
    }
    drop(client);
    server.join().unwrap()
}

#[test]
fn failures_give_gdb_their_reasons() {
    let exchanges = [
        ("Z0,100,4", "OK"),
        ("Z1,100,4", "E.etmdb.none left"),
        ("Z2,100,4", ""),
        ("Z2,ffffffffffffffff,4", "E16"),
        ("z0,100,4", "E01"),
        ("P0=01020304", "E.read-only"),
        ("P0=01", "E.malformed"),
        ("p0", "xxxxxxxx"),
        ("qRcmd,61", "E01"),
        ("vRun;", "E.not supported"),
    ];
    assert_eq!(converse(GDB, &[], &exchanges), ["insert 100"]);
}

#[test]
fn conditions_go_with_their_own_packet_alone() {
    let exchanges = [
        ("Z0,100,4;X3,220027X3,220127", "OK"),
        ("Z0,100,4", "OK"),
        ("Z0,200,4;X2,2200", "E01"),
        ("Z0,ffffffffffffffff,4;X3,220027", "E16"),
        ("Z0,300,4", "OK"),
    ];
    assert_eq!(converse(GDB, &[], &exchanges), ["insert 100 if", "insert 100", "insert 300"]);
}

#[test]
fn lldb_gets_error_numbers_and_a_description_of_a_crash() {
    let exchanges = [
        ("Z1,100,4", "E01"),
        ("P0=01020304", "E01"),
        ("p0", "E01"),
        ("pf", "34120000"),
        ("c", "T0bthread:10;reason:exception;description:7369676e616c2053494753454756;"),
        ("c", "T00thread:10;"),
    ];
    converse("qHostInfo", &[StopReason::Signal(Signal(11)), StopReason::NoneResumed], &exchanges);
}

#[test]
fn a_guarded_stop_brings_its_registers_and_refuses_the_others() {
    let exchanges = [
        ("Hc-1", "OK"),
        ("bs", "T05thread:p10.10;"),
        // `0* ` is the run-length encoding of four zeros.
        ("bc", "T05thread:p10.10;swbreak:;0f:34120* ;"),
        ("g", "E.The result of the function is not known here"),
        ("vCont;c", "N"),
    ];
    let stops = [StopReason::Stepped, StopReason::SoftwareBreakpoint, StopReason::NoneResumed];
    assert_eq!(converse(GDB, &stops, &exchanges), ["reverse-step 10", "reverse-continue 10"]);
}

#[test]
fn detaching_from_the_child_of_a_fork_stays_with_the_parent() {
    let exchanges = [
        ("vCont;c", "T05thread:p10.10;fork:p20.20;"),
        ("Tp20.20", "OK"),
        ("vCont;c:p10.-1", "T00thread:p10.10;"),
        ("Hgp20.20", "OK"),
        ("z0,100,4", "OK"),
        ("M100,1:00", "E79"),
        ("D;20", "OK"),
        ("vCont;c:p10.-1", "W00"),
    ];
    assert_eq!(converse(GDB, &[StopReason::Forked(CHILD), StopReason::Exited(0)], &exchanges), ["detach 20"]);
}

#[test]
fn detaching_from_the_parent_of_a_fork_follows_the_child_with_its_breakpoints() {
    let exchanges = [
        ("vCont;c", "T05thread:p10.10;fork:p20.20;"),
        ("Hgp20.20", "OK"),
        ("Z0,200,4", "OK"),
        ("D;10", "OK"),
        ("vCont;c:p20.-1", "T05thread:p20.20;exec:2f61;"),
    ];
    let stops = [StopReason::Forked(CHILD), StopReason::Executed];
    assert_eq!(converse(GDB, &stops, &exchanges), ["follow 20", "insert 200"]);
}

#[test]
fn resuming_the_child_of_a_vfork_follows_it_and_keeps_the_parent_until_gdb_detaches() {
    let exchanges = [
        ("vCont;c", "T05thread:p10.10;vfork:p20.20;"),
        ("vCont;c:p20.-1", "T05thread:p20.20;exec:2f61;"),
        ("Hgp10.10", "OK"),
        ("z0,100,4", "OK"),
        ("vCont;c:p10.-1", "T00thread:p10.10;"),
        ("vCont;c:p20.-1", "W03;process:20"),
        ("D;10", "OK"),
    ];
    let stops = [StopReason::Vforked(CHILD), StopReason::Executed, StopReason::Exited(3)];
    assert_eq!(converse(GDB, &stops, &exchanges), ["follow 20", "detach 10"]);
}
