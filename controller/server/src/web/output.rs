//! The end of a task's output, and a search of it, for the page.

use std::collections::VecDeque;

use rackem_proto::api as pb;
use rackem_proto::api::read_output_response::Item;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit};
use tonic::{Status, Streaming};

use super::call::Call;

/// These two are of standard output, and again of standard error.
const TAIL_BYTES: usize = 64 << 10;
const SEARCHED_BYTES: usize = 8 << 20;
const NEEDLE_BYTES: usize = 256;
const LISTED_LINES: usize = 200;
/// A longer line is searched as several, so that a search holds little memory.
const LINE_BYTES: usize = 16 << 10;
/// What is shown of a line, on either side of its first match.
const CONTEXT_BYTES: usize = 200;
/// A search counts as one of its user's calls, yet it keeps a thread busy that also serves the nodes.
const SEARCHES: usize = 4;

static SEARCH_SLOTS: Semaphore = Semaphore::const_new(SEARCHES);

fn admit_search() -> Result<SemaphorePermit<'static>, Status> {
    let full =
        |_| Status::resource_exhausted(format!("this controller is at its limit of {SEARCHES} searches at once"));
    SEARCH_SLOTS.try_acquire().map_err(full)
}

async fn read(call: &Call, tail_bytes: usize) -> Result<Streaming<pb::ReadOutputResponse>, Status> {
    let request = pb::ReadOutputRequest {
        job_id: call.number("id")?,
        attempt: call.number("attempt")?,
        rank: Some(call.number("rank")?),
        role: call.text("role").into(),
        tail_bytes: tail_bytes as u64,
        ..Default::default()
    };
    Ok(call.api().read_output(call.request(request)).await?.into_inner())
}

pub async fn tail(call: Call) -> Result<Value, Status> {
    let mut items = read(&call, TAIL_BYTES).await?;
    let (mut tails, mut gaps) = ([Vec::new(), Vec::new()], Vec::new());
    let mut launches = [None; 2];
    while let Some(answer) = items.message().await? {
        match answer.item {
            Some(Item::Chunk(chunk)) => {
                let pb::OutputPosition { stderr, launch, .. } = chunk.position.unwrap_or_default();
                let tail = &mut tails[usize::from(stderr)];
                if launches[usize::from(stderr)].replace(launch).is_some_and(|earlier| earlier != launch) {
                    tail.extend((!tail.ends_with(b"\n")).then_some(b'\n'));
                    tail.extend(b"rackem: the task starts again\n");
                }
                tail.extend(chunk.data);
                tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
            }
            Some(Item::Gap(gap)) => gaps.push(gap),
            None => {}
        }
    }
    let [stdout, stderr] = tails.map(|tail| {
        let is_cut = tail.len() == TAIL_BYTES;
        let first_line = tail.iter().position(|byte| *byte == b'\n').filter(|end| is_cut && *end < TAIL_BYTES / 2);
        json!({"text": String::from_utf8_lossy(&tail[first_line.map_or(0, |end| end + 1)..]), "cut": is_cut})
    });
    Ok(json!({"stdout": stdout, "stderr": stderr, "gaps": gaps}))
}

/// The last lines that hold `find`, in any letter case.
pub async fn matches(call: Call) -> Result<Value, Status> {
    let needle = call.text("find");
    if !(1..=NEEDLE_BYTES).contains(&needle.len()) {
        return Err(Status::invalid_argument(format!("find: give from 1 to {NEEDLE_BYTES} bytes")));
    }
    let mut items = read(&call, SEARCHED_BYTES).await?;
    // Only now, so that callers who may not read the output take no slot.
    let _slot = admit_search()?;
    let (mut searches, mut gaps) = ([Search::new(needle), Search::new(needle)], Vec::new());
    while let Some(answer) = items.message().await? {
        match answer.item {
            Some(Item::Chunk(chunk)) => {
                searches[usize::from(chunk.position.unwrap_or_default().stderr)].take(&chunk.data);
                tokio::task::yield_now().await;
            }
            Some(Item::Gap(gap)) => gaps.push(gap),
            None => {}
        }
    }
    let [stdout, stderr] = searches.map(Search::finish);
    Ok(json!({"stdout": stdout, "stderr": stderr, "gaps": gaps}))
}

