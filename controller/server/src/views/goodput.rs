//! A job's goodput, as clients see it.

use std::cmp::Reverse;

use rackem_proto::api as pb;
use rackem_state::{Goodput, Job, Loss, LossCause, Span, Time};

use super::{Reader, duration, timestamp};

pub fn goodput(job: &Job, now: Time, reader: Reader) -> pb::JobGoodput {
    let queued = job.first_wait().map(duration);
    let Some(Goodput { mut time, is_loss_unknown }) = job.goodput(now) else {
        return pb::JobGoodput { queued, ..Default::default() };
    };
    time.losses.sort_by_key(|loss| (Reverse(loss.total()), loss.cause));
    let trainings = || job.attempts.iter().rev().filter_map(|attempt| attempt.training.as_deref());
    let (latest, is_own) = (trainings().next(), reader != Reader::Stranger);
    let (redone, total) = (time.redone(), time.total());
    pb::JobGoodput {
        queued,
        starting: Some(duration(time.starting)),
        productive: Some(duration(time.productive)),
        redone: (redone > Span::ZERO || !is_loss_unknown).then(|| duration(redone)),
        recovering: Some(duration(time.recovering())),
        ratio: (total > Span::ZERO).then(|| time.productive.0 as f64 / total.0 as f64),
        losses: time.losses.iter().map(loss).collect(),
        step: latest.map(|training| training.last.step).filter(|_| is_own),
        checkpoint_step: trainings().find_map(|training| training.saved).map(|saved| saved.step).filter(|_| is_own),
        step_at: latest.map(|training| timestamp(training.last_at)),
    }
}

fn loss(loss: &Loss) -> pb::JobLoss {
    let cause = match loss.cause {
        LossCause::NodeFault => pb::JobLossCause::NodeFault,
        LossCause::Preemption => pb::JobLossCause::Preemption,
        LossCause::Failure => pb::JobLossCause::Failure,
        LossCause::Stall => pb::JobLossCause::Stall,
        LossCause::TimeLimit => pb::JobLossCause::TimeLimit,
        LossCause::Resize => pb::JobLossCause::Resize,
        LossCause::Request => pb::JobLossCause::Request,
    };
    pb::JobLoss {
        cause: cause.into(),
        redone: Some(duration(loss.redone)),
        recovering: Some(duration(loss.recovering)),
    }
}
