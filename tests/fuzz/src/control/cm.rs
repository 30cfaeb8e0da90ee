//! Two connection managers, whose programs ask anything and whose datagrams are tampered with.
//! Once the programs have ended, nothing stays behind.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_cm::{Manager, Membership, Output, Owner, PortView, Question};
use uhca_control::cm::{
    Action, Address, CmReply, CmRequest, ConnParam, Handle, IbAddress, Route, Transport,
};
use uhca_pages::device::DeviceId;
use uhca_wire::cm::{MAD_LEN, Mad};
use uhca_wire::mad::sa::{self, ServiceRecord};
use uhca_wire::{Gid, Header, Path};

#[derive(BorshSerialize, BorshDeserialize)]
pub enum Step {
    /// A handle counts those that the host has given out, which are otherwise hard to guess.
    Call(CmRequest),
    /// The oldest datagram for the host arrives, with the bytes laid over it.
    Arrive {
        stays: bool,
    },
    /// The bytes arrive.
    Forge,
    Lose,
    Wait {
        millis: u16,
    },
    Port {
        is_present: bool,
        is_active: bool,
        has_address: bool,
        hardware: u8,
        /// That of its partition, on InfiniBand.
        pkey: Option<u16>,
    },
    Kill,
    /// The subnet administrator answers the oldest query, with the bytes of the call that asked laid over it.
    Answer {
        is_in_time: bool,
    },
    /// The manager is replaced by one that knows only its records.
    Restart,
}

const OWNER: Owner = Owner(1);
const DEVICE: DeviceId = DeviceId(1);
const IFINDEX: u32 = 2;
const TIMED_OUT: i32 = 110;
const SERVICE_ID: u64 = 0x013f_0000 | 7174;

fn up(pkey: Option<u16>) -> Step {
    Step::Port { is_present: true, is_active: true, has_address: true, hardware: 0, pkey }
}

fn ip(host: usize) -> IpAddr {
    [192, 0, 2, host as u8 + 1].into()
}

fn gid(host: usize) -> Gid {
    Gid(((0xfe80 << 112) + host as u128 + 1).to_be_bytes())
}

/// What a subnet administrator says, if it knows only the way to the other host and its service.
fn response(query: &uhca_wire::mad::Mad, route: Option<Route>) -> Vec<u8> {
    let mut response = query.0[..sa::DATA].to_vec();
    let Some(route) = route else { return response };
    if query.attribute() == sa::PATH_RECORD {
        response.extend(route.record(SERVICE_ID).emit());
    } else if query.attribute() == sa::MEMBER_RECORD {
        response.extend(&query.0[sa::DATA..]);
    } else {
        let mut record = [0; ServiceRecord::LEN];
        sa::service_record::SERVICE_ID.set(&mut record, SERVICE_ID);
        sa::service_record::P_KEY.set(&mut record, route.pkey());
        record[ServiceRecord::GID..][..16].copy_from_slice(&route.dgid);
        sa::header::ATTRIBUTE_OFFSET.set(&mut response, record.len() as u64 / 8);
        response.extend(record);
    }
    response
}

pub struct Hosts {
    managers: [Manager; 2],
    handles: [Vec<Handle>; 2],
    flying: [VecDeque<[u8; MAD_LEN]>; 2],
    /// The way of each host to the other, if it is on InfiniBand.
    routes: [Option<Route>; 2],
    ports: [Vec<PortView>; 2],
    answers: [VecDeque<(Question, Vec<u8>)>; 2],
    now: Duration,
}

impl Hosts {
    pub fn new() -> Self {
        let (handles, flying, routes, ports, answers, now) = Default::default();
        let mut hosts = Self {
            managers: [0, 1].map(Manager::new),
            handles,
            flying,
            routes,
            ports,
            answers,
            now,
        };
        (0..2).for_each(|host| hosts.take(host, up(None), &[]));
        hosts
    }

