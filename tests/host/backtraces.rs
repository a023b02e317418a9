//! The backtraces that etmdb gives going backward, against those of a live GDB on plain QEMU going forward.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::cross::Program;
use crate::support::{TIME_LIMIT, gdb};

const HELPERS: &str = concat!("source ", env!("CARGO_MANIFEST_DIR"), "/tests/support/backtraces.py");
const PASS_SIGNALS: &str = "handle SIGUSR1 SIGUSR2 SIGSEGV nostop noprint pass";

struct Point {
    /// With its mnemonic.
    pc: String,
    frames: Vec<String>,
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

    fn functions(&self) -> Vec<&str> {
        self.frames.iter().map(|frame| frame.rsplit_once(':').map_or(frame.as_str(), |(name, _)| name)).collect()
    }

    /// Whether it is in code with no lines that the dynamic linker has called.
    fn is_in_library_set_up(&self) -> bool {
        self.frames[0].contains(":0x") && self.functions().iter().take(6).any(|name| *name == "_dl_catch_exception")
    }

    fn reaches_main(&self) -> bool {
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
fn live_points(mut qemu: Command, sysroot: &str, path: &Path, args: &[String], addresses: &str) -> Vec<Point> {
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
    } else if live.pc.ends_with(" ret") && past.frames.len() > 1 && past.reaches_main() && !live.reaches_main() {
        Some("live GDB skips main at a return that no table describes")
    } else if past.is_in_library_set_up() && past.reaches_main() && !live.reaches_main() {
        Some("live GDB goes astray in a library's _init or _fini, which no table describes")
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

/// The same for 32-bit programs.
fn explain_aarch32(live: &Point, past: &Point) -> Option<&'static str> {
    let known = past.frames.split(|frame| frame == "??:0xafff000").next().unwrap();
    let stops_early = live.frames.starts_with(known);
    let in_any =
        |names: &[&str]| live.functions().iter().any(|function| names.iter().any(|name| function.contains(name)));
    if live.frames[0] != past.frames[0] {
        None
    } else if !live.reaches_main() && (past.reaches_main() || stops_early) {
        Some("live GDB does not reach main")
    } else if past.frames[0].contains(":0x") && past.frames.get(2..) == live.frames.get(1..) {
        Some("live GDB skips the caller in a prologue or an epilogue that no table describes")
    } else if live.functions() == ["qsort", "tail_last", "main"] && past.functions() == ["qsort", "main"] {
        Some("live GDB takes a stale return address for the caller of qsort, which only main calls")
    } else if stops_early && in_any(&["produce", "consume", "yield", "longjmp"]) {
        Some("etmdb stops early in a coroutine or in longjmp")
    } else if stops_early && known.len() == 1 && past.frames.len() == 2 && known[0].contains(":0x") {
        Some("etmdb calls the caller unknown, in code that has no table and that it cannot follow")
    } else {
        None
    }
}

fn compare(label: &str, program: &Program, has_script: bool) {
    // Other CPUs make libc choose other routines, and QEMU gives a live GDB no way to strip signed addresses.
    let is_32_bit = program.triple.starts_with("arm");
    let own_only = if program.cpu == "cortex-a57" || is_32_bit { "False" } else { "True" };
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
        let (name, cpu) = if is_32_bit { ("qemu-arm", program.cpu) } else { ("qemu-aarch64", "cortex-a57") };
        let mut qemu = Command::new(name);
        program.environment(&mut qemu).env("QEMU_CPU", cpu);
        live_points(qemu, &format!("/usr/{}", program.triple), &program.path, &program.args, addresses)
    };
    judge(label, &transcript, live, if is_32_bit { explain_aarch32 } else { explain });
}

/// Compares the points in etmdb's `transcript` with those that `live` finds at the same addresses.
fn judge(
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
    println!("backtraces of {label}: {} points{reasons}", live.len());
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
        compare(&format!("{name} {}", flags.join(" ")), &Program::build(name, flags), flags == BUILDS[3]);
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
        let program = Program::build("linking.c", flags);
        let library = program.compile("plugin.c", "plugin.so", &[flags[0], strip, "-shared", "-fPIC"]);
        compare(&format!("linking.c {} {strip}", flags.join(" ")), &program.with_args(&[&library]), flags == BUILDS[3]);
    }
}

#[test]
fn pointer_authentication() {
    let program = Program::build("calls.c", &["-O2", "-static", "-mbranch-protection=pac-ret"]);
    compare(
        "calls.c -O2 -mbranch-protection=pac-ret",
        &Program { cpu: "max,sve=off,pauth-impdef=on", ..program },
        false,
    );
}

#[test]
fn rust() {
    for flags in [["-Copt-level=0", "-Ctarget-feature=+crt-static"], ["-Copt-level=2", "-Crelocation-model=pie"]] {
        compare(&format!("closures.rs {}", flags.join(" ")), &Program::build("closures.rs", &flags), false);
    }
}

fn compare_aarch32(name: &str, flags: &[&str], has_script: bool) {
    compare(&format!("{name} {}", flags.join(" ")), &Program::build(name, flags), has_script);
}

#[test]
fn aarch32_arm_builds() {
    compare_aarch32("calls.c", &["-marm", "-O0", "-static"], false);
    compare_aarch32("calls.c", &["-marm", "-O2", "-pie"], true);
}

#[test]
fn aarch32_thumb_builds() {
    compare_aarch32("calls.c", &["-mthumb", "-O0", "-pie", "-Wl,-z,now"], false);
    compare_aarch32("calls.c", &["-mthumb", "-O2", "-static"], false);
}

#[test]
fn aarch32_from_exidx_alone() {
    compare_aarch32("calls.c", &["-mthumb", "-O2", "-static", "-g0", "-funwind-tables"], false);
    compare_aarch32("calls.c", &["-marm", "-O0", "-static", "-g0", "-funwind-tables"], false);
}

#[test]
fn aarch32_signals_and_longjmp() {
    compare_aarch32("jumps.c", &["-mthumb", "-O2", "-static"], false);
}
