//! Which id has which port number. Each port space has its own, and none is TCP's or UDP's.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

use uhca_control::cm::{Address, Handle, IbAddress};

use crate::Error;
use crate::id::Id;

const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

/// The key is the service id, which is the port space above the port.
#[derive(Debug, Default)]
pub(crate) struct Bindings(BTreeMap<u64, Vec<Handle>>);

impl Bindings {
    pub fn on(&self, service_id: u64) -> &[Handle] {
        self.0.get(&service_id).map_or(&[], Vec::as_slice)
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
            .on(address.service_id(id.port_space))
            .iter()
            .filter(|handle| **handle != own)
            .map(|handle| &ids[handle])
        {
            let Some(theirs) = other.source else { continue };
            let apart = address.family() != theirs.family()
                && id.is_afonly(address)
                && other.is_afonly(theirs);
            if apart || sharing && other.reuses_address {
                continue;
            }
            if is_wildcard(address) || is_wildcard(theirs) {
                return Err(Error(libc::EADDRNOTAVAIL, "the port is taken"));
            }
            if address.ip == theirs.ip && address.family() == theirs.family() {
                return Err(Error(libc::EADDRINUSE, "the address and port are taken"));
            }
        }
        Ok(())
    }

    pub fn free_port(&self, port_space: u16, random: &mut fastrand::Rng) -> Result<u16, Error> {
        let start = random.u16(EPHEMERAL);
        let mut ports = (start..=*EPHEMERAL.end()).chain(*EPHEMERAL.start()..start);
        ports
            .find(|&port| self.on(u64::from(port_space) << 16 | u64::from(port)).is_empty())
            .ok_or(Error(libc::EADDRNOTAVAIL, "all ephemeral ports are taken"))
    }

    pub fn add(&mut self, service_id: u64, handle: Handle) {
        self.0.entry(service_id).or_default().push(handle);
    }

    pub fn remove(&mut self, service_id: u64, handle: Handle) {
        if let Some(handles) = self.0.get_mut(&service_id) {
            handles.retain(|other| *other != handle);
            if handles.is_empty() {
                self.0.remove(&service_id);
            }
        }
    }
}

/// Gives the port space that an `AF_IB` address chooses for an id, as `cma_select_ib_ps` does.
pub fn port_space_of(address: IbAddress, id_space: u16) -> Result<u16, Error> {
    const IB: u16 = 0x13f;
    const TCP: u16 = 0x106;
    const UDP: u16 = 0x111;
    let mask = address.service_mask & !0xffff;
    let fits = |&space: &u16| {
        (id_space == IB || id_space == space)
            && address.service_id & mask == u64::from(space) << 16 & mask
    };
    let reason = "the service id is in no port space that the id may use";
    [IB, TCP, UDP].into_iter().find(fits).ok_or(Error(libc::EPROTONOSUPPORT, reason))
}

/// In Linux's connection manager, a loopback address stands for all of the host's too.
pub fn is_wildcard(address: Address) -> bool {
    address.ip.is_unspecified() || address.ip.is_loopback()
}