    pub fn take(&mut self, host: usize, step: Step, bytes: &[u8]) {
        let (manager, handles) = (&mut self.managers[host], &mut self.handles[host]);
        let path = Path { sgid: ip(1 - host).into(), dgid: ip(host).into(), ..Path::default() };
        let mut receive = |bytes: &[u8]| match (Mad::parse(bytes), self.routes[host]) {
            (Some(mad), Some(back)) => manager.receive_by(back, mad, self.now),
            (Some(mad), None) => manager.receive(&path, mad, self.now),
            (None, _) => {}
        };
        match step {
            Step::Call(mut request) => {
                if let CmRequest::On(handle, _) = &mut request {
                    *handle = handles.get(handle.0 as usize).copied().unwrap_or(*handle);
                }
                if let Ok(CmReply::Created(handle)) = manager.call(OWNER, request, self.now) {
                    handles.push(handle);
                }
            }
            Step::Arrive { stays } => {
                let Some(mut mad) = self.flying[host].pop_front() else { return };
                self.flying[host].extend(stays.then_some(mad));
                mad.iter_mut().zip(bytes).for_each(|(own, byte)| *own ^= byte);
                receive(&mad);
            }
            Step::Forge => receive(&uhca_wire::mad::Mad::from_prefix(bytes).0),
            Step::Lose => _ = self.flying[host].pop_front(),
            Step::Wait { millis } => {
                self.now += Duration::from_millis(millis.into());
                manager.expire(self.now);
            }
            Step::Port { is_present, is_active, has_address, hardware, pkey } => {
                let [(gid, lid), (dgid, dlid)] =
                    [host, 1 - host].map(|it| (gid(it), 2 * it as u16 + 2));
                let member = |pkey| Membership {
                    gid,
                    lid,
                    lmc: 1,
                    pkey,
                    pkey_index: 0,
                    rate: 3,
                    packet_life: 9,
                };
                let port = PortView {
                    device: DEVICE,
                    guid: host as u64 + 1,
                    number: 1,
                    ifindex: IFINDEX,
                    active: is_active,
                    mtu: 3,
                    gids: has_address.then_some((0, path.dgid)).into_iter().collect(),
                    hardware: (vec![hardware], 0),
                    has_driver: false,
                    membership: pkey.map(member),
                };
                self.routes[host] = port.route_to(dgid, dlid, 3, 3).filter(|_| is_present);
                self.ports[host] = is_present.then_some(port).into_iter().collect();
                manager.set_ports(self.ports[host].clone(), self.now);
            }
            Step::Kill => manager.release(OWNER, self.now),
            Step::Answer { is_in_time } => {
                let Some((question, response)) = self.answers[host].pop_front() else { return };
                manager.on_sa_answer(question, is_in_time.then_some(&*response).ok_or(TIMED_OUT));
            }
            Step::Restart => {
                *manager =
                    Manager::restore(self.now.as_millis() as u64, manager.records(), self.now);
                manager.set_ports(self.ports[host].clone(), self.now);
            }
        }
        while let Some(output) = manager.output() {
            match output {
                Output::Event(_, event) => handles.extend(event.new_handle),
                Output::Lookup(handle, _) => match self.routes[host] {
                    Some(route) => manager.on_path_resolved(handle, Ok((route, ip(host)))),
                    None => manager.on_address_resolved(handle, Ok((ip(host), IFINDEX))),
                },
                Output::AskSa { question, mad, .. } => {
                    let mut response = response(&mad, self.routes[host]);
                    response.iter_mut().zip(bytes).for_each(|(own, byte)| *own ^= byte);
                    self.answers[host].push_back((question, response));
                }
                Output::Send(_, _, mad) | Output::Forward(_, mad) => {
                    self.flying[1 - host].push_back(mad.emit())
                }
            }
        }
    }

    pub fn finish(mut self) {
        for host in 0..2 {
            self.take(host, Step::Kill, &[]);
            while let Some(deadline) = self.managers[host].deadline() {
                self.now = self.now.max(deadline);
                self.take(host, Step::Wait { millis: 0 }, &[]);
            }
            assert!(self.managers[host].is_idle());
        }
    }
}

