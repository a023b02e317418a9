//! What sysfs says about the `cs_etm` PMU: its number, its options, its sinks and each CPU's tracer.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use etmdb_decode::{Protocol, etm3, etm4};

use super::sink_kind::SinkKind;
use super::sysfs::{read_directory, read_number, read_text};
use super::{missing_devices, sinks};
use crate::Cpus;
use crate::board::trace::error::{Limitation, TraceError};
use crate::board::trace::event::ConfigWords;

const DIRECTORY: &str = "sys/bus/event_source/devices/cs_etm";

/// The `timestamp` level that asks for one every 1,024 cycles. That is less than it takes to move a thread to another
/// CPU or to wake one there, so it orders time slices and system calls without help from the tracer's own timestamps.
const TIMESTAMP_LEVEL: u64 = 11;

/// The bits of ETMCR that the driver sets for an event, by option. It leaves the others as it finds them.
const ETMCR_OPTIONS: [(&str, u32); 3] = [("cycacc", 1 << 12), ("timestamp", 1 << 28), ("retstack", 1 << 29)];
/// The other bits of ETMCR that change the packets: data trace, branch broadcast, the size of context IDs, and VMIDs.
const ETMCR_LEFT_OVER: u32 = 0b111 << 1 | 1 << 8 | 0b11 << 14 | 0b11 << 19 | 1 << 30;

/// Where an option goes in the [`ConfigWords`].
#[derive(Clone, Debug, PartialEq, Eq)]
struct FormatField {
    word: usize,
    bits: RangeInclusive<u32>,
}

impl FormatField {
    /// Parses `config:12` or `config2:0-31`.
    fn parse(text: &str) -> Option<Self> {
        let (word, bits) = text.split_once(':')?;
        let word = ["config", "config1", "config2"].iter().position(|&name| name == word)?;
        Some(Self { word, bits: parse_range(bits).filter(|bits| !bits.is_empty() && *bits.end() < 64)? })
    }

    fn mask(&self) -> u64 {
        u64::MAX >> (63 - self.bits.end()) & u64::MAX << self.bits.start()
    }

    fn largest(&self) -> u64 {
        self.mask() >> self.bits.start()
    }
}

/// The `cs_etm` PMU, with its tracers and sinks.
#[derive(Clone, Debug)]
pub struct Pmu {
    /// The directory that holds `sys`, `proc` and `dev`.
    root: PathBuf,
    pub type_number: u32,
    formats: BTreeMap<String, FormatField>,
    /// Each sink's name, and the hash of it that selects the sink.
    pub sinks: BTreeMap<String, u32>,
    /// The ID registers of each online CPU's tracer.
    pub tracers: BTreeMap<u32, Protocol>,
    /// How many address ranges each of those can filter on. The driver of ETMv3 and PTM sets none.
    pub comparator_pairs: BTreeMap<u32, u32>,
    /// The CPUs whose ETMv4 or ETE has no counter to time its timestamps with.
    without_counter: Cpus,
    /// Whether a probe has shown that the context IDs are not thread IDs.
    pub has_false_context_ids: bool,
    pub online: Cpus,
    /// The CPUs that are online, and those that may yet come online.
    pub present: Cpus,
}

impl Pmu {
    /// Reads this machine's PMU. Fails, saying why, unless there is something to trace with.
    pub fn discover() -> crate::Result<Self> {
        Ok(Self::read(Path::new("/"))?)
    }

    /// Returns the CPUs that are online at this moment.
    pub fn online_now() -> Option<Cpus> {
        read_text(Path::new("/sys/devices/system/cpu/online"))?.parse().ok()
    }

