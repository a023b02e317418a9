//! The bytes that a core holds of a mapped file, and where they differ from the file's own.

use bytes::Bytes;

/// What a core holds of one mapping.
pub struct FilePart {
    pub offset: u64,
    pub bytes: Bytes,
    /// Whether that is all of the mapping. Linux keeps all of one that has been written, so a part is as in the file.
    pub is_whole: bool,
}

/// Returns the indexes at which a file's bytes differ from a core's copy of them.
pub fn differences<'a>(file: &'a [u8], core: &'a [u8]) -> impl Iterator<Item = usize> + 'a {
    const BLOCK: usize = 512;
    let blocks = file.chunks(BLOCK).zip(core.chunks(BLOCK)).enumerate().filter(|(_, (file, core))| file != core);
    blocks.flat_map(|(block, (file, core))| {
        let pairs = file.iter().zip(core).enumerate();
        pairs.filter(|(_, (file, core))| file != core).map(move |(index, _)| block * BLOCK + index)
    })
}
