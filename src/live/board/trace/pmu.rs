//! What sysfs says about the `cs_etm` PMU: its number, its options, its sinks and each CPU's tracer.

use std::collections::BTreeMap;
use std::fs;
use std::ops::RangeInclusive;
use std::path::Path;

use gdbstub_target::{Error, Result};

use crate::decode::{Protocol, etm3, etm4};
use crate::live::Cpus;

/// `perf_event_attr`'s `config`, `config1` and `config2`.
pub type ConfigWords = [u64; 3];

/// Where an option goes in the [`ConfigWords`].
#[derive(Clone, Debug, PartialEq, Eq)]
struct Field {
    word: usize,
    bits: RangeInclusive<u32>,
}

impl Field {
    /// From `config:12` or `config2:0-31`.
    fn parse(text: &str) -> Option<Self> {
        let (word, bits) = text.split_once(':')?;
        let word = ["config", "config1", "config2"].iter().position(|&name| name == word)?;
        Some(Self { word, bits: parse_range(bits).filter(|bits| !bits.is_empty() && *bits.end() < 64)? })
    }

    fn mask(&self) -> u64 {
        u64::MAX >> (63 - self.bits.end()) & u64::MAX << self.bits.start()
    }
}

#[derive(Clone, Debug)]
pub struct Pmu {
    pub type_number: u32,
    formats: BTreeMap<String, Field>,
    /// Each sink's name, and the hash of it that selects the sink.
    pub sinks: BTreeMap<String, u32>,
    /// The ID registers of each online CPU's tracer.
    pub tracers: BTreeMap<u32, Protocol>,
    /// How many address ranges each of those can filter on. The driver of ETMv3 and PTM sets none.
    pub comparator_pairs: BTreeMap<u32, u32>,
    pub online: Cpus,
    /// With those that may yet come online.
    pub present: Cpus,
}

impl Pmu {
    pub fn discover() -> Result<Self> {
        Self::read(Path::new("/sys"))
    }

    pub fn online_now() -> Option<Cpus> {
        read_text(Path::new("/sys/devices/system/cpu/online"))?.parse().ok()
    }

    /// Fails, saying why, unless there is something to trace with.
    pub fn read(sysfs: &Path) -> Result<Self> {
        let root = sysfs.join("bus/event_source/devices/cs_etm");
        let missing = |what: &str| Err(Error::Failed(format!("this machine cannot trace: {what}")));
        let Some(type_number) = read_number(&root.join("type")) else {
            return missing("its kernel has no cs_etm PMU. Load the coresight modules, or enable CONFIG_CORESIGHT");
        };
        // An offline CPU keeps its directory, but its registers read as junk.
        let cpus = |list| read_text(&sysfs.join("devices/system/cpu").join(list))?.parse::<Cpus>().ok();
        let online = cpus("online").unwrap_or_default();
        let pmu = Self {
            type_number,
            formats: read_directory(&root.join("format"), |file| Field::parse(&read_text(file)?)),
            sinks: read_directory(&root.join("sinks"), read_number),
            tracers: online
                .iter()
                .filter_map(|cpu| Some((cpu, read_tracer(&root.join(format!("cpu{cpu}")))?)))
                .collect(),
            // TRCIDR4.NUMACPAIRS
            comparator_pairs: online
                .iter()
                .filter_map(|cpu| Some((cpu, read_number(&root.join(format!("cpu{cpu}/trcidr/trcidr4")))? & 0xf)))
                .collect(),
            present: cpus("present").unwrap_or(online.clone()),
            online,
        };
        if pmu.tracers.is_empty() {
            return missing(
                "no CPU has a tracer. Load coresight-etm4x (coresight-etm3x on Armv7), and check that the device tree or \
                 ACPI describes the tracers",
            );
        }
        if pmu.sinks.is_empty() {
            return missing("there is no CoreSight sink. Load coresight-tmc or coresight-trbe");
        }
        Ok(pmu)
    }

    /// Sets an option by its name in `format/`.
    pub fn set(&self, words: &mut ConfigWords, option: &str, value: u64) -> Result<()> {
        let field = self.formats.get(option);
        let field = field.ok_or_else(|| Error::Failed(format!("this kernel's cs_etm has no {option} option")))?;
        words[field.word] = words[field.word] & !field.mask() | value << field.bits.start() & field.mask();
        Ok(())
    }

    /// Given a sink that it does not know, the kernel would quietly use another.
    pub fn select_sink(&self, words: &mut ConfigWords, name: &str) -> Result<()> {
        let hash = self.sinks.get(name).ok_or_else(|| {
            let names: Vec<_> = self.sinks.keys().map(String::as_str).collect();
            Error::Failed(format!("there is no sink named {name}. The sinks are: {}", names.join(", ")))
        })?;
        self.set(words, "sinkid", (*hash).into())
    }

