//! Joining a job, through its launcher or through the caller's own means, and leaving it.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;

use super::handle::nw_endpoint;
use super::result::nw_result::{self, NW_OK};
use super::result::{guard, required};
use crate::bootstrap::{self, Bootstrap, Exchange};
use crate::engine::{Handle, startup};
use crate::{Error, Rank, Result, Settings};

/// The longest value that nearwire puts in an `nw_store`.
pub const NW_MAX_VALUE: usize = 16384;
const _: () = assert!(NW_MAX_VALUE == bootstrap::MAX_VALUE);

/// A caller's allgather, through which ranks exchange their business cards, job key included.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct nw_allgather {
    /// This process's rank.
    pub rank: u32,
    /// How many ranks the job has.
    pub size: u32,
    /// Passed to `gather`.
    pub user: *mut c_void,
    /// Fills `all` with the `len` bytes of each rank, in order of rank, and returns 0. It is
    /// called a few times, on all ranks alike, and only while the endpoint is being opened.
    pub gather: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            mine: *const c_void,
            len: usize,
            all: *mut c_void,
        ) -> c_int,
    >,
}

/// A caller's key-value store. Unlike an allgather, it lets a rank read only the cards that it
/// needs. Each function returns 0 on success, and must not use the endpoint.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct nw_store {
    /// This process's rank.
    pub rank: u32,
    /// How many ranks the job has.
    pub size: u32,
    /// Passed to each function.
    pub user: *mut c_void,
    /// Publishes a value under this rank's `key`, which is up to 32 letters or digits.
    pub put: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            key: *const c_char,
            value: *const c_void,
            len: usize,
        ) -> c_int,
    >,
    /// Waits for every rank, and makes all that they have put visible.
    pub barrier: Option<unsafe extern "C" fn(user: *mut c_void) -> c_int>,
    /// Copies what `rank` has put into `value`, which has room for `NW_MAX_VALUE` bytes. Any call
    /// on the endpoint may come here, and it must not need `rank`'s help.
    pub get: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            rank: u32,
            key: *const c_char,
            value: *mut c_void,
            len: *mut usize,
        ) -> c_int,
    >,
}

/// Joins the job that started this process: that of `nearwire run`, `mpirun` or `srun`, or with no
/// launcher a job of one rank. All ranks must call this.
///
/// `settings` is null, or a null-terminated list such as `{"NEARWIRE_STATS=1", NULL}`, which
/// overrides the environment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_open(
    settings: *const *const c_char,
    endpoint: Option<&mut nw_endpoint>,
) -> nw_result {
    // SAFETY: the caller's list is as described.
    open(endpoint, || Handle::open(unsafe { read_settings(settings) }?))
}

/// As `nw_open`, for ranks that meet through the caller's allgather. They succeed or fail together.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_open_with_allgather(
    settings: *const *const c_char,
    allgather: Option<&nw_allgather>,
    endpoint: Option<&mut nw_endpoint>,
) -> nw_result {
    open(endpoint, || {
        let caller = *required(allgather, "allgather")?;
        let exchange =
            Exchange::new(Rank(caller.rank), caller.size, move |mine| caller.exchange(mine))?;
        // SAFETY: the caller's list is as described.
        join(unsafe { read_settings(settings) }, Box::new(exchange))
    })
}

/// As `nw_open`, for ranks that meet through the caller's store. They succeed or fail together.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_open_with_store(
    settings: *const *const c_char,
    store: Option<&nw_store>,
    endpoint: Option<&mut nw_endpoint>,
) -> nw_result {
    open(endpoint, || {
        let store = *required(store, "store")?;
        // SAFETY: the caller's list is as described.
        join(unsafe { read_settings(settings) }, Box::new(store))
    })
}

/// Makes another handle to the same endpoint, for another thread. From then on, calls take a lock.
/// A request may be waited for through any of the handles.
#[unsafe(no_mangle)]
pub extern "C" fn nw_share(endpoint: nw_endpoint, other: Option<&mut nw_endpoint>) -> nw_result {
    endpoint.enter(|handle| {
        *required(other, "other")? = nw_endpoint::new(handle.share()?)?;
        Ok(NW_OK)
    })
}

/// Returns once every send that was started before it has finished. Each still reports its own end.
#[unsafe(no_mangle)]
pub extern "C" fn nw_flush(endpoint: nw_endpoint) -> nw_result {
    endpoint.enter(|handle| handle.flush().map(|()| NW_OK))
}

/// Closes a handle, even if it returns an error. With the last handle the rank leaves the job:
/// unfinished receives are given up, unfinished sends are delivered, and all buffers are then free.
///
/// This is no barrier: a receiver only has to poll, and have room in its budget.
/// `NW_ERR_UNDELIVERED` is for the sends that have failed and have not reported that.
#[unsafe(no_mangle)]
pub extern "C" fn nw_close(endpoint: nw_endpoint) -> nw_result {
    guard(|| match endpoint.take() {
        Some(mut handle) => {
            handle.hooks = None;
            handle.close().map(|()| NW_OK)
        }
        None => Ok(endpoint.refuse()),
    })
}

