//! One side of the CM protocol for one connection, or for one SIDR request. Linux has this as an
//! `ib_cm_id`, below the `rdma_cm_id`.

mod injected;
mod receive;

use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_control::cm::{CmEventKind as Kind, ConnParam, Handle, QpParams, Route};
use uhca_wire::cm::{self, Dreq, Mad, Message, Mra, Plain, Rej, Rep, SidrRep};
use uhca_wire::{Psn, Qpn};

use crate::{Error, require};

/// This code stands for 1.07 s. Linux waits four times as long; a peer that needs more says so with an MRA.
pub const RESPONSE_TIMEOUT: u8 = 18;
pub const MAX_RETRIES: u8 = 15;
/// An MRA asks the peer to wait for 69 s while the program thinks.
const SERVICE_TIMEOUT: u8 = 24;
/// The longest wait that a peer's message can ask for: 275 s.
const LONGEST_TIMEOUT: u8 = 26;
/// This is longer than the peer's wait, so that its first retry is still known for a duplicate.
const TIME_WAIT: Duration = Duration::from_millis(1500);
const ACK_DELAY: u8 = 12;

fn duration(code: u8) -> Duration {
    Duration::from_nanos(4096 << code.min(LONGEST_TIMEOUT))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum State {
    ReqSent,
    ReqReceived,
    RepSent,
    RepReceived,
    Established,
    DreqSent,
    DreqReceived,
    SidrSent,
    SidrReceived,
    /// The connection is over, but a duplicate still gets the last answer.
    TimeWait,
    Closed,
}

#[derive(Debug, Clone)]
pub enum Effect {
    Send(Mad),
    /// The event has a Q_Key if a datagram service has answered.
    Event(Kind, i32, ConnParam, Option<u32>),
}

#[derive(Debug, Clone, BorshSerialize, BorshDeserialize)]
pub struct IbCmId {
    pub state: State,
    /// An IB CM id outlives its `rdma_cm_id`, to finish what the protocol asks.
    pub handle: Option<Handle>,
    pub route: Route,
    pub local_id: u32,
    pub remote_id: u32,
    pub qp_params: QpParams,
    #[borsh(skip)]
    pub deadline: Option<Duration>,
    #[borsh(skip)]
    pub effects: Vec<Effect>,
    service_id: u64,
    remote_guid: u64,
    pub local_qpn: u32,
    /// The side that connects has the XRC sender, and the other the receiver.
    is_xrc: bool,
    transaction: u64,
    /// What is sent again on a timeout or a duplicate.
    last: Option<[u8; cm::MAD_LEN]>,
    timeout: u8,
    retries: u8,
    max_retries: u8,
    /// The end of the time that the peer's MRA has asked for. Until then a repeat uses up no try.
    /// Repeats go on, since only they bring back an RTU or a REJ that is lost after the MRA.
    #[borsh(skip)]
    mra_until: Option<Duration>,
    has_emitted_disconnected: bool,
}

impl IbCmId {
    fn new(state: State, handle: Handle, route: Route, local_id: u32, qp_params: QpParams) -> Self {
        Self {
            state,
            handle: Some(handle),
            route,
            local_id,
            remote_id: 0,
            qp_params,
            deadline: None,
            effects: Vec::new(),
            service_id: 0,
            remote_guid: 0,
            local_qpn: 0,
            is_xrc: false,
            transaction: local_id.into(),
            last: None,
            timeout: RESPONSE_TIMEOUT,
            retries: 0,
            max_retries: MAX_RETRIES,
            mra_until: None,
            has_emitted_disconnected: false,
        }
    }

    /// Starts with sending `request`, a REQ or a SIDR_REQ.
    pub fn active(
        handle: Handle,
        route: Route,
        local_id: u32,
        request: Message,
        param: &ConnParam,
        now: Duration,
    ) -> Self {
        let mut cm_id = Self::new(State::SidrSent, handle, route, local_id, QpParams::default());
        if let Message::Req(req) = &request {
            cm_id.state = State::ReqSent;
            cm_id.local_qpn = req.qpn.get();
            cm_id.qp_params.rq_psn = req.starting_psn.get();
            cm_id.qp_params.retry_count = param.retry_count.min(7);
            cm_id.is_xrc = req.transport == cm::SERVICE_EXTENDED;
        }
        cm_id.send_with_retries(cm_id.state, request, now);
        cm_id
    }

    /// Starts with having received `request`. `rq_psn` is a random number.
    pub fn passive(
        handle: Handle,
        route: Route,
        (local_id, rq_psn): (u32, Psn),
        request: &Mad,
    ) -> Self {
        let mut cm_id =
            Self::new(State::SidrReceived, handle, route, local_id, QpParams::default());
        cm_id.transaction = request.transaction;
        match &request.message {
            Message::Req(req) => {
                cm_id.state = State::ReqReceived;
                cm_id.remote_id = req.local_id;
                cm_id.remote_guid = req.guid;
                cm_id.is_xrc = req.transport == cm::SERVICE_EXTENDED;
                cm_id.timeout = req.local_response_timeout;
                cm_id.max_retries = req.max_retries;
                cm_id.qp_params = QpParams {
                    remote_qpn: req.qpn.get(),
                    rq_psn: rq_psn.get(),
                    sq_psn: req.starting_psn.get(),
                    responder_resources: req.initiator_depth,
                    initiator_depth: req.responder_resources,
                    retry_count: req.retry_count,
                    rnr_retry_count: req.rnr_retry_count,
                };
            }
            Message::SidrReq(req) => {
                cm_id.remote_id = req.request_id;
                cm_id.service_id = req.service_id;
            }
            _ => {}
        }
        cm_id
    }

    /// The GUID and QPN of the peer, for as long as they are in this connection.
    pub fn remote_qp(&self) -> Option<(u64, u32)> {
        use State::*;
        matches!(self.state, ReqReceived | RepSent | RepReceived | Established)
            .then_some((self.remote_guid, self.qp_params.remote_qpn))
    }

    /// The number of the QP that a REP offers.
    pub fn qpn_in(&self, rep: &Rep) -> Qpn {
        if self.is_xrc { rep.eecn } else { rep.qpn }
    }

    pub fn is_over(&self) -> bool {
        use State::*;
        matches!(self.state, DreqSent | DreqReceived | TimeWait | Closed)
    }

    /// The peer's side of the qp_params, as an event shows it.
    pub fn param(&self, private: &[u8], (flow_control, srq): (bool, bool)) -> ConnParam {
        let QpParams {
            remote_qpn: qpn,
            responder_resources,
            initiator_depth,
            retry_count,
            rnr_retry_count,
            ..
        } = self.qp_params;
        let private = private.to_vec();
        ConnParam {
            qpn,
            private,
            responder_resources,
            initiator_depth,
            retry_count,
            rnr_retry_count,
            flow_control,
            srq,
        }
    }

    fn send(&mut self, message: Message) -> [u8; cm::MAD_LEN] {
        let mad = Mad { transaction: self.transaction, message };
        let bytes = mad.emit();
        self.effects.push(Effect::Send(mad));
        bytes
    }

    fn send_again(&mut self) {
        self.effects.extend(self.last.and_then(|bytes| Mad::parse(&bytes)).map(Effect::Send));
    }

    /// Sends a message that is repeated until it is answered.
    fn send_with_retries(&mut self, state: State, message: Message, now: Duration) {
        self.last = Some(self.send(message));
        self.mra_until = None;
        self.state = state;
        self.retries = 0;
        self.deadline = Some(now + duration(self.timeout));
    }

    fn enter(&mut self, state: State) {
        self.state = state;
        self.deadline = None;
    }

    /// Ends the IB CM id, with a last message or without.
    fn finish(&mut self, message: Option<Message>, now: Duration) {
        self.last = message.map(|message| self.send(message));
        self.state = State::TimeWait;
        self.deadline = Some(now + TIME_WAIT);
    }

    fn emit_event(&mut self, kind: Kind, status: i32) {
        self.effects.push(Effect::Event(kind, status, ConnParam::default(), None));
    }

    fn emit_disconnected(&mut self, status: i32) {
        if !std::mem::replace(&mut self.has_emitted_disconnected, true) {
            self.emit_event(Kind::Disconnected, status);
        }
    }

    fn plain(&self) -> Plain {
        Plain { local_id: self.local_id, remote_id: self.remote_id, private: Vec::new() }
    }

    fn mra(&mut self, about: u8) {
        let Plain { local_id, remote_id, private } = self.plain();
        self.send(Message::Mra(Mra {
            local_id,
            remote_id,
            about,
            service_timeout: SERVICE_TIMEOUT,
            private,
        }));
    }

    fn sidr_rep(&self, status: u8, qpn: u32, private: Vec<u8>) -> Message {
        let qkey = if status == 0 { uhca_control::cm::UDP_QKEY } else { 0 };
        let request_id = self.remote_id;
        let service_id = self.service_id;
        let qpn = Qpn::new(qpn);
        Message::SidrRep(SidrRep { request_id, status, qpn, service_id, qkey, private })
    }

    pub fn accept(&mut self, param: Option<ConnParam>, now: Duration) -> Result<(), Error> {
        match (self.state, param) {
            (State::ReqReceived, Some(param)) => {
                require(
                    param.private.len() <= Rep::PRIVATE_LEN,
                    "more than 196 bytes of private data",
                )?;
                let ConnParam {
                    private,
                    responder_resources,
                    initiator_depth,
                    flow_control,
                    srq,
                    ..
                } = param;
                self.qp_params.responder_resources = responder_resources;
                self.qp_params.initiator_depth = initiator_depth;
                self.local_qpn = Qpn::new(param.qpn).get();
                let mut rep = Rep {
                    local_id: self.local_id,
                    remote_id: self.remote_id,
                    qpn: Qpn::new(self.local_qpn),
                    eecn: Qpn::default(),
                    starting_psn: Psn::new(self.qp_params.rq_psn),
                    responder_resources,
                    initiator_depth,
                    ack_delay: ACK_DELAY,
                    flow_control,
                    rnr_retry_count: param.rnr_retry_count.min(7),
                    srq,
                    guid: self.route.guid,
                    private,
                };
                if self.is_xrc {
                    rep.eecn = std::mem::take(&mut rep.qpn);
                    rep.initiator_depth = 0;
                    rep.flow_control = false;
                    rep.srq = true;
                }
                self.send_with_retries(State::RepSent, Message::Rep(rep), now);
            }
            (State::RepReceived, None) => {
                self.last = Some(self.send(Message::Rtu(self.plain())));
                self.enter(State::Established);
            }
            (State::SidrReceived, Some(param)) => {
                require(
                    param.private.len() <= SidrRep::PRIVATE_LEN,
                    "more than 136 bytes of private data",
                )?;
                self.finish(Some(self.sidr_rep(0, param.qpn, param.private)), now);
            }
            _ => return require(false, "there is nothing to accept"),
        }
        Ok(())
    }

    pub fn reject(&mut self, reason: u16, private: Vec<u8>, now: Duration) -> Result<(), Error> {
        let about = match self.state {
            State::SidrReceived => {
                require(
                    private.len() <= SidrRep::PRIVATE_LEN,
                    "more than 136 bytes of private data",
                )?;
                self.finish(Some(self.sidr_rep(cm::SIDR_REJECTED, 0, private)), now);
                return Ok(());
            }
            State::ReqReceived => cm::ABOUT_REQ,
            State::RepReceived => cm::ABOUT_REP,
            State::ReqSent | State::RepSent => cm::ABOUT_OTHER,
            _ => return require(false, "there is nothing to reject"),
        };
        require(private.len() <= Rej::PRIVATE_LEN, "more than 148 bytes of private data")?;
        // Before the REP, the peer can find the connection only by this side's GUID.
        let (information_len, information) =
            if reason == cm::REJECT_TIMEOUT { (8, self.route.guid) } else { (0, 0) };
        let local_id = self.local_id;
        let remote_id = self.remote_id;
        self.finish(
            Some(Message::Rej(Rej {
                local_id,
                remote_id,
                about,
                information_len,
                reason,
                information,
                private,
            })),
            now,
        );
        Ok(())
    }

    /// Starts the disconnection, or answers the peer's. In any other state there is nothing to do.
    pub fn disconnect(&mut self, now: Duration) {
        match self.state {
            State::Established => {
                let Plain { local_id, remote_id, private } = self.plain();
                let remote_qpn = Qpn::new(self.qp_params.remote_qpn);
                self.transaction = 1 << 32 | u64::from(local_id);
                self.send_with_retries(
                    State::DreqSent,
                    Message::Dreq(Dreq { local_id, remote_id, remote_qpn, private }),
                    now,
                );
            }
            State::DreqReceived => self.finish(Some(Message::Drep(self.plain())), now),
            _ => {}
        }
    }

    pub fn establish(&mut self) -> Result<(), Error> {
        if self.state == State::Established {
            return Err(Error(libc::EISCONN, "the connection is established already"));
        }
        require(self.state == State::RepSent, "no RTU is awaited")?;
        self.enter(State::Established);
        self.emit_event(Kind::Established, 0);
        Ok(())
    }

    /// The id is gone. The peer is told in whatever way suits the state.
    pub fn abandon(&mut self, now: Duration) {
        self.handle = None;
        let reason =
            if self.state == State::ReqSent { cm::REJECT_TIMEOUT } else { cm::REJECT_CONSUMER };
        if self.state == State::SidrSent {
            self.enter(State::Closed);
        } else if self.reject(reason, Vec::new(), now).is_err() {
            self.disconnect(now);
        }
    }

    /// Sets the timer of an id that has been restored. Its last message may never have left.
    pub fn resume(&mut self, now: Duration) {
        self.deadline = match self.state {
            State::ReqSent | State::RepSent | State::DreqSent | State::SidrSent => Some(now),
            State::TimeWait => Some(now + TIME_WAIT),
            _ => None,
        };
    }

    pub fn expire(&mut self, now: Duration) {
        self.mra_until.take_if(|end| *end <= now);
        if self.state == State::TimeWait {
            if self.has_emitted_disconnected {
                self.emit_event(Kind::TimewaitExit, 0);
            }
            self.enter(State::Closed);
        } else if self.mra_until.is_some() {
            // The peer chooses the timeout, and a tiny one must not draw a flood.
            self.deadline = Some(now + duration(self.timeout.max(RESPONSE_TIMEOUT)));
            self.send_again();
        } else if self.retries < self.max_retries {
            self.retries += 1;
            self.deadline = Some(now + duration(self.timeout));
            self.send_again();
        } else if self.state == State::DreqSent {
            self.emit_disconnected(-libc::ETIMEDOUT);
            self.finish(None, now);
        } else {
            self.emit_event(Kind::Unreachable, -libc::ETIMEDOUT);
            self.enter(State::Closed);
        }
    }
}
