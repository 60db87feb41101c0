//! The configuration as `config show` prints it, and the difference between two.

use std::collections::BTreeMap;

use rackem_text::quantity::{MIB, show_size};
use toml::{Table, Value};

use super::{Access, Budget, Condition, Config, Health, Limits, Partition, Policy, Range, Rule, RuleAction};

/// One key that differs between two configurations, with its TOML values.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigChange {
    pub key: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

/// Of the keys that have a value.
fn keys<const N: usize>(entries: [(&str, Option<Value>); N]) -> Table {
    entries.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

fn table<const N: usize>(entries: [(&str, Option<Value>); N]) -> Value {
    Value::Table(keys(entries))
}

fn text(value: impl ToString) -> Option<Value> {
    Some(Value::String(value.to_string()))
}

fn list(items: &[impl ToString]) -> Option<Value> {
    (!items.is_empty()).then(|| items.iter().map(ToString::to_string).collect::<Vec<_>>().into())
}

fn named<T>(items: &[T], entry: impl Fn(&T) -> (String, Value)) -> Option<Value> {
    (!items.is_empty()).then(|| Value::Table(items.iter().map(entry).collect()))
}

fn policy(policy: &Policy) -> Value {
    table([
        ("grace", text(policy.grace)),
        ("node_timeout", text(policy.node_timeout)),
        ("lost_timeout", text(policy.lost_timeout)),
        ("start_timeout", text(policy.start_timeout)),
        ("node_backoff", text(policy.node_backoff)),
        ("history", text(policy.history)),
        ("allow_root", Some(policy.allow_root.into())),
        ("fence_after", text(policy.fence_after)),
        ("window", text(policy.window())),
        ("max_min_runtime", text(policy.max_min_runtime())),
        ("max_warning", text(policy.max_warning())),
        ("debug_nodes", policy.debug_nodes.map(Value::from).or(text("auto"))),
    ])
}

fn health(health: &Health) -> Value {
    table([
        ("drains_per_block", Some(health.drains_per_block.into())),
        ("drains_percent", Some(health.drains_percent.into())),
        ("max_repairs", Some(health.max_repairs.into())),
        ("repair_window", text(health.repair_window)),
        ("repair_timeout", text(health.repair_timeout)),
        ("keep_gang", text(health.keep_gang)),
        ("stall_timeout", text(health.stall_timeout)),
        ("join_drained", Some(health.join_drained.into())),
    ])
}

fn access(access: &Access) -> Value {
    table([
        ("token_lifetime", text(access.token_lifetime)),
        ("login_lifetime", text(access.login_lifetime)),
        ("certificate_lifetime", text(access.certificate_lifetime)),
    ])
}

pub(super) fn limits(limits: &Limits) -> Table {
    let exactly = |bytes: u64| if bytes.is_multiple_of(MIB) { show_size(bytes) } else { format!("{bytes}B") };
    keys([
        ("calls_per_second", limits.calls_per_second.map(Value::from)),
        ("open_calls", limits.open_calls.map(Value::from)),
        ("pending_jobs", limits.pending_jobs.map(Value::from)),
        ("bytes", limits.bytes.map(exactly).and_then(text)),
        ("gpus", limits.gpus.map(Value::from)),
    ])
}

fn budget(budget: &Budget) -> (String, Value) {
    let Budget { account, share, managers, members, renamed_from, max_gpus, max_min_runtime } = budget;
    // A number, or the word `parent`.
    let share = share.to_string().parse().ok().or(text(share));
    let keys = [
        ("share", share),
        ("managers", list(managers)),
        ("members", list(members)),
        ("renamed_from", renamed_from.as_ref().and_then(text)),
        ("max_gpus", max_gpus.map(Value::from)),
        ("max_min_runtime", max_min_runtime.and_then(text)),
    ];
    (account.clone(), table(keys))
}

fn partition(partition: &Partition) -> (String, Value) {
    let Partition { name, nodes, topology, default, default_time, whole_nodes, max_time, accounts, users, closed } =
        partition;
    let keys = [
        ("nodes", nodes.as_ref().and_then(text)),
        ("topology", topology.as_ref().and_then(text)),
        ("default", Some((*default).into())),
        ("default_time", default_time.and_then(text)),
        ("whole_nodes", whole_nodes.then_some(true.into())),
        ("max_time", max_time.and_then(text)),
        ("accounts", list(accounts)),
        ("users", list(users)),
        ("closed", closed.then_some(true.into())),
    ];
    (name.clone(), table(keys))
}

fn group_check(check: &super::GroupCheck) -> (String, Value) {
    let keys = [
        ("run", list(&check.run)),
        ("timeout", text(check.timeout)),
        ("user", check.user.as_ref().and_then(text)),
        ("tasks_per_node", Some(check.tasks_per_node.into())),
        ("floor", check.floor.map(|floor| floor.value().into())),
        ("share_of_median", Some(check.share_of_median.value().into())),
        ("interval", text(check.interval)),
    ];
    (check.name.clone(), table(keys))
}

fn rule(Rule { when, action, message }: &Rule) -> Value {
    let action = if *action == RuleAction::Warn { "warn" } else { "reject" };
    table([("when", Some(condition(when))), ("action", text(action)), ("message", text(message))])
}

fn condition(Condition { segment, nodes, partition, account, user, time }: &Condition) -> Value {
    let range = |range: &Range| match *range {
        Range { low, high } if low == high => Value::from(low),
        Range { low, high: u32::MAX } => format!("{low}-").into(),
        Range { low, high } => format!("{low}-{high}").into(),
    };
    let ranges = |ranges: &[Range]| (!ranges.is_empty()).then(|| Value::Array(ranges.iter().map(range).collect()));
    table([
        ("segment", ranges(segment)),
        ("nodes", ranges(nodes)),
        ("partition", list(partition)),
        ("account", list(account)),
        ("user", list(user)),
        ("time", list(time)),
    ])
}

impl Config {
    fn to_value(&self) -> Value {
        table([
            ("policy", Some(policy(&self.policy))),
            ("health", Some(health(&self.health))),
            ("access", Some(access(&self.access))),
            ("limits", Some(limits(&self.limits.with_defaults()).into())),
            ("users", named(&self.users, |own| (own.user.clone(), limits(&own.limits).into()))),
            ("budgets", named(&self.budgets, budget)),
            ("group_checks", named(&self.group_checks, group_check)),
            ("partitions", named(&self.partitions, partition)),
            ("rules", (!self.rules.is_empty()).then(|| Value::Array(self.rules.iter().map(rule).collect()))),
        ])
    }

    /// Every key, defaults included, in a form that [`Config::parse`] reads back.
    pub fn to_toml(&self) -> String {
        toml::to_string(&self.to_value()).expect("it is a table of TOML's own values")
    }

    pub fn changes_to(&self, new: &Config) -> Vec<ConfigChange> {
        let mut changes = BTreeMap::<String, [Option<String>; 2]>::new();
        for (side, config) in [self, new].into_iter().enumerate() {
            for (path, keys) in tables(&config.to_value()) {
                for (key, value) in keys {
                    changes.entry(format!("{path}.{key}")).or_default()[side] = Some(value.to_string());
                }
            }
        }
        let changed = changes.into_iter().filter(|(_, [old, new])| old != new);
        changed.map(|(key, [old, new])| ConfigChange { key, old, new }).collect()
    }
}

/// The tables that hold settings, each with a path such as `policy`, `budgets.nlp` or `rules.1`.
fn tables(config: &Value) -> Vec<(String, &Table)> {
    let mut found = Vec::new();
    for (name, value) in config.as_table().into_iter().flatten() {
        match value {
            Value::Array(rules) => {
                found.extend((1..).zip(rules).map(|(number, rule)| (format!("{name}.{number}"), rule)))
            }
            Value::Table(inner) if inner.values().all(Value::is_table) => {
                found.extend(inner.iter().map(|(key, value)| (format!("{name}.{key}"), value)));
            }
            _ => found.push((name.clone(), value)),
        }
    }
    found.into_iter().filter_map(|(path, value)| Some((path, value.as_table()?))).collect()
}
