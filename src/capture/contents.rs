//! The bytes of an input, which may be compressed or come down a pipe.
//!
//! Such an input is unpacked into a temporary file that has no name, so nothing is left behind.

use std::fs::File;
use std::io::{self, BufRead, Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, bail};
use bytes::Bytes;
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use crate::image::{map_file, map_open_file};

/// `-` is standard input. Damage that leaves a readable beginning is only noted.
pub fn read(path: &Path, notes: &mut Vec<String>) -> anyhow::Result<Bytes> {
    let bytes = if path == Path::new("-") {
        spool(path, notes, |out| io::copy(&mut io::stdin().lock(), out).map(drop))?
    } else if path.metadata().is_ok_and(|file| std::os::unix::fs::FileTypeExt::is_fifo(&file.file_type())) {
        spool(path, notes, |out| io::copy(&mut File::open(path)?, out).map(drop))?
    } else {
        map_file(path).with_context(|| format!("cannot open {}", path.display()))?
    };
    let mut unpack = |mut decoder: Box<dyn Read + '_>| spool(path, notes, |out| io::copy(&mut decoder, out).map(drop));
    match *bytes {
        [0x04, 0x22, 0x4d, 0x18, ..] => unpack(Box::new(lz4_flex::frame::FrameDecoder::new(&*bytes))),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => unpack(Box::new(lzma_rust2::XzReader::new(&*bytes, true))),
        [0x1f, 0x8b, ..] => unpack(Box::new(flate2::bufread::MultiGzDecoder::new(&*bytes))),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => spool(path, notes, |out| unpack_zstd(&bytes, out)),
        _ => Ok(bytes.clone()),
    }
}

/// Unlike a plain reader, this gives up every whole block of a frame that has no end. perf never ends its frame.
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

fn spool(
    path: &Path,
    notes: &mut Vec<String>,
    fill: impl FnOnce(&mut Sparse) -> io::Result<()>,
) -> anyhow::Result<Bytes> {
    let no_room = || format!("cannot unpack {}: set TMPDIR to a directory with room for it", path.display());
    let mut out = Sparse { file: tempfile::tempfile().with_context(no_room)?, failed: false };
    let result = fill(&mut out);
    let length = out.file.stream_position()?;
    match result {
        Err(error) if out.failed => return Err(error).with_context(no_room),
        // Any part of what came out may be wrong.
        Err(error) if length == 0 || error.kind() == io::ErrorKind::InvalidData => {
            bail!("{} is damaged: {error}. Copy it again from where it was made.", path.display())
        }
        Err(error) => notes.push(format!("Only the first {length} bytes of {} unpack: {error}.", path.display())),
        Ok(()) => {}
    }
    out.file.set_len(length).with_context(no_room)?;
    Ok(map_open_file(&out.file)?)
}

/// Leaves holes for zeros, of which cores are mostly made.
struct Sparse {
    file: File,
    failed: bool,
}

impl Write for Sparse {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = match bytes.iter().all(|&byte| byte == 0) {
            true => self.file.seek(SeekFrom::Current(bytes.len() as i64)).map(|_| bytes.len()),
            false => self.file.write(bytes),
        };
        written.inspect_err(|error| self.failed = error.kind() != io::ErrorKind::Interrupted)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
