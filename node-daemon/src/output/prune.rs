//! Removes the output of attempts that have ended, when it is old or takes too much room.
//!
//! Room is taken from the users who hold the most, and from the starts of their longest streams. So a chatty
//! job pays for itself, and a short log stays until it is old. So does all output whose index names no user, as
//! those of feature level 2 do not: nobody can be charged for it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rackem_disk::record;
use rackem_proto::node as pb;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::{HOLE_BYTES, half_of_total, punch};
use crate::host::Host;
use rackem_supervisor::Id;
use rackem_supervisor::folder::{self, OUTPUT_INDEX};

/// No stream is cut to less. Its user's oldest attempts are removed instead.
const TAIL_BYTES: u64 = 2 * HOLE_BYTES;
const SWEEP_FASTEST: Duration = Duration::from_secs(1);
const SWEEP_SLOWEST: Duration = Duration::from_secs(3_600);

/// The output of one attempt.
struct Kept {
    folder: PathBuf,
    ended: SystemTime,
    /// `None` if its index cannot be read, and so neither can the output.
    user: Option<String>,
    /// What its folder and its short files take.
    fixed: u64,
    /// The streams that can be cut, with what each takes.
    long: Vec<(PathBuf, u64)>,
}

impl Kept {
    fn measure(folder: PathBuf) -> Option<Kept> {
        let metadata = folder.metadata().ok()?;
        let (mut fixed, mut long) = (metadata.blocks() * 512, Vec::new());
        for path in folder::entries(&folder) {
            let bytes = path.metadata().map_or(0, |file| file.blocks() * 512);
            let is_stream = path.extension().is_some_and(|end| end == "out" || end == "err");
            if is_stream && bytes > TAIL_BYTES {
                long.push((path, bytes));
            } else {
                fixed += bytes;
            }
        }
        let user = record::load::<pb::OutputIndex>(&folder.join(OUTPUT_INDEX)).ok().map(|index| index.user);
        // The index is replaced as the attempt ends, which touches the folder.
        Some(Kept { folder, ended: metadata.modified().ok()?, user, fixed, long })
    }

    fn bytes(&self) -> u64 {
        self.fixed + self.long.iter().map(|(_, bytes)| bytes).sum::<u64>()
    }

    /// What it takes with every stream cut as short as it may be.
    fn least_bytes(&self) -> u64 {
        self.fixed + self.long.len() as u64 * TAIL_BYTES
    }

    /// Whether it counts towards the room, and may be cut to make some.
    fn is_charged(&self) -> bool {
        self.user.as_deref() != Some("")
    }

    fn remove(&self) {
        if let Err(error) = fs::remove_dir_all(&self.folder) {
            tracing::warn!(path = %self.folder.display(), %error, "cannot remove old output");
        }
    }
}

/// Adds up what attempts leave as they are released, and looks at all of it only when that is too much, or time has passed.
pub async fn prune(host: Arc<Host>, mut reports: watch::Receiver<Option<pb::Report>>) {
    let interval = Duration::from(host.settings.output_retention).clamp(SWEEP_FASTEST, SWEEP_SLOWEST);
    let (mut used, mut held, mut next_sweep) = (0, BTreeSet::new(), Instant::now());
    loop {
        let now_held: BTreeSet<Id> =
            reports.borrow_and_update().iter().flat_map(|report| &report.held).map(|held| held.id.into()).collect();
        let released: Vec<Id> = held.difference(&now_held).copied().collect();
        held = now_held;
        let is_due = Instant::now() >= next_sweep;
        if is_due {
            next_sweep = Instant::now() + interval;
        }
        if is_due || !released.is_empty() {
            let host = host.clone();
            let account = move || {
                let added = released.iter().filter_map(|id| Kept::measure(host.output().join(id.to_string())));
                let used = used + added.filter(Kept::is_charged).map(|kept| kept.bytes()).sum::<u64>();
                if is_due || used > room(&host, used) { sweep(&host) } else { used }
            };
            used = spawn_blocking(account).await.unwrap_or(used);
        }
        if let Ok(Err(_)) = tokio::time::timeout_at(next_sweep.into(), reports.changed()).await {
            return;
        }
    }
}

/// How much may be kept, when `used` is.
fn room(host: &Host, used: u64) -> u64 {
    let disk = super::disk(host);
    let most = half_of_total(host, disk);
    // On a disk that other files fill, half of what is left is for running attempts. But a job that fills
    // the disk for a moment must not wipe out everyone's output.
    let left = (disk.free + used).saturating_sub(super::reserve(disk));
    (left / 2).clamp(most / 16, most)
}

/// Gives what is kept afterwards, at most.
fn sweep(host: &Host) -> u64 {
    let retention = Duration::from(host.settings.output_retention);
    let ended = folder::attempts_in(&host.output()).filter(|(id, _)| !host.attempt(*id).0.exists());
    let kept = expire(ended.filter_map(|(_, path)| Kept::measure(path)), retention);
    let used = kept.iter().map(Kept::bytes).sum();
    let room = room(host, used);
    if used <= room {
        return used;
    }
    // With a tenth to spare, the next attempt to end does not cause another sweep.
    let target = room / 10 * 9;
    tracing::info!(used, target, "pruning the output of attempts that have ended");
    shrink(kept, target);
    target
}

