//! `pam_rackem.so PROGRAM FOLDER`: lets a user in only where they have a job, and puts the session in its sandbox.
//!
//! PROGRAM is `rackem`, which makes every decision, and FOLDER is the node daemon's. This module runs inside sshd, so it
//! does only what no other process can do for sshd: it joins namespaces, binds memory and sets variables.

#![expect(unsafe_code, reason = "libpam calls this module, and is called by it, as C")]

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_ulong, c_void};
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::ptr::{null, null_mut};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

const PAM_SUCCESS: c_int = 0;
const PAM_PERM_DENIED: c_int = 6;
const PAM_SESSION_ERR: c_int = 14;
const PAM_ERROR_MSG: c_int = 3;
const PAM_RHOST: c_int = 4;

// sshd has loaded libpam already, so the build needs neither the library nor its headers.
unsafe extern "C" {
    fn pam_get_user(handle: *mut c_void, user: *mut *const c_char, prompt: *const c_char) -> c_int;
    fn pam_get_item(handle: *const c_void, kind: c_int, item: *mut *const c_void) -> c_int;
    fn pam_putenv(handle: *mut c_void, entry: *const c_char) -> c_int;
    fn pam_prompt(handle: *mut c_void, style: c_int, response: *mut *mut c_char, format: *const c_char, ...) -> c_int;
    fn pam_syslog(handle: *const c_void, priority: c_int, format: *const c_char, ...);
}

/// One call from libpam.
struct Call<'a> {
    handle: *mut c_void,
    arguments: Vec<&'a OsStr>,
}

impl Call<'_> {
    /// # Safety
    /// The arguments are those of a call from libpam that has yet to return.
    unsafe fn new(handle: *mut c_void, count: c_int, words: *const *const c_char) -> Self {
        // SAFETY: libpam passes `count` C strings, which outlive the call.
        let word = |index| OsStr::from_bytes(unsafe { CStr::from_ptr(*words.add(index)) }.to_bytes());
        Call { handle, arguments: (0..count as usize).map(word).collect() }
    }

    fn user(&self) -> io::Result<&OsStr> {
        let mut user = null();
        // SAFETY: the handle is live, and a null prompt means the default.
        if unsafe { pam_get_user(self.handle, &mut user, null()) } != PAM_SUCCESS || user.is_null() {
            return Err(io::Error::other("rackem: PAM names no user"));
        }
        // SAFETY: it is a C string that the handle owns.
        Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(user) }.to_bytes()))
    }

    /// The name or the address that the connection comes from. Empty if PAM has none.
    fn remote_host(&self) -> &OsStr {
        let mut host = null();
        // SAFETY: the handle is live.
        if unsafe { pam_get_item(self.handle, PAM_RHOST, &mut host) } != PAM_SUCCESS || host.is_null() {
            return OsStr::new("");
        }
        // SAFETY: this item is a C string that the handle owns.
        OsStr::from_bytes(unsafe { CStr::from_ptr(host.cast()) }.to_bytes())
    }

    /// Gives what the program has printed, or else its refusal.
    fn ask(&self, question: &str, input: Stdio) -> io::Result<String> {
        let [program, folder] = self.arguments[..] else {
            return Err(io::Error::other("rackem: pam_rackem.so takes a program and a folder"));
        };
        let mut command = Command::new(program);
        command.env_clear().arg(question).arg(folder).arg(self.user()?).arg(std::process::id().to_string());
        command.arg(self.remote_host()).stdin(input);
        let output = command.output().map_err(|error| cannot(&format!("run {}", program.display()), error))?;
        if output.status.success() {
            return String::from_utf8(output.stdout).map_err(io::Error::other);
        }
        Err(io::Error::other(match String::from_utf8_lossy(&output.stderr).trim() {
            "" => format!("rackem: {} ended with {}", program.display(), output.status),
            refusal => refusal.to_owned(),
        }))
    }

    /// Once the program has answered, this process is in the job's cgroups. `ssh::gate` writes the answer.
    fn enter_job(&self) -> io::Result<()> {
        let (namespaces, programs_end) = UnixStream::pair()?;
        let answer = self.ask("ssh-adopt", OwnedFd::from(programs_end).into())?;
        let mut fields = answer.split_terminator('\0');
        let Some(memory_nodes) = fields.next() else {
            return Err(io::Error::other("rackem: the program's answer is incomplete"));
        };
        join_namespaces(&namespaces).map_err(|error| cannot("join the job's namespaces", error))?;
        bind_memory(memory_nodes).map_err(|error| cannot("bind the session's memory", error))?;
        forbid_new_privileges().map_err(|error| cannot("turn setuid programs off", error))?;
        // The session has left logind's cgroup, so systemd removes this folder. VS Code's server would put its sockets there.
        // SAFETY: the handle is live. A name with no `=` removes the variable, and fails only if there is none.
        unsafe { pam_putenv(self.handle, c"XDG_RUNTIME_DIR".as_ptr()) };
        for variable in fields {
            let variable = CString::new(variable)?;
            // SAFETY: the handle is live, and libpam copies the string.
            if unsafe { pam_putenv(self.handle, variable.as_ptr()) } != PAM_SUCCESS {
                return Err(io::Error::other("rackem: cannot set the job's variables"));
            }
        }
        Ok(())
    }

    /// Tells the user and the system's log of a failure.
    fn conclude(&self, outcome: io::Result<()>, refusal: c_int) -> c_int {
        let Err(error) = outcome else { return PAM_SUCCESS };
        let message = CString::new(error.to_string()).unwrap_or_default();
        // SAFETY: the handle is live, each format takes one C string, and a message of this style has no response.
        unsafe {
            pam_syslog(self.handle, libc::LOG_NOTICE, c"%s".as_ptr(), message.as_ptr());
            pam_prompt(self.handle, PAM_ERROR_MSG, null_mut(), c"%s".as_ptr(), message.as_ptr());
        }
        refusal
    }
}

