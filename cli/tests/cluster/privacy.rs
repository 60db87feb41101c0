//! A secret word in every private part of some jobs, looked for in all that another user can read.

use std::path::Path;

use futures_util::TryStreamExt;
use rackem_client::{Client, Config};

use crate::harness::*;
use crate::probe::write_program;
use crate::slurm;

const SECRET: &str = "xyzzy";

/// Every job has a name, since the default is its program's and is public.
const FAILING: [&str; 7] = [
    "rackem submit --name j --chdir /xyzzy/folder -- true",
    "rackem submit --name j -- /xyzzy/program",
    "rackem submit --name j --output /dev/null/xyzzy -- true",
    "rackem submit --name j --container-image /xyzzy/image.sqsh --container-mounts /xyzzy:/xyzzy --container-name xyzzy -- true",
    "rackem submit --name j --env A=xyzzy --env xyzzy=b -- sh -c 'echo $A; exit 3'",
    "printf '#!/xyzzy/shell\\n' | sbatch -J j --error /dev/null/xyzzy",
    "srun -J j /xyzzy/step || true",
];

/// Those that show a failure or a trouble. `JOB` stands for each job's id.
const TELLING: [&str; 11] = [
    "rackem job JOB",
    "rackem job JOB --json",
    "rackem why JOB --json",
    "rackem jobs --all",
    "rackem jobs --all --json",
    "rackem events --last 1000 --kind job --json",
    "rackem events --last 1000 --kind node --json",
    "rackem nodes --json",
    "rackem wait 1 || true",
    "sinfo -R -o %E",
    "scontrol show node",
];
const OTHERS: [&str; 12] = [
    "rackem logs JOB || true",
    "rackem audit || true",
    "rackem report --json",
    "rackem capacity --json",
    "rackem cluster status --json",
    "rackem doctor cluster || true",
    "rackem reservation list --json",
    "rackem update JOB --name k || true",
    "scontrol show job JOB",
    "squeue --states all -o '%i %j %r %R %o %Z %k'",
    "sacct --allusers --duplicates -P -o JobID,JobName,State,Reason,WorkDir,Comment,FailedNode",
    "rackem whoami",
];

/// All that this client file can read of jobs 1 to `last`: each way to read, and what came.
fn read_all(cluster: &Cluster, client_file: &Path, last: u64) -> Vec<(String, String)> {
    let mut read = Vec::new();
    for line in TELLING.into_iter().chain(OTHERS) {
        let ids = if line.contains("JOB") { 1..=last } else { 1..=1 };
        let script = Vec::from_iter(ids.map(|id| line.replace("JOB", &id.to_string()))).join("\n");
        let ran = Ran::of(slurm::command(cluster, &script).env("RACKEM_CONFIG", client_file));
        read.push((line.to_owned(), ran.stderr.clone() + &ran.ok()));
    }
    let config = Config::load(client_file).unwrap();
    let routes = rackem_server::web::PATHS.into_iter().chain(rackem_server::metrics::PATHS);
    for route in routes.filter(|route| !route.contains('{')) {
        let https = cluster.https("c1", &config.token);
        let phases = ["", "finished"].into_iter().cycle();
        let calls = (1..=last)
            .zip(phases)
            .map(|(id, phase)| format!("GET {route}?id={id}&attempt=1&phase={phase}&name=r1t0{id}&find=x"));
        read.push((route.to_owned(), calls.map(|call| https.call_as_bearer(&call, "").1).collect()));
    }
    let client = Client::new(config).unwrap();
    let watched = block_on(async {
        let mut all = Vec::new();
        for id in 1..=last {
            all.push(client.watch(id).try_next().await.unwrap());
        }
        all
    });
    read.push(("watch".into(), format!("{watched:?}")));
    read
}

#[test]
fn another_user_reads_nothing_private_of_a_job() {
    let cluster = Cluster::start("--trays 4", "node_backoff = '10m'");
    cluster.rackem("slurm install bin").ok();
    let node_says = |name: &str, text: &str| {
        until(text, || cluster.node(name)["reason"].as_str().is_some_and(|reason| reason.contains(text)).then_some(()));
    };
    for (id, line) in (1..).zip(FAILING) {
        slurm::sh(&cluster, line).ok();
        let job = until("the job has failed", || Some(cluster.job(id)).filter(|job| job["state"] == "failed"));
        assert!(job["attempts"].to_string().contains(SECRET), "{job:#}");
    }

    // What a node quotes: a job's failure to start, an epilog's words, and the name of the process that met an Xid.
    for (node, script) in [("r1t01", "prolog"), ("r1t02", "epilog")] {
        cluster.rackem(&format!("dev fault {node} repair fails")).ok();
        write_program(&cluster, &format!("dev/trays/{node}/{script}/tell"), &format!("echo /{SECRET}; exit 1"));
        cluster.submit(&format!("--name j --nodelist {node}"), &format!(": {SECRET}"));
        node_says(node, SECRET);
    }
    cluster.rackem("dev fault r1t03 repair fails").ok();
    let last = cluster.submit("--name j --nodelist r1t03", &format!(": {SECRET}; {}", wait_for("never")));
    cluster.reach(last, "running");
    Ran::of(cluster.command("dev fault r1t03 xid 79").arg(format!("pid=7, name={SECRET}, GPU has fallen off"))).ok();
    node_says("r1t03", "needs a person");

    let stranger = read_all(&cluster, &cluster.user("stranger"), last);
    let leaks = Vec::from_iter(stranger.iter().filter(|(_, text)| text.contains(SECRET)));
    assert!(leaks.is_empty(), "{leaks:#?}");
    assert!(stranger[0].1.contains(": it failed"), "{}", stranger[0].1);

    // The same reads do find it for an operator, and the job's own parts for its owner.
    let operator = read_all(&cluster, &cluster.path("dev/client.toml"), last);
    let telling = TELLING.into_iter().chain([
        "/web/v1/job",
        "/web/v1/queue",
        "/web/v1/racks",
        "/web/v1/node",
        "/web/v1/events",
        "/web/v1/history",
        "watch",
    ]);
    for way in telling {
        let (_, text) = operator.iter().find(|(one, _)| one == way).unwrap();
        assert!(text.contains(SECRET), "{way}: {text}");
    }
    let owner = cluster.user(cluster.job(1)["user"].as_str().unwrap());
    for words in ["job 1", "why 1", "events --job 1"] {
        assert!(Ran::of(cluster.command(words).env("RACKEM_CONFIG", &owner)).ok().contains(SECRET), "{words}");
    }

    // The process that met the Xid may be anyone's, so the owner of a job that it stopped is not told its name.
    let as_owner = |words: &str| Ran::of(cluster.command(words).env("RACKEM_CONFIG", &owner)).ok();
    let name = format!("name={SECRET}");
    for words in [format!("job {last} --json"), format!("events --job {last}")] {
        assert!(cluster.rackem(&words).ok().contains(&name), "{words}");
        let text = as_owner(&words);
        assert!(text.contains("Xid 79") && !text.contains(&name), "{words}: {text}");
    }
    assert!(as_owner(&format!("job {} --json", last - 2)).contains(&format!("the prolog failed: /{SECRET}")));

    Ran::of(cluster.command("node drain r1t04 --reason").arg("new prolog: name=a")).ok();
    assert!(as_owner("nodes --json").contains("new prolog: name=a"));
}
