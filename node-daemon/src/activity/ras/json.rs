//! Reads the JSON that NCCL answers with since 2.28.7. Pure.

use anyhow::ensure;
use serde::Deserialize;

use super::status::{Communicator, Gpu, Rank, Standing, Status, hash};

/// NCCL's own has 6 levels.
const MAX_DEPTH: usize = 16;
/// 2.28.7 and 2.28.9 leave out the comma before a missing rank's status.
const STATUS_KEY: &str = "\n          \"status\":";

#[derive(Deserialize)]
struct Answer<'a> {
    #[serde(borrow)]
    communicators: Vec<Listed<'a>>,
}

#[derive(Deserialize)]
struct Listed<'a> {
    hash: &'a str,
    secondary_hash: &'a str,
    size: u32,
    #[serde(borrow)]
    ranks: Vec<ListedRank<'a>>,
    #[serde(borrow)]
    missing_ranks: Vec<ListedRank<'a>>,
}

#[derive(Deserialize)]
struct ListedRank<'a> {
    rank: u32,
    /// `unknown`, with a pid of -1, for a process that the answering one has not heard of.
    host: &'a str,
    pid: i32,
    nvml_dev: i32,
    status: Flags,
    #[serde(default)]
    collective_counts: Counts,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Flags {
    init_state: i32,
    finalize_called: bool,
    destroy_flag: bool,
    abort_flag: bool,
    unresponsive: bool,
    considered_dead: bool,
}

/// Sends and receives are not counted, nor is what a CUDA graph replays.
#[derive(Deserialize, Default)]
#[serde(default, rename_all = "PascalCase")]
struct Counts {
    broadcast: u64,
    reduce: u64,
    all_gather: u64,
    reduce_scatter: u64,
    all_reduce: u64,
}

impl ListedRank<'_> {
    fn counts(&self) -> [u64; 5] {
        let Counts { broadcast, reduce, all_gather, reduce_scatter, all_reduce } = self.collective_counts;
        [broadcast, reduce, all_gather, reduce_scatter, all_reduce]
    }

    fn is_running(&self) -> bool {
        let Flags { init_state, finalize_called, destroy_flag, abort_flag, .. } = self.status;
        init_state == 0 && !finalize_called && !destroy_flag && !abort_flag
    }

    fn with(&self, standing: Standing) -> Option<Rank> {
        let (pid, device) = (self.pid.try_into().ok()?, self.nvml_dev.try_into().ok()?);
        Some(Rank { number: self.rank, gpu: Gpu { host: self.host.parse().ok()?, pid, device }, standing })
    }
}

impl Listed<'_> {
    fn id(&self) -> u64 {
        hash((self.hash, self.secondary_hash))
    }

    fn read(&self) -> Option<Communicator> {
        // A missing rank whose process answers has destroyed the communicator.
        let is_lost = |rank: &ListedRank| rank.status.unresponsive || rank.status.considered_dead;
        if !self.ranks.iter().all(ListedRank::is_running) || !self.missing_ranks.iter().all(is_lost) {
            return None;
        }
        let extreme = |pick: fn(u64, u64) -> u64| {
            let counts = self.ranks.iter().map(ListedRank::counts);
            counts.reduce(|one, other| std::array::from_fn(|kind| pick(one[kind], other[kind])))
        };
        let (least, most) = (extreme(u64::min)?, extreme(u64::max)?);
        let counted = self.ranks.iter().filter_map(|rank| {
            rank.with(Standing::Counted { is_behind: rank.counts() != most, is_ahead: rank.counts() != least })
        });
        let missing = self.missing_ranks.iter().filter_map(|rank| {
            rank.with(if rank.status.considered_dead { Standing::Dead } else { Standing::Unresponsive })
        });
        let launched = Some(most.into_iter().fold(0, u64::wrapping_add));
        Some(Communicator { id: self.id(), size: self.size, launched, ranks: counted.chain(missing).collect() })
    }
}

