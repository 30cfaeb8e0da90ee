//! Cutting bursts into packets, and sending those in as few calls as the kernel allows.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use smallvec::SmallVec;
use uhca_ipc::udp;
use uhca_pages::counters::Counter;
use uhca_pages::directory::Block;
use uhca_sys::cancel::uncancellable;
use uhca_wire::ip::ICRC_LEN;
use uhca_wire::roce::{Envelope, MAX_OVERHEAD};
use uhca_wire::{Header, MAX_HEADER, Path, padding};

use super::sys::{Batching, Outgoing};
use uhca_hal::memory::{self, Memory};
use uhca_hal::{Port, Route, TxError};

/// The kernel's limits for one segmented send.
pub const MAX_SEGMENTS: usize = 64;
const MAX_RUN: usize = 65_000;
/// Room for a burst behind a few that have not gone out yet.
const STAGE: usize = 160 * 1024;
/// Sockets for each family. A flow keeps to one, and so to one source port.
const FLOWS: usize = 32;
const SEND_BUFFER: i32 = 4 << 20;

/// A socket that only sends. It is never connected, because only then is IPv4's identification
/// field known: 0, and counting up through the segments of a run.
struct FlowSocket {
    socket: OwnedFd,
    port: u16,
}

impl FlowSocket {
    fn open(ipv6: bool, loops_multicast: bool) -> nix::Result<Self> {
        let socket = udp::socket(ipv6)?;
        let (level, discovery, looping) = match ipv6 {
            true => (libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_MULTICAST_LOOP),
            false => (libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_MULTICAST_LOOP),
        };
        udp::set(&socket, level, discovery, libc::IP_PMTUDISC_DO)?;
        udp::set(&socket, level, looping, loops_multicast.into())?;
        udp::set(&socket, libc::SOL_SOCKET, libc::SO_SNDBUF, SEND_BUFFER)?;
        udp::attach(&socket, libc::SO_ATTACH_FILTER, &[(libc::BPF_RET | libc::BPF_K, 0, 0, 0)])?;
        // RoCE's source ports are the upper quarter.
        let first = uhca_sys::random() as u16;
        for port in (0..1 << 14).map(|step| first.wrapping_add(step) | 0xc000) {
            match udp::bind(&socket, (udp::any(ipv6), port).into()) {
                Err(Errno::EADDRINUSE) => {}
                bound => return bound.map(|()| Self { socket, port }),
            }
        }
        Err(Errno::EADDRINUSE)
    }
}

/// Packets of one flow that go out as one segmented datagram.
struct Run {
    flow: usize,
    /// A run may reach the receiver whole, and is then steered by its first packet's QP.
    receiver: Block,
    path: Path,
    ifindex: u32,
    port: Port,
    bytes: Range<usize>,
    segment: usize,
    count: usize,
}

pub struct Sender {
    /// The destination port.
    pub udp_port: u16,
    flows: Vec<Option<FlowSocket>>,
    stage: Vec<u8>,
    runs: VecDeque<Run>,
    batching: Batching,
    segments_work: bool,
    loops_multicast: bool,
}

