//! What trace shows of the times that its tracer was started.

use std::ops::ControlFlow;

use crate::decode::{self, Chunk, Framing, Protocol, TraceId, Tracer, first_bytes};

pub const ASYNC: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x80];

const EXTENSION: u8 = 0x00;
const TRACE_INFO: u8 = 0x01;
const TIMESTAMP: u8 = 0x02;
const TIMESTAMP_WITH_CYCLES: u8 = 0x03;
const TRACE_ON: u8 = 0x04;
const IGNORE: u8 = 0x70;
const TIMESTAMP_MARKER: u8 = 0x88;

/// Whether this is the start of a slice, as opposed to what a wrap left of one. It may hold no trace at all.
pub fn opens_with_async(bytes: &[u8], framing: Framing, tracer: Tracer) -> bool {
    const TRBE_PADDING: u8 = 0x70;
    let opening: Option<Vec<u8>> = match framing {
        Framing::Raw(_) => {
            Some(bytes.iter().copied().skip_while(|&byte| byte == TRBE_PADDING).take(ASYNC.len()).collect())
        }
        Framing::Frames => first_bytes(bytes, tracer.id, ASYNC.len()),
    };
    // That of ETMv3 and PTM has five zeros or more.
    let most_left_out = if let Protocol::Etm3(_) = tracer.protocol { 6 } else { 0 };
    opening.is_some_and(|opening| opening.is_empty() || (0..=most_left_out).any(|n| opening.starts_with(&ASYNC[n..])))
}

/// A start is an A-sync that leads to Trace On, or to nothing. A periodic one leads straight on to more execution.
#[derive(Default)]
pub struct Openings {
    pub slices: usize,
    /// Whether any of them reached traced code.
    pub ran: bool,
}

impl Openings {
    pub fn of(chunk: &Chunk, source: TraceId) -> Self {
        let mut stream = Vec::new();
        let _ = decode::split_chunk(chunk, source, |bytes, _| {
            stream.extend_from_slice(bytes);
            ControlFlow::Continue(())
        });
        // No other packets can spell an A-sync, so there is no need to parse them.
        let syncs = (0..stream.len()).filter_map(|at| stream[at..].strip_prefix(&ASYNC));
        let mut openings = Self::default();
        for header in syncs.map(first_of_substance) {
            openings.slices += usize::from(matches!(header, None | Some(EXTENSION | TRACE_ON)));
            openings.ran |= header == Some(TRACE_ON);
        }
        openings
    }
}

/// The header of the first packet that is not a part of every synchronisation.
fn first_of_substance(mut bytes: &[u8]) -> Option<u8> {
    let skip_field = |bytes: &mut &[u8], longest: usize| {
        let length = bytes.iter().take(longest - 1).take_while(|&&byte| byte & 0x80 != 0).count() + 1;
        bytes.split_off(..length).map(drop)
    };
    loop {
        match *bytes.split_off_first()? {
            TRACE_INFO => {
                let sections = (bytes.first()? & 0x7f).count_ones();
                (0..=sections).try_for_each(|_| skip_field(&mut bytes, 5))?;
            }
            TIMESTAMP => skip_field(&mut bytes, 9)?,
            TIMESTAMP_WITH_CYCLES => [9, 3].into_iter().try_for_each(|longest| skip_field(&mut bytes, longest))?,
            IGNORE | TIMESTAMP_MARKER => {}
            header => return Some(header),
        }
    }
}
