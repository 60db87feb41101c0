//! Words for why a queued job waits.

use std::collections::BTreeMap;

use rackem_state::{Job, Span};
use rackem_text::count;

use super::record::Forecast;
use crate::admission::check_possible;
use crate::cluster::jobs::{has_budgets, team_of};
use crate::cluster::{Candidate, NodeId, Purpose, Window};
use crate::placement::{Empty, FreeNow, Only, Outlook, Request};
use crate::queue::{ClassKey, cools_at};

/// Gives the reasons of one forecast. It keeps its work, so a page of jobs costs little more than their classes do.
pub struct Reasons<'a> {
    forecast: &'a Forecast,
    /// By all that an obstacle depends on: the class, which windows a job reaches, and whether it has a limit.
    obstacles: BTreeMap<(ClassKey, Vec<bool>, bool), String>,
}

impl Forecast {
    pub fn reasons(&self) -> Reasons<'_> {
        Reasons { forecast: self, obstacles: BTreeMap::new() }
    }
}

impl<'a> Reasons<'a> {
    pub fn forecast(&self) -> &'a Forecast {
        self.forecast
    }

    /// For a job that is queued in the caller's state, which may be a little older or newer than the forecast's.
    pub fn of(&mut self, job: &Job) -> String {
        let (forecast, state) = (self.forecast, self.forecast.state());
        let job = match state.job(job.id) {
            Some(seen) if seen.state.has_nodes() && seen.next_attempt() > job.next_attempt() => {
                return "about to start".into();
            }
            Some(seen) if seen.is_queued() => seen,
            _ => return "the scheduler has yet to look at it".into(),
        };
        if forecast.set_aside.contains_key(&job.id) {
            return "set aside, because the scheduler failed over it; tell an operator. `rackem update` has it tried again".into();
        }
        if let Some(words) = forecast.cap_in_words(job) {
            return words;
        }
        if job.spec.burn_in {
            return crate::burn_in::reason(job, &forecast.snapshot);
        }
        if let Some(claim) = &job.claim {
            let nodes = count(claim.nodes.len(), "node");
            return match claim.firm {
                true if crate::caps::waits_for_extras(job, forecast.capacity()) => {
                    format!("it has claimed {nodes}, and waits for other jobs under its GPU limit to shrink")
                }
                true => format!("it has claimed {nodes}, and waits for the jobs there to stop"),
                false => format!("it has a promised start on {nodes}, and waits for {}", awaited(forecast, job)),
            };
        }
        let (now, candidate) = (forecast.snapshot.now(), Candidate::of(job, state));
        let reaches = |window: &Window| {
            window.closes_for(&candidate).is_some_and(|time| time <= now || time < now + candidate.length)
        };
        let class = ClassKey::of(job, state, now, &forecast.tuning);
        let key = (class, forecast.snapshot.timeline.windows().map(reaches).collect(), candidate.has_limit());
        let obstacle =
            self.obstacles.entry(key).or_insert_with_key(|(class, ..)| obstacle(forecast, class, &candidate));
        if has_budgets(state) { format!("{obstacle}; {}", standing(forecast, job)) } else { obstacle.clone() }
    }
}

/// What decides the start of the job's reservation.
fn awaited(forecast: &Forecast, job: &Job) -> String {
    let timeline = &forecast.snapshot.timeline;
    let just_before = timeline
        .reservation(job.id)
        .and_then(|own| own.nodes.iter().flat_map(|node| timeline.on(*node)).find(|window| window.end == own.start));
    match just_before.map(|window| &window.purpose) {
        Some(Purpose::Booking(booking)) => format!("the end of reservation {}", booking.id),
        Some(Purpose::Reservation(other)) => format!("job {}, which has them first", other.job.id),
        _ => "the leases there to end".into(),
    }
}

pub(super) fn is_not_reservation(window: &Window) -> bool {
    window.reservation().is_none()
}

