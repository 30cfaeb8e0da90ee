//! What each message of the peer does in each state.

use std::time::Duration;

use uhca_control::cm::{CmEventKind as Kind, ConnParam, QpParams};
use uhca_wire::cm::{self, Mad, Message, Mra};

use super::{Effect, IbCmId, State, duration};

impl IbCmId {
    /// Takes a message that names this IB CM id. One that does not suit the state is ignored.
    pub fn receive(&mut self, Mad { transaction, message }: Mad, now: Duration) {
        use State::*;
        match (self.state, message) {
            (ReqReceived, Message::Req(_)) => self.mra(cm::ABOUT_REQ),
            (RepReceived, Message::Rep(_)) => self.mra(cm::ABOUT_REP),
            (RepSent | TimeWait, Message::Req(_) | Message::SidrReq(_))
            | (Established | TimeWait, Message::Rep(_)) => self.send_again(),
            (ReqSent, Message::Mra(Mra { about: cm::ABOUT_REQ, service_timeout, .. }))
            | (RepSent, Message::Mra(Mra { about: cm::ABOUT_REP, service_timeout, .. })) => {
                let asked = duration(self.timeout) + duration(service_timeout);
                self.mra_until.get_or_insert(now + asked);
            }
            (ReqSent, Message::Rep(rep)) => {
                self.remote_id = rep.local_id;
                self.remote_guid = rep.guid;
                self.qp_params = QpParams {
                    remote_qpn: self.qpn_in(&rep).get(),
                    sq_psn: rep.starting_psn.get(),
                    responder_resources: rep.initiator_depth,
                    initiator_depth: rep.responder_resources,
                    rnr_retry_count: rep.rnr_retry_count,
                    ..self.qp_params
                };
                self.enter(RepReceived);
                let param = self.param(&rep.private, (rep.flow_control, rep.srq));
                // A REP has no such field.
                let param = ConnParam { retry_count: 0, ..param };
                self.effects.push(Effect::Event(Kind::ConnectResponse, 0, param, None));
            }
            (RepSent, Message::Rtu(_)) => _ = self.establish(),
            (ReqSent | ReqReceived | RepSent | RepReceived | Established, Message::Rej(rej)) => {
                self.finish(None, now);
                let param = ConnParam { private: rej.private, ..ConnParam::default() };
                self.effects.push(Effect::Event(Kind::Rejected, rej.reason.into(), param, None));
            }
            (RepSent | Established | DreqSent, Message::Dreq(dreq))
                if dreq.remote_qpn.get() == self.local_qpn =>
            {
                let crossed = self.state == DreqSent;
                self.transaction = transaction;
                self.enter(DreqReceived);
                self.emit_disconnected(0);
                // The DREP waits for the program, unless that has asked for the end itself.
                if crossed {
                    self.disconnect(now);
                }
            }
            (TimeWait, Message::Dreq(_)) => {
                self.transaction = transaction;
                self.send(Message::Drep(self.plain()));
            }
            (DreqSent, Message::Drep(_) | Message::Rej(_)) => {
                self.emit_disconnected(0);
                self.finish(None, now);
            }
            (SidrSent, Message::SidrRep(rep)) => {
                self.enter(Closed);
                let param =
                    ConnParam { qpn: rep.qpn.get(), private: rep.private, ..ConnParam::default() };
                let (kind, qkey) = if rep.status == 0 {
                    (Kind::Established, Some(rep.qkey))
                } else {
                    (Kind::Unreachable, None)
                };
                self.effects.push(Effect::Event(kind, rep.status.into(), param, qkey));
            }
            _ => {}
        }
    }
}
