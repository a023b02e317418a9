//! Recording options as people type them, on the command line and in GDB.

use etmdb_core::parse_number;
use etmdb_live::{Mode, Scope, TraceOptions};

/// What `record btrace etm` takes. Completion is read from it: a value in capitals is for the user to fill in.
pub const RECORD_ARGUMENTS: &str = "[sink=NAME] [buffer-size=N] [mode=parallel|exact] [scope=thread|cpu] [cpus=LIST] \
    [kernel=on|off] [timestamps=on|off] [cycles=on|off] [retstack=on|off] [filter=NAME,...] [values=on|off]";

/// Applies one `name=value` of [`RECORD_ARGUMENTS`].
pub fn apply_option(options: &mut TraceOptions, argument: &str) -> Result<(), String> {
    let unknown = || format!("Unknown argument '{}'. Use {RECORD_ARGUMENTS}.", argument.escape_debug());
    let (name, text) = argument.split_once('=').ok_or_else(unknown)?;
    // A shell would have removed these, and GDB does not.
    let text = text.trim_matches(['"', '\'']);
    let value = Some(text).filter(|text| !is_default(text));
    let switch = || value.map(parse_switch).transpose();
    match &*name.trim_start_matches("--").replace('_', "-").to_ascii_lowercase() {
        "sink" => options.sink = parse_sink(text)?,
        "buffer-size" => options.buffer_size = value.map(parse_size).transpose()?,
        "mode" => options.mode = value.map(parse_mode).transpose()?,
        "scope" => options.scope = value.map(parse_scope).transpose()?.unwrap_or_default(),
        "cpus" => {
            options.cpus =
                value.map(str::parse).transpose().map_err(|error: etmdb_live::ParseCpusError| error.to_string())?
        }
        "kernel" => options.kernel = switch()? == Some(true),
        "timestamps" => options.timestamps = switch()?,
        "cycles" => options.cycles = switch()? == Some(true),
        "retstack" => options.return_stack = switch()? == Some(true),
        "values" => options.values_off = switch()? == Some(false),
        "filter" => {
            let names = value.into_iter().flat_map(|names| names.split(','));
            options.filter = names.map(parse_filter).collect::<Result<_, _>>()?;
        }
        _ => return Err(unknown()),
    }
    Ok(())
}

/// Returns every `name=value` that can be offered, and each `name=` alone.
pub fn completions(sinks: &[String]) -> Vec<String> {
    let mut words = Vec::new();
    for (name, values) in RECORD_ARGUMENTS.split(' ').filter_map(|usage| usage.trim_matches(['[', ']']).split_once('='))
    {
        let fixed = values.split('|').filter(|value| value.starts_with(char::is_lowercase));
        let sinks = if name == "sink" { sinks } else { &[] }.iter().map(String::as_str);
        words.extend([""].into_iter().chain(fixed).chain(sinks).map(|value| format!("{name}={value}")));
    }
    words
}

/// Parses a number of bytes, in decimal or hex, with an optional K, M or G for powers of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let with_unit = [("k", 10), ("m", 20), ("g", 30)].into_iter().find_map(|(unit, shift)| {
        let digits = ["ib", "b", ""].iter().find_map(|rest| lower.strip_suffix(rest)?.strip_suffix(unit))?;
        parse_number(digits)?.checked_mul(1 << shift)
    });
    let size = parse_number(&lower).or(with_unit).filter(|&size| size > 0);
    size.ok_or_else(|| format!("'{}' is not a size: write it as 65536, 0x10000, 64K or 4M", text.escape_debug()))
}

/// Whether a value is the word `default`.
pub fn is_default(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case("default")
}

/// Parses the name of a sink, which perf writes as `@name`. `None` is the default sink.
pub fn parse_sink(text: &str) -> Result<Option<String>, String> {
    let name = text.trim().trim_matches(['"', '\'']).trim_start_matches('@');
    if name.is_empty() || name.contains(|letter: char| letter.is_control() || " ,=/".contains(letter)) {
        return Err(format!("'{}' is not a sink: give one name, such as tmc_etr0, or default", text.escape_debug()));
    }
    Ok((!is_default(name)).then(|| name.into()))
}

