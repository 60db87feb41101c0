//! When an attempt's tasks get which signal: a warning, SIGTERM, and the kill. Pure.
//!
//! Times are the node's own. Orders are repeated after every restart and failover, so a later one
//! can only bring a time forward, and no signal is due twice.

/// How an attempt is to be stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Notice {
    /// For a preemption: the job's warning signal comes first, this long before SIGTERM.
    pub warning_ms: Option<u64>,
    /// Between SIGTERM and the kill.
    pub grace_ms: u64,
}

impl Notice {
    pub const fn unwarned(grace_ms: u64) -> Notice {
        Notice { warning_ms: None, grace_ms }
    }

    pub fn lead_ms(self) -> u64 {
        self.warning_ms.unwrap_or(0)
    }

    /// Until the kill.
    pub fn total_ms(self) -> u64 {
        self.lead_ms().saturating_add(self.grace_ms)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Due {
    /// The job's own signal, to each task's process.
    Warning,
    /// SIGTERM, to every process.
    Terminate,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Countdown {
    /// These two are `None` once sent.
    warn_at: Option<u64>,
    terminate_at: Option<u64>,
    /// Set by the first stop.
    kill_at: Option<u64>,
}

impl Countdown {
    /// The tasks have started, and are to be warned of their time limit after this long. Zero is never.
    pub fn start(&mut self, warn_after_ms: u64, now_ms: u64) {
        self.warn_at = (warn_after_ms > 0).then(|| now_ms.saturating_add(warn_after_ms));
    }

    pub fn stop(&mut self, notice: Notice, now_ms: u64) {
        let [terminate_at, kill_at] = [notice.lead_ms(), notice.total_ms()].map(|wait| now_ms.saturating_add(wait));
        if self.is_stopping() {
            self.terminate_at = self.terminate_at.map(|earlier| earlier.min(terminate_at));
            self.kill_at = self.kill_at.map(|earlier| earlier.min(kill_at));
        } else {
            self.warn_at = notice.warning_ms.map(|_| now_ms).or(self.warn_at.filter(|at| *at <= now_ms));
            (self.terminate_at, self.kill_at) = (Some(terminate_at), Some(kill_at));
        }
    }

    /// Gives up what is left of a warning's lead, and keeps the grace.
    pub fn skip_lead(&mut self, now_ms: u64) {
        if let Some((terminate_at, kill_at)) = self.terminate_at.zip(self.kill_at) {
            self.stop(Notice::unwarned(kill_at.saturating_sub(terminate_at)), now_ms);
        }
    }

    /// From here on, how a task exits is the stop's doing.
    pub fn is_stopping(&self) -> bool {
        self.kill_at.is_some()
    }

    /// It is stopping, and SIGTERM is yet to be sent.
    pub fn is_in_lead(&self) -> bool {
        self.terminate_at.is_some()
    }

    /// It is stopping, and any lead is over.
    pub fn is_past_lead(&self, now_ms: u64) -> bool {
        self.is_stopping() && self.terminate_at.is_none_or(|at| at <= now_ms)
    }

    /// The next signal whose time has come. The caller must send it.
    pub fn take_due(&mut self, now_ms: u64) -> Option<Due> {
        let warning = self.warn_at.take_if(|at| *at <= now_ms).map(|_| Due::Warning);
        warning.or_else(|| self.terminate_at.take_if(|at| *at <= now_ms).map(|_| Due::Terminate))
    }

    /// How long ago the grace ended, if it has.
    pub fn overdue_ms(&self, now_ms: u64) -> Option<u64> {
        now_ms.checked_sub(self.kill_at?)
    }

    /// Until the next signal or the kill.
    pub fn left_ms(&self, now_ms: u64) -> Option<u64> {
        [self.warn_at, self.terminate_at, self.kill_at].into_iter().flatten().min().map(|at| at.saturating_sub(now_ms))
    }
}

#[cfg(test)]
mod tests {
    use super::Due::{Terminate, Warning};
    use super::*;

    const PREEMPTION: Notice = Notice { warning_ms: Some(20), grace_ms: 5 };

    /// The signals with their times, and the time of the kill, when these orders come at these times.
    fn run(warn_after_ms: u64, orders: &[(u64, Notice)]) -> (Vec<(u64, Due)>, u64) {
        let (mut countdown, mut sent) = (Countdown::default(), Vec::new());
        countdown.start(warn_after_ms, 0);
        let killed = (0..1_000).find(|now| {
            orders.iter().filter(|(at, _)| at == now).for_each(|(_, notice)| countdown.stop(*notice, *now));
            sent.extend(std::iter::from_fn(|| countdown.take_due(*now)).map(|due| (*now, due)));
            countdown.overdue_ms(*now).is_some()
        });
        (sent, killed.unwrap())
    }

    #[test]
    fn a_repeated_order_neither_warns_again_nor_gives_more_time() {
        let orders = [(10, PREEMPTION), (15, PREEMPTION), (32, PREEMPTION)];
        assert_eq!(run(0, &orders), (vec![(10, Warning), (30, Terminate)], 35));
    }

    #[test]
    fn a_plain_stop_cuts_a_warning_short() {
        assert_eq!(run(0, &[(10, PREEMPTION), (12, Notice::unwarned(5))]), (vec![(10, Warning), (12, Terminate)], 17));
        assert_eq!(run(0, &[(10, Notice::unwarned(5)), (12, PREEMPTION)]), (vec![(10, Terminate)], 15));
    }

    #[test]
    fn a_warning_with_no_lead_still_comes_first() {
        let notice = Notice { warning_ms: Some(0), grace_ms: 5 };
        assert_eq!(run(0, &[(10, notice)]), (vec![(10, Warning), (10, Terminate)], 15));
    }

    #[test]
    fn the_time_limits_warning_comes_once_and_not_after_a_stop() {
        assert_eq!(run(7, &[(10, Notice::unwarned(5))]), (vec![(7, Warning), (10, Terminate)], 15));
        assert_eq!(run(12, &[(10, Notice::unwarned(5))]), (vec![(10, Terminate)], 15));
        assert_eq!(run(12, &[(10, PREEMPTION)]).0, [(10, Warning), (30, Terminate)]);
    }

    #[test]
    fn skipping_the_lead_keeps_the_grace() {
        let mut countdown = Countdown::default();
        countdown.stop(PREEMPTION, 10);
        assert_eq!(countdown.take_due(10), Some(Warning));
        countdown.skip_lead(12);
        assert_eq!((countdown.take_due(12), countdown.left_ms(12)), (Some(Terminate), Some(5)));
    }
}
