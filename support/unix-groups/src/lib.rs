//! Who is in a Unix group, by this host's directory: its files, LDAP, or whatever else NSS is set to ask.
//!
//! A group's own entry leaves out those whose primary group it is, and a directory need not list its users. So each
//! user whom the cluster knows is looked up too.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::time::{Duration, Instant};

use nix::unistd::{Group, User, getgrouplist};
use rackem_proto::node::{FoundGroup, GroupQuestion, ReportGroupsRequest};

/// So that a run of logins does not look everybody up each time. It is shorter than the leader's rounds.
const REMEMBERED: Duration = Duration::from_secs(20);

/// Remembers each user's group ids for a short while.
#[derive(Default)]
pub struct Directory {
    users: BTreeMap<String, (Instant, Vec<u32>)>,
}

impl Directory {
    /// Leaves out the groups that it cannot find. A lookup may hang, so they run on a thread that no runtime waits for.
    pub async fn look_up(&mut self, question: &GroupQuestion) -> anyhow::Result<ReportGroupsRequest> {
        let (mut directory, question) = (std::mem::take(self), question.clone());
        let (sender, receiver) = tokio::sync::oneshot::channel();
        std::thread::Builder::new().name("unix-groups".into()).spawn(move || {
            let report = directory.read(question);
            let _ = sender.send((directory, report));
        })?;
        let (directory, report) = receiver.await?;
        *self = directory;
        Ok(report)
    }

    fn read(&mut self, question: GroupQuestion) -> ReportGroupsRequest {
        self.users.retain(|_, (read_at, _)| read_at.elapsed() < REMEMBERED);
        let mut members_by_id = BTreeMap::<u32, Vec<String>>::new();
        let mut unknown_users = Vec::new();
        for user in &question.users {
            let (_, ids) = self.users.entry(user.clone()).or_insert_with(|| (Instant::now(), group_ids(user)));
            if ids.is_empty() {
                unknown_users.push(user.clone());
            }
            for id in ids.iter() {
                members_by_id.entry(*id).or_default().push(user.clone());
            }
        }
        // The groups come last, so that a directory that has died meanwhile gives none rather than empty ones.
        let (mut found, mut missing) = (Vec::new(), Vec::new());
        for name in &question.groups {
            let Ok(Some(group)) = Group::from_name(name) else {
                missing.push(name.as_str());
                continue;
            };
            let mut members = BTreeSet::from_iter(group.mem);
            members.extend(members_by_id.get(&group.gid.as_raw()).into_iter().flatten().cloned());
            found.push(FoundGroup { name: name.clone(), members: members.into_iter().collect() });
        }
        if !missing.is_empty() {
            tracing::warn!(
                "this host cannot find these Unix groups, which keep their members: {:.500}",
                missing.join(", ")
            );
            // What it said of the users may be as incomplete.
            self.users.retain(|_, (_, ids)| !ids.is_empty());
        }
        ReportGroupsRequest { question: Some(question), found, unknown_users }
    }
}

/// The primary one among them. A name with no account has none.
fn group_ids(user: &str) -> Vec<u32> {
    let (Ok(Some(account)), Ok(name)) = (User::from_name(user), CString::new(user)) else { return Vec::new() };
    let ids = getgrouplist(&name, account.gid).unwrap_or_else(|_| vec![account.gid]);
    ids.into_iter().map(|id| id.as_raw()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_primary_group_has_its_user_and_an_unknown_group_is_left_out() {
        let root = User::from_name("root").unwrap().unwrap();
        let primary = Group::from_gid(root.gid).unwrap().unwrap().name;
        let question = GroupQuestion {
            groups: vec![primary.clone(), "rackem-no-such-group".into()],
            users: vec!["rackem-no-such-user".into(), "root".into()],
        };
        let ReportGroupsRequest { found, unknown_users, .. } = Directory::default().look_up(&question).await.unwrap();
        assert_eq!(unknown_users, ["rackem-no-such-user"]);
        assert_eq!(Vec::from_iter(found.iter().map(|group| &group.name)), [&primary]);
        assert_eq!(Vec::from_iter(question.users.iter().map(|user| found[0].members.contains(user))), [false, true]);
    }
}
