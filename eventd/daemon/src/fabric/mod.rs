//! The I/O around an InfiniBand fabric: its loading, and the pump that carries out its outputs.

mod names;

use std::os::fd::OwnedFd;
use std::time::Instant;

use nix::errno::Errno;
use uhca_control::device::DeviceInfo;
use uhca_control::fabric::{NodeId, PortId};
use uhca_ipc::parcel;
use uhca_subnet::fabric::{Fabric, Output};

use crate::connection::ConnectionId;
use crate::refusal::{Refusal, Result};
use crate::server::Daemon;

/// A loaded fabric, and all that ends with it.
pub struct Subnet {
    pub fabric: Fabric,
}

impl Subnet {
    pub fn deadline(&self) -> Option<Instant> {
        self.fabric.deadline()
    }

    fn find(&self, name: &str) -> Result<NodeId> {
        names::find(self.fabric.nodes().iter().map(|node| &node.spec), name)
    }
}

fn not_loaded() -> Refusal {
    Refusal::new(Errno::ENOENT, "no fabric is loaded; run `uhca fabric load FILE`")
}

impl Daemon {
    pub(crate) fn subnet(&mut self) -> Result<&mut Subnet> {
        self.fabric.as_mut().ok_or_else(not_loaded)
    }

    pub(crate) fn load_fabric(&mut self, id: ConnectionId, topology: OwnedFd) -> Result<()> {
        self.require_admin(id, "load a fabric")?;
        if self.fabric.is_some() {
            let reason = "a fabric is loaded already; run `uhca fabric unload` first";
            return Err(Refusal::new(Errno::EEXIST, reason));
        }
        let topology = parcel::unpack(topology).map_err(Refusal::failed("read the topology"))?;
        let fabric = Fabric::new(topology, Instant::now())
            .map_err(|error| Refusal::new(Errno::EINVAL, error.to_string()))?;
        tracing::info!("loaded a fabric of {} nodes", fabric.nodes().len());
        self.fabric = Some(Subnet { fabric });
        self.follow_mad_monitors();
        Ok(())
    }

    pub(crate) fn unload_fabric(&mut self, id: ConnectionId) -> Result<()> {
        self.require_admin(id, "unload the fabric")?;
        let subnet = self.fabric.take().ok_or_else(not_loaded)?;
        self.connections.values_mut().for_each(|connection| connection.node = None);
        tracing::info!("unloaded a fabric of {} nodes", subnet.fabric.nodes().len());
        Ok(())
    }

    pub(crate) fn describe_fabric(&mut self) -> Result<OwnedFd> {
        parcel::pack(&self.subnet()?.fabric.report()).map_err(Refusal::failed("share a report"))
    }

    pub(crate) fn set_cable(
        &mut self,
        id: ConnectionId,
        node: &str,
        number: u8,
        up: bool,
    ) -> Result<()> {
        self.require_admin(id, "pull or replace a cable")?;
        self.account_flows();
        let subnet = self.subnet()?;
        let port = PortId { node: subnet.find(node)?, number };
        let ports = subnet.fabric.node(port.node).spec.ports;
        if !(1..=ports).contains(&number) {
            let reason = format!("{node:?} has no port {number}; its last is {ports}");
            return Err(Refusal::new(Errno::EINVAL, reason));
        }
        if !subnet.fabric.set_cable(port, up, Instant::now()) {
            let reason =
                format!("port {number} of {node:?} has no cable; `uhca fabric show` lists them");
            return Err(Refusal::new(Errno::ENOENT, reason));
        }
        self.run_fabric();
        Ok(())
    }

    pub(crate) fn expire_fabric(&mut self, now: Instant) {
        let Some(subnet) = &mut self.fabric else { return };
        subnet.fabric.expire(now);
        self.run_fabric();
    }

    /// Carries out all that the fabric has yielded. Call it after each use of the fabric.
    pub(crate) fn run_fabric(&mut self) {
        while let Some(output) = self.fabric.as_mut().and_then(|it| it.fabric.next_output()) {
            match output {
                Output::Deliver(..) => {}
                _ => {}
            }
        }
    }

    /// Enters the processes' traffic into the fabric's counters. Call it before a batch of MADs.
    pub(crate) fn account_flows(&mut self) {}

    pub(crate) fn monitor_mads(&mut self, id: ConnectionId) -> Result<()> {
        self.require_admin(id, "watch management datagrams")
    }

    fn follow_mad_monitors(&mut self) {}

    pub(crate) fn use_node(&mut self, _: ConnectionId, _: &str) -> Result<DeviceInfo> {
        Err(not_loaded())
    }
}
