//! The devices as the state file has them.

use std::time::Duration;

use uhca_control::device::{DeviceId, DeviceInfo, LinkLayer};
use uhca_control::faults::PacketFaults;
use uhca_link::port::Port;

use super::Devices;
use crate::device::Device;
use crate::refusal::Result;
use crate::state::format::{self, Maker, State};

impl Devices {
    pub fn saved(&self, is_configured: impl Fn(DeviceId) -> bool) -> State {
        let maker = |configured| if configured { Maker::Configuration } else { Maker::Hand };
        let devices = self.on_netdevs().map(|device| format::Device {
            id: device.info.id.0,
            name: device.info.name.clone(),
            guid: device.info.guid,
            made_by: if device.automatic {
                Maker::Run
            } else {
                maker(is_configured(device.info.id))
            },
            ports: saved_ports(device),
        });
        let adopted = self.adopted().map(|(device, kernel)| format::Adopted {
            name: device.info.name.clone(),
            made_by: maker(kernel.in_file.is_some()),
            ports: saved_ports(device),
        });
        State {
            next_device: self.next_id,
            devices: devices.collect(),
            adopted: adopted.collect(),
            ..State::default()
        }
    }

    /// Makes the devices of the last daemon again, with their numbers and GUIDs.
    pub fn restore(&mut self, state: &State) {
        self.next_id = self.next_id.max(state.next_device);
        let own = state.devices.iter().map(|device| (&device.name, self.restore_own(device)));
        let mut outcomes: Vec<_> = own.collect();
        outcomes.extend(state.adopted.iter().map(|it| (&it.name, self.restore_adopted(it))));
        for (name, outcome) in outcomes {
            if let Err(refusal) = outcome {
                tracing::warn!("cannot take back {name:?}: {}", refusal.into_reason());
            }
        }
    }

    fn restore_own(&mut self, saved: &format::Device) -> Result<()> {
        let netdevs: Vec<_> = saved.ports.iter().map(|port| port.netdev.clone()).collect();
        self.check_new(&saved.name, &netdevs)?;
        let port = |saved: &format::Port| {
            let mut port = Port::new(&self.netdev_or_stand_in(&saved.netdev));
            port.keep_gid_indexes(saved.gids.iter().map(|(index, gid)| (*index, gid.octets())));
            port
        };
        let info = DeviceInfo {
            id: DeviceId(saved.id),
            name: saved.name.clone(),
            guid: saved.guid,
            system_guid: saved.guid,
            ports: netdevs.len() as u8,
            link_layer: LinkLayer::Ethernet,
        };
        let ports = saved.ports.iter().map(port).collect();
        let id = self.install(Device::new(info, ports, saved.made_by == Maker::Run))?;
        self.restore_settings(id, &saved.ports)
    }

    fn restore_adopted(&mut self, saved: &format::Adopted) -> Result<()> {
        self.check_adoptable(&saved.name)?;
        self.await_device(&saved.name, saved.made_by == Maker::Configuration)?;
        self.scan_now();
        self.restore_settings(self.find(&saved.name)?, &saved.ports)
    }

    fn restore_settings(&mut self, id: DeviceId, ports: &[format::Port]) -> Result<()> {
        self.change(id, |device| {
            for (number, port) in (1..).zip(ports) {
                if port.held {
                    device.hold(number, None, true)?;
                }
                if port.hold_down_ms != 0 {
                    device.set_hold_down(number, Duration::from_millis(port.hold_down_ms))?;
                }
                if let Some(format::Faults { loss, duplicate, reorder, delay_us, seed }) =
                    port.faults
                {
                    let faults =
                        PacketFaults { loss, duplicate, reorder, delay_micros: delay_us, seed };
                    device.set_faults(number, None, faults)?;
                }
            }
            // Nobody was there to be told.
            device.told.clear();
            Ok(())
        })
    }
}

/// What a connection holds ends with it, and so is left out.
fn saved_ports(device: &Device) -> Vec<format::Port> {
    let saved = |(number, port): (u8, &Port)| format::Port {
        netdev: port.netdev_name().to_owned(),
        held: device.ports_held_by(None).any(|held| held == number),
        hold_down_ms: port.hold_down().as_millis() as u64,
        faults: device.lasting_faults(number).map(|it| format::Faults {
            loss: it.loss,
            duplicate: it.duplicate,
            reorder: it.reorder,
            delay_us: it.delay_micros,
            seed: it.seed,
        }),
        gids: port.gids().map(|(index, gid)| (index, gid.into())).collect(),
    };
    (1..).zip(device.ports()).map(saved).collect()
}
