//! A job from a real cluster's log, and how it is fitted to the simulator's rules.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{Resize, Restart};

use crate::notes::{Bad, Notes};
use crate::{Arrival, GPUS_PER_NODE, MAX_SECONDS, NO_USER};

pub const NEVER_RAN: &str = "skipped: never ran";
pub const NO_GPUS: &str = "skipped: no GPUs";
pub const UNFINISHED: &str = "still running, and replayed for the time run so far";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Logged {
    /// `None` if the log's is not a number.
    pub id: Option<u64>,
    pub line: usize,
    /// In seconds, from any origin.
    pub submitted: i64,
    pub account: Option<String>,
    pub user: Option<String>,
    pub gpus: u32,
    /// Zero if the log does not say.
    pub nodes: u32,
    pub segment: Option<u32>,
    /// Over all of its attempts, as if it had had `nodes` throughout.
    pub runtime_s: u64,
    pub was_requeued: bool,
    pub min_runtime_s: Option<u64>,
    pub time_limit_s: Option<u64>,
    pub priority: i32,
    pub growth: Option<Growth>,
    pub restart: Option<Restart>,
}

/// Of a job that resizes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Growth {
    pub resize: Resize,
    pub max_nodes: u32,
}

impl Logged {
    /// Adds another attempt of the same job.
    pub fn join(&mut self, other: &Logged) {
        self.submitted = self.submitted.min(other.submitted);
        self.runtime_s = self.runtime_s.saturating_add(other.runtime_s);
        self.was_requeued = true;
    }
}

/// Time starts at the first submit. A job keeps its id if that is a number that no earlier job has.
pub fn arrivals(jobs: Vec<Logged>, teams: &[String], notes: &mut Notes) -> Vec<Arrival> {
    let origin = jobs.iter().map(|job| job.submitted).min().unwrap_or(0);
    let first_line = jobs.iter().find(|job| job.submitted == origin).map_or(0, |job| job.line);
    let mut highest = jobs.iter().filter_map(|job| job.id).max().unwrap_or(0);
    let (mut taken, teams) = (BTreeSet::new(), Teams::new(teams));
    let arrivals = jobs.into_iter().map(|job| {
        let line = job.line;
        let id = job.id.filter(|id| taken.insert(*id)).unwrap_or_else(|| {
            notes.tally(line, "given a new id, for want of a number of its own");
            highest += 1;
            highest
        });
        let submit_s = job.submitted.abs_diff(origin);
        if submit_s.max(job.runtime_s) > MAX_SECONDS {
            let cause = format!("it runs for over ten years, or comes that long after the job on line {first_line}");
            notes.bad(line, Bad { column: format!("job {id}"), cause });
        }
        let mut arrival = Arrival {
            id,
            line,
            submit_s,
            account: job.account.map(|account| teams.path_of(account, line, notes)),
            user: job.user.unwrap_or_else(|| NO_USER.into()),
            gpus: job.gpus,
            segment: job.segment.filter(|segment| *segment > 0),
            runtime_s: job.runtime_s,
            min_runtime_s: job.min_runtime_s,
            time_limit_s: job.time_limit_s.filter(|limit| (1..=MAX_SECONDS).contains(limit)),
            priority: job.priority,
            restart: job.restart,
            ..Arrival::default()
        };
        if job.nodes > arrival.nodes() || (job.growth.is_some() && job.gpus < GPUS_PER_NODE) {
            notes.tally(line, "given whole nodes, having had a part of each of several");
            arrival.gpus = job.nodes.saturating_mul(GPUS_PER_NODE);
        }
        let nodes = arrival.nodes();
        if arrival.segment.take_if(|segment| !nodes.is_multiple_of(*segment)).is_some() {
            notes.tally(line, "replayed with no segment, since it does not divide the nodes");
        }
        if let Some(Growth { resize, max_nodes }) = job.growth {
            // Its own nodes may have had more GPUs than simulated ones.
            let most = max_nodes.saturating_mul(nodes) / job.nodes.max(1);
            arrival.max_nodes = Some(most - most % arrival.segment.unwrap_or(1)).filter(|most| *most > nodes);
            arrival.resize = arrival.max_nodes.map(|_| resize);
        }
        // A simulated job that times out is not requeued, and the rest of its work would vanish.
        if let Some(limit) = arrival.time_limit_s.take_if(|limit| job.was_requeued && job.runtime_s > *limit) {
            notes.tally(line, "replayed with no time limit, since its attempts together exceed it");
            arrival.min_runtime_s.get_or_insert(limit);
        }
        arrival
    });
    arrivals.collect()
}

/// The leaves of the budget tree by their last component, in lower case, since Slurm keeps accounts so.
struct Teams<'a>(BTreeMap<String, Vec<&'a str>>);

impl<'a> Teams<'a> {
    fn new(paths: &'a [String]) -> Teams<'a> {
        let mut by_name: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for path in paths {
            by_name.entry(path.rsplit('/').next().unwrap_or(path).to_lowercase()).or_default().push(path.as_str());
        }
        Teams(by_name)
    }

    fn path_of(&self, account: String, line: usize, notes: &mut Notes) -> String {
        let paths = self.0.get(&account.to_lowercase()).map_or(&[][..], Vec::as_slice);
        if paths.len() > 1 && !paths.contains(&account.as_str()) {
            notes.tally(line, "left with an account name that several budgets end in");
        }
        if let [only] = paths { (*only).into() } else { account }
    }
}
