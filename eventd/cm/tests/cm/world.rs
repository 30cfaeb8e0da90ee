//! Two hosts with one port each, the network between them, and a clock.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use uhca_cm::{Manager, Membership, Output, Owner, PortView, Question, Record};
use uhca_control::cm::{
    Action, Address, CmEvent, CmEventKind as Kind, CmReply, CmRequest, ConnParam, Description,
    Handle, QpParams, Transport,
};
use uhca_pages::device::DeviceId;
use uhca_wire::cm::{Mad, Message};
use uhca_wire::{Gid, Path};

pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;
pub const OWNER: Owner = Owner(1);
pub const PORT: u16 = 7174;
pub const TCP: u16 = 0x106;
pub const UDP: u16 = 0x111;
pub const IB: u16 = 0x13f;
pub const LATENCY: Duration = Duration::from_millis(1);
/// Response timeout code 18.
pub const TIMEOUT: Duration = Duration::from_nanos(4096 << 18);
const DEVICE: DeviceId = DeviceId(1);
const IFINDEX: u32 = 2;

/// A host, and a handle of its manager.
pub type Id = (usize, Handle);

pub fn address(ip: &str, port: u16) -> Address {
    Address::new(ip.parse().unwrap(), port)
}

/// A host's IPv4 and IPv6 address.
pub fn ips(host: usize) -> [IpAddr; 2] {
    [format!("192.0.2.{}", host + 1), format!("2001:db8::{}", host + 1)]
        .map(|ip| ip.parse().unwrap())
}

pub fn service(host: usize) -> Address {
    Address::new(ips(host)[0], PORT)
}

pub fn port(host: usize) -> PortView {
    PortView {
        device: DEVICE,
        guid: 0x100 + host as u64,
        number: 1,
        ifindex: IFINDEX,
        active: true,
        mtu: 3,
        gids: (0..).zip(ips(host).map(Into::into)).collect(),
        hardware: (vec![host as u8], 0),
        has_driver: false,
        membership: None,
    }
}

pub fn gid(host: usize, number: u8) -> Gid {
    Gid((0xfe80 << 112 | (host as u128) << 8 | u128::from(number)).to_be_bytes())
}

/// Each port has four LIDs.
pub fn lid(host: usize, number: u8) -> u16 {
    16 * host as u16 + 4 * u16::from(number)
}

/// An InfiniBand port in the default partition, with no IP address.
pub fn hca_port(host: usize, number: u8) -> PortView {
    let (gid, lid) = (gid(host, number), lid(host, number));
    let own =
        Membership { gid, lid, lmc: 2, pkey: 0xffff, pkey_index: 0, rate: 16, packet_life: 18 };
    PortView { number, gids: Vec::new(), membership: Some(own), ..port(host) }
}

pub fn param(qpn: u32) -> ConnParam {
    ConnParam { qpn, ..ConnParam::default() }
}

fn name(message: &Message) -> &'static str {
    match message {
        Message::Req(_) => "REQ",
        Message::Mra(_) => "MRA",
        Message::Rej(_) => "REJ",
        Message::Rep(_) => "REP",
        Message::Rtu(_) => "RTU",
        Message::Dreq(_) => "DREQ",
        Message::Drep(_) => "DREP",
        Message::SidrReq(_) => "SIDR_REQ",
        Message::SidrRep(_) => "SIDR_REP",
    }
}

pub struct World {
    managers: [Manager; 2],
    pub now: Duration,
    /// The events that no test has taken yet.
    pub events: Vec<(usize, CmEvent)>,
    /// All that was put on the network, lost or not.
    pub sent: Vec<&'static str>,
    /// Gives the delay of each copy of a message that arrives.
    pub fate: Box<dyn FnMut(&'static str) -> Vec<Duration>>,
    /// Changes each message on its way, into what another implementation might send.
    pub rewrite: fn(&mut Message),
    /// The queries that no test has answered yet.
    pub queries: Vec<(Question, uhca_wire::mad::Mad)>,
    /// All that has crossed the subnet, which takes no time and loses nothing.
    pub forwarded: Vec<Mad>,
    ports: [Vec<PortView>; 2],
    flying: BTreeMap<(Duration, usize), (usize, Path, Mad)>,
    copies: usize,
    journals: [Vec<Record>; 2],
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut world = Self {
            managers: [Manager::new(seed), Manager::new(!seed)],
            now: Duration::ZERO,
            events: Vec::new(),
            sent: Vec::new(),
            fate: Box::new(|_| vec![LATENCY]),
            rewrite: |_| {},
            queries: Vec::new(),
            forwarded: Vec::new(),
            ports: Default::default(),
            flying: BTreeMap::new(),
            copies: 0,
            journals: Default::default(),
        };
        for host in [CLIENT, SERVER] {
            world.set_ports(host, vec![port(host)]);
        }
        world
    }

