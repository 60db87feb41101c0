//! Join tokens, certificates from their issue to their end, and logging in.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::*;
use crate::site::Site;

impl Cluster {
    /// `invitation` goes to `cluster join-token`, and `flags` to `enrol`, which gets no client file.
    pub fn enrol(&self, invitation: &str, flags: &str) -> Ran {
        let token = self.rackem(&format!("cluster join-token {invitation}")).ok();
        Ran::of(self.command(&format!("enrol {flags}")).env("RACKEM_JOIN_TOKEN", token).env("RACKEM_CONFIG", "/none"))
    }

    fn certificate(&self, name: &str) -> Value {
        self.json("certificate list").as_array().unwrap().iter().find(|one| one["name"] == name).unwrap().clone()
    }

    pub fn login_daemon(&self, folder: &str) -> Running {
        let mut command = self.command(&format!("login-daemon --dir {folder} --socket run/login.sock"));
        let daemon = Running(command.stderr(std::fs::File::create(self.path("login.log")).unwrap()).spawn().unwrap());
        until("the login daemon listens", || self.read("login.log").contains("login daemon started").then_some(()));
        daemon
    }

    /// As someone on a login host, whose home is this folder.
    pub fn at_home(&self, home: &str, mut command: Command) -> Command {
        command.env_remove("RACKEM_CONFIG").env_remove("XDG_CONFIG_HOME").env("HOME", self.path(home));
        command.env("RACKEM_LOGIN_SOCKET", self.path("run/login.sock"));
        command
    }
}

#[test]
fn a_tray_enrols_is_shut_out_and_is_replaced() {
    let mut site = Site::install(1, "node_timeout = '3s'", "");
    ["c1", "c2", "c3"].into_iter().for_each(|name| site.up(name));
    let (own, settings) = ("--name r1t01 --dir dev/nodes/r1t01", site.read("dev/nodes/r1t01/node.toml"));
    std::fs::rename(site.path("dev/nodes/r1t01"), site.path("from-init")).unwrap();
    site.enrol("--nodes r2t[01-18]", own).fails(1, "is for r2t[01-18], and not for r1t01");
    site.enrol("--ttl 1ms", own).fails(1, "expired");
    site.enrol("--role controller", own).fails(1, "for `rackem cluster add`");
    site.enrol("", "--name r1t01 --dir dev/controllers/c1").fails(1, "not that of node r1t01");
    site.rackem("cluster join-token --nodes=").fails(2, "names no host");
    site.enrol("--nodes r1t[01-18]", own).ok();
    assert!(site.read("dev/nodes/r1t01/node.toml").contains(&site.host(2)));
    site.write("dev/nodes/r1t01/node.toml", &settings);
    site.enrol("", "--dir dev/nodes/r1t01").ok();
    site.start_trays();
    assert_eq!(site.rackem("run -- printenv RACKEM_NODE").ok(), "r1t01\n");

    site.enrol("", "--name r1t01 --dir thief").fails(1, "another host is enrolled as node r1t01");
    site.enrol("--replace", "--name r1t01 --dir thief").fails(1, "another host is running as node r1t01");
    site.rackem("certificate revoke r1t[01-02]").fails(1, "no node or login host is called r1t02");
    assert_eq!(site.certificate("r1t01")["state"], "valid");
    site.rackem("certificate revoke r1t[01-02] --unseen").ok();
    site.logs("r1t01", "the certificate of node r1t01 has been revoked");
    site.reach_node("r1t01", "down");
    site.enrol("", own).fails(1, "has been revoked");
    site.enrol("", "--name r1t02 --dir second").fails(1, "has been revoked");

    // The daemon that is running takes up its new key.
    let revoked = site.certificate("r1t01");
    site.enrol("--replace", own).ok();
    site.reach_node("r1t01", "ready");
    assert!(revoked["state"] == "revoked" && site.certificate("r1t01")["key_sha256"] != revoked["key_sha256"]);
    site.down("r1t01", Signal::TERM);
    for file in ["cert.pem", "key.pem"] {
        site.write(&format!("dev/nodes/r1t01/{file}"), &site.read(&format!("from-init/{file}")));
    }
    site.up("r1t01");
    site.logs("r1t01", "is not the one that was last enrolled");
}

