//! A cluster installed as the manual says, with a loopback address for each controller's host.

use std::collections::BTreeMap;
use std::process::Command;

use rackem_stand_ins as stand_in;
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::*;

pub struct Site {
    running: BTreeMap<String, Running>,
    /// Stands for `10.0.0`.
    network: String,
    trays: Vec<String>,
    pub cluster: Cluster,
}

impl std::ops::Deref for Site {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Site {
    /// Makes the folders of `c1` to `c3`, and of this many trays. `flags` go to `cluster init`.
    pub fn install(trays: u32, policy: &str, flags: &str) -> Site {
        let network = format!("127.{}.{}", rand::random_range(1..255), rand::random::<u8>());
        let trays: Vec<_> = (1..=trays).map(|slot| format!("r1t{slot:02}")).collect();
        let site = Site { running: BTreeMap::new(), network, trays, cluster: Cluster::unstarted(policy) };
        site.rackem(&site.init_command(flags)).ok();
        let made_up = site.trays.iter().map(|name| stand_in::Tray {
            folder: site.path(&format!("dev/nodes/{name}")),
            stand_ins: site.path(&format!("dev/trays/{name}")),
            rack: 1,
            block: "r1".into(),
            imex_channels: 2_048,
        });
        stand_in::write(&made_up.collect::<Vec<_>>(), &site.config().endpoints, true).unwrap();
        std::fs::create_dir(site.path("dev/logs")).unwrap();
        site
    }

    pub fn init_command(&self, flags: &str) -> String {
        let controllers = (1..=3).map(|n| format!("--controller c{n}={}", self.host(n))).collect::<Vec<_>>().join(" ");
        format!("cluster init --dir dev --config config.toml {controllers} --nodes={} {flags}", self.trays.join(","))
    }

    pub fn start(trays: u32, policy: &str) -> Site {
        let mut site = Site::install(trays, policy, "");
        ["c1", "c2", "c3"].into_iter().for_each(|name| site.up(name));
        site.start_trays();
        site
    }

    pub fn start_trays(&mut self) {
        self.trays.clone().iter().for_each(|name| self.up(name));
        let is_ready = |node: &&Value| node["state"] == "ready";
        let ready = || self.json("nodes").as_array().unwrap().iter().filter(is_ready).count();
        until("every tray is ready", || (ready() == self.trays.len()).then_some(()));
    }

    pub fn host(&self, number: u32) -> String {
        format!("{}.{number}", self.network)
    }

    pub fn up(&mut self, name: &str) {
        self.up_with(name, "", |_| {});
    }

    pub fn up_with(&mut self, name: &str, flags: &str, adjust: impl FnOnce(&mut Command)) {
        let mut command = self.command(&match name.starts_with('c') {
            true => format!("controller --dir dev/controllers/{name} --snapshot-every 20 {flags}"),
            false => format!("node-daemon --dir dev/nodes/{name} {flags}"),
        });
        adjust(&mut command);
        let log = std::fs::File::options().create(true).append(true).open(self.path(&format!("dev/logs/{name}.log")));
        self.running.insert(name.to_owned(), Running(command.stderr(log.unwrap()).spawn().unwrap()));
    }

    pub fn pid(&self, name: &str) -> u32 {
        self.running[name].0.id()
    }

    /// Waits until the process has ended, and gives its status.
    pub fn ended(&mut self, name: &str) -> Option<i32> {
        let mut process = self.running.remove(name).unwrap();
        until(&format!("{name} has ended"), || process.0.try_wait().unwrap()).code()
    }

    pub fn down(&mut self, name: &str, how: Signal) -> Option<i32> {
        signal(self.pid(name), how);
        self.ended(name)
    }

    #[track_caller]
    pub fn logs(&self, name: &str, text: &str) {
        until(&format!("{name} logs {text:?}"), || {
            self.read(&format!("dev/logs/{name}.log")).contains(text).then_some(())
        });
    }

    /// Waits until these, and no others, are voters with one state.
    #[track_caller]
    pub fn settle(&self, names: &[&str]) {
        until(&format!("the voters are {names:?}"), || {
            let all = self.json("cluster status")["controllers"].as_array().unwrap().clone();
            let votes = |one: &Value| one["role"] == "leader" || one["role"] == "follower";
            (all.iter().all(votes) && all.iter().map(|one| &one["name"]).eq(names)).then_some(())
        });
        self.converge();
    }

    /// Runs the runbook's one block that has this text, as if on this controller's host.
    #[track_caller]
    pub fn runbook(&self, text: &str, on: &str) -> Ran {
        let found: Vec<_> =
            blocks("docs/operator/runbook.md", "sh").into_iter().filter(|block| block.contains(text)).collect();
        let [block] = &found[..] else { panic!("{} blocks have {text:?}", found.len()) };
        let script = block.replace("/var/lib/rackem/controller", &format!("dev/controllers/{on}"));
        Ran::of(&mut self.shell(&script.replace("10.0.0", &self.network)))
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.running.values_mut().for_each(|process| drop(process.0.kill()));
        self.running.clear();
        let stops = self.trays.iter().map(|name| rackem_node_daemon::stop_all(self.path(&format!("dev/nodes/{name}"))));
        block_on(futures_util::future::join_all(stops));
    }
}
