//! The accounts, users and QOS of a `sacctmgr` dump, as budgets and limits.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{Caller, limits};
use toml::{Table, Value};

use super::conf::Line;
use super::setting::{Fate, LeftOut, NO_COUNTERPART, Setting, list, number, table};

const ROOT: &str = "root";
/// How a dump writes `Fairshare=parent`.
const PARENT_SHARE: &str = "2147483647";
const NORMAL_QOS: &str = "normal";
const NO_BUDGET: &str = "there is no budget for this account";
const NO_QOS: &str = "there is no QOS; budgets and leases take its place";
const ONLY_GPUS: &str = "only a cap on GPUs of every type together is carried over";

struct Account {
    head: Setting,
    path: String,
    keys: Table,
    members: BTreeSet<String>,
    /// Its users' shares together, which is their weight against the accounts below it.
    members_share: u32,
    has_children: bool,
}

#[derive(Default)]
pub struct Accounts {
    /// By Slurm's name, in lower case. Empty without a dump.
    accounts: BTreeMap<String, Account>,
    /// By the account's name.
    managers: BTreeMap<String, BTreeSet<String>>,
    /// That of a job that names none, if the dump says.
    default_qos: Option<String>,
    /// For every user.
    pub limits: Table,
    pub users: Table,
}

fn is_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c))
}

/// Puts the `gres/gpu` of a list such as `cpu=64,gres/gpu=8` under `key`.
fn add_gpu_cap(setting: &Setting, key: &str, keys: &mut Table, left_out: &mut LeftOut) {
    for item in setting.items() {
        let count = item.to_ascii_lowercase().strip_prefix("gres/gpu=").and_then(|count| count.parse::<u32>().ok());
        if let Some(count) = count {
            keys.insert(key.into(), number(count));
        } else if !item.ends_with("=-1") {
            left_out.item(setting, item, ONLY_GPUS);
        }
    }
}

fn add_job_cap(setting: &Setting, keys: &mut Table, left_out: &mut LeftOut) -> anyhow::Result<()> {
    let Some(count) = setting.limit()? else { return Ok(()) };
    keys.insert("pending_jobs".into(), number(count));
    if count > 0 {
        left_out.note(setting, "it becomes `pending_jobs`, which does not count running jobs");
    }
    Ok(())
}

fn add_qos_caps(line: &Line, keys: &mut Table, left_out: &mut LeftOut) -> anyhow::Result<()> {
    for setting in &line.rest {
        match setting.name().as_str() {
            "maxtresperuser" | "maxtrespu" => add_gpu_cap(setting, "gpus", keys, left_out),
            "maxsubmitjobsperuser" | "maxsubmitjobspu" => add_job_cap(setting, keys, left_out)?,
            _ => leave_out(setting, left_out),
        }
    }
    Ok(())
}

/// As in Slurm, a cluster that has one QOS needs no `DefaultQOS`.
fn default_qos_of(cluster: &[Setting]) -> Option<String> {
    let find = |name: &str| cluster.iter().find(|setting| setting.name() == name);
    let only = find("qos").filter(|setting| setting.items().count() == 1);
    find("defaultqos").or(only).map(|setting| setting.value.to_string())
}

/// For a setting that the line's kind does not carry over.
fn leave_out(setting: &Setting, left_out: &mut LeftOut) {
    match setting.name().as_str() {
        "description" | "organization" => {}
        "qos" | "defaultqos" if setting.is(&[NORMAL_QOS]) => {}
        "qos" | "defaultqos" => left_out.setting(setting, NO_QOS),
        "maxwall"
        | "maxwallduration"
        | "maxwalldurationperjob"
        | "maxnodes"
        | "maxnodesperjob"
        | "maxtres"
        | "maxtresperjob" => left_out.setting(setting, "write a limit on a job's time or nodes as [[rules]]"),
        _ => left_out.setting(setting, NO_COUNTERPART),
    }
}

impl Account {
    fn new(head: &Setting, path: String, keys: Table) -> Account {
        Account { head: head.clone(), path, keys, members: BTreeSet::new(), members_share: 0, has_children: false }
    }

    /// The root is one only for its own users.
    fn is_budget(&self) -> bool {
        self.path != ROOT || !self.members.is_empty()
    }
}

