//! Slurm's partitions, as partitions and rules. One whose restriction cannot be carried over is closed.

use std::collections::BTreeMap;

use rackem_state::{Caller, limits};
use rackem_text::Span;
use rackem_topology::hostlist;
use toml::{Table, Value};

use super::accounts::Accounts;
use super::conf::Line;
use super::nodes::Nodes;
use super::setting::{LeftOut, NO_COUNTERPART, Setting, list, table};

/// By the key in lower case.
type Settings = BTreeMap<String, Setting>;

#[derive(Default)]
pub struct Partitions {
    pub tables: Table,
    pub rules: Vec<Value>,
    defaults: Settings,
    /// The last that says `Default=YES`.
    default: Option<String>,
}

/// Why a setting is left out, if it is.
fn reason_against(setting: &Setting) -> Option<&'static str> {
    match setting.name().as_str() {
        "nodes" | "default" | "maxtime" | "defaulttime" | "state" | "rootonly" | "maxnodes" | "minnodes"
        | "allowaccounts" | "denyaccounts" | "allowgroups" | "oversubscribe" | "shared" => None,
        "allowqos" | "allocnodes" if setting.is(&["all"]) => None,
        "allowqos" | "denyqos" | "qos" => Some("there is no QOS, so the partition has none of its limits"),
        "priority" | "prioritytier" | "priorityjobfactor" | "preemptmode" | "gracetime" => {
            Some("budgets and leases decide who goes first and who is preempted")
        }
        "topology" => Some("run `rackem topology apply`, and then set the partition's `topology`"),
        _ => Some(NO_COUNTERPART),
    }
}

fn time(setting: Option<&Setting>) -> anyhow::Result<Option<Span>> {
    let Some(setting) = setting.filter(|setting| !setting.is(&["none", ""])) else { return Ok(None) };
    let span = Span::parse_time_limit(&setting.value).map_err(|error| setting.error(error))?;
    // Slurm rounds up to whole minutes.
    Ok(span.map(|span| Span::minutes(span.0.div_ceil(60_000))))
}

impl Partitions {
    /// A `PartitionName` line, once all nodes and node sets are known.
    pub fn add(
        &mut self,
        line: &Line,
        nodes: &mut Nodes,
        accounts: &Accounts,
        left_out: &mut LeftOut,
    ) -> anyhow::Result<()> {
        let mut settings = self.defaults.clone();
        for setting in &line.rest {
            if let Some(reason) = reason_against(setting) {
                left_out.setting(setting, reason);
            } else {
                settings.insert(setting.name().replace("shared", "oversubscribe"), setting.clone());
            }
        }
        if line.head.is(&["default"]) {
            self.defaults = settings;
            return Ok(());
        }
        let name: &str = &line.head.value;
        if let Some(reason) = self.reason_against_name(name) {
            left_out.item(&line.head, name, reason);
            return Ok(());
        }
        let mut keys = Table::new();
        let members = settings.get("nodes");
        if !members.is_some_and(|members| members.is(&["all"])) {
            let names = members.map(|members| nodes.expand(members)).transpose()?.unwrap_or_default();
            if names.is_empty() {
                left_out.item(&line.head, name, "the partition has no nodes");
                return Ok(());
            }
            keys.insert("nodes".into(), hostlist::compress(names).into());
        }
        add_times(&settings, &mut keys)?;
        add_access(&settings, accounts, &mut keys, left_out);
        match settings.get("oversubscribe") {
            Some(setting) if setting.is(&["exclusive"]) => {
                keys.insert("whole_nodes".into(), true.into());
            }
            Some(setting) if !setting.is(&["no"]) => left_out.setting(setting, "jobs never share a GPU"),
            _ => {}
        }
        self.add_rules(name, &settings, accounts, left_out)?;
        if settings.get("default").is_some_and(Setting::is_yes) {
            self.default = Some(name.to_owned());
        }
        self.tables.insert(name.to_owned(), keys.into());
        Ok(())
    }

    pub fn mark_default(&mut self) {
        if let Some(name) = &self.default
            && let Some(Value::Table(keys)) = self.tables.get_mut(name)
        {
            keys.insert("default".into(), true.into());
        }
    }

