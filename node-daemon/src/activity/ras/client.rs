//! One conversation with a RAS server, within limits of time and size.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};

use super::status::Status;
use super::{json, sockets, text};

/// RAS waits 5 s for a silent peer, and then 5 s more.
const PATIENCE: Duration = Duration::from_secs(30);
/// A rank takes about 600 bytes in each of its communicators.
const MAX_ANSWER_BYTES: u64 = 64 << 20;
const MAX_REPLY_BYTES: usize = 256;

/// Fails unless it is one of `servers` that answers.
pub fn ask(address: SocketAddr, servers: &[i32]) -> anyhow::Result<Status> {
    let is_trusted = |client| sockets::has_accepted(servers, address, client);
    converse(address, is_trusted, PATIENCE, MAX_ANSWER_BYTES)
}

fn converse(
    address: SocketAddr,
    is_trusted: impl Fn(SocketAddr) -> bool,
    patience: Duration,
    max_bytes: u64,
) -> anyhow::Result<Status> {
    let deadline = Instant::now() + patience;
    let mut connection = Connection { stream: TcpStream::connect_timeout(&address, patience)?, deadline };
    ensure!(connection.command("CLIENT PROTOCOL 2")?.starts_with("SERVER PROTOCOL "), "it is no RAS server");
    ensure!(is_trusted(connection.stream.local_addr()?), "a process outside the job has answered");
    // Before 2.28.7 this is an unknown command, and the conversation goes on.
    let has_json = connection.command("SET FORMAT json")? == "OK";
    connection.stream.write_all(b"VERBOSE STATUS\n")?;
    let mut answer = String::new();
    connection.take(max_bytes + 1).read_to_string(&mut answer)?;
    ensure!(answer.len() as u64 <= max_bytes, "the answer is longer than {max_bytes} bytes");
    if has_json { json::parse(answer) } else { Ok(text::parse(&answer)) }
}

struct Connection {
    stream: TcpStream,
    deadline: Instant,
}

impl Connection {
    /// Gives the one line of its reply.
    fn command(&mut self, command: &str) -> anyhow::Result<String> {
        self.stream.write_all(format!("{command}\n").as_bytes())?;
        let (mut line, mut byte) = (Vec::new(), [0]);
        while line.len() < MAX_REPLY_BYTES && line.last() != Some(&b'\n') {
            self.read_exact(&mut byte)?;
            line.extend(byte);
        }
        Ok(String::from_utf8_lossy(line.strip_suffix(b"\n").context("a reply is too long")?).into_owned())
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.stream.set_read_timeout(Some(left))?;
        self.stream.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    const GREETING: &str = "SERVER PROTOCOL 2\nOK\n";

    /// Why the conversation fails with a server that says `opening`, and then repeats `endless` until it is left.
    fn refusal(opening: &str, endless: &str, is_trusted: bool, patience: Duration) -> anyhow::Error {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let (mut stream, _) = listener.accept().unwrap();
                stream.write_all(opening.as_bytes()).unwrap();
                while !endless.is_empty() && stream.write_all(endless.as_bytes()).is_ok() {}
                let _ = io::copy(&mut stream, &mut io::sink());
            });
            converse(listener.local_addr().unwrap(), |_| is_trusted, patience, 10_000).err().unwrap()
        })
    }

    #[test]
    fn a_server_that_is_foreign_endless_or_silent_is_given_up() {
        let cause = |opening, endless, is_trusted| refusal(opening, endless, is_trusted, PATIENCE).to_string();
        assert_eq!(cause(GREETING, "", false), "a process outside the job has answered");
        assert_eq!(cause("HTTP/1.1 400\n", "", true), "it is no RAS server");
        assert_eq!(cause("", "x", true), "a reply is too long");
        assert_eq!(cause(GREETING, "        ", true), "the answer is longer than 10000 bytes");
        let silent = refusal(GREETING, "", true, Duration::from_millis(200)).downcast::<io::Error>().unwrap();
        assert!(matches!(silent.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut), "{silent}");
    }
}
