//! Copying whole pages that others may be writing to.

use std::ops::Range;

use super::kernel::page_size;

/// Copies `pages` to the fresh mapping at `target`. Pages of zeros are left out, and so take no room.
///
/// # Safety
/// `pages` must be readable, and the mapping the caller's and as long.
pub(super) unsafe fn copy_pages(pages: &Range<usize>, target: usize) {
    for page in pages.clone().step_by(page_size()) {
        let from = std::ptr::with_exposed_provenance::<u64>(page);
        let to = std::ptr::with_exposed_provenance_mut(target + (page - pages.start));
        let words = page_size() / 8;
        // SAFETY: the caller promises both ranges. Others may write to the source, as under DMA.
        unsafe {
            if (0..words).any(|index| from.add(index).read_volatile() != 0) {
                from.copy_to_nonoverlapping(to, words);
            }
        }
    }
}
