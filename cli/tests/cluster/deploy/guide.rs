//! docs/operator/install.md, followed block by block; and then what its systemd units promise.

use rackem_topology::hostlist;
use serde_json::Value;

use super::docker::block_with;
use super::hosts::*;
use crate::harness::*;

const GUIDE: &str = "docs/operator/install.md";
const FULL_SIZE: &str = "r[1-8]t[01-18]";

struct Site {
    hosts: Hosts,
    trays: String,
}

impl Site {
    /// In a shell in which the operator has typed the guide's names and its function. The binary is built already.
    #[track_caller]
    fn operate(&self, script: &str) -> String {
        let names = block_with(GUIDE, FULL_SIZE).replace(FULL_SIZE, &self.trays);
        let start =
            "cargo() { :; }; export -f cargo; cd rackem; export RACKEM_RETRY_FOR=120s DPKG_DEB_COMPRESSOR_LEVEL=1";
        self.hosts.run(OPERATOR, "admin", &format!("{start}\n{names}\n{script}"))
    }

    fn json(&self, words: &str) -> Value {
        self.operate(&format!("rackem {words} --json")).parse().unwrap()
    }

    fn await_trays(&self) {
        let all = hostlist::expand(&self.trays).unwrap().len();
        let is_ready = |node: &&Value| node["state"] == "ready" && node["isolation"] == "enforced";
        let ready = || self.json("nodes").as_array().unwrap().iter().filter(is_ready).count();
        until("every tray is ready", || (ready() == all).then_some(()));
    }

    fn await_controllers(&self) {
        until("three controllers are level", || {
            let all = self.json("cluster status")["controllers"].as_array()?.clone();
            let is_level = |one: &Value| one["state_hash"].is_string() && one["state_hash"] == all[0]["state_hash"];
            (all.iter().filter(|one| is_level(one) && one["role"] != "learner").count() == 3).then_some(())
        });
    }

    fn follow_the_guide(&self) {
        let steps = blocks(GUIDE, "sh");
        for block in steps.iter().skip(1).take_while(|block| !block.contains("systemctl restart")) {
            // A person would look again until all is as the guide says.
            if block.starts_with("rackem nodes") {
                self.await_trays();
            } else if block.starts_with("rackem cluster status") {
                self.await_controllers();
            }
            println!("{}", block.lines().next().unwrap());
            self.operate(block);
        }
    }
}

fn the_racks_are_blocks(site: &Site) {
    for node in site.json("nodes").as_array().unwrap() {
        assert_eq!(node["block"].as_str(), node["name"].as_str().unwrap().split('t').next(), "{node}");
        assert!(node["nvlink_domain"].is_string(), "{node}");
    }
}

fn every_user_logs_in_with_no_operator(site: &Site) {
    let users = Vec::from_iter((0..USERS).map(user)).join(" ");
    site.hosts.run(
        "root",
        "login1",
        &format!("echo {users} | xargs -n 1 -P 4 sh -c 'runuser -l $0 -c \"rackem login\"'"),
    );
    let tokens = site.json("token list");
    let has_token = |name: &String| tokens.as_array().unwrap().iter().any(|token| token["user"] == **name);
    assert_eq!((0..USERS).map(user).filter(has_token).count(), USERS);

    let last = user(USERS - 1);
    assert_eq!(site.hosts.run(&last, "login1", "srun -Q -A speech -t 5 id -un"), format!("{last}\n"));
    Ran::of(&mut site.hosts.shell(&last, "login1", "rackem submit --account nlp -- true")).fails(1, "nlp");
}

/// The last user moves from speech to vision on the login node. The cluster notices while the other checks run.
fn a_user_changes_teams(site: &Site) {
    let last = user(USERS - 1);
    site.hosts.run(
        "root",
        "login1",
        &format!("sed -i -e '/^speech:/s/,{last}$//' -e '/^vision:/s/$/,{last}/' /etc/group"),
    );
}

fn the_budgets_have_followed(site: &Site) {
    let submit = |team: &str| {
        Ran::of(&mut site.hosts.shell(&user(USERS - 1), "login1", &format!("rackem submit --account {team} -- true")))
    };
    until("the user may charge the new team", || (submit("vision").status == 0).then_some(()));
    until("the user has left the old one", || submit("speech").stderr.contains("only its members").then_some(()));
}

