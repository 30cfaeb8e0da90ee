//! A libibverbs that the program has loaded: its private functions and its layouts.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::mem::offset_of;
use std::os::fd::{IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicPtr;

use nix::errno::Errno;
use uhca_verbs::ops::{ABIS, Layout, PublicFunction, TABLE_LEN, markers};
use uhca_verbs::*;

use crate::process::elf::SharedObject;

/// libibverbs puts this in the header of every ioctl for our contexts. No kernel driver has it.
pub const DRIVER_ID: u32 = u32::from_be_bytes(*b"uhca");

/// Ample for any release's `verbs_context` (696 bytes in rdma-core 65) and one word behind it.
const CONTEXT_ROOM: usize = 2048;

const SUPPORTED: &str = "this release of uhca is tested with rdma-core 39 to 65";

pub struct Libibverbs {
    pub register_driver: verbs_register_driver,
    pub get_device_list: ibv_get_device_list,
    pub free_device_list: ibv_free_device_list,
    pub qp_ex: QpExLayout,
    contexts: Contexts,
    layout: Layout,
}

struct Contexts {
    alloc: verbs_init_and_alloc_context,
    set_ops: verbs_set_ops,
    uninit: verbs_uninit_context,
}

impl Libibverbs {
    /// Examines the library without changing it, or says why it cannot be served.
    pub fn load(object: &SharedObject) -> Result<Self, String> {
        let unknown = |what: &str| format!("{what} is unknown; {SUPPORTED}");
        // SAFETY: these are the functions' types in every known release. A later one has to pass
        // the probes, which use only a scratch context.
        let library = unsafe {
            let register = |abi| CString::new(format!("verbs_register_driver_{abi}")).ok();
            let register_driver = (ABIS.filter_map(register).find_map(|it| object.function(&it)))
                .ok_or_else(|| unknown("its provider ABI"))?;
            let contexts = Contexts {
                alloc: required(object, c"_verbs_init_and_alloc_context")?,
                set_ops: required(object, c"verbs_set_ops")?,
                uninit: required(object, c"verbs_uninit_context")?,
            };
            let layout = contexts
                .layout(required(object, c"ibv_open_device")?, |name| object.function(name))
                .map_err(|part| unknown(&format!("the place of its {part}")))?;
            let qp_ex = QpExLayout::probe(required(object, c"ibv_qp_to_qp_ex")?)
                .ok_or_else(|| unknown("its layout of ibv_qp_ex"))?;
            let get_device_list = required(object, c"ibv_get_device_list")?;
            let free_device_list = required(object, c"ibv_free_device_list")?;
            Self { register_driver, get_device_list, free_device_list, qp_ex, contexts, layout }
        };
        log::debug!("{}: {:?}, {:?}", object.path(), library.layout, library.qp_ex);
        Ok(library)
    }

    /// A context with these ops, as its private and its public part.
    ///
    /// # Safety
    /// `device` must be live.
    pub unsafe fn new_context(
        &self,
        device: *mut ibv_device,
        cmd_fd: OwnedFd,
        ops: &ContextOps,
    ) -> Result<(*mut verbs_context, *mut ibv_context), Errno> {
        // SAFETY: the caller promises that `device` is live.
        unsafe { self.contexts.create(device, cmd_fd.into_raw_fd(), &self.layout.table(ops)) }
    }

    /// Frees a context and closes its file descriptors.
    ///
    /// # Safety
    /// It must come from [`Self::new_context`], and not be used again.
    pub unsafe fn free_context(&self, context: *mut ibv_context) {
        // SAFETY: the size of the `verbs_context` lies just before the `ibv_context` that ends it.
        unsafe {
            let size = context.cast::<usize>().sub(1).read();
            self.contexts.destroy(context.add(1).byte_sub(size).cast());
        }
    }
}

/// The word behind a context, which is the provider's.
///
/// # Safety
/// The context must come from [`Libibverbs::new_context`], and live for `'a`.
#[inline]
pub unsafe fn provider_word<'a>(context: *mut ibv_context) -> &'a AtomicPtr<()> {
    // SAFETY: `Contexts::create` has made sure of the room.
    unsafe { &*context.add(1).cast() }
}

/// # Safety
/// As for [`SharedObject::function`].
unsafe fn required<F: Copy>(object: &SharedObject, name: &CStr) -> Result<F, String> {
    // SAFETY: the caller promises that `F` is the function's type.
    unsafe { object.function(name) }.ok_or_else(|| format!("it lacks {name:?}; {SUPPORTED}"))
}

impl Contexts {
    /// # Safety
    /// `device` must start a live `verbs_device`. `cmd_fd` passes to the library.
    unsafe fn create(
        &self,
        device: *mut ibv_device,
        cmd_fd: RawFd,
        table: &[usize; TABLE_LEN],
    ) -> Result<(*mut verbs_context, *mut ibv_context), Errno> {
        // SAFETY: the library returns CONTEXT_ROOM zeroed bytes with a `verbs_context` at their
        // start, and reads fewer than TABLE_LEN ops.
        unsafe {
            let outer = (self.alloc)(device, cmd_fd, CONTEXT_ROOM, 0, DRIVER_ID);
            if outer.is_null() {
                return Err(Errno::ENOMEM);
            }
            // The `ibv_context` starts with the device, and follows the size of the whole.
            let words = outer.cast::<usize>();
            let place = (1..(CONTEXT_ROOM - size_of::<ibv_context>()) / 8).find(|&index| {
                words.add(index).read() == device as usize
                    && words.add(index - 1).read() == index * 8 + size_of::<ibv_context>()
            });
            let Some(index) = place else {
                self.destroy(outer);
                return Err(Errno::EPROTO);
            };
            (self.set_ops)(outer, table.as_ptr());
            Ok((outer, words.add(index).cast()))
        }
    }

    /// # Safety
    /// The context must come from [`Self::create`], and not be used again.
    unsafe fn destroy(&self, context: *mut verbs_context) {
        // SAFETY: the library got the memory from `calloc`, and leaves it to the provider to free.
        unsafe {
            (self.uninit)(context);
            libc::free(context.cast());
        }
    }

    /// Opens a scratch device. Fails with the name of what is not where it can be found.
    fn layout(
        &self,
        open: ibv_open_device,
        function: impl Fn(&CStr) -> Option<PublicFunction>,
    ) -> Result<Layout, &'static str> {
        extern "C" fn refuse() -> usize {
            0
        }
        unsafe extern "C" fn alloc_context(device: *mut Scratch) -> *mut verbs_context {
            // SAFETY: the library passes the device that it was given.
            unsafe { (*device).context }
        }
        // If the library has `alloc_context` elsewhere, it finds a function that refuses.
        let mut ops = [refuse as *const (); 64];
        ops[offset_of!(verbs_device_ops, alloc_context) / size_of::<usize>()] = alloc_context as _;
        let device = verbs_device { ops: ops.as_ptr().cast(), refcount: 1, ..Default::default() };
        let scratch = &mut Scratch { device, _room: [0; _], context: std::ptr::null_mut() };
        let scratch = &raw mut *scratch;
        // SAFETY: the device outlives the context, whose ops are the markers. It has no entry in
        // sysfs, so the library opens no file for it.
        unsafe {
            let (outer, context) =
                self.create(scratch.cast(), -1, &markers()).or(Err("context"))?;
            // A context holds a reference to its device, which shows that `ops` lies before that.
            if (*scratch).device.refcount != 2 {
                return Err("device's reference count");
            }
            (*scratch).context = outer;
            let is_open = open(scratch.cast()) == context;
            let layout =
                if is_open { Layout::probe(context, function) } else { Err("alloc_context") };
            self.destroy(outer);
            layout
        }
    }
}

#[repr(C)]
struct Scratch {
    device: verbs_device,
    /// In case the library's idea of a device has grown.
    _room: [usize; 64],
    context: *mut verbs_context,
}
