//! The files that tasks touch to show that they are making progress: the supervisor makes them, and the daemon watches.
//!
//! Each is its user's, in a folder that is the daemon's, so nothing else can be put in its place.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use rackem_proto::node as pb;

use crate::first_step;

/// Nodes look at their files and report at different moments, which this much covers.
const SKEW: Duration = Duration::from_secs(5);

/// A name that nobody can have taken first in a folder that is open to all.
pub fn choose_folder(parent: &Path) -> String {
    parent.join(format!("rackem-heartbeats-{:016x}", rand::random::<u64>())).display().to_string()
}

pub fn path(plan: &pb::Plan, rank: u32) -> Option<PathBuf> {
    Some(Path::new(plan.heartbeat_folder.as_ref()?).join(rank.to_string()))
}

fn files(plan: &pb::Plan) -> impl Iterator<Item = (u32, PathBuf)> {
    plan.launch.iter().flat_map(first_step::seats).filter_map(|rank| Some((rank, path(plan, rank)?)))
}

pub fn create(plan: &pb::Plan, owner: Option<&pb::Account>) -> anyhow::Result<()> {
    let Some(folder) = &plan.heartbeat_folder else { return Ok(()) };
    let make = || {
        DirBuilder::new().mode(0o700).create(folder)?;
        for (_, path) in files(plan) {
            let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
            // So even a daemon that starts later can tell whether it has been touched.
            file.set_modified(SystemTime::UNIX_EPOCH)?;
            fchown(&file, owner.map(|owner| owner.uid), owner.map(|owner| owner.gid))?;
        }
        fs::set_permissions(folder, Permissions::from_mode(0o711))
    };
    make().with_context(|| format!("cannot create the heartbeat files in {folder}"))
}

/// A task that has ended is not silent.
pub fn retire(plan: &pb::Plan, rank: u32) {
    let _ = path(plan, rank).map(fs::remove_file);
}

/// A step that may have touched the node's file has ended, so that counts as untouched again.
pub fn reset(plan: &pb::Plan) {
    for (_, path) in files(plan) {
        let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::UNIX_EPOCH));
    }
}

pub fn remove(plan: &pb::Plan) {
    let _ = plan.heartbeat_folder.as_ref().map(fs::remove_dir_all);
}

/// When each file was last seen to change. Its times are compared only with each other, since the wall clock can jump.
pub struct Pulses {
    files: Vec<(u32, PathBuf)>,
    last: BTreeMap<u32, ([i64; 4], Instant)>,
}

impl Pulses {
    pub fn new(plan: &pb::Plan) -> Pulses {
        Pulses { files: files(plan).collect(), last: BTreeMap::new() }
    }

    /// Looks at the files, and gives the ranks that have touched theirs, but not within the timeout.
    pub fn silent(&mut self, timeout: Duration, now: Instant) -> Vec<u32> {
        let seen = self.files.iter().filter_map(|(rank, path)| {
            let file = path.symlink_metadata().ok().filter(|file| (file.mtime(), file.mtime_nsec()) != (0, 0))?;
            let stamp = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
            Some((*rank, self.last.get(rank).copied().filter(|(last, _)| *last == stamp).unwrap_or((stamp, now))))
        });
        self.last = seen.collect();
        self.untouched_for(timeout, now)
    }

    /// The ranks that were silent at the last look, or so nearly that another node may report the same silence first.
    pub fn fading(&self, timeout: Duration, now: Instant) -> Vec<u32> {
        self.untouched_for(timeout - SKEW.min(timeout / 2), now)
    }

    fn untouched_for(&self, timeout: Duration, now: Instant) -> Vec<u32> {
        self.last.iter().filter(|(_, (_, changed))| now - *changed >= timeout).map(|(rank, _)| *rank).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_living_task_that_has_touched_its_file_can_fall_silent() {
        let parent = tempfile::tempdir().unwrap();
        let first_step = Some(pb::Step { tasks_per_node: 4, ..Default::default() });
        let launch = Some(pb::Launch { node_rank: 1, first_step, ..Default::default() });
        let plan = pb::Plan { launch, heartbeat_folder: Some(choose_folder(parent.path())), ..Default::default() };
        create(&plan, None).unwrap();
        // By the wall clock, these times are long ago and going backwards.
        let touch = |rank, second| {
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
            File::open(path(&plan, rank).unwrap()).unwrap().set_modified(time).unwrap()
        };
        let (start, timeout, mut pulses) = (Instant::now(), Duration::from_secs(60), Pulses::new(&plan));
        [4, 5, 6].into_iter().for_each(|rank| touch(rank, 9));
        assert_eq!(pulses.silent(timeout, start), [0u32; 0]);
        assert_eq!(pulses.fading(timeout, start + timeout / 2), [0u32; 0]);
        assert_eq!(pulses.fading(timeout, start + timeout - SKEW), [4, 5, 6]);
        touch(4, 8);
        retire(&plan, 6);
        assert_eq!(pulses.silent(timeout, start + timeout), [5]);
        touch(5, 7);
        assert_eq!(pulses.silent(timeout, start + timeout * 2), [4]);
        assert_eq!(Pulses::new(&plan).silent(timeout, start + timeout * 2), [0u32; 0]);

        remove(&plan);
        assert_eq!(parent.path().read_dir().unwrap().count(), 0);
    }
}