    /// Each host has an HCA with two ports instead.
    pub fn on_subnet(seed: u64) -> Self {
        let mut world = Self::new(seed);
        for host in [CLIENT, SERVER] {
            world.set_ports(host, vec![hca_port(host, 1), hca_port(host, 2)]);
        }
        world
    }

    /// Answers the oldest query, which is the client's, and gives that query.
    pub fn answer(&mut self, outcome: Result<&[u8], i32>) -> uhca_wire::mad::Mad {
        let (question, query) = self.queries.remove(0);
        self.managers[CLIENT].on_sa_answer(question, outcome);
        self.drain(CLIENT);
        query
    }

    /// Loses the next `count` messages of this name.
    pub fn lose(&mut self, lost: &'static str, mut count: usize) {
        self.fate = Box::new(move |name| {
            if name != lost || count == 0 {
                return vec![LATENCY];
            }
            count -= 1;
            Vec::new()
        });
    }

    fn drain(&mut self, host: usize) {
        while let Some(output) = self.managers[host].output() {
            match output {
                Output::Event(_, event) => self.events.push((host, event)),
                Output::Lookup(handle, lookup) => {
                    let family = usize::from(lookup.destination.is_ipv6());
                    let found = (lookup.destination == ips(1 - host)[family])
                        .then_some((ips(host)[family], IFINDEX));
                    self.managers[host].on_address_resolved(handle, found.ok_or(libc::ETIMEDOUT));
                }
                Output::AskSa { question, mad, .. } => self.queries.push((question, *mad)),
                Output::Forward(route, mut mad) => {
                    (self.rewrite)(&mut mad.message);
                    self.forwarded.push(mad.clone());
                    let slid = route.subnet.unwrap().slid;
                    let back =
                        hca_port(1 - host, 1).route_to(Gid(route.sgid), slid, 5, 16).unwrap();
                    let mad = Mad::parse(&mad.emit()).unwrap();
                    self.managers[1 - host].receive_by(back, mad, self.now);
                    self.drain(1 - host);
                }
                Output::Send(ifindex, path, mad) => {
                    assert_eq!(ifindex, IFINDEX);
                    let mut mad = Mad::parse(&mad.emit()).unwrap();
                    (self.rewrite)(&mut mad.message);
                    self.sent.push(name(&mad.message));
                    for delay in (self.fate)(name(&mad.message)) {
                        self.copies += 1;
                        let key = (self.now + delay, self.copies);
                        self.flying.insert(key, (1 - host, path, mad.clone()));
                    }
                }
            }
        }
        self.journals[host].extend(self.managers[host].take_changes());
    }

