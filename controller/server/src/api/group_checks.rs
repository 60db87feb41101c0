//! Asking for group checks, and reading what they have found.

use rackem_proto::api as pb;
use rackem_state::command::{Action, CheckNodes};
use rackem_state::{Figure, Finding, Investigation, InvestigationId, Node, NodeName, State, TestResult, limits};
use rackem_text::excerpt;
use rackem_topology::hostlist;
use tonic::Status;

use super::Context;
use super::nodes::check_known;
use crate::controller::Reading;

const FAILED_TESTS: usize = 1_000;

pub async fn begin(context: Context, request: pb::CheckNodesRequest) -> Result<pb::CheckNodesResponse, Status> {
    context.require_operator()?;
    let nodes =
        crate::views::topology::hosts(&context.controller.state(), &request.nodes).map_err(Status::invalid_argument)?;
    if nodes.is_empty() {
        return Err(Status::invalid_argument("the hostlist names no node"));
    }
    let key = context.key(&request.request_id, "CheckNodes", &request)?;
    let decide = |state: &State| check_known(state, &nodes).map(|()| Action::CheckNodes(CheckNodes { nodes }));
    let reply = context.controller.call(context.caller.clone(), key, decide).await?;
    Ok(pb::CheckNodesResponse { id: reply.investigation.map_or(0, |id| id.0) })
}

pub async fn get(context: Context, request: pb::GetNodeCheckRequest) -> Result<pb::GetNodeCheckResponse, Status> {
    context.require_operator()?;
    let Reading { state, stale } = context.read().await?;
    let own = match state.investigation(InvestigationId(request.id)) {
        Some(own) => own,
        None if stale => return Err(Status::unavailable("the controllers have no quorum")),
        None => return Err(Status::not_found(format!("there is no check {}, or it ended too long ago", request.id))),
    };
    let progress = pb::GetNodeCheckResponse { rounds: own.rounds() as u32, stale, ..Default::default() };
    if own.ended_at.is_none() {
        return Ok(progress);
    }
    let Finding { mut bad, suspect_blocks, mut untested } = own.finding();
    // One that is away for its repair cannot be tested, and is still known to be bad.
    let stands_convicted = |node: &Node| node.record.clearance.is_barred() || node.conviction().is_some();
    bad.extend(untested.extract_if(.., |name| state.node(name).is_some_and(|node| stands_convicted(node))));
    bad.sort_unstable();
    Ok(pb::GetNodeCheckResponse {
        done: true,
        bad: bad.iter().map(NodeName::to_string).collect(),
        suspect_blocks: suspect_blocks.iter().map(ToString::to_string).collect(),
        untested: untested.iter().map(NodeName::to_string).collect(),
        failed_tests: failed_tests(own),
        never_passed: never_passed(own),
        ..progress
    })
}

fn never_passed(own: &Investigation) -> Vec<String> {
    let searches = own.searches.iter().filter(|search| {
        let mut tests = search.rounds.iter().flat_map(|round| &round.tests).peekable();
        tests.peek().is_some() && tests.all(|test| test.result != Some(TestResult::Passed))
    });
    searches.map(|search| search.check.clone()).collect()
}

fn failed_tests(own: &Investigation) -> Vec<pb::FailedTest> {
    let mut failed = Vec::new();
    for search in &own.searches {
        let tests = (1..).zip(&search.rounds).flat_map(|(round, all)| all.tests.iter().map(move |test| (round, test)));
        for (round, test) in tests {
            let result = match test.result {
                Some(TestResult::Passed) => continue,
                Some(TestResult::Failed) => "failed",
                Some(TestResult::Slow) => "slow",
                Some(TestResult::Untested) | None => "untested",
            };
            failed.push(pb::FailedTest {
                check: search.check.clone(),
                round,
                nodes: excerpt(&hostlist::compress(&test.trays), limits::TEXT_BYTES),
                result: result.into(),
                figure: test.figure.map(Figure::value),
                note: test.note.clone(),
            });
            if failed.len() == FAILED_TESTS {
                return failed;
            }
        }
    }
    failed
}
