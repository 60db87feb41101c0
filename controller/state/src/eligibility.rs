//! Whether a job's partitions and the rules take it. Admission asks this, and a requeue asks of its budget too.

use rackem_text::excerpt;

use crate::{Config, Job, JobSpec, Partition, RuleAction, Span, State};

/// Bounds the list of accounts in a message.
const NAMES_BYTES: usize = 200;

impl Config {
    /// The messages of the rules that match the job and have this action.
    pub fn rule_messages(&self, spec: &JobSpec, user: &str, action: RuleAction) -> Vec<&str> {
        let matching = self.rules.iter().filter(|rule| rule.action == action && rule.when.matches(spec, user));
        matching.map(|rule| rule.message.as_str()).collect()
    }

    /// Fails with the messages of the rules that reject the job.
    pub fn check_rules(&self, spec: &JobSpec, user: &str) -> Result<(), String> {
        let rejections = self.rule_messages(spec, user, RuleAction::Reject);
        if rejections.is_empty() { Ok(()) } else { Err(rejections.join(" ")) }
    }
}

impl State {
    /// Checks the owner, the account and the time. `old` is the job before an update, and what stays is not checked again.
    pub fn check_partitions(&self, spec: &JobSpec, owner: &str, old: Option<&JobSpec>) -> Result<(), String> {
        let earlier = old.map(|old| self.config().partitions_of(&old.shape)).unwrap_or_default();
        for partition in self.config().partitions_of(&spec.shape) {
            let name = &partition.name;
            // The job as it was, if it was in this partition.
            let old = old.filter(|_| earlier.iter().any(|other| other.name == *name));
            if old.is_none() && !partition.users.is_empty() && !self.is_listed(&partition.users, owner) {
                return Err(format!(
                    "the partition {name} is only for the users that it lists, and {owner} is not one"
                ));
            }
            if old.is_none_or(|old| old.account != spec.account) {
                check_account(partition, spec.account.as_deref())?;
            }
            if old.is_none_or(|old| old.time_limit != spec.time_limit) {
                check_time(partition, spec.time_limit)?;
            }
        }
        Ok(())
    }

    /// A requeue or a retry passes no admission, so it would otherwise give a user what a submission no longer does.
    pub(crate) fn check_may_run_again(&self, job: &Job) -> Result<(), String> {
        if !self.at_level(3) {
            return Ok(());
        }
        self.check_partitions(&job.spec, &job.user, None)?;
        self.check_membership(job)?;
        self.config().check_rules(&job.spec, &job.user)
    }

    fn check_membership(&self, job: &Job) -> Result<(), String> {
        let Some(account) = &job.spec.account else { return Ok(()) };
        let members = self.config().members(account);
        if members.is_empty() || self.is_listed(members, &job.user) {
            return Ok(());
        }
        // An operator may charge any team, and a job that requeues itself does not speak as one.
        let is_operator = || self.tokens().any(|token| token.caller.is_operator() && token.caller.user == job.user);
        if job.state.has_nodes() && is_operator() {
            return Ok(());
        }
        Err(format!("only its members may charge {account}, and {} is not one", job.user))
    }
}

fn check_account(partition: &Partition, account: Option<&str>) -> Result<(), String> {
    if partition.takes_account(account) {
        return Ok(());
    }
    Err(format!(
        "the partition {} is only for the accounts {}, and the job charges {}",
        partition.name,
        excerpt(&partition.accounts.join(", "), NAMES_BYTES),
        account.unwrap_or("none")
    ))
}

fn check_time(partition: &Partition, limit: Option<Span>) -> Result<(), String> {
    let (name, Some(most)) = (&partition.name, partition.max_time) else { return Ok(()) };
    match limit {
        Some(limit) if limit <= most => Ok(()),
        Some(limit) => Err(format!("--time {limit} is over the limit of the partition {name}, which is {most}")),
        None => Err(format!("the partition {name} takes no job without a time limit: give a --time of at most {most}")),
    }
}
