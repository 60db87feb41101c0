//! What the scheduler's work costs with ten times the jobs, shapes, limits, teams or nodes, one at a time.
//!
//! An account has booked every idle node from an hour hence, and each queued job would reach into that. So no job
//! starts, and a pass must rule out all of them.

use std::time::Instant;

use anyhow::{Result, ensure};
use rackem_scheduler::Scheduler;
use rackem_state::bench::{Bench, caller, found, shape, spec, submit, tray};
use rackem_state::command::{Action, Book, Found};
use rackem_state::{Command, Config, JobSpec, Role, Span};

use crate::Options;
use crate::figures::{Series, Target, compare, ms};
use crate::jobs::{TRAYS, node_name};

#[derive(Debug, Clone, Copy)]
struct Size {
    jobs: u64,
    shapes: u64,
    limits: u64,
    teams: u64,
    racks: u32,
}

const BASE: Size = Size { jobs: 20_000, shapes: 50, limits: 2_000, teams: 20, racks: 56 };
const TENFOLD: [(&str, Size); 5] = [
    ("jobs", Size { jobs: BASE.jobs * 10, ..BASE }),
    ("shapes", Size { shapes: BASE.shapes * 10, ..BASE }),
    ("limits", Size { limits: BASE.limits * 10, ..BASE }),
    ("teams", Size { teams: BASE.teams * 10, ..BASE }),
    ("nodes", Size { racks: BASE.racks * 10, ..BASE }),
];
/// Each stays within the limit on pending jobs.
const USERS: u64 = 7;
const COSTS: [&str; 4] = ["a new leader's first pass", "a submission", "a round", "the reasons of 1,000 jobs"];

pub fn run(options: &Options) -> Result<()> {
    for (has_budgets, words) in [(false, "no budgets"), (true, "budgets")] {
        let base = measure(BASE, has_budgets, options.rounds)?;
        for (what, size) in TENFOLD.into_iter().filter(|(what, _)| has_budgets || *what != "teams") {
            for (cost, (large, small)) in
                COSTS.iter().zip(measure(size, has_budgets, options.rounds)?.iter().zip(&base))
            {
                compare(
                    &format!("10 times the {what}, {words}: {cost}, ms"),
                    large,
                    "as many",
                    small,
                    Target::AtMost(12.0),
                );
            }
        }
    }
    Ok(())
}

fn job(number: u64, size: Size) -> JobSpec {
    let kind = number / size.teams % size.shapes;
    let mut shape = shape(1 << (kind % 5), None);
    shape.ask.memory = Some((1 << 30) + (kind << 20));
    let time_limit = Some(Span::secs(7_200 + number % size.limits));
    JobSpec { account: Some(format!("t{}", number % size.teams)), time_limit, ..spec(shape) }
}

/// Jobs have half of the nodes.
fn cluster(size: Size, has_budgets: bool) -> Result<Bench> {
    let budgets = (0..size.teams).filter(|_| has_budgets).map(|team| format!("[budgets.t{team}]\n"));
    let mut bench = Bench::founded(Found { config: Config::parse(String::from_iter(budgets).as_bytes())?, ..found() });
    for (rack, slot) in (1..=size.racks).flat_map(|rack| (1..=TRAYS).map(move |slot| (rack, slot))) {
        bench.must(Command::Register(tray(&node_name(rack, slot), &format!("r{rack}"))));
    }
    for rack in 0..size.racks / 2 {
        bench.submit(JobSpec { shape: shape(TRAYS, None), ..job(rack.into(), size) });
    }
    settle(&mut Scheduler::default(), &mut bench);
    let nodes = bench.state.nodes().filter(|node| node.holds.is_empty()).map(|node| node.name.clone()).collect();
    let (start, account) = (Some(bench.now + Span::minutes(60)), Some("guests".into()));
    let book =
        Book { users: Vec::new(), nodes, start, duration: Span::days(1), account, reason: String::new(), name: None };
    bench.call(caller("operator", Role::Operator), Action::Book(book))?;
    for number in 0..size.jobs {
        bench.call(caller(&format!("user{}", number % USERS), Role::User), submit(job(number, size)))?;
    }
    Ok(bench)
}

fn settle(scheduler: &mut Scheduler, bench: &mut Bench) {
    loop {
        scheduler.follow(&bench.state, bench.now);
        let commands = scheduler.plan(bench.now).commands;
        if commands.is_empty() {
            return;
        }
        commands.into_iter().for_each(|command| _ = bench.must(command));
    }
}

fn measure(size: Size, has_budgets: bool, rounds: u32) -> Result<[Series; 4]> {
    let (built, mut costs) = (cluster(size, has_budgets)?, <[Series; 4]>::default());
    for _ in 0..rounds {
        let (mut bench, mut scheduler) = (built.clone(), Scheduler::default());
        let mut timed = |cost: usize, work: &mut dyn FnMut()| {
            let start = Instant::now();
            work();
            costs[cost].push(ms(start.elapsed()));
        };
        timed(0, &mut || settle(&mut scheduler, &mut bench));
        bench.submit(job(size.jobs, size));
        timed(1, &mut || settle(&mut scheduler, &mut bench));
        bench.wait(Span::minutes(10));
        timed(2, &mut || settle(&mut scheduler, &mut bench));
        timed(3, &mut || {
            let forecast = scheduler.forecast().expect("no pass has panicked");
            let mut reasons = forecast.reasons();
            bench.state.queue().take(1_000).for_each(|job| _ = std::hint::black_box(reasons.of(job)));
        });
        ensure!(bench.state.queue().count() as u64 > size.jobs - 100, "the queued jobs have started");
    }
    Ok(costs)
}
