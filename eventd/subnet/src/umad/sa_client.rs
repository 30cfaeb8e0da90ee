//! What the kernel's `ib_sa` does for its connection manager: queries to the subnet administrator.
//!
//! Each port that asks gets a file of its own in the layer, so retries and RMPP are a program's.

use std::time::Instant;

use uhca_control::fabric::PortId;
use uhca_control::umad::{FileId, Header, Registration};
use uhca_pages::device::DEFAULT_PKEY;
use uhca_wire::cm::QP1;
use uhca_wire::mad::attributes::port_info::{MASTER_SM_LID, MASTER_SM_SL};
use uhca_wire::mad::{Mad, class, header, rmpp, sa};

use super::{MadLayer, Message};
use crate::fabric::Fabric;

/// A query's time is shared among so many tries.
const TRIES: u32 = 10;
/// The ids of programs' files count on from the clock, and never get this far.
const FIRST_FILE: u64 = 0xff << 56;
const AGENT: Registration = Registration {
    qpn: QP1.get(),
    class: class::ADMINISTRATION,
    class_version: sa::CLASS_VERSION,
    methods: 0,
    oui: 0,
    rmpp_version: rmpp::VERSION,
    user_rmpp: false,
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SaQuery {
    /// The answer comes with this number. No other query under way may have it.
    pub ticket: u32,
    pub mad: Mad,
    pub timeout_millis: u32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SaAnswer {
    pub ticket: u32,
    /// The whole response, or an error number. As in Linux, any bad status is EINVAL.
    pub outcome: Result<Vec<u8>, i32>,
}

pub(super) fn is_own(file: FileId) -> bool {
    file.0 >= FIRST_FILE
}

impl SaAnswer {
    pub(super) fn of(Message { header, bytes }: Message) -> Self {
        let mad = Mad::from_prefix(&bytes);
        let outcome = match (header.status, mad.status()) {
            (0, 0) => Ok(bytes),
            (0, _) => Err(libc::EINVAL),
            (errno, _) => Err(errno as i32),
        };
        Self { ticket: mad.tid() as u32, outcome }
    }
}

impl MadLayer {
    /// Sends a query from `from`. Exactly one [`Self::next_sa_answer`] follows.
    pub fn ask_sa(&mut self, fabric: &mut Fabric, from: PortId, query: SaQuery, now: Instant) {
        let SaQuery { ticket, mut mad, timeout_millis } = query;
        let file = FileId(FIRST_FILE | u64::from(from.node.0) << 8 | u64::from(from.number));
        if !self.files.contains_key(&file) {
            self.open(file, from);
            self.register(file, AGENT).expect("a new file has room for a client");
        }
        let port = fabric.port(from);
        let tries = timeout_millis.clamp(1, TRIES);
        let header = Header {
            timeout_ms: (timeout_millis / tries).max(1),
            retries: tries - 1,
            qpn: QP1.get().into(),
            lid: (port.get(MASTER_SM_LID) as u16).into(),
            sl: port.get(MASTER_SM_SL) as u8,
            pkey_index: port.pkey_index(DEFAULT_PKEY).unwrap_or(0) as u16,
            ..Header::default()
        };
        mad.set(header::TID, ticket);
        if self.write(fabric, file, Message { header, bytes: mad.0.to_vec() }, now).is_err() {
            self.sa_answers.push_back(SaAnswer { ticket, outcome: Err(libc::EINVAL) });
        }
    }

    pub fn next_sa_answer(&mut self) -> Option<SaAnswer> {
        self.sa_answers.pop_front()
    }
}
