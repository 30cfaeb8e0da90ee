//! A simulated wire in virtual time, for tests. It is seeded, so a failure can be replayed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use uhca_hal::memory::{self, Fault, Memory};
use uhca_hal::receipt::{Receipt, ReceiptBook};
use uhca_hal::{Arrival, Port, Queue, Registered, Route, RouteLimits, TxCounts, TxError};
use uhca_pages::counters::CounterPage;
use uhca_pages::device::{DEFAULT_PKEY, DeviceId, DevicePage, DevicePort, PortState};
use uhca_pages::shared::{Page, Rights};
use uhca_wire::{Gid, Header, MAX_HEADER, Mtu, Path, Qpn};

/// An active port with one GID, which no daemon stands behind.
///
/// # Panics
///
/// If its pages cannot be allocated.
pub fn port(gid: Gid) -> Port {
    active_port(gid, DevicePage::words(1), PortState::default())
}

/// As [`port`], on InfiniBand. It has the default P_Key, and reaches nothing yet.
pub fn infiniband_port(gid: Gid, lid: u16) -> Port {
    let mut state = PortState { link_layer: PortState::INFINIBAND, ..PortState::default() };
    state.subnet.lid = lid;
    state.subnet.pkeys[0] = DEFAULT_PKEY;
    active_port(gid, DevicePage::infiniband_words(1), state)
}

/// A simulated port is named after its GID.
pub fn port_id(Gid([.., a, b, c, d]): Gid) -> DevicePort {
    DevicePort { device: DeviceId(u32::from_be_bytes([a, b, c, d])), number: 1 }
}

fn active_port(gid: Gid, words: usize, state: PortState) -> Port {
    let page = |words| Arc::new(Page::create("uhca-sim", words, Rights::Read).expect("a page").0);
    let mut state = PortState { state: PortState::ACTIVE, active_mtu: Mtu::MAX.code(), ..state };
    state.gids[0] = gid.0;
    let device = page(words);
    DevicePage(&device).publish(1, &state);
    Port::new(device, port_id(gid), page(CounterPage::WORDS), 0)
}

/// What the wire does to packets. The chances are from 0 to 1.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Impairments {
    pub loss: f64,
    pub duplication: f64,
    /// The chance that a packet is overtaken by later ones.
    pub reordering: f64,
    /// The chance that a transmit finds no room.
    pub congestion: f64,
    /// The chance that two consecutive packets of a burst travel in one frame.
    pub cohesion: f64,
}

struct Frame {
    sender: Gid,
    path: Path,
    header: Vec<u8>,
    payload: Vec<u8>,
    segment: usize,
}

struct WireState {
    now: Duration,
    random: fastrand::Rng,
    impairments: Impairments,
    /// The frames are sorted by their time of arrival, and then in the order sent.
    in_flight: BTreeMap<(Duration, u64), Frame>,
    sent: u64,
}

impl WireState {
    fn happens(&mut self, chance: f64) -> bool {
        self.random.f64() < chance
    }

    fn is_congested(&mut self) -> bool {
        self.happens(self.impairments.congestion)
    }

    fn send_frame(&mut self, frame: impl Fn() -> Frame) {
        let impairments = self.impairments;
        for _ in 0..1 + u8::from(self.happens(impairments.duplication)) {
            let extra_delay =
                if self.happens(impairments.reordering) { self.random.u32(1..6) } else { 0 };
            self.sent += 1;
            if !self.happens(impairments.loss) {
                self.in_flight
                    .insert((self.now + Wire::LATENCY * (1 + extra_delay), self.sent), frame());
            }
        }
    }
}

/// The medium and its clock.
#[derive(Clone)]
pub struct Wire(Arc<Mutex<WireState>>);

impl Wire {
    pub const LATENCY: Duration = Duration::from_micros(10);

    pub fn new(seed: u64, impairments: Impairments) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        let state = WireState {
            now: Duration::ZERO,
            random,
            impairments,
            in_flight: BTreeMap::new(),
            sent: 0,
        };
        Self(Arc::new(Mutex::new(state)))
    }

    fn state(&self) -> MutexGuard<'_, WireState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a queue that receives what is sent to `gid`, and every InfiniBand packet that another
    /// sent: a subnet on this wire has two ports.
    pub fn queue(&self, gid: Gid) -> SimQueue {
        SimQueue {
            wire: self.clone(),
            gid,
            second_gid: None,
            is_lossy: true,
            receive_buffer: None,
            takes_receipts: false,
            reads_late: false,
            unread: VecDeque::new(),
            tx_counts: TxCounts::default(),
        }
    }

    pub fn set_impairments(&self, impairments: Impairments) {
        self.state().impairments = impairments;
    }

    pub fn now(&self) -> Duration {
        self.state().now
    }

    /// Moves the clock on to `time`, unless it is past that.
    pub fn advance(&self, time: Duration) {
        let mut state = self.state();
        state.now = state.now.max(time);
    }

    /// How many frames have yet to be received.
    pub fn in_flight(&self) -> usize {
        self.state().in_flight.len()
    }

    pub fn next_arrival(&self) -> Option<Duration> {
        self.state().in_flight.keys().next().map(|(time, _)| *time)
    }
}

