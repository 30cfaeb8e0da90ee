//! Timeouts and retries.
//!
//! The timer is not moved with each acknowledgement, which would read the clock for every message.
//! It runs out at its own pace, and then looks whether anything has happened. A timeout therefore
//! comes after one to two of its periods; the specification allows one to four.
//!
//! A period counts against `retry_cnt` only if a packet has left and may have been lost. Time spent
//! waiting for room, or for a peer that is alive and has yet to run, costs nothing.

use std::time::Duration;

use uhca_hal::TxError;
use uhca_hal::memory::memcheck;
use uhca_pages::counters::Counter;
use uhca_wire::{QpType, Qpn, Syndrome};

use super::Requester;
use crate::congestion::WINDOW_TICK;
use crate::qp::{Common, QpContext};
use crate::{Status, limits};

/// How long UC and UD wait for a receiver that makes no room, before they let messages be lost.
const UNRELIABLE_WAIT: Duration = Duration::from_millis(500);

/// This code stands for 2.1 s. The peer most likely runs under valgrind too, which translates code
/// as it first meets it.
const VALGRIND_ACK_TIMEOUT: u8 = 19;
/// The RNR retry count that means "for ever".
const INFINITE_RNR_RETRY: u8 = 7;

#[derive(Debug, Default)]
pub(super) struct RetryState {
    /// Packets have been acknowledged since the period began.
    pub has_progressed: bool,
    pub silent_since: Duration,
    pub timeouts: u8,
    rnr_naks: u8,
    /// The number of early retries since the last progress. They do not count against `retry_cnt`.
    pub probes: u8,
    pub probe_due: Option<Duration>,
    /// Just one packet goes out, to learn what became of the others.
    pub is_probing: bool,
    /// A loss at the oldest packet has been acted on; further signs of it are ignored.
    is_recovering: bool,
    /// The requester is waiting out an RNR NAK.
    pub is_rnr_waiting: bool,
    /// The oldest packet has found no room, so the timer starts afresh when it leaves.
    is_oldest_blocked: bool,
    /// The peer has answered some queue pair during this period.
    pub has_heard_peer: bool,
}

impl RetryState {
    #[inline]
    pub fn on_progress(&mut self) {
        self.has_progressed = true;
        self.is_recovering = false;
        self.is_probing = false;
        self.timeouts = 0;
        self.rnr_naks = 0;
        self.probes = 0;
    }

    pub fn start_period(&mut self, now: Duration) {
        self.silent_since = now;
        self.has_progressed = false;
        self.has_heard_peer = false;
    }
}

impl Requester {
    /// Makes sure that the timer runs for a burst that has just left.
    #[inline(always)]
    pub(super) fn arm_timer_for_burst(&mut self, qp: &QpContext, common: &mut Common) {
        if std::mem::take(&mut self.retry.is_oldest_blocked) || self.deadline.is_none() {
            self.start_timer(qp, common);
        }
    }

    /// Makes sure that the timer runs for a burst that has found no room.
    pub(super) fn arm_timer_for_wait(&mut self, qp: &QpContext, common: &mut Common) {
        self.retry.is_oldest_blocked = self.next == self.acked;
        if self.deadline.is_none() {
            self.start_timer(qp, common);
        }
    }

    pub(super) fn start_timer(&mut self, qp: &QpContext, common: &mut Common) {
        if self.share.is_some() || ack_timeout(qp).is_some() {
            let now = common.timers.now();
            self.retry.start_period(now);
            self.set_timer(qp, now, common);
        }
    }

    /// Sets the timer to the first of the ACK timeout, the next probe, and the window's tick.
    pub(super) fn set_timer(&mut self, qp: &QpContext, now: Duration, common: &mut Common) {
        let timeout = ack_timeout(qp).filter(|_| self.started > 0);
        let retry = &mut self.retry;
        let share = self.share.as_ref();
        let may_probe =
            qp.init.qp_type.is_reliable() && timeout.is_some() && !retry.is_oldest_blocked;
        retry.probe_due = share
            .filter(|_| may_probe)
            .and_then(|share| share.window(&mut common.windows).probe_delay(now))
            .map(|delay| now + delay * (1 << retry.probes.min(16)));
        let tick = share.filter(|it| it.is_charged() || it.is_waiting()).map(|_| now + WINDOW_TICK);
        let times = [timeout.map(|timeout| retry.silent_since + timeout), retry.probe_due, tick];
        self.set_deadline(qp, times.into_iter().flatten().min(), common);
    }

