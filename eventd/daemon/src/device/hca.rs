//! What is special about a device that is an HCA of the fabric.
//!
//! It has no [`Port`](uhca_link::port::Port)s, which follow netdevs. So the connection manager, the
//! RoCE sockets and the watchdog find nothing on it.

use std::io;

use nix::errno::Errno;
use uhca_control::admin::PortReport;
use uhca_control::device::{DeviceInfo, DevicePage, PortState};
use uhca_control::fabric::{NodeId, NodeSpec, PortId};
use uhca_link::port::Event;

use super::Device;
use crate::refusal::{Refusal, Result};

pub struct Hca {
    pub node: NodeId,
    pub spec: NodeSpec,
    /// As they were last published.
    pub ports: Vec<PortState>,
}

impl Device {
    pub fn of_hca(info: DeviceInfo, hca: Hca) -> io::Result<Self> {
        let device = Self::new(info, Vec::new(), true)?;
        (1..).zip(&hca.ports).for_each(|(number, state)| device.page().publish(number, state));
        Ok(Self { hca: Some(hca), ..device })
    }

    pub fn page(&self) -> DevicePage<'_> {
        DevicePage(&self.page)
    }

    /// The port of the fabric that this one stands for, if any.
    pub fn fabric_port(&self, number: u8) -> Option<PortId> {
        let node = self.hca.as_ref()?.node;
        (1..=self.info.ports).contains(&number).then_some(PortId { node, number })
    }

    /// Tells whether the state is a new one.
    pub fn set_hca_port(&mut self, number: u8, state: PortState) -> bool {
        let known = self.hca.as_mut().map(|hca| &mut hca.ports[usize::from(number - 1)]);
        let Some(known) = known.filter(|known| **known != state) else { return false };
        DevicePage(&self.page).publish(number, &state);
        *known = state;
        true
    }

    pub fn tell_of_port(&mut self, number: u8, event: Event) {
        self.tell(number, number.into(), &[event]);
    }

    /// Refuses an HCA, with a `remedy` that may name it by its GUID.
    pub fn check_not_hca(&self, remedy: impl FnOnce(String) -> String) -> Result<()> {
        let Some(Hca { spec, .. }) = &self.hca else { return Ok(()) };
        let (name, remedy) = (&self.info.name, remedy(format!("{:#018x}", spec.guid)));
        let reason = format!("{name} is the HCA {:?} of the fabric; {remedy}", spec.description);
        Err(Refusal::new(Errno::EOPNOTSUPP, reason))
    }

    pub(super) fn take_hca_down(&mut self) {
        for number in self.hca.as_ref().map(|_| 1..=self.info.ports).into_iter().flatten() {
            let (state, phys_state) = (PortState::DOWN, PortState::DISABLED);
            self.set_hca_port(number, PortState { state, phys_state, ..self.page().read(number) });
        }
    }

    pub(super) fn report_hca_ports(&self) -> impl Iterator<Item = PortReport> {
        let ports = self.hca.iter().flat_map(|hca| (1..=self.info.ports).zip(&hca.ports));
        ports.map(|(number, port)| PortReport {
            cannot_receive: None,
            netdev: String::new(),
            ifindex: 0,
            state: port.state,
            phys_state: port.phys_state,
            active_mtu: port.active_mtu,
            held: false,
            hold_down_millis: 0,
            faults: self.page().faults(number).1,
            gids: (0..).zip(port.gids).filter(|(_, gid)| gid[8..] != [0; 8]).collect(),
            lids: Some((port.subnet.lid, port.subnet.sm_lid)),
        })
    }
}
