//! Adds our devices to what libibverbs hears from the kernel's RDMA netlink.
//!
//! libnl lets a socket's sending and receiving be replaced. A request that concerns us is answered
//! as it is sent, and the reply kept for the receive that the same thread makes next.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;

use nix::errno::Errno;
use uhca_pages::device::DeviceInfo;

use super::nldev::{self, DeviceDescription, Message, Question};
use super::{NL_FAILURE, devices, sysfs};
use crate::process::boundary::{self, uncancellable};
use crate::process::elf::{self, SharedObject};
use crate::process::fork::Global;

/// libnl's `nl_sock`, `nl_msg` and `nl_cb`.
type LibnlPtr = *mut c_void;
type Connect = unsafe extern "C" fn(LibnlPtr, c_int) -> c_int;
type Send = unsafe extern "C" fn(LibnlPtr, LibnlPtr) -> c_int;
type Receive =
    unsafe extern "C" fn(LibnlPtr, *mut libc::sockaddr_nl, *mut *mut u8, LibnlPtr) -> c_int;

const NODE_TYPE_CA: u8 = 1;

struct Libnl {
    socket_get_cb: unsafe extern "C" fn(LibnlPtr) -> LibnlPtr,
    socket_get_fd: unsafe extern "C" fn(LibnlPtr) -> c_int,
    cb_put: unsafe extern "C" fn(LibnlPtr),
    cb_overwrite_send: unsafe extern "C" fn(LibnlPtr, Send),
    cb_overwrite_recv: unsafe extern "C" fn(LibnlPtr, Receive),
    nlmsg_hdr: unsafe extern "C" fn(LibnlPtr) -> *mut libc::nlmsghdr,
    send_iovec: unsafe extern "C" fn(LibnlPtr, LibnlPtr, *mut libc::iovec, c_uint) -> c_int,
    recv: Receive,
}

static LIBNL: OnceLock<Option<Libnl>> = OnceLock::new();
/// Replies that have not been received yet, each with the address of its socket.
static REPLIES: Global<Vec<(usize, Vec<u8>)>> = Global::new(Vec::new());
/// The devices that the last listing added, whose nodes libibverbs asks for next. It holds a lock
/// over both steps.
static ADDED: Global<Vec<DeviceDescription>> = Global::new(Vec::new());

/// The `nl_connect` of the libnl that the code at `caller` uses. A libnl that came in by `dlopen` is
/// not in the global scope, and each copy keeps its own list of the ports in use.
pub fn real_connect(caller: usize) -> Option<Connect> {
    // SAFETY: this is the function's type.
    unsafe {
        elf::next_function(c"nl_connect").or_else(|| {
            let own = SharedObject::holding(caller)?.function::<usize>(c"nl_socket_alloc");
            let libnl = own.and_then(SharedObject::holding);
            libnl
                .or_else(|| SharedObject::defining(c"nl_socket_alloc").pop())?
                .function(c"nl_connect")
        })
    }
}

/// These functions keep no state, so those of any copy serve.
fn libnl() -> Option<&'static Libnl> {
    let load = || {
        let object = SharedObject::defining(c"nl_socket_alloc").into_iter().next()?;
        // SAFETY: the fields have the types of libnl 3's functions.
        unsafe {
            Some(Libnl {
                socket_get_cb: object.function(c"nl_socket_get_cb")?,
                socket_get_fd: object.function(c"nl_socket_get_fd")?,
                cb_put: object.function(c"nl_cb_put")?,
                cb_overwrite_send: object.function(c"nl_cb_overwrite_send")?,
                cb_overwrite_recv: object.function(c"nl_cb_overwrite_recv")?,
                nlmsg_hdr: object.function(c"nlmsg_hdr")?,
                send_iovec: object.function(c"nl_send_iovec")?,
                recv: object.function(c"nl_recv")?,
            })
        }
    };
    LIBNL.get_or_init(load).as_ref()
}

/// Takes over a socket, whether or not it could be connected to the kernel.
///
/// # Safety
/// `socket` must be a live `nl_sock`.
pub unsafe fn attach(socket: LibnlPtr) -> bool {
    let Some(libnl) = libnl() else { return false };
    take_reply(socket);
    // SAFETY: the callbacks belong to the socket, and the reference taken to them is given back.
    unsafe {
        let callbacks = (libnl.socket_get_cb)(socket);
        (libnl.cb_overwrite_send)(callbacks, send);
        (libnl.cb_overwrite_recv)(callbacks, receive);
        (libnl.cb_put)(callbacks);
    }
    true
}

fn take_reply(socket: LibnlPtr) -> Option<Vec<u8>> {
    REPLIES.with(|replies| {
        let index = replies.iter().position(|(owner, _)| *owner == socket as usize)?;
        Some(replies.remove(index).1)
    })
}

/// A request on its way to the kernel. Its handles are live for as long as it is.
struct Outgoing<'a> {
    libnl: &'a Libnl,
    socket: LibnlPtr,
    handle: LibnlPtr,
    bytes: &'a [u8],
}