    /// Reads the PMU under `root`, which holds `sys`, `proc` and `dev`.
    pub fn read(root: &Path) -> Result<Self, TraceError> {
        let directory = root.join(DIRECTORY);
        let type_number = read_number(&directory.join("type")).ok_or(TraceError::NoPmu)?;
        // An offline CPU keeps its directory, but its registers read as junk.
        let cpus = |list| read_text(&root.join("sys/devices/system/cpu").join(list))?.parse::<Cpus>().ok();
        let online = cpus("online").unwrap_or_default();
        let id_register = |cpu, number| read_number(&directory.join(format!("cpu{cpu}/trcidr/trcidr{number}")));
        let pmu = Self {
            root: root.into(),
            type_number,
            formats: read_directory(&directory.join("format"), |file| FormatField::parse(&read_text(file)?)),
            sinks: read_directory(&directory.join("sinks"), read_number),
            tracers: online
                .iter()
                .filter_map(|cpu| Some((cpu, read_tracer(&directory.join(format!("cpu{cpu}")))?)))
                .collect(),
            // TRCIDR4.NUMACPAIRS
            comparator_pairs: online.iter().filter_map(|cpu| Some((cpu, id_register(cpu, 4)? & 0xf))).collect(),
            // TRCIDR5.NUMCNTR
            without_counter: online
                .iter()
                .filter(|&cpu| id_register(cpu, 5).is_some_and(|trcidr5| trcidr5 >> 28 & 7 == 0))
                .collect(),
            has_false_context_ids: false,
            present: cpus("present").unwrap_or(online.clone()),
            online,
        };
        if !pmu.formats.contains_key("sinkid") {
            return Err(TraceError::NoSinkSelection);
        }
        if pmu.tracers.is_empty() {
            return Err(TraceError::NoTracers { advice: missing_devices::of_tracers(root) });
        }
        if pmu.sinks.is_empty() {
            let advice = pmu.why_no_trbe().unwrap_or_else(|| missing_devices::of_sinks(root).into());
            return Err(TraceError::NoSinks { advice });
        }
        Ok(pmu)
    }

    /// Returns whether an event that names no sink gets the best one of each CPU.
    ///
    /// Linux 5.4 gives it none, and 5.10 gives every CPU that of the first. `configid` is a sign of 5.15 or later.
    pub fn chooses_sinks(&self) -> bool {
        self.formats.contains_key("configid")
    }

    /// Returns whether `contextid` names CONTEXTIDR_EL1 even if the kernel runs at EL2, where it keeps the thread ID in
    /// CONTEXTIDR_EL2. Linux 5.10 is such a kernel.
    pub fn has_one_context_id(&self) -> bool {
        self.formats.contains_key("contextid") && !self.formats.contains_key("contextid1")
    }

    /// Returns why there is no TRBE and what to do about it, if there are ETE tracers and no TRBE.
    pub fn why_no_trbe(&self) -> Option<String> {
        let has_ete = self.tracers.values().any(|tracer| tracer.name() == "ETE");
        let has_trbe = self.sinks.keys().any(|name| SinkKind::of(name) == SinkKind::Trbe);
        (has_ete && !has_trbe).then(|| missing_devices::of_trbe(&self.root))
    }

    /// Returns the sinks to which sysfs shows a path from a CPU. Linux 5.4 shows none.
    pub fn linked_sinks(&self, cpu: u32) -> BTreeSet<&str> {
        let mut names = BTreeSet::from([format!("trbe{cpu}")]);
        let mut devices = vec![self.root.join(DIRECTORY).join(format!("cpu{cpu}"))];
        while let Some(device) = devices.pop() {
            let links = read_directory(&device.join("connections"), |link| link.canonicalize().ok());
            for (_, next) in links.into_iter().filter(|(port, _)| port.starts_with("out:")) {
                if names.insert(next.file_name().unwrap_or_default().to_string_lossy().into_owned()) {
                    devices.push(next);
                }
            }
        }
        self.sinks.keys().filter(|&sink| names.contains(sink)).map(String::as_str).collect()
    }

    /// Returns whether the firmware forbids the CPU's ETMv4 or ETE to trace Linux.
    pub fn is_forbidden(&self, cpu: u32) -> bool {
        let status = read_number(&self.root.join(DIRECTORY).join(format!("cpu{cpu}/mgmt/trcauthstatus")));
        // TRCAUTHSTATUS.NSNID
        status.is_some_and(|status| status >> 2 & 3 == 0b10)
    }

    /// Sets an option by its name in `format/`.
    pub fn set(&self, words: &mut ConfigWords, option: &'static str, value: u64) -> Result<(), TraceError> {
        let field = self.formats.get(option).ok_or(TraceError::NoSuchOption(option))?;
        words[field.word] = words[field.word] & !field.mask() | value << field.bits.start() & field.mask();
        Ok(())
    }

    /// Sets the option that names a sink. An unknown name is an error, since the kernel would quietly use another sink.
    pub fn select_sink(&self, words: &mut ConfigWords, name: &str) -> Result<(), TraceError> {
        let hash = self.sinks.get(name).ok_or_else(|| TraceError::NoSuchSink {
            name: name.into(),
            sinks: self.sinks.keys().cloned().collect(),
            advice: if SinkKind::of(name) == SinkKind::Trbe { self.why_no_trbe() } else { None },
        })?;
        self.set(words, "sinkid", (*hash).into())
    }

