//! `user disable`, `enable`, `disabled` and `groups`.

use clap::Subcommand;
use rackem_client::api::{DisabledUser, UnixGroup};
use rackem_client::{Client, Error, JobFilter};
use serde_json::json;

use crate::{Changing, Reading};
use rackem_console::exit::Outcome;
use rackem_console::show;

#[derive(Subcommand)]
pub enum User {
    /// Shut a user out, and hold their waiting jobs. Running jobs go on
    Disable {
        name: String,
        #[command(flatten)]
        changing: Changing,
    },
    /// Let a disabled user in again, with the tokens and the jobs that they had
    Enable {
        name: String,
        #[command(flatten)]
        changing: Changing,
    },
    /// List the users who are disabled
    Disabled(Reading),
    /// List the Unix groups that budgets and partitions name, with their members
    Groups(Reading),
}

impl User {
    pub async fn run(self) -> Outcome {
        match self {
            User::Disable { name, changing } => disable(&changing.client()?, &name).await,
            User::Enable { name, changing } => Ok(changing.client()?.set_user_disabled(&name, false).await?),
            User::Disabled(reading) => list_disabled(reading).await,
            User::Groups(reading) => list_groups(reading).await,
        }
    }
}

async fn disable(client: &Client, name: &str) -> Outcome {
    client.set_user_disabled(name, true).await?;
    // The user is disabled even if this cannot be found out, as when operators disable themselves.
    if matches!(has_token_or_job(client, name).await, Ok(false)) {
        show::note(format_args!("rackem: {name} is disabled, but no token or job has that user; check the spelling"));
    }
    Ok(())
}

async fn has_token_or_job(client: &Client, name: &str) -> Result<bool, Error> {
    if client.tokens().await?.value.iter().any(|token| token.user.eq_ignore_ascii_case(name)) {
        return Ok(true);
    }
    let mut filter = JobFilter::default();
    (filter.all, filter.user) = (true, Some(name.to_owned()));
    Ok(!client.jobs(&filter).await?.value.is_empty())
}

async fn list_disabled(reading: Reading) -> Outcome {
    let users = show::fresh(reading.reach.client()?.disabled_users().await?);
    if reading.json {
        let object = |one: &DisabledUser| json!({"user": one.user, "disabled_by": one.disabled_by, "disabled_at": show::time(one.disabled_at)});
        return Ok(show::json(&users.iter().map(object).collect())?);
    }
    let row = |one: &DisabledUser| {
        vec![one.user.clone(), one.disabled_by.clone(), show::or_dash(show::time(one.disabled_at))]
    };
    Ok(show::table(&["USER", "BY", "SINCE"], users.iter().map(row))?)
}

async fn list_groups(reading: Reading) -> Outcome {
    let groups = show::fresh(reading.reach.client()?.budgets(None).await?).unix_groups;
    if reading.json {
        let object = |one: &UnixGroup| json!({"group": one.name, "found": one.found, "members": one.members});
        return Ok(show::json(&groups.iter().map(object).collect())?);
    }
    let row = |one: &UnixGroup| {
        let members = if one.found { one.members.join(",") } else { "(no host has found this group)".to_owned() };
        vec![one.name.clone(), members]
    };
    Ok(show::table(&["GROUP", "MEMBERS"], groups.iter().map(row))?)
}
