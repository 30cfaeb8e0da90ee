//! The half of a device that may block.

use std::any::Any;

use nix::errno::Errno;
use uhca_pages::device::{DevicePort, PortState};
use uhca_pages::directory::{Block, EndpointId};
use uhca_wire::{Gid, Path, Qpn};

use crate::{Poller, Port, Queue, QueueHandle, Registered};

/// What `ibv_query_device` reports of a device, and the provider enforces. The transport engine has
/// limits of its own, and the lower of the two holds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Capabilities {
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    pub hw_ver: u32,
    pub fw_ver: String,
    pub max_qp: u32,
    pub max_mr_size: u64,
    /// Whether an XRC request reaches the queue that has its SRQ's number.
    pub has_xrc: bool,
}

/// Whom a QP is about to talk to.
#[derive(Debug, Clone, Copy)]
pub enum Destination<'a> {
    /// A UD QP may hear from anyone.
    Any,
    /// The peer of an RC or UC QP.
    Connected { path: &'a Path, qpn: Qpn },
}

/// Whatever keeps a region's pages in reach of the device. Dropping it deregisters them.
pub type Registration = Box<dyn Any + Send + Sync>;

/// The control path of a device, or of all that share their queues, in one process. The state of
/// their ports comes from the daemon.
///
/// No method is called with a lock of the data path held, so each may wait for hardware or for
/// another process. A queue is named by the id of its [`QueueHandle`].
pub trait Driver: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// A process spreads its QPs over at most so many queues.
    fn max_queues(&self) -> usize;

    /// Pins a range of the program's memory, which is not empty and does not wrap.
    fn register_memory(
        &self,
        address: usize,
        len: usize,
        writable: bool,
    ) -> Result<(Registered, Registration), Errno>;

    /// Learns that peers may use memory which has just been registered.
    fn offer_memory(&self, _memory: Registered) {}

    /// Finds a free block of QP numbers, and steers the packets for them to the queue.
    fn claim_qpns(&self, queue: EndpointId) -> Result<Block, Errno>;

    /// Finds the next hop for an address vector, and gives the hop limit of its route.
    fn resolve_address(
        &self,
        port: DevicePort,
        state: &PortState,
        path: &Path,
    ) -> Result<u8, Errno>;

    /// Prepares the queue to exchange packets with `to`. `ibv_modify_qp` fails if this does.
    fn resolve_route(&self, queue: EndpointId, port: &Port, to: Destination) -> Result<(), Errno>;

    /// Has the queue receive the multicast group's packets that arrive at `port`.
    fn join_group(&self, queue: EndpointId, port: &Port, group: Gid) -> Result<(), Errno>;

    fn leave_group(&self, queue: EndpointId, port: &Port, group: Gid);

    /// Waits, for a bounded time, until the queue has sent what waits only for the driver or the
    /// device. An adapter would have sent that before the next verb ends a QP or resizes a CQ.
    fn drain(&self, _queue: EndpointId) {}

    /// Ends the driver's threads, and drops its [`QueueHandle`]s. No other call follows.
    fn close(&self) {}
}

/// A driver's way to make queues. It stands apart from [`Driver`] so that the data path can be
/// compiled for each type of queue, while all drivers have one type on the control path.
pub trait QueueFactory: Driver {
    type Queue: Queue + Send + 'static;

    /// `handle` works once this has returned.
    fn open_queue(
        &self,
        handle: QueueHandle<Self::Queue>,
        poller: Poller,
    ) -> Result<Self::Queue, Errno>;
}
