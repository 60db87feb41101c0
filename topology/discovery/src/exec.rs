//! Runs other programs, with a limit on their time and their output.

use std::collections::BTreeMap;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rackem_text::{Span, excerpt, printable};
use rackem_topology::{NodeName, hostlist};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use crate::{Error, Params, Result};

const MAX_OUTPUT_BYTES: usize = 256 << 20;
const TIMEOUT: Duration = Duration::from_secs(120);
/// A hostlist must fit in one argument.
const NODES_PER_PDSH: usize = 400;

#[derive(Debug, Clone)]
pub struct Program {
    words: Vec<String>,
    timeout: Duration,
}

struct Ended {
    status: ExitStatus,
    output: String,
    errors: String,
}

/// Ends the program's children too, if it is given up on.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        self.0.map(|group| kill_process_group(group, Signal::KILL));
    }
}

async fn drain(stream: Option<impl AsyncRead + Unpin>) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    if let Some(stream) = stream
        && stream.take(MAX_OUTPUT_BYTES as u64 + 1).read_to_end(&mut bytes).await? > MAX_OUTPUT_BYTES
    {
        return Err(std::io::Error::other(format!("it printed more than the limit of {} MiB", MAX_OUTPUT_BYTES >> 20)));
    }
    Ok(rackem_text::decode_lossy(&bytes))
}

impl Program {
    /// The one that the parameter `key` names, else `default`. The parameter `timeout` limits each run.
    pub fn from_params(params: &Params, key: &str, default: &[&str]) -> Result<Program> {
        let words = match default {
            [] => params.need(key, Params::program)?,
            _ => params.program(key)?.unwrap_or_else(|| default.iter().map(|word| word.to_string()).collect()),
        };
        Ok(Program { words, timeout: params.duration("timeout")?.unwrap_or(TIMEOUT) })
    }

    /// `pdsh -R ssh`, or what the parameter `pdsh` names.
    pub fn pdsh(params: &Params) -> Result<Program> {
        Program::from_params(params, "pdsh", &["pdsh", "-R", "ssh"])
    }

    pub fn name(&self) -> &str {
        &self.words[0]
    }

    pub fn is_installed(&self) -> bool {
        let folders = std::env::var_os("PATH").unwrap_or_default();
        std::env::split_paths(&folders).chain(["/".into()]).any(|folder| folder.join(self.name()).is_file())
    }

    async fn run(&self, arguments: &[&str], input: &[u8]) -> Result<Ended> {
        let mut command = tokio::process::Command::new(self.name());
        command.args(&self.words[1..]).args(arguments).process_group(0).kill_on_drop(true);
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.map_err(|error| Error::invalid(format!("cannot run {}: {error}", self.name())))?;
        let mut group = Group(child.id().and_then(|id| Pid::from_raw(id as i32)));
        let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let feed = async {
            if let Some(mut stdin) = stdin {
                // It need not read it.
                let _ = stdin.write_all(input).await;
            }
            Ok(())
        };
        let whole = async {
            let ((), output, errors) = tokio::try_join!(feed, drain(stdout), drain(stderr))?;
            Ok(Ended { status: child.wait().await?, output, errors })
        };
        let late = |_| std::io::Error::other(format!("it did not end within {}", Span::from(self.timeout)));
        let ended = tokio::time::timeout(self.timeout, whole).await.map_err(late).flatten();
        // Once it has been waited for, its id may be another's.
        group.0.take_if(|_| ended.is_ok());
        ended.map_err(|error| Error::upstream(format!("{}: {error}", self.name())))
    }

    fn failure(&self, Ended { status, errors, .. }: &Ended) -> Error {
        let last = errors.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("it printed no error");
        Error::upstream(format!("{} failed ({status}): {}", self.name(), excerpt(&printable(last), 300)))
    }

    /// What it prints, if it succeeds.
    pub async fn output(&self, arguments: &[&str], input: &[u8]) -> Result<String> {
        let ended = self.run(arguments, input).await?;
        if ended.status.success() { Ok(ended.output) } else { Err(self.failure(&ended)) }
    }

