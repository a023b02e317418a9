//! What is known of the program at the other end of the connection.

use gdbstub_target::ClientKind;

use super::unwinder::{Unwinder, UnwinderStyle};

/// What a client has shown that it is and can do. Each fact is independent, and holds once it has been learnt.
#[derive(Clone, Copy, Default)]
pub struct Profile {
    pub kind: ClientKind,
    /// Whether it is GDB 15 or later.
    pub is_recent_gdb: bool,
    /// Whether it has loaded gdb/etmdb.py.
    pub has_script: bool,
    /// Whether the script has found that GDB prints to a terminal.
    pub has_terminal: bool,
    /// Whether it is told of this process's forks and execs.
    pub hears_of_events: bool,
}

impl Profile {
    pub fn is_gdb(self) -> bool {
        self.kind == ClientKind::Gdb
    }

    /// Returns how the client unwinds. The frame builder must be told whenever this may have changed.
    pub fn unwinder(self) -> UnwinderStyle {
        let unwinder = match self.kind {
            _ if self.has_script => Unwinder::Script,
            ClientKind::Gdb => Unwinder::Gdb,
            ClientKind::Lldb | ClientKind::Other => Unwinder::Other,
        };
        UnwinderStyle { unwinder, sees_returns: self.is_recent_gdb }
    }

    /// Returns what is kept when the client runs or attaches to another process.
    pub fn for_next_process(self) -> Self {
        Self { hears_of_events: false, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recent_gdb_unwinds_its_next_process_in_the_same_way() {
        let profile = Profile { kind: ClientKind::Gdb, is_recent_gdb: true, ..Profile::default() };
        assert!(profile.for_next_process().unwinder() == profile.unwinder());
    }
}
