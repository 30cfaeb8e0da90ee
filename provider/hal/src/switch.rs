//! The choice of path: shared memory to peers on this daemon, RoCE v2 to all others. An
//! InfiniBand subnet lies within one daemon.

use uhca_wire::{Gid, Header, Path, Qpn};

use crate::direct::{Direct, Scope};
use crate::receipt::Inquiry;
use crate::roce::Roce;
use crate::shm::Shm;
use crate::{Arrival, Backend, Memory, Port, Profile, Refusal, Route};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Way {
    Shm = 1,
    Wire,
    /// By RoCE although the peer is local.
    Loopback,
    /// To a group, whose members may be anywhere.
    Both,
}

/// Says whether a GID belongs to a port of this daemon.
pub type Locator = Box<dyn FnMut(Gid) -> bool + Send>;

pub struct Switch {
    pub shm: Shm,
    pub roce: Roce,
    is_local: Locator,
    /// Whether local peers are reached by RoCE too.
    prefers_wire: bool,
}

impl Switch {
    pub fn new(shm: Shm, roce: Roce, is_local: Locator, prefers_wire: bool) -> Self {
        Self { shm, roce, is_local, prefers_wire }
    }

    /// Notes all that has arrived by now. [`Self::has_backlog`] then says whether
    /// [`Backend::receive`] has yet to deliver some of it.
    pub fn mark_backlog(&mut self) {
        self.shm.mark_backlog();
        self.roce.mark_backlog();
    }

    pub fn has_backlog(&self) -> bool {
        self.shm.has_backlog() || self.roce.has_backlog()
    }

    /// Whether packets on this path go through a socket.
    pub fn uses_wire(&mut self, port: &Port, path: &Path) -> bool {
        self.choose(port, path) != Way::Shm
    }

    #[inline]
    fn way(&mut self, route: &mut Route) -> Way {
        match route.memo[1] {
            1 => Way::Shm,
            2 => Way::Wire,
            3 => Way::Loopback,
            4 => Way::Both,
            _ => {
                let way = self.choose(&route.port, &route.path);
                route.memo[1] = way as u64;
                way
            }
        }
    }

    fn choose(&mut self, port: &Port, path: &Path) -> Way {
        if port.is_infiniband() {
            return Way::Shm;
        }
        if path.dgid.is_multicast() {
            // IP has no packet with two families, and Linux no IPv6 multicast on lo.
            let ipv6 = path.dgid.ip().is_ipv6();
            let is_routable = path.sgid.ip().is_ipv6() == ipv6 && !(ipv6 && port.is_loopback());
            return match (is_routable, self.prefers_wire) {
                (true, true) => Way::Wire,
                (true, false) if !port.is_loopback() => Way::Both,
                _ => Way::Shm,
            };
        }
        match (port.has_gid(&path.dgid) || (self.is_local)(path.dgid), self.prefers_wire) {
            (true, false) => Way::Shm,
            (true, true) => Way::Loopback,
            (false, _) => Way::Wire,
        }
    }
}

impl Backend for Switch {
    #[inline]
    fn profile(&mut self, route: &mut Route) -> Profile {
        if self.way(route) == Way::Shm { self.shm.profile(route) } else { self.roce.profile(route) }
    }

    #[inline]
    fn transmit(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), Refusal> {
        match self.way(route) {
            Way::Shm => self.shm.transmit(route, header, payload),
            Way::Wire => self.roce.transmit(route, header, payload),
            Way::Loopback => self.roce.transmit_locally(route, header, payload),
            Way::Both if header.destination != Qpn::MULTICAST => Err(Refusal::NoRoute),
            Way::Both => {
                self.roce.transmit(route, header, payload)?;
                self.shm.transmit(route, header, payload)
            }
        }
    }

    #[inline]
    fn flush(&mut self) {
        self.shm.flush();
        self.roce.flush();
    }

    #[inline]
    fn receive(&mut self, deliver: &mut impl FnMut(&Arrival)) -> bool {
        self.shm.receive(deliver) | self.roce.receive(deliver)
    }

    fn arm(&mut self, wake: bool) {
        self.shm.arm(wake);
        self.roce.arm(wake);
    }

    fn woken(&mut self, token: u32) {
        self.roce.woken(token);
    }

    #[inline]
    fn direct(&mut self, route: &mut Route, peer: Qpn) -> Option<&mut dyn Direct> {
        if self.way(route) == Way::Shm { self.shm.direct(route, peer) } else { None }
    }

    fn inquire(&mut self, route: &mut Route, peer: Qpn) -> Inquiry {
        if self.way(route) == Way::Shm { self.shm.inquire(route, peer) } else { Inquiry::default() }
    }

    fn retract(&mut self, scope: Scope) {
        self.shm.retract(scope);
    }

    fn expects_work(&mut self) -> bool {
        self.shm.expects_work()
    }

    fn prod(&mut self) -> bool {
        self.shm.prod()
    }
}
