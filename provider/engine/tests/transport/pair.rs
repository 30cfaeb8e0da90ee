//! Two connected queue pairs, each with its own engine and memory.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use uhca_drivers::sim::{self, Impairments, SimQueue, Wire};
use uhca_engine::keys::{Access, Keys, ProtectionDomain, Region};
use uhca_engine::qp::{Attributes, Capacity, Change, InitAttributes, Mask, State};
use uhca_engine::{
    Caller, Completion, Cq, Data, Destination, Engine, Error, Event, Listener, Opcode, RecvRequest,
    Remote, SendRequest, Sge, Srq, Status,
};
use uhca_hal::{Memory, Port, Queue, Registered, memory};
use uhca_pages::counters::Counter;
use uhca_pages::device::PortState;
use uhca_wire::{Extra, Gid, Lrh, Mtu, Path, Psn, QpType, Qpn};

pub const MEMORY: usize = 256 * 1024;
/// The address by which requests name the start of a node's memory.
pub const IOVA: u64 = 0x10_0000;
pub const QP: Qpn = Qpn::new(0x1234);
pub const LIDS: [u16; 2] = [4, 8];
pub const QKEY: u32 = 0x1111;
pub const SEND: Opcode = Opcode::Send(Extra::None);
pub const RIGHTS: Access = Access::all()
    .difference(Access::ZERO_BASED.union(Access::ON_DEMAND).union(Access::FLUSH_PERSISTENT));

#[derive(Clone, Copy)]
pub struct Options {
    pub qp_type: QpType,
    pub attributes: Attributes,
    pub cq_entries: u32,
    /// Whether a queue pair has a send CQ, and so a requester.
    pub sends: bool,
    /// Whether a queue pair has a receive CQ, and so a responder.
    pub receives: bool,
    pub srq: bool,
    pub infiniband: bool,
    pub seed: u64,
    pub weather: Impairments,
}

impl Options {
    pub fn of(qp_type: QpType) -> Self {
        let attributes = Attributes {
            access: RIGHTS,
            qkey: QKEY,
            timeout: 14,
            retry_count: 7,
            rnr_retry: 7,
            min_rnr_timer: 1,
            rq_psn: Psn::new(0xff_fffe),
            sq_psn: Psn::new(0xff_fffe),
            max_rd_atomic: 4,
            max_dest_rd_atomic: 4,
            destination: QP,
            mtu: Mtu::MIN,
            notify_drained: true,
            ..Attributes::default()
        };
        Self {
            qp_type,
            attributes,
            cq_entries: 1000,
            sends: true,
            receives: true,
            srq: false,
            infiniband: false,
            seed: 0,
            weather: Impairments::default(),
        }
    }
}

pub struct Node {
    pub engine: Engine,
    /// The queue pair that the methods mean.
    pub qp: Qpn,
    pub keys: Arc<Keys>,
    pub cq: Arc<Cq>,
    pub srq: Option<Arc<Srq>>,
    pub region: Region,
    pub key: u32,
    pub port: Port,
    pub options: Options,
    pub station: SimQueue,
    events: Arc<Mutex<Vec<Event>>>,
}

fn listener(events: &Arc<Mutex<Vec<Event>>>) -> Listener {
    let events = Arc::clone(events);
    Box::new(move |event| events.lock().unwrap().push(event))
}

impl Node {
    fn new(wire: &Wire, mut options: Options, own: u8, peer: u8) -> Self {
        let gid = |host| Gid::from(std::net::IpAddr::from(Ipv4Addr::new(192, 0, 2, host)));
        let [lid, dlid] = [own, peer].map(|host| LIDS[usize::from(host) - 1]);
        let lrh = options.infiniband.then_some(Lrh { dlid, ..Lrh::default() });
        options.attributes.path = Path { sgid: gid(own), dgid: gid(peer), lrh, ..Path::default() };
        let port = if options.infiniband {
            let port = sim::infiniband_port(gid(own), lid);
            port.page().set_reach(1, dlid, u64::MAX);
            port
        } else {
            sim::port(gid(own))
        };
        let keys = Arc::new(Keys::default());
        let events = Arc::new(Mutex::new(Vec::new()));
        let pd = ProtectionDomain::unique();
        let clock = wire.clone();
        let region = Region { pd, iova: IOVA, memory: Registered::leak(MEMORY), access: RIGHTS };
        let cq = Arc::new(Cq::new(options.cq_entries, None, listener(&events)).unwrap());
        let srq = options.srq.then(|| Arc::new(Srq::new(pd, 8, 4, listener(&events)).unwrap()));
        let engine = Engine::new(keys.clone(), Arc::default(), Arc::new(move || clock.now()));
        let key = keys.register(region).unwrap();
        let station = wire.queue(gid(own));
        let mut node =
            Self { engine, qp: QP, keys, cq, srq, region, key, port, options, station, events };
        node.add_qp(QP);
        node
    }

    /// Makes a queue pair, and connects it to the one of the same number at the other node.
    pub fn add_qp(&mut self, number: Qpn) {
        let init = InitAttributes {
            qp_type: self.options.qp_type,
            pd: self.region.pd,
            capacity: Capacity {
                send_wr: 100,
                recv_wr: 100,
                send_sge: 4,
                recv_sge: 4,
                inline: 512,
            },
            signal_all: false,
            send_cq: self.options.sends.then(|| self.cq.clone()),
            recv_cq: self.options.receives.then(|| self.cq.clone()),
            srq: self.srq.clone(),
            listener: listener(&self.events),
        };
        self.engine.create_qp(number, init, self.port.clone()).unwrap();
        self.qp = number;
        if number != QP {
            self.options.attributes.destination = number;
        }
        self.bring_to(State::Rts);
    }