/// Keeps every character's place, so the few letters whose lower case has another length stay as they are.
fn lower(text: &str) -> String {
    if text.is_ascii() {
        return text.to_ascii_lowercase();
    }
    let of_letter = |letter: char| match letter {
        'ς' => 'σ',
        _ => letter.to_lowercase().next().filter(|small| small.len_utf8() == letter.len_utf8()).unwrap_or(letter),
    };
    text.chars().map(of_letter).collect()
}

#[derive(Default)]
struct Search {
    /// In lower case.
    needle: String,
    line: Vec<u8>,
    searched_bytes: usize,
    matching: usize,
    lines: VecDeque<String>,
}

impl Search {
    fn new(needle: &str) -> Search {
        Search { needle: lower(needle), ..Default::default() }
    }

    fn take(&mut self, bytes: &[u8]) {
        self.searched_bytes += bytes.len();
        for &byte in bytes {
            // A progress bar ends each of its states with a carriage return.
            if matches!(byte, b'\n' | b'\r') {
                self.search_line();
                self.line.clear();
                continue;
            }
            if self.line.len() == LINE_BYTES {
                self.search_line();
                // A match may lie across the cut.
                self.line.drain(..LINE_BYTES + 1 - self.needle.len());
            }
            self.line.push(byte);
        }
    }

    fn search_line(&mut self) {
        let Some(at) = lower(&String::from_utf8_lossy(&self.line)).find(self.needle.as_str()) else {
            return;
        };
        let text = String::from_utf8_lossy(&self.line);
        let from = (0..=at.saturating_sub(CONTEXT_BYTES)).rfind(|place| text.is_char_boundary(*place)).unwrap_or(0);
        let to = (at + self.needle.len() + CONTEXT_BYTES..text.len()).find(|place| text.is_char_boundary(*place));
        let (before, after) = (if from > 0 { "…" } else { "" }, if to.is_some() { "…" } else { "" });
        self.lines.push_back(format!("{before}{}{after}", &text[from..to.unwrap_or(text.len())]));
        if self.lines.len() > LISTED_LINES {
            self.lines.pop_front();
        }
        self.matching += 1;
    }

    fn finish(mut self) -> Value {
        self.search_line();
        let is_cut = self.searched_bytes >= SEARCHED_BYTES;
        json!({"lines": self.lines, "matching": self.matching, "searched_bytes": self.searched_bytes, "cut": is_cut})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_so_many_searches_run_at_once() {
        let mut running = Vec::from_iter((0..100).map_while(|_| admit_search().ok()));
        assert_eq!(running.len(), 4);
        running.clear();
        assert!(admit_search().is_ok());
    }

    #[test]
    fn a_search_ignores_case_beyond_ascii() {
        for (needle, line) in [("éclair", "İȺ Éclair"), ("ОШИБКА", "ошибка"), ("λάθος", "ΛΆΘΟΣ")]
        {
            let mut search = Search::new(needle);
            search.take(format!("eclair\n{line}").as_bytes());
            assert_eq!(search.finish()["lines"], json!([line]));
        }
    }

    #[test]
    fn a_search_finds_matches_across_chunks_and_cuts_and_keeps_the_last() {
        let mut search = Search::new("NaN");
        search.take("loss nan\n".repeat(LISTED_LINES).as_bytes());
        search.take(b"fine\r\xff N");
        search.take(b"AN\n");
        search.take(format!("{}xnan{}", "é".repeat(LINE_BYTES / 2 - 1), "é".repeat(300)).as_bytes());
        let found = search.finish();
        let lines = found["lines"].as_array().unwrap();
        assert_eq!((lines.len(), &found["matching"]), (LISTED_LINES, &json!(LISTED_LINES + 2)));
        assert_eq!(lines[LISTED_LINES - 2], "\u{fffd} NAN");
        assert_eq!(lines[LISTED_LINES - 1], format!("xnan{}…", "é".repeat(100)));
    }
}