#[test]
fn the_cluster_outlives_its_first_certificates_with_no_restart() {
    let mut site = Site::start(1, "[access], certificate_lifetime = '30s'");
    site.enrol("--role login", "--name login1 --dir login").ok();
    let _daemon = site.login_daemon("login");
    let job = site.submit("", &wait_for("never"));
    site.reach(job, "running");
    site.rackem(&format!("exec {job} -- true")).ok();
    ["c1", "c2", "c3", "r1t01"].into_iter().for_each(|name| site.logs(name, "certificate renewed"));
    let all_expired = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(31);
    until("those have expired", || (jiff::Timestamp::now() > all_expired).then_some(()));

    let leader = site.leader();
    site.down(&leader, Signal::KILL);
    assert_eq!(site.rackem(&format!("exec {job} -- echo still")).ok(), "still\n");
    Ran::of(&mut site.at_home("home", site.command("login"))).ok();
    site.up(&leader);
    site.settle(&["c1", "c2", "c3"]);
    assert_eq!(site.job(job)["attempt"], 1);
    assert!(["r1t01", "login1"].iter().all(|name| site.certificate(name)["state"] == "valid"));
}

#[test]
fn a_login_host_vouches_for_its_users_until_it_is_revoked() {
    let cluster = Cluster::start("--controllers 3 --trays 1", "");
    let user = |words: &str| Ran::of(&mut cluster.at_home("home", cluster.command(words)));
    let me = || serde_json::from_str::<Value>(&user("whoami --json").ok()).unwrap();
    user("login").fails(1, "no login daemon answers");
    let node_settings = format!("endpoints = {:?}", cluster.config().endpoints);
    cluster.write("dev/nodes/r1t01/login.toml", &node_settings);
    cluster.kill("r1t01");
    let pretender = cluster.login_daemon("dev/nodes/r1t01");
    user("login").fails(1, "only a host that was enrolled with `--role login`");
    drop(pretender);
    cluster.restart("r1t01");

    cluster.enrol("--role login", "--name login1 --dir login").ok();
    let _daemon = cluster.login_daemon("login");
    let leader = cluster.leader();
    cluster.kill(&leader);
    user("login").ok();
    let first = me();
    assert_eq!((&first["user"], &first["role"]), (&cluster.json("whoami")["user"], &"user".into()));
    assert!(first["token"]["login_host"] == "login1" && first["token"]["expires_at"].is_string());
    assert_eq!(cluster.path("home/.config/rackem/client.toml").metadata().unwrap().permissions().mode() & 0o077, 0);
    assert_eq!(user("run -- echo mine").ok(), "mine\n");
    assert_eq!((user("login --quiet").stderr, &me()["token"]), (String::new(), &first["token"]));

    user("logout").ok();
    assert!(!cluster.rackem("token list").ok().contains(first["token"]["id"].as_str().unwrap()));
    cluster.write("home/.config/rackem/client.toml", "mine");
    user("login").fails(1, "was not written by `rackem login`");
    let moved = user("login --force").stderr;
    assert_eq!(cluster.read(moved.split("is now ").nth(1).unwrap().split(".\n").next().unwrap()), "mine");

    let mut shell = cluster.at_home("home", cluster.script("run", &format!("echo >began; {}", wait_for("never"))));
    let shell = shell.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    cluster.lines("began", 1);
    cluster.rackem("certificate revoke login1").ok();
    Ran::from(shell.wait_with_output().unwrap()).fails(1, "the token");
    user("jobs").fails(1, "the token is not valid");
    user("login").fails(1, "the certificate of login host login1 has been revoked");
}

