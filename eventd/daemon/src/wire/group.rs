//! The sockets on RoCE's UDP port of one netdev and one address family.
//!
//! They form an `SO_REUSEPORT` group, whose BPF program picks a socket by the block of the
//! destination QP number. The kernel renumbers a group when a member closes, so the daemon keeps
//! every socket for as long as the group lasts, and only lends them out. A vault
//! keeps them all, in their order, when the daemon dies.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use libc::SOL_SOCKET;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};
use serde::{Deserialize, Serialize};
use uhca_ipc::udp;
use uhca_ipc::vault::Vault;
use uhca_pages::device::DeviceId;
use uhca_pages::directory::EndpointId;

use super::relay::{RECEIVE_BUFFER, Relay};
use super::steering::Steering;
use crate::endpoints::Endpoints;
use crate::os::watch::Watched;
use crate::peer::User;
use crate::quota::Claim;
use crate::state::Row;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupKey {
    pub ifindex: u32,
    pub ipv6: bool,
}

impl GroupKey {
    fn bound(self, address: IpAddr, udp_port: u16, shared: bool) -> nix::Result<OwnedFd> {
        let socket = udp::socket(self.ipv6)?;
        udp::set(&socket, SOL_SOCKET, libc::SO_BINDTOIFINDEX, self.ifindex as i32)?;
        udp::set(&socket, SOL_SOCKET, libc::SO_REUSEPORT, shared.into())?;
        udp::set(&socket, SOL_SOCKET, libc::SO_RCVBUF, RECEIVE_BUFFER)?;
        let address = match address {
            IpAddr::V4(ip) => {
                udp::set(&socket, libc::IPPROTO_IP, libc::IP_MULTICAST_ALL, 0)?;
                SocketAddr::from((ip, udp_port))
            }
            IpAddr::V6(ip) => {
                udp::set(&socket, libc::IPPROTO_IPV6, libc::IPV6_MULTICAST_ALL, 0)?;
                // RoCE devices leave the UDP checksum at zero.
                udp::set(&socket, libc::SOL_UDP, libc::UDP_NO_CHECK6_RX, 1)?;
                SocketAddrV6::new(ip, udp_port, 0, self.ifindex).into()
            }
        };
        udp::bind(&socket, address).map(|()| socket)
    }

    /// Fails if anyone has the port. A socket that is ready to share would not: it would join the
    /// group of another daemon of the same user.
    pub fn check_free(self, udp_port: u16) -> nix::Result<()> {
        self.bound(udp::any(self.ipv6), udp_port, false).map(drop)
    }

    /// Whether this is a netdev other than lo, whose index is always 1.
    pub fn is_on_a_network(self) -> bool {
        self.ifindex > 1
    }

    /// Opens the daemon's own member, through which it also sends.
    pub fn first(self, udp_port: u16) -> nix::Result<OwnedFd> {
        let socket = self.member(udp_port)?;
        if self.ipv6 {
            udp::set(&socket, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
        } else {
            udp::set(&socket, libc::IPPROTO_IP, libc::IP_PKTINFO, 1)?;
            // This makes the identification field 0, which the ICRC counts on.
            udp::set(&socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
        }
        Ok(socket)
    }

    pub fn member(self, udp_port: u16) -> nix::Result<OwnedFd> {
        self.bound(udp::any(self.ipv6), udp_port, true)
    }

    /// Opens a socket that gets one multicast group's packets, outside the group of sockets. Its borrower
    /// joins the group, since that waits for the RTNL lock.
    pub fn subscriber(self, group: IpAddr, udp_port: u16) -> nix::Result<OwnedFd> {
        self.bound(group, udp_port, true)
    }
}

/// A row of `sockets.jsonl`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SavedGroup {
    pub ifindex: u32,
    pub ipv6: bool,
    pub udp_port: u16,
    pub device: u32,
    pub port: u8,
    /// The inode of the daemon's own socket.
    pub first: u64,
    /// Each other socket has a user, and the endpoint that has borrowed it.
    pub loans: Vec<(u32, Option<u64>)>,
}

impl Row for SavedGroup {
    type Key = GroupKey;

    fn key(&self) -> GroupKey {
        GroupKey { ifindex: self.ifindex, ipv6: self.ipv6 }
    }
}

struct Member {
    socket: OwnedFd,
    /// A borrower may have kept a copy, so a socket only ever serves one user.
    user: User,
    borrower: Option<EndpointId>,
    relay: Option<Relay>,
    /// A socket of the last daemon has none.
    _claim: Option<Claim>,
}

pub struct SocketGroup {
    /// The group's first socket, which gets the packets that are no endpoint's.
    pub qp1_socket: Watched<OwnedFd>,
    members: Vec<Member>,
    udp_port: u16,
    /// Dropped packets are counted against this port, for which the group was last opened.
    pub port: (DeviceId, u8),
    /// The vault has every socket of the group, or there is no vault.
    vault: Option<Vault>,
}

pub fn inode(socket: &OwnedFd) -> u64 {
    nix::sys::stat::fstat(socket).map_or(0, |status| status.st_ino)
}

/// A vault that lacks a socket would mislead the next daemon about the others' indexes.
fn deposit(vault: &mut Option<Vault>, socket: &OwnedFd) {
    if let Some(Err(error)) = vault.as_ref().map(|vault| vault.add(socket.as_fd())) {
        tracing::warn!("a restart will interrupt RoCE, since a socket cannot be kept: {error}");
        empty(vault);
    }
}

fn empty(vault: &mut Option<Vault>) {
    if let Some(vault) = vault.take() {
        vault.empty();
    }
}

impl SocketGroup {
    pub fn new(qp1_socket: Watched<OwnedFd>, udp_port: u16, port: (DeviceId, u8)) -> Self {
        let mut vault = Vault::new().ok();
        deposit(&mut vault, &qp1_socket);
        if let Some(vault) = &vault {
            crate::os::systemd::store(vault.as_fd());
        }
        Self { qp1_socket, members: Vec::new(), udp_port, port, vault }
    }

