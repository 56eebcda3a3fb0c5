//! What this process uses: heap, resident memory, descriptors and CPU time.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static HEAP: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout);
        // SAFETY: as in `alloc`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn count(layout: Layout) {
    ALLOCATIONS.fetch_add(1, Relaxed);
    HEAP.fetch_add(layout.size(), Relaxed);
}

/// How many times Rust code has allocated.
pub fn allocations() -> usize {
    ALLOCATIONS.load(Relaxed)
}

/// How many bytes Rust code has allocated and not freed.
pub fn heap() -> usize {
    HEAP.load(Relaxed)
}

/// The resident memory that is not shared with other ranks, libfabric's included.
pub fn private_memory() -> usize {
    size_in("/proc/self/status", "RssAnon:")
}

/// By how much the resident memory rises during `work`, at its highest.
pub fn peak_growth_in(work: impl FnOnce()) -> usize {
    // This lowers the recorded peak to what is resident now.
    fs::write("/proc/self/clear_refs", "5").unwrap();
    let before = size_in("/proc/self/status", "VmHWM:");
    work();
    size_in("/proc/self/status", "VmHWM:").saturating_sub(before)
}

/// How much of the process's private memory `work` reads or writes, in whole pages.
pub fn memory_touched_by(work: impl FnOnce()) -> usize {
    // The first forgets which pages have been used, and the second flushes them from the TLB.
    for command in ["1", "4"] {
        fs::write("/proc/self/clear_refs", command).unwrap();
    }
    work();
    let (maps, mut is_private) = (fs::read_to_string("/proc/self/smaps").unwrap(), false);
    let touched = |line: &str| {
        // Only the line that opens a mapping starts with an address, and a file's has a path.
        if line.split(' ').next()?.contains('-') {
            is_private = !line.contains('/');
        }
        size_on(line, "Referenced:").filter(|_| is_private)
    };
    maps.lines().filter_map(touched).sum()
}

/// With huge pages, touching one byte would count as two mebibytes.
pub fn forbid_huge_pages() {
    rustix::thread::disable_transparent_huge_pages(true).unwrap();
}

fn size_in(file: &str, field: &str) -> usize {
    fs::read_to_string(file).unwrap().lines().find_map(|line| size_on(line, field)).unwrap()
}

/// The bytes on a line such as `RssAnon: 96 kB`, if it is that of `field`.
fn size_on(line: &str, field: &str) -> Option<usize> {
    let kibibytes = line.strip_prefix(field)?.trim_end_matches("kB").trim();
    Some(kibibytes.parse::<usize>().unwrap() << 10)
}

/// The memory that backs this node's segment, for all its ranks together.
pub fn shared_memory() -> usize {
    use std::os::unix::fs::MetadataExt;
    let (link, _) = descriptors().find(|(_, file)| file.starts_with("/memfd:nearwire")).unwrap();
    fs::metadata(link).unwrap().blocks() as usize * 512
}

/// Each open descriptor's link, and what it names.
pub fn descriptors() -> impl Iterator<Item = (std::path::PathBuf, String)> {
    fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| {
        let link = entry.ok()?.path();
        let file = fs::read_link(&link).ok()?.display().to_string();
        Some((link, file))
    })
}

pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}
