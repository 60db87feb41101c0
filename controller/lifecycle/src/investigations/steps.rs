//! The next step of one investigation.

use std::collections::BTreeMap;

use rackem_state::command::{BeginSearch, Conclude, InquiryStep, ScoreRound, StartRound, TrayGroup};
use rackem_state::{
    Finding, GroupCheck, GroupTest, Hold, Investigation, Node, NodeName, Search, Span, TestResult, Trigger,
};

use super::{Scene, controls, figures};
use crate::blame::{self, search};

/// How long it waits for a tray that something is leaving.
const LEAVING_PATIENCE: Span = Span::minutes(10);

pub(super) fn next(scene: Scene, own: &Investigation) -> Option<InquiryStep> {
    if is_in_the_way(scene, own) || has_lost_its_job(scene, own) {
        return Some(conclude(scene, own, true));
    }
    if own.running_tests().next().is_some() || awaits_trays(scene, own) {
        return None;
    }
    match own.searches.last().filter(|search| search.finding.is_none()) {
        Some(search) => Some(go_on(scene, own, search)),
        None => Some(begin_search(scene, own).unwrap_or_else(|| conclude(scene, own, false))),
    }
}

/// What its finished searches have found stands, even if a later one is cut short.
fn conclude(scene: Scene, own: &Investigation, is_abandoned: bool) -> InquiryStep {
    InquiryStep::Conclude(Conclude { convictions: blame::convictions(scene.state, own, scene.now), is_abandoned })
}

fn nodes<'a>(scene: Scene<'a>, names: &'a [NodeName]) -> impl Iterator<Item = &'a Node> {
    names.iter().filter_map(move |name| scene.state.node(name)).map(|node| &**node)
}

fn has_lost_its_job(scene: Scene, own: &Investigation) -> bool {
    let job = own.job.and_then(|id| scene.state.job(id));
    own.trigger == Trigger::BeforeStart && job.is_none_or(|job| job.investigation != Some(own.id))
}

/// Whether it runs in a gap that has ended. The scheduler itself stops a test whose tray a waiting job needs.
fn is_in_the_way(scene: Scene, own: &Investigation) -> bool {
    let needs_spare = |hold: &Hold| {
        let attempt = scene.state.holder(hold).filter(|_| hold.spare).and_then(|job| job.attempt());
        attempt.is_some_and(|attempt| attempt.slices.list.iter().any(|slice| !slice.state.is_active()))
    };
    let is_wanted = |node: &Node| !node.takes_work() || node.holds.iter().any(needs_spare);
    own.trigger == Trigger::Idle && own.running_tests().flat_map(|test| nodes(scene, &test.trays)).any(is_wanted)
}

fn awaits_trays(scene: Scene, own: &Investigation) -> bool {
    let is_leaving = |hold: &Hold| match scene.state.holder(hold).map(|job| job.stop_of(hold)) {
        Some(Some(stopped)) => scene.now.since(stopped.at) < LEAVING_PATIENCE,
        Some(None) => hold.attempt.job.is_test(),
        None => false,
    };
    let is_emptying = |node: &Node| node.is_testable() && node.working_holds().any(is_leaving);
    // It waits only for one that waits for nothing itself, or is older. So no two wait for each other.
    let is_promised = |node: &Node| {
        let keeper = node.record.kept_for.and_then(|id| scene.state.investigation(id));
        keeper.is_some_and(|other| !other.searches.is_empty() || other.id < own.id)
    };
    let mut asked = nodes(scene, &own.trays);
    match own.trigger {
        // It keeps no tray, so one that it has borrowed is on offer again only once its test has left.
        Trigger::Idle => {
            let round = own.searches.last().and_then(|search| search.rounds.last());
            let used = round.into_iter().flat_map(|round| &round.tests).flat_map(|test| nodes(scene, &test.trays));
            asked.chain(used).any(is_emptying)
        }
        _ if nodes(scene, &own.kept).any(is_emptying) => true,
        _ if own.searches.is_empty() => asked.any(is_promised),
        // Its job must not start beside another investigation's test.
        Trigger::BeforeStart => {
            asked.any(|node| node.working_holds().any(|hold| hold.attempt.job.is_test() && is_leaving(hold)))
        }
        _ => false,
    }
}

/// Whether the investigation could start a test there now.
fn can_use(scene: Scene, own: &Investigation, node: &Node) -> bool {
    if own.trigger == Trigger::Idle {
        return scene.is_at_rest(node);
    }
    node.record.kept_for.is_none_or(|keeper| keeper == own.id)
        && node.working_holds().next().is_none()
        && scene.state.is_open_to_tests(node, own.job)
}

/// With the next check that has not run, on the trays that no earlier one has found bad.
fn begin_search(scene: Scene, own: &Investigation) -> Option<InquiryStep> {
    let is_due = |check: &&GroupCheck| {
        let has_run = own.searches.iter().any(|search| search.check == check.name);
        !has_run && (own.trigger != Trigger::Idle || check.interval > Span::ZERO)
    };
    let check = scene.state.config().group_checks.iter().find(is_due)?;
    let (left, bad) = match own.searches.last() {
        Some(last) => (&last.suspects, last.finding.as_ref().map_or(&[][..], |finding| &finding.bad)),
        None => (&own.trays, &[][..]),
    };
    let suspects =
        nodes(scene, left).filter(|node| bad.binary_search(&node.name).is_err() && can_use(scene, own, node));
    let suspects = Vec::from_iter(suspects.map(|node| node.name.clone()));
    // A later check with no trays is still begun, so that none counts as having passed it.
    (!suspects.is_empty() || !own.searches.is_empty())
        .then(|| InquiryStep::Begin(BeginSearch { check: check.name.clone(), suspects }))
}

