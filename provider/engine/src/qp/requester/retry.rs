//! Timeouts and retries.
//!
//! The timer is not moved with each acknowledgement, which would take the time for every message.
//! It runs out at its own pace, and then looks whether anything has happened. A timeout therefore
//! comes after one to two of its periods; the specification allows one to four.
//!
//! A period counts against `retry_cnt` only if a packet has left and may have been lost. Time spent
//! waiting for room, or for a peer that is alive and has yet to run, costs nothing.

use std::time::Duration;

use uhca_control::counters::Counter;
use uhca_hal::Backend;
use uhca_hal::memory::memcheck;
use uhca_hal::receipt::Responder;
use uhca_wire::{Qpn, Service, Syndrome};

use crate::congestion::WINDOW_TICK;
use crate::qp::{Common, Qp, State};
use crate::{Action, Status, limits};

/// How long UC and UD wait for a receiver that makes no room, before they let messages be lost.
const UNRELIABLE_WAIT: Duration = Duration::from_millis(500);
/// How long UC waits for the peer to say that it has emptied its socket.
const CREDIT_WAIT: Duration = Duration::from_millis(250);
/// After such a silence, a queue pair with a longer timeout gives up its part of the window.
const LONGEST_CHARGE: Duration = Duration::from_secs(1);
/// 2.1 s. The peer most likely runs under valgrind too, which translates code as it first meets it.
const VALGRIND_ACK_TIMEOUT: u8 = 19;
/// The RNR retry count that means "for ever".
const ENDLESS: u8 = 7;

#[derive(Debug, Default)]
pub(super) struct RetryState {
    /// Something has happened since the timer was set.
    has_moved: bool,
    silent_since: Duration,
    timeouts: u8,
    rnr_naks: u8,
    /// Early retries since the last progress. They do not count against the retry limit.
    probes: u8,
    probe_due: Option<Duration>,
    /// Just one packet goes out, to learn what became of the others.
    pub is_probing: bool,
    /// A loss at the oldest packet has been acted on; further signs of it are echoes.
    is_recovering: bool,
    /// The requester is waiting out an RNR NAK.
    pub is_paused: bool,
    /// The oldest packet has found no room, so the timer starts afresh when it leaves.
    is_held_up: bool,
    /// The peer has answered some queue pair during this period.
    has_heard_peer: bool,
}

impl RetryState {
    #[inline]
    pub fn on_progress(&mut self) {
        self.has_moved = true;
        self.is_recovering = false;
        self.is_probing = false;
        self.timeouts = 0;
        self.rnr_naks = 0;
        self.probes = 0;
    }

    fn start_period(&mut self, now: Duration) {
        self.silent_since = now;
        self.has_moved = false;
        self.has_heard_peer = false;
    }
}

impl Qp {
    fn timeout(&self) -> Option<Duration> {
        match (self.setup.service, self.attributes.timeout) {
            (Service::Rc, 0) => None,
            (Service::Rc, code) => {
                let is_slow = memcheck::is_watching();
                let least = if is_slow { VALGRIND_ACK_TIMEOUT } else { limits::MIN_ACK_TIMEOUT };
                Some(Duration::from_nanos(4096 << code.max(least)))
            }
            _ => Some(UNRELIABLE_WAIT),
        }
    }

    /// Makes sure that the timer runs for a burst that has just left.
    #[inline]
    pub(super) fn time_burst(&mut self, common: &mut Common) {
        if std::mem::take(&mut self.requester.retry.is_held_up) || self.deadline.is_none() {
            self.start_timer(common);
        }
    }

    /// The next burst has found no room.
    pub(super) fn time_wait(&mut self, common: &mut Common) {
        let requester = &mut self.requester;
        requester.retry.is_held_up = requester.next == requester.acked;
        if self.deadline.is_none() {
            self.start_timer(common);
        }
    }