    /// Returns whether we must empty the AUX area of this sink ourselves.
    pub fn needs_draining(&self, sink: &str) -> bool {
        sinks::needs_draining(&self.root, sink)
    }

    /// Returns the name of the sink that has this hash.
    pub fn sink_named(&self, hash: u32) -> Option<&str> {
        self.sinks.iter().find(|&(_, &other)| other == hash).map(|(name, _)| name.as_str())
    }

    /// Turns on context IDs and timestamps, or says why one of these CPUs cannot give them.
    pub fn enable_thread_ids(&self, words: &mut ConfigWords, cpus: &Cpus) -> Result<(), Limitation> {
        // Their driver answers a request for them by turning every option off.
        if self.tracers.values().any(|tracer| matches!(tracer, Protocol::Etm3(_))) {
            return Err(Limitation::Etm3ContextIds);
        }
        if self.has_false_context_ids {
            return Err(Limitation::FalseContextIds);
        }
        let all = |has: &dyn Fn(&etm4::Config) -> bool| {
            cpus.iter().all(|cpu| matches!(self.tracers.get(&cpu), Some(Protocol::Etm4(config)) if has(config)))
        };
        self.set(words, "contextid", 1).map_err(|_| Limitation::KernelLacksContextIds)?;
        let has_room = match self.trcconfigr(words) {
            // TRCIDR2.VMIDOPT and VMIDSIZE, or CIDSIZE.
            bits if bits & etm4::Config::VMID != 0 => all(&|c| c.trcidr2 >> 29 & 3 != 0 && c.trcidr2 >> 10 & 0x1f >= 4),
            bits => bits & etm4::Config::CID != 0 && all(&|config| config.trcidr2 >> 5 & 0x1f == 4),
        };
        if has_room { self.enable_timestamps(words, cpus) } else { Err(Limitation::TracerLacksContextIds) }
    }

    /// Turns on timestamps, or says why one of these CPUs cannot give them.
    pub fn enable_timestamps(&self, words: &mut ConfigWords, cpus: &Cpus) -> Result<(), Limitation> {
        let has_clock = |tracer: &Protocol| match tracer {
            // TRCIDR0.TSSIZE
            Protocol::Etm4(config) => config.trcidr0 >> 24 & 0x1f != 0,
            Protocol::Etm3(config) => config.etmccer & 1 << 22 != 0,
        };
        if !cpus.iter().all(|cpu| self.tracers.get(&cpu).is_some_and(has_clock)) {
            return Err(Limitation::TracerLacksTimestamps);
        }
        let none_offered = Limitation::KernelLacksTimestamps;
        let largest = self.formats.get("timestamp").ok_or(none_offered)?.largest();
        let is_etm3 = self.tracers.values().any(|tracer| matches!(tracer, Protocol::Etm3(_)));
        let level = match (cpus.and(&self.without_counter).is_empty(), largest) {
            // Its driver takes no other level, and neither does any before Linux 7.0.
            _ if is_etm3 => 1,
            (true, _) => TIMESTAMP_LEVEL.min(largest),
            (false, 1) => return Err(Limitation::TracerLacksCounter),
            // This level needs no counter, and leaves the timestamps that the tracer writes by itself.
            (false, _) => largest,
        };
        self.set(words, "timestamp", level).map_err(|_| none_offered)
    }

    /// Returns the tracer as its driver sets it up for these options. Its own files show the last user's settings, not
    /// ours.
    pub fn configure(&self, tracer: Protocol, words: &ConfigWords) -> Protocol {
        match tracer {
            Protocol::Etm4(config) => Protocol::Etm4(etm4::Config { trcconfigr: self.trcconfigr(words), ..config }),
            Protocol::Etm3(config) => {
                let etmcr = config.etmcr | self.bits_for(words, &ETMCR_OPTIONS);
                Protocol::Etm3(etm3::Config { etmcr, ..config })
            }
        }
    }

    fn trcconfigr(&self, words: &ConfigWords) -> u32 {
        let options = [
            ("branch_broadcast", 1 << 3),
            ("cycacc", 1 << 4),
            (if self.has_one_context_id() { "contextid" } else { "contextid1" }, etm4::Config::CID),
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
        let etmcr = register("mgmt/etmcr").unwrap_or(0) & ETMCR_LEFT_OVER;
        return Some(Protocol::Etm3(etm3::Config { etmcr, etmidr, etmccer, ..etm3::Config::default() }));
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

/// Parses `3` or `0-7`.
fn parse_range(text: &str) -> Option<RangeInclusive<u32>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?)
}

#[cfg(test)]
pub mod tests;
