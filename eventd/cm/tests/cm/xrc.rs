//! Connections from an XRC sender to an XRC receiver.

use std::cell::RefCell;

use libc::EINVAL;
use uhca_control::cm::Action::{Accept, Connect, Disconnect};
use uhca_control::cm::CmEventKind::*;
use uhca_control::cm::ConnParam;
use uhca_control::cm::Transport::{Uc, XrcRecv, XrcSend};
use uhca_wire::cm::Message;

use crate::world::*;

fn offer(qpn: u32) -> ConnParam {
    ConnParam {
        responder_resources: 3,
        initiator_depth: 4,
        retry_count: 5,
        rnr_retry_count: 6,
        ..param(qpn)
    }
}

#[test]
fn only_the_sender_requests_and_only_the_receiver_responds() {
    thread_local!(static SEEN: RefCell<Vec<Message>> = RefCell::default());
    let mut world = World::new(1);
    world.rewrite = |message| SEEN.with_borrow_mut(|seen| seen.push(message.clone()));
    let listener = world.listen(SERVER, XrcRecv, 0);
    let client = world.routed(CLIENT, XrcSend, service(SERVER));
    world.act(client, Connect(offer(11)));
    world.settle();
    let request = world.expect(listener, ConnectRequest, 0);
    let seen = ConnParam { private: Vec::new(), ..request.param };
    assert_eq!(seen, ConnParam { responder_resources: 4, ..param(11) });
    let server = (SERVER, request.new_handle.unwrap());
    world.restart(CLIENT, 2);
    world.restart(SERVER, 3);
    world.act(server, Accept(Some(offer(22))));
    world.settle();
    let seen = ConnParam { private: Vec::new(), ..world.expect(client, ConnectResponse, 0).param };
    assert_eq!(seen, ConnParam { initiator_depth: 3, rnr_retry_count: 6, srq: true, ..param(22) });
    let sender = world.describe(client).qp_params.unwrap();
    assert_eq!((sender.remote_qpn, sender.retry_count), (22, 5));
    assert_eq!(world.describe(server).transport, XrcRecv);
    let seen = SEEN.take();
    let [Message::Req(req), Message::Rep(rep), ..] = &seen[..] else { panic!("{seen:?}") };
    assert_eq!((req.transport, req.extended_transport), (3, 1));
    assert_eq!((rep.qpn.get(), rep.eecn.get()), (0, 22));

    world.act(client, Accept(None));
    world.act(client, Disconnect);
    world.settle();
    world.expect(server, Established, 0);
    world.expect(server, Disconnected, 0);
    world.finish();
}

#[test]
fn no_other_pair_connects() {
    for (from, to) in [(XrcSend, XrcSend), (XrcSend, Uc), (Uc, XrcRecv)] {
        let mut world = World::new(1);
        world.listen(SERVER, to, 0);
        let client = world.dial(from);
        world.expect(client, Rejected, 8);
        world.finish();
    }
    let mut world = World::new(1);
    let receiver = world.routed(CLIENT, XrcRecv, service(SERVER));
    assert_eq!(world.attempt(receiver, Connect(param(1))), Err(EINVAL));
    world.finish();
}
