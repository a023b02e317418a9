//! A client for QEMU's GDB stub. The stub answers only while a thread is stopped in it.

use std::fmt::Write as _;
use std::io::{self, BufRead, BufReader, Read};
use std::time::Duration;

use etmdb_core::{Address, Signal, ThreadId, remote_signals};

use super::error::EmulatorError;
use super::host::HostMemory;
use super::link::Link;
use crate::{Error, Result};

/// The most bytes that go in one packet, which holds 4096 characters.
const TRANSFER: usize = 1024;
/// The smallest page.
const PAGE: usize = 4096;

/// A stop reply: why the stub has spoken after a resume.
#[derive(Clone, Copy, Debug)]
pub enum Report {
    Stopped(ThreadId, Signal),
    Exited(u8),
    Killed(Signal),
}

/// The connection to QEMU's stub.
pub struct Stub {
    link: BufReader<Link>,
    /// The stub's number for the process. Before QEMU 8.1 it is not the kernel's.
    process: u32,
    /// The thread whose registers and memory the stub is using.
    selected: Option<ThreadId>,
    pub host: Option<HostMemory>,
}

impl Stub {
    pub fn new(link: Link) -> Result<Self> {
        let mut stub = Self { link: BufReader::new(link), process: 0, selected: None, host: None };
        stub.request("qSupported:multiprocess+")?;
        let stop = stub.request_text("?")?;
        let (process, _) = stopped_thread(&stop).ok_or_else(|| unexpected(&stop))?;
        stub.process = process;
        Ok(stub)
    }

    /// Whether QEMU has ended, or another program has replaced it.
    pub fn is_gone(&self) -> bool {
        self.link.get_ref().is_closed()
    }

    pub fn threads(&mut self) -> Result<Vec<ThreadId>> {
        let mut threads = Vec::new();
        let mut reply = self.request_text("qfThreadInfo")?;
        while let Some(list) = reply.strip_prefix('m') {
            threads.extend(list.split(',').filter_map(thread_id).map(|(_, thread)| thread));
            reply = self.request_text("qsThreadInfo")?;
        }
        Ok(threads)
    }

    /// Reads the general registers, as one block.
    pub fn read_core(&mut self, thread: ThreadId) -> Result<Vec<u8>> {
        self.select(thread)?;
        self.request_hex("g")
    }

    pub fn write_core(&mut self, thread: ThreadId, bytes: &[u8]) -> Result<()> {
        self.select(thread)?;
        self.command(&format!("G{}", hex(bytes)))
    }

    pub fn read_register(&mut self, thread: ThreadId, number: u32) -> Result<Vec<u8>> {
        self.select(thread)?;
        self.request_hex(&format!("p{number:x}"))
    }

    pub fn write_register(&mut self, thread: ThreadId, number: u32, bytes: &[u8]) -> Result<()> {
        self.select(thread)?;
        self.command(&format!("P{number:x}={}", hex(bytes)))
    }

    /// Fills the start of `buffer` and returns how many bytes were readable.
    pub fn read_memory(&mut self, address: Address, buffer: &mut [u8]) -> usize {
        let mut done = 0;
        while done < buffer.len() {
            let at = address + done as u64;
            let length = (PAGE - at.0 as usize % PAGE).min(buffer.len() - done);
            if !self.read_in_page(at, &mut buffer[done..done + length]) {
                break;
            }
            done += length;
        }
        done
    }

    /// Fills `buffer`, if the program could read that page. Only the stub knows that, but one byte shows it.
    fn read_in_page(&mut self, address: Address, buffer: &mut [u8]) -> bool {
        if !self.is_safe(address) {
            return false;
        }
        if buffer.len() > TRANSFER
            && self.request_hex(&format!("m{:x},1", address.0)).is_ok()
            && self.host.as_ref().is_some_and(|host| host.read(address, buffer))
        {
            return true;
        }
        for (index, part) in buffer.chunks_mut(TRANSFER).enumerate() {
            let at = address + (index * TRANSFER) as u64;
            match self.request_hex(&format!("m{:x},{:x}", at.0, part.len())) {
                Ok(bytes) if bytes.len() == part.len() => part.copy_from_slice(&bytes),
                _ => return false,
            }
        }
        true
    }

    /// Reads as many as it can of the two halfwords at `address`.
    pub fn read_code(&mut self, address: Address) -> Vec<u16> {
        let mut bytes = [0; 4];
        let length = self.read_memory(address, &mut bytes);
        bytes[..length].as_chunks().0.iter().copied().map(u16::from_le_bytes).collect()
    }

    pub fn write_memory(&mut self, address: Address, bytes: &[u8]) -> Result<()> {
        for (index, part) in bytes.chunks(TRANSFER).enumerate() {
            let at = address + (index * TRANSFER) as u64;
            let is_safe = self.is_safe(at) && self.is_safe(at + (part.len() as u64 - 1));
            if !is_safe || self.command(&format!("M{:x},{:x}:{}", at.0, part.len(), hex(part))).is_err() {
                return Err(Error::UnwritableMemory(at));
            }
        }
        Ok(())
    }

    fn is_safe(&self, address: Address) -> bool {
        self.host.as_ref().is_none_or(|host| host.may_read(address))
    }

