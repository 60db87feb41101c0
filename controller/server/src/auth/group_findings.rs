//! Makes one list of each Unix group's members from what several hosts have found.
//!
//! A user is a member while any host says so, so hosts that disagree do not undo each other's reports.

use std::collections::{BTreeMap, BTreeSet};

use rackem_proto::node::ReportGroupsRequest;
use rackem_state::{Caller, UnixGroup};

/// `members_of` gives the members that a group has had until now. A group that no host has found is left out.
pub fn merge<'a>(reports: &[&'a ReportGroupsRequest], members_of: impl Fn(&str) -> &'a [String]) -> Vec<UnixGroup> {
    let mut groups = BTreeMap::<&str, BTreeSet<&String>>::new();
    for group in reports.iter().flat_map(|report| &report.found) {
        let members = group.members.iter().filter(|user| Caller::check_user(user).is_ok());
        groups.entry(group.name.as_str()).or_default().extend(members);
    }
    // A dead directory looks like a deleted account, and only the account says what the primary group is.
    let unknown = unknown_to_all(reports);
    let merged = groups.into_iter().map(|(name, mut members)| {
        members.extend(members_of(name).iter().filter(|user| unknown.contains(user)));
        UnixGroup { name: name.to_owned(), members: members.into_iter().cloned().collect() }
    });
    merged.collect()
}

/// The users whom no host that was asked has an account for.
fn unknown_to_all<'a>(reports: &[&'a ReportGroupsRequest]) -> BTreeSet<&'a String> {
    let (mut unknown, mut known) = (BTreeSet::<&String>::new(), BTreeSet::<&String>::new());
    for &report in reports {
        let own = BTreeSet::from_iter(&report.unknown_users);
        let asked = report.question.iter().flat_map(|question| &question.users);
        known.extend(asked.filter(|user| !own.contains(user)));
        unknown.extend(own);
    }
    unknown.difference(&known).copied().collect()
}

#[cfg(test)]
mod tests {
    use rackem_proto::node::{FoundGroup, GroupQuestion};

    use super::*;

    fn names(text: &str) -> Vec<String> {
        text.split_whitespace().map(String::from).collect()
    }

    fn report(members: &str, unknown_users: &str) -> ReportGroupsRequest {
        ReportGroupsRequest {
            question: Some(GroupQuestion { groups: names("nlp"), users: names("ada bo") }),
            found: vec![FoundGroup { name: "nlp".into(), members: names(members) }],
            unknown_users: names(unknown_users),
        }
    }

    /// Of a group that has had ada and cy.
    fn members(reports: &[ReportGroupsRequest]) -> String {
        let before = names("ada cy");
        merge(&Vec::from_iter(reports), |_| before.as_slice())[0].members.join(" ")
    }

    #[test]
    fn a_member_whose_account_no_host_can_find_stays() {
        assert_eq!(members(&[report("", "ada bo")]), "ada");
        assert_eq!(members(&[report("", "")]), "");
        assert_eq!(members(&[report("", "ada bo"), report("", "")]), "");
    }

    #[test]
    fn hosts_that_disagree_give_the_same_members_in_any_order() {
        assert_eq!(members(&[report("ada", ""), report("bo", "")]), "ada bo");
        assert_eq!(members(&[report("bo", ""), report("ada", "")]), "ada bo");
    }
}
