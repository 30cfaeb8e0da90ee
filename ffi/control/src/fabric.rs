//! An InfiniBand fabric as the `uhca` command and the daemon tell each other of it.

use borsh::{BorshDeserialize, BorshSerialize};
use serde::{Deserialize, Serialize};
use uhca_pages::device::DeviceInfo;

use crate::port_counters::{Counter, CounterFault};

/// A program runs on at most so many HCAs.
pub const MAX_PLACED: usize = 32;

/// Which HCAs a program runs on.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Placement {
    /// Each is named by description, id or GUID, and its device has the daemon's name for it.
    Nodes(Vec<String>),
    /// All whose description starts with this word. The next word names the device.
    Host(String),
}

/// The HCAs of a [`Placement`].
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Placed {
    /// They have the names, and are in the order, in which the program sees them.
    pub devices: Vec<DeviceInfo>,
    /// The tree that shows them, as a path below the stand-in for /sys.
    pub tree: String,
}

/// A node's place in [`Topology::nodes`].
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
pub struct NodeId(pub u32);

/// Ports count from 1. Port 0 is the one inside a switch.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
pub struct PortId {
    pub node: NodeId,
    pub number: u8,
}

/// Numbered as in NodeInfo.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[borsh(use_discriminant = true)]
pub enum NodeKind {
    Hca = 1,
    Switch = 2,
    /// It answers management datagrams, and forwards nothing.
    Router = 3,
}

/// A port that has an address: each of an HCA's, and port 0 of a switch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct EndPort {
    pub guid: u64,
    /// 0 for none.
    pub lid: u16,
    pub lmc: u8,
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct NodeSpec {
    pub kind: NodeKind,
    /// What the topology file calls it.
    pub id: String,
    /// NodeDescription holds the first 64 bytes.
    pub description: String,
    pub guid: u64,
    pub system_guid: u64,
    pub vendor_id: u32,
    pub device_id: u16,
    /// The number of ports, which does not count a switch's port 0.
    pub ports: u8,
    pub enhanced_port_0: bool,
    /// One for a switch, and else one for each port.
    pub end_ports: Vec<EndPort>,
}

/// Numbered as in PortInfo.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[borsh(use_discriminant = true)]
pub enum Width {
    X1 = 1,
    X2 = 16,
    X4 = 2,
    X8 = 4,
    X12 = 8,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub enum Speed {
    Sdr,
    Ddr,
    Qdr,
    Fdr10,
    Fdr,
    Edr,
    Hdr,
    Ndr,
    /// The ports of an XDR cable run at NDR.
    Xdr,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Cable {
    pub ends: [PortId; 2],
    pub width: Width,
    pub speed: Speed,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Topology {
    pub nodes: Vec<NodeSpec>,
    pub cables: Vec<Cable>,
}

/// What PortInfo says of a port, and whether its cable is out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct PortStatus {
    pub state: u8,
    pub phys_state: u8,
    pub sm_lid: u16,
    /// A subnet manager has the port's issm file open.
    pub is_sm: bool,
    pub pulled: bool,
}

/// A fabric as it is now.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct FabricReport {
    /// This has the present LIDs, and includes the cables that are pulled.
    pub topology: Topology,
    /// The status is indexed by node and then by port number. Entry 0 means something only in a
    /// switch.
    pub ports: Vec<Vec<PortStatus>>,
}

/// What is lost of the packets that come to a port. The chances are in parts of a million.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    BorshSerialize,
    BorshDeserialize,
    Serialize,
    Deserialize,
)]
pub struct PortLoss {
    pub data: u32,
    pub mads: u32,
    /// With an attribute, `mads` is only for the requests for it that the node's agents would take.
    pub attribute: Option<u16>,
    pub seed: u64,
}

/// A fault of one node, or the end of one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum NodeFault {
    Counter {
        port: u8,
        counter: Counter,
        fault: Option<CounterFault>,
    },
    /// The port's cable loses packets in both directions.
    CableLoss {
        port: u8,
        loss: Option<PortLoss>,
    },
    /// One port, or with `None` each, loses what it receives.
    PortLoss {
        port: Option<u8>,
        loss: Option<PortLoss>,
    },
    Cable {
        port: u8,
        is_pulled: bool,
    },
    Switch {
        is_down: bool,
    },
}

impl NodeFault {
    /// So many go into one request.
    pub const BATCH: usize = 256;
}

/// Why a packet did not arrive, or was not taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize, thiserror::Error)]
pub enum Loss {
    #[error("the link is down")]
    LinkDown,
    #[error("the port is not active")]
    NotActive,
    #[error("the switch has no route to that LID")]
    NoRoute,
    #[error("the forwarding tables lead in a circle")]
    Loop,
    #[error("the port does not have that LID")]
    WrongLid,
    #[error("the directed route is not valid")]
    BadPath,
    #[error("the port is not in that partition")]
    Partition,
    #[error("the QP number or the Q_Key is wrong")]
    WrongQp,
    #[error("the M_Key is wrong")]
    BadMKey,
    #[error("nothing there takes it")]
    Unclaimed,
    #[error("no response came in time")]
    TimedOut,
    #[error("no request waits for this response")]
    Unmatched,
    #[error("the same transaction is still under way")]
    Duplicate,
    #[error("the program has too much unread or under way")]
    QueueFull,
    #[error("the RMPP transfer was aborted")]
    Aborted,
    #[error("an injected fault of the cable corrupted it")]
    Corrupted,
    #[error("an injected fault of the port's agent dropped it")]
    AgentFault,
}

/// How a monitor names a node, which may be of a fabric that has been unloaded since.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct NodeLabel {
    pub guid: u64,
    pub description: String,
}

/// What became of one management datagram.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct MadTrace {
    pub from: PortId,
    pub slid: u16,
    pub dlid: u16,
    /// Where it arrived or was lost.
    pub end: PortId,
    pub loss: Option<Loss>,
    pub mad: [u8; 256],
}
