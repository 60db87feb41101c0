//! Seeded runs of commands. After each, the gates must be as a plain reading of every job says, and the
//! indexes as a snapshot would rebuild them.

use std::collections::BTreeMap;

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::steps::*;

const TEAMS: &str = "[budgets.a]\n[budgets.b]";

struct Dice(u64);

impl Dice {
    fn pick<T: Clone>(&mut self, among: &[T]) -> T {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        among[(self.0 >> 33) as usize % among.len()].clone()
    }

    fn dependency(&mut self, bench: &Bench) -> String {
        let jobs = Vec::from_iter(bench.state.jobs_after(JobId(bench.state.last_job().0.saturating_sub(12))));
        let (joint, parts) = (self.pick(&[",", "?"]), self.pick(&[0, 1, 1, 2, 3]));
        let part = |_| match self.pick(&["after", "afterany", "afterok", "afternotok", "singleton"]) {
            kind if kind == "singleton" || jobs.is_empty() => "singleton".into(),
            kind => {
                let name = self.pick(&jobs).label();
                format!("{kind}:{}", self.pick(&[name, name.id.into()]))
            }
        };
        Vec::from_iter((0..parts).map(part)).join(joint)
    }
}

/// A dependency as it was written, with each condition's verdict and whether its target has been seen to fail.
struct Expected {
    written: Dependency,
    verdicts: Vec<(Option<bool>, bool)>,
}

impl Expected {
    /// `None` while it is undecided.
    fn judge(&mut self, state: &State, job: &Job) -> Option<bool> {
        for (one, (verdict, has_failed)) in self.written.open.iter().zip(&mut self.verdicts) {
            let id = |job: &Job| if one.target.whole_array { JobId(job.label().id) } else { job.id };
            let jobs = Vec::from_iter(state.jobs().filter(|job| id(job) == one.target.job));
            let finished = jobs.iter().all(|job| job.ended.is_some());
            *has_failed |= jobs.iter().any(|job| job.exit_code().is_some_and(|code| code != 0));
            *verdict = verdict.or(match one.after {
                After::Start => jobs.iter().all(|job| job.ended.is_some() || !job.attempts.is_empty()).then_some(true),
                After::Any => finished.then_some(true),
                After::Ok => (finished || *has_failed).then_some(!*has_failed),
                After::NotOk => finished.then_some(*has_failed),
            });
        }
        let is_ahead = |other: &Job| other.state.has_nodes() || (other.ended.is_none() && other.id < job.id);
        let is_clear =
            job.ended.is_none() && !state.jobs().any(|other| other.spec.name == job.spec.name && is_ahead(other));
        let singleton = self.written.singleton.then_some(is_clear.then_some(true));
        let all = Vec::from_iter(self.verdicts.iter().map(|(verdict, _)| *verdict).chain(singleton));
        let any = self.written.any;
        if all.contains(&Some(any)) { Some(any) } else { (!all.contains(&None)).then_some(!any) }
    }
}

fn expect(dependency: &NewDependency) -> Option<Expected> {
    let written = dependency.dependency.clone()?;
    Some(Expected { verdicts: vec![(None, false); written.open.len()], written })
}

