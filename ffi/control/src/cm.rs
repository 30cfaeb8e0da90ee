//! What the provider's stand-in for /dev/infiniband/rdma_cm asks of the daemon's connection
//! manager, and what it is told.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use borsh::{BorshDeserialize, BorshSerialize};

use uhca_pages::device::{DEFAULT_PKEY, DeviceId};
use uhca_wire::Gid;
use uhca_wire::mad::sa::{PathRecord, ServiceRecord};

/// The Q_Key of every datagram QP that the connection manager serves.
pub const UDP_QKEY: u32 = 0x0123_4567;

/// An IP interface over a port of an HCA.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct InterfaceSpec {
    pub device: DeviceId,
    pub port: u8,
    pub pkey: u16,
    /// In the interface's own network namespace. `None` holds the place for one yet to be made.
    pub ifindex: Option<u32>,
}

/// The path record of the port that has an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct FoundPath {
    pub address: IpAddr,
    pub gid: [u8; 16],
    pub lid: u16,
    pub mtu: u8,
    pub rate: u8,
}

/// Names an `rdma_cm_id`.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
pub struct Handle(pub u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Address {
    /// An `AF_IB` address has its GID here. Its wildcard and its loopback are those of IPv6.
    pub ip: IpAddr,
    pub port: u16,
    /// The netdev of a link-local address, or 0.
    pub scope: u32,
    /// Only an `AF_IB` address has this.
    pub ib: Option<IbAddress>,
}

/// What a `sockaddr_ib` has beside its GID.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct IbAddress {
    pub pkey: u16,
    pub flow_info: u32,
    pub service_id: u64,
    /// The bits of the service id that the program has chosen. Binding chooses the others.
    pub service_mask: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Ipv4,
    Ipv6,
    Ib,
}

impl Address {
    pub const ANY: Self = Self::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

    pub const fn new(ip: IpAddr, port: u16) -> Self {
        Self { ip, port, scope: 0, ib: None }
    }

    /// The port is the low 16 bits of the service id.
    pub fn of_gid(gid: Gid, ib: IbAddress) -> Self {
        let port = (ib.service_id & ib.service_mask) as u16;
        Self { ib: Some(ib), ..Self::new(Ipv6Addr::from(gid.0).into(), port) }
    }

    pub fn family(&self) -> Family {
        match self.ip {
            _ if self.ib.is_some() => Family::Ib,
            IpAddr::V4(_) => Family::Ipv4,
            IpAddr::V6(_) => Family::Ipv6,
        }
    }

    /// The wildcard of the same family, without a port.
    pub fn wildcard(&self) -> Self {
        match self.family() {
            Family::Ipv4 => Self::ANY,
            Family::Ipv6 => Self::new(Ipv6Addr::UNSPECIFIED.into(), 0),
            Family::Ib => Self::of_gid(Gid::default(), IbAddress::default()),
        }
    }

    /// An IP address names its service by the id's port space and the port.
    pub fn service_id(&self, port_space: u16) -> u64 {
        self.ib.map_or(u64::from(port_space) << 16 | u64::from(self.port), |ib| ib.service_id)
    }
}

