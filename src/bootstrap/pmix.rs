//! A client of PMIx, which Open MPI's `mpirun` and `srun --mpi=pmix` serve.
//!
//! libpmix is loaded at run time, and never unloaded. The few structures used here are laid out by
//! the PMIx standard's ABI. libpmix runs a thread of its own until it is finalized.

use std::ffi::{CStr, CString, c_char, c_int};
use std::{process, ptr, slice};

use libloading::Library;

use super::{Bootstrap, MAX_VALUE, check_entry, check_place};
use crate::{Error, Rank, Result};

const LIBRARY: &str = "libpmix.so.2";

const RANK_WILDCARD: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const BOOL: u16 = 1;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;

/// `pmix_proc_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Proc {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_value_t`.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    uint32: u32,
    bytes: ByteObject,
    widest: [u64; 3],
}

/// `pmix_byte_object_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct ByteObject {
    start: *const u8,
    len: usize,
}

/// `pmix_info_t`.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

const _: () = assert!(size_of::<Proc>() == 260 && size_of::<Value>() == 32);
const _: () = assert!(size_of::<Info>() == 552);

impl Info {
    fn flag(name: &str) -> Self {
        let mut key = [0; 512];
        key[..name.len()].copy_from_slice(name.as_bytes());
        let mut data = Data { widest: [0; 3] };
        data.flag = true;
        Self { key, flags: 0, value: Value { kind: BOOL, data } }
    }
}

type Get = unsafe extern "C" fn(&Proc, *const c_char, *const Info, usize, &mut *mut Value) -> c_int;

struct Calls {
    init: unsafe extern "C" fn(&mut Proc, *mut Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, &mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Proc, usize, *const Info, usize) -> c_int,
    get: Get,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Calls {
    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: loading libpmix is what the launcher expects of its tasks.
        let library = Box::leak(Box::new(unsafe { Library::new(LIBRARY) }?));
        // SAFETY: each field has the type that pmix.h gives the symbol, and the library is leaked.
        unsafe {
            Ok(Self {
                init: *library.get(b"PMIx_Init\0")?,
                put: *library.get(b"PMIx_Put\0")?,
                commit: *library.get(b"PMIx_Commit\0")?,
                fence: *library.get(b"PMIx_Fence\0")?,
                get: *library.get(b"PMIx_Get\0")?,
                finalize: *library.get(b"PMIx_Finalize\0")?,
                error_string: *library.get(b"PMIx_Error_string\0")?,
            })
        }
    }

    fn check(&self, doing: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: any status may be asked about.
        let text = unsafe { (self.error_string)(status) };
        // SAFETY: the answer is always a static C string.
        let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
        Err(Error::startup(format!("{doing} through PMIx: {text}")))
    }
}

pub(super) struct Pmix {
    calls: Calls,
    me: Proc,
    size: u32,
    owner: u32,
}

impl Pmix {
    pub fn connect() -> Result<Self> {
        let calls = Calls::load().map_err(|error| {
            Error::startup(format!(
                "the launcher speaks PMIx, but {LIBRARY} cannot be loaded ({error}): add the \
                 launcher's lib directory to LD_LIBRARY_PATH, install libpmix2 (Debian) or pmix \
                 (Red Hat), or use srun --mpi=pmi2"
            ))
        })?;
        let mut me = Proc { namespace: [0; 256], rank: 0 };
        // SAFETY: the list of directives is empty.
        let status = unsafe { (calls.init)(&mut me, ptr::null_mut(), 0) };
        calls.check("greeting the launcher", status)?;
        let mut pmix = Self { calls, me, size: 0, owner: process::id() };
        pmix.size = match pmix.fetch(RANK_WILDCARD, c"pmix.job.size", &[])? {
            Fetched::Number(size) => size,
            _ => return Err(Error::startup("PMIx gave a job size that is no number")),
        };
        check_place(pmix.rank(), pmix.size)?;
        Ok(pmix)
    }

