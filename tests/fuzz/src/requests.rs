//! The daemon's request handlers. Each request, with any files, gets a reply or a refusal, and what
//! the requests have left is taken over by the next daemon.

use std::os::fd::{AsFd, OwnedFd};

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_control::admin::{AdminRequest as Admin, Counted, Lease};
use uhca_control::cm::{Action, Address, CmRequest, Handle, InterfaceSpec, Transport};
use uhca_control::driver::{DriverRequest, DriverSpec};
use uhca_control::fabric::{NodeFault, PortLoss, Speed, Width};
use uhca_control::message::{ContextId, Listen, Reply, Request};
use uhca_control::object_fault::{AttemptFault, ConnectionFault, ObjectFault, Selector};
use uhca_control::port_counters::{Counter, CounterFault};
use uhca_control::restart::RestartRequest;
use uhca_control::umad::{FileKind, UmadRequest};
use uhca_control::xrc::{Membership, XrcRequest};
use uhca_ipc::channel::Channel;
use uhca_ipc::client::{Client, Error};
use uhca_pages::counters::CounterPage;
use uhca_pages::device::DeviceId;
use uhca_pages::directory::{Block, EndpointId};
use uhca_pages::shared::{Page, Rights};
use uhca_subnet::topology::fat_tree;
use uhca_subnet::topology::rate::Rate;

use crate::daemon::Site;
use crate::steps;

/// Each takes the daemon milliseconds.
const MOST_STEPS: usize = 48;
const MOST_RESTARTS: usize = 2;

#[derive(BorshSerialize, BorshDeserialize)]
pub enum Step {
    /// On the first or the second connection. Each of the bytes stands for a file.
    Ask(bool, Request),
    Reconnect(bool),
    Restart,
}

const SOCKET: u8 = 0;
const PAGE: u8 = 1;
const TOPOLOGY: u8 = 2;
const NETLINK: u8 = 3;

fn file(kind: u8, kept: &mut Vec<Channel>) -> OwnedFd {
    match kind % 5 {
        SOCKET => {
            let (near, far) = Channel::pair().unwrap();
            kept.push(near);
            far.into()
        }
        PAGE => Page::create("page", CounterPage::WORDS, Rights::ReadWrite).unwrap().1,
        TOPOLOGY => {
            uhca_ipc::parcel::pack(&fat_tree(2, 4, Rate(Width::X4, Speed::Edr)).unwrap()).unwrap()
        }
        NETLINK => uhca_link::foreign::sockets().map(|[news, _]| news).unwrap(),
        _ => std::io::pipe().unwrap().1.into(),
    }
}

pub fn run(input: &[u8]) {
    Site::new().iter_mut().for_each(|site| play(site, input));
}

pub fn play(site: &mut Site, input: &[u8]) {
    site.start();
    let (mut clients, mut kept) = ([site.connect(), site.connect()], Vec::new());
    let (mut restarts, mut newest) = (0, Handle(0));
    for (step, bytes) in steps::decode(input).take(MOST_STEPS) {
        match step {
            Step::Ask(
                _,
                Request::Admin(
                    Admin::Stop | Admin::StopUnlessJoined { .. } | Admin::GiveWay { .. },
                ),
            ) => {}
            // The daemon would load any file of this machine.
            Step::Ask(_, Request::Admin(Admin::AddDriverDevice { spec, .. }))
                if spec.driver.contains('/') => {}
            Step::Ask(second, mut request) => {
                // Handles are hard to guess, so 0 stands for the newest.
                if let Request::Cm(CmRequest::On(handle @ Handle(0), _)) = &mut request {
                    *handle = newest;
                }
                let files: Vec<_> = bytes.iter().take(3).map(|&it| file(it, &mut kept)).collect();
                if let Some(Reply::Cm(uhca_control::cm::CmReply::Created(handle))) =
                    ask(&mut clients[usize::from(second)], &request, &files)
                {
                    newest = handle;
                }
            }
            Step::Reconnect(second) => clients[usize::from(second)] = site.connect(),
            Step::Restart if restarts < MOST_RESTARTS => {
                restarts += 1;
                site.end();
                site.start();
                clients = [site.connect(), site.connect()];
            }
            Step::Restart => {}
        }
    }
    site.end();
}

fn ask(client: &mut Client, request: &Request, files: &[OwnedFd]) -> Option<Reply> {
    match client.call(request, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>()) {
        Ok((reply, _)) => Some(reply),
        Err(Error::Refused { .. }) => None,
        Err(error) => panic!("{request:?}: {error}"),
    }
}

