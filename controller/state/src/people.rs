//! What the cluster knows of people beside their tokens: who is in which Unix group, and who is disabled.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::{Caller, Config, Role, State, Time};

/// Who holds the waiting jobs of a disabled user. No user's name has a space.
pub const DISABLING: &str = "`rackem user disable`";

/// As a host last found it in the directory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct UnixGroup {
    pub name: String,
    /// Sorted.
    pub members: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct DisabledUser {
    pub user: String,
    pub by: String,
    pub at: Time,
}

fn in_lower_case(name: &str) -> impl Iterator<Item = u8> {
    name.bytes().map(|byte| byte.to_ascii_lowercase())
}

impl Config {
    /// The Unix groups that it names, without their `@`.
    pub fn unix_groups(&self) -> BTreeSet<&str> {
        let of_budgets = self.budgets.iter().flat_map(|budget| budget.members.iter().chain(&budget.managers));
        let entries = of_budgets.chain(self.partitions.iter().flat_map(|partition| &partition.users));
        entries.filter_map(|entry| entry.strip_prefix('@')).collect()
    }
}

impl State {
    /// `None` until a host has found it.
    pub fn unix_group(&self, name: &str) -> Option<&UnixGroup> {
        let groups = &self.header.unix_groups;
        groups.binary_search_by(|group| group.name.as_str().cmp(name)).ok().map(|place| &groups[place])
    }

    /// Whether a list of the configuration names the user, or one of the user's groups as `@group`.
    pub fn is_listed(&self, list: &[String], user: &str) -> bool {
        let has_user = |group: &UnixGroup| group.members.binary_search_by(|member| member.as_str().cmp(user)).is_ok();
        let group_of = |entry: &str| self.unix_group(entry.strip_prefix('@')?);
        list.iter().any(|entry| entry == user || group_of(entry).is_some_and(has_user))
    }

    /// By name, in lower case.
    pub fn disabled_users(&self) -> &[DisabledUser] {
        &self.header.disabled_users
    }

    /// In any ASCII case, since a directory may take `Ada` for ada.
    pub fn is_disabled(&self, user: &str) -> bool {
        self.place_among_disabled(user).is_ok()
    }

    /// Fails with where the user would go.
    pub(crate) fn place_among_disabled(&self, user: &str) -> Result<usize, usize> {
        self.disabled_users().binary_search_by(|one| in_lower_case(&one.user).cmp(in_lower_case(user)))
    }

    /// Fails with what a disabled user is told. A join token stands for no user.
    pub fn check_enabled(&self, caller: &Caller) -> Result<(), String> {
        match caller.role != Role::Joiner && self.is_disabled(&caller.user) {
            true => Err(format!("the user {} is disabled; an operator can run `rackem user enable`", caller.user)),
            false => Ok(()),
        }
    }
}
