//! The kernel's own RDMA devices, from RDMA netlink (`rdma/rdma_netlink.h`).

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkHeader, parse_u8, parse_u32,
    parse_u64,
};
use nix::sys::socket::{MsgFlags, recv, send};
use uhca_ipc::descriptor::kernel_netlink;
use uhca_ipc::location::kernel_path;

use crate::rtnetlink::{Message, messages, text};
use crate::source::DATAGRAM;

/// A message's type is its client, RDMA_NL_NLDEV, above ten bits of command.
const NLDEV: u16 = 5 << 10;
const CMD_GET: u16 = NLDEV | 1;
const CMD_PORT_GET: u16 = NLDEV | 5;

const ATTR_DEV_INDEX: u16 = 1;
const ATTR_DEV_NAME: u16 = 2;
const ATTR_PORT_INDEX: u16 = 3;
const ATTR_NODE_GUID: u16 = 6;
const ATTR_LID: u16 = 9;
const ATTR_PORT_STATE: u16 = 12;
const ATTR_PORT_PHYS_STATE: u16 = 13;
const ATTR_NDEV_INDEX: u16 = 50;
const ATTR_NDEV_NAME: u16 = 51;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KernelDevice {
    /// It outlasts a change of name, and a later device of the same name gets another.
    pub index: u32,
    pub name: String,
    pub guid: u64,
    pub ports: Vec<KernelPort>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KernelPort {
    pub number: u8,
    /// An `ibv_port_state`, as the driver reports it.
    pub state: u8,
    pub phys_state: u8,
    /// Its index and name. The kernel tells them only to the netdev's own namespace.
    pub netdev: Option<(u32, String)>,
    pub infiniband: bool,
}

/// Puts questions to the kernel's RDMA subsystem. While it lives, ib_core cannot be unloaded.
pub struct Rdma(OwnedFd);

impl Rdma {
    /// `None` if the kernel has no RDMA subsystem at present.
    pub fn open() -> io::Result<Option<Self>> {
        // Opening the socket would load ib_core.
        if !kernel_path("/sys/class/infiniband").exists() {
            return Ok(None);
        }
        match kernel_netlink(libc::NETLINK_RDMA) {
            // A sandbox may show the host's sysfs without its netlink families.
            Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => Ok(None),
            socket => Ok(Some(Self(socket?))),
        }
    }

    /// The devices that this network namespace sees.
    pub fn devices(&self) -> io::Result<Vec<KernelDevice>> {
        self.devices_where(|_| true)
    }

    /// Those that are `wanted` by their index or name. Their drivers may wait for the RTNL lock.
    pub fn devices_where(
        &self,
        wanted: impl Fn(&KernelDevice) -> bool,
    ) -> io::Result<Vec<KernelDevice>> {
        let mut devices = Vec::new();
        for (mut device, last) in self.dump()?.into_iter().filter(|(device, _)| wanted(device)) {
            // A switch has only port 0.
            let ports = (last.min(1)..=last).map(|number| self.port(device.index, number));
            match ports.collect() {
                Ok(ports) => device.ports = ports,
                // It has gone since the dump.
                Err(error) if is_gone(&error) => continue,
                Err(error) => return Err(error),
            }
            devices.push(device);
        }
        Ok(devices)
    }

    /// Each device's index and name, without a question to any driver.
    pub fn names(&self) -> io::Result<Vec<(u32, String)>> {
        Ok(self.dump()?.into_iter().map(|(device, _)| (device.index, device.name)).collect())
    }

    /// A port's state, which the kernel asks of the driver afresh.
    fn port(&self, index: u32, number: u8) -> io::Result<KernelPort> {
        let which = [(ATTR_DEV_INDEX, index), (ATTR_PORT_INDEX, number.into())];
        self.ask(&request(CMD_PORT_GET, NLM_F_ACK, &which), port)?.pop().ok_or_else(|| {
            io::Error::new(io::ErrorKind::InvalidData, "the kernel's answer describes no port")
        })
    }

    fn dump(&self) -> io::Result<Vec<(KernelDevice, u8)>> {
        self.ask(&request(CMD_GET, NLM_F_DUMP, &[]), device)
    }

    /// Reads an answer to its end, so that nothing is left over for the next question.
    fn ask<T>(&self, request: &[u8], parse: fn(&Message) -> Option<T>) -> io::Result<Vec<T>> {
        send(self.0.as_raw_fd(), request, MsgFlags::empty())?;
        let mut buffer = vec![0; DATAGRAM];
        let mut found = Vec::new();
        loop {
            // The kernel has answered by the time that `send` returns, so this never waits.
            let len = recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
            for message in messages(&buffer[..len]) {
                if let Some(outcome) = message.outcome() {
                    return outcome.map(|()| found);
                }
                found.extend(parse(&message));
            }
        }
    }
}

/// The core says EINVAL of an unknown index, and a driver ENODEV once its netdev has gone.
fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENODEV))
}

