//! The options of RoCE's UDP sockets, which the daemon and the provider both make.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket;
use zerocopy::{FromZeros, Immutable, IntoBytes};

/// A non-blocking socket of one family alone.
///
/// It comes straight from the kernel, because a preloaded library may replace `socket`.
/// librspreload would make it an rsocket, which itself needs the wire.
pub fn socket(ipv6: bool) -> nix::Result<OwnedFd> {
    let family = if ipv6 { libc::AF_INET6 } else { libc::AF_INET };
    let kind = libc::SOCK_DGRAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: no memory is involved.
    let fd = Errno::result(unsafe { libc::syscall(libc::SYS_socket, family, kind, 0) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    let socket = unsafe { OwnedFd::from_raw_fd(fd as RawFd) };
    if ipv6 {
        set(&socket, libc::IPPROTO_IPV6, libc::IPV6_V6ONLY, 1)?;
    }
    Ok(socket)
}

pub fn bind(socket: &OwnedFd, address: std::net::SocketAddr) -> nix::Result<()> {
    socket::bind(socket.as_raw_fd(), &socket::SockaddrStorage::from(address))
}

/// The wildcard address of a family.
pub fn any(ipv6: bool) -> std::net::IpAddr {
    if ipv6 {
        std::net::Ipv6Addr::UNSPECIFIED.into()
    } else {
        std::net::Ipv4Addr::UNSPECIFIED.into()
    }
}

fn set_value<T>(socket: &impl AsFd, level: c_int, name: c_int, value: &T) -> nix::Result<()> {
    let fd = socket.as_fd().as_raw_fd();
    let len = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel only reads `value`, and what it points to, during the call.
    Errno::result(unsafe {
        libc::setsockopt(fd, level, name, std::ptr::from_ref(value).cast(), len)
    })
    .map(drop)
}

/// Sets an option whose value is an int.
pub fn set(socket: &impl AsFd, level: c_int, name: c_int, value: c_int) -> nix::Result<()> {
    set_value(socket, level, name, &value)
}

/// Has each datagram come with the fields of its IP header, and if `joins` a run of them as one.
pub fn ask_for_headers(socket: &impl AsFd, ipv6: bool, joins: bool) -> nix::Result<()> {
    use libc::{IP_PKTINFO, IP_RECVTOS, IP_RECVTTL};
    use libc::{IPV6_FLOWINFO, IPV6_RECVHOPLIMIT, IPV6_RECVPKTINFO, IPV6_RECVTCLASS};
    let (level, options): (_, &[_]) = match ipv6 {
        true => (
            libc::IPPROTO_IPV6,
            &[IPV6_RECVPKTINFO, IPV6_RECVTCLASS, IPV6_RECVHOPLIMIT, IPV6_FLOWINFO],
        ),
        false => (libc::IPPROTO_IP, &[IP_PKTINFO, IP_RECVTOS, IP_RECVTTL]),
    };
    // Without UDP_GRO, the kernel hands over the packets one by one.
    let _ = set(socket, libc::SOL_UDP, libc::UDP_GRO, joins.into());
    options.iter().try_for_each(|&option| set(socket, level, option, 1))
}

/// The largest datagram, or run of datagrams that the kernel treats as one.
pub const MAX_DATAGRAM: usize = 1 << 16;

/// What `recvmsg` says of a datagram. It goes ahead of each one that the daemon relays.
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub struct RecvMeta {
    pub control: [u8; 192],
    /// A `sockaddr_in` or `sockaddr_in6`.
    pub name: [u8; 28],
    pub control_len: u32,
}

impl RecvMeta {
    /// Takes the next datagram without waiting, and gives its length.
    pub fn receive(&mut self, socket: &impl AsFd, bytes: &mut [u8]) -> nix::Result<usize> {
        let mut iov = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        // SAFETY: all zero is a valid header, and this one points only to buffers of those sizes.
        unsafe {
            let mut header: libc::msghdr = std::mem::zeroed();
            header.msg_iov = &mut iov;
            header.msg_iovlen = 1;
            header.msg_name = self.name.as_mut_ptr().cast();
            header.msg_namelen = 28;
            header.msg_control = self.control.as_mut_ptr().cast();
            header.msg_controllen = self.control.len();
            let len = libc::recvmsg(socket.as_fd().as_raw_fd(), &mut header, libc::MSG_DONTWAIT);
            self.control_len = header.msg_controllen as u32;
            Errno::result(len).map(|len| len as usize)
        }
    }
}

/// Attaches a classic BPF program, each instruction being (code, jump if true, if false, operand).
pub fn attach(socket: &impl AsFd, name: c_int, program: &[(u32, u8, u8, u32)]) -> nix::Result<()> {
    let instruction = |&(code, jt, jf, k): &(u32, u8, u8, u32)| libc::sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    };
    let mut program: Vec<_> = program.iter().map(instruction).collect();
    let len = program.len().try_into().map_err(|_| Errno::E2BIG)?;
    set_value(
        socket,
        libc::SOL_SOCKET,
        name,
        &libc::sock_fprog { len, filter: program.as_mut_ptr() },
    )
}

pub fn join(socket: &impl AsFd, group: std::net::IpAddr, ifindex: u32) -> nix::Result<()> {
    match group {
        std::net::IpAddr::V4(group) => {
            let request = libc::ip_mreqn {
                imr_multiaddr: libc::in_addr { s_addr: group.to_bits().to_be() },
                imr_address: libc::in_addr { s_addr: 0 },
                imr_ifindex: ifindex as c_int,
            };
            set_value(socket, libc::IPPROTO_IP, libc::IP_ADD_MEMBERSHIP, &request)
        }
        std::net::IpAddr::V6(group) => {
            let request = libc::ipv6_mreq {
                ipv6mr_multiaddr: libc::in6_addr { s6_addr: group.octets() },
                ipv6mr_interface: ifindex,
            };
            set_value(socket, libc::IPPROTO_IPV6, libc::IPV6_ADD_MEMBERSHIP, &request)
        }
    }
}