/// A connection's life, and a listener that hears what Soft-RoCE's `rping` sent.
pub fn seeds() -> Vec<Vec<(bool, Step, Vec<u8>)>> {
    let on = |far, id, action| (far, Step::Call(CmRequest::On(Handle(id), action)), Vec::new());
    let arrive = |far| (far, Step::Arrive { stays: false }, vec![0; 96]);
    let destination = Address::new(ip(1), 7174);
    let param = || ConnParam { qpn: 9, private: vec![1; 4], ..ConnParam::default() };
    let start = |port_space, transport, pkey| {
        let create =
            || Step::Call(CmRequest::Create { port_space, transport, devices: Some(vec![DEVICE]) });
        vec![
            (false, up(pkey), Vec::new()),
            (true, up(pkey), Vec::new()),
            (false, create(), Vec::new()),
            (true, create(), Vec::new()),
            on(true, 0, Action::Bind(Address { port: destination.port, ..Address::ANY })),
            on(true, 0, Action::Listen { backlog: 2 }),
        ]
    };
    let life = |(port_space, transport, pkey)| {
        let mut steps = start(port_space, transport, pkey);
        steps.extend([
            on(false, 0, Action::ResolveAddress { source: None, destination, timeout_millis: 9 }),
            on(false, 0, Action::ResolveRoute { timeout_millis: 2000 }),
            on(false, 0, Action::Connect(param())),
            arrive(true),
            on(true, 1, Action::Describe),
            on(true, 1, Action::Accept(Some(param()))),
            arrive(false),
            on(false, 0, Action::Accept(None)),
            arrive(true),
            (true, up(pkey), Vec::new()),
            on(false, 0, Action::Disconnect),
            arrive(true),
            (true, Step::Wait { millis: 2000 }, Vec::new()),
        ]);
        steps
    };
    let by_gid = |(transports, by_service): ([Transport; 2], bool)| {
        let create = |far, transport| {
            let request =
                CmRequest::Create { port_space: 0x13f, transport, devices: Some(vec![DEVICE]) };
            (far, Step::Call(request), Vec::new())
        };
        let ib = IbAddress { pkey: 0xffff, flow_info: 0, service_id: SERVICE_ID, service_mask: !0 };
        let [source, destination] = [0, 1].map(|host| Address::of_gid(gid(host), ib));
        let answer = || (false, Step::Answer { is_in_time: true }, Vec::new());
        let mut steps = vec![
            (false, up(Some(0xffff)), Vec::new()),
            (true, up(Some(0xffff)), Vec::new()),
            create(false, transports[0]),
            create(true, transports[1]),
            on(true, 0, Action::Bind(destination)),
            on(true, 0, Action::Listen { backlog: 2 }),
            on(false, 0, Action::Bind(source)),
        ];
        if by_service {
            steps.extend([
                on(false, 0, Action::ResolveService { id: Some(SERVICE_ID), name: None }),
                answer(),
                on(false, 0, Action::ListServices),
                on(false, 0, Action::ResolveRoute { timeout_millis: 9 }),
                answer(),
            ]);
        } else {
            let (dgid, sgid) = (gid(1), gid(0));
            let path = sa::PathRecord {
                dgid,
                sgid,
                dlid: 4,
                slid: 3,
                pkey: 0xffff,
                mtu: 3,
                ..Default::default()
            };
            steps.extend([
                on(
                    false,
                    0,
                    Action::ResolveAddress { source: None, destination, timeout_millis: 9 },
                ),
                on(false, 0, Action::SetPath(path.emit())),
            ]);
        }
        steps.extend([
            on(false, 0, Action::Connect(ConnParam { qpn: 9, ..ConnParam::default() })),
            (true, Step::Arrive { stays: false }, vec![0; MAD_LEN]),
            (true, Step::Restart, Vec::new()),
            on(true, 1, Action::Accept(Some(param()))),
            arrive(false),
            on(false, 0, Action::Accept(None)),
            arrive(true),
        ]);
        steps
    };
    let by_gid = [
        ([Transport::Rc; 2], true),
        ([Transport::Ud; 2], false),
        ([Transport::XrcSend, Transport::XrcRecv], false),
    ]
    .map(by_gid);
    let mut member = start(0x111, Transport::Ud, Some(0xffff));
    let group = Address::new([239, 1, 2, 3].into(), 0);
    member.push(on(false, 0, Action::Bind(Address::new(ip(0), 0))));
    member.push(on(false, 0, Action::Join { membership: 1, group, is_send_only: false }));
    member.extend([(); 2].map(|()| (false, Step::Answer { is_in_time: true }, Vec::new())));
    member.push(on(false, 0, Action::Leave { membership: 1 }));
    let mut heard = start(0x106, Transport::Rc, None);
    for packet in crate::packets::captures().into_iter().flatten() {
        let payload = &packet[Header::parse(&packet).expect("a capture is sound").len..];
        let mad = payload.get(..MAD_LEN).filter(|mad| Mad::parse(mad).is_some());
        heard.extend(mad.map(|mad| (true, Step::Forge, mad.to_vec())));
    }
    let kinds = |pkey| [(0x106, Transport::Rc, pkey), (0x111, Transport::Ud, pkey)];
    [None, Some(0xffff)]
        .into_iter()
        .flat_map(kinds)
        .map(life)
        .chain([heard, member])
        .chain(by_gid)
        .collect()
}
