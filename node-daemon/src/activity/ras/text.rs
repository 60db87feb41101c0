//! Reads the report for people that is the only answer of NCCL 2.24 to 2.28.3. Pure.
//!
//! After a table of the communicators' groups, it has a section for each one that has a trouble. Only there does it
//! give counts, and it names the ranks that share a count only if they are under half of all.

use std::collections::{BTreeMap, BTreeSet};

use super::status::{Communicator, Gpu, Rank, Standing, Status, hash};

/// Far more than NCCL's longest line has.
const MAX_WORDS: usize = 32;

/// The ranks of one communicator that a section names.
struct Section {
    id: u64,
    size: u32,
    is_incomplete: bool,
    /// The last count that was given, and the range of those for the same kind of collective.
    count: Option<u64>,
    range: Option<(u64, u64)>,
    counted: Vec<(u32, Gpu, u64)>,
    ranks: Vec<Rank>,
}

impl Section {
    fn read(&mut self, words: &[&str]) {
        let rest = match words {
            ["Communicator", "ranks", "have", "different", ..] => return self.end_kind(),
            [_, "ranks", "have", rest @ ..] | ["Rank", _, "has", rest @ ..] => rest,
            _ => &[],
        };
        match rest {
            ["launched", "up", "to", "operation", count, ..] => self.note(count.parse().ok()),
            ["not", "launched", ..] => self.note(Some(0)),
            _ => {}
        }
        let Some((number, gpu)) = named_rank(words) else { return };
        match self.count {
            Some(count) => self.counted.push((number, gpu, count)),
            None if self.is_incomplete => self.ranks.push(Rank { number, gpu, standing: Standing::Unresponsive }),
            None => {}
        }
    }

    fn note(&mut self, count: Option<u64>) {
        self.count = count;
        if let Some(count) = count {
            let (least, most) = self.range.unwrap_or((count, count));
            self.range = Some((least.min(count), most.max(count)));
        }
    }

    fn end_kind(&mut self) {
        self.count = None;
        let (least, most) = self.range.take().unwrap_or_default();
        for (number, gpu, count) in self.counted.drain(..) {
            let standing = Standing::Counted { is_behind: count < most, is_ahead: count > least };
            self.ranks.push(Rank { number, gpu, standing });
        }
    }

    fn end(mut self) -> Communicator {
        self.end_kind();
        Communicator { id: self.id, size: self.size, launched: None, ranks: self.ranks }
    }
}

/// `Rank 5 ... -- GPU 1 ... process 77 on node 192.0.2.1`
fn named_rank(words: &[&str]) -> Option<(u32, Gpu)> {
    let ["Rank", number, middle @ .., "process", pid, "on", "node", host] = words else { return None };
    let device = middle.windows(2).find(|two| two[0] == "GPU")?[1];
    Some((number.parse().ok()?, Gpu { host: host.parse().ok()?, pid: pid.parse().ok()?, device: device.parse().ok()? }))
}

pub fn parse(answer: &str) -> Status {
    let (mut status, mut sizes, mut section) = (Status::default(), BTreeMap::new(), None::<Section>);
    let (mut running, mut with_counts) = (0_usize, BTreeSet::new());
    for line in answer.lines() {
        let words = Vec::from_iter(line.split_ascii_whitespace().take(MAX_WORDS));
        if line.starts_with(|first: char| first != ' ') {
            status.communicators.extend(section.take().map(Section::end));
        }
        match (&words[..], &mut section) {
            ([group, communicators, _, _, size, _, "RUNNING", _], None) => {
                running = running.saturating_add(communicators.parse().unwrap_or(usize::MAX));
                sizes.extend(size.parse().ok().map(|size| (*group, size)))
            }
            ([label, id, trouble], None) => {
                let group = label.strip_prefix('#').and_then(|label| label.split('-').next());
                section = group.and_then(|group| sizes.get(group)).map(|&size| Section {
                    id: hash(id),
                    size,
                    is_incomplete: *trouble == "INCOMPLETE",
                    count: None,
                    range: None,
                    counted: Vec::new(),
                    ranks: Vec::new(),
                });
            }
            (["Communicator", "ranks", "have", "different", "status"], _) => section = None,
            (_, Some(section)) => {
                status.add_to_fingerprint((section.id, &words));
                section.read(&words);
                with_counts.extend(section.count.map(|_| section.id));
            }
            (_, None) => {}
        }
    }
    status.communicators.extend(section.map(Section::end));
    status.has_unseen = running > with_counts.len();
    status
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANSWER: &str = "Communicators... (0.01s)
    0         1         2         4         8         8   RUNNING  INCOMPLETE,MISMATCH
    1         1         2         4         8         8     ABORT  MISMATCH

#0-0 (00000000000000aa) INCOMPLETE
  Missing communicator data from 1 rank
  Rank 7 -- GPU 3 managed by process 17 on node 192.0.2.2

Warnings
#0-0 (00000000000000aa) MISMATCH
  Communicator ranks have different AllReduce operation counts
  4 ranks have launched up to operation 90
  2 ranks have launched up to operation 89
  Rank 1 -- GPU 0 (NVML 1) managed by process 11 on node 192.0.2.1
  Rank 2 -- [process information not found]
  Rank 5 has not launched any operations -- GPU 1 managed by process 15 on node 2001:db8::2

#1-0 (00000000000000bb) MISMATCH
  Communicator ranks have different AllReduce operation counts
  7 ranks have launched up to operation 4
  Rank 0 has launched up to operation 3 -- GPU 0 managed by process 10 on node 192.0.2.1
";

    fn ranks(answer: &str) -> Vec<(u32, u32, Standing)> {
        let ranks = parse(answer).communicators.into_iter().flat_map(|one| one.ranks);
        ranks.map(|rank| (rank.number, rank.gpu.pid, rank.standing)).collect()
    }

    #[test]
    fn the_odd_ranks_of_running_communicators_are_read() {
        let behind = |is_ahead| Standing::Counted { is_behind: true, is_ahead };
        let missing = (7, 17, Standing::Unresponsive);
        assert_eq!(ranks(ANSWER), [missing, (1, 11, behind(true)), (5, 15, behind(false))]);
        assert_eq!(ranks(&ANSWER.replace("AllReduce operation counts", "status")), [missing]);
    }

    #[test]
    fn a_running_communicator_without_counts_is_unseen() {
        let has_unseen = |from, to| parse(&ANSWER.replace(from, to)).has_unseen;
        assert!(!parse(ANSWER).has_unseen);
        assert!(has_unseen("    0         1 ", "    0         2 "));
        assert!(has_unseen("AllReduce operation counts", "status"));
    }

    #[test]
    fn counts_change_the_fingerprint_and_timings_do_not() {
        let differs = |from, to| parse(&ANSWER.replace(from, to)).fingerprint != parse(ANSWER).fingerprint;
        assert_eq!([differs("operation 90", "operation 91"), differs("0.01s", "0.02s")], [true, false]);
    }
}
