//! What programs write, until it is answered, acknowledged or given up.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use uhca_control::fabric::{Loss, PortId};
use uhca_control::umad::{FileId, Header, Transaction};
use uhca_wire::mad::rmpp::Fault;
use uhca_wire::mad::{HEADER_LEN, Mad, header};

use super::agents::{Agent, AgentId};
use super::rmpp::{self, Sender};
use super::{Due, MadLayer, Message, OVERHEAD, Refused, Timer, address};
use crate::fabric::{Fabric, Packet};

/// The longest wait for an ACK.
const ACK_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SendKey {
    agent: AgentId,
    tid: u64,
    class: u8,
    /// Whom a response is for, since two requesters may choose the same id. None in a request.
    requester: Option<u16>,
    /// Tells apart the segments that a program makes itself.
    serial: u64,
}

impl SendKey {
    /// Every key of this transaction.
    fn all(self) -> RangeInclusive<Self> {
        Self { serial: 0, ..self }..=Self { serial: u64::MAX, ..self }
    }
}

pub(super) struct Send {
    port: PortId,
    header: Header,
    /// This is the whole message, or the start of a long one.
    mad: Mad,
    rmpp: Option<Sender>,
    retries_left: u32,
    due: Option<Due>,
    size: usize,
}

impl Send {
    fn packet(&self, fabric: &Fabric, mad: Mad) -> Packet {
        address::packet(fabric.port(self.port), &self.header, mad)
    }

    fn transmit(&mut self, fabric: &mut Fabric, now: Instant) {
        let mut single = self.rmpp.is_none().then(|| self.mad.clone());
        while let Some(mad) = single.take().or_else(|| self.rmpp.as_mut()?.next_segment()) {
            fabric.send(self.port, self.packet(fabric, mad), now);
        }
    }

    /// How long to wait for the next ACK or the response. None if neither is to come.
    fn timeout(&self) -> Option<Duration> {
        let timeout = self.header.timeout_ms;
        let timeout = (timeout != 0).then(|| Duration::from_millis(timeout.into()));
        match &self.rmpp {
            Some(rmpp) if !rmpp.is_done() => Some(timeout.unwrap_or(ACK_TIMEOUT).min(ACK_TIMEOUT)),
            _ => timeout,
        }
    }

    fn report(&self, fabric: &mut Fabric, loss: Loss) {
        fabric.trace(self.port, &self.packet(fabric, self.mad.clone()), Some(loss));
    }
}

impl MadLayer {
    /// A message that is valid may still be lost here, which only a trace or a status tells.
    pub fn write(
        &mut self,
        fabric: &mut Fabric,
        file: FileId,
        Message { header, bytes }: Message,
        now: Instant,
    ) -> Result<(), Refused> {
        let agent = self.agent(file, header.agent)?;
        let Agent { port, registration, .. } = self.agents[&agent];
        let mut mad = Mad::from_prefix(&bytes);
        registration.check_send(port.number, &mad, bytes.len()).map_err(Refused::Invalid)?;
        if !mad.is_response() {
            mad.set(header::TID, whole_tid(agent, mad.tid() as u32));
        }
        let size = OVERHEAD + bytes.len();
        let is_active = mad.is_rmpp_active();
        let rmpp = (is_active && registration.has_rmpp()).then(|| Sender::new(&mad, bytes));
        if registration.has_rmpp() {
            mad.clear_rmpp_header();
        }
        self.serial += 1;
        let requester = mad.is_response().then_some(header.lid.get());
        let key =
            SendKey { agent, tid: mad.tid(), class: mad.class(), requester, serial: self.serial };
        let may_repeat = is_active && rmpp.is_none();
        let retries_left = header.retries;
        let send = Box::new(Send { port, header, mad, rmpp, retries_left, due: None, size });
        if !may_repeat && self.sends.range(key.all()).next().is_some() {
            send.report(fabric, Loss::Duplicate);
        } else if send.timeout().is_some() && self.file_of(agent).under_way >= self.budget {
            self.give_up(fabric, agent, &send, Loss::QueueFull, libc::ENOMEM);
        } else {
            self.go_on(fabric, key, send, now);
        }
        Ok(())
    }

    /// Lets a request that was lost with another layer come back to its program at `end`.
    pub fn time_out(
        &mut self,
        file: FileId,
        Message { header, bytes }: Message,
        end: Instant,
    ) -> Result<(), Refused> {
        let agent = self.agent(file, header.agent)?;
        let mut mad = Mad::from_prefix(&bytes);
        mad.set(header::TID, whole_tid(agent, mad.tid() as u32));
        self.serial += 1;
        let key = SendKey {
            agent,
            tid: mad.tid(),
            class: mad.class(),
            requester: None,
            serial: self.serial,
        };
        let port = self.agents[&agent].port;
        let due = Some(self.start_timer(end, Timer::Send(key)));
        let send = Send { port, header, mad, rmpp: None, retries_left: 0, due, size: OVERHEAD };
        self.file_of(agent).under_way += send.size;
        self.sends.insert(key, Box::new(send));
        Ok(())
    }