    pub fn sink_named(&self, hash: u32) -> Option<&str> {
        self.sinks.iter().find(|&(_, &other)| other == hash).map(|(name, _)| name.as_str())
    }

    /// Turns on context IDs and timestamps, or says why one of these CPUs cannot give them.
    pub fn name_threads(&self, words: &mut ConfigWords, cpus: &Cpus) -> std::result::Result<(), &'static str> {
        // Their driver answers a request for them by turning every option off.
        if self.tracers.values().any(|tracer| matches!(tracer, Protocol::Etm3(_))) {
            return Err("the kernel gives no context IDs with ETMv3 or PTM");
        }
        let all = |has: &dyn Fn(&etm4::Config) -> bool| {
            cpus.iter().all(|cpu| matches!(self.tracers.get(&cpu), Some(Protocol::Etm4(config)) if has(config)))
        };
        self.set(words, "contextid", 1).map_err(|_| "this kernel offers no context IDs")?;
        let has_room = match self.trcconfigr(words) {
            // TRCIDR2.VMIDOPT and VMIDSIZE, or CIDSIZE.
            bits if bits & etm4::Config::VMID != 0 => all(&|c| c.trcidr2 >> 29 & 3 != 0 && c.trcidr2 >> 10 & 0x1f >= 4),
            bits => bits & etm4::Config::CID != 0 && all(&|config| config.trcidr2 >> 5 & 0x1f == 4),
        };
        if has_room { self.keep_time(words, cpus) } else { Err("a tracer has no context IDs") }
    }

    /// Turns on timestamps, or says why one of these CPUs cannot give them.
    pub fn keep_time(&self, words: &mut ConfigWords, cpus: &Cpus) -> std::result::Result<(), &'static str> {
        let has_clock = |tracer: &Protocol| match tracer {
            // TRCIDR0.TSSIZE
            Protocol::Etm4(config) => config.trcidr0 >> 24 & 0x1f != 0,
            Protocol::Etm3(config) => config.etmccer & 1 << 22 != 0,
        };
        if !cpus.iter().all(|cpu| self.tracers.get(&cpu).is_some_and(has_clock)) {
            return Err("a tracer has no timestamps");
        }
        self.set(words, "timestamp", 1).map_err(|_| "this kernel offers no timestamps")
    }

    /// The tracer as its driver sets it up for these options. Its own files show the last user's settings, not ours.
    pub fn configure(&self, tracer: Protocol, words: &ConfigWords) -> Protocol {
        match tracer {
            Protocol::Etm4(config) => Protocol::Etm4(etm4::Config { trcconfigr: self.trcconfigr(words), ..config }),
            Protocol::Etm3(config) => {
                let etmcr = self.bits_for(words, &[("cycacc", 1 << 12), ("timestamp", 1 << 28), ("retstack", 1 << 29)]);
                Protocol::Etm3(etm3::Config { etmcr, ..config })
            }
        }
    }

    fn trcconfigr(&self, words: &ConfigWords) -> u32 {
        let options = [
            ("branch_broadcast", 1 << 3),
            ("cycacc", 1 << 4),
            ("contextid1", etm4::Config::CID),
            ("contextid2", etm4::Config::VMID | etm4::Config::VMIDOPT),
            ("timestamp", 1 << 11),
            ("retstack", etm4::Config::RS),
        ];
        self.bits_for(words, &options)
    }

    fn bits_for(&self, words: &ConfigWords, options: &[(&str, u32)]) -> u32 {
        let is_set = |option| self.formats.get(option).is_some_and(|field| words[field.word] & field.mask() != 0);
        options.iter().filter(|&&(option, _)| is_set(option)).map(|(_, bits)| bits).sum()
    }
}

fn read_tracer(directory: &Path) -> Option<Protocol> {
    let register = |name| read_number(&directory.join(name));
    if let (Some(etmidr), Some(etmccer)) = (register("mgmt/etmidr"), register("mgmt/etmccer")) {
        return Some(Protocol::Etm3(etm3::Config { etmidr, etmccer, ..etm3::Config::default() }));
    }
    Some(Protocol::Etm4(etm4::Config {
        trcconfigr: 0,
        trcidr0: register("trcidr/trcidr0")?,
        trcidr1: register("trcidr/trcidr1")?,
        trcidr2: register("trcidr/trcidr2")?,
        trcidr8: register("trcidr/trcidr8")?,
        trcdevarch: register("mgmt/trcdevarch").unwrap_or(0),
    }))
}

fn read_directory<T>(directory: &Path, read: impl Fn(&Path) -> Option<T>) -> BTreeMap<String, T> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, read(&entry.path())?))).collect()
}