    /// Inserts or removes a breakpoint. QEMU's breakpoints leave the code as it is.
    pub fn set_breakpoint(&mut self, address: Address, present: bool) -> Result<()> {
        self.command(&format!("{}0,{:x},4", if present { 'Z' } else { 'z' }, address.0))
    }

    /// Reads a whole `qXfer` object, `step` bytes at a time.
    pub fn read_object(&mut self, object: &str, annex: &str, step: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        loop {
            let reply = self.request(&format!("qXfer:{object}:read:{annex}:{:x},{step:x}", bytes.len()))?;
            let Some((&kind @ (b'm' | b'l'), escaped)) = reply.split_first() else { return Err(Error::Unsupported) };
            let mut escaped = escaped.iter();
            while let Some(&byte) = escaped.next() {
                bytes.extend(if byte == b'}' { escaped.next().map(|byte| byte ^ 0x20) } else { Some(byte) });
            }
            if kind == b'l' {
                return Ok(bytes);
            }
        }
    }

    /// Lets `thread`, which is the one in the stub, leave it. The stub does not control the others.
    pub fn resume(&mut self, thread: ThreadId, step: bool, signal: Option<Signal>) -> Result<()> {
        let action = match (step, signal) {
            (false, None) => "c".into(),
            (true, None) => "s".into(),
            (false, Some(signal)) => format!("C{:02x}", remote_signals::to_remote(signal)),
            (true, Some(signal)) => format!("S{:02x}", remote_signals::to_remote(signal)),
        };
        Ok(self.send(&format!("vCont;{action}:p{:x}.{:x}", self.process, thread.0))?)
    }

    /// Waits for the answer to [`Self::resume`]. It is an error if QEMU goes without one.
    pub fn report(&mut self, timeout: Duration) -> Result<Option<Report>> {
        if self.link.buffer().is_empty() && !self.link.get_ref().wait(timeout) {
            return Ok(None);
        }
        let reply = self.receive()?;
        let reply = String::from_utf8_lossy(&reply);
        let code = reply.get(1..3).and_then(|code| u8::from_str_radix(code, 16).ok());
        let signal = code.and_then(remote_signals::from_remote);
        Ok(Some(match (reply.chars().next(), code, signal, stopped_thread(&reply)) {
            (Some('T'), _, Some(signal), Some((_, thread))) => {
                self.selected = Some(thread);
                Report::Stopped(thread, signal)
            }
            (Some('W'), Some(status), ..) => Report::Exited(status),
            (Some('X'), _, Some(signal), _) => Report::Killed(signal),
            _ => return Err(unexpected(&reply)),
        }))
    }

    fn select(&mut self, thread: ThreadId) -> Result<()> {
        if self.selected != Some(thread) {
            let selected = self.command(&format!("Hgp{:x}.{:x}", self.process, thread.0));
            selected.map_err(|_| EmulatorError::NoSuchThread(thread))?;
            self.selected = Some(thread);
        }
        Ok(())
    }

    fn command(&mut self, packet: &str) -> Result<()> {
        let reply = self.request_text(packet)?;
        if reply == "OK" { Ok(()) } else { Err(unexpected(&reply)) }
    }

    fn request_hex(&mut self, packet: &str) -> Result<Vec<u8>> {
        let reply = self.request_text(packet)?;
        let byte = |at| u8::from_str_radix(reply.get(at..at + 2)?, 16).ok();
        let bytes: Option<Vec<u8>> = (0..reply.len()).step_by(2).map(byte).collect();
        bytes.filter(|bytes| !bytes.is_empty()).ok_or_else(|| unexpected(&reply))
    }

    fn request_text(&mut self, packet: &str) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.request(packet)?).into())
    }

    fn request(&mut self, packet: &str) -> Result<Vec<u8>> {
        self.send(packet)?;
        Ok(self.receive()?)
    }

    fn send(&mut self, packet: &str) -> io::Result<()> {
        let checksum = packet.bytes().fold(0, u8::wrapping_add);
        self.link.get_mut().send(format!("${packet}#{checksum:02x}").as_bytes())
    }

    /// Reads one packet. The link does not damage data, so the checksum is ignored and nothing is acknowledged.
    fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut packet = Vec::new();
        self.link.skip_until(b'$')?;
        self.link.read_until(b'#', &mut packet)?;
        packet.pop();
        self.link.read_exact(&mut [0; 2])?;
        Ok(packet)
    }
}

fn unexpected(reply: &str) -> Error {
    EmulatorError::UnexpectedReply(reply.into()).into()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        write!(text, "{byte:02x}").expect("a String takes any text");
        text
    })
}

fn stopped_thread(reply: &str) -> Option<(u32, ThreadId)> {
    thread_id(reply.split_once("thread:")?.1.split(';').next()?)
}

/// Parses `pPROCESS.THREAD`.
fn thread_id(text: &str) -> Option<(u32, ThreadId)> {
    let (process, thread) = text.strip_prefix('p')?.split_once('.')?;
    Some((u32::from_str_radix(process, 16).ok()?, ThreadId(u32::from_str_radix(thread, 16).ok()?)))
}