#[test]
#[ignore = "needs root"]
fn the_kernel_says_who_is_logging_in() {
    let cluster = Cluster::start("--trays 1", "");
    cluster.enrol("--role login", "--name login1 --dir login").ok();
    let _daemon = cluster.login_daemon("login");
    // The build folder may be closed to others.
    std::fs::hard_link(BINARY, cluster.path("rackem"))
        .or_else(|_| std::fs::copy(BINARY, cluster.path("rackem")).map(drop))
        .unwrap();
    std::fs::create_dir(cluster.path("home")).unwrap();
    std::fs::set_permissions(cluster.path("home"), PermissionsExt::from_mode(0o777)).unwrap();
    let by = |uid: u32, words: &str| {
        let mut command = cluster.at_home(&format!("home/{uid}"), Command::new(cluster.path("rackem")));
        Ran::of(
            command
                .args(words.split(' '))
                .current_dir("/")
                .uid(uid)
                .gid(uid)
                .env("USER", "root")
                .env("LOGNAME", "root"),
        )
    };
    let nobody = nix::unistd::User::from_name("nobody").unwrap().unwrap().uid.as_raw();
    by(nobody, "login").ok();
    assert_eq!(by(nobody, "run -- id -un").ok(), "nobody\n");
    by(3_999_999, "login").fails(1, "uid 3999999 has no name on this host");
}

#[test]
fn tokens_expire_and_are_revoked_by_user() {
    let cluster = Cluster::start("--trays 1", "[access], token_lifetime = '2d'");
    let token = |flags: &str| {
        let secret = cluster.rackem(&format!("token create --user ada {flags}")).ok();
        let file = cluster.client_file("ada.toml", |config| config.token = secret.trim().into());
        Ran::of(cluster.command("whoami --json").env("RACKEM_CONFIG", file))
    };
    let hours = |flags| {
        let token = serde_json::from_str::<Value>(&token(flags).ok()).unwrap()["token"].clone();
        let at = |key: &str| token[key].as_str().map(|text| text.parse::<jiff::Timestamp>().unwrap());
        Some(at("expires_at")?.duration_since(at("created_at")?).as_hours())
    };
    token("--ttl 1ms").fails(1, "the token has expired");
    assert_eq!(["", "--ttl 3h", "--ttl Never"].map(hours), [Some(48), Some(3), None]);
    cluster.rackem("token create --user ada --ttl 0s").fails(1, "more than 0s");
    assert!(cluster.rackem("token list").ok().contains("expired"));
    cluster.rackem("token revoke --user ada").ok();
    assert_eq!(cluster.json("token list").as_array().unwrap().len(), 1);
    cluster.rackem("token revoke --user ada").fails(1, "this user has no token");
}

#[test]
fn the_manuals_commands_work_and_its_defaults_are_the_real_ones() {
    let cluster = Cluster::start("--trays 1", "");
    let printed = Ran::of(&mut cluster.shell(&blocks("docs/operator/access.md", "sh").concat())).ok();
    assert!(printed.contains("grace") && printed.contains("r9t01"), "{printed}");
    assert_eq!(cluster.certificate("r9t01")["state"], "revoked");
    let actions = cluster.rackem("audit --action certificate --node r9t01").ok();
    assert!(actions.contains("certificate.enrol") && actions.contains("certificate.revoke"), "{actions}");

    let defaults = blocks("docs/reference/configuration.md", "toml").pop().unwrap();
    assert_eq!(rackem_state::Config::parse(defaults.as_bytes()).unwrap(), Default::default());
}

#[test]
fn a_revoked_tray_gets_no_job_and_no_step() {
    let cluster = Cluster::start("--trays 1", "");
    let running = cluster.submit("--gpus-per-node 1", &wait_for("never"));
    cluster.reach(running, "running");
    cluster.rackem("certificate revoke r1t01").ok();
    let late = cluster.submit("--gpus-per-node 1", "touch launched");
    let _step = Running(cluster.command(&format!("exec {running} -- touch entered")).spawn().unwrap());
    assert!(cluster.node("r1t01")["reason"].as_str().unwrap().contains("its certificate has been revoked"));
    until("the daemon is told", || cluster.read("dev/logs/r1t01.log").contains("has been revoked").then_some(()));
    assert_eq!(cluster.job(late)["attempt"], 0);
    assert!(!cluster.path("launched").exists() && !cluster.path("entered").exists());
}
