//! What recordings and bundles have in common as tar archives.

use std::collections::HashMap;
use std::io::{self, Cursor, Seek, SeekFrom, Write};
use std::time::SystemTime;

use bytes::Bytes;

use crate::fields::section;

/// The unit of a tar archive.
const BLOCK: usize = 512;
/// What ends an archive.
pub const END: [u8; 2 * BLOCK] = [0; 2 * BLOCK];
/// How much is gathered for one write.
pub const BUFFER: usize = 1 << 20;

/// The member that comes first, and says what the archive is.
pub const MANIFEST: &str = "manifest.json";
/// The member that holds a recording's core.
pub const CORE: &str = "core";
/// The member that holds the checksums of the core's memory.
pub const CORE_CHECKSUMS: &str = "core.crc32";
/// The start of the name of each epoch's member, which its number follows.
pub const EPOCHS: &str = "epochs/";

/// The `format` in a recording's manifest.
pub const RECORDING_FORMAT: &str = "etmdb-recording";
/// The `format` in the manifest of what `etmdb doctor --save` writes.
pub const BUNDLE_FORMAT: &str = "etmdb-doctor";

/// Returns the header of a private file of `size` bytes that was written now.
pub fn header(size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o600);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs()));
    header
}

/// Appends a member with a short name that `fill` writes, and then fills in its header.
///
/// It may be larger than memory, and its size is known only once it is written.
pub fn append<W: Write + Seek, T>(
    out: &mut W,
    name: &str,
    fill: impl FnOnce(&mut W) -> io::Result<T>,
) -> io::Result<T> {
    out.write_all(&[0; BLOCK])?;
    let start = out.stream_position()?;
    let result = fill(out)?;
    let size = out.stream_position()? - start;
    let mut header = header(size);
    header.set_path(name)?;
    header.set_cksum();
    out.seek(SeekFrom::Start(start - BLOCK as u64))?;
    out.write_all(header.as_bytes())?;
    out.seek(SeekFrom::Start(start + size.next_multiple_of(BLOCK as u64)))?;
    Ok(result)
}

/// Returns as much of each regular file as there is, up to the first damaged header. Epochs are found past that too.
pub fn members(bytes: &Bytes) -> HashMap<String, Bytes> {
    let (mut members, mut rest) = (HashMap::new(), bytes.clone());
    let mut end = add_members(&rest, &mut members, |_| true);
    // Before the epochs comes the core, whose memory could hold any archive at all.
    if !members.keys().any(|name| name == CORE_CHECKSUMS || name.starts_with(EPOCHS)) {
        return members;
    }
    loop {
        rest = section(&rest, end, u64::MAX);
        let Some(skipped) = rest.chunks(BLOCK).position(|block| block.starts_with(EPOCHS.as_bytes())) else {
            return members;
        };
        rest = rest.slice(skipped * BLOCK..);
        end = add_members(&rest, &mut members, |name| name.starts_with(EPOCHS)).max(BLOCK as u64);
    }
}

/// Adds the wanted files of an archive, up to the first damaged header. Returns the offset of that.
fn add_members(bytes: &Bytes, members: &mut HashMap<String, Bytes>, is_wanted: fn(&str) -> bool) -> u64 {
    let (mut archive, mut end) = (tar::Archive::new(Cursor::new(&bytes[..])), 0);
    for entry in archive.entries_with_seek().into_iter().flatten().map_while(Result::ok) {
        let name = String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./").to_owned();
        let contents = section(bytes, entry.raw_file_position(), entry.size());
        end = entry.raw_file_position() + contents.len().next_multiple_of(BLOCK) as u64;
        if entry.header().entry_type().is_file() && is_wanted(&name) {
            members.insert(name, contents);
        }
    }
    end
}
