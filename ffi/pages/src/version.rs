//! The version that every connection and every shared page starts with.

use std::sync::atomic::{AtomicU64, Ordering};

/// Covers the control messages and all shared-memory layouts, the rings between processes included.
pub const VERSION: u32 = 7;

const MAGIC: u32 = u32::from_le_bytes(*b"uhca");

/// The first word of a shared page, and (little-endian) the first datagram each way on a
/// connection. Its form never changes, so any two releases can tell that they differ.
pub const STAMP: u64 = (VERSION as u64) << 32 | MAGIC as u64;

/// Why a peer's connection or page cannot be used.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    #[error("the other side does not speak uhca's protocol")]
    Foreign,
    #[error(
        "the other side uses protocol version {0} and this side version {VERSION}; \
         run `uhca stop`, and use the library and the daemon of one release"
    )]
    Version(u32),
    #[error("a shared page has {found} words where {wanted} are needed")]
    Size { found: usize, wanted: usize },
}

/// Checks a peer's stamp.
pub fn check(stamp: u64) -> Result<(), Mismatch> {
    match (stamp as u32, (stamp >> 32) as u32) {
        (MAGIC, VERSION) => Ok(()),
        (MAGIC, other) => Err(Mismatch::Version(other)),
        _ => Err(Mismatch::Foreign),
    }
}

/// Checks the stamp and the size of a page that a peer made.
pub fn check_page(words: &[AtomicU64], wanted: usize) -> Result<(), Mismatch> {
    check(words.first().map_or(0, |word| word.load(Ordering::Acquire)))?;
    if words.len() < wanted {
        return Err(Mismatch::Size { found: words.len(), wanted });
    }
    Ok(())
}

/// Marks a new page as being of this version.
pub fn stamp_page(words: &[AtomicU64]) {
    words[0].store(STAMP, Ordering::Release);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_of_another_version_or_size_is_refused() {
        let page = [AtomicU64::new(0), AtomicU64::new(0)];
        assert_eq!(check_page(&page, 2), Err(Mismatch::Foreign));
        stamp_page(&page);
        assert_eq!(check_page(&page, 2), Ok(()));
        assert_eq!(check_page(&page, 3), Err(Mismatch::Size { found: 2, wanted: 3 }));
        page[0].fetch_add(1 << 32, Ordering::Relaxed);
        assert_eq!(check_page(&page, 2), Err(Mismatch::Version(VERSION + 1)));
    }
}
