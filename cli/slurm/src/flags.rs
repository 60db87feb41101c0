//! Every flag of every command, and what becomes of it. `--help` and the table in `docs/reference/slurm.md` are made from this.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Support {
    Works,
    /// It asks for what is done anyway.
    Always,
    Warns,
    Refused,
}

#[derive(Debug)]
pub struct Row {
    pub commands: &'static str,
    pub support: Support,
    /// Such as `-N/--nodes= --exclusive[=] -H/--hold`.
    pub flags: &'static str,
    /// For a flag that warns or is refused, this is the reason that the user is given.
    pub note: &'static str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Takes {
    Nothing,
    Value,
    /// Only if it is attached.
    Perhaps,
}

#[derive(Debug, Clone, Copy)]
pub struct Flag {
    pub long: &'static str,
    pub short: Option<char>,
    pub takes: Takes,
    pub row: &'static Row,
}

impl Row {
    pub fn flags(&'static self) -> impl Iterator<Item = Flag> {
        self.flags.split_whitespace().map(move |word| {
            let (short, long) = word.split_once("--").unwrap_or_default();
            let (long, takes) = match (long.strip_suffix("[=]"), long.strip_suffix('=')) {
                (Some(long), _) => (long, Takes::Perhaps),
                (_, Some(long)) => (long, Takes::Value),
                _ => (long, Takes::Nothing),
            };
            Flag { long, short: short.chars().nth(1), takes, row: self }
        })
    }

    pub fn verdict(&self) -> &'static str {
        match self.support {
            Works | Always => "works",
            Warns => "warns",
            Refused => "refused",
        }
    }

    /// The note, with each Markdown link cut down to its text.
    pub fn plain_note(&self) -> String {
        let (mut plain, mut rest) = (String::new(), self.note);
        while let Some((head, tail)) = rest.split_once("](") {
            let (before, text) = head.rsplit_once('[').unwrap_or((head, ""));
            plain.extend([before, text]);
            rest = tail.split_once(')').map_or("", |(_, after)| after);
        }
        plain + rest
    }
}

pub fn rows(command: &str) -> impl Iterator<Item = &'static Row> {
    TABLE.iter().filter(move |row| row.commands == ALL || row.commands.split(' ').any(|one| one == command))
}

pub fn is_rackems_own(long: &str) -> bool {
    TABLE.iter().filter(|row| row.note == RACKEMS_OWN).flat_map(Row::flags).any(|flag| flag.long == long)
}

/// Values with which a flag that would warn, or be refused, asks for what is done anyway.
static SO_ALREADY: [(&str, &str); 12] = [
    ("tres-bind", "gres/gpu:none"),
    ("gres-flags", "disable-binding"),
    ("hint", "multithread"),
    ("profile", "none"),
    ("acctg-freq", "0"),
    ("tmp", "0"),
    ("threads-per-core", "1"),
    ("cores-per-socket", "1"),
    ("sockets-per-node", "1"),
    ("core-spec", "0"),
    ("thread-spec", "0"),
    ("units", "m"),
];

pub fn is_so_already(long: &str, value: &str) -> bool {
    let values = SO_ALREADY.iter().filter(|(flag, _)| *flag == long).flat_map(|(_, values)| values.split(' '));
    values.into_iter().any(|one| one.eq_ignore_ascii_case(value))
}

use Support::{Always, Refused, Warns, Works};

const fn row(commands: &'static str, support: Support, flags: &'static str, note: &'static str) -> Row {
    Row { commands, support, flags, note }
}

/// The note of the flags that are read as `rackem submit` reads them.
const RACKEMS_OWN: &str = "rackem's own, as in `rackem submit`";
const ALL: &str = "all";
const JOB: &str = "sbatch srun salloc";
const TASKS: &str = "sbatch srun";
const LISTS: &str = "squeue sinfo sacct scontrol";

