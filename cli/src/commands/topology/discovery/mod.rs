//! `topology generate`, `serve`, `refresh`, `history` and `diff`.

mod history;
mod remote;

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::{Args, Subcommand};
use rackem_discovery::service::{Files, Service};
use rackem_discovery::{Error, MAX_REQUEST_BYTES, Request, Settings};
use rackem_disk::lock::FolderLock;
use rackem_server::discovery::alone;

use crate::commands::daemons::Logging;
use rackem_console::exit::{Exit, Outcome, REFUSED};
use rackem_console::show;
use rackem_console::signals::StopSignals;

#[derive(Subcommand)]
pub enum Discovery {
    /// Ask a provider once, and print an engine's output. It needs no cluster
    Generate(Generate),
    /// Keep a topology up to date and serve Topograph's API, with no controller
    Serve(Box<Serve>),
    /// Have the cluster discover its topology now, and wait for the result
    Refresh(history::Refresh),
    /// List the versions that discovery has found, or print one
    History(history::History),
    /// Show what differs between two versions
    Diff(history::Diff),
}

impl Discovery {
    pub async fn run(self) -> Outcome {
        match self {
            Discovery::Generate(generate) => generate.run().await,
            Discovery::Serve(serve) => serve.run().await,
            Discovery::Refresh(refresh) => refresh.run().await,
            Discovery::History(history) => history.run().await,
            Discovery::Diff(diff) => diff.run().await,
        }
    }
}

pub fn exit_for(error: Error) -> Exit {
    if error.status == 400 { Exit::bad_input(error) } else { Exit::new(REFUSED, error) }
}

/// A service on a folder, which is this process's while the lock is held, or on none.
fn open(config: Option<&Path>, folder: Option<&Path>) -> Outcome<(Arc<Service>, Option<FolderLock>)> {
    let settings = Settings::load(config, folder).map_err(exit_for)?;
    folder.map(rackem_disk::private_folder).transpose()?;
    let lock = folder.map(FolderLock::take).transpose()?;
    let store = folder.map(Files::open).transpose().map_err(exit_for)?.unwrap_or_default();
    Ok((Service::new(settings, Some(Arc::new(remote::Remote::default())), Arc::new(store), Default::default()), lock))
}

#[derive(Args)]
pub struct Generate {
    /// A body for /v1/generate, whose file names start from its own folder; - reads standard input
    #[arg(long, value_name = "FILE", required_unless_present_any = ["provider", "config", "dir"])]
    request: Option<PathBuf>,
    /// In place of the request's
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,
    /// In place of the request's
    #[arg(long, value_name = "NAME")]
    engine: Option<String>,
    /// A discovery.toml, for what the request leaves out [default: that in --dir, if there is one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Keep a history here, so that names stay put and a shrunken result is refused
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Take the result even if it is empty or much smaller than the last
    #[arg(long)]
    accept_shrink: bool,
}

impl Generate {
    fn request(&self) -> Outcome<Request> {
        let Some(path) = &self.request else { return Ok(Request::default()) };
        let bytes = if path == Path::new("-") {
            let mut bytes = Vec::new();
            std::io::stdin().take(MAX_REQUEST_BYTES as u64 + 1).read_to_end(&mut bytes)?;
            bytes
        } else {
            rackem_disk::read_limited(path, MAX_REQUEST_BYTES).map_err(Exit::bad_input)?
        };
        Request::parse(&bytes).map_err(|error| error.within(path.display())).map_err(exit_for)
    }

    async fn run(self) -> Outcome {
        let mut request = self.request()?;
        request.accept_shrink |= self.accept_shrink;
        for (choice, name) in [(&mut request.provider, self.provider), (&mut request.engine, self.engine)] {
            choice.name = name.map(|name| name.to_lowercase()).or(choice.name.take());
        }
        let folder = std::path::absolute(self.request.unwrap_or("-".into()))?.with_file_name("");
        let (service, _lock) = open(self.config.as_deref(), self.dir.as_deref())?;
        let mut stop = StopSignals::listen()?;
        // Dropping the run ends the programs that it has started.
        let published = tokio::select! {
            published = service.generate(&request, &folder) => published.map_err(exit_for)?,
            () = stop.next() => return Err(Exit::new(REFUSED, "interrupted")),
        };
        published.warnings.into_iter().for_each(show::warn);
        Ok(std::io::stdout().write_all(published.answer.as_bytes())?)
    }
}

#[derive(Args)]
pub struct Serve {
    /// Holds the history, the tokens and the certificate authority, and perhaps discovery.toml
    #[arg(long, value_name = "DIR", default_value = "/var/lib/rackem/topology")]
    dir: PathBuf,
    /// The settings [default: discovery.toml in --dir, if there is one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[arg(long, value_name = "ADDRESS", default_value = "0.0.0.0:49021")]
    listen: SocketAddr,
    /// Another name by which clients reach this machine, for its certificate
    #[arg(long = "host", value_name = "NAME", conflicts_with = "cert")]
    hosts: Vec<String>,
    /// A certificate of your own, as PEM [default: one that ca.pem in --dir vouches for]
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
    /// Holds the token that may generate [default: `token` in --dir, made if missing]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Holds the token that may only read results and metrics [default: `read-token` in --dir, made if missing]
    #[arg(long, value_name = "FILE")]
    read_token_file: Option<PathBuf>,
    #[command(flatten)]
    logging: Logging,
}

impl Serve {
    async fn run(self) -> Outcome {
        let Serve { dir: folder, config, listen, hosts, cert, key, token_file, read_token_file, logging } = self;
        logging.start()?;
        let mut stop = StopSignals::listen()?;
        let (service, _lock) = open(config.as_deref(), Some(&folder))?;
        service.check().map_err(exit_for)?;
        let options = alone::Options { folder, listen, identity: cert.zip(key), hosts, token_file, read_token_file };
        let listening = options.listen().await?;
        let token = options.token_file.unwrap_or_else(|| options.folder.join("token"));
        show::note(format_args!("rackem: the token for /v1/generate is in {}", token.display()));
        // The service goes on if nobody reads this.
        let _ = show::line(format_args!("https://{}", listening.address()?));
        tokio::select! {
            () = listening.serve(service) => {}
            () = stop.next() => {}
        }
        Ok(())
    }
}
