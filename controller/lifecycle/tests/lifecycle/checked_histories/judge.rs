//! What must hold after each log entry, whenever the planner rests, and once the faults have ended.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::*;
use rackem_topology::hostlist::compress;

use super::world::{TEAMS, World};

/// P12's "a few trays", which is more than 5% of these clusters.
const FEW: usize = 3;

pub fn an_entry(world: &World, before: &State) {
    holders(world.state());
    convictions(world, before);
    trays_out(world.state());
    lost_work(world, before);
}

fn holders(state: &State) {
    let mut channels = BTreeMap::new();
    for node in state.nodes() {
        let mut gpus = BTreeSet::new();
        for hold in node.working_holds() {
            let is_alone = hold.resources.gpus.iter().all(|gpu| gpus.insert(gpu));
            assert!(is_alone, "a GPU of {} has two holders: {:?}", node.name, node.holds);
            let first = *channels.entry((&hold.domain, hold.channel)).or_insert(hold.attempt.job);
            assert_eq!(first, hold.attempt.job, "a channel of {} has two holders", node.name);
        }
    }
}

fn convictions(world: &World, before: &State) {
    for (old, node) in before.nodes().zip(world.state().nodes()) {
        let is_convicted = node.record.convictions > old.record.convictions;
        let is_just = !is_convicted || world.bad.contains(&node.name);
        assert!(
            is_just,
            "the good tray {} is convicted, and {:?} are bad:{}",
            node.name,
            world.bad,
            tests_of(before, node)
        );
    }
}

/// Those of the investigation that has the node, a round on each line.
fn tests_of(state: &State, node: &Node) -> String {
    let searches = open(state).filter(|one| one.trays.contains(&node.name)).flat_map(|one| &one.searches);
    let describe = |test: &GroupTest| format!(" {} {:?};", compress(&test.trays), test.result);
    let rounds = searches.flat_map(|search| (1..).zip(&search.rounds));
    rounds
        .map(|(number, round)| format!("\n{number}:{}", String::from_iter(round.tests.iter().map(describe))))
        .collect()
}

pub fn open(state: &State) -> impl Iterator<Item = &Investigation> {
    state.investigations().map(|one| &**one).filter(|one| one.ended_at.is_none())
}

fn trays_out(state: &State) {
    let barred = state.nodes().filter(|node| node.record.clearance.is_barred()).count();
    assert!(barred <= FEW, "{barred} convicted trays are out at once");
    let drained = state.nodes().filter(|node| node.repair.as_ref().is_some_and(|repair| !repair.fatal)).count();
    let most = (state.node_count() * state.config().health.drains_percent as usize).div_ceil(100);
    assert!(drained <= most, "warnings have drained {drained} trays at once");

    let accused: usize = open(state).filter(|one| one.trigger == Trigger::Record).map(|one| one.trays.len()).sum();
    assert!(accused <= FEW, "{accused} trays are out at once for their records");
    for node in state.nodes() {
        let Some(id) = node.record.kept_for else { continue };
        let keeper = open(state).find(|one| one.id == id && one.trigger != Trigger::Idle);
        assert!(keeper.is_some_and(|one| one.kept.contains(&node.name)), "{} is kept for nothing", node.name);
    }
}

/// Each launch with a lease that is stopped has a reason that is no test.
fn lost_work(world: &World, before: &State) {
    for (old, node) in before.nodes().zip(world.state().nodes()) {
        let running = old.working_holds().filter(|hold| hold.stopped_at.is_none() && !hold.extra);
        for hold in running.filter(|hold| !hold.attempt.job.is_test()) {
            let runs_on = node.hold(hold.id()).is_some_and(|own| own.stopped_at.is_none());
            let job = before.job(hold.attempt.job).expect("a running hold has its job");
            if !runs_on && job.commit_of(hold).is_some() {
                assert!(
                    has_reason_to_stop(world, job),
                    "{} has lost its work on {} for no reason",
                    hold.attempt,
                    node.name
                );
            }
        }
    }
}

/// `job` is as it was before the stop.
fn has_reason_to_stop(world: &World, job: &Job) -> bool {
    let attempt = job.attempt().expect("it was running");
    let is_harmed = |member: &Member| world.harmed_at.get(&member.node).is_some_and(|at| *at >= attempt.allocated_at);
    let has_ended = world.rig.finished.contains(&job.id) || world.rig.crashing.contains(&job.id);
    if has_ended || attempt.members.iter().any(is_harmed) {
        return true;
    }
    let stopped = world.rig.bench.job(job.id).attempt_numbered(attempt.number).and_then(|own| own.stopped.as_ref());
    let has_come = |time: Option<Time>| time.is_some_and(|time| time <= world.now());
    stopped.is_some_and(|stop| match stop.outcome {
        Outcome::TimedOut => has_come(job.spec.time_limit.and_then(|limit| attempt.deadline(limit))),
        Outcome::Preempted => {
            stop.resizes || (has_come(attempt.lease_end()) && !stop.successor.is_some_and(JobId::is_test))
        }
        _ => false,
    })
}

/// A team pays for its jobs' own GPUs, and not while an investigation has them.
pub fn charges(world: &World) {
    let state = world.state();
    let is_under_test = |job: &Job| {
        let attempt = job.attempt().expect("it has nodes");
        let is_idle =
            attempt.ended_at.is_some() || (job.state == JobState::Preparing && attempt.committed_at.is_none());
        is_idle && open(state).any(|one| one.job == Some(job.id))
    };
    let ledger = state.ledger(state.now());
    for team in TEAMS.into_iter().filter(|_| world.has_budgets) {
        let jobs = state.jobs().filter(|job| job.state.has_nodes() && job.spec.account.as_deref() == Some(team));
        let paying = jobs.filter(|job| !is_under_test(job)).filter_map(|job| job.attempt());
        let held: u64 = paying.map(|attempt| attempt.gpus() + attempt.extra_gpus()).sum();
        let rate = ledger.rate(team);
        assert_eq!(rate.used + rate.free, held, "the team {team} is charged for other GPUs than its jobs use");
    }
}

pub fn a_snapshot(state: &State) {
    let mut restored = State::default();
    state.parts().for_each(|part| restored.restore(part));
    assert!(restored == *state, "a snapshot has lost something");
}

/// All that a cluster at rest would not have.
pub fn leftovers(world: &World) -> Vec<String> {
    let (state, rig) = (world.state(), &world.rig);
    let investigations = open(state).map(|one| format!("{one:?}"));
    let jobs = state.jobs().filter(|job| !job.state.is_finished());
    let jobs = jobs.map(|job| format!("job {} is {}: {:?}", job.id, job.state, rig.why(job.id).reason));
    let nodes = state.nodes().filter(|node| !node.takes_work() || !node.holds.is_empty() || !node.troubles.is_empty());
    let nodes = nodes.map(|node| format!("{}: {} {:?}", node.name, rig.node_reason(node.name.as_str()), node.holds));
    investigations.chain(jobs).chain(nodes).collect()
}

pub fn the_end(world: &World) {
    assert_eq!(leftovers(world), [""; 0], "the last check has not ended cleanly");
    for node in world.state().nodes() {
        let said = (node.record.last_result, world.rig.node_reason(node.name.as_str()));
        assert_eq!(said, (Some(TrayResult::Passed), String::new()), "{} keeps a mark", node.name);
    }
}
