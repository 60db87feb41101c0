//! `rackem dev` in a temporary folder, and ways to wait for what happens in it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rackem_client::{Client, Config};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_rackem");
/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

#[track_caller]
pub fn until<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "this never came true: {what}");
        // Most probes start a process, so a long wait must not keep a core from the other tests.
        std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(25), Duration::from_millis(250)));
    }
}

/// Shell text that waits for a file in the job's folder, or until that folder is gone.
pub fn wait_for(flag: &str) -> String {
    format!("while [ ! -e {flag} ] && [ -e config.toml ]; do sleep 0.1; done")
}

/// A job's JSON without the figures that move while it runs.
pub fn without_usage(mut job: Value) -> Value {
    job["usage"].take();
    job["attempts"].as_array_mut().unwrap().iter_mut().for_each(|attempt| drop(attempt["usage"].take()));
    job
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

pub fn is_running(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE * 2, future).await }).expect("it finishes in time")
}

/// Builds a shared library from one of the fixtures.
pub fn compile(fixture: &str, folder: &Path) -> PathBuf {
    let (source, library) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cluster/fixtures").join(fixture), folder.join("fixture.so"));
    let status = Command::new("cc").args(["-shared", "-fPIC", "-o"]).arg(&library).arg(source).status().unwrap();
    assert!(status.success());
    library
}

