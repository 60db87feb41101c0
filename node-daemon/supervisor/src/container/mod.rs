//! Containers, with Pyxis's options.
//!
//! There is no runtime between the supervisor and a task: the task's own process mounts the container, or joins it.
//! So it stays the supervisor's child, in the job's cgroup, and its signals, terminal and exit status are as ever.
//! All that touches an image runs in that process, with the user's rights.
//!
//! The supervisor makes the container's user namespace, which no account owns, so the job gains no
//! namespace that the host denies its user.

mod child;
mod credentials;
mod driver;
mod etc;
pub mod folders;
mod image;
mod members;
mod mounts;
mod registry;
mod runtime;
mod save;
mod tool;
pub mod trial;
mod users;
mod variables;
mod watch;

use std::fs::File;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
pub use folders::{discard, provide};
use rackem_disk::{Survive, record};
use rackem_proto::api::Container;
use rackem_proto::node::failure::Kind;
use rackem_proto::node::{self as pb, Failure};
use rackem_text::{Span, container as text};
use rustix::fs::Mode;
pub(crate) use save::save;
pub use tool::remove_tree;
pub(crate) use users::UserNamespaces;

use self::folders::ContainerFolder;
use self::image::Image;
use self::members::Members;
use self::variables::Variables;
use self::watch::Watch;

/// What a task asks of its container.
struct Request<'a> {
    spec: &'a Container,
    host: &'a pb::ContainerHost,
    images: &'a Path,
    folder: ContainerFolder,
    variables: Variables,
    /// The task's folder on the node.
    base: PathBuf,
    hosts_file: &'a str,
    user: Option<&'a str>,
    group: Option<&'a str>,
    temporary_folder: Option<&'a str>,
    /// Those that the supervisor has made, if any.
    user_namespaces: Option<&'a UserNamespaces>,
    watch: Watch<'a>,
}

impl Request<'_> {
    fn on_node(&self, path: &str) -> PathBuf {
        self.base.join(path).components().collect()
    }
}

/// Moves this process, which must have one thread, into the task's container if it has one, and
/// gives the task the container's working folder and variables.
///
/// Every failure is the job's, even a missing tool: or one job would back off every node that it came to.
pub(crate) fn enter(
    setup: &mut pb::TaskSetup,
    user_namespaces: Option<&UserNamespaces>,
    supervisor: &UnixStream,
) -> Result<(), Failure> {
    let Some(pb::TaskContainer {
        spec: Some(spec),
        host: Some(host),
        images,
        folder,
        firm_variables,
        temporary_folder,
        hosts_file,
        user,
        group,
        pull_patience_ms,
    }) = setup.container.take()
    else {
        return Ok(());
    };
    let variables = Variables::new(std::mem::take(&mut setup.variables));
    let mut request = Request {
        spec: &spec,
        host: &host,
        images: Path::new(&images),
        folder: ContainerFolder(folder.into()),
        variables,
        base: PathBuf::from(&setup.working_dir),
        hosts_file: &hosts_file,
        user: user.as_deref(),
        group: group.as_deref(),
        temporary_folder: temporary_folder.as_deref(),
        user_namespaces,
        watch: Watch::new(supervisor, pull_patience_ms.map(Span)),
    };
    // The job's own would spoil the modes of the image's files.
    let umask = rustix::process::umask(Mode::from_raw_mode(0o022));
    let entered = move_in(&request).and_then(|settings| {
        let kept = firm_variables.into_iter().chain(spec.keep_variables.iter().map(|name| name.clone().into()));
        let has_driver = Path::new(driver::LIBRARY_FOLDER).exists() && !host.driver_folders.is_empty();
        request.variables.apply(&settings.variables, &kept.collect(), spec.remap_root, has_driver);
        let folder = working_folder(&spec, &settings.working_dir)?.display().to_string();
        request.variables.set("PWD", folder.clone());
        Ok(folder)
    });
    rustix::process::umask(umask);
    setup.variables = request.variables.into_list();
    setup.working_dir = entered.map_err(|error| crate::failure(Kind::Job, Some(1), error))?;
    Ok(())
}

