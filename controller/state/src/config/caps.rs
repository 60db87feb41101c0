//! The keys that limit jobs: who may use a partition and for how long, caps on GPUs, and a team's longest lease.

use std::fmt;

use rackem_text::Span;
use serde::{Deserializer, de};

use super::{Config, Partition, a_second_or_more, lineage, names_in, one_or_more};
use crate::spec::{check_account, is_within_account};
use crate::{Caller, Job, Shape};

/// Whose GPUs a cap counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CapScope<'a> {
    User(&'a str),
    /// With every budget below it.
    Budget(&'a str),
}

impl CapScope<'_> {
    pub fn covers(self, job: &Job) -> bool {
        match self {
            CapScope::User(user) => job.user == user,
            CapScope::Budget(tree) => job.spec.account.as_deref().is_some_and(|own| is_within_account(own, tree)),
        }
    }
}

impl fmt::Display for CapScope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            CapScope::User(user) => write!(f, "the user {user}"),
            CapScope::Budget(account) => write!(f, "the budget {account}"),
        }
    }
}

pub(super) fn longest<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Span>, D::Error> {
    a_second_or_more(from).map(Some)
}

/// An empty list would mean everyone, which is not what it says.
fn some_names<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let entries = one_or_more::<String, D>(from)?;
    let names = Vec::from_iter(entries.iter().flat_map(|entry| names_in(entry)));
    if names.is_empty() { Err(de::Error::custom("the list is empty")) } else { Ok(names) }
}

pub(super) fn user_names<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let users = some_names(from)?;
    for user in &users {
        if user.starts_with('@') {
            let advice = "name users here; for a group, name a budget that has it among its members";
            return Err(de::Error::custom(format!("{user:.64?}: {advice}")));
        }
        Caller::check_user(user).map_err(|rule| de::Error::custom(format!("{user:.64?}: {rule}")))?;
    }
    Ok(users)
}

pub(super) fn account_names<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let accounts = some_names(from)?;
    for account in &accounts {
        check_account(account).map_err(de::Error::custom)?;
    }
    Ok(accounts)
}

impl Partition {
    pub fn takes_account(&self, account: Option<&str>) -> bool {
        let covers = |tree: &String| account.is_some_and(|account| is_within_account(account, tree));
        self.accounts.is_empty() || self.accounts.iter().any(covers)
    }
}

impl Config {
    pub(super) fn check_caps(&self) -> Result<(), String> {
        for Partition { name, default_time, max_time, accounts, .. } in &self.partitions {
            if let Some((default, most)) = default_time.zip(*max_time).filter(|(default, most)| default > most) {
                return Err(format!(
                    "the partition {name} has a default_time of {default}, over its max_time of {most}"
                ));
            }
            let is_unknown = |account: &&String| !self.budgets.is_empty() && self.place_of_budget(account).is_none();
            if let Some(account) = accounts.iter().find(is_unknown) {
                return Err(format!(
                    "the partition {name} is for the budget {account}, which the file does not define"
                ));
            }
        }
        let usual = self.policy.max_min_runtime();
        for budget in &self.budgets {
            if let Some(own) = budget.max_min_runtime.filter(|own| *own < usual) {
                return Err(format!(
                    "the budget {} has a max_min_runtime of {own}, and it can only lengthen the cluster's {usual}",
                    budget.account
                ));
            }
        }
        Ok(())
    }

    /// Whether a job could have to wait for a cap on GPUs, or for a partition to open.
    pub(crate) fn has_caps(&self) -> bool {
        self.limits.gpus.is_some()
            || self.users.iter().any(|own| own.limits.gpus.is_some())
            || self.budgets.iter().any(|budget| budget.max_gpus.is_some())
            || self.partitions.iter().any(|partition| partition.closed)
    }

    /// Whether it has any of the keys that limit jobs, which came with feature level 3.
    pub(crate) fn limits_jobs(&self) -> bool {
        let is_limited = |one: &Partition| one.max_time.is_some() || !one.accounts.is_empty() || !one.users.is_empty();
        self.has_caps()
            || self.partitions.iter().any(is_limited)
            || self.budgets.iter().any(|budget| budget.max_min_runtime.is_some())
            || self.rules.iter().any(|rule| !rule.when.user.is_empty() || !rule.when.time.is_empty())
    }

    /// The most GPUs that the user's jobs may hold at once.
    pub fn user_gpus(&self, user: &str) -> Option<u32> {
        let place = self.users.binary_search_by(|one| one.user.as_str().cmp(user)).ok();
        place.and_then(|place| self.users[place].limits.gpus).or(self.limits.gpus)
    }

