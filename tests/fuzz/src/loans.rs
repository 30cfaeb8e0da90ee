//! Loans and grants between two ends of one user. An access succeeds only under a grant that covers
//! it, and touches just those bytes; a loan that has been revoked is not fetched.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_control::message::Peer;
use uhca_drivers::shm::{Link, Shm};
use uhca_drivers::sim;
use uhca_hal::direct::{Batch, Grant, Scope, Transfer};
use uhca_hal::{LocalPeers, Memory, Port, Queue, Route, memory};
use uhca_pages::directory::{Block, Directory, EndpointId};
use uhca_pages::doorbell::Doorbell;
use uhca_pages::shared::{Page, Rights};
use uhca_wire::{Extra, Gid, Header, Operation, Position, Psn, QpType, Qpn};

use crate::steps;

const SIZE: usize = 8192;
/// The owner of the memory has the first block, and its user the second.
const OWNER: Qpn = Qpn::new(0x1000);
const USER: Qpn = Qpn::new(0x2000);

#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
struct GrantSpec {
    offset: u16,
    len: u16,
    iova: u64,
    readable: bool,
    writable: bool,
    /// Whether it is for the user's second QP.
    second: bool,
}

#[derive(BorshSerialize, BorshDeserialize)]
enum Step {
    Grant(u16, GrantSpec),
    /// Of a key, or else all.
    Revoke(Option<u16>),
    Access {
        key: u16,
        address: u64,
        len: u16,
        write: Option<u8>,
        second: bool,
    },
    Lend {
        key: u16,
        offset: u16,
        len: u16,
    },
    Receive,
}

thread_local! {
    static SURROUNDINGS: (Arc<Page>, Arc<OwnedFd>, Port, Memory<'static>) = {
        let directory = Page::create("directory", Directory::WORDS, Rights::Read).unwrap().0;
        for (qpn, id) in [(OWNER, 1), (USER, 2)] {
            Directory(&directory).set_owner(Block::of(qpn.get()), Some(EndpointId(id)));
        }
        (directory.into(), Doorbell::create().unwrap().1.into(), sim::port(Gid::default()), Memory::leak(SIZE))
    };
}

const SEND: Header = Header {
    qp_type: QpType::Rc,
    operation: Operation::Send { position: Position::ONLY, extra: Extra::None },
    destination: USER,
    psn: Psn::new(0),
    pkey: 0xffff,
    solicited: false,
    ack_request: false,
    migrated: false,
    srqn: Qpn::new(0),
};

fn user_qp(second: bool) -> Qpn {
    Qpn::new(USER.get() + u32::from(second))
}

pub fn run(input: &[u8]) {
    let (directory, doorbell, port, region) = SURROUNDINGS.with(Clone::clone);
    let [mut owner, mut user] = [(); 2].map(|()| Shm::new(directory.clone(), Box::new(|_| {})));
    let peer = |id| Peer { endpoint: EndpointId(id), user: 0, same_user: true };
    let link = Link::create(|memory| {
        user.accept(Link::accept(peer(1), memory, doorbell.as_fd())?)?;
        Ok((peer(2), doorbell.try_clone()?))
    });
    owner.finish_link(EndpointId(2), link.map(Some));
    let mut route = Route::new(port.clone(), OWNER);
    owner.transmit(&mut route, &SEND, &[]).unwrap();
    owner.flush();
    user.receive(&mut |_| {});
    assert!(
        owner.direct(&mut route, USER).is_some_and(|it| it.has_cma()),
        "a process can reach its own memory"
    );

    let mut expected = memory::to_vec(&[region]).unwrap();
    // Each loan has its key until that is revoked.
    let (mut grants, mut loans) = (HashMap::<u16, GrantSpec>::new(), VecDeque::new());
    for (step, _) in steps::decode(input) {
        match step {
            Step::Grant(key, spec) => {
                let Some(memory) = region.get(spec.offset.into(), spec.len.into()) else {
                    continue;
                };
                let GrantSpec { iova, readable, writable, second, .. } = spec;
                let grant = Grant {
                    key: key.into(),
                    iova,
                    memory,
                    readable,
                    writable,
                    takes_atomics: false,
                };
                owner.direct(&mut route, USER).unwrap().grant(&route, user_qp(second), &grant);
                grants.insert(key, spec);
            }
            Step::Revoke(key) => {
                owner.revoke(key.map_or(Scope::Qp(OWNER), |key| Scope::Key(key.into())));
                grants.retain(|other, _| key.is_some_and(|key| key != *other));
                for (lent, _) in &mut loans {
                    Option::take_if(lent, |lent| key.is_none_or(|key| key == *lent));
                }
            }
            Step::Access { key, address, len, write, second } => {
                let mut back = Route::new(port.clone(), user_qp(second));
                let mut local = vec![write.unwrap_or(0); len.into()];
                let is_done = len > 0 && {
                    let local = [Memory::of_mut(&mut local)];
                    let transfers = &[Transfer { address, pieces: 1 }];
                    let batch = Batch {
                        rkey: key.into(),
                        write: write.is_some(),
                        transfers,
                        local: &local,
                    };
                    user.direct(&mut back, OWNER).unwrap().access(&back, OWNER, &batch) == 1
                };
                if is_done {
                    let spec = grants[&key];
                    let offset = address.checked_sub(spec.iova).unwrap();
                    assert!(offset + u64::from(len) <= spec.len.into() && second == spec.second);
                    assert!(if write.is_some() { spec.writable } else { spec.readable });
                    let bytes =
                        &mut expected[usize::from(spec.offset) + offset as usize..][..len.into()];
                    write.into_iter().for_each(|byte| bytes.fill(byte));
                    assert_eq!(bytes, local);
                }
            }
            Step::Lend { key, offset, len } => {
                let Some(payload) = region.get(offset.into(), len.into()).filter(|_| len > 0)
                else {
                    continue;
                };
                if owner
                    .direct(&mut route, USER)
                    .unwrap()
                    .lend(&mut route, &SEND, payload, key.into())
                    .is_ok()
                {
                    loans.push_back((Some(key), usize::from(offset)..usize::from(offset + len)));
                }
                owner.flush();
            }
            Step::Receive => {
                user.receive(&mut |arrival| {
                    let (key, range) = loans.pop_front().expect("only what was lent arrives");
                    let fetched = memory::to_vec(arrival.payload).ok();
                    assert_eq!(fetched.as_deref(), key.map(|_| &expected[range]));
                });
            }
        }
    }
    assert_eq!(memory::to_vec(&[region]).unwrap(), expected);
}

pub fn seeds() -> Vec<Vec<u8>> {
    let spec =
        GrantSpec { offset: 8, len: 100, iova: 16, readable: true, writable: true, second: false };
    let access = |write| Step::Access { key: 1, address: 20, len: 96, write, second: false };
    let lend = || Step::Lend { key: 1, offset: 0, len: 5000 };
    let grants = vec![
        Step::Grant(1, spec),
        access(Some(7)),
        access(None),
        Step::Revoke(Some(1)),
        access(Some(9)),
    ];
    let loans = vec![lend(), Step::Receive, lend(), Step::Revoke(None), Step::Receive];
    [grants, loans].map(|steps| steps::encode(steps.into_iter().map(|it| (it, Vec::new())))).into()
}
