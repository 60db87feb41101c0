//! What one report of a step means for its attempt's training.
//!
//! Any number of nodes may report, late and more than once. The job is as far as the furthest of them.

use rackem_state::{Attempt, Loss, LossCause, Milestone, Outcome, SliceState, Span, Time, Training};

/// A pause or a rewind is put down to a segment that stopped or started at most this long before the last step.
const AFTERMATH: Span = Span::minutes(2);
/// The times of two nodes' reports may be off by this much.
const SKEW: Span = Span::secs(1);
/// After a disruption, steps that take this many times as long as usual have had a pause among them.
const PAUSE_FACTOR: u64 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StepReport {
    pub kind: StepReportKind,
    pub step: u64,
    pub at: Time,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StepReportKind {
    /// The first of its launch.
    First,
    Done,
    /// Below the node's step before it.
    Rewind,
    Saved,
}

/// A slice has stopped or started while the rest of its attempt ran on.
#[derive(Clone, Copy)]
pub(super) struct Disruption {
    at: Time,
    cause: LossCause,
}

impl Disruption {
    pub fn latest(attempt: &Attempt) -> Option<Disruption> {
        let slices = attempt.slices.list.iter().filter(|slice| slice.state != SliceState::Completed);
        let slice = slices.max_by_key(|slice| slice.since)?;
        let cause = match slice.outcome() {
            Some(Outcome::Preempted) => LossCause::Preemption,
            _ if slice.stopped_for_node => LossCause::NodeFault,
            _ if slice.failure.is_some() => LossCause::Failure,
            _ => LossCause::Resize,
        };
        Some(Disruption { at: slice.since, cause })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Circumstances {
    /// When the reporting node's tasks were told to start.
    pub launched_at: Time,
    pub disruption: Option<Disruption>,
}

pub(super) fn note(training: &mut Training, report: StepReport, circumstances: Circumstances) {
    let StepReport { kind, step, at } = report;
    let recent = circumstances.disruption.filter(|one| one.at + AFTERMATH >= training.last_at);
    let disruption = recent.map(|one| one.cause);
    let is_new_save = kind == StepReportKind::Saved && training.saved.is_none_or(|saved| saved.step < step);
    let may_rewind = match kind {
        StepReportKind::Rewind => true,
        // A segment that joins a job which has gone on without it takes nobody back.
        StepReportKind::First => circumstances.launched_at > training.last_at,
        StepReportKind::Done | StepReportKind::Saved => false,
    };
    // Saving the last step is work too.
    let advances = step > training.last.step || (is_new_save && step == training.last.step);
    if advances && at >= training.last_at {
        advance(training, step, at, disruption);
    } else if may_rewind && step < training.last.step && at >= training.last_at + SKEW {
        rewind(training, step, at, disruption.unwrap_or(LossCause::Failure));
    }
    if is_new_save && (training.first_step..=training.last.step).contains(&step) {
        training.saved = Some(Milestone { step, work: training.work_until(step) });
    }
}

fn advance(training: &mut Training, step: u64, at: Time, disruption: Option<LossCause>) {
    let mut took = at.since(training.last_at);
    if let Some((cause, usual)) = disruption.zip(usual_time(training, step - training.last.step))
        && took.0 > usual.0.saturating_mul(PAUSE_FACTOR).saturating_add(SKEW.0)
    {
        Loss::recovering(cause, Span(took.0 - usual.0)).add_to(&mut training.setbacks);
        took = usual;
    }
    training.last = Milestone { step, work: Span(training.last.work.0.saturating_add(took.0)) };
    training.last_at = at;
}

/// For this many steps, at the attempt's pace so far.
fn usual_time(training: &Training, steps: u64) -> Option<Span> {
    let done = training.last.step.saturating_sub(training.first_step);
    let time = (u128::from(training.last.work.0) * u128::from(steps)).checked_div(u128::from(done))?;
    u64::try_from(time).ok().filter(|_| steps > 0).map(Span)
}

fn rewind(training: &mut Training, step: u64, at: Time, cause: LossCause) {
    let loss = Loss { cause, redone: training.work_after(step), recovering: at.since(training.last_at) };
    loss.add_to(&mut training.setbacks);
    training.last = Milestone { step, work: training.work_until(step) };
    training.last_at = at;
    training.first_step = training.first_step.min(step);
    training.saved.take_if(|saved| saved.step > step);
}
