//! `sacctmgr` and `sshare`, which show budgets as Slurm's accounts. Neither changes anything.

use std::collections::BTreeMap;

use rackem_client::api::Standing;
use rackem_client::slurm::CLUSTER_NAME;
use rackem_state::is_within_account;
use rackem_text::excerpt;

use super::options::Options;
use super::table::{Field, Fields, Table};
use rackem_console::exit::{Exit, Outcome};
use rackem_console::named::own_user;
use rackem_console::show;

pub const USAGE: &str = " show|list ENTITY [NAME[,NAME...]] [user=LIST] [account=LIST] [format=FIELDS] [withassoc]
  ENTITY is account, association, cluster, qos or user. Accounts are budgets, which `rackem config apply` changes.";

/// An account, or one user's right to charge it.
#[derive(Clone, Default)]
struct Association {
    budget: Standing,
    /// Empty in the account's own row.
    user: String,
    /// What a job of that user charges if it names none.
    default_account: String,
    /// The account's part of what all teams have used.
    usage: f64,
}

impl Association {
    fn parent(&self) -> String {
        let above = self.budget.account.rsplit_once('/').map_or("root", |(above, _)| above);
        if self.user.is_empty() { above.into() } else { String::new() }
    }

    /// As in Slurm's classic formula: a half for a team that has used just its share.
    fn fair_share(&self) -> f64 {
        if self.budget.fraction > 0.0 { (-self.usage / self.budget.fraction).exp2() } else { 0.0 }
    }
}

static SACCTMGR: Fields<Association> = Fields {
    filled: &[
        Field("Account", 10, |row| row.budget.account.clone()),
        Field("Cluster", 10, |_| CLUSTER_NAME.into()),
        Field("Coordinators", 20, |row| row.budget.managers.join(",")),
        Field("DefaultAccount", 10, |row| row.default_account.clone()),
        Field("Fairshare", 9, |row| row.budget.share.clone()),
        Field("ParentName", 10, Association::parent),
        Field("Share", 9, |row| row.budget.share.clone()),
        Field("User", 10, |row| row.user.clone()),
    ],
    blank: "AdminLevel DefaultQOS Description GrpJobs GrpSubmit GrpTRES GrpTRESMins GrpWall MaxJobs MaxNodes MaxSubmit \
        MaxTRES MaxTRESMins MaxWall Name Organization Partition Priority QOS",
};

static SSHARE: Fields<Association> = Fields {
    filled: &[
        Field("Account", -20, |row| row.budget.account.clone()),
        Field("Cluster", 10, |_| CLUSTER_NAME.into()),
        Field("EffectvUsage", 13, |row| format!("{:.6}", row.usage)),
        Field("FairShare", 10, |row| format!("{:.6}", row.fair_share())),
        Field("NormShares", 11, |row| format!("{:.6}", row.budget.fraction)),
        Field("NormUsage", 11, |row| format!("{:.6}", row.usage)),
        Field("RawShares", 10, |row| row.budget.share.clone()),
        Field("RawUsage", 11, |row| format!("{:.0}", row.budget.used_gpu_hours * 3_600.0)),
        Field("User", 10, |row| row.user.clone()),
    ],
    blank: "GrpTRESMins GrpTRESRaw ID LevelFS Partition TRESRunMins",
};

/// Each budget, and after a team each user who may charge it. A team with no members is open to all, and has a row for
/// each of `users`, or else for the caller. Rows of other users are left out, unless `users` is empty.
async fn associations(users: &[String]) -> Outcome<Vec<Association>> {
    let listing = show::fresh(super::client(None)?.budgets(None).await?);
    let mut budgets = listing.budgets;
    // A group with nobody in it stays as it is written, since a team with no members would be open to all.
    let groups = listing.unix_groups.into_iter().filter(|group| !group.members.is_empty());
    let groups = BTreeMap::from_iter(groups.map(|group| (format!("@{}", group.name), group.members)));
    for budget in budgets.iter_mut().filter(|budget| budget.members.iter().any(|entry| groups.contains_key(entry))) {
        let entries = std::mem::take(&mut budget.members).into_iter();
        budget.members = entries.flat_map(|entry| groups.get(&entry).cloned().unwrap_or_else(|| vec![entry])).collect();
        budget.members.sort();
        budget.members.dedup();
    }
    let all_used: f64 = budgets.iter().filter(|one| one.rank.is_some()).map(|team| team.used_gpu_hours).sum();
    let anybody = if users.is_empty() { vec![own_user()] } else { users.to_vec() };
    // Each budget comes before those below it, which inherit its members.
    let mut members_of = BTreeMap::<&str, &[String]>::new();
    let mut rows = Vec::new();
    for budget in &budgets {
        let inherited = budget.account.rsplit_once('/').and_then(|(above, _)| members_of.get(above).copied());
        let members = if budget.members.is_empty() { inherited.unwrap_or_default() } else { &budget.members };
        members_of.insert(&budget.account, members);
        let usage = if all_used > 0.0 { budget.used_gpu_hours / all_used } else { 0.0 };
        let budget = Standing { members: Vec::new(), ..budget.clone() };
        let account = Association { budget, usage, ..Association::default() };
        rows.push(account.clone());
        if account.budget.rank.is_some() {
            let allowed = if members.is_empty() { &anybody } else { members };
            let asked = allowed.iter().filter(|user| users.is_empty() || users.contains(user));
            rows.extend(asked.map(|user| Association { user: user.clone(), ..account.clone() }));
        }
    }
    let teams = Vec::from_iter(budgets.iter().filter(|one| one.rank.is_some()).map(|team| team.account.as_str()));
    let mut teams_of = BTreeMap::<&str, Vec<&str>>::new();
    for team in &teams {
        members_of[team].iter().for_each(|user| teams_of.entry(user).or_default().push(team));
    }
    for row in rows.iter_mut().filter(|row| !row.user.is_empty()) {
        if let [only] = teams_of.get(row.user.as_str()).unwrap_or(&teams)[..] {
            row.default_account = only.into();
        }
    }
    Ok(rows)
}

