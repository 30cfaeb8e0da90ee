//! What the `uhca` command asks of the daemon.
//!
//! A reply has to fit one message, so a listing asks for one device at a time.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::driver::DriverSpec;
use crate::event::EventKind;
use crate::fabric::NodeFault;
use crate::gid_order::GidOrder;
use crate::inventory::{CmIdReport, ProcessReport};
use crate::object_fault::{ConnectionFault, Selector};
use crate::port_counters::{Counter, CounterFault};
use uhca_pages::device::{DeviceId, DeviceInfo};
use uhca_pages::faults::PacketFaults;
use uhca_pages::speed::LinkSpeed;

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum AdminRequest {
    /// Gives [`AdminReply::Done`]. The connection closes once another daemon can start.
    Stop,
    /// Ends a [`Lease::Hold`]. Gives [`AdminReply::Users`].
    GiveUpHold { hold: u64 },
    /// As [`Self::Stop`], but EAGAIN if a client has connected since [`AdminReply::Users`].
    StopUnlessJoined { connections: u64 },
    /// Asks an on-demand daemon to hand its state over to one that was started by hand.
    /// `after_crash` says that the asker is itself a restart. Gives [`AdminReply::Done`].
    GiveWay { after_crash: bool },
    /// Makes sure of a device on each of `netdevs`, or of some device if none is named. The lease
    /// also covers the HCA that the connection is on. Gives [`AdminReply::Prepared`].
    Prepare { netdevs: Vec<String>, lease: Lease },
    /// Gives [`AdminReply::Done`]. The device has one port for each netdev.
    AddDevice { name: String, netdevs: Vec<String>, gid_order: GidOrder },
    /// Gives [`AdminReply::Done`].
    DeleteDevice { name: String },
    /// Gives [`AdminReply::Done`] if the device can have its UDP port.
    CheckUdpPort { name: String },
    /// Gives [`AdminReply::Device`].
    DescribeDevice { name: String },
    /// Holds a port down, or lets it follow its link again. Gives [`AdminReply::Done`].
    HoldPort { name: String, port: u8, held: bool },
    /// As [`Self::HoldPort`], but this hold is the connection's own and ends with it. On an
    /// HCA of the fabric it pulls the cable.
    HoldWhileConnected { name: String, port: u8, held: bool },
    /// Sets how long a link must have been up again before its port follows; 0 for no wait. Gives
    /// [`AdminReply::Done`].
    SetHoldDown { name: String, port: u8, millis: u32 },
    /// Sends an event and changes no state. `port` is 0 for a device event. Gives
    /// [`AdminReply::Done`].
    Inject { name: String, port: u8, kind: EventKind },
    /// Asks for a [`Notice::Event`](crate::message::Notice::Event) of every event, on a connection
    /// that is attached. Gives [`AdminReply::Done`].
    Monitor,
    /// Gives [`AdminReply::Counters`].
    ReadCounters { device: DeviceId, of: Counted },
    /// Gives [`AdminReply::Processes`]: the next few that the asker may see, from this connection
    /// number on.
    ListProcesses { from: u64 },
    /// Replaces all packet faults of a port. With `while_connected` they only cover the others, until
    /// the connection ends or sets none. Gives [`AdminReply::Done`].
    SetPacketFaults { name: String, port: u8, faults: PacketFaults, while_connected: bool },
    /// Has a port report this speed, or with `None` its own. `while_connected` is as for
    /// [`Self::SetPacketFaults`]. Gives [`AdminReply::Done`].
    SetSpeed { name: String, port: u8, speed: Option<LinkSpeed>, while_connected: bool },
    /// Moves a GID to the index `to`, or to the lowest free one. Gives [`AdminReply::Done`].
    MoveGid { name: String, port: u8, from: u8, to: Option<u8>, while_connected: bool },
    /// Undoes all moves of a port's GIDs, or only the connection's. Gives [`AdminReply::Done`].
    RestoreGids { name: String, port: u8, while_connected: bool },
    /// Brings the stand-in for sysfs up to date: the files of the device of this name, if there is
    /// one, or without a name the listings. Gives [`AdminReply::Done`], or [`AdminReply::Names`] with
    /// a directory below the stand-in that has the device's counters as this user sees them.
    RefreshFiles { name: Option<String> },
    /// Follows the netdevs behind the kernel's device of this name. Gives [`AdminReply::Done`].
    /// The device can then be described, and its ports held and sent events, like any other.
    Adopt { name: String },
    /// Undoes [`Self::Adopt`]. Gives [`AdminReply::Done`].
    Release { name: String },
    /// Gives [`AdminReply::Names`], including those of devices that are absent for now.
    ListAdopted,
    /// Gives [`AdminReply::Done`], or ENOENT if no fabric is loaded. The HCAs in use end as deleted
    /// devices do.
    UnloadFabric,
    /// Pulls the cable from a port of any node, or puts it back. Gives [`AdminReply::Done`].
    SetCable { node: String, port: u8, up: bool },
    /// Sets or ends up to [`NodeFault::BATCH`] faults in order, each with the name of its node. Gives
    /// [`AdminReply::Done`].
    SetNodeFaults { faults: Vec<(String, NodeFault)>, while_connected: bool },
    /// Sets or ends the fault of a counter. `name` is that of a device, or else of a node. Gives
    /// [`AdminReply::Done`].
    SetCounterFault {
        name: String,
        port: u8,
        counter: Counter,
        fault: Option<CounterFault>,
        while_connected: bool,
    },
    /// As [`Self::Monitor`], for a [`Notice::Mad`](crate::message::Notice::Mad) of every management
    /// datagram. It also holds for a fabric that is loaded later.
    MonitorMads,
    /// Gives [`AdminReply::Daemon`].
    DescribeDaemon,
    /// Gives [`AdminReply::Done`] once the driver has opened the device.
    AddDriverDevice { name: String, spec: DriverSpec },
    /// Gives [`AdminReply::Names`] of the devices that their drivers cannot open at present.
    ListAbsent,
    /// Gives [`AdminReply::CmIds`]: the next few on the device that the asker may see, from this
    /// handle on.
    ListCmIds { device: DeviceId, from: u32 },
    /// As [`Self::Monitor`], for a [`Notice::Registration`](crate::message::Notice::Registration) of
    /// every device and netdev that comes or goes.
    MonitorRegistrations,
    /// Tells the monitors of a fault that has been set, cleared or met. `device` may be empty and
    /// `port` 0. Gives [`AdminReply::Done`].
    ReportFault { device: String, port: u8, text: String },
    /// Gives [`AdminReply::Done`], or ENOENT if there is no connection to cut. With `while_connected`
    /// an armed fault ends with the asker's connection.
    FailConnections { selector: Selector, fault: ConnectionFault, while_connected: bool },
    /// Gives [`AdminReply::Done`] if a call or an attempt to connect has met a fault that was armed
    /// `while_connected` by the asker, and else ENOENT.
    CheckFaultMet,
    /// Shows monitors why the strict mode ends a program.
    ReportMisuse { device: String, text: String },
    /// Has [`Self::ReadCounters`] count from zero, on one port or on all. Gives [`AdminReply::Done`].
    ResetCounters { device: DeviceId, port: Option<u8> },
}

