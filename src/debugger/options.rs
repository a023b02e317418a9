//! Recording options as people type them, on the command line and in GDB.

use crate::image::parse_number;
use crate::live::Mode;

/// Bytes, in decimal or hex, with an optional K, M or G for powers of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let with_unit = [("k", 10), ("m", 20), ("g", 30)].into_iter().find_map(|(unit, shift)| {
        let digits = ["ib", "b", ""].iter().find_map(|rest| lower.strip_suffix(rest)?.strip_suffix(unit))?;
        parse_number(digits)?.checked_mul(1 << shift)
    });
    let size = parse_number(&lower).or(with_unit).filter(|&size| size > 0);
    size.ok_or_else(|| format!("'{}' is not a size: write it as 65536, 0x10000, 64K or 4M", text.escape_debug()))
}

/// perf writes a sink as `@name`. `None` is the default sink.
pub fn parse_sink(text: &str) -> Option<String> {
    Some(text.trim().trim_start_matches('@').to_owned()).filter(|name| name != "default")
}

pub fn parse_mode(text: &str) -> Result<Mode, String> {
    match text {
        "parallel" => Ok(Mode::Parallel),
        "exact" => Ok(Mode::Exact),
        _ => Err(format!("'{}' is not a mode: use parallel or exact", text.escape_debug())),
    }
}

pub fn parse_switch(text: &str) -> Result<bool, String> {
    match text {
        "on" => Ok(true),
        "off" => Ok(false),
        _ => Err(format!("'{}' is neither on nor off", text.escape_debug())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_as_people_type_them() {
        let good = [
            ("65536", 65536),
            ("0x10", 16),
            ("0x1B", 27),
            ("64K", 65536),
            ("64kb", 65536),
            (" 4 MiB", 4 << 20),
            ("1g", 1 << 30),
        ];
        for (text, size) in good {
            assert_eq!(parse_size(text), Ok(size), "{text}");
        }
        for text in ["", "0", "-1", "1.5M", "K", "4T", "99999999999G"] {
            assert!(parse_size(text).unwrap_err().contains("64K"), "{text}");
        }
    }
}
