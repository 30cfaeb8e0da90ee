//! libc's socket calls. They keep to the rules in [`libc_calls`](crate::shim::libc_calls).

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use libc::{msghdr, sockaddr_nl, socklen_t};
use nix::errno::Errno;

use super::socket::{Socket, may_be_ours};
use super::{kernel, monitor};
use crate::client::{self, Session};
use crate::process::boundary::{guard, uncancellable};
use crate::process::logging;
use crate::process::next::{self, Next};
use crate::shim::libc_calls::aside;
use crate::shim::loader;
use crate::verbs::object::array;

type Any = *mut c_void;
type Length = *mut socklen_t;

// In the unit tests' executable the exports would hide nothing worth testing.
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    let flags = kind & (libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
    let is_rdma = domain == libc::AF_NETLINK
        && protocol == libc::NETLINK_RDMA
        && matches!(kind & !flags, libc::SOCK_RAW | libc::SOCK_DGRAM);
    let open = || {
        logging::init();
        let _hold = Session::current().map_err(client::report).ok()?;
        loader::activate().then(|| Socket::open(flags))
    };
    match is_rdma.then(|| aside(open)).flatten().flatten() {
        Some(opened) => guard(|| opened).unwrap_or(-1),
        None => kernel::socket(domain, kind, protocol),
    }
}

/// Each entry is `name(arguments behind the descriptor) -> result = |real call| body`. The body runs
/// if the descriptor may be ours.
macro_rules! interpose {
    ($($name:ident($fd:ident $(, $a:ident: $A:ty)*) -> $result:ty = |$real:ident| $body:expr;)*) => {
        $(mod $name {
            use super::*;

            pub static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));

            #[cfg_attr(not(test), unsafe(no_mangle))]
            #[cfg_attr(test, allow(dead_code))]
            unsafe extern "C-unwind" fn $name($fd: c_int $(, $a: $A)*) -> $result {
                type Real = unsafe extern "C-unwind" fn(c_int $(, $A)*) -> $result;
                // SAFETY: the address is null, or that of this function's namesake.
                let Some(next) = (unsafe { std::mem::transmute::<Any, Option<Real>>(NEXT.get()) })
                else {
                    Errno::ENOSYS.set();
                    return -1;
                };
                // SAFETY: the arguments are those of a call to the real function.
                unsafe {
                    let $real = move || next($fd $(, $a)*) as isize;
                    (if may_be_ours($fd) { $body } else { $real() }) as $result
                }
            }
        })*

        extern "C" fn find_all() {
            next::find_all(&[&kernel::SOCKET $(, &$name::NEXT)*]);
        }
    };
}

interpose! {
    bind(fd, name: Any, len: socklen_t) -> c_int = |real|
        serve(fd, |socket| bind_to(socket, name, len)).unwrap_or_else(real);
    connect(fd, name: Any, len: socklen_t) -> c_int = |real|
        serve(fd, |_| read_address(name, len).map(|_| Some(0))).unwrap_or_else(real);
    getsockname(fd, name: Any, len: Length) -> c_int = |real|
        serve(fd, |socket| name_of(socket, name, len)).unwrap_or_else(real);
    setsockopt(fd, level: c_int, option: c_int, value: Any, len: socklen_t) -> c_int = |real|
        serve(fd, |socket| set_option(socket, (level, option), value, len)).unwrap_or_else(real);
    send(fd, buffer: Any, len: usize, flags: c_int) -> isize = |real|
        serve(fd, |socket| send_buffer(socket, buffer, len)).unwrap_or_else(real);
    sendto(fd, buffer: Any, len: usize, flags: c_int, to: Any, to_len: socklen_t) -> isize = |real|
        serve(fd, |socket| send_buffer(socket, buffer, len)).unwrap_or_else(real);
    sendmsg(fd, message: *const msghdr, flags: c_int) -> isize = |real|
        serve(fd, |socket| send_message(socket, message)).unwrap_or_else(real);
    recv(fd, buffer: Any, len: usize, flags: c_int) -> isize = |real|
        receive(fd, null_mut(), null_mut(), real);
    __recv_chk(fd, buffer: Any, len: usize, room: usize, flags: c_int) -> isize = |real|
        receive(fd, null_mut(), null_mut(), real);
    recvfrom(fd, buffer: Any, len: usize, flags: c_int, from: Any, from_len: Length) -> isize = |real|
        receive(fd, from, from_len, real);
    __recvfrom_chk(fd, buffer: Any, len: usize, room: usize, flags: c_int, from: Any, from_len: Length)
        -> isize = |real| receive(fd, from, from_len, real);
    recvmsg(fd, message: *mut msghdr, flags: c_int) -> isize = |real|
        match message.is_null() {
            true => real(),
            false => receive(fd, (*message).msg_name, &raw mut (*message).msg_namelen, real),
        };
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = find_all;

/// A call's result, or `None` if the real function is to be called.
type Served = Result<Option<usize>, Errno>;

#[inline(never)]
fn serve(fd: c_int, body: impl FnOnce(Socket) -> Served) -> Option<isize> {
    let errno = Errno::last_raw();
    // SAFETY: it is borrowed for the caller's own call. If it is not open, system calls say so.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    let served = guard(|| Socket::behind(fd).map_or(Ok(None), |it| uncancellable(|| body(it))));
    let Ok(result) = served else { return Some(-1) };
    Errno::set_raw(errno);
    result.map(|count| count as isize)
}

/// # Safety
/// `name` must be null or have `len` bytes.
unsafe fn read_address(name: Any, len: socklen_t) -> Result<sockaddr_nl, Errno> {
    let is_whole = !name.is_null() && len as usize >= size_of::<sockaddr_nl>();
    // SAFETY: the bytes are there, and any bytes make an address.
    let address = is_whole.then(|| unsafe { name.cast::<sockaddr_nl>().read_unaligned() });
    address.filter(|it| c_int::from(it.nl_family) == libc::AF_NETLINK).ok_or(Errno::EINVAL)
}

/// # Safety
/// `name` must have `room` bytes, and `len` be writable.
unsafe fn write_address((port, groups): (u32, u32), name: Any, room: socklen_t, len: Length) {
    let family = (libc::AF_NETLINK as u16).to_ne_bytes();
    let bytes = [&family[..], &[0; 2], &port.to_ne_bytes(), &groups.to_ne_bytes()].concat();
    // SAFETY: no more is written than there is room for.
    unsafe {
        name.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len().min(room as usize));
        len.write(bytes.len() as socklen_t);
    }
}

