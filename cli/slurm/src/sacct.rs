//! `sacct`.

use std::io::Write;

use rackem_text::{excerpt, printable};

use super::format::MAX_WIDTH;
use super::jobs::{Entry, Folder};
use super::options::Options;
use super::selection;
use super::selection::Selection;
use super::times::{clock, date};
use super::values;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;

const USUAL: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const BRIEF: &str = "JobID,State,ExitCode";
const LONG: &str = "JobID,JobIDRaw,JobName,Partition,NNodes,AllocCPUS,Elapsed,State,ExitCode,ReqMem,ReqTRES,AllocTRES";

/// Its name, its width, which is negative if it is set to the left, and its value.
#[derive(Clone, Copy)]
struct Field(&'static str, i32, fn(&Entry) -> String);

fn allocated(row: &Entry, amount: u64) -> u64 {
    if row.nodes.is_empty() { 0 } else { amount }
}

/// An abbreviation means the first that it begins.
static FIELDS: &[Field] = &[
    Field("Account", 10, |row| row.spec.account.clone()),
    Field("AllocCPUS", 10, |row| allocated(row, row.cpus()).to_string()),
    Field("AllocNodes", 10, |row| allocated(row, row.spec.nodes().into()).to_string()),
    Field("AllocTRES", 10, Entry::allocated_tres),
    Field("Cluster", 10, |_| rackem_client::slurm::CLUSTER_NAME.into()),
    Field("Comment", 14, |row| row.spec.comment.clone()),
    Field("Constraints", 10, |row| row.spec.constraint.clone()),
    Field("CPUTime", 10, |row| clock(Some(row.elapsed().saturating_mul(row.cpus() as i64)))),
    Field("CPUTimeRAW", 10, |row| row.elapsed().saturating_mul(row.cpus() as i64).to_string()),
    Field("DerivedExitCode", 15, Entry::exit_code),
    Field("Elapsed", 10, |row| clock(Some(row.elapsed()))),
    Field("ElapsedRaw", 10, |row| row.elapsed().to_string()),
    Field("Eligible", 19, |row| date(row.eligible(), "Unknown")),
    Field("End", 19, |row| date(row.end, "Unknown")),
    Field("ExitCode", 8, Entry::exit_code),
    Field("FailedNode", 10, |row| {
        let attempt = row.job.attempts.iter().rfind(|attempt| attempt.ended_at.map(|time| time.seconds) == row.end);
        attempt.and_then(|attempt| Some(attempt.first_failure.as_ref()?.node.clone())).unwrap_or_default()
    }),
    Field("JobID", -12, Entry::id),
    Field("JobIDRaw", -12, |row| row.job.id.to_string()),
    Field("JobName", 10, |row| row.spec.name.clone()),
    Field("NCPUS", 10, |row| row.cpus().to_string()),
    Field("NNodes", 8, |row| row.spec.nodes().to_string()),
    Field("NodeList", 15, |row| if row.nodes.is_empty() { "None assigned".into() } else { row.nodes.clone() }),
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
];

/// What is not recorded. Most are a step's, and are blank in a job's row in Slurm too.
const BLANK: &str = "AveCPU AveDiskRead AveDiskWrite AveRSS AveVMSize ConsumedEnergy Group MaxDiskRead \
    MaxDiskWrite MaxRSS MaxRSSNode MaxRSSTask MaxVMSize MinCPU NTasks QOS Reservation SubmitLine SystemCPU TotalCPU \
    TRESUsageInAve TRESUsageInMax TRESUsageInTot UserCPU WCKey";

fn fields() -> impl Iterator<Item = Field> {
    FIELDS.iter().copied().chain(BLANK.split(' ').map(|name| Field(name, 10, |_| String::new())))
}

/// `NAME[%[-]WIDTH]`.
fn column(item: &str) -> Outcome<Vec<Field>> {
    let (name, width) = item.split_once('%').map_or((item, None), |(name, width)| (name, Some(width)));
    let invalid =
        || Exit::bad_input(format!("Invalid field requested: {:?}; --helpformat lists them", excerpt(item, 40)));
    let width = width.map(|width| width.parse::<i32>().ok().filter(|width| width.unsigned_abs() as usize <= MAX_WIDTH));
    let width = width.map(|width| width.ok_or_else(invalid)).transpose()?;
    let chosen = match name.to_lowercase().as_str() {
        "all" => FIELDS.to_vec(),
        "" => return Err(invalid()),
        start => vec![fields().find(|field| field.0.to_lowercase().starts_with(start)).ok_or_else(invalid)?],
    };
    Ok(chosen.into_iter().map(|Field(name, usual, value)| Field(name, width.unwrap_or(usual), value)).collect())
}

/// What is cut short ends in `+`.
fn padded(cell: &str, width: i32) -> String {
    match width.unsigned_abs() as usize {
        0 => cell.into(),
        room if cell.chars().count() > room => format!("{cell:.0$}+", room - 1),
        room if width < 0 => format!("{cell:<room$}"),
        room => format!("{cell:>room$}"),
    }
}

pub async fn run(mut options: Options) -> Outcome {
    options.expect_no_words()?;
    if options.has("helpformat") {
        return Ok(show::line(Vec::from_iter(fields().map(|field| field.0)).join("\n"))?);
    }
    if !options.has("format fields brief long") {
        options.add_variables("SACCT_", "FORMAT")?;
    }
    let sets =
        [(options.has("brief"), BRIEF), (options.has("long"), LONG), (!options.has("format fields brief long"), USUAL)];
    let names =
        sets.into_iter().filter(|(is_asked, _)| *is_asked).flat_map(|(_, set)| set.split(',').map(String::from));
    let columns = names.chain(options.list("format fields")).map(|name| column(&name));
    let columns = columns.collect::<Outcome<Vec<_>>>()?.concat();

    let style = options.get("parsable parsable2").map(|given| given.name());
    let delimiter = style.map_or(" ".into(), |_| options.text("delimiter").unwrap_or("|".into()));
    let line = |cell: &dyn Fn(&Field) -> String| {
        let cells = columns.iter().map(|field| padded(&printable(&cell(field)), style.map_or(field.1, |_| 0)));
        Vec::from_iter(cells).join(&delimiter) + if style == Some("parsable2") { "" } else { &delimiter } + "\n"
    };
    let mut text = String::new();
    if !options.has("noheader") {
        text += &line(&|field| {
            if style.is_some() || field.1 == 0 {
                field.0.into()
            } else {
                format!("{:.1$}", field.0, field.1.unsigned_abs() as usize)
            }
        });
        text.extend(style.is_none().then(|| line(&|field| "-".repeat(field.1.unsigned_abs() as usize))));
    }
    // The header waits for the first page, so that a refusal comes alone.
    let print = |rows: Vec<Entry>| {
        text.extend(rows.iter().map(|row| line(&|field| field.2(row))));
        Ok(std::io::stdout().write_all(std::mem::take(&mut text).as_bytes())?)
    };
    each_page(&options, print).await?;
    options.warn_of_unused("here");
    Ok(())
}

async fn each_page(options: &Options, mut print: impl FnMut(Vec<Entry>) -> Outcome) -> Outcome {
    // A step's id stands for its job.
    let ids = options.list("jobs").into_iter().map(|id| id.split('.').next().unwrap_or_default().to_owned());
    let ids = selection::references(&Vec::from_iter(ids).join(","))?;
    let now = jiff::ZonedDateTime::now();
    let moment = |name| options.parse(name, |text| values::moment(text, &now));
    let since = moment("starttime")?.or(values::moment("today", &now).ok().filter(|_| ids.is_empty())).unwrap_or(0);
    let until = moment("endtime")?.unwrap_or(i64::MAX);

    let client = super::client(None)?;
    let mut selection = Selection::read(options, &client).await?;
    if options.has("allusers") {
        selection.users.clear();
    } else if selection.users.is_empty() && ids.is_empty() && !nix::unistd::geteuid().is_root() {
        selection.users.push(rackem_console::named::own_user());
    }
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
        print(if is_folded { folder.add(rows) } else { rows })
    };
    selection.each_page(&client, &ids, Some(since), take).await?;
    print(folder.finish())
}
