//! Usage, waits and occupancy over a period.

mod record;
mod sizes;
mod trays;
mod usage;

use rackem_accounting::{Goodput, Grouping, Query, Row, Summary, Waits};
use rackem_proto::api as pb;
use rackem_state::{Span, State, Time, is_within_account, limits};
use rackem_text::excerpt;
use tokio::sync::Semaphore;
use tonic::Status;

use super::{Context, views};
use crate::controller::{Controller, Reading};

const DEFAULT_PERIOD: Span = Span::days(7);
/// So many fit the 16 KiB of a read that a follower passes on.
const MAX_CUTS: usize = 2_400;
/// With the longest names, under the 4 MiB that gRPC clients take by default.
const MAX_ROWS: usize = 5_000;
/// Each takes a core, and memory for its period's jobs.
static IN_PROGRESS: Semaphore = Semaphore::const_new(2);

pub async fn get(context: Context, request: pb::GetReportRequest) -> Result<pb::GetReportResponse, Status> {
    let permit = IN_PROGRESS.acquire().await.map_err(|error| Status::internal(error.to_string()))?;
    let Reading { state, stale } = context.read().await?;
    let work = move || {
        let _permit = permit;
        report(&context.controller, &state, &request).map(|report| pb::GetReportResponse { stale, ..report })
    };
    tokio::task::spawn_blocking(work).await.map_err(|error| Status::internal(error.to_string()))?
}

fn time(at: prost_types::Timestamp) -> Time {
    Time((at.seconds.max(0) as u64).saturating_mul(1_000)) + Span(at.nanos.max(0) as u64 / 1_000_000)
}

fn before(time: Time, span: Span) -> Time {
    Time(time.0.saturating_sub(span.0))
}

fn grouping(request: &pb::GetReportRequest) -> Result<Grouping, Status> {
    let by =
        pb::ReportGrouping::try_from(request.by).map_err(|_| Status::invalid_argument("the grouping is unknown"))?;
    if request.cuts.len() > if by == pb::ReportGrouping::Time { MAX_CUTS } else { 0 } {
        return Err(Status::invalid_argument(format!("only a report by time has cuts, and at most {MAX_CUTS}")));
    }
    Ok(match by {
        pb::ReportGrouping::Unspecified | pb::ReportGrouping::Account => Grouping::Account,
        pb::ReportGrouping::User => Grouping::User,
        pb::ReportGrouping::Size => Grouping::Size,
        pb::ReportGrouping::Time => {
            Grouping::Time(request.cuts.iter().map(|cut| Time(cut.saturating_mul(1_000))).collect())
        }
    })
}

/// The earliest time, from `asked` on, of which the cluster remembers every job and outage.
fn remembered(state: &State, now: Time, asked: Time, warnings: &mut Vec<String>) -> Time {
    let history = state.policy().history;
    let removed = state.removed_nodes().iter().map(|node| node.joined_at);
    let first_joined = state.nodes().map(|node| node.joined_at).chain(removed).min().unwrap_or(now);
    let mut since = asked.max(first_joined);
    if since < before(now, history) {
        warnings.push(format!("the cluster keeps {history} of history, so the report begins that long ago"));
        since = before(now, history);
    }
    let oldest = state.outages().next().filter(|_| state.outages().count() >= limits::OUTAGES);
    if let Some(oldest) = oldest.filter(|oldest| since < oldest.until) {
        warnings.push(format!("the cluster keeps {} outages, so the report begins with the oldest", limits::OUTAGES));
        since = oldest.until;
    }
    since
}

fn report(
    controller: &Controller,
    state: &State,
    request: &pb::GetReportRequest,
) -> Result<pb::GetReportResponse, Status> {
    let (now, grouping, mut warnings) = (controller.now().max(state.now()), grouping(request)?, Vec::new());
    let until = request.until.map_or(now, time).min(now);
    let asked = request.since.map_or(before(until, DEFAULT_PERIOD), time);
    if asked > until {
        return Err(Status::invalid_argument("the period begins after it ends, or in the future"));
    }
    let since = remembered(state, now, asked, &mut warnings);
    if since > until {
        warnings.push("the cluster has no record of that period".into());
    }
    let mut usage = usage::Usage::new(controller, state, request, since..until, grouping.clone(), now)?;
    let record = record::of(state, &controller.rows, since, until, now, |job| usage.count(job))?;

    let account = Some(request.account.as_str()).filter(|account| !account.is_empty());
    let mut accounts = record.jobs.iter().map(|job| &job.account).chain(record.teams.iter().map(|team| &team.account));
    if let Some(tree) = account.filter(|tree| !accounts.any(|account| is_within_account(account, tree))) {
        warnings.push(format!("no budget, and no job of the period, has the account {}", excerpt(tree, 100)));
    }
    let query = Query::new(&record, since, until).within(account);
    let mut rows = query.rows(&grouping);
    for row in &mut rows {
        row.usage = usage.by_row.of(row);
    }
    if rows.len() > MAX_ROWS {
        warnings.push(format!("of {} rows, only the {MAX_ROWS} that held the most GPU time are given", rows.len()));
        let held = |row: &Row| row.charged_gpu_hours + row.free_gpu_hours;
        rows.sort_by(|a, b| held(b).total_cmp(&held(a)));
        rows.truncate(MAX_ROWS);
    }
    Ok(pb::GetReportResponse {
        since: Some(views::timestamp(query.since())),
        until: Some(views::timestamp(query.until())),
        summary: Some(summary(query.summary())),
        rows: rows.into_iter().map(row).collect(),
        usage: Some(usage.report()),
        warnings,
        stale: false,
    })
}