fn is_among(accounts: &[String], row: &Association) -> bool {
    accounts.is_empty() || accounts.iter().any(|tree| is_within_account(&row.budget.account, tree))
}

fn print(options: &Options, fields: &Fields<Association>, names: &[String], rows: &[Association]) -> Outcome {
    let mut table = Table::new(options, fields.choose(names)?);
    rows.iter().for_each(|row| table.add(row));
    table.print()
}

fn items(list: &str) -> Vec<String> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect()
}

/// Whether the word is a start of `name`, in any case.
fn begins(word: &str, name: &str) -> bool {
    !word.is_empty() && name.starts_with(&word.to_lowercase())
}

/// What follows `show ENTITY`.
#[derive(Default)]
struct Conditions {
    names: Vec<String>,
    users: Vec<String>,
    accounts: Vec<String>,
    format: Vec<String>,
    with_associations: bool,
}

impl Conditions {
    fn read(words: &[String]) -> Outcome<Conditions> {
        let mut read = Conditions::default();
        for word in words {
            match word.split_once('=') {
                None if word.len() >= 5 && begins(word, "withassociations") => read.with_associations = true,
                None if ["where", "tree"].contains(&word.to_lowercase().as_str()) => {}
                None => read.names.extend(items(word)),
                Some((key, list)) if begins(key, "format") => read.format.extend(items(list)),
                Some((key, list)) if begins(key, "names") => read.names.extend(items(list)),
                Some((key, list)) if begins(key, "users") => read.users.extend(items(list)),
                Some((key, list)) if begins(key, "accounts") => read.accounts.extend(items(list)),
                Some((key, name)) if begins(key, "clusters") && name.eq_ignore_ascii_case(CLUSTER_NAME) => {}
                Some(_) => {
                    let word = excerpt(word, 60);
                    return Err(Exit::bad_input(format!("{word:?} is not supported; choose by user= or account=")));
                }
            }
        }
        Ok(read)
    }
}

pub async fn sacctmgr(options: Options) -> Outcome {
    let [verb, entity, rest @ ..] = &options.words[..] else {
        return Err(Exit::bad_input("write `show account`, or association, cluster, qos or user"));
    };
    if !begins(verb, "show") && !begins(verb, "list") {
        let verb = excerpt(verb, 40);
        return Err(Exit::bad_input(format!("{verb:?} is not supported: `rackem config apply` changes the budgets")));
    }
    let entity = super::scontrol::choose(Some(entity), "accounts associations clusters qos users")?;
    let Conditions { names, mut users, mut accounts, format, with_associations } = Conditions::read(rest)?;
    let with_associations = options.has("associations") || with_associations;
    if entity == "users" { &mut users } else { &mut accounts }.extend(names);
    let (usual, rows) = match entity {
        "clusters" => ("Cluster", vec![Association::default()]),
        "qos" => ("Name,Priority", Vec::new()),
        _ => {
            let mut rows = associations(&users).await?;
            rows.retain(|row| is_among(&accounts, row));
            choose_rows(entity, with_associations, !users.is_empty(), rows)
        }
    };
    print(&options, &SACCTMGR, &if format.is_empty() { items(usual) } else { format }, &rows)
}

/// Gives the usual fields too.
fn choose_rows(
    entity: &str,
    with_associations: bool,
    names_users: bool,
    mut rows: Vec<Association>,
) -> (&'static str, Vec<Association>) {
    if entity == "users" || names_users {
        rows.retain(|row| !row.user.is_empty());
    }
    match (entity, with_associations) {
        ("accounts", false) => {
            rows.dedup_by(|later, first| later.budget.account == first.budget.account);
            ("Account,Description,Organization", rows)
        }
        ("users", false) => {
            rows.sort_by(|a, b| a.user.cmp(&b.user));
            rows.dedup_by(|later, first| later.user == first.user);
            ("User,DefaultAccount,AdminLevel", rows)
        }
        ("users", true) => {
            rows.sort_by(|a, b| a.user.cmp(&b.user));
            ("User,DefaultAccount,AdminLevel,Cluster,Account,Partition,Share", rows)
        }
        _ => ("Cluster,Account,User,Partition,Share", rows),
    }
}

pub async fn sshare(options: Options) -> Outcome {
    options.expect_no_words()?;
    let mut users = options.list("users");
    if !options.has("all") && users.is_empty() {
        users.push(own_user());
    }
    let (accounts, only_users) = (options.list("accounts"), options.has("Users"));
    let mut rows = associations(&users).await?;
    rows.retain(|row| is_among(&accounts, row) && !(only_users && row.user.is_empty()));
    let usual = match options.has("long") {
        true => "Account,User,RawShares,NormShares,RawUsage,NormUsage,EffectvUsage,FairShare,LevelFS",
        false => "Account,User,RawShares,NormShares,RawUsage,EffectvUsage,FairShare",
    };
    let format = options.list("format");
    print(&options, &SSHARE, &if format.is_empty() { items(usual) } else { format }, &rows)
}
