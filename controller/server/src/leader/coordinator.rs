//! Runs the planner: feeds it the nodes' news and the time, and logs what it decides.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rackem_lifecycle::{Planner, SchedulerFault};
use rackem_state::command::{InquiryStep, SliceStep};
use rackem_state::{Command, Span};
use rackem_topology::hostlist;
use tracing::{debug, error, info, warn};

use super::Office;
use crate::controller::Controller;
use crate::metrics::Meters;

/// The planner wakes several times a second. A longer gap means that this process or its log stalled.
const STALL: Span = Span::secs(1);
/// After a longer pass the planner rests for as long again, so that in a storm of news it leaves CPU for the nodes'
/// streams, and each pass takes in more.
const LONG_PASS: Duration = Duration::from_millis(2);
const LONGEST_REST: Duration = Duration::from_millis(100);

/// On a thread of its own until the office closes, so that a long pass holds up no call and no node's stream.
pub fn start(controller: Arc<Controller>, office: Arc<Office>) {
    let plan = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
        let runtime =
            runtime.unwrap_or_else(|error| rackem_store::fatal(format_args!("cannot start the planner: {error}")));
        runtime.block_on(office.closed.clone().run_until_cancelled_owned(run(controller, office)));
    };
    if let Err(error) = std::thread::Builder::new().name("planner".into()).spawn(plan) {
        rackem_store::fatal(format_args!("cannot start the planner: {error}"));
    }
}

