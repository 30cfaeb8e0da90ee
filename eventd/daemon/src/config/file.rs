//! Reads the configuration file, and keeps the devices in step with it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use uhca_pages::device::DeviceId;
use uhca_wire::roce::UDP_PORT;

use super::parse::{self, Config, ConfigError, DeviceConfig};
use crate::caller::AdminGroup;
use crate::devices::{Devices, MAX_DEVICES, Origin};
use crate::hardware::Hardware;

/// This is far more than the most devices need, and little enough to read in the event loop.
const MAX_BYTES: u64 = 1 << 20;

/// Finds the mistakes that the file has on any machine and for any daemon.
pub fn check_config(path: &Path) -> Result<()> {
    ConfigFile::new(path).read().map(drop)
}

pub struct ConfigFile {
    path: PathBuf,
    /// The devices that the file has made. A name would not do as the key, since a device may be
    /// deleted by hand and another made under its name.
    made: BTreeMap<DeviceId, DeviceConfig>,
    /// What the file said at the start. Programs have sockets on it, so it cannot change.
    udp_port: Option<u16>,
    pub admin_group: Option<Rc<AdminGroup>>,
    pub poll_interval: Option<Duration>,
}

impl ConfigFile {
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            made: BTreeMap::new(),
            udp_port: None,
            admin_group: None,
            poll_interval: None,
        }
    }

    pub fn read(&self) -> Result<Config> {
        let bytes =
            read_bounded(&self.path).with_context(|| format!("cannot read {:?}", self.path))?;
        parse::parse(&bytes).map_err(|mistake| self.locate(mistake))
    }

    /// Puts the file in force for the first time, over the devices of the last daemon.
    pub fn start(
        &mut self,
        config: Config,
        devices: &mut Devices,
        hardware: &mut Hardware,
    ) -> Result<()> {
        for device in devices.ethernet() {
            let name = device.info.name.clone();
            let is_named = config.devices.iter().any(|it| it.name == name);
            if is_named || device.origin() == Some(Origin::Configuration) {
                let ports = device.ports().iter();
                let netdevs = ports.clone().map(|port| port.netdev_name().to_owned()).collect();
                let hold_downs = ports.map(|port| port.hold_down()).collect();
                let gid_order = device.gid_order().unwrap_or_default();
                let made =
                    DeviceConfig { name, line: 0, netdevs, gid_order, hold_downs, driver: None };
                self.made.insert(device.info.id, made);
            }
        }
        devices.set_configured(|id| self.made.contains_key(&id));
        hardware.set_origins(|name, origin| {
            match config.devices.iter().any(|it| it.name == name) {
                true => Origin::Configuration,
                false => origin,
            }
        });
        self.check_fit(&config, devices, hardware)?;
        self.udp_port = config.udp_port;
        self.apply(config, devices, hardware)
    }

    /// Reads the file again, and logs what came of it.
    pub fn reload(&mut self, devices: &mut Devices, hardware: &mut Hardware) {
        self.made.retain(|&id, _| devices.get(id).is_some());
        let checked =
            self.read().and_then(|it| self.check_fit(&it, devices, hardware).map(|()| it));
        let port = |setting: Option<u16>| setting.unwrap_or(UDP_PORT);
        if checked.as_ref().is_ok_and(|config| port(config.udp_port) != port(self.udp_port)) {
            tracing::warn!("{:?}: the change of udp_port needs a restart of the daemon", self.path);
        }
        match checked.map(|config| self.apply(config, devices, hardware)) {
            Ok(Ok(())) => tracing::info!("reloaded {:?}", self.path),
            Ok(Err(error)) => tracing::error!("{error:#} (the rest of the file is in force)"),
            Err(error) => tracing::error!("{error:#} (nothing was changed)"),
        }
    }

    /// Whether the file's devices can stand beside those that it did not make.
    fn check_fit(&self, config: &Config, devices: &Devices, hardware: &Hardware) -> Result<()> {
        let others =
            devices.count().saturating_sub(self.made.len() + hardware.configured().count());
        for (index, DeviceConfig { name, line, .. }) in config.devices.iter().enumerate() {
            let ours = self.made.values().any(|made| made.name == *name)
                || hardware.configured().any(|made| made == name);
            // A name that the file no longer adopts is free once that has been applied.
            let freed = devices
                .find_adopted(name)
                .is_ok_and(|(_, it)| it.in_file.is_some() && it.index.is_none());
            let reason = if !ours && !freed && devices.is_taken(name) {
                format!("the name {name:?} is taken by a device that is not from this file")
            } else if others + index >= MAX_DEVICES {
                format!("a daemon holds {MAX_DEVICES} devices, and has {others} from elsewhere")
            } else {
                continue;
            };
            return Err(self.locate(ConfigError { line: *line, reason }));
        }
        for (name, line) in &config.adopt {
            if devices.own().any(|it| it.info.name == *name && !self.made.contains_key(&it.info.id))
            {
                let reason = format!("{name} is uhca's own device, and cannot be adopted");
                return Err(self.locate(ConfigError { line: *line, reason }));
            }
        }
        Ok(())
    }

    /// Fails only for want of resources, and then still does all that it can.
    fn apply(
        &mut self,
        config: Config,
        devices: &mut Devices,
        hardware: &mut Hardware,
    ) -> Result<()> {
        self.admin_group = config.admin_group.map(AdminGroup::look_up).map(Rc::new);
        self.poll_interval = config.poll_interval;
        // Deletions come first, since they free names and room.
        self.made.retain(|&id, old| {
            let stays = config.devices.iter().any(|new| new.is_same_device(old));
            if !stays {
                devices.delete(id);
            }
            stays
        });
        let driven = config.devices.iter().filter_map(|it| Some((&*it.name, it.driver.as_ref()?)));
        hardware.keep_configured(&driven.collect::<Vec<_>>(), devices);
        devices.release_all_but(&config.adopt.iter().map(|it| &*it.0).collect::<Vec<_>>());
        let mut outcomes = Vec::new();
        for (name, line) in &config.adopt {
            outcomes.push((*line, devices.adopt_configured(name)));
        }
        devices.rescan();
        for device in config.devices {
            let line = device.line;
            let outcome = match &device.driver {
                Some(spec) => hardware.add_configured(&device.name, spec, devices),
                None => self.apply_device(device, devices),
            };
            outcomes.push((line, outcome));
        }
        outcomes.into_iter().try_for_each(|(line, outcome)| {
            outcome
                .map_err(|refusal| self.locate(ConfigError { line, reason: refusal.into_reason() }))
        })
    }

    fn apply_device(
        &mut self,
        new: DeviceConfig,
        devices: &mut Devices,
    ) -> crate::refusal::Result<()> {
        let id = match self.made.iter().find(|(_, old)| old.is_same_device(&new)) {
            Some((&id, _)) => id,
            None => devices.add_configured(&new.name, &new.netdevs, new.gid_order)?,
        };
        let fresh =
            || DeviceConfig { hold_downs: vec![Duration::ZERO; new.netdevs.len()], ..new.clone() };
        let made = self.made.entry(id).or_insert_with(fresh);
        for (port, (old, &new)) in (1..).zip(made.hold_downs.iter_mut().zip(&new.hold_downs)) {
            // A time that was set by hand lasts until the file changes its mind.
            if *old != new {
                devices.change(id, |device| device.set_hold_down(port, new))?;
                *old = new;
            }
        }
        Ok(())
    }

    fn locate(&self, ConfigError { line, reason }: ConfigError) -> anyhow::Error {
        // The path, and keys that the TOML parser quotes, must not break the log's line.
        let mut text = String::new();
        for c in format!("{}:{line}: {reason}", self.path.display()).chars() {
            if c.is_control() { text.extend(c.escape_default()) } else { text.push(c) }
        }
        anyhow!(text)
    }
}

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a FIFO would otherwise stop the event loop.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    if file.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other("it is larger than 1 MiB"));
    }
    Ok(bytes)
}
