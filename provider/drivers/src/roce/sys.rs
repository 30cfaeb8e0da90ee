//! Batches of UDP datagrams in and out of the kernel.
//!
//! The calls are made raw: libc's wrappers are cancellation points, and a verb must not be one.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use smallvec::SmallVec;
pub use uhca_ipc::udp::MAX_DATAGRAM;
use uhca_ipc::udp::RecvMeta;
use uhca_wire::Path;
use zerocopy::FromZeros;

const BATCH: usize = 16;
const CONTROL_HEADER: usize = size_of::<libc::cmsghdr>();
const WORD: usize = size_of::<usize>();

#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Control([u8; 192]);

/// Builds control messages.
struct ControlWriter(Control, usize);

impl ControlWriter {
    fn put(&mut self, level: c_int, kind: c_int, parts: &[&[u8]]) {
        let len = CONTROL_HEADER + parts.iter().map(|part| part.len()).sum::<usize>();
        let mut at = self.1;
        for part in
            [&len.to_ne_bytes()[..], &level.to_ne_bytes(), &kind.to_ne_bytes()].iter().chain(parts)
        {
            self.0.0[at..at + part.len()].copy_from_slice(part);
            at += part.len();
        }
        self.1 = at.next_multiple_of(WORD);
    }
}

/// The level, type and data of each control message.
fn control_messages(mut bytes: &[u8]) -> impl Iterator<Item = (c_int, c_int, &[u8])> {
    std::iter::from_fn(move || {
        let len = usize::from_ne_bytes(*bytes.first_chunk()?);
        let int = |at: usize| Some(c_int::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
        let message = (int(WORD)?, int(WORD + 4)?, bytes.get(CONTROL_HEADER..len)?);
        bytes = bytes.get(len.next_multiple_of(WORD)..).unwrap_or_default();
        Some(message)
    })
}

/// One datagram to send, or with `segment` a run of them, all of that size but the last.
pub struct Outgoing<'a> {
    pub bytes: &'a [u8],
    pub segment: Option<u16>,
    pub path: &'a Path,
    pub port: u16,
    /// The netdev to leave by, or 0 for the route's.
    pub ifindex: u32,
}

impl Outgoing<'_> {
    fn control(&self) -> ControlWriter {
        let mut control = ControlWriter(Control([0; _]), 0);
        let path = self.path;
        let ifindex = self.ifindex.to_ne_bytes();
        let (level, class, hops) = match path.sgid.ip() {
            IpAddr::V4(source) => {
                control.put(
                    libc::IPPROTO_IP,
                    libc::IP_PKTINFO,
                    &[&ifindex, &source.octets(), &[0; 4]],
                );
                (libc::IPPROTO_IP, libc::IP_TOS, libc::IP_TTL)
            }
            IpAddr::V6(source) => {
                control.put(libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, &[&source.octets(), &ifindex]);
                (libc::IPPROTO_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT)
            }
        };
        // Zero is no hop limit that can be sent, so it stands for the system's.
        for (kind, value) in [(class, path.class_on_ip()), (hops, path.hop_limit)] {
            if value != 0 {
                control.put(level, kind, &[&c_int::from(value).to_ne_bytes()]);
            }
        }
        if let Some(segment) = self.segment {
            control.put(libc::SOL_UDP, libc::UDP_SEGMENT, &[&segment.to_ne_bytes()]);
        }
        control
    }

    fn address(&self) -> SockaddrStorage {
        match self.path.dgid.ip() {
            IpAddr::V4(ip) => SocketAddr::from((ip, self.port)).into(),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, self.port, 0, self.ifindex).into(),
        }
    }
}

fn message_header(
    name: *const u8,
    name_len: u32,
    iov: &[libc::iovec],
    control: &[u8],
) -> libc::mmsghdr {
    // SAFETY: all zero is a valid value of this plain structure.
    let mut message: libc::mmsghdr = unsafe { std::mem::zeroed() };
    let header = &mut message.msg_hdr;
    header.msg_name = name.cast_mut().cast();
    header.msg_namelen = name_len;
    header.msg_iov = iov.as_ptr().cast_mut();
    header.msg_iovlen = iov.len();
    header.msg_control = control.as_ptr().cast_mut().cast();
    header.msg_controllen = control.len();
    message
}

