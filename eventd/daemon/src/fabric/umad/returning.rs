//! The files that were opened under the last daemon.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_control::fabric::PortId;
use uhca_control::umad::{FileId, Former, FormerKind};
use uhca_subnet::fabric::Fabric;

use super::socket::Socket;
use super::{File, Umad};
use crate::fabric::Subnet;
use crate::fabric::saved::Change;
use crate::refusal::{Refusal, Result};
use crate::server::Daemon;

/// How long a port keeps IsSM for a manager that has not returned.
const GRACE: Duration = Duration::from_secs(5);

impl Umad {
    pub fn await_managers(&mut self, fabric: &Fabric, now: Instant) {
        self.awaited = fabric.managers().collect();
        self.awaited_until = (!self.awaited.is_empty()).then(|| now + GRACE);
    }
}

impl Subnet {
    pub(in crate::fabric) fn expire_managers(&mut self, now: Instant) {
        if self.umad.awaited_until.take_if(|time| *time <= now).is_some() {
            self.umad.awaited.clone().into_iter().for_each(|port| self.forget_manager(port));
        }
    }

    pub(super) fn forget_manager(&mut self, port: PortId) {
        if self.umad.awaited.remove(&port) {
            self.fabric.set_is_sm(port, false, Instant::now());
            self.record_manager(port);
        }
    }

    pub(super) fn record_manager(&mut self, port: PortId) {
        let runs = self.umad.issm.holder(port).is_some();
        self.record.append([Change::Manager { port: port.into(), runs }]);
    }
}

impl Daemon {
    pub(super) fn reopen_umad(&mut self, id: FileId, former: Former, end: OwnedFd) -> Result<()> {
        let watcher = self.watcher.clone();
        let subnet = self.subnet()?;
        let port = subnet.find_hca_port(&former.node, former.port)?;
        if subnet.umad.files.contains_key(&id) {
            return Err(Refusal::new(Errno::EEXIST, "that file is open already"));
        }
        let socket = Socket::new(id, end, &watcher).map_err(Refusal::failed("watch a file"))?;
        let Subnet { umad, fabric, .. } = subnet;
        match former.kind {
            FormerKind::Umad { agents } => umad.layer.reopen(id, port, &agents)?,
            FormerKind::Issm if umad.issm.holder(port).is_some() => {
                return Err(Refusal::new(Errno::EBUSY, "another manager has taken the port"));
            }
            FormerKind::Issm => {
                umad.awaited.remove(&port);
                umad.issm.open(fabric, port, id, Instant::now());
                fabric.alert_manager(port);
                subnet.record_manager(port);
            }
        }
        subnet.umad.files.insert(id, File { port, socket });
        self.run_fabric();
        Ok(())
    }
}
