//! Calls into libpmix, of release 4 or later. What they allocate is left until the process ends with its step.

#![expect(unsafe_code, reason = "libpmix is a C library, loaded at run time")]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use anyhow::{Context, bail, ensure};
use tokio::sync::oneshot;

use super::callbacks::{self, MODULE, Module, OPERATION_SUCCEEDED, Proc, SUCCESS, Status, Waiter};

type Opaque = *mut c_void;
type Published = unsafe extern "C" fn(Status, *const u8, usize, Opaque);
type MakeMap = unsafe extern "C" fn(*const c_char, &mut *const c_char) -> Status;

/// `pmix_data_array_t`.
#[repr(C)]
struct Array {
    kind: u16,
    size: usize,
    items: Opaque,
}

/// One of the library's own encodings, which is not always a C string.
#[derive(Clone, Copy)]
pub struct Encoded(*const c_char);

pub enum Value<'a> {
    Bool(bool),
    Number(u32),
    Rank(u32),
    Text(&'a str),
    Map(Encoded),
}

/// The signatures are those of `pmix_server.h` and `pmix.h`. A null completion makes a call wait.
pub struct Library {
    init: unsafe extern "C" fn(&Module, Opaque, usize) -> Status,
    node_map: MakeMap,
    rank_map: MakeMap,
    register_namespace: unsafe extern "C" fn(&[u8; 256], c_int, Opaque, usize, Opaque, Opaque) -> Status,
    register_client: unsafe extern "C" fn(&Proc, u32, u32, Opaque, Opaque, Opaque) -> Status,
    setup_fork: unsafe extern "C" fn(&Proc, &mut *const *const c_char) -> Status,
    request_published: unsafe extern "C" fn(&Proc, Published, Opaque) -> Status,
    list_start: unsafe extern "C" fn() -> Opaque,
    list_add: unsafe extern "C" fn(Opaque, *const c_char, *const c_void, u16) -> Status,
    list_convert: unsafe extern "C" fn(Opaque, &mut Array) -> Status,
}

fn check(what: &str, status: Status) -> anyhow::Result<()> {
    ensure!([SUCCESS, OPERATION_SUCCEEDED].contains(&status), "libpmix could not {what}: its status is {status}");
    Ok(())
}

fn process(namespace: &str, rank: u32) -> Proc {
    let mut process = Proc { namespace: [0; 256], rank };
    process.namespace[..255].iter_mut().zip(namespace.bytes()).for_each(|(place, byte)| *place = byte);
    process
}

impl Library {
    pub fn load(name: &str) -> anyhow::Result<Library> {
        // SAFETY: it is the user's own choice of a library, in a process of that user's.
        let library = unsafe { libloading::Library::new(name) }.context(
            "this MPI needs PMIx, and the node has no libpmix; an operator can install libpmix2, \
             or RACKEM_PMIX_LIBRARY can name another",
        )?;
        let library: &'static libloading::Library = Box::leak(Box::new(library));
        macro_rules! function {
            ($name:literal) => {{
                // SAFETY: the field's type is the function's signature, and the library is never unloaded.
                let found = unsafe { library.get(concat!($name, "\0").as_bytes()) };
                *found.with_context(|| format!("{name} is not a libpmix of release 4 or later"))?
            }};
        }
        Ok(Library {
            init: function!("PMIx_server_init"),
            node_map: function!("PMIx_generate_regex"),
            rank_map: function!("PMIx_generate_ppn"),
            register_namespace: function!("PMIx_server_register_nspace"),
            register_client: function!("PMIx_server_register_client"),
            setup_fork: function!("PMIx_server_setup_fork"),
            request_published: function!("PMIx_server_dmodex_request"),
            list_start: function!("PMIx_Info_list_start"),
            list_add: function!("PMIx_Info_list_add"),
            list_convert: function!("PMIx_Info_list_convert"),
        })
    }

