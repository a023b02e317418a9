//! The backtraces that etmdb gives going backward, against those of a live GDB on plain QEMU going forward.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::cross::{Program, SYSROOT};
use crate::harness::need;
use crate::support::{TIME_LIMIT, gdb};

pub const HELPERS: &str = concat!("source ", env!("CARGO_MANIFEST_DIR"), "/tests/support/backtraces.py");
const PASS_SIGNALS: &str = "handle SIGUSR1 SIGUSR2 SIGSEGV nostop noprint pass";

pub struct Point {
    /// With its mnemonic.
    pub pc: String,
    pub frames: Vec<String>,
    /// The nameless function of glibc that is on the stack, if it is one of those in backtraces.py.
    mark: String,
}

impl Point {
    fn all(transcript: &str) -> Vec<Self> {
        let points = transcript.lines().filter_map(|line| {
            let ["point", pc, frames, mark] = line.split('\t').collect::<Vec<_>>()[..] else { return None };
            Some(Self { pc: pc.into(), frames: frames.split(" < ").map(Into::into).collect(), mark: mark.into() })
        });
        points.collect()
    }

    pub fn functions(&self) -> Vec<&str> {
        self.frames.iter().map(|frame| frame.rsplit_once(':').map_or(frame.as_str(), |(name, _)| name)).collect()
    }

    pub fn reaches_main(&self) -> bool {
        self.functions().iter().any(|name| matches!(*name, "main" | "closures::main"))
    }

    fn is_in(&self, names: &[&str]) -> bool {
        // A nameless helper counts as its caller.
        let named = self.functions().into_iter().take(2).find(|&function| function != "??");
        named.is_some_and(|function| names.iter().any(|name| function.contains(name)))
    }
}

struct Qemu(Child);

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// `qemu` is the emulator to run, with its environment.
pub fn live_points(mut qemu: Command, sysroot: &str, path: &Path, args: &[String], addresses: &str) -> Vec<Point> {
    let socket = path.with_extension("socket");
    qemu.args(["-L", sysroot, "-g"]).arg(&socket).arg(path).args(args);
    let _qemu = Qemu(qemu.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    let start = Instant::now();
    while !socket.exists() {
        assert!(start.elapsed() < TIME_LIMIT, "QEMU did not start");
        std::thread::sleep(Duration::from_millis(5));
    }
    // This GDB reads files itself: the system's libraries from the sysroot, and the test's from beside the program.
    Point::all(&gdb::run(&[
        &format!("set sysroot {sysroot}"),
        &format!("set solib-search-path {}", path.parent().unwrap().display()),
        &format!("file {}", path.display()),
        &format!("target remote {}", socket.display()),
        HELPERS,
        PASS_SIGNALS,
        "tbreak *begin",
        "continue",
        &format!("python set_points({addresses})"),
        "break *done",
        "continue",
    ]))
}

/// Why the two differ, where either live GDB is wrong or etmdb's backtrace is right as far as it goes.
fn explain(live: &Point, past: &Point) -> Option<&'static str> {
    let stops_early = live.frames.starts_with(&past.frames);
    let in_coroutine =
        live.functions().iter().any(|name| ["produce", "consume", "yield", "__startcontext"].contains(name));
    if live.frames[0] != past.frames[0] {
        None
    } else if ["resolver", "plt-header"].contains(&past.mark.as_str()) && past.reaches_main() {
        Some("live GDB goes astray in lazy binding")
    } else if past.mark == "plt-header" && stops_early {
        Some("etmdb stops at the caller in the PLT's header")
    } else if live.pc.ends_with(" ret") && live.frames.len() > 1 && past.frames[1..].ends_with(&live.frames[1..]) {
        Some("live GDB skips the caller at a return that no table describes")
    } else if in_coroutine && stops_early {
        Some("etmdb stops early in a coroutine, whose outer frames the trace does not show")
    } else if live.functions() == ["??", "??"] && live.frames[1] <= live.frames[0] && stops_early {
        Some("live GDB takes the start of a coroutine for its own caller")
    } else if past.mark == "longjmp" && (stops_early || past.reaches_main()) {
        Some("the unwind table of longjmp describes the jump buffer")
    } else if live.is_in(&["without_tables"]) && past.functions() == ["without_tables", "main"] {
        Some("live GDB goes astray in an epilogue that has no unwind table")
    } else if live.is_in(&["setcontext", "_Unwind_R", "uw_install_context"]) && past.reaches_main() {
        Some("live GDB sees saved registers that are half way through being switched")
    } else {
        None
    }
}

