//! The process's allocator: mimalloc, with a count of what each thread has allocated and not freed.
//!
//! A command runs on one thread from start to end. So the change in that thread's count is the memory
//! that the command holds, whatever other threads do meanwhile.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;

use mimalloc::MiMalloc;

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local! {
    // Constant and without a destructor, so that using it never allocates and never fails.
    static NET_BYTES: Cell<isize> = const { Cell::new(0) };
}

/// The bytes that this thread has allocated, less those that it has freed. Only differences matter.
pub fn thread_bytes() -> isize {
    NET_BYTES.get()
}

fn count(bytes: isize) {
    NET_BYTES.set(NET_BYTES.get().wrapping_add(bytes));
}

// SAFETY: each method hands its arguments on to mimalloc unchanged, and returns what that returns.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        unsafe { MiMalloc.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        unsafe { MiMalloc.dealloc(pointer, layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        count(new_size as isize - layout.size() as isize);
        unsafe { MiMalloc.realloc(pointer, layout, new_size) }
    }
}
