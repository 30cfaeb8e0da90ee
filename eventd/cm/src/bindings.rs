//! Which id has which port number. Each port space has its own, and none is TCP's or UDP's.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

use uhca_control::cm::{Address, Handle};

use crate::Error;
use crate::id::Id;

const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

#[derive(Debug, Default)]
pub(crate) struct Bindings(BTreeMap<(u16, u16), Vec<Handle>>);

impl Bindings {
    pub fn on(&self, port_space: u16, port: u16) -> &[Handle] {
        self.0.get(&(port_space, port)).map_or(&[], Vec::as_slice)
    }

    /// Whether the id `own` can have `address`. One that listens shares it with nobody.
    pub fn check(
        &self,
        ids: &HashMap<Handle, Id>,
        own: Handle,
        address: Address,
        sharing: bool,
    ) -> Result<(), Error> {
        let id = &ids[&own];
        for other in self
            .on(id.port_space, address.port)
            .iter()
            .filter(|handle| **handle != own)
            .map(|handle| &ids[handle])
        {
            let Some(theirs) = other.source else { continue };
            let apart = address.ip.is_ipv4() != theirs.ip.is_ipv4()
                && id.is_afonly(address)
                && other.is_afonly(theirs);
            if apart || sharing && other.reuses_address {
                continue;
            }
            if is_wildcard(address) || is_wildcard(theirs) {
                return Err(Error(libc::EADDRNOTAVAIL, "the port is taken"));
            }
            if address.ip == theirs.ip {
                return Err(Error(libc::EADDRINUSE, "the address and port are taken"));
            }
        }
        Ok(())
    }

    pub fn free_port(&self, port_space: u16, random: &mut fastrand::Rng) -> Result<u16, Error> {
        let start = random.u16(EPHEMERAL);
        let mut ports = (start..=*EPHEMERAL.end()).chain(*EPHEMERAL.start()..start);
        ports
            .find(|&port| self.on(port_space, port).is_empty())
            .ok_or(Error(libc::EADDRNOTAVAIL, "all ephemeral ports are taken"))
    }

    pub fn add(&mut self, port_space: u16, port: u16, handle: Handle) {
        self.0.entry((port_space, port)).or_default().push(handle);
    }

    pub fn remove(&mut self, port_space: u16, port: u16, handle: Handle) {
        if let Some(handles) = self.0.get_mut(&(port_space, port)) {
            handles.retain(|other| *other != handle);
            if handles.is_empty() {
                self.0.remove(&(port_space, port));
            }
        }
    }
}

/// In Linux's connection manager, a loopback address stands for all of the host's too.
pub fn is_wildcard(address: Address) -> bool {
    address.ip.is_unspecified() || address.ip.is_loopback()
}
