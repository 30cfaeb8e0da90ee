//! The control protocol.
//!
//! A connection is a `SOCK_SEQPACKET` socket. Each side first sends the version stamp; after that
//! a datagram is one message in Borsh encoding, with its file descriptors attached. The client
//! sends a [`Request`] and gets exactly one [`Reply`]. What the daemon has to say unasked goes as a
//! [`Notice`] over a second socket. When a connection closes, all that was made on it is released.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::admin::{AdminReply, AdminRequest, EventReport, FaultReport, Registration};
use crate::cm::{CmEvent, CmReply, CmRequest, Description, FoundPath, InterfaceSpec};
use crate::driver::{DriverInfo, DriverRequest};
use crate::fabric::{MadTrace, NodeLabel};
use crate::object_fault::{ObjectFault, Selector};
use crate::restart::{Incarnation, ReportedState, RestartRequest};
use crate::umad::{UmadReply, UmadRequest};
use crate::xrc::XrcRequest;
use uhca_pages::device::{DeviceId, DeviceInfo, DevicePort};
use uhca_pages::directory::{Block, EndpointId};
use uhca_pages::flows::RouteLoss;

/// The largest encoded message.
pub const MAX_MESSAGE: usize = 64 * 1024;
/// The most file descriptors that one message carries.
pub const MAX_FDS: usize = 4;