fn a_job_outlives_every_daemon(site: &Site) {
    let script = "cat /proc/self/cgroup >before.$RANK; until [ -e finish ]; do sleep 0.2; done
                  diff /proc/self/cgroup before.$RANK && grep -c ^0::/rackem/job- before.$RANK";
    let submit = format!("rackem submit --account nlp --nodelist r1t01,r1t02 -N 2 --time 15m -- sh -c '{script}'");
    let job = site.hosts.run("ada", "login1", &submit).trim().to_owned();
    until("the job runs", || (site.json(&format!("job {job}"))["state"] == "running").then_some(()));
    Ran::of(&mut site.hosts.shell(&user(1), "login1", &format!("scancel {job}"))).fails(1, &job);

    let daemon = |tray| site.hosts.run("root", tray, "systemctl show --value -p MainPID rackem-node");
    let before = ["r1t01", "r1t02"].map(daemon);
    site.operate(&block_with(GUIDE, "systemctl restart"));
    let upgraded = ["r1t01", "r1t02"].map(daemon);
    assert!(before[0] != upgraded[0] && before[1] != upgraded[1]);

    site.hosts.run("root", "r1t01", "systemctl stop rackem-node; systemctl daemon-reload; systemctl start rackem-node");
    site.hosts.run("root", "r1t02", &format!("kill -KILL {}", upgraded[1]));
    until("systemd starts another", || Some(daemon("r1t02")).filter(|pid| *pid != upgraded[1] && pid != "0\n"));

    site.hosts.write_in_home("ada", "finish");
    let output = format!("rackem wait --timeout 2m {job}; rackem logs {job} --rank 0; rackem logs {job} --rank 1");
    assert_eq!(site.hosts.run("ada", "login1", &output), "1\n1\n");
    assert_eq!(site.json(&format!("job {job}"))["attempt"], 1);
}

fn root_replaces_a_wiped_controller(site: &Site) {
    site.operate("on ctl2 'systemctl stop rackem-controller; rm -r /var/lib/rackem/controller'");
    site.operate(&block_with(GUIDE, "cluster add"));
    site.await_controllers();
}

fn the_package_stands_alone(site: &Site) {
    let packages = format!("~{OPERATOR}/rackem/target/deb*/*.deb");
    site.hosts.run("root", "admin", &format!("dpkg -i {packages}"));
    // One tray: a container gets too small a share of a busy host for the demo's 39 processes.
    let local = "rackem dev --dir local --racks 1 --trays 1 --controllers 1 >&2 &
                 until [ -e local/client.toml ]; do kill -0 $!; sleep 0.1; done
                 RACKEM_CONFIG=local/client.toml rackem run -- printenv RACKEM_NODE; kill $!; wait";
    assert_eq!(site.hosts.run("ada", "admin", local), "r1t01\n");
    let parts = "id=$(readelf -n /usr/bin/rackem | awk '/Build ID/ { print $3 }')
                 test -s /usr/lib/debug/.build-id/${id:0:2}/${id:2}.debug
                 for check in nccl dcgm pytorch.py; do test -x /usr/share/rackem/checks/$check; done
                 . /usr/share/bash-completion/completions/rackem; complete -p rackem; squeue --version";
    assert!(site.hosts.run("ada", "admin", parts).contains("(rackem "));

    let purge = "echo state >/var/lib/rackem/kept; dpkg --purge rackem rackem-slurm rackem-dbgsym >/dev/null 2>&1
                 test ! -e /usr/bin/rackem; cat /var/lib/rackem/kept";
    assert_eq!(site.hosts.run("root", "admin", purge), "state\n");
}

fn the_topology_service_runs(site: &Site) {
    site.hosts.run("root", "admin", &format!("cd ~{OPERATOR}/rackem; deploy/systemd/install target/release/rackem"));
    site.hosts.run("root", "admin", "systemctl enable --now rackem-topology");
    let call = block_with("docs/operator/discovery.md", "/v1/generate");
    let answer = until("it answers", || {
        Some(Ran::of(&mut site.hosts.shell("root", "admin", &call))).filter(|ran| ran.status == 0)
    });
    assert!(answer.stdout.contains("SwitchName="), "{answer:?}");
}

/// `RACKEM_TEST_TRAYS='r[1-8]t[01-18]'` runs it at the guide's own size.
#[test]
#[ignore = "needs root, Docker and mmdebstrap"]
fn the_install_guide_works_word_for_word() {
    let trays = std::env::var("RACKEM_TEST_TRAYS").unwrap_or("r[1-2]t[01-02]".into());
    let site = Site { hosts: Hosts::boot(&format!("admin,ctl[1-3],login1,{trays}")), trays };
    site.follow_the_guide();
    the_racks_are_blocks(&site);
    every_user_logs_in_with_no_operator(&site);
    a_user_changes_teams(&site);
    super::ssh::sessions_are_confined_to_jobs(&site.hosts);
    a_job_outlives_every_daemon(&site);
    root_replaces_a_wiped_controller(&site);
    the_budgets_have_followed(&site);
    super::repair::a_failed_tray_returns_by_itself(&site.hosts);
    super::ssh::nobody_is_locked_out_for_good(&site.hosts);
    the_package_stands_alone(&site);
    the_topology_service_runs(&site);
}