    fn reason_against_name(&self, name: &str) -> Option<&'static str> {
        if !(1..=64).contains(&name.len()) || !name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)) {
            Some("a partition's name has 1 to 64 letters, digits and ._-")
        } else if self.tables.contains_key(name) {
            Some("an earlier line has this partition")
        } else if self.tables.len() >= limits::PARTITIONS {
            Some("there are as many partitions already as rackem takes")
        } else {
            None
        }
    }

    fn add_rules(
        &mut self,
        name: &str,
        settings: &Settings,
        accounts: &Accounts,
        left_out: &mut LeftOut,
    ) -> anyhow::Result<()> {
        let limit = |key: &str| settings.get(key).map(Setting::limit).transpose().map(Option::flatten);
        if let Some(most) = limit("maxnodes")?.filter(|most| *most < limits::NODES_PER_JOB) {
            let message = format!("The most nodes for a job in {name} is {most}.");
            self.reject(name, "nodes", format!("{}-", most + 1).into(), message);
        }
        if let Some(least) = limit("minnodes")?.filter(|least| *least > 1) {
            let message = format!("The fewest nodes for a job in {name} is {least}.");
            self.reject(name, "nodes", format!("1-{}", least - 1).into(), message);
        }
        if let Some(denied) = settings.get("denyaccounts") {
            if restriction(settings, "allowaccounts").is_some() {
                left_out.setting(denied, "Slurm ignores it too, beside AllowAccounts");
                return Ok(());
            }
            let paths = accounts.paths(denied, left_out);
            if !paths.is_empty() {
                self.reject(name, "account", list(&paths), format!("This account may not use {name}."));
            }
        }
        Ok(())
    }

    fn reject(&mut self, partition: &str, key: &str, values: Value, message: String) {
        let when = table([("partition", partition.into()), (key, values)]);
        let rule = table([("action", "reject".into()), ("message", message.into()), ("when", when.into())]);
        self.rules.push(rule.into());
    }
}

fn restriction<'a>(settings: &'a Settings, key: &str) -> Option<&'a Setting> {
    settings.get(key).filter(|setting| !setting.is(&["all", ""]))
}

/// As in Slurm, a job that gives no time gets the longest, and the default is never above that.
fn add_times(settings: &Settings, keys: &mut Table) -> anyhow::Result<()> {
    let longest = time(settings.get("maxtime"))?;
    let usual = time(settings.get("defaulttime"))?.into_iter().chain(longest).min();
    for (key, span) in [("max_time", longest), ("default_time", usual)] {
        if let Some(span) = span {
            keys.insert(key.into(), span.to_string().into());
        }
    }
    Ok(())
}

/// As a partition's `users` names them.
fn unix_groups(groups: &Setting, left_out: &mut LeftOut) -> Vec<String> {
    let mut entries = Vec::new();
    for group in groups.items() {
        let entry = format!("@{group}");
        if Caller::check_user(&entry).is_ok() && !entry.contains(';') {
            entries.push(entry);
        } else {
            left_out.item(groups, group, "a group's name can have no space, and none of /:;");
        }
    }
    entries
}

fn add_access(settings: &Settings, accounts: &Accounts, keys: &mut Table, left_out: &mut LeftOut) {
    let mut is_closed = settings.get("state").is_some_and(|state| !state.is(&["up"]));
    if let Some(allowed) = restriction(settings, "allowaccounts") {
        let paths = accounts.paths(allowed, left_out);
        if paths.is_empty() {
            left_out.setting(allowed, "none of its accounts is left, so the partition is closed");
            is_closed = true;
        } else {
            keys.insert("accounts".into(), list(&paths));
        }
    }
    if let Some(groups) = restriction(settings, "allowgroups") {
        let users = unix_groups(groups, left_out);
        if users.is_empty() {
            left_out.setting(groups, "none of its groups is left, so the partition is closed");
            is_closed = true;
        } else {
            keys.insert("users".into(), list(&users));
        }
    }
    if settings.get("rootonly").is_some_and(Setting::is_yes) {
        keys.insert("users".into(), Value::Array(vec!["root".into()]));
    }
    if is_closed {
        keys.insert("closed".into(), true.into());
    }
}
