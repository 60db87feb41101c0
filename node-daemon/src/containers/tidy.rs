//! Removes the containers of attempts that are over, and images that nobody uses.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::statvfs;
use tokio::sync::watch;

use crate::host::Host;
use rackem_supervisor::container::folders::{ATTEMPTS, ContainerFolder, IMAGES, TRASH, mark_used, throw_away};
use rackem_supervisor::container::remove_tree;
use rackem_supervisor::folder::{attempts_in, entries};

/// With less than this share of the disk free, an image is kept only for [`SHORT_RETENTION`].
const SCARCE_PERCENT: u64 = 10;
const SHORT_RETENTION: Duration = Duration::from_secs(600);

/// Looks whenever an attempt is forgotten, and every minute.
pub async fn tidy(node: Arc<Host>, mut forgotten: watch::Receiver<()>) {
    let (root, retention) = (super::root(&node), Duration::from(node.settings.containers.image_retention));
    loop {
        let (node, root) = (node.clone(), root.clone());
        let sweep = move || {
            for (_, folder) in attempts_in(&root.join(ATTEMPTS)).filter(|(id, _)| !node.attempt(*id).0.exists()) {
                let _ = throw_away(&root, &folder);
            }
            empty_trash(&root);
            expire_images(&root, retention);
        };
        let _ = tokio::task::spawn_blocking(sweep).await;
        let pause = retention.clamp(Duration::from_secs(1), Duration::from_secs(60));
        if let Ok(Err(_)) = tokio::time::timeout(pause, forgotten.changed()).await {
            return;
        }
    }
}

fn empty_trash(root: &Path) {
    for path in entries(&root.join(TRASH)) {
        if let Err(error) = remove_tree(&path) {
            tracing::warn!(path = %path.display(), error = format!("{error:#}"), "cannot remove a container's files");
        }
    }
}

fn in_use(root: &Path) -> BTreeSet<PathBuf> {
    let containers = entries(&root.join(ATTEMPTS)).flat_map(|attempt| entries(&attempt));
    containers.filter_map(|folder| ContainerFolder(folder).image().read_link().ok()).collect()
}

fn idle_for(image: &Path) -> Duration {
    image.symlink_metadata().ok().and_then(|found| found.modified().ok()?.elapsed().ok()).unwrap_or_default()
}

fn expire_images(root: &Path, retention: Duration) {
    let mut images: Vec<PathBuf> = entries(&root.join(IMAGES)).flat_map(|user| entries(&user)).collect();
    let used = in_use(root);
    images.iter().filter(|image| used.contains(*image)).for_each(|image| mark_used(image));
    images.sort_by_cached_key(|image| std::cmp::Reverse(idle_for(image)));
    for image in images {
        let is_scarce = statvfs(root).is_ok_and(|disk| disk.f_bavail < disk.f_blocks / 100 * SCARCE_PERCENT);
        if idle_for(&image) <= if is_scarce { retention.min(SHORT_RETENTION) } else { retention } {
            return;
        }
        // A task of that user holds the lock while it makes a container.
        let lock = image.parent().and_then(|user| File::open(user).ok()).filter(|user| user.try_lock().is_ok());
        if lock.is_some() && !in_use(root).contains(&image) {
            let _ = throw_away(root, &image);
        }
        drop(lock);
        empty_trash(root);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn only_old_images_that_nothing_uses_are_removed() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        let images = ["images/1/old", "images/1/used", "images/2/being-made", "images/1/new"];
        for name in images.iter().chain(&["attempts/7.1/own"]) {
            std::fs::create_dir_all(path(name)).unwrap();
        }
        for name in &images[..3] {
            File::open(path(name)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        symlink(path("images/1/used"), path("attempts/7.1/own/image")).unwrap();
        let maker = File::open(path("images/2")).unwrap();
        maker.lock_shared().unwrap();

        expire_images(folder.path(), Duration::from_secs(3_600));
        assert_eq!(images.map(|name| path(name).exists()), [false, true, true, true]);
        assert_eq!(entries(&path(TRASH)).count(), 0);
    }
}
