//! Which UDP sockets an endpoint receives through.
//!
//! A port listens once a QP on it may hear from outside the daemon: one that is connected to a
//! remote address, or a datagram QP on a real network. So programs that keep to one host open no
//! network port, and do not mind if another has taken it. An InfiniBand port never listens.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_control::device::DeviceId;
use uhca_control::message::{Listen, Reply, Request};
use uhca_control::restart::RestartRequest;
use uhca_hal::Port;
use uhca_hal::roce::Roce;
use uhca_ipc::client::Error;
use uhca_ipc::udp;
use uhca_wire::Gid;

use super::daemon::Daemon;
use crate::{fork, session};

/// How long a QP waits for the last daemon's clients to bring its sockets back, and each pause.
const PATIENCE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(10);

/// How much a QP depends on the wire, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// Only if a local peer chooses it.
    IfForced,
    /// Others may send to it that way.
    Wanted,
    /// It cannot work without.
    Required,
}

struct Wish {
    port: Port,
    need: Need,
    /// The netdev that the socket is bound to, and the back end's number for it.
    open: Option<(u32, usize)>,
}

#[derive(Default)]
pub struct Listening(HashMap<Listen, Wish>);

impl Wish {
    fn fulfil(&mut self, what: Listen, daemon: &Daemon, roce: &mut Roce) -> Result<(), Error> {
        let ifindex = self.port.ifindex();
        if let Some((_, index)) = self.open.take_if(|(bound_to, _)| *bound_to != ifindex) {
            roce.stop_listening(index);
        }
        let is_due = self.need > Need::IfForced || daemon.directory().is_wire_forced();
        if self.open.is_none() && is_due && ifindex != 0 {
            self.borrow(what, daemon, roce)?;
        }
        Ok(())
    }

    /// Gets the socket, in the place of any that it has.
    fn borrow(&mut self, what: Listen, daemon: &Daemon, roce: &mut Roce) -> Result<(), Error> {
        let ifindex = self.port.ifindex();
        let (reply, mut fds) =
            daemon.call(&Request::Listen { endpoint: daemon.endpoint, what }, &[])?;
        let socket = fds.pop().ok_or(Error::Unexpected)?;
        fork::withhold_from_children(socket.as_fd());
        self.close(roce);
        if reply == Reply::Relayed {
            self.open = Some((ifindex, roce.listen_to_relay(socket, self.port.clone())?));
            return Ok(());
        }
        what.group.map_or(Ok(()), |group| udp::join(&socket, Gid(group).ip(), ifindex))?;
        self.open = Some((ifindex, roce.listen(socket, what.ipv6, self.port.clone())?));
        let request = Request::Restart(RestartRequest::KeepSockets(what));
        let kept = daemon.session.call_and_keep(&request, &[], |standing, _, fds| {
            let place = (what.device, what.port, what.ipv6);
            fds.iter().for_each(|vault| fork::withhold_from_children(vault.as_fd()));
            standing.vaults.extend(fds.into_iter().map(|vault| (place, vault)));
            Ok(())
        });
        if let Err(error) = kept {
            log::debug!("this process does not keep RoCE's sockets over a restart: {error}");
        }
        Ok(())
    }

    fn close(&mut self, roce: &mut Roce) {
        self.open.take().into_iter().for_each(|(_, index)| roce.stop_listening(index));
    }
}

/// The socket for a port's unicast packets of one family, or for a group's.
pub fn socket_for(device: DeviceId, port: &Port, ipv6: bool, group: Option<Gid>) -> Listen {
    Listen { device, port: port.number(), ipv6, group: group.map(|group| group.0) }
}

impl Listening {
    /// Fails only for what is [`Need::Required`], and then tells the user why.
    pub fn ask(
        &mut self,
        what: Listen,
        port: &Port,
        need: Need,
        daemon: &Daemon,
        roce: &mut Roce,
    ) -> Result<(), Errno> {
        if port.is_infiniband() {
            return Ok(());
        }
        let wish =
            self.0.entry(what).or_insert_with(|| Wish { port: port.clone(), need, open: None });
        wish.need = wish.need.max(need);
        let end = Instant::now() + PATIENCE;
        let outcome = loop {
            match wish.fulfil(what, daemon, roce) {
                Err(error) if error.errno() == libc::EAGAIN && Instant::now() < end => {
                    std::thread::sleep(PAUSE)
                }
                outcome => break outcome,
            }
        };
        match outcome {
            Err(error) if need == Need::Required => return Err(session::report(error)),
            Err(error) => log::warn!("only local peers can be heard: {error}"),
            Ok(()) => {}
        }
        Ok(())
    }

    /// Closes the sockets of devices that have gone, so that their UDP port can be had again.
    pub fn forget_removed(&mut self, roce: &mut Roce) {
        let removed = self.0.extract_if(|_, wish| wish.port.page().is_removed());
        removed.for_each(|(_, mut wish)| wish.close(roce));
    }

    pub fn leave(&mut self, group: Gid, roce: &mut Roce) {
        let left = self.0.extract_if(|what, _| what.group == Some(group.0));
        left.for_each(|(_, mut wish)| wish.close(roce));
    }

    /// A new daemon lends the same sockets if it has got them back. If not, it can have the port
    /// only when all have been closed.
    pub fn carry_over(&mut self, daemon: &Daemon, roce: &mut Roce) {
        let mut lost = Vec::new();
        for (what, wish) in self.0.iter_mut().filter(|(_, wish)| wish.open.is_some()) {
            // A subscriber stays as it is, so as to lose nothing. The daemon lends one with it.
            let outcome = match what.group {
                None => wish.borrow(*what, daemon, roce),
                Some(_) => {
                    let what = Listen { group: None, ..*what };
                    daemon.call(&Request::Listen { endpoint: daemon.endpoint, what }, &[]).map(drop)
                }
            };
            lost.extend(matches!(outcome, Err(Error::Refused { .. })).then_some(wish));
        }
        lost.into_iter().for_each(|wish| wish.close(roce));
        self.renew(daemon, roce);
    }

    /// A netdev has come or gone, or a local process has begun to force the wire.
    pub fn renew(&mut self, daemon: &Daemon, roce: &mut Roce) {
        for (what, wish) in &mut self.0 {
            if let Err(error) = wish.fulfil(*what, daemon, roce) {
                log::warn!("only local peers can be heard: {error}");
            }
        }
    }
}
