//! Where in the program a verb was called.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::fmt;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use elf::ElfStream;
use elf::endian::NativeEndian;

use crate::process::elf::SharedObject;

/// So many callers are kept.
const DEPTH: usize = 8;

static OWN_CODE: OnceLock<Vec<Range<usize>>> = OnceLock::new();

/// It takes the dynamic linker's lock, so it is done before any of ours is held.
pub fn find_own_code() {
    if OWN_CODE.get().is_none() {
        let own = SharedObject::holding(find_own_code as *const () as usize);
        let code = own.iter().flat_map(SharedObject::code).map(|(addresses, _)| addresses);
        let _ = OWN_CODE.set(code.collect());
    }
}

/// An address inside each call instruction that has led to this library, innermost first.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub struct Site {
    calls: [usize; DEPTH],
    len: usize,
}

type Visit = unsafe extern "C" fn(*mut c_void, *mut Site) -> c_int;

unsafe extern "C" {
    fn _Unwind_Backtrace(visit: Visit, site: *mut Site) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
}

impl Site {
    pub fn here() -> Self {
        unsafe extern "C" fn visit(frame: *mut c_void, site: *mut Site) -> c_int {
            // SAFETY: the unwinder passes its own frame, and the site that it was given below.
            let (address, site) = unsafe { (_Unwind_GetIP(frame), &mut *site) };
            let is_own = OWN_CODE.get().into_iter().flatten().any(|code| code.contains(&address));
            if address != 0 && !is_own && site.len < DEPTH {
                // A return address may belong to the next line.
                site.calls[site.len] = address - 1;
                site.len += 1;
            }
            // Anything but zero ends the walk.
            (site.len == DEPTH).into()
        }
        let mut site = Self::default();
        // SAFETY: `visit` is given the type that it expects.
        unsafe { _Unwind_Backtrace(visit, &mut site) };
        site
    }
}

/// Each line is `#N FUNCTION (FILE+OFFSET)`, for `addr2line -e FILE OFFSET`.
impl fmt::Display for Site {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (index, &address) in self.calls[..self.len].iter().enumerate() {
            let place = match locate(address) {
                Some((file, offset)) => {
                    let function = function_at(&file, offset as u64).map(|name| name + " ");
                    format!("{}({}+{offset:#x})", function.unwrap_or_default(), file.display())
                }
                None => format!("{address:#x}"),
            };
            writeln!(out, "    #{index} {}", place.replace(char::is_control, " "))?;
        }
        Ok(())
    }
}

/// The file that holds `address`, and the address that its linker gave that place.
fn locate(address: usize) -> Option<(PathBuf, usize)> {
    const RTLD_DL_LINKMAP: c_int = 2;
    /// The start of `struct link_map`.
    #[repr(C)]
    struct LinkMap {
        bias: usize,
        name: *const c_char,
    }
    let mut info = std::mem::MaybeUninit::uninit();
    let mut map = std::ptr::null_mut();
    // SAFETY: `dladdr1` takes any address. On success it gives the map of a loaded object.
    let (bias, name) = unsafe {
        libc::dladdr1(address as *const c_void, info.as_mut_ptr(), &mut map, RTLD_DL_LINKMAP);
        let map = map.cast::<LinkMap>().as_ref()?;
        (map.bias, CStr::from_ptr(map.name))
    };
    // The program itself has no name there.
    let file = match name.to_bytes() {
        b"" => std::env::current_exe().ok().or_else(|| Some(std::env::args_os().next()?.into()))?,
        name => OsStr::from_bytes(name).into(),
    };
    Some((file, address - bias))
}

/// This reads the file, since `dladdr` knows only the functions that are exported.
fn function_at(file: &Path, address: u64) -> Option<String> {
    let mut elf =
        ElfStream::<NativeEndian, _>::open_stream(std::fs::File::open(file).ok()?).ok()?;
    let is_stripped = !matches!(elf.symbol_table(), Ok(Some(_)));
    let table = if is_stripped { elf.dynamic_symbol_table() } else { elf.symbol_table() };
    let (symbols, names) = table.ok()??;
    let symbol = symbols.iter().find(|symbol| {
        symbol.st_symtype() == elf::abi::STT_FUNC
            && address.checked_sub(symbol.st_value).is_some_and(|offset| offset < symbol.st_size)
    })?;
    names.get(symbol.st_name as usize).ok().map(str::to_owned)
}
