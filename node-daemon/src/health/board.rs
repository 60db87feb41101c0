//! What every check has last found, and what that adds up to in a report. Pure.

use std::collections::{BTreeMap, BTreeSet};

use rackem_proto::node::trouble::Severity;
use rackem_proto::node::{Inventory, Repaired, Trouble};
use rackem_text::{excerpt, printable};

use crate::probe::NVLINK_DOMAIN;
use crate::probe::readings::GpuState;
use rackem_supervisor::Id;

const MAX_TROUBLES: usize = 16;
const MESSAGE_BYTES: usize = 300;
/// PyTorch gives up on a collective after 10 minutes, so a crash can come that long after its cause.
const SIGN_LIFE_MS: u64 = 15 * 60_000;

/// From the mildest to the worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// The node works, and its operator should change a setting.
    Advice,
    /// No new work that spans nodes. A repair would not help, or may be of the wrong node.
    Standalone,
    /// No new work that spans nodes. It often passes by itself, so it is a `Warning` too only once it has lasted.
    CutOff,
    /// The node works, and should be repaired when that is convenient.
    Warning,
    /// No new work. A repair would not help.
    Fault,
    /// No new work. It often passes by itself, so it is `Unfit` only once it has lasted.
    Unsettled,
    /// No new work, and a repair once the jobs have ended.
    Unfit,
    /// The jobs cannot go on.
    Fatal,
}

impl Verdict {
    pub fn of(self, check: impl Into<String>, message: impl std::fmt::Display) -> Finding {
        let message = excerpt(&printable(&format!("{message:#}")), MESSAGE_BYTES);
        Finding { verdict: self, check: check.into(), message }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Finding {
    pub verdict: Verdict,
    pub check: String,
    pub message: String,
}

/// Of equally bad findings, that of the earliest source is the node's fault.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Repair,
    Reboot,
    /// A process of this attempt has outlived SIGKILL.
    Leftover(Id),
    Latches,
    Driver,
    Gpus,
    /// GPUs that are in use although no job has them.
    Occupied,
    KernelLog,
    Imex,
    Ssh,
    Check(usize),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Condition {
    /// Why the node can take no new work.
    pub fault: Option<String>,
    /// Why it can take none that spans nodes.
    pub cut_off: Option<String>,
    pub troubles: Vec<Trouble>,
    pub advice: Vec<String>,
}

pub fn severity_word(trouble: &Trouble) -> &'static str {
    if trouble.severity() == Severity::Fatal { "fatal" } else { "warning" }
}

#[derive(Debug, Default)]
pub struct Board {
    /// Each with the time since which its check has found something.
    posts: BTreeMap<Source, Vec<(Finding, u64)>>,
    /// Without `cut_off` and `imex_address`.
    pub inventory: Inventory,
    pub imex_address: Option<String>,
    /// By UUID, as of the last probe.
    pub gpus: BTreeMap<String, GpuState>,
    /// Those that a launch has found in use, until they no longer are.
    pub occupied: BTreeSet<String>,
    pub repaired: Option<Repaired>,
    /// The last request to run the checks that has been carried out.
    pub rechecked: u64,
    /// The last thing seen that can crash a job although the node goes on, and when.
    sign: Option<(String, u64)>,
    /// The same for what can crash only a job that spans nodes.
    gang_sign: Option<(String, u64)>,
    /// Until then the node has nothing to say.
    pub is_ready: bool,
}

impl Board {
    /// Replaces what the source has found. Returns whether the condition may have changed, if only with the time.
    pub fn post(&mut self, source: Source, findings: impl IntoIterator<Item = Finding>, now_ms: u64) -> bool {
        let old = self.posts.remove(&source).unwrap_or_default();
        let since = |new: &Finding| {
            let same = old.iter().find(|(old, _)| (&old.check, old.verdict) == (&new.check, new.verdict));
            same.map_or(now_ms, |(_, since)| *since)
        };
        let new: Vec<_> = findings.into_iter().map(|finding| (finding.clone(), since(&finding))).collect();
        let is_unsettled = |finding: &Finding| finding.verdict == Verdict::Unsettled;
        let is_sign = |finding: &Finding| match source {
            Source::Imex => is_unsettled(finding) && self.is_in_domain(),
            Source::Check(_) => finding.verdict == Verdict::Fatal,
            Source::Occupied => false,
            _ => is_unsettled(finding),
        };
        if let Some((finding, _)) = new.iter().find(|(finding, _)| is_sign(finding)) {
            self.note_sign(finding.message.clone(), now_ms);
        }
        // A gang on a node with no NVLink domain runs on without it.
        let breaks_gangs = |finding: &Finding| {
            matches!(finding.verdict, Verdict::CutOff | Verdict::Standalone) && finding.check != NVLINK_DOMAIN
        };
        if let Some((finding, _)) = new.iter().find(|(finding, _)| breaks_gangs(finding)) {
            self.gang_sign = Some((finding.message.clone(), now_ms));
        }
        if !new.is_empty() {
            self.posts.insert(source, new);
        }
        !old.iter().all(|(finding, _)| finding.verdict == Verdict::Advice)
            || self.posts.get(&source).map_or(&[][..], Vec::as_slice) != old
    }

    pub fn note_sign(&mut self, message: String, now_ms: u64) {
        self.sign = Some((message, now_ms));
    }