    /// Replaces a host's manager by one that knows only its records.
    pub fn restart(&mut self, host: usize, seed: u64) {
        let bytes = borsh::to_vec(&self.journals[host]).unwrap();
        let records: Vec<Record> = borsh::from_slice(&bytes).unwrap();
        self.managers[host] = Manager::restore(seed, records, self.now);
        self.journals[host] = self.managers[host].records();
        self.set_ports(host, self.ports[host].clone());
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            let arrival = self.flying.keys().next().map(|key| key.0);
            let next = self.managers.iter().filter_map(Manager::deadline).chain(arrival).min();
            let Some(now) = next.filter(|next| *next <= end) else { break };
            self.now = now;
            if arrival == next {
                let (host, path, mad) = self.flying.pop_first().unwrap().1;
                self.managers[host].receive(&path, mad, now);
            }
            for host in [CLIENT, SERVER] {
                self.managers[host].expire(now);
                self.drain(host);
            }
        }
        self.now = end;
    }

    /// Long enough for all answers, and too short for any timer.
    pub fn settle(&mut self) {
        self.pass(10 * LATENCY);
    }

    pub fn set_ports(&mut self, host: usize, ports: Vec<PortView>) {
        self.ports[host] = ports.clone();
        self.managers[host].set_ports(ports, self.now);
        self.drain(host);
    }

    pub fn kill(&mut self, host: usize) {
        self.managers[host].release(OWNER, self.now);
        self.drain(host);
    }

    /// Ends the programs, and checks that nothing stays behind.
    pub fn finish(mut self) {
        self.kill(CLIENT);
        self.kill(SERVER);
        self.pass(Duration::from_secs(60));
        assert!(self.managers.iter().all(|it| it.is_idle() && it.deadline().is_none()));
        assert!(self.flying.is_empty());
        assert_eq!(self.events, []);
    }

    pub fn call(&mut self, host: usize, owner: Owner, request: CmRequest) -> Result<CmReply, i32> {
        let reply = self.managers[host].call(owner, request, self.now);
        self.drain(host);
        reply.map_err(|error| error.0)
    }

    pub fn attempt(&mut self, (host, handle): Id, action: Action) -> Result<(), i32> {
        self.call(host, OWNER, CmRequest::On(handle, action)).map(drop)
    }

    #[track_caller]
    pub fn act(&mut self, id: Id, action: Action) {
        self.attempt(id, action).unwrap();
    }

    pub fn describe(&mut self, (host, handle): Id) -> Description {
        match self.call(host, OWNER, CmRequest::On(handle, Action::Describe)) {
            Ok(CmReply::Described(description)) => *description,
            other => panic!("{other:?}"),
        }
    }

    pub fn create(&mut self, host: usize, transport: Transport) -> Id {
        let port_space = match transport {
            Transport::Rc => TCP,
            Transport::Ud => UDP,
            _ => IB,
        };
        self.create_in(host, port_space, transport)
    }

    pub fn create_in(&mut self, host: usize, port_space: u16, transport: Transport) -> Id {
        let request = CmRequest::Create { port_space, transport, devices: Some(vec![DEVICE]) };
        match self.call(host, OWNER, request) {
            Ok(CmReply::Created(handle)) => (host, handle),
            other => panic!("{other:?}"),
        }
    }

    /// Takes the id's next event, which must be there and be this.
    #[track_caller]
    pub fn expect(&mut self, id: Id, kind: Kind, status: i32) -> CmEvent {
        let index = self.events.iter().position(|(host, event)| (*host, event.handle) == id);
        let event = self.events.remove(index.expect("an event")).1;
        assert_eq!((event.kind, event.status), (kind, status));
        event
    }

    pub fn listen(&mut self, host: usize, transport: Transport, backlog: u32) -> Id {
        let id = self.create(host, transport);
        self.act(id, Action::Bind(address("::", PORT)));
        self.act(id, Action::Listen { backlog });
        id
    }

    pub fn resolve(&mut self, id: Id, destination: Address) {
        self.act(id, Action::ResolveAddress { source: None, destination, timeout_millis: 2000 });
    }

    /// A new id that is ready to connect.
    pub fn routed(&mut self, host: usize, transport: Transport, destination: Address) -> Id {
        let id = self.create(host, transport);
        self.resolve(id, destination);
        self.expect(id, Kind::AddressResolved, 0);
        self.act(id, Action::ResolveRoute { timeout_millis: 2000 });
        self.expect(id, Kind::RouteResolved, 0);
        id
    }

    /// A new id of the client's, whose request has had the time to arrive.
    pub fn dial(&mut self, transport: Transport) -> Id {
        let id = self.routed(CLIENT, transport, service(SERVER));
        self.act(id, Action::Connect(param(id.1.0)));
        self.settle();
        id
    }

    #[track_caller]
    pub fn take_request(&mut self, listener: Id) -> Id {
        let id = (listener.0, self.expect(listener, Kind::ConnectRequest, 0).new_handle.unwrap());
        self.describe(id);
        id
    }

    /// Takes a request as far as the REP's arrival.
    pub fn reply(&mut self, client: Id, server: Id) {
        self.act(server, Action::Accept(Some(param(server.1.0))));
        self.settle();
        self.expect(client, Kind::ConnectResponse, 0);
    }

    pub fn establish(&mut self, client: Id, server: Id) {
        self.reply(client, server);
        self.act(client, Action::Accept(None));
        self.settle();
        self.expect(server, Kind::Established, 0);
    }
}

#[track_caller]
pub fn assert_agreed(one: QpParams, other: QpParams) {
    assert_eq!((one.sq_psn, one.rq_psn), (other.rq_psn, other.sq_psn));
    assert_eq!(
        (one.initiator_depth, one.responder_resources),
        (other.responder_resources, other.initiator_depth)
    );
}
