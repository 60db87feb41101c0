//! The audit trail: what it says, who may read it, and what it survives.

use rackem_client::api::ListAuditRequest;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;
use crate::site::Site;

const FOUNDERS: [&str; 3] = ["c1", "c2", "c3"];

fn trail(cluster: &Cluster, flags: &str) -> Vec<Value> {
    cluster.json(&format!("audit --all {flags}")).as_array().unwrap().clone()
}

/// Each entry's action, target and outcome.
fn brief(cluster: &Cluster, flags: &str) -> Vec<String> {
    let words = |entry: &Value| ["action", "target", "outcome"].map(|field| entry[field].as_str().unwrap()).join(" ");
    trail(cluster, flags).iter().map(words).collect()
}

#[test]
fn it_says_who_changed_what() {
    let cluster = Cluster::start("--trays 2", "grace = '1s'");
    let (ada, boss) = (cluster.user("ada"), cluster.rackem("token create --user boss --role operator").ok());
    let boss_file = cluster.client_file("boss.toml", |config| config.token = boss.trim().into());
    let by = |file, words: &str| Ran::of(cluster.command(words).env("RACKEM_CONFIG", file));

    let running = cluster.submit("--name train --env KEY=hush-variable", &format!("{} # hush-script", wait_for("go")));
    for _ in 0..2 {
        assert_eq!(by(&ada, "submit --hold --array 1-3 --request-id once -- echo hush-argument").ok(), "2\n");
    }
    by(&ada, "update 2_2 --priority 5").ok();
    by(&ada, "cancel 1").fails(1, "belongs to");
    by(&boss_file, "cancel 2").ok();
    cluster.reach(running, "running");
    cluster.rackem("exec 1 -- true").ok();
    by(&boss_file, "exec 1 -- /bin/echo hush-step").ok();
    by(&boss_file, "signal 1 CONT").ok();
    by(&boss_file, "node drain r1t[01-02] --reason fan\x1b[2J").ok();
    by(&boss_file, "node resume r1t02").ok();
    by(&boss_file, "reservation create --nodes r1t01 --start +1h --duration 2h").ok();
    by(&boss_file, "reservation delete 1").ok();
    cluster.write("new.toml", &format!("{}\n[budgets.a]\nshare = 2", cluster.read("config.toml").replace("1s", "2s")));
    by(&boss_file, "config apply new.toml --dry-run").ok();
    by(&boss_file, "config apply new.toml").ok();
    cluster.write("topology.conf", "BlockName=r1 Nodes=r1t01\nBlockName=b Nodes=r1t02");
    by(&boss_file, "topology apply topology.conf").ok();
    by(&boss_file, "topology refresh").ok();
    let request = r#"{"provider": {"name": "test"}, "engine": {"name": "graph"}}"#;
    assert_eq!(cluster.https("c1", &boss).call("POST /v1/generate", request).0, 202);

    assert_eq!(
        brief(&cluster, "--user boss"),
        [
            "job.cancel array 2 done",
            "job.exec job 1 begun",
            "job.signal job 1 begun",
            "node.drain r1t[01-02] done",
            "node.resume r1t02 done",
            "reservation.create reservation 1 done",
            "reservation.delete reservation 1 done",
            "config.apply configuration done",
            "topology.apply topology done",
            "topology.refresh topology begun",
            "topology.generate topology begun",
        ]
    );
    let adas = ["job.submit array 2 done", "job.update job 2_2 done", "job.cancel job 1 refused"];
    assert_eq!(brief(&cluster, "--user ada"), adas);
    assert_eq!(brief(&cluster, "--user ada --skip-own-jobs"), adas[2..]);
    assert_eq!(brief(&cluster, "--job 2_3"), ["job.submit array 2 done", "job.cancel array 2 done"]);
    assert_eq!(brief(&cluster, "--node r1t02 --action topology,node.resume,reservation").len(), 2);
    let only = |flags| <[Value; 1]>::try_from(trail(&cluster, flags)).unwrap().into_iter().next().unwrap();
    let (cancel, update) = (only("--user boss --action job.cancel"), only("--action job.update"));
    assert_eq!([&cancel["role"], &cancel["owner"], &update["role"]], ["operator", "ada", "user"]);
    assert_eq!(update["changes"], json!([{"key": "priority", "old": "0", "new": "5"}]));
    assert_eq!(only("--action job.exec")["detail"], "echo, in attempt 1");
    let changes = only("--user boss --action config")["changes"].as_array().unwrap().clone();
    assert!(changes.contains(&json!({"key": "policy.grace", "old": "\"1s\"", "new": "\"2s\""})), "{changes:?}");
    assert!(changes.contains(&json!({"key": "budgets.a.share", "old": null, "new": "2"})), "{changes:?}");

    let (all, table) = (trail(&cluster, ""), cluster.rackem("audit").ok());
    assert!(table.contains("array 2 of ada") && table.contains(r#"policy.grace: "1s" -> "2s""#), "{table}");
    assert!(table.contains("fan") && !table.contains('\x1b'), "{table}");
    let events = by(&ada, "events --since 1h --json").ok();
    for text in [json!(all).to_string(), table, events] {
        assert!(text.contains("train") && !text.contains("hush") && !text.contains(boss.trim()), "{text}");
    }

    let at = only("--action node.drain")["at"].as_str().unwrap().to_owned();
    let (earlier, later) = (trail(&cluster, &format!("--until {at}")), trail(&cluster, &format!("--since {at}")));
    assert!(!earlier.is_empty() && later.len() >= 8 && [earlier, later].concat() == all);
    assert_eq!(cluster.json("audit --last 2"), json!(all[all.len() - 2..]));
    let (client, mut ids) = (cluster.client(), Vec::<String>::new());
    block_on(async {
        let page = |ids: &[String]| ListAuditRequest {
            page_token: ids.last().cloned().unwrap_or_default(),
            ..Default::default()
        };
        while let entries @ [_, ..] = &client.audit(page(&ids), 3).await.unwrap().value[..] {
            ids.extend(entries.iter().map(|entry| entry.id.clone()));
        }
    });
    assert!(all.iter().rev().map(|entry| entry["id"].as_str().unwrap()).eq(&ids));

    by(&ada, "audit").fails(1, "only an operator");
    cluster.rackem("audit --action node.drian").fails(2, "is not one of node.drain, node.resume");
    cluster.rackem("audit --since 1h --until 2h").fails(2, "the period is empty");
    for block in blocks("docs/operator/audit.md", "sh").iter().filter(|block| !block.contains(" -f")) {
        assert!(Ran::of(&mut cluster.shell(block)).ok().contains("TIME"), "{block}");
    }
}

#[test]
fn it_survives_failover_compaction_a_new_member_a_restore_and_a_recovery() {
    let mut site = Site::start(1, "");
    site.rackem("node drain r1t01 --reason early").ok();
    until("every log has been compacted", || {
        site.submit("--hold", "true");
        let controllers = site.json("cluster status")["controllers"].as_array().unwrap().clone();
        controllers.iter().all(|one| !one["purged"].is_null()).then_some(())
    });
    let first = trail(&site, "");
    assert_eq!(first[0]["action"], "cluster.init");

    let leader = site.leader();
    site.down(&leader, Signal::KILL);
    assert_eq!(trail(&site, ""), first);
    std::fs::remove_dir_all(site.path(&format!("dev/controllers/{leader}/store"))).unwrap();
    site.rackem(&format!("cluster add {leader} --replace --dir dev/controllers/{leader}")).ok();
    site.up(&leader);
    site.settle(&FOUNDERS);
    site.logs(&leader, "installed a snapshot");
    until("the new member answers", || {
        site.rackem(&format!("cluster transfer {leader}"));
        assert_eq!(trail(&site, "")[..first.len()], first);
        (site.leader() == leader).then_some(())
    });

    site.runbook("cluster backup", "c1").ok();
    let backed_up = trail(&site, "");
    site.rackem("node resume r1t01").ok();
    let cursor = site.json("events --last 1")[0]["cursor"].as_str().unwrap().to_owned();
    FOUNDERS.into_iter().for_each(|name| _ = site.down(name, Signal::KILL));
    site.runbook("cluster restore", "c1").ok();
    Ran::of(&mut site.shell("mv dev/controllers old; mv restored/controllers dev")).ok();
    FOUNDERS.into_iter().for_each(|name| site.up(name));
    site.settle(&FOUNDERS);
    assert_eq!(site.json(&format!("events --after {cursor}"))[0]["kind"], "cluster.restored");

    FOUNDERS.into_iter().for_each(|name| _ = site.down(name, Signal::KILL));
    site.runbook("cluster recover", "c1").ok();
    site.up("c1");
    assert_eq!(trail(&site, "")[..backed_up.len()], backed_up);
    // A command that is tried again may be begun twice.
    let mut deeds = brief(&site, "--action cluster,node").split_off(1);
    deeds.dedup();
    deeds.retain(|deed| !deed.starts_with("cluster.transfer"));
    let added = format!("cluster.add {leader} begun");
    let later = ["cluster.backup cluster begun", "cluster.restore cluster done", "cluster.recover cluster done"];
    assert_eq!(deeds, [&["node.drain r1t01 done", &added][..], &later].concat());
    let members = site.json("events --kind controller --last 3");
    let kinds = Vec::from_iter(members.as_array().unwrap().iter().map(|event| event["kind"].as_str().unwrap()));
    assert!(kinds.len() == 3 && kinds[2] == "controller.voting" && members[2]["target"] == leader, "{members:#}");
}

#[test]
fn a_transfer_and_a_removal_are_recorded_and_their_refusals_are_not() {
    let cluster = Cluster::start("--trays 1 --controllers 3", "");
    cluster.rackem("cluster transfer c9").fails(1, "no controller c9");
    cluster.converge();
    cluster.rackem("cluster transfer").ok();
    cluster.rackem("cluster remove c3").ok();
    let mut actions = Vec::from_iter(trail(&cluster, "--action cluster").iter().map(|entry| entry["action"].clone()));
    actions.dedup();
    assert_eq!(actions, ["cluster.init", "cluster.transfer", "cluster.remove"]);
    assert!(trail(&cluster, "").iter().all(|entry| entry["target"] != "c9"));
    assert_eq!(cluster.json("events --kind controller.removed")[0]["target"], "c3");
}