fn cannot(what: &str, error: io::Error) -> io::Error {
    io::Error::other(format!("rackem: cannot {what}: {error}"))
}

fn checked(status: impl Into<i64>) -> io::Result<()> {
    if status.into() == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The next open file that the program has left in the socket.
fn receive_file(socket: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.ok_or_else(|| io::Error::other("its supervisor has not sent them"))
}

fn join_namespaces(socket: &UnixStream) -> io::Result<()> {
    // A thread that shares its root folder cannot join a mount namespace, and another module may have started threads.
    // SAFETY: the call takes no pointer.
    checked(unsafe { libc::unshare(libc::CLONE_FS) })?;
    for kind in [libc::CLONE_NEWIPC, libc::CLONE_NEWNS] {
        let namespace = receive_file(socket)?;
        // SAFETY: the call takes no pointer, and the file is open.
        checked(unsafe { libc::setns(namespace.as_raw_fd(), kind) })?;
    }
    Ok(())
}

/// Keeps the session's pages out of the GPUs' memory, on a node that has that as NUMA nodes.
fn bind_memory(nodes: &str) -> io::Result<()> {
    const WORD: usize = c_ulong::BITS as usize;
    let mut mask = Vec::<c_ulong>::new();
    for node in nodes.split_whitespace() {
        let node: usize = node.parse().map_err(io::Error::other)?;
        mask.resize(mask.len().max(node / WORD + 1), 0);
        mask[node / WORD] |= 1 << (node % WORD);
    }
    if mask.is_empty() {
        return Ok(());
    }
    // SAFETY: the kernel reads one bit fewer than it is told of, and `mask` has that many.
    checked(unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_BIND, mask.as_ptr(), mask.len() * WORD + 1) })
}

/// As for a task. A setuid helper, such as nvidia-modprobe, could make nodes for other channels.
fn forbid_new_privileges() -> io::Result<()> {
    let (on, unused): (c_ulong, c_ulong) = (1, 0);
    // SAFETY: the call takes no pointer.
    checked(unsafe { libc::prctl(libc::PR_SET_NO_NEW_PRIVS, on, unused, unused, unused) })
}

/// Only refuses. For keyboard-interactive logins, sshd calls this in a process from which the session does not descend.
///
/// # Safety
/// Only libpam may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pam_sm_acct_mgmt(
    handle: *mut c_void,
    _flags: c_int,
    count: c_int,
    words: *const *const c_char,
) -> c_int {
    // SAFETY: these are libpam's arguments.
    let call = unsafe { Call::new(handle, count, words) };
    call.conclude(call.ask("ssh-admit", Stdio::null()).map(drop), PAM_PERM_DENIED)
}

/// sshd calls this before it forks the process that serves the connection. After a failure it runs no command and
/// forwards nothing.
///
/// # Safety
/// Only libpam may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pam_sm_open_session(
    handle: *mut c_void,
    _flags: c_int,
    count: c_int,
    words: *const *const c_char,
) -> c_int {
    // SAFETY: these are libpam's arguments.
    let call = unsafe { Call::new(handle, count, words) };
    call.conclude(call.enter_job(), PAM_SESSION_ERR)
}

/// What the session leaves running stays in the job, and ends with it.
#[unsafe(no_mangle)]
pub extern "C" fn pam_sm_close_session(_: *mut c_void, _: c_int, _: c_int, _: *const *const c_char) -> c_int {
    PAM_SUCCESS
}