async fn run(controller: Arc<Controller>, office: Arc<Office>) {
    let mut states = controller.states.clone();
    let mut last_round = office.clock.now();
    let mut planner = Planner::new(last_round);
    let mut last_base = office.clock.base();
    loop {
        // Before the news, so that the planner has heard of every permit renewed while a node was not yet down.
        let state = states.borrow_and_update().clone();
        let all_news = office.links.take_news();
        let (now, base) = (office.clock.now(), office.clock.base());
        let has_stepped = std::mem::replace(&mut last_base, base) != base;
        let pause = Some(now.since(last_round)).filter(|pause| *pause > STALL || has_stepped);
        pause.inspect(|pause| planner.excuse(*pause, now));
        last_round = now;
        for (node, news) in all_news {
            // Cluster time may have stepped since the news came, and a fence must not be counted from too early.
            let heard = pause.map_or(news.heard, |_| now.max(news.heard));
            planner.heard(&node, heard, news.report);
            if let Some(testimony) = news.testimony.filter(|_| pause.is_none()) {
                planner.testify(&node, testimony);
            }
            if !news.attached {
                planner.detached(&node);
            }
        }
        let (meters, began) = (&controller.meters, Instant::now());
        let mut commands = planner.plan(&state, now);
        office.links.last_lines.attach(&state, &mut commands);
        let took = began.elapsed();
        meters.passes.observe(took.as_secs_f64());
        office.forecasts.publish(state.index(), planner.take_forecast());
        planner.take_faults().into_iter().for_each(|fault| report(fault, meters));
        let rested = tokio::time::Instant::now() + took.min(LONGEST_REST);
        if !commands.is_empty() {
            let commands = crate::usage::totals::ahead_of(&office.usage, &state, commands);
            match office.proposer.propose_plan(&commands).await {
                Ok(results) => commands.iter().zip(results).for_each(|(command, result)| match result {
                    Ok(_) => {
                        meters.applied.inc();
                        log(command);
                    }
                    Err(refusal) => {
                        meters.stale.inc();
                        debug!(%refusal, "a decision had gone stale");
                    }
                }),
                Err(status) => {
                    warn!(cause = status.message(), "a plan may not have been logged");
                    planner.doubt();
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            }
        } else {
            tokio::select! {
                _ = states.changed() => {}
                () = office.links.urgent_news() => {}
                () = tokio::time::sleep(planner.next_wake().since(office.clock.now()).into()) => {}
            }
        }
        if took > LONG_PASS {
            tokio::time::sleep_until(rested).await;
        }
    }
}

fn report(fault: SchedulerFault, meters: &Meters) {
    match fault {
        SchedulerFault::Panic(panic) => {
            meters.panics.inc();
            error!(set_aside = panic.set_aside.map(|job| job.0), cause = panic.message, "the scheduler has panicked");
        }
        SchedulerFault::Refused(refusal) => {
            meters.refused.inc();
            warn!(%refusal, "the state has refused a decision of the scheduler");
        }
    }
}

fn log(command: &Command) {
    match command {
        Command::Register(c) => {
            info!(node = %c.node, gpus = c.inventory.gpus.len(), fault = c.fault, "node registered")
        }
        Command::SetLiveness(c) => info!(node = %c.node, liveness = ?c.liveness, "node changed"),
        Command::Allocate(c) => {
            info!(job = c.attempt.job.0, attempt = c.attempt.number, nodes = c.members.len(), "allocated")
        }
        Command::MarkStarted(c) => info!(job = c.attempt.job.0, attempt = c.attempt.number, "running"),
        Command::Stop(c) => {
            let failure = c.failure.as_ref().map(ToString::to_string);
            info!(job = c.attempt.job.0, attempt = c.attempt.number, outcome = ?c.outcome, failure, "stopping");
        }
        Command::Release(c) => {
            info!(job = c.attempt.job.0, attempt = c.attempt.number, nodes = c.nodes.len(), "released")
        }
        Command::Settle(c) => {
            warn!(job = c.attempt.job.0, attempt = c.attempt.number, "ended without all of its nodes")
        }
        Command::ChangeSlice(c) => {
            let step = match &c.step {
                SliceStep::Claim(_) => "claimed nodes",
                SliceStep::Allocate(_) => "allocated",
                SliceStep::Commit(_) => "committed",
                SliceStep::MarkStarted(_) => "running",
                SliceStep::Stop(_) => "stopping",
                SliceStep::Settle(_) => "ended without all of its nodes",
            };
            info!(
                job = c.attempt.job.0,
                attempt = c.attempt.number,
                role = c.first.role.0,
                rank = c.first.rank,
                step,
                "slice changed"
            )
        }
        Command::ResizeGang(c) => info!(job = c.attempt.job.0, attempt = c.attempt.number, by = c.by, "resizing"),
        Command::Adopt(c) => info!(node = %c.node, attempts = c.attempts.len(), "node reported after the restore"),
        Command::Dismiss(c) => info!(job = c.attempt.job.0, attempt = c.attempt.number, "stopping an adopted attempt"),
        Command::Reserve(c) => {
            let nodes = c.claim.as_ref().map_or(0, |claim| claim.nodes.len());
            info!(job = c.attempt.job.0, attempt = c.attempt.number, nodes, "reservation changed")
        }
        Command::Preempt(c) => {
            c.victims.iter().for_each(|id| info!(job = id.job.0, attempt = id.number, by = c.by, "preempted"))
        }
        Command::Diagnose(c) if c.troubles.is_empty() => info!(node = %c.node, "its checks pass"),
        Command::Diagnose(c) => c
            .troubles
            .iter()
            .for_each(|one| warn!(node = %c.node, one.fatal, one.check, cause = one.message, "trouble")),
        Command::SetPhase(c) => info!(node = %c.node, phase = ?c.phase, note = c.note, "repair changed"),
        Command::Keep(c) if c.nodes.is_empty() => info!(job = c.attempt.job.0, "let go of its kept nodes"),
        Command::Flag(c) => {
            info!(job = c.attempt.job.0, attempt = c.attempt.number, stalled = c.reason, "flag changed")
        }
        Command::Appoint(c) => {
            let witnesses = hostlist::compress(c.witnesses.iter().map(|seat| &seat.node));
            info!(witnesses, permit = %c.permit, "witnesses appointed")
        }
        Command::Exempt(c) => warn!(node = %c.node, step = ?c.step, "exemption from fencing changed"),
        Command::Fence(c) => info!(node = %c.node, "fenced"),
        Command::BackOff(c) => warn!(node = %c.node, reason = c.reason, "backing off"),
        Command::Acquit(c) => info!(nodes = hostlist::compress(&c.nodes), "cleared of a job's failures"),
        Command::Detain(c) => warn!(jobs = c.jobs.len(), reason = *c.reason, "held for bringing down nodes"),
        Command::Investigate(c) => {
            let (nodes, job) = (hostlist::compress(&c.trays), c.job.map(|job| job.0));
            info!(trigger = ?c.trigger, nodes, job, "group checks ordered")
        }
        Command::EndTest(c) => {
            let figure = c.figure.map(rackem_state::Figure::value);
            info!(gang = c.gang.0, result = ?c.result, figure, note = c.note, "group test ended")
        }
        Command::Pursue(c) => match &c.step {
            InquiryStep::Find(found) if *found != Default::default() => {
                let (bad, untested) = (hostlist::compress(&found.bad), hostlist::compress(&found.untested));
                warn!(bad, untested, suspect_blocks = ?found.suspect_blocks, "a group check did not pass")
            }
            InquiryStep::Conclude(end) => {
                end.convictions.iter().for_each(|one| warn!(node = %one.node, cause = one.message, "convicted"))
            }
            _ => {}
        },
        Command::Excuse(c) => {
            info!(job = c.attempt.job.0, attempt = c.attempt.number, cause = %c.failure, "crash excused")
        }
        Command::Keep(_)
        | Command::AddSpares(_)
        | Command::EndGrowth(_)
        | Command::RecordTraining(_)
        | Command::Retire(_)
        | Command::RecordUsage(_)
        | Command::Divert(_)
        | Command::Recheck(_)
        | Command::SetUnixGroups(_)
        | Command::Wake(_)
        | Command::Reorder(_)
        | Command::Archive(_)
        | Command::Redraw(_)
        | Command::Recertify(_)
        | Command::ProposeCa(_)
        | Command::AdvanceRotation(_)
        | Command::ConfirmCa(_)
        | Command::Lead(_)
        | Command::Remind(_)
        | Command::MarkNotified(_)
        | Command::Found(_)
        | Command::Call(_)
        | Command::EndBackoff(_)
        | Command::Commit(_)
        | Command::RaiseLevel(_)
        | Command::SetRestartRules(_)
        | Command::Restore(_) => {}
    }
}