/// The queue of one address on a [`Wire`].
pub struct SimQueue {
    /// The queue also receives for this address, which is that of another port.
    pub second_gid: Option<Gid>,
    /// The queue's [`RouteLimits`] reports this and `receive_buffer`, whatever the impairments are.
    pub is_lossy: bool,
    pub receive_buffer: Option<usize>,
    /// Whether a responder is told that its requester can read its receipts.
    pub takes_receipts: bool,
    /// Whether the queue keeps the registered pieces of a payload, and reads them one
    /// [`Wire::LATENCY`] later, as a device does by DMA. Set it before the first burst.
    pub reads_late: bool,
    unread: VecDeque<UnreadBurst>,
    tx_counts: TxCounts,
    wire: Wire,
    gid: Gid,
}

/// A burst that the queue has taken, and whose payload it has yet to read.
struct UnreadBurst {
    due: Duration,
    path: Path,
    mtu: Mtu,
    header: Header,
    payload: Vec<Piece>,
}

enum Piece {
    Registered(Registered),
    /// Other memory, such as inline data, does not outlast the call, so it is copied at once.
    Copied(Vec<u8>),
}

impl Piece {
    fn keep(memory: &Memory) -> Result<Self, Fault> {
        match memory.as_registered() {
            Some(registered) => Ok(Self::Registered(registered)),
            None => memory::to_vec(&[*memory]).map(Self::Copied),
        }
    }

    fn memory(&self) -> Memory<'_> {
        match self {
            Self::Registered(registered) => registered.memory(),
            Self::Copied(bytes) => Memory::of(bytes),
        }
    }
}

impl SimQueue {
    /// Reads and sends the bursts that are due. One whose memory has gone is lost.
    fn read_due_bursts(&mut self) {
        let now = self.wire.now();
        while self.unread.front().is_some_and(|burst| burst.due <= now)
            && let Some(burst) = self.unread.pop_front()
        {
            let pieces: Vec<Memory> = burst.payload.iter().map(Piece::memory).collect();
            if let Ok(bytes) = memory::to_vec(&pieces) {
                self.send_burst(burst.path, burst.mtu, &burst.header, &bytes);
            }
            self.tx_counts.completed += 1;
        }
    }

    /// Cuts a burst into frames, and puts them on the wire.
    fn send_burst(&self, path: Path, mtu: Mtu, header: &Header, bytes: &[u8]) {
        let mut state = self.wire.state();
        let impairments = state.impairments;
        let packets = mtu.packets(bytes.len());
        let mtu = mtu.bytes();
        let mut start = 0;
        for end in 1..=packets {
            if end < packets && state.happens(impairments.cohesion) {
                continue;
            }
            let part = &bytes[start as usize * mtu..bytes.len().min(end as usize * mtu)];
            let mut headers = [0; MAX_HEADER];
            let len = header.part(start, end == packets).emit(part.len(), &mut headers);
            state.send_frame(|| Frame {
                sender: self.gid,
                path,
                header: headers[..len].to_vec(),
                payload: part.to_vec(),
                segment: part.len().min(mtu),
            });
            start = end;
        }
    }
}

/// No simulated process ever ends, so no receipt is ever asked for.
#[derive(Debug)]
struct UnreadReceipts;

impl ReceiptBook for UnreadReceipts {
    fn leave(&self, _: &Route, _: Qpn, _: Receipt) -> bool {
        true
    }
}

impl Queue for SimQueue {
    fn route_limits(&mut self, route: &mut Route) -> RouteLimits {
        RouteLimits {
            burst: 4 * route.mtu.bytes(),
            lossy: self.is_lossy,
            receive_buffer: self.receive_buffer,
        }
    }

    fn transmit(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        if self.wire.state().is_congested() {
            return Err(TxError::Busy);
        }
        if !self.reads_late {
            self.send_burst(route.path, route.mtu, header, &memory::to_vec(payload)?);
            return Ok(());
        }
        self.unread.push_back(UnreadBurst {
            due: self.wire.now() + Wire::LATENCY,
            path: route.path,
            mtu: route.mtu,
            header: *header,
            payload: payload.iter().map(Piece::keep).collect::<Result<_, _>>()?,
        });
        self.tx_counts.submitted += 1;
        Ok(())
    }

    fn flush(&mut self) {}

    fn receive(&mut self, deliver: &mut impl FnMut(&Arrival)) -> bool {
        self.read_due_bursts();
        let arrived: Vec<Frame> = {
            let mut state = self.wire.state();
            let due = state.in_flight.range(..=(state.now, u64::MAX));
            let is_ours = |frame: &Frame| match frame.path.lrh {
                Some(_) => frame.sender != self.gid,
                None => frame.path.dgid == self.gid || Some(frame.path.dgid) == self.second_gid,
            };
            let keys: Vec<_> =
                due.filter(|(_, frame)| is_ours(frame)).map(|(key, _)| *key).collect();
            keys.iter().filter_map(|key| state.in_flight.remove(key)).collect()
        };
        for frame in &arrived {
            deliver(&Arrival {
                port: Some(port_id(self.gid)),
                path: &frame.path,
                header: &Header::parse(&frame.header).expect("what was emitted parses").header,
                payload: &[Memory::of(&frame.payload)],
                segment: frame.segment,
                source: None,
                receipts: self.takes_receipts.then_some(&UnreadReceipts),
            });
        }
        !arrived.is_empty()
    }

    fn arm(&mut self, _: bool) {}

    fn woken(&mut self, _: u32) {}

    fn tx_counts(&mut self) -> TxCounts {
        self.read_due_bursts();
        self.tx_counts
    }

    fn deadline(&self) -> Option<Duration> {
        self.unread.front().map(|burst| burst.due)
    }
}
