//! Which users of this machine may connect to a server on loopback. Whoever does can act with the server's rights.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::{env, fs};

use nix::unistd::{Uid, User};

use super::messages::tell;

/// How often the tables are read. The kernel lists its sockets a page at a time, and may skip one while others close.
const ATTEMPTS: usize = 3;

/// The users who may connect.
pub struct LocalUsers {
    admitted: BTreeSet<u32>,
    /// The refusals that the server has printed. It prints each once, so that nobody can flood its terminal.
    reported: BTreeSet<String>,
}

impl LocalUsers {
    /// Admits the server's own user, root, the user behind sudo, and `others`.
    pub fn new(others: &[u32]) -> Self {
        let mut admitted = BTreeSet::from([Uid::effective().as_raw(), 0]);
        admitted.extend(env::var("SUDO_UID").ok().and_then(|uid| uid.parse::<u32>().ok()));
        admitted.extend(others);
        Self { admitted, reported: BTreeSet::new() }
    }

    /// Admits a client, or returns the reason for refusing it, which is also printed.
    pub fn check(&mut self, client: &TcpStream) -> Result<(), String> {
        let reason = match owner_of_peer(client) {
            Some(uid) if self.admitted.contains(&uid) => return Ok(()),
            // Looking up a name would let a stranger make us wait for, or crash in, the system's name services.
            Some(uid) => format!("user {uid} may not use this server. To let them, start it with --allow-user {uid}"),
            None => "/proc/net/tcp does not say whose connection this is. If that persists, use --stdio".into(),
        };
        if self.reported.insert(reason.clone()) {
            tell(format_args!("Refused a connection: {reason}."));
        }
        Err(reason)
    }
}

/// Reads the value of `--allow-user`: a name or a number.
pub fn parse_user(text: &str) -> Result<u32, String> {
    match User::from_name(text) {
        Ok(Some(user)) => Ok(user.uid.as_raw()),
        _ => text.parse().map_err(|_| "this machine has no such user. Give a name or a numeric ID".into()),
    }
}

/// Returns the user who made the socket at the other end of a connection within this machine.
fn owner_of_peer(client: &TcpStream) -> Option<u32> {
    let (theirs, ours) = (client.peer_addr().ok()?, client.local_addr().ok()?);
    // An IPv6 socket can connect to an IPv4 address, so both tables count for either kind.
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].repeat(ATTEMPTS);
    tables.into_iter().find_map(|table| owner(&fs::read_to_string(table).ok()?, theirs, ours))
}

/// Finds the owner of the socket with these ends in one of the kernel's tables.
fn owner(table: &str, local: SocketAddr, remote: SocketAddr) -> Option<u32> {
    let ends = [local, remote].map(|end| Some((end.ip().to_canonical(), end.port())));
    table.lines().find_map(|line| {
        let [_, local, remote, _, _, _, _, uid, _, inode, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        // A socket that has been closed has no inode, and is listed as root's.
        if inode != "0" && [parse_end(local), parse_end(remote)] == ends { uid.parse().ok() } else { None }
    })
}

/// Reads `ADDRESS:PORT` in hexadecimal. The address is printed as 32-bit words in the machine's byte order.
fn parse_end(text: &str) -> Option<(IpAddr, u16)> {
    let (digits, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..digits.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(digits.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(short) => IpAddr::from(short),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some((address.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    fn connection() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (client, listener.accept().unwrap().0)
    }

    #[test]
    fn only_the_listed_users_are_admitted() {
        let (_client, accepted) = connection();
        assert_eq!(LocalUsers::new(&[]).check(&accepted), Ok(()));
        let mut nobody = LocalUsers { admitted: BTreeSet::new(), reported: BTreeSet::new() };
        assert!(nobody.check(&accepted).unwrap_err().contains("--allow-user"));
    }

    #[test]
    fn a_client_that_has_closed_its_socket_does_not_pass_for_root() {
        let (client, accepted) = connection();
        drop(client);
        // Another test's child may hold a copy of the socket until it executes its program.
        let is_gone = |_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            owner_of_peer(&accepted).is_none()
        };
        assert!((0..1000).any(is_gone));
    }

    #[test]
    fn the_owner_is_that_of_the_clients_end_in_either_family() {
        let table = "\
            sl local_address remote_address st tx_queue rx_queue tr tm->when retrnsmt uid timeout inode\n\
            0: 0100007F:04D2 0100007F:9C40 01 0:0 0:0 0 0 0 11\n\
            1: 0000000000000000FFFF00000100007F:9C40 0000000000000000FFFF00000100007F:04D2 01 0:0 0:0 0 1000 0 12\n\
            2: 00000000000000000000000001000000:9C40 00000000000000000000000001000000:04D2 01 0:0 0:0 0 1001 0 13\n";
        let find = |local: &str, remote: &str| owner(table, local.parse().unwrap(), remote.parse().unwrap());
        assert_eq!(find("127.0.0.1:40000", "127.0.0.1:1234"), Some(1000));
        assert_eq!(find("[::1]:40000", "[::1]:1234"), Some(1001));
        assert_eq!(find("127.0.0.2:40000", "127.0.0.1:1234"), None);
    }
}