    /// What may have crashed the tasks of an attempt that began then, and has just ended.
    pub fn sign(&self, began_ms: u64, now_ms: u64, spans_nodes: bool) -> Option<String> {
        let earliest_ms = began_ms.max(now_ms.saturating_sub(SIGN_LIFE_MS));
        let mut signs = self.sign.iter().chain(self.gang_sign.iter().filter(|_| spans_nodes));
        signs.find(|(_, seen_ms)| *seen_ms >= earliest_ms).map(|(message, _)| message.clone())
    }

    /// The operator's checks that have not passed their last run.
    pub fn failing_checks(&self) -> Vec<String> {
        let own = self.findings().filter(|(source, ..)| matches!(source, Source::Check(_)));
        own.map(|(_, finding, _)| finding.check.clone()).collect()
    }

    pub fn has(&self, source: Source) -> bool {
        self.posts.contains_key(&source)
    }

    /// As the leader is told.
    pub fn whole_inventory(&self, condition: &Condition) -> Inventory {
        let imex_address = self.imex_address.clone().filter(|_| self.is_in_domain());
        Inventory { cut_off: condition.cut_off.clone(), imex_address, ..self.inventory.clone() }
    }

    pub fn is_in_domain(&self) -> bool {
        self.inventory.cluster_uuid.is_some()
    }

    /// Each with the time since which its check has found something.
    pub fn findings(&self) -> impl Iterator<Item = (Source, &Finding, u64)> {
        // Outside an NVLink domain nobody needs the service.
        let posts = self.posts.iter().filter(|(source, _)| **source != Source::Imex || self.is_in_domain());
        posts.flat_map(|(source, findings)| findings.iter().map(|(finding, since)| (*source, finding, *since)))
    }

    pub fn condition(&self, now_ms: u64, settle_ms: u64) -> Condition {
        let mut all: Vec<(Verdict, &Finding)> = self
            .findings()
            .map(|(_, finding, since)| match finding.verdict {
                Verdict::Unsettled if now_ms.saturating_sub(since) >= settle_ms => (Verdict::Unfit, finding),
                Verdict::CutOff if now_ms.saturating_sub(since) >= settle_ms => (Verdict::Warning, finding),
                verdict => (verdict, finding),
            })
            .collect();
        all.sort_by_key(|(verdict, _)| std::cmp::Reverse(*verdict));
        let fault = all.first().filter(|(verdict, _)| *verdict > Verdict::Warning);
        let said = |wanted: &'static [Verdict]| {
            let found = all.iter().filter(move |(_, finding)| wanted.contains(&finding.verdict));
            found.map(|(_, finding)| finding.message.clone())
        };
        let mut condition = Condition {
            fault: fault.map(|(_, worst)| worst.message.clone()),
            cut_off: said(&[Verdict::CutOff, Verdict::Standalone]).next(),
            troubles: Vec::new(),
            advice: said(&[Verdict::Advice]).collect(),
        };
        for (verdict, Finding { check, message, .. }) in all {
            let severity = match verdict {
                Verdict::Advice | Verdict::Standalone | Verdict::CutOff | Verdict::Fault | Verdict::Unsettled => {
                    continue;
                }
                Verdict::Warning | Verdict::Unfit => Severity::Warning,
                Verdict::Fatal => Severity::Fatal,
            };
            let troubles = &mut condition.troubles;
            if troubles.len() < MAX_TROUBLES && troubles.iter().all(|known| known.check != *check) {
                troubles.push(Trouble { severity: severity.into(), check: check.clone(), message: message.clone() });
            }
        }
        condition
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unsettled_check_asks_for_a_repair_only_if_it_fails_without_a_break() {
        let mut board = Board::default();
        let troubles = |board: &Board, now| board.condition(now, 100).troubles.len();
        board.post(Source::Gpus, [Verdict::Unsettled.of("fabric", "a")], 0);
        board.post(Source::Gpus, [], 50);
        board.post(Source::Gpus, [Verdict::Unsettled.of("fabric", "b")], 60);
        board.post(Source::Gpus, [Verdict::Unsettled.of("fabric", "c")], 150);
        assert_eq!((troubles(&board, 159), troubles(&board, 160)), (0, 1));
        assert_eq!(board.condition(159, 100).fault.as_deref(), Some("c"));
    }

    #[test]
    fn a_port_that_is_not_active_excuses_a_gang_and_no_job_of_one_node() {
        let signs = |finding| {
            let mut board = Board::default();
            board.post(Source::Gpus, [finding], 5);
            [true, false].map(|spans_nodes| board.sign(0, 9, spans_nodes))
        };
        assert_eq!(signs(Verdict::CutOff.of("rdma", "down")), [Some("down".into()), None]);
        assert_eq!(signs(Verdict::Standalone.of("rdma", "init")), [Some("init".into()), None]);
        assert_eq!(signs(Verdict::Standalone.of(NVLINK_DOMAIN, "none")), [None, None]);
    }

    #[test]
    fn the_worst_troubles_are_kept_and_a_warning_alone_is_no_fault() {
        let mut board = Board::default();
        board.post(Source::Latches, (0..20).map(|n| Verdict::Warning.of(format!("xid {n}"), "mild")), 0);
        assert_eq!(board.condition(0, 100).fault, None);
        board.post(Source::Check(0), [Verdict::Fatal.of("xid 3", "bad\x1b")], 0);
        let Condition { fault, troubles, .. } = board.condition(0, 100);
        assert_eq!((fault.as_deref(), troubles.len()), (Some("bad\\u{1b}"), MAX_TROUBLES));
        let third: Vec<_> = troubles.iter().filter(|trouble| trouble.check == "xid 3").map(Trouble::severity).collect();
        assert_eq!(third, [Severity::Fatal]);
    }
}
