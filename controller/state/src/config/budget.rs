//! The tree of budgets: each account's share, who manages it, and who may charge it.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use rackem_text::excerpt;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::{Config, names_in};
use crate::spec::{check_account, is_within_account};
use crate::{Caller, limits};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Budget {
    #[serde(skip_deserializing)]
    pub account: String,
    pub share: Share,
    /// They may change the shares below it.
    #[serde(deserialize_with = "users")]
    pub managers: Vec<String>,
    /// If empty, those of the nearest budget above that has any; with none, everyone.
    #[serde(deserialize_with = "members")]
    pub members: Vec<String>,
    /// The path that it had. It takes over that budget's usage, jobs and reservations, and those below it do likewise.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub renamed_from: Option<String>,
    /// The most that its jobs, and those of the budgets below it, hold at once.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub max_gpus: Option<u32>,
    /// A longer lease than the cluster's, for it and the budgets below it.
    #[serde(deserialize_with = "super::caps::longest", skip_serializing_if = "crate::is_default")]
    pub max_min_runtime: Option<rackem_text::Span>,
}

fn users<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let entries = match toml::Value::deserialize(from)? {
        toml::Value::String(entry) => vec![entry],
        list => Vec::<String>::deserialize(list).map_err(|error| de::Error::custom(error.message()))?,
    };
    let users = Vec::from_iter(entries.iter().flat_map(|entry| names_in(entry)));
    for user in &users {
        if user == "@" {
            return Err(de::Error::custom("a Unix group's name must follow the @, as in \"@nlp\""));
        }
        Caller::check_user(user).map_err(|rule| de::Error::custom(format!("{user:.64?}: {rule}")))?;
    }
    Ok(users)
}

/// An empty list would mean everyone, which is not what it says.
pub(super) fn members<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let members = users(from)?;
    if members.is_empty() { Err(de::Error::custom("the list is empty")) } else { Ok(members) }
}

/// Each former path of a budget, with the present one.
#[derive(Debug, Default)]
pub(crate) struct Renames<'a>(BTreeMap<&'a str, &'a str>);

impl Renames<'_> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The account's new path, if it or a budget above it has been renamed.
    pub fn of(&self, account: &str) -> Option<String> {
        let (former, present) = lineage(account).find_map(|above| self.0.get_key_value(above))?;
        Some(format!("{present}{}", &account[former.len()..]))
    }
}

/// A weight among siblings, in thousandths. `None` is Slurm's `parent`: the account's children
/// compete with its siblings, and if it has none it stands as well as its parent does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Share(pub Option<u64>);

/// A part of the cluster.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Fraction(pub u64);

impl Fraction {
    pub const WHOLE: Fraction = Fraction(1_000_000_000_000_000_000);

    pub fn of(self, amount: u64) -> u64 {
        (u128::from(amount) * u128::from(self.0) / u128::from(Fraction::WHOLE.0)) as u64
    }
}

/// Where a budget stands in the tree. Budgets are known by their place in [`Config::budgets`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Branch {
    /// The budget within which it competes, past any whose share is `parent`.
    pub parent: Option<usize>,
    /// It has no budget below it, so jobs can charge it.
    pub is_team: bool,
    pub fraction: Fraction,
}

impl Default for Share {
    fn default() -> Share {
        Share(Some(1_000))
    }
}

impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Share, String> {
        if text.trim().eq_ignore_ascii_case("parent") {
            return Ok(Share(None));
        }
        let (whole, decimals) = text.trim().split_once('.').unwrap_or((text.trim(), ""));
        let digits = format!("{whole}{:0<3}", decimals.trim_end_matches('0'));
        let is_plain = digits.len() == whole.len() + 3 && digits.bytes().all(|b| b.is_ascii_digit());
        let weight = digits.parse().ok().filter(|_| is_plain && text.contains(|c: char| c.is_ascii_digit()));
        weight.filter(|weight| *weight <= limits::SHARE * 1_000).map(|weight| Share(Some(weight))).ok_or_else(|| {
            format!(
                "{:?} is not a share: write a number from 0 to {} with at most 3 decimals, or \"parent\"",
                excerpt(text, 40),
                limits::SHARE
            )
        })
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            None => f.write_str("parent"),
            Some(weight) if weight % 1_000 == 0 => write!(f, "{}", weight / 1_000),
            Some(weight) => f.write_str(format!("{}.{:03}", weight / 1_000, weight % 1_000).trim_end_matches('0')),
        }
    }
}

