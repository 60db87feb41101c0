//! Runs a program, or a folder of them, within a timeout, and never beside its own last run.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::Context;
use rackem_disk::{Survive, record};
use rackem_proto::node::{Script, ScriptOutcome, ScriptRun};
use rackem_text::{Span, excerpt, printable};
use rustix::fs::{Access, access};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::processes;

/// The first line is looked for in this much of each stream. The rest is discarded.
const KEPT_BYTES: u64 = 4_096;
const TRANSCRIPT_BYTES: usize = 1 << 20;
const LINE_BYTES: usize = 200;
/// A service that the script has started may keep its output open.
const OUTPUT_PATIENCE: Duration = Duration::from_millis(100);
const KILL_PATIENCE: Duration = Duration::from_secs(1);

/// For a script that did not get to give a status.
pub fn undecided(message: impl std::fmt::Display) -> ScriptOutcome {
    ScriptOutcome { status: None, message: format!("{message:#}") }
}

/// The body of a hook's helper process: runs the script that `file` records, and adds the outcome.
pub(crate) fn run_recorded(file: &Path) -> anyhow::Result<()> {
    rustix::process::setpgid(None, None)?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let mut run: ScriptRun = record::load(file)?;
    let script = run.script.as_ref().context("the record has no script")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut runner = Runner::default();
    let mut outcome = runtime.block_on(runner.run(script));
    if let Some(path) = &script.transcript
        && let Err(error) = write_transcript(Path::new(path), runner.transcript, &outcome)
    {
        outcome = undecided(format!("cannot write {path}: {error}"));
    }
    run.outcome = Some(outcome);
    Ok(record::save(file, Survive::Crash, &run)?)
}

fn write_transcript(path: &Path, mut text: Vec<u8>, outcome: &ScriptOutcome) -> std::io::Result<()> {
    let cut = (text.len() >= TRANSCRIPT_BYTES).then(|| format!("only its first {TRANSCRIPT_BYTES} bytes are kept"));
    let failure = match outcome.status {
        Some(0) => None,
        Some(status) => Some(format!("it exited with status {status}")),
        None => Some(outcome.message.clone()),
    };
    if text.last().is_some_and(|last| *last != b'\n') {
        text.push(b'\n');
    }
    for notice in cut.into_iter().chain(failure) {
        text.extend(format!("rackem: {notice}\n").bytes());
    }
    rackem_disk::replace(path, Survive::Crash, &text)
}

/// A folder's programs run in the order of their names. Hidden files and editors' backups do not.
fn programs(path: &Path) -> Vec<PathBuf> {
    if !path.is_dir() {
        return vec![path.to_owned()];
    }
    let counts = |file: &PathBuf| {
        let name = file.file_name().unwrap_or_default().as_bytes();
        !name.starts_with(b".") && !name.ends_with(b"~") && file.is_file() && access(file, Access::EXEC_OK).is_ok()
    };
    let mut programs: Vec<PathBuf> = crate::folder::entries(path).filter(counts).collect();
    programs.sort();
    programs
}

pub fn is_empty(path: &Path) -> bool {
    programs(path).is_empty()
}

#[derive(Default)]
pub struct Runner {
    /// The process group of a run that SIGKILL did not end.
    stuck: Option<Pid>,
    /// Of a script that asks for one: each program's standard output, and then its standard error.
    transcript: Vec<u8>,
}

impl Runner {
    /// The outcome of the first program that fails, or else of the last.
    pub async fn run(&mut self, script: &Script) -> ScriptOutcome {
        self.run_for_output(script, KEPT_BYTES).await.0
    }

    /// Also gives up to `most` bytes of that program's standard output.
    pub async fn run_for_output(&mut self, script: &Script, most: u64) -> (ScriptOutcome, Vec<u8>) {
        let mut output = Vec::new();
        self.stuck = self.stuck.filter(|group| processes::group_lives(*group));
        if self.stuck.is_some() {
            return (undecided("its last run timed out and cannot be killed"), output);
        }
        let deadline = Instant::now() + Duration::from_millis(script.timeout_ms);
        let mut outcome = ScriptOutcome { status: Some(0), message: String::new() };
        for program in programs(Path::new(&script.path)) {
            output.clear();
            let ran = self.run_one(&program, script, deadline, &mut output, most).await;
            outcome = ran.unwrap_or_else(|error| undecided(format!("cannot run {}: {error}", program.display())));
            if outcome.status != Some(0) {
                break;
            }
        }
        (outcome, output)
    }

