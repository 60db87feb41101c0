//! Judges from one answer after another whether a job's collectives stand still, and for whom they wait. Pure.
//!
//! Counts differ in a healthy job, and stand still in one that computes or saves. A hang is both at once.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use rackem_proto::node::{self as pb, nccl_suspect::Fault};

use super::status::{Communicator, Gpu, Rank, Standing, Status};

const NAMED: usize = 16;
/// A frozen process takes its share of the questions, so a verdict outlasts this many that get no answer.
const MAX_UNANSWERED: u32 = 2;
/// After a rank's loss the others launch what they can. That may show in the first answer that lacks it, and in this many
/// later ones. With more they do without it.
const MAX_MOVES_AFTER_LOSS: u32 = 1;
const MAX_TRACKED: usize = 65_536;

/// A communicator that has been seen with all of its ranks.
#[derive(Clone, Copy)]
struct Track {
    launched: u64,
    /// The number of a rank that the last answer lacked.
    lost: Option<u32>,
    /// In how many answers `launched` has changed since the first that lacked that rank.
    moves: u32,
}

#[derive(Default)]
pub struct Standstill {
    /// The last answer's fingerprint, and when that was first seen.
    unchanged: Option<(u64, Instant)>,
    tracks: BTreeMap<u64, Track>,
    unanswered: u32,
    verdict: Option<pb::NcclStandstill>,
}

impl Standstill {
    pub fn verdict(&self) -> Option<&pb::NcclStandstill> {
        self.verdict.as_ref().filter(|_| self.unanswered <= MAX_UNANSWERED)
    }

    /// Counts only grow, so the next answer still shows whether any has moved meanwhile.
    pub fn unanswered(&mut self) {
        self.unanswered = self.unanswered.saturating_add(1);
    }

    /// The counts were taken at some time `during`.
    pub fn answered(&mut self, status: &Status, during: Range<Instant>, timeout: Duration) {
        self.unanswered = 0;
        self.tracks = status.communicators.iter().filter_map(|one| self.follow(one)).take(MAX_TRACKED).collect();
        match self.unchanged.filter(|(fingerprint, _)| *fingerprint == status.fingerprint) {
            Some((_, since)) => {
                let has_lasted = during.start.saturating_duration_since(since) >= timeout;
                self.verdict = self.judge(status, has_lasted);
            }
            None => (self.unchanged, self.verdict) = (Some((status.fingerprint, during.end)), None),
        }
    }

    fn follow(&self, communicator: &Communicator) -> Option<(u64, Track)> {
        let launched = communicator.launched?;
        let missing = || communicator.ranks.iter().filter(|rank| rank.is_missing()).map(|rank| rank.number);
        let Some(first) = missing().next() else {
            return Some((communicator.id, Track { launched, lost: None, moves: 0 }));
        };
        let last = self.tracks.get(&communicator.id)?;
        let track = if missing().any(|number| Some(number) == last.lost) {
            Track { launched, lost: last.lost, moves: last.moves.saturating_add(u32::from(launched != last.launched)) }
        } else {
            // The rank may have taken part in all that was launched since the last answer, and then finished.
            Track { launched, lost: Some(first), moves: 0 }
        };
        Some((communicator.id, track))
    }

    fn judge(&self, status: &Status, has_lasted: bool) -> Option<pb::NcclStandstill> {
        let (mut suspects, mut is_awaited) = (BTreeMap::new(), false);
        for communicator in &status.communicators {
            let moves = self.tracks.get(&communicator.id).map_or(0, |track| track.moves);
            if moves > MAX_MOVES_AFTER_LOSS {
                continue;
            }
            let missing = Vec::from_iter(communicator.ranks.iter().filter(|rank| rank.is_missing()));
            // A rank that has finished looks dead too. Then the others have launched nothing since, or are the last few.
            is_awaited |= !missing.is_empty() && moves > 0 && missing.len() * 2 < communicator.size as usize;
            let fault = |rank: &Rank| if rank.standing == Standing::Dead { Fault::Dead } else { Fault::Unresponsive };
            suspects.extend(missing.into_iter().map(|rank| (rank.gpu, fault(rank))));
        }
        let behind = if is_awaited { BTreeSet::new() } else { behind(status) };
        let has_lasted = has_lasted && !status.has_unseen;
        let overdue = has_lasted && (is_awaited || !behind.is_empty());
        suspects.extend(behind.into_iter().map(|gpu| (gpu, Fault::Behind)));
        let count = suspects.len() as u32;
        (count > 0).then(|| pb::NcclStandstill { suspects: named(status, &suspects), count, overdue, has_lasted })
    }
}

/// One that is behind in one communicator because it waits in another is left out, unless they all do.
fn behind(status: &Status) -> BTreeSet<Gpu> {
    let (mut behind, mut waiting) = (BTreeSet::new(), BTreeSet::new());
    for rank in status.communicators.iter().flat_map(|communicator| &communicator.ranks) {
        if let Standing::Counted { is_behind, is_ahead } = rank.standing {
            behind.extend(is_behind.then_some(rank.gpu));
            waiting.extend(is_ahead.then_some(rank.gpu));
        }
    }
    if behind.is_subset(&waiting) { behind } else { &behind - &waiting }
}

