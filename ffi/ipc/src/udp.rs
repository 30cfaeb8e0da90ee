//! The options of RoCE's UDP sockets, which the daemon and the provider both make.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType};

/// A non-blocking socket of one family alone.
pub fn socket(ipv6: bool) -> nix::Result<OwnedFd> {
    let family = if ipv6 { AddressFamily::Inet6 } else { AddressFamily::Inet };
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket::socket(family, SockType::Datagram, flags, None)?;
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
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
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