/// Numbered as in `enum ibv_qp_type`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[borsh(use_discriminant = true)]
pub enum Transport {
    Rc = 2,
    Uc = 3,
    Ud = 4,
    XrcSend = 9,
    XrcRecv = 10,
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum CmRequest {
    /// Gives [`CmReply::Created`]. The id may use `devices`, and prefers the earlier. For `None`
    /// the daemon puts in all that are not of the fabric.
    Create { port_space: u16, transport: Transport, devices: Option<Vec<DeviceId>> },
    /// Gives [`CmReply::Done`], unless the action is a question.
    On(Handle, Action),
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Action {
    Destroy,
    /// For a new id, it also shows that its request has been read, which makes room in the backlog.
    Describe,
    Bind(Address),
    ResolveAddress {
        source: Option<Address>,
        destination: Address,
        timeout_millis: u32,
    },
    ResolveRoute {
        timeout_millis: u32,
    },
    /// Takes the place of [`Self::ResolveRoute`], with the program's own PathRecord.
    SetPath([u8; PathRecord::LEN]),
    /// Asks the subnet administrator for the ServiceRecords that have this id and this name.
    ResolveService {
        id: Option<u64>,
        name: Option<[u8; ServiceRecord::NAME_LEN]>,
    },
    /// Gives [`CmReply::Services`].
    ListServices,
    Listen {
        backlog: u32,
    },
    Connect(ConnParam),
    /// Without a [`ConnParam`], this is the connecting side's confirmation.
    Accept(Option<ConnParam>),
    Reject {
        reason: u16,
        private: Vec<u8>,
    },
    Disconnect,
    /// Data has arrived, so the connection is established although the RTU has not come.
    Establish,
    Set(Setting),
    /// Joins a group at the subnet administrator. The process numbers its memberships itself.
    Join {
        membership: u32,
        group: Address,
        is_send_only: bool,
    },
    Leave {
        membership: u32,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Setting {
    TrafficClass(u8),
    ReuseAddress(bool),
    OneFamily(bool),
    AckTimeout(u8),
}

/// `struct rdma_conn_param`. In an event it is from the view of the side that gets it.
#[derive(Debug, Clone, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct ConnParam {
    pub qpn: u32,
    pub private: Vec<u8>,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub flow_control: bool,
    pub srq: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum CmReply {
    Done,
    Created(Handle),
    Described(Box<Description>),
    Services(Vec<[u8; ServiceRecord::LEN]>),
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Description {
    pub port_space: u16,
    pub transport: Transport,
    pub source: Option<Address>,
    pub destination: Option<Address>,
    pub route: Option<Route>,
    /// The alternate path of the peer's REQ.
    pub alternate: Option<Route>,
    /// The partition that an `AF_IB` id has asked for, if its port is no member of that.
    pub missing_pkey: Option<u16>,
    /// Whether the route has been resolved, and not only the address.
    pub has_path: bool,
    /// Whether its connection has been rejected, or is ending.
    pub is_over: bool,
    /// These are known once the peer's REQ or REP has arrived.
    pub qp_params: Option<QpParams>,
}

/// The port that an id is bound to, and the path from there to its peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Route {
    pub device: DeviceId,
    pub guid: u64,
    pub port: u8,
    pub sgid_index: u8,
    pub sgid: [u8; 16],
    /// All zero until there is a peer.
    pub dgid: [u8; 16],
    /// As in `enum ibv_mtu`.
    pub mtu: u8,
    pub flow_label: u32,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub ack_timeout: u8,
    /// Only an InfiniBand route has this.
    pub subnet: Option<SubnetPath>,
}

impl Route {
    pub fn pkey(&self) -> u16 {
        self.subnet.map_or(DEFAULT_PKEY, |path| path.pkey)
    }

    /// As in `enum ibv_rate`. An Ethernet port reports 100 Gb/s.
    pub fn rate(&self) -> u8 {
        self.subnet.map_or(16, |path| path.rate)
    }

    pub fn record(&self, service_id: u64) -> PathRecord {
        PathRecord {
            service_id,
            dgid: Gid(self.dgid),
            sgid: Gid(self.sgid),
            dlid: self.subnet.map_or(0, |path| path.dlid),
            slid: self.subnet.map_or(0, |path| path.slid),
            flow_label: self.flow_label,
            hop_limit: self.hop_limit,
            traffic_class: self.traffic_class,
            pkey: self.pkey(),
            sl: self.subnet.map_or(0, |path| path.sl),
            mtu: self.mtu,
            rate: self.rate(),
            packet_life: self.ack_timeout.saturating_sub(1),
        }
    }
}

/// What a path record has beyond RoCE's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct SubnetPath {
    pub slid: u16,
    /// The bits by which `slid` differs from the port's base LID.
    pub path_bits: u8,
    /// 0 until there is a peer.
    pub dlid: u16,
    /// The P_Key as the port's own table has it, at `pkey_index`.
    pub pkey: u16,
    pub pkey_index: u16,
    pub sl: u8,
    pub rate: u8,
}

/// The attributes of this side's QP.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct QpParams {
    pub remote_qpn: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
}

/// Numbered as in `enum rdma_cm_event_type`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[borsh(use_discriminant = true)]
pub enum CmEventKind {
    AddressResolved = 0,
    AddressError = 1,
    RouteResolved = 2,
    RouteError = 3,
    ConnectRequest = 4,
    ConnectResponse = 5,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    DeviceRemoval = 11,
    MulticastJoin = 12,
    MulticastError = 13,
    AddressChange = 14,
    TimewaitExit = 15,
    AddrinfoResolved = 16,
    AddrinfoError = 17,
    /// A program has written the event itself.
    User = 18,
    /// librdmacm has written the event itself.
    Internal = 19,
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct CmEvent {
    /// For a connection request, the listener.
    pub handle: Handle,
    pub kind: CmEventKind,
    /// A negative error number, or the protocol's own reason.
    pub status: i32,
    pub param: ConnParam,
    /// For a connection request, the id made for it.
    pub new_handle: Option<Handle>,
    /// The route to a datagram service that has answered, and its Q_Key.
    pub service: Option<(Route, u32)>,
    /// The multicast membership that the event is about.
    pub membership: Option<u32>,
}

impl CmEvent {
    pub fn new(handle: Handle, kind: CmEventKind, status: i32) -> Self {
        Self {
            handle,
            kind,
            status,
            param: ConnParam::default(),
            new_handle: None,
            service: None,
            membership: None,
        }
    }
}
