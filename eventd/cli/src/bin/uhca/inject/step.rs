//! One thing to do to a device.

use std::time::Duration;

use anyhow::{Result, ensure};
use uhca_control::event::EventKind;
use uhca_pages::faults::PacketFaults;

use crate::words::{self, PortName};

pub const NO_PACKET_FAULTS: &str = "packet faults need traffic that passes through uhca";

/// `C` is a step that is written as its command is.
#[derive(Debug, PartialEq, Eq)]
pub enum Step<C> {
    Sleep(Duration),
    Command(C),
    Down(PortName),
    Up(PortName),
    Flap {
        port: PortName,
        count: u32,
        down: Duration,
        up: Duration,
    },
    Packets(PortName, PacketFaults),
    /// An event alone, with no change of state.
    PortEvent(PortName, EventKind),
    DeviceEvent(String, EventKind),
}

impl<C> Step<C> {
    /// PORT_ERR and PORT_ACTIVE come from a true change of state, unless they are `spurious`.
    pub fn event(target: &str, event: &str, spurious: bool) -> Result<Self> {
        let kind = words::event(event)?;
        if kind == EventKind::DeviceFatal {
            let (device, port) = words::device_or_port(target)?;
            ensure!(port.is_none(), "device-fatal concerns a whole device; leave out the port");
            return Ok(Self::DeviceEvent(device.to_owned(), kind));
        }
        let port = PortName::parse(target)?;
        Ok(match kind {
            EventKind::PortErr if !spurious => Self::Down(port),
            EventKind::PortActive if !spurious => Self::Up(port),
            _ => Self::PortEvent(port, kind),
        })
    }
}