/// The fenced blocks of this language in one of the project's pages.
pub fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(format!("{}/../{page}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    text.split("```").filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).map(String::from).collect()
}

#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Ran {
        command.stdin(Stdio::null()).output().unwrap().into()
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, 0, "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn fails(&self, status: i32, message: &str) {
        assert!(self.status == status && self.stderr.contains(message), "expected {status} and {message:?}: {self:?}");
    }
}

impl From<std::process::Output> for Ran {
    fn from(output: std::process::Output) -> Ran {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Ran { status: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

/// A child that is stopped when the test ends, however it ends.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        if self.0.try_wait().is_ok_and(|status| status.is_none()) {
            signal(self.0.id(), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}

pub struct Cluster {
    pub dev: Option<Running>,
    pub folder: TempDir,
}

impl Cluster {
    /// `flags` go to `rackem dev`, after `--racks 1` and `--controllers 1` unless they set those.
    pub fn start(flags: &str, policy: &str) -> Cluster {
        let mut cluster = Cluster::unstarted(policy);
        cluster.launch(flags, &[]);
        cluster
    }

    pub fn unstarted(policy: &str) -> Cluster {
        let folder = tempfile::Builder::new().prefix("rackem-test-").tempdir().unwrap();
        fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o755)).unwrap();
        fs::write(folder.path().join("config.toml"), format!("[policy]\n{}", policy.replace(", ", "\n"))).unwrap();
        Cluster { dev: None, folder }
    }

    pub fn launch(&mut self, flags: &str, variables: &[(&str, &Path)]) {
        self.launch_by(&[BINARY.into()], flags, variables);
    }

    /// `program` is the words that run the binary in the same process.
    pub fn launch_by(&mut self, program: &[String], flags: &str, variables: &[(&str, &Path)]) {
        let defaults = ["--racks", "--controllers"]
            .into_iter()
            .filter(|flag| !flags.contains(flag) && (*flag != "--racks" || !flags.contains("--topology")))
            .flat_map(|flag| [flag, "1"]);
        let mut command = self.command_by(program, "dev --dir dev --config config.toml");
        let log = fs::File::create(self.path("dev.log")).unwrap();
        command.args(defaults).args(flags.split_whitespace()).envs(variables.iter().copied());
        let mut dev = Running(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        until("the cluster is ready", || {
            assert!(dev.0.try_wait().unwrap().is_none(), "{}", self.read("dev.log"));
            self.path("dev/cluster.json").exists().then_some(())
        });
        self.dev = Some(dev);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// The file's text, once it has this many whole lines.
    #[track_caller]
    pub fn lines(&self, name: &str, count: usize) -> String {
        until(name, || Some(self.read(name)).filter(|text| text.matches('\n').count() >= count))
    }

    /// The binary with these words as arguments, in the cluster's folder.
    pub fn command(&self, words: &str) -> Command {
        self.command_by(&[BINARY.into()], words)
    }

    pub fn command_by(&self, program: &[String], words: &str) -> Command {
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]).args(words.split_whitespace()).current_dir(self.folder.path()).stdin(Stdio::null());
        command.env("RACKEM_CONFIG", self.path("dev/client.toml")).env("RACKEM_RETRY_FOR", "60s");
        command
    }

    pub fn rackem(&self, words: &str) -> Ran {
        Ran::of(&mut self.command(words))
    }

    /// A shell script in which `rackem` is the binary.
    pub fn shell(&self, script: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("rackem() {{ \"$0\" \"$@\"; }}\n{script}"), BINARY]).current_dir(self.path(""));
        shell.env("RACKEM_CONFIG", self.path("dev/client.toml")).env("RACKEM_RETRY_FOR", "120s");
        shell
    }

    /// `words`, then `-- sh -c script`.
    pub fn script(&self, words: &str, script: &str) -> Command {
        let mut command = self.command(words);
        command.args(["--", "sh", "-c", script]);
        command
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.rackem(&format!("{words} --json")).ok()).unwrap()
    }

    #[track_caller]
    pub fn submit(&self, options: &str, script: &str) -> u64 {
        Ran::of(&mut self.script(&format!("submit {options}"), script)).ok().trim().parse().unwrap()
    }

    #[track_caller]
    pub fn job(&self, id: u64) -> Value {
        self.json(&format!("job {id}"))
    }

    #[track_caller]
    pub fn reach_attempt(&self, id: u64, attempt: u32, state: &str) -> Value {
        until(&format!("job {id} is {state}"), || {
            let job = self.job(id);
            let arrived = job["state"] == state && job["attempt"].as_u64() >= Some(attempt.into());
            assert!(arrived || job["ended_at"].is_null(), "job {id} will never be {state}: {job:#}");
            arrived.then_some(job)
        })
    }

    #[track_caller]
    pub fn reach(&self, id: u64, state: &str) -> Value {
        self.reach_attempt(id, 0, state)
    }

    #[track_caller]
    pub fn node(&self, name: &str) -> Value {
        self.json("nodes").as_array().unwrap().iter().find(|node| node["name"] == name).unwrap().clone()
    }

    #[track_caller]
    pub fn reach_node(&self, name: &str, state: &str) -> Value {
        until(&format!("{name} is {state}"), || Some(self.node(name)).filter(|node| node["state"] == state))
    }

    pub fn leader(&self) -> String {
        until("there is a leader", || self.json("cluster status")["leader"].as_str().map(String::from))
    }

    /// Waits until every controller has applied the same entries, and checks that their states are equal.
    #[track_caller]
    pub fn converge(&self) -> Vec<Value> {
        let controllers = until("the controllers are level", || {
            let all = self.json("cluster status")["controllers"].as_array().unwrap().clone();
            all.iter().all(|one| one["applied"] == all[0]["applied"] && one["state_hash"].is_string()).then_some(all)
        });
        assert!(controllers.iter().all(|one| one["state_hash"] == controllers[0]["state_hash"]), "{controllers:#?}");
        controllers
    }

    /// The manifest's entry for a controller or a node.
    pub fn process(&self, name: &str) -> Value {
        let manifest: Value = serde_json::from_str(&self.read("dev/cluster.json")).unwrap();
        let mut all = ["controllers", "nodes"].into_iter().flat_map(|kind| manifest[kind].as_array().unwrap());
        all.find(|process| process["name"] == name).unwrap().clone()
    }

    pub fn pid(&self, name: &str) -> u32 {
        self.process(name)["pid"].as_u64().unwrap() as u32
    }

    pub fn address(&self, controller: &str) -> String {
        self.process(controller)["grpc"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn kill(&self, name: &str) {
        self.rackem(&format!("dev kill {name}")).ok();
    }

    #[track_caller]
    pub fn restart(&self, name: &str) {
        self.rackem(&format!("dev restart {name}")).ok();
    }

    pub fn config(&self) -> Config {
        Config::load(&self.path("dev/client.toml")).unwrap()
    }

    pub fn client(&self) -> Client {
        Client::new(self.config()).unwrap().with_patience(PATIENCE)
    }

    /// Writes a client file that differs from the operator's, and gives its path.
    pub fn client_file(&self, name: &str, change: impl FnOnce(&mut Config)) -> PathBuf {
        let mut config = self.config();
        change(&mut config);
        self.write(
            name,
            &format!("endpoints = {:?}\nca = {:?}\ntoken = {:?}\n", config.endpoints, config.ca, config.token),
        );
        self.path(name)
    }

    /// The client file of an ordinary user.
    pub fn user(&self, name: &str) -> PathBuf {
        let token = self.rackem(&format!("token create --user {name}")).ok();
        self.client_file(&format!("{name}.toml"), |config| config.token = token.trim().into())
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.dev = None;
        if std::thread::panicking() {
            for log in self.path("dev/logs").read_dir().into_iter().flatten().flatten() {
                let text = fs::read_to_string(log.path()).unwrap_or_default();
                let lines: Vec<&str> = text.lines().collect();
                eprintln!("--- {}\n{}", log.path().display(), lines[lines.len().saturating_sub(15)..].join("\n"));
            }
        }
    }
}
