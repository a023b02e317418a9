//! The bytes of an input, which may be compressed or come down a pipe.
//!
//! Such an input is unpacked into a temporary file that has no name, so nothing is left behind.

use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use etmdb_image::{map_file, map_open_file};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use crate::limits::{LimitError, UNPACKED_BYTES};

/// Why the bytes of an input cannot be had.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum UnpackError {
    #[error("cannot open {path}")]
    Open { path: PathBuf, source: io::Error },
    #[error("cannot unpack {path}: set TMPDIR to a directory with room for it")]
    NoRoom { path: PathBuf, source: io::Error },
    #[error("{path} is damaged: {cause}. Copy it again from where it was made.")]
    Damaged { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Map(io::Error),
    #[error(transparent)]
    Limit(#[from] LimitError),
}

pub const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
/// The number of bytes that is enough to tell what an input is.
const START: usize = 512;

/// Returns the unpacked bytes of an input. `-` is standard input.
///
/// Damage that leaves a readable beginning is only noted.
/// A stream may have no end, so only the start is returned of one that `is_wanted` does not recognise by it.
pub fn read(path: &Path, is_wanted: fn(&[u8]) -> bool, notes: &mut Vec<String>) -> Result<Bytes, UnpackError> {
    let may_be_wanted = |start: &[u8]| is_wanted(start) || unpacker(start).is_some();
    let bytes = if path == Path::new("-") {
        spool(path, &may_be_wanted, notes, |out| copy(io::stdin().lock(), out))?
    } else if path.metadata().is_ok_and(|file| file.file_type().is_fifo()) {
        spool(path, &may_be_wanted, notes, |out| copy(File::open(path)?, out))?
    } else {
        map_file(path).map_err(|source| UnpackError::Open { path: path.into(), source })?
    };
    let Some(unpack) = unpacker(&bytes) else { return Ok(bytes) };
    let mut frame = FrameDecoder::new();
    if frame.init(&*bytes).is_ok() {
        UNPACKED_BYTES.check(path.display(), frame.content_size())?;
    }
    spool(path, &is_wanted, notes, |out| unpack(&bytes, out))
}

type Unpack = fn(&[u8], &mut dyn Write) -> io::Result<()>;

fn unpacker(start: &[u8]) -> Option<Unpack> {
    Some(match start {
        [0x04, 0x22, 0x4d, 0x18, ..] => |bytes, out| copy(lz4_flex::frame::FrameDecoder::new(bytes), out),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => |bytes, out| {
            // In KiB. The largest dictionary of xz's presets is 64 MiB.
            copy(lzma_rust2::XzReader::new_mem_limit(bytes, true, 1 << 20), out)
        },
        [0x1f, 0x8b, ..] => |bytes, out| copy(flate2::bufread::MultiGzDecoder::new(bytes), out),
        _ if start.starts_with(&ZSTD_MAGIC) => unpack_zstd,
        _ => return None,
    })
}

fn copy(mut input: impl Read, out: &mut dyn Write) -> io::Result<()> {
    io::copy(&mut input, out).map(drop)
}

/// Unpacks zstd. Unlike a plain reader, it writes out every whole block of a frame that has no end, as perf
/// leaves its frame.
pub fn unpack_zstd(mut input: &[u8], out: &mut dyn Write) -> io::Result<()> {
    const EMPTY_LAST_BLOCK: [u8; 7] = [1, 0, 0, 0, 0, 0, 0];
    while !input.fill_buf()?.is_empty() {
        let mut frame = FrameDecoder::new();
        frame.init(&mut input).map_err(io::Error::other)?;
        while !frame.is_finished() {
            let at_boundary = input.is_empty();
            let block = frame.decode_blocks(&mut input, BlockDecodingStrategy::UptoBlocks(1));
            if block.is_err() {
                // The decoder holds back its window until the frame ends.
                let _ = frame.decode_blocks(&EMPTY_LAST_BLOCK[..], BlockDecodingStrategy::All);
            }
            frame.collect_to_writer(&mut *out)?;
            match block {
                Err(_) if at_boundary => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(error) => return Err(io::Error::other(error)),
                Ok(_) => {}
            }
        }
        if frame.get_checksum_from_data().is_some_and(|sum| Some(sum) != frame.get_calculated_checksum()) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "its checksum is wrong"));
        }
    }
    Ok(())
}

/// Returns what `fill` writes, by way of a temporary file.
fn spool(
    path: &Path,
    is_wanted: &dyn Fn(&[u8]) -> bool,
    notes: &mut Vec<String>,
    fill: impl FnOnce(&mut SparseFile<'_>) -> io::Result<()>,
) -> Result<Bytes, UnpackError> {
    let no_room = |source| UnpackError::NoRoom { path: path.into(), source };
    let file = tempfile::tempfile().map_err(no_room)?;
    let mut out = SparseFile { file, length: 0, start: Vec::new(), is_wanted, failed: false };
    let result = fill(&mut out);
    let length = out.length;
    UNPACKED_BYTES.check(path.display(), length)?;
    match result {
        Err(_) if out.is_unwanted() => return Ok(out.start.into()),
        Err(error) if out.failed => return Err(no_room(error)),
        // Any part of what came out may be wrong.
        Err(error) if length == 0 || error.kind() == io::ErrorKind::InvalidData => {
            return Err(UnpackError::Damaged { path: path.into(), cause: error });
        }
        Err(error) => notes.push(format!("Only the first {length} bytes of {} unpack: {error}.", path.display())),
        Ok(()) => {}
    }
    out.file.set_len(length).map_err(no_room)?;
    map_open_file(&out.file).map_err(UnpackError::Map)
}

/// A temporary file that leaves holes for zeros, of which cores are mostly made.
struct SparseFile<'a> {
    file: File,
    length: u64,
    start: Vec<u8>,
    is_wanted: &'a dyn Fn(&[u8]) -> bool,
    failed: bool,
}

impl SparseFile<'_> {
    fn is_unwanted(&self) -> bool {
        self.start.len() == START && !(self.is_wanted)(&self.start)
    }
}

impl Write for SparseFile<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.start.extend(bytes.iter().take(START - self.start.len()));
        if self.is_unwanted() || self.length > UNPACKED_BYTES.most {
            return Err(io::ErrorKind::Other.into());
        }
        if bytes.iter().any(|&byte| byte != 0)
            && let Err(error) = self.file.write_all_at(bytes, self.length)
        {
            self.failed = true;
            return Err(error);
        }
        self.length += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_with_no_end_is_refused_at_the_limit() {
        let error = spool(Path::new("stream"), &|_| true, &mut Vec::new(), |out| {
            out.length = UNPACKED_BYTES.most - 100_000;
            copy(io::repeat(0), out)
        });
        assert!(error.unwrap_err().to_string().starts_with("stream has more than 68719476736 bytes to unpack"));
    }
}
