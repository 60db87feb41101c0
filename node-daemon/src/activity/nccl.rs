//! Finds in a stream of output the lines that NCCL logs as a rank joins or leaves a communicator. Pure.
//!
//! ```text
//! HOST:PID:TID [DEVICE] NCCL INFO ... rank 6 nranks 8 ... commId 0x9c1f - Init START
//! ```
//!
//! All but the rank, the size and the ending come and go between versions, and launchers add their own.

use anstream::adapter::strip_str;
use memchr::{memchr, memmem, memrchr};

const MARK: &[u8] = b"nranks";
/// A line is read this far on each side of the mark.
const REACH: usize = 512;
const MAX_SIZE: u32 = 1 << 16;
const MAX_ID_BYTES: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Started,
    Completed,
    /// Aborted or destroyed.
    Left,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Process {
    pub host: String,
    pub pid: u32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Line {
    pub stage: Stage,
    pub rank: u32,
    pub size: u32,
    /// Empty in old versions, and for a split in new ones.
    pub id: String,
    pub process: Option<Process>,
}

#[derive(Default)]
pub struct Scanner {
    /// The end of a line that is not yet whole.
    unfinished: Vec<u8>,
}

impl Scanner {
    pub fn scan(&mut self, bytes: &[u8]) -> Vec<Line> {
        let text = &mut self.unfinished;
        text.extend_from_slice(bytes);
        let whole = memrchr(b'\n', text).map_or(0, |at| at + 1);
        let marks: Vec<usize> = memmem::find_iter(&text[..whole], MARK).collect();
        let lines = marks.iter().enumerate().filter_map(|(i, &at)| {
            // Stopping at the neighbouring marks parts lines that two writers have run together.
            let from = i.checked_sub(1).map_or(0, |i| marks[i]).max(at.saturating_sub(REACH));
            let to = marks.get(i + 1).map_or(whole, |next| *next).min(at + REACH);
            let (head, tail) = (&text[from..at], &text[at..to]);
            let head = &head[memrchr(b'\n', head).map_or(0, |at| at + 1)..];
            parse(&words(head), &words(&tail[..memchr(b'\n', tail).unwrap_or(tail.len())]))
        });
        let lines = lines.collect();
        text.drain(..whole.max(text.len().saturating_sub(2 * REACH)));
        lines
    }
}

/// Colours are taken out of each word by itself, so that junk which opens an escape hides nothing after it.
fn words(bytes: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(bytes);
    let plain = text.split_ascii_whitespace().map(|word| strip_str(word).to_string());
    plain.filter(|word| !word.is_empty()).collect()
}

/// `tail` begins with the mark.
fn parse(head: &[String], tail: &[String]) -> Option<Line> {
    let ([.., label, rank], [_, size, rest @ ..]) = (head, tail) else { return None };
    let (rank, size) = (rank.parse().ok()?, size.parse().ok()?);
    if label != "rank" || rank >= size || size > MAX_SIZE {
        return None;
    }
    // A split's START has no space before its dash.
    let stage = rest.windows(3).filter(|three| three[0].ends_with('-')).find_map(|three| match three[1].as_str() {
        "Init" if three[2].starts_with("START") => Some(Stage::Started),
        "Init" if three[2].starts_with("COMPLETE") => Some(Stage::Completed),
        "Abort" | "Destroy" => Some(Stage::Left),
        _ => None,
    })?;
    let id = rest.windows(2).find(|two| two[0] == "commId").map_or("", |two| &two[1]);
    let id = id.chars().take_while(char::is_ascii_alphanumeric).take(MAX_ID_BYTES).collect();
    let process = head.windows(3).rfind(|three| three[2] == "NCCL").and_then(|three| {
        let mut parts = three[0].rsplit([':', ']']).skip(1);
        Some(Process { pid: parts.next()?.parse().ok()?, host: parts.next()?.to_owned() })
    });
    Some(Line { stage, rank, size, id, process })
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: &str = "n7:41:52 [1] NCCL INFO ncclCommInitRank comm 0x77 rank 5 nranks 12 cudaDev 1 nvmlDev 1 \
                         busId 2000 commId 0xabc - Init START\n";

    fn scan(bytes: &[u8], step: usize) -> Vec<String> {
        let mut scanner = Scanner::default();
        let lines = bytes.chunks(step).flat_map(|chunk| {
            let lines = scanner.scan(chunk);
            assert!(scanner.unfinished.len() <= 2 * REACH);
            lines
        });
        let show = |Line { stage, rank, size, id, process }| {
            let process = process.map_or(String::new(), |Process { host, pid }| format!("{host}:{pid}"));
            format!("{stage:?} {rank}/{size} {id} {process}")
        };
        lines.map(show).collect()
    }

    #[test]
    fn each_versions_form_is_read() {
        let forms = [
            ("comm 0x77 rank 0 nranks 2 cudaDev 0 busId e00 - Init COMPLETE", "Completed 0/2  n7:41"),
            (
                "comm 0x77 rank 1 nranks 2 cudaDev 0 nvmlDev 0 busId e00 commId 0xf - Init START",
                "Started 1/2 0xf n7:41",
            ),
            (
                "[Rank 3] ncclCommInitRankConfig comm 0x7 rank 3 nranks 4 commId 0xf - Init START",
                "Started 3/4 0xf n7:41",
            ),
            ("ncclCommSplit comm 0x7 rank 1 nranks 4 parent 0x6 color 2 key 1- Init START", "Started 1/4  n7:41"),
            (
                "ncclCommSplit comm 0x7 rank 1 nranks 4 parent 0x6 color 2 key 1 commId 0xe - Init COMPLETE",
                "Completed 1/4 0xe n7:41",
            ),
            ("comm 0x77 rank 1 nranks 2 cudaDev 0 busId e00 - Abort COMPLETE", "Left 1/2  n7:41"),
            ("comm 0x77 rank 1 nranks 2 cudaDev 0 busId e00 - Destroy COMPLETE", "Left 1/2  n7:41"),
        ];
        for (message, expected) in forms {
            assert_eq!(scan(format!("n7:41:52 [0] NCCL INFO {message}\n").as_bytes(), 4_096), [expected]);
        }
        assert_eq!(scan(b"rank 0 nranks 2 - Init START\r\n", 4_096), ["Started 0/2  "]);
    }

    #[test]
    fn a_line_is_found_behind_anything_and_however_it_is_cut() {
        let endless = b"\r 40%|####  | ".repeat(500);
        let prefixes: [&[u8]; 7] = [
            b"",
            b"[default1]:",
            b"[1,5]<stdout>:",
            b"[2031-02-03 04:05:06] ",
            b"\x1b[32m",
            b"\xff\0\x1b]\xc3 ",
            &endless,
        ];
        for (prefix, step) in prefixes.iter().flat_map(|prefix| [1, 7, 100_000].map(|step| (prefix, step))) {
            assert_eq!(scan(&[prefix, START.as_bytes()].concat(), step), ["Started 5/12 0xabc n7:41"]);
        }
        let coloured = START.replace(" 12 ", " \x1b[1;36m12\x1b[0m ").replace("START", "START\x1b[0m");
        assert_eq!(scan(coloured.as_bytes(), 9), ["Started 5/12 0xabc n7:41"]);
        let together = format!("{} {}", START.trim_end(), START.replace("START", "COMPLETE"));
        assert_eq!(scan(together.as_bytes(), 9), ["Started 5/12 0xabc n7:41", "Completed 5/12 0xabc n7:41"]);
    }

    #[test]
    fn other_lines_are_passed_over() {
        let others = [
            "n7:41:52 [1] NCCL INFO Init timings - ncclCommInitRank: rank 5 nranks 12 total 2.00\n".to_owned(),
            "n7:41:52 [1] NCCL INFO AllReduce: opCount 9 comm 0x77 [nranks=12] stream 0x1\n".to_owned(),
            "nranks".repeat(1_000) + "\n",
            START.replace("rank 5", "rank 12"),
            START.replace("nranks 12", "nranks 4000000000"),
            START.replace(" - ", "\n - "),
            START.trim_end().to_owned(),
        ];
        assert_eq!(scan(others.concat().as_bytes(), 64), [""; 0]);
    }
}
