//! Saves what a sink has captured through sysfs, with the tracers' registers, as a snapshot directory.

use std::fmt::Write;
use std::fs::{
    DirBuilder, File, {self},
};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use etmdb_core::parse_number;

/// Each register's name in a snapshot, its file, and whether decoding needs it.
type Registers = &'static [(&'static str, &'static str, bool)];

const ETM4: Registers = &[
    ("TRCCONFIGR", "mgmt/trcconfig", true),
    ("TRCTRACEIDR", "mgmt/trctraceid", true),
    ("TRCAUTHSTATUS", "mgmt/trcauthstatus", false),
    ("TRCDEVARCH", "mgmt/trcdevarch", false),
    ("TRCIDR0", "trcidr/trcidr0", true),
    ("TRCIDR1", "trcidr/trcidr1", true),
    ("TRCIDR2", "trcidr/trcidr2", true),
    ("TRCIDR8", "trcidr/trcidr8", true),
    ("TRCIDR9", "trcidr/trcidr9", false),
    ("TRCIDR10", "trcidr/trcidr10", false),
    ("TRCIDR11", "trcidr/trcidr11", false),
    ("TRCIDR12", "trcidr/trcidr12", false),
    ("TRCIDR13", "trcidr/trcidr13", false),
];
const ETM3: Registers = &[
    ("ETMCR", "mgmt/etmcr", true),
    ("ETMTRACEIDR", "traceid", true),
    ("ETMIDR", "mgmt/etmidr", true),
    ("ETMCCER", "mgmt/etmccer", true),
];

/// Saves `sink`, or else the one that is enabled, into the new directory `out`. Returns what to tell the user.
pub fn save_sink(sink: Option<&str>, out: &Path) -> anyhow::Result<String> {
    let devices = fs::read_dir("/sys/bus/coresight/devices").into_iter().flatten().flatten();
    let mut devices: Vec<PathBuf> = devices.map(|entry| entry.path()).collect();
    devices.sort();
    let sinks: Vec<&PathBuf> = devices.iter().filter(|device| device.join("enable_sink").exists()).collect();
    if sinks.is_empty() {
        bail!("this machine has no CoreSight sink: run this on the board, with its CoreSight drivers loaded");
    }
    let is_chosen =
        |device: &&&PathBuf| sink.map_or(number(device, "enable_sink") == Some(1), |sink| name(device) == sink);
    let [sink] = sinks.iter().filter(is_chosen).collect::<Vec<_>>()[..] else {
        bail!(
            "choose a sink with --sink: there are {}",
            sinks.iter().map(|sink| name(sink)).collect::<Vec<_>>().join(", ")
        );
    };
    let sink = name(sink);

    // Once capture has been stopped, nothing says which tracers took part.
    let is_tracer = |device: &&PathBuf| device.join("trcidr").exists() || device.join("mgmt/etmcr").exists();
    let (enabled, disabled): (Vec<_>, Vec<_>) =
        devices.iter().filter(is_tracer).partition(|device| number(device, "enable_source") == Some(1));
    let mut files = Vec::new();
    let mut metadata =
        format!("[trace_buffers]\nbuffers=buffer0\n\n[buffer0]\nname={sink}\nfile=trace.bin\nformat=coresight\n");
    let (mut sources, mut cores) = (String::new(), String::new());
    for device in if enabled.is_empty() { disabled } else { enabled } {
        let (source, core) = (name(device), format!("cpu_of_{}", name(device)));
        let core = number(device, "cpu").map_or(core, |cpu| format!("cpu{cpu}"));
        let (kind, architecture, registers) = describe(device)?;
        files.push((format!("{core}.ini"), format!("[device]\nname={core}\nclass=core\ntype={architecture}\n")));
        let text = format!("[device]\nname={source}\nclass=trace_source\ntype={kind}\n\n[regs]\n{registers}");
        files.push((format!("{source}.ini"), text));
        writeln!(sources, "{source}={sink}")?;
        writeln!(cores, "{core}={source}")?;
    }
    if files.is_empty() {
        bail!("this machine has no ETM: load its driver, coresight-etm4x or coresight-etm3x");
    }
    write!(metadata, "\n[source_buffers]\n{sources}\n[core_trace_sources]\n{cores}")?;
    let list: String = files.iter().enumerate().map(|(index, (file, _))| format!("device{index}={file}\n")).collect();
    let index = format!("[snapshot]\nversion=1.0\n\n[device_list]\n{list}\n[trace]\nmetadata=trace.ini\n");
    files.extend([("trace.ini".into(), metadata), ("snapshot.ini".into(), index)]);

    // A stopped sink can be read only once, so all that can fail is done before it is opened.
    let created = DirBuilder::new().mode(0o700).create(out);
    created.with_context(|| format!("cannot create {}, which must be a new directory", out.display()))?;
    let saved = (|| {
        files.iter().try_for_each(|(file, text)| fs::write(out.join(file), text))?;
        let (mut copy, device) = (File::create(out.join("trace.bin"))?, Path::new("/dev").join(&sink));
        let why = "it needs root, and a capture through sysfs that has not been read yet";
        let mut device = File::open(&device).with_context(|| format!("cannot open {}: {why}", device.display()))?;
        anyhow::Ok(std::io::copy(&mut device, &mut copy))
    })();
    let copied = saved.inspect_err(|_| drop(fs::remove_dir_all(out)))?;
    let size = copied.with_context(|| format!("only a part of the trace is saved in {}", out.display()))?;
    Ok(format!("Saved {size} bytes from {sink} in {}. Give its code with --elf FILE@ADDRESS.", out.display()))
}

/// A tracer's type, that of its core, and its registers.
fn describe(device: &Path) -> anyhow::Result<(&'static str, &'static str, String)> {
    let (kind, architecture, registers) = match (number(device, "mgmt/etmidr"), number(device, "mgmt/trcdevarch")) {
        (Some(etmidr), _) => (if etmidr >> 8 & 3 == 3 { "PTM1.1" } else { "ETM3.5" }, "ARMv7-A", ETM3),
        (None, Some(trcdevarch)) if trcdevarch & 0xffff == 0x5a13 => ("ETE", "ARMv8-A", ETM4),
        (None, _) => ("ETM4", "ARMv8-A", ETM4),
    };
    let mut text = String::new();
    for &(register, file, is_needed) in registers {
        match number(device, file) {
            Some(value) => writeln!(text, "{register}={value:#x}")?,
            None if is_needed => bail!("cannot read {}: run this as root", device.join(file).display()),
            None => {}
        }
    }
    Ok((kind, architecture, text))
}

fn name(device: &Path) -> String {
    device.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn number(device: &Path, file: &str) -> Option<u64> {
    parse_number(&fs::read_to_string(device.join(file)).ok()?)
}
