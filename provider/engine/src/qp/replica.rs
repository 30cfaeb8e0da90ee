//! What keeps one engine's copy of an XRC receive QP in step with the domain's page.

use std::sync::Arc;

use uhca_hal::Port;
use uhca_pages::xrc::{Landing, PackedAttributes, Progress, Slot, Status};
use uhca_wire::{Gid, Lrh, Mtu, Path, Psn, Qpn};

use super::{Attributes, State};
use crate::keys::Access;
use crate::xrc::Member;
use crate::{Cq, Event};

const ERROR: Option<u8> = Some(State::Error as u8);

pub(super) struct Replica {
    pub member: Arc<Member>,
    number: Qpn,
    /// The status that the copy was last brought up to.
    status: Status,
    /// The progress that the responder last took from the page, or put there.
    progress: Progress,
    /// The write that this replica has announced in the page.
    landing: Option<Landing>,
    /// Whether the request at hand can use the SRQ that it names.
    pub has_srq: bool,
    /// These CQs of SRQs hold back a notification, and have no timer yet.
    pub moderated: Vec<Arc<Cq>>,
}

/// The QP as the page has it.
pub(super) struct Snapshot<'a> {
    pub attributes: Attributes,
    pub port: &'a Port,
    status: Status,
}

impl Replica {
    pub fn new(member: Arc<Member>, number: Qpn) -> Self {
        Self {
            member,
            number,
            status: Status::default(),
            progress: Progress::default(),
            landing: None,
            has_srq: false,
            moderated: Vec::new(),
        }
    }

    #[inline]
    fn slot(&self) -> Slot<'_> {
        self.member.domain.slot(self.number)
    }

    #[inline]
    pub fn is_stale(&self) -> bool {
        self.slot().status() != self.status
    }

    /// A QP that has been destroyed shows as one in RESET.
    pub fn snapshot(&self) -> Snapshot<'_> {
        let (status, packed) = self.slot().read();
        let (mut attributes, port) = Attributes::unpack(&packed);
        let state = status.state.and_then(|state| State::ALL.get(usize::from(state)));
        attributes.state = state.copied().unwrap_or(State::Reset);
        attributes.rq_psn = Psn::new(self.slot().progress().expected_psn);
        let ports = &self.member.ports;
        let port = ports.iter().find(|it| it.number() == port).unwrap_or(&ports[0]);
        Snapshot { attributes, port, status }
    }

    /// Gives the attributes and the port, and whether the QP has been reset since the last call.
    pub fn catch_up(&mut self) -> (Attributes, Port, bool) {
        let Snapshot { attributes, port, status } = self.snapshot();
        let port = port.clone();
        let was_reset = status.incarnation != self.status.incarnation || status.state.is_none();
        self.status = status;
        (attributes, port, was_reset)
    }

    /// Shows all users what `ibv_modify_qp` has made of the copy, which was up to date before.
    pub fn publish(&mut self, attributes: &Attributes, port: &Port, sets_psn: bool) {
        let slot = self.slot();
        let is_reset = attributes.state == State::Reset;
        let incarnation = self.status.incarnation.wrapping_add(is_reset.into());
        if is_reset || sets_psn {
            slot.start(incarnation, attributes.rq_psn.get());
        }
        let version = slot.stage(&attributes.pack(port.number()));
        slot.update_status(|now| {
            // A request may have failed the QP meanwhile, which counts as coming after the change.
            let has_failed = now.state == ERROR && !is_reset;
            let state = if has_failed { ERROR } else { Some(attributes.state as u8) };
            let is_established = now.is_established && !is_reset;
            Some(Status { state, is_established, incarnation, version })
        });
        if matches!(attributes.state, State::Reset | State::Error) {
            self.member.domain.page().announce();
        }
    }

    /// Changes the status, unless the QP has been reset or destroyed since the copy was made.
    fn update_status(&self, change: impl Fn(Status) -> Status) -> bool {
        let update = |now: Status| {
            let is_same = now.incarnation == self.status.incarnation && now.state.is_some();
            Some(change(now)).filter(|new| is_same && *new != now)
        };
        self.slot().update_status(update).is_some()
    }

    /// Puts the QP into the error state for all, and returns whether this call has done that.
    pub fn fail(&self) -> bool {
        let is_first = self.update_status(|now| Status { state: ERROR, ..now });
        if is_first {
            self.member.domain.page().announce();
        }
        is_first
    }

    /// Gives each user the event, once, whichever replicas come upon its cause.
    pub fn raise(&self, event: Event) {
        let is_first = match event {
            Event::CommunicationEstablished => {
                self.update_status(|now| Status { is_established: true, ..now })
            }
            Event::QpFatal | Event::QpRequestError | Event::QpAccessError => self.fail(),
            _ => true,
        };
        if is_first {
            self.member.domain.raise(self.number, event);
        }
    }

    /// Gives the progress that a request with this PSN meets.
    #[inline]
    pub fn load_progress(&mut self, psn: Psn) -> Progress {
        self.progress = self.slot().progress();
        if psn.since(Psn::new(self.progress.expected_psn)) > 0 {
            self.finish_landing();
        }
        self.progress
    }

    /// Counts a write as done whose process has ended over it, as its receipt has promised.
    #[cold]
    fn finish_landing(&mut self) {
        let expected = Psn::new(self.progress.expected_psn);
        if let Some(landing @ Landing { srqn, next_psn }) = self.slot().landing()
            && Psn::new(next_psn).since(expected) > 0
            && !(self.member.is_elsewhere)(Qpn::new(srqn))
        {
            self.landing = Some(landing);
            let msn = self.progress.msn + 1;
            self.store_progress(Progress { expected_psn: next_psn, msn, is_nak_sent: false });
        }
    }

    /// Puts the progress into the page. That ends the landing of a write, whether or not it is done.
    #[inline]
    pub fn store_progress(&mut self, progress: Progress) {
        if progress != self.progress {
            self.slot().advance(self.status.incarnation, self.progress.expected_psn, progress);
            self.progress = progress;
        }
        if let Some(landing) = self.landing.take() {
            self.slot().end_landing(landing);
        }
    }

    #[inline]
    pub fn begin_landing(&mut self, srqn: Qpn, next_psn: Psn) {
        let landing = Landing { srqn: srqn.get(), next_psn: next_psn.get() };
        self.slot().begin_landing(landing);
        self.landing = Some(landing);
    }
}

