//! A link's page as a peer of another user may leave it. What is read from it goes on to an engine.
//!
//! A peer of the same user is trusted with addresses and process ids, so none is played here.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_control::message::Peer;
use uhca_drivers::shm::{Link, Shm};
use uhca_drivers::sim;
use uhca_hal::{LocalPeers, Memory, Port, Queue, Route, memory};
use uhca_pages::directory::{Block, Directory, EndpointId};
use uhca_pages::doorbell::Doorbell;
use uhca_pages::link::{self, MAX_BURST, Ring, Side};
use uhca_pages::shared::{Page, Rights};
use uhca_wire::{Gid, Header, Mtu, Psn, Qpn};

use crate::responder::{QP, Span, Victim};
use crate::steps;

#[derive(BorshSerialize, BorshDeserialize)]
enum Step {
    /// The peer fills its next slots. `head` follows the sequence, and the bytes are the rest.
    Fill {
        copies: u8,
        head: [u8; 4],
    },
    Store {
        word: u32,
        value: u64,
    },
    /// The peer says how far it has read.
    Consume(u64),
    Receive,
    Transmit {
        copies: u8,
        len: u16,
    },
    Arm(bool),
    Kick,
    HangUp,
}

const PEER: Peer = Peer { endpoint: EndpointId(1), user: 1, same_user: false };

thread_local! {
    static SURROUNDINGS: (Arc<Page>, Arc<OwnedFd>, Port) = {
        let directory = Page::create("directory", Directory::WORDS, Rights::Read).unwrap().0;
        Directory(&directory).set_owner(Block::of(QP.get()), Some(PEER.endpoint));
        let (_, doorbell) = Doorbell::create().unwrap();
        (directory.into(), doorbell.into(), sim::port(Gid::default()))
    };
}

pub fn run(input: &[u8]) {
    let Some((&kind, input)) = input.split_first() else { return };
    Victim::with(kind, |victim| play(victim, input));
}

fn play(victim: &mut Victim, input: &[u8]) {
    let (directory, doorbell, port) = SURROUNDINGS.with(Clone::clone);
    let mut shm = Shm::new(directory, Box::new(|_| {}));
    let (page, fd) = Page::create("link", link::WORDS, Rights::ReadWrite).unwrap();
    shm.accept(Link::accept(PEER, fd.as_fd(), doorbell.as_fd()).unwrap()).unwrap();
    let (ring, mut filled) = (Ring::new(&page, Side::Creator), 0u32);
    let mut route = Route::new(port, Qpn::new(2));
    victim.post_receive([Span { place: 0, offset: 0, len: 700 }; 2]);
    for (step, bytes) in steps::decode(input) {
        match step {
            Step::Fill { copies, head } => {
                for _ in 0..=copies {
                    let slot = ring.slot(filled);
                    filled += 1;
                    for (word, chunk) in slot[1..].iter().zip(bytes.as_chunks().0) {
                        word.store(u64::from_le_bytes(*chunk), Relaxed);
                    }
                    let head = u64::from(u32::from_le_bytes(head));
                    slot[0].store(head << 32 | u64::from(filled), Relaxed);
                }
            }
            Step::Store { word, value } => page[word as usize % link::WORDS].store(value, Relaxed),
            Step::Consume(value) => Ring::new(&page, Side::Acceptor).consumed.store(value, Relaxed),
            Step::Receive => while receive(&mut shm, victim) {},
            Step::Transmit { copies, len } => {
                let payload = vec![0; usize::from(len).min(MAX_BURST)];
                let Ok(parsed) = Header::parse(bytes) else { continue };
                let header = Header { destination: QP, ..parsed.header };
                for _ in 0..=copies % 32 {
                    _ = shm.transmit(&mut route, &header, &[Memory::of(&payload)]);
                }
                shm.flush();
            }
            Step::Arm(wake) => shm.arm(wake),
            Step::Kick => _ = shm.kick(),
            Step::HangUp => {
                link::hung_up(&page, Side::Creator).store(1, Relaxed);
                shm.find_departed();
            }
        }
    }
}

fn receive(shm: &mut Shm, victim: &mut Victim) -> bool {
    shm.receive(&mut |arrival| {
        let len = memory::to_vec(arrival.payload).expect("it lies in the page").len();
        assert!(len <= MAX_BURST && arrival.segment <= len);
        victim.receive(arrival);
    })
}

/// A change of path, and then the first packet of each of Soft-RoCE's captures.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut gids = Vec::new();
    Victim::with(0, |victim| gids = [victim.path().sgid.0, victim.path().dgid.0].concat());
    let seed = |packets: Vec<Vec<u8>>| {
        let parsed = Header::parse(&packets[0]).expect("a capture is sound");
        let header = Header { destination: QP, psn: Psn::new(0xff_fffe), ..parsed.header };
        let mut headers = [0; uhca_wire::MAX_HEADER];
        let head = [header.emit(0, &mut headers) as u8, Mtu::MIN.code(), 0, 1];
        let slot = [&256u32.to_le_bytes()[..], &QP.get().to_le_bytes(), &[0; 8], &headers];
        let steps = steps::encode([
            (Step::Fill { copies: 0, head: [0, 1, 0, 0] }, [&[0; 16][..], &gids].concat()),
            (Step::Fill { copies: 1, head }, slot.concat()),
            (Step::Transmit { copies: 1, len: 300 }, headers.into()),
            (Step::Consume(1), Vec::new()),
            (Step::Receive, Vec::new()),
        ]);
        [vec![0], steps].concat()
    };
    crate::packets::captures().into_iter().map(seed).collect()
}
