//! `port-forward`: local ports that lead to ports on one of a job's nodes, for as long as the job lasts.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use futures_util::future::select_all;
use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryStreamExt};
use rackem_client::api::{Job, JobState};
use rackem_client::{Client, Code, Error, Forward, ForwardOptions, JobRef};
use rackem_console::attend::narrate;
use rackem_console::exit::{Exit, Outcome, REFUSED, UNKNOWN};
use rackem_console::show;
use rackem_proto::PORT_CONNECTIONS;
use rustix::net::sockopt::set_socket_linger;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::Reading;

const PAIRS: usize = 64;
/// Once the job has ended, for its last bytes to reach their readers.
const LAST_BYTES_PATIENCE: Duration = Duration::from_secs(5);
/// After a failure to accept, such as a lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct PortForward {
    /// A job, or a task of an array, such as 12_3
    id: JobRef,
    /// A port here, and the one on the node's loopback that it leads to. One number is both, and a LOCAL of 0 is any free port
    #[arg(required = true, value_name = "LOCAL:REMOTE", value_parser = pair)]
    ports: Vec<Pair>,
    /// Go to a node of this role [default: the role that has --node, else the first]
    #[arg(long, value_name = "NAME")]
    role: Option<String>,
    /// Go to this one of the job's nodes
    #[arg(long, value_name = "NAME", conflicts_with = "rank", value_parser = NonEmptyStringValueParser::new())]
    node: Option<String>,
    /// Go to the node of the task with this rank; in a batch job or an allocation, to the node with this rank [default: 0]
    #[arg(long, value_name = "R")]
    rank: Option<u32>,
    /// Listen on this address. Whoever can reach it connects as the job's user
    #[arg(long, value_name = "IP", default_value_t = IpAddr::V4(Ipv4Addr::LOCALHOST))]
    address: IpAddr,
    #[command(flatten)]
    reading: Reading,
}

#[derive(Debug, Clone, Copy, PartialEq)]
struct Pair {
    local: u16,
    remote: u16,
}

fn pair(text: &str) -> Result<Pair, String> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    // `:8888` is kubectl's way to ask for any free port.
    let local = if local.is_empty() { "0" } else { local };
    match (local.parse::<u16>(), remote.parse::<u16>()) {
        (Ok(local), Ok(remote @ 1..)) => Ok(Pair { local, remote }),
        _ => Err("write PORT or LOCAL:REMOTE, with ports from 1 to 65535; LOCAL may also be 0".into()),
    }
}

struct Listener {
    socket: TcpListener,
    local: SocketAddr,
    remote: u16,
}

impl Listener {
    async fn bind(address: IpAddr, Pair { local, remote }: Pair) -> Outcome<Listener> {
        let asked = SocketAddr::new(address, local);
        let socket = TcpListener::bind(asked).await.map_err(|error| {
            Exit::new(REFUSED, format!("cannot listen on {asked}: {error}; 0:{remote} takes any free port"))
        })?;
        Ok(Listener { local: socket.local_addr()?, socket, remote })
    }
}

/// The next connection to any of them, and the port that it is for.
async fn accept(listeners: &[Listener]) -> io::Result<(TcpStream, u16)> {
    let (accepted, place, _) = select_all(listeners.iter().map(|listener| Box::pin(listener.socket.accept()))).await;
    let (socket, _) = accepted?;
    socket.set_nodelay(true)?;
    // Until all has passed, closing resets the connection, so that a part is not taken for the whole.
    set_socket_linger(&socket, Some(Duration::ZERO))?;
    Ok((socket, listeners[place].remote))
}

/// Says what has gone wrong with connections. A browser repeats its tries, so each trouble is said once in a row.
#[derive(Default)]
struct Troubles(Option<String>);

impl Troubles {
    fn tell(&mut self, trouble: String) {
        if self.0.as_ref() != Some(&trouble) {
            show::note(format_args!("rackem: {trouble}"));
        }
        self.0 = Some(trouble);
    }
}

enum Ending {
    /// It was closed, or given up on this host.
    Closed,
    Failed(String),
    /// No later connection would fare better.
    Forbidden(Error),
}

async fn serve(forward: &Forward, mut socket: TcpStream, port: u16, mut is_running: watch::Receiver<bool>) -> Ending {
    if is_running.wait_for(|is_running| *is_running).await.is_err() {
        return Ending::Closed;
    }
    let connection = match forward.connect(port).await {
        Ok(connection) => connection,
        Err(error @ Error::Refused { code: Code::Unauthenticated | Code::PermissionDenied, .. }) => {
            return Ending::Forbidden(error);
        }
        Err(error) => return Ending::Failed(error.to_string()),
    };
    match connection.carry(&mut socket).await {
        Ok(()) => {
            let _ = set_socket_linger(&socket, None);
            Ending::Closed
        }
        Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {
            Ending::Failed(format!("a connection to port {port} has broken: {error}"))
        }
        Err(_) => Ending::Closed,
    }
}

