//! What the PAM module runs at each login: finds the user's job, and asks its supervisor to take the session.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Write;
use std::net::{IpAddr, ToSocketAddrs};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rackem_disk::record;
use rackem_proto::node as pb;
use rackem_supervisor::folder::{self, AttemptFolder};
use rackem_supervisor::{frames, gang, processes};
use tokio::io::Interest;
use tokio::net::UnixStream;

/// The module's two questions. The first changes nothing.
pub const ADMIT: &str = "ssh-admit";
pub const ADOPT: &str = "ssh-adopt";
/// For each supervisor, which may itself wait a little for its job's commit.
const PATIENCE: Duration = Duration::from_secs(10);

struct Candidate {
    job: u64,
    gpus: usize,
    folder: AttemptFolder,
    /// Absent if the job has only one node.
    first_node: Option<FirstNode>,
}

struct FirstNode {
    address: String,
    is_this_one: bool,
}

impl Candidate {
    /// `None` if the launch has ended.
    async fn ask(&self, request: &pb::SshRequest) -> anyhow::Result<Option<pb::SshReply>> {
        // It might yet adopt the session, so no other job is tried.
        let Ok(answer) = tokio::time::timeout(PATIENCE, exchange(&self.folder, request)).await else {
            bail!("job {} does not answer; try again", self.job);
        };
        answer.with_context(|| format!("cannot reach job {}", self.job))
    }
}

async fn exchange(folder: &AttemptFolder, request: &pb::SshRequest) -> std::io::Result<Option<pb::SshReply>> {
    let Some(mut socket) = folder.connect_for_ssh().await? else { return Ok(None) };
    frames::send(&mut socket, request).await?;
    let reply: Option<pb::SshReply> = frames::receive(&mut socket).await;
    if request.adopt.is_some() && reply.as_ref().is_some_and(|reply| reply.refusal.is_none()) {
        pass_namespaces(&socket).await?;
    }
    Ok(reply)
}

/// Hands the job's two namespaces on to the module, whose socket is the standard input.
async fn pass_namespaces(supervisor: &UnixStream) -> std::io::Result<()> {
    for _ in 0..2 {
        let namespace = supervisor.async_io(Interest::READABLE, || frames::receive_file(supervisor)).await?;
        frames::send_file(std::io::stdin(), namespace.as_ref().map(AsFd::as_fd))?;
    }
    Ok(())
}

/// `sshd` is the id of the process that asks.
pub fn run(question: &str, node_folder: &Path, user: &OsStr, sshd: &OsStr, remote_host: &OsStr) -> anyhow::Result<()> {
    let user = user.to_str().context("the user's name is not UTF-8")?;
    let sshd = sshd.to_str().and_then(|id| id.parse().ok()).context("sshd's process id must be a number")?;
    let request = pb::SshRequest { user: user.into(), adopt: (question == ADOPT).then(|| processes::identify(sshd)) };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let reply = runtime.block_on(enter(node_folder, &request, &remote_host.to_string_lossy()))?;
    let mut output = std::io::stdout();
    output.write_all(&for_the_module(reply))?;
    Ok(output.flush()?)
}

/// The newest job first, and of one job's roles that with the GPUs. A group check is nobody's job.
fn candidates(node_folder: &Path, user: &str) -> Vec<Candidate> {
    // No supervisor of an earlier boot answers.
    let launches = folder::entries(&node_folder.join("boots")).flat_map(|boot| folder::attempts_in(&boot));
    let mut found = Vec::from_iter(launches.filter_map(|(id, path)| {
        let folder = AttemptFolder(path);
        let launch = record::load::<pb::Plan>(&folder.plan()).ok()?.launch?;
        let is_theirs = launch.user == user && launch.group_check.is_none();
        let has_several_nodes = gang::first(&launch, 2).len() > 1;
        let first_node = FirstNode { address: launch.master_address, is_this_one: launch.node_rank == 0 };
        let first_node = has_several_nodes.then_some(first_node);
        is_theirs.then_some(Candidate { job: id.job, gpus: launch.gpus.len(), folder, first_node })
    }));
    found.sort_by_key(|candidate| Reverse((candidate.job, candidate.gpus)));
    found
}

fn addresses(host: &str) -> Vec<IpAddr> {
    (host, 0).to_socket_addrs().into_iter().flatten().map(|found| found.ip()).collect()
}

/// The running job whose launcher this login would be: one with several nodes, whose first node it comes from.
///
/// pdsh and its like start a job's ranks through ssh. In another job they would get its GPUs, and outlive their own.
async fn launching_job(candidates: &[Candidate], user: &str, remote_host: &str) -> anyhow::Result<Option<u64>> {
    if candidates.iter().all(|candidate| candidate.job == candidates[0].job) {
        return Ok(None);
    }
    let remote = addresses(remote_host);
    let is_remote = |first: &FirstNode| {
        // Debian resolves a host's own name to a loopback address.
        let is_local = first.is_this_one && remote.iter().any(IpAddr::is_loopback);
        is_local || addresses(&first.address).iter().any(|address| remote.contains(address))
    };
    let question = pb::SshRequest { user: user.into(), adopt: None };
    let mut jobs = BTreeSet::new();
    for candidate in candidates.iter().filter(|candidate| candidate.first_node.as_ref().is_some_and(is_remote)) {
        if candidate.ask(&question).await?.is_some_and(|reply| reply.refusal.is_none()) {
            jobs.insert(candidate.job);
        }
    }
    ensure!(
        jobs.len() <= 1,
        "this login could belong to job {}, which share this node and their first; use `rackem exec` or `srun`",
        Vec::from_iter(jobs.iter().map(u64::to_string)).join(" or ")
    );
    Ok(jobs.pop_first())
}

