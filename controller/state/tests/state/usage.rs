//! The totals of what attempts have used.

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::steps::{conclude, launch, rack_at_level};

fn record(bench: &mut Bench, job: JobId, cpu_ms: u64) -> Result<Reply, Refusal> {
    let attempt = AttemptId { job, number: bench.job(job).attempt().unwrap().number };
    let usage = ResourceUsage { cpu_ms: Some(cpu_ms), max_memory: Some(cpu_ms), ..Default::default() };
    let nodes = vec![NodeUsage { node: name("r1t01"), launch: LaunchNumber(0), usage }];
    bench.apply(Command::RecordUsage(RecordUsage { attempt, nodes, steps: None }))
}

fn total(job: &Job) -> ResourceUsage {
    let attempts = job.attempts.iter().filter_map(|attempt| attempt.usage.as_ref());
    attempts.fold(job.forgotten_usage.as_deref().copied().unwrap_or_default(), |all, one| all + one.total())
}

#[test]
fn each_launch_counts_once_even_after_its_attempt_is_forgotten() {
    let mut bench = rack_at_level(1, 3);
    let (job, attempts) = (bench.submit(spec(shape(1, None))), limits::ATTEMPTS_KEPT as u64 + 3);
    for _ in 0..attempts {
        launch(&mut bench, job);
        for cpu_ms in [4, 10, 10] {
            record(&mut bench, job, cpu_ms).unwrap();
        }
        // A job that is requeued sooner has to pause.
        bench.wait(Span::minutes(60));
        bench.control(job, JobAction::Requeue).unwrap();
        conclude(&mut bench, job, Outcome::Requeued);
        assert!(record(&mut bench, job, 99).is_err());
    }
    let job = bench.job(job);
    assert_eq!((total(job).cpu_ms, total(job).max_memory), (Some(10 * attempts), Some(10)));
    let listing_nodes = job.attempts.iter().filter(|attempt| !attempt.usage.as_ref().unwrap().nodes.is_empty());
    assert_eq!(listing_nodes.count(), 1);
}

#[test]
fn usage_needs_level_3() {
    let mut bench = rack_at_level(1, 2);
    let job = bench.submit(spec(shape(1, None)));
    launch(&mut bench, job);
    assert!(record(&mut bench, job, 1).unwrap_err().message.contains("needs feature level 3"));
}
