//! Real controllers and node daemons, real tasks, and faults drawn from a seed.
//!
//! As root, each process has a network namespace and each controller a disk of its own. Otherwise
//! they share loopback, behind proxies. The seed fixes what each lane draws, not how the lanes interleave.

mod clients;
mod disk;
mod faults;
mod network;
mod preemptions;
mod restarts;
mod site;
mod submissions;
pub mod task;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rackem_client::Client;
use rackem_text::Span;
use rand::SeedableRng;
use tokio::time::{Instant, sleep};

pub use self::faults::Kind;
use self::network::{Host, Namespaces, Network, Proxies, Weather};
pub(crate) use self::site::SNAPSHOT_EVERY;
use self::site::{CONTROLLER_HOSTS, FOUNDERS, NODE_HOSTS, Site};
use crate::history::{Micros, SECOND, Setup};
use crate::workload::{self, Workload};
use crate::{History, Random};

const NODE_TIMEOUT: Span = Span::secs(8);
/// How long a busy host may keep a task from its next note.
const SLACK: Micros = 3 * SECOND;
/// For an operator's command, and for the work that is left once the faults have ended.
const PATIENCE: Duration = Duration::from_secs(120);
const CLIENTS: usize = 4;
/// Between two counts of the faults and the jobs.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

pub struct Options {
    /// The `rackem` under test, which also runs the tasks.
    pub binary: PathBuf,
    /// Must not exist. It is left behind, with the logs and the stores.
    pub folder: PathBuf,
    pub kinds: Vec<Kind>,
    pub seed: u64,
    /// Faults are drawn until both of these have been reached.
    pub duration: Duration,
    pub faults: usize,
    /// Loopback and proxies, which need no root.
    pub proxied: bool,
    /// For every child process.
    pub variables: Vec<(String, String)>,
}

#[derive(Debug, Clone)]
pub enum Progress {
    Note(String),
    Counts { elapsed: Duration, faults: usize, jobs: usize, leaders: usize },
}

struct Lab {
    site: Site,
    weather: Weather,
    client: Client,
    origin: Micros,
    history: Mutex<History>,
    workload: Mutex<Workload>,
    leader: Mutex<Host>,
    members: Mutex<faults::Members>,
    /// From before the first rotation of the CA, once that has been asked for.
    first_identity: Mutex<Option<faults::Identity>>,
    /// Held by the fault that has a tray's daemon in hand.
    trays: BTreeMap<Host, tokio::sync::Mutex<()>>,
    /// Shared by troubles, and held alone by a bad job, tray or check, since each sets what repair hooks do.
    stand_ins: tokio::sync::RwLock<()>,
    /// The job, attempt and tray of each Xid that a bad job has caused, and its time.
    strikes: Mutex<BTreeMap<(u64, u32, String), Micros>>,
    /// Until then, the controllers are left alone.
    truce_until: Mutex<Micros>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Every process on the host reads the same one.
fn monotonic() -> Micros {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * SECOND + now.tv_nsec as u64 / 1_000
}

/// libfaketime, where packages put it or where `RACKEM_FAKETIME` says.
pub fn faketime() -> Option<PathBuf> {
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let usual = [&multiarch, "/usr/lib64", "/usr/lib", "/usr/local/lib"]
        .map(|at| PathBuf::from(at).join("faketime/libfaketimeMT.so.1"));
    std::env::var_os("RACKEM_FAKETIME").map(PathBuf::from).into_iter().chain(usual).find(|path| path.exists())
}

/// Why this kind of fault cannot be injected here, if it cannot.
pub fn obstacle(kind: Kind, proxied: bool) -> Option<&'static str> {
    match kind {
        _ if kind.needs_disks() && proxied => Some("needs root and no --proxy"),
        Kind::ClockJump if faketime().is_none() => Some("needs libfaketime"),
        _ => None,
    }
}

/// It may move the calling thread to new namespaces, so call it before any runtime has begun.
/// Gives `None` if `interrupted` ended it.
pub fn run(
    options: Options,
    interrupted: impl AsyncFnOnce(),
    tell: impl Fn(Progress),
) -> anyhow::Result<Option<History>> {
    let weather = Weather::default();
    let namespaces = (!options.proxied).then(|| {
        disk::keep_mounts_private()?;
        Namespaces::create(NODE_HOSTS.end() + 1, &weather, options.seed)
    });
    let namespaces =
        namespaces.transpose().context("this host does not allow what a run as root needs; try --proxy")?;
    rackem_disk::private_folder(&options.folder)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let outcome = runtime.block_on(async {
        let network = match namespaces {
            Some(namespaces) => Network::Namespaces(namespaces),
            None => Network::Proxies(Proxies::create(CONTROLLER_HOSTS, &weather).await?),
        };
        let site = Site {
            folder: options.folder.canonicalize()?,
            binary: options.binary.canonicalize().with_context(|| options.binary.display().to_string())?,
            network,
            faketime: faketime().filter(|_| options.kinds.contains(&Kind::ClockJump)),
            variables: options.variables.clone(),
            processes: Mutex::default(),
        };
        if let Some(why) = site.install(&workload::budgets(options.seed).unwrap_or_default()).await? {
            let why = if options.proxied { "the proxies' run has no sandbox".into() } else { why };
            tell(Progress::Note(format!("Isolation is not enforced ({why}), so no task tries another's channel.")));
        }
        let lab = Arc::new(Lab::new(site, weather, options.seed)?);
        let outcome = tokio::select! {
            outcome = lab.experiment(&options, &tell) => outcome.map(Some),
            () = interrupted() => Ok(None),
        };
        lab.site.shut_down().await;
        outcome
    });
    runtime.shutdown_background();
    outcome
}

