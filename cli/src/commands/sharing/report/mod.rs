//! `report`: usage, waits and occupancy of a live cluster.

pub mod period;
mod usage;

use clap::{Args, ValueEnum};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use rackem_accounting::usage::Measured;
use rackem_accounting::{ClassWaits, Goodput, Row, Summary, Waits};
use rackem_client::api::{GetReportRequest, ReportGoodput, ReportGrouping, ReportRow, ReportSummary, ReportWaits};
use rackem_state::Time;
use serde_json::json;

use self::period::Step;
use crate::Reading;
use crate::figures::{self, Kind, Sheet};
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;

#[derive(Clone, Copy, ValueEnum)]
enum By {
    #[value(alias = "team")]
    Account,
    User,
    Size,
    Hour,
    Day,
    Week,
    Month,
}

#[derive(Args)]
pub struct Report {
    /// How long ago, such as 7d, or a time such as 2030-01-31 or 2030-01-31T09:00Z; local if it has no offset
    /// [default: 7d before --until]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = period::end)]
    since: Option<jiff::Timestamp>,
    /// [default: now]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = period::end)]
    until: Option<jiff::Timestamp>,
    /// Only the jobs of this account and of those below it
    #[arg(long, value_name = "PATH")]
    account: Option<String>,
    /// What each row is for
    #[arg(long, default_value = "account", ignore_case = true)]
    by: By,
    /// Name a job as idle only if its GPUs were so for this long [default: 10m]
    #[arg(long, value_name = "DURATION", conflicts_with = "csv")]
    idle_for: Option<rackem_text::Span>,
    /// Print the rows as CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    reading: Reading,
}

fn wire(at: Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds: at.as_second(), nanos: at.subsec_nanosecond() }
}

impl Report {
    pub async fn run(self) -> Outcome {
        let (now, zone) = (Timestamp::now(), TimeZone::system());
        let (since, until) = period::resolve(self.since, self.until, now).map_err(Exit::bad_input)?;
        let (by, kind, step) = match self.by {
            By::Account => (ReportGrouping::Account, Kind::Account, None),
            By::User => (ReportGrouping::User, Kind::User, None),
            By::Size => (ReportGrouping::Size, Kind::Size, None),
            By::Hour => (ReportGrouping::Time, Kind::Time, Some(Step::Hour)),
            By::Day => (ReportGrouping::Time, Kind::Time, Some(Step::Day)),
            By::Week => (ReportGrouping::Time, Kind::Time, Some(Step::Week)),
            By::Month => (ReportGrouping::Time, Kind::Time, Some(Step::Month)),
        };
        let cuts = step.map(|step| period::cuts(since, until, step, &zone)).transpose().map_err(Exit::bad_input)?;
        let request = GetReportRequest {
            since: Some(wire(since)),
            // The cluster's clock says when now is.
            until: (until < now).then(|| wire(until)),
            account: self.account.as_deref().unwrap_or_default().trim_matches('/').into(),
            by: by.into(),
            cuts: cuts.unwrap_or_default(),
            idle_for: self.idle_for.and_then(|span| std::time::Duration::from(span).try_into().ok()),
        };
        let report = show::fresh(self.reading.reach.client()?.report(request).await?);
        report.warnings.into_iter().for_each(show::warn);

        let local = |at| show::moment(at).unwrap_or_default().to_zoned_datetime(zone.clone());
        let label = |at| match (self.reading.json, self.csv) {
            (true, _) => show::time(at).unwrap_or_default(),
            (_, true) => local(at).strftime("%FT%T%:z").to_string(),
            _ => local(at).strftime("%F %R").to_string(),
        };
        let name = |of: &ReportRow| if step.is_some() { label(of.since) } else { of.name.clone() };
        let rows: Vec<Row> = report.rows.into_iter().map(|of| Row { name: name(&of), ..row(of) }).collect();
        let (summary, sheet) = (summary(report.summary.unwrap_or_default()), Sheet::new(kind, &rows).with_measured());
        if self.csv {
            return Ok(sheet.print_csv()?);
        } else if self.reading.json {
            return Ok(show::json(&json!({
                "since": show::time(report.since), "until": show::time(report.until), "account": self.account,
                "summary": summary, "rows": sheet.to_json(),
                "usage": report.usage.as_ref().map(usage::to_json),
            }))?);
        }
        let period =
            format!("{} to {}", local(report.since).strftime("%F %T"), local(report.until).strftime("%F %T %Z"));
        let heading = [("Period", period)].into_iter().chain(self.account.map(|account| ("Account", account)));
        figures::print(heading, &summary, &sheet)?;
        Ok(report.usage.iter().try_for_each(usage::print)?)
    }
}

fn waits(of: Option<ReportWaits>) -> Waits {
    let ReportWaits { jobs, p50_s, p90_s, p99_s, max_s } = of.unwrap_or_default();
    Waits { jobs, p50_s, p90_s, p99_s, max_s }
}

fn goodput(of: ReportGoodput) -> Goodput {
    Goodput {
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

fn summary(of: ReportSummary) -> Summary {
    Summary {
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
        waits: ClassWaits {
            all: waits(of.all_waits),
            debug: waits(of.debug_waits),
            gang: waits(of.gang_waits),
            giant: waits(of.giant_waits),
        },
        // A cluster knows these only of the jobs that tell of their progress, which `goodput` covers.
        lost_pct: None,
        lost_restart_pct: None,
        lost_work_pct: None,
    }
}

fn row(of: ReportRow) -> Row {
    Row {
        since: Time(show::moment(of.since).map_or(0, |at| at.as_millisecond() as u64)),
        waits: waits(of.waits),
        name: of.name,
        charged_gpu_hours: of.charged_gpu_hours,
        free_gpu_hours: of.free_gpu_hours,
        occupancy_pct: of.occupancy_pct,
        occupancy_allocated_pct: of.occupancy_allocated_pct,
        occupancy_gangs_pct: of.occupancy_gangs_pct,
        preemptions: of.preemptions,
        goodput: of.goodput.map(goodput),
        usage: Measured {
            cpu_hours: of.cpu_hours,
            gpu_busy_pct: of.gpu_busy_pct,
            idle_gpu_hours: of.idle_gpu_hours,
            energy_kwh: of.energy_kwh,
        },
        budget_gpu_hours: of.budget_gpu_hours,
        owed_gpu_hours: of.owed_gpu_hours,
        delivered_gpu_hours: of.delivered_gpu_hours,
        idle_trays: of.idle_trays,
        stranded_trays: of.stranded_trays,
        repairs: of.repairs,
        repairs_needing_person: of.repairs_needing_person,
    }
}
