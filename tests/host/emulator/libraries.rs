//! A library has one name for GDB, while the process lives, after it has ended, and in the past.

use std::fs;
use std::process::Command;

use super::Program;
use crate::harness::Server;
use crate::support::succeed;

#[test]
fn an_exit_leaves_the_libraries_as_they_were() {
    for flags in [&[][..], &["-mthumb"]] {
        let program = Program::build("echo.c", flags);
        let mut gdb = program.serve(&[]).debug();
        gdb.run_all(&["tbreak main", "continue"]);
        let before = gdb.expect("info sharedlibrary", &["target:/lib/libc.so.6"]);
        let answer = gdb.expect("continue", &["The process exited"]);
        assert!(!answer.contains("warning"));
        assert_eq!(gdb.run("info sharedlibrary"), before);
        gdb.run("break printf");
        gdb.expect("reverse-continue", &["Breakpoint 2", "printf", "target:/lib/libc.so.6"]);
        assert_eq!(gdb.run("info sharedlibrary"), before);
    }
}

/// Returns a server for a program that loads and unloads `/lib/libplugin.so`, a link to a stripped library in a
/// sysroot.
fn serve_with_debug_file(program: &Program) -> Server {
    let build_id = "-Wl,--build-id=0x0123456789abcdef";
    let library = Program::build("library.c", &["-shared", "-fPIC", "-DFIRST", build_id]);
    let sysroot = program.directory.path().join("sysroot");
    let debug_file = sysroot.join("usr/lib/debug/.build-id/01/23456789abcdef.debug");
    fs::create_dir_all(debug_file.parent().unwrap()).unwrap();
    fs::create_dir(sysroot.join("lib")).unwrap();
    fs::copy(&library.path, debug_file).unwrap();
    succeed(Command::new("aarch64-linux-gnu-strip").arg(&library.path).arg("-o").arg(sysroot.join("lib/real.so")));
    std::os::unix::fs::symlink("real.so", sysroot.join("lib/libplugin.so")).unwrap();
    for name in ["ld-linux-aarch64.so.1", "libc.so.6"] {
        fs::copy(format!("{}/lib/{name}", crate::cross::SYSROOT), sysroot.join("lib").join(name)).unwrap();
    }
    Server::start("run", |command| {
        command.args(["--emulate", "--sysroot"]).arg(&sysroot).arg("--").arg(&program.path).arg("/lib/libplugin.so")
    })
}

#[test]
fn a_library_in_a_sysroot_keeps_its_name_and_its_debug_file_after_the_exit() {
    let program = Program::build("loader.c", &[]);
    let mut gdb = serve_with_debug_file(&program).debug();
    gdb.run_all(&["set debug-file-directory /usr/lib/debug", "set breakpoint pending on"]);
    gdb.expect("continue", &["The process exited"]);
    gdb.run("break first_work");
    gdb.expect("reverse-continue", &["Breakpoint 1, first_work", "library.c:"]);
    gdb.expect("info sharedlibrary", &["target:/lib/libplugin.so\n"]);
}
