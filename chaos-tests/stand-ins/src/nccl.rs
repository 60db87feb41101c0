//! A made-up rank of a training job, with the RAS server that NCCL would run in it.
//!
//! The protocol and both formats follow `src/ras/client_support.cc` in NCCL's source, release by release. The ranks
//! meet in a folder. Each launches an all-reduce once all have launched the last, unless the folder has the file
//! `pause`, or `stuck.RANK` for that rank.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use rackem_disk::Survive;
use rustix::net::{AddressFamily, SocketType, sockopt};

const STEP: Duration = Duration::from_millis(50);
/// RAS gives the address on which a process listens for its peers.
const HOST: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// As `NCCL_VERSION_CODE`.
const FIRST_WITH_JSON: u32 = 22_807;
const FIRST_WITH_VALID_JSON: u32 = 22_902;

#[derive(Clone)]
pub struct Job {
    pub folder: PathBuf,
    /// Such as 22707 for 2.27.7.
    pub version: u32,
}

struct Peer {
    rank: u32,
    pid: u32,
    launched: u64,
    is_dead: bool,
}

fn variable<T: std::str::FromStr>(name: &str) -> anyhow::Result<T> {
    std::env::var(name)
        .ok()
        .and_then(|text| text.parse().ok())
        .with_context(|| format!("{name} is not set as in a job"))
}

/// All of a node's ranks share the address.
fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_socket_reuseport(&socket, true)?;
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, 128)?;
    Ok(socket.into())
}

impl Job {
    /// Runs the task's rank until it is killed, or the folder is removed.
    pub fn run(&self) -> anyhow::Result<()> {
        let (rank, size): (u32, u32) = (variable("RANK")?, variable("WORLD_SIZE")?);
        let _for_peers = TcpListener::bind((HOST, 0))?;
        let (clients, job) = (listen(variable("NCCL_RAS_ADDR")?)?, self.clone());
        std::thread::spawn(move || clients.incoming().flatten().for_each(|client| drop(job.serve(client, size))));
        fs::create_dir_all(&self.folder)?;
        let mut launched = 0;
        loop {
            let state = format!("{} {launched}", std::process::id());
            rackem_disk::replace(&self.folder.join(format!("rank.{rank}")), Survive::Crash, state.as_bytes())?;
            std::thread::sleep(STEP);
            let is_held = ["pause".into(), format!("stuck.{rank}")].iter().any(|flag| self.folder.join(flag).exists());
            let peers = self.peers(size);
            let slowest = peers.iter().map(|peer| peer.launched).min().filter(|_| peers.len() == size as usize);
            // A pause begins between two collectives, so a rank still launches one that another has.
            let must_join = self.folder.join("pause").exists() && peers.iter().any(|peer| peer.launched > launched);
            launched += u64::from(must_join || (!is_held && slowest == Some(launched)));
        }
    }