pub fn parse_mode(text: &str) -> Result<Mode, String> {
    match &*text.trim().to_ascii_lowercase() {
        "parallel" => Ok(Mode::Parallel),
        "exact" => Ok(Mode::Exact),
        _ => Err(format!("'{}' is not a mode: use parallel or exact", text.escape_debug())),
    }
}

pub fn parse_scope(text: &str) -> Result<Scope, String> {
    match &*text.trim().to_ascii_lowercase() {
        "thread" => Ok(Scope::Thread),
        "cpu" => Ok(Scope::Cpu),
        _ => Err(format!("'{}' is not a scope: use thread or cpu", text.escape_debug())),
    }
}

/// Parses one name of a filter. Only the process can say whether it exists.
pub fn parse_filter(text: &str) -> Result<String, String> {
    match text.trim() {
        "" => Err("a filter's name is empty: give a function, a library, or FUNCTION@LIBRARY".into()),
        name => Ok(name.into()),
    }
}

/// Parses `on` or `off`, or a word that means the same.
pub fn parse_switch(text: &str) -> Result<bool, String> {
    match &*text.trim().to_ascii_lowercase() {
        "on" | "yes" | "true" | "1" => Ok(true),
        "off" | "no" | "false" | "0" => Ok(false),
        _ => Err(format!("'{}' is neither on nor off", text.escape_debug())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_option_is_set_and_goes_back_to_its_default() {
        let line = "sink=@etr buffer-size=1K mode=exact scope=cpu cpus=2,3 kernel=on timestamps=off cycles=on \
                    retstack=on filter=f,g@libc.so.6 values=off";
        let mut options = TraceOptions::default();
        for argument in line.split(' ') {
            apply_option(&mut options, argument).unwrap();
        }
        let expected = TraceOptions {
            sink: Some("etr".into()),
            buffer_size: Some(1024),
            mode: Some(Mode::Exact),
            cpus: Some([2, 3].into_iter().collect()),
            timestamps: Some(false),
            scope: Scope::Cpu,
            kernel: true,
            cycles: true,
            return_stack: true,
            filter: vec!["f".into(), "g@libc.so.6".into()],
            values_off: true,
        };
        assert_eq!(options, expected);
        for name in completions(&[]).iter().filter(|word| word.ends_with('=')) {
            apply_option(&mut options, &format!("{name}default")).unwrap();
        }
        assert_eq!(options, TraceOptions::default());
        for (bad, advice) in [("scope=all", "thread or cpu"), ("filter=f,", "is empty"), ("kernel", "[kernel=on|off]")]
        {
            assert!(apply_option(&mut options, bad).unwrap_err().contains(advice), "{bad}");
        }
    }

    #[test]
    fn options_as_people_type_them() {
        let applied = |argument| {
            let mut options = TraceOptions::default();
            apply_option(&mut options, argument).map(|()| options)
        };
        for (typed, plain) in [
            ("sink=@tmc_etr0", "sink=tmc_etr0"),
            ("sink=\"@tmc_etr0\"", "sink=tmc_etr0"),
            ("--buffer-size=64K", "buffer-size=65536"),
            ("BUFFER_SIZE='0x10'", "buffer-size=16"),
            ("mode=Exact", "mode=exact"),
            ("kernel=1", "kernel=on"),
            ("timestamps=No", "timestamps=off"),
        ] {
            assert_eq!(applied(typed), applied(plain), "{typed}");
            assert_ne!(applied(typed).unwrap(), TraceOptions::default(), "{typed}");
        }
        assert_eq!(applied("sink=Default"), Ok(TraceOptions::default()));
        for bad in ["sink=", "sink=@", "sink=tmc_etr0,buffer-size=4M", "sink=/dev/tmc_etr0", "sink=\x1b[2J"] {
            assert!(applied(bad).unwrap_err().contains("is not a sink: give one name"), "{bad}");
        }
    }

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
