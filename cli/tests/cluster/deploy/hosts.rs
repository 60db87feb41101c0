//! A site before rackem comes to it: machines that run systemd and sshd, with the same users and one /home.

use std::fs;
use std::process::Command;

use rackem_topology::hostlist;
use tempfile::TempDir;

use super::docker::*;
use crate::harness::*;

pub const TEAMS: [&str; 3] = ["nlp", "vision", "speech"];
pub const USERS: usize = 150;
/// Has the source in `~/rackem`, and may be root everywhere through ssh.
pub const OPERATOR: &str = "op";

pub fn user(number: usize) -> String {
    if number == 0 { "ada".into() } else { format!("user{number}") }
}

pub struct Hosts {
    names: Vec<String>,
    /// First, so that the containers end before their folders are removed.
    network: Network,
    site: TempDir,
    _checkout: TempDir,
}

impl Hosts {
    /// Those named as `r1t01` is get stand-ins for four GPUs and their driver.
    pub fn boot(hosts: &str) -> Hosts {
        let (site, checkout) = (tempfile::tempdir().unwrap(), checkout());
        let names = Vec::from_iter((0..USERS).map(user).chain([OPERATOR.into()]));
        // The first team is its users' primary group, so its own entry lists nobody.
        let passwd = names.iter().enumerate().map(|(number, name)| {
            let gid = if number < USERS && number.is_multiple_of(TEAMS.len()) { 3_000 } else { 100 };
            format!("{name}:*:{}:{gid}::/home/{name}:/bin/bash\n", 2_000 + number)
        });
        fs::write(site.path().join("passwd"), passwd.collect::<String>()).unwrap();
        let groups = TEAMS.iter().enumerate().map(|(team, name)| {
            let members = Vec::from_iter((team..USERS).step_by(TEAMS.len()).filter(|_| team > 0).map(user));
            format!("{name}:x:{}:{}\n", 3_000 + team, members.join(","))
        });
        fs::write(site.path().join("group"), groups.collect::<String>()).unwrap();
        fs::copy(source("cli/tests/cluster/deploy/boot"), site.path().join("boot")).unwrap();
        fs::create_dir(site.path().join("home")).unwrap();
        compile("nvml.c", site.path());

        let (network, at, clone) = (Network::create(), site.path().display(), checkout.path().display());
        let home = format!(
            "ssh-keygen -q -t ed25519 -N '' -f /site/key; cat /site/passwd >>/etc/passwd
             for name in {}; do install -d -m 700 -o $name /home/$name; done
             cd /home/{OPERATOR}; cp -r /clone rackem; install -D -m 600 /site/key .ssh/id_ed25519
             echo \"* $(cat /etc/ssh/ssh_host_ed25519_key.pub)\" >.ssh/known_hosts; chown -R {OPERATOR} .",
            names.join(" ")
        );
        let mounts = format!("-v {at}:/site -v {at}/home:/home -v {clone}:/clone:ro");
        Ran::of(docker(&format!("run --rm --network none {mounts} {} sh -ec", *BASE)).arg(home)).ok();

        let names = hostlist::expand(hosts).unwrap();
        for name in &names {
            // Not privileged: it has none of the host's devices, and /proc/sys and /sys stay read-only.
            let options = format!(
                "--name {} --hostname {name} --network-alias {name} {} --cgroupns private --cap-add SYS_ADMIN
                 --security-opt apparmor=unconfined --tmpfs /run:exec --tmpfs /run/lock -v {at}:/site:ro -v {at}/home:/home",
                network.container(name),
                network.options()
            );
            // The stand-in channels' major, behind which there is no driver.
            let channels = "--device-cgroup-rule=c 121:* rwm";
            Ran::of(docker(&format!("run --detach {options}")).args([channels, &BASE, "/site/boot"])).ok();
        }
        let hosts = Hosts { names, network, site, _checkout: checkout };
        for name in &hosts.names {
            let is_up = || Ran::of(&mut hosts.shell("root", name, "systemctl is-active ssh multi-user.target")).stdout;
            until(&format!("{name} is up"), || (is_up() == "active\nactive\n").then_some(()));
        }
        hosts
    }

    /// A script that stops at the first failure, in the user's home.
    pub fn shell(&self, user: &str, host: &str, script: &str) -> Command {
        let mut command = docker(&format!("exec --user {user} {} timeout 900", self.network.container(host)));
        command.args(["bash", "-leo", "pipefail", "-c", &format!("cd\n{script}")]);
        command
    }

    #[track_caller]
    pub fn run(&self, user: &str, host: &str, script: &str) -> String {
        Ran::of(&mut self.shell(user, host, script)).ok()
    }

    pub fn write_in_home(&self, user: &str, name: &str) {
        fs::write(self.site.path().join("home").join(user).join(name), "").unwrap();
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for name in self.names.iter().filter(|_| std::thread::panicking()).take(12) {
            eprintln!("--- {name}\n{}", Ran::of(&mut self.shell("root", name, "journalctl -n 15 -u 'rackem*'")).stdout);
        }
    }
}
