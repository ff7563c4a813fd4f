//! How a program that runs these operations should set up its threads, and mimalloc, its allocator.

use rayon::{ThreadPoolBuildError, ThreadPoolBuilder};

/// Call once, from the thread that will run the operations. No `threads` means one for each core.
#[expect(unsafe_code)]
pub fn start_threads(threads: usize) -> Result<(), ThreadPoolBuildError> {
    // Every step needs the last one's memory again, and taking it back from the system costs a page fault
    // and zeroing for each page.
    // SAFETY: it only stores a number, and the threads that read it have not started.
    unsafe { mimalloc::sys::mi_option_set(mimalloc::sys::mi_option_purge_delay, -1) };
    // With the calling thread in the pool, handing out a small operation wakes nobody.
    ThreadPoolBuilder::new().num_threads(threads).use_current_thread().build_global()
}
