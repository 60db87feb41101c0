//! Interactive shells, on a real terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::harness::{Cluster, Running, is_running, signal, until};

/// A command on a terminal, seen from the side of the person who types.
pub struct Terminal {
    master: File,
    child: Running,
    unread: String,
}

impl Terminal {
    pub fn start(command: &mut Command) -> Terminal {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags).unwrap();
        unlockpt(&master).unwrap();
        tcsetwinsize(&master, Winsize { ws_row: 30, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        let theirs = || -> OwnedFd { ioctl_tiocgptpeer(&master, flags).unwrap() };
        let child = Running(command.stdin(theirs()).stdout(theirs()).stderr(theirs()).spawn().unwrap());
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        let terminal = Terminal { master: master.into(), child, unread: String::new() };
        until("the terminal is raw", || terminal.is_raw().then_some(()));
        terminal
    }

    fn is_raw(&self) -> bool {
        !tcgetattr(&self.master).unwrap().local_modes.contains(LocalModes::ICANON)
    }

    pub fn type_in(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    fn has_shown(&mut self, text: &str) -> bool {
        let mut bytes = Vec::new();
        let _ = self.master.read_to_end(&mut bytes);
        self.unread += &String::from_utf8_lossy(&bytes);
        self.unread.find(text).map(|at| drop(self.unread.drain(..at + text.len()))).is_some()
    }

    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        until(&format!("the terminal shows {text:?}"), || self.has_shown(text).then_some(()));
    }

    /// The command's status, once it has left the terminal as it found it.
    pub fn finish(&mut self) -> Option<i32> {
        let status = until("the command ends", || self.child.0.try_wait().unwrap());
        assert!(!self.is_raw());
        status.code()
    }
}

#[test]
fn a_shell_has_a_terminal_with_its_size_and_its_keys() {
    let cluster = Cluster::start("--trays 2", "grace = '10m'");
    let job = cluster.submit("-N 2", "exec sleep 600");
    cluster.reach(job, "running");
    let open =
        || Terminal::start(cluster.command(&format!("exec {job} --node r1t02 --pty -- sh -i")).env("TERM", "vt100"));

    let mut shell = open();
    shell.type_in("echo $RACKEM_NODE $TERM $(stty size) >/dev/tty\n");
    shell.expect("r1t02 vt100 30 100");
    tcsetwinsize(&shell.master, Winsize { ws_row: 50, ws_col: 132, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    // It is not the command's controlling terminal, so Linux sends none.
    signal(shell.child.0.id(), Signal::WINCH);
    shell.type_in("until [ \"$(stty size)\" = '50 132' ]; do sleep 0.1; done; echo resized-$((1 + 1))\n");
    shell.expect("resized-2");

    shell.type_in("sh -c 'echo sleeping-$((1 + 2)); exec sleep 600'\n");
    shell.expect("sleeping-3");
    shell.type_in("\x03");
    shell.expect("^C");
    shell.type_in("echo status-$?\n");
    shell.expect("status-130");
    // A signal for the job's tasks would kill the shell.
    cluster.rackem(&format!("signal {job} CONT")).fails(0, "sent to 2 tasks");
    shell.type_in("exit 7\n");
    assert_eq!(shell.finish(), Some(7));

    // A shell ignores SIGTERM, and must not keep the job for the whole grace.
    let mut shell = open();
    shell.type_in("echo ready-$((2 + 2))\n");
    shell.expect("ready-4");
    cluster.rackem(&format!("cancel {job}")).ok();
    shell.expect("cancelled by");
    assert_ne!(shell.finish(), Some(0));
    cluster.reach(job, "cancelled");
}

#[test]
fn a_new_job_on_a_terminal_ends_with_its_command_or_its_caller() {
    // Neither the grace nor the wait for a caller is what ends these jobs.
    let cluster = Cluster::start("--trays 2", "grace = '10m', lost_timeout = '1h'");
    let open = |words: &str| {
        let mut shell = Terminal::start(cluster.command(&format!("run --pty {words} -- sh")).env("TERM", "vt100"));
        shell.type_in("echo $$ >pid-$RACKEM_JOB_ID; echo ready-$((1 + 1))\n");
        shell.expect("ready-2");
        shell
    };

    let mut shell = open("-N 2 --tasks-per-node 2 --env A=given");
    shell.type_in("echo $A $TERM $RANK/$WORLD_SIZE $(stty size) >/dev/tty\n");
    shell.expect("given vt100 0/4 30 100");
    assert_eq!(cluster.job(1)["name"], "sh");
    cluster.rackem("requeue 1").fails(1, "job 1 is interactive");
    shell.type_in("sh -c 'echo sleeping-$((1 + 2)); exec sleep 600'\n");
    shell.expect("sleeping-3");
    shell.type_in("\x03");
    shell.expect("^C");
    shell.type_in("exit $?\n");
    assert_eq!(shell.finish(), Some(130));
    assert_eq!(cluster.reach(1, "failed")["exit_code"], 130);

    let mut shell = open("");
    shell.type_in("\x04");
    assert_eq!(shell.finish(), Some(0));
    cluster.reach(2, "completed");

    for (job, ending) in [(3, Signal::HUP), (4, Signal::KILL)] {
        let shell = open("");
        signal(shell.child.0.id(), ending);
        until("the job has ended", || cluster.job(job)["ended_at"].as_str().map(drop));
        assert!(!is_running(cluster.read(&format!("pid-{job}")).trim().parse().unwrap()));
    }

    // A terminal that hangs up stops the step, and types nothing into it.
    let mut shell = open("");
    shell.type_in("sh -c 'echo reading-$((1 + 1)); while cat; do touch got-ctrl-d; done'\n");
    shell.expect("reading-2");
    drop(shell.master);
    until("the job has ended", || cluster.job(5)["ended_at"].as_str().map(drop));
    assert!(!cluster.path("got-ctrl-d").exists());

    for flag in ["--output out", "--signal USR1", "--spares 1", "--restart node", "--requeue-on failure"] {
        let name = flag.split(' ').next().unwrap();
        cluster.rackem(&format!("run --pty {flag} -- sh")).fails(2, &format!("--pty rules out {name}"));
    }
}

#[test]
fn the_end_of_input_ends_a_shell() {
    let cluster = Cluster::start("--trays 2", "");
    cluster.rackem("slurm install bin").ok();
    let job = cluster.submit("", "exec sleep 600");
    cluster.reach(job, "running");
    for (mut command, input, status) in [
        (cluster.command("run --pty -- bash --norc"), "", 0),
        (cluster.command("run --pty -- bash --norc"), "(exit 3)\n", 3),
        (cluster.command(&format!("exec {job} --pty -- bash --norc")), "(exit 4)", 4),
        (crate::slurm::command(&cluster, "exec srun --pty bash --norc"), "cat\n", 0),
    ] {
        cluster.write("input", input);
        command.stdin(File::open(cluster.path("input")).unwrap()).stdout(Stdio::null());
        let mut shell = Running(command.spawn().unwrap());
        assert_eq!(until("the shell ends", || shell.0.try_wait().unwrap()).code(), Some(status), "{input:?}");
    }
}
