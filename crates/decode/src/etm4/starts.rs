//! Counts the times that a tracer was started, from its trace.
//!
//! A start is a synchronisation point that leads to Trace On, or to nothing. A periodic point can look just the same,
//! and so can the recovery from an overflow. Whatever may be one of those is not counted.

use super::packet::Packet;
use super::{Config, Parser};
use crate::reader::{Alignment, PacketHandler, PacketReader};

/// Linux asks for a periodic point every 4,096 bytes. The tracer's own count may be ahead by a few packets.
const SHORTEST_PERIOD: u64 = 4096 - 256;

/// Returns how many starts the stream of one source is sure to hold.
pub fn count_starts(stream: &[u8], config: Config) -> usize {
    let mut counter = StartCounter::default();
    PacketReader::new(Parser::new(config)).feed(stream, &mut counter);
    counter.starts
}

#[derive(Default)]
struct StartCounter {
    starts: usize,
    /// The offset of the last A-sync.
    last_sync: Option<u64>,
    /// Whether the last thing traced was anything but an exception. A time slice ends in the kernel.
    may_be_running: bool,
}

impl PacketHandler<Parser> for StartCounter {
    fn packet(&mut self, offset: u64, packet: Packet) {
        match packet {
            Packet::Alignment(Alignment::ASync) => {
                let is_start = match self.last_sync.replace(offset) {
                    Some(last) => !self.may_be_running && offset - last < SHORTEST_PERIOD,
                    None => true,
                };
                self.starts += usize::from(is_start);
            }
            Packet::Exception { .. } => self.may_be_running = false,
            Packet::Atoms(_) | Packet::TraceOn | Packet::Overflow | Packet::Alignment(_) => self.may_be_running = true,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::etm4::ASYNC;

    const INFO: &[u8] = &[0x01, 0x01, 0x00];
    const ADDRESS: &[u8] = &[0x95, 0x10];
    const ON: &[u8] = &[0x04];
    const ATOM: &[u8] = &[0xf7];
    const EXCEPTION: &[u8] = &[0x06, 0x05, 0x95, 0x11];
    const OVERFLOW: &[u8] = &[0x00, 0x05];

    fn count(parts: &[&[u8]]) -> usize {
        count_starts(&parts.concat(), Config::default())
    }

    fn slice(atoms: usize) -> Vec<u8> {
        [&ASYNC, INFO, ON, ADDRESS, &ATOM.repeat(atoms), EXCEPTION].concat()
    }

    #[test]
    fn a_cortex_a53_starts_with_an_address_and_may_end_there() {
        let in_kernel = [&ASYNC, INFO, ADDRESS].concat();
        let in_program = [&in_kernel, ON, ADDRESS, ATOM, EXCEPTION].concat();
        assert_eq!(count(&[&in_program, &in_kernel, &in_kernel, &in_program]), 4);
    }

    #[test]
    fn a_periodic_point_is_no_start_even_with_trace_on() {
        assert_eq!(count(&[&ASYNC, INFO, ON, ADDRESS, ATOM, &slice(1), &slice(1)]), 2);
    }

    #[test]
    fn a_point_that_is_due_while_the_thread_is_in_the_kernel_is_no_start() {
        assert_eq!(count(&[&slice(3000), &slice(1)]), 2);
        assert_eq!(count(&[&slice(4090), &slice(1)]), 1);
    }

    #[test]
    fn the_recovery_from_an_overflow_is_no_start() {
        assert_eq!(count(&[&slice(1), OVERFLOW, &slice(1)]), 1);
    }
}
