//! Turns the confinement of ssh on and off on this host, and checks it for `rackem doctor` and the daemon.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, bail, ensure};
use nix::unistd::{Group, User, getgrouplist};
use rackem_disk::Survive;

use super::pam_file::{self, Admin, Rule};

const PAM_FILE: &str = "/etc/pam.d/sshd";
const SSHD: &str = "/usr/sbin/sshd";
/// Below the prefix that has `bin/rackem`.
const MODULE: &str = "lib/rackem/pam_rackem.so";
const MOST_ADMINS: usize = 64;
/// Each of systemd's files, with its text.
const DROP_INS: [(&str, &str); 2] = [
    (
        "/etc/systemd/system/user@.service.d/rackem.conf",
        "# From `rackem ssh enable`. A user's own systemd would run programs outside the job, so none starts.\n\
         [Unit]\nConditionPathExists=!/\n",
    ),
    (
        "/etc/systemd/logind.conf.d/rackem.conf",
        "# From `rackem ssh enable`. A logout would remove the files of the user's jobs from /dev/shm.\n\
         [Login]\nRemoveIPC=no\n",
    ),
];

pub enum Confinement {
    NoServer,
    Off,
    On {
        admins: String,
        /// Units of users' own systemd that started earlier, and are outside any job.
        user_managers: Vec<String>,
    },
}

/// Gives the admins, root among them. sshd reads its PAM file at each login, so it needs no restart.
pub fn enable(admins: Vec<Admin>, node_folder: &Path) -> anyhow::Result<String> {
    ensure_root()?;
    check_admins(&admins)?;
    let program = std::env::current_exe()?;
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
    let folder = std::path::absolute(node_folder)?;
    let rule = Rule { admins, module: word(&prefix.join(MODULE))?, program: word(&program)?, folder: word(&folder)? };
    let text = rule.put_into(&read_pam_file()?).context(PAM_FILE)?;
    check_files(&rule)?;
    check_sshd()?;
    for (path, text) in DROP_INS {
        write(Path::new(path), text)?;
    }
    reload_systemd()?;
    write(Path::new(PAM_FILE), &text)?;
    Ok(rule.all_admins())
}

pub fn disable() -> anyhow::Result<()> {
    ensure_root()?;
    if Path::new(PAM_FILE).exists() {
        let text = read_pam_file()?;
        if pam_file::has_rule(&text) {
            write(Path::new(PAM_FILE), &pam_file::without_rule(&text).context(PAM_FILE)?)?;
        }
    }
    let present = Vec::from_iter(DROP_INS.into_iter().map(|(path, _)| path).filter(|path| Path::new(path).exists()));
    for path in &present {
        fs::remove_file(path).with_context(|| format!("cannot remove {path}"))?;
    }
    if present.is_empty() { Ok(()) } else { reload_systemd() }
}

/// An error means that it was turned on, and does not work for the daemon with this folder.
pub fn inspect(node_folder: &Path) -> anyhow::Result<Confinement> {
    if !Path::new(SSHD).exists() {
        return Ok(Confinement::NoServer);
    }
    let Some(rule) = rule_in_force(node_folder)? else { return Ok(Confinement::Off) };
    check_sshd()?;
    Ok(Confinement::On { admins: rule.all_admins(), user_managers: user_managers() })
}

/// The daemon's part of [`inspect`].
pub(crate) fn check_not_broken(node_folder: &Path) -> anyhow::Result<()> {
    if !Path::new(SSHD).exists() || rule_in_force(node_folder)?.is_none() {
        return Ok(());
    }
    // An sshd that starts on demand gives no settings until its first connection has made /run/sshd.
    output(SSHD, &["-T"]).map_or(Ok(()), |settings| check_settings(&settings))
}

/// `None` if it has been turned off, or never on.
fn rule_in_force(node_folder: &Path) -> anyhow::Result<Option<Rule>> {
    let text = fs::read_to_string(PAM_FILE).unwrap_or_default();
    if !pam_file::has_rule(&text) {
        // These outlast an upgrade of sshd, and only `disable` removes them.
        let was_enabled = DROP_INS.iter().any(|(path, _)| Path::new(path).exists());
        ensure!(!was_enabled, "rackem's lines have gone from {PAM_FILE}, so a user who logs in can use every GPU");
        return Ok(None);
    }
    let is_intact = |rule: &Rule| rule.put_into(&text).is_ok_and(|wanted| wanted == text);
    let Some(rule) = Rule::find(&text).filter(is_intact) else {
        bail!("rackem's lines in {PAM_FILE} have been changed, or are no longer its first and its last");
    };
    let is_same = fs::canonicalize(&rule.folder).ok() == fs::canonicalize(node_folder).ok();
    ensure!(is_same, "{PAM_FILE} looks for jobs in another folder, {}", rule.folder);
    check_files(&rule)?;
    for (path, text) in DROP_INS {
        ensure!(fs::read_to_string(path).is_ok_and(|found| found == text), "{path} is missing or has been changed");
    }
    Ok(Some(rule))
}

