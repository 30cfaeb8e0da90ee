//! The answer to `uhca resource` and `rdma resource`. The data path records nothing for it.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use nix::sys::memfd::{MFdFlags, memfd_create};
use uhca_control::inventory::{
    CqReport, Inventory, MrReport, Objects, PdReport, QpReport, ReportedQpType, SrqReport,
};
use uhca_engine::qp::{Qp, State};
use uhca_ipc::channel::Channel;
use uhca_pages::version;
use uhca_wire::QpType;

use super::census::Counted;
use super::context::{self, Context};
use super::owned::{KeyKind, Owned};
use crate::client::Session;
use crate::process::fork::lock;

/// A shard's lock is given up after so many QPs, so that the program's threads get their turn.
const QPS_AT_ONCE: usize = 1024;

/// Answers on the socket that came with the notice, without waiting for the reader.
pub fn answer(session: &Arc<Session>, socket: &OwnedFd) {
    if let Err(error) = socket.try_clone().and_then(|socket| send(session, &socket.into())) {
        log::info!("cannot answer `uhca resource`: {error}");
    }
}

fn send(session: &Arc<Session>, asker: &Channel) -> io::Result<()> {
    // A process that was stopped may find many questions whose askers have left. This fails for
    // those, before any work is done.
    asker.try_send(&version::STAMP, &[])?;
    let contexts = context::all_open().into_iter().filter(|it| Arc::ptr_eq(&it.session, session));
    let inventory = Inventory(contexts.map(|it| (it.device.id, objects(&it))).collect());
    let file = File::from(memfd_create("uhca-inventory", MFdFlags::MFD_CLOEXEC)?);
    inventory.write_to(&file)?;
    asker.try_send(&version::STAMP, &[file.as_fd()])
}

fn objects(context: &Context) -> Objects {
    let census = context.census.take();
    let mut objects = Objects { context: context.id().0, ..Objects::default() };
    let mut by_srq = HashMap::new();
    if let Ok(owned) = context.owned() {
        objects.qps = qps(owned, &mut by_srq);
        objects.cqs = cqs(owned, &census);
        objects.mrs = mrs(owned);
    }
    for (&object, &users) in &census {
        match object {
            Counted::Pd { number } => objects.pds.push(PdReport { number, users }),
            Counted::Srq { handle, pd, queue, xrc } => {
                let mut qps = by_srq.remove(&queue).unwrap_or_default();
                qps.sort_unstable();
                objects.srqs.push(SrqReport { handle, pd, qps, xrc });
            }
            Counted::Cq { .. } => {}
        }
    }
    objects
}

/// Also enters each QP's number under the address of its SRQ.
fn qps(owned: &Owned, by_srq: &mut HashMap<usize, Vec<u32>>) -> Vec<QpReport> {
    let all: Vec<_> =
        lock(&owned.qps).iter().map(|(number, qp)| (*number, qp.shard.bit())).collect();
    let mut reports = Vec::with_capacity(all.len());
    for shard in owned.adapter.shards.iter() {
        let here: Vec<_> = all.iter().filter(|(_, bit)| *bit == shard.bit()).collect();
        for chunk in here.chunks(QPS_AT_ONCE) {
            let _ = shard.with(|endpoint| {
                let found = chunk.iter().filter_map(|(number, _)| endpoint.engine.qp(*number).ok());
                for qp in found {
                    reports.push(describe(qp));
                    if let Some(srq) = &qp.init().srq {
                        by_srq.entry(Arc::as_ptr(srq).addr()).or_default().push(qp.number().get());
                    }
                }
            });
        }
    }
    reports
}

fn describe(qp: &Qp) -> QpReport {
    let now = qp.attributes();
    let init = qp.init();
    // A QP can reach ERR without ever having had a peer, and no peer has the number 0.
    let connected = init.qp_type != QpType::Ud && now.destination.get() != 0;
    QpReport {
        number: qp.number().get(),
        kind: match init.qp_type {
            QpType::Rc => ReportedQpType::Rc,
            QpType::Uc => ReportedQpType::Uc,
            QpType::Ud => ReportedQpType::Ud,
            QpType::XrcSend => ReportedQpType::XrcSend,
            QpType::XrcRecv => ReportedQpType::XrcRecv,
        },
        state: now.state as u8,
        port: (now.state != State::Reset).then(|| qp.port().number()),
        peer: connected.then(|| (now.destination.get(), now.path.dgid.0)),
        sq_psn: now.sq_psn.get(),
        rq_psn: now.rq_psn.get(),
        pd: (init.qp_type != QpType::XrcRecv).then(|| init.pd.number()),
    }
}

fn cqs(owned: &Owned, census: &HashMap<Counted, u64>) -> Vec<CqReport> {
    let cqs = lock(&owned.cqs);
    let reports = cqs.iter().map(|(&handle, cq)| CqReport {
        handle,
        size: cq.capacity(),
        waiting: cq.len() as u32,
        users: census.get(&Counted::Cq { handle }).copied().unwrap_or(0),
    });
    reports.collect()
}

fn mrs(owned: &Owned) -> Vec<MrReport> {
    let keys = lock(&owned.keys).clone();
    let regions = keys.into_iter().filter(|(_, kind)| *kind == KeyKind::Region);
    let reports = regions.filter_map(|(key, _)| {
        owned.adapter.keys.region(key).map(|region| MrReport {
            key,
            address: region.memory.memory().address() as u64,
            iova: region.iova,
            length: region.memory.memory().len() as u64,
            access: region.access.bits(),
            pd: region.pd.number(),
        })
    });
    reports.collect()
}
