//! What `etmdb doctor --save` writes: a tar archive with its findings, and a recording of each check.

use std::io::Cursor;

use serde_json::json;

use super::archive::{BUNDLE_FORMAT, MANIFEST, header};
use super::destination::{Destination, SaveError};
use super::write::Recording;

/// Saves `findings`, and each recording under its name. The recordings must have no core.
pub fn save_bundle(
    destination: &Destination,
    findings: serde_json::Value,
    recordings: &[(String, &Recording)],
) -> Result<(), SaveError> {
    let manifest = serde_json::to_vec_pretty(&json!({ "format": BUNDLE_FORMAT, "version": 1, "findings": findings }));
    destination.write(&mut |_| Ok(()), |out| {
        let manifest = manifest?;
        let mut archive = tar::Builder::new(out);
        archive.append_data(&mut header(manifest.len() as u64), MANIFEST, &manifest[..])?;
        for (name, recording) in recordings {
            let mut bytes = Vec::new();
            recording.write(&mut Cursor::new(&mut bytes), &mut |_, _| 0)?;
            archive.append_data(&mut header(bytes.len() as u64), name, &bytes[..])?;
        }
        archive.finish()
    })
}