    /// Whether the requester keeps a burst that the queue has refused. If not, the burst is lost.
    pub(super) fn keeps_refused_burst(
        &mut self,
        qp: &QpContext,
        tx_error: TxError,
        destination: Qpn,
        len: usize,
        common: &mut Common,
    ) -> bool {
        let was_unresolved = self.is_unresolved;
        self.is_unresolved = matches!(tx_error, TxError::Unresolved | TxError::Paced);
        if !self.is_unresolved {
            if self.shedding.sheds(destination, len) {
                qp.count(Counter::DroppedNoReceive);
                return false;
            }
            // The time that resolution took does not count against the receiver.
            if was_unresolved && !qp.init.qp_type.is_reliable() {
                self.start_timer(qp, common);
            }
        }
        self.arm_timer_for_wait(qp, common);
        true
    }

    /// Sends everything again from the oldest packet that has not been acknowledged.
    pub(super) fn go_back(&mut self, qp: &QpContext, is_probing: bool, common: &mut Common) {
        qp.count(Counter::Retries);
        self.next = self.acked;
        self.cursor = 0;
        self.retry.is_probing = is_probing;
        if let Some(share) = &mut self.share {
            share.release_all(&mut common.windows);
        }
    }

    /// Starts afresh on the new path, with all its retries.
    pub fn on_migrated(&mut self, qp: &QpContext, common: &mut Common) {
        self.leave_window(common);
        self.retry.timeouts = 0;
        self.retry.probes = 0;
        if qp.init.qp_type.is_reliable() && self.awaits_ack() && !self.retry.is_rnr_waiting {
            self.go_back(qp, false, common);
            self.start_timer(qp, common);
        }
    }

    /// Retransmits, since the peer has shown that the oldest packet, or its response, was lost.
    pub(super) fn recover(&mut self, qp: &QpContext, common: &mut Common) {
        if self.acked == self.sent || self.retry.is_recovering {
            return;
        }
        self.retry.is_recovering = true;
        self.go_back(qp, false, common);
        if let Some(share) = &self.share {
            let now = common.timers.now();
            share.on_loss(now, &mut common.windows);
            if !self.retry.is_rnr_waiting {
                self.set_timer(qp, now, common);
            }
        }
    }

    /// Waits and retries, since the peer had no receive request for the oldest packet.
    pub(super) fn on_rnr_nak(&mut self, qp: &mut QpContext, timer: u8, common: &mut Common) {
        if self.retry.is_rnr_waiting {
            return;
        }
        qp.count(Counter::RnrNaksReceived);
        let retry = &mut self.retry;
        let allowed = qp.attributes.rnr_retry;
        if allowed != INFINITE_RNR_RETRY && retry.rnr_naks >= allowed {
            return self.fail_send(qp, Status::RnrRetryExceeded, common);
        }
        retry.rnr_naks = retry.rnr_naks.saturating_add(1);
        retry.is_rnr_waiting = true;
        retry.timeouts = 0;
        retry.probes = 0;
        // The responder may still have nothing, so one packet tries first.
        self.go_back(qp, true, common);
        self.set_deadline(qp, Some(common.timers.now() + Syndrome::rnr_delay(timer)), common);
    }
}

/// The local ACK timeout on RC, and the longest wait for room on UC and UD.
pub(super) fn ack_timeout(qp: &QpContext) -> Option<Duration> {
    match (qp.init.qp_type, qp.attributes.timeout) {
        (QpType::Rc | QpType::XrcSend, 0) => None,
        (QpType::Rc | QpType::XrcSend, code) => {
            let is_slow = memcheck::is_watching();
            let least = if is_slow { VALGRIND_ACK_TIMEOUT } else { limits::MIN_ACK_TIMEOUT };
            Some(Duration::from_nanos(4096 << code.max(least)))
        }
        _ => Some(UNRELIABLE_WAIT),
    }
}
