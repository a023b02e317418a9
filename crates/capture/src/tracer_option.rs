//! What the user says of the tracer that made a raw capture, and the settings that this leaves open.

use std::collections::BTreeMap;
use std::str::FromStr;

use etmdb_core::parse_number;
use etmdb_decode::{Protocol, etm3, etm4};

/// A field of a register that a core's name does not settle, with the values that it may have. The likeliest is first.
pub(crate) struct Setting {
    pub name: &'static str,
    register: &'static str,
    mask: u32,
    values: &'static [(u32, &'static str)],
}

const fn setting(
    name: &'static str,
    (register, mask): (&'static str, u32),
    values: &'static [(u32, &'static str)],
) -> Setting {
    Setting { name, register, mask, values }
}

const CYCLES: Setting = setting("cycle accuracy", ("ETMCR", 1 << 12), &[(0, "off"), (1 << 12, "on")]);
const CONTEXT_IDS: Setting = setting(
    "context IDs",
    ("ETMCR", 3 << 14),
    &[(0, "off"), (3 << 14, "of 4 bytes"), (1 << 14, "of 1 byte"), (2 << 14, "of 2 bytes")],
);
const PTM_RETURNS: Setting = setting("return stack", ("ETMCR", 1 << 29), &[(0, "off"), (1 << 29, "on")]);
const RETURNS: Setting = setting("return stack", ("TRCCONFIGR", 1 << 12), &[(0, "off"), (1 << 12, "on")]);
const COMMITS: Setting = setting("commits in cycle counts", ("TRCIDR0", 1 << 29), &[(1 << 29, "off"), (0, "on")]);
const VMIDS: Setting = setting("VMIDs", ("TRCIDR2", 0x1f << 10), &[(4 << 10, "of 4 bytes"), (1 << 10, "of 1 byte")]);
const WAITS: Setting = setting("atoms for WFI and WFE", ("TRCIDR2", 1 << 31), &[(0, "off"), (1 << 31, "on")]);
const SPECULATION: Setting =
    setting("speculation", ("TRCIDR8", u32::MAX), &[(0, "off"), (1, "1 deep"), (2, "2 deep"), (0xff, "deep")]);

/// Cores whose trace is read in the same way.
struct Family {
    cores: &'static str,
    /// The registers, as far as decoding depends on them. Any other is zero.
    registers: &'static [(&'static str, u32)],
    open: &'static [Setting],
}

const ETM4_OF_A: &[(&str, u32)] = &[("TRCIDR0", 0x2800_0ea1), ("TRCIDR1", 0x4100_f400), ("TRCIDR2", 0x488)];
const ETM4_OF_M: &[(&str, u32)] = &[("TRCIDR0", 0x2800_06e1), ("TRCIDR1", 0x4100_f400), ("TRCIDR2", 4)];
const ETE: &[(&str, u32)] = &[("TRCIDR0", 0x2801_cea1), ("TRCIDR2", 0x5000_1088), ("TRCDEVARCH", 0x4770_5a13)];

