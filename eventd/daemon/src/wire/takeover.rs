//! Taking over the sockets of the last daemon, which its clients have kept open in a vault.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::AddressFamily;
use uhca_control::device::DeviceId;
use uhca_control::message::Listen;
use uhca_ipc::vault::Vault;

use super::sockets::{Sockets, inode};
use super::{Place, Wire};
use crate::client_fd::ClientFd;
use crate::connection::ConnectionId;
use crate::refusal::{Refusal, Result};
use crate::server::Daemon;
use crate::state::format;
use crate::watch::Wake;

/// How often the daemon looks whether the last daemon's sockets have all been closed.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

impl Wire {
    pub fn new(inherited: &[format::SocketGroup]) -> Self {
        let place = |it: &format::SocketGroup| Place { ifindex: it.ifindex, ipv6: it.ipv6 };
        let awaited = inherited.iter().map(|group| (place(group), group.clone())).collect();
        Self { awaited, ..Self::default() }
    }

    pub fn saved(&self) -> Vec<format::SocketGroup> {
        let open = self.places.iter().map(|(place, (sockets, port))| sockets.saved(*place, *port));
        open.chain(self.awaited.values().cloned()).collect()
    }

    pub fn deadline(&self) -> Option<Instant> {
        (!self.awaited.is_empty()).then(|| Instant::now() + LOOK_INTERVAL).or(self.retry_at)
    }
}

impl Daemon {
    /// A vault gives access to all users' packets, so only an administrator may hold it.
    fn check_keeper(&mut self, id: ConnectionId) -> Result<()> {
        let reason = "only root and the daemon's user keep its sockets";
        self.connection(id).user.is_admin().then_some(()).ok_or(Refusal::new(Errno::EPERM, reason))
    }

    pub(crate) fn share_vault(&mut self, id: ConnectionId, what: Listen) -> Result<OwnedFd> {
        self.check_keeper(id)?;
        let (place, _) = self.place(what.device, what.port, what.ipv6)?;
        let vault = self.wire.places.get(&place).and_then(|(sockets, _)| sockets.vault());
        let vault = vault.ok_or_else(|| Refusal::new(Errno::ENOENT, "the port has no vault"))?;
        vault.try_clone_to_owned().map_err(Refusal::failed("share its sockets"))
    }

    pub(crate) fn return_vault(&mut self, id: ConnectionId, vault: ClientFd) -> Result<()> {
        self.check_keeper(id)?;
        // Another client may have brought it already.
        if self.wire.awaited.is_empty() {
            return Ok(());
        }
        self.take_over(vault.trusted_socket(AddressFamily::Unix)?).map(drop)
    }

    /// A system daemon's clients are not trusted with vaults, so the service manager keeps them.
    pub(crate) fn take_stored_vaults(&mut self) {
        for vault in crate::service::take_stored() {
            match self.take_over(vault) {
                Ok(useless) => useless.into_iter().for_each(Vault::empty),
                Err(refusal) => tracing::warn!("{}", refusal.into_reason()),
            }
        }
    }

    /// Gives the vault back if it is none that is awaited.
    fn take_over(&mut self, vault: OwnedFd) -> Result<Option<Vault>> {
        let (vault, files) = Vault::open(vault).map_err(Refusal::failed("open a vault"))?;
        let (mut files, udp_port) = (files.into_iter(), self.endpoints.directory().udp_port());
        let Some(strays) = files.next() else { return Ok(Some(vault)) };
        let wanted = (inode(&strays), udp_port);
        let found = self.wire.awaited.iter().find(|(_, it)| (it.first, it.udp_port) == wanted);
        let Some((&place, saved)) = found else { return Ok(Some(vault)) };
        let strays = (self.watcher.watch(strays, Wake::Strays(place)))
            .map_err(Refusal::failed("watch a socket"))?;
        let sockets = Sockets::taken_over(strays, files, vault, saved);
        self.wire.places.insert(place, (sockets, (DeviceId(saved.device), saved.port)));
        self.wire.awaited.remove(&place);
        self.open_qp1();
        self.steer();
        self.ask_to_listen_again();
        Ok(None)
    }

    /// Starts afresh wherever no socket of the last daemon, or of whoever had the port, is left.
    pub(crate) fn look_for_freed_ports(&mut self) {
        let udp_port = self.endpoints.directory().udp_port();
        let before = self.wire.awaited.len();
        self.wire.awaited.retain(|place, _| {
            self.wire.netdevs.contains(&place.ifindex) && place.check_free(udp_port).is_err()
        });
        if self.wire.awaited.len() < before {
            self.wire.has_changed = true;
            self.open_qp1();
            self.ask_to_listen_again();
        } else if self.wire.retry_at.is_some_and(|time| time <= Instant::now()) {
            self.open_qp1();
        }
    }
}