impl Attributes {
    /// All that a receive QP has but its state and its expected PSN, with the number of its port.
    pub(crate) fn pack(&self, port: u8) -> PackedAttributes {
        let path = &self.path;
        let lrh = path.lrh.unwrap_or_default();
        let [sgid, dgid] = [path.sgid, path.dgid].map(|gid| u128::from_ne_bytes(gid.0));
        let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        [
            sgid as u64,
            (sgid >> 64) as u64,
            dgid as u64,
            (dgid >> 64) as u64,
            pair(lrh.slid.into(), lrh.dlid.into()),
            pair(path.flow_label, self.pkey_index.into()),
            pair(self.access.bits(), self.destination.get()),
            self.sq_psn.get().into(),
            u64::from_le_bytes([
                port,
                path.sgid_index,
                path.hop_limit,
                path.traffic_class,
                path.lrh.is_some().into(),
                lrh.is_global.into(),
                lrh.sl,
                0,
            ]),
            u32::from_le_bytes([
                self.mtu.code(),
                self.timeout,
                self.min_rnr_timer,
                self.max_dest_rd_atomic,
            ])
            .into(),
        ]
    }

    fn unpack(packed: &PackedAttributes) -> (Self, u8) {
        let [sgid_low, sgid_high, dgid_low, dgid_high, lids, label, peer, sq_psn, route, codes] =
            *packed;
        let gid = |low, high| Gid((u128::from(high) << 64 | u128::from(low)).to_ne_bytes());
        let [port, sgid_index, hop_limit, traffic_class, has_lrh, is_global, sl, _] =
            route.to_le_bytes();
        let [mtu, timeout, min_rnr_timer, max_dest_rd_atomic, ..] = codes.to_le_bytes();
        let lrh =
            Lrh { slid: (lids >> 32) as u16, dlid: lids as u16, sl, is_global: is_global != 0 };
        let path = Path {
            sgid: gid(sgid_low, sgid_high),
            dgid: gid(dgid_low, dgid_high),
            flow_label: (label >> 32) as u32,
            traffic_class,
            hop_limit,
            sgid_index,
            lrh: (has_lrh != 0).then_some(lrh),
        };
        let attributes = Self {
            access: Access::from_bits_truncate((peer >> 32) as u32),
            pkey_index: label as u16,
            path,
            mtu: Mtu::from_code(mtu).unwrap_or(Mtu::MIN),
            timeout,
            min_rnr_timer,
            sq_psn: Psn::new(sq_psn as u32),
            max_dest_rd_atomic,
            destination: Qpn::new(peer as u32),
            ..Self::default()
        };
        (attributes, port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_come_back_from_the_page() {
        let lrh = Some(Lrh { slid: 1, dlid: 0xbfff, sl: 9, is_global: true });
        let path = Path {
            sgid: Gid(std::array::from_fn(|index| index as u8)),
            dgid: Gid(std::array::from_fn(|index| !(index as u8))),
            flow_label: 0xf_1234,
            traffic_class: 0xb8,
            hop_limit: 7,
            sgid_index: 5,
            lrh,
        };
        for path in [path, Path { lrh: None, ..path }] {
            let attributes = Attributes {
                access: Access::REMOTE_READ | Access::REMOTE_ATOMIC,
                pkey_index: 3,
                path,
                mtu: Mtu::MAX,
                timeout: 14,
                min_rnr_timer: 12,
                sq_psn: Psn::new(0xab_cdef),
                max_dest_rd_atomic: 128,
                destination: Qpn::new(0x12_3456),
                ..Attributes::default()
            };
            assert_eq!(Attributes::unpack(&attributes.pack(2)), (attributes, 2));
        }
    }
}
