//! `scancel`.

use std::collections::BTreeMap;

use rackem_client::Client;
use rackem_client::api::{JobAction, JobState, SignalJobRequest, SignalTarget};

use super::jobs::Entry;
use super::options::Options;
use super::selection;
use super::selection::{Reference, Selection};
use super::{exit_with, report, values};
use rackem_console::exit::{Exit, Outcome, REFUSED};

const KILL: u32 = 9;
const TERM: u32 = 15;

pub async fn run(mut options: Options) -> Outcome {
    options.add_variables("SCANCEL_", "ACCOUNT BATCH FULL NAME PARTITION STATE USER")?;
    let signal = options.parse("signal", rackem_text::signal::parse)?;
    let target = match options.get("batch full").map(|given| given.name()) {
        Some("batch") => SignalTarget::Script,
        Some(_) => SignalTarget::All,
        None => SignalTarget::Unspecified,
    };
    let mut named = Vec::new();
    for word in &options.words {
        let (ids, step) = word.split_once('.').map_or((word.as_str(), None), |(ids, step)| (ids, Some(step)));
        named.extend(selection::references(ids)?.into_iter().map(|job| (job, step)));
    }
    let _shield = super::scontrol::outlive_own_job()?;
    let client = super::client(None)?;
    let selection = Selection::read(&options, &client).await?;
    let canceller = Canceller { client, selection, signal, target, is_quiet: options.has("quiet") };
    let mut outcomes = Vec::new();
    if named.is_empty() {
        if canceller.selection == Selection::default() {
            return Err(Exit::bad_input("No job identification provided"));
        }
        // All are found before any is cancelled, since the order matters.
        let mut chosen = Vec::new();
        let choose = async |jobs: Vec<Entry>| {
            chosen.extend(jobs.iter().filter_map(|entry| canceller.choose(entry)));
            Ok(())
        };
        canceller.selection.each_page(&canceller.client, &[], None, choose).await?;
        outcomes = canceller.each(chosen, None).await;
    }
    for (references, step) in by_job(named) {
        outcomes.extend(canceller.named(&references, step).await?);
    }
    // A refusal for one job does not spare the rest.
    exit_with(outcomes.into_iter().filter_map(Result::err).inspect(report).count().min(1) as u32)
}

/// Joins what is named of one job and step, such as its components, in the order in which each was first named.
fn by_job(named: Vec<(Reference, Option<&str>)>) -> Vec<(Vec<Reference>, Option<&str>)> {
    let (mut groups, mut places) = (Vec::new(), BTreeMap::new());
    for (reference, step) in named {
        let place = *places.entry((reference.job.id, step)).or_insert(groups.len());
        if place == groups.len() {
            groups.push((Vec::new(), step));
        }
        groups[place].0.push(reference);
    }
    groups
}

/// All that is kept of a job until its turn.
struct Chosen {
    job_id: u64,
    /// Such as `12_3`.
    name: String,
    state: &'static str,
}

struct Canceller {
    client: Client,
    selection: Selection,
    signal: Option<u32>,
    target: SignalTarget,
    is_quiet: bool,
}

impl Canceller {
    /// As in Slurm, SIGKILL to a whole job cancels it.
    fn cancels(&self, step: Option<&str>) -> bool {
        step.is_none() && self.signal.is_none_or(|signal| signal == KILL && self.target != SignalTarget::Script)
    }

    /// `references` have one id.
    async fn named(&self, references: &[Reference], step: Option<&str>) -> Outcome<Vec<Outcome>> {
        let (found, first) = (self.selection.find(&self.client, references).await?, references[0]);
        // `squeue -h -o %i | xargs scancel` names all that have not completed, which is the job.
        let is_part = Entry::are_part_of_job(&found);
        if let Err(exit) = first.whole()
            && is_part
            && step.is_none()
        {
            return Ok(vec![Err(exit)]);
        }
        let is_running = |entry: &Entry| matches!(entry.job.state(), JobState::Running | JobState::Stopping);
        let fault = match found.iter().any(|entry| !entry.job.state().is_finished()) {
            _ if found.is_empty() => Some(format!("Invalid job id specified: there is no job {first}")),
            _ if !self.cancels(step) && !found.iter().any(is_running) => Some(format!("job {first} is not running")),
            true if self.cancels(step) && first.job.index.is_none() && self.selection == Selection::default() => {
                // In one change, or waiting tasks would start in the place of those cancelled.
                return Ok(vec![self.client.control_array(first.job.id, JobAction::Cancel).await.map_err(Exit::from)]);
            }
            _ => None,
        };
        Ok(match fault {
            Some(fault) => Vec::from_iter((!self.is_quiet).then(|| Err(Exit::new(REFUSED, fault)))),
            None => self.each(found.iter().filter_map(|entry| self.choose(entry)).collect(), step).await,
        })
    }