    /// An array of `pmix_info_t`.
    fn infos(&self, facts: &[(&str, Value)]) -> anyhow::Result<Array> {
        // SAFETY: it takes nothing.
        let list = unsafe { (self.list_start)() };
        for (key, value) in facts {
            let (name, text);
            // The numbers are `PMIX_BOOL` and the like.
            let (data, kind): (*const c_void, u16) = match value {
                Value::Bool(flag) => (std::ptr::from_ref(flag).cast(), 1),
                Value::Number(number) => (std::ptr::from_ref(number).cast(), 14),
                Value::Rank(rank) => (std::ptr::from_ref(rank).cast(), 40),
                Value::Map(Encoded(start)) => (start.cast(), 49),
                Value::Text(words) => {
                    text = CString::new(*words)?;
                    (text.as_ptr().cast(), 3)
                }
            };
            name = CString::new(*key)?;
            // SAFETY: `data` points to a value of that kind, which the library copies.
            check(&format!("take {key}"), unsafe { (self.list_add)(list, name.as_ptr(), data, kind) })?;
        }
        let mut array = Array { kind: 0, size: 0, items: null_mut() };
        // SAFETY: the list is the library's own.
        check("make a list", unsafe { (self.list_convert)(list, &mut array) })?;
        Ok(array)
    }

    pub fn init(&self, facts: &[(&str, Value)]) -> anyhow::Result<()> {
        let infos = self.infos(facts)?;
        // SAFETY: the module is static, and the library only copies it.
        check("start its server", unsafe { (self.init)(&MODULE, infos.items, infos.size) })
    }

    /// From such as `a,b` and `0,1;2,3`.
    pub fn maps(&self, nodes: &str, ranks: &str) -> anyhow::Result<[Encoded; 2]> {
        let encode = |make: MakeMap, text: &str| {
            let (text, mut map) = (CString::new(text)?, null());
            // SAFETY: it reads a C string, and allocates the map.
            check("map the ranks", unsafe { make(text.as_ptr(), &mut map) }).map(|()| Encoded(map))
        };
        Ok([encode(self.node_map, nodes)?, encode(self.rank_map, ranks)?])
    }

    /// `local` are this node's ranks, which must take themselves for that user and group.
    pub fn register(
        &self,
        namespace: &str,
        local: &[u32],
        [uid, gid]: [u32; 2],
        facts: &[(&str, Value)],
    ) -> anyhow::Result<()> {
        let (infos, name, none) = (self.infos(facts)?, process(namespace, 0).namespace, null_mut());
        // SAFETY: the array is the library's own, and the call waits.
        let status =
            unsafe { (self.register_namespace)(&name, local.len() as c_int, infos.items, infos.size, none, none) };
        check("register the step", status)?;
        for &rank in local {
            // SAFETY: the call waits.
            check("register a rank", unsafe {
                (self.register_client)(&process(namespace, rank), uid, gid, none, none, none)
            })?;
        }
        Ok(())
    }

    /// Where the library would have had the rank connect.
    pub fn uri(&self, namespace: &str, rank: u32) -> anyhow::Result<String> {
        let mut next = null();
        // SAFETY: from a null one, it allocates an environment.
        check("say where it listens", unsafe { (self.setup_fork)(&process(namespace, rank), &mut next) })?;
        while let Some(entry) =
            // SAFETY: an environment is an array of C strings that ends with a null.
            unsafe { next.as_ref().filter(|entry| !entry.is_null()).map(|entry| CStr::from_ptr(*entry)) }
        {
            if let Some((_, uri)) =
                entry.to_string_lossy().split_once('=').filter(|(name, _)| name.starts_with("PMIX_SERVER_URI"))
            {
                return Ok(uri.into());
            }
            next = next.wrapping_add(1);
        }
        bail!("libpmix does not say where it listens")
    }

    /// What a local rank has published, once it has.
    pub fn published(&self, namespace: &str, rank: u32) -> oneshot::Receiver<Option<Vec<u8>>> {
        let (waiter, answer) = oneshot::channel();
        let waiter: Opaque = Box::into_raw(Box::<Waiter>::new(waiter)).cast();
        // SAFETY: `published` takes the box back: from the library, or from here if that has refused.
        unsafe {
            let status = (self.request_published)(&process(namespace, rank), callbacks::published, waiter);
            if status != SUCCESS {
                callbacks::published(status, null(), 0, waiter);
            }
        }
        answer
    }
}
