//! What the requester does when its timer runs out.

use std::time::Duration;

use uhca_hal::Queue;
use uhca_hal::receipt::Responder as PeerStatus;
use uhca_pages::counters::Counter;
use uhca_wire::QpType;

use super::Requester;
use super::retry::ack_timeout;
use crate::qp::{Common, QpContext, State};
use crate::{Opcode, Status};

/// How long UC waits for the peer to say that it has emptied its socket.
const CREDIT_WAIT: Duration = Duration::from_millis(250);
/// After such a silence, a queue pair with a longer timeout gives up its part of the window.
const LONGEST_CHARGE: Duration = Duration::from_secs(1);

impl Requester {
    /// Acts on the deadline, which has passed.
    pub fn expire(
        &mut self,
        qp: &mut QpContext,
        now: Duration,
        queue: &mut impl Queue,
        common: &mut Common,
    ) {
        self.set_deadline(qp, None, common);
        let retry = &mut self.retry;
        // With the timer off, the next burst starts it afresh.
        if std::mem::take(&mut retry.is_rnr_waiting) {
            return;
        }
        if retry.has_progressed {
            retry.start_period(now);
        } else {
            let period_end = ack_timeout(qp).map(|it| self.retry.silent_since + it);
            let is_over = self.started > 0 && period_end.is_some_and(|end| now >= end);
            self.unblock_window(qp, now, is_over, common);
            if !qp.init.qp_type.is_reliable() {
                if is_over {
                    self.start_shedding(qp);
                }
            } else if is_over {
                self.time_out(qp, now, queue, common);
            } else {
                self.probe_if_due(qp, now, common);
            }
            if is_over {
                self.retry.start_period(now);
            }
        }

        if qp.attributes.state != State::Error {
            self.set_timer(qp, now, common);
        }
    }

    /// Keeps this QP and a silent peer from holding the congestion window shut for good.
    fn unblock_window(
        &mut self,
        qp: &QpContext,
        now: Duration,
        is_period_over: bool,
        common: &mut Common,
    ) {
        let windows = &mut common.windows;
        let Some(share) = &mut self.share else { return };
        let has_heard_peer = share.has_heard_peer(windows);
        self.retry.has_heard_peer |= has_heard_peer;
        share.release_if_passed(windows);
        if now >= self.retry.silent_since + LONGEST_CHARGE {
            share.release_all(windows);
        }
        if qp.init.qp_type == QpType::Uc && now >= self.retry.silent_since + CREDIT_WAIT {
            share.window(windows).ignores_uc |= share.is_charged() && self.awaits_credit;
            share.release_all(windows);
            self.credited = self.next;
        }
        // If the peer is dead, every queue pair must get to time out, and not one after the other.
        let is_peer_silent = is_period_over && !self.retry.has_heard_peer;
        if share.is_waiting()
            && !has_heard_peer
            && (is_peer_silent || share.window(windows).allows_overdraft(now))
        {
            share.allow_overdraft();
        }
    }

    fn start_shedding(&mut self, qp: &QpContext) {
        let waits_at_window = self.share.is_some() && !qp.is_blocked;
        if waits_at_window || self.is_unresolved {
            return;
        }
        let destination = match self.sq[0].request.opcode {
            Opcode::Datagram { to, .. } => to.qpn,
            _ => qp.attributes.destination,
        };
        self.shedding.begin(destination);
    }

    fn probe_if_due(&mut self, qp: &QpContext, now: Duration, common: &mut Common) {
        let is_due = self.retry.probe_due.is_some_and(|due| due <= now);
        let Some(share) = self.share.as_mut().filter(|_| is_due) else { return };
        let is_first = self.retry.probes == 0;
        self.retry.probes = self.retry.probes.saturating_add(1);
        // A peer that answers nobody gets enough packets from those that wait at the window.
        let is_peer_silent = !self.retry.has_heard_peer;
        if self.acked == self.next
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
        self.go_back(qp, true, common);
    }

    /// Retries, migrates or fails, since a whole period has passed without an answer.
    fn time_out(
        &mut self,
        qp: &mut QpContext,
        now: Duration,
        queue: &mut impl Queue,
        common: &mut Common,
    ) {
        let peer = self.inquire(qp, queue, common);
        let has_left = self.acked < self.next;
        match peer {
            _ if self.retry.has_progressed => return,
            PeerStatus::Behind => return,
            // The answer may have been lost. A probe asks for it again, and costs no retry.
            PeerStatus::Answering => return self.go_back(qp, true, common),
            PeerStatus::Silent if !has_left => return,
            // If the SRQ's process has ended, the receive QP is still there to refuse the request.
            PeerStatus::Gone if qp.route.srqn.is_some() => qp.route.forget(),
            PeerStatus::Silent | PeerStatus::Gone => {}
        }
        self.retry.timeouts += 1;
        let is_exhausted = self.retry.timeouts > qp.attributes.retry_count;
        if let Some(share) = &mut self.share {
            share.on_loss(now, &mut common.windows);
            if !self.retry.has_heard_peer {
                share.allow_overdraft();
            }
        }
        qp.count(Counter::AckTimeouts);
        if !is_exhausted {
            self.go_back(qp, self.share.is_some(), common);
        } else if !qp.migrate() {
            self.fail_send(qp, Status::RetryExceeded, common);
        }
    }
}
