//! The events: their order, their filters, and followers that meet trouble.

use std::fs::File;
use std::process::Command;

use futures_util::TryStreamExt;
use rackem_client::Submission;
use rackem_client::api::{Event, WatchEventsRequest};
use serde_json::{Value, json};

use crate::harness::*;
use crate::site::Site;

fn kinds(events: &Value) -> Vec<&str> {
    events.as_array().unwrap().iter().map(|event| event["kind"].as_str().unwrap()).collect()
}

/// Its output goes to the files `followed` and `followed.err`.
fn follow(cluster: &Cluster, command: &mut Command) -> Running {
    let [out, err] = ["followed", "followed.err"].map(|name| File::create(cluster.path(name)).unwrap());
    let follower = Running(command.stdout(out).stderr(err).spawn().unwrap());
    cluster.lines("followed", 1);
    follower
}

#[test]
fn a_follower_loses_and_repeats_nothing_through_leader_kills() {
    const JOBS: usize = 30;
    let cluster = Cluster::start("--trays 1 --controllers 3", "");
    let _follower = follow(&cluster, &mut cluster.command("events -f --json --since 1h"));
    let mut killed = Vec::new();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            let submitting = scope.spawn(|| (0..JOBS / 2).for_each(|_| _ = cluster.submit("--hold", "true")));
            let (seen, leader) = (cluster.read("followed").lines().count(), cluster.leader());
            until("events are flowing", || {
                (submitting.is_finished() || cluster.read("followed").lines().count() > seen + 4).then_some(())
            });
            cluster.kill(&leader);
            submitting.join().unwrap();
            killed.push((leader.clone(), cluster.leader()));
            cluster.restart(&leader);
        }
    });
    cluster.rackem("node drain r1t01 --reason the-end").ok();
    let text = until("the follower has it all", || {
        Some(cluster.read("followed")).filter(|text| text.contains("the-end") && text.ends_with('\n'))
    });

    let followed: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(followed, cluster.json("events --since 1h").as_array().unwrap()[..followed.len()]);
    let of = |kind: &'static str| followed.iter().filter(move |event| event["kind"] == kind);
    assert!(of("job.submitted").map(|event| event["job"].as_u64().unwrap()).eq(1..=JOBS as u64));
    for (old, new) in killed {
        assert!(old != new && of("leader.elected").any(|event| event["target"] == new), "{text}");
    }
    assert_eq!(cluster.read("followed.err"), "");
}

#[test]
fn they_tell_what_happens_to_whoever_has_a_token() {
    let cluster = Cluster::start("--trays 2", "grace = '1s'");
    let ada = cluster.user("ada");
    let mut follower = follow(&cluster, cluster.command("events -f").env("RACKEM_CONFIG", &ada));

    let id = cluster.submit("--nodelist r1t02", &format!("{}; echo hush; exit 3", wait_for("go")));
    cluster.reach(id, "running");
    cluster.rackem("requeue 1").ok();
    cluster.reach_attempt(id, 2, "running");
    cluster.rackem("node drain r1t02 --reason fan").ok();
    cluster.write("go", "");
    cluster.reach(id, "failed");
    cluster.reach_node("r1t02", "drained");
    let life = cluster.json("events --job 1");
    let attempt = ["job.preparing", "job.running", "job.stopping"];
    // One log entry may stop an attempt and end it.
    let expected = [&["job.submitted"], &attempt[..], &["job.requeued"], &attempt[..2], &["job.failed"]].concat();
    let mut seen = kinds(&life);
    let last = seen.len() - 1;
    if seen[last - 1] == "job.stopping" {
        seen.remove(last - 1);
    }
    assert_eq!(seen, expected);
    assert_eq!(json!([life[last]["attempt"], life[last]["exit_code"], life[last]["nodes"]]), json!([2, 3, ["r1t02"]]));
    let drains = cluster.json("events --node r1t02 --kind node.draining,node.drained");
    assert!(kinds(&drains) == ["node.draining", "node.drained"] && drains[0]["detail"] == "fan", "{drains:#}");
    assert_eq!(cluster.json("events --node r1t01 --kind job"), json!([]));
    assert_eq!(cluster.json("events --user ada"), json!([]));

    cluster.rackem("node drain r1t01 --reason \x1b[2J").ok();
    cluster.rackem("reservation create --nodes r1t01 --start +1h --duration 1h").ok();
    cluster.rackem("reservation delete 1").ok();
    cluster.write("new.toml", "policy.grace = '2s'");
    cluster.rackem("config apply new.toml").ok();
    cluster.write("topology.conf", "BlockName=r1 Nodes=r1t01\nBlockName=b Nodes=r1t02");
    cluster.rackem("topology apply topology.conf").ok();
    let cursor = life[last]["cursor"].as_str().unwrap();
    let later =
        cluster.json(&format!("events --after {cursor} --kind job,reservation,config,topology.applied,node.moved"));
    let expected = ["reservation.created", "reservation.deleted", "config.changed", "topology.applied", "node.moved"];
    assert_eq!(kinds(&later), expected);
    assert_eq!(kinds(&cluster.json("events --last 1 --kind reservation")), ["reservation.deleted"]);
    let shown =
        until("the follower has it", || Some(cluster.read("followed")).filter(|text| text.contains("node.moved")));
    assert!(shown.contains("job.failed") && !shown.contains("hush") && !shown.contains('\x1b'), "{shown}");

    cluster.rackem("events --kind jobs").fails(2, "is not one of job, node,");
    for bad in ["soon", "1-999999-1", "9-1-1"] {
        cluster.rackem(&format!("events --after {bad}")).fails(2, "the cursor is not one");
    }
    let tokens = cluster.json("token list");
    let token = tokens.as_array().unwrap().iter().find(|token| token["user"] == "ada").unwrap();
    cluster.rackem(&format!("token revoke {}", token["id"].as_str().unwrap())).ok();
    cluster.rackem("node resume r1t02").ok();
    assert_eq!(until("the follower has ended", || follower.0.try_wait().unwrap()).code(), Some(1));
    assert!(cluster.read("followed.err").contains("token"));
}

#[test]
fn a_reader_that_is_too_far_behind_is_told_so() {
    let site = Site::start(1, "history = '1s'");
    site.submit("--hold", "true");
    let after = until("there is an event to go on from", || {
        site.rackem("node drain r1t01").ok();
        site.rackem("node resume r1t01").ok();
        site.json("events --last 1")[0]["cursor"].as_str().map(String::from)
    });
    let request =
        WatchEventsRequest { after: after.clone(), kinds: vec!["job.submitted".into()], ..Default::default() };
    until("the stream has a gap in place of job 2, and goes on to the last job", || {
        let mut job = Submission::new(["true"]).working_dir("/").unwrap();
        job.held = true;
        let (last, events): (u64, Vec<Event>) = block_on(async {
            let client = site.client();
            (client.submit(job).await.unwrap().job_id, client.events(request.clone()).try_collect().await.unwrap())
        });
        let ids = Vec::from_iter(events.iter().filter_map(|event| event.job_id));
        let has_gap = events.iter().any(|event| event.kind == rackem_client::GAP);
        assert!(has_gap || ids.iter().copied().eq(2..=last), "jobs are missing, and nothing says so: {ids:?}");
        (!ids.contains(&2) && ids.last() == Some(&last)).then_some(())
    });
    let ran = site.rackem(&format!("events --after {after}"));
    assert!(ran.status == 0 && ran.stderr.contains("no longer kept") && ran.stdout.contains("  gap  "), "{ran:?}");
}
