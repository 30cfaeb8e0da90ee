//! The control path of XRC: domains, their SRQs and their receive QPs. Each ends when its value is
//! dropped, which a forked child must not do.

mod locks;
mod member;
mod users;

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use uhca_control::message::Notice;
use uhca_control::xrc::{Inode, Membership};
use uhca_engine::qp::Change;
use uhca_engine::qp::xrc::XrcSrq;
use uhca_engine::{Cq, Srq};
use uhca_pages::directory::Block;
use uhca_wire::Qpn;

pub use self::member::Device;
use self::member::DomainMember;
pub use self::users::User;
use super::{Adapter, QpError, QpHandle, Shard};
use crate::client::Subscriber;
use crate::process::fork::lock;

/// The domains that a process is a member of.
#[derive(Default)]
struct Domains {
    /// This is held while one is joined or left.
    joining: Mutex<()>,
    /// Each has the number of times that it is open.
    joined: Mutex<HashMap<Block, (Arc<DomainMember>, usize)>>,
}

impl Domains {
    fn get(&self, block: Block) -> Option<Arc<DomainMember>> {
        lock(&self.joined).get(&block).map(|(member, _)| member.clone())
    }
}

impl Subscriber for Domains {
    fn on_notice(&self, _: &Notice, _: &[OwnedFd]) -> io::Result<()> {
        Ok(())
    }
}

/// One `ibv_open_xrcd`.
pub struct OpenDomain {
    adapter: &'static Adapter,
    domains: Arc<Domains>,
    block: Block,
}

impl OpenDomain {
    /// `flags` may have `O_CREAT` and `O_EXCL`. The caller keeps `inode` from being used again.
    pub fn open(
        adapter: &'static Adapter,
        device: Device,
        inode: Option<Inode>,
        flags: i32,
    ) -> Result<Self, Errno> {
        let session = &adapter.session;
        let domains = &session.subscriber(Domains::default)?;
        let home = adapter.choose_shard(1)?;
        let endpoint = lock(adapter.claims(home)?).queue;
        let _joining = lock(&domains.joining);
        let membership = Membership { device: device.id, inode, endpoint };
        let (mut block, mut file) = session.join_domain(membership, flags)?;
        // An earlier call has lost the page on its way, for want of a descriptor.
        if file.is_none() && domains.get(block).is_none() {
            session.leave_domain(block);
            (block, file) = session.join_domain(membership, flags)?;
        }
        if let Some(file) = file {
            let member = DomainMember::start(adapter, home, device, block, file);
            let member = member.inspect_err(|_| session.leave_domain(block))?;
            lock(&domains.joined).insert(block, (member, 0));
        }
        lock(&domains.joined).get_mut(&block).ok_or(Errno::EIO)?.1 += 1;
        Ok(Self { adapter, domains: domains.clone(), block })
    }

    fn member(&self) -> Arc<DomainMember> {
        self.domains.get(self.block).expect("an open domain has been joined")
    }

    /// Changes one of the domain's QPs for all its users.
    pub fn modify_qp(&self, qp: &QpHandle, change: Change) -> Result<(), QpError> {
        // A forked child must not wait for its parent's locks.
        self.adapter.claims(qp.shard)?;
        let member = self.member();
        member.catch_up();
        member.users.locks.while_changing(qp.number, || qp.modify(change))?
    }

    /// The first of the domain's QP numbers, which tells it from the host's other domains.
    pub fn number(&self) -> u32 {
        self.block.first_qpn()
    }
}

impl Drop for OpenDomain {
    fn drop(&mut self) {
        let domains = &self.domains;
        let _joining = lock(&domains.joining);
        let mut joined = lock(&domains.joined);
        let Some((_, count)) = joined.get_mut(&self.block) else { return };
        *count -= 1;
        if *count == 0
            && let Some((member, _)) = joined.remove(&self.block)
        {
            drop(joined);
            member.stop();
            self.adapter.session.leave_domain(self.block);
        }
    }
}

/// An SRQ that the domain's QPs deliver to.
pub struct NumberedSrq {
    pub number: Qpn,
    pub shard: &'static Shard,
    domain: Arc<OpenDomain>,
}

impl NumberedSrq {
    /// Puts the SRQ into one of the shards in `preferred`, if there is any. Its number comes from
    /// that shard's QP numbers, so that the requests for it are steered there.
    pub fn new(
        domain: &Arc<OpenDomain>,
        preferred: u32,
        queue: Arc<Srq>,
        cq: Arc<Cq>,
    ) -> Result<Self, QpError> {
        let adapter = domain.adapter;
        let shard = adapter.choose_shard(preferred)?;
        domain.member().extend_to(shard)?;
        let mut claims = lock(adapter.claims(shard)?);
        let endpoint = claims.queue;
        let number = claims.qpns.take(|| adapter.driver.claim_qpns(endpoint))?;
        let srq = XrcSrq { domain: domain.block, queue, cq };
        let added = shard.with(|endpoint| endpoint.engine.add_srq(number, srq))?;
        added.inspect_err(|_| claims.qpns.give_back(number))?;
        Ok(Self { number, shard, domain: domain.clone() })
    }
}

impl Drop for NumberedSrq {
    fn drop(&mut self) {
        let _ = self.shard.with(|endpoint| {
            endpoint.catch_up();
            endpoint.engine.remove_srq(self.number);
        });
        if let Ok(claims) = self.domain.adapter.claims(self.shard) {
            lock(claims).qpns.give_back(self.number);
        }
    }
}

/// One use of a receive QP.
pub struct ReceiveQp {
    pub handle: QpHandle,
    user: u64,
    domain: Arc<OpenDomain>,
}

impl ReceiveQp {
    /// Opens the QP of this number, or without one makes a QP.
    pub fn new(domain: &Arc<OpenDomain>, number: Option<Qpn>, user: User) -> Result<Self, QpError> {
        let member = domain.member();
        let id = user.id;
        let number = match number {
            Some(number) => member.users.open(number, user).map(|()| number)?,
            None => member.users.create(user)?,
        };
        let handle = QpHandle::of_replica(domain.adapter, member.home, number);
        let qp = Self { handle, user: id, domain: domain.clone() };
        member.home.with(|endpoint| endpoint.engine.replicate(number))??;
        Ok(qp)
    }
}

impl Drop for ReceiveQp {
    fn drop(&mut self) {
        let member = self.domain.member();
        member.catch_up();
        member.users.close(self.handle.number, self.user);
    }
}
