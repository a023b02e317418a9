//! Decides which of the connections to a port is served.
//!
//! A connection counts for nothing until it has sent a whole packet. It is then served if nobody else is, or if it
//! opens as a debugger does and the other did not. A thread does this, so that the target's work never holds it up.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};

use crate::packet::{Input, Splitter, error_with_text, frame};
use crate::{Disconnect, Target, server};

/// Beyond so many connections that are not being served, the oldest is closed.
const MAX_PENDING: usize = 32;
/// How long a second client waits for the first to leave, whose end may still be on its way.
const BUSY_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a client may leave its replies unread.
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(20);
/// The first packets of GDB and of LLDB.
const OPENINGS: [&[u8]; 3] = [b"qSupported", b"vMustReplyEmpty", b"QStartNoAckMode"];

/// A port that gives out one client at a time. Others are told that it is busy, and noise is ignored.
#[derive(Debug)]
pub struct Listener {
    clients: Receiver<(TcpStream, Vec<u8>)>,
    /// The acceptor's thread ends when this is dropped.
    _is_open: Arc<()>,
}

/// A client that has sent its first packet. Dropping it makes room for the next.
#[derive(Debug)]
pub struct Connection {
    stream: TcpStream,
    first_packet: Vec<u8>,
}

impl Listener {
    /// Starts to answer on a socket, until this is dropped.
    ///
    /// `screen` is asked about each client that has sent a packet. One that it refuses is told the reason, and closed.
    ///
    /// # Errors
    ///
    /// If its thread cannot be started.
    pub fn new(
        socket: TcpListener,
        screen: impl FnMut(&TcpStream) -> Result<(), String> + Send + 'static,
    ) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let (sender, clients) = sync_channel(1);
        let is_open = Arc::new(());
        let acceptor = Acceptor {
            socket,
            screen: Box::new(screen),
            pending: VecDeque::new(),
            served: None,
            sender,
            is_open: Arc::downgrade(&is_open),
        };
        std::thread::Builder::new().name("listener".into()).spawn(|| acceptor.run())?;
        Ok(Self { clients, _is_open: is_open })
    }

    /// Returns the next client, if one comes within `timeout`.
    pub fn accept(&self, timeout: Duration) -> Option<Connection> {
        self.clients.recv_timeout(timeout).ok().map(|(stream, first_packet)| Connection { stream, first_packet })
    }
}