/// Keeps `is_running` true to the job, until that has finished.
async fn follow(client: &Client, id: u64, forward: &Forward, is_running: watch::Sender<bool>) -> Outcome<Job> {
    let (mut changes, mut told) = (client.watch(id), None);
    while let Some(job) = changes.try_next().await? {
        if job.state().is_finished() {
            return Ok(job);
        }
        is_running.send_replace(job.state() == JobState::Running);
        if job.state() == JobState::Running && told.replace(job.attempt) != Some(job.attempt) {
            // This attempt may lack the node. An outage is no reason to end.
            if let Err(error @ Error::Refused { .. }) = forward.check().await {
                // The job may have ended since the watch saw it run.
                let ended = client.job(id).await.ok().map(|read| read.value).filter(|now| now.state().is_finished());
                return ended.ok_or_else(|| error.into());
            }
            show::note(format_args!("rackem: forwarding to attempt {} of job {id}; Ctrl-C ends this", job.attempt));
        }
    }
    Err(Exit::new(UNKNOWN, "the job's end is unknown"))
}

fn farewell(job: &Job) -> Exit {
    let status = if job.state() == JobState::Completed { 0 } else { REFUSED };
    let state = show::job::state(job).replace('_', " ");
    let cause = if job.reason().is_empty() { String::new() } else { format!(" ({})", job.reason()) };
    Exit::new(status, format!("job {} has ended: it is {state}{cause}", job.id))
}

impl PortForward {
    pub async fn run(self) -> Outcome {
        if self.ports.len() > PAIRS {
            return Err(Exit::bad_input(format!("there are {} ports, and the limit is {PAIRS}", self.ports.len())));
        }
        let client = self.reading.reach.client()?;
        let id = client.job_id(self.id).await?;
        let mut options = ForwardOptions::default();
        (options.role, options.node, options.rank) = (self.role.clone(), self.node.clone(), self.rank.unwrap_or(0));
        let forward = client.forward(id, options);
        forward.check().await?;
        let listeners = self.listen().await?;

        let is_running = watch::Sender::new(false);
        let running = is_running.subscribe();
        let mut end = pin!(follow(&client, id, &forward, is_running));
        let mut narration = pin!(narrate(&client, id, "rackem"));
        let (mut open, mut troubles) = (FuturesUnordered::new(), Troubles::default());
        let job = loop {
            tokio::select! {
                job = &mut end => break job?,
                () = &mut narration => return Ok(()),
                accepted = accept(&listeners) => match accepted {
                    Ok((socket, port)) if open.len() < PORT_CONNECTIONS => {
                        open.push(serve(&forward, socket, port, running.clone()));
                    }
                    Ok(_) => troubles.tell(format!("a connection was refused, since {PORT_CONNECTIONS} are open")),
                    Err(error) => {
                        troubles.tell(format!("cannot accept a connection: {error}"));
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                },
                Some(ending) = open.next() => match ending {
                    Ending::Closed => troubles = Troubles::default(),
                    Ending::Failed(cause) => troubles.tell(cause),
                    Ending::Forbidden(error) => return Err(error.into()),
                },
            }
        };
        let _ = tokio::time::timeout(LAST_BYTES_PATIENCE, open.count()).await;
        Err(farewell(&job))
    }

    /// Binds every port, and prints them.
    async fn listen(&self) -> Outcome<Vec<Listener>> {
        let mut listeners = Vec::new();
        for pair in &self.ports {
            listeners.push(Listener::bind(self.address, *pair).await?);
        }
        if self.reading.json {
            let address = self.address.to_string();
            let entry = |one: &Listener| json!({"address": address, "local": one.local.port(), "remote": one.remote});
            show::json(&Value::from_iter(listeners.iter().map(entry)))?;
        } else {
            let row = |one: &Listener| vec![one.local.to_string(), one.remote.to_string()];
            show::table(&["LOCAL", "REMOTE"], listeners.iter().map(row))?;
        }
        Ok(listeners)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_is_two_ports_or_one() {
        for (text, local, remote) in [("80", 80, 80), ("1:65535", 1, 65535), ("0:80", 0, 80), (":80", 0, 80)] {
            assert_eq!(pair(text), Ok(Pair { local, remote }));
        }
        for text in ["", "0", "80:0", "80:", "65536", "-1", "http", "80:example.org:80", "example.org:80"] {
            assert!(pair(text).is_err(), "{text}");
        }
    }
}
