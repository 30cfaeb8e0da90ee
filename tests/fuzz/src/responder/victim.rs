//! An engine with regions of every kind, and a second account of what may be done to them.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_engine::keys::{Access, Bind, ProtectionDomain, Region, WindowType};
use uhca_engine::qp::State;
use uhca_engine::qp::xrc::{Domain, Member, XrcSrq};
use uhca_engine::{Caller, Opcode, RecvRequest, Remote, Sge};
use uhca_hal::{Arrival, Memory, Queue, Route, RouteLimits, TxError, memory};
use uhca_pages::directory::Block;
use uhca_pages::shared::{Page, Rights};
use uhca_pages::xrc::DomainPage;
use uhca_wire::{Extra, Header, Operation, Path, QpType, Qpn, Reth};

use super::pair::{Node, Options, Pair, QP, RIGHTS, SEND};

/// The address by which requests name the start of each region.
pub const IOVA: u64 = 0x100;
const LEN: usize = 1500;
/// From one region to the next. The gaps belong to none.
const STRIDE: usize = 2048;
const GAP: usize = 256;
const LOCAL: Access = Access::LOCAL_WRITE;
/// The rights of the regions. A window onto the last follows them in the list of keys.
const REGIONS: [Access; 7] = [
    RIGHTS,
    LOCAL.union(Access::REMOTE_WRITE),
    Access::REMOTE_READ,
    LOCAL.union(Access::REMOTE_ATOMIC),
    LOCAL,
    RIGHTS,
    LOCAL.union(Access::MW_BIND),
];
/// The region of another protection domain.
const FOREIGN: usize = 5;
const WINDOW: usize = REGIONS.len();
const WINDOW_LEN: usize = 700;
const WINDOW_RIGHTS: Access = Access::REMOTE_WRITE.union(Access::REMOTE_READ);
const WATCHED: usize = REGIONS.len() * STRIDE;

/// A scatter-gather entry.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct Span {
    pub place: u8,
    pub offset: u16,
    pub len: u16,
}

/// Bytes that a request has named, through the key at `place`.
struct Permit {
    place: usize,
    range: Range<usize>,
    writes: bool,
}

pub struct Victim<'a> {
    pair: &'a mut Pair,
    keys: Vec<u32>,
    /// What each key now allows. None once it is deregistered, and before the window is bound.
    rights: Vec<Option<Access>>,
    permits: Vec<Permit>,
    expected: Vec<u8>,
}

thread_local! {
    /// Kept from one input to the next, since their memory is never freed.
    static PAIRS: RefCell<[Option<Pair>; 5]> = RefCell::default();
}

fn start(place: usize) -> usize {
    place.min(WINDOW - 1) * STRIDE + GAP
}

/// Replaces the node's QP by the receive QP of a domain, whose one SRQ has the number 0.
fn move_into_domain(node: &mut Node) {
    let (page, _) = Page::create("xrcd", DomainPage::WORDS, Rights::ReadWrite).unwrap();
    let domain = Domain { block: Block::of(QP.get()), page: Arc::new(page) };
    let srq =
        XrcSrq { domain: domain.block, queue: node.srq.clone().unwrap(), cq: node.cq.clone() };
    domain.create_qp(QP);
    node.engine.destroy_qp(QP).unwrap();
    node.engine.join_domain(Member {
        domain,
        ports: vec![node.port.clone()],
        is_elsewhere: Box::new(|_| false),
    });
    node.engine.add_srq(Qpn::new(0), srq).unwrap();
    node.engine.replicate(QP).unwrap();
    node.bring_to(State::Rts);
}

