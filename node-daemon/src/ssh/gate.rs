//! What the PAM module runs at each login: finds the user's job, and asks its supervisor to take the session.

use std::cmp::Reverse;
use std::ffi::OsStr;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use rackem_disk::record;
use rackem_proto::node as pb;
use rackem_supervisor::folder::{self, AttemptFolder};
use rackem_supervisor::{frames, processes};

/// The module's two questions. The first changes nothing.
pub const ADMIT: &str = "ssh-admit";
pub const ADOPT: &str = "ssh-adopt";
/// For each supervisor, which may itself wait a little for its job's commit.
const PATIENCE: Duration = Duration::from_secs(10);

struct Candidate {
    job: u64,
    gpus: usize,
    folder: AttemptFolder,
}

/// `sshd` is the id of the process that asks.
pub fn run(question: &str, node_folder: &Path, user: &OsStr, sshd: &OsStr) -> anyhow::Result<()> {
    let user = user.to_str().context("the user's name is not UTF-8")?;
    let sshd = sshd.to_str().and_then(|id| id.parse().ok()).context("the last argument must be a process id")?;
    let request = pb::SshRequest { user: user.into(), adopt: (question == ADOPT).then(|| processes::identify(sshd)) };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let reply = runtime.block_on(enter_newest(node_folder, &request))?;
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
        is_theirs.then_some(Candidate { job: id.job, gpus: launch.gpus.len(), folder })
    }));
    found.sort_by_key(|candidate| Reverse((candidate.job, candidate.gpus)));
    found
}

async fn enter_newest(node_folder: &Path, request: &pb::SshRequest) -> anyhow::Result<pb::SshReply> {
    let mut refusals = Vec::new();
    for Candidate { job, folder, .. } in candidates(node_folder, &request.user) {
        // It might yet adopt the session, so no other job is tried.
        let Ok(answer) = tokio::time::timeout(PATIENCE, ask(&folder, request)).await else {
            bail!("job {job} does not answer; try again");
        };
        let Some(reply) = answer.with_context(|| format!("cannot reach job {job}"))? else { continue };
        match &reply.refusal {
            Some(why) => refusals.push(format!("job {job} {why}")),
            None => return Ok(reply),
        }
    }
    let advice = refusals.first().map_or("ssh is open only where you have one", String::as_str);
    bail!("{} has no running job on this node: {advice}", request.user)
}

/// `None` if the launch has ended.
async fn ask(folder: &AttemptFolder, request: &pb::SshRequest) -> std::io::Result<Option<pb::SshReply>> {
    let Some(mut socket) = folder.connect_for_ssh().await? else { return Ok(None) };
    frames::send(&mut socket, request).await?;
    Ok(frames::receive(&mut socket).await)
}

/// Fields that each end in a NUL: the supervisor, the NUMA nodes, and then a `NAME=value` for each variable.
fn for_the_module(reply: pb::SshReply) -> Vec<u8> {
    let nodes = Vec::from_iter(reply.memory_nodes.iter().map(u32::to_string)).join(" ");
    let mut bytes = format!("{}\0{nodes}\0", reply.supervisor).into_bytes();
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
        let refusal = run(ADMIT, node.path(), OsStr::new("ada"), OsStr::new("1")).unwrap_err().to_string();
        assert!(refusal.starts_with("ada has no running job on this node"), "{refusal}");
    }
}
