//! The stored form of group checks, their investigations and their commands.

use anyhow::Context;
use rackem_proto::store as pb;
use rackem_state::command::*;
use rackem_state::*;

use super::{Wire, enums, messages, oneof, wire};

wire!(InvestigationId as u64, |this| this.0, |stored| InvestigationId(stored));
wire!(Figure as f64, |this| this.value(), |stored| Figure::new(stored).context("a figure is not finite")?);

enums! {
    Clearance { Clear, Due, Convicted, Probation }
    TrayResult { Passed, Bad, SuspectBlock, Untested }
    Trigger { Request, Arrival, Idle, BeforeStart, Crash, Record }
    TestResult { Passed, Failed, Slow, Untested }
}

messages! {
    GroupCheck { name, run, timeout, user, tasks_per_node, floor, share_of_median, interval }
    CrashMark { at, job, user, in_row }
    GroupTest { trays, spans_blocks, gang, result, figure, note }
    Round { tests, is_scored }
    Finding { bad, suspect_blocks, untested }
    Search { check, suspects, rounds, finding }
    Investigation { id, trigger, job, user, trays, kept, searches, steps, opened_at, ended_at }
    FigureBaseline { check, trays, spans_blocks, figures }
    CheckNodes { nodes }
    Investigate { trigger, trays, job }
    BeginSearch { check, suspects }
    TrayGroup { trays }
    StartRound { groups }
    ScoreRound { slow }
    Conviction { node, message, at_once }
    Conclude { convictions, is_abandoned }
    Pursue { investigation, steps, step }
    EndTest { gang, result, figure, note }
}

messages! {
    defaulted:
    TrayRecord { clearance, kept_for, tested_at, last_result, passed_at, passes, convictions, crashes }
}

oneof!(InquiryStep in inquiry_step { Begin, Start, Score, Find, Conclude });
