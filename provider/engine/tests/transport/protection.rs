//! Keys, ranges and rights.

use uhca_engine::keys::{Access, Bind, ProtectionDomain, Region, WindowType};
use uhca_engine::qp::State;
use uhca_engine::{Error, Event, Opcode, Remote, Sge, Status};
use uhca_hal::Registered;
use uhca_wire::{AtomicOp, Extra, QpType};

use crate::pair::{IOVA, MEMORY, Node, Pair, RIGHTS, SEND};

type Miss = Box<dyn Fn(&Node) -> Sge>;

/// Ways for an eight-byte entry to miss, for an access that needs `right`.
fn misses(right: Access) -> [Miss; 7] {
    let through =
        |node: &Node, region| Sge { lkey: node.keys.register(region).unwrap(), ..node.sge(0, 8) };
    let access = if right == Access::LOCAL_WRITE { Access::empty() } else { RIGHTS - right };
    [
        Box::new(|node| Sge { lkey: node.key ^ 1, ..node.sge(0, 8) }),
        Box::new(|node| node.sge(MEMORY, 8)),
        Box::new(|node| Sge { address: IOVA - 8, ..node.sge(0, 8) }),
        Box::new(|node| Sge { address: u64::MAX - 7, ..node.sge(0, 8) }),
        Box::new(move |node| {
            through(node, Region { pd: ProtectionDomain::unique(), ..node.region })
        }),
        Box::new(move |node| through(node, Region { access, ..node.region })),
        Box::new(move |node| {
            let stale = through(node, node.region);
            node.keys.deregister(stale.lkey).unwrap();
            through(node, node.region);
            stale
        }),
    ]
}

type OneSided = (Access, fn(Remote) -> Opcode);
const ONE_SIDED: [OneSided; 4] = [
    (Access::REMOTE_WRITE, |to| Opcode::Write { to, immediate: None }),
    (Access::REMOTE_WRITE, Opcode::AtomicWrite),
    (Access::REMOTE_READ, Opcode::Read),
    (Access::REMOTE_ATOMIC, |to| Opcode::Atomic(to, AtomicOp::FetchAdd(1))),
];

fn assert_refused(pair: &mut Pair, opcode: Opcode, status: Status, event: Event) {
    pair.a.write(0, &[1; 8]);
    pair.a.post(1, opcode, &[pair.a.sge(0, 8)]);
    pair.settle();
    assert_eq!(
        (pair.a.outcomes(), pair.b.events()),
        (vec![(1, status)], vec![event]),
        "{opcode:?}"
    );
    assert_eq!((pair.b.state(), pair.b.read(0, 8)), (State::Error, vec![0; 8]));
}

#[test]
fn each_miss_of_a_remote_key_is_an_access_error() {
    for (right, opcode) in ONE_SIDED {
        for miss in misses(right) {
            let mut pair = Pair::of(QpType::Rc);
            let Sge { address, lkey: rkey, .. } = miss(&pair.b);
            assert_refused(
                &mut pair,
                opcode(Remote { address, rkey }),
                Status::RemoteAccess,
                Event::QpAccessError,
            );
        }
    }
}

#[test]
fn memory_that_cannot_be_written_fails_the_request_and_not_the_owner() {
    let mut pair = Pair::of(QpType::Rc);
    let address = Registered::leak(8).memory().address();
    // SAFETY: these 8 bytes hold no Rust value, and stay mapped for good.
    let memory = unsafe { Registered::new(address, 8, false) };
    let rkey = pair.b.keys.register(Region { memory, ..pair.b.region }).unwrap();
    let opcode = Opcode::Write { to: Remote { address: IOVA, rkey }, immediate: None };
    assert_refused(&mut pair, opcode, Status::RemoteAccess, Event::QpAccessError);
}

#[test]
fn the_qps_own_flags_and_alignment_count_too() {
    for (right, opcode) in ONE_SIDED {
        let mut pair = Pair::of(QpType::Rc);
        pair.b.options.attributes.access = RIGHTS - right;
        pair.b.bring_to(State::Rts);
        let opcode = opcode(pair.b.remote(0));
        assert_refused(&mut pair, opcode, Status::RemoteInvalidRequest, Event::QpRequestError);
    }
    let mut pair = Pair::of(QpType::Rc);
    let opcode = Opcode::Atomic(pair.b.remote(4), AtomicOp::FetchAdd(1));
    assert_refused(&mut pair, opcode, Status::RemoteInvalidRequest, Event::QpRequestError);
}