/// Which of the calls that take several datagrams the kernel, or a sandbox, has refused.
#[derive(Debug, Default)]
pub struct Batching {
    refused: bool,
}

impl Batching {
    /// Makes the call `several` for all messages, or else `one` for the first.
    ///
    /// # Safety
    /// The messages must point to buffers that suit the calls.
    unsafe fn call(
        &mut self,
        [several, one]: [libc::c_long; 2],
        socket: BorrowedFd,
        messages: &mut [libc::mmsghdr],
    ) -> nix::Result<usize> {
        let fd = socket.as_raw_fd();
        let first = messages.as_mut_ptr();
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        if messages.len() > 1 && !self.refused {
            // SAFETY: the caller promises that the messages point to suitable buffers.
            match Errno::result(unsafe {
                libc::syscall(several, fd, first, messages.len(), flags, 0usize)
            }) {
                Err(Errno::ENOSYS) => self.refused = true,
                count => return count.map(|count| count as usize),
            }
        }
        // SAFETY: the caller promises that the first message points to suitable buffers. A message
        // starts with its `msghdr`.
        messages[0].msg_len =
            Errno::result(unsafe { libc::syscall(one, fd, first, flags) })? as u32;
        Ok(1)
    }

    /// Sends from the front of `datagrams`, of which there is at least one. Returns how many went.
    pub fn send<'a>(
        &mut self,
        socket: BorrowedFd,
        datagrams: impl Iterator<Item = Outgoing<'a>>,
    ) -> nix::Result<usize> {
        let prepare = |datagram: Outgoing| {
            let iov = libc::iovec {
                iov_base: datagram.bytes.as_ptr().cast_mut().cast(),
                iov_len: datagram.bytes.len(),
            };
            (datagram.address(), iov, datagram.control())
        };
        let mut parts = SmallVec::<[_; BATCH]>::new();
        parts.extend(datagrams.take(BATCH).map(prepare));
        let mut messages = SmallVec::<[_; BATCH]>::new();
        messages.extend(parts.iter().map(|(to, iov, control)| {
            message_header(
                to.as_ptr().cast(),
                to.len(),
                std::slice::from_ref(iov),
                &control.0.0[..control.1],
            )
        }));
        // SAFETY: all that the messages point to outlives the call, and is only read.
        unsafe { self.call([libc::SYS_sendmmsg, libc::SYS_sendmsg], socket, &mut messages) }
    }
}

/// A datagram that has arrived, or a run of them, all of size `segment` but the last.
pub struct Incoming<'a> {
    pub bytes: &'a [u8],
    pub segment: usize,
    pub path: Path,
    pub source_port: u16,
}

struct InboxSlot {
    meta: RecvMeta,
    /// The first takes the metadata of a relayed datagram, and the second the datagram.
    iov: [libc::iovec; 2],
}

/// Room for one batch. Pages that no datagram reaches cost no memory.
pub struct Inbox {
    bytes: Vec<u8>,
    places: Vec<InboxSlot>,
    messages: Vec<libc::mmsghdr>,
    count: usize,
    /// Whether `messages` are set up for the daemon's relay.
    is_relayed: bool,
    batching: Batching,
}

// SAFETY: its pointers lead only into its own heap blocks.
unsafe impl Send for Inbox {}

impl Inbox {
    pub fn new() -> nix::Result<Self> {
        let mut bytes = uhca_sys::heap::zeroed(BATCH * MAX_DATAGRAM).map_err(|_| Errno::ENOMEM)?;
        let place = |buffer: &mut [u8]| {
            let iov = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
            InboxSlot { meta: RecvMeta::new_zeroed(), iov: [iov; 2] }
        };
        let mut places: Vec<_> = bytes.chunks_mut(MAX_DATAGRAM).map(place).collect();
        for InboxSlot { meta, iov } in &mut places {
            iov[0].iov_base = std::ptr::from_mut(meta).cast();
            iov[0].iov_len = size_of::<RecvMeta>();
        }
        Ok(Self {
            bytes,
            places,
            messages: Vec::new(),
            count: BATCH,
            is_relayed: false,
            batching: Batching::default(),
        })
    }

