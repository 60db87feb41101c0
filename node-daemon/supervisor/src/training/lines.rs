//! The lines that tell of a step or a checkpoint: those of the progress file, and Megatron-LM's and torchtitan's. Pure.

use anstream::adapter::strip_bytes;
use memchr::{memchr, memmem, memrchr};

/// A line of output is read this far on each side of its mark.
const REACH: usize = 256;
/// Of the lines with one mark in a piece of output, only the last so many are read.
const MOST_LINES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Said {
    Done(u64),
    Saved(u64),
    /// Whichever step was done last.
    SavedLast,
}

/// Each line is `STEP` or `STEP checkpoint`. Any other is passed over.
pub fn of_progress_file(text: &[u8]) -> Vec<Said> {
    let read = |line: &str| match line.trim().split_once(' ') {
        None => line.trim().parse().ok().map(Said::Done),
        Some((step, "checkpoint")) => step.parse().ok().map(Said::Saved),
        Some(_) => None,
    };
    String::from_utf8_lossy(text).lines().filter_map(read).collect()
}

/// A text that marks a kind of line, and what reads the parts of the line before and after it.
struct Pattern {
    mark: &'static str,
    read: fn(&str, &str) -> Option<Said>,
}

const PATTERNS: [Pattern; 4] = [
    Pattern { mark: "| consumed samples:", read: megatron_step },
    Pattern { mark: "successfully saved checkpoint ", read: megatron_checkpoint },
    Pattern { mark: "step: ", read: torchtitan_step },
    // One that is saved in the background says "staging", and never when it is on disk.
    Pattern { mark: "Finished saving the checkpoint", read: |_, _| Some(Said::SavedLast) },
];

/// `iteration 20/ 500 | consumed samples: ...`
fn megatron_step(before: &str, _: &str) -> Option<Said> {
    let (_, steps) = before.rsplit_once(" iteration ")?;
    steps.split_once('/')?.0.trim().parse().ok().map(Said::Done)
}

/// `successfully saved checkpoint from iteration 20 to ...`, which until 2024 had `at` for `from`.
fn megatron_checkpoint(_: &str, after: &str) -> Option<Said> {
    let rest = after.strip_prefix("from iteration").or_else(|| after.strip_prefix("at iteration"))?;
    rest.split_whitespace().next()?.parse().ok().map(Said::Saved)
}

/// `step: 20 loss: ... tps: ...`
fn torchtitan_step(before: &str, after: &str) -> Option<Said> {
    let mut words = after.split_whitespace();
    let step = words.next()?.parse().ok()?;
    let is_training = words.next()? == "loss:" && words.any(|word| word == "tps:") && !before.ends_with("validate ");
    is_training.then_some(Said::Done(step))
}

/// `text` is whole lines.
pub fn of_output(text: &[u8]) -> Vec<Said> {
    let mut found = Vec::new();
    for Pattern { mark, read } in &PATTERNS {
        let places = Vec::from_iter(memmem::find_iter(text, mark));
        for &at in &places[places.len().saturating_sub(MOST_LINES)..] {
            let before = &text[at.saturating_sub(REACH)..at];
            let before = &before[memrchr(b'\n', before).map_or(0, |end| end + 1)..];
            let after = &text[at + mark.len()..text.len().min(at + mark.len() + REACH)];
            let after = &after[..memchr(b'\n', after).unwrap_or(after.len())];
            found.extend(read(&without_colours(before), &without_colours(after)).map(|said| (at, said)));
        }
    }
    found.sort_by_key(|(at, _)| *at);
    found.into_iter().map(|(_, said)| said).collect()
}

fn without_colours(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&strip_bytes(bytes).into_vec()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::Said::{Done, Saved, SavedLast};
    use super::*;

    #[test]
    fn the_progress_file_has_two_kinds_of_line() {
        let text = b"1\n2 checkpoint\n\n-3\n4.5\n6 saved\n99999999999999999999\n\xff\n7\r\n";
        assert_eq!(of_progress_file(text), [Done(1), Saved(2), Done(7)]);
    }

    #[test]
    fn megatrons_lines_are_read() {
        let lines = [
            "  successfully loaded checkpoint from /c [ t 1/2, p 1/1 ] at iteration 10",
            "7:  [2031-02-03 04:05:06.7] iteration       20/     500 | consumed samples:          640 | lm loss: 7 |",
            " validation loss at iteration 20 | lm loss value: 7 |",
            "saving checkpoint at iteration      20 to /c in torch_dist format",
            "  [2031-02-03 04:05:07.8] successfully saved checkpoint from iteration      20 to /c [ t 1/2, p 1/1 ]",
            " iteration 12345678/99999999 | consumed samples: 1 |",
            "  successfully saved checkpoint at iteration 12345678 to /c\n",
        ];
        assert_eq!(of_output(lines.join("\n").as_bytes()), [Done(20), Saved(20), Done(12_345_678), Saved(12_345_678)]);
    }

    #[test]
    fn torchtitans_lines_are_read() {
        let lines = [
            "\x1b[31mstep:  1  \x1b[32mloss:  8.12345  \x1b[38;2;180;60;0mgrad_norm:  1.5  \x1b[34mtps: 1,234  mfu: 4%",
            "step: 10  loss:  7.1  memory:  1.39GiB(1.46%)  tps: 99",
            "\x1b[33mvalidate step: 11  \x1b[32mloss:  7.0  memory:  1.39GiB(1.46%)  tps: 99",
            "step: 12  loss: 0.5",
            "Saving the checkpoint.",
            "Finished saving the checkpoint in 0.52 seconds.",
            "Finished staging the checkpoint in 0.02 seconds.",
        ];
        let text = String::from_iter(lines.map(|line| format!("[rank0]:[titan] 2031-02-03 - root - INFO - {line}\n")));
        assert_eq!(of_output(text.as_bytes()), [Done(1), Done(10), SavedLast]);
    }
}