#[test]
fn one_bad_entry_fails_its_request_in_order_and_sends_nothing_of_it() {
    for miss in misses(Access::LOCAL_WRITE) {
        let mut pair = Pair::of(QpType::Rc);
        let read = Opcode::Read(pair.b.remote(0));
        pair.a.post(1, read, &[pair.a.sge(0, 5000)]);
        pair.a.post(2, read, &[pair.a.sge(0, 5000), miss(&pair.a)]);
        pair.a.post(3, SEND, &[]);
        pair.settle();
        assert_eq!(
            pair.a.outcomes(),
            [(1, Status::Success), (2, Status::LocalProtection), (3, Status::Flushed)]
        );
        assert_eq!(pair.b.counted(uhca_pages::counters::Counter::TxBytes), 5000);
    }
}

#[test]
fn a_bad_or_short_receive_request_fails_both_sides() {
    let short: Miss = Box::new(|node| node.sge(0, 7));
    let cases = misses(Access::LOCAL_WRITE)
        .map(|miss| (miss, Status::LocalProtection, Status::RemoteOperation));
    for (miss, receiver, sender) in
        cases.into_iter().chain([(short, Status::LocalLength, Status::RemoteInvalidRequest)])
    {
        let mut pair = Pair::of(QpType::Rc);
        pair.b.post_recv(2, &[miss(&pair.b)]);
        pair.a.post(1, SEND, &[pair.a.sge(0, 8)]);
        pair.settle();
        assert_eq!([pair.a.outcomes(), pair.b.outcomes()], [[(1, sender)], [(2, receiver)]]);
    }
}

#[test]
fn a_key_in_use_stops_working_once_deregistered() {
    let mut pair = Pair::of(QpType::Rc);
    let write = Opcode::Write { to: pair.b.remote(0), immediate: None };
    pair.a.post(1, write, &[pair.a.sge(0, 8)]);
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(1, Status::Success)]);
    pair.b.keys.deregister(pair.b.key).unwrap();
    assert_refused(&mut pair, write, Status::RemoteAccess, Event::QpAccessError);
}

/// Binds a new window of `b` to its bytes 64 to 72, and returns the window's key.
fn bind(pair: &mut Pair, kind: WindowType, access: Access) -> u32 {
    let window = pair.b.keys.add_window(pair.b.region.pd, kind).unwrap();
    let bind = Bind {
        window,
        tag: !window as u8,
        kind,
        lkey: pair.b.key,
        address: IOVA + 64,
        len: 8,
        access,
    };
    pair.b.post(7, Opcode::Bind(bind), &[]);
    pair.settle();
    assert_eq!(pair.b.outcomes(), [(7, Status::Success)]);
    window ^ 0xff
}

#[test]
fn a_window_opens_its_range_alone_and_pins_its_region() {
    let mut pair = Pair::of(QpType::Rc);
    let rkey = bind(&mut pair, WindowType::One, Access::REMOTE_WRITE);
    assert!(matches!(pair.b.keys.deregister(pair.b.key), Err(Error::Busy(_))));
    let write = |address| Opcode::Write { to: Remote { address, rkey }, immediate: None };
    pair.a.write(0, &[5; 8]);
    pair.a.post(1, write(IOVA + 64), &[pair.a.sge(0, 8)]);
    pair.settle();
    assert_eq!((pair.a.outcomes(), pair.b.read(64, 8)), (vec![(1, Status::Success)], vec![5; 8]));
    assert_refused(&mut pair, write(IOVA + 65), Status::RemoteAccess, Event::QpAccessError);
    pair.b.keys.remove_window(rkey);
    assert_eq!(pair.b.keys.deregister(pair.b.key), Ok(()));
}

#[test]
fn a_send_can_invalidate_a_type_2_window() {
    let mut pair = Pair::of(QpType::Rc);
    let rkey = bind(&mut pair, WindowType::Two, Access::REMOTE_WRITE | Access::ZERO_BASED);
    let write = Opcode::Write { to: Remote { address: 0, rkey }, immediate: None };
    pair.b.post_recv(2, &[]);
    pair.a.post(1, write, &[pair.a.sge(0, 8)]);
    pair.a.post(2, Opcode::Send(Extra::Invalidate(rkey)), &[]);
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(1, Status::Success), (2, Status::Success)]);
    assert_eq!(pair.b.completions()[0].extra, Extra::Invalidate(rkey));
    assert_refused(&mut pair, write, Status::RemoteAccess, Event::QpAccessError);
}
