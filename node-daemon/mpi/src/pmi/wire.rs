//! PMI-1's lines, such as `cmd=get key=a`, and PMI-2's frames, such as `18    cmd=kvs-get;key=a;`.

use anyhow::{Context, ensure};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

const REQUEST_BYTES: usize = 64 << 10;
/// A frame begins with its length, in so many characters.
const HEADER: usize = 6;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Version {
    One,
    Two,
}

#[derive(Debug)]
pub struct Request(Vec<(String, String)>);

pub struct Reply {
    command: String,
    has_succeeded: bool,
    fields: Vec<(&'static str, String)>,
}

impl Request {
    fn new<'a>(fields: impl Iterator<Item = &'a str>) -> Request {
        let pairs = fields.map(|field| field.split_once('=').unwrap_or((field, "")));
        Request(pairs.map(|(key, value)| (key.into(), value.into())).collect())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|(own, _)| own == key).map(|(_, value)| value.as_str())
    }

    pub fn command(&self) -> &str {
        self.get("cmd").unwrap_or_default()
    }
}

impl Reply {
    pub fn new(command: &str) -> Reply {
        Reply { command: command.into(), has_succeeded: true, fields: Vec::new() }
    }

    pub fn with(mut self, key: &'static str, value: impl ToString) -> Reply {
        self.fields.push((key, value.to_string()));
        self
    }

    pub fn succeeds_if(self, has_succeeded: bool) -> Reply {
        Reply { has_succeeded, ..self }
    }
}

/// At each `;` that is not doubled.
fn split_frame(text: &str) -> Vec<String> {
    let (mut fields, mut field, mut letters) = (Vec::new(), String::new(), text.chars().peekable());
    while let Some(letter) = letters.next() {
        match letter != ';' || letters.next_if_eq(&';').is_some() {
            true => field.push(letter),
            false => fields.push(std::mem::take(&mut field)),
        }
    }
    fields
}

impl Version {
    /// `None` once the rank has gone.
    pub async fn read(self, socket: &mut (impl AsyncBufRead + Unpin)) -> anyhow::Result<Option<Request>> {
        let too_long = || format!("a request to PMI can have at most {REQUEST_BYTES} bytes");
        if self == Version::One {
            let mut line = Vec::new();
            let length = socket.take(REQUEST_BYTES as u64).read_until(b'\n', &mut line).await.unwrap_or(0);
            ensure!(length < REQUEST_BYTES, too_long());
            return Ok(line
                .ends_with(b"\n")
                .then(|| Request::new(String::from_utf8_lossy(&line).split_ascii_whitespace())));
        }
        let mut header = [0; HEADER];
        if socket.read_exact(&mut header).await.is_err() {
            return Ok(None);
        }
        let length =
            String::from_utf8_lossy(&header).trim().parse().context("a request to PMI-2 must begin with its length")?;
        ensure!(length <= REQUEST_BYTES, too_long());
        let mut body = vec![0; length];
        let fields = socket.read_exact(&mut body).await.ok().map(|_| split_frame(&String::from_utf8_lossy(&body)));
        Ok(fields.map(|fields| Request::new(fields.iter().map(String::as_str))))
    }

    pub fn write(self, request: &Request, Reply { command, has_succeeded, fields }: Reply) -> String {
        let thread = request.get("thrid").map(|id| ("thrid", id.to_owned()));
        let status = ("rc", if has_succeeded { "0" } else { "-1" }.to_owned());
        let all = [("cmd", command)].into_iter().chain(thread).chain([status]).chain(fields);
        match self {
            Version::One => Vec::from_iter(all.map(|(key, value)| format!("{key}={value}"))).join(" ") + "\n",
            Version::Two => {
                let body = String::from_iter(all.map(|(key, value)| format!("{key}={};", value.replace(';', ";;"))));
                format!("{:<HEADER$}{body}", body.len())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn what_is_written_reads_back() {
        for (version, value, text) in [
            (Version::One, "a=b", "cmd=put rc=0 value=a=b\n"),
            (Version::Two, "a; b;", "27    cmd=put;rc=0;value=a;; b;;;"),
        ] {
            assert_eq!(version.write(&Request(Vec::new()), Reply::new("put").with("value", value)), text);
            let request = version.read(&mut text.as_bytes()).await.unwrap().unwrap();
            assert_eq!((request.command(), request.get("value")), ("put", Some(value)));
            assert!(version.read(&mut &text.as_bytes()[..9]).await.unwrap().is_none());
            assert!(version.read(&mut &[b'9'; 70_000][..]).await.is_err());
        }
    }
}
