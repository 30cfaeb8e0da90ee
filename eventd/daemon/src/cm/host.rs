//! The HCAs that a program runs on, as a host: they have a connection manager, and so port spaces,
//! of their own.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_cm::{Lookup, Manager, Owner, PortView};
use uhca_control::cm::{Action, CmReply, CmRequest, Handle};
use uhca_control::object_fault::AttemptFault;
use uhca_pages::device::DeviceId;
use uhca_subnet::fabric::Fabric;

use super::hca_ports::HcaPorts;
use crate::refusal::{Refusal, Result};

/// How often an address that nobody answers for is looked for again.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// A host's HCAs, in the order of their ids. One HCA may be in several hosts.
pub type Home = Vec<DeviceId>;

/// Gives the IP address that a request would bind its id to.
pub fn ip_to_bind(request: &CmRequest) -> Option<IpAddr> {
    let address = match request {
        CmRequest::On(_, Action::Bind(address)) => Some(*address),
        CmRequest::On(_, Action::ResolveAddress { source, .. }) => *source,
        _ => None,
    };
    address.filter(|it| it.ib.is_none()).map(|it| it.ip)
}

/// An address that is being looked for.
pub struct Search {
    pub handle: Handle,
    pub lookup: Lookup,
    pub next_check: Instant,
    pub end: Instant,
}

pub struct Hca {
    pub ports: HcaPorts,
    /// Whether it is still a device of the loaded fabric.
    pub is_present: bool,
}

pub struct Host {
    pub manager: Manager,
    home: Home,
    /// These are the ports as the manager was last shown them.
    views: Vec<PortView>,
    pub searches: Vec<Search>,
}

impl Host {
    pub fn new(manager: Manager, home: Home) -> Self {
        Self { manager, home, views: Vec::new(), searches: Vec::new() }
    }

    pub fn call(
        &mut self,
        owner: Owner,
        request: CmRequest,
        fault: Option<AttemptFault>,
        now: Duration,
    ) -> Result<CmReply> {
        let binds_ip = ip_to_bind(&request).is_some();
        let reply = self.manager.call_with_fault(owner, request, fault, now);
        reply.map_err(|uhca_cm::Error(errno, reason)| match Errno::from_raw(errno) {
            Errno::ENODEV if binds_ip && !self.views.is_empty() => {
                let reason = "no interface of this node has that address; see `uhca ipoib`";
                Refusal::new(Errno::EADDRNOTAVAIL, reason)
            }
            errno => Refusal::new(errno, reason),
        })
    }

    /// Shows the manager the present ports and addresses, and says whether they are new.
    pub fn refresh(
        &mut self,
        hcas: &mut BTreeMap<DeviceId, Hca>,
        fabric: Option<&Fabric>,
        now: Duration,
    ) -> bool {
        let mut views = Vec::new();
        for device in &self.home {
            let Some(hca) = hcas.get_mut(device) else { continue };
            hca.ports.refresh(fabric.filter(|_| hca.is_present));
            views.extend_from_slice(&hca.ports.views);
        }
        let is_new = views != self.views;
        if is_new {
            self.manager.set_ports(views.clone(), now);
            self.views = views;
        }
        is_new
    }
}