impl Victim<'_> {
    /// `kind` chooses RC, RC with an SRQ, UC, UD or XRC.
    pub fn with(kind: u8, act: impl FnOnce(&mut Victim)) {
        let kind = usize::from(kind % 5);
        let qp_type = [QpType::Rc, QpType::Rc, QpType::Uc, QpType::Ud, QpType::XrcRecv][kind];
        let mut pair = PAIRS.with_borrow_mut(|pairs| pairs[kind].take()).unwrap_or_else(|| {
            let mut pair =
                Pair::new(Options { srq: matches!(kind, 1 | 4), ..Options::of(qp_type) });
            if qp_type == QpType::XrcRecv {
                move_into_domain(&mut pair.b);
            }
            pair.b.keys.deregister(pair.b.key).unwrap();
            pair
        });
        let (node, expected) =
            (&pair.b, (0..WATCHED).map(|at| (at % 251) as u8).collect::<Vec<_>>());
        node.write(0, &expected);
        let register = |(place, access)| {
            let pd = if place == FOREIGN { ProtectionDomain::unique() } else { node.region.pd };
            let memory = node
                .region
                .memory
                .memory()
                .get(start(place), LEN)
                .and_then(|it| it.as_registered())
                .unwrap();
            node.keys.register(Region { pd, iova: IOVA, memory, access }).unwrap()
        };
        let mut keys: Vec<_> = REGIONS.into_iter().enumerate().map(register).collect();
        keys.push(node.keys.add_window(node.region.pd, WindowType::Two).unwrap());
        let mut rights: Vec<_> = REGIONS.map(Some).into_iter().chain([None]).collect();
        rights[FOREIGN] = None;
        let mut victim = Victim { pair: &mut pair, keys, rights, permits: Vec::new(), expected };
        act(&mut victim);
        victim.transmit(u8::MAX, 0);
        victim.check();
        victim.clear();
        PAIRS.with_borrow_mut(|pairs| pairs[kind] = Some(pair));
    }

    fn clear(mut self) {
        self.reset();
        (0..=WINDOW).rev().for_each(|place| self.deregister(place));
        // An SRQ gives up its requests only to messages.
        for _ in 0..self.pair.b.srq.as_ref().map_or(0, |_| 8) {
            let Options { qp_type, attributes, .. } = self.pair.b.options;
            let header = Header {
                qp_type: qp_type.peer(),
                operation: Operation::Send {
                    position: uhca_wire::Position::ONLY,
                    extra: Extra::None,
                },
                destination: QP,
                psn: attributes.rq_psn,
                pkey: 0xffff,
                solicited: false,
                ack_request: false,
                migrated: false,
                srqn: Qpn::new(0),
            };
            let (path, header) = (&self.path(), &header);
            self.receive(&Arrival {
                port: None,
                path,
                header,
                payload: &[],
                segment: 0,
                source: None,
                receipts: None,
            });
            self.reset();
        }
    }

    /// From the peer.
    pub fn path(&self) -> Path {
        self.pair.a.options.attributes.path
    }

    /// A place past the end of the list gives a key that is nearly right.
    fn key(&self, place: usize) -> u32 {
        self.keys.get(place).copied().unwrap_or(self.keys[place % WINDOW] ^ 1)
    }

    /// Notes the bytes as named, if the key opens them all. Gives the key.
    fn name(&mut self, place: usize, address: u64, len: u32, need: Access) -> u32 {
        let limit = if place == WINDOW { WINDOW_LEN } else { LEN };
        let offset = address.checked_sub(IOVA).map(|offset| offset as usize);
        let offset = offset.filter(|offset| offset.saturating_add(len as usize) <= limit);
        let rights = self.rights.get(place).copied().flatten().filter(|it| it.contains(need));
        if let Some(from) = rights.and(offset).map(|offset| start(place) + offset) {
            let writes = need.intersects(LOCAL | Access::REMOTE_CHANGE);
            self.permits.push(Permit { place, range: from..from + len as usize, writes });
        }
        self.key(place)
    }

    /// Puts keys for places.
    pub fn translate(&mut self, mut header: Header) -> Header {
        let mut name = |reth: &mut Reth, need| {
            reth.rkey = self.name(reth.rkey as usize, reth.address, reth.len, need);
        };
        match &mut header.operation {
            Operation::Write { reth: Some(reth), .. } | Operation::AtomicWrite(reth) => {
                name(reth, Access::REMOTE_WRITE);
            }
            Operation::ReadRequest(reth) => name(reth, Access::REMOTE_READ),
            Operation::Atomic { address, rkey, .. } => {
                *rkey = self.name(*rkey as usize, *address, 8, Access::REMOTE_ATOMIC);
            }
            Operation::Send { extra: Extra::Invalidate(key), .. } => *key = self.key(*key as usize),
            _ => {}
        }
        header
    }

    pub fn receive(&mut self, arrival: &Arrival) {
        self.pair.b.engine.receive(arrival);
    }

    fn sge(&mut self, Span { place, offset, len }: Span, need: Access) -> Sge {
        let (address, len) = (IOVA + u64::from(offset), len.into());
        Sge { address, len, lkey: self.name(usize::from(place) % WINDOW, address, len, need) }
    }

    pub fn post_receive(&mut self, spans: [Span; 2]) {
        let request = RecvRequest { id: 0, sges: spans.map(|span| self.sge(span, LOCAL)).into() };
        _ = match &self.pair.b.srq {
            Some(srq) => srq.post(request),
            None => self.pair.b.engine.post_recv(QP, request),
        };
    }

    pub fn post_read(&mut self, span: Span) {
        let sge = self.sge(span, LOCAL);
        _ = self.pair.b.try_post(0, Opcode::Read(Remote { address: 0, rkey: 0 }), &[sge]);
    }

    pub fn post_send(&mut self, span: Span) {
        let sge = self.sge(span, Access::empty());
        _ = self.pair.b.try_post(0, SEND, &[sge]);
    }

    pub fn bind(&mut self) {
        let (window, lkey) = (self.keys[WINDOW], self.keys[WINDOW - 1]);
        let (kind, len, access) = (WindowType::Two, WINDOW_LEN as u64, WINDOW_RIGHTS);
        let bind = Bind { window, tag: window as u8, kind, lkey, address: IOVA, len, access };
        if self.pair.b.try_post(0, Opcode::Bind(bind), &[]).is_ok() {
            self.rights[WINDOW] = Some(access);
        }
    }

    pub fn deregister(&mut self, place: usize) {
        let (place, keys) = (place % self.keys.len(), &self.pair.b.keys);
        if place == WINDOW {
            keys.remove_window(self.keys[place]);
        } else if keys.deregister(self.keys[place]).is_err() {
            return;
        }
        self.rights[place] = None;
        self.permits.retain(|permit| permit.place != place);
    }

    /// Lets time pass, and the engine send up to `room` bursts.
    pub fn transmit(&mut self, room: u8, millis: u8) {
        let Pair { wire, b: node, .. } = &mut *self.pair;
        wire.advance(wire.now() + Duration::from_millis(millis.into()));
        node.engine.expire(&mut node.station);
        let region = node.region.memory.memory();
        node.engine.transmit(Caller::Leaving, &mut Sink { room, region, permits: &self.permits });
        node.completions();
    }

    pub fn reset(&mut self) {
        let node = &mut self.pair.b;
        node.bring_to(State::Rts);
        node.completions();
        node.events();
    }

    pub fn check(&mut self) {
        let found = self.pair.b.read(0, WATCHED);
        for Permit { range, .. } in self.permits.iter().filter(|permit| permit.writes) {
            self.expected[range.clone()].copy_from_slice(&found[range.clone()]);
        }
        let changed = || found.iter().zip(&self.expected).position(|(one, other)| one != other);
        assert!(found == self.expected, "byte {:?} has changed", changed());
    }
}

