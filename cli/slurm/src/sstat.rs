//! `sstat`: what running steps have used so far.

use super::jobs::Entry;
use super::options::Options;
use super::selection::{Reference, Selection};
use super::steps::{self, Named, Step};
use super::table::{Field, Fields, Table};
use super::usage;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;

const USUAL: &str = "JobID,MaxRSS,AveRSS,AveCPU,NTasks,ConsumedEnergy,TRESUsageInAve,TRESUsageInMax,TRESUsageInTot";

fn used(field: &str, step: &Step) -> String {
    usage::of_step(field, step.usage, step.tasks, step.gpus)
}

static FIELDS: Fields<Step> = Fields { filled: FILLED, blank: BLANK };

static FILLED: &[Field<Step>] = &[
    Field("AveCPU", 10, |step| used("AveCPU", step)),
    Field("AveRSS", 10, |step| used("AveRSS", step)),
    Field("ConsumedEnergy", 14, |step| used("ConsumedEnergy", step)),
    Field("ConsumedEnergyRaw", 17, |step| used("ConsumedEnergyRaw", step)),
    Field("JobID", -12, Step::id),
    Field("MaxRSS", 10, |step| used("MaxRSS", step)),
    Field("Nodelist", 20, |step| step.nodes.clone()),
    Field("NTasks", 8, |step| step.tasks.to_string()),
    Field("TRESUsageInAve", 14, |step| used("TRESUsageInAve", step)),
    Field("TRESUsageInMax", 14, |step| used("TRESUsageInMax", step)),
    Field("TRESUsageInTot", 14, |step| used("TRESUsageInTot", step)),
];

/// Slurm's fields that are not measured: those of single tasks, disks, pages and clocks.
const BLANK: &str = "AveCPUFreq AveDiskRead AveDiskWrite AvePages AveVMSize MaxDiskRead MaxDiskWrite MaxPages \
    MaxRSSNode MaxRSSTask MaxVMSize MinCPU MinCPUNode MinCPUTask Pids TRESUsageInMin TRESUsageOutAve TRESUsageOutMax \
    TRESUsageOutMin TRESUsageOutTot";

/// Those that are named, and for a job that is named whole its lowest step, or with `has_all` every one.
fn chosen(row: &Entry, named: &Named, has_all: bool) -> Vec<Step> {
    let mut running = Step::all_of(row);
    running.retain(|step| step.state == "RUNNING");
    let lowest = running.iter().find(|step| step.suffix != "batch").map(Step::id);
    let is_meant = |step: &Step| named.has(row, None) && (has_all || Some(step.id()) == lowest);
    running.retain(|step| named.has_step(row, step) || is_meant(step));
    running
}

pub async fn run(options: Options) -> Outcome {
    if options.has("helpformat") {
        return Ok(show::line(FIELDS.names().join("\n"))?);
    }
    let named = Named::read(&[options.list("jobs"), options.words.clone()].concat())?;
    let mut ids = named.jobs();
    ids.dedup();
    if ids.is_empty() {
        return Err(Exit::bad_input("no job is named; give -j JOB[.STEP]"));
    }
    let mut names = options.list("format fields");
    if names.is_empty() {
        names.extend(USUAL.split(',').map(String::from));
    }
    let mut table = Table::new(&options, FIELDS.choose(names)?);

    let client = super::client(super::job_in("RACKEM_JOB_ID").filter(|own| ids.iter().all(|id| id.job.id == *own)))?;
    let mut rows = Selection::default().find(&client, &ids).await?;
    steps::ask_running(&client, &mut rows).await;
    for row in &rows {
        let steps = chosen(row, &named, options.has("allsteps"));
        steps.iter().for_each(|step| table.add(step));
        if !steps.is_empty() {
            ids.retain(|id| Reference::all_to(row).all(|own| own != *id));
        }
    }
    table.print()?;
    // As in Slurm, this is no failure.
    ids.iter().for_each(|id| super::note(format_args!("error: No steps running for job {id}")));
    Ok(())
}
