//! Messages for the user on standard error.

use std::io::{self, Write};

/// Prints a line for the user that is not part of the output.
pub fn tell(message: impl std::fmt::Display) {
    // A closed standard error is no reason to stop, least of all with a process attached.
    let _ = writeln!(io::stderr(), "etmdb: {message}");
}
