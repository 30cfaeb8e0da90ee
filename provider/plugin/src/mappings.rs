//! Whether a range of this process's addresses is mapped, and with which rights.
//!
//! Nothing is touched or pinned, so the time does not grow with the size of the range.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::unistd::{SysconfVar, sysconf};

use crate::boundary::errno_of;

struct Mapping {
    range: Range<usize>,
    readable: bool,
    writable: bool,
}

/// `struct procmap_query` of Linux 6.11.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    flags: u64,
    address: u64,
    start: u64,
    end: u64,
    rights: u64,
    /// Valgrind checks as many bytes as the request's number names.
    unused: [u64; 7],
}

const PROCMAP_QUERY: libc::Ioctl = nix::request_code_readwrite!(b'f', 17, size_of::<Query>());

fn query(maps: &File, address: usize) -> nix::Result<Mapping> {
    let mut query =
        Query { size: size_of::<Query>() as u64, address: address as u64, ..Query::default() };
    // SAFETY: the kernel reads and writes at most `size` bytes of the structure.
    Errno::result(unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY, &raw mut query) })?;
    let range = query.start as usize..query.end as usize;
    Ok(Mapping { range, readable: query.rights & 1 != 0, writable: query.rights & 2 != 0 })
}

fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.split(|byte| matches!(byte, b'-' | b' '));
    let mut number = || usize::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
    let range = number()?..number()?;
    let rights = line.split(|byte| *byte == b' ').nth(1)?;
    Some(Mapping { range, readable: rights.contains(&b'r'), writable: rights.contains(&b'w') })
}

/// The first address of `range` that lacks the rights. `covering` finds an address's mapping.
fn first_gap(
    range: &Range<usize>,
    write: bool,
    mut covering: impl FnMut(usize) -> Option<Mapping>,
) -> Option<usize> {
    let mut address = range.start;
    while address < range.end {
        match covering(address) {
            Some(found)
                if found.range.contains(&address)
                    && found.readable
                    && (found.writable || !write) =>
            {
                address = found.range.end;
            }
            _ => return Some(address),
        }
    }
    None
}

fn first_gap_in_text(maps: File, range: &Range<usize>, write: bool) -> Option<usize> {
    let mut all =
        BufReader::new(maps).split(b'\n').map_while(Result::ok).filter_map(|line| parse(&line));
    first_gap(range, write, |address| all.find(|mapping| mapping.range.end > address))
}

/// EFAULT, as from the kernel, unless all of `range` can be read, and written if `write` is set.
pub fn check(range: Range<usize>, write: bool) -> Result<(), Errno> {
    let maps = File::open("/proc/self/maps").map_err(|error| {
        log::warn!("cannot check the memory to register: /proc/self/maps: {error}");
        errno_of(&error)
    })?;
    let mut can_query = true;
    let mut gap = first_gap(&range, write, |address| {
        query(&maps, address).inspect_err(|errno| can_query = *errno == Errno::ENOENT).ok()
    });
    if !can_query {
        gap = first_gap_in_text(maps, &range, write);
    }
    let Some(address) = gap else { return Ok(()) };
    let right = if write { "writable" } else { "readable" };
    log::warn!("EFAULT: cannot register {range:#x?}: {address:#x} is not mapped {right}");
    Err(Errno::EFAULT)
}

/// Has the kernel bring the pages of `range` in, ready for reading or for writing.
pub fn populate(range: Range<usize>, write: bool) -> Result<(), Errno> {
    check(range.clone(), write)?;
    let page = sysconf(SysconfVar::PAGE_SIZE)?.unwrap_or(1) as usize;
    let start = range.start - range.start % page;
    let advice = if write { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: this advice changes no contents. Before Linux 5.14 it fails, and the pages come in
    // when they are first used.
    unsafe {
        libc::madvise(std::ptr::with_exposed_provenance_mut(start), range.end - start, advice)
    };
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_methods_tell_writable_read_only_and_unmapped_memory_apart() {
        let span = |bytes: &[u8]| bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len();
        let heap = vec![0; 1 << 20];
        let constant = span(b"constant");
        let cases = [
            (span(&heap), true, true),
            (constant.clone(), false, true),
            (constant, true, false),
            (8..16, false, false),
        ];
        for (range, write, expected) in cases {
            let maps = File::open("/proc/self/maps").unwrap();
            assert_eq!(first_gap_in_text(maps, &range, write).is_none(), expected);
            assert_eq!(check(range, write), if expected { Ok(()) } else { Err(Errno::EFAULT) });
        }
    }
}
