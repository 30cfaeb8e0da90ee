//! This process as a member of one domain: the shards that answer for it, and the thread that
//! follows what the other members do.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use uhca_engine::qp::xrc::{Domain, Member};
use uhca_hal::Destination;
use uhca_pages::device::{DeviceId, DevicePort};
use uhca_pages::directory::Block;
use uhca_pages::shared::{Page, Rights};
use uhca_pages::xrc::DomainPage;
use uhca_wire::Qpn;

use super::locks::QpLocks;
use super::users::QpUsers;
use crate::client;
use crate::process::boundary;
use crate::process::fork::lock;
use crate::process::thread::Thread;
use crate::runtime::{Adapter, Shard};

/// The device that a domain is on.
#[derive(Clone)]
pub struct Device {
    pub id: DeviceId,
    pub ports: u8,
    pub page: Arc<Page>,
}

pub struct DomainMember {
    pub adapter: &'static Adapter,
    pub users: QpUsers,
    /// This shard has a replica of each receive QP that the process uses.
    pub home: &'static Shard,
    device: Device,
    /// The shards whose engines are in the domain.
    shards: AtomicU32,
    is_ending: AtomicBool,
    thread: Mutex<Option<Thread>>,
}

impl DomainMember {
    pub fn start(
        adapter: &'static Adapter,
        home: &'static Shard,
        device: Device,
        block: Block,
        file: Arc<OwnedFd>,
    ) -> Result<Arc<Self>, Errno> {
        let report = |error: std::io::Error| client::report(error.into());
        let page =
            Page::open(file.as_fd(), DomainPage::WORDS, Rights::ReadWrite).map_err(report)?;
        let member = Arc::new(Self {
            adapter,
            users: QpUsers::new(Domain { block, page: Arc::new(page) }, QpLocks::new(file)),
            home,
            device,
            shards: AtomicU32::new(0),
            is_ending: AtomicBool::new(false),
            thread: Mutex::default(),
        });
        let follower = member.clone();
        let thread = Thread::spawn("uhca-xrcd", move || follower.follow()).map_err(report)?;
        *lock(&member.thread) = Some(thread);
        member.extend_to(home).inspect_err(|_| member.stop())?;
        Ok(member)
    }

    pub fn block(&self) -> Block {
        self.users.domain.block
    }

    /// Has a shard answer for the domain's QPs. Another process may connect one of those to
    /// anybody, on any port and at any time, so the shard listens as it would for a UD QP.
    pub fn extend_to(&self, shard: &Shard) -> Result<(), Errno> {
        let attachment = self.adapter.session.attach().map_err(client::report)?;
        let claims = lock(self.adapter.claims(shard)?);
        if self.shards.load(Ordering::Relaxed) & shard.bit() != 0 {
            return Ok(());
        }
        let queue = claims.queue;
        let mut ports = Vec::new();
        for number in 1..=self.device.ports {
            let id = DevicePort { device: self.device.id, number };
            let port = shard.with(|endpoint| endpoint.port(id, &self.device.page))??;
            self.adapter.driver.resolve_route(queue, &port, Destination::Any)?;
            ports.push(port);
        }
        let is_elsewhere = Box::new(move |srq: Qpn| {
            let directory = attachment.directory();
            let block = Block::of(srq.get());
            directory.owner(block).is_some_and(|owner| owner != queue)
                && directory.domain_user(block).is_none()
        });
        let member = Member { domain: self.users.domain.clone(), ports, is_elsewhere };
        shard.with(|endpoint| endpoint.engine.join_domain(member))?;
        self.shards.fetch_or(shard.bit(), Ordering::Relaxed);
        Ok(())
    }

    fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.adapter.shards.select(self.shards.load(Ordering::Relaxed))
    }

    /// Lets the requests that have arrived for the domain's SRQs take effect.
    pub fn catch_up(&self) {
        for shard in self.shards() {
            let _ = shard.with(|endpoint| endpoint.catch_up());
        }
    }

    /// Brings the replicas up to date with QPs that have failed, or have been reset or destroyed.
    fn refresh_replicas(&self) {
        for shard in self.shards() {
            let _ = shard.with(|endpoint| endpoint.engine.follow_domain(self.block()));
        }
    }

    fn follow(&self) {
        let page = self.users.domain.page();
        loop {
            let seen = page.announcements();
            if self.is_ending.load(Ordering::Acquire) || self.adapter.is_inherited() {
                return;
            }
            let _ = boundary::guard(|| {
                if page.take_lost_member() {
                    self.users.end_orphans();
                }
                self.refresh_replicas();
                self.users.deliver_events();
                Ok(())
            });
            page.wait(seen);
        }
    }

    pub fn stop(&self) {
        self.is_ending.store(true, Ordering::Release);
        self.users.domain.page().announce();
        if let Some(thread) = lock(&self.thread).take() {
            thread.join();
        }
        for shard in self.shards() {
            let _ = shard.with(|endpoint| endpoint.engine.leave_domain(self.block()));
        }
    }
}