async fn enter(node_folder: &Path, request: &pb::SshRequest, remote_host: &str) -> anyhow::Result<pb::SshReply> {
    let mut candidates = candidates(node_folder, &request.user);
    if let Some(job) = launching_job(&candidates, &request.user, remote_host).await? {
        candidates.retain(|candidate| candidate.job == job);
    }
    let mut refusals = Vec::new();
    for candidate in candidates {
        let Some(reply) = candidate.ask(request).await? else { continue };
        match &reply.refusal {
            Some(why) => refusals.push(format!("job {} {why}", candidate.job)),
            None => return Ok(reply),
        }
    }
    let advice = refusals.first().map_or("ssh is open only where you have one", String::as_str);
    bail!("{} has no running job on this node: {advice}", request.user)
}

/// Fields that each end in a NUL: the NUMA nodes, and then a `NAME=value` for each variable.
fn for_the_module(reply: pb::SshReply) -> Vec<u8> {
    let nodes = Vec::from_iter(reply.memory_nodes.iter().map(u32::to_string)).join(" ");
    let mut bytes = format!("{nodes}\0").into_bytes();
    for variable in reply.variables {
        bytes.extend([variable.name, vec![b'='], variable.value, vec![0]].concat());
    }
    bytes
}

#[cfg(test)]
mod tests {
    use rackem_disk::Survive;

    use super::*;

    #[test]
    fn a_users_newest_job_is_tried_first_and_a_group_check_never() {
        let node = tempfile::tempdir().unwrap();
        let launches = [
            ("9.1", "ada", 1, None),
            ("10.1", "ada", 4, None),
            ("10.1.1", "ada", 0, None),
            ("11.1", "bob", 1, None),
            ("12.1", "ada", 1, Some(pb::GroupCheck::default())),
        ];
        let boot = node.path().join("boots/1");
        for (name, user, gpus, group_check) in launches {
            let gpus = vec![pb::Gpu::default(); gpus];
            let launch = Some(pb::Launch { user: user.into(), gpus, group_check, ..Default::default() });
            let folder = AttemptFolder(boot.join(name));
            std::fs::create_dir_all(&folder.0).unwrap();
            record::save(&folder.plan(), Survive::Crash, &pb::Plan { launch, ..Default::default() }).unwrap();
        }
        let tried = Vec::from_iter(candidates(node.path(), "ada").into_iter().map(|candidate| candidate.folder.0));
        assert_eq!(tried, ["10.1", "10.1.1", "9.1"].map(|name| boot.join(name)));

        // A plan whose supervisor has ended lets nobody in.
        let [user, sshd, remote_host] = ["ada", "1", "192.0.2.1"].map(OsStr::new);
        let refusal = run(ADMIT, node.path(), user, sshd, remote_host).unwrap_err().to_string();
        assert!(refusal.starts_with("ada has no running job on this node"), "{refusal}");
    }

    /// A launch of ada's on the node `b`, with a stand-in for its supervisor, which gives the job's id as a NUMA node.
    fn start(node: &Path, job: u32, hostlist: &str, first_address: &str, refusal: Option<&'static str>) {
        let folder = AttemptFolder(node.join(format!("boots/1/{job}.1")));
        std::fs::create_dir_all(&folder.0).unwrap();
        let launch = Some(pb::Launch {
            user: "ada".into(),
            hostlist: hostlist.into(),
            master_address: first_address.into(),
            node_rank: u32::from(!hostlist.starts_with('b')),
            ..Default::default()
        });
        record::save(&folder.plan(), Survive::Crash, &pb::Plan { launch, ..Default::default() }).unwrap();
        let listener = folder.listen_for_ssh().unwrap();
        tokio::spawn(async move {
            while let Ok((mut socket, _)) = listener.accept().await {
                frames::receive::<pb::SshRequest>(&mut socket).await.unwrap();
                let reply =
                    pb::SshReply { memory_nodes: vec![job], refusal: refusal.map(String::from), ..Default::default() };
                frames::send(&mut socket, &reply).await.unwrap();
            }
        });
    }

    #[tokio::test]
    async fn a_login_from_a_jobs_first_node_joins_that_job_and_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let (node, request) = (folder.path(), pb::SshRequest { user: "ada".into(), adopt: None });
        // These are only compared, and never dialled.
        let [a, b, login_host] = ["192.0.2.1", "192.0.2.2", "192.0.2.9"];
        start(node, 1, "a,b", a, None);
        start(node, 2, "b,c", b, None);
        start(node, 3, "a,b", a, Some("is stopping"));
        start(node, 4, "b", b, None);
        for (remote_host, job) in [(a, 1), (b, 2), ("127.0.0.1", 2), (login_host, 4)] {
            assert_eq!(enter(node, &request, remote_host).await.unwrap().memory_nodes, [job], "{remote_host}");
        }

        start(node, 5, "a,b", a, None);
        let refusal = enter(node, &request, a).await.unwrap_err().to_string();
        assert!(refusal.contains("job 1 or 5,"), "{refusal}");
    }
}