    /// For pdsh: what a shell command prints on each node. Nodes that print nothing are left out; if all are, it fails.
    pub async fn on_nodes(&self, nodes: &[&str], command: &str) -> Result<BTreeMap<String, String>> {
        nodes.iter().try_for_each(|node| node.parse::<NodeName>().map(drop)).map_err(Error::invalid)?;
        let (mut outputs, mut failure) = (BTreeMap::<String, String>::new(), None);
        for some in nodes.chunks(NODES_PER_PDSH) {
            let ended = self.run(&["-w", &hostlist::compress(some), command], &[]).await?;
            for (node, line) in ended.output.lines().filter_map(|line| line.split_once(':')) {
                // pdsh drops the domain from its prefixes when all nodes share one.
                let is_it = |name: &&&str| name.strip_prefix(node).is_some_and(|rest| rest.starts_with('.'));
                if let Some(node) = some.iter().find(|name| **name == node).or_else(|| some.iter().find(is_it)) {
                    outputs.entry(node.to_string()).or_default().extend([line.strip_prefix(' ').unwrap_or(line), "\n"]);
                }
            }
            failure = Some(self.failure(&ended));
        }
        failure.filter(|_| outputs.is_empty()).map_or(Ok(outputs), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(text: &str) -> Program {
        Program { words: ["sh", "-c", text, "sh"].map(Into::into).into(), timeout: TIMEOUT }
    }

    #[tokio::test]
    async fn input_and_arguments_arrive_as_they_are_however_large() {
        let input = "line\r\n".repeat(100_000);
        let output = shell(r#"echo "$1"; cat"#).output(&["$HOME; x"], input.as_bytes()).await.unwrap();
        assert_eq!(output, format!("$HOME; x\n{}", "line\n".repeat(100_000)));
        assert_eq!(shell("true").output(&[], input.as_bytes()).await, Ok(String::new()));
    }

    #[tokio::test]
    async fn a_failure_gives_the_last_complaint() {
        let error = shell("echo first >&2; echo last >&2; echo >&2; exit 3").output(&[], &[]).await.unwrap_err();
        assert_eq!(error, Error::upstream("sh failed (exit status: 3): last"));
        let missing = Program { words: vec!["/no/such/program".into()], timeout: TIMEOUT };
        assert!(!missing.is_installed() && shell("").is_installed());
        assert!(missing.output(&[], &[]).await.unwrap_err().message.starts_with("cannot run /no/such/program"));
    }

    #[tokio::test]
    async fn a_program_that_is_late_is_given_up_on() {
        let late = Program { timeout: Duration::from_millis(20), ..shell("sleep 600") };
        assert_eq!(late.output(&[], &[]).await, Err(Error::upstream("sh: it did not end within 20ms")));
    }

    #[tokio::test]
    async fn a_program_that_is_dropped_takes_its_children_with_it() {
        let folder = tempfile::tempdir().unwrap();
        let pipe = folder.path().join("pipe").display().to_string();
        shell(r#"mkfifo "$1""#).output(&[&pipe], &[]).await.unwrap();
        let (parent, arguments) = (shell(r#"sleep 600 > "$1" & wait"#), [pipe.as_str()]);
        let path = pipe.clone();
        // The pipe opens once the child has started, and ends once the child has.
        let mut reader = tokio::select! {
            ended = parent.output(&arguments, &[]) => panic!("{ended:?}"),
            opened = tokio::task::spawn_blocking(|| std::fs::File::open(path)) => opened.unwrap().unwrap(),
        };
        assert_eq!(std::io::Read::read(&mut reader, &mut [0]).unwrap(), 0);
    }

    #[tokio::test]
    async fn pdshs_lines_go_to_their_nodes() {
        let pdsh = shell(r"printf 'n1: a\nn2:   b: c\nn1: d\nn10: stranger\nnoise\n'; echo down >&2");
        let outputs = pdsh.on_nodes(&["n1", "n2.example.org", "n3"], "true").await.unwrap();
        assert_eq!(outputs, [("n1".into(), "a\nd\n".into()), ("n2.example.org".into(), "  b: c\n".into())].into());
        assert!(pdsh.on_nodes(&["n3"], "true").await.unwrap_err().message.ends_with("down"));
        assert_eq!(pdsh.on_nodes(&["^/etc/hosts"], "true").await.unwrap_err().status, 400);
    }
}