impl Accounts {
    pub fn read(lines: &[Line], left_out: &mut LeftOut) -> anyhow::Result<Accounts> {
        let mut accounts = Accounts::default();
        let Some(first) = lines.first() else { return Ok(accounts) };
        accounts.accounts.insert(ROOT.into(), Account::new(&first.head, ROOT.into(), Table::new()));
        let mut clusters = lines.iter().filter(|line| matches!(line.head.name().as_str(), "cluster" | "machine"));
        let cluster_settings = clusters.next().map_or(&[][..], |line| line.rest.as_slice());
        if let Some(second) = clusters.next() {
            return Err(second.head.error("this is a second cluster; give the dump of one"));
        }
        accounts.default_qos = default_qos_of(cluster_settings);
        if !lines.iter().any(|line| line.head.name() == "qos") {
            let reason = "the dump has none, as before Slurm 25.05; look for limits with `sacctmgr show qos`";
            left_out.add(&first.head.place, Fate::Noted, "QOS", reason);
        }
        for setting in cluster_settings {
            match setting.name().as_str() {
                "fairshare" => {}
                "maxsubmitjobs" => add_job_cap(setting, &mut accounts.limits, left_out)?,
                _ => leave_out(setting, left_out),
            }
        }
        let mut associations = BTreeMap::<&str, usize>::new();
        for line in lines.iter().filter(|line| line.head.name() == "user") {
            *associations.entry(&*line.head.value).or_default() += 1;
        }
        let (mut parent, mut qos_caps) = (ROOT.to_owned(), Table::new());
        for line in lines {
            match line.head.name().as_str() {
                "parent" => {
                    parent = line.head.value.to_lowercase();
                    for setting in &line.rest {
                        left_out.setting(setting, "a Parent line has only a name");
                    }
                }
                "account" => accounts.add_account(line, &parent, left_out)?,
                "user" => accounts.add_user(line, &parent, associations[&*line.head.value] == 1, left_out)?,
                "qos" if line.head.is(&[accounts.default_qos()]) => add_qos_caps(line, &mut qos_caps, left_out)?,
                "qos" => left_out.item(&line.head, &line.head.value, NO_QOS),
                _ => {}
            }
        }
        accounts.cap_every_user(qos_caps);
        accounts.leave_out_lost_coordinators(lines, left_out);
        Ok(accounts)
    }

    pub fn default_qos(&self) -> &str {
        self.default_qos.as_deref().unwrap_or(NORMAL_QOS)
    }

    pub fn has_budgets(&self) -> bool {
        self.accounts.values().any(Account::is_budget)
    }

    /// A QOS binds a user whose own limit is higher too, but `[users.NAME]` overrides `[limits]`.
    fn cap_every_user(&mut self, caps: Table) {
        for (key, most) in caps {
            for (_, keys) in self.users.iter_mut() {
                if let Some(own) = keys.get_mut(key.as_str())
                    && own.as_integer() > most.as_integer()
                {
                    *own = most.clone();
                }
            }
            self.limits.insert(key, most);
        }
    }

    fn leave_out_lost_coordinators(&self, lines: &[Line], left_out: &mut LeftOut) {
        for setting in lines.iter().flat_map(|line| &line.rest).filter(|setting| setting.name() == "coordinator") {
            for name in setting.items().map(str::to_lowercase) {
                if name == ROOT || !self.accounts.contains_key(&name) {
                    left_out.item(setting, &name, NO_BUDGET);
                }
            }
        }
    }

    fn add_account(&mut self, line: &Line, parent: &str, left_out: &mut LeftOut) -> anyhow::Result<()> {
        let name = line.head.value.to_lowercase();
        let path = match self.path_for(&name, parent) {
            Ok(path) => path,
            Err(reason) => {
                left_out.item(&line.head, &name, reason);
                return Ok(());
            }
        };
        let mut keys = Table::new();
        for setting in &line.rest {
            match setting.name().as_str() {
                "fairshare" | "share" | "shares" if setting.is(&["parent", PARENT_SHARE]) => {
                    keys.insert("share".into(), "parent".into());
                }
                "fairshare" | "share" | "shares" => match setting.limit()?.unwrap_or(1) {
                    share if u64::from(share) > limits::SHARE => left_out.setting(setting, "the share is too large"),
                    share => {
                        keys.insert("share".into(), number(share));
                    }
                },
                "grptres" => add_gpu_cap(setting, "max_gpus", &mut keys, left_out),
                _ => leave_out(setting, left_out),
            }
        }
        if let Some(above) = self.accounts.get_mut(parent) {
            above.has_children = true;
        }
        self.accounts.insert(name, Account::new(&line.head, path, keys));
        Ok(())
    }

