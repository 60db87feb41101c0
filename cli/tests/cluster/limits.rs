//! One user's limits leave the others, and the operators, alone.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use futures_util::StreamExt;
use rackem_client::{Client, Code, Config, Error, Submission};

use crate::harness::*;

fn client(file: &Path, patience_s: u64) -> Client {
    Client::new(Config::load(file).unwrap()).unwrap().with_patience(Duration::from_secs(patience_s))
}

fn is_over<T>(answer: &Result<T, Error>, limit: &str) -> bool {
    matches!(answer, Err(Error::Refused { code: Code::ResourceExhausted, message }) if message.contains(limit))
}

#[test]
fn a_user_who_polls_is_slowed_and_loses_nothing() {
    let cluster = Cluster::start("--trays 1", "[users.poller], calls_per_second = 1");
    let [poller, other] = ["poller", "other"].map(|name| cluster.user(name));
    block_on(async {
        let (hasty, other) = (client(&poller, 0), client(&other, 0));
        while !is_over(&hasty.caller().await, "poller is over the limit of 1 calls a second") {}
        for _ in 0..20 {
            other.caller().await.unwrap();
        }
        for id in 1..=2 {
            let job = Submission::new(["true"]).inherit().unwrap();
            assert_eq!(client(&poller, 120).submit(job).await.unwrap().job_id, id);
        }
    });
    let token = Config::load(&poller).unwrap().token;
    for path in ["/web/v1/budgets", "/v1/topology?uid=1", "/metrics"] {
        until(path, || (cluster.https("c1", &token).call_as_bearer(&format!("GET {path}"), "").0 == 429).then_some(()));
    }
}

#[test]
fn streams_count_for_as_long_as_they_are_open() {
    let cluster = Cluster::start("--trays 1", "[limits], open_calls = 2");
    let (user, job) = (cluster.user("ada"), cluster.submit("--begin +1d", "true"));
    block_on(async {
        let (patient, hasty) = (client(&user, 120), client(&user, 0));
        let mut streams = vec![patient.watch(job), patient.watch(job)];
        for stream in &mut streams {
            stream.next().await.unwrap().unwrap();
        }
        assert!(is_over(&hasty.caller().await, "2 open calls"));
        streams.pop();
        patient.caller().await.unwrap();
    });
}

#[test]
fn a_full_queue_is_refused_at_once_with_the_limit_named() {
    let cluster = Cluster::start("--trays 1", "[limits], pending_jobs = 3, bytes = '1M'");
    let user = cluster.user("ada");
    let by = |words: &str| Ran::of(cluster.command(words).env("RACKEM_CONFIG", &user));
    let large = |fill: &str| {
        let mut command = cluster.command("submit --begin +1d -- true");
        Ran::of(command.env("RACKEM_CONFIG", &user).envs((0..6).map(|n| (format!("V{n}"), fill.repeat(100_000)))))
    };
    large("a").ok();
    large("b").fails(1, "would pass the limit of 1M (`bytes`)");
    by("submit --begin +1d --array 1-3 -- true")
        .fails(1, "ada has 1 jobs pending, and 3 more would pass the limit of 3");
    assert!(by("whoami").ok().contains("1 of 3"));
    cluster.rackem("submit --begin +1d --array 1-9 -- true").ok();

    assert!(!by("whoami").ok().contains("GPUs"));
    cluster.write("capped.toml", "limits.gpus = 64");
    cluster.rackem("config apply capped.toml --force").ok();
    assert!(by("whoami").ok().contains("at most 64 at once"));
}

struct Mounted(PathBuf);

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("-l").arg(&self.0).status();
    }
}

#[test]
#[ignore = "needs root"]
fn a_user_cannot_fill_the_disk_and_a_shorter_history_makes_room() {
    let mut cluster = Cluster::unstarted("");
    Ran::of(&mut cluster.shell("mkdir dev && mount -t tmpfs -o size=128m,mode=755 tmpfs dev")).ok();
    let _disk = Mounted(cluster.path("dev"));
    cluster.launch("--trays 1", &[]);
    let user = cluster.user("ada");
    let by = |words: &str| Ran::of(cluster.command(words).env("RACKEM_CONFIG", &user));
    let large = format!("submit --begin +1d -- true {}", "x".repeat(100_000));
    let waiting = by(&large).ok();
    let fill = "fallocate -l $(( $(df -B1 --output=avail dev | tail -1) - (28 << 20) )) dev/filling";
    Ran::of(&mut cluster.shell(fill)).ok();

    let refusal = loop {
        match by(&large) {
            submitted if submitted.status == 0 => by(&format!("cancel {}", submitted.stdout.trim())).ok(),
            refusal => break refusal,
        };
    };
    refusal.fails(1, "under its reserve");
    cluster.submit("--hold", "true");
    by(&format!("cancel {}", waiting.trim())).ok();

    cluster.write("short.toml", "[policy]\nhistory = '1s'");
    until("there is room again", || {
        cluster.rackem("config apply short.toml --force").ok();
        (by(&large).status == 0).then_some(())
    });
}