    /// Each cap that a job of this user and account is under, with its GPUs.
    pub fn gpu_caps<'a>(&self, user: &'a str, account: Option<&'a str>) -> Vec<(CapScope<'a>, u64)> {
        let mut caps = Vec::from_iter(self.user_gpus(user).map(|most| (CapScope::User(user), u64::from(most))));
        caps.extend(account.into_iter().flat_map(|account| self.budget_caps(account)));
        caps
    }

    /// Those of the account's budget and of the budgets above it.
    pub(crate) fn budget_caps<'a>(&self, account: &'a str) -> impl Iterator<Item = (CapScope<'a>, u64)> {
        lineage(account).filter_map(move |above| {
            let most = self.budgets[self.place_of_budget(above)?].max_gpus?;
            Some((CapScope::Budget(above), u64::from(most)))
        })
    }

    /// Those in which the job's roles take nodes. One may come more than once.
    pub fn partitions_of(&self, shape: &Shape) -> Vec<&Partition> {
        shape.placed_roles().filter_map(|(_, role)| self.partition(role.partition.as_deref())).collect()
    }

    pub fn closed_partition(&self, shape: &Shape) -> Option<&Partition> {
        self.partitions_of(shape).into_iter().find(|partition| partition.closed)
    }

    /// The longest lease of the account's jobs: that of the nearest budget that sets one, or else the cluster's.
    pub fn longest_lease_of(&self, account: Option<&str>) -> Span {
        let mut places = account.into_iter().flat_map(lineage).filter_map(|above| self.place_of_budget(above));
        places.find_map(|place| self.budgets[place].max_min_runtime).unwrap_or(self.policy.max_min_runtime())
    }

    /// The longest lease of any job.
    pub fn longest_lease(&self) -> Span {
        self.budgets.iter().filter_map(|budget| budget.max_min_runtime).fold(self.policy.max_min_runtime(), Span::max)
    }

    /// The limits of partitions and budgets that `new` no longer has, though it has their tables.
    pub(super) fn lost_caps(&self, new: &Config) -> Vec<String> {
        let mut keys = Vec::new();
        for old in &self.partitions {
            let Some(kept) = new.partition(Some(&old.name)) else { continue };
            let losses = [
                ("max_time", old.max_time.is_some() && kept.max_time.is_none()),
                ("accounts", !old.accounts.is_empty() && kept.accounts.is_empty()),
                ("users", !old.users.is_empty() && kept.users.is_empty()),
            ];
            let lost = losses.into_iter().filter(|(_, is_lost)| *is_lost);
            keys.extend(lost.map(|(key, _)| format!("partitions.{}.{key}", old.name)));
        }
        for old in self.budgets.iter().filter(|old| old.max_gpus.is_some()) {
            if new.place_of_budget(&old.account).is_some_and(|place| new.budgets[place].max_gpus.is_none()) {
                keys.push(format!("budgets.{}.max_gpus", old.account));
            }
        }
        keys
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_on_jobs_read_back() {
        let text = "limits.gpus = 8\nusers.ada.gpus = 0\n\
            [partitions.p]\nmax_time = '4h'\naccounts = 'a'\nusers = 'ada, bo'\nclosed = true\n\
            [budgets.a]\nmax_gpus = 16\nmax_min_runtime = '30d'\n[budgets.'a/x']\n\
            [[rules]]\nwhen = { user = 'ada', time = ['4h-', '1m-2m', '-30s', '1h', 'None'] }\n\
            action = 'warn'\nmessage = 'm'";
        let config = Config::parse(text.as_bytes()).unwrap();
        assert_eq!(config.gpu_caps("ada", Some("a/x")), [(CapScope::User("ada"), 0), (CapScope::Budget("a"), 16)]);
        assert_eq!(config.gpu_caps("bo", None), [(CapScope::User("bo"), 8)]);
        assert_eq!(config.longest_lease_of(Some("a/x")), Span::days(30));
        assert_eq!(config.partitions[0].users, ["ada", "bo"]);
        assert_eq!(Config::parse(config.to_toml().as_bytes()), Ok(config));
    }

    #[test]
    fn mistaken_limits_are_named() {
        for (text, expected) in [
            ("[partitions.p]\nmax_time = '1h'\ndefault_time = '2h'", "over its max_time of 1h"),
            ("[partitions.p]\nusers = ' , '", "line 2 (users): the list is empty"),
            ("[partitions.p]\nusers = '@'", "a Unix group's name must follow"),
            ("[[rules]]\nwhen.user = '@nlp'", "name users here"),
            ("[budgets.a]\n[partitions.p]\naccounts = 'b'", "is for the budget b, which"),
            ("[budgets.a]\nmax_min_runtime = '1h'", "can only lengthen"),
            ("[[rules]]\nwhen.time = '2h-1h'", "is not a time limit"),
            ("[[rules]]\nwhen.time = '1-00:00:00'", "is not a time limit"),
        ] {
            let error = Config::parse(text.as_bytes()).unwrap_err().0;
            assert!(error.contains(expected), "{error}");
        }
    }
}