impl<'de> Deserialize<'de> for Share {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Share, D::Error> {
        match toml::Value::deserialize(from)? {
            toml::Value::String(text) => text.parse(),
            other => other.to_string().parse(),
        }
        .map_err(de::Error::custom)
    }
}

/// An account's path, checked where the file has it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Path(Vec<String>);

impl<'de> Deserialize<'de> for Path {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Path, D::Error> {
        let text = String::deserialize(from)?;
        check_account(&text).map_err(de::Error::custom)?;
        let names: Vec<String> = text.split('/').map(String::from).collect();
        if names.len() > limits::BUDGET_DEPTH {
            return Err(de::Error::custom(format!("budgets can be at most {} deep", limits::BUDGET_DEPTH)));
        }
        Ok(Path(names))
    }
}

/// Each before those below it.
pub(super) fn read<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Budget>, D::Error> {
    let tables = BTreeMap::<Path, Budget>::deserialize(from)?;
    if tables.len() > limits::BUDGETS {
        return Err(de::Error::custom(format!("there can be at most {} budgets", limits::BUDGETS)));
    }
    Ok(tables.into_iter().map(|(Path(names), table)| Budget { account: names.join("/"), ..table }).collect())
}

/// The account, then each above it.
pub fn lineage(account: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(account), |account| Some(account.rsplit_once('/')?.0))
}

impl Config {
    pub(super) fn check_budgets(&self) -> Result<(), String> {
        for Budget { account, .. } in &self.budgets {
            if let Some(above) = lineage(account).find(|above| self.place_of_budget(above).is_none()) {
                return Err(format!("the budget {account} lies below {above}, which the file does not define"));
            }
        }
        let mut heirs = BTreeMap::new();
        for Budget { account, renamed_from, .. } in &self.budgets {
            let Some(former) = renamed_from else { continue };
            check_account(former).map_err(|rule| format!("`renamed_from` of the budget {account}: {rule}"))?;
            if self.place_of_budget(former).is_some() {
                return Err(format!("the budget {account} is renamed from {former}, which the file still defines"));
            }
            if let Some(other) = heirs.insert(former, account) {
                return Err(format!("the budgets {other} and {account} are both renamed from {former}"));
            }
        }
        Ok(())
    }

