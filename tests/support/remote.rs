//! A bare client of the remote protocol, for what GDB would never send or would take too long over.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

pub struct Remote(BufReader<TcpStream>);

pub fn hex(text: &str) -> String {
    text.bytes().map(|byte| format!("{byte:02x}")).collect()
}

pub fn frame(body: &str) -> String {
    format!("${body}#{:02x}", body.bytes().fold(0, u8::wrapping_add))
}

impl Remote {
    /// Connects and says nothing.
    pub fn open(port: u16) -> Self {
        let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.set_read_timeout(Some(super::TIME_LIMIT)).unwrap();
        stream.set_write_timeout(Some(super::TIME_LIMIT)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    /// Connects as a debugger does.
    pub fn connect(port: u16) -> Self {
        let mut remote = Self::open(port);
        let features = remote.ask("qSupported:multiprocess+;swbreak+;fork-events+;vfork-events+;exec-events+");
        assert!(features.starts_with("PacketSize="), "{features}");
        assert_eq!(remote.ask("QStartNoAckMode"), "OK");
        remote
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.0.get_mut().write_all(bytes).unwrap();
    }

    /// Returns the next packet, or `None` once the server has closed the connection.
    pub fn receive(&mut self) -> Option<String> {
        let mut packet = Vec::new();
        let read = self.0.skip_until(b'$').and_then(|_| self.0.read_until(b'#', &mut packet));
        assert!(!read.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock), "no reply");
        self.0.read_exact(&mut [0; 2]).ok()?;
        let (mut body, mut bytes) = (Vec::new(), packet[..packet.len() - 1].iter().copied());
        while let Some(byte) = bytes.next() {
            match (byte, body.last().copied()) {
                (b'*', Some(last)) => body.extend(std::iter::repeat_n(last, usize::from(bytes.next()? - 29))),
                _ => body.push(byte),
            }
        }
        Some(String::from_utf8_lossy(&body).into_owned())
    }

    /// Sends a request, and returns the reply, after the text of any console output.
    pub fn ask(&mut self, request: &str) -> String {
        self.send(frame(request).as_bytes());
        let mut text = String::new();
        loop {
            let reply = self.receive().unwrap_or_else(|| panic!("the server hung up at {request}"));
            if reply == "OK" || !reply.starts_with('O') {
                return text + &reply;
            }
            let digits = &reply[1..];
            let byte = |at| char::from(u8::from_str_radix(&digits[at..at + 2], 16).unwrap());
            text.extend((0..digits.len()).step_by(2).map(byte));
        }
    }

    pub fn monitor(&mut self, command: &str) -> String {
        self.ask(&format!("qRcmd,{}", hex(command)))
    }
}
