//! What a new configuration would destroy. An operator must confirm each such change.

use rackem_text::excerpt;

use super::{Config, Limits, RuleAction, show};

/// Bounds a message that names thousands of budgets.
const NAMES_BYTES: usize = 300;

/// `None` if there are no names.
fn naming(what: &str, names: &[impl AsRef<str>]) -> Option<String> {
    let list = Vec::from_iter(names.iter().map(AsRef::as_ref)).join(", ");
    (!names.is_empty()).then(|| format!("{what}: {}", excerpt(&list, NAMES_BYTES)))
}

/// The keys that are set in `old` and not in `new`.
fn dropped(table: &str, old: &Limits, new: &Limits) -> Vec<String> {
    let kept = show::limits(new);
    let set = show::limits(old);
    set.keys().filter(|key| !kept.contains_key(*key)).map(|key| format!("{table}.{key}")).collect()
}

impl Config {
    /// In words that follow "it". A value that merely changes is no loss, unless records go with it.
    pub fn losses_to(&self, new: &Config) -> Vec<String> {
        let mut losses = self.lost_budgets(new);

        let partitions = self.partitions.iter().map(|partition| &partition.name);
        let partitions = Vec::from_iter(partitions.filter(|name| new.partition(Some(name)).is_none()));
        losses.extend(naming("removes partitions", &partitions));
        let checks = self.group_checks.iter().map(|check| &check.name);
        let checks = Vec::from_iter(checks.filter(|name| new.group_check(name).is_none()));
        losses.extend(naming("removes group checks", &checks));

        let (was, is) = (&self.policy, &new.policy);
        for (key, before, after, records) in [
            ("history", was.history, is.history, "jobs, with their audit entries and events"),
            ("window", was.window(), is.window(), "usage"),
        ] {
            if after < before {
                losses.push(format!("shortens `{key}` from {before} to {after}, which erases older {records}"));
            }
        }

        losses.extend(naming("drops limits", &self.lost_limits(new)));

        let rejecting = |config: &Config| config.rules.iter().filter(|rule| rule.action == RuleAction::Reject).count();
        if rejecting(new) < rejecting(self) {
            let gone = self.rules.iter().filter(|rule| rule.action == RuleAction::Reject && !new.rules.contains(rule));
            let messages = Vec::from_iter(gone.map(|rule| format!("{:?}", excerpt(&rule.message, 60))));
            losses.extend(naming("drops rules that reject jobs", &messages));
        }
        losses
    }

    fn lost_budgets(&self, new: &Config) -> Vec<String> {
        let renames = new.renames_since(self);
        let (mut removed, mut divided, mut opened) = (Vec::new(), Vec::new(), Vec::new());
        for (old_place, budget) in self.budgets.iter().enumerate() {
            let account = renames.of(&budget.account).unwrap_or_else(|| budget.account.clone());
            match new.place_of_budget(&account) {
                None => removed.push(&budget.account),
                Some(_) if !self.is_team(old_place) => {}
                Some(place) if !new.is_team(place) => divided.push(&budget.account),
                Some(_) if new.members(&account).is_empty() && !self.members(&budget.account).is_empty() => {
                    opened.push(&budget.account);
                }
                Some(_) => {}
            }
        }
        let losses = [
            naming("removes budgets", &removed).map(|loss| format!("{loss} (to rename one, give it `renamed_from`)")),
            naming("puts budgets below teams, whose usage then counts for nobody", &divided),
            naming("drops `members`, so that anyone may charge", &opened),
        ];
        losses.into_iter().flatten().collect()
    }

    fn lost_limits(&self, new: &Config) -> Vec<String> {
        let mut keys = dropped("limits", &self.limits, &new.limits);
        for old in &self.users {
            let place = new.users.binary_search_by(|one| one.user.cmp(&old.user));
            let limits = place.map(|place| new.users[place].limits).unwrap_or_default();
            keys.extend(dropped(&format!("users.{}", old.user), &old.limits, &limits));
        }
        keys.extend(self.lost_caps(new));
        keys
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn losses(old: &str, new: &str) -> String {
        let [old, new] = [old, new].map(|text| Config::parse(text.as_bytes()).unwrap());
        old.losses_to(&new).join("; ")
    }

    const RULE: &str = "[[rules]]\naction = 'reject'\nmessage = 'No.'";

    #[test]
    fn each_loss_is_named() {
        for (old, new, expected) in [
            ("[budgets.a]\n[budgets.b]", "", "removes budgets: a, b ("),
            ("[budgets.a]\n[budgets.'a/x']", "budgets.b.renamed_from = 'a'", "removes budgets: a/x ("),
            ("[budgets.a]", "[budgets.a]\n[budgets.'a/x']", "puts budgets below teams"),
            ("budgets.a.members = 'ada'", "[budgets.a]", "drops `members`, so that anyone may charge: a"),
            ("[partitions.p]\n[partitions.q]", "[partitions.q]", "removes partitions: p"),
            ("", "policy.history = '6m'", "shortens `history` from 90d to 6m"),
            ("policy.history = '400d'", "", "shortens `history` from 400d to 90d"),
            ("", "policy.window = '1d'", "shortens `window` from 7d to 1d"),
            ("limits.bytes = '1M'\nusers.ada.open_calls = 1", "", "drops limits: limits.bytes, users.ada.open_calls"),
            (RULE, &RULE.replace("reject", "warn"), "drops rules that reject jobs: \"No.\""),
        ] {
            let found = losses(old, new);
            assert!(found.starts_with(expected), "{found}");
        }
    }

    #[test]
    fn additions_edits_and_renames_lose_nothing() {
        for (old, new) in [
            ("", "[budgets.a]\n[partitions.p]\n[policy]\nhistory = '400d'\n[limits]\npending_jobs = 1"),
            ("policy.grace = '1s'", ""),
            ("[budgets.a]\nshare = 3\nmembers = 'ada'", "budgets.a.members = 'bo'"),
            ("[budgets.a]\n[budgets.'a/x']", "[budgets.b]\nrenamed_from = 'a'\n[budgets.'b/x']"),
            ("[budgets.a]", "[budgets.a]\n[budgets.b]"),
            ("users.ada.pending_jobs = 1", "users.ada.pending_jobs = 9"),
            (RULE, &RULE.replace("No.", "Never.")),
        ] {
            assert_eq!(losses(old, new), "", "{new}");
        }
    }
}