/// Names an open context. The provider chooses it; it is unique on its connection.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
pub struct ContextId(pub u64);

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Request {
    /// Gives [`Reply::Devices`].
    ListDevices,
    /// Carries the socket for the context's events. Gives [`Reply::Done`] with
    /// the device's page. Every change that the page does not yet show arrives as an event.
    OpenContext {
        context: ContextId,
        device: DeviceId,
    },
    /// Gives [`Reply::Done`], after which the daemon no longer holds the socket.
    CloseContext {
        context: ContextId,
    },
    /// Carries the socket for [`Notice`]s, which has no version stamp of its own. A provider adds
    /// its doorbell for peers of its own user, and the one for all others. Gives [`Reply::Done`]
    /// with the directory. It comes before the requests below.
    Attach,
    /// Carries the endpoint's counter page. Gives [`Reply::Done`].
    AddEndpoint {
        endpoint: EndpointId,
    },
    /// Gives [`Reply::Done`] with the page of the port clocks of the endpoint's user.
    SharePortClocks {
        endpoint: EndpointId,
    },
    /// Gives [`Reply::Block`], already entered in the directory.
    AllocateBlock {
        endpoint: EndpointId,
    },
    /// Carries a link's shared memory. Gives [`Reply::Peer`] with the peer's doorbell once the
    /// [`Notice::Link`] is in the peer's socket, or EAGAIN if that is full.
    Link {
        from: EndpointId,
        to: EndpointId,
    },
    /// Enters an endpoint into a multicast group on one port, or takes it out. Gives [`Reply::Done`].
    SetMembership {
        endpoint: EndpointId,
        port: DevicePort,
        group: [u8; 16],
        member: bool,
    },
    /// Gives [`Reply::Members`]: those that get a copy through shared memory. The list holds until
    /// the directory's generation changes.
    ListMembers {
        group: [u8; 16],
        sender: GroupSender,
    },
    /// Gives [`Reply::Neighbour`] without waiting for it. `solicit` has the kernel start to look for it.
    FindNeighbour {
        ifindex: u32,
        sgid: [u8; 16],
        dgid: [u8; 16],
        solicit: bool,
    },
    /// Gives [`Reply::Done`] with a UDP socket that gets the endpoint's RoCE packets, or
    /// [`Reply::Relayed`] with a socket on which the daemon passes them on.
    Listen {
        endpoint: EndpointId,
        what: Listen,
    },
    /// Says that the connection reaches local peers by RoCE too. Gives [`Reply::Done`].
    ForceWire,
    /// Gives [`Reply::Cm`]. Events come as [`Notice::Cm`].
    Cm(CmRequest),
    Restart(RestartRequest),
    Admin(AdminRequest),
    /// Carries a socket, which the daemon hands on in a [`Notice::Inventory`]. Gives
    /// [`Reply::Done`].
    AskForInventory {
        connection: u64,
    },
    /// The process has met a failure that this script had set. Gives [`Reply::Done`].
    MetFault {
        script: u64,
    },
    /// As [`Self::OpenContext`], for the kernel's device of this name. Gives [`Reply::Adopted`]
    /// with the page, or ENODEV if the device is not adopted. The context is alone on its
    /// connection, which the daemon closes when the device is released.
    OpenAdopted {
        name: String,
        /// What a context of an earlier daemon has been told of each port.
        reported: Vec<ReportedState>,
    },
    /// Gives [`Reply::Done`] once the pages and sockets of the connection's contexts show every link
    /// change that was made before the request.
    Refresh,
    /// Carries a [`Topology`](crate::fabric::Topology) in a sealed memfd. Gives [`Reply::Done`], or
    /// EEXIST if a fabric is loaded.
    LoadFabric,
    /// Gives [`Reply::Done`] with a [`FabricReport`](crate::fabric::FabricReport) in a sealed memfd,
    /// or ENOENT if no fabric is loaded.
    DescribeFabric,
    /// Puts the connection on HCAs of the fabric, which are devices while it lasts. Its requests may
    /// then name them as its program does. Gives [`Reply::Placed`]. For the names of drivers'
    /// InfiniBand devices it gives those devices, and changes nothing.
    Place(crate::fabric::Placement),
    /// Gives [`Reply::Umad`]. The files do not end with the connection, but with their sockets.
    Umad(UmadRequest),
    /// Gives the connection's HCA, or a driver's, the addresses of an interface, while the connection lasts. Carries
    /// two rtnetlink sockets of the interface's namespace: one that hears of changes, and one for
    /// questions. Gives [`Reply::Done`], or EADDRINUSE if another connection has one on that port
    /// and in that partition.
    AddInterface(InterfaceSpec),
    /// Answers a [`Notice::FindPath`]. Gives [`Reply::Done`].
    FoundPath(FoundPath),
    Driver(DriverRequest),
    /// Carries a socket, which the daemon hands on to that connection in a [`Notice::Inject`].
    /// Gives [`Reply::Done`].
    InjectInProcess {
        connection: u64,
        selector: Selector,
        fault: ObjectFault,
        while_connected: bool,
    },
    Xrc(XrcRequest),
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Reply {
    Done,
    /// Any request may get this. `reason` is one line that names the cause and the remedy.
    Refused {
        errno: i32,
        reason: String,
    },
    Devices(Vec<DeviceInfo>),
    Block(Block),
    Peer(Peer),
    Members(Vec<Recipient>),
    /// The route's hop limit, or `None` as long as its first hop has not answered.
    Neighbour(Option<u8>),
    Cm(CmReply),
    Incarnation(Incarnation),
    Admin(AdminReply),
    Adopted {
        /// How many ports the page has.
        ports: u8,
        /// The numbers of the ports whose events the daemon supplies.
        followed: Vec<u8>,
    },
    Placed(crate::fabric::Placed),
    Relayed,
    Umad(UmadReply),
    Driver(DriverInfo),
    Ticket(Box<[u8; 256]>),
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Notice {
    /// Carries the memory of a [`Request::Link`], and the doorbell of its maker.
    Link {
        from: Peer,
        to: EndpointId,
    },
    /// A device on which the connection has a context or a queue was deleted.
    DeviceRemoved,
    /// A netdev has come or gone, or the wire is now forced: other sockets may be needed.
    ListenAgain,
    /// The connection has gone over to a new daemon.
    Restarted,
    /// An rdma_cm event and its serial number. After a restart one may come again, and is then to
    /// be dropped. The description is that of its id when it was sent.
    Cm(u64, CmEvent, Option<Box<Description>>),
    /// The new daemon has not got the connection's ids. Serial numbers start again.
    CmLost,
    /// From the provider to itself: the daemon has gone, and no other will take over.
    NoDaemon,
    /// A port or device event, for a connection that has asked to monitor them.
    Event(EventReport),
    Fault(FaultReport),
    Registration(DeviceInfo, Registration),
    /// The connection has an interface over a driver's port, and is to look for this address behind
    /// it. The question is repeated until a [`Request::FoundPath`] answers it, or its time is up.
    FindPath(std::net::IpAddr),
    /// Carries a socket on which to send an [`Inventory`](crate::inventory::Inventory).
    Inventory,
    /// Carries a socket, on which to send the version stamp, then
    /// [`Affected`](crate::object_fault::Affected), and the stamp again once the fault is in force.
    Inject {
        selector: Selector,
        fault: ObjectFault,
        script: Option<u64>,
    },
    /// The faults of this script are to end.
    ScriptEnded(u64),
    /// A management datagram, for a connection that has asked to monitor them.
    Mad {
        /// The time since the Unix epoch.
        nanos: u64,
        /// Datagrams before this one that the monitor was too slow for.
        missed: u64,
        trace: Box<MadTrace>,
        /// The nodes of the trace's two ports.
        nodes: [NodeLabel; 2],
    },
}

/// The port that a multicast packet leaves by, and what InfiniBand switches see of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, BorshSerialize, BorshDeserialize)]
pub struct GroupSender {
    pub port: DevicePort,
    pub mlid: u16,
    pub pkey: u16,
}

/// Who gets a copy of a multicast packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Member {
    pub endpoint: EndpointId,
    /// The port at which the copy arrives.
    pub port: DevicePort,
}

/// The other end of a link, as the daemon knows it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Peer {
    pub endpoint: EndpointId,
    pub user: u32,
    /// Whether both ends run as one user.
    pub same_user: bool,
}

/// The packets that one UDP socket gets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, BorshSerialize, BorshDeserialize)]
pub struct Listen {
    pub device: DeviceId,
    pub port: u8,
    pub ipv6: bool,
    /// The socket gets this multicast group's packets, or with `None` the packets to the endpoint's
    /// QP numbers.
    pub group: Option<[u8; 16]>,
}

/// A member that a sender's packets reach, and what the subnet's cables lose on the way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Recipient {
    pub member: Member,
    pub loss: RouteLoss,
}
