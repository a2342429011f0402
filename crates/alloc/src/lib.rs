//! The process's allocator: mimalloc, with a count of what each thread has allocated and not freed.
//!
//! A command runs on one thread from start to end. So the change in that thread's count is the memory
//! that the command holds, whatever other threads do meanwhile.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;

use libmimalloc_sys as mi;

/// What C promises on the 64-bit systems, and mimalloc on all.
const MALLOC_ALIGNMENT: usize = 16;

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

/// Whether plain `malloc` gives the alignment. It is quicker than asking for one.
fn is_plain(size: usize, align: usize) -> bool {
    align <= MALLOC_ALIGNMENT && align <= size
}

// SAFETY: each method hands its arguments on to mimalloc, and returns what that returns. Like any
// `malloc`, that aligns a block for whatever fits into it, up to `MALLOC_ALIGNMENT`.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        match is_plain(layout.size(), layout.align()) {
            true => unsafe { mi::mi_malloc(layout.size()).cast() },
            false => unsafe { mi::mi_malloc_aligned(layout.size(), layout.align()).cast() },
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        unsafe { mi::mi_zalloc_aligned(layout.size(), layout.align()).cast() }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        unsafe { mi::mi_free(pointer.cast()) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        count(new_size as isize - layout.size() as isize);
        let (pointer, align) = (pointer.cast(), layout.align());
        match is_plain(new_size, align) {
            true => unsafe { mi::mi_realloc(pointer, new_size).cast() },
            false => unsafe { mi::mi_realloc_aligned(pointer, new_size, align).cast() },
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn blocks_of_every_size_are_aligned() {
        #[derive(Clone, Copy)]
        #[repr(align(16))]
        struct Wide(#[allow(dead_code, reason = "it only takes room")] u8);

        let mut grown = Vec::new();
        for len in 1..2000 {
            let words = [vec![1u64; len], vec![1; len]];
            assert!(words.iter().all(|block| block.as_ptr().is_aligned()), "{len}");
            grown.reserve_exact(1);
            grown.push(Wide(1));
            let copy = grown.clone();
            assert!(grown.as_ptr().is_aligned() && copy.as_ptr().is_aligned(), "{len}");
        }
    }
}
