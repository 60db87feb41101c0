//! Which of a launch's output files its node reads while the tasks run.

use rackem_proto::node::{Launch, OutputFile};
use rackem_text::pattern;

/// The launch's `--error` or `--output`, if it has one.
pub fn file_pattern(launch: &Launch, stderr: bool) -> Option<&str> {
    let step = launch.first_step.as_ref()?;
    Some(if stderr { step.error.as_str() } else { step.output.as_str() }).filter(|name| !name.is_empty())
}

/// A file that all nodes share has every rank's lines, and must not be polled by thousands. The first node reads it.
pub fn reads_stream(launch: &Launch, stderr: bool) -> bool {
    launch.node_rank == 0 || !file_pattern(launch, stderr).is_some_and(pattern::is_shared_by_nodes)
}

pub fn own_files(launch: &Launch, files: &[OutputFile]) -> Vec<OutputFile> {
    files.iter().filter(|file| reads_stream(launch, file.stderr)).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_node_reads_a_stream_that_all_nodes_share() {
        let files = [("out", false), ("err", true)];
        let files = files.map(|(path, stderr)| OutputFile { path: path.into(), stderr, ..OutputFile::default() });
        for (node_rank, output, error, expected) in [
            (0, "%j.out", "%j.err", "out err"),
            (1, "%j.out", "%j.err", ""),
            (1, "%j.out", "%t.err", "err"),
            (1, "", "%j.err", "out"),
            (1, "%t.out", "", "out err"),
        ] {
            let mut launch = Launch { node_rank, ..Launch::default() };
            let step = launch.first_step.get_or_insert_default();
            (step.output, step.error) = (output.into(), error.into());
            let own = Vec::from_iter(own_files(&launch, &files).into_iter().map(|file| file.path));
            assert_eq!(own.join(" "), expected, "node {node_rank} with {output:?} and {error:?}");
        }
    }
}