    fn peers(&self, size: u32) -> Vec<Peer> {
        let read = |rank| {
            let state = fs::read_to_string(self.folder.join(format!("rank.{rank}"))).ok()?;
            let (pid, launched) = state.split_once(' ')?;
            // RAS cannot tell a process that is frozen from one that is gone.
            let is_frozen = fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") T "));
            let is_dead = is_frozen || fs::metadata(format!("/proc/{pid}/exe")).is_err();
            Some(Peer { rank, pid: pid.parse().ok()?, launched: launched.parse().ok()?, is_dead })
        };
        (0..size).filter_map(read).collect()
    }

    fn serve(&self, mut client: TcpStream, size: u32) -> io::Result<()> {
        let mut is_json = false;
        for line in BufReader::new(client.try_clone()?).lines() {
            let line = line?;
            match line.to_ascii_lowercase().as_str() {
                command if command.starts_with("client protocol ") => writeln!(client, "SERVER PROTOCOL 2")?,
                "set format json" if self.version >= FIRST_WITH_JSON => {
                    is_json = true;
                    writeln!(client, "OK")?;
                }
                "status" | "verbose status" => {
                    let (dead, living): (Vec<_>, Vec<_>) = self.peers(size).into_iter().partition(|peer| peer.is_dead);
                    let answer = if is_json { self.json(size, &living, &dead) } else { text(size, &living, &dead) };
                    client.write_all(answer.as_bytes())?;
                    // A byte for each answer, by which a test knows that it has been asked.
                    return fs::File::options()
                        .create(true)
                        .append(true)
                        .open(self.folder.join("answers"))?
                        .write_all(b".");
                }
                _ => writeln!(client, "ERROR: Unknown command {line}")?,
            }
        }
        Ok(())
    }

    fn json(&self, size: u32, living: &[Peer], dead: &[Peer]) -> String {
        let rank = |Peer { rank, pid, .. }: &Peer, comma: &str, rest: String| {
            let own = format!(r#""rank": {rank}, "host": "{HOST}", "pid": {pid}, "cuda_dev": 0, "nvml_dev": 0"#);
            format!("        {{\n          {own}{comma}\n          \"status\": {rest}\n        }}")
        };
        let ranks = living.iter().map(|peer| {
            let status = r#"{"init_state": 0, "async_error": 0, "finalize_called": false, "destroy_flag": false, "abort_flag": false}"#;
            let others = r#""Broadcast": 0, "Reduce": 0, "AllGather": 0, "ReduceScatter": 0"#;
            rank(peer, ",", format!(r#"{status}, "collective_counts": {{{others}, "AllReduce": {}}}"#, peer.launched))
        });
        let comma = if self.version >= FIRST_WITH_VALID_JSON { "," } else { "" };
        let missing =
            dead.iter().map(|peer| rank(peer, comma, r#"{"unresponsive": true, "considered_dead": true}"#.into()));
        format!(
            r#"{{
  "nccl_version": "{}.{}.{}", "communicators_count": 1,
  "communicators": [
    {{
      "hash": "0xc0", "secondary_hash": "0x1:0x2", "size": {size}, "ranks_count": {}, "missing_ranks_count": {},
      "ranks": [
{}
      ],
      "missing_ranks": [
{}
      ]
    }}
  ],
  "ras": {{"collection_time_sec": 0.001, "timeouts_count": 0}}
}}
"#,
            self.version / 10_000,
            self.version / 100 % 100,
            self.version % 100,
            living.len(),
            dead.len(),
            Vec::from_iter(ranks).join(",\n"),
            Vec::from_iter(missing).join(",\n"),
        )
    }
}

/// The verbose report, from its table of communicators on.
fn text(size: u32, living: &[Peer], dead: &[Peer]) -> String {
    let mut by_count = BTreeMap::<u64, Vec<&Peer>>::new();
    living.iter().for_each(|peer| by_count.entry(peer.launched).or_default().push(peer));
    let troubles = [(!dead.is_empty()).then_some("INCOMPLETE"), (by_count.len() > 1).then_some("MISMATCH")];
    let troubles = Vec::from_iter(troubles.into_iter().flatten()).join(",");
    let errors = if troubles.is_empty() { "OK" } else { &troubles };
    let process = |peer: &Peer| format!("-- GPU 0 managed by process {} on node {HOST}", peer.pid);
    let mut lines = vec![
        "\nCommunicators... (0.00s)\n=============\n".to_owned(),
        "Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors".into(),
        "    #  in group  per comm  per node  per comm  in group".into(),
        format!("    0         1         1  {size:8}  {size:8}  {:8}   RUNNING  {errors:>6}", living.len()),
        "\nErrors\n======\n".into(),
    ];
    if !dead.is_empty() {
        lines.push("#0-0 (00000000000000c0) INCOMPLETE".into());
        lines.push(format!(
            "  Missing communicator data from {} rank{}",
            dead.len(),
            if dead.len() > 1 { "s" } else { "" }
        ));
        lines.extend(dead.iter().map(|peer| format!("  Rank {} {}", peer.rank, process(peer))));
    }
    lines.push("\nWarnings\n========\n".into());
    if by_count.len() > 1 {
        lines.push("#0-0 (00000000000000c0) MISMATCH".into());
        lines.push("  Communicator ranks have different AllReduce operation counts".into());
        let mut groups = Vec::from_iter(by_count);
        groups.sort_by_key(|(_, peers)| std::cmp::Reverse(peers.len()));
        for (count, peers) in groups {
            let launched = match count {
                0 => "not launched any operations".to_owned(),
                _ => format!("launched up to operation {count}"),
            };
            if let [peer] = peers[..] {
                lines.push(format!("  Rank {} has {launched} {}", peer.rank, process(peer)));
                continue;
            }
            lines.push(format!("  {} ranks have {launched}", peers.len()));
            let outliers = peers.iter().filter(|_| peers.len() * 2 < size as usize);
            lines.extend(outliers.map(|peer| format!("  Rank {} {}", peer.rank, process(peer))));
        }
    }
    lines.join("\n") + "\n"
}
