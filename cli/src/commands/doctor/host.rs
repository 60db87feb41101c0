//! The daemons' folders on this host, and what each kind needs.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use rackem_node_daemon::settings as node_settings;
use rackem_proto::dial::Dialer;
use rackem_server::oidc::{Failure, Provider};
use rackem_setup::settings as controller_settings;

use super::report::Report;
use super::{certificates, folders, node, reach};
use rackem_console::exit::{Exit, Outcome};

const USUAL: &str = "/var/lib/rackem";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Node,
    Controller,
}

/// Each with the name of its usual folder, and its settings file.
const KINDS: [(Kind, &str, &str); 2] =
    [(Kind::Node, "node", node_settings::FILE), (Kind::Controller, "controller", controller_settings::FILE)];

pub struct Folder {
    kind: Kind,
    word: &'static str,
    path: PathBuf,
}

impl Folder {
    pub fn named(path: &Path) -> Outcome<Folder> {
        path.read_dir().map_err(|error| Exit::bad_input(format!("--dir: cannot read {}: {error}", path.display())))?;
        let found = KINDS.into_iter().find(|(_, _, file)| path.join(file).exists());
        found.map(|(kind, word, _)| Folder { kind, word, path: path.into() }).ok_or_else(|| {
            let files = KINDS.map(|(_, _, file)| file).join(", ");
            Exit::bad_input(format!("--dir: {} has none of {files}", path.display()))
        })
    }

    /// A service manager may have made one that is still empty.
    pub fn usual() -> Vec<Folder> {
        let all = KINDS.map(|(kind, word, _)| Folder { kind, word, path: Path::new(USUAL).join(word) });
        let is_used =
            |path: &Path| path.read_dir().map_or_else(|_| path.exists(), |mut entries| entries.next().is_some());
        all.into_iter().filter(|folder| is_used(&folder.path)).collect()
    }
}

pub fn check(report: &mut Report, folders: &[Folder]) -> Outcome {
    if folders.is_empty() {
        report.turn_to("this host, as a future node");
        return node::check(report, &Path::new(USUAL).join("node"), node_settings::Settings::default());
    }
    for Folder { kind, word, path } in folders {
        report.turn_to(format_args!("{word} {}", path.display()));
        if path.read_dir().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
            report.skip("folder", "only its owner can look inside; run this as that user, or as root");
            continue;
        }
        folders::check_private(report, path);
        folders::check_space(report, "space", path);
        if *kind == Kind::Controller && check_retired(report, path) {
            continue;
        }
        let dialer = certificates::check_folder(report, path, *kind);
        let command = match kind {
            Kind::Node => "node-daemon",
            Kind::Controller => "controller",
        };
        let is_running = check_running(report, path, command);
        match kind {
            Kind::Node => check_node(report, path, dialer)?,
            Kind::Controller => check_controller(report, path, dialer.filter(|_| is_running))?,
        }
    }
    Ok(())
}

/// Gives whether the controller is out of the cluster for good, which leaves nothing else to mend.
fn check_retired(report: &mut Report, folder: &Path) -> bool {
    let retirement = rackem_setup::check_store(folder).and_then(|name| rackem_setup::retirement(folder, &name));
    let Ok(Some(why)) = retirement else { return false };
    report.fail("store", why, "if it is not to come back, delete this folder, which holds the CA's key");
    true
}

fn check_running(report: &mut Report, folder: &Path, command: &str) -> bool {
    let holder = rackem_disk::lock::holder(folder);
    match holder {
        Some(pid) => report.ok("daemon", format_args!("process {} has the folder", pid.as_raw_pid())),
        None => report.warn(
            "daemon",
            "no process that can be seen from here has the folder",
            format_args!("start its service, or `rackem {command} --dir {}`", folder.display()),
        ),
    }
    holder.is_some()
}

fn settings<T>(report: &mut Report, loaded: anyhow::Result<T>) -> Option<T> {
    match &loaded {
        Ok(_) => report.ok("settings", "they can be read"),
        Err(error) => report.fail("settings", error, "correct the file; the daemon cannot start with it"),
    }
    loaded.ok()
}

fn check_node(report: &mut Report, folder: &Path, dialer: Option<Dialer>) -> Outcome {
    let Some(settings) = settings(report, node_settings::Settings::load(folder)) else { return Ok(()) };
    check_reach(report, dialer, &settings.endpoints)?;
    node::check(report, folder, settings)
}

fn check_reach(report: &mut Report, dialer: Option<Dialer>, endpoints: &[String]) -> Outcome {
    let Some(dialer) = dialer else {
        report.skip("reach", "it needs good certificates");
        return Ok(());
    };
    let answers = rackem_console::block_on(async { Ok(reach::ask_all(&dialer, endpoints).await) })?;
    reach::check(report, &answers);
    if let Some(refusal) = rackem_console::block_on(async { Ok(reach::refusal_of_node(&dialer, &answers).await) })? {
        report.fail("enrolment", refusal, "if the node was removed or revoked for good, stop and disable its daemon");
    }
    Ok(())
}

fn check_provider(report: &mut Report, provider: &Provider) -> Outcome {
    rackem_console::block_on(async {
        if let Err(failure) = provider.check().await {
            report.fail("oidc", failure, "correct [oidc] in controller.toml, or open the way to the provider");
        } else if let Err(failure) = provider.begin_device_flow().await {
            let advice =
                "check `client_id` and the secret in `client_secret_file`, and allow the client the device flow";
            match &failure {
                Failure::Refused(code) if code == "invalid_client" || code == "unauthorized_client" => {
                    report.fail("oidc", &failure, advice);
                }
                _ => report.warn("oidc", &failure, advice),
            }
        } else {
            report.ok("oidc", format_args!("{} answers, and knows this client", provider.name()));
        }
        Ok(())
    })
}

fn check_controller(report: &mut Report, folder: &Path, dialer: Option<Dialer>) -> Outcome {
    let Some(settings) = settings(report, controller_settings::Settings::load(folder)) else { return Ok(()) };
    if let Some(problem) = settings.notify.mail_problem() {
        report.fail("mail", problem, "install the program, or correct `mail` in controller.toml");
    }
    if let Some(oidc) = settings.oidc {
        check_provider(report, &Provider::new(oidc, folder))?;
    }
    match rackem_setup::check_store(folder) {
        Ok(name) => report.ok("store", format_args!("it is that of {name}")),
        Err(error) => report.fail("store", error, "`rackem cluster add NAME --replace` here gives it a new one"),
    }
    let Some(dialer) = dialer else {
        report.skip("serving", "it needs the daemon, and good certificates");
        return Ok(());
    };
    let mut address = settings.listen.api;
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { IpAddr::from(Ipv4Addr::LOCALHOST) } else { Ipv6Addr::LOCALHOST.into() });
    }
    match rackem_console::block_on(async { Ok(reach::ask(&dialer, &address.to_string()).await) })? {
        Ok(answer) if answer.is_healthy => {
            report.ok("serving", format_args!("it answers at {address}, and has a leader"))
        }
        Ok(_) => report.fail(
            "serving",
            "it has no leader, is stopping, or its disk has stalled",
            format_args!(
                "if `rackem cluster status` lacks it, it was removed, so stop it; otherwise start the other controllers, \
                 and open port {} between them",
                settings.listen.peer.port()
            ),
        ),
        Err(cause) => report.fail("serving", format_args!("{address}: {cause}"), "read the controller's log"),
    }
    Ok(())
}
