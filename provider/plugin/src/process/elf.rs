//! The shared objects of this process: finding them, their symbols, and rebinding their imports.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use libc::{Elf64_Phdr, Elf64_Sym};
use nix::errno::Errno;
use nix::sys::mman::{ProtFlags, mprotect};
use nix::unistd::{SysconfVar, sysconf};

use super::symbols::Tables;
use crate::process::fork::Global;

/// The relocations that fill a slot with a function's address: GLOB_DAT and JUMP_SLOT.
#[cfg(target_arch = "x86_64")]
const SLOT_RELOCATIONS: [u32; 2] = [6, 7];
#[cfg(target_arch = "aarch64")]
const SLOT_RELOCATIONS: [u32; 2] = [1025, 1026];

const DT_PLTRELSZ: usize = 2;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_GNU_HASH: usize = 0x6fff_fef5;

#[repr(C)]
struct Rela {
    offset: usize,
    info: u64,
    addend: i64,
}

/// Where an object lies in memory.
struct Image {
    base: usize,
    segments: Vec<Elf64_Phdr>,
}

impl Image {
    fn segment(&self, kind: u32) -> Option<Range<usize>> {
        Some(self.addresses(self.segments.iter().find(|segment| segment.p_type == kind)?))
    }

    fn addresses(&self, segment: &Elf64_Phdr) -> Range<usize> {
        let start = self.base + segment.p_vaddr as usize;
        start..start + segment.p_memsz as usize
    }

    fn holds(&self, address: usize) -> bool {
        let mut loaded = self.segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD);
        loaded.any(|segment| self.addresses(segment).contains(&address))
    }

    /// The value of a tag of the dynamic segment.
    fn value(&self, tag: usize) -> Option<usize> {
        let dynamic = self.segment(libc::PT_DYNAMIC)?;
        // SAFETY: the dynamic segment is a mapped array of tags and values.
        let dynamic = unsafe { array::<[usize; 2]>(dynamic.start, dynamic.len()) };
        let mut entries = dynamic.iter().take_while(|entry| entry[0] != 0);
        entries.find(|entry| entry[0] == tag).map(|entry| entry[1])
    }

    /// glibc has added the base to the tags that are addresses, unless the segment is read-only.
    fn address(&self, tag: usize) -> Option<usize> {
        self.value(tag).map(|at| if at < self.base { self.base + at } else { at })
    }

    fn tables(&self) -> Option<Tables> {
        Some(Tables {
            symbols: self.address(DT_SYMTAB)? as *const Elf64_Sym,
            strings: self.address(DT_STRTAB)? as *const c_char,
            gnu_hash: self.address(DT_GNU_HASH).map(|at| at as *const u32),
            hash: self.address(DT_HASH).map(|at| at as *const u32),
        })
    }
}

/// A loaded object. It is never unloaded once it has been found.
pub struct SharedObject {
    path: CString,
    handle: NonNull<c_void>,
    image: Image,
}

impl SharedObject {
    /// The loaded objects that themselves define `symbol`, in whatever scope they are. A file's name
    /// proves nothing: Python wheels rename their copies, and pyverbs names modules after libraries.
    pub fn defining(symbol: &CStr) -> Vec<Self> {
        // SAFETY: the dynamic linker holds its lock while an image is tested.
        Self::select(&|image| image.tables().is_some_and(|tables| unsafe { tables.define(symbol) }))
    }

    /// The object whose code or data lies at `address`.
    pub fn holding(address: usize) -> Option<Self> {
        Self::select(&|image| image.holds(address)).pop()
    }

