//! Receiving on the unreliable datagram service.

use uhca_control::counters::Counter;
use uhca_hal::{Arrival, Memory, Pieces, memory};
use uhca_wire::ip::{self, GRH_LEN, ICRC_LEN, UDP_LEN};
use uhca_wire::{Deth, Extra, MAX_HEADER, native, padding};

use super::responder::Rejection;
use super::{Common, Qp};
use crate::{Completion, CompletionOpcode, Status};

/// The GRH of a datagram of `len` bytes, or the IP header that stands for it.
#[inline]
fn grh(&Arrival { path, header, .. }: &Arrival, len: usize) -> Option<[u8; GRH_LEN]> {
    if let Some(lrh) = path.lrh {
        return lrh.is_global.then(|| native::grh(path, header, len));
    }
    let headers = header.emit(len, &mut [0; MAX_HEADER]);
    Some(ip::header(path, UDP_LEN + headers + len + padding(len) + ICRC_LEN, 0).0)
}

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
        let grh = grh(arrival, len);
        let mut message: Pieces = grh.iter().map(|grh| Memory::of(grh)).collect();
        message.extend_from_slice(arrival.payload);
        // The room for a GRH is left as it is if there was none.
        let status = match self.scatter(if grh.is_some() { 0 } else { GRH_LEN }, &message, common) {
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
            grh: grh.is_some(),
            ipv4: arrival.path.dgid.ip().is_ipv4(),
            origin: self.origin,
            ..Completion::default()
        };
        self.complete_receive(completion, arrival.header.solicited);
        // A datagram that is too long costs its request only, or any sender could end the QP.
        if status == Status::LocalProtection {
            self.fail(common);
        }
    }
}