fn compare(label: &str, program: &Program, has_script: bool) {
    // Other CPUs make libc choose other routines, and QEMU gives a live GDB no way to strip signed addresses.
    let own_only = if program.cpu == "cortex-a57" { "False" } else { "True" };
    let transcript = program.debug(&[
        if has_script { gdb::LOAD_SCRIPT } else { "echo" },
        HELPERS,
        PASS_SIGNALS,
        "tbreak *done",
        "continue",
        &format!("python set_points(choose_points({own_only}))"),
        "break *begin",
        "reverse-continue",
    ]);
    let live = |addresses: &str| {
        let mut qemu = Command::new("qemu-aarch64");
        program.environment(&mut qemu).env("QEMU_CPU", "cortex-a57");
        live_points(qemu, SYSROOT, &program.path, &program.args, addresses)
    };
    judge(label, &transcript, live, explain);
}

/// Compares the points in etmdb's `transcript` with those that `live` finds at the same addresses.
pub fn judge(
    label: &str,
    transcript: &str,
    live: impl FnOnce(&str) -> Vec<Point>,
    explain: impl Fn(&Point, &Point) -> Option<&'static str>,
) {
    let addresses =
        transcript.lines().find_map(|line| line.strip_prefix("points\t")).unwrap_or_else(|| panic!("{transcript}"));
    let (live, mut past) = (live(addresses), Point::all(transcript));
    past.reverse();
    let first_other_pc = live.iter().zip(&past).position(|(live, past)| live.pc != past.pc);
    assert_eq!(
        (first_other_pc, past.len()),
        (None, live.len()),
        "{label}: the runs stopped at different points:\n{transcript}"
    );
    assert!(live.len() >= 50, "{label}: only {} points", live.len());

    let mut explained = std::collections::BTreeMap::<_, usize>::new();
    let mut unexplained = String::new();
    for (live, past) in live.iter().zip(&past).filter(|(live, past)| live.frames != past.frames) {
        match explain(live, past) {
            Some(reason) => *explained.entry(reason).or_default() += 1,
            None => {
                unexplained +=
                    &format!("{}\n  live: {}\n  past: {}\n", live.pc, live.frames.join(" < "), past.frames.join(" < "))
            }
        }
    }
    // Written directly, so that the figures show although the test passes.
    let reasons: String = explained.iter().map(|(reason, count)| format!("; {count} where {reason}")).collect();
    crate::harness::report(&format!("backtraces of {label}: {} points{reasons}", live.len()));
    assert!(unexplained.is_empty(), "{label}:\n{unexplained}");
}

const BUILDS: [&[&str]; 4] = [
    &["-O0", "-static"],
    &["-O2", "-fomit-frame-pointer", "-static"],
    &["-O0", "-pie"],
    &["-O2", "-fomit-frame-pointer", "-pie"],
];

/// The last build also has the script, whose unwinder also gets through the header of the PLT.
fn compare_builds(name: &str) {
    for flags in BUILDS {
        compare(&format!("{name} {}", flags.join(" ")), &need!(Program::build(name, flags)), flags == BUILDS[3]);
    }
}

#[test]
fn calls() {
    compare_builds("calls.c");
}

#[test]
fn signals_longjmp_and_coroutines() {
    compare_builds("jumps.c");
}

#[test]
fn cpp_exceptions() {
    compare_builds("throws.cpp");
}

#[test]
fn libraries_that_are_unloaded() {
    for (flags, strip) in [(BUILDS[2], "-g"), (BUILDS[3], "-s")] {
        let program = need!(Program::build("linking.c", flags));
        let library = program.compile("plugin.c", "plugin.so", &[flags[0], strip, "-shared", "-fPIC"]);
        compare(&format!("linking.c {} {strip}", flags.join(" ")), &program.with_args(&[&library]), flags == BUILDS[3]);
    }
}

#[test]
fn pointer_authentication() {
    let program = need!(Program::build("calls.c", &["-O2", "-static", "-mbranch-protection=pac-ret"]));
    compare(
        "calls.c -O2 -mbranch-protection=pac-ret",
        &Program { cpu: "max,sve=off,pauth-impdef=on", ..program },
        false,
    );
}

#[test]
fn rust() {
    for flags in [["-Copt-level=0", "-Ctarget-feature=+crt-static"], ["-Copt-level=2", "-Crelocation-model=pie"]] {
        compare(&format!("closures.rs {}", flags.join(" ")), &need!(Program::build("closures.rs", &flags)), false);
    }
}