    fn select(test: &dyn Fn(&Image) -> bool) -> Vec<Self> {
        struct Search<'a>(&'a dyn Fn(&Image) -> bool, Vec<(CString, Image)>);
        unsafe extern "C" fn visit(
            info: *mut libc::dl_phdr_info,
            _: usize,
            data: *mut c_void,
        ) -> c_int {
            // SAFETY: the dynamic linker describes a loaded object, and `data` is the search below.
            unsafe {
                let info = &*info;
                let search = &mut *data.cast::<Search>();
                let segments = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
                let image = Image { base: info.dlpi_addr as usize, segments: segments.into() };
                if search.0(&image) {
                    search.1.push((CStr::from_ptr(info.dlpi_name).into(), image));
                }
            }
            0
        }
        let mut search = Search(test, Vec::new());
        // SAFETY: `visit` is given the type that it expects.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        let open = |(path, image): (CString, Image)| {
            // SAFETY: with RTLD_NOLOAD, no code is loaded.
            let handle =
                unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
            Some(Self { path, handle: found(handle)?, image })
        };
        search.1.into_iter().filter_map(open).collect()
    }

    /// The load address, which tells this object from all others.
    pub fn base(&self) -> usize {
        self.image.base
    }

    pub fn path(&self) -> std::borrow::Cow<'_, str> {
        self.path.to_string_lossy()
    }

    /// A function of this object or of one that it needs.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to that function.
    pub unsafe fn function<F: Copy>(&self, name: &CStr) -> Option<F> {
        // SAFETY: the handle is open, and the caller promises that `F` is the function's type.
        unsafe { lookup(self.handle.as_ptr(), name) }
    }

    /// Points this object's imports of the given names at other functions. No other object is
    /// affected. Returns the names that it does import.
    ///
    /// # Safety
    /// Each address must be a function that can stand in for the one of that name.
    pub unsafe fn rebind<'a>(&self, hooks: &[(&'a CStr, usize)]) -> Result<Vec<&'a CStr>, Errno> {
        let page = sysconf(SysconfVar::PAGE_SIZE)?.ok_or(Errno::EINVAL)? as usize;
        // The dynamic linker protects only the pages that the segment fills to their end.
        let relro = self.image.segment(libc::PT_GNU_RELRO).unwrap_or_default();
        let relro = relro.start & !(page - 1)..relro.end & !(page - 1);
        let protect = |flags| match NonNull::new(relro.start as *mut c_void) {
            // SAFETY: these pages are the object's, and stay readable throughout.
            Some(start) if !relro.is_empty() => unsafe { mprotect(start, relro.len(), flags) },
            _ => Ok(()),
        };
        let imports = self.imports().ok_or(Errno::ENOEXEC)?;
        // Two threads must not change the protection of its pages at once.
        static TURN: Global<()> = Global::new(());
        TURN.with(|()| {
            protect(ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
            let mut rebound = Vec::new();
            for (import, slot) in imports {
                if let Some(&(name, address)) = hooks.iter().find(|(name, _)| *name == import) {
                    // SAFETY: the slot is an aligned word that is writable now. Other threads may
                    // be calling through it, and get either function.
                    unsafe { AtomicUsize::from_ptr(slot) }.store(address, Ordering::Release);
                    rebound.push(name);
                }
            }
            protect(ProtFlags::PROT_READ)?;
            Ok(rebound)
        })
    }

    /// The name and the slot of everything that the object reaches through its offset table.
    fn imports(&self) -> Option<Vec<(&CStr, *mut usize)>> {
        let image = &self.image;
        let Tables { symbols, strings, .. } = image.tables()?;
        let imports = [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)]
            .into_iter()
            .filter_map(|(table, size)| image.address(table).zip(image.value(size)))
            // SAFETY: the dynamic linker has used these very tables.
            .flat_map(|(table, size)| unsafe { array::<Rela>(table, size) })
            .filter(|rela| SLOT_RELOCATIONS.contains(&(rela.info as u32)))
            .map(|rela| {
                // SAFETY: the dynamic linker has resolved this relocation, so the symbol and its
                // name exist.
                let name = unsafe {
                    let symbol = &*symbols.add((rela.info >> 32) as usize);
                    CStr::from_ptr(strings.add(symbol.st_name as usize))
                };
                (name, (image.base + rela.offset) as *mut usize)
            });
        Some(imports.collect())
    }

    /// The addresses of each executable segment, and its offset in the file.
    pub fn code(&self) -> impl Iterator<Item = (Range<usize>, u64)> {
        let is_code = |it: &&Elf64_Phdr| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_X != 0;
        self.image.segments.iter().filter(is_code).map(|it| (self.image.addresses(it), it.p_offset))
    }
}

/// # Safety
/// So many bytes at `start` must hold values of `T` that nothing changes.
unsafe fn array<'a, T>(start: usize, bytes: usize) -> &'a [T] {
    // SAFETY: the caller promises that these bytes hold values of `T` that nothing changes.
    unsafe { std::slice::from_raw_parts(start as *const T, bytes / size_of::<T>()) }
}

/// The next function of this name in the global scope, after this library's.
///
/// # Safety
/// `F` must be the type of a pointer to that function.
pub unsafe fn next_function<F: Copy>(name: &CStr) -> Option<F> {
    // SAFETY: the handle is one of `dlsym`'s own, and the caller promises that `F` is the type.
    unsafe { lookup(libc::RTLD_NEXT, name) }
}

/// The function of this name in the global scope.
///
/// # Safety
/// `F` must be the type of a pointer to that function.
pub unsafe fn global_function<F: Copy>(name: &CStr) -> Option<F> {
    // SAFETY: the handle is one of `dlsym`'s own, and the caller promises that `F` is the type.
    unsafe { lookup(libc::RTLD_DEFAULT, name) }
}

/// The address that a name has in the global scope, or null.
pub fn global_symbol(name: &CStr) -> *const c_void {
    // SAFETY: the result is only an address.
    unsafe { global_function(name) }.unwrap_or(std::ptr::null())
}

/// # Safety
/// `handle` must be valid for `dlsym`, and `F` a pointer type that fits the symbol.
unsafe fn lookup<F: Copy>(handle: *mut c_void, name: &CStr) -> Option<F> {
    const { assert!(size_of::<F>() == size_of::<usize>()) };
    // SAFETY: the caller promises a valid handle, and that `F` fits the symbol.
    unsafe { found(libc::dlsym(handle, name.as_ptr())).map(|at| std::mem::transmute_copy(&at)) }
}

fn found(result: *mut c_void) -> Option<NonNull<c_void>> {
    if result.is_null() {
        // SAFETY: it only clears this thread's error, which the program must not take for its own.
        unsafe { libc::dlerror() };
    }
    NonNull::new(result)
}

/// The file name of the object that holds `address`, which must be one that stays loaded.
pub fn file_name_at(address: *const c_void) -> Option<&'static str> {
    let mut info = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` takes any address. On success it fills `info`, with the object's own name.
    unsafe {
        (libc::dladdr(address, info.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(info.assume_init().dli_fname))
            .and_then(file_name)
    }
}

fn file_name(path: &CStr) -> Option<&str> {
    std::str::from_utf8(path.to_bytes().rsplit(|&byte| byte == b'/').next()?).ok()
}

/// Whether this library's exports stand before libc's.
pub fn is_preloaded() -> bool {
    let own = file_name_at(is_preloaded as *const c_void);
    own.zip(first_interposer()).is_some_and(|(own, first)| std::ptr::eq(own, first))
}

/// The file that is first to define an export which libc has too, and sanitizers have not.
pub fn first_interposer() -> Option<&'static str> {
    file_name_at(global_symbol(c"__readlinkat_chk"))
}
