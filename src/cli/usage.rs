//! Mistakes in usage that clap cannot see by itself.

use super::manual;

/// Prints the message with a subcommand's usage, and exits as clap does.
pub fn misuse(subcommand: &str, message: &str) -> ! {
    let mut command = manual::command();
    command.build();
    let mut command = command.find_subcommand(subcommand).unwrap_or(&command).clone();
    command.error(clap::error::ErrorKind::InvalidValue, message).exit()
}
