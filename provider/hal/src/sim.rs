//! A simulated wire in virtual time, for tests. It is seeded, so a failure can be replayed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use uhca_control::counters::CounterPage;
use uhca_control::device::{DEFAULT_PKEY, DevicePage, PortState};
use uhca_ipc::shared::{Page, Rights};
use uhca_wire::{Gid, Header, MAX_HEADER, Mtu, Path, Qpn};

use crate::memory::{self, Memory};
use crate::receipt::{Receipt, ReceiptBook};
use crate::{Arrival, Backend, Port, Profile, Refusal, Route};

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
    (state.subnet.lid, state.subnet.pkeys[0]) = (lid, DEFAULT_PKEY);
    active_port(gid, DevicePage::infiniband_words(1), state)
}

fn active_port(gid: Gid, words: usize, state: PortState) -> Port {
    let page = |words| Arc::new(Page::create("uhca-sim", words, Rights::Read).expect("a page").0);
    let mut state = PortState { state: PortState::ACTIVE, active_mtu: Mtu::MAX.code(), ..state };
    state.gids[0] = gid.0;
    let device = page(words);
    DevicePage(&device).publish(1, &state);
    Port::new(device, 1, page(CounterPage::WORDS), 0)
}

/// What the wire does to packets. The chances are from 0 to 1.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Weather {
    pub loss: f64,
    pub duplication: f64,
    /// The chance that a packet is overtaken by later ones.
    pub reordering: f64,
    /// The chance that a transmit finds no room.
    pub congestion: f64,
    /// The chance that two neighbours in a burst travel together.
    pub cohesion: f64,
}

struct Frame {
    sender: Gid,
    path: Path,
    header: Vec<u8>,
    payload: Vec<u8>,
    segment: usize,
}

struct State {
    now: Duration,
    random: fastrand::Rng,
    weather: Weather,
    /// By time of arrival, and then in the order sent.
    flying: BTreeMap<(Duration, u64), Frame>,
    sent: u64,
}

impl State {
    fn happens(&mut self, chance: f64) -> bool {
        self.random.f64() < chance
    }

    fn launch(&mut self, frame: impl Fn() -> Frame) {
        let weather = self.weather;
        for _ in 0..1 + u8::from(self.happens(weather.duplication)) {
            let detour = if self.happens(weather.reordering) { self.random.u32(1..6) } else { 0 };
            self.sent += 1;
            if !self.happens(weather.loss) {
                self.flying.insert((self.now + Wire::LATENCY * (1 + detour), self.sent), frame());
            }
        }
    }
}

/// The medium and its clock.
#[derive(Clone)]
pub struct Wire(Arc<Mutex<State>>);

impl Wire {
    pub const LATENCY: Duration = Duration::from_micros(10);

    pub fn new(seed: u64, weather: Weather) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        let state =
            State { now: Duration::ZERO, random, weather, flying: BTreeMap::new(), sent: 0 };
        Self(Arc::new(Mutex::new(state)))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A back end that receives what is sent to `gid`, and every InfiniBand packet that another
    /// sent: a subnet on this wire has two ports.
    pub fn station(&self, gid: Gid) -> Station {
        Station {
            wire: self.clone(),
            gid,
            is_lossy: true,
            receive_buffer: None,
            takes_receipts: false,
        }
    }

    pub fn set_weather(&self, weather: Weather) {
        self.state().weather = weather;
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
        self.state().flying.len()
    }

    pub fn next_arrival(&self) -> Option<Duration> {
        self.state().flying.keys().next().map(|(time, _)| *time)
    }
}

/// One address on a [`Wire`].
pub struct Station {
    /// What its [`Profile`] says, whatever the weather.
    pub is_lossy: bool,
    pub receive_buffer: Option<usize>,
    /// Whether a responder is told that its requester can read its receipts.
    pub takes_receipts: bool,
    wire: Wire,
    gid: Gid,
}

/// No simulated process ever ends, so no receipt is ever asked for.
#[derive(Debug)]
struct Unread;

impl ReceiptBook for Unread {
    fn leave(&self, _: &Route, _: Qpn, _: Receipt) -> bool {
        true
    }
}

impl Backend for Station {
    fn profile(&mut self, route: &mut Route) -> Profile {
        Profile {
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
    ) -> Result<(), Refusal> {
        let mut state = self.wire.state();
        let weather = state.weather;
        if state.happens(weather.congestion) {
            return Err(Refusal::Busy);
        }
        let bytes = memory::to_vec(payload)?;
        let (mtu, packets) = (route.mtu.bytes(), route.mtu.packets(bytes.len()));
        let mut start = 0;
        for end in 1..=packets {
            if end < packets && state.happens(weather.cohesion) {
                continue;
            }
            let part = &bytes[start as usize * mtu..bytes.len().min(end as usize * mtu)];
            let mut headers = [0; MAX_HEADER];
            let len = header.part(start, end == packets).emit(part.len(), &mut headers);
            state.launch(|| Frame {
                sender: self.gid,
                path: route.path,
                header: headers[..len].to_vec(),
                payload: part.to_vec(),
                segment: part.len().min(mtu),
            });
            start = end;
        }
        Ok(())
    }

    fn flush(&mut self) {}

    fn receive(&mut self, deliver: &mut impl FnMut(&Arrival)) -> bool {
        let arrived: Vec<Frame> = {
            let mut state = self.wire.state();
            let due = state.flying.range(..=(state.now, u64::MAX));
            let is_ours = |frame: &Frame| match frame.path.lrh {
                Some(_) => frame.sender != self.gid,
                None => frame.path.dgid == self.gid,
            };
            let keys: Vec<_> =
                due.filter(|(_, frame)| is_ours(frame)).map(|(key, _)| *key).collect();
            keys.iter().filter_map(|key| state.flying.remove(key)).collect()
        };
        for frame in &arrived {
            deliver(&Arrival {
                path: &frame.path,
                header: &Header::parse(&frame.header).expect("what was emitted parses").header,
                payload: &[Memory::of(&frame.payload)],
                segment: frame.segment,
                source: None,
                receipts: self.takes_receipts.then_some(&Unread),
            });
        }
        !arrived.is_empty()
    }

    fn arm(&mut self, _: bool) {}

    fn woken(&mut self, _: u32) {}
}
