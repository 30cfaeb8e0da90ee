//! The choice of path: shared memory to peers on this daemon, RoCE v2 to all others. An
//! InfiniBand subnet lies within one daemon.

use std::sync::Arc;

use uhca_pages::directory::Directory;
use uhca_pages::shared::Page;
use uhca_wire::{Header, Path, Qpn};

use crate::roce::Roce;
use crate::shm::Shm;
use uhca_hal::direct::Direct;
use uhca_hal::receipt::Inquiry;
use uhca_hal::{Arrival, LocalPeers, Memory, Port, Queue, Route, RouteLimits, TxError};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Medium {
    Shm = 1,
    Wire,
    /// By RoCE although the peer is local.
    Loopback,
    /// To a group, whose members may be anywhere.
    Both,
}

/// Decides which medium the packets on a path take.
#[derive(Clone)]
pub struct Policy {
    pub directory: Arc<Page>,
    /// Whether local peers are reached by RoCE too.
    pub prefers_wire: bool,
}

pub struct Switch {
    pub shm: Shm,
    pub roce: Roce,
    pub policy: Policy,
}

impl Switch {
    #[inline]
    fn medium(&mut self, route: &mut Route) -> Medium {
        match route.memo[1] {
            1 => Medium::Shm,
            2 => Medium::Wire,
            3 => Medium::Loopback,
            4 => Medium::Both,
            _ => {
                let medium = self.policy.choose(&route.port, &route.path);
                route.memo[1] = medium as u64;
                medium
            }
        }
    }
}

impl Policy {
    /// Whether packets on this path go through a socket.
    pub fn uses_wire(&self, port: &Port, path: &Path) -> bool {
        self.choose(port, path) != Medium::Shm
    }

    fn choose(&self, port: &Port, path: &Path) -> Medium {
        if port.is_infiniband() {
            return Medium::Shm;
        }
        if path.dgid.is_multicast() {
            // IP has no packet with two families, and Linux no IPv6 multicast on lo.
            let ipv6 = path.dgid.ip().is_ipv6();
            let is_routable = path.sgid.ip().is_ipv6() == ipv6 && !(ipv6 && port.is_loopback());
            return match (is_routable, self.prefers_wire) {
                (true, true) => Medium::Wire,
                (true, false) if !port.is_loopback() => Medium::Both,
                _ => Medium::Shm,
            };
        }
        let is_local = Directory(&self.directory).has_gid(&path.dgid.0) || port.has_gid(&path.dgid);
        match (is_local, self.prefers_wire) {
            (true, false) => Medium::Shm,
            (true, true) => Medium::Loopback,
            (false, _) => Medium::Wire,
        }
    }
}

impl Queue for Switch {
    #[inline(always)]
    fn route_limits(&mut self, route: &mut Route) -> RouteLimits {
        if self.medium(route) == Medium::Shm {
            self.shm.route_limits(route)
        } else {
            self.roce.route_limits(route)
        }
    }

    #[inline]
    fn transmit(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        match self.medium(route) {
            Medium::Shm => self.shm.transmit(route, header, payload),
            Medium::Wire => self.roce.transmit(route, header, payload),
            Medium::Loopback => self.roce.transmit_locally(route, header, payload),
            Medium::Both if header.destination != Qpn::MULTICAST => Err(TxError::NoRoute),
            Medium::Both => {
                // The members are looked up first, since an error must mean that no copy has left.
                let members = self.shm.members(route, header)?;
                self.roce.transmit(route, header, payload)?;
                self.shm.multicast(&members, route, header, payload)
            }
        }
    }

    #[inline(always)]
    fn transmit_at_once(&mut self, route: &mut Route, header: &Header, payload: Memory) -> bool {
        route.memo[1] == Medium::Shm as u64 && self.shm.transmit_at_once(route, header, payload)
    }

    fn transmit_corrupt(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        match self.medium(route) {
            Medium::Shm => return self.shm.transmit_corrupt(route, header, payload),
            Medium::Wire => self.roce.transmit(route, header, payload)?,
            Medium::Loopback => self.roce.transmit_locally(route, header, payload)?,
            Medium::Both if header.destination != Qpn::MULTICAST => return Err(TxError::NoRoute),
            Medium::Both => {
                self.shm.members(route, header)?;
                self.roce.transmit(route, header, payload)?;
                // The copy for the wire is staged, so the packet must not be offered again.
                let _ = self.shm.transmit_corrupt(route, header, payload);
            }
        }
        self.roce.corrupt_last();
        Ok(())
    }

    fn is_resolved(&mut self, route: &mut Route, header: &Header) -> bool {
        match self.medium(route) {
            Medium::Shm => self.shm.is_resolved(route, header),
            Medium::Both if header.destination == Qpn::MULTICAST => {
                self.shm.is_resolved(route, header)
            }
            Medium::Wire | Medium::Loopback | Medium::Both => true,
        }
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.shm.flush();
        self.roce.flush();
    }

    #[inline(always)]
    fn receive(&mut self, deliver: &mut impl FnMut(&Arrival)) -> bool {
        // Only shared memory is quick enough to gain from a `deliver` that is inlined.
        let any = self.shm.receive(deliver);
        let mut deliver: &mut dyn FnMut(&Arrival) = deliver;
        any | (self.roce.is_listening() && self.roce.receive(&mut deliver))
    }

    fn arm(&mut self, wake: bool) {
        self.shm.arm(wake);
        self.roce.arm(wake);
    }

    fn woken(&mut self, token: u32) {
        self.roce.woken(token);
    }

    #[inline(always)]
    fn direct(&mut self, route: &mut Route, peer: Qpn) -> Option<&mut dyn Direct> {
        if self.medium(route) == Medium::Shm { self.shm.direct(route, peer) } else { None }
    }

    fn inquire(&mut self, route: &mut Route, peer: Qpn) -> Inquiry {
        if self.medium(route) == Medium::Shm {
            self.shm.inquire(route, peer)
        } else {
            Inquiry::default()
        }
    }

    fn mark_backlog(&mut self) {
        self.shm.mark_backlog();
        self.roce.mark_backlog();
    }

    fn has_backlog(&self) -> bool {
        self.shm.has_backlog() || self.roce.has_backlog()
    }

    #[inline(always)]
    fn local_peers(&mut self) -> Option<&mut dyn LocalPeers> {
        Some(&mut self.shm)
    }
}
