//! The figure that a group check prints, as a line such as `RACKEM_FIGURE=123.4`.

use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use rackem_proto::node::OutputFile;

use crate::sandbox::account;

/// How far back from the end of a task's output it is looked for.
const WINDOW_BYTES: u64 = 1 << 20;

/// The lowest of the tasks' figures.
pub fn read(files: &[OutputFile]) -> Option<f64> {
    files.iter().filter_map(|file| last_in(&end_of(file).ok()?)).reduce(f64::min)
}

fn end_of(index: &OutputFile) -> io::Result<Vec<u8>> {
    let mut file = account::open_as(index.owner.as_ref(), Path::new(&index.path))?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(WINDOW_BYTES)))?;
    let mut bytes = Vec::new();
    file.take(WINDOW_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn last_in(output: &[u8]) -> Option<f64> {
    let figure = |line: &str| line.trim().strip_prefix("RACKEM_FIGURE=")?.parse::<f64>().ok();
    String::from_utf8_lossy(output).lines().rev().filter_map(figure).find(|figure| figure.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_line_with_a_finite_figure_counts() {
        assert_eq!(last_in(b"RACKEM_FIGURE=1\n\xff\nRACKEM_FIGURE=7.5e2\r\nRACKEM_FIGURE=nan\ndone"), Some(750.0));
        assert_eq!(last_in(b"+ echo RACKEM_FIGURE=3\nRACKEM_FIGURE=\nRACKEM_FIGURE=4 GB/s\n"), None);
    }
}
