//! Makes the devices of the last daemon again, with their ids and GUIDs.

use std::time::Instant;

use uhca_link::port::Port;
use uhca_pages::device::DeviceId;

use super::device::{Device, Kind, Origin, ethernet_info};
use super::saved::{Entry, SavedAdoption, SavedDevice, SavedPort, apply_settings, warn_of_loss};
use super::service::Devices;
use crate::refusal::Result;
use crate::state::{Changes, LogFile, Persistent, Table};

impl Persistent for Devices {
    fn log_file(&self) -> LogFile {
        LogFile::new("devices.jsonl")
    }

    fn restore(&mut self, log: &[u8], _: Instant) -> anyhow::Result<()> {
        for entry in Table::parse(log)? {
            match entry {
                Entry::NextId(next) => self.reserve_ids_up_to(DeviceId(next.saturating_sub(1))),
                Entry::Ethernet(saved) => warn_of_loss(&saved.name, self.restore_ethernet(&saved)),
                Entry::Adopted(saved) => {
                    warn_of_loss(&saved.name.clone(), self.restore_adopted(saved))
                }
            }
        }
        Ok(())
    }

    fn take_changes(&mut self) -> Changes {
        self.saved.take_changes()
    }

    fn snapshot(&mut self) -> Option<Vec<u8>> {
        Some(self.saved.snapshot())
    }
}

impl Devices {
    fn restore_ethernet(&mut self, saved: &SavedDevice) -> Result<()> {
        let netdevs: Vec<_> = saved.ports.iter().map(|port| port.netdev.clone()).collect();
        self.check_new(&saved.name, &netdevs)?;
        let order = saved.gid_order;
        let port = |saved: &SavedPort| {
            let mut port = Port::with_gid_order(&self.netdev_or_stand_in(&saved.netdev), order);
            port.keep_gid_indexes(saved.gids.iter().map(|(index, gid)| (*index, gid.octets())));
            port
        };
        let id = DeviceId(saved.id);
        let info = ethernet_info(id, saved.name.clone(), saved.guid, netdevs.len() as u8);
        let ports = saved.ports.iter().map(port).collect();
        self.install(Device::new(info, Kind::Ethernet { origin: saved.made_by, ports })?)?;
        self.reserve_ids_up_to(id);
        self.change(id, |device| apply_settings(device, &saved.ports))
    }

    fn restore_adopted(&mut self, saved: SavedAdoption) -> Result<()> {
        self.check_adoptable(&saved.name)?;
        self.await_device(&saved.name, saved.made_by == Origin::Configuration)?;
        self.inherited.push(saved);
        Ok(())
    }
}
