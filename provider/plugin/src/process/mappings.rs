//! Whether a range of this process's addresses is mapped, and with which rights.
//!
//! No page is touched, so the time does not grow with the size of the range.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use uhca_hal::memory;
use uhca_hal::memory::pin::{SHARED_FILE_NAME, page_size};

use crate::process::elf;

struct Mapping {
    range: Range<usize>,
    readable: bool,
    writable: bool,
    /// Zero for anonymous memory.
    inode: u64,
    /// Whether the name is one that the kernel gives to shared memory without a file.
    has_no_file: bool,
    /// Whether it is private, anonymous data, and not the main thread's stack.
    is_heap: bool,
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
    page_size: u64,
    offset: u64,
    inode: u64,
    device: [u32; 2],
    name_size: u32,
    build_id_size: u32,
    name: u64,
    build_id: u64,
}

const PROCMAP_QUERY: libc::Ioctl = nix::request_code_readwrite!(b'f', 17, size_of::<Query>());

const STACK: &str = "[stack]";

fn has_no_file(name: &[u8]) -> bool {
    let names: [&[u8]; 4] = [b"/dev/zero", b"/SYSV", b"/anon_hugepage", b"[anon_shmem:"];
    let is_ours = |name: &[u8]| name.starts_with(SHARED_FILE_NAME.as_bytes());
    names.iter().any(|known| name.starts_with(known))
        || name.strip_prefix(b"/memfd:").is_some_and(is_ours)
}

fn query(maps: &File, address: usize) -> nix::Result<Mapping> {
    let mut name = [0; libc::PATH_MAX as usize];
    let mut query = Query {
        size: size_of::<Query>() as u64,
        address: address as u64,
        name_size: name.len() as u32,
        name: name.as_mut_ptr().expose_provenance() as u64,
        ..Query::default()
    };
    // SAFETY: the kernel touches at most `size` bytes of the structure, and `name_size` of the name.
    Errno::result(unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY, &raw mut query) })?;
    Ok(Mapping {
        range: query.start as usize..query.end as usize,
        readable: query.rights & 1 != 0,
        writable: query.rights & 2 != 0,
        inode: query.inode,
        has_no_file: has_no_file(&name),
        is_heap: query.rights == 3 && query.inode == 0 && !name.starts_with(STACK.as_bytes()),
    })
}

/// A line has the range, the rights, the offset, the device, the inode and perhaps a name.
fn parse(line: &[u8]) -> Option<Mapping> {
    let line = String::from_utf8_lossy(line);
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let rights = fields.next()?;
    let inode = fields.nth(2)?.parse().ok()?;
    let name = fields.next().unwrap_or_default();
    Some(Mapping {
        range: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
        readable: rights.contains('r'),
        writable: rights.contains('w'),
        inode,
        has_no_file: has_no_file(name.as_bytes()),
        is_heap: rights == "rw-p" && inode == 0 && name != STACK,
    })
}

/// The mappings from `address` on, for as long as each touches the next.
struct Adjacent {
    address: usize,
    maps: BufReader<File>,
    can_query: bool,
}

impl Adjacent {
    fn from(address: usize) -> std::io::Result<Self> {
        // /proc/self is empty once the main thread has left.
        let maps = BufReader::new(File::open("/proc/thread-self/maps")?);
        Ok(Self { address, maps, can_query: true })
    }

    fn find(&mut self) -> Option<Mapping> {
        if self.can_query {
            match query(self.maps.get_ref(), self.address) {
                Ok(mapping) => return Some(mapping),
                Err(Errno::ENOENT) => return None,
                Err(_) => self.can_query = false,
            }
        }
        let lines = (&mut self.maps).split(b'\n').map_while(Result::ok);
        lines.filter_map(|line| parse(&line)).find(|mapping| mapping.range.end > self.address)
    }
}

impl Iterator for Adjacent {
    type Item = Mapping;

    fn next(&mut self) -> Option<Mapping> {
        let mapping = self.find().filter(|it| it.range.contains(&self.address))?;
        self.address = mapping.range.end;
        Some(mapping)
    }
}

/// What lies behind a range.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    Memory,
    /// Some of it is a file, which anyone who may write to it can truncate.
    File,
}

/// The error is the first address that lacks the rights.
fn survey(mut mappings: Adjacent, end: usize, write: bool) -> Result<Backing, usize> {
    let mut backing = Backing::Memory;
    while mappings.address < end {
        let address = mappings.address;
        let mapping = mappings.next().filter(|it| it.writable || it.readable && !write);
        let mapping = mapping.ok_or(address)?;
        // A program's own data would not survive the truncation of its file either.
        let is_of_object = || elf::file_name_at(std::ptr::without_provenance(address)).is_some();
        if mapping.inode != 0 && !mapping.has_no_file && !is_of_object() {
            backing = Backing::File;
        }
    }
    Ok(backing)
}

