//! Random histories, with and without budgets, in which the promises must hold at every step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rackem_lifecycle::{Planner, repair_order};
use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::rig::*;

const TEAMS: [&str; 3] = ["a", "b/x", "b/y"];
const BUDGETS: &str =
    "[policy]\nwindow = '3m'\nmax_min_runtime = '40s'\n[budgets.a]\n[budgets.b]\n[budgets.'b/x']\n[budgets.'b/y']";

fn as_operator(bench: &mut Bench, action: Action) {
    bench.call(caller("operator", Role::Operator), action).unwrap();
}

/// No lease was broken, every firm claim has room, and the ledger's rates are those of the jobs.
fn check_sharing(bench: &Bench) {
    let state = &bench.state;
    for job in state.jobs() {
        for (attempt, stopped) in job.attempts.iter().filter_map(|one| Some((one, one.stopped.as_ref()?))) {
            let ran = attempt.committed_at.map_or(Span::ZERO, |start| stopped.at.since(start));
            assert!(
                stopped.outcome != Outcome::Preempted
                    || job.spec.lease(state.config()).is_some_and(|lease| ran >= lease)
            );
        }
        assert!(job.is_queued() || job.claim.is_none());
    }
    for node in state.nodes() {
        let staying =
            node.holds.iter().filter(|hold| hold.stopped_at.is_none()).map(|hold| hold.resources.gpus.count());
        let claimed = state.claimants(&node.name).iter().filter_map(|id| bench.job(*id).spec.shape.ask.gpus);
        assert!(staying.chain(claimed).sum::<u32>() <= 4, "{} is claimed beyond its room", node.name);
    }
    let mut recounted = bench.clone();
    as_operator(&mut recounted, Action::Configure(Config::clone(state.config())));
    let [kept, counted] = [bench, &recounted].map(|bench| bench.state.ledger(bench.now));
    TEAMS
        .iter()
        .for_each(|team| assert_eq!((kept.rate(team), kept.total(team)), (counted.rate(team), counted.total(team))));
}

/// A claim on the trays from `first` on that no planner would make, and that `apply` may refuse.
fn wild_claim(bench: &Bench, place: u32, first: usize, evicts: bool) -> Option<Command> {
    let job = bench.state.queue().take(place as usize + 1).last()?;
    let trays = || bench.state.nodes().skip(first).take(job.spec.shape.nodes as usize);
    let (attempt, nodes) = (job.next_attempt(), Arc::new(Vec::from_iter(trays().map(|node| node.name.clone()))));
    if evicts {
        let victims = BTreeSet::from_iter(trays().flat_map(|node| &node.holds).map(|hold| hold.attempt));
        let victims = victims.into_iter().collect();
        return Some(Command::Preempt(Preempt { claimant: Some(attempt), nodes, victims, by: "a test".into() }));
    }
    let due = bench.now + Span::secs(20);
    let claim = Claim { nodes, due, firm: false, spares: Arc::default(), spares_due: due, whole_node_gpus: 0 };
    Some(Command::Reserve(Reserve { attempt, claim: (first > 0).then_some(claim), promised: Some(due) }))
}

/// No GPU and no channel has two holders, and no segment is split.
fn check_promises(state: &State) {
    let mut channels = BTreeMap::new();
    for node in state.nodes() {
        let gpus: Vec<u32> = node.holds.iter().flat_map(|hold| hold.resources.gpus.iter()).collect();
        assert_eq!(gpus.len(), gpus.iter().collect::<BTreeSet<_>>().len());
        assert!(node.holds.iter().map(|hold| hold.resources.cpus).sum::<u32>() <= node.inventory.cpus);
        for hold in node.working_holds() {
            assert_eq!(*channels.entry((node.domain(), hold.channel)).or_insert(hold.attempt), hold.attempt);
        }
    }
    for job in state.jobs().filter(|job| job.spec.shape.segment.is_some()) {
        let members = job.attempt().map_or(&[][..], |attempt| &attempt.members);
        for segment in members.chunks(job.spec.shape.ranked().piece() as usize) {
            assert!(segment.iter().all(|member| member.block == segment[0].block));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
    #[test]
    fn any_history_keeps_the_promises_and_drains(
        has_budgets in any::<bool>(),
        events in proptest::collection::vec((0..16u32, 1..=3u32, 0..=3u32, 1..=4u32, 0..12usize), 1..40),
    ) {
        let mut rig = Rig::new(&[4, 4, 3]);
        if has_budgets {
            as_operator(&mut rig.bench, Action::Configure(Config::parse(BUDGETS.as_bytes()).unwrap()));
        }
        for (kind, a, b, gpus, c) in events {
            let team = TEAMS[c % 3].to_owned();
            let (job, node) = (JobId((a * 3 + b - 2).into()), format!("r{a}t0{}", b.max(1)));
            match kind {
                0..=2 | 9 => {
                    let min_runtime = [None, Some(0), Some(0), Some(10)][c / 3].map(Span::secs);
                    let spares = u32::from(kind == 9 && (1..3).contains(&b));
                    let spec = with_gpus(gpus, shape(a * b.max(1), (b > 0).then_some(b)).with_spares(spares));
                    rig.submit(JobSpec { account: Some(team), min_runtime, ..spec });
                }
                3 => rig.finish(job),
                4 => drop(rig.bench.control(job, if gpus > 2 { JobAction::Cancel } else { JobAction::Requeue })),
                5 => rig.silence(&node),
                6 => drop(rig.bench.control_nodes(&node, NodeAction::DrainNow)),
                7 => rig.planner = Planner::new(rig.bench.now),
                10 | 11 if has_budgets => {
                    let command = wild_claim(&rig.bench, b, c, kind == 10);
                    command.into_iter().for_each(|command| drop(rig.bench.apply(command)));
                    check_sharing(&rig.bench);
                }
                12 if has_budgets => {
                    let share = Share([Some(0), Some(1), Some(limits::SHARE * 1_000), None][b as usize]);
                    let shares = vec![NewShare { account: team, share }];
                    as_operator(&mut rig.bench, Action::SetShares(SetShares { shares }));
                }
                13 | 14 => rig.sicken(&node, kind == 13),
                _ => rig.pass(u64::from(gpus) * 10),
            }
            rig.settle();
            check_promises(&rig.bench.state);
            check_sharing(&rig.bench);
            let mut restored = State::default();
            rig.bench.state.parts().for_each(|part| restored.restore(part));
            prop_assert!(restored == rig.bench.state);
        }
        rig.silent.clear();
        rig.bench.control_nodes("r[1-3]t[01-03]", NodeAction::Resume).unwrap();
        rig.finished.extend((1..=40).map(JobId));
        rig.troubles.clear();
        for _ in 0..5 {
            for job in rig.bench.state.clone().jobs().filter(|job| job.hold_reason.is_some()) {
                rig.bench.control(job.id, JobAction::Release).unwrap();
            }
            for node in rig.bench.state.clone().nodes().filter(|node| repair_order(node).is_some()) {
                rig.repair(node.name.as_str(), None);
            }
            rig.pass(1);
        }
        prop_assert!(rig.bench.state.jobs().all(|job| job.state.is_finished()));
        prop_assert!(rig.bench.state.nodes().all(|node| node.holds.is_empty()));
    }
}
