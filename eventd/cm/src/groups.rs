//! The memberships of ids in InfiniBand's multicast groups.
//!
//! A join is two queries. The first reads the partition's broadcast group, whose service level and
//! classes a new group takes.

use std::net::IpAddr;

use uhca_control::cm::{
    Address, CmEvent, CmEventKind as Kind, ConnParam, Handle, Route, SubnetPath, Transport,
    UDP_QKEY,
};
use uhca_pages::device::{DevicePort, FULL_MEMBER};
use uhca_wire::mad::sa::{self, member_record as member};
use uhca_wire::mad::{Mad, method};
use uhca_wire::{Gid, Qpn};

use crate::bindings::is_wildcard;
use crate::id::{Group, IdState};
use crate::question::{Question, TIMEOUT_MILLIS};
use crate::{Error, Manager, Output, require};

const MAX_PER_ID: usize = 256;
const RECORD_LEN: usize = 52;
type Record = [u8; RECORD_LEN];

/// These are bits of JoinState.
const RECEIVING: u8 = 1;
const SENDING_ONLY: u8 = 8;
const MGID_MASK: u64 = 1;
/// The MGID, port GID and JoinState.
const LEAVE_MASK: u64 = 0x1_0003;
/// This adds the Q_Key, traffic class, P_Key, SL and flow label.
const JOIN_MASK: u64 = 0x1_30c7;
const PS_IPOIB: u16 = 0x002;
const PS_UDP: u16 = 0x111;

/// Maps an IP group as RFC 4391 does. The signature's second byte is 0x1b for IPoIB itself.
fn mapped(ip: IpAddr, signature: u8, pkey: u16) -> Gid {
    let (version, group) = match ip {
        IpAddr::V4(ip) if ip.is_broadcast() => (0x40, ip.to_bits().into()),
        IpAddr::V4(ip) => (0x40, u128::from(ip.to_bits() & 0x0fff_ffff)),
        IpAddr::V6(ip) => (0x60, ip.to_bits() & ((1 << 80) - 1)),
    };
    let mut gid = u128::to_be_bytes(group);
    gid[..4].copy_from_slice(&[0xff, 0x12, version, signature]);
    gid[4..6].copy_from_slice(&(pkey | FULL_MEMBER).to_be_bytes());
    Gid(gid)
}

/// Follows `cma_set_mgid`. An MGID of 0 has the administrator choose one.
fn mgid_of(group: Address, port_space: u16, pkey: u16) -> Gid {
    let is_assigned =
        matches!(group.ip, IpAddr::V6(ip) if ip.to_bits() >> 96 & 0xfff0_ffff == 0xff10_a01b);
    if is_wildcard(group) {
        Gid::default()
    } else if is_assigned || group.ib.is_some() {
        group.ip.into()
    } else {
        mapped(group.ip, if port_space == PS_UDP { 0x01 } else { 0x1b }, pkey)
    }
}

fn record_in(response: &[u8]) -> Result<Record, i32> {
    response.get(sa::DATA..).and_then(<[u8]>::first_chunk).copied().ok_or(libc::EINVAL)
}

fn mgid_in(record: &Record) -> [u8; 16] {
    std::array::from_fn(|index| record[index])
}

/// Makes a request about `group`, which takes all else from `record`.
fn request(method: u8, mask: u64, group: &Group, mut record: Record) -> Mad {
    record[..32].copy_from_slice([group.mgid, group.port_gid].as_flattened());
    member::JOIN_STATE.set(&mut record, group.join_state);
    sa::request(method, sa::MEMBER_RECORD, mask, &record)
}

impl Manager {
    pub(crate) fn join(
        &mut self,
        handle: Handle,
        membership: u32,
        address: Address,
        is_send_only: bool,
    ) -> Result<(), Error> {
        let id = &self.ids[&handle];
        let is_ready = matches!(id.state, IdState::Bound | IdState::AddressResolved);
        let route =
            id.route.filter(|it| is_ready && it.subnet.is_some() && id.transport == Transport::Ud);
        let route = route
            .ok_or(Error(libc::EINVAL, "only a datagram id with a port and no route can join"))?;
        require(id.groups.iter().all(|it| it.membership != membership), "that number is in use")?;
        if id.port_space == PS_IPOIB {
            // Leaving would end the interface's own membership, which the daemon does not see.
            return Err(Error(libc::EOPNOTSUPP, "RDMA_PS_IPOIB cannot join groups on InfiniBand"));
        }
        if id.source.is_none_or(|it| it.ib.is_some() || is_wildcard(it)) {
            return Err(Error(
                libc::EADDRNOTAVAIL,
                "joining needs the address of an IPoIB interface",
            ));
        }
        if id.groups.len() >= MAX_PER_ID {
            return Err(Error(libc::ENOMEM, "the id is in 256 groups already"));
        }
        let group = Group {
            membership,
            device: route.device,
            port: route.port,
            port_gid: route.sgid,
            mgid: mgid_of(address, id.port_space, route.pkey()).0,
            join_state: if is_send_only { SENDING_ONLY } else { RECEIVING },
            has_joined: false,
        };
        let broadcast = mapped(std::net::Ipv4Addr::BROADCAST.into(), 0x1b, route.pkey());
        let mad = sa::request(method::GET, sa::MEMBER_RECORD, MGID_MASK, &broadcast.0);
        self.id(handle).groups.push(group);
        self.ask_about(&group, Question::Broadcast(handle, group), mad);
        Ok(())
    }