impl Sender {
    pub fn new(udp_port: u16, loops_multicast: bool, offloads: bool) -> Self {
        let flows = std::iter::repeat_with(|| None).take(2 * FLOWS).collect();
        Self {
            udp_port,
            flows,
            stage: Vec::new(),
            runs: VecDeque::new(),
            batching: Batching::default(),
            segments_work: offloads,
            loops_multicast,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// The receiver's kernel may join a flow's packets before it steers them by the first one's QP,
    /// so different receivers get different flows.
    fn flow(&mut self, route: &Route, header: &Header) -> nix::Result<usize> {
        let ipv6 = route.path.sgid.ip().is_ipv6();
        let spread =
            route.source.get() as usize + usize::from(Block::of(header.recipient().get()).0);
        let index = usize::from(ipv6) * FLOWS + spread % FLOWS;
        if self.flows[index].is_none() {
            if self.stage.is_empty() {
                self.stage = uhca_sys::heap::zeroed(STAGE).map_err(|_| Errno::ENOMEM)?;
            }
            let flow = uncancellable(|| FlowSocket::open(ipv6, self.loops_multicast))?;
            self.segments_work &=
                udp::set(&flow.socket, libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok();
            self.flows[index] = Some(flow);
        }
        Ok(index)
    }

    fn staged(&self) -> usize {
        self.runs.back().map_or(0, |run| run.bytes.end)
    }

    /// Takes a burst, to leave by the netdev `ifindex`, or by any if that is 0.
    pub fn push(
        &mut self,
        route: &Route,
        ifindex: u32,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        let flow = self.flow(route, header).map_err(|errno| {
            log::warn!("cannot open a UDP socket: {errno}");
            TxError::NoRoute
        })?;
        let len = memory::total(payload);
        let mtu = route.mtu.bytes();
        let packets = route.mtu.packets(len);
        if self.staged() + len + packets as usize * MAX_OVERHEAD > STAGE && self.flush().is_some() {
            return Err(TxError::Busy);
        }
        // The headers are written first, so that all the payload takes one copy, which may be a
        // system call.
        let mut at = self.staged();
        let mut layout = SmallVec::<[(usize, Range<usize>); MAX_SEGMENTS]>::new();
        for index in 0..packets {
            let part = (len - index as usize * mtu).min(mtu);
            let mut headers = [0; MAX_HEADER];
            let start = at + header.part(index, index + 1 == packets).emit(part, &mut headers);
            self.stage[at..start].copy_from_slice(&headers[..start - at]);
            self.stage[start + part..][..4].fill(0);
            layout.push((at, start..start + part));
            at = start + part + padding(part) + ICRC_LEN;
        }
        let stage = Memory::of_mut(&mut self.stage);
        let mut places = SmallVec::<[Memory; MAX_SEGMENTS]>::new();
        places.extend(layout.iter().filter_map(|(_, part)| stage.get(part.start, part.len())));
        memory::copy(&places, payload)?;
        memory::memcheck::mark_defined(&places);
        drop(places);
        let receiver = Block::of(header.recipient().get());
        for (start, part) in layout {
            let bytes = start..part.end + padding(part.len()) + ICRC_LEN;
            self.append((flow, receiver), &route.path, ifindex, &route.port, bytes);
        }
        Ok(())
    }

    /// Spoils the ICRC of the last staged packet. The payload stays sound, since a receiver that has
    /// to guess IPv4's identification field lets a few wrong ICRCs pass.
    pub fn corrupt_last(&mut self) {
        if let Some(run) = self.runs.back() {
            self.stage[run.bytes.end - 1] ^= 0xff;
        }
    }

    /// Seals the packet at `bytes`, and adds it to the last run or starts another.
    fn append(
        &mut self,
        (flow, receiver): (usize, Block),
        path: &Path,
        ifindex: u32,
        port: &Port,
        bytes: Range<usize>,
    ) {
        let continues = |run: &&mut Run| {
            (run.flow, run.receiver, &run.path, run.ifindex) == (flow, receiver, path, ifindex)
                && bytes.len() <= run.segment
                && run.bytes.len() == run.count * run.segment
                && run.count < MAX_SEGMENTS
                && run.bytes.len() + bytes.len() <= MAX_RUN
        };
        let identification =
            match self.runs.back_mut().filter(|_| self.segments_work).filter(continues) {
                Some(run) => {
                    run.bytes.end = bytes.end;
                    run.count += 1;
                    run.count as u16 - 1
                }
                None => {
                    let path = *path;
                    let port = port.clone();
                    let segment = bytes.len();
                    self.runs.push_back(Run {
                        flow,
                        receiver,
                        path,
                        ifindex,
                        port,
                        bytes: bytes.clone(),
                        segment,
                        count: 1,
                    });
                    0
                }
            };
        let source_port = self.flows[flow].as_ref().map_or(0, |flow| flow.port);
        Envelope { path, source_port, destination_port: self.udp_port, identification }
            .seal(&mut self.stage[bytes]);
    }

    /// Sends what is staged. If something is left, returns the socket that has no room for it.
    pub fn flush(&mut self) -> Option<&OwnedFd> {
        loop {
            let first = self.runs.front()?;
            let datagrams =
                self.runs.iter().take_while(|run| run.flow == first.flow).map(|run| Outgoing {
                    bytes: &self.stage[run.bytes.clone()],
                    segment: (run.count > 1).then_some(run.segment as u16),
                    path: &run.path,
                    port: self.udp_port,
                    ifindex: run.ifindex,
                });
            let flow = first.flow;
            match self.batching.send(self.flows[flow].as_ref()?.socket.as_fd(), datagrams) {
                Ok(count) => drop(self.runs.drain(..count)),
                Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN) => return self.flows[flow].as_ref().map(|flow| &flow.socket),
                // Older kernels cannot segment for a netdev that does not do checksums.
                Err(Errno::EIO) if first.count > 1 => self.stop_segmenting(),
                Err(errno) => {
                    let level =
                        if errno == Errno::EMSGSIZE { log::Level::Warn } else { log::Level::Debug };
                    log::log!(
                        level,
                        "cannot send {} bytes to {:?}: {errno}",
                        first.segment,
                        first.path.dgid
                    );
                    first.port.count(Counter::DroppedNoRoute, first.count as u64);
                    self.runs.pop_front();
                }
            }
        }
    }

    #[cold]
    fn stop_segmenting(&mut self) {
        self.segments_work = false;
        for run in std::mem::take(&mut self.runs) {
            for start in run.bytes.clone().step_by(run.segment) {
                let bytes = start..run.bytes.end.min(start + run.segment);
                self.append((run.flow, run.receiver), &run.path, run.ifindex, &run.port, bytes);
            }
        }
    }
}
