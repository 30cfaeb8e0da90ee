//! Taking over the sockets of the last daemon, which its clients have kept open in a vault.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::AddressFamily;
use uhca_control::message::Listen;
use uhca_ipc::vault::Vault;

use super::group::{SavedGroup, SocketGroup, inode};
use super::service::{Output, Wire};
use crate::caller::Caller;
use crate::endpoints::Endpoints;
use crate::os::client_fd::ClientFd;
use crate::os::watch::Wake;
use crate::refusal::{Refusal, Result};
use crate::state::{Changes, LogFile, Persistent, Row, Table};

/// How often the daemon looks whether the last daemon's sockets have all been closed.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A vault gives access to all users' packets, so only an administrator may hold it.
fn check_vault_access(caller: &Caller) -> Result<()> {
    if caller.user.is_admin() {
        return Ok(());
    }
    Err(Refusal::new(Errno::EPERM, "only root and the daemon's user keep its sockets"))
}

impl Wire {
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        if self.awaited.is_empty() { self.retry_at } else { Some(now + CHECK_INTERVAL) }
    }

    pub fn share_vault(&self, caller: &Caller, what: Listen) -> Result<OwnedFd> {
        check_vault_access(caller)?;
        let (key, _) = self.key_of(&what)?;
        let vault = self.groups.get(&key).and_then(SocketGroup::vault);
        let vault = vault.ok_or_else(|| Refusal::new(Errno::ENOENT, "the port has no vault"))?;
        vault.try_clone_to_owned().map_err(Refusal::failed("share its sockets"))
    }

    pub fn return_vault(
        &mut self,
        caller: &Caller,
        vault: ClientFd,
        endpoints: &Endpoints,
    ) -> Result<()> {
        check_vault_access(caller)?;
        // Another client may have brought it already.
        if !self.awaited.is_empty() {
            self.take_over(vault.trusted_socket(AddressFamily::Unix)?, endpoints)?;
        }
        Ok(())
    }

    /// Takes a vault from the service manager, since a system daemon's clients get none.
    pub fn take_stored_vault(&mut self, vault: OwnedFd, endpoints: &Endpoints) {
        match self.take_over(vault, endpoints) {
            Ok(Some(useless)) => useless.empty(),
            Ok(None) => {}
            Err(refusal) => tracing::warn!("{}", refusal.into_reason()),
        }
    }

    /// Gives the vault back if it is none that is awaited.
    fn take_over(&mut self, vault: OwnedFd, endpoints: &Endpoints) -> Result<Option<Vault>> {
        let (vault, files) = Vault::open(vault).map_err(Refusal::failed("open a vault"))?;
        let mut files = files.into_iter();
        let Some(first) = files.next() else { return Ok(Some(vault)) };
        let is_meant = |it: &&SavedGroup| it.first == inode(&first) && it.udp_port == self.udp_port;
        let Some(saved) = self.awaited.values().find(is_meant) else { return Ok(Some(vault)) };
        let key = saved.key();
        let first = self.watcher.watch(first, Wake::Qp1 { ifindex: key.ifindex, ipv6: key.ipv6 });
        let first = first.map_err(Refusal::failed("watch a socket"))?;
        self.groups.insert(key, SocketGroup::taken_over(first, files, vault, saved));
        self.awaited.remove(&key);
        self.open_qp1();
        self.steer(endpoints);
        self.outputs.push_once(Output::ListenAgain);
        Ok(None)
    }
}

impl Persistent for Wire {
    fn log_file(&self) -> LogFile {
        LogFile::new("sockets.jsonl")
    }

    fn restore(&mut self, log: &[u8], _: Instant) -> anyhow::Result<()> {
        for group in Table::<SavedGroup>::parse(log)? {
            self.awaited.insert(group.key(), group.clone());
            self.saved.put(group);
        }
        Ok(())
    }

    fn take_changes(&mut self) -> Changes {
        self.saved.take_changes()
    }

    fn snapshot(&mut self) -> Option<Vec<u8>> {
        Some(self.saved.snapshot())
    }
}
