//! QPs, SRQs, CQs and MRs as they are printed.
//!
//! The JSON that docs/reference/cli.md promises: add fields, but never change or remove one.

use std::net::Ipv6Addr;

use serde::Serialize;
use uhca_control::inventory::{CqReport, MrReport, QpReport, ReportedQpType, SrqReport};

/// The names are in the order of `enum ibv_qp_state`.
const STATES: [&str; 7] = ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"];
/// Each name is with the number of its bit in `enum ibv_access_flags`.
const RIGHTS: [(u32, &str); 8] = [
    (0, "local_write"),
    (1, "remote_write"),
    (2, "remote_read"),
    (3, "remote_atomic"),
    (4, "mw_bind"),
    (5, "zero_based"),
    (6, "on_demand"),
    (8, "flush_global"),
];

#[derive(Serialize)]
pub struct Qp {
    pub device: String,
    port: Option<u8>,
    pub lqpn: u32,
    rqpn: Option<u32>,
    rgid: Option<Ipv6Addr>,
    r#type: &'static str,
    state: &'static str,
    rq_psn: u32,
    sq_psn: u32,
    /// An XRC receive QP has none.
    pdn: Option<u64>,
}

impl Qp {
    pub fn new(device: &str, report: QpReport) -> Self {
        Self {
            device: device.to_owned(),
            port: report.port,
            lqpn: report.number,
            rqpn: report.peer.map(|(number, _)| number),
            rgid: report.peer.map(|(_, gid)| gid.into()),
            r#type: match report.kind {
                ReportedQpType::Rc => "RC",
                ReportedQpType::Uc => "UC",
                ReportedQpType::Ud => "UD",
                ReportedQpType::XrcSend => "XRC_INI",
                ReportedQpType::XrcRecv => "XRC_TGT",
            },
            state: STATES.get(usize::from(report.state)).unwrap_or(&"UNKNOWN"),
            rq_psn: report.rq_psn,
            sq_psn: report.sq_psn,
            pdn: report.pd,
        }
    }

    pub fn text(&self) -> String {
        let Self { device, lqpn, r#type: kind, state, rq_psn, sq_psn, pdn, .. } = self;
        let port = self.port.map_or("-".into(), |port| port.to_string());
        let pd = pdn.map_or(String::new(), |pdn| format!(" pdn {pdn}"));
        let peer = self.rqpn.zip(self.rgid);
        let peer = peer.map_or(String::new(), |(number, gid)| format!(" rqpn {number} rgid {gid}"));
        format!(
            "qp link {device}/{port} lqpn {lqpn}{peer} type {kind} state {state} \
             rq-psn {rq_psn} sq-psn {sq_psn}{pd}"
        )
    }
}

#[derive(Serialize)]
pub struct Srq {
    pub device: String,
    /// For an XRC SRQ this is the number that requests name it by.
    pub srqn: u32,
    r#type: &'static str,
    xrcdn: Option<u32>,
    cqn: Option<u32>,
    pdn: u64,
}

impl Srq {
    pub fn new(device: &str, SrqReport { handle, pd, xrc, .. }: SrqReport) -> Self {
        Self {
            device: device.to_owned(),
            srqn: xrc.map_or(handle, |xrc| xrc.number),
            r#type: if xrc.is_some() { "XRC" } else { "BASIC" },
            xrcdn: xrc.map(|xrc| xrc.domain),
            cqn: xrc.map(|xrc| xrc.cq),
            pdn: pd,
        }
    }

    pub fn text(&self) -> String {
        let Self { device, srqn, r#type: kind, pdn, .. } = self;
        let xrc = self.xrcdn.zip(self.cqn);
        let xrc = xrc.map_or(String::new(), |(xrcdn, cqn)| format!(" xrcdn {xrcdn} cqn {cqn}"));
        format!("srq dev {device} srqn {srqn} type {kind}{xrc} pdn {pdn}")
    }
}

#[derive(Serialize)]
pub struct Cq {
    pub device: String,
    pub cqn: u32,
    cqe: u32,
    waiting: u32,
}

impl Cq {
    pub fn new(device: &str, CqReport { handle, size, waiting, .. }: CqReport) -> Self {
        Self { device: device.to_owned(), cqn: handle, cqe: size, waiting }
    }

    pub fn text(&self) -> String {
        let Self { device, cqn, cqe, waiting } = self;
        format!("cq dev {device} cqn {cqn} cqe {cqe} waiting {waiting}")
    }
}

#[derive(Serialize)]
pub struct Mr {
    pub device: String,
    pub key: u32,
    // This is text, since many JSON readers round a number beyond 53 bits.
    address: String,
    iova: String,
    length: u64,
    access: Vec<&'static str>,
    pdn: u64,
}

impl Mr {
    pub fn new(device: &str, report: MrReport) -> Self {
        let rights = RIGHTS.into_iter().filter(|(bit, _)| report.access >> bit & 1 == 1);
        Self {
            device: device.to_owned(),
            key: report.key,
            address: format!("{:#x}", report.address),
            iova: format!("{:#x}", report.iova),
            length: report.length,
            access: rights.map(|(_, name)| name).collect(),
            pdn: report.pd,
        }
    }

    pub fn text(&self) -> String {
        let Self { device, key, address, iova, length, access, pdn } = self;
        let access = if access.is_empty() { "-".into() } else { access.join(",") };
        format!(
            "mr dev {device} key {key:#x} address {address} iova {iova} length {length} \
             access {access} pdn {pdn}"
        )
    }
}