    /// Whether a second request like it would be a duplicate.
    pub fn is_in_flight(&self, file: FileId, transaction: Transaction) -> bool {
        let Transaction { agent, class, tid } = transaction;
        self.agent(file, agent).is_ok_and(|agent| {
            let key =
                SendKey { agent, tid: whole_tid(agent, tid), class, requester: None, serial: 0 };
            self.sends.range(key.all()).next().is_some()
        })
    }

    /// The send that a response, an ACK or an ABORT refers to.
    pub(super) fn matching(&self, fabric: &Fabric, agent: AgentId, to: &Packet) -> Option<SendKey> {
        let requester = (!to.mad.is_response()).then_some(to.slid);
        let key = SendKey { agent, tid: to.mad.tid(), class: to.mad.class(), requester, serial: 0 };
        let fits = |send: &Send| {
            requester.is_some() || address::is_way_back(fabric.port(send.port), &send.header, to)
        };
        self.sends.range(key.all()).find(|(_, send)| fits(send)).map(|(key, _)| *key)
    }

    pub(super) fn acknowledge(
        &mut self,
        fabric: &mut Fabric,
        key: SendKey,
        (segment, window): (u32, u32),
        now: Instant,
    ) -> Result<(), Fault> {
        let Some(sender) = self.sends.get_mut(&key).and_then(|send| send.rmpp.as_mut()) else {
            return Ok(());
        };
        if !sender.acknowledge(segment, window)? {
            return Ok(());
        }
        let is_done = sender.is_done();
        let mut send = self.take_send(key);
        send.retries_left = send.header.retries;
        if is_done && send.timeout().is_some() && key.requester.is_none() {
            // The transfer turns round: an ACK of no segment opens the response's first window.
            let mut turn = rmpp::ack(&send.mad, 0, 1);
            turn.set(header::METHOD, send.mad.method());
            fabric.send(send.port, send.packet(fabric, turn), now);
        }
        self.go_on(fabric, key, send, now);
        Ok(())
    }

    /// Ends a transfer. As in Linux, the program is not told.
    pub(super) fn abort_send(&mut self, fabric: &mut Fabric, key: SendKey) {
        if self.sends[&key].rmpp.as_ref().is_some_and(|sender| !sender.is_done()) {
            self.take_send(key).report(fabric, Loss::Aborted);
        }
    }

    pub(super) fn retry(&mut self, fabric: &mut Fabric, key: SendKey, now: Instant) {
        let mut send = self.take_send(key);
        if send.retries_left == 0 {
            return self.give_up(fabric, key.agent, &send, Loss::TimedOut, libc::ETIMEDOUT);
        }
        send.retries_left -= 1;
        if let Some(sender) = &mut send.rmpp {
            sender.rewind();
        }
        self.go_on(fabric, key, send, now);
    }

    pub(super) fn cancel_sends(&mut self, agent: AgentId) {
        let first = SendKey { agent, tid: 0, class: 0, requester: None, serial: 0 };
        while let Some((&key, _)) =
            self.sends.range(first..).next().filter(|it| it.0.agent == agent)
        {
            self.take_send(key);
        }
    }

    pub(super) fn take_send(&mut self, key: SendKey) -> Box<Send> {
        let send = self.sends.remove(&key).expect("a key comes from the table or from a timer");
        send.due.and_then(|due| self.timers.remove(&due));
        self.file_of(key.agent).under_way -= send.size;
        send
    }

    /// Sends what may be sent, and keeps the rest if something is to come.
    fn go_on(&mut self, fabric: &mut Fabric, key: SendKey, mut send: Box<Send>, now: Instant) {
        send.transmit(fabric, now);
        if let Some(timeout) = send.timeout() {
            send.due = Some(self.start_timer(now + timeout, Timer::Send(key)));
            self.file_of(key.agent).under_way += send.size;
            self.sends.insert(key, send);
        }
    }

    /// Hands the program its own headers back, with an error.
    fn give_up(&mut self, fabric: &mut Fabric, agent: AgentId, send: &Send, why: Loss, errno: i32) {
        send.report(fabric, why);
        // opensm has no timer of its own, so these still find room when datagrams do not.
        if self.file_of(agent).backlog < 2 * self.budget {
            let header = Header { status: errno as u32, ..send.header };
            self.enqueue(agent, Message { header, bytes: send.mad.0[..HEADER_LEN].to_vec() });
        }
    }
}

fn whole_tid(agent: AgentId, lower: u32) -> u64 {
    u64::from(agent.0) << 32 | u64::from(lower)
}
