//! Packets on the wire: `$BODY#CHECKSUM`, with acknowledgements and interrupts between them.

use std::fmt::Write;

/// The largest packet that we tell GDB to send. Host I/O is slow with less.
pub const PACKET_SIZE: usize = 64 << 10;

/// One unit of what a client sends.
#[derive(Debug, PartialEq, Eq)]
pub enum Input {
    /// The body of a packet whose checksum is right.
    Packet(Vec<u8>),
    /// A packet with a wrong checksum, or one that is too long.
    Damaged,
    /// GDB did not get our last packet whole.
    Resend,
    /// The user has pressed Ctrl-C.
    Interrupt,
}

/// Finds the input in a stream of bytes. Anything else is ignored.
#[derive(Default)]
pub struct Splitter {
    /// The bytes since `$`, or `None` between packets.
    packet: Option<Vec<u8>>,
}

impl Splitter {
    /// Takes the next byte, and returns the input that it completes, if any.
    pub fn push(&mut self, byte: u8) -> Option<Input> {
        if byte == b'$' {
            self.packet = Some(Vec::new());
            return None;
        }
        let Some(packet) = &mut self.packet else {
            return match byte {
                0x03 => Some(Input::Interrupt),
                b'-' => Some(Input::Resend),
                _ => None,
            };
        };
        packet.push(byte);
        let input = match packet.as_slice() {
            [body @ .., b'#', high, low] if unhex(&[*high, *low]) == Some(vec![checksum(body)]) => {
                Input::Packet(body.to_vec())
            }
            [.., b'#', _, _] => Input::Damaged,
            _ if packet.len() > PACKET_SIZE + 2 => Input::Damaged,
            _ => return None,
        };
        self.packet = None;
        Some(input)
    }
}

fn checksum(body: &[u8]) -> u8 {
    body.iter().fold(0, |sum, &byte| sum.wrapping_add(byte))
}

/// Returns the packet with this body, as it is sent.
pub fn frame(body: &[u8]) -> Vec<u8> {
    [b"$", body, format!("#{:02x}", checksum(body)).as_bytes()].concat()
}

/// Returns two hexadecimal digits for each byte.
pub fn hex(bytes: &[u8]) -> String {
    let mut text = String::new();
    for byte in bytes {
        let _ = write!(text, "{byte:02x}");
    }
    text
}

/// Returns the bytes that pairs of hexadecimal digits stand for.
pub fn unhex(text: &[u8]) -> Option<Vec<u8>> {
    text.chunks(2).map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok()).collect()
}

/// Returns the packets that print `text` on GDB's console.
pub fn console_packets(text: &str) -> impl Iterator<Item = Vec<u8>> {
    text.as_bytes().chunks(4096).map(|piece| format!("O{}", hex(piece)).into_bytes())
}

/// Returns the reply `E.REASON`, which GDB quotes to the user.
pub fn error_with_text(reason: &impl ToString) -> Vec<u8> {
    let plain = |byte| if matches!(byte, b' '..=b'~') && !b"$#}*".contains(&byte) { byte } else { b'?' };
    b"E.".iter().copied().chain(reason.to_string().bytes().map(plain)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_packets_among_noise() {
        let mut splitter = Splitter::default();
        let inputs: Vec<_> = b"+junk$g#67\x03$g#00-$cut$?#3f".iter().filter_map(|&byte| splitter.push(byte)).collect();
        let packet = |body: &[u8]| Input::Packet(body.to_vec());
        assert_eq!(inputs, [packet(b"g"), Input::Interrupt, Input::Damaged, Input::Resend, packet(b"?")]);
    }
}