fn as_evidence(test: &GroupTest) -> search::Test<NodeName> {
    let outcome = match test.result {
        Some(TestResult::Passed) => search::Outcome::Pass,
        Some(TestResult::Failed | TestResult::Slow) => search::Outcome::Fail,
        Some(TestResult::Untested) | None => search::Outcome::Untested,
    };
    search::Test { trays: test.trays.clone(), outcome }
}

/// For a search whose last round has ended.
fn go_on(scene: Scene, own: &Investigation, current: &Search) -> InquiryStep {
    let Some(check) = scene.state.config().group_check(&current.check) else {
        return InquiryStep::Find(Finding { untested: current.suspects.clone(), ..Finding::default() });
    };
    let unscored = current.rounds.last().filter(|round| !round.is_scored);
    if let Some(round) = unscored.filter(|round| round.tests.iter().any(|test| test.figure.is_some())) {
        return InquiryStep::Score(ScoreRound { slow: figures::slow_tests(scene.state, check, round) });
    }
    let with_block = |node: &Node| (node.name.clone(), node.block.clone());
    let suspects = BTreeMap::from_iter(nodes(scene, &current.suspects).map(with_block));
    let partners = BTreeMap::from_iter(partners(scene, own, current).map(with_block));
    let rounds = Vec::from_iter(current.rounds.iter().map(|round| Vec::from_iter(round.tests.iter().map(as_evidence))));
    let is_usable = |name: &NodeName| scene.state.node(name).is_some_and(|node| can_use(scene, own, node));
    let spans_blocks = |trays: &[NodeName]| {
        let mut blocks = nodes(scene, trays).map(|node| &node.block);
        blocks.next().is_some_and(|first| blocks.any(|block| block != first))
    };
    let control_beside = |groups: &[Vec<NodeName>]| controls::choose(&rounds, groups, is_usable, spans_blocks);
    let has_rounds_left = rounds.len() < search::MAX_ROUNDS;
    if has_rounds_left
        && controls::is_due(&rounds)
        && let Some(trays) = control_beside(&[])
    {
        return InquiryStep::Start(StartRound { groups: vec![TrayGroup { trays }] });
    }
    let evidence = controls::discount(&rounds);
    let mut groups = match search::next(&suspects, &partners, &evidence) {
        search::Next::Test(groups) => groups,
        search::Next::Done(search::Finding { bad, suspect_blocks, mut untested, .. }) => {
            let unconfirmed = controls::unconfirmed(&evidence, &bad);
            let mut retests = controls::retests(&evidence, &unconfirmed, is_usable);
            let unmatched = |tray: &NodeName| figures::unmatched(check, current, tray);
            if let Some(slow) = bad.iter().find_map(unmatched).filter(|_| retests.is_empty()) {
                let is_good = |tray: &NodeName| bad.binary_search(tray).is_err() && is_usable(tray);
                let good = suspects.into_iter().chain(partners).filter(|(tray, _)| is_good(tray)).collect();
                retests.extend(figures::like_group(slow, current, &good));
            }
            if retests.is_empty() || !has_rounds_left {
                let is_in_doubt =
                    |tray: &NodeName| unconfirmed.binary_search(tray).is_ok() || unmatched(tray).is_some();
                let (in_doubt, bad): (Vec<_>, Vec<_>) = bad.into_iter().partition(is_in_doubt);
                untested.extend(in_doubt);
                untested.sort_unstable();
                return InquiryStep::Find(Finding { bad, suspect_blocks, untested });
            }
            retests
        }
    };
    if own.trigger == Trigger::Idle && !groups.iter().flatten().all(is_usable) {
        return conclude(scene, own, true);
    }
    groups.extend(control_beside(&groups));
    InquiryStep::Start(StartRound { groups: groups.into_iter().map(|trays| TrayGroup { trays }).collect() })
}

/// The trays that it may borrow: idle ones with GPUs like the suspects', and those that it has borrowed before.
fn partners<'a>(scene: Scene<'a>, own: &'a Investigation, search: &'a Search) -> impl Iterator<Item = &'a Node> {
    let gpus = |node: &'a Node| (node.inventory.gpus.len(), &node.inventory.gpu_type);
    let wanted = nodes(scene, &search.suspects).next().map(gpus);
    // A test in an idle gap gives way, and so delays nobody.
    let delays_a_job = move |node: &Node| {
        own.trigger != Trigger::Idle && scene.forecast.is_some_and(|forecast| forecast.is_reserved_soon(&node.name))
    };
    let is_free = move |node: &Node| match node.record.kept_for {
        Some(_) => can_use(scene, own, node),
        None => scene.is_idle(node) && !delays_a_job(node),
    };
    let is_trusted = move |node: &Node| node.troubles.is_empty() && own.trays.binary_search(&node.name).is_err();
    let all = scene.state.nodes().map(|node| &**node);
    all.filter(move |node| Some(gpus(node)) == wanted && is_trusted(node) && is_free(node))
}
