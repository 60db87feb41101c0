//! Finds where a file's last lines begin, reading no more than those.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

const BLOCK_BYTES: u64 = 8 << 10;
/// For each line that is asked for. A progress bar can be one line of gigabytes.
const MAX_BYTES_PER_LINE: u64 = 64 << 10;

/// The offset of the last `lines` lines of this part of the file. An unfinished line counts as one.
pub fn start(file: &File, part: Range<u64>, lines: u64) -> io::Result<u64> {
    if lines == 0 || part.is_empty() {
        return Ok(part.end);
    }
    let floor = part.start.max(part.end.saturating_sub(lines.saturating_mul(MAX_BYTES_PER_LINE)));
    // The last byte belongs to the last line, whatever it is.
    let (mut end, mut left, mut buffer) = (part.end - 1, lines, [0; BLOCK_BYTES as usize]);
    while end > floor {
        let from = floor.max(end.saturating_sub(BLOCK_BYTES));
        let block = &mut buffer[..(end - from) as usize];
        file.read_exact_at(block, from)?;
        for at in memchr::memrchr_iter(b'\n', block) {
            left -= 1;
            if left == 0 {
                return Ok(from + at as u64 + 1);
            }
        }
        end = from;
    }
    Ok(floor)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tail(text: &str, from: u64, lines: u64) -> &str {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(text.as_bytes(), 0).unwrap();
        &text[start(&file, from..text.len() as u64, lines).unwrap() as usize..]
    }

    #[test]
    fn lines_are_counted_as_tail_counts_them() {
        assert_eq!(
            [0, 1, 2, 3, u64::MAX].map(|n| tail("a\n\nb\n", 0, n)),
            ["", "b\n", "\nb\n", "a\n\nb\n", "a\n\nb\n"]
        );
        assert_eq!([tail("a\nb", 0, 1), tail("", 0, 1), tail("old\nnew\n", 4, 5)], ["b", "", "new\n"]);
        let numbers = String::from_iter((0..9_000).map(|n| format!("{n}\n")));
        assert!(tail(&numbers, 0, 5_000).starts_with("4000\n"));
    }

    #[test]
    fn a_terabyte_with_no_line_in_it_is_not_read() {
        let (file, size) = (tempfile::tempfile().unwrap(), 1 << 40);
        file.set_len(size).unwrap();
        assert_eq!(start(&file, 0..size, 3).unwrap(), size - 3 * MAX_BYTES_PER_LINE);
    }
}