#[rustfmt::skip]
static TABLE: &[Row] = &[
    row(ALL, Works, "--help --usage -V/--version", ""),
    row(ALL, Warns, "-v/--verbose", "there is nothing more to print"),
    row(ALL, Works, "-M/--clusters= --cluster=", "`all` or `rackem`; RACKEM_CONFIG chooses the cluster"),

    row(JOB, Works, "-N/--nodes= -n/--ntasks= --ntasks-per-node= --tasks-per-node= --ntasks-per-gpu=", "a [range of nodes](../researcher/slurm.md#a-range-of-sizes) gets as many as fit"),
    row(JOB, Works, "--use-min-nodes", ""),
    row(JOB, Works, "-k/--no-kill[=]", "see [losing a node](../researcher/slurm.md#losing-a-node)"),
    row(JOB, Works, "--gres= -G/--gpus= --gpus-per-node= --gpus-per-task=", "GPUs only, of one [type](job-options.md#placement)"),
    row(JOB, Works, "-C/--constraint=", "[features](job-options.md#placement), with no counts or brackets"),
    row(JOB, Works, "--reservation=", "a [reservation](../operator/nodes.md#reservations)'s name or id"),
    row(JOB, Works, "--switches=", "`1`, which makes the job one segment"),
    row(JOB, Works, "-c/--cpus-per-task= --cpus-per-gpu= --mincpus= -O/--overcommit --mem= --mem-per-cpu= --mem-per-gpu=", ""),
    row(JOB, Works, "--gpu-bind=", "`none`, `closest`, `single:`, `per_task:`, `map_gpu:` and `mask_gpu:`"),
    row(JOB, Works, "--mem-bind=", "see [binding](../researcher/mpi.md#binding-tasks); a job's is for its steps"),
    row(JOB, Works, "--exclusive[=]", "`user` and `mcs` take whole nodes too"),
    row(JOB, Works, "--segment= --spread-segments --consolidate-segments -w/--nodelist= -F/--nodefile= -x/--exclude=", ""),
    row(JOB, Works, "--network=", "`unique-channel-per-segment`; any other value warns"),
    row(JOB, Works, "-m/--distribution=", "`block`, `cyclic`, `plane=` or `arbitrary` over nodes; the parts for sockets and cores warn"),
    row(JOB, Works, "-J/--job-name= -p/--partition= -A/--account= -t/--time= -D/--chdir= --comment= -Q/--quiet", ""),
    row(JOB, Works, "-b/--begin= -d/--dependency= -H/--hold --priority= --nice[=]", "a nice value is taken off the priority"),
    row(JOB, Always, "--wait-all-nodes=", ""),
    row(JOB, Works, "--signal=", "`R:` warns"),
    row(JOB, Works, "--mail-type= --mail-user=", "see [notifications](../researcher/jobs.md#notifications)"),
    row(JOB, Works, "--notify=", RACKEMS_OWN),
    row(JOB, Works, "--wckey=", "sets SLURM_WCKEY; reports are by account"),
    row(JOB, Works, "--min-runtime= --grace= --bandwidth= --fence-after= --start-timeout=  --stall-timeout=", RACKEMS_OWN),
    row("sbatch", Works, "--spares= --requeue-on= --max-attempts= --restart= --resize= --request-id=", RACKEMS_OWN),
    row("sbatch", Works, "-a/--array= --wrap= --parsable -W/--wait --requeue --no-requeue --ignore-pbs --kill-on-invalid-dep=", ""),
    row(TASKS, Works, "-o/--output= -e/--error= --open-mode= --export= --test-only", ""),
    row(TASKS, Works, "-i/--input=", "srun takes `all`, `none`, `0` or one file; sbatch only `/dev/null`"),
    row(TASKS, Works, "--container-image= --container-mounts= --container-workdir= --container-name= --container-env= --container-mount-home --no-container-mount-home --container-remap-root --no-container-remap-root --container-writable --container-readonly --container-save=", ""),
    row(TASKS, Always, "--no-container-entrypoint", ""),
    row("srun", Works, "--jobid= --overlap --exact --whole -r/--relative= --pty -l/--label -u/--unbuffered -K/--kill-on-bad-exit[=] -W/--wait=", ""),
    row("srun", Works, "--het-group=", "see [heterogeneous jobs](../researcher/slurm.md#heterogeneous-jobs)"),
    row("srun", Works, "--mpi= --external-launcher", "see [MPI](../researcher/mpi.md)"),
    row("srun", Works, "--cpu-bind= --cpu_bind=", "see [binding](../researcher/mpi.md#binding-tasks)"),
    row("srun", Works, "--propagate[=]", "inside a job, where the default is all; MEMLOCK is always the node's most"),
    row("salloc", Works, "--no-shell", ""),
    row("salloc", Always, "--no-bell", ""),
    row(JOB, Warns, "-q/--qos=", "budgets and --min-runtime take the place of a QOS"),
    row(JOB, Warns, "--prefer= --spread-job", "nodes are not chosen by preferences; use --constraint or --nodes"),
    row(JOB, Warns, "--hint= --ntasks-per-core= --ntasks-per-socket= -S/--core-spec= --thread-spec= --tres-bind= --gres-flags=", "only --cpu-bind, --mem-bind and --gpu-bind bind tasks"),
    row(JOB, Warns, "--cpu-freq= --gpu-freq= --profile= --acctg-freq=", "clocks are not set, and tasks are not profiled"),
    row(JOB, Warns, "-s/--oversubscribe", "jobs never share a GPU or a CPU"),
    row(JOB, Warns, "--time-min=", "the time limit is never lowered"),
    row(JOB, Warns, "--extra=", "the cluster keeps no such record"),
    row("sbatch", Warns, "--propagate[=]", "the script gets the node's resource limits, and srun passes on the script's"),
    row("sbatch", Warns, "--get-user-env[=]", "no login shell is run; begin the script with #!/bin/bash -l"),
    row("srun", Warns, "-E/--preserve-env -X/--disable-status --quit-on-interrupt -T/--threads= --slurmd-debug= --msg-timeout= --accel-bind=", "srun has no such setting"),
    row("salloc", Warns, "--bell -K/--kill-command[=]", "salloc is silent, and hangs up on its command when the job ends"),
    row(JOB, Refused, "--deadline= -I/--immediate[=]", "--test-only says when the job could start"),
    row(JOB, Refused, "--tmp= --threads-per-core= --cores-per-socket= --sockets-per-node= -B/--extra-node-info=", "nodes are not chosen by their disks or cores; use --constraint or a partition"),
    row(JOB, Refused, "--contiguous", "--segment says what must be close together"),
    row(JOB, Refused, "-L/--licenses= --mcs-label=", "the cluster has no licenses or labels, so it cannot hold a job to them"),
    row(JOB, Refused, "--gpus-per-socket= --tres-per-task=", "use --gpus-per-node, --gpus-per-task and --cpus-per-task"),
    row(JOB, Refused, "--uid= --gid=", "a job runs as the user of its token"),
    row(JOB, Refused, "--container= --container-id=", "use --container-image"),
    row(JOB, Refused, "--bb= --bbf= --reboot --x11[=]", "there are no burst buffers, reboots for a job, or X11 forwarding"),
    row(TASKS, Refused, "--container-entrypoint", "an image's entry point is not run"),
    row("sbatch", Refused, "--export-file=", "use --export"),
    row("srun", Refused, "--multi-prog --prolog= --epilog= --task-prolog= --task-epilog= --bcast[=] --resv-ports[=] -Z/--no-allocate", "a step runs one command; wrap it in a script"),

    row("scancel", Works, "-s/--signal= -b/--batch -f/--full -Q/--quiet", ""),
    row("scancel", Works, "-u/--user= --me -n/--name= --jobname= -t/--state= -p/--partition= -A/--account= -w/--nodelist= -R/--reservation=", ""),
    row("scancel", Always, "--ctld", ""),
    row("scancel", Refused, "-i/--interactive -q/--qos= --wckey=", "choose the jobs with squeue, and give their ids"),

    row("squeue", Works, "-j/--jobs[=] -u/--user= --users= --me -n/--name= -t/--states= -p/--partition= -A/--account= -w/--nodelist= -R/--reservation= -s/--steps[=]", ""),
    row("squeue", Works, "-o/--format= -O/--Format= -h/--noheader -l/--long --start -r/--array -S/--sort= -i/--iterate=", ""),
    row("squeue", Refused, "-q/--qos= -L/--licenses=", "the cluster keeps no such record"),
    row("sinfo", Works, "-p/--partition= -n/--nodes= -t/--states= -d/--dead -r/--responding", ""),
    row("sinfo", Works, "-o/--format= -O/--Format= -h/--noheader -l/--long -N/--Node -s/--summarize -R/--list-reasons -S/--sort= -i/--iterate=", ""),
    row("sinfo", Always, "-e/--exact", ""),
    row("sinfo", Refused, "-T/--reservation", "use `scontrol show reservation`"),
    row("squeue sinfo scontrol", Always, "-a/--all --hide --local", "nothing is hidden"),
    row("sacct", Works, "-j/--jobs= -u/--user= -a/--allusers --name= -s/--state= -r/--partition= -A/--accounts= -N/--nodelist= -S/--starttime= -E/--endtime= -D/--duplicates -X/--allocations", ""),
    row("sacct", Works, "-o/--format= --fields= -b/--brief -l/--long -n/--noheader -p/--parsable -P/--parsable2 --delimiter= --array -e/--helpformat", ""),
    row("sacct", Always, "-L/--allclusters --local", ""),
    row("squeue sinfo sacct", Always, "--noconvert", "memory is in MiB"),
    row("sacct", Warns, "--units= -T/--truncate", "memory is in MiB, and times are the job's own"),
    row("sacct", Refused, "-B/--batch-script --env-vars -q/--qos= -W/--wckeys= -g/--group=", "the cluster gives out no such record"),
    row("scontrol", Works, "-o/--oneliner -d/--details -Q/--quiet", ""),
    row(LISTS, Works, "--json[=]", "see [JSON](#json)"),
    row(LISTS, Refused, "--yaml[=]", "use --json"),
    row("sacctmgr sshare", Works, "-n/--noheader -p/--parsable -P/--parsable2", ""),
    row("sacctmgr", Works, "-s/--associations", ""),
    row("sacctmgr", Always, "-i/--immediate -Q/--quiet -r/--readonly", "it changes nothing"),
    row("sshare", Works, "-A/--accounts= -u/--users= -U/--Users -a/--all -o/--format= -l/--long", ""),
    row("sstat", Works, "-j/--jobs= -a/--allsteps -o/--format= --fields= -n/--noheader -p/--parsable -P/--parsable2 -e/--helpformat", ""),
    row("sstat", Always, "--noconvert", "memory is in MiB"),
    row("sstat", Refused, "-i/--pidformat", "run `ps` in the job with `srun --overlap`"),
];

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn no_command_has_a_flag_twice() {
        for command in crate::COMMANDS {
            let (mut longs, mut shorts) = (BTreeSet::new(), BTreeSet::new());
            for flag in rows(command).flat_map(Row::flags) {
                assert!(!flag.long.is_empty() && longs.insert(flag.long), "{command}: {flag:?}");
                assert!(flag.short.is_none_or(|short| shorts.insert(short)), "{command}: {flag:?}");
            }
        }
    }

    #[test]
    fn the_manual_has_this_table() {
        let line = |row: &Row| {
            let flags =
                row.flags.split_whitespace().map(|flag| format!("`{}`", flag.trim_end_matches(['[', '=', ']'])));
            let always = (row.support == Always).then_some("always so");
            let note = Vec::from_iter(always.into_iter().chain([row.note]).filter(|note| !note.is_empty())).join(": ");
            let commands = row.commands.replace(' ', ", ");
            format!("| {commands} | {} | {} | {note} |\n", Vec::from_iter(flags).join(" "), row.verdict())
        };
        let table = format!("|---|---|---|---|\n{}", String::from_iter(TABLE.iter().map(line)));
        let manual = include_str!("../../../docs/reference/slurm.md");
        assert!(manual.ends_with(&table), "docs/reference/slurm.md should end with:\n{table}");
        for (flag, values) in SO_ALREADY {
            assert!(manual.contains(&format!("`--{flag}={}`", values.split(' ').next().unwrap())), "{flag}");
        }
    }
}
