//! `controller`, `node-daemon` and `login-daemon`, and their logs.

use std::fmt::Debug;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum, value_parser};
use rackem_discovery::Params;
use rackem_discovery::providers::cloud::Cloud;
use rackem_local::PARENT_VARIABLE;
use rackem_node_daemon::settings::Flags;
use rackem_node_daemon::ssh::gate;
use rackem_node_daemon::trial;
use rackem_state::{FEATURE_LEVEL, LOWEST_FEATURE_LEVEL};
use rackem_supervisor::launcher;
use rustix::process::{Resource, Rlimit, Signal, getppid, getrlimit, set_parent_process_death_signal, setrlimit};
use serde_json::json;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use rackem_console::attend::shepherd;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;

pub const CONTROLLER_FOLDER: &str = "/var/lib/rackem/controller";
pub const NODE_FOLDER: &str = "/var/lib/rackem/node";
pub const LOGIN_FOLDER: &str = "/var/lib/rackem/login";
pub const LOGIN_SOCKET: &str = "/run/rackem/login.sock";

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Args)]
pub struct Logging {
    /// The form of the log, which goes to standard error
    #[arg(long, env = "RACKEM_LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// What to log, such as `debug` or `info,openraft=warn`
    // openraft logs an error for every try at a stopped peer.
    #[arg(long, env = "RACKEM_LOG", default_value = "info,openraft=off", value_name = "FILTER")]
    log: String,
}

impl Logging {
    pub fn start(&self) -> Outcome {
        let filter = EnvFilter::try_new(&self.log).map_err(|error| Exit::bad_input(format!("--log: {error}")))?;
        let builder =
            tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).log_internal_errors(false);
        match self.log_format {
            LogFormat::Text => builder.with_ansi(std::io::stderr().is_terminal()).finish().with(NoSyncWarning).init(),
            LogFormat::Json => builder.json().flatten_event(true).finish().with(NoSyncWarning).init(),
        }
        Ok(())
    }
}

/// Drops sled's warning that it cannot run `sync`. The controller hides that program from it on purpose.
struct NoSyncWarning;

impl<S: Subscriber> Layer<S> for NoSyncWarning {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let mut is_that_warning = false;
        if *event.metadata().level() == Level::WARN {
            event.record(&mut |field: &Field, value: &dyn Debug| {
                is_that_warning |= field.name() == "message"
                    && format!("{value:?}").starts_with("sync command before recovery failed");
            });
        }
        !is_that_warning
    }
}

fn exit_with_parent() -> Outcome {
    if std::env::var(PARENT_VARIABLE).ok() == getppid().map(|parent| parent.as_raw_pid().to_string()) {
        set_parent_process_death_signal(Some(Signal::TERM)).map_err(std::io::Error::from)?;
    }
    Ok(())
}

#[derive(Args)]
pub struct Controller {
    /// The folder that `rackem cluster init`, `add` or `restore` made for this controller
    #[arg(long, default_value = CONTROLLER_FOLDER)]
    dir: PathBuf,
    /// Log entries between snapshots
    #[arg(long, default_value_t = 5_000, value_name = "N", value_parser = value_parser!(u64).range(10..=1_000_000))]
    snapshot_every: u64,
    /// Keep the cluster from rising above this feature level, so that an upgrade can be undone
    #[arg(long, default_value_t = FEATURE_LEVEL, value_name = "N", value_parser = value_parser!(u32).range(i64::from(LOWEST_FEATURE_LEVEL)..=i64::from(FEATURE_LEVEL)))]
    max_feature_level: u32,
    /// The settings of topology discovery [default: discovery.toml in --dir, if there is one]
    #[arg(long, value_name = "FILE")]
    discovery: Option<PathBuf>,
    #[command(flatten)]
    logging: Logging,
}

impl Controller {
    pub fn run(self) -> Outcome {
        self.logging.start()?;
        exit_with_parent()?;
        // Every node keeps a connection open.
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).map_err(std::io::Error::from)?;
        let Controller { dir: folder, snapshot_every, max_feature_level, discovery, .. } = self;
        Ok(rackem_server::run(&rackem_server::Options { folder, snapshot_every, max_feature_level, discovery })?)
    }
}

#[derive(Args)]
pub struct NodeDaemon {
    /// The folder that `rackem enrol` or `rackem cluster init` made for this node
    #[arg(long, default_value = NODE_FOLDER)]
    dir: PathBuf,
    /// Run every check once, print what the node has and what is wrong as JSON, and exit with 1 if anything is
    #[arg(long)]
    probe: bool,
    /// Ask this cloud's metadata service for the node's instance id and region
    #[arg(long, env = "RACKEM_CLOUD", value_parser = ["aws", "gcp", "nebius", "nscale", "oci"])]
    cloud: Option<String>,
    /// That service's address, if not the cloud's usual one
    #[arg(long, env = "RACKEM_METADATA_URL", value_name = "URL", requires = "cloud")]
    metadata_url: Option<String>,
    /// A feature that jobs can ask for with --constraint, beside those in node.toml; can be repeated
    #[arg(long = "feature", value_name = "NAME", value_parser = feature)]
    features: Vec<String>,
    /// The type of its GPUs, for jobs' --gpu-type [default: as in node.toml, else the product's name, such as nvidia_gb200]
    #[arg(long, value_name = "TYPE", value_parser = rackem_text::gpu_type::parse)]
    gpu_type: Option<String>,
    #[command(flatten)]
    logging: Logging,
}

