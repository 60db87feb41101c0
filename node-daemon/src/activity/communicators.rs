//! Which ranks have joined which communicator, and which are still waiting for the rest. Pure.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use rackem_proto::node as pb;

use super::nccl::{Line, Process, Stage};

/// Past either limit the oldest communicator is forgotten, and first those in which nobody waits.
const MAX_KEPT: usize = 256;
const MAX_RANKS_KEPT: usize = 16_384;
const OPEN_REPORTED: usize = 24;
/// These clear a node on which a rank's COMPLETE was lost, or sits in a buffer.
const COMPLETED_REPORTED: usize = 8;
const COMPLETED_RANKS_REPORTED: usize = 256;

pub struct Waiter {
    since: Instant,
    /// The output file that its line was in.
    pub source: usize,
    pub process: Option<Process>,
}

struct Communicator {
    id: String,
    size: u32,
    joined: BTreeSet<u32>,
    waiting: BTreeMap<u32, Waiter>,
    /// One rank has, which it cannot until all have joined.
    completed: bool,
}

/// Oldest first.
#[derive(Default)]
pub struct Communicators(VecDeque<Communicator>);

impl Communicators {
    pub fn note(&mut self, Line { stage, rank, size, id, process }: Line, source: usize, now: Instant) {
        // A process that completes any communicator waits no longer, nor does one whose rank another has taken.
        if stage != Stage::Started {
            for one in &mut self.0 {
                let same_size = one.size == size;
                one.waiting.retain(|its_rank, waiter| {
                    let same_process = process.is_some() && waiter.process == process;
                    let moved_on = (same_size && *its_rank == rank) || (same_process && stage == Stage::Completed);
                    waiter.source != source || !moved_on
                });
            }
        }
        if stage == Stage::Left {
            return;
        }
        let known = self.0.iter().position(|one| one.size == size && one.id == id).and_then(|at| self.0.remove(at));
        // Ids can be empty or repeat, so a rank that starts again is in a new communicator.
        let known = known.filter(|one| !(stage == Stage::Started && one.completed && one.joined.contains(&rank)));
        let mut one = known.unwrap_or_else(|| Communicator {
            id,
            size,
            joined: BTreeSet::new(),
            waiting: BTreeMap::new(),
            completed: false,
        });
        one.joined.insert(rank);
        match stage {
            Stage::Started => drop(one.waiting.insert(rank, Waiter { since: now, source, process })),
            _ => one.completed = true,
        }
        self.0.push_back(one);
        while self.0.len() > MAX_KEPT || self.0.iter().map(|one| one.joined.len()).sum::<usize>() > MAX_RANKS_KEPT {
            self.0.remove(self.0.iter().position(|one| one.completed || one.waiting.is_empty()).unwrap_or(0));
        }
    }

    /// These ranks are no longer known to be waiting.
    pub fn excuse(&mut self, mut which: impl FnMut(&Waiter) -> bool) {
        self.0.iter_mut().for_each(|one| one.waiting.retain(|_, waiter| !which(waiter)));
    }

    /// `read_up_to` gives the last time at which a source had been read to its end. No wait counts beyond that.
    pub fn report(&self, timeout: Duration, read_up_to: impl Fn(usize) -> Instant) -> Vec<pb::Communicator> {
        let is_late = |waiter: &Waiter| read_up_to(waiter.source).saturating_duration_since(waiter.since) >= timeout;
        let open = self.0.iter().filter(|one| !one.completed && !one.waiting.is_empty()).take(OPEN_REPORTED);
        let open = open.map(|one| pb::Communicator {
            id: one.id.clone(),
            size: one.size,
            joined: one.joined.iter().copied().collect(),
            waiting: one.waiting.keys().copied().collect(),
            overdue: one.waiting.values().any(is_late),
        });
        let completed = self.0.iter().rev().filter(|one| one.completed).take(COMPLETED_REPORTED);
        let completed = completed.map(|one| pb::Communicator {
            id: one.id.clone(),
            size: one.size,
            joined: one.joined.iter().copied().take(COMPLETED_RANKS_REPORTED).collect(),
            ..Default::default()
        });
        open.chain(completed).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Stage::{Completed, Left, Started};
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);

    /// The report, this long after these lines of (stage, id, rank, process id) in communicators of 4.
    fn report(lines: &[(Stage, &str, u32, u32)], later: Duration) -> Vec<pb::Communicator> {
        let (start, mut all) = (Instant::now(), Communicators::default());
        for &(stage, id, rank, pid) in lines {
            let process = Some(Process { host: "n".into(), pid });
            all.note(Line { stage, rank, size: 4, id: id.into(), process }, 0, start);
        }
        all.report(TIMEOUT, |_| start + later)
    }

    fn is_overdue(lines: &[(Stage, &str, u32, u32)]) -> bool {
        report(lines, TIMEOUT).iter().any(|one| one.overdue)
    }

    #[test]
    fn ranks_that_wait_become_overdue() {
        let lines = [(Started, "a", 0, 10), (Started, "a", 2, 12)];
        let waiting =
            pb::Communicator { id: "a".into(), size: 4, joined: vec![0, 2], waiting: vec![0, 2], overdue: false };
        assert_eq!(report(&lines, TIMEOUT / 2), std::slice::from_ref(&waiting));
        assert_eq!(report(&lines, TIMEOUT), [pb::Communicator { overdue: true, ..waiting }]);
    }

    #[test]
    fn one_completion_shows_that_all_have_joined() {
        let lines = [(Started, "a", 0, 10), (Started, "a", 1, 11), (Completed, "a", 1, 11)];
        let done = pb::Communicator { id: "a".into(), size: 4, joined: vec![0, 1], ..Default::default() };
        assert_eq!(report(&lines, TIMEOUT), [done]);
    }

    #[test]
    fn a_rank_that_has_moved_on_is_not_waiting() {
        assert!(!is_overdue(&[(Started, "a", 0, 10), (Left, "", 0, 10)]));
        assert!(!is_overdue(&[(Started, "a", 0, 10), (Completed, "b", 3, 10)]));
        // torchrun has restarted its workers.
        assert!(!is_overdue(&[(Started, "a", 0, 10), (Started, "b", 0, 20), (Completed, "b", 0, 20)]));
        assert!(is_overdue(&[(Started, "a", 0, 10), (Started, "b", 1, 11), (Completed, "b", 1, 11)]));
    }

    #[test]
    fn a_later_communicator_with_the_same_id_is_a_new_one() {
        assert!(is_overdue(&[(Started, "", 0, 10), (Completed, "", 0, 10), (Started, "", 0, 10)]));
    }

    #[test]
    fn many_communicators_neither_grow_the_report_nor_hide_a_wait() {
        let ids: Vec<String> = (0..1_000).map(|n| n.to_string()).collect();
        for (stage, length) in [(Completed, 1 + COMPLETED_REPORTED), (Started, OPEN_REPORTED)] {
            let later = ids.iter().map(|id| (stage, id.as_str(), 1, 11));
            let report = report(&[(Started, "a", 0, 10)].into_iter().chain(later).collect::<Vec<_>>(), TIMEOUT);
            assert_eq!((report.len(), report[0].overdue), (length, true));
        }
    }
}