const FAMILIES: [Family; 12] = [
    Family { cores: "m3 m4 m23", registers: &[("ETMIDR", 0x4114_f250), ("ETMCCER", 0x1854_1800)], open: &[] },
    Family { cores: "m33 m35p m52 m55 m85", registers: ETM4_OF_M, open: &[RETURNS, COMMITS, WAITS] },
    Family { cores: "m7", registers: ETM4_OF_M, open: &[RETURNS, COMMITS, SPECULATION] },
    Family { cores: "r4 r5 a8", registers: &[("ETMIDR", 0x410c_f230)], open: &[CYCLES, CONTEXT_IDS] },
    Family {
        cores: "a5 a7 etmv3",
        registers: &[("ETMIDR", 0x410c_f250), ("ETMCCER", 0x3440_08f2)],
        open: &[CYCLES, CONTEXT_IDS],
    },
    Family { cores: "a9", registers: &[("ETMIDR", 0x411c_f301)], open: &[CYCLES, CONTEXT_IDS, PTM_RETURNS] },
    Family {
        cores: "a12 a15 a17 ptm",
        registers: &[("ETMIDR", 0x411c_f312), ("ETMCCER", 0x34c0_1ac2)],
        open: &[CYCLES, CONTEXT_IDS, PTM_RETURNS],
    },
    Family { cores: "a32 a34 a35 a53 a57 a72 a73", registers: ETM4_OF_A, open: &[RETURNS, COMMITS] },
    Family {
        cores: "a55 a65 a75 a76 a77 a78 x1 e1 n1 v1",
        registers: ETM4_OF_A,
        open: &[RETURNS, COMMITS, VMIDS, WAITS],
    },
    Family { cores: "r7 r8 r52 r82 etmv4", registers: ETM4_OF_A, open: &[RETURNS, COMMITS, VMIDS, WAITS, SPECULATION] },
    Family {
        cores: "a510 a520 a710 a715 a720 a725 x2 x3 x4 x925 n2 n3 v2 v3",
        registers: ETE,
        open: &[RETURNS, COMMITS, WAITS],
    },
    Family { cores: "ete", registers: ETE, open: &[RETURNS, COMMITS, WAITS, SPECULATION] },
];

const ETM3_REGISTERS: [&str; 4] = ["ETMCR", "ETMIDR", "ETMCCER", "ETMTRACEIDR"];
const ETM4_REGISTERS: [&str; 7] =
    ["TRCCONFIGR", "TRCIDR0", "TRCIDR1", "TRCIDR2", "TRCIDR8", "TRCDEVARCH", "TRCTRACEIDR"];

type Values = BTreeMap<&'static str, u32>;

/// The value of `--tracer`: a core's name, values of registers, or both.
#[derive(Clone, Debug)]
pub struct TracerOption {
    family: usize,
    given: Values,
}

/// Why the value of `--tracer` cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum TracerOptionError {
    #[error("no core is known as {0:?}. These are: {names}. For another, give its registers, as in TRCIDR2=0x488", names = names())]
    UnknownCore(String),
    #[error("name one core, or give registers, as in cortex-a53 or ETMCR=0x980,ETMIDR=0x4114f242")]
    NotOneCore,
    #[error("{name:?} is not a register that decoding needs here. Those are: {}", .known.join(", "))]
    UnknownRegister { name: String, known: &'static [&'static str] },
    #[error("the value of {0} must be a number of 32 bits, in hex after 0x")]
    BadValue(&'static str),
    #[error("{0} cannot be decoded")]
    Unsupported(&'static str),
}

/// Returns a core's whole name.
fn full_name(short: &str) -> String {
    match short.as_bytes() {
        [b'e' | b'n' | b'v', b'0'..=b'9', ..] => format!("neoverse-{short}"),
        [_, b'0'..=b'9', ..] => format!("cortex-{short}"),
        _ => short.into(),
    }
}

fn names() -> String {
    Vec::from_iter(FAMILIES.iter().flat_map(|family| family.cores.split(' ')).map(full_name)).join(", ")
}

fn family_of(name: &str) -> Result<usize, TracerOptionError> {
    let wanted = name.to_lowercase().replace([' ', '_'], "-");
    let is_it = |short: &str| wanted == short || wanted == full_name(short);
    let found = FAMILIES.iter().position(|family| family.cores.split(' ').any(is_it));
    found.ok_or_else(|| TracerOptionError::UnknownCore(name.into()))
}

impl FromStr for TracerOption {
    type Err = TracerOptionError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        let (registers, cores): (Vec<_>, Vec<_>) = items.partition(|item| item.contains('='));
        let family = match (&cores[..], registers.first()) {
            ([core], _) => Some(family_of(core)?),
            ([], Some(_)) => None,
            _ => return Err(TracerOptionError::NotOneCore),
        };
        let is_etm3 = match family {
            Some(family) => FAMILIES[family].registers[0].0 == "ETMIDR",
            None => registers[0].to_uppercase().starts_with("ETM"),
        };
        let (known, mut given): (&[_], _) = (if is_etm3 { &ETM3_REGISTERS } else { &ETM4_REGISTERS }, Values::new());
        for (name, value) in registers.iter().filter_map(|item| item.split_once('=')) {
            let register = known.iter().find(|own| own.eq_ignore_ascii_case(name.trim()));
            let &register = register.ok_or_else(|| TracerOptionError::UnknownRegister { name: name.into(), known })?;
            // Registers are written in hex, so digits alone are in doubt.
            let number = parse_number(value).filter(|&number| number < 10 || value.contains(['x', 'X']));
            let number = number.and_then(|number| u32::try_from(number).ok());
            given.insert(register, number.ok_or(TracerOptionError::BadValue(register))?);
        }
        let by_registers = match protocol(&given, is_etm3) {
            Protocol::Etm3(config) if config.is_ptm() => "ptm",
            Protocol::Etm3(config) if config.m_profile => "m4",
            Protocol::Etm3(_) => "etmv3",
            Protocol::Etm4(config) if config.is_ete() => "ete",
            Protocol::Etm4(_) => "etmv4",
        };
        let option = Self { family: family.map_or_else(|| family_of(by_registers), Ok)?, given };
        option.candidates()[0]
            .protocol
            .unsupported()
            .map_or(Ok(option), |what| Err(TracerOptionError::Unsupported(what)))
    }
}

