//! Which budget a submission charges, and what it is told of its lease and its warning signal.

use rackem_state::{Caller, Config, JobSpec, Share, Span, State, is_within_account};
use rackem_text::excerpt;

/// How many accounts or members a message names.
const NAMED: usize = 8;

/// Checks the job's account or chooses one, and gives the warnings. A job left with no team gets lease 0.
pub fn settle_account(state: &State, caller: &Caller, spec: &mut JobSpec) -> Result<Vec<String>, String> {
    let config: &Config = state.config();
    let mut warnings = Vec::new();
    if config.budgets.is_empty() {
        let idle = "--min-runtime changes nothing here: the cluster has no budgets, so nothing is preempted";
        warnings.extend(spec.min_runtime.map(|_| idle.to_owned()));
    } else {
        match &spec.account {
            Some(account) => check_account(state, caller, account)?,
            None => warnings.extend(choose_account(state, caller, spec)?),
        }
        warnings.extend(zero_share(config, spec));
        warnings.extend(cut_lease(config, spec));
    }
    let can_be_preempted = spec.lease(config).is_some_and(|lease| spec.time_limit.is_none_or(|limit| lease < limit));
    if can_be_preempted && !spec.requeue {
        warnings.push("with --no-requeue, the job fails if it is preempted after its lease".into());
    }
    warnings.extend(signal_advice(config, spec, can_be_preempted));
    Ok(warnings)
}

fn teams(config: &Config) -> impl Iterator<Item = &str> {
    let places = (0..config.budgets.len()).filter(|place| config.is_team(*place));
    places.map(|place| config.budgets[place].account.as_str())
}

fn may_charge(state: &State, caller: &Caller, team: &str) -> bool {
    let members = state.config().members(team);
    caller.is_operator() || members.is_empty() || state.is_listed(members, &caller.user)
}

fn some_of<'a>(mut names: impl Iterator<Item = &'a str>) -> String {
    let first = names.by_ref().take(NAMED).map(|name| excerpt(name, 80)).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => first,
        rest => format!("{first} and {rest} more"),
    }
}

/// The teams that the caller may charge; those within `tree`, if there are any.
fn choices(state: &State, caller: &Caller, tree: &str) -> String {
    let open = || teams(state.config()).filter(|team| may_charge(state, caller, team));
    let near = some_of(open().filter(|team| is_within_account(team, tree)));
    match if near.is_empty() { some_of(open()) } else { near } {
        none if none.is_empty() => format!("{} is a member of no team", caller.user),
        some => format!("{} may charge {some}", caller.user),
    }
}

fn check_account(state: &State, caller: &Caller, account: &str) -> Result<(), String> {
    let config: &Config = state.config();
    let fault = match config.place_of_budget(account) {
        None => format!("there is no budget {account}"),
        Some(place) if !config.is_team(place) => format!("{account} has teams below it, and a job charges a team"),
        Some(_) if !may_charge(state, caller, account) => {
            format!("only its members may charge {account} ({})", some_of(config.members(account).iter().map(|m| &**m)))
        }
        Some(_) => return Ok(()),
    };
    Err(format!("{fault}; {}", choices(state, caller, account)))
}

fn choose_account(state: &State, caller: &Caller, spec: &mut JobSpec) -> Result<Option<String>, String> {
    fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
        items.next().filter(|_| items.next().is_none())
    }
    let config: &Config = state.config();
    let own = only(teams(config).filter(|team| state.is_listed(config.members(team), &caller.user)));
    if let Some(team) = own.or_else(|| only(teams(config)).filter(|team| may_charge(state, caller, team))) {
        spec.account = Some(team.to_owned());
        return Ok(None);
    }
    let choices = choices(state, caller, "");
    if spec.min_runtime > Some(Span::ZERO) {
        return Err(format!("a lease is charged to a team, so --min-runtime needs --account; {choices}"));
    }
    spec.min_runtime = Some(Span::ZERO);
    Ok(Some(format!("with no --account the job runs at lease 0: it is free, and can be preempted at once; {choices}")))
}

fn zero_share(config: &Config, spec: &JobSpec) -> Option<String> {
    let account = spec.account.as_deref().filter(|_| spec.min_runtime != Some(Span::ZERO))?;
    let mut path = std::iter::successors(Some(account), |account| Some(account.rsplit_once('/')?.0));
    let is_zero =
        |above: &&str| config.place_of_budget(above).is_some_and(|i| config.budgets[i].share == Share(Some(0)));
    path.find(is_zero).map(|above| format!("{above} has a share of 0, so the job ranks last"))
}

fn cut_lease(config: &Config, spec: &JobSpec) -> Option<String> {
    let lease = spec.lease(config)?;
    let after = "after that the job can be preempted";
    let whose = if lease > config.policy.max_min_runtime() { "team" } else { "cluster" };
    match (spec.min_runtime, spec.time_limit) {
        (Some(asked), _) if asked == lease => None,
        (Some(asked), Some(limit)) if limit == lease => {
            Some(format!("--min-runtime {asked} is cut to the time limit of {limit}"))
        }
        (Some(asked), _) => Some(format!("--min-runtime {asked} is cut to the {whose}'s cap of {lease}; {after}")),
        (None, Some(limit)) if limit == lease => None,
        (None, Some(limit)) => {
            Some(format!("the lease is cut from the time limit of {limit} to the {whose}'s cap of {lease}; {after}"))
        }
        (None, None) => Some(format!("with no time limit, the lease is cut to the {whose}'s cap of {lease}; {after}")),
    }
}

fn signal_advice(config: &Config, spec: &JobSpec, can_be_preempted: bool) -> Vec<String> {
    let Some(warning) = spec.warning else { return Vec::new() };
    let (mut advice, cap) = (Vec::new(), config.policy.max_warning());
    if can_be_preempted && warning.lead > cap {
        advice.push(format!("before a preemption, the cluster caps the lead of --signal at {cap}"));
    }
    match spec.time_limit {
        Some(limit) if spec.time_limit_warning(spec.time_limit.unwrap_or_default()).is_none() => advice.push(format!(
            "--signal is not sent before the time limit: its lead of {} leaves none of the {limit}",
            warning.lead
        )),
        None if !can_be_preempted => {
            advice.push("--signal is never sent: the job has no time limit, and cannot be preempted".into());
        }
        _ => {}
    }
    advice
}
