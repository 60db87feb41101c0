//! The ways in which Slurm's commands choose jobs: by id, and by filters.

use std::collections::{BTreeMap, BTreeSet};

use rackem_client::{Client, Code, Error, JobFilter, JobRef};
use rackem_text::array::Array;
use rackem_text::excerpt;
use rackem_topology::hostlist;

use super::jobs::{Entry, states};
use super::options::Options;
use super::request;
use super::steps::{self, Named, Step};
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;
use rackem_console::show::listing::each_page;

/// A job, an array's task, or a component of a heterogeneous job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reference {
    pub job: JobRef,
    pub component: Option<usize>,
}

impl Reference {
    pub fn parse(text: &str) -> Result<Reference, rackem_text::Error> {
        let split = text.split_once('+').and_then(|(job, index)| Some((job, index.parse().ok()?)));
        let (job, component) = split.map_or((text, None), |(job, index)| (job, Some(index)));
        Ok(Reference { job: rackem_console::named::job(job)?, component })
    }

    /// For what can be done only to all of a job.
    pub fn whole(self) -> Outcome<JobRef> {
        match self.component {
            None => Ok(self.job),
            Some(_) => Err(Exit::bad_input(format!(
                "{self} is one component, and a job's components start, change and stop together; name job {}",
                self.job
            ))),
        }
    }

    /// Those that include the row.
    pub fn all_to(row: &Entry) -> impl Iterator<Item = Reference> {
        let tasks =
            row.job.array.into_iter().flat_map(|task| [None, Some(task.index)].map(|index| (task.job_id, index)));
        let jobs = tasks.chain([(row.job.id, None)]).map(|(id, index)| JobRef { id, index });
        jobs.flat_map(|job| [None, row.component_index()].map(|component| Reference { job, component }))
    }
}

impl std::fmt::Display for Reference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.job)?;
        self.component.map_or(Ok(()), |index| write!(f, "+{index}"))
    }
}

/// `12`, `12+1`, `12_3` or `12_[1-3,7]`, with commas between them.
pub fn references(text: &str) -> Outcome<Vec<Reference>> {
    let invalid = |cause: rackem_text::Error| Exit::bad_input(format!("Invalid job id specified: {cause}"));
    let (mut found, mut rest) = (Vec::new(), text.trim());
    while !rest.is_empty() {
        let (item, after) = rest.split_once([',', ' ']).unwrap_or((rest, ""));
        rest = match item.split_once("_[").and_then(|(id, _)| Some((id, rest[id.len() + 2..].split_once(']')?))) {
            Some((id, (list, after))) => {
                let (JobRef { id, .. }, array) =
                    (id.parse().map_err(invalid)?, list.parse::<Array>().map_err(invalid)?);
                found.extend(
                    array
                        .indexes
                        .into_iter()
                        .map(|index| Reference { job: JobRef { id, index: Some(index) }, component: None }),
                );
                after
            }
            None => {
                found.extend((!item.is_empty()).then(|| Reference::parse(item)).transpose().map_err(invalid)?);
                after
            }
        };
        if found.len() > MAX_REFERENCES {
            return Err(Exit::bad_input(format!("at most {MAX_REFERENCES} jobs can be named")));
        }
    }
    Ok(found)
}

const MAX_REFERENCES: usize = 100_000;

/// An empty list lets every job through.
#[derive(Default, PartialEq)]
pub struct Selection {
    pub users: Vec<String>,
    names: Vec<String>,
    pub states: Vec<&'static str>,
    partitions: Vec<String>,
    accounts: Vec<String>,
    nodes: BTreeSet<String>,
    reservations: Vec<String>,
    /// The jobs come with the steps of an attempt that has ended.
    pub with_steps: bool,
}

impl Selection {
    pub async fn read(options: &Options, client: &Client) -> Outcome<Selection> {
        let me = options.has("me").then(rackem_console::named::own_user);
        let user = |name: String| {
            let account =
                name.parse().ok().and_then(|uid| nix::unistd::User::from_uid(nix::unistd::Uid::from_raw(uid)).ok()?);
            account.map_or(name, |account| account.name)
        };
        let mut chosen = Vec::new();
        for word in options.list("state states").iter().map(|word| word.to_uppercase()) {
            let meant = Vec::from_iter(states().filter(|(name, code)| ["ALL", name, code].contains(&word.as_str())));
            if meant.is_empty() {
                return Err(Exit::bad_input(format!("Invalid job state specified: {}", excerpt(&word, 40))));
            }
            chosen.extend(meant.into_iter().map(|(name, _)| name));
        }
        // An unset variable in `scancel -u "$WHO"` must not come to mean everybody.
        let filters =
            options.all("user users name jobname state states partition account accounts nodelist reservation");
        if let Some(given) = filters.iter().find(|given| given.value.trim_matches([',', ' ']).is_empty()) {
            return Err(given.error("it is empty"));
        }
        Ok(Selection {
            users: options.list("user users").into_iter().map(user).chain(me).collect(),
            names: options.list("name jobname"),
            states: chosen,
            partitions: options.list("partition"),
            reservations: options.list("reservation"),
            with_steps: false,
            accounts: options.list("account accounts"),
            nodes: BTreeSet::from_iter(
                request::listed_nodes(client, &request::hostlist_in(options, "nodelist")?).await?,
            ),
        })
    }

