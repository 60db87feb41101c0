//! `sacct`.

use rackem_client::Client;

use super::jobs::{Entry, Folder};
use super::json::{self, Document};
use super::options::Options;
use super::selection::Selection;
use super::steps::{self, Named, Step};
use super::table::{Field, Fields, Table};
use super::times::{clock, date};
use super::{usage, values};
use rackem_console::exit::Outcome;
use rackem_console::show;

const USUAL: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const BRIEF: &str = "JobID,State,ExitCode";
const LONG: &str = "JobID,JobIDRaw,JobName,Partition,NNodes,AllocCPUS,Elapsed,State,ExitCode,ReqMem,ReqTRES,AllocTRES,\
    MaxRSS,AveRSS,AveCPU,ConsumedEnergy,TRESUsageInAve,TRESUsageInMax,TRESUsageInTot";

fn allocated(row: &Entry, amount: u64) -> u64 {
    if row.nodes.is_empty() { 0 } else { amount }
}

static FIELDS: Fields<Entry> = Fields { filled: FILLED, blank: BLANK };

static FILLED: &[Field<Entry>] = &[
    Field("Account", 10, |row| row.spec.account.clone()),
    Field("AllocCPUS", 10, |row| allocated(row, row.cpus()).to_string()),
    Field("AllocNodes", 10, |row| allocated(row, row.spec.nodes().into()).to_string()),
    Field("AllocTRES", 10, Entry::allocated_tres),
    Field("Cluster", 10, |_| rackem_client::slurm::CLUSTER_NAME.into()),
    Field("Comment", 14, |row| row.spec.comment.clone()),
    Field("Constraints", 10, |row| row.spec.constraint.clone()),
    Field("CPUTime", 10, |row| clock(Some(row.elapsed().saturating_mul(row.cpus() as i64)))),
    Field("CPUTimeRAW", 10, |row| row.elapsed().saturating_mul(row.cpus() as i64).to_string()),
    Field("DerivedExitCode", 15, |row| row.derived_exit_code().to_string()),
    Field("Elapsed", 10, |row| clock(Some(row.elapsed()))),
    Field("ElapsedRaw", 10, |row| row.elapsed().to_string()),
    Field("Eligible", 19, |row| date(row.eligible(), "Unknown")),
    Field("End", 19, |row| date(row.end, "Unknown")),
    Field("ExitCode", 8, |row| row.exit_code().to_string()),
    Field("FailedNode", 10, |row| {
        let attempt = row.job.attempts.iter().rfind(|attempt| attempt.ended_at.map(|time| time.seconds) == row.end);
        attempt.and_then(|attempt| Some(attempt.first_failure.as_ref()?.node.clone())).unwrap_or_default()
    }),
    Field("JobID", -12, Entry::id),
    Field("JobIDRaw", -12, |row| row.job.id.to_string()),
    Field("JobName", 10, |row| row.spec.name.clone()),
    Field("NCPUS", 10, |row| row.cpus().to_string()),
    Field("NNodes", 8, |row| row.spec.nodes().to_string()),
    Field("NodeList", 15, Entry::node_list),
    Field("Partition", 10, |row| row.partition().into()),
    Field("Planned", 10, |row| {
        clock(row.submitted().map(|submitted| row.start.or(row.end).unwrap_or_else(super::times::now) - submitted))
    }),
    Field("Priority", 10, |row| row.spec.priority.to_string()),
    Field("Reason", 22, |row| row.reason().into()),
    Field("ReqCPUS", 8, |row| row.cpus().to_string()),
    Field("ReqMem", 10, Entry::memory),
    Field("ReqNodes", 8, |row| row.spec.nodes().to_string()),
    Field("ReqTRES", 10, Entry::tres),
    Field("Reservation", 20, |row| row.spec.reservation.clone()),
    Field("Restarts", 8, |row| row.job.restarts.to_string()),
    Field("SegmentSize", 11, |row| row.spec.segment().to_string()),
    Field("Start", 19, |row| date(row.start, if row.end.is_some() { "None" } else { "Unknown" })),
    Field("State", 10, |row| row.state.into()),
    Field("StdErr", 20, |row| row.file(true)),
    Field("StdOut", 20, |row| row.file(false)),
    Field("Submit", 19, |row| date(row.submitted(), "Unknown")),
    Field("Timelimit", 10, |row| clock(row.limit())),
    Field("TimelimitRaw", 12, |row| row.limit().map_or(clock(None), |seconds| ((seconds + 59) / 60).to_string())),
    Field("User", 9, |row| row.job.user.clone()),
    Field("WorkDir", 20, |row| row.spec.working_dir.clone()),
    Field("ConsumedEnergy", 14, |row| usage::of_any("ConsumedEnergy", row.usage())),
    Field("ConsumedEnergyRaw", 17, |row| usage::of_any("ConsumedEnergyRaw", row.usage())),
    Field("MaxRSS", 10, |row| usage::of_any("MaxRSS", row.usage())),
    Field("SystemCPU", 10, |row| usage::of_any("SystemCPU", row.usage())),
    Field("TotalCPU", 10, |row| usage::of_any("TotalCPU", row.usage())),
    Field("TRESUsageInMax", 14, |row| usage::of_any("TRESUsageInMax", row.usage())),
    Field("TRESUsageInTot", 14, |row| usage::of_any("TRESUsageInTot", row.usage())),
    Field("UserCPU", 10, |row| usage::of_any("UserCPU", row.usage())),
];