/// Without /proc, or without a descriptor for it, only holes and the rights at both ends can be
/// found. The memory then counts as a file's, so that a mistake fails a request and harms nothing.
fn probe(range: &Range<usize>, write: bool) -> Result<Backing, usize> {
    let start = range.start - range.start % page_size();
    // SAFETY: on Linux, this flag only makes the kernel look at the mappings.
    if unsafe { libc::syscall(libc::SYS_msync, start, range.end - start, libc::MS_ASYNC) } != 0 {
        return Err(range.start);
    }
    for address in [range.start, range.end - 1] {
        // SAFETY: it is reached only through the kernel, and keeps its value.
        let word = unsafe { uhca_hal::Registered::new(address - address % 8, 8, write) }
            .guarded()
            .memory();
        let has_rights = match write {
            true => word.update_word(&|value| value).is_ok(),
            false => memory::to_vec(&[word]).is_ok(),
        };
        if !has_rights {
            return Err(address);
        }
    }
    Ok(Backing::File)
}

/// Fails with EFAULT, as the kernel does, unless all of `range` can be read, and written if `write`
/// is set.
pub fn check(range: Range<usize>, write: bool) -> Result<Backing, Errno> {
    let surveyed = match Adjacent::from(range.start) {
        Ok(mappings) => survey(mappings, range.end, write),
        Err(_) => probe(&range, write),
    };
    surveyed.map_err(|address| {
        let right = if write { "writable" } else { "readable" };
        log::warn!("EFAULT: cannot register {range:#x?}: {address:#x} is not mapped {right}");
        Errno::EFAULT
    })
}

/// The parts of `pages` that are private, anonymous data, and of neither this thread's stack nor the
/// main thread's.
pub fn movable_parts(pages: Range<usize>) -> Vec<Range<usize>> {
    let on_stack = (&raw const pages).addr();
    let mut parts: Vec<Range<usize>> = Vec::new();
    let Some(mut mappings) = Adjacent::from(pages.start).ok() else { return parts };
    while mappings.address < pages.end
        && let Some(Mapping { range, is_heap, .. }) = mappings.next()
    {
        if !is_heap || range.contains(&on_stack) {
            continue;
        }
        let part = range.start.max(pages.start)..range.end.min(pages.end);
        match parts.last_mut() {
            Some(last) if last.end == part.start => last.end = part.end,
            _ => parts.push(part),
        }
    }
    parts
}

/// The addresses of the System V segment that is attached at `address`.
pub fn segment_at(address: usize) -> Option<Range<usize>> {
    let mut mappings = Adjacent::from(address).ok()?;
    let first = mappings.next().filter(|it| it.range.start == address && it.has_no_file)?;
    let last = mappings.take_while(|it| it.inode == first.inode && it.has_no_file).last();
    Some(address..last.map_or(first.range.end, |it| it.range.end))
}

/// Has the kernel bring the pages of `range` in, ready for reading or for writing.
pub fn populate(range: Range<usize>, write: bool) -> Result<(), Errno> {
    check(range.clone(), write)?;
    let start = range.start - range.start % page_size();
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
        let file = tempfile::tempfile().unwrap();
        file.set_len(4096).unwrap();
        let shared = |flags, fd| {
            // SAFETY: it is a new mapping, which stays.
            let start = unsafe {
                libc::mmap(std::ptr::null_mut(), 4096, 3, libc::MAP_SHARED | flags, fd, 0).addr()
            };
            start..start + 4096
        };
        let cases = [
            (span(&heap), true, Some(Backing::Memory)),
            (constant.clone(), false, Some(Backing::Memory)),
            (shared(libc::MAP_ANONYMOUS, -1), true, Some(Backing::Memory)),
            (shared(0, file.as_raw_fd()), true, Some(Backing::File)),
            (constant, true, None),
            (8..16, false, None),
        ];
        for (range, write, expected) in cases {
            let in_text = Adjacent { can_query: false, ..Adjacent::from(range.start).unwrap() };
            assert_eq!(survey(in_text, range.end, write).ok(), expected);
            assert_eq!(probe(&range, write).is_ok(), expected.is_some());
            assert_eq!(check(range, write), expected.ok_or(Errno::EFAULT));
        }
    }
}
