//! Saves what a sink has captured through sysfs, with the tracers' registers, as a snapshot directory.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use etmdb_core::parse_number;

/// Why what a sink has captured cannot be saved.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum SinkError {
    #[error("this machine has no CoreSight sink: run this on the board, with its CoreSight drivers loaded")]
    NoSink,
    #[error("choose a sink with --sink: there are {}", .0.join(", "))]
    NoneChosen(Vec<String>),
    #[error("this machine has no ETM: load its driver, coresight-etm4x or coresight-etm3x")]
    NoTracer,
    #[error("cannot read {0}: run this as root")]
    UnreadableRegister(PathBuf),
    #[error("cannot create {path}, which must be a new directory")]
    CreateDirectory { path: PathBuf, source: io::Error },
    #[error(transparent)]
    Write(io::Error),
    #[error("cannot open {path}: it needs root, and a capture through sysfs that has not been read yet")]
    OpenSink { path: PathBuf, source: io::Error },
    #[error("only a part of the trace is saved in {path}")]
    PartlySaved { path: PathBuf, source: io::Error },
}

/// Each register's name in a snapshot, its file, and whether decoding needs it.
type RegisterFiles = &'static [(&'static str, &'static str, bool)];

const ETM4: RegisterFiles = &[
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
const ETM3: RegisterFiles = &[
    ("ETMCR", "mgmt/etmcr", true),
    ("ETMTRACEIDR", "traceid", true),
    ("ETMIDR", "mgmt/etmidr", true),
    ("ETMCCER", "mgmt/etmccer", true),
];

/// Saves `sink`, or else the one that is enabled, into the new directory `out`. Returns what to tell the user.
pub fn save_sink(sink: Option<&str>, out: &Path) -> Result<String, SinkError> {
    let devices = fs::read_dir("/sys/bus/coresight/devices").into_iter().flatten().flatten();
    let mut devices: Vec<PathBuf> = devices.map(|entry| entry.path()).collect();
    devices.sort();
    let sinks: Vec<&PathBuf> = devices.iter().filter(|device| device.join("enable_sink").exists()).collect();
    if sinks.is_empty() {
        return Err(SinkError::NoSink);
    }
    let is_chosen =
        |device: &&&PathBuf| sink.map_or(number(device, "enable_sink") == Some(1), |sink| name(device) == sink);
    let [sink] = sinks.iter().filter(is_chosen).collect::<Vec<_>>()[..] else {
        return Err(SinkError::NoneChosen(sinks.iter().map(|sink| name(sink)).collect()));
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
        sources += &format!("{source}={sink}\n");
        cores += &format!("{core}={source}\n");
    }
    if files.is_empty() {
        return Err(SinkError::NoTracer);
    }
    metadata += &format!("\n[source_buffers]\n{sources}\n[core_trace_sources]\n{cores}");
    let list: String = files.iter().enumerate().map(|(index, (file, _))| format!("device{index}={file}\n")).collect();
    let index = format!("[snapshot]\nversion=1.0\n\n[device_list]\n{list}\n[trace]\nmetadata=trace.ini\n");
    files.extend([("trace.ini".into(), metadata), ("snapshot.ini".into(), index)]);

    // A stopped sink can be read only once, so all that can fail is done before it is opened.
    let created = DirBuilder::new().mode(0o700).create(out);
    created.map_err(|source| SinkError::CreateDirectory { path: out.into(), source })?;
    let (mut device, mut copy) = match prepare_copy(&sink, out, &files) {
        Ok(ends) => ends,
        Err(error) => {
            let _ = fs::remove_dir_all(out);
            return Err(error);
        }
    };
    let size =
        io::copy(&mut device, &mut copy).map_err(|source| SinkError::PartlySaved { path: out.into(), source })?;
    Ok(format!("Saved {size} bytes from {sink} in {}. Give its code with --elf FILE@ADDRESS.", out.display()))
}

/// Writes the `.ini` files into `out`. Returns the sink's device, and the file for its trace.
fn prepare_copy(sink: &str, out: &Path, files: &[(String, String)]) -> Result<(File, File), SinkError> {
    for (file, text) in files {
        fs::write(out.join(file), text).map_err(SinkError::Write)?;
    }
    let copy = File::create(out.join("trace.bin")).map_err(SinkError::Write)?;
    let path = Path::new("/dev").join(sink);
    let device = File::open(&path).map_err(|source| SinkError::OpenSink { path, source })?;
    Ok((device, copy))
}

/// Returns a tracer's type, that of its core, and its registers.
fn describe(device: &Path) -> Result<(&'static str, &'static str, String), SinkError> {
    let (kind, architecture, registers) = match (number(device, "mgmt/etmidr"), number(device, "mgmt/trcdevarch")) {
        (Some(etmidr), _) => (if etmidr >> 8 & 3 == 3 { "PTM1.1" } else { "ETM3.5" }, "ARMv7-A", ETM3),
        (None, Some(trcdevarch)) if trcdevarch & 0xffff == 0x5a13 => ("ETE", "ARMv8-A", ETM4),
        (None, _) => ("ETM4", "ARMv8-A", ETM4),
    };
    let mut text = String::new();
    for &(register, file, is_needed) in registers {
        match number(device, file) {
            Some(value) => text += &format!("{register}={value:#x}\n"),
            None if is_needed => return Err(SinkError::UnreadableRegister(device.join(file))),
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
