//! Where bursts leave a queue pair, are counted, or are lost.

use uhca_hal::{Memory, Queue, Route, TxError, memory};
use uhca_pages::counters::Counter;
use uhca_wire::{Header, MULTICAST_LIDS, Qpn};

/// Hands a burst to the queue. One that has nowhere to go is lost, as on a wire.
#[inline(never)]
pub(super) fn send(
    route: &mut Route,
    queue: &mut impl Queue,
    header: &Header,
    payload: &[Memory],
) -> Result<(), TxError> {
    account(route, header, memory::total(payload), |route| queue.transmit(route, header, payload))
}

/// As [`send`], by [`Queue::transmit_at_once`]. With false, nothing has happened.
#[inline(always)]
pub(super) fn send_at_once(
    route: &mut Route,
    queue: &mut impl Queue,
    header: &Header,
    payload: Memory,
) -> bool {
    let is_sent = route.port.is_active()
        && (!route.port.is_infiniband() || route.reaches())
        && header.destination != Qpn::MULTICAST
        && queue.transmit_at_once(route, header, payload);
    if is_sent {
        route.port.count(Counter::TxPackets, 1);
        route.port.count(Counter::TxBytes, payload.len() as u64);
        route.count_flow(header, payload.len(), false);
    }
    is_sent
}

/// Whether the QP `peer` can fetch a loan.
#[inline]
pub(super) fn has_cma(route: &mut Route, queue: &mut impl Queue, peer: Qpn) -> bool {
    queue.direct(route, peer).is_some_and(|direct| direct.has_cma())
}

/// As [`send`], for a payload in the region `key` that the peer is to fetch.
pub(super) fn lend(
    route: &mut Route,
    queue: &mut impl Queue,
    header: &Header,
    payload: Memory,
    key: u32,
) -> Result<(), TxError> {
    account(route, header, payload.len(), |route| {
        queue
            .direct(route, header.destination)
            .ok_or(TxError::Busy)?
            .lend(route, header, payload, key)
    })
}

#[inline(always)]
fn account(
    route: &mut Route,
    header: &Header,
    len: usize,
    transmit: impl FnOnce(&mut Route) -> Result<(), TxError>,
) -> Result<(), TxError> {
    if !route.port.is_active() {
        route.port.count(Counter::DroppedPortDown, 1);
        return Ok(());
    }
    let is_infiniband = route.port.is_infiniband();
    let is_lost = is_infiniband && !enters_subnet(route, header);
    match if is_lost { Err(TxError::NoRoute) } else { transmit(route) } {
        Ok(()) => {
            route.port.count(Counter::TxPackets, route.mtu.packets(len).into());
            route.port.count(Counter::TxBytes, len as u64);
        }
        Err(TxError::NoRoute) => route.port.count(Counter::DroppedNoRoute, 1),
        refused => return refused,
    }
    if is_infiniband {
        route.count_flow(header, len, false);
    }
    Ok(())
}

/// Whether the subnet takes the packet. The queue finds out who gets a multicast packet.
#[inline(always)]
fn enters_subnet(route: &Route, header: &Header) -> bool {
    if header.destination != Qpn::MULTICAST {
        return route.reaches();
    }
    route.path.lrh.is_some_and(|lrh| lrh.is_global && MULTICAST_LIDS.contains(&lrh.dlid))
}
