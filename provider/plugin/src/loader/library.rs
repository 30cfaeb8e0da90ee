//! A libibverbs that the program has loaded: its private functions and its layouts.

use std::ffi::{CStr, CString};
use std::os::fd::{IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicPtr;

use nix::errno::Errno;
use uhca_verbs::ops::{LAYOUTS, Layout, TABLE_LEN};
use uhca_verbs::*;

use super::elf::Object;

/// libibverbs puts this in the header of every ioctl for our contexts. No kernel driver has it.
pub const DRIVER_ID: u32 = u32::from_be_bytes(*b"uhca");

/// Ample for any release's `verbs_context` (696 bytes in rdma-core 65) and one word behind it.
const CONTEXT_ROOM: usize = 2048;

const SUPPORTED: &str = "this release of uhca works with rdma-core 39 to 65";

pub struct Libibverbs {
    pub register_driver: verbs_register_driver,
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
    pub(super) fn load(object: &Object) -> Result<Self, String> {
        let unknown = |what: &str| format!("{what} is unknown; {SUPPORTED}");
        let mut abis = LAYOUTS.iter().flat_map(|layout| layout.abis);
        // SAFETY: these are the functions' types in every ABI of `LAYOUTS`, and nothing is called
        // unless the library has one of those.
        let library = unsafe {
            let (abi, register_driver) = abis
                .find_map(|&abi| {
                    let name = CString::new(format!("verbs_register_driver_{abi}")).ok()?;
                    Some((abi, object.function(&name)?))
                })
                .ok_or_else(|| unknown("its provider ABI"))?;
            let contexts = Contexts {
                alloc: required(object, c"_verbs_init_and_alloc_context")?,
                set_ops: required(object, c"verbs_set_ops")?,
                uninit: required(object, c"verbs_uninit_context")?,
            };
            let slots = contexts.landmarks().map_err(|errno| format!("no context: {errno}"))?;
            let layout = Layout::recognise(abi, slots)
                .ok_or_else(|| unknown(&format!("its ops layout (ABI {abi}, slots {slots:?})")))?;
            let qp_ex = QpExLayout::probe(required(object, c"ibv_qp_to_qp_ex")?)
                .ok_or_else(|| unknown("its layout of ibv_qp_ex"))?;
            Self { register_driver, qp_ex, contexts, layout }
        };
        log::debug!("{}: {:?}, {:?}", object.path(), library.layout, library.qp_ex);
        Ok(library)
    }

    /// A context with these ops, as its private and its public part.
    ///
    /// # Safety
    /// `device` must be live, and each address a function with the signature of its op.
    pub unsafe fn new_context(
        &self,
        device: *mut ibv_device,
        cmd_fd: OwnedFd,
        ops: &[(&str, usize)],
    ) -> Result<(*mut verbs_context, *mut ibv_context), Errno> {
        // SAFETY: the caller's promise.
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
/// As for [`Object::function`].
unsafe fn required<F: Copy>(object: &Object, name: &CStr) -> Result<F, String> {
    // SAFETY: the caller's promise.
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

    /// The slots from which the library takes [`ops::LANDMARKS`], seen by giving a scratch context
    /// a table in which each slot holds its own number.
    fn landmarks(&self) -> Result<[usize; 4], Errno> {
        let mut device = verbs_device { refcount: 1, ..Default::default() };
        let markers = std::array::from_fn(|slot| slot + 1);
        // SAFETY: the device outlives the context, and nothing calls the markers.
        unsafe {
            let (outer, context) = self.create((&raw mut device).cast(), -1, &markers)?;
            let ops = &raw const (*context).ops;
            let slots: [*const usize; 4] = [
                (&raw const (*ops)._compat_create_cq).cast(),
                (&raw const (*ops).poll_cq).cast(),
                (&raw const (*ops).req_notify_cq).cast(),
                (&raw const (*ops)._compat_resize_cq).cast(),
            ];
            let slots = slots.map(|slot| slot.read().wrapping_sub(1));
            self.destroy(outer);
            Ok(slots)
        }
    }
}
