//! Loans and grants between two ends of one user. An access succeeds only under a grant that covers
//! it, and touches just those bytes; a loan that has been retracted is not fetched.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_control::directory::{Block, Directory, EndpointId};
use uhca_control::message::{GroupSender, Member, Peer};
use uhca_hal::direct::{Grant, Scope};
use uhca_hal::shm::{Broker, Doorbell, Link, Shm};
use uhca_hal::{Backend, Memory, Port, Route, memory, sim};
use uhca_ipc::shared::{Page, Rights};
use uhca_wire::{Extra, Gid, Header, Operation, Position, Psn, Qpn, Reth, Service};

use crate::steps;

const SIZE: usize = 8192;
/// The owner of the memory has the first block, and its user the second.
const OWNER: Qpn = Qpn::new(0x1000);
const USER: Qpn = Qpn::new(0x2000);

#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
struct Terms {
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
    Grant(u16, Terms),
    /// Of a key, or else all.
    Retract(Option<u16>),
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

struct Introducer(mpsc::Sender<OwnedFd>, Arc<OwnedFd>);

impl Broker for Introducer {
    fn connect(&self, endpoint: EndpointId) -> io::Result<Link> {
        Link::create(|memory| {
            self.0.send(memory.try_clone_to_owned()?).map_err(io::Error::other)?;
            Ok((Peer { endpoint, user: 0, same_user: true }, self.1.try_clone()?))
        })
    }

    fn members(&self, _: Gid, _: Option<GroupSender>) -> io::Result<Vec<Member>> {
        Ok(Vec::new())
    }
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
    service: Service::Rc,
    operation: Operation::Send { position: Position::ONLY, extra: Extra::None },
    destination: USER,
    psn: Psn::new(0),
    pkey: 0xffff,
    solicited: false,
    ack_request: false,
};

fn user_qp(second: bool) -> Qpn {
    Qpn::new(USER.get() + u32::from(second))
}

pub fn run(input: &[u8]) {
    let (directory, doorbell, port, region) = SURROUNDINGS.with(Clone::clone);
    let (offer, offers) = mpsc::channel();
    let end =
        |()| Shm::new(directory.clone(), Box::new(Introducer(offer.clone(), doorbell.clone())));
    let [mut owner, mut user] = [(); 2].map(end);
    let mut route = Route::new(port.clone(), OWNER);
    owner.transmit(&mut route, &SEND, &[]).unwrap();
    owner.flush();
    let peer = Peer { endpoint: EndpointId(1), user: 0, same_user: true };
    user.accept(Link::accept(peer, offers.recv().unwrap().as_fd(), doorbell.as_fd()).unwrap())
        .unwrap();
    user.receive(&mut |_| {});
    assert!(owner.direct(&mut route, USER).is_some(), "a process can reach its own memory");

    let mut expected = memory::to_vec(&[region]).unwrap();
    // Each loan has its key until that is retracted.
    let (mut grants, mut loans) = (HashMap::<u16, Terms>::new(), VecDeque::new());
    for (step, _) in steps::decode(input) {
        match step {
            Step::Grant(key, terms) => {
                let Some(memory) = region.get(terms.offset.into(), terms.len.into()) else {
                    continue;
                };
                let Terms { iova, readable, writable, second, .. } = terms;
                let grant = Grant { key: key.into(), iova, memory, readable, writable };
                owner.direct(&mut route, USER).unwrap().grant(&route, user_qp(second), &grant);
                grants.insert(key, terms);
            }
            Step::Retract(key) => {
                owner.retract(key.map_or(Scope::Qp(OWNER), |key| Scope::Key(key.into())));
                grants.retain(|other, _| key.is_some_and(|key| key != *other));
                for (lent, _) in &mut loans {
                    Option::take_if(lent, |lent| key.is_none_or(|key| key == *lent));
                }
            }
            Step::Access { key, address, len, write, second } => {
                let mut back = Route::new(port.clone(), user_qp(second));
                let mut local = vec![write.unwrap_or(0); len.into()];
                let reth = Reth { address, rkey: key.into(), len: len.into() };
                let direct = user.direct(&mut back, OWNER).unwrap();
                if direct.access(
                    &back,
                    OWNER,
                    &reth,
                    write.is_some(),
                    &[Memory::of_mut(&mut local)],
                ) {
                    let terms = grants[&key];
                    let offset = address.checked_sub(terms.iova).unwrap();
                    assert!(offset + u64::from(len) <= terms.len.into() && second == terms.second);
                    assert!(if write.is_some() { terms.writable } else { terms.readable });
                    let bytes =
                        &mut expected[usize::from(terms.offset) + offset as usize..][..len.into()];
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
    let terms =
        Terms { offset: 8, len: 100, iova: 16, readable: true, writable: true, second: false };
    let access = |write| Step::Access { key: 1, address: 20, len: 96, write, second: false };
    let lend = || Step::Lend { key: 1, offset: 0, len: 5000 };
    let grants = vec![
        Step::Grant(1, terms),
        access(Some(7)),
        access(None),
        Step::Retract(Some(1)),
        access(Some(9)),
    ];
    let loans = vec![lend(), Step::Receive, lend(), Step::Retract(None), Step::Receive];
    [grants, loans].map(|steps| steps::encode(steps.into_iter().map(|it| (it, Vec::new())))).into()
}