/// What a job's row does not have. Most are a step's, and are blank there in Slurm too.
const BLANK: &str = "AveCPU AveDiskRead AveDiskWrite AveRSS AveVMSize Group MaxDiskRead MaxDiskWrite MaxRSSNode \
    MaxRSSTask MaxVMSize MinCPU NTasks QOS SubmitLine TRESUsageInAve WCKey";

fn of_step(field: &str, step: &Step) -> String {
    let cpu_seconds = step.elapsed().saturating_mul(step.cpus.into());
    match field {
        "Account" => step.account.clone(),
        "AllocCPUS" | "NCPUS" | "ReqCPUS" => step.cpus.to_string(),
        "AllocNodes" | "NNodes" | "ReqNodes" => step.node_count().to_string(),
        "AllocTRES" => step.tres(),
        "Cluster" => rackem_client::slurm::CLUSTER_NAME.into(),
        "CPUTime" => clock(Some(cpu_seconds)),
        "CPUTimeRAW" => cpu_seconds.to_string(),
        "Elapsed" => clock(Some(step.elapsed())),
        "ElapsedRaw" => step.elapsed().to_string(),
        "Eligible" | "Start" | "Submit" => date(step.start, "Unknown"),
        "End" => date(step.end, "Unknown"),
        "ExitCode" => step.exit_code.to_string(),
        "JobID" => step.id(),
        "JobIDRaw" => format!("{}.{}", step.job_id, step.suffix),
        "JobName" => step.name.clone(),
        "NodeList" => step.nodes.clone(),
        "NTasks" => step.tasks.to_string(),
        "State" => step.state.into(),
        _ => usage::of_step(field, step.usage, step.tasks, step.gpus),
    }
}

pub async fn run(mut options: Options) -> Outcome {
    options.expect_no_words()?;
    if options.has("helpformat") {
        return Ok(show::line(FIELDS.names().join("\n"))?);
    }
    if !options.has("format fields brief long") {
        options.add_variables("SACCT_", "FORMAT")?;
    }
    let (named, has_steps) = (Named::read(&options.list("jobs"))?, !options.has("allocations"));
    let steps_of = |row: &Entry| {
        let mut steps = if has_steps { Step::all_of(row) } else { Vec::new() };
        steps.retain(|step| named.has(row, Some(step)));
        steps
    };
    if let Some(version) = options.text("json") {
        let mut document = Document::new("jobs");
        let record = |row: &Entry| json::accounted_job(row, &steps_of(row), !version.is_empty());
        each_page(&options, &named, |rows| Ok(document.print(rows.iter().map(record))?)).await?;
        return Ok(document.finish([])?);
    }
    let sets =
        [(options.has("brief"), BRIEF), (options.has("long"), LONG), (!options.has("format fields brief long"), USUAL)];
    let names =
        sets.into_iter().filter(|(is_asked, _)| *is_asked).flat_map(|(_, set)| set.split(',').map(String::from));
    let mut table = Table::new(&options, FIELDS.choose(names.chain(options.list("format fields")))?);
    let print = |rows: Vec<Entry>| {
        for row in &rows {
            if !has_steps || named.has(row, None) {
                table.add(row);
            }
            steps_of(row).iter().for_each(|step| table.add_cells(|column| of_step(column.name, step)));
        }
        table.print()
    };
    each_page(&options, &named, print).await?;
    options.warn_of_unused("here");
    Ok(())
}

async fn selection(options: &Options, client: &Client, has_ids: bool) -> Outcome<Selection> {
    let mut selection = Selection::read(options, client).await?;
    selection.with_steps = true;
    if options.has("allusers") {
        selection.users.clear();
    } else if selection.users.is_empty() && !has_ids && !nix::unistd::geteuid().is_root() {
        selection.users.push(rackem_console::named::own_user());
    }
    Ok(selection)
}

async fn each_page(options: &Options, named: &Named, mut print: impl FnMut(Vec<Entry>) -> Outcome) -> Outcome {
    let (ids, now) = (named.jobs(), jiff::ZonedDateTime::now());
    let moment = |name| options.parse(name, |text| values::moment(text, &now));
    let since = moment("starttime")?.or(values::moment("today", &now).ok().filter(|_| ids.is_empty())).unwrap_or(0);
    let until = moment("endtime")?.unwrap_or(i64::MAX);

    let client = super::client(None)?;
    let selection = selection(options, &client, !ids.is_empty()).await?;
    let (has_earlier, is_folded, mut folder) = (options.has("duplicates"), !options.has("array"), Folder::default());
    let take = async |found: Vec<Entry>| {
        let mut rows = Vec::new();
        for mut row in found {
            rows.extend(has_earlier.then(|| row.earlier()).into_iter().flatten());
            // Slurm's accounts have neither state, and submitit takes what it does not know for finished.
            row.state = if matches!(row.state, "CONFIGURING" | "COMPLETING") { "RUNNING" } else { row.state };
            rows.push(row);
        }
        rows.retain(|row| {
            selection.admits(row) && row.end.is_none_or(|end| end >= since) && row.submitted() <= Some(until)
        });
        if !options.has("allocations") {
            steps::ask_running(&client, &mut rows).await;
        }
        print(if is_folded { folder.add(rows) } else { rows })
    };
    selection.each_page(&client, &ids, Some(since), take).await?;
    print(folder.finish())
}
