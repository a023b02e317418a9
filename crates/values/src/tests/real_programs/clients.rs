//! Clients that keep the servers among the real programs busy, and check their answers.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::{Duration, Instant};

const TIME_LIMIT: Duration = Duration::from_secs(120);
/// How many requests are sent at once, so that a server spends its time working and not waiting.
const BATCH: usize = 50;

/// A client, which runs on a thread of its own and panics at a wrong answer.
pub type Client = Box<dyn FnOnce() + Send>;

/// Connects to a server on loopback, once it listens.
fn connect(port: u16) -> TcpStream {
    let start = Instant::now();
    loop {
        match TcpStream::connect((Ipv4Addr::LOCALHOST, port)) {
            Ok(stream) => {
                stream.set_read_timeout(Some(TIME_LIMIT)).unwrap();
                return stream;
            }
            Err(error) => assert!(start.elapsed() < TIME_LIMIT, "the server does not listen: {error}"),
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Fills a hash, a sorted set and a list, and runs a script, `rounds` times.
pub fn use_redis(port: u16, rounds: usize) {
    let mut server = BufReader::new(connect(port));
    for first in (0..rounds).step_by(BATCH) {
        let (mut requests, mut answers) = (String::new(), Vec::new());
        for round in first..first + BATCH {
            requests += &format!(
                "HSET users user:{round} name-{round}\r\nZADD scores {}.25 user:{round}\r\nRPUSH queue job-{round}\r\n\
                 EVAL \"return math.floor(math.sqrt(redis.call('ZCARD', KEYS[1])))\" 1 scores\r\n",
                round * 7919 % 1000
            );
            answers.extend([1, 1, round + 1, (round + 1).isqrt()]);
        }
        server.get_mut().write_all(requests.as_bytes()).unwrap();
        for answer in answers {
            let mut line = String::new();
            server.read_line(&mut line).unwrap();
            assert_eq!(line, format!(":{answer}\r\n"));
        }
    }
}

/// Asks a web server for page.txt `rounds` times. `page` is what that holds.
pub fn fetch_pages(port: u16, rounds: usize, page: &str) {
    for first in (0..rounds).step_by(BATCH) {
        let mut requests = String::new();
        for round in 1..=BATCH {
            let connection = if round == BATCH { "close" } else { "keep-alive" };
            requests += &format!(
                "GET /a/../p%61ge.txt?round={} HTTP/1.1\r\nHost: localhost\r\nConnection: {connection}\r\n\r\n",
                first + round
            );
        }
        let (mut server, mut answers) = (connect(port), String::new());
        server.write_all(requests.as_bytes()).unwrap();
        server.read_to_string(&mut answers).unwrap();
        assert_eq!(answers.matches(page).count(), BATCH);
    }
}
