//! What arrives at a port, until a program can read it.

use std::time::{Duration, Instant};

use uhca_control::fabric::{Loss, PortId};
use uhca_control::umad::MAX_LEN;
use uhca_wire::mad::rmpp::{Fault, field};
use uhca_wire::mad::{Mad, header};

use super::agents::AgentId;
use super::rmpp::{self, Arrival, Progress, Receiver};
use super::{Due, MadLayer, Message, OVERHEAD, Timer, address};
use crate::fabric::{Fabric, Packet, unclaimed};
use crate::sma::Disposition;

/// How long a transfer may take.
const TOTAL_TIME: Duration = Duration::from_secs(40);
/// How long a complete transfer is remembered, in case its last ACK was lost.
const AFTERMATH: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ReceptionKey {
    agent: AgentId,
    tid: u64,
    slid: u16,
    /// The base version, the class, its version and the method.
    kind: [u8; 4],
}

impl ReceptionKey {
    fn of(agent: AgentId, Packet { mad, slid, .. }: &Packet) -> Self {
        Self { agent, tid: mad.tid(), slid: *slid, kind: std::array::from_fn(|index| mad.0[index]) }
    }
}

pub(super) struct Reception {
    first: Box<Packet>,
    receiver: Receiver,
    due: Due,
}

impl MadLayer {
    /// Takes an [`Output::Deliver`](crate::fabric::Output::Deliver).
    pub fn deliver(&mut self, fabric: &mut Fabric, at: PortId, packet: &Packet, now: Instant) {
        let mad = &packet.mad;
        if mad.get(header::BASE_VERSION) != 1 {
            return fabric.trace(at, packet, Some(Loss::Unclaimed));
        }
        let Some(agent) = self.addressee(at, mad) else {
            let loss = if mad.is_response() { Loss::Unmatched } else { Loss::Unclaimed };
            fabric.trace(at, packet, Some(loss));
            if let Disposition::Reply(refusal) = unclaimed(mad) {
                answer(fabric, at, packet, *refusal, now);
            }
            return;
        };
        if !(self.agents[&agent].registration.has_rmpp() && mad.is_rmpp_active()) {
            return self.hand_over(fabric, agent, packet, mad.0.to_vec());
        }
        let send = self.matching(fabric, agent, packet);
        let goes_on = rmpp::classify(mad).and_then(|arrival| match (arrival, send) {
            (Arrival::Data, _) => self.take_segment(fabric, agent, packet, now).map(|()| true),
            (Arrival::Ack { segment, window }, Some(send)) => {
                self.acknowledge(fabric, send, (segment, window), now).map(|()| true)
            }
            (Arrival::Ack { .. }, None) => Ok(true),
            (Arrival::End, _) => Ok(false),
        });
        if let Err(fault) = goes_on {
            answer(fabric, at, packet, rmpp::abort(mad, fault), now);
        }
        if goes_on != Ok(true)
            && let Some(send) = send
        {
            self.abort_send(fabric, send);
            let key = ReceptionKey::of(agent, packet);
            if self.receptions.get(&key).is_some_and(|it| !it.receiver.is_complete()) {
                fabric.trace(at, &self.take_reception(key).first, Some(Loss::Aborted));
            }
        }
    }

    fn take_segment(
        &mut self,
        fabric: &mut Fabric,
        agent: AgentId,
        packet: &Packet,
        now: Instant,
    ) -> Result<(), Fault> {
        let key = ReceptionKey::of(agent, packet);
        let at = self.agents[&agent].port;
        if !self.receptions.contains_key(&key) {
            if packet.mad.get(field::FIRST) == 0 {
                fabric.trace(at, packet, Some(Loss::Unmatched));
                return Ok(());
            }
            if self.file_of(agent).under_way >= self.budget {
                return Err(Fault::ResourcesExhausted);
            }
            let due = self.start_timer(now + TOTAL_TIME, Timer::Reception(key));
            let first = Box::new(packet.clone());
            self.receptions.insert(key, Reception { first, receiver: Receiver::new(), due });
            self.file_of(agent).under_way += OVERHEAD;
        }
        let receiver = &mut self.receptions.get_mut(&key).expect("it was just entered").receiver;
        let before = receiver.size();
        let progress = receiver.take(&packet.mad);
        let after = receiver.size();
        if matches!(progress, Ok(Progress::Acknowledge | Progress::Complete(_))) {
            answer(fabric, at, packet, receiver.ack(&packet.mad), now);
        }
        let budget = self.budget;
        let file = self.file_of(agent);
        file.under_way = file.under_way + after - before;
        let is_too_much = after > before && (file.under_way > budget || after > MAX_LEN);
        match progress? {
            Progress::Complete(bytes) => {
                let Reception { first, receiver, .. } = self.take_reception(key);
                self.hand_over(fabric, agent, &first, bytes);
                let due = self.start_timer(now + AFTERMATH, Timer::Reception(key));
                self.receptions.insert(key, Reception { first, receiver, due });
                self.file_of(agent).under_way += OVERHEAD;
                Ok(())
            }
            _ if is_too_much => Err(Fault::ResourcesExhausted),
            _ => Ok(()),
        }
    }

    /// Queues a whole message, of which `first` is the first datagram.
    fn hand_over(&mut self, fabric: &mut Fabric, agent: AgentId, first: &Packet, bytes: Vec<u8>) {
        let at = self.agents[&agent].port;
        // This comes before the match, so that the request still times out.
        if self.file_of(agent).backlog >= self.budget {
            return fabric.trace(at, first, Some(Loss::QueueFull));
        }
        if first.mad.is_response() {
            let is_bare_segment =
                first.mad.is_rmpp_active() && !self.agents[&agent].registration.has_rmpp();
            match self.matching(fabric, agent, first) {
                Some(request) => drop(self.take_send(request)),
                None if is_bare_segment => {}
                None => return fabric.trace(at, first, Some(Loss::Unmatched)),
            }
        }
        self.enqueue(agent, Message { header: address::header(fabric.port(at), first), bytes });
    }

    pub(super) fn expire_reception(
        &mut self,
        fabric: &mut Fabric,
        key: ReceptionKey,
        now: Instant,
    ) {
        let Reception { first, receiver, .. } = self.take_reception(key);
        if !receiver.is_complete() {
            let at = self.agents[&key.agent].port;
            fabric.trace(at, &first, Some(Loss::Aborted));
            answer(fabric, at, &first, rmpp::abort(&first.mad, Fault::TotalTimeTooLong), now);
        }
    }

    pub(super) fn cancel_receptions(&mut self, agent: AgentId) {
        let keys: Vec<_> = self.receptions.keys().filter(|it| it.agent == agent).copied().collect();
        for key in keys {
            self.take_reception(key);
        }
    }

    fn take_reception(&mut self, key: ReceptionKey) -> Reception {
        let reception = self.receptions.remove(&key).expect("the key is in the table");
        self.timers.remove(&reception.due);
        self.file_of(key.agent).under_way -= OVERHEAD + reception.receiver.size();
        reception
    }
}

/// Sends `mad` back to where `packet` came from.
fn answer(fabric: &mut Fabric, at: PortId, packet: &Packet, mad: Mad, now: Instant) {
    let port = fabric.port(at);
    fabric.send(at, address::packet(port, &address::header(port, packet), mad), now);
}
