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
    /// The `PartitionName` of the first in `tables`.
    first: Option<Setting>,
}

/// Why a setting is left out, if it is.
fn reason_against(setting: &Setting) -> Option<&'static str> {
    match setting.name().as_str() {
        "nodes" | "default" | "maxtime" | "defaulttime" | "state" | "rootonly" | "maxnodes" | "minnodes"
        | "allowaccounts" | "denyaccounts" | "allowgroups" | "allowqos" | "denyqos" | "reqresv" | "oversubscribe"
        | "shared" | "exclusive" => None,
        "allocnodes" if setting.is(&["all"]) => None,
        "allocnodes" => Some("a user with a token can submit from any host"),
        "qos" => Some("there is no QOS, so the partition has none of its limits"),
        "priority" | "prioritytier" | "priorityjobfactor" | "preemptmode" | "gracetime" => {
            Some("budgets and leases decide who goes first and who is preempted")
        }
        "topology" => Some("run `rackem topology apply`, and then set the partition's `topology`"),
        _ => Some(NO_COUNTERPART),
    }
}

/// `None` is no limit, and zero is not.
fn time(setting: Option<&Setting>) -> anyhow::Result<Option<Span>> {
    let Some(setting) = setting.filter(|setting| !setting.is_unlimited()) else { return Ok(None) };
    let span = Span::parse_time_limit(&setting.value).map_err(|error| setting.error(error))?;
    // Slurm rounds up to whole minutes.
    Ok(Some(span.map_or(Span::ZERO, |span| Span::minutes(span.0.div_ceil(60_000)))))
}

fn flag(settings: &Settings, key: &str) -> anyhow::Result<bool> {
    settings.get(key).map_or(Ok(false), Setting::flag)
}

fn close(keys: &mut Table, setting: &Setting, reason: &'static str, left_out: &mut LeftOut) {
    keys.insert("closed".into(), true.into());
    left_out.setting(setting, reason);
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
            if let Some((members, undefined)) = members.zip(nodes.undefined(&names)) {
                left_out.note_item(
                    members,
                    &undefined,
                    "no NodeName line defines these nodes; they stay in the partition",
                );
            }
            keys.insert("nodes".into(), hostlist::compress(names).into());
        }
        add_times(&settings, &mut keys, left_out)?;
        add_access(&settings, accounts, &mut keys, left_out)?;
        add_qos_access(&settings, accounts.default_qos(), &mut keys, left_out);
        add_sharing(&settings, &mut keys, left_out);
        self.add_rules(name, &settings, accounts, left_out)?;
        if flag(&settings, "default")? {
            self.default = Some(name.to_owned());
        }
        self.first.get_or_insert_with(|| line.head.clone());
        self.tables.insert(name.to_owned(), keys.into());
        Ok(())
    }

    pub fn mark_default(&mut self, left_out: &mut LeftOut) {
        if let Some(name) = &self.default
            && let Some(Value::Table(keys)) = self.tables.get_mut(name)
        {
            keys.insert("default".into(), true.into());
        } else if let Some(first) = &self.first {
            left_out.note_item(first, &first.value, "no other partition is the default, so this one is");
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

/// An empty list allows nobody.
fn restriction<'a>(settings: &'a Settings, key: &str) -> Option<&'a Setting> {
    settings.get(key).filter(|setting| !setting.is(&["all"]))
}

/// As in Slurm, a job that gives no time gets the longest, and the default is never above that.
fn add_times(settings: &Settings, keys: &mut Table, left_out: &mut LeftOut) -> anyhow::Result<()> {
    let mut longest = time(settings.get("maxtime"))?;
    if longest == Some(Span::ZERO) {
        close(keys, &settings["maxtime"], "no job fits in a time of 0, so the partition is closed", left_out);
        longest = None;
    }
    let mut usual = time(settings.get("defaulttime").filter(|setting| !setting.is(&["none"])))?;
    if usual == Some(Span::ZERO) {
        left_out.setting(&settings["defaulttime"], "a job that gives no time is taken, and gets the longest");
        usual = None;
    }
    let usual = usual.into_iter().chain(longest).min();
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

fn add_access(
    settings: &Settings,
    accounts: &Accounts,
    keys: &mut Table,
    left_out: &mut LeftOut,
) -> anyhow::Result<()> {
    if settings.get("state").is_some_and(|state| !state.is(&["up"])) {
        keys.insert("closed".into(), true.into());
    }
    if let Some(allowed) = restriction(settings, "allowaccounts") {
        let paths = accounts.paths(allowed, left_out);
        if paths.is_empty() {
            close(keys, allowed, "none of its accounts is left, so the partition is closed", left_out);
        } else {
            keys.insert("accounts".into(), list(&paths));
        }
    }
    if let Some(groups) = restriction(settings, "allowgroups") {
        let users = unix_groups(groups, left_out);
        if users.is_empty() {
            close(keys, groups, "none of its groups is left, so the partition is closed", left_out);
        } else {
            keys.insert("users".into(), list(&users));
        }
    }
    if flag(settings, "rootonly")? {
        keys.insert("users".into(), Value::Array(vec!["root".into()]));
    }
    if flag(settings, "reqresv")? {
        close(keys, &settings["reqresv"], "a partition cannot require a reservation, so it is closed", left_out);
    }
    Ok(())
}

/// Sites keep a partition for its owners by a QOS that only they have.
fn add_qos_access(settings: &Settings, default_qos: &str, keys: &mut Table, left_out: &mut LeftOut) {
    let names_default = |setting: &Setting| setting.items().any(|qos| qos.eq_ignore_ascii_case(default_qos));
    let (setting, takes_default) = match (restriction(settings, "allowqos"), settings.get("denyqos")) {
        (Some(allowed), _) => (allowed, names_default(allowed)),
        (None, Some(denied)) => (denied, !names_default(denied)),
        (None, None) => return,
    };
    if takes_default {
        left_out.setting(setting, "there is no QOS, so the partition takes every job, as it took the default QOS");
    } else {
        let reason = "it bars the default QOS, so the partition is closed; set its `accounts` or `users`, and open it";
        close(keys, setting, reason, left_out);
    }
}

fn add_sharing(settings: &Settings, keys: &mut Table, left_out: &mut LeftOut) {
    for (key, reason) in [("oversubscribe", "jobs never share a GPU"), ("exclusive", NO_COUNTERPART)] {
        let Some(setting) = settings.get(key).filter(|setting| !setting.is(&["no", "none"])) else { continue };
        if setting.is(&["exclusive", "node", "topo"]) {
            keys.insert("whole_nodes".into(), true.into());
            left_out.note(setting, "it becomes `whole_nodes`, but jobs that ask for part of a node's GPUs share it");
        } else {
            left_out.setting(setting, reason);
        }
    }
}
