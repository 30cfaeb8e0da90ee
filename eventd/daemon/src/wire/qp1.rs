//! The packets that are no process's: management datagrams for QP1, and packets for no QP.

use std::io::{IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsRawFd, RawFd};

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg,
};
use nix::time::{ClockId, clock_gettime};
use uhca_pages::counters::Counter;
use uhca_pages::device::DEFAULT_PKEY;
use uhca_wire::cm::{Mad, QP1, QP1_QKEY};
use uhca_wire::roce::{Envelope, MAX_OVERHEAD, RxError, Verifier};
use uhca_wire::{Deth, Header, Mtu, Operation, Path, Psn, QpType};

use super::group::GroupKey;
use super::service::{Output, Wire};

/// Packets that are read before others get a turn.
const TURN: usize = 64;

/// Returns the next datagram's length, path and source port.
fn receive(socket: RawFd, buffer: &mut [u8]) -> Option<(usize, Path, u16)> {
    let mut iov = [IoSliceMut::new(buffer)];
    let mut control = nix::cmsg_space!(libc::in6_pktinfo);
    let got =
        recvmsg::<SockaddrStorage>(socket, &mut iov, Some(&mut control), MsgFlags::MSG_DONTWAIT)
            .ok()?;
    let from = got.address?;
    let v4 = from.as_sockaddr_in().map(|it| (IpAddr::from(it.ip()), it.port()));
    let (source, port) =
        v4.or_else(|| from.as_sockaddr_in6().map(|it| (it.ip().into(), it.port())))?;
    let destination = got.cmsgs().ok()?.find_map(|message| match message {
        ControlMessageOwned::Ipv4PacketInfo(info) => {
            Some(IpAddr::from(Ipv4Addr::from(info.ipi_addr.s_addr.to_ne_bytes())))
        }
        ControlMessageOwned::Ipv6PacketInfo(info) => Some(info.ipi6_addr.s6_addr.into()),
        _ => None,
    })?;
    Some((
        got.bytes,
        Path { sgid: source.into(), dgid: destination.into(), ..Path::default() },
        port,
    ))
}

/// Returns the management datagram in a packet, or the counter for dropping it.
fn parse_mad(verifier: &mut Verifier, envelope: &Envelope, packet: &[u8]) -> Result<Mad, Counter> {
    let (header, payload) = verifier.open(envelope, packet).map_err(|damage| match damage {
        RxError::Cnp => Counter::CnpsIgnored,
        RxError::Icrc => Counter::DroppedBadIcrc,
        RxError::Malformed(_) => Counter::DroppedMalformed,
    })?;
    match header.operation {
        Operation::Datagram { deth, .. } if header.destination == QP1 => match deth.qkey {
            _ if header.pkey & 0x7fff != DEFAULT_PKEY & 0x7fff => Err(Counter::DroppedBadPkey),
            QP1_QKEY => Mad::parse(payload).ok_or(Counter::DroppedMalformed),
            _ => Err(Counter::DroppedBadQkey),
        },
        _ => Err(Counter::DroppedUnknownQp),
    }
}

impl Wire {
    /// Reads the packets that the kernel has steered to no endpoint.
    pub fn receive(&mut self, key: GroupKey) {
        let Some(sockets) = self.groups.get(&key) else { return };
        let (device, port) = sockets.port;
        let mut buffer = [0; Mtu::MAX.bytes() + MAX_OVERHEAD];
        let destination_port = self.udp_port;
        self.verifier.now =
            clock_gettime(ClockId::CLOCK_MONOTONIC).map(Into::into).unwrap_or_default();
        for _ in 0..TURN {
            let Some((len, path, source_port)) =
                receive(sockets.qp1_socket.as_raw_fd(), &mut buffer)
            else {
                return;
            };
            match parse_mad(
                &mut self.verifier,
                &Envelope { path: &path, source_port, destination_port, identification: 0 },
                &buffer[..len],
            ) {
                Ok(mad) => self.outputs.push(Output::Mad(path, Box::new(mad))),
                Err(counter) => self.outputs.push(Output::Dropped { device, port, counter }),
            }
        }
        let _ = sockets.qp1_socket.rearm();
    }

    /// What cannot be sent is lost, and the protocol tries again.
    pub fn send_mad(&mut self, ifindex: u32, path: &Path, mad: &Mad) {
        self.psn = self.psn + 1;
        self.send_packet(ifindex, path, &header(self.psn), &mad.emit());
    }

    pub fn send_packet(&self, ifindex: u32, path: &Path, header: &Header, payload: &[u8]) {
        let key = GroupKey { ifindex, ipv6: path.dgid.ip().is_ipv6() };
        let Some(sockets) = self.groups.get(&key) else { return };
        let port = self.udp_port;
        let packet =
            Envelope { path, source_port: port, destination_port: port, identification: 0 }
                .packet(header, payload);
        let send = |control: [ControlMessage; 2], to: SocketAddr| {
            let iov = [IoSlice::new(&packet)];
            let to = SockaddrStorage::from(to);
            sendmsg(
                sockets.qp1_socket.as_raw_fd(),
                &iov,
                &control,
                MsgFlags::MSG_DONTWAIT,
                Some(&to),
            )
        };
        let (v4, v6);
        let tos = path.class_on_ip();
        let class = path.class_on_ip().into();
        let sent = match (path.sgid.ip(), path.dgid.ip()) {
            (IpAddr::V4(source), destination) => {
                let address = |ip: Ipv4Addr| libc::in_addr { s_addr: ip.to_bits().to_be() };
                v4 = libc::in_pktinfo {
                    ipi_ifindex: ifindex as i32,
                    ipi_spec_dst: address(source),
                    ipi_addr: address(Ipv4Addr::UNSPECIFIED),
                };
                send(
                    [ControlMessage::Ipv4PacketInfo(&v4), ControlMessage::Ipv4Tos(&tos)],
                    (destination, port).into(),
                )
            }
            (IpAddr::V6(source), _) => {
                v6 = libc::in6_pktinfo {
                    ipi6_addr: libc::in6_addr { s6_addr: source.octets() },
                    ipi6_ifindex: ifindex,
                };
                send(
                    [ControlMessage::Ipv6PacketInfo(&v6), ControlMessage::Ipv6TClass(&class)],
                    SocketAddrV6::new(path.dgid.0.into(), port, 0, ifindex).into(),
                )
            }
        };
        if let Err(errno) = sent {
            tracing::debug!("cannot send a packet to {:?}: {errno}", path.dgid);
        }
    }
}

fn header(psn: Psn) -> Header {
    Header {
        qp_type: QpType::Ud,
        operation: Operation::Datagram {
            deth: Deth { qkey: QP1_QKEY, source: QP1 },
            immediate: None,
        },
        destination: QP1,
        psn,
        pkey: DEFAULT_PKEY,
        solicited: false,
        ack_request: false,
        migrated: false,
        srqn: uhca_wire::Qpn::new(0),
    }
}