/// The first task makes the container and starts it, and the others wait here and then join it.
fn move_in(request: &Request) -> anyhow::Result<image::Settings> {
    let Request { spec, folder, .. } = request;
    let lock = File::create(folder.lock()).and_then(|file| file.lock().map(|()| file));
    let _lock = lock.with_context(|| {
        format!(
            "cannot open {}; every user must be able to reach `folder` in node.toml's [containers]",
            folder.0.display()
        )
    })?;
    // The task that had the lock may have been fetching the image, for any time.
    request.watch.restart_clock();
    let name = (!spec.name.is_empty()).then(|| text::name(&spec.name)).transpose()?;
    let mut members = Members::read(&folder.members())?;
    if let Some(name) = name.as_ref().filter(|name| name.must_run) {
        ensure!(members.are_there(), "no container named {} is running on this node", name.name);
    }
    let image = match std::fs::read_link(folder.image()) {
        Ok(entry) => Image(entry),
        Err(_) => match name {
            Some(name) if spec.image.is_empty() => {
                bail!("the job has no container named {} on this node; give --container-image", name.name)
            }
            _ => create(request)?,
        },
    };
    let settings = image.settings()?;
    let options: Container = if members.are_there() { record::load(&folder.options())? } else { (*spec).clone() };
    // Members can be looked into only from their own user namespace.
    if let Some(made) = request.user_namespaces {
        made.enter(options.remap_root).context("cannot enter the container's user namespace")?;
    }
    match members.namespaces()? {
        Some(namespaces) => {
            warn_of_differences(spec, &options);
            namespaces.enter().context("cannot enter the container")?;
        }
        None => {
            // The last member may have left only now, when the user namespace is chosen already.
            let options = Container { remap_root: options.remap_root, ..(*spec).clone() };
            warn_of_differences(spec, &options);
            record::save(&folder.options(), Survive::Crash, &options)?;
            if request.user_namespaces.is_none() {
                users::enter_new(options.remap_root)?;
            }
            runtime::start(request, &image, &settings.working_dir)?;
        }
    }
    members.add_this_process()?;
    // Programs keep caches there. In a read-only container they do without.
    let _ = request.variables.home_inside(spec.remap_root).map(std::fs::create_dir_all);
    Ok(settings)
}

fn create(request: &Request) -> anyhow::Result<Image> {
    // Keeps the daemon from removing the image before the link says that it is in use.
    let cache = File::open(request.images)?;
    cache.lock_shared()?;
    let name = &request.spec.image;
    let image = Image::make_ready(request).with_context(|| format!("cannot get the image {name}"))?;
    let folder = &request.folder;
    let make = || {
        std::fs::create_dir_all(folder.work())?;
        etc::write(&image.root(), &folder.changes(), request)?;
        symlink(&image.0, folder.image())
    };
    make().with_context(|| format!("cannot create a container in {}", folder.0.display()))?;
    Ok(image)
}

fn warn_of_differences(asked: &Container, running: &Container) {
    let differences = [
        ("--container-mounts", asked.mounts.iter().any(|mount| !running.mounts.contains(mount))),
        ("--container-mount-home", asked.mount_home && !running.mount_home),
        ("--container-remap-root", asked.remap_root && !running.remap_root),
        ("--container-readonly", asked.read_only && !running.read_only),
    ];
    for (flag, _) in differences.into_iter().filter(|(_, differs)| *differs) {
        anstream::eprintln!("rackem: warning: {flag} has no effect, because the container is running already");
    }
}

fn working_folder(spec: &Container, images_own: &str) -> anyhow::Result<PathBuf> {
    let folder: PathBuf = Path::new("/").join(images_own).join(&spec.workdir).components().collect();
    std::env::set_current_dir(&folder).with_context(|| {
        format!("cannot enter {} in the container; --container-mounts can put it there", folder.display())
    })?;
    Ok(folder)
}