fn ensure_root() -> anyhow::Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "it needs root, on the node itself");
    Ok(())
}

/// A mistake here would lock an operator out.
fn check_admins(admins: &[Admin]) -> anyhow::Result<()> {
    ensure!(admins.len() <= MOST_ADMINS, "there can be at most {MOST_ADMINS} admins; name a @group");
    let mut admin_groups = Vec::new();
    for admin in admins {
        let unknown = || format!("this host does not know the admin {admin}");
        match admin {
            Admin::User(name) => drop(User::from_name(name)?.with_context(unknown)?),
            Admin::Group(name) => admin_groups.push(Group::from_name(name)?.with_context(unknown)?.gid),
        }
    }
    let caller = std::env::var("SUDO_USER").ok().and_then(|name| User::from_name(&name).ok().flatten());
    let Some(User { name, gid, .. }) = caller.filter(|user| !user.uid.is_root()) else { return Ok(()) };
    let groups = getgrouplist(&CString::new(name.as_str())?, gid)?;
    let is_admin = admins.contains(&Admin::User(name.clone())) || groups.iter().any(|own| admin_groups.contains(own));
    ensure!(is_admin, "this would lock you out: add {name}, or a @group of yours, to --admins");
    Ok(())
}

fn check_files(rule: &Rule) -> anyhow::Result<()> {
    for file in [&rule.module, &rule.program] {
        ensure!(Path::new(file).is_file(), "there is no {file}; install rackem's package on this host");
    }
    pam_file::check_stack_runs_through(Path::new(PAM_FILE))
}

fn check_sshd() -> anyhow::Result<()> {
    // Only root can read the host's keys, without which sshd does not say.
    if rustix::process::geteuid().is_root() { check_settings(&output(SSHD, &["-T"])?) } else { Ok(()) }
}

/// As `sshd -T` prints them.
fn check_settings(settings: &str) -> anyhow::Result<()> {
    let setting = |name: &str| settings.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    ensure!(setting("usepam") == Some("yes"), "sshd does not use PAM; set `UsePAM yes` in sshd_config");
    let service = setting("pamservicename").unwrap_or("sshd");
    ensure!(service == "sshd", "sshd reads the PAM file {service}; remove `PAMServiceName` from sshd_config");
    Ok(())
}

fn user_managers() -> Vec<String> {
    let units = output("systemctl", &["list-units", "--state=active", "--plain", "--no-legend", "user@*.service"]);
    let units = units.unwrap_or_default();
    let names = units.lines().filter_map(|line| line.split_whitespace().next());
    names.filter(|name| *name != "user@0.service").map(String::from).collect()
}

/// As an argument in a PAM file.
fn word(path: &Path) -> anyhow::Result<String> {
    let is_plain = |text: &&str| text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+".contains(c));
    let text = path.to_str().filter(is_plain);
    Ok(text.with_context(|| format!("{} may have only letters, digits and /._-+", path.display()))?.to_owned())
}

fn read_pam_file() -> anyhow::Result<String> {
    fs::read_to_string(PAM_FILE).with_context(|| format!("cannot read {PAM_FILE}, which comes with OpenSSH's server"))
}

/// By rename, so that no login reads half of it.
fn write(path: &Path, text: &str) -> anyhow::Result<()> {
    let target = path.canonicalize().unwrap_or_else(|_| path.into());
    let replace = || {
        target.parent().map(fs::create_dir_all).transpose()?;
        rackem_disk::replace_with(&target, Survive::PowerCut, |file| {
            file.get_ref().set_permissions(Permissions::from_mode(0o644))?;
            file.write_all(text.as_bytes())
        })
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

fn reload_systemd() -> anyhow::Result<()> {
    if Path::new("/run/systemd/system").exists() {
        output("systemctl", &["daemon-reload"])?;
        // This fails if logind is not running, and logind then reads its settings when it starts.
        let _ = output("systemctl", &["kill", "--signal=HUP", "systemd-logind"]);
    }
    Ok(())
}

fn output(program: &str, arguments: &[&str]) -> anyhow::Result<String> {
    let ran = Command::new(program).args(arguments).output().with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&ran.stderr);
    ensure!(ran.status.success(), "`{program} {}` failed: {}", arguments.join(" "), complaint.trim());
    Ok(String::from_utf8_lossy(&ran.stdout).into_owned())
}
