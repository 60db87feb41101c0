//! The controllers' quorum, releases and state hashes.

use std::collections::{BTreeMap, BTreeSet};

use rackem_client::api::{Controller, GetClusterResponse};
use rackem_text::count;

use super::report::Report;

/// A follower that lacks this many entries is not just a moment behind.
const LAG: u64 = 1_000;

fn names<'a>(controllers: impl IntoIterator<Item = &'a Controller>) -> String {
    Vec::from_iter(controllers.into_iter().map(|one| one.name.as_str())).join(", ")
}

/// `looks` are answers from a moment apart, oldest first.
pub fn check(report: &mut Report, looks: &[GetClusterResponse]) {
    let Some(status) = looks.last() else { return };
    quorum(report, status);
    versions(report, status);
    hashes(report, looks);
}

fn quorum(report: &mut Report, status: &GetClusterResponse) {
    let (learners, voters): (Vec<_>, Vec<_>) = status.controllers.iter().partition(|one| one.role == "learner");
    let answering = voters.iter().filter(|one| one.applied.is_some()).count();
    let tally = format!("{answering} of {} answer", count(voters.len(), "voter"));
    match &status.leader {
        Some(leader) => report.ok("quorum", format_args!("{leader} leads, and {tally}")),
        None => {
            let fix =
                "start the others, and open the Raft port between them; if they are lost, `rackem cluster recover`";
            report.fail("quorum", format_args!("there is no leader, and {tally}"), fix);
        }
    }
    let furthest = voters.iter().filter_map(|one| one.applied).max().unwrap_or(0);
    for Controller { name, address, applied, .. } in &voters {
        match applied.map(|applied| furthest - applied) {
            None => {
                let fix =
                    format!("start it; if its store is lost, run `rackem cluster add {name} --replace` on its host");
                report.fail("controllers", format_args!("{name} at {address} does not answer the others"), fix);
            }
            Some(lag @ LAG..) => report.warn(
                "controllers",
                format_args!("{name} is {lag} entries behind"),
                "if that lasts, look at its disk and network",
            ),
            Some(_) => {}
        }
    }
    for Controller { name, .. } in learners {
        let fix = format!("start it and let it catch up, or `rackem cluster remove {name}`");
        report.warn("controllers", format_args!("{name} has joined, and does not vote yet"), fix);
    }
    match voters.len() {
        1 | 2 => report.warn("controllers", "the cluster cannot lose any voter", "have 3, with `rackem cluster add`"),
        n if n % 2 == 0 => {
            report.warn("controllers", format_args!("{n} voters are no safer than {}", n - 1), "add one, or remove one")
        }
        n => report.otherwise_ok("controllers", format_args!("the cluster can lose {} of them", n / 2)),
    }
}

fn versions(report: &mut Report, status: &GetClusterResponse) {
    let mut by_version = BTreeMap::<_, Vec<_>>::new();
    for one in &status.controllers {
        one.version.iter().for_each(|version| by_version.entry(version).or_default().push(one));
    }
    let versions = by_version.iter().map(|(version, all)| format!("{version} on {}", names(all.iter().copied())));
    let (versions, level) = (Vec::from_iter(versions).join("; "), status.feature_level);
    if by_version.len() > 1 {
        report.warn("versions", &versions, "finish the upgrade, one controller at a time");
    }
    if let Some(highest) =
        status.controllers.iter().filter_map(|one| one.feature_level).max().filter(|most| *most > level)
    {
        let fix = "upgrade every controller and node daemon, and run no controller with --max-feature-level";
        report.warn("versions", format_args!("the cluster is at feature level {level}, and not {highest}"), fix);
    }
    report.otherwise_ok("versions", format_args!("{versions}, at feature level {level}"));
}

fn hashes(report: &mut Report, looks: &[GetClusterResponse]) {
    let mut by_index = BTreeMap::<u64, BTreeMap<&str, BTreeSet<&str>>>::new();
    for one in looks.iter().flat_map(|look| &look.controllers) {
        if let Some((index, hash)) = one.applied.zip(one.state_hash.as_deref()) {
            by_index.entry(index).or_default().entry(hash).or_default().insert(&one.name);
        }
    }
    let list = |names: &BTreeSet<&str>| Vec::from_iter(names.iter().copied()).join(", ");
    if let Some((index, by_hash)) = by_index.iter().find(|(_, by_hash)| by_hash.len() > 1) {
        let sides = Vec::from_iter(by_hash.iter().map(|(hash, names)| format!("{hash:.12} on {}", list(names))));
        let fix = "this is a bug in rackem or damage: keep copies of the stores, stop the odd controller, \
            and run `rackem cluster add NAME --replace` on its host";
        return report.fail("state-hashes", format_args!("at entry {index} they differ: {}", sides.join("; ")), fix);
    }
    let agreeing = by_index.iter().flat_map(|(index, by_hash)| by_hash.values().map(move |names| (index, names)));
    match agreeing.filter(|(_, names)| names.len() > 1).max_by_key(|(_, names)| names.len()) {
        Some((index, names)) => report.ok("state-hashes", format_args!("{} agree at entry {index}", list(names))),
        None if by_index.is_empty() => {
            report.skip("state-hashes", "a large state takes time to hash; ask again while nothing changes");
        }
        None => report.skip("state-hashes", "no two controllers were found at the same entry"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::doctor::report::Status;

    /// Each controller's release, last entry and hash.
    fn look(all: [(&str, u64, &str); 3]) -> GetClusterResponse {
        let controllers = all.iter().zip(1..).map(|((version, applied, hash), n)| Controller {
            name: format!("c{n}"),
            version: Some(version.to_string()),
            applied: Some(*applied),
            state_hash: Some(hash.to_string()),
            ..Controller::default()
        });
        GetClusterResponse { leader: Some("c1".into()), controllers: controllers.collect(), ..Default::default() }
    }

    fn verdict(name: &str, looks: &[GetClusterResponse]) -> (Status, String) {
        let mut report = Report::default();
        check(&mut report, looks);
        report.checks.into_iter().find(|check| check.name == name).map(|check| (check.status, check.message)).unwrap()
    }

    #[test]
    fn hashes_are_compared_only_at_the_same_entry() {
        let apart = look([("1", 9, "a"), ("1", 8, "b"), ("1", 7, "c")]);
        assert_eq!(verdict("state-hashes", std::slice::from_ref(&apart)).0, Status::Skipped);
        let diverged = look([("1", 10, "d"), ("1", 9, "a"), ("1", 9, "x")]);
        let expected = "at entry 9 they differ: a on c1, c2; x on c3";
        assert_eq!(verdict("state-hashes", &[apart, diverged]), (Status::Failed, expected.into()));
    }

    #[test]
    fn mixed_releases_and_laggards_are_named() {
        let looks = [look([("1", 5_000, "a"), ("2", 5_000, "a"), ("1", 7, "c")])];
        assert_eq!(verdict("versions", &looks), (Status::Warning, "1 on c1, c3; 2 on c2".into()));
        assert_eq!(verdict("controllers", &looks), (Status::Warning, "c3 is 4993 entries behind".into()));
    }
}