    /// Those that `earlier` has not made already.
    pub(crate) fn renames_since(&self, earlier: &Config) -> Renames<'_> {
        let is_new = |budget: &&Budget| {
            let before = earlier.place_of_budget(&budget.account).map(|place| &earlier.budgets[place]);
            before.is_none_or(|before| before.renamed_from != budget.renamed_from)
        };
        let budgets = self.budgets.iter().filter(is_new);
        Renames(budgets.filter_map(|budget| Some((budget.renamed_from.as_deref()?, &*budget.account))).collect())
    }

    pub fn place_of_budget(&self, account: &str) -> Option<usize> {
        // The order of the names, level by level, is that of the bytes with `/` as the lowest.
        let key = |byte: u8| if byte == b'/' { 0 } else { byte };
        self.budgets.binary_search_by(|budget| budget.account.bytes().map(key).cmp(account.bytes().map(key))).ok()
    }

    /// Whether the budget at this place has none below it.
    pub fn is_team(&self, place: usize) -> bool {
        let next = self.budgets.get(place + 1).zip(self.budgets.get(place));
        next.is_none_or(|(next, budget)| !is_within_account(&next.account, &budget.account))
    }

    /// One for each budget.
    pub fn tree(&self) -> Vec<Branch> {
        let weight = |place: &usize| self.budgets[*place].share.0;
        let parent = |budget: &Budget| {
            let above = lineage(&budget.account).skip(1).filter_map(|above| self.place_of_budget(above));
            above.into_iter().find(|place| weight(place).is_some())
        };
        let parents: Vec<Option<usize>> = self.budgets.iter().map(parent).collect();
        let mut sums = BTreeMap::<Option<usize>, u128>::new();
        for (place, parent) in parents.iter().enumerate() {
            *sums.entry(*parent).or_default() += u128::from(weight(&place).unwrap_or(0));
        }
        let mut tree: Vec<Branch> = Vec::new();
        for (place, parent) in parents.into_iter().enumerate() {
            let whole = parent.and_then(|parent| tree.get(parent)).map_or(Fraction::WHOLE, |above| above.fraction);
            let part = |weight| Fraction((u128::from(whole.0) * u128::from(weight) / sums[&parent].max(1)) as u64);
            tree.push(Branch { parent, is_team: self.is_team(place), fraction: weight(&place).map_or(whole, part) });
        }
        tree
    }

    fn budgets_from<'a>(&'a self, account: &'a str) -> impl Iterator<Item = &'a Budget> {
        lineage(account).filter_map(|account| self.budgets.get(self.place_of_budget(account)?))
    }

    /// Whether the user manages the budget within which this one competes, or one above that. The
    /// manager of a budget whose share is `parent` could otherwise take from its siblings.
    pub fn may_set_share(&self, account: &str, names_user: impl Fn(&[String]) -> bool) -> bool {
        let above = self.budgets_from(account).filter(|budget| budget.account != account);
        let mut around = above.skip_while(|budget| budget.share.0.is_none());
        around.any(|budget| names_user(&budget.managers))
    }

    /// Who may charge the account. Empty is everyone.
    pub fn members<'a>(&'a self, account: &'a str) -> &'a [String] {
        self.budgets_from(account).map(|budget| &budget.members[..]).find(|list| !list.is_empty()).unwrap_or(&[])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TREE: &str = r#"
        [budgets."nlp/pretrain"]
        share = 3
        members = ["ada"]
        [budgets.nlp]
        share = 60
        managers = ["ada"]
        [budgets.nlp-x]
        share = 40.0
        [budgets."nlp/all"]
        share = "Parent"
        [budgets."nlp/all/eval"]
        share = 0.5
        [budgets."nlp/all/data"]
        share = 0.5"#;

    #[test]
    fn shares_multiply_down_the_tree() {
        let config = Config::parse(TREE.as_bytes()).unwrap();
        let teams = config.budgets.iter().zip(config.tree()).filter(|(_, branch)| branch.is_team);
        let teams: Vec<_> = teams.map(|(budget, branch)| (&budget.account[..], branch.fraction.of(1_000))).collect();
        assert_eq!(teams, [("nlp/all/data", 75), ("nlp/all/eval", 75), ("nlp/pretrain", 450), ("nlp-x", 400)]);
        assert_eq!(Config::parse(config.to_toml().as_bytes()), Ok(config));
    }

    #[test]
    fn a_manager_rules_below_their_budget_only() {
        let config = Config::parse(TREE.as_bytes()).unwrap();
        let names_ada = |managers: &[String]| managers.iter().any(|manager| manager == "ada");
        let ruled = ["nlp", "nlp/pretrain", "nlp/all/eval", "nlp-x"].map(|path| config.may_set_share(path, names_ada));
        assert_eq!(ruled, [false, true, true, false]);
    }

    #[test]
    fn mistakes_are_named() {
        for (text, expected) in [
            ("[budgets.a]\nshare = -1", "line 2 (share): \"-1\" is not a share"),
            ("[budgets.a]\nshare = 0.0001", "line 2 (share): \"0.0001\" is not a share"),
            ("[budgets.a]\nshare = 1000000001", "line 2 (share): \"1000000001\" is not a share"),
            ("[budgets.a]\nshare = ''", "line 2 (share): \"\" is not a share"),
            ("[budgets.a]\nmembers = []", "line 2 (members): the list is empty"),
            ("[budgets.a]\nmembers = [' , ']", "line 2 (members): the list is empty"),
            ("[budgets.a]\nmembers = '@ nlp'", "line 2 (members): a Unix group's name must follow the @"),
            ("[budgets.a]\nmanagers = 'ada:bo'", "line 2 (managers): \"ada:bo\": a user's name"),
            ("[budgets.a]\n[budgets.b]\nrenamed_from = 'a'", "the budget b is renamed from a, which the file still"),
            ("budgets.b.renamed_from = 'a'\nbudgets.c.renamed_from = 'a'", "the budgets b and c are both renamed"),
            ("\n[budgets.'a b']", "line 2 ([budgets.'a b']): an account is a path"),
            ("[budgets.'a/b']", "the budget a/b lies below a, which"),
        ] {
            let error = Config::parse(text.as_bytes()).unwrap_err().0;
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
