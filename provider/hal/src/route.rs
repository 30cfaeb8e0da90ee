//! Where a queue pair's packets go, and whether an InfiniBand subnet takes them there.

use uhca_pages::device::{DEFAULT_PKEY, FULL_MEMBER};
use uhca_pages::flows::{FlowSlot, RouteLoss, Totals};
use uhca_wire::{Header, Lrh, Mtu, Path, QpType, Qpn, native, padding};

use crate::Port;

/// The gap, preamble, Ethernet header, UDP header, BTH, ICRC and FCS of a RoCE v2 packet.
const ROCE_OVERHEAD: usize = 12 + 8 + 14 + 8 + 12 + 4 + 4;
const VCRC_LEN: usize = 2;

#[derive(Debug, Clone)]
pub struct Route {
    pub port: Port,
    pub path: Path,
    pub source: Qpn,
    pub qp_type: QpType,
    /// An XRC send QP's requests go to whoever has this SRQ. It stands for all of its block.
    pub srqn: Option<Qpn>,
    pub mtu: Mtu,
    pub port_cache: PortCache,
    /// Where the packets that go, and those that come, are counted, once there have been any.
    pub flows: [Option<FlowSlot>; 2],
    /// The queue's own notes on the route. They start at zero, and return to zero whenever the
    /// destination changes.
    pub memo: [u64; 2],
    pub flight: Flight,
}

/// Where a connection's requests lie in a medium that numbers all that it carries.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Flight {
    /// The last number before the connection began, once that is known.
    pub before: Option<u64>,
    /// The number of its last request. With `None` that may be anything sent so far.
    pub last: Option<u64>,
}

/// A queue pair's copy of its port's LID and P_Key. On Ethernet it stays the default.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PortCache {
    /// The generation of the port's state when the other fields were copied from it.
    generation: u64,
    pub lid: u16,
    /// The bits of a LID that the LMC leaves to the queue pair.
    pub path_mask: u8,
    pub pkey_index: u8,
    pub pkey: u16,
}

impl Default for PortCache {
    fn default() -> Self {
        Self { generation: 0, lid: 0, path_mask: 0, pkey_index: 0, pkey: DEFAULT_PKEY }
    }
}

impl PortCache {
    /// `pkey_index` lies within the port's table.
    pub fn on(port: &Port, pkey_index: u8) -> Self {
        if !port.is_infiniband() {
            return Self::default();
        }
        // The generation is read first, so that a change in between is noticed later.
        let generation = port.generation();
        let subnet = port.page().subnet(port.number());
        let path_mask = (1 << (subnet.lmc & 7)) - 1;
        let pkey = subnet.pkeys[usize::from(pkey_index)];
        Self { generation, lid: subnet.lid, path_mask, pkey_index, pkey }
    }

    #[inline]
    pub fn has_lid(&self, lid: u16) -> bool {
        self.lid != 0 && (lid ^ self.lid) & !u16::from(self.path_mask) == 0
    }

    /// Whether `pkey` is of the same partition, and one of the two a full member.
    #[inline(always)]
    pub fn admits(&self, pkey: u16) -> bool {
        (pkey ^ self.pkey) & !FULL_MEMBER == 0 && pkey | self.pkey > FULL_MEMBER
    }
}

impl Route {
    /// A route that leads nowhere yet.
    pub fn new(port: Port, source: Qpn) -> Self {
        let port_cache = PortCache::on(&port, 0);
        Self {
            port,
            path: Path::default(),
            source,
            qp_type: QpType::Rc,
            srqn: None,
            mtu: Mtu::MAX,
            port_cache,
            flows: [None; 2],
            memo: [0; 2],
            flight: Flight::default(),
        }
    }

    /// Drops the queue's notes, since the destination has changed.
    #[inline]
    pub fn forget(&mut self) {
        self.memo = [0; 2];
        self.flight = Flight::default();
    }

    /// Reads the port's LID and the P_Key at `pkey_index` anew, and follows `path` from there.
    pub fn seat(&mut self, path: Path, pkey_index: u8) {
        self.port_cache = PortCache::on(&self.port, pkey_index);
        self.follow(path);
    }

    /// Takes a path whose SLID holds only the source path bits.
    #[inline]
    pub fn follow(&mut self, path: Path) {
        let mask = u16::from(self.port_cache.path_mask);
        let complete =
            |lrh: Lrh| Lrh { slid: self.port_cache.lid & !mask | lrh.slid & mask, ..lrh };
        self.path = Path { lrh: path.lrh.map(complete), ..path };
        self.flows = [None; 2];
    }