impl Outgoing<'_> {
    fn has_kernel(&self) -> bool {
        // SAFETY: the socket is live.
        unsafe { (self.libnl.socket_get_fd)(self.socket) >= 0 }
    }

    fn forward(&self) -> c_int {
        let mut iov = libc::iovec {
            iov_base: self.bytes.as_ptr().cast_mut().cast(),
            iov_len: self.bytes.len(),
        };
        // SAFETY: this is what libnl does when sending has not been replaced.
        unsafe { (self.libnl.send_iovec)(self.socket, self.handle, &mut iov, 1) }
    }

    /// The kernel's messages about its devices, unless it has no such answer.
    fn kernel_dump(&self) -> Option<Vec<u8>> {
        if !self.has_kernel() || self.forward() < 0 {
            return None;
        }
        let mut dump = Vec::new();
        loop {
            for message in nldev::messages(&self.next_datagram()?) {
                if message.is_done() || message.is_error() {
                    return message.is_done().then_some(dump);
                }
                message.append_to(&mut dump);
            }
        }
    }

    fn next_datagram(&self) -> Option<Vec<u8>> {
        let mut buffer = std::ptr::null_mut();
        // SAFETY: on success `nl_recv` gives so many bytes from `malloc`. An address may be zeros.
        unsafe {
            let mut from = std::mem::zeroed();
            let len = (self.libnl.recv)(self.socket, &mut from, &mut buffer, std::ptr::null_mut());
            (len > 0).then(|| {
                let datagram = std::slice::from_raw_parts(buffer, len as usize).to_vec();
                libc::free(buffer.cast());
                datagram
            })
        }
    }

    /// Our reply, or none if the request is the kernel's to answer.
    fn answer(&self, request: Message) -> Option<Vec<u8>> {
        let reply = match request.question() {
            Question::Devices => Some(self.list(request)),
            Question::Node(index) => take_added(index).map(|device| request.reply_node(&device)),
            // Our devices pin no memory, but the kernel speaks for its own.
            Question::System if !self.has_kernel() && foreign_sysfs_devices().is_empty() => {
                Some(request.reply_fork_safe())
            }
            Question::System | Question::Other => None,
        };
        reply.or_else(|| (!self.has_kernel()).then(|| request.reply_unsupported()))
    }

    fn list(&self, request: Message) -> Vec<u8> {
        let (kernel, mut added) = match self.kernel_dump() {
            Some(dump) => (dump, Vec::new()),
            None => (Vec::new(), foreign_sysfs_devices()),
        };
        for device in devices::refresh() {
            let name = Some(device.name.as_bytes());
            if nldev::messages(&kernel).any(|message| message.device_name() == name)
                || added.iter().any(|other| other.name == device.name)
            {
                log::warn!("{} is hidden by the kernel's device of that name", device.name);
            } else {
                added.push(describe(device));
            }
        }
        let reply = request.reply_devices(&kernel, &added);
        ADDED.with(|slot| *slot = added);
        reply
    }
}

/// `SYSFS_PATH` may show the daemon's tree, whose nodes are named after their devices.
fn foreign_sysfs_devices() -> Vec<DeviceDescription> {
    sysfs::kernel_devices().into_iter().filter(|device| device.node != device.name).collect()
}

/// libibverbs asks for nodes from the last device to the first, which is all that tells devices
/// without an index apart.
fn take_added(index: Option<u32>) -> Option<DeviceDescription> {
    ADDED.with(|added| {
        let place = added.iter().rposition(|device| device.index == index)?;
        Some(if index.is_some() { added[place].clone() } else { added.remove(place) })
    })
}

fn describe(device: DeviceInfo) -> DeviceDescription {
    DeviceDescription {
        index: Some(devices::index(&device)),
        guid: device.guid,
        ports: device.ports.into(),
        node_type: NODE_TYPE_CA,
        node: device.name.clone(),
        name: device.name,
        number: (0, 0),
        abi: 1,
    }
}

unsafe extern "C" fn send(socket: LibnlPtr, handle: LibnlPtr) -> c_int {
    boundary::guard(|| {
        let libnl = libnl().ok_or(Errno::ENOSYS)?;
        // SAFETY: libnl passes a complete message, which is as long as its header says.
        let bytes = unsafe {
            let header = (libnl.nlmsg_hdr)(handle);
            std::slice::from_raw_parts(header.cast(), (*header).nlmsg_len as usize)
        };
        let outgoing = Outgoing { libnl, socket, handle, bytes };
        let request = nldev::messages(bytes).next().ok_or(Errno::EINVAL)?;
        Ok(uncancellable(|| match outgoing.answer(request) {
            Some(reply) => {
                REPLIES.with(|replies| replies.push((socket as usize, reply)));
                bytes.len() as c_int
            }
            None => outgoing.forward(),
        }))
    })
    .unwrap_or(NL_FAILURE)
}

unsafe extern "C" fn receive(
    socket: LibnlPtr,
    from: *mut libc::sockaddr_nl,
    buffer: *mut *mut u8,
    credentials: LibnlPtr,
) -> c_int {
    boundary::guard(|| {
        let libnl = libnl().ok_or(Errno::ENOSYS)?;
        let Some(reply) = take_reply(socket) else {
            // SAFETY: the arguments are those of a call to `nl_recv`.
            return Ok(uncancellable(|| unsafe {
                (libnl.recv)(socket, from, buffer, credentials)
            }));
        };
        // SAFETY: libnl passes a place for a buffer, which it will `free`.
        unsafe {
            let copy = libc::malloc(reply.len()).cast::<u8>();
            if copy.is_null() {
                return Err(Errno::ENOMEM);
            }
            copy.copy_from(reply.as_ptr(), reply.len());
            buffer.write(copy);
        }
        Ok(reply.len() as c_int)
    })
    .unwrap_or(NL_FAILURE)
}
