//! Loads libfabric once, and never unloads it: providers leave threads and exit handlers behind.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use crate::{fi_fabric_attr, fi_info, fid_fabric, keeping_signal_handlers};

/// libfabric's exported functions, each at the ABI that the bindings describe.
#[derive(Debug)]
#[allow(missing_docs, reason = "each has a manual page of its name")]
pub struct Library {
    pub fi_getinfo: unsafe extern "C" fn(
        version: u32,
        node: *const c_char,
        service: *const c_char,
        flags: u64,
        hints: *const fi_info,
        info: *mut *mut fi_info,
    ) -> c_int,
    pub fi_dupinfo: unsafe extern "C" fn(info: *const fi_info) -> *mut fi_info,
    pub fi_freeinfo: unsafe extern "C" fn(info: *mut fi_info),
    pub fi_fabric: unsafe extern "C" fn(
        attr: *mut fi_fabric_attr,
        fabric: *mut *mut fid_fabric,
        context: *mut c_void,
    ) -> c_int,
    pub fi_strerror: extern "C" fn(code: c_int) -> *const c_char,
    pub fi_version: extern "C" fn() -> u32,
}

impl Library {
    /// The process's libfabric, or the dynamic linker's reason why there is none.
    pub fn get() -> Result<&'static Self, &'static str> {
        static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
        LOADED.get_or_init(|| keeping_signal_handlers(Self::load)).as_ref().map_err(String::as_str)
    }

    fn load() -> Result<Self, String> {
        // SAFETY: the name is a C string, and libfabric's initialisers ask nothing of the caller.
        let handle = unsafe { libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW) };
        if handle.is_null() {
            return Err(linker_error());
        }
        // SAFETY: each field's type is the C declaration of that symbol at that version.
        unsafe {
            Ok(Self {
                fi_getinfo: function(handle, c"fi_getinfo", c"FABRIC_1.3")?,
                fi_dupinfo: function(handle, c"fi_dupinfo", c"FABRIC_1.3")?,
                fi_freeinfo: function(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
                fi_fabric: function(handle, c"fi_fabric", c"FABRIC_1.1")?,
                fi_strerror: function(handle, c"fi_strerror", c"FABRIC_1.0")?,
                fi_version: function(handle, c"fi_version", c"FABRIC_1.0")?,
            })
        }
    }
}

/// Keeps the library that holds `address` mapped until the process has ended. At exit libfabric unloads
/// its plug-ins, even one whose thread is still running.
pub fn keep_loaded(address: usize) {
    // SAFETY: all zeroes is a valid description. `dladdr` takes any address, and on success gives
    // the name of a library that is loaded, so `dlopen` runs no code.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(std::ptr::without_provenance(address), &mut found) != 0 {
            libc::dlopen(
                found.dli_fname,
                libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE,
            );
        }
    }
}

/// Looks a function up by version, because `dlsym` would give the newest ABI.
///
/// # Safety
/// `handle` comes from `dlopen`, and `F` is the function's pointer type.
unsafe fn function<F>(handle: *mut c_void, name: &CStr, version: &CStr) -> Result<F, String> {
    // SAFETY: the handle is open, and both names are C strings.
    let address = unsafe { libc::dlvsym(handle, name.as_ptr(), version.as_ptr()) };
    if address.is_null() {
        return Err(linker_error());
    }
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

fn linker_error() -> String {
    // SAFETY: `dlerror` has no precondition.
    let message = unsafe { libc::dlerror() };
    if message.is_null() {
        return "libfabric.so.1 cannot be loaded".into();
    }
    // SAFETY: it is a C string, which lasts until this thread next calls the linker.
    unsafe { CStr::from_ptr(message) }.to_string_lossy().into_owned()
}