/// A process on a device on lo, and one on an HCA of a fabric.
pub fn sessions() -> [Vec<(Step, Vec<u8>)>; 2] {
    let (device, endpoint, name) = (DeviceId(1), EndpointId(8), || "uhca0".to_owned());
    let what = Listen { device, port: 1, ipv6: false, group: None };
    let loopback = Address::new([127, 0, 0, 1].into(), 7471);
    let membership = Membership { device, inode: Some((1, 2)), endpoint };
    let on_id = |action| Request::Cm(CmRequest::On(Handle(0), action));
    let create = || {
        Request::Cm(CmRequest::Create {
            port_space: 0x106,
            transport: Transport::Rc,
            devices: Some(vec![device]),
        })
    };
    let selector =
        || Selector { device, port: None, pid: None, comm: None, qpn: None, peer: None, count: 1 };
    let process = |first: Vec<(Request, Vec<u8>)>, last: Vec<(Request, Vec<u8>)>| {
        let common = [
            (Request::Admin(Admin::Prepare { netdevs: Vec::new(), lease: Lease::Hold(1) }), vec![]),
            (Request::OpenContext { context: ContextId(1), device }, vec![SOCKET]),
            (Request::Attach, vec![SOCKET, PAGE, PAGE]),
            (Request::AddEndpoint { endpoint }, vec![PAGE]),
            (Request::AllocateBlock { endpoint }, vec![]),
            (
                Request::Xrc(XrcRequest::Open { membership, creates: true, is_exclusive: false }),
                vec![],
            ),
            (Request::Xrc(XrcRequest::Rejoin { membership, domain: Block(1) }), vec![PAGE]),
            (Request::Link { from: endpoint, to: endpoint }, vec![PAGE]),
            (
                Request::SetMembership {
                    endpoint,
                    port: uhca_pages::device::DevicePort::from_word(0x101),
                    group: [0xff; 16],
                    member: true,
                },
                vec![],
            ),
            (Request::Restart(RestartRequest::OwnIds { name: 1, again: false }), vec![]),
            (create(), vec![]),
            (on_id(Action::Bind(loopback)), vec![]),
            (on_id(Action::Listen { backlog: 1 }), vec![]),
            (create(), vec![]),
            (
                on_id(Action::ResolveAddress {
                    source: None,
                    destination: loopback,
                    timeout_millis: 1,
                }),
                vec![],
            ),
            (
                Request::Admin(Admin::FailConnections {
                    selector: selector(),
                    fault: ConnectionFault::Arm(AttemptFault::Timeout),
                    while_connected: false,
                }),
                vec![],
            ),
            (
                Request::InjectInProcess {
                    connection: 0,
                    selector: selector(),
                    fault: ObjectFault::QpError,
                    while_connected: true,
                },
                vec![SOCKET],
            ),
            (Request::MetFault { script: 0 }, vec![]),
            (Request::Admin(Admin::ReadCounters { device, of: Counted::Trusted }), vec![]),
        ];
        let all = first.into_iter().chain(common).chain(last);
        all.map(|(request, files)| (Step::Ask(false, request), files)).collect()
    };
    let spec = DriverSpec {
        driver: "none".into(),
        options: vec![("address".into(), "10.0.0.1/8".into())],
    };
    let on_lo = vec![
        (Request::Listen { endpoint, what }, vec![]),
        (Request::Restart(RestartRequest::KeepSockets(what)), vec![]),
        (
            Request::FindNeighbour { ifindex: 1, sgid: [0; 16], dgid: [1; 16], solicit: true },
            vec![],
        ),
        (Request::Admin(Admin::HoldPort { name: name(), port: 1, held: true }), vec![]),
        (Request::SharePortClocks { endpoint }, vec![]),
        (
            Request::Admin(Admin::SetSpeed {
                name: name(),
                port: 1,
                speed: Some(uhca_pages::speed::LinkSpeed::NOMINAL),
                while_connected: false,
            }),
            vec![],
        ),
        (
            Request::Admin(Admin::MoveGid {
                name: name(),
                port: 1,
                from: 0,
                to: Some(5),
                while_connected: true,
            }),
            vec![],
        ),
        (
            Request::Admin(Admin::RestoreGids { name: name(), port: 1, while_connected: false }),
            vec![],
        ),
        (Request::Admin(Admin::SetHoldDown { name: name(), port: 1, millis: 1 }), vec![]),
        (Request::Driver(DriverRequest::CreateQueue { device }), vec![]),
        (Request::Admin(Admin::AddDriverDevice { name: "hw".into(), spec }), vec![]),
        (Request::Admin(Admin::RefreshFiles { name: Some(name()) }), vec![]),
        (
            Request::Admin(Admin::AddDevice {
                name: "two".into(),
                netdevs: vec!["lo".into()],
                gid_order: Default::default(),
            }),
            vec![],
        ),
    ];
    let node = || "node0001".to_owned();
    let fabric = vec![
        (Request::LoadFabric, vec![TOPOLOGY]),
        (Request::Place(uhca_control::fabric::Placement::Nodes(vec![node()])), vec![]),
    ];
    let on_hca = vec![
        (Request::Umad(UmadRequest::Open { node: node(), port: 1, kind: FileKind::Umad }), vec![]),
        (
            Request::AddInterface(InterfaceSpec {
                device,
                port: 1,
                pkey: 0xffff,
                ifindex: Some(1),
            }),
            vec![NETLINK; 2],
        ),
        (
            Request::Admin(Admin::SetNodeFaults {
                faults: vec![
                    (
                        node(),
                        NodeFault::CableLoss {
                            port: 1,
                            loss: Some(PortLoss { mads: 500_000, ..PortLoss::default() }),
                        },
                    ),
                    (node(), NodeFault::Switch { is_down: true }),
                ],
                while_connected: true,
            }),
            vec![],
        ),
        (
            Request::Admin(Admin::SetCounterFault {
                name: node(),
                port: 1,
                counter: Counter::RcvErrors,
                fault: Some(CounterFault { start: Some(1), per_hour: 1 }),
                while_connected: false,
            }),
            vec![],
        ),
        (Request::Admin(Admin::SetCable { node: node(), port: 1, up: false }), vec![]),
    ];
    [process(Vec::new(), on_lo), process(fabric, on_hca)]
}

/// Each session, and again after a restart.
pub fn seeds() -> Vec<Vec<u8>> {
    let twice = sessions().into_iter().zip(sessions());
    twice
        .map(|(first, second)| {
            steps::encode(first.into_iter().chain([(Step::Restart, Vec::new())]).chain(second))
        })
        .collect()
}