    pub fn taken_over(
        qp1_socket: Watched<OwnedFd>,
        others: impl Iterator<Item = OwnedFd>,
        vault: Vault,
        saved: &SavedGroup,
    ) -> Self {
        // A socket that the state file lacks was never lent.
        let unlent = std::iter::repeat((nix::unistd::geteuid().as_raw(), None));
        let member = |(socket, (user, borrower)): (_, (_, Option<_>))| Member {
            socket,
            user: User::with_id(user),
            borrower: borrower.map(EndpointId),
            relay: None,
            _claim: None,
        };
        let members = others.zip(saved.loans.iter().copied().chain(unlent)).map(member).collect();
        Self {
            qp1_socket,
            members,
            udp_port: saved.udp_port,
            port: (DeviceId(saved.device), saved.port),
            vault: Some(vault),
        }
    }

    pub fn saved(&self, key: GroupKey) -> SavedGroup {
        let (device, port) = self.port;
        let members = self.members.iter().map(|it| (it.user.id(), it.borrower.map(|id| id.0)));
        SavedGroup {
            ifindex: key.ifindex,
            ipv6: key.ipv6,
            udp_port: self.udp_port,
            device: device.0,
            port,
            first: inode(&self.qp1_socket),
            loans: members.collect(),
        }
    }

    pub fn vault(&self) -> Option<BorrowedFd<'_>> {
        self.vault.as_ref().map(AsFd::as_fd)
    }

    /// Makes sure that dropping the group frees the port, although a process may still hold the vault.
    pub fn empty_vault(&mut self) {
        empty(&mut self.vault);
    }

    pub fn lend(
        &mut self,
        to: EndpointId,
        user: User,
        make: impl FnOnce() -> nix::Result<(OwnedFd, Claim)>,
    ) -> nix::Result<OwnedFd> {
        let own = self.members.iter().position(|member| member.borrower == Some(to));
        let free = || {
            self.members
                .iter()
                .position(|member| member.borrower.is_none() && member.user.is_same_as(user))
        };
        let index = match own.or_else(free) {
            Some(index) => index,
            None => {
                let (socket, claim) = make()?;
                // Without the lock, the borrower could give the group a program that steers all packets to it.
                udp::set(&socket, SOL_SOCKET, libc::SO_LOCK_FILTER, 1)?;
                deposit(&mut self.vault, &socket);
                self.members.push(Member {
                    socket,
                    user,
                    borrower: None,
                    relay: None,
                    _claim: Some(claim),
                });
                self.members.len() - 1
            }
        };
        let member = &mut self.members[index];
        if member.borrower.replace(to).is_none() {
            // What waits there was for the last borrower.
            while recv(member.socket.as_raw_fd(), &mut [], MsgFlags::MSG_DONTWAIT).is_ok() {}
        }
        member.socket.try_clone().map_err(|_| Errno::EMFILE)
    }

    /// Keeps the relay of a socket that has been lent, in the place of any earlier one.
    pub fn set_relay(&mut self, of: EndpointId, relay: Option<Relay>) {
        if let Some(member) = self.members.iter_mut().find(|member| member.borrower == Some(of)) {
            member.relay = relay;
        }
    }

    /// Takes back the sockets of endpoints that have gone, and says whether any is still lent.
    pub fn reclaim(&mut self, exists: impl Fn(EndpointId) -> bool) -> bool {
        for member in self.members.iter_mut().filter(|it| !it.borrower.is_some_and(&exists)) {
            member.borrower = None;
            member.relay = None;
        }
        self.members.iter().any(|member| member.borrower.is_some())
    }

    /// Makes each borrower's blocks lead to its socket.
    pub fn steer(&self, endpoints: &Endpoints) -> nix::Result<()> {
        let mut program = Steering::default();
        for (index, member) in (1..).zip(&self.members) {
            if let Some(id) = member.borrower {
                program.blocks.extend(endpoints.blocks(id).map(|block| (block, index)));
                program.domains.extend(endpoints.domain_blocks(id).map(|block| (block, index)));
            }
        }
        udp::attach(&self.qp1_socket.as_fd(), libc::SO_ATTACH_REUSEPORT_CBPF, &program.compile())
    }
}
