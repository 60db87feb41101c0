//! What each team was due, and how much of that it got.

use std::collections::BTreeMap;

use rackem_state::Time;

use crate::bins::Bins;
use crate::trays::Supply;
use crate::{Job, Query, capped};

/// In GPU-milliseconds.
pub struct Due {
    /// The team's part of the GPUs in service.
    pub budget: f64,
    /// Hour by hour, the lesser of its budget and what its leased jobs asked for within their caps.
    pub owed: f64,
    /// No more than is owed, so that one team's surplus hides no other's shortfall.
    pub delivered: f64,
}

/// `supply` is that between the `hours`.
pub fn by_team<'a>(query: &Query<'a>, hours: &[Time], supply: &[Supply]) -> Vec<(&'a str, Due)> {
    let mut leased: BTreeMap<&str, Vec<&Job>> = BTreeMap::new();
    for job in query.jobs().filter(|job| job.is_charged()) {
        leased.entry(&job.account).or_default().push(job);
    }
    let capped = capped::by_team(query, hours);
    let in_service = Supply::total(supply).in_service;
    let teams = query.record.teams.iter().filter(|team| query.covers(&team.account)).map(|team| {
        let (mut owed, mut held) = (0.0, 0.0);
        if let Some(jobs) = leased.get(team.account.as_str()) {
            let mut demand = Bins::new(hours);
            for job in jobs {
                demand.add(job.submitted, job.left.unwrap_or(query.record.end), job.gpus);
                held += job.holdings().map(|one| query.gpu_ms(one.charged, one.from, one.until)).sum::<f64>();
            }
            let mut asked = Vec::from_iter(demand.gpu_ms());
            for (hour, over) in asked.iter_mut().zip(capped.get(team.account.as_str()).into_iter().flatten()) {
                *hour = (*hour - over).max(0.0);
            }
            owed = asked.into_iter().zip(supply).map(|(asked, hour)| asked.min(team.fraction * hour.in_service)).sum();
        }
        (team.account.as_str(), Due { budget: team.fraction * in_service, owed, delivered: owed.min(held) })
    });
    teams.collect()
}