fn waits(Waits { jobs, p50_s, p90_s, p99_s, max_s }: Waits) -> Option<pb::ReportWaits> {
    Some(pb::ReportWaits { jobs, p50_s, p90_s, p99_s, max_s })
}

fn goodput(of: Goodput) -> pb::ReportGoodput {
    pb::ReportGoodput {
        ratio: of.ratio,
        covered_pct: of.covered_pct,
        queued_gpu_hours: of.queued_gpu_hours,
        starting_gpu_hours: of.starting_gpu_hours,
        productive_gpu_hours: of.productive_gpu_hours,
        redone_gpu_hours: of.redone_gpu_hours,
        recovering_gpu_hours: of.recovering_gpu_hours,
        lost_to_faults_gpu_hours: of.lost_to_faults_gpu_hours,
        lost_to_preemptions_gpu_hours: of.lost_to_preemptions_gpu_hours,
        lost_to_failures_gpu_hours: of.lost_to_failures_gpu_hours,
        lost_to_other_gpu_hours: of.lost_to_other_gpu_hours,
    }
}

fn summary(of: Summary) -> pb::ReportSummary {
    pb::ReportSummary {
        capacity_gpu_hours: of.capacity_gpu_hours,
        charged_gpu_hours: of.charged_gpu_hours,
        free_gpu_hours: of.free_gpu_hours,
        occupancy_pct: of.occupancy_pct,
        occupancy_allocated_pct: of.occupancy_allocated_pct,
        occupancy_gangs_pct: of.occupancy_gangs_pct,
        owed_pct: of.owed_pct,
        owed_worst_pct: of.owed_worst_pct,
        owed_worst_team: of.owed_worst_team,
        preemptions: of.preemptions,
        goodput: of.goodput.map(goodput),
        lost_grace_pct: of.lost_grace_pct,
        promises: of.promises,
        promises_missed: of.promises_missed,
        promises_missed_no_fault: of.promises_missed_no_fault,
        blocks_ratio: of.blocks_ratio,
        idle_trays: of.idle_trays,
        stranded_trays: of.stranded_trays,
        repairs: of.repairs,
        repairs_needing_person: of.repairs_needing_person,
        all_waits: waits(of.waits.all),
        debug_waits: waits(of.waits.debug),
        gang_waits: waits(of.waits.gang),
        giant_waits: waits(of.waits.giant),
    }
}

fn row(of: Row) -> pb::ReportRow {
    pb::ReportRow {
        since: Some(views::timestamp(of.since)),
        waits: waits(of.waits),
        name: of.name,
        charged_gpu_hours: of.charged_gpu_hours,
        free_gpu_hours: of.free_gpu_hours,
        occupancy_pct: of.occupancy_pct,
        occupancy_allocated_pct: of.occupancy_allocated_pct,
        occupancy_gangs_pct: of.occupancy_gangs_pct,
        preemptions: of.preemptions,
        goodput: of.goodput.map(goodput),
        cpu_hours: of.usage.cpu_hours,
        gpu_busy_pct: of.usage.gpu_busy_pct,
        idle_gpu_hours: of.usage.idle_gpu_hours,
        energy_kwh: of.usage.energy_kwh,
        budget_gpu_hours: of.budget_gpu_hours,
        owed_gpu_hours: of.owed_gpu_hours,
        delivered_gpu_hours: of.delivered_gpu_hours,
        idle_trays: of.idle_trays,
        stranded_trays: of.stranded_trays,
        repairs: of.repairs,
        repairs_needing_person: of.repairs_needing_person,
    }
}
