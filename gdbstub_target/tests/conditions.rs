//! Bytecode that GDB's compiler seldom or never makes. tests/host has the conditions that it does make.

use etmdb_core::{Address, Architecture, Condition, Register, ThreadState};
use gdbstub_target::Conditions;

/// A thread with -5 in w0, and nothing else known but the bytes 1 to 8 at 0x10.
struct Sparse;

impl ThreadState for Sparse {
    fn register(&mut self, register: Register) -> Option<u64> {
        (register.0 == 0).then_some(0xffff_fffb)
    }

    fn read(&mut self, address: Address, buffer: &mut [u8]) -> bool {
        buffer.copy_from_slice(&[1, 2, 3, 4, 5, 6, 7, 8][..buffer.len()]);
        address.0 == 0x10
    }

    fn is_unmapped(&mut self, _: Address) -> bool {
        true
    }
}

fn parse(expressions: &[&str]) -> Option<Conditions> {
    let item = |digits: String| format!("X{:x},{digits}", digits.len() / 2);
    let text: String = expressions.iter().map(|expression| item(expression.replace(' ', ""))).collect();
    Conditions::parse(&text, Architecture::BASE_AARCH64)
}

fn may_hold(expressions: &[&str]) -> bool {
    parse(expressions).unwrap().may_hold(&mut Sparse)
}

#[test]
fn instructions_compute_what_the_manual_says() {
    for (code, result) in [
        ("2210 18", 0x0201),
        ("2210 1a", 0x0807_0605_0403_0201),
        ("22f9 1608 2202 05", -3),
        ("22f9 1608 2202 07", -1),
        ("22f9 1608 2202 08", 1),
        ("22f8 1608 2201 0a", -4),
        ("22f8 1608 223c 0b", 15),
        ("2201 2202 2203 33 29 29", 3),
        ("2201 2202 2203 33", 2),
        ("2201 2202 2203 3202", 1),
        ("2205 2203 11 12 2a04", 9),
        ("260000 1620", -5_i64),
    ] {
        // The expression is false only if the result is as expected, and is not in doubt.
        assert!(!may_hold(&[&format!("{code} 25{result:016x} 13 0e 27")]), "{code}");
        assert!(may_hold(&[&format!("{code} 25{result:016x} 13 27")]), "{code}");
    }
}

#[test]
fn any_expression_is_enough() {
    assert!(!may_hold(&["2200 27", "2200 27"]));
    assert!(may_hold(&["2200 27", "2201 27"]));
}

#[test]
fn a_result_in_doubt_is_a_stop() {
    let too_deep = "2200".repeat(65);
    for code in [
        "260001",
        "260022",
        "2211 17",
        "2201 2200 06",
        "258000000000000000 22ff 1608 05",
        "2201 2240 09",
        "2c0001",
        "02",
        "210000",
        &too_deep,
        // It is -5 if it is an `int`.
        "260000 2200 14",
    ] {
        assert!(may_hold(&[&format!("{code} 29 2200 27")]), "{code}");
    }
}

#[test]
fn malformed_bytecode_is_refused() {
    for code in ["", "2200", "ff 27", "27 2300", "2200 210001", "210009", "2200 1600 27", "3400000527"] {
        assert!(parse(&[code]).is_none(), "{code}");
    }
    for text in ["", "X2,27", "X1,2", "X1,zz", "Y1,27", "X1,27;cmds:0,X1,27"] {
        assert!(Conditions::parse(text, Architecture::Arm).is_none(), "{text}");
    }
}