    async fn run_one(
        &mut self,
        program: &Path,
        script: &Script,
        deadline: Instant,
        out: &mut Vec<u8>,
        most: u64,
    ) -> std::io::Result<ScriptOutcome> {
        let variables =
            script.variables.iter().map(|one| (OsStr::from_bytes(&one.name), OsStr::from_bytes(&one.value)));
        let mut command = tokio::process::Command::new(program);
        command.args(&script.arguments).envs(variables).current_dir("/").process_group(0).kill_on_drop(true);
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (group, streams) =
            (child.id().and_then(|id| Pid::from_raw(id as i32)), child.stdout.take().zip(child.stderr.take()));
        let (group, (stdout, stderr)) = group.zip(streams).ok_or(std::io::ErrorKind::BrokenPipe)?;
        let mut err = Vec::new();
        let room = if script.transcript.is_some() { TRANSCRIPT_BYTES - self.transcript.len() } else { 0 };
        let [most, most_errors] = [most, KEPT_BYTES].map(|bytes| bytes.max(room as u64));
        let ended = {
            let reading =
                async { tokio::join!(keep_start(stdout, out, most), keep_start(stderr, &mut err, most_errors)) };
            let mut reading = std::pin::pin!(reading);
            tokio::select! {
                _ = &mut reading => timeout_at(deadline, child.wait()).await,
                ended = timeout_at(deadline, child.wait()) => {
                    let _ = timeout(OUTPUT_PATIENCE, reading).await;
                    ended
                }
            }
        };
        self.transcript.extend(out.iter().chain(&err).take(room));
        let Ok(status) = ended else {
            let _ = kill_process_group(group, Signal::KILL);
            let killed = Instant::now();
            while processes::group_lives(group) && killed.elapsed() < KILL_PATIENCE {
                sleep(KILL_PATIENCE / 20).await;
            }
            self.stuck = Some(group).filter(|group| processes::group_lives(*group));
            return Ok(undecided(format!("it did not finish within {}", Span(script.timeout_ms))));
        };
        let status = status?;
        let message =
            first_line(out).or_else(|| first_line(&err)).unwrap_or_else(|| format!("it said nothing ({status})"));
        Ok(ScriptOutcome { status: status.code(), message })
    }
}

async fn keep_start(mut stream: impl AsyncRead + Unpin, kept: &mut Vec<u8>, most: u64) {
    let _ = (&mut stream).take(most).read_to_end(kept).await;
    let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
}

fn first_line(bytes: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(bytes);
    text.lines().map(str::trim).find(|line| !line.is_empty()).map(|line| excerpt(&printable(line), LINE_BYTES))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(text: &str, timeout: Span) -> Script {
        let variables = vec![rackem_proto::api::Variable { name: "WORD".into(), value: "down".into() }];
        Script {
            path: "/bin/sh".into(),
            arguments: vec!["-c".into(), text.into()],
            variables,
            timeout_ms: timeout.0,
            transcript: None,
        }
    }

    #[tokio::test]
    async fn the_first_line_is_the_message_however_much_follows() {
        let run = async |text| Runner::default().run(&shell(text, Span::minutes(1))).await;
        let outcome = run("echo noise >&2; printf '\\nlink %s\\r\\n' $WORD; head -c 1000000 /dev/zero; exit 3").await;
        assert_eq!(outcome, ScriptOutcome { status: Some(3), message: "link down".into() });
        assert_eq!(run("printf 'a\\033[2J\\377' >&2").await.message, "a\\u{1b}[2J\u{fffd}");
        assert_eq!(run("kill -9 $$").await.status, None);
        // Its child writes until the output is closed.
        assert_eq!(run("while echo; do sleep 0.1; done & exit 0").await.status, Some(0));
    }

    #[tokio::test]
    async fn a_timeout_kills_the_whole_group_and_a_survivor_blocks_the_next_run() {
        let mut runner = Runner::default();
        let outcome = runner.run(&shell("sleep 600 & sleep 600", Span(100))).await;
        assert_eq!(outcome, undecided("it did not finish within 100ms"));
        while runner.run(&shell("true", Span::minutes(1))).await.status != Some(0) {}

        let mut survivor = tokio::process::Command::new("sleep").arg("600").process_group(0).spawn().unwrap();
        runner.stuck = Pid::from_raw(survivor.id().unwrap() as i32);
        assert!(runner.run(&shell("true", Span::minutes(1))).await.message.contains("cannot be killed"));
        survivor.kill().await.unwrap();
        assert_eq!(runner.run(&shell("true", Span::minutes(1))).await.status, Some(0));
    }
}