    pub(super) fn start_timer(&mut self, common: &mut Common) {
        if self.requester.share.is_some() || self.timeout().is_some() {
            let now = common.timers.now();
            self.requester.retry.start_period(now);
            self.set_timer(now, common);
        }
    }

    /// Sets the timer to the first of the ACK timeout, the next probe, and the window's tick.
    fn set_timer(&mut self, now: Duration, common: &mut Common) {
        let timeout = self.timeout().filter(|_| self.requester.started > 0);
        let requester = &mut self.requester;
        let (retry, share) = (&mut requester.retry, requester.share.as_ref());
        let may_probe = self.setup.service == Service::Rc && timeout.is_some() && !retry.is_held_up;
        retry.probe_due = share
            .filter(|_| may_probe)
            .and_then(|share| share.window(&mut common.windows).probe_delay(now))
            .map(|delay| now + delay * (1 << retry.probes.min(16)));
        let tick = share.filter(|it| it.is_charged() || it.is_waiting()).map(|_| now + WINDOW_TICK);
        let times = [timeout.map(|timeout| retry.silent_since + timeout), retry.probe_due, tick];
        self.set_deadline(times.into_iter().flatten().min(), common);
    }

    pub(super) fn gives_up_waiting(&mut self, destination: Qpn, len: usize) -> bool {
        let shedding = self.requester.shedding.sheds(destination, len);
        if shedding {
            self.count(Counter::DroppedNoReceive);
        }
        shedding
    }

    /// The deadline has passed.
    pub(crate) fn expire(
        &mut self,
        now: Duration,
        backend: &mut impl Backend,
        common: &mut Common,
    ) {
        self.set_deadline(None, common);
        let retry = &mut self.requester.retry;
        // With the timer off, the next burst starts it afresh.
        if std::mem::take(&mut retry.is_paused) {
            return;
        }
        if retry.has_moved {
            retry.start_period(now);
        } else {
            let period_end = self.timeout().map(|it| self.requester.retry.silent_since + it);
            let is_over = self.requester.started > 0 && period_end.is_some_and(|end| now >= end);
            self.tend_share(now, is_over, common);
            match (self.setup.service, is_over) {
                (Service::Rc, true) => self.time_out(now, backend, common),
                (Service::Rc, false) => self.probe_if_due(now, common),
                (_, true) => self.start_shedding(),
                (_, false) => {}
            }
            if is_over {
                self.requester.retry.start_period(now);
            }
        }
        self.settle(common);
        if self.attributes.state != State::Error {
            self.set_timer(now, common);
        }
    }

    /// Sees to it that neither this queue pair nor its peer keeps the window shut for good.
    fn tend_share(&mut self, now: Duration, is_period_over: bool, common: &mut Common) {
        let (requester, windows) = (&mut self.requester, &mut common.windows);
        let Some(share) = &mut requester.share else { return };
        let has_heard_peer = share.has_heard_peer(windows);
        requester.retry.has_heard_peer |= has_heard_peer;
        share.release_if_passed(windows);
        if now >= requester.retry.silent_since + LONGEST_CHARGE {
            share.release_all(windows);
        }
        if self.setup.service == Service::Uc && now >= requester.retry.silent_since + CREDIT_WAIT {
            share.window(windows).ignores_uc |= share.is_charged() && requester.awaits_credit;
            share.release_all(windows);
            requester.credited = requester.next;
        }
        // If the peer is dead, every queue pair must get to time out, and not one after the other.
        let is_peer_silent = is_period_over && !requester.retry.has_heard_peer;
        if share.is_waiting()
            && !has_heard_peer
            && (is_peer_silent || share.window(windows).allows_overdraft(now))
        {
            share.allow_overdraft();
        }
    }

    fn start_shedding(&mut self) {
        if self.requester.share.is_some() && !self.is_blocked {
            return;
        }
        let destination = match self.requester.queue[0].request.action {
            Action::Datagram { to, .. } => to.qpn,
            _ => self.attributes.destination,
        };
        self.requester.shedding.begin(destination);
    }