/// One way in which the tracer may have been set.
pub(crate) struct Candidate {
    pub protocol: Protocol,
    /// The value of each of the [open settings](TracerOption::open_settings), in words.
    pub choices: Vec<&'static str>,
}

impl TracerOption {
    /// Returns the settings that neither the core's name nor a register settles.
    pub(crate) fn open_settings(&self) -> impl Iterator<Item = &'static Setting> {
        FAMILIES[self.family].open.iter().filter(|setting| !self.given.contains_key(setting.register))
    }

    /// Returns each combination of those, the likeliest first. There is at least one.
    pub(crate) fn candidates(&self) -> Vec<Candidate> {
        let mut base = Values::from_iter(FAMILIES[self.family].registers.iter().copied());
        base.extend(&self.given);
        let is_etm3 = base.contains_key("ETMIDR");
        let mut all = vec![(base, Vec::new())];
        for setting in self.open_settings() {
            let earlier = std::mem::take(&mut all);
            for &(bits, words) in setting.values {
                for (mut values, mut choices) in earlier.iter().cloned() {
                    let value = values.entry(setting.register).or_default();
                    *value = *value & !setting.mask | bits;
                    choices.push(words);
                    all.push((values, choices));
                }
            }
        }
        all.into_iter().map(|(values, choices)| Candidate { protocol: protocol(&values, is_etm3), choices }).collect()
    }

    /// Returns the trace ID, if that is among the registers.
    pub(crate) fn trace_id(&self) -> Option<u8> {
        self.given.get("ETMTRACEIDR").or(self.given.get("TRCTRACEIDR")).map(|&id| id as u8 & 0x7f)
    }
}

fn protocol(values: &Values, is_etm3: bool) -> Protocol {
    let value = |name| values.get(name).copied().unwrap_or(0);
    if is_etm3 {
        let config = etm3::Config {
            etmcr: value("ETMCR"),
            etmidr: value("ETMIDR"),
            etmccer: value("ETMCCER"),
            m_profile: false,
        };
        // Of Arm's ETMv3 units, only those of M-profile cores have the alternative encoding of branches.
        return Protocol::Etm3(etm3::Config { m_profile: !config.is_ptm() && config.etmidr & 1 << 20 != 0, ..config });
    }
    Protocol::Etm4(etm4::Config {
        trcconfigr: value("TRCCONFIGR"),
        trcidr0: value("TRCIDR0"),
        trcidr1: value("TRCIDR1"),
        trcidr2: value("TRCIDR2"),
        trcidr8: value("TRCIDR8"),
        trcdevarch: value("TRCDEVARCH"),
    })
}
