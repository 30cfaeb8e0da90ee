//! Puts a connection on the HCAs that its program is to see.

use std::time::Instant;

use nix::errno::Errno;
use uhca_control::fabric::{MAX_PLACED, NodeId, NodeKind, Placement};
use uhca_pages::device::DeviceId;

use super::hcas::PlacedHca;
use super::names;
use super::subnet::Subnet;
use crate::devices::Devices;
use crate::peer::ConnectionId;
use crate::refusal::{Refusal, Result};

impl Subnet {
    /// Each of the HCAs becomes a device if it is none yet.
    pub fn place(
        &mut self,
        user: ConnectionId,
        placement: &Placement,
        devices: &mut Devices,
        now: Instant,
    ) -> Result<Vec<PlacedHca>> {
        let nodes = self.nodes_of(placement)?;
        let is_elsewhere = |former: &Vec<PlacedHca>| {
            !former.iter().map(|hca| hca.node).eq(nodes.iter().map(|(node, _)| *node))
        };
        if self.hcas.by_connection.get(&user).is_some_and(is_elsewhere) {
            return Err(Refusal::new(Errno::EBUSY, "the connection is on other HCAs already"));
        }
        let mut placed = Vec::new();
        for (node, name) in nodes {
            let device = match self.hcas.device_of(node) {
                Some(device) => device,
                None => self.make_device(node, devices, now)?,
            };
            self.hcas.add_user(node, device, user);
            let name = name.map_or_else(|| own_name(devices, device), Ok)?;
            placed.push(PlacedHca { node, device, name });
        }
        self.hcas.by_connection.insert(user, placed.clone());
        Ok(placed)
    }

    /// Each node comes with its name on the host, if it is to have one.
    fn nodes_of(&self, placement: &Placement) -> Result<Vec<(NodeId, Option<String>)>> {
        let mut nodes = Vec::new();
        match placement {
            Placement::Host(host) => {
                let all = (0..).map(NodeId).zip(self.fabric.nodes().iter().map(|it| &it.spec));
                nodes = names::find_host(all.filter(|(_, it)| it.kind == NodeKind::Hca), host)?;
            }
            Placement::Nodes(names) if (1..=MAX_PLACED).contains(&names.len()) => {
                for name in names {
                    let node = (self.find_hca(name)?, None);
                    if !nodes.contains(&node) {
                        nodes.push(node);
                    }
                }
            }
            Placement::Nodes(_) => {
                let reason = format!("a program runs on 1 to {MAX_PLACED} HCAs");
                return Err(Refusal::new(Errno::EINVAL, reason));
            }
        }
        Ok(nodes)
    }
}

fn own_name(devices: &Devices, device: DeviceId) -> Result<String> {
    Ok(devices.require(device)?.info.name.clone())
}
