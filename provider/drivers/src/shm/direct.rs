//! One side of a link's direct access: what it can reach of the peer's memory, and has opened of its own.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use nix::unistd::Pid;
use uhca_hal::direct::{Batch, Grant, MappedRequest, Scope};
use uhca_hal::memory::pin::Exposed;
use uhca_hal::memory::{Process, restartable};
use uhca_hal::{Memory, Route};
use uhca_pages::link::{ControlBlock, Side};
use uhca_pages::shared::Page;

use super::cma::Cma;
use super::grants::{self, GrantName, Mappings};
use super::lending::{Lending, Lent};

/// How this side can reach the other's memory.
#[derive(Debug, Clone, Copy)]
enum Capability {
    /// This process has offered its own, and has yet to hear from the peer.
    Unknown(Process),
    /// Both have offered theirs.
    Offered {
        own_pid: u64,
        peer: Process,
        has_cma: bool,
        can_map: bool,
    },
    Unavailable,
}

pub struct DirectAccess {
    page: Arc<Page>,
    side: Side,
    capability: Capability,
    /// This is made when the engine first has something to lend or to grant.
    lending: Option<Exposed<Lending>>,
    has_loans: bool,
    mappings: Mappings,
}

impl DirectAccess {
    pub fn new(page: Arc<Page>, side: Side) -> Self {
        Self {
            page,
            side,
            capability: Capability::Unavailable,
            lending: None,
            has_loans: false,
            mappings: Mappings::default(),
        }
    }

    /// A peer that has written to its ring has made its offer, or decided not to.
    #[inline(always)]
    pub fn on_peer_wrote(&mut self) {
        if let Capability::Unknown(own) = self.capability {
            self.probe(own);
        }
    }

    #[inline(always)]
    pub fn cma(&self) -> Option<Cma<'_>> {
        cma_of(&self.page, self.side, self.capability)
    }

    /// Lets the peer reach this process's memory. This must come before the first
    /// write, at which the peer reads the control block.
    pub fn offer_memory(&mut self, anchor: Pid) {
        if let Some(own) = Process::own(anchor) {
            let [control, _] = control_blocks(&self.page, self.side);
            control.cookie().store(own.cookie, Ordering::Relaxed);
            control.pid_namespace().store(Process::pid_namespace(), Ordering::Relaxed);
            control.pid().store(own.pid, Ordering::Release);
            self.capability = Capability::Unknown(own);
        }
    }

    /// Tests whether this process can access the peer's memory. The peer must have filled in its
    /// control block by now, or decided not to.
    #[cold]
    fn probe(&mut self, own: Process) {
        let [control, theirs] = control_blocks(&self.page, self.side);
        let peer = Process {
            pid: theirs.pid().load(Ordering::Acquire),
            cookie: theirs.cookie().load(Ordering::Relaxed),
        };
        self.capability = Capability::Unavailable;
        if peer.pid == 0 {
            return;
        }
        let has_cma = peer.is_within_reach();
        control.borrows().store(has_cma.into(), Ordering::Release);
        // The owner of a mapping must be able to tell whether the thread that uses it is running.
        let [ours, other] = [control, theirs].map(|it| it.pid_namespace().load(Ordering::Relaxed));
        let can_map = restartable::is_available() && ours != 0 && ours == other;
        self.capability = Capability::Offered { own_pid: own.pid, peer, has_cma, can_map };
    }

    /// Whether each side has offered the other its memory.
    #[inline]
    pub fn is_offered(&mut self) -> bool {
        // Nothing is ever read from the link that this side made, if the peer has made one too.
        if let Capability::Unknown(own) = self.capability
            && control_blocks(&self.page, self.side)[1].pid().load(Ordering::Acquire) != 0
        {
            self.probe(own);
        }
        matches!(self.capability, Capability::Offered { .. })
    }

    /// Whether the kernel lets each side copy to and from the other's memory.
    #[inline]
    pub fn has_cma(&mut self) -> bool {
        matches!(self.capability, Capability::Offered { has_cma: true, .. })
            && control_blocks(&self.page, self.side)[1].borrows().load(Ordering::Acquire) != 0
            && self.start_lending()
    }

    #[inline]
    fn start_lending(&mut self) -> bool {
        if self.lending.is_none() {
            self.lending = Lending::new(self.page.clone(), self.side).and_then(Exposed::new).ok();
        }
        self.lending.is_some()
    }

    /// Helps a peer that is fetching what was lent, and says whether it did.
    #[inline]
    pub fn help(&mut self) -> bool {
        self.has_loans && {
            let cma = self.cma();
            let helped = self.lending.as_ref().zip(cma).and_then(|(it, cma)| it.help(&cma));
            self.has_loans = helped.is_some();
            helped == Some(true)
        }
    }

    pub fn has_loans(&self) -> bool {
        self.has_loans
    }

    /// Revokes the loans and grants in `scope`, or all of them for `None`.
    pub fn revoke(&mut self, scope: Option<Scope>) {
        if let Some(lending) = &self.lending {
            lending.revoke_scope(scope);
        }
    }

    pub fn lend(&mut self, loan: Lent, payload: Memory) {
        if let Some(lending) = &self.lending {
            lending.lend(loan, payload);
            self.has_loans = true;
        }
    }

    pub fn grant(&mut self, name: GrantName, grant: &Grant) {
        if self.is_offered() && self.start_lending() {
            let has_cma = self.has_cma();
            self.lending.iter().for_each(|lending| lending.grant(name, grant, has_cma));
        }
    }

    pub fn access(&mut self, route: &Route, name: GrantName, batch: &Batch) -> usize {
        self.cma().map_or(0, |cma| grants::access(&cma, route, name, batch))
    }

    #[inline]
    pub fn access_mapped(
        &mut self,
        route: &Route,
        name: GrantName,
        request: &MappedRequest,
    ) -> bool {
        matches!(self.capability, Capability::Offered { can_map: true, .. })
            && cma_of(&self.page, self.side, self.capability)
                .and_then(|cma| self.mappings.access(&cma, route, name, request))
                .unwrap_or(false)
    }
}

/// Gives this side's control block, and then the peer's.
#[inline]
fn control_blocks(page: &Page, side: Side) -> [ControlBlock<'_>; 2] {
    [ControlBlock::new(page, side), ControlBlock::new(page, side.other())]
}

#[inline]
fn cma_of(page: &Page, side: Side, capability: Capability) -> Option<Cma<'_>> {
    let [own, theirs] = control_blocks(page, side);
    let Capability::Offered { own_pid, peer, .. } = capability else { return None };
    Some(Cma { own, theirs, peer, thread: thread_id(own_pid) })
}

fn thread_id(own_pid: u64) -> u64 {
    thread_local! {
        /// A forked child makes links of its own, from threads whose id it must ask for again.
        static THREAD: std::cell::Cell<(u64, u64)> = const { std::cell::Cell::new((0, 0)) };
    }
    if THREAD.get().0 != own_pid {
        THREAD.set((own_pid, nix::unistd::gettid().as_raw() as u64));
    }
    THREAD.get().1
}