impl Connection {
    /// Serves this client, as [`serve`](crate::serve) does.
    ///
    /// # Errors
    ///
    /// Those of [`serve`](crate::serve).
    pub fn serve(self, target: &mut dyn Target, quit: &AtomicBool) -> io::Result<Disconnect> {
        self.stream.set_nonblocking(false)?;
        self.stream.set_nodelay(true)?;
        self.stream.set_write_timeout(Some(WRITE_TIMEOUT))?;
        server::serve_after(&frame(&self.first_packet), target, self.stream.as_fd(), &mut &self.stream, quit)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // The acceptor has a copy of the socket. This fails only if the client has reset it.
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// A connection that is not being served yet.
struct PendingClient {
    stream: TcpStream,
    splitter: Splitter,
    has_sent_bytes: bool,
    /// Its first packet, with the time at which it came.
    first_packet: Option<(Vec<u8>, Instant)>,
}

impl PendingClient {
    /// Reads what has come, up to the end of the first packet. An error means that it is to be closed.
    fn read_first_packet(&mut self) -> io::Result<()> {
        let mut buffer = [0; 4096];
        let length = match self.stream.peek(&mut buffer) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            other => other?,
        };
        // Any web page can make a browser post packets to loopback.
        if !self.has_sent_bytes && is_http(&buffer[..length]) {
            return Err(ErrorKind::InvalidData.into());
        }
        self.has_sent_bytes = true;
        let mut used = 0;
        while used < length && self.first_packet.is_none() {
            match self.splitter.push(buffer[used]) {
                Some(Input::Packet(packet)) => self.first_packet = Some((packet, Instant::now())),
                Some(Input::Damaged) => self.stream.write_all(b"-")?,
                _ => {}
            }
            used += 1;
        }
        self.stream.read_exact(&mut buffer[..used])
    }

    /// Answers the first packet with an error, which GDB shows.
    fn refuse(&mut self, reason: &str) {
        // The client is about to be closed, so a failure changes nothing.
        let _ = self.stream.write_all(&[b"+", &frame(&error_with_text(&reason))[..]].concat());
    }
}

fn is_http(start: &[u8]) -> bool {
    let method = start.iter().take_while(|byte| byte.is_ascii_uppercase()).count();
    method > 0 && start[method..].starts_with(b" /")
}

/// The connection that is being served.
struct ActiveClient {
    stream: TcpStream,
    /// Whether its first packet was one of [`OPENINGS`].
    is_debugger: bool,
}

impl ActiveClient {
    fn has_left(&self) -> bool {
        poll(&mut [PollFd::new(self.stream.as_fd(), HANG_UP)], 0_u8) == Ok(1)
    }
}

const HANG_UP: PollFlags = PollFlags::from_bits_retain(nix::libc::POLLRDHUP);

type Screen = dyn FnMut(&TcpStream) -> Result<(), String> + Send;

/// The state of the thread that accepts connections.
struct Acceptor {
    socket: TcpListener,
    screen: Box<Screen>,
    /// The connections that are not being served, oldest first.
    pending: VecDeque<PendingClient>,
    served: Option<ActiveClient>,
    sender: SyncSender<(TcpStream, Vec<u8>)>,
    is_open: Weak<()>,
}

impl Acceptor {
    fn run(mut self) {
        while self.is_open.strong_count() > 0 {
            self.sleep();
            self.served.take_if(|served| served.has_left());
            match self.socket.accept() {
                Ok((stream, _)) if stream.set_nonblocking(true).is_ok() => {
                    let client = PendingClient {
                        stream,
                        splitter: Splitter::default(),
                        has_sent_bytes: false,
                        first_packet: None,
                    };
                    self.pending.push_back(client);
                }
                // Having no descriptor to spare leaves the socket readable.
                Err(error) if error.kind() != ErrorKind::WouldBlock => std::thread::sleep(TICK),
                _ => {}
            }
            for mut client in std::mem::take(&mut self.pending) {
                let may_stay = client.first_packet.is_some() || self.read_and_screen(&mut client);
                if may_stay && let Some(waiting) = self.admit(client) {
                    self.pending.push_back(waiting);
                }
            }
            self.pending.drain(..self.pending.len().saturating_sub(MAX_PENDING));
        }
    }

    /// Reads from a client that has sent no packet yet, and screens it once it has. Returns whether it may stay.
    fn read_and_screen(&mut self, client: &mut PendingClient) -> bool {
        if client.read_first_packet().is_err() {
            return false;
        }
        if client.first_packet.is_some()
            && let Err(reason) = (self.screen)(&client.stream)
        {
            client.refuse(&reason);
            return false;
        }
        true
    }

    /// Waits until a socket needs attention, for one tick at most.
    fn sleep(&self) {
        let silent = self.pending.iter().filter(|client| client.first_packet.is_none());
        let readable = silent.map(|client| client.stream.as_fd()).chain([self.socket.as_fd()]);
        let mut files: Vec<_> = readable.map(|file| PollFd::new(file, PollFlags::POLLIN)).collect();
        files.extend(self.served.iter().map(|served| PollFd::new(served.stream.as_fd(), HANG_UP)));
        // A signal only ends the sleep early.
        let _ = poll(&mut files, TICK.as_millis() as u8);
    }

    /// Has a client served, or turns it away. Hands it back if it has to wait.
    fn admit(&mut self, mut client: PendingClient) -> Option<PendingClient> {
        let Some((packet, since)) = &client.first_packet else { return Some(client) };
        let is_debugger = OPENINGS.iter().any(|opening| packet.starts_with(opening));
        if let Some(other) = self.served.take_if(|other| is_debugger && !other.is_debugger) {
            let _ = other.stream.shutdown(Shutdown::Both);
        } else if self.served.is_some() && since.elapsed() < BUSY_TIMEOUT {
            return Some(client);
        } else if self.served.is_some() {
            log::info!("turned away a second client");
            client.refuse("another debugger is connected to this server");
            return None;
        }
        if self.sender.try_send((client.stream.try_clone().ok()?, packet.clone())).is_err() {
            return Some(client);
        }
        self.served = Some(ActiveClient { stream: client.stream, is_debugger });
        None
    }
}
