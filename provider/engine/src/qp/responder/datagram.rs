//! Receiving on the unreliable datagram service.

use uhca_hal::{Arrival, Memory, Pieces, memory};
use uhca_pages::counters::Counter;
use uhca_wire::ip::{self, GRH_LEN, ICRC_LEN, UDP_LEN};
use uhca_wire::{Deth, Extra, MAX_HEADER, native, padding};

use super::{Rejection, Responder};
use crate::qp::{Common, QpContext};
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

impl Responder {
    pub fn receive_datagram(
        &mut self,
        qp: &mut QpContext,
        arrival: &Arrival,
        deth: Deth,
        immediate: Option<u32>,
        common: &mut Common,
    ) {
        self.lrh_source = qp.lrh_source_of(arrival);
        let len = memory::total(arrival.payload);
        if len != arrival.segment {
            return qp.count(Counter::DroppedMalformed);
        }
        if !self.take_recv_wqe() {
            return qp.count(Counter::DroppedNoReceive);
        }
        let grh = grh(arrival, len);
        let mut message: Pieces = grh.iter().map(|grh| Memory::of(grh)).collect();
        message.extend_from_slice(arrival.payload);
        // The room for a GRH is left as it is if there was none.
        let status =
            match self.scatter(qp, if grh.is_some() { 0 } else { GRH_LEN }, &message, common) {
                Ok(()) => Status::Success,
                Err(Rejection::Receive(status)) => status,
                Err(_) => return qp.count(Counter::DroppedMalformed),
            };
        let completion = Completion {
            status,
            opcode: CompletionOpcode::Receive,
            len: (GRH_LEN + len) as u32,
            extra: immediate.map_or(Extra::None, Extra::Immediate),
            source: deth.source,
            grh: grh.is_some(),
            ipv4: arrival.path.dgid.ip().is_ipv4(),
            lrh_source: self.lrh_source,
            ..Completion::default()
        };
        self.complete_receive(qp, completion, arrival.header.solicited);
        // A datagram that is too long costs its request only, or any sender could end the QP.
        if status == Status::LocalProtection {
            qp.fail();
        }
    }
}
