//! The last lines of a task or a node, as a terminal would have left them, in plain text.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anstream::adapter::strip_str;
use rackem_proto::node::OutputFile;
use rackem_text::excerpt;

use crate::sandbox::account;

const MAX_LINES: usize = 10;
const MAX_BYTES: usize = 2_048;
const MAX_LINE_BYTES: usize = 500;
/// How far back from a file's end they are looked for.
const WINDOW_BYTES: u64 = 64 << 10;

/// Takes the task's standard output and, if that is apart, its standard error. It can hang with the file system.
pub fn read(files: &[OutputFile]) -> String {
    join(files.iter().map(|file| lines(&window(file).unwrap_or_default())).collect(), MAX_BYTES)
}

/// Of a node's first few files, in at most `room` bytes. If the files are of several ranks, each line has its own.
pub fn of_node(files: &[OutputFile], room: usize) -> String {
    let has_several = files.iter().any(|file| file.ranks != files[0].ranks);
    let labelled = |file: &OutputFile| {
        let label = file.ranks.first().filter(|_| has_several).map(|rank| format!("{rank}: ")).unwrap_or_default();
        let lines = lines(&window(file).unwrap_or_default());
        lines.into_iter().map(|line| excerpt(&format!("{label}{line}"), room)).collect()
    };
    join(files.iter().take(MAX_LINES).map(labelled).collect(), room.min(MAX_BYTES))
}

fn window(index: &OutputFile) -> io::Result<Vec<u8>> {
    let file = account::open_as(index.owner.as_ref(), Path::new(&index.path))?;
    let size = file.metadata()?.len();
    // A file that is shorter than at the start has been truncated since.
    let from = size.saturating_sub(WINDOW_BYTES).max(if size < index.start { 0 } else { index.start });
    let mut bytes = vec![0; (size - from) as usize];
    file.read_exact_at(&mut bytes, from)?;
    Ok(bytes)
}

/// Last first.
fn lines(bytes: &[u8]) -> Vec<String> {
    let plain = |text: &str| {
        let text = strip_str(text).to_string().replace('\t', "    ").replace(char::is_control, "");
        Some(shorten(text.trim_end())).filter(|text| !text.is_empty())
    };
    // A progress bar draws over itself after each carriage return.
    let text = String::from_utf8_lossy(bytes);
    text.rsplit('\n').filter_map(|line| line.rsplit('\r').find_map(plain)).take(MAX_LINES).collect()
}

/// Keeps both ends, since an error can follow a row of dots.
fn shorten(line: &str) -> String {
    if line.len() <= MAX_LINE_BYTES {
        return line.to_owned();
    }
    let end = (line.len() - MAX_LINE_BYTES / 2..).find_map(|at| line.get(at..)).unwrap_or_default();
    excerpt(line, MAX_LINE_BYTES / 2) + end
}

/// The order between two streams is unknown, so they share the room and come one after the other.
fn join(streams: Vec<Vec<String>>, max_bytes: usize) -> String {
    let (mut kept, mut room) = (vec![Vec::new(); streams.len()], max_bytes + 1);
    let by_age = (0..MAX_LINES).flat_map(|age| {
        streams.iter().enumerate().rev().filter_map(move |(stream, lines)| Some((stream, lines.get(age)?.as_str())))
    });
    for (stream, line) in by_age.take(MAX_LINES) {
        let Some(left) = room.checked_sub(line.len() + 1) else { break };
        room = left;
        kept[stream].insert(0, line);
    }
    kept.concat().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn last(streams: &[&[u8]]) -> String {
        join(streams.iter().map(|bytes| lines(bytes)).collect(), MAX_BYTES)
    }

    #[test]
    fn what_a_terminal_would_obey_is_left_out() {
        let bytes = b"10%\r50%\r\r\n\n\x1b[31mbad\xff\x1b[0m\x07\0\r\n\x1b]0;title\x07\tat end";
        assert_eq!(last(&[bytes]), "50%\nbad\u{fffd}\n    at end");
        assert_eq!(last(&[b"", b"\n\r\n"]), "");
    }

    #[test]
    fn two_streams_share_ten_lines() {
        let numbers: String = (1..=20).map(|n| format!("{n}\n")).collect();
        let words = |streams: &[&[u8]]| last(streams).replace('\n', " ");
        assert_eq!(words(&[numbers.as_bytes()]), "11 12 13 14 15 16 17 18 19 20");
        assert_eq!(words(&[numbers.as_bytes(), b"a\nb\n"]), "13 14 15 16 17 18 19 20 a b");
        assert_eq!(words(&[numbers.as_bytes(), numbers.as_bytes()]), "16 17 18 19 20 16 17 18 19 20");
    }

    #[test]
    fn long_lines_keep_their_ends() {
        let text = last(&[format!("begin {} end\n", "é".repeat(9_000)).repeat(10).as_bytes()]);
        assert!(text.len() <= MAX_BYTES && text.lines().count() == 4, "{text}");
        assert!(
            text.lines().all(|line| line.starts_with("begin é") && line.contains("...") && line.ends_with("é end"))
        );
    }
}
