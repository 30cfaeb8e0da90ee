//! Timeouts and retries.
//!
//! The timer is not moved with each acknowledgement, which would take the time for every message.
//! It runs out at its own pace, and then looks whether anything has happened. A timeout therefore
//! comes after one to two of its periods; the specification allows one to four.

use std::time::Duration;

use uhca_control::counters::Counter;
use uhca_hal::Profile;
use uhca_hal::memory::memcheck;
use uhca_wire::{Qpn, Service, Syndrome};

use crate::qp::{Common, Qp};
use crate::{Action, Status, limits};

/// How long UC and UD wait for a receiver that makes no room, before they let messages be lost.
const UNRELIABLE_WAIT: Duration = Duration::from_millis(500);
/// 2.1 s. The peer most likely runs under valgrind too, which translates code as it first meets it.
const VALGRIND_ACK_TIMEOUT: u8 = 19;
/// The RNR retry count that means "for ever".
const ENDLESS: u8 = 7;

#[derive(Debug, Default)]
pub(super) struct Patience {
    /// Something has happened since the timer was set.
    moved: bool,
    silent_since: Duration,
    timeouts: u8,
    rnr_naks: u8,
    /// Early retries since the last progress. They do not count against the retry limit.
    probes: u8,
    lossy: bool,
    /// A loss at the oldest packet has been acted on; further signs of it are echoes.
    recovering: bool,
    /// Waiting out an RNR NAK.
    paused: bool,
}

impl Patience {
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.paused
    }

    #[inline]
    pub fn note_progress(&mut self) {
        (self.moved, self.recovering) = (true, false);
        (self.timeouts, self.rnr_naks, self.probes) = (0, 0, 0);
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

    /// Makes sure that the timer runs. Call it before a burst counts as sent.
    #[inline]
    pub(super) fn watch(&mut self, profile: Profile, common: &mut Common) {
        // Injected faults make a medium lossy at any time, and a busy QP's timer never stops.
        let lossy = profile.lossy && self.setup.service == Service::Rc;
        let has_changed = std::mem::replace(&mut self.requester.patience.lossy, lossy) != lossy;
        let is_off = self.deadline.is_none();
        if (is_off || has_changed) && self.timeout().is_some() {
            let now = common.timers.now();
            if is_off {
                (self.requester.patience.moved, self.requester.patience.silent_since) =
                    (false, now);
            }
            self.set_timer(now, common);
        }
    }

    fn set_timer(&mut self, now: Duration, common: &mut Common) {
        let (patience, pace) = (&self.requester.patience, &self.requester.pace);
        let probe =
            patience.lossy.then(|| now + pace.probe_delay() * (1 << patience.probes.min(16)));
        let timeout = self.timeout().map(|timeout| patience.silent_since + timeout);
        self.set_deadline(
            timeout.map(|timeout| probe.map_or(timeout, |probe| probe.min(timeout))),
            common,
        );
    }

    pub(super) fn gives_up_waiting(&mut self, destination: Qpn, len: usize) -> bool {
        let shedding = self.requester.shedding.sheds(destination, len);
        if shedding {
            self.count(Counter::DroppedNoReceive);
        }
        shedding
    }

    /// The deadline has passed.
    pub(crate) fn expire(&mut self, now: Duration, common: &mut Common) {
        self.set_deadline(None, common);
        let timeout = self.timeout();
        let patience = &mut self.requester.patience;
        // With the timer off, the next burst starts it afresh.
        let (false, 1.., Some(timeout)) =
            (std::mem::take(&mut patience.paused), self.requester.started, timeout)
        else {
            return;
        };
        if std::mem::take(&mut patience.moved) {
            patience.silent_since = now;
        } else if self.setup.service != Service::Rc {
            let destination = match self.requester.queue[0].request.action {
                Action::Datagram { to, .. } => to.qpn,
                _ => self.attributes.destination,
            };
            return self.requester.shedding.begin(destination);
        } else if now < patience.silent_since + timeout {
            if patience.probes == 0 {
                self.requester.pace.note_silence();
            }
            patience.probes = patience.probes.saturating_add(1);
            self.go_back(true);
        } else {
            (patience.silent_since, patience.timeouts) = (now, patience.timeouts + 1);
            let (exhausted, lossy) =
                (patience.timeouts > self.attributes.retry_count, patience.lossy);
            self.count(Counter::AckTimeouts);
            if exhausted {
                self.fail_send(Status::RetryExceeded, common);
                return self.settle(common);
            }
            self.go_back(lossy);
        }
        self.set_timer(now, common);
    }

    /// Sends everything again from the oldest packet that has not been acknowledged.
    fn go_back(&mut self, probing: bool) {
        self.count(Counter::Retries);
        let requester = &mut self.requester;
        (requester.next, requester.cursor) = (requester.acked, 0);
        requester.pace.note_resending(probing);
    }

    /// The responder has shown that the oldest packet, or its response, was lost.
    pub(super) fn recover(&mut self) {
        let requester = &mut self.requester;
        if requester.acked < requester.sent
            && !std::mem::replace(&mut requester.patience.recovering, true)
        {
            requester.pace.note_loss();
            self.go_back(false);
        }
    }

    /// The responder had no receive request for the oldest packet.
    pub(super) fn pause(&mut self, timer: u8, common: &mut Common) {
        if self.requester.patience.paused {
            return;
        }
        self.count(Counter::RnrNaksReceived);
        let (patience, allowed) = (&mut self.requester.patience, self.attributes.rnr_retry);
        if allowed != ENDLESS && patience.rnr_naks >= allowed {
            return self.fail_send(Status::RnrRetryExceeded, common);
        }
        patience.rnr_naks = patience.rnr_naks.saturating_add(1);
        (patience.paused, patience.timeouts, patience.probes) = (true, 0, 0);
        // The responder may still have nothing, so one packet tries first.
        self.go_back(true);
        self.set_deadline(Some(common.timers.now() + Syndrome::rnr_delay(timer)), common);
    }
}
