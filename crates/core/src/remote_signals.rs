//! The numbers that the remote serial protocol gives to signals. The front end speaks it, and so does QEMU's stub.

use crate::Signal;

/// The protocol's number for each of Linux's signals 0 to 31.
const CLASSIC: [u8; 32] = [
    0, 1, 2, 3, 4, 5, 6, 10, 8, 9, 30, 11, 31, 13, 14, 15, UNKNOWN, 20, 19, 17, 18, 21, 22, 16, 24, 25, 26, 27, 28, 23,
    32, 12,
];
const UNKNOWN: u8 = 143;

/// Returns the number that stands for a signal in the protocol.
pub fn to_remote(signal: Signal) -> u8 {
    match signal.0 {
        number @ 0..=31 => CLASSIC[number as usize],
        32 => 77,
        number @ 33..=63 => number as u8 + 12,
        64 => 78,
        _ => UNKNOWN,
    }
}

/// Returns the signal that a number of the protocol stands for. `None` is no signal, or one that Linux does not have.
pub fn from_remote(number: u8) -> Option<Signal> {
    (1..=64).map(Signal).find(|&signal| to_remote(signal) == number)
}

#[cfg(test)]
mod tests {
    use gdbstub::common::Signal as Gdb;
    use nix::sys::signal::Signal as Linux;

    use super::*;

    #[test]
    fn names_agree_between_the_two_numberings() {
        for linux in Linux::iterator().filter(|&signal| signal != Linux::SIGSTKFLT) {
            let text = Gdb(to_remote(Signal(linux as i32))).to_string();
            assert!(text.starts_with(&format!("{linux} ")), "{linux} became {text}");
            assert_eq!(from_remote(to_remote(Signal(linux as i32))), Some(Signal(linux as i32)));
        }
        let real_time = [32, 33, 34, 63, 64].map(|number| Gdb(to_remote(Signal(number))));
        assert_eq!(real_time, [Gdb::SIG32, Gdb::SIG33, Gdb::SIG34, Gdb::SIG63, Gdb::SIG64]);
    }
}