/// Removes what is old, and gives the rest that is charged.
fn expire(all: impl Iterator<Item = Kept>, retention: Duration) -> Vec<Kept> {
    let (expired, mut kept): (Vec<Kept>, Vec<Kept>) =
        all.partition(|kept| kept.ended.elapsed().is_ok_and(|age| age > retention));
    expired.iter().for_each(Kept::remove);
    kept.retain(Kept::is_charged);
    kept
}

fn shrink(all: Vec<Kept>, room: u64) {
    let mut by_user = BTreeMap::<Option<String>, Vec<Kept>>::new();
    for kept in all {
        by_user.entry(kept.user.clone()).or_default().push(kept);
    }
    let each = fair_cap(by_user.values().map(|own| own.iter().map(Kept::bytes).sum()).collect(), room);
    by_user.into_values().for_each(|own| shrink_one_users(own, each));
}

fn shrink_one_users(mut own: Vec<Kept>, room: u64) {
    own.sort_by_key(|kept| std::cmp::Reverse(kept.ended));
    let mut least: u64 = own.iter().map(Kept::least_bytes).sum();
    while least > room
        && let Some(oldest) = own.pop()
    {
        least -= oldest.least_bytes();
        oldest.remove();
    }
    let fixed: u64 = own.iter().map(|kept| kept.fixed).sum();
    let each = fair_cap(own.iter().flat_map(|kept| &kept.long).map(|(_, bytes)| *bytes).collect(), room - fixed);
    for kept in own {
        let mut too_long = kept.long.iter().filter(|(_, bytes)| *bytes > each);
        if too_long.try_for_each(|(path, _)| keep_last(path, each)).is_err() {
            kept.remove();
        }
    }
}

fn keep_last(path: &Path, bytes: u64) -> std::io::Result<()> {
    let file = File::options().write(true).open(path)?;
    match file.metadata()?.len().saturating_sub(bytes).next_multiple_of(HOLE_BYTES) {
        0 => Ok(()),
        end => punch(&file, end),
    }
}

/// The highest cap on each size under which they add up to `room` at most.
fn fair_cap(mut sizes: Vec<u64>, mut room: u64) -> u64 {
    sizes.sort_unstable();
    for (place, &size) in sizes.iter().enumerate() {
        let each = room / (sizes.len() - place) as u64;
        if size > each {
            return each;
        }
        room -= size;
    }
    u64::MAX
}

#[cfg(test)]
mod tests {
    use rackem_disk::Survive;

    use super::*;

    const KIB: u64 = 1 << 10;

    /// Takes each attempt's user and KiB of output, oldest first, and gives the KiB that each keeps.
    fn shrunk(attempts: &[(&str, u64)], room: u64) -> Vec<Option<u64>> {
        let output = tempfile::tempdir().unwrap();
        let folder = |place: usize| output.path().join(format!("{place}.1"));
        let write = |(place, &(user, kib)): (usize, &(&str, u64))| {
            fs::create_dir(folder(place)).unwrap();
            let index = pb::OutputIndex { user: user.into(), ..Default::default() };
            record::save(&folder(place).join(OUTPUT_INDEX), Survive::Crash, &index).unwrap();
            fs::write(folder(place).join("0.0.out"), vec![b'x'; (kib * KIB) as usize]).unwrap();
            let ended = SystemTime::UNIX_EPOCH + Duration::from_secs(place as u64);
            Kept { ended, ..Kept::measure(folder(place)).unwrap() }
        };
        shrink(expire(attempts.iter().enumerate().map(write), Duration::MAX), room * KIB);

        let charged = folder::entries(output.path()).filter_map(Kept::measure).filter(Kept::is_charged);
        let used: u64 = charged.map(|kept| kept.bytes()).sum();
        assert!(used <= room * KIB, "{used} bytes are kept");
        let left = |place| {
            let bytes = fs::read(folder(place).join("0.0.out")).ok()?;
            Some(bytes.iter().rev().take_while(|byte| **byte == b'x').count() as u64 / KIB)
        };
        (0..attempts.len()).map(left).collect()
    }

    #[test]
    fn a_chatty_job_pays_for_itself() {
        let left = shrunk(&[("ada", 512), ("bo", 4), ("bo", 4_096)], 2_048);
        assert_eq!(left[..2], [Some(512), Some(4)]);
        assert!(left[2] > Some(1_024), "{left:?}");
    }

    #[test]
    fn output_that_names_no_user_goes_only_when_it_is_old() {
        let left = shrunk(&[("", 4_096), ("", 4), ("ada", 512)], 1_024);
        assert_eq!(left, [Some(4_096), Some(4), Some(512)]);

        let folder = tempfile::tempdir().unwrap();
        let measured = Kept::measure(folder.path().into()).unwrap();
        let old = Kept { ended: SystemTime::UNIX_EPOCH, user: Some(String::new()), ..measured };
        expire([old].into_iter(), Duration::from_secs(60));
        assert!(!folder.path().exists());
    }

    #[test]
    fn many_jobs_push_out_only_their_own_users_oldest() {
        let attempts = [&[("ada", 384)][..], &[("bo", 100); 20]].concat();
        let left = shrunk(&attempts, 1_024);
        assert_eq!([left[0], left[1], left[20]], [Some(384), None, Some(100)]);
        assert!(left[1..].is_sorted(), "{left:?}");
    }
}