    fn probe_if_due(&mut self, now: Duration, common: &mut Common) {
        let requester = &mut self.requester;
        let is_due = requester.retry.probe_due.is_some_and(|due| due <= now);
        let Some(share) = requester.share.as_mut().filter(|_| is_due) else { return };
        let is_first = requester.retry.probes == 0;
        requester.retry.probes = requester.retry.probes.saturating_add(1);
        // A peer that answers nobody gets enough packets from those that wait at the window.
        let is_peer_silent = !requester.retry.has_heard_peer;
        if requester.acked == requester.next
            || is_peer_silent && share.window(&mut common.windows).has_waiters()
        {
            return;
        }
        if is_first {
            share.on_probe(&mut common.windows);
        }
        if is_peer_silent {
            share.allow_overdraft();
        }
        self.go_back(true, common);
    }

    /// A whole period has passed without an answer.
    fn time_out(&mut self, now: Duration, backend: &mut impl Backend, common: &mut Common) {
        let responder = self.inquire(backend, common);
        let requester = &mut self.requester;
        let has_left = requester.acked < requester.next;
        match responder {
            _ if requester.retry.has_moved => return,
            Responder::Behind => return,
            // Only a queue pair that still hears its peer says so again.
            Responder::Answering => return self.go_back(true, common),
            Responder::Silent if !has_left => return,
            Responder::Silent | Responder::Gone => {}
        }
        requester.retry.timeouts += 1;
        let is_exhausted = requester.retry.timeouts > self.attributes.retry_count;
        if let Some(share) = &mut requester.share {
            share.on_loss(now, &mut common.windows);
            if !requester.retry.has_heard_peer {
                share.allow_overdraft();
            }
        }
        self.count(Counter::AckTimeouts);
        if is_exhausted {
            self.fail_send(Status::RetryExceeded, common);
        } else {
            self.go_back(self.requester.share.is_some(), common);
        }
    }

    /// Sends everything again from the oldest packet that has not been acknowledged.
    fn go_back(&mut self, is_probing: bool, common: &mut Common) {
        self.count(Counter::Retries);
        let requester = &mut self.requester;
        requester.next = requester.acked;
        requester.cursor = 0;
        requester.retry.is_probing = is_probing;
        if let Some(share) = &mut requester.share {
            share.release_all(&mut common.windows);
        }
    }

    /// The responder has shown that the oldest packet, or its response, was lost.
    pub(super) fn recover(&mut self, common: &mut Common) {
        let requester = &mut self.requester;
        if requester.acked == requester.sent || requester.retry.is_recovering {
            return;
        }
        requester.retry.is_recovering = true;
        self.go_back(false, common);
        if let Some(share) = &self.requester.share {
            let now = common.timers.now();
            share.on_loss(now, &mut common.windows);
            if !self.requester.retry.is_paused {
                self.set_timer(now, common);
            }
        }
    }

    /// The responder had no receive request for the oldest packet.
    pub(super) fn pause(&mut self, timer: u8, common: &mut Common) {
        if self.requester.retry.is_paused {
            return;
        }
        self.count(Counter::RnrNaksReceived);
        let (retry, allowed) = (&mut self.requester.retry, self.attributes.rnr_retry);
        if allowed != ENDLESS && retry.rnr_naks >= allowed {
            return self.fail_send(Status::RnrRetryExceeded, common);
        }
        retry.rnr_naks = retry.rnr_naks.saturating_add(1);
        retry.is_paused = true;
        retry.timeouts = 0;
        retry.probes = 0;
        // The responder may still have nothing, so one packet tries first.
        self.go_back(true, common);
        self.set_deadline(Some(common.timers.now() + Syndrome::rnr_delay(timer)), common);
    }

    /// Takes the queue pair out of the window to its peer.
    pub(in crate::qp) fn leave_window(&mut self, common: &mut Common) {
        if let Some(share) = self.requester.share.take() {
            share.leave(&mut common.windows);
        }
    }
}