fn open(handle: Option<&mut nw_endpoint>, start: impl FnOnce() -> Result<Handle>) -> nw_result {
    guard(|| {
        let handle = required(handle, "endpoint")?;
        *handle = nw_endpoint::NULL;
        *handle = nw_endpoint::new(start()?)?;
        Ok(NW_OK)
    })
}

/// No launcher ends the job for such a caller, so a rank with bad settings must tell the others itself.
fn join(settings: Result<Settings>, mut bootstrap: Box<dyn Bootstrap>) -> Result<Handle> {
    let settings = settings.inspect_err(|reason| startup::decline(&mut *bootstrap, reason))?;
    Handle::with_bootstrap(settings, bootstrap)
}

/// # Safety
/// `list` is null, or C strings followed by a null pointer.
unsafe fn read_settings(mut list: *const *const c_char) -> Result<Settings> {
    let mut variables: Vec<_> = std::env::vars_os().collect();
    // SAFETY: the list has not ended before this entry.
    while let Some(&entry) = unsafe { list.as_ref() }.filter(|entry| !entry.is_null()) {
        // SAFETY: the caller's promise.
        let entry = unsafe { CStr::from_ptr(entry) }.to_bytes();
        let equals = entry.iter().position(|&byte| byte == b'=');
        let Some(equals) = equals.filter(|_| entry.starts_with(b"NEARWIRE_")) else {
            let entry = entry.escape_ascii();
            return Err(Error::Setting(format!("\"{entry}\" is not NEARWIRE_NAME=value").into()));
        };
        let [name, value] = [&entry[..equals], &entry[equals + 1..]].map(OsStr::from_bytes);
        variables.retain(|(other, _)| other != name);
        variables.push((name.into(), value.into()));
        list = list.wrapping_add(1);
    }
    Settings::from_variables(variables)
}

fn check(what: &str, code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Error::startup(format_args!("the caller's {what} returned {code}"))),
    }
}

// SAFETY: it is only called on the thread that opens the endpoint.
unsafe impl Send for nw_allgather {}

impl nw_allgather {
    /// Gathers parts of different lengths: first the lengths, then the parts padded to the longest.
    fn exchange(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>, String> {
        let lengths = self.gather(&(mine.len() as u32).to_le_bytes())?;
        let lengths = lengths.as_chunks().0.iter().map(|&len| u32::from_le_bytes(len) as usize);
        let longest = lengths.clone().fold(1, usize::max);
        if longest > bootstrap::MAX_CONTRIBUTION {
            return Err("the caller's allgather has garbled its bytes".into());
        }
        let mut padded = mine.to_vec();
        padded.resize(longest, 0);
        let all = self.gather(&padded)?;
        Ok(all.chunks(longest).zip(lengths).map(|(part, len)| part[..len].to_vec()).collect())
    }

    fn gather(&self, mine: &[u8]) -> Result<Vec<u8>, String> {
        let gather = self.gather.ok_or("`gather` must not be null")?;
        let mut all = vec![0u8; mine.len() * self.size as usize];
        // SAFETY: `all` has room for every rank's bytes.
        match unsafe {
            gather(self.user, mine.as_ptr().cast(), mine.len(), all.as_mut_ptr().cast())
        } {
            0 => Ok(all),
            code => Err(format!("the caller's allgather returned {code}")),
        }
    }
}

// SAFETY: the header says that any call on the endpoint, and so any of its threads, may come here.
unsafe impl Send for nw_store {}

impl Bootstrap for nw_store {
    fn rank(&self) -> Rank {
        Rank(self.rank)
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let (put, key) = (required(self.put, "put")?, CString::new(key).map_err(Error::invalid)?);
        // SAFETY: the key is a C string, and the value has the length given.
        check("put", unsafe { put(self.user, key.as_ptr(), value.as_ptr().cast(), value.len()) })
    }

    fn barrier(&mut self) -> Result<()> {
        // SAFETY: the caller's function gets the caller's pointer.
        check("barrier", unsafe { required(self.barrier, "barrier")?(self.user) })
    }

    fn get(&mut self, rank: Rank, key: &str) -> Result<Vec<u8>> {
        let (get, name) = (required(self.get, "get")?, CString::new(key).map_err(Error::invalid)?);
        let (mut value, mut len) = ([0u8; NW_MAX_VALUE], 0);
        // SAFETY: the key is a C string, and the value has the room that the header promises.
        let code =
            unsafe { get(self.user, rank.0, name.as_ptr(), (&raw mut value).cast(), &mut len) };
        check(&format!("get of rank {rank}'s {key}"), code)?;
        let too_long =
            || Error::startup(format_args!("the caller's get gave {len} bytes for {key}"));
        value.get(..len).map(Vec::from).ok_or_else(too_long)
    }
}
