//! Which QEMU the emulator runs, and what it says of one that it cannot use.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::{Program, refusal};
use crate::support::assert_in_order;

/// Writes a stand-in for a QEMU that lists these options, and fails to start any program.
fn write_qemu(path: &Path, version: &str, options: &str) {
    let script = format!(
        "#!/bin/sh\n\
         case $1 in\n\
         -version) echo 'qemu-aarch64 version {version}' ;;\n\
         -help) printf 'Options:\\n{options}' ;;\n\
         *) exit 1 ;;\n\
         esac\n"
    );
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, script).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

const WITH_PLUGINS: &str = r"-g port\n-plugin file\n";
const STATIC: &str = r"-g port\n";

#[test]
fn one_that_cannot_serve_is_refused_with_the_cause_and_the_remedy() {
    let program = Program::build("echo.c", &["-static"]);
    let under = |qemu: &Path| refusal(|command| command.env("ETMDB_QEMU", qemu).arg("--").arg(&program.path));
    let remedy = "Run `etmdb install-qemu` to get one, and unset ETMDB_QEMU.";
    assert_in_order(&under("no-such-qemu".as_ref()), &["cannot run no-such-qemu", remedy]);
    assert_in_order(&under("true".as_ref()), &["true does not answer -version as QEMU does", remedy]);

    let qemu = program.directory.path().join("qemu");
    for (version, options, cause) in [
        ("10.0.13 (Debian 1:10.0.13+ds-0+deb13u1)", STATIC, "(QEMU 10.0) cannot load plugins"),
        ("6.2.0 (Debian 1:6.2+dfsg-2ubuntu6)", WITH_PLUGINS, "is QEMU 6.2, which is too old"),
        ("12.0.0", WITH_PLUGINS, "QEMU 12.0 is newer than etmdb knows"),
    ] {
        write_qemu(&qemu, version, options);
        assert_in_order(&under(&qemu), &[cause, remedy]);
    }

    // Another QEMU would not help here.
    write_qemu(&qemu, "7.2.22", WITH_PLUGINS);
    let message = under(&qemu);
    assert!(message.contains("(QEMU 7.2) did not start the program") && !message.contains("install"), "{message}");
}

#[test]
fn the_named_one_comes_first_then_the_installed_one_then_the_one_on_the_path() {
    let program = Program::build("echo.c", &["-static"]);
    let home = program.directory.path();
    let chosen = |named: &Path| {
        refusal(|command| {
            command.env_clear().env("HOME", home).env("PATH", home.join("bin")).env("ETMDB_QEMU", named);
            command.arg("--").arg(&program.path)
        })
    };
    write_qemu(&home.join("bin/qemu-aarch64"), "1.0.0", STATIC);
    assert_in_order(&chosen("".as_ref()), &["is QEMU 1.0,"]);
    write_qemu(&home.join(".local/share/etmdb/qemu/bin/qemu-aarch64"), "2.0.0", STATIC);
    assert_in_order(&chosen("".as_ref()), &["is QEMU 2.0,"]);
    write_qemu(&home.join("named"), "3.0.0", STATIC);
    assert_in_order(&chosen(&home.join("named")), &["is QEMU 3.0,"]);
}
