//! A trace source's registers and a buffer's bytes, which snapshots and trace dumps describe alike.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_decode::{Chunk, CodeMap, Framing, Protocol, TraceId, Tracer, etm3, etm4, port};
use etmdb_image::map_file;

use super::error::SnapshotError;
use super::ini::Section;
use crate::framing::find_frames;

/// Why a source's trace is not decoded.
#[derive(Debug, thiserror::Error)]
pub enum SkipReason {
    #[error("snapshot.ini lists no such device")]
    NoDevice,
    #[error("{:.80} cannot be decoded", format!("{} trace", .0))]
    UnknownType(String),
    #[error("{0:.80} cannot be decoded")]
    UnsupportedSetting(&'static str),
}

/// Returns the tracer of a kind of source on a type of core, or else why its trace cannot be decoded.
pub fn tracer<'a>(
    kind: &str,
    registers: impl FnOnce() -> Result<Section<'a>, SnapshotError>,
    core: &str,
) -> Result<Result<Tracer, SkipReason>, SnapshotError> {
    const ETE_DEVARCH: u32 = 0x4770_5a13;
    let kind = kind.to_ascii_uppercase();
    let is = |prefixes: &[&str]| prefixes.iter().any(|prefix| kind.starts_with(prefix));
    let (protocol, id) = if is(&["ETM4", "ETE"]) {
        let registers = registers()?;
        let config = etm4::Config {
            trcconfigr: registers.require_number("TRCCONFIGR")?,
            trcidr0: registers.require_number("TRCIDR0")?,
            trcidr1: registers.number("TRCIDR1")?.unwrap_or(0),
            trcidr2: registers.require_number("TRCIDR2")?,
            trcidr8: registers.number("TRCIDR8")?.unwrap_or(0),
            trcdevarch: registers.number("TRCDEVARCH")?.unwrap_or(if is(&["ETE"]) { ETE_DEVARCH } else { 0 }),
        };
        (Protocol::Etm4(config), registers.require_number::<u32>("TRCTRACEIDR")?)
    } else if is(&["ETM3", "PTM", "PFT"]) {
        let registers = registers()?;
        let config = etm3::Config {
            etmcr: registers.require_number("ETMCR")?,
            etmidr: registers.require_number("ETMIDR")?,
            etmccer: registers.require_number("ETMCCER")?,
            // As in Cortex-M4 and ARMv7-M.
            m_profile: core.to_ascii_uppercase().contains("-M"),
        };
        (Protocol::Etm3(config), registers.require_number("ETMTRACEIDR")?)
    } else {
        return Ok(Err(SkipReason::UnknownType(kind)));
    };
    Ok(match protocol.unsupported() {
        Some(what) => Err(SkipReason::UnsupportedSetting(what)),
        None => Ok(Tracer { id: TraceId(id as u8 & 0x7f), protocol }),
    })
}

/// Returns the index of the buffer to read. Each is given by its name, and whether it has a source that can be decoded.
pub fn choose_buffer(
    all: &[(&str, bool)],
    wanted: Option<&str>,
    notes: &mut Vec<String>,
) -> Result<usize, SnapshotError> {
    let names: Vec<String> = all.iter().map(|&(name, _)| name.into()).collect();
    let index = match wanted {
        Some(wanted) => names.iter().position(|name| name.eq_ignore_ascii_case(wanted)),
        None => all.iter().position(|&(_, has_sources)| has_sources).or((!all.is_empty()).then_some(0)),
    };
    let Some(index) = index else { return Err(SnapshotError::NoSuchBuffer { wanted: wanted.map(Into::into), names }) };
    if wanted.is_none() && all.len() > 1 {
        notes.push(format!("Reading buffer {}. Choose another with --buffer: {}.", names[index], names.join(", ")));
    }
    Ok(index)
}

/// Reads the buffer that has this name and this `format=` from a file.
pub fn read_buffer(
    (name, format): (&str, &str),
    path: &Path,
    tracers: Arc<[Tracer]>,
    code: Arc<dyn CodeMap>,
    notes: &mut Vec<String>,
) -> Result<Chunk, SnapshotError> {
    let bytes = map_file(path).map_err(|source| SnapshotError::UnreadableBuffer { path: path.into(), source })?;
    let (bytes, framing): (Bytes, _) = match format.to_ascii_lowercase().as_str() {
        "coresight" => {
            (find_frames(&bytes, &tracers, code.clone(), &format!("Buffer {name}"), notes).frames, Framing::Frames)
        }
        // Arm's DSTREAM probe ends each 512 bytes of a port's output with eight of its own.
        "dstream_coresight" => {
            let output: Vec<u8> = bytes.chunks(512).flat_map(|block| block.iter().take(504)).copied().collect();
            (port::frames(&output).into(), Framing::Frames)
        }
        "source_data" => (bytes, Framing::Raw(tracers.first().map_or(TraceId(0), |tracer| tracer.id))),
        format => return Err(SnapshotError::UnknownBufferFormat { buffer: name.into(), format: format.into() }),
    };
    Ok(Chunk { bytes, framing, tracers, code, thread: None, loss: None })
}
