//! What libpmix calls, on a thread of its own. Each call becomes a [`Call`], which is completed later.

#![expect(unsafe_code, reason = "libpmix calls these, and is called back")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

pub type Status = c_int;
pub const SUCCESS: Status = 0;
const NOT_FOUND: Status = -46;
const NOT_SUPPORTED: Status = -47;
/// It is done, and no completion will be called.
pub const OPERATION_SUCCEEDED: Status = -157;
/// Every rank of the namespace.
pub const WILDCARD: u32 = u32::MAX - 1;

/// `pmix_proc_t`.
#[repr(C)]
pub struct Proc {
    pub namespace: [u8; 256],
    pub rank: u32,
}

type Opaque = *mut c_void;
type OpDone = Option<unsafe extern "C" fn(Status, Opaque)>;
type Release = Option<unsafe extern "C" fn(Opaque)>;
type DataDone = Option<unsafe extern "C" fn(Status, *const u8, usize, Opaque, Release, Opaque)>;

/// `pmix_server_module_t`. Its later entries are null, and libpmix refuses what they would serve.
#[repr(C)]
pub struct Module {
    connected: unsafe extern "C" fn(&Proc, Opaque, OpDone, Opaque) -> Status,
    finalized: unsafe extern "C" fn(&Proc, Opaque, OpDone, Opaque) -> Status,
    abort: unsafe extern "C" fn(&Proc, Opaque, c_int, *const c_char, Opaque, usize, OpDone, Opaque) -> Status,
    fence: unsafe extern "C" fn(*const Proc, usize, Opaque, usize, *const u8, usize, DataDone, Opaque) -> Status,
    fetch: unsafe extern "C" fn(&Proc, Opaque, usize, DataDone, Opaque) -> Status,
    /// More than any release has.
    rest: [usize; 123],
}

pub static MODULE: Module = Module { connected, finalized, abort, fence, fetch, rest: [0; 123] };

pub enum Call {
    Connected(u32),
    Finalized(u32, Done),
    Abort {
        rank: u32,
        status: i32,
        message: String,
        done: Done,
    },
    Fence {
        ranks: Vec<u32>,
        data: Vec<u8>,
        reply: Reply,
    },
    /// For what a rank on another node has published.
    Fetch {
        rank: u32,
        reply: Reply,
    },
}

/// A completion, and the address of the library's own record of the call.
pub struct Done(OpDone, usize);
pub struct Reply(DataDone, usize);

static CALLS: OnceLock<UnboundedSender<Call>> = OnceLock::new();

/// Before the library is started.
pub fn listen() -> UnboundedReceiver<Call> {
    let (sender, calls) = unbounded_channel();
    let _ = CALLS.set(sender);
    calls
}

fn pass(call: Call) -> Status {
    if CALLS.get().is_some_and(|calls| calls.send(call).is_ok()) { SUCCESS } else { NOT_SUPPORTED }
}

impl Done {
    pub fn complete(self) {
        // SAFETY: this is the completion that came with the record, it is called once, and any thread may call it.
        let _ = self.0.map(|done| unsafe { done(SUCCESS, self.1 as Opaque) });
    }
}

impl Reply {
    pub fn complete(self, data: Option<Vec<u8>>) {
        let Some(done) = self.0 else { return };
        let (status, data) = data.map_or((NOT_FOUND, Vec::new()), |data| (SUCCESS, data));
        let (start, length) = (if data.is_empty() { std::ptr::null() } else { data.as_ptr() }, data.len());
        // SAFETY: as in `Done`. The bytes stay where they are until the library hands the box to `release`.
        unsafe { done(status, start, length, self.1 as Opaque, Some(release), Box::into_raw(Box::new(data)).cast()) }
    }
}

unsafe extern "C" fn release(data: Opaque) {
    // SAFETY: it is the box that `Reply::complete` gave away.
    drop(unsafe { Box::from_raw(data.cast::<Vec<u8>>()) });
}

/// # Safety
/// `start` is null, or has so many items.
unsafe fn items<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's word.
    if start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } }
}

/// Releases differ in whether they wait for a completion. All accept this.
fn at_once(done: Done) -> Status {
    if done.0.is_none() {
        return OPERATION_SUCCEEDED;
    }
    done.complete();
    SUCCESS
}

extern "C" fn connected(process: &Proc, _: Opaque, done: OpDone, record: Opaque) -> Status {
    pass(Call::Connected(process.rank));
    at_once(Done(done, record as usize))
}

extern "C" fn finalized(process: &Proc, _: Opaque, done: OpDone, record: Opaque) -> Status {
    pass(Call::Finalized(process.rank, Done(done, record as usize)))
}

unsafe extern "C" fn abort(
    process: &Proc,
    _: Opaque,
    status: c_int,
    message: *const c_char,
    _: Opaque,
    _: usize,
    done: OpDone,
    record: Opaque,
) -> Status {
    // SAFETY: it is null or a C string, for the length of this call.
    let message = (!message.is_null()).then(|| unsafe { CStr::from_ptr(message) }.to_string_lossy().into_owned());
    let (message, done) = (message.unwrap_or_default(), Done(done, record as usize));
    pass(Call::Abort { rank: process.rank, status, message, done })
}

unsafe extern "C" fn fence(
    members: *const Proc,
    count: usize,
    _: Opaque,
    _: usize,
    data: *const u8,
    length: usize,
    done: DataDone,
    record: Opaque,
) -> Status {
    // SAFETY: the library gives each array with its length, for the length of this call.
    let (members, data) = unsafe { (items(members, count), items(data, length)) };
    let ranks = members.iter().map(|member| member.rank).collect();
    pass(Call::Fence { ranks, data: data.into(), reply: Reply(done, record as usize) })
}

extern "C" fn fetch(process: &Proc, _: Opaque, _: usize, done: DataDone, record: Opaque) -> Status {
    pass(Call::Fetch { rank: process.rank, reply: Reply(done, record as usize) })
}

/// Waits for [`published`].
pub type Waiter = oneshot::Sender<Option<Vec<u8>>>;

/// The completion of `PMIx_server_dmodex_request`.
///
/// # Safety
/// `waiter` is a box that was given away for this one call.
pub unsafe extern "C" fn published(status: Status, data: *const u8, length: usize, waiter: Opaque) {
    // SAFETY: the caller's word, and the library gives the bytes with their length.
    let (waiter, data) = unsafe { (Box::from_raw(waiter.cast::<Waiter>()), items(data, length)) };
    let _ = waiter.send((status == SUCCESS).then(|| data.into()));
}