fn feature(text: &str) -> Result<String, rackem_text::Error> {
    rackem_text::features::check_feature(text).map(|()| text.to_owned())
}

impl NodeDaemon {
    pub fn run(self) -> Outcome {
        self.logging.start()?;
        let flags = Flags { features: self.features.clone(), gpu_type: self.gpu_type.clone() };
        if self.probe {
            return probe(&self.dir, flags);
        }
        exit_with_parent()?;
        Ok(rackem_node_daemon::run(&self.dir, flags, self.identify()?, rackem_stand_ins::driver)?)
    }

    fn identify(&self) -> Outcome<Option<(String, String)>> {
        let Some(cloud) = &self.cloud else { return Ok(None) };
        let cloud: Cloud = serde_json::from_value(json!(cloud)).map_err(Exit::bad_input)?;
        let params = [("imdsUrl".into(), json!(self.metadata_url)), ("timeout".into(), json!("3s"))];
        let params = Params::trusted(&params.into_iter().collect(), &self.dir);
        let identity = rackem_console::block_on(async {
            cloud.identify(&params).await.map_err(|error| super::topology::exit_for(error.within("--cloud")))
        })?;
        Ok(Some((identity.id, identity.region)))
    }
}

#[derive(Args)]
pub struct LoginDaemon {
    /// The folder that `rackem enrol` made for this login host
    #[arg(long, default_value = LOGIN_FOLDER)]
    dir: PathBuf,
    /// Where to listen. Every user of this host can connect
    #[arg(long, env = "RACKEM_LOGIN_SOCKET", default_value = LOGIN_SOCKET, value_name = "PATH")]
    socket: PathBuf,
    #[command(flatten)]
    logging: Logging,
}

impl LoginDaemon {
    pub async fn run(self) -> Outcome {
        self.logging.start()?;
        Ok(rackem_node_daemon::login::serve(&self.dir, &self.socket).await?)
    }
}

fn probe(folder: &Path, flags: Flags) -> Outcome {
    let (name, found, condition) = rackem_node_daemon::inspect(folder, flags, rackem_stand_ins::driver)?;
    let troubles = condition.troubles.iter().map(|trouble| {
        json!({"severity": rackem_node_daemon::severity_word(trouble), "check": trouble.check, "message": trouble.message})
    });
    show::json(&json!({
        "name": name, "address": found.address, "block": found.block, "fault": condition.fault,
        "cut_off": condition.cut_off, "troubles": troubles.collect::<Vec<_>>(), "advice": condition.advice,
        "gpus": found.gpus.iter().map(|gpu| json!({"uuid": gpu.uuid, "minor": gpu.minor})).collect::<Vec<_>>(),
        "nvlink_domain": found.cluster_uuid.as_ref().map(|uuid| format!("{uuid}.{}", found.clique)),
        "features": found.features, "gpu_type": found.gpu_type,
        "imex_channels": found.imex_channels, "cpus": found.cpus, "memory_bytes": found.memory_bytes,
        "bandwidth_mbit": found.bandwidth_mbit, "isolation": show::isolation(found.isolated),
    }))?;
    let worst = condition
        .fault
        .or(condition.cut_off)
        .or_else(|| condition.troubles.into_iter().next().map(|trouble| trouble.message));
    worst.map_or(Ok(()), |worst| Err(anyhow::anyhow!(worst).into()))
}

/// `None` unless rackem has started this process for its own ends. What a launcher forks stays small without the parser.
pub fn internal() -> Option<Outcome> {
    let words = Vec::from_iter(std::env::args_os().skip(1));
    let (command, arguments) = words.split_first()?;
    Some(match (command.to_str()?, arguments) {
        (launcher::COMMAND, [folder]) => {
            tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).log_internal_errors(false).init();
            launcher::serve(rackem_stand_ins::hosts::before_task(folder.as_ref())).map_err(Into::into)
        }
        (rackem_supervisor::mpi::COMMAND, []) => rackem_mpi::serve().map_err(Into::into),
        (trial::inside::COMMAND, [brief]) => trial::inside::run(&brief.to_string_lossy()).map_err(Into::into),
        (question @ (gate::ADMIT | gate::ADOPT), [folder, user, sshd, remote_host]) => {
            gate::run(question, folder.as_ref(), user, sshd, remote_host).map_err(Into::into)
        }
        (shepherd::COMMAND, arguments) => shepherd::kill(arguments),
        _ => return None,
    })
}