    /// Fails with the reason why the account is left out.
    fn path_for(&self, name: &str, parent: &str) -> Result<String, &'static str> {
        let above = self.accounts.get(parent).ok_or("its parent is left out, or is not in the file above it")?;
        let path = if parent == ROOT { name.to_owned() } else { format!("{}/{name}", above.path) };
        // It may need a team of the same name below it, for its own users.
        if path.split('/').count() >= limits::BUDGET_DEPTH || path.len() + 1 + name.len() > limits::NAME_BYTES {
            Err("its path is too deep or too long for a budget")
        } else if !is_name(name) {
            Err("a budget's name has letters, digits and ._-")
        } else if self.accounts.contains_key(name) {
            Err("there is an account of this name already")
        } else {
            Ok(path)
        }
    }

    /// Slurm limits a user in each association apart, so those limits are the user's only if there is just one.
    fn add_user(&mut self, line: &Line, parent: &str, is_only: bool, left_out: &mut LeftOut) -> anyhow::Result<()> {
        let user: &str = &line.head.value;
        if user == ROOT && parent == ROOT {
            let usual = ["defaultaccount", "adminlevel", "fairshare"];
            for setting in line.rest.iter().filter(|setting| !usual.contains(&setting.name().as_str())) {
                leave_out(setting, left_out);
            }
            return Ok(());
        }
        if Caller::check_user(user).is_err() || user.starts_with('@') || user.contains(';') {
            left_out.item(&line.head, user, "rackem does not take this as a user's name");
            return Ok(());
        }
        let Some(account) = self.accounts.get_mut(parent) else {
            left_out.item(&line.head, user, "its account is left out, or is not in the file above it");
            return Ok(());
        };
        let mut keys = Table::new();
        let mut share = 1;
        for setting in &line.rest {
            match setting.name().as_str() {
                "fairshare" | "share" | "shares" if setting.is(&["1", "parent", PARENT_SHARE]) => {}
                "fairshare" | "share" | "shares" => {
                    share = setting.limit()?.unwrap_or(1);
                    left_out.setting(setting, "teams have shares, and users do not");
                }
                "defaultaccount" if is_only => {}
                "defaultaccount" => left_out.setting(setting, "a member of several teams gives --account"),
                "grptres" if is_only => add_gpu_cap(setting, "gpus", &mut keys, left_out),
                "maxsubmitjobs" if is_only => add_job_cap(setting, &mut keys, left_out)?,
                "grptres" | "maxsubmitjobs" => {
                    left_out.setting(setting, "the user has several associations; set one limit under [users.NAME]");
                }
                "coordinator" => {
                    for name in setting.items() {
                        self.managers.entry(name.to_lowercase()).or_default().insert(user.to_owned());
                    }
                }
                "adminlevel" if setting.is(&["none"]) => {}
                "adminlevel" => left_out.setting(setting, "give the user an operator's token"),
                "partition" => left_out.setting(setting, "a member may use every partition that the team may"),
                _ => leave_out(setting, left_out),
            }
        }
        if account.members.insert(user.to_owned()) {
            account.members_share = account.members_share.saturating_add(share);
        }
        if !keys.is_empty() {
            self.users.insert(user.to_owned(), keys.into());
        }
        Ok(())
    }

    /// The budgets for a list of Slurm's accounts. Without a dump, each is taken to be at the top.
    pub fn paths(&self, setting: &Setting, left_out: &mut LeftOut) -> BTreeSet<String> {
        let mut paths = BTreeSet::new();
        for name in setting.items().map(str::to_lowercase).collect::<BTreeSet<_>>() {
            match self.accounts.get(&name) {
                Some(_) if name == ROOT => {
                    let budgets = self.accounts.values().filter(|one| one.is_budget());
                    paths.extend(budgets.map(|one| one.path.clone()).filter(|path| !path.contains('/')));
                }
                Some(account) => {
                    paths.insert(account.path.clone());
                }
                None if self.accounts.is_empty() && is_name(&name) => {
                    left_out.note(setting, "without --accounts there are no budgets, so anyone can name any account");
                    paths.insert(name);
                }
                None => left_out.item(setting, &name, NO_BUDGET),
            }
        }
        paths
    }

    pub fn budgets(&self, left_out: &mut LeftOut) -> Table {
        let mut budgets = BTreeMap::<String, Value>::new();
        for (name, account) in &self.accounts {
            let Account { head, path, members, .. } = account;
            let share = number(account.members_share.min(limits::SHARE as u32));
            let own_team = || Value::Table(table([("share", share.clone()), ("members", list(members))]));
            if name == ROOT {
                if !members.is_empty() {
                    budgets.insert(path.clone(), own_team());
                }
                continue;
            }
            let mut keys = account.keys.clone();
            if let Some(managers) = self.managers.get(name) {
                keys.insert("managers".into(), list(managers));
            }
            match (account.has_children, members.is_empty()) {
                (true, true) => {}
                (true, false) => {
                    left_out.note_item(
                        head,
                        name,
                        "only teams are charged, so its users get a team of that name below it",
                    );
                    budgets.insert(format!("{path}/{name}"), own_team());
                }
                // With no members it would be open to everyone.
                (false, true) => {
                    keys.insert("members".into(), Value::Array(vec![ROOT.into()]));
                }
                (false, false) => {
                    keys.insert("members".into(), list(members));
                }
            }
            budgets.insert(path.clone(), keys.into());
        }
        budgets.into_iter().collect()
    }
}