    pub fn modify(&mut self, state: State, mask: Mask) -> Result<(), Error> {
        let to = Attributes { state, ..self.options.attributes };
        self.engine
            .modify_qp(self.qp, Change { assumed: state, ..Change::of(mask | Mask::STATE, to) })
    }

    /// Resets the queue pair, and takes it as far as `goal`.
    pub fn bring_to(&mut self, goal: State) {
        let connection = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
        let (init, rtr, rts) = match self.options.qp_type {
            QpType::Ud => (Mask::QKEY, Mask::empty(), Mask::empty()),
            QpType::Uc => (Mask::ACCESS, connection, Mask::empty()),
            QpType::Rc | QpType::XrcSend | QpType::XrcRecv => (
                Mask::ACCESS,
                connection | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER,
                Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_RD_ATOMIC,
            ),
        };
        let masks = [Mask::empty(), init | Mask::PKEY_INDEX | Mask::PORT, rtr, rts | Mask::SQ_PSN];
        for (state, mask) in State::ALL.into_iter().zip(masks).take(goal as usize + 1) {
            self.modify(state, mask).unwrap();
        }
    }

    pub fn state(&self) -> State {
        self.engine.qp(self.qp).unwrap().attributes().state
    }

    pub fn sge(&self, offset: usize, len: usize) -> Sge {
        Sge { address: IOVA + offset as u64, len: len as u32, lkey: self.key }
    }

    pub fn remote(&self, offset: usize) -> Remote {
        Remote { address: IOVA + offset as u64, rkey: self.key }
    }

    /// A send to the other node, which on UD is a datagram.
    pub fn send_action(&self) -> Opcode {
        if self.options.qp_type != QpType::Ud {
            return SEND;
        }
        let to = Destination { path: self.options.attributes.path, qpn: QP, qkey: QKEY };
        Opcode::Datagram { to, immediate: None }
    }

    pub fn try_post(&mut self, id: u64, opcode: Opcode, sges: &[Sge]) -> Result<(), Error> {
        self.engine.post_send(self.qp, request(id, opcode, sges))
    }

    pub fn post(&mut self, id: u64, opcode: Opcode, sges: &[Sge]) {
        self.try_post(id, opcode, sges).unwrap();
    }

    pub fn post_recv(&mut self, id: u64, sges: &[Sge]) {
        let request = RecvRequest { id, sges: sges.into() };
        match &self.srq {
            Some(srq) => srq.post(request).unwrap(),
            None => self.engine.post_recv(self.qp, request).unwrap(),
        }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        memory::copy(&[self.region.memory.memory().split(offset).1], &[Memory::of(bytes)]).unwrap();
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        memory::to_vec(&[self.region.memory.memory().get(offset, len).unwrap()]).unwrap()
    }

    pub fn completions(&self) -> Vec<Completion> {
        let mut all = Vec::new();
        self.cq.poll(usize::MAX, |_, completion| all.push(*completion));
        all
    }

    pub fn outcomes(&self) -> Vec<(u64, Status)> {
        self.completions().iter().map(|completion| (completion.id, completion.status)).collect()
    }

    pub fn events(&self) -> Vec<Event> {
        std::mem::take(&mut self.events.lock().unwrap())
    }

    pub fn counted(&self, counter: Counter) -> u64 {
        self.port.counted(counter)
    }

    pub fn set_port(&self, state: u8) {
        self.port.page().publish(1, &PortState { state, ..self.port.page().read(1) });
    }

    pub fn step(&mut self) {
        self.step_as(Caller::Leaving);
    }

    pub fn step_as(&mut self, caller: Caller) {
        self.station.receive(&mut |arrival| self.engine.receive(arrival));
        self.engine.expire(&mut self.station);
        self.engine.transmit(caller, &mut self.station);
    }
}

pub fn request(id: u64, opcode: Opcode, sges: &[Sge]) -> SendRequest {
    let data = Data::Sges(sges.into());
    SendRequest {
        id,
        opcode,
        data,
        signalled: true,
        fence: false,
        solicited: false,
        srqn: Qpn::new(0),
        injected: None,
    }
}

pub struct Pair {
    pub wire: Wire,
    pub a: Node,
    pub b: Node,
}

impl Pair {
    pub fn new(options: Options) -> Self {
        Self::unlike([options; 2])
    }

    pub fn unlike([a, b]: [Options; 2]) -> Self {
        let wire = Wire::new(a.seed, a.weather);
        let mut a = Node::new(&wire, a, 1, 2);
        a.station.takes_receipts = true;
        Self { a, b: Node::new(&wire, b, 2, 1), wire }
    }

    pub fn of(qp_type: QpType) -> Self {
        Self::new(Options::of(qp_type))
    }

    /// Runs until nothing more is due within `span`.
    pub fn run_for(&mut self, span: Duration) {
        let end = self.wire.now() + span;
        loop {
            // As a program that polls would, so that every test meets ACKs that wait.
            self.a.step_as(Caller::Answering);
            self.a.step();
            self.b.step();
            let engines = [&self.a.engine, &self.b.engine];
            let retry = engines
                .iter()
                .any(|engine| engine.is_blocked())
                .then(|| self.wire.now() + Wire::LATENCY);
            let queues = [self.a.station.deadline(), self.b.station.deadline()];
            let times = engines
                .map(Engine::deadline)
                .into_iter()
                .chain(queues)
                .chain([self.wire.next_arrival(), retry]);
            match times.flatten().min() {
                Some(time) if time <= end => self.wire.advance(time),
                _ => return,
            }
        }
    }

    /// Runs until nothing is left to happen.
    pub fn settle(&mut self) {
        self.run_for(Duration::from_secs(10));
        assert_eq!((self.a.engine.deadline(), self.b.engine.deadline()), (None, None));
    }
}