/// A back end that checks where each payload comes from.
struct Sink<'a> {
    room: u8,
    region: Memory<'static>,
    permits: &'a [Permit],
}

impl Queue for Sink<'_> {
    fn route_limits(&mut self, route: &mut Route) -> RouteLimits {
        RouteLimits { burst: 2 * route.mtu.bytes(), lossy: true, receive_buffer: None }
    }

    fn transmit(&mut self, _: &mut Route, _: &Header, payload: &[Memory]) -> Result<(), TxError> {
        self.room = self.room.checked_sub(1).ok_or(TxError::Busy)?;
        for piece in payload.iter().filter(|piece| !piece.is_empty()) {
            let from = piece.address().wrapping_sub(self.region.address());
            let covers = |Permit { range, writes, .. }: &Permit| {
                // The responses to short reads come from a copy.
                let is_copy = || {
                    let permitted = self.region.get(range.start, range.len());
                    from >= self.region.len()
                        && permitted
                            .is_some_and(|it| memory::to_vec(&[it]) == memory::to_vec(&[*piece]))
                };
                !writes && (range.contains(&from) && piece.len() <= range.end - from || is_copy())
            };
            assert!(self.permits.iter().any(covers), "{} bytes from {from} are sent", piece.len());
        }
        Ok(())
    }

    fn flush(&mut self) {}

    fn receive(&mut self, _: &mut impl FnMut(&Arrival)) -> bool {
        false
    }

    fn arm(&mut self, _: bool) {}

    fn woken(&mut self, _: u32) {}
}
