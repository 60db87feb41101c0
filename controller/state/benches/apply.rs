//! The commands that cost `apply` the most, within one user's default limits.
//!
//! `cargo bench -p rackem-state [-- LEVEL [CASE]]`. Memory is the process's peak, so run one case to read it.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "it reads the clock and /proc")]

use std::time::Instant;

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

/// Measures one command. A reader keeps the state from before it, as on a controller.
fn time(bench: &mut Bench, what: &str, action: Action) {
    let (work, reader, start) = (bench.state.work_of(&action), bench.state.clone(), Instant::now());
    bench.call(caller("owner", Role::User), action).expect("it is within the limits");
    let took = start.elapsed().as_secs_f64() * 1_000.0;
    let written = bench.state.jobs_changed_since(&reader).len();
    println!("  {what}: {took:.2} ms, {written} jobs written, paced as {work}");
    bench.effects.clear();
}

fn job() -> JobSpec {
    spec(shape(1, None))
}

fn array(bench: &mut Bench, tasks: u32, dependency: &str) -> JobId {
    bench.submit_gated(job(), &format!("1-{tasks}"), dependency).expect("it is within the limits")
}

/// Submits a job that waits for each of these.
fn depend(bench: &mut Bench, targets: impl Iterator<Item = u64>) {
    let condition = |id| {
        let target = Target { job: JobId(id), whole_array: false };
        Prerequisite { after: After::Any, target, array: None, index: None }
    };
    let dependency = Some(Dependency { open: targets.map(condition).collect(), ..Dependency::default() });
    let submit = Submit { dependency: NewDependency { dependency, as_of: u64::MAX }, ..submission(job()) };
    bench.call(caller("owner", Role::User), Action::Submit(submit)).expect("it is within the limits");
}

fn cancel(job: u64) -> ControlJob {
    ControlJob { job: JobId(job), action: JobAction::Cancel }
}

fn end_targets(bench: &mut Bench) {
    time(bench, "one target ends", Action::ControlJob(cancel(2)));
    time(bench, "the rest end at once", Action::ControlArray(cancel(1)));
}

/// 10,000 jobs wait for the same 1,000.
fn same(bench: &mut Bench) {
    array(bench, 1_000, "");
    (0..10_000).for_each(|_| depend(bench, 1..=1_000));
    end_targets(bench);
}

/// 1,000 jobs each wait for a different 999 of 1,000.
fn distinct(bench: &mut Bench) {
    array(bench, 1_000, "");
    (1..=1_000).for_each(|spared| depend(bench, (1..=1_000).filter(|id| *id != spared)));
    end_targets(bench);
}

/// 90,000 jobs each wait for the same 9 and for 2 others, a different pair each.
fn many(bench: &mut Bench) {
    array(bench, 1_000, "");
    (0..90_000).for_each(|n| depend(bench, (1..=9).chain([10 + n / 300, 400 + n % 300])));
    end_targets(bench);
}

fn arrays(bench: &mut Bench) {
    let first = array(bench, 10_000, "");
    (0..8).for_each(|_| _ = array(bench, 10_000, "afterany:1,singleton"));
    let submit = Submit { array: "1-10000%5".parse().ok(), ..submission(job()) };
    time(bench, "submit 10,000 tasks", Action::Submit(submit));
    let all = Update { job: first, whole_array: true, ..Update::default() };
    time(bench, "hold them", Action::ControlArray(ControlJob { job: first, action: JobAction::Hold }));
    time(bench, "rename them", Action::Update(Update { name: Some("other".into()), ..all.clone() }));
    time(bench, "throttle them", Action::Update(Update { throttle: Some(9_999), ..all.clone() }));
    let dependency = Some(bench.dependency("afterany:90001:90002"));
    time(bench, "search 80,000 followers for a cycle", Action::Update(Update { dependency, ..all }));
    time(bench, "cancel them, which tells those", Action::ControlArray(cancel(1)));
}

fn main() {
    let mut words = std::env::args().skip(1).filter(|word| word != "--bench");
    let level = words.next().map_or(FEATURE_LEVEL, |level| level.parse().expect("a feature level"));
    let chosen = words.next();
    let cases = [("same", same as fn(&mut Bench)), ("distinct", distinct), ("many", many), ("arrays", arrays)];
    for (name, run) in cases.into_iter().filter(|(name, _)| chosen.as_ref().is_none_or(|chosen| chosen == name)) {
        println!("{name}, at feature level {level}");
        let mut founding = found();
        founding.cluster.feature_level = level;
        run(&mut Bench::founded(founding));
    }
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.lines().filter(|line| line.starts_with("VmHWM")).for_each(|line| println!("{line}"));
}