/// # Safety
/// The arguments must be those of a call to `bind`.
unsafe fn bind_to(socket: Socket, name: Any, len: socklen_t) -> Served {
    // SAFETY: the caller promises an address of that length.
    let address = unsafe { read_address(name, len) }?;
    if address.nl_groups & !monitor::GROUP_BIT != 0 {
        return socket.hand_to_kernel().map(|()| None);
    }
    socket.bind(address.nl_pid, address.nl_groups).map(|()| Some(0))
}

/// # Safety
/// The arguments must be those of a call to `getsockname`.
unsafe fn name_of(socket: Socket, name: Any, len: Length) -> Served {
    if name.is_null() || len.is_null() {
        return Err(Errno::EFAULT);
    }
    // SAFETY: the caller promises that `len` gives the room at `name`.
    unsafe { write_address(socket.address(), name, *len, len) };
    Ok(Some(0))
}

/// # Safety
/// The arguments must be those of a call to `setsockopt`.
unsafe fn set_option(socket: Socket, option: (c_int, c_int), value: Any, len: socklen_t) -> Served {
    let is_join = match option {
        (libc::SOL_NETLINK, libc::NETLINK_ADD_MEMBERSHIP) => true,
        (libc::SOL_NETLINK, libc::NETLINK_DROP_MEMBERSHIP) => false,
        // The other options choose what an acknowledgement holds, and parsers take any.
        (libc::SOL_NETLINK, _) => return Ok(Some(0)),
        _ => return Ok(None),
    };
    if value.is_null() || len < 4 {
        return Err(Errno::EINVAL);
    }
    // SAFETY: the value has four bytes.
    match unsafe { value.cast::<u32>().read_unaligned() } {
        monitor::GROUP => socket.set_member(is_join).map(|()| Some(0)),
        _ => socket.hand_to_kernel().map(|()| None),
    }
}

/// # Safety
/// `buffer` must be null or have `len` bytes.
unsafe fn send_buffer(socket: Socket, buffer: Any, len: usize) -> Served {
    if buffer.is_null() {
        return Err(Errno::EFAULT);
    }
    // SAFETY: the caller promises the bytes.
    socket.send(unsafe { array(buffer.cast(), len) });
    Ok(Some(len))
}

/// # Safety
/// `message` must be the argument of a call to `sendmsg`.
unsafe fn send_message(socket: Socket, message: *const msghdr) -> Served {
    let mut datagram = Vec::new();
    // SAFETY: the caller promises a valid list of buffers.
    unsafe {
        let message = message.as_ref().ok_or(Errno::EFAULT)?;
        for piece in array(message.msg_iov, message.msg_iovlen) {
            datagram.extend(array(piece.iov_base.cast::<u8>(), piece.iov_len));
        }
    }
    socket.send(&datagram);
    Ok(Some(datagram.len()))
}

/// Receives by the real call, and then names the kernel as the sender.
///
/// # Safety
/// `from` must be null, or have the room that `len` gives.
unsafe fn receive(fd: c_int, from: Any, len: Length, real: impl Fn() -> isize + Copy) -> isize {
    match serve(fd, |socket| socket.check_overrun().map(|()| Some(0))) {
        None => return real(),
        Some(-1) => return -1,
        Some(_) => {}
    }
    // SAFETY: the caller promises a length beside an address.
    let room = (!from.is_null() && !len.is_null()).then(|| unsafe { *len });
    let result = real();
    serve(fd, |socket| {
        if let Some(room) = room.filter(|_| result >= 0) {
            // SAFETY: the caller promises that room.
            unsafe { write_address((0, 0), from, room, len) };
        }
        socket.refill();
        Ok(None)
    });
    result
}
