//! Two connected queues, driven as an endpoint drives them.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent};
use uhca_drivers::sim;
use uhca_hal::{Memory, Poller, Queue, Route, TxError, memory};
use uhca_pages::doorbell::Doorbell;
use uhca_wire::{Header, MAX_HEADER, Mtu, Path, Qpn};

pub const SOURCE: Qpn = Qpn::new(0x1001);
pub const DESTINATION: Qpn = Qpn::new(0x2002);
pub const SENDER: u32 = 0;
pub const RECEIVER: u32 = 1;
const TIMEOUT: Duration = Duration::from_secs(10);

/// What is needed to make two queues.
pub struct Bench {
    epoll: Arc<Epoll>,
    doorbells: [Doorbell; 2],
    pub doorbell_files: Arc<[OwnedFd; 2]>,
    addresses: [IpAddr; 2],
}

impl Bench {
    /// Here and below, the sender's comes first.
    pub fn new(addresses: [IpAddr; 2]) -> Self {
        let epoll = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap());
        let [(first, first_file), (second, second_file)] =
            [(); 2].map(|()| Doorbell::create().unwrap());
        let doorbell_files = Arc::new([first_file, second_file]);
        Self { epoll, doorbells: [first, second], doorbell_files, addresses }
    }

    pub fn pollers(&self) -> [Poller; 2] {
        [SENDER, RECEIVER].map(|owner| Poller::new(self.epoll.clone(), owner))
    }

    pub fn pair<B>(self, [sender, receiver]: [B; 2]) -> Pair<B> {
        let [sgid, dgid] = self.addresses.map(Into::into);
        let path = Path { sgid, dgid, hop_limit: 64, ..Path::default() };
        let port = sim::port(sgid);
        Pair {
            sender,
            receiver,
            route: Route { path, mtu: Mtu::MIN, ..Route::new(port, SOURCE) },
            run_as_owner: Box::new(|_| {}),
            congest: Box::new(|_| false),
            carries_flow_label: true,
            has_virtual_time: false,
            epoll: self.epoll,
            doorbells: self.doorbells,
            due: VecDeque::new(),
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct Packet {
    path: Path,
    header: Header,
    payload: Vec<u8>,
}

/// A queue may cut and join bursts as it likes, so they are compared packet by packet.
fn cut(path: Path, header: &Header, payload: &[u8], segment: usize) -> Vec<Packet> {
    let parts = if payload.is_empty() { vec![payload] } else { payload.chunks(segment).collect() };
    let packet = |(index, part): (usize, &&[u8])| {
        // This drops the fields that the packet's opcode does not carry.
        let mut bytes = [0; MAX_HEADER];
        header.part(index as u32, index + 1 == parts.len()).emit(part.len(), &mut bytes);
        Packet { path, header: Header::parse(&bytes).unwrap().header, payload: part.to_vec() }
    };
    parts.iter().enumerate().map(packet).collect()
}

pub struct Pair<B> {
    pub sender: B,
    pub receiver: B,
    pub route: Route,
    /// Does for the receiver what lies outside the trait, such as taking a connection.
    pub run_as_owner: Box<dyn FnMut(&mut B)>,
    /// Makes the medium refuse bursts or take them again, and says whether it can do that.
    pub congest: Box<dyn FnMut(bool) -> bool>,
    pub carries_flow_label: bool,
    /// Then nothing sleeps, so nothing is woken.
    pub has_virtual_time: bool,
    pub epoll: Arc<Epoll>,
    pub doorbells: [Doorbell; 2],
    /// Taken by the sender, and yet to arrive.
    pub due: VecDeque<Packet>,
}

impl<B: Queue> Pair<B> {
    fn carried(&self, path: Path) -> Path {
        Path { flow_label: if self.carries_flow_label { path.flow_label } else { 0 }, ..path }
    }

    /// Transmits `len` random bytes, gathered from three pieces and overwritten straight after.
    pub fn send(&mut self, header: &Header, len: usize) -> Result<(), TxError> {
        let mut bytes = vec![0; len];
        fastrand::Rng::with_seed(u64::from(header.psn.get()) + len as u64).fill(&mut bytes);
        let (front, rest) = Memory::of(&bytes).split(len / 3);
        let (middle, back) = rest.split(1);
        self.sender.transmit(&mut self.route, header, &[front, middle, back])?;
        self.due.extend(cut(self.carried(self.route.path), header, &bytes, self.route.mtu.bytes()));
        std::hint::black_box(&mut bytes).fill(0);
        Ok(())
    }

    pub fn send_at_once(&mut self, header: &Header, bytes: &[u8]) {
        if self.sender.transmit_at_once(&mut self.route, header, Memory::of(bytes)) {
            self.due.extend(cut(self.carried(self.route.path), header, bytes, bytes.len()));
        }
    }

    pub fn flush(&mut self) {
        self.sender.flush();
        (self.run_as_owner)(&mut self.receiver);
    }

    /// Hands the poller's events to their owners, and returns those and whoever was rung for.
    pub fn dispatch(&mut self, wait_ms: u16) -> Vec<u32> {
        let mut events = [EpollEvent::empty(); 8];
        let count = self.epoll.wait(&mut events, wait_ms).unwrap();
        let hand_over = |(owner, token)| {
            if owner == SENDER { &mut self.sender } else { &mut self.receiver }.woken(token);
            owner
        };
        let rung = (0..).zip(&self.doorbells).filter(|(_, it)| it.wait(Duration::ZERO) != 0);
        let polled = events[..count].iter().map(Poller::split).map(hand_over);
        polled.chain(rung.map(|(owner, _)| owner)).collect()
    }

    /// Waits for an event of `owner`, without calling `receive`.
    pub fn await_wake(&mut self, owner: u32) {
        let start = Instant::now();
        while !self.has_virtual_time && !self.dispatch(10).contains(&owner) {
            assert!(start.elapsed() < TIMEOUT, "end {owner} was not woken");
        }
    }

    /// Receives once, and checks what came against what is due.
    pub fn receive(&mut self) -> bool {
        let mut packets = Vec::new();
        let any = self.receiver.receive(&mut |arrival| {
            assert!(arrival.source.is_none_or(|source| source == SOURCE));
            let addressed = sim::port_id(arrival.path.dgid);
            assert!(arrival.port.is_none_or(|port| port == addressed), "another port is named");
            let payload = memory::to_vec(arrival.payload).unwrap();
            packets.extend(cut(*arrival.path, arrival.header, &payload, arrival.segment));
        });
        assert!(any || packets.is_empty(), "receive delivered something, and said it had not");
        for packet in packets {
            let packet = Packet { path: self.carried(packet.path), ..packet };
            assert_eq!(Some(packet), self.due.pop_front());
        }
        any
    }

    /// Receives all that is due, and nothing else.
    pub fn drain(&mut self) {
        self.flush();
        let start = Instant::now();
        while !self.due.is_empty() {
            assert!(start.elapsed() < TIMEOUT, "this did not arrive: {:?}", self.due[0]);
            if !self.receive() {
                self.dispatch(1);
            }
        }
        self.receive();
    }
}