fn request(command: u16, flags: u16, attributes: &[(u16, u32)]) -> Vec<u8> {
    let attributes: Vec<_> = attributes
        .iter()
        .map(|&(kind, value)| DefaultNla::new(kind, value.to_ne_bytes().into()))
        .collect();
    let mut header = NetlinkHeader::default();
    let mut bytes = vec![0; header.buffer_len() + attributes.as_slice().buffer_len()];
    header.length = bytes.len() as u32;
    header.message_type = command;
    header.flags = NLM_F_REQUEST | flags;
    header.emit(&mut bytes);
    attributes.as_slice().emit(&mut bytes[header.buffer_len()..]);
    bytes
}

/// A device without its ports, and the number of the last of them.
fn device(message: &Message) -> Option<(KernelDevice, u8)> {
    let [index, name, last, guid] =
        message.attributes(0, [ATTR_DEV_INDEX, ATTR_DEV_NAME, ATTR_PORT_INDEX, ATTR_NODE_GUID]);
    let device = KernelDevice {
        index: parse_u32(index?).ok()?,
        name: text(name?),
        guid: parse_u64(guid?).ok()?,
        ports: Vec::new(),
    };
    // A switchdev device can have more ports than verbs can name.
    Some((device, parse_u32(last?).ok()?.try_into().unwrap_or(u8::MAX)))
}

fn port(message: &Message) -> Option<KernelPort> {
    let kinds = [
        ATTR_PORT_INDEX,
        ATTR_PORT_STATE,
        ATTR_PORT_PHYS_STATE,
        ATTR_NDEV_INDEX,
        ATTR_NDEV_NAME,
        ATTR_LID,
    ];
    let [number, state, phys_state, ifindex, name, lid] = message.attributes(0, kinds);
    Some(KernelPort {
        number: parse_u32(number?).ok()?.try_into().ok()?,
        state: parse_u8(state?).ok()?,
        phys_state: parse_u8(phys_state?).ok()?,
        netdev: ifindex.and_then(|bytes| parse_u32(bytes).ok()).zip(name.map(text)),
        infiniband: lid.is_some(),
    })
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    const DEVICE: &[u8] = b"\x40\0\0\0\x01\x14\x02\0\0\0\0\0\0\0\0\0\
        \x08\0\x01\0\x07\0\0\0\
        \x09\0\x02\0rxe0\0\0\0\0\
        \x08\0\x03\0\x02\0\0\0\
        \x0c\0\x06\0\x56\x34\x12\xfe\xff\0\x54\x50\
        \x05\0\x0e\0\x01\0\0\0";
    const ETHERNET_PORT: &[u8] = b"\x38\0\0\0\x01\x14\0\0\0\0\0\0\0\0\0\0\
        \x08\0\x03\0\x01\0\0\0\
        \x05\0\x0c\0\x04\0\0\0\
        \x05\0\x0d\0\x05\0\0\0\
        \x08\0\x32\0\x03\0\0\0\
        \x07\0\x33\0v0\0\0";
    const INFINIBAND_PORT: &[u8] = b"\x30\0\0\0\x01\x14\0\0\0\0\0\0\0\0\0\0\
        \x08\0\x03\0\x02\0\0\0\
        \x08\0\x09\0\0\0\0\0\
        \x05\0\x0c\0\x02\0\0\0\
        \x05\0\x0d\0\x05\0\0\0";

    fn parse<T>(bytes: &[u8], parse: fn(&Message) -> Option<T>) -> Option<T> {
        parse(&messages(bytes).next().unwrap())
    }

    #[test]
    fn a_request_names_the_device_and_the_port() {
        let bytes = request(CMD_PORT_GET, NLM_F_ACK, &[(ATTR_DEV_INDEX, 7), (ATTR_PORT_INDEX, 1)]);
        let expected = b"\x20\0\0\0\x05\x14\x05\0\0\0\0\0\0\0\0\0\
            \x08\0\x01\0\x07\0\0\0\x08\0\x03\0\x01\0\0\0";
        assert_eq!(bytes, expected);
    }

    #[test]
    fn a_device_is_read_with_its_last_port() {
        let guid = 0x5054_00ff_fe12_3456;
        let expected = KernelDevice { index: 7, name: "rxe0".into(), guid, ports: Vec::new() };
        assert_eq!(parse(DEVICE, device), Some((expected, 2)));
    }

    #[test]
    fn an_ethernet_port_has_a_netdev() {
        let netdev = Some((3, "v0".into()));
        let expected = KernelPort { number: 1, state: 4, phys_state: 5, netdev, infiniband: false };
        assert_eq!(parse(ETHERNET_PORT, port), Some(expected));
    }

    #[test]
    fn a_lid_marks_an_infiniband_port_even_before_one_is_assigned() {
        let expected =
            KernelPort { number: 2, state: 2, phys_state: 5, netdev: None, infiniband: true };
        assert_eq!(parse(INFINIBAND_PORT, port), Some(expected));
    }

    #[test]
    fn a_message_that_lacks_an_attribute_describes_nothing() {
        assert_eq!(parse(DEVICE, port), None);
        assert_eq!(parse(ETHERNET_PORT, device), None);
    }
}