fn act(bench: &mut Bench, dice: &mut Dice, expected: &mut BTreeMap<JobId, Option<Expected>>) {
    let dependency = bench.dependency(&dice.dependency(bench));
    let (name, account) = (dice.pick(&["x", "y", "z"]).to_owned(), Some(dice.pick(&["a", "b"]).to_owned()));
    let (begin, last) = (dice.pick(&[None, None, None, Some(bench.now + Span(3))]), bench.state.last_job().0);
    let job = JobId(dice.pick(&Vec::from_iter(last.saturating_sub(12)..=last)));
    let among = |dice: &mut Dice, keep: &dyn Fn(&Job) -> bool| {
        let ids = Vec::from_iter(bench.state.jobs().filter(|job| keep(job)).map(|job| job.id));
        (!ids.is_empty()).then(|| dice.pick(&ids))
    };
    let (waiting, running) = (among(dice, &Job::is_queued), among(dice, &|job| job.state.has_nodes()));
    let action =
        dice.pick(&[JobAction::Cancel, JobAction::Hold, JobAction::Release, JobAction::Release, JobAction::Requeue]);
    match (dice.pick(&Vec::from_iter(0..14)), waiting, running) {
        (0..=1, ..) => {
            let array = dice.pick(&["", "", "0-2", "0-3%1", "0-4%2"]).parse().ok();
            let submit = Submit {
                array,
                dependency: dependency.clone(),
                ..submission(JobSpec { name, account, begin, ..one_gpu() })
            };
            bench.call(caller("owner", Role::User), Action::Submit(submit)).unwrap();
            expected.extend(bench.state.jobs_after(JobId(last)).map(|job| (job.id, expect(&dependency))));
        }
        (2..=4, Some(waiting), _) if bench.state.jobs().filter(|job| job.state.has_nodes()).count() < 8 => {
            launch(bench, waiting)
        }
        (2..=7, _, Some(running)) => {
            conclude(
                bench,
                running,
                dice.pick(&[Outcome::Completed, Outcome::Completed, Outcome::Failed, Outcome::NodeFailed]),
            );
        }
        (8, ..) => _ = bench.control(job, action),
        (9, ..) => _ = control_array(bench, job, action),
        (10, ..) => _ = update(bench, Update { throttle: Some(dice.pick(&[0, 1, 3])), ..patch(job) }),
        (11, ..) => _ = update(bench, Update { name: Some(name), account, begin, ..patch(job) }),
        (12, ..) => {
            if update(bench, Update { dependency: Some(dependency.clone()), whole_array: false, ..patch(job) }).is_ok()
            {
                expected.insert(job, expect(&dependency));
            }
        }
        _ => {
            bench.wait(Span(2));
            (1..=last).for_each(|id| _ = bench.apply(Command::Wake(Wake { job: JobId(id) })));
        }
    }
}

#[test]
fn gates_match_a_plain_reading_and_survive_a_snapshot() {
    let mut seen = BTreeMap::new();
    for seed in 0..40 {
        let (mut bench, mut dice, mut expected) = (Bench::with_racks(&[2]), Dice(seed), BTreeMap::new());
        configure(&mut bench, TEAMS);
        for step in 0..120 {
            act(&mut bench, &mut dice, &mut expected);
            let (state, place) = (&bench.state, format!("seed {seed}, step {step}"));
            for (id, slot) in &mut expected {
                let job = bench.job(*id);
                let verdict = slot.as_mut().map_or(Some(true), |expected| expected.judge(state, job));
                let found = job.dependency.as_ref().map_or(Some(true), |left| left.hopeless().map(|_| false));
                assert_eq!(found, verdict, "{place}: {job:?}");
                *seen.entry(verdict).or_insert(0) += usize::from(slot.is_some());
                slot.take_if(|_| verdict == Some(true));

                let Some(most) = job.task.as_ref().and_then(|task| task.throttle) else { continue };
                let tasks = state.jobs().filter(|other| other.label().id == job.label().id);
                let active = tasks.filter(|task| task.is_queued() || task.state.has_nodes()).count() as u32;
                assert!(if job.awaits_turn() { active >= most } else { active <= most || !job.is_queued() }, "{place}");
            }
            assert!(rebuilt(state) == *state, "{place}");
            let rates = |bench: &Bench| ["a", "b"].map(|team| bench.state.ledger(bench.now).rate(team));
            let mut recounted = bench.clone();
            configure(&mut recounted, TEAMS);
            assert_eq!(rates(&recounted), rates(&bench), "{place}");
        }
    }
    assert!(seen.len() == 3 && seen.values().all(|times| *times > 100), "{seen:?}");
}

#[test]
fn shared_lists_come_to_the_verdicts_that_each_jobs_own_would() {
    let mut shared = 0;
    for seed in 100..140 {
        let mut runs = [2, 3].map(|level| (rack_at_level(2, level), Dice(seed)));
        for step in 0..120 {
            let [own, listed] = runs.each_mut().map(|(bench, dice)| {
                act(bench, dice, &mut BTreeMap::new());
                let jobs = bench.state.jobs().map(|job| (job.state, job.is_queued(), bench.state.dependency_of(job)));
                Vec::from_iter(jobs)
            });
            assert_eq!(own, listed, "seed {seed}, step {step}");
        }
        shared += runs[1].0.state.parts().filter(|part| matches!(part, Part::ConditionList(_))).count();
    }
    assert!(shared > 10, "{shared}");
}
