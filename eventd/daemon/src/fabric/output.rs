//! What must follow from a change of the fabric.

use uhca_control::fabric::{MadTrace, NodeLabel};
use uhca_control::umad::FileId;
use uhca_link::port::Event;
use uhca_pages::device::{DeviceId, PortState};

#[derive(Debug)]
pub enum Output {
    /// The tables of what the ports reach have changed, so senders must ask for groups again.
    ReachChanged,
    PortState {
        device: DeviceId,
        port: u8,
        state: Box<PortState>,
    },
    PortEvent {
        device: DeviceId,
        port: u8,
        event: Event,
    },
    /// The HCA is to be a device no longer.
    HcaUnused(DeviceId),
    /// The issm file has got its port.
    IssmGranted(FileId),
    /// A datagram has crossed the fabric between these two nodes.
    Trace(Box<MadTrace>, Box<[NodeLabel; 2]>),
    Unloaded,
}
