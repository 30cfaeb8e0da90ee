//! The thread that puts the queues' questions to the daemon, so that no post or poll waits for it.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use uhca_control::message::{GroupSender, Reply, Request};
use uhca_drivers::shm::{Ask, Link, Lookup};
use uhca_drivers::switch::Switch;
use uhca_hal::QueueHandle;
use uhca_ipc::client::Error;
use uhca_pages::directory::{Block, EndpointId};
use uhca_wire::{Gid, Qpn};

use super::doorbells::Doorbells;
use crate::client::{Attachment, Session};
use crate::process::fork::lock;
use crate::process::thread::Thread;
use crate::process::{boundary, scheduling};

/// How soon a question that has failed for now is put again.
const RETRY_PAUSE: Duration = Duration::from_millis(5);
/// How long the end of a QP waits for a daemon that does not answer.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    /// The first question stays here while it is being answered.
    questions: VecDeque<(QueueHandle<Switch>, Lookup)>,
    /// A question has failed for now, so the rest cannot be expected soon.
    is_stalled: bool,
    is_ending: bool,
}

pub struct Resolver {
    session: Arc<Session>,
    attachment: Arc<Attachment>,
    doorbells: Arc<Doorbells>,
    state: Mutex<State>,
    changed: Condvar,
    thread: Mutex<Option<Thread>>,
}

impl Resolver {
    pub fn new(
        session: &Arc<Session>,
        attachment: &Arc<Attachment>,
        doorbells: &Arc<Doorbells>,
    ) -> Self {
        Self {
            session: session.clone(),
            attachment: attachment.clone(),
            doorbells: doorbells.clone(),
            state: Mutex::default(),
            changed: Condvar::new(),
            thread: Mutex::default(),
        }
    }

    pub fn start(self: &Arc<Self>) -> io::Result<()> {
        let mut thread = lock(&self.thread);
        if thread.is_none() {
            let resolver = self.clone();
            *thread = Some(Thread::spawn("uhca-resolver", move || resolver.run())?);
        }
        Ok(())
    }

    pub fn stop(&self) {
        lock(&self.state).is_ending = true;
        self.changed.notify_all();
        if let Some(thread) = lock(&self.thread).take() {
            thread.join();
        }
        lock(&self.state).questions.clear();
    }

    /// Makes the function through which a queue asks.
    pub fn asker(self: &Arc<Self>, queue: &QueueHandle<Switch>) -> Ask {
        let resolver = self.clone();
        let queue = queue.clone();
        Box::new(move |lookup| {
            lock(&resolver.state).questions.push_back((queue.clone(), lookup));
            resolver.changed.notify_all();
        })
    }

    /// Links a queue to the owner of `peer` now, so that the connection needs no daemon later. Of
    /// the two ends, only the one with the lower id does so, or each connection would cost two
    /// links.
    pub fn connect(&self, queue: &QueueHandle<Switch>, peer: Qpn) {
        let owner = self.attachment.directory().owner(Block::of(peer.get()));
        if let Some(to) = owner.filter(|&to| queue.id() <= to) {
            self.link(queue, to);
        }
    }

    /// Waits until the queue has no question open.
    pub fn drain(&self, queue: EndpointId) {
        let is_open = |state: &mut State| {
            !state.is_stalled && state.questions.iter().any(|(asker, _)| asker.id() == queue)
        };
        drop(self.changed.wait_timeout_while(lock(&self.state), DRAIN_TIMEOUT, is_open));
    }

    fn run(&self) {
        scheduling::ask_for_short_slices();
        // So many questions are left until the next pause, once one has failed for now.
        let mut until_pause: Option<usize> = None;
        while let Some((queue, lookup)) = self.next_question() {
            let is_answered = boundary::guard(|| {
                Ok(match lookup {
                    Lookup::Link(to) => self.link(&queue, to),
                    Lookup::Members(group, sender) => self.list_members(&queue, group, sender),
                })
            });
            let mut state = lock(&self.state);
            state.questions.pop_front();
            until_pause = match until_pause {
                Some(left) => Some(left.saturating_sub(1)),
                // The queue has just asked again, at the end of the list.
                None if is_answered != Ok(true) => Some(state.questions.len().saturating_sub(1)),
                None => None,
            };
            state.is_stalled = until_pause.take_if(|left| *left == 0).is_some();
            self.changed.notify_all();
            if state.is_stalled {
                let pause = self.changed.wait_timeout_while(state, RETRY_PAUSE, |it| !it.is_ending);
                pause.unwrap_or_else(PoisonError::into_inner).0.is_stalled = false;
            }
        }
    }

    /// Waits for a question. It gives `None` when the thread is to end.
    fn next_question(&self) -> Option<(QueueHandle<Switch>, Lookup)> {
        let is_idle = |state: &mut State| state.questions.is_empty() && !state.is_ending;
        let state = self.changed.wait_while(lock(&self.state), is_idle);
        let state = state.unwrap_or_else(PoisonError::into_inner);
        state.questions.front().filter(|_| !state.is_ending).cloned()
    }

    /// Makes a link to `to`. Returns false if that has to be tried again.
    fn link(&self, queue: &QueueHandle<Switch>, to: EndpointId) -> bool {
        let outcome = match queue.with(|queue| queue.shm.has_link(to)) {
            Some(false) => self.offer_link(queue.id(), to).map(Some),
            _ => Ok(None),
        };
        let is_final = !matches!(&outcome, Err(error) if error.kind() == io::ErrorKind::WouldBlock);
        let is_new = matches!(outcome, Ok(Some(_)));
        queue.with(|queue| queue.shm.finish_link(to, outcome));
        // The peer may have got the link first, and have written to it.
        if is_new {
            self.doorbells.ring(queue.id());
        }
        is_final
    }

    fn offer_link(&self, from: EndpointId, to: EndpointId) -> io::Result<Link> {
        let offer =
            |memory: BorrowedFd| match self.session.call(&Request::Link { from, to }, &[memory]) {
                Ok((Reply::Peer(peer), mut fds)) if fds.len() == 1 => {
                    if !peer.same_user {
                        self.doorbells.expect_other_user();
                    }
                    Ok((peer, fds.remove(0)))
                }
                Err(error @ Error::Refused { errno: libc::ENOENT, .. }) => {
                    Err(io::Error::new(io::ErrorKind::NotFound, error))
                }
                other => Err(io::Error::other(other.err().unwrap_or(Error::Unexpected))),
            };
        // Only the peer's own absence or fault may cost a request its retries. A full socket, a
        // resource limit and a daemon that restarts all pass.
        self.attachment.spare_fds.with_room(|| Link::create(offer)).map_err(|error| {
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData) {
                log::warn!("cannot reach a local peer: {error}");
                return error;
            }
            log::debug!("a link has to wait: {error}");
            io::ErrorKind::WouldBlock.into()
        })
    }

    /// Gives the queue the members of a group. Returns false if that has to be tried again.
    fn list_members(&self, queue: &QueueHandle<Switch>, group: Gid, sender: GroupSender) -> bool {
        let generation = self.attachment.directory().generation();
        let answer = match self.session.call(&Request::ListMembers { group: group.0, sender }, &[])
        {
            Ok((Reply::Members(members), _)) => Some((generation, members)),
            _ => None,
        };
        let is_answered = answer.is_some();
        queue.with(|queue| queue.shm.finish_members(group, sender, answer));
        is_answered
    }
}
