//! Starts processes with no `exec`, which for a program of this size costs more than all the rest of a launch.
//!
//! A forker is a process with one thread and no open file but its socket. It forks itself for each request,
//! which brings the new process's standard input, output and error. It ends when the socket closes.

use std::ffi::CString;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::Duration;

use nix::sys::signal::{SigHandler, Signal, signal};
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType, recv, recvmsg, send, sendmsg, socketpair,
};
use rustix::process::Pid;
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

/// Room for a path and a few words.
const REQUEST_BYTES: usize = 8_192;
/// For a forker that someone has stopped.
const PATIENCE: Duration = Duration::from_secs(10);
/// A forker ends with its caller, and not at a `pkill` that was meant for the daemon.
const OUTLIVED: [Signal; 6] =
    [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2];

/// A new process's standard input, output and error.
pub type Streams = [OwnedFd; 3];

/// Whose children the new processes are.
#[derive(Clone, Copy, PartialEq)]
pub enum Parent {
    /// Nobody waits for them.
    Forker,
    /// That of the forker itself.
    Caller,
}

/// The caller's end of a forker's socket.
pub struct Requests(OwnedFd);

impl Requests {
    /// Also gives the forker's end.
    pub fn new() -> io::Result<(Requests, OwnedFd)> {
        let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        set_socket_timeout(&ours, Timeout::Recv, Some(PATIENCE))?;
        Ok((Requests(ours), theirs))
    }

    /// Gives the new process's id. `BrokenPipe` means that the forker had died, and that nothing was started.
    /// After any error, a late answer might be taken for the next one's, so this must not be used again.
    pub fn spawn(&self, request: &[u8], streams: &Streams) -> io::Result<io::Result<i32>> {
        let files = streams.each_ref().map(AsFd::as_fd);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        sendmsg(&self.0, &[IoSlice::new(request)], &mut control, SendFlags::NOSIGNAL)?;

        let mut answer = [0; 4];
        if retry_on_intr(|| recv(&self.0, &mut answer, RecvFlags::empty()))?.0 < answer.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(match i32::from_ne_bytes(answer) {
            pid @ 1.. => Ok(pid),
            errno => Err(io::Error::from_raw_os_error(-errno)),
        })
    }
}

/// The body of a forker, whose standard input is its socket. Each new process runs `body` and exits.
pub fn serve(parent: Parent, body: impl Fn(&[u8]) -> anyhow::Result<()>) -> io::Result<()> {
    close_other_files()?;
    // However the daemon was started, tasks begin with the defaults. Rust itself restores SIGPIPE at an `exec`.
    Signal::iterator().filter(|one| *one != Signal::SIGPIPE).for_each(|one| set_ignored(one, false));
    // The kernel then reaps them.
    set_ignored(Signal::SIGCHLD, parent == Parent::Forker);
    OUTLIVED.into_iter().for_each(|one| set_ignored(one, true));
    let (socket, mut buffer) = (rustix::stdio::stdin(), vec![0; REQUEST_BYTES]);
    while let Some((length, streams)) = receive(socket, &mut buffer)? {
        let answer = match fork(parent) {
            Ok(None) => exit_after(|| {
                OUTLIVED.into_iter().chain([Signal::SIGCHLD]).for_each(|one| set_ignored(one, false));
                take(streams)?;
                body(&buffer[..length])
            }),
            Ok(Some(pid)) => pid.as_raw_pid(),
            Err(error) => -error.raw_os_error().unwrap_or(libc::EIO),
        };
        drop(streams);
        send(socket, &answer.to_ne_bytes(), SendFlags::NOSIGNAL)?;
    }
    Ok(())
}

/// Forks this process, which must have started no thread, into a forker of siblings for it.
///
/// `body` must look up no user or group: those libraries may keep files open, and threads of their own.
pub fn start(name: &str, body: impl Fn(&[u8]) -> anyhow::Result<()>) -> io::Result<(Pid, Requests)> {
    let (requests, socket) = Requests::new()?;
    match fork(Parent::Forker)? {
        Some(pid) => Ok((pid, requests)),
        None => exit_after(|| {
            set_name(name);
            dup2_stdin(&socket)?;
            Ok(serve(Parent::Caller, body)?)
        }),
    }
}

/// What `ps` and `top` call this process, since all have the launcher's command line. Linux keeps 15 bytes.
pub fn set_name(name: &str) {
    let _ = CString::new(name).map(|name| rustix::thread::set_name(&name));
}

/// `None` once the caller has gone.
fn receive(socket: impl AsFd, request: &mut [u8]) -> io::Result<Option<(usize, Streams)>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received =
        retry_on_intr(|| recvmsg(&socket, &mut [IoSliceMut::new(request)], &mut control, RecvFlags::CMSG_CLOEXEC))?;
    let streams = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => Streams::try_from(Vec::from_iter(files)).ok(),
        _ => None,
    });
    Ok(streams.map(|streams| (received.bytes, streams)))
}

fn take([input, output, error]: Streams) -> rustix::io::Result<()> {
    dup2_stdin(input)?;
    dup2_stdout(output)?;
    dup2_stderr(error)
}

/// A socket that stayed open here would make a dead supervisor seem alive, and a device would escape the filter.
#[expect(unsafe_code, reason = "they belong to the code that forked, which never goes on in this process")]
fn close_other_files() -> io::Result<()> {
    let mut open: Vec<i32> = Vec::new();
    for entry in Path::new("/proc/self/fd").read_dir()? {
        open.extend(entry?.file_name().to_str().and_then(|number| number.parse::<i32>().ok()));
    }
    for number in open.into_iter().filter(|number| *number > libc::STDERR_FILENO) {
        // SAFETY: no owner of the descriptor is used or dropped again. That of the listing itself is closed already.
        unsafe { libc::close(number) };
    }
    Ok(())
}

#[expect(unsafe_code, reason = "nix marks every change of a signal's action as unsafe")]
fn set_ignored(which: Signal, is_ignored: bool) {
    // SAFETY: neither action runs any code of ours. SIGKILL and SIGSTOP refuse, and need no change.
    let _ = unsafe { signal(which, if is_ignored { SigHandler::SigIgn } else { SigHandler::SigDfl }) };
}

/// Gives `None` in the new process.
#[expect(unsafe_code, reason = "std has no fork")]
fn fork(parent: Parent) -> io::Result<Option<Pid>> {
    let flags = libc::c_long::from(libc::CLONE_PARENT | libc::SIGCHLD);
    // SAFETY: no other thread of ours exists, so the copy needs no lock that it cannot take. With these flags
    // and no pointers, `clone` differs from `fork` only in who the parent is.
    let pid = unsafe {
        match parent {
            Parent::Forker => libc::fork(),
            Parent::Caller => libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) as i32,
        }
    };
    if pid < 0 { Err(io::Error::last_os_error()) } else { Ok(Pid::from_raw(pid)) }
}

/// Keeps a new process from returning, or unwinding, into the code that forked it.
#[expect(unsafe_code, reason = "std's exit would run the handlers of the process that forked")]
fn exit_after(body: impl FnOnce() -> anyhow::Result<()>) -> ! {
    let outcome =
        catch_unwind(AssertUnwindSafe(|| body().inspect_err(|error| anstream::eprintln!("rackem: {error:#}"))));
    // SAFETY: the call takes no pointer.
    unsafe { libc::_exit(i32::from(!matches!(outcome, Ok(Ok(()))))) }
}
