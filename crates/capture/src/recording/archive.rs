//! What recordings and bundles have in common as tar archives.

use std::time::SystemTime;

/// The member that comes first, and says what the archive is.
pub const MANIFEST: &str = "manifest.json";
/// The member that holds a recording's core.
pub const CORE: &str = "core";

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
