//! The settings of `slurm.conf` for the whole cluster.

use rackem_text::Span;
use toml::{Table, Value};

use super::accounts::Accounts;
use super::conf::Line;
use super::setting::{LeftOut, NO_COUNTERPART, Setting, table};

#[derive(Default)]
pub struct Policy {
    pub keys: Table,
    needs_account: bool,
}

impl Policy {
    pub fn add(&mut self, line: &Line, accounts: &Accounts, left_out: &mut LeftOut) -> anyhow::Result<()> {
        for setting in std::iter::once(&line.head).chain(&line.rest) {
            let name = setting.name();
            if name == "killwait"
                && let Some(seconds) = setting.limit()?
            {
                self.keys.insert("grace".into(), Span::secs(seconds.into()).to_string().into());
            } else if name == "accountingstorageenforce" && accounts.has_budgets() {
                self.needs_account = enforces_associations(setting, left_out);
            } else {
                left_out.setting(setting, advice(&name));
            }
        }
        Ok(())
    }

    /// Without it, a job with no account would run at lease 0, outside every `members`, `max_gpus` and `DenyAccounts`.
    pub fn rule(&self) -> Option<Value> {
        let when = table([("account", "".into())]);
        let message = "Every job here charges a team. Name yours with --account.";
        let rule = table([("action", "reject".into()), ("message", message.into()), ("when", when.into())]);
        self.needs_account.then_some(Value::Table(rule))
    }
}

fn enforces_associations(setting: &Setting, left_out: &mut LeftOut) -> bool {
    let mut is_enforced = false;
    for item in setting.items() {
        let option = item.to_ascii_lowercase();
        is_enforced |= !["0", "none", "nojobs", "nosteps"].contains(&option.as_str());
        if !["associations", "1", "limits", "2"].contains(&option.as_str()) {
            left_out.item(setting, item, NO_COUNTERPART);
        }
    }
    is_enforced
}

fn advice(name: &str) -> &'static str {
    match name {
        "prolog" | "epilog" | "rebootprogram" => "set [prolog], [epilog] and [reboot] in node.toml",
        "healthcheckprogram" | "healthcheckinterval" => "add it to [[checks]] in node.toml",
        "mailprog" | "maildomain" => "set [notify] in controller.toml",
        "jobsubmitplugins" => "write the filter as [[rules]]",
        "slurmdtimeout" => "rackem notices a dead node sooner; see `node_timeout` under [policy]",
        "topologyplugin" => "give topology.conf or topology.yaml to `rackem topology apply`",
        "accountingstorageenforce" => "there are no budgets to enforce; give --accounts",
        "downnodes" => "use `rackem node drain` once the nodes have joined",
        _ if name.starts_with("priority") || name.starts_with("preempt") => {
            "budgets and leases decide who goes first and who is preempted"
        }
        _ => NO_COUNTERPART,
    }
}