    fn fetch(&self, rank: u32, key: &CStr, directives: &[Info]) -> Result<Fetched> {
        let (whose, mut found) = (Proc { rank, ..self.me }, ptr::null_mut());
        let list = if directives.is_empty() { ptr::null() } else { directives.as_ptr() };
        // SAFETY: `key` is a C string, and `list` has the given length.
        let status =
            unsafe { (self.calls.get)(&whose, key.as_ptr(), list, directives.len(), &mut found) };
        self.calls.check(&format!("reading {key:?} of rank {rank}"), status)?;
        // SAFETY: on success `found` is null, or a value from `malloc` that the caller owns.
        Ok(unsafe { Fetched::take(found) })
    }
}

enum Fetched {
    Number(u32),
    Bytes(Vec<u8>),
    Other,
}

impl Fetched {
    /// Copies `found` and frees it.
    ///
    /// # Safety
    ///
    /// `found` is null, or a valid value that is not used again. It and its bytes are from `malloc`.
    unsafe fn take(found: *mut Value) -> Self {
        // SAFETY: the caller's promise.
        let Some(value) = (unsafe { found.as_ref() }) else { return Self::Other };
        let fetched = match value.kind {
            // SAFETY: `kind` names the union's field.
            UINT32 => Self::Number(unsafe { value.data.uint32 }),
            BYTE_OBJECT => {
                // SAFETY: `kind` names the union's field.
                let ByteObject { start, len } = unsafe { value.data.bytes };
                let sound = !start.is_null() && len <= MAX_VALUE + 1;
                // SAFETY: a byte object points at `len` bytes.
                let bytes = sound.then(|| unsafe { slice::from_raw_parts(start, len) }.to_vec());
                // SAFETY: the bytes are from `malloc`, and have been copied.
                unsafe { libc::free(start.cast_mut().cast()) };
                bytes.map_or(Self::Other, Self::Bytes)
            }
            _ => Self::Other,
        };
        // SAFETY: the caller's promise.
        unsafe { libc::free(found.cast()) };
        fetched
    }
}

/// Ends every value, because some versions of libpmix lose an empty one.
const TRAILER: u8 = b'.';

fn qualified(key: &str, value: &[u8]) -> Result<CString> {
    check_entry(key, value)?;
    CString::new(format!("nearwire.{key}")).map_err(Error::invalid)
}

impl Bootstrap for Pmix {
    fn rank(&self) -> Rank {
        Rank(self.me.rank)
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let (key, value) = (qualified(key, value)?, [value, &[TRAILER]].concat());
        let bytes = ByteObject { start: value.as_ptr(), len: value.len() };
        let mut value = Value { kind: BYTE_OBJECT, data: Data { bytes } };
        // SAFETY: libpmix copies the key and the bytes before it returns.
        let status = unsafe { (self.calls.put)(SCOPE_GLOBAL, key.as_ptr(), &mut value) };
        self.calls.check("publishing", status)
    }

    fn barrier(&mut self) -> Result<()> {
        // SAFETY: libpmix is initialised.
        self.calls.check("publishing", unsafe { (self.calls.commit)() })?;
        // Collecting brings every value to this node, where it outlives the rank that put it.
        let collect = Info::flag("pmix.collect");
        // SAFETY: no processes means the whole job, and there is one directive.
        let status = unsafe { (self.calls.fence)(ptr::null(), 0, &collect, 1) };
        self.calls.check("waiting for the other ranks", status)
    }

    fn get(&mut self, rank: Rank, key: &str) -> Result<Vec<u8>> {
        // Without this, asking for a key that was never put waits for it.
        let immediate = Info::flag("pmix.immediate");
        match self.fetch(rank.0, &qualified(key, &[])?, &[immediate])? {
            Fetched::Bytes(bytes) if bytes.ends_with(&[TRAILER]) => {
                Ok(bytes[..bytes.len() - 1].to_vec())
            }
            _ => Err(Error::startup(format!("PMIx garbled rank {rank}'s {key}"))),
        }
    }
}

impl Drop for Pmix {
    fn drop(&mut self) {
        // In a forked child libpmix has no thread, and would wait for it for ever.
        if self.owner == process::id() {
            // SAFETY: this pairs with the one `PMIx_Init`, and the list of directives is empty.
            unsafe { (self.calls.finalize)(ptr::null(), 0) };
        }
    }
}