    pub fn admits(&self, entry: &Entry) -> bool {
        let among = |list: &[String], value: &str| list.is_empty() || list.iter().any(|one| one == value);
        let is_charged = |tree: &String| rackem_state::is_within_account(&entry.spec.account, tree);
        let is_there =
            || hostlist::expand(&entry.nodes).is_ok_and(|all| all.iter().any(|one| self.nodes.contains(one)));
        among(&self.users, &entry.job.user)
            && among(&self.names, &entry.spec.name)
            && among(&self.partitions, entry.partition())
            && among(&self.reservations, &entry.spec.reservation)
            && (self.states.is_empty() || self.states.contains(&entry.state))
            && (self.accounts.is_empty() || self.accounts.iter().any(is_charged))
            && (self.nodes.is_empty() || is_there())
    }

    /// Those that exist, finished or not, by id. An array's id stands for all of its tasks.
    pub async fn find(&self, client: &Client, references: &[Reference]) -> Outcome<Vec<Entry>> {
        let (wanted, mut found) = (BTreeSet::from_iter(references.iter().copied()), BTreeMap::new());
        for id in BTreeSet::from_iter(wanted.iter().map(|reference| reference.job.id)) {
            let mut filter = JobFilter::default();
            (filter.all, filter.array, filter.steps) = (true, Some(id), self.with_steps);
            let jobs = match client.jobs(&filter).await {
                Err(Error::Refused { code: Code::NotFound, .. }) => continue,
                listed => show::fresh(listed?),
            };
            let is_wanted = |row: &Entry| Reference::all_to(row).any(|reference| wanted.contains(&reference));
            let rows = jobs.into_iter().flat_map(Entry::all_of).filter(is_wanted);
            found.extend(rows.map(|row| ((row.job.id, row.component_index()), row)));
        }
        Ok(found.into_values().collect())
    }

    /// Hands to `take`, a page at a time, the jobs that are `named`. If none is, it gets the unfinished jobs that this
    /// may admit, and those that finished after `since`.
    pub async fn each_page(
        &self,
        client: &Client,
        named: &[Reference],
        since: Option<i64>,
        mut take: impl AsyncFnMut(Vec<Entry>) -> Outcome,
    ) -> Outcome {
        if !named.is_empty() {
            return take(self.find(client, named).await?).await;
        }
        let mut filter = JobFilter::default();
        (filter.all, filter.steps) = (since.is_some(), self.with_steps);
        filter.ended_after =
            since.map(|since| std::time::UNIX_EPOCH + std::time::Duration::from_secs(since.max(0) as u64));
        filter.user = self.users.first().filter(|_| self.users.len() == 1).cloned();
        each_page(client, &filter, async |jobs| take(jobs.into_iter().flat_map(Entry::all_of).collect()).await).await
    }

    /// The steps that run, of the jobs that this admits.
    pub async fn running_steps(&self, client: &Client, named: &Named) -> Outcome<Vec<Step>> {
        let mut found = Vec::new();
        let take = async |mut rows: Vec<Entry>| {
            rows.retain(|row| self.admits(row));
            steps::ask_running(client, &mut rows).await;
            for row in &rows {
                let is_wanted = |step: &Step| step.state == "RUNNING" && named.has(row, Some(step));
                found.extend(Step::all_of(row).into_iter().filter(is_wanted));
            }
            Ok(())
        };
        self.each_page(client, &named.jobs(), None, take).await?;
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_and_ranges_of_tasks_are_read() {
        let read =
            |text| references(text).ok().map(|all| Vec::from_iter(all.iter().map(Reference::to_string)).join(" "));
        assert_eq!(read("7,8_1,9_[2-3,5%2],10+1").as_deref(), Some("7 8_1 9_2 9_3 9_5 10+1"));
        for bad in ["x", "7_", "7_[1", "7_[]", "7+", "7+x", "-1"] {
            assert_eq!(read(bad), None, "{bad}");
        }
    }
}
