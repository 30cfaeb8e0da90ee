//! Which UDP sockets an endpoint receives through.
//!
//! A port listens once a QP on it may hear from outside the daemon: one that is connected to a
//! remote address, or a datagram QP on a real network. So programs that keep to one host open no
//! network port, and do not mind if another has taken it. An InfiniBand port never listens.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_control::message::{Listen, Reply, Request};
use uhca_control::restart::RestartRequest;
use uhca_drivers::switch::Switch;
use uhca_hal::{Port, QueueHandle};
use uhca_ipc::client::Error;
use uhca_ipc::udp;
use uhca_wire::Gid;

use crate::client::{self, Attachment, Session};
use crate::process::fork;

/// How long a QP waits for the last daemon's clients to bring its sockets back, and each pause.
const RESTART_WAIT: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(10);

/// How much a QP depends on the wire, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// The QP needs the wire only if a local peer forces it.
    IfForced,
    /// Remote peers may send to the QP.
    Wanted,
    /// The QP cannot work without the wire.
    Required,
}

/// A socket that the queue should have.
struct Socket {
    port: Port,
    need: Need,
    /// The netdev that the socket is bound to, and the queue's number for it.
    open: Option<(u32, usize)>,
}

/// The daemon that supplies the sockets, and the queue that receives through them.
struct SocketContext {
    session: Arc<Session>,
    attachment: Arc<Attachment>,
    queue: QueueHandle<Switch>,
}

impl SocketContext {
    fn listen(&self, what: Listen) -> Result<(Reply, Vec<OwnedFd>), Error> {
        self.session.call(&Request::Listen { endpoint: self.queue.id(), what }, &[])
    }
}

/// The sockets of one queue.
pub struct Sockets {
    all: HashMap<Listen, Socket>,
    context: SocketContext,
}

impl Socket {
    fn fulfil(&mut self, what: Listen, context: &SocketContext) -> Result<(), Error> {
        let ifindex = self.port.ifindex();
        if self.open.is_some_and(|(bound_to, _)| bound_to != ifindex) {
            self.close(context);
        }
        let is_due = self.need > Need::IfForced || context.attachment.directory().is_wire_forced();
        if self.open.is_none() && is_due && ifindex != 0 {
            self.borrow(what, context)?;
        }
        Ok(())
    }

    /// Gets the socket, in the place of any that it has.
    fn borrow(&mut self, what: Listen, context: &SocketContext) -> Result<(), Error> {
        let ifindex = self.port.ifindex();
        let (reply, mut fds) = context.listen(what)?;
        let socket = fds.pop().ok_or(Error::Unexpected)?;
        fork::withhold_from_children(socket.as_fd());
        let is_relayed = reply == Reply::Relayed;
        if let Some(group) = what.group.filter(|_| !is_relayed) {
            udp::join(&socket, Gid(group).ip(), ifindex)?;
        }
        let former = self.open.take();
        let port = self.port.clone();
        let index = context.queue.with(|Switch { roce, .. }| {
            if let Some((_, index)) = former {
                roce.stop_listening(index);
            }
            match is_relayed {
                true => roce.listen_to_relay(socket, port),
                false => roce.listen(socket, what.ipv6, port),
            }
        });
        self.open = index.transpose()?.map(|index| (ifindex, index));
        if is_relayed {
            return Ok(());
        }
        let request = Request::Restart(RestartRequest::KeepSockets(what));
        let kept = context.session.call_and_keep(&request, &[], |replay, _, fds| {
            let place = (what.device, what.port, what.ipv6);
            for vault in fds.iter() {
                fork::withhold_from_children(vault.as_fd());
            }
            replay.vaults.extend(fds.into_iter().map(|vault| (place, vault)));
            Ok(())
        });
        if let Err(error) = kept {
            log::debug!("this process does not keep RoCE's sockets over a restart: {error}");
        }
        Ok(())
    }

    fn close(&mut self, context: &SocketContext) {
        if let Some((_, index)) = self.open.take() {
            context.queue.with(|queue| queue.roce.stop_listening(index));
        }
    }
}

/// The socket for a port's unicast packets of one family, or for a group's.
pub fn socket_for(port: &Port, ipv6: bool, group: Option<Gid>) -> Listen {
    Listen {
        device: port.id().device,
        port: port.number(),
        ipv6,
        group: group.map(|group| group.0),
    }
}

impl Sockets {
    pub fn new(
        session: &Arc<Session>,
        attachment: &Arc<Attachment>,
        queue: &QueueHandle<Switch>,
    ) -> Self {
        let session = session.clone();
        let attachment = attachment.clone();
        let queue = queue.clone();
        Self { all: HashMap::new(), context: SocketContext { session, attachment, queue } }
    }

    /// Fails only for what is [`Need::Required`], and then tells the user why.
    pub fn ask(&mut self, what: Listen, port: &Port, need: Need) -> Result<(), Errno> {
        if port.is_infiniband() {
            return Ok(());
        }
        let socket =
            self.all.entry(what).or_insert_with(|| Socket { port: port.clone(), need, open: None });
        socket.need = socket.need.max(need);
        let end = Instant::now() + RESTART_WAIT;
        let outcome = loop {
            match socket.fulfil(what, &self.context) {
                Err(error) if error.errno() == libc::EAGAIN && Instant::now() < end => {
                    std::thread::sleep(PAUSE)
                }
                outcome => break outcome,
            }
        };
        match outcome {
            Err(error) if need == Need::Required => return Err(client::report(error)),
            Err(error) => log::warn!("only local peers can be heard: {error}"),
            Ok(()) => {}
        }
        Ok(())
    }

    /// Closes the sockets of devices that have gone, so that their UDP port can be had again.
    pub fn close_removed(&mut self) {
        let removed = self.all.extract_if(|_, socket| socket.port.page().is_removed());
        for (_, mut socket) in removed {
            socket.close(&self.context);
        }
    }

    pub fn close(&mut self, what: Listen) {
        if let Some(mut socket) = self.all.remove(&what) {
            socket.close(&self.context);
        }
    }

    /// A new daemon supplies the same sockets if it has got them back. If not, it can have the port
    /// only when all have been closed.
    pub fn carry_over(&mut self) {
        let mut lost = Vec::new();
        for (what, socket) in self.all.iter_mut().filter(|(_, socket)| socket.open.is_some()) {
            // A group's socket stays open, so that it loses no packet. The daemon still has to
            // open the port, which the request for the unicast socket does.
            let outcome = match what.group {
                None => socket.borrow(*what, &self.context),
                Some(_) => self.context.listen(Listen { group: None, ..*what }).map(drop),
            };
            lost.extend(matches!(outcome, Err(Error::Refused { .. })).then_some(socket));
        }
        for socket in lost {
            socket.close(&self.context);
        }
        self.renew();
    }

    /// A netdev has come or gone, or a local process has begun to force the wire.
    pub fn renew(&mut self) {
        for (what, socket) in &mut self.all {
            if let Err(error) = socket.fulfil(*what, &self.context) {
                log::warn!("only local peers can be heard: {error}");
            }
        }
    }
}