    /// Replaces the batch with what waits at `socket`, and says whether there was anything.
    pub fn receive(&mut self, socket: BorrowedFd, is_relayed: bool) -> bool {
        let fresh = |InboxSlot { meta, iov }: &InboxSlot| match is_relayed {
            true => message_header(std::ptr::null(), 0, iov, &[]),
            false => message_header(meta.name.as_ptr(), 28, &iov[1..], &meta.control),
        };
        if std::mem::replace(&mut self.is_relayed, is_relayed) != is_relayed {
            self.count = BATCH;
        }
        // The kernel has overwritten the lengths of those that it filled.
        self.messages.splice(
            ..self.count.min(self.messages.len()),
            self.places[..self.count].iter().map(fresh),
        );
        // SAFETY: each message points to its own place and its own part of `bytes`, and nothing
        // borrows those now.
        let count = unsafe {
            self.batching.call([libc::SYS_recvmmsg, libc::SYS_recvmsg], socket, &mut self.messages)
        };
        self.count = count.unwrap_or(0);
        self.count > 0
    }

    /// Whether the batch ends with the end of a relay.
    pub fn has_hung_up(&self) -> bool {
        self.is_relayed && self.messages[..self.count].last().is_some_and(|it| it.msg_len == 0)
    }

    pub fn datagrams(&self) -> impl Iterator<Item = Incoming<'_>> {
        let all = self.messages.iter().zip(&self.places).zip(self.bytes.chunks(MAX_DATAGRAM));
        all.take(self.count).filter_map(|((message, InboxSlot { meta, .. }), buffer)| {
            let RecvMeta { name, control, control_len } = meta;
            let len = message.msg_len as usize;
            let (len, control_len) = match self.is_relayed {
                true => (len.checked_sub(size_of::<RecvMeta>())?, *control_len as usize),
                false => (len, message.msg_hdr.msg_controllen),
            };
            let bytes = &buffer[..len];
            let v4 =
                |data: &[u8]| data.first_chunk().map(|ip| IpAddr::from(Ipv4Addr::from(*ip)).into());
            let v6 =
                |data: &[u8]| data.first_chunk().map(|ip| IpAddr::from(Ipv6Addr::from(*ip)).into());
            let is_ipv4 = u16::from_ne_bytes([name[0], name[1]]) == libc::AF_INET as u16;
            let sgid = if is_ipv4 { v4(&name[4..]) } else { v6(&name[8..]) }.unwrap_or_default();
            let source_port = u16::from_be_bytes([name[2], name[3]]);
            let mut incoming = Incoming {
                bytes,
                segment: bytes.len(),
                path: Path { sgid, ..Path::default() },
                source_port,
            };
            for (level, kind, data) in control_messages(control.get(..control_len)?) {
                let path = &mut incoming.path;
                let word = data.first_chunk().copied().unwrap_or_default();
                let int = u32::from_ne_bytes(word);
                match (level, kind) {
                    (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                        path.dgid = data.get(8..).and_then(v4).unwrap_or_default()
                    }
                    (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                        path.dgid = v6(data).unwrap_or_default()
                    }
                    (libc::IPPROTO_IP, libc::IP_TOS) => {
                        path.traffic_class = data.first().copied().unwrap_or(0)
                    }
                    (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => path.traffic_class = int as u8,
                    (libc::IPPROTO_IP, libc::IP_TTL)
                    | (libc::IPPROTO_IPV6, libc::IPV6_HOPLIMIT) => path.hop_limit = int as u8,
                    (libc::IPPROTO_IPV6, libc::IPV6_FLOWINFO) => {
                        path.flow_label = u32::from_be_bytes(word) & 0xf_ffff
                    }
                    (libc::SOL_UDP, libc::UDP_GRO) => incoming.segment = int as usize,
                    _ => {}
                }
            }
            Some(incoming)
        })
    }
}
