//! An `rdma_cm` id as it is printed.
//!
//! The JSON that docs/reference/cli.md promises: add fields, but never change or remove one.

use std::net::SocketAddr;

use serde::Serialize;
use uhca_control::cm::{Address, Family, Transport};
use uhca_control::inventory::{CmIdReport, CmIdState};

#[derive(Serialize)]
pub struct CmId {
    device: String,
    port: Option<u8>,
    cm_idn: u32,
    state: &'static str,
    ps: &'static str,
    qp_type: &'static str,
    lqpn: Option<u32>,
    family: &'static str,
    src_addr: Option<SocketAddr>,
    dst_addr: Option<SocketAddr>,
    pid: u32,
}

impl CmId {
    pub fn new(device: &str, report: CmIdReport) -> Self {
        let socket = |address: Address| SocketAddr::new(address.ip, address.port);
        Self {
            device: device.to_owned(),
            port: report.port,
            cm_idn: report.handle.0,
            state: match report.state {
                CmIdState::AddrQuery => "ADDR_QUERY",
                CmIdState::AddrResolved => "ADDR_RESOLVED",
                CmIdState::RouteQuery => "ROUTE_QUERY",
                CmIdState::RouteResolved => "ROUTE_RESOLVED",
                CmIdState::Connect => "CONNECT",
                CmIdState::Disconnect => "DISCONNECT",
                CmIdState::AddrBound => "ADDR_BOUND",
                CmIdState::Listen => "LISTEN",
                CmIdState::AddrinfoQuery => "ADDRINFO_QUERY",
                CmIdState::AddrinfoResolved => "ADDRINFO_RESOLVED",
            },
            ps: match report.port_space {
                0x002 => "IPoIB",
                0x106 => "TCP",
                0x111 => "UDP",
                0x13f => "IB",
                _ => "UNKNOWN",
            },
            qp_type: match report.transport {
                Transport::Rc => "RC",
                Transport::Uc => "UC",
                Transport::Ud => "UD",
                Transport::XrcSend => "XRC_INI",
                Transport::XrcRecv => "XRC_TGT",
            },
            lqpn: report.qpn,
            family: match report.source.unwrap_or(Address::ANY).family() {
                Family::Ipv4 => "inet",
                Family::Ipv6 => "inet6",
                Family::Ib => "ib",
            },
            src_addr: report.source.map(socket),
            dst_addr: report.destination.map(socket),
            pid: report.pid,
        }
    }

    pub fn line(&self) -> String {
        let Self { device, cm_idn, state, ps, qp_type, family, pid, .. } = self;
        let port = self.port.map_or("-".into(), |port| port.to_string());
        let qpn = self.lqpn.map_or(String::new(), |qpn| format!(" lqpn {qpn}"));
        let source = self.src_addr.map_or(String::new(), |it| format!(" src-addr {it}"));
        let destination = self.dst_addr.map_or(String::new(), |it| format!(" dst-addr {it}"));
        format!(
            "cm_id link {device}/{port} cm-idn {cm_idn}{qpn} qp-type {qp_type} state {state} \
             ps {ps} family {family}{source}{destination} pid {pid}\n"
        )
    }
}