    /// Whether a manager has changed the port since the [`PortCache`] was filled.
    #[inline(always)]
    pub fn is_stale(&self) -> bool {
        self.port.is_infiniband() && self.port.generation() != self.port_cache.generation
    }

    /// Whether the subnet's tables, cables and partitions take a packet to the unicast DLID.
    #[inline(always)]
    pub fn reaches(&self) -> bool {
        let reach = |lrh: Lrh| self.port.page().reach(self.port.number(), lrh.dlid);
        self.path.lrh.is_some_and(|lrh| reach(lrh) >> self.port_cache.pkey_index & 1 != 0)
    }

    /// Whether the port's or the QP's packet faults, a lossy cable or a moved GID bear on this route.
    #[inline(always)]
    pub fn has_faults(&self) -> bool {
        self.port.has_faults() && self.meets_faults()
    }

    #[cold]
    fn meets_faults(&self) -> bool {
        self.port.page().has_packet_faults(self.port.number())
            || self.port.qp_faults().is_some()
            || self.cable_loss().chance != 0
            || self.port.page().has_moved_gids(self.port.number())
    }

    /// Whether the faults leave alone all packets that the port's rate lets pass.
    #[cold]
    pub fn is_only_slowed(&self) -> bool {
        let (_, faults) = self.port.page().faults(self.port.number());
        faults.is_rate_only()
            && self.port.qp_faults().is_none()
            && self.cable_loss().chance == 0
            && !self.has_lost_gid()
    }

    /// An adapter knows a source GID only by its index, and the kernel empties that slot even while
    /// QPs and address handles refer to it.
    pub fn has_lost_gid(&self) -> bool {
        let page = self.port.page();
        let number = self.port.number();
        page.has_moved_gids(number) && page.gid(number, self.path.sgid_index) != self.path.sgid.0
    }

    /// What the subnet's cables lose on the way to the DLID.
    pub fn cable_loss(&self) -> RouteLoss {
        let loss = |lrh: Lrh| self.port.page().route_loss(self.port.number(), lrh.dlid);
        self.path.lrh.map(loss).unwrap_or_default()
    }

    /// The greater of the chances that the port's faults and the cables lose a packet.
    pub fn injected_loss(&self) -> u32 {
        self.port.injected_loss().max(self.cable_loss().chance)
    }

    /// The bytes that a burst with `len` bytes of payload takes on its link.
    pub fn bytes_on_link(&self, header: &Header, len: usize) -> usize {
        let overhead = match self.path.lrh {
            Some(lrh) => lrh.overhead() + VCRC_LEN,
            None if self.path.sgid.ip().is_ipv6() => ROCE_OVERHEAD + 40,
            None => ROCE_OVERHEAD + 20,
        };
        self.mtu.packets(len) as usize * (overhead + native::xrceth_len(header))
            + native::extension_len(header)
            + len
            + padding(len)
    }

    /// Notes a burst with `len` bytes of payload for the counters of the subnet's ports. One that
    /// is `inbound` comes the other way, from a peer that takes no part in it.
    #[inline(always)]
    pub fn count_flow(&mut self, header: &Header, len: usize, inbound: bool) {
        if let Some((place, totals)) = self.flow_of(header, len, inbound) {
            self.port.flows().add(place, totals);
        }
    }

    /// Notes that a cable loses a packet, for the error counter of the port at its far end.
    pub fn count_cable_loss(&mut self, header: &Header, len: usize) {
        if let Some((place, totals)) = self.flow_of(header, len, false) {
            self.port.flows().add_lost(place, totals);
        }
    }

    #[inline(always)]
    fn flow_of(
        &mut self,
        header: &Header,
        len: usize,
        inbound: bool,
    ) -> Option<(FlowSlot, Totals)> {
        let lrh = self.path.lrh.as_ref()?;
        let packets = self.mtu.packets(len) as usize;
        let overhead = lrh.overhead() + native::xrceth_len(header);
        let bytes = packets * overhead + native::extension_len(header) + len + padding(len);
        let totals = Totals { packets: packets as u64, bytes: bytes as u64 };
        let flow = &mut self.flows[usize::from(inbound)];
        if flow.is_none() {
            *flow = self.port.enter_flow(lrh.dlid, self.port_cache.pkey, inbound);
        }
        Some(((*flow)?, totals))
    }
}