impl Lab {
    fn new(site: Site, weather: Weather, seed: u64) -> anyhow::Result<Lab> {
        let racks = workload::nodes().map(|(node, rack)| (node, format!("r{rack}"))).collect();
        let has_budgets = workload::budgets(seed).is_some();
        let setup =
            Setup { racks, node_timeout: NODE_TIMEOUT.0 * 1_000, reconnect: 4 * SECOND, slack: SLACK, has_budgets };
        Ok(Lab {
            client: site.client(0)?,
            site,
            weather,
            origin: monotonic(),
            history: Mutex::new(History { setup, ..History::default() }),
            workload: Mutex::new(Workload::new(Random::seed_from_u64(!seed), 20_000, 14, seed)),
            leader: Mutex::new(*FOUNDERS.start()),
            members: Mutex::default(),
            first_identity: Mutex::default(),
            trays: NODE_HOSTS.map(|host| (host, Default::default())).collect(),
            stand_ins: Default::default(),
            strikes: Mutex::default(),
            truce_until: Mutex::default(),
        })
    }

    fn now(&self) -> Micros {
        monotonic() - self.origin
    }

    /// Waits until the cluster is healthy and idle, and gives what is wrong if it never is.
    async fn settle(&self, is_done: impl Fn() -> bool) -> Vec<String> {
        let start = Instant::now();
        loop {
            let mut troubles = Vec::from_iter(faults::mend(self).await.err().map(|error| format!("{error:#}")));
            let stopped = NODE_HOSTS.filter(|host| !self.site.is_running(*host));
            troubles.extend(
                stopped.map(|host| format!("{} has ended by itself: {}", Site::name(host), self.site.last_words(host))),
            );
            let is_hopeless = !troubles.is_empty() || start.elapsed() > PATIENCE;
            if is_done() || is_hopeless {
                troubles.extend(clients::troubles(self).await);
                if troubles.is_empty() || is_hopeless {
                    return troubles;
                }
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    async fn experiment(self: &Arc<Lab>, options: &Options, tell: &impl Fn(Progress)) -> anyhow::Result<History> {
        let mut helpers = tokio::task::JoinSet::new();
        helpers.spawn(clients::read_logs(self.clone()));
        FOUNDERS.chain(NODE_HOSTS).try_for_each(|host| self.site.start(host))?;
        if let Some(trouble) = self.settle(|| true).await.first() {
            bail!("the cluster did not start: {trouble}");
        }
        for rotation in 0..CLIENTS {
            helpers.spawn(clients::work(self.clone(), self.site.client(rotation)?));
        }
        let (lab, start) = (self.clone(), Instant::now());
        helpers.spawn(async move {
            loop {
                clients::sample_replicas(&lab).await;
                sleep(Duration::from_secs(1)).await;
            }
        });

        let work = async {
            let goes_on = || start.elapsed() < options.duration || locked(&self.history).faults.len() < options.faults;
            faults::run(self, &options.kinds, options.seed, goes_on).await;
            tell(Progress::Note("The faults have ended. Waiting for the jobs to finish.".into()));
            locked(&self.workload).wind_down();
            let mut troubles = self.settle(|| locked(&self.workload).is_done()).await;
            if troubles.is_empty() {
                troubles.extend(faults::check_rotation(self).await.err().map(|error| format!("{error:#}")));
            }
            troubles
        };
        let count = async {
            loop {
                sleep(PROGRESS_INTERVAL).await;
                let jobs = locked(&self.workload).plans.len();
                let history = locked(&self.history);
                tell(Progress::Counts {
                    elapsed: start.elapsed(),
                    faults: history.faults.len(),
                    jobs,
                    leaders: history.leaders.len(),
                });
            }
        };
        let mut troubles = tokio::select! { troubles = work => troubles, never = count => never };
        helpers.shutdown().await;

        let jobs = clients::all_jobs(self).await.unwrap_or_else(|error| {
            troubles.push(format!("the jobs cannot be listed: {error}"));
            Vec::new()
        });
        let ended = self.now();
        // Long enough for any task that is left to show itself.
        sleep(task::TICK * 3).await;
        let tallies = clients::tally_logs(self).await;
        let mut history = std::mem::take(&mut *locked(&self.history));
        history.troubles.extend(troubles);
        let workload = locked(&self.workload);
        ensure!(!workload.plans.is_empty(), "no job was submitted");
        (history.plans, history.calls) = (workload.plans.clone(), workload.calls.clone());
        let mut tasks = task::read_all(&self.site.folder)?;
        for task in tasks.iter_mut().filter(|task| task.crashed) {
            let struck = locked(&self.strikes).get(&(task.job, task.attempt, task.node.clone())).copied();
            task.broke_its_tray = struck.is_some_and(|at| (task.began..=task.last_seen).contains(&at));
        }
        let (placements, hooks) = (restarts::placements(&jobs, &history, self.now()), faults::hooks(self));
        let (preemptions, jobs) =
            (preemptions::among(&jobs, &history.plans, self.now()), jobs.iter().map(clients::view).collect());
        Ok(History { preemptions, placements, hooks, tallies, tasks, jobs, ended, ..history })
    }
}
