//! Receiving on the unreliable datagram service.

use uhca_control::counters::Counter;
use uhca_hal::{Arrival, Memory, Pieces, memory};
use uhca_wire::ip::{self, GRH_LEN, ICRC_LEN, UDP_LEN};
use uhca_wire::{Deth, Extra, MAX_HEADER, padding};

use super::responder::Rejection;
use super::{Common, Qp};
use crate::{Completion, CompletionOpcode, Status};

impl Qp {
    pub(super) fn receive_datagram(
        &mut self,
        arrival: &Arrival,
        deth: Deth,
        immediate: Option<u32>,
        common: &mut Common,
    ) {
        let len = memory::total(arrival.payload);
        if len != arrival.segment {
            return self.count(Counter::DroppedMalformed);
        }
        if !self.hold_receive() {
            return self.count(Counter::DroppedNoReceive);
        }
        let headers = arrival.header.emit(len, &mut [0; MAX_HEADER]);
        let (grh, _) =
            ip::header(arrival.path, UDP_LEN + headers + len + padding(len) + ICRC_LEN, 0);
        let mut message = Pieces::from_slice(&[Memory::of(&grh)]);
        message.extend_from_slice(arrival.payload);
        let status = match self.scatter(0, &message, common) {
            Ok(()) => Status::Success,
            Err(Rejection::Receive(status)) => status,
            Err(_) => return self.count(Counter::DroppedMalformed),
        };
        let completion = Completion {
            status,
            opcode: CompletionOpcode::Receive,
            len: (GRH_LEN + len) as u32,
            extra: immediate.map_or(Extra::None, Extra::Immediate),
            source: deth.source,
            grh: true,
            ipv4: arrival.path.dgid.ip().is_ipv4(),
            ..Completion::default()
        };
        self.complete_receive(completion, arrival.header.solicited);
        // A datagram that is too long costs its request only, or any sender could end the QP.
        if status == Status::LocalProtection {
            self.fail(common);
        }
    }
}