pub fn parse(answer: String) -> anyhow::Result<Status> {
    ensure!(depth(&answer) <= MAX_DEPTH, "the answer nests deeper than {MAX_DEPTH}");
    let answer = with_commas(answer);
    let mut status = Status::default();
    for listed in serde_json::from_str::<Answer>(&answer)?.communicators {
        let id = listed.id();
        listed.ranks.iter().for_each(|rank| status.add_to_fingerprint((id, rank.rank, rank.pid, rank.counts())));
        status.communicators.extend(listed.read());
    }
    Ok(status)
}

/// Brackets inside strings do not count.
fn depth(answer: &str) -> usize {
    let (mut depth, mut deepest, mut is_quoted, mut is_escaped) = (0usize, 0, false, false);
    for byte in answer.bytes() {
        match byte {
            b'"' if !is_escaped => is_quoted = !is_quoted,
            b'[' | b'{' if !is_quoted => depth += 1,
            b']' | b'}' if !is_quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
        is_escaped = byte == b'\\' && !is_escaped;
        deepest = deepest.max(depth);
    }
    deepest
}

fn with_commas(answer: String) -> String {
    let mut mended = String::with_capacity(answer.len());
    for (place, part) in answer.split(STATUS_KEY).enumerate() {
        if place > 0 {
            mended.push_str(if mended.ends_with(',') { "" } else { "," });
            mended.push_str(STATUS_KEY);
        }
        mended.push_str(part);
    }
    mended
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn rank(number: u32, all_reduces: u64, status: Value) -> Value {
        let counts = json!({"Broadcast": 1, "AllReduce": all_reduces});
        json!({"rank": number, "host": "192.0.2.1", "pid": 7, "nvml_dev": number, "status": status, "collective_counts": counts})
    }

    fn read(ranks: &[Value], missing: &[Value]) -> Status {
        let listed =
            json!({"hash": "0x1", "secondary_hash": "0x2:0x3", "size": 3, "ranks": ranks, "missing_ranks": missing});
        parse(json!({"communicators": [listed]}).to_string()).unwrap()
    }

    #[test]
    fn ranks_are_compared_and_only_counts_change_the_fingerprint() {
        let [first, second] = [rank(0, 9, json!({})), rank(1, 8, json!({}))];
        let status = read(&[first.clone(), second.clone()], &[rank(2, 0, json!({"considered_dead": true}))]);
        let standings = Vec::from_iter(status.communicators[0].ranks.iter().map(|rank| rank.standing));
        let counted = |is_behind, is_ahead| Standing::Counted { is_behind, is_ahead };
        assert_eq!(standings, [counted(false, true), counted(true, false), Standing::Dead]);
        assert_eq!(status.fingerprint, read(&[second, first.clone()], &[]).fingerprint);
        assert_ne!(status.fingerprint, read(&[first, rank(1, 9, json!({}))], &[]).fingerprint);
    }

    #[test]
    fn a_communicator_that_a_rank_has_left_or_not_set_up_is_passed_over() {
        let first = [rank(0, 9, json!({}))];
        for status in [json!({"abort_flag": true}), json!({"finalize_called": true}), json!({"init_state": 7})] {
            assert!(read(&[first[0].clone(), rank(1, 8, status)], &[]).communicators.is_empty());
        }
        assert!(read(&first, &[rank(1, 0, json!({"unresponsive": false}))]).communicators.is_empty());
    }

    #[test]
    fn only_addresses_pass_for_hosts_and_deep_answers_are_refused() {
        let mut forged = rank(1, 8, json!({}));
        forged["host"] = "r9t09) is on fire".into();
        assert_eq!(read(&[rank(0, 9, json!({})), forged], &[]).communicators[0].ranks.len(), 1);
        let deep = format!(r#"{{"communicators": [], "x": {}0{}}}"#, r#"["]","#.repeat(99), "]".repeat(99));
        assert_eq!(parse(deep).unwrap_err().to_string(), "the answer nests deeper than 16");
    }
}
