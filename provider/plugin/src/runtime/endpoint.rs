//! What a shard's lock guards: an engine, its queue, its counters and its timer.

use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::timerfd::{Expiration, TimerFd, TimerSetTimeFlags};
use uhca_engine::qp::State;
use uhca_engine::{Backoff, Caller, Engine, Error, SendRequest};
use uhca_hal::{Port, earlier};
use uhca_pages::counters::{Counter, CounterPage};
use uhca_pages::device::DevicePort;
use uhca_pages::shared::Page;
use uhca_wire::Qpn;

use super::pipeline::{Activity, Pipeline};

/// The poller's token for the timer. No queue uses it.
pub const TIMER: u32 = u32::MAX;

pub struct Endpoint {
    pub engine: Engine,
    pub(super) pipeline: Box<dyn Pipeline>,
    /// Whether the queue had a deadline when it last received.
    is_queue_timed: bool,
    /// When it pays for the progress thread to spin before it sleeps, and when for the program.
    pub(super) lingering: Backoff,
    pub(super) spinning: Backoff,
    counters: Arc<Page>,
    /// Each port has the row of `counters` with its index.
    ports: Vec<Port>,
    timer: TimerFd,
    timer_due: Option<Duration>,
}

impl Endpoint {
    pub(super) fn new(
        engine: Engine,
        mut pipeline: Box<dyn Pipeline>,
        counters: Page,
        timer: TimerFd,
    ) -> Self {
        pipeline.arm(true);
        let counters = Arc::new(counters);
        Self {
            engine,
            pipeline,
            is_queue_timed: false,
            lingering: Backoff::default(),
            spinning: Backoff::default(),
            counters,
            ports: Vec::new(),
            timer,
            timer_due: None,
        }
    }

    /// Gives a port that the device behind `page` has.
    pub(super) fn port(&mut self, id: DevicePort, page: &Arc<Page>) -> Result<Port, Errno> {
        if let Some(port) = self.ports.iter().find(|port| port.id() == id) {
            return Ok(port.clone());
        }
        let row = self.ports.len();
        if row == CounterPage::ROWS {
            log::warn!("a process can use at most {row} ports");
            return Err(Errno::ENOMEM);
        }
        let port = Port::new(page.clone(), id, self.counters.clone(), row);
        self.ports.push(port.clone());
        Ok(port)
    }

    /// Whether an InfiniBand port has dropped a packet for its P_Key or its Q_Key.
    pub fn has_violations(&self) -> bool {
        let keys = [Counter::DroppedBadPkey, Counter::DroppedBadQkey];
        let mut ports = self.ports.iter().filter(|port| port.is_infiniband());
        ports.any(|port| keys.iter().any(|&key| port.counted(key) != 0))
    }

    /// Receives the backlog before the state of a QP changes, since on hardware a packet that has
    /// arrived does not wait for the program.
    pub(super) fn catch_up_for(&mut self, qp: Qpn) {
        let state = self.engine.qp(qp).map(|qp| qp.attributes().state);
        if matches!(state, Ok(State::Rtr | State::Rts | State::Sqd | State::Sqe)) {
            self.catch_up();
        }
    }

    /// Fails the QPs of devices that have gone.
    pub(super) fn fail_removed(&mut self) {
        self.catch_up();
        self.engine.fail_removed();
    }

    #[inline(always)]
    pub(super) fn receive(&mut self) -> Activity {
        let activity = self.pipeline.receive(&mut self.engine);
        self.is_queue_timed = activity.is_timed;
        activity
    }

    pub(super) fn arm(&mut self, wake: bool) {
        self.pipeline.arm(wake);
    }

    pub(super) fn kick_peers(&mut self) -> bool {
        self.pipeline.local_peers().is_some_and(|peers| peers.kick())
    }

    /// Whether the peer is about to fetch a loan, and will want help with that.
    pub(super) fn has_loans(&mut self) -> bool {
        self.pipeline.local_peers().is_some_and(|peers| peers.expects_work())
    }

    /// Lets all that has arrived by now take effect. What comes meanwhile may be left.
    pub(super) fn catch_up(&mut self) -> Activity {
        let mut all = Activity::default();
        self.pipeline.mark_backlog();
        loop {
            let round = self.receive();
            all.any |= round.any;
            all.one_sided |= round.one_sided;
            self.transmit(Caller::Leaving);
            if !self.pipeline.has_backlog() {
                return all;
            }
        }
    }

    /// Sends what can be sent, and makes sure that the progress thread wakes for the next deadline.
    #[inline(always)]
    pub(super) fn transmit(&mut self, caller: Caller) {
        // A poll that has found nothing is spared the call.
        let is_idle = caller != Caller::Leaving && self.engine.is_idle() && !self.is_queue_timed;
        let queue_due =
            if is_idle { None } else { self.pipeline.transmit(&mut self.engine, caller) };
        self.watch_deadlines(queue_due);
    }

    #[inline(always)]
    pub(super) fn post(
        &mut self,
        qp: Qpn,
        request: &mut SendRequest,
        caller: Caller,
    ) -> Result<(), Error> {
        let queue_due = self.pipeline.post(&mut self.engine, qp, request, caller)?;
        self.watch_deadlines(queue_due);
        Ok(())
    }

    #[inline(always)]
    fn watch_deadlines(&mut self, queue_due: Option<Duration>) {
        if let Some(deadline) = earlier(self.engine.deadline(), queue_due)
            && self.timer_due.is_none_or(|due| deadline < due)
        {
            self.set_timer(deadline);
        }
    }

    /// Makes sure that requests which were posted without a transmission leave after `delay`.
    pub fn transmit_within(&mut self, delay: Duration) {
        let deadline = super::now() + delay;
        if self.timer_due.is_none_or(|due| deadline < due) {
            self.set_timer(deadline);
        }
    }

    #[cold]
    fn set_timer(&mut self, deadline: Duration) {
        let expiration = Expiration::OneShot(deadline.into());
        // It fails only for a time out of range, which the engine does not produce.
        let _ = self.timer.set(expiration, TimerSetTimeFlags::TFD_TIMER_ABSTIME);
        self.timer_due = Some(deadline);
    }

    /// A file descriptor of this endpoint is readable.
    pub(super) fn woken(&mut self, token: u32) -> Activity {
        if token != TIMER {
            self.pipeline.woken(token);
            return Activity::default();
        }
        let _ = nix::unistd::read(&self.timer, &mut [0; 8]);
        self.timer_due = None;
        let activity = self.catch_up();
        self.pipeline.expire(&mut self.engine);
        activity
    }
}