fn read_text(file: &Path) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().to_owned())
}

/// Decimal, or hexadecimal after `0x`. A sink's hash is printed as a pointer, so it may have sixteen digits.
fn read_number(file: &Path) -> Option<u32> {
    let text = read_text(file)?;
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16)).ok()
}

/// From `3` or `0-7`.
fn parse_range(text: &str) -> Option<RangeInclusive<u32>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?)
}

#[cfg(test)]
pub(super) mod tests {
    use tempfile::TempDir;

    use super::*;

    const ROOT: &str = "bus/event_source/devices/cs_etm";

    /// CPU 0 has an ETMv4, 1 is offline, 2 has an ETE and 3 has no tracer.
    pub fn sysfs() -> TempDir {
        let sysfs = TempDir::new().unwrap();
        let write = |name: &str, text: &str| {
            let file = sysfs.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{text}\n")).unwrap();
        };
        write("devices/system/cpu/online", "0,2-3");
        for (name, text) in [
            ("type", "95"),
            ("format/sinkid", "config2:0-31"),
            ("format/contextid2", "config:15"),
            ("format/timestamp", "config:4-7"),
            ("format/cc_threshold", "config3:0-11"),
            ("sinks/tmc_etr0", "0x00000000a6509eae"),
            ("sinks/tmc_etf0", "0x1234"),
            ("cpu2/mgmt/trcdevarch", "0x47705a13"),
        ] {
            write(&format!("{ROOT}/{name}"), text);
        }
        for cpu in 0..3 {
            [0, 1, 2, 8]
                .iter()
                .for_each(|n| write(&format!("{ROOT}/cpu{cpu}/trcidr/trcidr{n}"), &format!("0x{cpu}{n}")));
        }
        sysfs
    }

    #[test]
    fn each_online_tracer_has_its_own_registers() {
        let pmu = Pmu::read(sysfs().path()).unwrap();
        let tracers: Vec<_> = pmu.tracers.iter().map(|(&cpu, t)| (cpu, t.name(), t.registers()[4])).collect();
        assert_eq!(tracers, [(0, "ETMv4", ("TRCIDR8", 0x08)), (2, "ETE", ("TRCIDR8", 0x28))]);
        assert_eq!((pmu.type_number, pmu.sinks["tmc_etr0"]), (95, 0xa650_9eae));
    }

    #[test]
    fn armv7_tracers_have_timestamps_but_no_context_ids() {
        let sysfs = sysfs();
        for (cpu, etmidr) in [(0, "0x410cf250"), (2, "0x411cf312")] {
            let directory = sysfs.path().join(format!("{ROOT}/cpu{cpu}/mgmt"));
            fs::create_dir_all(&directory).unwrap();
            fs::write(directory.join("etmidr"), etmidr).unwrap();
            fs::write(directory.join("etmccer"), "0x344008f2").unwrap();
        }
        let (pmu, mut words) = (Pmu::read(sysfs.path()).unwrap(), ConfigWords::default());
        assert!(pmu.name_threads(&mut words, &"0,2".parse().unwrap()).unwrap_err().contains("no context IDs"));
        assert_eq!(words, [0; 3]);
        pmu.keep_time(&mut words, &"0,2".parse().unwrap()).unwrap();
        let tracers = pmu.tracers.values().map(|&tracer| (tracer.name(), pmu.configure(tracer, &words).registers()[0]));
        assert_eq!(Vec::from_iter(tracers), [("ETMv3", ("ETMCR", 1 << 28)), ("PTM", ("ETMCR", 1 << 28))]);
    }

    #[test]
    fn options_go_where_sysfs_says_and_decide_trcconfigr() {
        let pmu = Pmu::read(sysfs().path()).unwrap();
        let mut words = ConfigWords::default();
        for (option, value) in [("sinkid", 0xa650_9eae), ("timestamp", 15), ("contextid2", 1)] {
            pmu.set(&mut words, option, value).unwrap();
        }
        assert_eq!(words, [0x80f0, 0, 0xa650_9eae]);
        assert_eq!(pmu.trcconfigr(&words), 0x8880);
    }

    #[test]
    fn a_machine_that_cannot_trace_says_what_it_lacks() {
        let sysfs = sysfs();
        for (removed, advice) in
            [(&["sinks"][..], "coresight-tmc"), (&["cpu0", "cpu2"], "coresight-etm4x"), (&[""], "no cs_etm")]
        {
            removed.iter().for_each(|name| fs::remove_dir_all(sysfs.path().join(ROOT).join(name)).unwrap());
            let message = Pmu::read(sysfs.path()).unwrap_err().to_string();
            assert!(message.contains(advice), "{message}");
        }
    }
}