/// How long an on-demand daemon has to stay.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Lease {
    /// The daemon stays while the asking process lives, whatever program it goes on to execute.
    Process,
    /// The daemon stays until the hold with this number is given up.
    Hold(u64),
}

/// Whose traffic a port's counters show. A process counts its own, and so can write any number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Counted {
    /// The traffic of the administrators and of the asker.
    Trusted,
    /// The traffic of one user who is no administrator.
    User(u32),
    Everybody,
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum AdminReply {
    Done,
    Prepared {
        /// The devices on the netdevs that were named, in their order.
        devices: Vec<String>,
        /// The daemon cannot watch the process, so the lease lasts only as long as the connection.
        keep_connection: bool,
    },
    Device(DeviceReport),
    /// For each port, every counter with its name.
    Counters(Vec<Vec<(String, u64)>>),
    Processes(Vec<ProcessReport>),
    CmIds(Vec<CmIdReport>),
    Names(Vec<String>),
    Users {
        is_on_demand: bool,
        holds: u32,
        /// The other processes with a connection or a lease.
        pids: Vec<u32>,
        /// How many connections there have been.
        connections: u64,
    },
    /// `release` is the version of its package.
    Daemon {
        release: String,
        udp_port: u16,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct DeviceReport {
    pub info: DeviceInfo,
    /// Made by [`AdminRequest::Prepare`], not by hand.
    pub automatic: bool,
    pub driver: Option<String>,
    /// Only a device on netdevs has one.
    pub gid_order: Option<GidOrder>,
    pub ports: Vec<PortReport>,
    pub contexts: u32,
    /// Events left out because a context had fallen too far behind, summed over all contexts.
    pub dropped_events: u64,
}

/// A port, with its numbers as in [`PortState`](uhca_pages::device::PortState).
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct PortReport {
    /// Empty for a port of the fabric, and for one of an adopted device that is not followed.
    pub netdev: String,
    pub ifindex: u32,
    pub state: u8,
    pub phys_state: u8,
    pub active_mtu: u8,
    pub held: bool,
    pub hold_down_millis: u32,
    pub faults: PacketFaults,
    pub injected_speed: Option<LinkSpeed>,
    /// The slots in use, each with its index.
    pub gids: Vec<(u16, [u8; 16])>,
    /// A port of the fabric has its base LID and its manager's LID here, each 0 for none.
    pub lids: Option<(u16, u16)>,
    pub lmc: u8,
    /// PortInfo's CapabilityMask, with CapabilityMask2 above it.
    pub capabilities: u64,
    /// Why it gets no packets from other hosts, if it does not.
    pub cannot_receive: Option<String>,
}

/// Why an event happened.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Cause {
    /// The netdev was set up or down.
    Admin,
    Carrier,
    /// The port was held down, or let go.
    Held,
    /// The netdev went away or came back, or the device was deleted.
    Removed,
    Address,
    Injected,
    /// The driver of an adopted device reported a new port state, while the netdev stayed as it
    /// was.
    Hardware,
    /// A subnet manager, or another program, set an attribute of an InfiniBand port or its peer.
    Manager,
    /// An InfiniBand port's cable was pulled.
    Cable,
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct EventReport {
    /// When the contexts were told, since the Unix epoch.
    pub nanos: u64,
    pub device: String,
    /// 0 for a device event.
    pub port: u8,
    pub kind: EventKind,
    pub cause: Cause,
    /// Reports before this one that the monitor was too slow for.
    pub missed: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct FaultReport {
    /// The time since the Unix epoch.
    pub nanos: u64,
    pub device: String,
    pub port: u8,
    pub text: String,
    /// It is a program's misuse of verbs, and was not injected.
    pub is_misuse: bool,
    /// Reports before this one that the monitor was too slow for.
    pub missed: u64,
}

impl FaultReport {
    /// A longer name or text is cut to so many characters.
    pub const MAX_TEXT: usize = 256;
}

/// What the kernel would announce to `rdma monitor`.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Registration {
    Register,
    Unregister,
    NetdevAttach { port: u8, ifindex: u32, netdev: String },
    NetdevRename { port: u8, ifindex: u32, netdev: String },
    NetdevDetach { port: u8 },
}
