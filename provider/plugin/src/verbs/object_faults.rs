//! What `uhca inject qp` and `uhca inject cq` have this process do to its objects.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use uhca_control::failure::{Effect, SendStatus};
use uhca_control::object_fault::{Affected, ObjectFault, Selector};
use uhca_engine::Cq;
use uhca_engine::qp::{Qp, State};
use uhca_hal::QpFaults;
use uhca_ipc::channel::Channel;
use uhca_pages::version;
use uhca_wire::QpType;

use super::context::{self, Context};
use super::failing;
use crate::client::Session;
use crate::process::fork::lock;
use crate::runtime::QpHandle;

/// Says on `socket` which objects the fault is for, causes it, and says that it is in force.
pub fn inject(
    session: &Arc<Session>,
    selector: &Selector,
    fault: ObjectFault,
    script: Option<u64>,
    socket: &OwnedFd,
) -> io::Result<()> {
    let asker = Channel::from(socket.try_clone()?);
    // This fails if the asker gave up while the process was stopped, and so has reported no fault.
    asker.try_send(&version::STAMP, &[])?;
    let mut contexts = contexts_of(session);
    contexts.retain(|context| context.device.id == selector.device);
    // The objects are named first, since a program may exit the moment that one of them fails.
    let announce = |numbers: Vec<u32>| asker.try_send(&Affected::of(numbers), &[]);
    let numbers = |qps: &[QpHandle]| qps.iter().map(|qp| qp.number.get()).collect();
    let add_failure = |effect: Option<Effect>, nth| match effect.filter(|_| failing::has_room()) {
        Some(effect) => {
            announce(vec![std::process::id()]).map(|()| failing::add(effect, nth, script))
        }
        None => announce(Vec::new()),
    };
    match fault {
        ObjectFault::QpError => {
            let qps = choose_qps(&contexts, selector, |state| {
                !matches!(state, State::Reset | State::Error)
            });
            announce(numbers(&qps))?;
            qps.iter().for_each(QpHandle::inject_error);
        }
        ObjectFault::QpPackets { loss, delay_micros, seed } => {
            let qps = choose_qps(&contexts, selector, |_| true);
            announce(numbers(&qps))?;
            let delay = Duration::from_micros(delay_micros.into());
            for qp in qps {
                qp.change_faults(|old| {
                    let covered = script.and(old).and_then(QpFaults::lasting);
                    if loss == 0 && delay.is_zero() {
                        return covered;
                    }
                    Some(Arc::new(QpFaults { script, covered, ..QpFaults::new(loss, delay, seed) }))
                });
            }
        }
        ObjectFault::CqOverrun { handle } => {
            let cqs = choose_cqs(&contexts, selector, handle);
            announce(cqs.keys().copied().collect())?;
            overrun(&contexts, &cqs);
        }
        ObjectFault::Call { call, errno, nth } => {
            let errno = call.errnos().iter().find(|(_, known)| *known == errno);
            add_failure(errno.map(|errno| Effect::Call(call, *errno)), nth)?;
        }
        ObjectFault::Completion { status, nth } => {
            let status = SendStatus::ALL.iter().copied().find(|it| Some(it.number) == status);
            add_failure(Some(Effect::Completion(status)), nth)?;
        }
    }
    asker.try_send(&version::STAMP, &[])
}

/// Ends the packet faults and the failures of the scripts for which `has_ended` holds.
pub fn end_scripts(session: &Arc<Session>, has_ended: impl Fn(u64) -> bool) {
    failing::end_scripts(&has_ended);
    for qp in qps_of(&contexts_of(session)) {
        qp.change_faults(|old| {
            let old = old?;
            if old.script.is_some_and(&has_ended) { old.lasting() } else { Some(old.clone()) }
        });
    }
}

fn contexts_of(session: &Arc<Session>) -> Vec<Arc<Context>> {
    context::all_open().into_iter().filter(|it| Arc::ptr_eq(&it.session, session)).collect()
}

/// Lists the QPs by their numbers.
fn qps_of(contexts: &[Arc<Context>]) -> Vec<QpHandle> {
    let mut qps = Vec::new();
    for owned in contexts.iter().filter_map(|context| context.owned().ok()) {
        qps.extend(lock(&owned.qps).values());
    }
    qps.sort_unstable_by_key(|qp: &QpHandle| qp.number.get());
    qps
}

fn is_selected(qp: &Qp, selector: &Selector) -> bool {
    let now = qp.attributes();
    let port = (now.state != State::Reset).then(|| qp.port().number());
    let is_connected = qp.init().qp_type != QpType::Ud && now.destination.get() != 0;
    let peer = is_connected.then(|| IpAddr::from(Ipv6Addr::from(now.path.dgid.0)));
    selector.has_end(port, qp.number().get(), peer.as_slice())
}

fn cqs_of(qp: &Qp) -> Vec<*const Cq> {
    qp.init().send_cq.iter().chain(&qp.init().recv_cq).map(Arc::as_ptr).collect()
}

fn choose_qps(
    contexts: &[Arc<Context>],
    selector: &Selector,
    suits: impl Fn(State) -> bool,
) -> Vec<QpHandle> {
    let is_wanted = |qp: &Qp| suits(qp.attributes().state) && is_selected(qp, selector);
    let wanted = qps_of(contexts).into_iter().filter(|qp| qp.inspect(is_wanted) == Some(true));
    wanted.take(selector.count as usize).collect()
}

/// Gives the CQs by their handles.
fn choose_cqs(
    contexts: &[Arc<Context>],
    selector: &Selector,
    handle: Option<u32>,
) -> BTreeMap<u32, Arc<Cq>> {
    let mut cqs = BTreeMap::new();
    for owned in contexts.iter().filter_map(|context| context.owned().ok()) {
        cqs.extend(lock(&owned.cqs).clone());
    }
    cqs.retain(|number, cq| handle.is_none_or(|it| it == *number) && !cq.has_overrun());
    if selector.port.is_some() || selector.qpn.is_some() || selector.peer.is_some() {
        let qps = choose_qps(contexts, &Selector { count: u32::MAX, ..*selector }, |_| true);
        let used: HashSet<_> = qps.iter().filter_map(|qp| qp.inspect(cqs_of)).flatten().collect();
        cqs.retain(|_, cq| used.contains(&Arc::as_ptr(cq)));
    }
    cqs.into_iter().take(selector.count as usize).collect()
}

fn overrun(contexts: &[Arc<Context>], cqs: &BTreeMap<u32, Arc<Cq>>) {
    for owned in contexts.iter().filter_map(|context| context.owned().ok()) {
        // While this is held no CQ is destroyed, so no event can name one that has been freed.
        let live = lock(&owned.cqs);
        for cq in cqs.keys().filter_map(|handle| live.get(handle)) {
            cq.inject_overrun();
        }
    }
    let addresses: HashSet<_> = cqs.values().map(Arc::as_ptr).collect();
    for qp in qps_of(contexts) {
        if qp.inspect(cqs_of).is_some_and(|cqs| cqs.iter().any(|cq| addresses.contains(cq))) {
            qp.inject_error();
        }
    }
}
