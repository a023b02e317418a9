//! Several files in one input. Each follows a line `==> NAME`.

const MARK: &[u8] = b"\n==> ";

/// Returns one input that holds these files.
pub fn join<'a>(parts: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> Vec<u8> {
    parts.into_iter().flat_map(|(name, bytes)| [MARK, name.as_bytes(), b"\n", bytes].concat()).collect()
}

/// Returns the files of an input. Every name is safe to create in a directory.
pub fn split(input: &[u8]) -> Vec<(&str, &[u8])> {
    let starts: Vec<_> = (0..input.len()).filter(|&at| input[at] == b'\n' && input[at..].starts_with(MARK)).collect();
    let ends = starts.iter().copied().skip(1).chain([input.len()]);
    let is_safe = |name: &&str| {
        name.len() < 100
            && name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
    };
    let parts = starts.iter().zip(ends).filter_map(|(start, end)| {
        let part = &input[start + MARK.len()..end];
        let length = part.iter().position(|&byte| byte == b'\n')?;
        Some((str::from_utf8(&part[..length]).ok().filter(is_safe)?, &part[length + 1..]))
    });
    parts.collect()
}
