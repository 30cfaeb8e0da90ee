//! The XRC domains: which file names each, and which connections are its members.
//!
//! A domain's page is open to all its members, so each user has domains of its own. That is also
//! why a client's word is taken for an inode: `fstat` could wait for a FUSE server.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use nix::errno::Errno;
use uhca_control::message::Reply;
use uhca_control::xrc::{Membership, XrcRequest};
use uhca_pages::directory::{Block, EndpointId};
use uhca_pages::shared::{Page, Rights};
use uhca_pages::xrc::DomainPage;

use crate::caller::Caller;
use crate::endpoints::{DomainName, Endpoints};
use crate::os::client_fd::{ClientFd, exactly};
use crate::peer::{ConnectionId, User};
use crate::quota::{Claim, Resource};
use crate::refusal::{Refusal, Result};

struct Domain {
    name: DomainName,
    user: User,
    page: Page,
    file: OwnedFd,
    /// The first member's endpoint stands in the directory as the owner of the QP numbers.
    members: BTreeMap<ConnectionId, EndpointId>,
    _claims: [Claim; 2],
}

#[derive(Default)]
pub struct XrcDomains(HashMap<Block, Domain>);

fn name_of(membership: Membership) -> DomainName {
    DomainName { device: membership.device.0, inode: membership.inode }
}

fn claims(caller: &Caller) -> Result<[Claim; 2]> {
    Ok([caller.account.claim(Resource::Blocks, 1)?, caller.account.claim(Resource::Files, 1)?])
}

impl XrcDomains {
    pub fn call(
        &mut self,
        caller: &Caller,
        request: XrcRequest,
        fds: Vec<ClientFd>,
        endpoints: &mut Endpoints,
    ) -> Result<(Reply, Option<OwnedFd>)> {
        match request {
            XrcRequest::Open { membership, creates, is_exclusive } => {
                endpoints.check_owner(caller.id, membership.endpoint)?;
                let found = self.find(caller.user, name_of(membership), endpoints)?;
                // The errors are those of the kernel's `ib_uverbs_open_xrcd`.
                let (block, file) = match found {
                    Some(_) if is_exclusive => {
                        let reason = "the file has an XRC domain, and O_EXCL is set";
                        return Err(Refusal::new(Errno::EINVAL, reason));
                    }
                    None if membership.inode.is_some() && !creates => {
                        let reason = "the file has no XRC domain, and O_CREAT is not set";
                        return Err(Refusal::new(Errno::EAGAIN, reason));
                    }
                    Some(block) if self.0[&block].members.contains_key(&caller.id) => {
                        return Ok((Reply::Block(block), None));
                    }
                    Some(block) => (block, share(&self.0[&block].file)?),
                    None => self.create(caller, membership, endpoints)?,
                };
                self.add_member(block, caller.id, membership.endpoint, endpoints);
                Ok((Reply::Block(block), Some(file)))
            }
            XrcRequest::Rejoin { membership, domain } => {
                let [file] = exactly(fds)?;
                endpoints.check_owner(caller.id, membership.endpoint)?;
                if !self.0.get(&domain).is_some_and(|it| it.user.is_same_as(caller.user)) {
                    self.take_back(caller, membership, domain, file.sealed_memory()?, endpoints)?;
                }
                self.add_member(domain, caller.id, membership.endpoint, endpoints);
                Ok((Reply::Done, None))
            }
            XrcRequest::Leave { domain } => {
                self.remove_member(domain, caller.id, endpoints);
                Ok((Reply::Done, None))
            }
        }
    }

    fn named(&self, user: User, name: DomainName) -> Option<Block> {
        name.inode?;
        let is_it = |domain: &Domain| domain.name == name && domain.user.is_same_as(user);
        self.0.iter().find(|(_, domain)| is_it(domain)).map(|(block, _)| *block)
    }

    fn find(&self, user: User, name: DomainName, endpoints: &Endpoints) -> Result<Option<Block>> {
        let found = self.named(user, name);
        if found.is_none() && endpoints.expects_domain(user, name, Instant::now()) {
            let reason = "the XRC domain's processes have not returned since the daemon's restart";
            return Err(Refusal::new(Errno::EBUSY, reason));
        }
        Ok(found)
    }

    fn create(
        &mut self,
        caller: &Caller,
        membership: Membership,
        endpoints: &mut Endpoints,
    ) -> Result<(Block, OwnedFd)> {
        let _claims = claims(caller)?;
        let (page, file) = Page::create("uhca-xrcd", DomainPage::WORDS, Rights::ReadWrite)
            .map_err(Refusal::failed("make a page"))?;
        let shared = share(&file)?;
        let block = endpoints.take_block()?;
        let name = name_of(membership);
        let members = BTreeMap::new();
        self.0.insert(block, Domain { name, user: caller.user, page, file, members, _claims });
        Ok((block, shared))
    }

    fn take_back(
        &mut self,
        caller: &Caller,
        membership: Membership,
        block: Block,
        file: OwnedFd,
        endpoints: &mut Endpoints,
    ) -> Result<()> {
        let _claims = claims(caller)?;
        let page = Page::open(file.as_fd(), DomainPage::WORDS, Rights::ReadWrite)
            .map_err(Refusal::failed("map the XRC domain's page"))?;
        endpoints.take_domain_block_back(caller.user, block)?;
        // No daemon was there to see a member end.
        DomainPage(&page).announce_lost_member();
        let mut name = name_of(membership);
        // If all members were stopped for long, the file may name a new domain by now.
        if self.named(caller.user, name).is_some() {
            name.inode = None;
        }
        let members = BTreeMap::new();
        self.0.insert(block, Domain { name, user: caller.user, page, file, members, _claims });
        Ok(())
    }

    fn add_member(
        &mut self,
        block: Block,
        member: ConnectionId,
        endpoint: EndpointId,
        endpoints: &mut Endpoints,
    ) {
        self.0.entry(block).and_modify(|domain| _ = domain.members.insert(member, endpoint));
        self.publish(block, endpoints);
    }

    fn remove_member(&mut self, block: Block, member: ConnectionId, endpoints: &mut Endpoints) {
        if self.0.get_mut(&block).is_some_and(|it| it.members.remove(&member).is_some()) {
            self.publish(block, endpoints);
        }
    }

    /// Enters the domain's first member into the directory, or ends a domain that has none.
    fn publish(&mut self, block: Block, endpoints: &mut Endpoints) {
        let domain = &self.0[&block];
        match domain.members.values().next() {
            Some(&home) => endpoints.assign_to_domain(block, domain.name, domain.user, home),
            None => {
                self.0.remove(&block);
                endpoints.free_domain_block(block);
            }
        }
    }

    pub fn release_connection(&mut self, id: ConnectionId, endpoints: &mut Endpoints) {
        let joined = self.0.iter().filter(|(_, domain)| domain.members.contains_key(&id));
        for block in joined.map(|(block, _)| *block).collect::<Vec<_>>() {
            DomainPage(&self.0[&block].page).announce_lost_member();
            self.remove_member(block, id, endpoints);
        }
    }
}

fn share(file: &OwnedFd) -> Result<OwnedFd> {
    file.try_clone().map_err(Refusal::failed("share a page"))
}
