//! The Dockerfile and the Compose file.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::docker::*;
use crate::harness::*;

const DAEMONS: [&str; 7] = ["c1", "c2", "c3", "r1t01", "r1t02", "r2t01", "r2t02"];

struct Project {
    name: String,
    checkout: TempDir,
}

impl Project {
    fn new() -> Project {
        let project = Project { name: unique_name(), checkout: checkout() };
        let services = DAEMONS.into_iter().chain(["rackem"]).map(|name| (name.into(), json!({"dns": "127.0.0.1"})));
        let closed =
            json!({"networks": {"default": {"internal": true}}, "services": Value::Object(services.collect())});
        std::fs::write(project.checkout.path().join("deploy/docker/compose.override.yaml"), closed.to_string())
            .unwrap();
        project
    }

    /// From the repository's root, with whichever Compose the host has as `docker compose`.
    fn shell(&self, script: &str) -> Ran {
        let compose = r#"command docker compose version >/dev/null 2>&1 ||
            docker() { if [ "$1" = compose ]; then shift; docker-compose "$@"; else command docker "$@"; fi; }"#;
        let mut shell = Command::new("bash");
        shell.args(["-ec", &format!("{compose}\ncargo() {{ :; }}\n{script}")]).current_dir(&self.checkout);
        shell.env("COMPOSE_PROJECT_NAME", &self.name).env("RACKEM_IMAGE", &self.name).env("RACKEM_PORT", "");
        Ran::of(shell.env("BASE", &*BASE).env("COMPOSE_HTTP_TIMEOUT", "600"))
    }

    fn compose(&self, words: &str) -> Ran {
        self.shell(&format!("cd deploy/docker; docker compose {words}"))
    }

    fn container(&self, service: &str) -> String {
        let label = "--filter label=com.docker.compose";
        Ran::of(&mut docker(&format!("ps -aq {label}.project={} {label}.service={service}", self.name))).ok()
    }

    fn await_health(&self, service: &str) {
        let inspect = format!("inspect --format {{{{.State.Health.Status}}}} {}", self.container(service));
        until(&format!("{service} is healthy"), || (Ran::of(&mut docker(&inspect)).ok() == "healthy\n").then_some(()));
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.compose("logs --tail 15").stdout);
        }
        self.compose("--profile client down --volumes --remove-orphans --timeout 0");
        Ran::of(&mut docker(&format!("rm --force {}", self.container("rackem"))));
        Ran::of(&mut docker(&format!("rmi {}", self.name)));
    }
}

#[test]
#[ignore = "needs root, Docker, Compose and mmdebstrap"]
fn a_job_outlives_the_leaders_container() {
    let project = Project::new();
    project.shell(&block_with("docs/operator/deploy.md", "docker compose up")).ok();
    // One client that stays, because Compose is slow to start another.
    project.compose("run --detach --entrypoint sleep -e RACKEM_RETRY_FOR=120s rackem infinity").ok();
    let client = project.container("rackem");
    let rackem = |words: &str| docker(&format!("exec {client} rackem {words}"));
    let read = |words: &str| Ran::of(&mut rackem(&format!("{words} --json"))).ok().parse::<Value>().unwrap();
    let is_ready = |node: &&Value| node["state"] == "ready";
    until("the trays are ready", || (read("nodes").as_array()?.iter().filter(is_ready).count() == 4).then_some(()));

    let script = "while [ ! -e /tmp/finish ]; do sleep 0.1; done; echo $RACKEM_BLOCK $RACKEM_ATTEMPT";
    let job = Ran::of(rackem("submit -N 4 --segment 2 --gpus-per-node 2 -- sh -c").arg(script)).ok();
    until("the job runs", || (read(&format!("job {job}"))["state"] == "running").then_some(()));
    let leader = until("there is a leader", || read("cluster status")["leader"].as_str().map(String::from));
    Ran::of(&mut docker(&format!("kill {}", project.container(&leader)))).ok();

    assert_eq!(Ran::of(&mut rackem("run --nodelist r2t02 --gpus-per-node 1 -- uname -n")).ok(), "r2t02\n");
    let status = read("cluster status");
    assert!(status["leader"].is_string() && status["leader"] != *leader, "{status}");
    for tray in &DAEMONS[3..] {
        Ran::of(&mut docker(&format!("exec {} touch /tmp/finish", project.container(tray)))).ok();
    }
    Ran::of(&mut rackem(&format!("wait --timeout 2m {job}"))).ok();
    assert_eq!(Ran::of(&mut rackem(&format!("logs --rank 3 {job}"))).ok(), "r2 1\n");

    // `init` runs again, and must leave the stores alone.
    project.compose("up --detach").ok();
    project.await_health(&leader);
    until("the controllers are level", || {
        let all = read("cluster status")["controllers"].as_array()?.clone();
        all.iter().all(|one| one["state_hash"].is_string() && one["state_hash"] == all[0]["state_hash"]).then_some(())
    });
    let printed =
        project.shell(&format!("cd deploy/docker\n{}", block_with("docs/operator/deploy.md", "compose run"))).ok();
    assert!(printed.contains("r2t02"), "{printed}");
}