/// The first thing in the way, from the most lasting to the least.
fn obstacle(forecast: &Forecast, class: &ClassKey, candidate: &Candidate) -> String {
    let (snapshot, capacity) = (&forecast.snapshot, forecast.capacity());
    let request = match Request::of(&class.shape, capacity) {
        Ok(request) => request,
        Err(reason) => return reason,
    };
    let heeding = |heeds| FreeNow::heeding(snapshot, candidate, heeds);
    let is_in_service = |node: NodeId| capacity.nodes[node].in_service;
    let Some(placement) = request.place(&heeding(is_not_reservation)).or_else(|| request.place(&heeding(|_| false)))
    else {
        return if request.fits(&Empty(&is_in_service)) {
            let (role, need) = request.misfit(&heeding(is_not_reservation));
            let free = Only(heeding(is_not_reservation), &|node| forecast.has_no_extra(node)).usable_offers(role);
            format!("waiting for resources: needs {need}; free: {}", role.tally(free))
        } else if let Err(reason) = check_possible(&class.shape, capacity) {
            reason
        } else {
            let (role, need) = request.misfit(&Empty(&is_in_service));
            let in_service = || role.empty_cluster(is_in_service);
            format!("waiting for nodes to return to service: needs {need}; in service: {}", role.tally(in_service()))
                + &super::strays::left_out(role)
        };
    };
    if request.fits(&heeding(|_| true)) {
        return match forecast.short_of_channels.get(class) {
            Some(domain) => format!("waiting for a free IMEX channel in {}", domain.0),
            None => "about to start, unless a job that is ahead of it takes the free nodes".into(),
        };
    }
    let nodes = if class.shape.exclusive {
        request.main_role().terrain.with_their_blocks(&placement.nodes())
    } else {
        placement.nodes()
    };
    let windows = nodes.iter().flat_map(|node| snapshot.timeline.conflicts(*node, candidate, snapshot.now()));
    match windows.min_by_key(|window| (!is_not_reservation(window), window.start)) {
        Some(window) => set_aside_by(window, forecast, candidate),
        None => format!("waiting for resources: needs {}", request.misfit(&heeding(|_| true)).1),
    }
}

fn set_aside_by(window: &Window, forecast: &Forecast, candidate: &Candidate) -> String {
    let too_long = match (window.start > forecast.snapshot.now(), candidate.has_limit()) {
        (true, _) if has_budgets(forecast.state()) => ", and this job's lease does not end before then",
        (true, true) => ", and this job's time limit does not end before then",
        (true, false) => ", and this job has no time limit",
        (false, _) => "",
    };
    match &window.purpose {
        Purpose::Booking(booking) => {
            let purpose = match &booking.account {
                _ if !booking.users.is_empty() => "certain users".to_owned(),
                Some(account) => format!("the account {account}"),
                None => "maintenance".to_owned(),
            };
            format!("the free nodes are booked for {purpose} by reservation {}{too_long}", booking.id)
        }
        Purpose::Exclusive(job) => format!("the free nodes are in blocks that job {job} has to itself"),
        Purpose::DebugPool => "the free nodes are kept for debug jobs".into(),
        Purpose::Reservation(other) => {
            format!("the free nodes are kept for the start of job {}{too_long}", other.job.id)
        }
    }
}

/// How the job stands under budgets.
fn standing(forecast: &Forecast, job: &Job) -> String {
    let state = forecast.state();
    if job.spec.lease(state.config()) == Some(Span::ZERO) {
        return "at lease 0 it takes only nodes that nobody else wants".into();
    }
    let Some(team) = team_of(job, state.config()) else {
        return "it charges no team, so it comes after all that do".into();
    };
    let is_cooling = cools_at(job, state, &forecast.tuning) > Some(forecast.snapshot.now());
    let cooling = if is_cooling { "; it has failed soon after its start, and so preempts nobody" } else { "" };
    let (account, teams) = (&state.config().budgets[team.0].account, count(forecast.standings.teams(), "team"));
    let behind = if forecast.standings.is_behind(team) { "is behind on what it is owed, and " } else { "" };
    format!("{account} {behind}is number {} of {teams} in line{cooling}", forecast.standings.rank(team))
}
