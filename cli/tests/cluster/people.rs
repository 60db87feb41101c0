//! Budgets whose members are Unix groups, and disabled users.

use std::collections::BTreeSet;
use std::fs;

use nix::unistd::{Group, User, getuid};

use crate::harness::*;
use crate::web::{link_of, session_of};

/// This process's user, and that user's primary group.
fn own_names() -> (String, String) {
    let user = User::from_uid(getuid()).unwrap().unwrap();
    let group = Group::from_gid(user.gid).unwrap().unwrap();
    (user.name, group.name)
}

fn await_member(cluster: &Cluster, user: &str) {
    let has_user = |group: &serde_json::Value| group["members"].as_array().unwrap().iter().any(|member| member == user);
    until("the user is in the group", || cluster.json("user groups").as_array()?.iter().any(has_user).then_some(()));
}

/// The process's TCP sockets, each named as its descriptor's link is.
fn connections(pid: u32) -> BTreeSet<String> {
    let table = fs::read_to_string(format!("/proc/{pid}/net/tcp")).unwrap();
    let inodes = table.lines().filter_map(|line| line.split_whitespace().nth(9));
    let tcp = BTreeSet::from_iter(inodes.map(|inode| format!("socket:[{inode}]")));
    let links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().flat_map(|fd| fs::read_link(fd.path()));
    links.map(|link| link.display().to_string()).filter(|link| tcp.contains(link)).collect()
}

#[test]
fn a_primary_group_may_charge_its_team_with_no_login_host() {
    let (user, group) = own_names();
    let budgets = format!("[budgets.ours], members = '@{group}', [budgets.theirs], members = '@rackem-no-such-group'");
    let cluster = Cluster::start("--trays 1", &budgets);
    let file = cluster.user(&user);
    let as_user = |words: &str| Ran::of(cluster.command(words).env("RACKEM_CONFIG", &file));
    await_member(&cluster, &user);
    as_user("submit --account ours -- true").ok();
    as_user("submit --account theirs -- true").fails(1, "only its members may charge theirs");
    assert!(cluster.rackem("user groups").ok().contains("no host has found this group"));
}

#[test]
fn a_login_host_reports_groups_and_cannot_vouch_for_a_disabled_user() {
    let (user, group) = own_names();
    let cluster = Cluster::start("--trays 1", "");
    cluster.enrol("--role login", "--name login1 --dir login").ok();
    let daemon = cluster.login_daemon("login");
    let as_user = |words: &str| Ran::of(&mut cluster.at_home("home", cluster.command(words)));
    as_user("login").ok();
    cluster.write("teams.toml", &format!("[budgets.ours]\nmembers = '@{group}'"));
    cluster.rackem("config apply teams.toml --force").ok();
    await_member(&cluster, &user);
    let mut newcomers = (0..).map(|number| format!("newcomer{number}"));
    until("a connection outlasts the question about a new user", || {
        let before = connections(daemon.0.id());
        cluster.user(&newcomers.next()?);
        (!before.is_disjoint(&connections(daemon.0.id()))).then_some(())
    });

    // The cluster's first operator has this user's name.
    cluster.rackem(&format!("user disable {user}")).fails(1, "the last operator");
    let token = cluster.rackem("token create --user grace --role operator --ttl never").ok();
    let file = cluster.client_file("grace.toml", |config| config.token = token.trim().into());
    let as_grace = |words: &str| Ran::of(cluster.command(words).env("RACKEM_CONFIG", &file));
    let session = session_of(&cluster, &link_of(&cluster, &cluster.user(&user)));
    let page = cluster.https("c1", &session);
    let page_status = || page.call_as_bearer("GET /web/v1/queue", "{}").0;

    let disabled = as_grace(&format!("user disable {user}"));
    assert_eq!((disabled.status, disabled.stderr.as_str()), (0, ""));
    for words in ["jobs", "login", "login --force", "logout"] {
        as_user(words).fails(1, "is disabled");
    }
    as_grace(&format!("token create --user {user}")).fails(1, "is disabled");
    assert_eq!(page_status(), 401);
    assert!(as_grace("user disabled").ok().contains("grace"));
    assert!(as_grace("audit").ok().contains("user.disable"));

    as_grace(&format!("user enable {user}")).ok();
    as_user("jobs").ok();
    assert_eq!(page_status(), 200);
    assert_eq!(cluster.json("user disabled"), serde_json::json!([]));
    as_grace("user disable adaa").fails(0, "no token or job has that user");
}