    fn ask_about(&mut self, group: &Group, question: Question, mad: Mad) {
        let from = DevicePort { device: group.device, number: group.port };
        self.outputs.push_back(Output::AskSa {
            question,
            from,
            mad: Box::new(mad),
            timeout_millis: TIMEOUT_MILLIS,
        });
    }

    /// Ends those of the id's memberships that `is_meant`.
    pub(crate) fn leave(&mut self, handle: Handle, is_meant: impl Fn(&Group) -> bool) {
        let left: Vec<_> = self.id(handle).groups.extract_if(.., |it| is_meant(it)).collect();
        for group in left {
            self.ask_to_leave(group);
        }
    }

    fn ask_to_leave(&mut self, group: Group) {
        if group.mgid != [0; 16] {
            let mad = request(sa::DELETE, LEAVE_MASK, &group, [0; _]);
            self.ask_about(&group, Question::Leave(group), mad);
        }
    }

    /// Whether an id still needs the membership of that port, so that the port must not leave.
    pub fn needs(&self, left: &Group) -> bool {
        let key = |it: &Group| (it.device, it.port, it.mgid, it.join_state);
        self.ids.values().flat_map(|id| &id.groups).any(|it| key(it) == key(left))
    }

    fn is_joining(&self, handle: Handle, group: &Group) -> bool {
        self.ids.get(&handle).is_some_and(|id| id.groups.contains(group))
    }

    pub(crate) fn on_broadcast_group(
        &mut self,
        handle: Handle,
        group: Group,
        outcome: Result<&[u8], i32>,
    ) {
        if !self.is_joining(handle, &group) {
            return;
        }
        match outcome.and_then(record_in) {
            Ok(mut record) => {
                member::Q_KEY.set(&mut record, UDP_QKEY);
                let mad = request(method::SET, JOIN_MASK, &group, record);
                self.ask_about(&group, Question::Join(handle, group), mad);
            }
            Err(errno) => self.on_joined(handle, group, Err(errno)),
        }
    }

    pub(crate) fn on_joined(&mut self, handle: Handle, group: Group, outcome: Result<&[u8], i32>) {
        let outcome = outcome.and_then(record_in);
        let route = self.ids.get(&handle).and_then(|id| id.route);
        let Some(route) = route.filter(|_| self.is_joining(handle, &group)) else {
            // The id has left while its join was on the way.
            if let Ok(record) = outcome {
                self.ask_to_leave(Group { mgid: mgid_in(&record), ..group });
            }
            return;
        };
        let event = match outcome {
            Ok(record) => {
                for own in self.id(handle).groups.iter_mut().filter(|it| **it == group) {
                    *own = Group { mgid: mgid_in(&record), has_joined: true, ..group };
                }
                CmEvent {
                    param: ConnParam { qpn: Qpn::MULTICAST.get(), ..ConnParam::default() },
                    service: Some((
                        route_to_group(route, &record),
                        member::Q_KEY.get(&record) as u32,
                    )),
                    ..CmEvent::new(handle, Kind::MulticastJoin, 0)
                }
            }
            Err(errno) => {
                // A join that got no answer may still have been made.
                self.leave(handle, |it| *it == group);
                CmEvent::new(handle, Kind::MulticastError, -errno)
            }
        };
        self.emit_event(CmEvent { membership: Some(group.membership), ..event });
    }
}

fn route_to_group(from: Route, record: &Record) -> Route {
    let subnet = from.subnet.map(|path| SubnetPath {
        dlid: member::MLID.get(record) as u16,
        sl: member::SL.get(record) as u8,
        rate: member::RATE.get(record) as u8,
        ..path
    });
    Route {
        dgid: mgid_in(record),
        flow_label: member::FLOW_LABEL.get(record) as u32,
        traffic_class: member::TRAFFIC_CLASS.get(record) as u8,
        hop_limit: member::HOP_LIMIT.get(record) as u8,
        subnet,
        ..from
    }
}