    fn choose(&self, entry: &Entry) -> Option<Chosen> {
        let is_chosen = !entry.job.state().is_finished() && self.selection.admits(entry);
        let name = || if entry.component.is_some() { entry.job.id.to_string() } else { entry.id() };
        is_chosen.then(|| Chosen { job_id: entry.job.id, name: name(), state: entry.state })
    }

    async fn each(&self, mut entries: Vec<Chosen>, step: Option<&str>) -> Vec<Outcome> {
        // A heterogeneous job has a row for each component.
        entries.dedup_by_key(|entry| entry.job_id);
        // The waiting go first, so that none starts in the place of another; and this process's own job last.
        let own = super::job_in("RACKEM_JOB_ID");
        entries.sort_by_key(|entry| (entry.state != "PENDING", Some(entry.job_id) == own));
        let mut outcomes = Vec::new();
        for entry in entries {
            outcomes.push(self.one(&entry, step).await);
        }
        outcomes
    }

    async fn one(&self, entry: &Chosen, step: Option<&str>) -> Outcome {
        let job_id = entry.job_id;
        if self.cancels(step) {
            return match self.client.cancel(job_id).await {
                Err(_) if self.client.job(job_id).await?.value.state().is_finished() => Ok(()),
                outcome => Ok(outcome?),
            };
        }
        if matches!(entry.state, "PENDING" | "CONFIGURING") {
            return Ok(());
        }
        let mut request = SignalJobRequest { job_id, signal: self.signal.unwrap_or(KILL), ..Default::default() };
        match step {
            Some("batch") => {
                request.signal = self.signal.unwrap_or(TERM);
                request.set_target(SignalTarget::Script);
            }
            Some(step) => request.step = Some(values::number(step).map_err(Exit::bad_input)?),
            None => request.set_target(self.target),
        }
        let answer = self.client.signal_job(request).await?;
        if !answer.unreached.is_empty() {
            return Err(Exit::new(REFUSED, format!("job {}: {} did not answer", entry.name, answer.unreached)));
        }
        if answer.tasks == 0 && !self.is_quiet {
            if let Some(number) = step {
                return Err(Exit::new(REFUSED, format!("job {} has no step {number} running", entry.name)));
            }
            super::warn(format_args!("job {} has no such task running; --batch signals its script", entry.name));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rackem_client::api::{Job, JobRole, JobSpec};

    use super::*;

    #[test]
    fn a_completed_role_need_not_be_named() {
        let role = |name: &str| JobRole { name: name.into(), spec: Some(JobSpec::default()), ..JobRole::default() };
        let spec = JobSpec { roles: ["load", "train", "score"].map(role).into(), ..JobSpec::default() };
        let rows = Entry::all_of(Job { spec: Some(spec), completed_roles: vec!["load".into()], ..Job::default() });
        assert!(!Entry::are_part_of_job(&rows));
        assert!(!Entry::are_part_of_job(&rows[1..]));
        assert!(Entry::are_part_of_job(&rows[..2]));
        assert!(Entry::are_part_of_job(&rows[2..]));
    }

    #[test]
    fn jobs_keep_the_order_in_which_they_are_named_and_components_are_joined() {
        let named = [("9+0", None), ("3", None), ("9", Some("1")), ("9+1", None), ("5", None)];
        let groups = by_job(named.map(|(id, step)| (Reference::parse(id).unwrap(), step)).into());
        let text = |(references, step): &(Vec<Reference>, Option<&str>)| {
            Vec::from_iter(references.iter().map(Reference::to_string)).join(",") + "." + step.unwrap_or("")
        };
        assert_eq!(Vec::from_iter(groups.iter().map(text)), ["9+0,9+1.", "3.", "9.1", "5."]);
    }
}
