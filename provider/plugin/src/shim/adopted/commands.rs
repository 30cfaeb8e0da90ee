//! The commands to the kernel that adoption has a part in. Each comes as an ioctl of its own, as
//! a legacy command inside an ioctl, or as a legacy command that is written.

#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, RawFd};

use uhca_pages::device::PortState;
use uhca_verbs::*;

use super::relay_of;

/// The attribute that holds the context's `async_fd`, in the commands that create objects.
const EVENT_FDS: [(u32, u32, u32); 4] = [
    (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE, UVERBS_ATTR_CREATE_CQ_EVENT_FD),
    (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE, UVERBS_ATTR_CREATE_QP_EVENT_FD),
    (UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE, UVERBS_ATTR_CREATE_SRQ_EVENT_FD),
    (UVERBS_OBJECT_WQ, UVERBS_METHOD_WQ_CREATE, UVERBS_ATTR_CREATE_WQ_EVENT_FD),
];

/// A command of libibverbs to the kernel.
pub struct Ioctl<'a> {
    fd: RawFd,
    method: (u32, u32),
    attrs: &'a mut [ib_uverbs_attr],
}

impl Ioctl<'_> {
    /// # Safety
    /// `header` must be that of a command on the open file `fd`, as the kernel takes it. Nothing
    /// else may use the command while this value lives.
    pub unsafe fn new(fd: RawFd, header: *mut ib_uverbs_ioctl_hdr) -> Self {
        // SAFETY: the attributes follow the header.
        unsafe {
            let method = ((*header).object_id.into(), (*header).method_id.into());
            let count = (*header).num_attrs.into();
            Self { fd, method, attrs: std::slice::from_raw_parts_mut(header.add(1).cast(), count) }
        }
    }

    /// Gives the kernel its own event file where the command names the program's.
    pub fn before(mut self) -> Option<()> {
        let &(.., id) =
            EVENT_FDS.iter().find(|(object, method, _)| self.method == (*object, *method))?;
        let kernel_fd = relay_of(self.fd)?.kernel_fd();
        self.attr(id)?.__bindgen_anon_1.data_s64 = kernel_fd.into();
        Some(())
    }

    /// Looks at the result of a command that the kernel has carried out.
    pub fn after(mut self) -> Option<()> {
        // SAFETY: the kernel has accepted the command, and filled its outputs.
        unsafe {
            match self.method {
                (UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC) => {
                    opened(self.fd, self.data(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE)? as RawFd);
                }
                (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT) => {
                    let port = self.data(UVERBS_ATTR_QUERY_PORT_PORT_NUM)? as u8;
                    queried(self.fd, port, self.data(UVERBS_ATTR_QUERY_PORT_RESP)? as _);
                }
                (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE) => {
                    let command = self.data(UVERBS_ATTR_WRITE_CMD)? as u32;
                    let body = self.data(UVERBS_ATTR_CORE_IN)?;
                    let response = self.data(UVERBS_ATTR_CORE_OUT)?;
                    after_legacy(self.fd, command, body as _, response as _);
                }
                _ => {}
            }
        }
        Some(())
    }

    fn attr(&mut self, id: u32) -> Option<&mut ib_uverbs_attr> {
        self.attrs.iter_mut().find(|attr| u32::from(attr.attr_id) == id)
    }

    fn data(&mut self, id: u32) -> Option<u64> {
        // SAFETY: both members of the union are 64-bit integers.
        self.attr(id).map(|attr| unsafe { attr.__bindgen_anon_1.data })
    }
}

/// # Safety
/// The kernel must just have accepted `bytes` from libibverbs, written to `fd`.
pub unsafe fn after_write(fd: RawFd, bytes: &[u8]) {
    let Some((header, body)) = bytes.split_first_chunk::<8>() else { return };
    let &[a, b, c, d, e, f, ..] = header;
    let Some(response) = body.first_chunk() else { return };
    if usize::from(u16::from_ne_bytes([e, f])) * 4 == bytes.len() {
        let command = u32::from_ne_bytes([a, b, c, d]);
        let response = u64::from_ne_bytes(*response);
        // SAFETY: the body of both commands that are looked at starts with the response's address.
        unsafe { after_legacy(fd, command, body.as_ptr(), response as _) };
    }
}

/// # Safety
/// The kernel must just have carried out the command, with this body and this response.
unsafe fn after_legacy(fd: RawFd, command: u32, body: *const u8, response: *mut u8) {
    // SAFETY: these are the commands' types.
    unsafe {
        match command {
            IB_USER_VERBS_CMD_GET_CONTEXT => {
                opened(fd, (*response.cast::<ib_uverbs_get_context_resp>()).async_fd as RawFd);
            }
            IB_USER_VERBS_CMD_QUERY_PORT => {
                queried(fd, (*body.cast::<ib_uverbs_query_port>()).port_num, response.cast());
            }
            _ => {}
        }
    }
}

/// # Safety
/// Both files must be open, and `async_fd` not yet in use.
unsafe fn opened(cmd_fd: RawFd, async_fd: RawFd) {
    // SAFETY: the caller promises that both files are open.
    let fds = unsafe { (BorrowedFd::borrow_raw(cmd_fd), BorrowedFd::borrow_raw(async_fd)) };
    match super::take_over(fds.0, fds.1) {
        Ok(()) => log::info!("the daemon supplies this kernel device's port events"),
        Err(error) => log::debug!("this kernel device keeps its own port events: {error}"),
    }
}

/// # Safety
/// `response` must point at the kernel's answer.
unsafe fn queried(cmd_fd: RawFd, port: u8, response: *mut ib_uverbs_query_port_resp) {
    // SAFETY: the caller promises that `response` points at the kernel's answer.
    let response = unsafe { &mut *response };
    let relay = relay_of(cmd_fd).filter(|_| response.state == PortState::ACTIVE);
    if let Some(down) = relay.and_then(|relay| relay.down_state(port)) {
        response.state = down.state;
        response.phys_state = down.phys_state;
    }
}
