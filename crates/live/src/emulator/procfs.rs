//! The files under `/proc/PID` as they would be for the program. The kernel's describe QEMU.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use etmdb_core::{Address, ThreadId};
use etmdb_image::auxv::{AT_SYSINFO_EHDR, Auxv};

use super::guest::Guest;
use super::smaps::{self, AddressLayout, GuestMapping};
use crate::Result;
use crate::maps::page_size;

/// Linux cuts the name of a thread to this many bytes.
const LONGEST_NAME: usize = 15;
/// The lines of `status` that can speak only of QEMU begin with one of these.
const HOST_STATUS: [&str; 11] =
    ["Vm", "Rss", "Hugetlb", "SigQ", "SigPnd", "ShdPnd", "SigBlk", "SigIgn", "SigCgt", "Specul", "x86_"];

/// A file in the directory of the process, or of one of its threads.
pub struct ProcFile {
    thread: ThreadId,
    /// The part of its path that follows that directory.
    name: PathBuf,
}

impl ProcFile {
    pub fn is_executable(&self) -> bool {
        self.name == Path::new("exe")
    }
}

/// Splits the directory of a thread from the start of `path`.
fn split_thread(path: &Path, process: ThreadId) -> Option<(ThreadId, &Path)> {
    let mut components = path.iter();
    let thread = match components.next()?.to_str()? {
        "self" => process,
        number => ThreadId(number.parse().ok()?),
    };
    Some((thread, components.as_path()))
}

/// The files under `/proc` of an emulated program.
pub struct ProcFs<'a>(pub &'a mut Guest);

impl ProcFs<'_> {
    /// Returns the program's file under `/proc` that `path` names, if it names one.
    pub fn find(&mut self, path: &Path) -> Option<ProcFile> {
        let process = self.0.id;
        let (mut thread, mut name) = split_thread(path.strip_prefix("/proc").ok()?, process)?;
        if let Some(in_task) = name.strip_prefix("task").ok().and_then(|rest| split_thread(rest, process)) {
            (thread, name) = in_task;
        }
        let is_ours = thread == process || self.0.threads().iter().any(|own| own.id == thread);
        is_ours.then(|| ProcFile { thread, name: name.into() })
    }

    /// Returns the host's file that will do for `file`. A main thread that has exited has lost most of its own files.
    pub fn host_path(&mut self, file: &ProcFile) -> PathBuf {
        if file.is_executable() {
            return self.0.program.image.path.clone();
        }
        let is_alive = self.0.threads().iter().any(|own| own.id == file.thread);
        let thread = if is_alive { file.thread } else { self.0.scheduler.holder() };
        Path::new(&format!("/proc/{thread}")).join(&file.name)
    }

    /// Returns what `file` holds, unless the host's will do.
    pub fn contents(&mut self, file: &ProcFile) -> Result<Option<Vec<u8>>> {
        Ok(Some(match file.name.to_str() {
            Some("auxv") => self.0.auxv.clone(),
            Some("cmdline") => {
                self.0.command.iter().flat_map(|word| word.as_bytes().iter().chain(&[0])).copied().collect()
            }
            Some("comm") => format!("{}\n", self.short_name(file.thread)).into(),
            Some("maps") => smaps::maps(&self.mappings()?)?,
            Some("smaps") => smaps::smaps(&self.mappings()?)?,
            Some("stat") => self.stat(file.thread)?.into(),
            Some("status") => self.status(file.thread)?.into(),
            _ => return Ok(None),
        }))
    }

    fn short_name(&mut self, thread: ThreadId) -> String {
        let mut name = self.0.scheduler.recorder.names.peek(thread);
        name.truncate(name.floor_char_boundary(LONGEST_NAME));
        name
    }

    fn mappings(&mut self) -> Result<Vec<GuestMapping>> {
        let protections = self.0.memory()?.protections;
        let heap = self.0.scheduler.recorder.mappings.heap.as_ref().filter(|heap| !heap.is_empty());
        let labels = [
            (heap.map(|heap| heap.end - 1), "[heap]"),
            (Some(self.0.first_sp), "[stack]"),
            (Auxv(&self.0.auxv).get(AT_SYSINFO_EHDR).map(Address), "[vdso]"),
        ];
        let labels = labels.into_iter().filter_map(|(address, label)| Some((address?, label))).collect();
        let base = self.0.scheduler.stub.host.as_ref().map_or(0, |host| host.base);
        Ok(AddressLayout { protections, base, labels }.mappings(self.0.scheduler.holder())?)
    }

    fn status(&mut self, thread: ThreadId) -> Result<String> {
        let (size, resident) = smaps::sizes(&self.mappings()?);
        let mut text = String::new();
        for line in read_text(thread, "status")?.lines() {
            let (key, host_value) = line.split_once(":\t").unwrap_or((line, ""));
            let value = match key {
                "Name" => self.short_name(thread),
                "State" if !host_value.starts_with('Z') => "t (tracing stop)".into(),
                "Threads" => self.0.threads().len().to_string(),
                "VmSize" => format!("{:8} kB", size / 1024),
                "VmRSS" => format!("{:8} kB", resident / 1024),
                _ if HOST_STATUS.iter().any(|start| key.starts_with(start)) => continue,
                _ => host_value.into(),
            };
            text += &format!("{key}:\t{value}\n");
        }
        Ok(text)
    }

    /// Returns the text of `stat`. The fields have their numbers from proc(5). One that is not known is zero, as when
    /// Linux withholds it.
    fn stat(&mut self, thread: ThreadId) -> Result<String> {
        const STATE: usize = 3;
        let (size, resident) = smaps::sizes(&self.mappings()?);
        let code = self.0.scheduler.recorder.code();
        let text = code.modules().first().and_then(|program| {
            let segment = program.image.headers.segments.iter().find(|segment| segment.executable)?;
            let start = Address(segment.address) + program.bias;
            Some(start.0..(start + segment.memory_size).0)
        });
        let text = text.unwrap_or(0..0);
        let first_break = self.0.scheduler.recorder.mappings.heap.as_ref().map_or(0, |heap| heap.start.0);

        let host = read_text(thread, "stat")?;
        let (_, fields) = host.rsplit_once(") ").unwrap_or_default();
        let mut line = format!("{thread} ({})", self.short_name(thread));
        for (number, host_value) in (STATE..).zip(fields.split_whitespace()) {
            let value = match number {
                STATE if host_value != "Z" => "t".into(),
                20 => self.0.threads().len().to_string(),
                23 => size.to_string(),
                24 => (resident / page_size()).to_string(),
                26 => text.start.to_string(),
                27 => text.end.to_string(),
                28 => self.0.first_sp.0.to_string(),
                47 => first_break.to_string(),
                // QEMU's signals, and the bounds of its data, arguments and environment.
                31..=34 | 45..=51 => "0".into(),
                _ => host_value.into(),
            };
            line += &format!(" {value}");
        }
        Ok(line + "\n")
    }
}

/// Reads one of the host's files. The name of a thread, which it may hold, can be any bytes.
fn read_text(thread: ThreadId, name: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(format!("/proc/{thread}/{name}"))?).into())
}
