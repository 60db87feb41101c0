//! The Unix user that a job runs as, and acting with that user's rights.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::Context;
use nix::unistd::{User, getgrouplist};
use rackem_proto::node::{Account, Launch};
use rustix::fs::{CWD, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, fstatfs, openat2};
use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

/// Who a job runs as.
#[derive(Debug, Default)]
pub struct RunAs {
    /// `None` when the daemon's own user is the one.
    pub account: Option<Account>,
    /// The name and the home folder, if the host knows them.
    pub login: Option<(String, String)>,
}

/// The outer error is the node's fault, and the inner the job's.
pub fn resolve(launch: &Launch, run_as_self: bool) -> anyhow::Result<Result<RunAs, String>> {
    resolve_by(User::from_name, launch, run_as_self)
}

fn resolve_by(
    look_up: impl FnOnce(&str) -> nix::Result<Option<User>>,
    launch: &Launch,
    run_as_self: bool,
) -> anyhow::Result<Result<RunAs, String>> {
    let name = &launch.user;
    let me = geteuid();
    let login = |user: &User| Some((user.name.clone(), user.dir.display().to_string()));
    let own =
        || RunAs { account: None, login: User::from_uid(me.as_raw().into()).ok().flatten().as_ref().and_then(login) };
    if run_as_self && launch.group_check.is_some_and(|check| check.has_default_user) {
        return Ok(Ok(own()));
    }
    let user = look_up(name.as_str()).with_context(|| format!("cannot look up the user {name}"))?;
    let refusal = match user {
        None => format!("the user {name} does not exist on this node"),
        // A directory may ignore case, and the controller's limits and lists of users do not.
        Some(user) if user.name != *name && user.name.to_lowercase() == name.to_lowercase() => format!(
            "the user {name} is spelt {} on this node, and limits go by the exact name; log in as {0}",
            user.name
        ),
        Some(user) if user.uid.is_root() && !launch.allow_root => rackem_text::ROOT_IS_REFUSED.to_owned(),
        Some(user) if me.is_root() => {
            let groups =
                getgrouplist(&CString::new(name.as_str())?, user.gid).context("cannot list the user's groups")?;
            let groups = groups.into_iter().map(|group| group.as_raw()).collect();
            let account = Account { name: name.clone(), uid: user.uid.as_raw(), gid: user.gid.as_raw(), groups };
            return Ok(Ok(RunAs { account: Some(account), login: login(&user) }));
        }
        Some(user) if user.uid.as_raw() == me.as_raw() => return Ok(Ok(own())),
        Some(_) => format!("this node's daemon is not root, so it cannot run a job as {name}"),
    };
    // A check that names its user would prove nothing as another.
    Ok(if run_as_self && launch.group_check.is_none() { Ok(own()) } else { Err(refusal) })
}

fn take_groups(account: &Account) -> io::Result<()> {
    let gid = Gid::from_raw(account.gid);
    set_thread_groups(&account.groups.iter().map(|group| Gid::from_raw(*group)).collect::<Vec<_>>())?;
    Ok(set_thread_res_gid(gid, gid, gid)?)
}

/// For good. These calls affect one thread, so the process must have only one.
pub fn become_user(account: &Account) -> io::Result<()> {
    let uid = Uid::from_raw(account.uid);
    take_groups(account)?;
    Ok(set_thread_res_uid(uid, uid, uid)?)
}

/// Does `work` with the account's rights, on a thread of its own.
pub fn act_as<T: Send>(account: Option<&Account>, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let Some(account) = account else { return work() };
    let borrow = || {
        take_groups(account)?;
        // The real and saved ids stay root's, so the user cannot signal this thread.
        set_thread_res_uid(None, Uid::from_raw(account.uid), None)?;
        work()
    };
    // The borrowed identity ends with the thread.
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, borrow)?.join().map_err(|_| io::ErrorKind::Other)?
    })
}

/// Opens a regular file for reading with the account's rights, so that a link left in its place gives nothing away.
pub fn open_as(account: Option<&Account>, path: &Path) -> io::Result<File> {
    open(account, path, OFlags::RDONLY)
}

/// Adds to a regular file that exists, with the account's rights and within its quota.
pub fn append_as(account: Option<&Account>, path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = open(account, path, OFlags::WRONLY | OFlags::APPEND)?;
    act_as(account, || file.write_all(bytes))
}

fn open(account: Option<&Account>, path: &Path, access: OFlags) -> io::Result<File> {
    act_as(account, || {
        let flags = access | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        // Here /proc/self is the daemon, whose open files and memory are not the user's to see.
        let file = File::from(match account {
            Some(_) => openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS),
            None => rustix::fs::open(path, flags, Mode::empty()),
        }?);
        let is_plain = file.metadata()?.is_file() && fstatfs(&file)?.f_type != PROC_SUPER_MAGIC;
        if is_plain { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
    })
}

#[cfg(test)]
mod tests {
    use rackem_proto::node::GroupCheck;

    use super::*;

    #[test]
    fn a_name_in_another_letter_case_is_refused() {
        let root = User::from_name("root").unwrap().unwrap();
        let ada = User { name: "ada".into(), uid: geteuid().as_raw().into(), ..root };
        let refusal = |user: &str| {
            let launch = Launch { user: user.into(), allow_root: true, ..Launch::default() };
            resolve_by(|_| Ok(Some(ada.clone())), &launch, false).unwrap().err()
        };
        assert_eq!([refusal("ada"), refusal("ada@example.com")], [None, None]);
        assert!(refusal("Ada").unwrap().starts_with("the user Ada is spelt ada on this node"));
    }

    #[test]
    fn a_check_that_names_its_user_runs_as_no_other() {
        let refusal = |group_check| {
            resolve(&Launch { user: "no-such-user".into(), group_check, ..Launch::default() }, true).unwrap().err()
        };
        assert_eq!(refusal(None), None);
        assert_eq!(refusal(Some(GroupCheck { has_default_user: true })), None);
        let named = refusal(Some(GroupCheck { has_default_user: false }));
        assert_eq!(named.as_deref(), Some("the user no-such-user does not exist on this node"));
    }
}