/// Each by its rank in its largest communicator, which is the one that people know it by. The missing come first.
fn named(status: &Status, suspects: &BTreeMap<Gpu, Fault>) -> Vec<pb::NcclSuspect> {
    let mut numbers = BTreeMap::new();
    for communicator in &status.communicators {
        for rank in communicator.ranks.iter().filter(|rank| suspects.contains_key(&rank.gpu)) {
            let own = (communicator.size, rank.number);
            let known = numbers.entry(rank.gpu).or_insert(own);
            *known = own.max(*known);
        }
    }
    let mut all = Vec::from_iter(numbers.into_iter().map(|(gpu, (_, rank))| (suspects[&gpu], rank, gpu)));
    all.sort_unstable_by_key(|&(fault, rank, gpu)| (fault == Fault::Behind, rank, gpu));
    let wire = |(fault, rank, gpu): (Fault, u32, Gpu)| pb::NcclSuspect {
        rank,
        host: gpu.host.to_string(),
        pid: gpu.pid,
        fault: fault.into(),
    };
    all.into_iter().take(NAMED).map(wire).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(2);

    /// Each communicator is written as `PID:COUNT` for each of its ranks, with a count of `x` for one that is dead.
    fn status(communicators: &str) -> Status {
        let mut status = Status::default();
        status.add_to_fingerprint(communicators);
        for (id, text) in (0..).zip(communicators.split(", ")) {
            let pairs = text.split(' ').map(|rank| rank.split_once(':').unwrap());
            let pairs = Vec::from_iter(pairs.map(|(pid, count)| (pid.parse().unwrap(), count.parse::<u64>().ok())));
            let counts = || pairs.iter().filter_map(|(_, count)| *count);
            let counted = |own| Standing::Counted { is_behind: own < counts().max(), is_ahead: own > counts().min() };
            let ranks = (0..).zip(&pairs).map(|(number, &(pid, count))| Rank {
                number,
                gpu: Gpu { host: [192, 0, 2, 1].into(), pid, device: 0 },
                standing: if count.is_some() { counted(count) } else { Standing::Dead },
            });
            let (size, launched) = (pairs.len() as u32, counts().max());
            status.communicators.push(Communicator { id, size, launched, ranks: ranks.collect() });
        }
        status
    }

    /// After these answers, a second apart, of which the last comes `repeats` more times.
    fn standstill(answers: &[&str], repeats: usize) -> Standstill {
        let (start, mut standstill) = (Instant::now(), Standstill::default());
        let repeated = std::iter::repeat_n(&answers[answers.len() - 1], repeats);
        for (second, answer) in (0..).zip(answers.iter().chain(repeated)) {
            let now = start + Duration::from_secs(second);
            standstill.answered(&status(answer), now..now, TIMEOUT);
        }
        standstill
    }

    fn verdict(answers: &[&str], repeats: usize) -> String {
        let Some(verdict) = standstill(answers, repeats).verdict().cloned() else { return "none".into() };
        let suspects = Vec::from_iter(verdict.suspects.iter().map(|one| format!("{} {:?}", one.rank, one.fault())));
        format!("{}{}", suspects.join(", "), if verdict.overdue { "!" } else { "?" })
    }

    #[test]
    fn a_rank_is_behind_only_once_nothing_has_moved_for_the_timeout() {
        assert_eq!([0, 1, 2].map(|repeats| verdict(&["1:5 2:4 3:5"], repeats)), ["none", "1 Behind?", "1 Behind!"]);
        assert_eq!(verdict(&["1:5 2:4, 1:1 2:1", "1:5 2:4, 1:2 2:2", "1:5 2:4, 1:3 2:3"], 0), "none");
    }

    #[test]
    fn equal_counts_are_no_hang_however_long_they_stand() {
        assert_eq!(verdict(&["1:4 2:4", "1:5 2:5"], 100), "none");
    }

    #[test]
    fn the_rank_that_waits_for_nobody_is_named_by_its_rank_in_the_whole_job() {
        assert_eq!(verdict(&["1:5 2:5 3:4 4:4, 3:9 4:8"], 2), "3 Behind!");
        assert_eq!(verdict(&["1:5 2:4, 1:8 2:9"], 2), "0 Behind, 1 Behind!");
    }

    #[test]
    fn a_dead_rank_is_a_sign_only_if_most_ranks_have_gone_on_to_wait_for_it() {
        assert_eq!(verdict(&["1:4 2:4 3:4", "1:4 2:x 3:4", "1:5 2:x 3:5"], 2), "1 Dead!");
        // It has trained to the end with the others, which now upload the result.
        assert_eq!(verdict(&["1:4 2:4 3:4", "1:9 2:x 3:9"], 2), "1 Dead?");
        assert_eq!(verdict(&["1:4 2:4 3:4", "1:4 2:4 3:x", "1:9 2:x 3:9"], 2), "1 Dead?");
        // It has finished its share of work that needs no collectives.
        assert_eq!(verdict(&["1:4 2:4 3:4", "1:4 2:x 3:4"], 2), "1 Dead?");
        // The first rank saves the result after the others have left.
        assert_eq!(verdict(&["1:4 2:4 3:4", "1:4 2:x 3:x", "1:5 2:x 3:x"], 2), "1 Dead, 2 Dead?");
        assert_eq!(verdict(&["1:5 2:x 3:5"], 2), "1 Dead?");
        // RAS never takes back a death, even if the process was only paused.
        assert_eq!(verdict(&["1:4 2:4 3:4", "1:5 2:x 3:5", "1:6 2:x 3:6", "1:7 2:x 3:7"], 2), "none");
    }

    #[test]
    fn a_rank_that_is_behind_is_no_sign_while_other_counts_are_unseen() {
        let status = Status { has_unseen: true, ..status("1:5 2:4 3:5") };
        let verdict = Standstill::default().judge(&status, true).unwrap();
        assert_eq!((verdict.count, verdict.overdue), (1, false));
    }

    #[test]
    fn a_verdict_lapses_without_answers() {
        let mut standstill = standstill(&["1:5 2:4"], 2);
        let stands = [(); 3].map(|()| {
            standstill.unanswered();
            standstill.verdict().is_some()
        });
        assert_eq!(stands, [true, true, false]);
    }
}
