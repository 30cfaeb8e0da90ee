//! What `uhca inject qp` and `uhca inject cq` have this process do to its objects.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use uhca_control::object_fault::{Affected, ObjectFault, Selector};
use uhca_engine::Cq;
use uhca_engine::qp::{Qp, State};
use uhca_hal::QpFaults;
use uhca_ipc::channel::Channel;
use uhca_pages::version;
use uhca_wire::QpType;

use super::context::{self, Context};
use crate::client::Session;
use crate::process::fork::lock;
use crate::runtime::QpHandle;

/// Causes the fault, and then says on `socket` which objects it has met.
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
    let affected = match fault {
        ObjectFault::QpError => on_qps(&contexts, selector, QpHandle::inject_error),
        ObjectFault::QpPackets { loss, delay_micros, seed } => {
            let delay = Duration::from_micros(delay_micros.into());
            on_qps(&contexts, selector, |qp| {
                qp.change_faults(|old| {
                    let covered = script.and(old).and_then(QpFaults::lasting);
                    if loss == 0 && delay.is_zero() {
                        return covered;
                    }
                    Some(Arc::new(QpFaults { script, covered, ..QpFaults::new(loss, delay, seed) }))
                })
            })
        }
        ObjectFault::CqOverrun { handle } => overrun(&contexts, selector, handle),
    };
    asker.try_send(&affected, &[])
}

/// Ends the packet faults of the scripts for which `has_ended` holds.
pub fn end_scripts(session: &Arc<Session>, has_ended: impl Fn(u64) -> bool) {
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

/// `action` says whether it has affected the QP.
fn on_qps(
    contexts: &[Arc<Context>],
    selector: &Selector,
    action: impl Fn(&QpHandle) -> bool,
) -> Affected {
    let mut affected = Affected::default();
    for qp in qps_of(contexts) {
        let is_wanted = affected.count < selector.count
            && qp.inspect(|qp| is_selected(qp, selector)) == Some(true);
        if is_wanted && action(&qp) {
            affected.add(qp.number.get());
        }
    }
    affected
}

fn overrun(contexts: &[Arc<Context>], selector: &Selector, handle: Option<u32>) -> Affected {
    let qps = qps_of(contexts);
    let names_qps = selector.port.is_some() || selector.qpn.is_some() || selector.peer.is_some();
    let mut of_selected = HashSet::new();
    for qp in &qps {
        qp.inspect(|qp| {
            if is_selected(qp, selector) {
                of_selected.extend(cqs_of(qp));
            }
        });
    }
    let mut affected = Affected::default();
    let mut overrun = Vec::new();
    for owned in contexts.iter().filter_map(|context| context.owned().ok()) {
        // While this is held no CQ is destroyed, so no event can name one that has been freed.
        let cqs = lock(&owned.cqs);
        let mut cqs_in_order: Vec<_> = cqs.iter().collect();
        cqs_in_order.sort_unstable_by_key(|(number, _)| **number);
        for (&number, cq) in cqs_in_order {
            let is_wanted = affected.count < selector.count
                && handle.is_none_or(|handle| handle == number)
                && (!names_qps || of_selected.contains(&Arc::as_ptr(cq)));
            if is_wanted && cq.inject_overrun() {
                affected.add(number);
                overrun.push(cq.clone());
            }
        }
    }
    let addresses: HashSet<_> = overrun.iter().map(Arc::as_ptr).collect();
    for qp in &qps {
        if qp.inspect(cqs_of).is_some_and(|cqs| cqs.iter().any(|cq| addresses.contains(cq))) {
            qp.inject_error();
        }
    }
    affected
}
