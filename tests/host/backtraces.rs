//! The backtraces that etmdb gives going backward, against a shadow stack from plain QEMU's log and against a live GDB.

mod judge;
mod points;
mod qemu;
mod shadow;

use crate::cross::Program;

/// Whether GDB loads gdb/etmdb.py, whose unwinder gets through some places where GDB's own stops.
#[derive(Clone, Copy, PartialEq)]
enum Script {
    With,
    Without,
}

fn check(program: &Program, script: Script) {
    let has_signals = program.path.ends_with("jumps");
    std::thread::scope(|scope| {
        let log = scope.spawn(|| qemu::log(program, has_signals));
        let (points, past) = points::in_the_past(program, script);
        let live = points::live(program, &points);
        let blocks = qemu::blocks(log.join().unwrap(), points.done);
        judge::judge(&shadow::stacks_at(&points, &blocks), &past, &live, script);
    });
}

/// Makes a test of each build, so that they can run side by side.
macro_rules! builds {
    ($($(#[$attribute:meta])* $name:ident: $source:literal, $flags:literal, $script:ident;)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            let flags: Vec<_> = $flags.split(' ').collect();
            super::check(&super::Program::build($source, &flags), super::Script::$script);
        }
    )*};
}

/// The four usual builds of an AArch64 program.
macro_rules! usual_builds {
    ($source:literal) => {
        builds! {
            unoptimised_static: $source, "-O0 -static", Without;
            optimised_static: $source, "-O2 -fomit-frame-pointer -static", Without;
            unoptimised_pie: $source, "-O0 -pie", Without;
            optimised_pie_with_script: $source, "-O2 -fomit-frame-pointer -pie", With;
        }
    };
}

mod calls {
    usual_builds!("calls.c");
}

mod signals_longjmp_and_coroutines {
    usual_builds!("jumps.c");
}

mod cpp_exceptions {
    usual_builds!("throws.cpp");
}

mod rust {
    builds! {
        #[ignore = "needs Rust for AArch64: scripts/test --all"]
        unoptimised_static: "closures.rs", "-Copt-level=0 -Ctarget-feature=+crt-static", Without;
        #[ignore = "needs Rust for AArch64: scripts/test --all"]
        optimised_pie: "closures.rs", "-Copt-level=2 -Crelocation-model=pie", Without;
    }
}

mod aarch32 {
    builds! {
        arm_unoptimised_static: "calls.c", "-marm -O0 -static", Without;
        arm_optimised_pie_with_script: "calls.c", "-marm -O2 -pie", With;
        thumb_unoptimised_pie: "calls.c", "-mthumb -O0 -pie -Wl,-z,now", Without;
        thumb_optimised_static: "calls.c", "-mthumb -O2 -static", Without;
        thumb_from_exidx_alone: "calls.c", "-mthumb -O2 -static -g0 -funwind-tables", Without;
        arm_from_exidx_alone: "calls.c", "-marm -O0 -static -g0 -funwind-tables", Without;
        signals_longjmp_and_coroutines: "jumps.c", "-mthumb -O2 -static", Without;
    }
}

/// Builds a program that loads, calls and unloads a library.
fn with_library(flags: &[&str], library_flags: &[&str]) -> Program {
    let program = Program::build("linking.c", flags);
    let library = program.compile("plugin.c", "plugin.so", &[library_flags, &["-shared", "-fPIC"]].concat());
    program.with_args(&[&library])
}

#[test]
fn library_that_is_unloaded() {
    check(&with_library(&["-O0", "-pie"], &["-O0", "-g"]), Script::Without);
}

#[test]
fn stripped_library_that_is_unloaded_with_script() {
    check(&with_library(&["-O2", "-fomit-frame-pointer", "-pie"], &["-O2", "-s"]), Script::With);
}

#[test]
fn pointer_authentication() {
    let program = Program::build("calls.c", &["-O2", "-static", "-mbranch-protection=pac-ret"]);
    check(&Program { cpu: "max,sve=off,pauth-impdef=on", ..program }, Script::Without);
}
