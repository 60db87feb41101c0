//! Finds an attempt's processes through `/proc`. A cgroup does this better, and the unenforced mode has none.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use rackem_proto::node::Process;
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::Id;

struct Stat {
    parent: i32,
    group: i32,
    session: i32,
    has_terminal: bool,
    start_ticks: u64,
    zombie: bool,
}

fn stat(pid: i32) -> Option<Stat> {
    let bytes = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The command's name comes first, in brackets, and may hold anything.
    let text = String::from_utf8_lossy(&bytes);
    let fields: Vec<&str> = text.rsplit_once(") ")?.1.split(' ').collect();
    Some(Stat {
        parent: fields.get(1)?.parse().ok()?,
        group: fields.get(2)?.parse().ok()?,
        session: fields.get(3)?.parse().ok()?,
        has_terminal: *fields.get(4)? != "0",
        start_ticks: fields.get(19)?.parse().ok()?,
        zombie: fields[0] == "Z",
    })
}

pub fn all() -> impl Iterator<Item = i32> {
    crate::folder::entries(Path::new("/proc")).filter_map(|path| path.file_name()?.to_str()?.parse().ok())
}

pub fn identify(pid: i32) -> Process {
    Process { pid, start_ticks: stat(pid).map_or(0, |stat| stat.start_ticks) }
}

pub fn lives(process: &Process) -> bool {
    stat(process.pid).is_some_and(|stat| !stat.zombie && stat.start_ticks == process.start_ticks)
}

/// Everything below this process. A supervisor is a subreaper, so nothing gets out from below it.
pub fn descendants() -> Vec<i32> {
    descendants_of(getpid().as_raw_pid())
}

pub fn descendants_of(ancestor: i32) -> Vec<i32> {
    below(ancestor, |_, _| true)
}

/// The descendants, parents first, by the session of the child of this process that each is or is below. A task leads
/// a session, so this finds its processes even if they have started their own.
pub fn families() -> BTreeMap<i32, Vec<i32>> {
    let (mut families, mut sessions) = (BTreeMap::<i32, Vec<i32>>::new(), BTreeMap::new());
    for (pid, stat) in descendants().into_iter().filter_map(|pid| Some((pid, stat(pid)?))) {
        let session = sessions.get(&stat.parent).copied().unwrap_or(stat.session);
        sessions.insert(pid, session);
        families.entry(session).or_default().push(pid);
    }
    families
}

/// Those of the descendants that are alive and in the sessions of these leaders, or below one that is.
pub fn in_sessions(leaders: &[i32]) -> Vec<i32> {
    let mut found = below(getpid().as_raw_pid(), |pid, stat| leaders.contains(&pid) || leaders.contains(&stat.session));
    found.retain(|pid| stat(*pid).is_some_and(|stat| !stat.zombie));
    found
}

/// The `chosen` descendants and their own, parents first.
fn below(ancestor: i32, chosen: impl Fn(i32, &Stat) -> bool) -> Vec<i32> {
    let mut children = BTreeMap::<i32, Vec<(i32, bool)>>::new();
    for (pid, stat) in all().filter_map(|pid| Some((pid, stat(pid)?))) {
        children.entry(stat.parent).or_default().push((pid, chosen(pid, &stat)));
    }
    let (mut found, mut next) = (children.remove(&ancestor).unwrap_or_default(), 0);
    while let Some(&(pid, is_chosen)) = found.get(next) {
        found.extend(children.remove(&pid).into_iter().flatten().map(|(child, itself)| (child, itself || is_chosen)));
        next += 1;
    }
    found.into_iter().filter_map(|(pid, is_chosen)| is_chosen.then_some(pid)).collect()
}

/// For an attempt whose supervisor is dead: its recorded tasks, and any process that has all of its `marks`
/// (`NAME=value`) in its environment and is not of another launch.
pub fn orphans(tasks: &[Process], marks: &[String]) -> Vec<i32> {
    let is_task = |pid| tasks.iter().any(|task| task.pid == pid && *task == identify(pid));
    let is_marked = |pid| has_marks(&std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default(), marks);
    all().filter(|pid| (is_task(*pid) || is_marked(*pid)) && stat(*pid).is_some_and(|stat| !stat.zombie)).collect()
}

fn has_marks(environment: &[u8], marks: &[String]) -> bool {
    let entries = || environment.split(|byte| *byte == 0);
    let names_launch =
        |entry: &&[u8]| entry.strip_prefix(Id::LAUNCH_VARIABLE.as_bytes()).is_some_and(|rest| rest.starts_with(b"="));
    !marks.is_empty()
        && marks.iter().all(|mark| entries().any(|entry| entry == mark.as_bytes()))
        && entries().filter(names_launch).all(|entry| marks.iter().any(|mark| entry == mark.as_bytes()))
}

pub fn living_children(parents: &[i32]) -> Vec<i32> {
    all().filter(|pid| stat(*pid).is_some_and(|stat| !stat.zombie && parents.contains(&stat.parent))).collect()
}

/// The living processes of this leader's group, without the leader.
pub fn rest_of_group(leader: i32) -> Vec<i32> {
    all().filter(|pid| *pid != leader && stat(*pid).is_some_and(|stat| !stat.zombie && stat.group == leader)).collect()
}

pub fn is_named(pid: i32, name: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|own| own.trim_end() == name)
}

/// Whether the kernel would send it SIGHUP if a terminal hung up.
pub fn controls_terminal(pid: i32) -> bool {
    stat(pid).is_some_and(|stat| stat.session == pid && stat.has_terminal)
}

pub fn group_lives(group: Pid) -> bool {
    all().any(|pid| stat(pid).is_some_and(|stat| !stat.zombie && stat.group == group.as_raw_pid()))
}

pub fn signal(pids: &[i32], signal: Signal) {
    for pid in pids.iter().filter_map(|pid| Pid::from_raw(*pid)) {
        // It may have ended by itself.
        let _ = kill_process(pid, signal);
    }
}

pub fn signal_by_number(pids: &[i32], number: u32) {
    Signal::from_named_raw(number as i32).into_iter().for_each(|known| signal(pids, known));
}

/// SIGSTOP to all that `list` gives, and to what they were forking. Gives those, parents first.
pub fn suspend(list: impl Fn() -> Vec<i32>) -> Vec<i32> {
    const ROUNDS: usize = 8;
    let mut all = Vec::new();
    for _ in 0..ROUNDS {
        let known = BTreeSet::from_iter(all.iter().copied());
        let new = Vec::from_iter(list().into_iter().filter(|pid| !known.contains(pid)));
        if new.is_empty() {
            break;
        }
        signal(&new, Signal::STOP);
        all.extend(new);
    }
    all
}

/// SIGTERM to all that `list` gives, parents first. They are held still meanwhile, or one that is being
/// forked would miss it and sit out the grace. What their handlers start afterwards gets none.
pub fn terminate(list: impl Fn() -> Vec<i32>) {
    let mut all = suspend(list);
    signal(&all, Signal::TERM);
    // Children first, so that no shell finds one stopped.
    all.reverse();
    signal(&all, Signal::CONT);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_launches_of_one_attempt_do_not_take_each_others_processes() {
        let marks = |launch| crate::marks("c", "n", Id { job: 7, attempt: 1, launch });
        for own in [0, 1, 12] {
            let environment = marks(own).join("\0");
            let takers = [0, 1, 12].into_iter().filter(|launch| has_marks(environment.as_bytes(), &marks(*launch)));
            assert_eq!(Vec::from_iter(takers), [own]);
        }
    }
}
