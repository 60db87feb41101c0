//! `dev`, and the commands that harm a running one.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand, value_parser};
use tokio::signal::unix::{SignalKind, signal};

use super::fault::Fault;
use crate::commands::cluster::config;
use crate::commands::monitoring::web;
use crate::commands::topology;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show::{self, note};
use rackem_console::signals::StopSignals;
use rackem_local::{LocalCluster, Wishes, crash, power_off, tray};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Dev {
    #[command(subcommand)]
    action: Option<Action>,
    /// Keeps the cluster's state here between runs [default: a temporary folder]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// [default: 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    racks: Option<u32>,
    /// In each rack [default: 18]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    trays: Option<u32>,
    /// [default: 3]
    #[arg(long, value_name = "N", value_parser = PossibleValuesParser::new(["1", "3", "5"]).try_map(|n| n.parse::<u32>()))]
    controllers: Option<u32>,
    /// A topology.yaml or topology.conf, whose nodes become the trays
    #[arg(long, value_name = "FILE", conflicts_with_all = ["racks", "trays"])]
    topology: Option<PathBuf>,
    /// The cluster's configuration, as for `rackem config apply`
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A discovery.toml for the controllers [default: blocks follow the trays' NVLink domains]
    #[arg(long, value_name = "FILE")]
    discovery: Option<PathBuf>,
    /// Run jobs without a sandbox, even as root
    #[arg(long)]
    unenforced: bool,
    /// Log entries between the controllers' snapshots
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(10..=1_000_000))]
    snapshot_every: Option<u64>,
}

#[derive(Subcommand)]
enum Action {
    /// Kill a controller or a node daemon, as a crash would
    Kill(Target),
    /// Start a controller or a node daemon again, killing it first if it runs
    Restart(Target),
    /// Give a tray a fault, or clear its faults
    Fault {
        /// Such as r1t01
        node: String,
        #[command(subcommand)]
        fault: Fault,
        #[command(flatten)]
        place: Place,
    },
    /// As a job's task: be a made-up rank of NCCL
    #[command(hide = true)]
    Nccl {
        /// Where the ranks meet
        folder: PathBuf,
        /// The release to answer as, such as 22707 for 2.27.7
        #[arg(default_value_t = 23_007)]
        release: u32,
    },
}

#[derive(Args)]
struct Target {
    /// Such as c1 or r1t01
    name: String,
    /// For a tray: end its jobs too, and give it a new boot id
    #[arg(long)]
    power_off: bool,
    #[command(flatten)]
    place: Place,
}

#[derive(Args)]
struct Place {
    /// The cluster's folder [default: that of RACKEM_CONFIG]
    #[arg(long, value_name = "DIR", global = true)]
    dir: Option<PathBuf>,
}

impl Place {
    fn folder(self) -> Outcome<PathBuf> {
        let beside_client_file = || Some(PathBuf::from(std::env::var_os("RACKEM_CONFIG")?).parent()?.to_owned());
        let folder = self.dir.or_else(beside_client_file);
        folder.ok_or_else(|| Exit::bad_input("give --dir, or the `export` line that `rackem dev` printed"))
    }
}

impl Target {
    async fn crash(self, restart: bool) -> Outcome {
        let folder = self.place.folder()?;
        if self.power_off {
            power_off(&folder, &self.name).await?;
        }
        if restart || !self.power_off {
            crash(&folder, &self.name, restart).await?;
        }
        Ok(())
    }
}

impl Dev {
    pub async fn run(self) -> Outcome {
        match self.action {
            Some(Action::Kill(target)) => return target.crash(false).await,
            Some(Action::Restart(target)) => return target.crash(true).await,
            Some(Action::Fault { node, fault, place }) => return fault.inject(&tray(&place.folder()?, &node)?.0),
            Some(Action::Nccl { folder, release }) => {
                return Ok(rackem_stand_ins::nccl::Job { folder, version: release }.run()?);
            }
            None => {}
        }
        let config = self.config.as_deref().map(config::read).transpose()?;
        let topologies = self.topology.as_deref().map(topology::read).transpose()?;
        rackem_discovery::Settings::load(self.discovery.as_deref(), None).map_err(topology::exit_for)?;
        let discovery = self.discovery.map(std::path::absolute).transpose()?;
        let Dev { racks, trays, controllers, snapshot_every, unenforced, .. } = self;
        let mut stop = StopSignals::listen()?;
        let (folder, _temporary) = match self.dir {
            Some(folder) => (folder, None),
            None => tempfile::Builder::new()
                .prefix("rackem-dev-")
                .tempdir()
                .map(|made| (made.path().to_owned(), Some(made)))?,
        };
        let mut cluster = LocalCluster::prepare(
            &folder,
            &Wishes { racks, trays, controllers, snapshot_every, unenforced, discovery, topologies },
        )
        .await?;
        let outcome = tokio::select! {
            outcome = serve(&mut cluster, config) => outcome,
            () = stop.next() => Ok(()),
        };
        note("Stopping the cluster and its jobs.");
        cluster.stop().await;
        outcome
    }
}

async fn serve(cluster: &mut LocalCluster, config: Option<rackem_state::Config>) -> Outcome {
    let mut children = signal(SignalKind::child())?;
    cluster.say_how_it_isolates();
    let client = cluster.start(config.as_ref()).await?;
    // Whoever has seen the manifest may be killing controllers already, and the cluster goes on without an address.
    if let Some(origin) = cluster.web_origin()
        && let Ok(address) = web::signed_in(&client, origin).await
    {
        note(format_args!("The web page is at {address}"));
        note("That address signs you in once, within 2 minutes, and `rackem web` prints another.");
    }
    note(format_args!(
        "The cluster is ready, and its logs are in {}. Ctrl-C stops it. In another shell:",
        cluster.folder.join("logs").display()
    ));
    // The cluster goes on if nobody reads this.
    let _ =
        show::line(format_args!("export RACKEM_CONFIG={}", show::quoted(&cluster.client_file().display().to_string())));
    loop {
        for (name, status) in cluster.reap() {
            note(format_args!("{name} has ended ({status}); `rackem dev restart {name}` starts it again."));
        }
        children.recv().await;
    }
}
