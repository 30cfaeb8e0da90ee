//! A queue pair's attributes, and the rules for changing them.

use uhca_hal::Port;
use uhca_wire::{Mtu, Path, Psn, QpType, Qpn};

use crate::keys::Access;
use crate::{Error, limits};

/// Numbered as in `enum ibv_qp_state`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Reset,
    Init,
    Rtr,
    Rts,
    Sqd,
    Sqe,
    Error,
}

impl State {
    pub const ALL: [Self; 7] =
        [Self::Reset, Self::Init, Self::Rtr, Self::Rts, Self::Sqd, Self::Sqe, Self::Error];
}

bitflags::bitflags! {
    /// Numbered as in `enum ibv_qp_attr_mask`.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Mask: u32 {
        const STATE = 1;
        const CUR_STATE = 1 << 1;
        const SQD_NOTIFY = 1 << 2;
        const ACCESS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_RD_ATOMIC = 1 << 13;
        const ALT_PATH = 1 << 14;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const CAP = 1 << 19;
        const DEST_QPN = 1 << 20;
        const RATE_LIMIT = 1 << 25;
    }
}

/// Numbered as in `enum ibv_mig_state`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MigState {
    Migrated,
    Rearm,
    Armed,
}

/// What replaces the attributes of the same names when a QP migrates.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AltPath {
    pub path: Path,
    pub pkey_index: u16,
    pub timeout: u8,
}

/// How fast a send queue may send.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RateLimit {
    /// This counts the bits of whole frames, and 0 is no limit.
    pub kbit: u32,
    /// The most bytes that leave at once, or 0 to leave that to the device.
    pub max_burst: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Attributes {
    pub state: State,
    pub notify_drained: bool,
    pub access: Access,
    pub pkey_index: u16,
    pub qkey: u32,
    /// The SLID holds only the source path bits. On UD this is the path of the latest datagram.
    pub path: Path,
    pub mtu: Mtu,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub rq_psn: Psn,
    pub sq_psn: Psn,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub destination: Qpn,
    pub mig_state: MigState,
    pub alt_path: Option<AltPath>,
    pub rate_limit: RateLimit,
}

impl Default for Attributes {
    fn default() -> Self {
        Self {
            state: State::Reset,
            notify_drained: false,
            access: Access::empty(),
            pkey_index: 0,
            qkey: 0,
            path: Path::default(),
            mtu: Mtu::MIN,
            timeout: 0,
            retry_count: 0,
            rnr_retry: 0,
            min_rnr_timer: 0,
            rq_psn: Psn::default(),
            sq_psn: Psn::default(),
            max_rd_atomic: 0,
            max_dest_rd_atomic: 0,
            destination: Qpn::default(),
            mig_state: MigState::Migrated,
            alt_path: None,
            rate_limit: RateLimit::default(),
        }
    }
}

/// The argument of `ibv_modify_qp`. Only what `mask` names counts.
#[derive(Debug, Clone)]
pub struct Change {
    pub mask: Mask,
    pub to: Attributes,
    /// The state that the caller takes the queue pair to be in.
    pub assumed: State,
    pub port: Option<Port>,
    /// The port of `to.alt_path`.
    pub alt_port: Option<Port>,
}

impl Change {
    /// A change that names no port, and assumes no state.
    pub fn of(mask: Mask, to: Attributes) -> Self {
        Self { mask, to, assumed: State::Reset, port: None, alt_port: None }
    }
}

/// The attributes of the half that an XRC QP lacks. The kernel takes them out of a program's mask.
fn ignored(qp_type: QpType) -> Mask {
    match qp_type {
        QpType::XrcSend => Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER,
        QpType::XrcRecv => Mask::MAX_RD_ATOMIC | Mask::RETRY_CNT | Mask::RNR_RETRY,
        QpType::Rc | QpType::Uc | QpType::Ud => Mask::empty(),
    }
}

/// The attributes that a transition needs, and those that it allows besides.
fn rule(qp_type: QpType, from: State, to: State) -> Option<(Mask, Mask)> {
    use State::{Init, Reset, Rtr, Rts, Sqd, Sqe};
    let none = Mask::empty();
    let for_qp_type = |datagram: Mask, connected: Mask, reliable: Mask| match qp_type {
        QpType::Ud => datagram,
        QpType::Uc => connected,
        QpType::Rc | QpType::XrcSend | QpType::XrcRecv => {
            connected | reliable.difference(ignored(qp_type))
        }
    };
    let rights = for_qp_type(Mask::QKEY, Mask::ACCESS, none);
    let initial = rights | Mask::PKEY_INDEX | Mask::PORT;
    let responder = Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
    let requester = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_RD_ATOMIC;
    let migration = Mask::ALT_PATH | Mask::PATH_MIG_STATE;
    let running = rights | Mask::CUR_STATE | for_qp_type(none, migration, Mask::MIN_RNR_TIMER);
    Some(match (from, to) {
        (_, Reset) => (none, none),
        (Reset, State::Error) => return None,
        (_, State::Error) => (none, none),
        (Reset, Init) => (initial, none),
        (Init, Init) => (none, initial),
        (Init, Rtr) => (
            for_qp_type(none, Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN, responder),
            rights | Mask::PKEY_INDEX | for_qp_type(none, Mask::ALT_PATH, none),
        ),
        (Rtr, Rts) => {
            (Mask::SQ_PSN | for_qp_type(none, none, requester), running | Mask::RATE_LIMIT)
        }
        (Rts, Rts) => (none, running | Mask::RATE_LIMIT),
        (Sqd, Rts) => (none, running),
        (Rts, Sqd) => (none, Mask::SQD_NOTIFY),
        (Sqd, Sqd) => {
            let path = for_qp_type(none, Mask::AV | migration, Mask::PORT | responder | requester);
            (none, rights | Mask::PKEY_INDEX | path)
        }
        (Sqe, Rts) => (none, rights | Mask::CUR_STATE),
        _ => return None,
    })
}

impl Attributes {
    /// These attributes after `change`, if it is allowed.
    pub(super) fn changed(mut self, qp_type: QpType, change: &Change) -> Result<Self, Error> {
        let mask = change.mask.difference(ignored(qp_type));
        let from = self.state;
        macro_rules! take {
            ($($bit:ident => $field:ident),*) => {
                $(if mask.contains(Mask::$bit) { self.$field = change.to.$field; })*
            };
        }
        take!(
            STATE => state, ACCESS => access, PKEY_INDEX => pkey_index, QKEY => qkey, AV => path,
            PATH_MTU => mtu, TIMEOUT => timeout, RETRY_CNT => retry_count, RNR_RETRY => rnr_retry,
            MIN_RNR_TIMER => min_rnr_timer, RQ_PSN => rq_psn, SQ_PSN => sq_psn,
            DEST_QPN => destination, MAX_RD_ATOMIC => max_rd_atomic,
            MAX_DEST_RD_ATOMIC => max_dest_rd_atomic, ALT_PATH => alt_path,
            RATE_LIMIT => rate_limit
        );
        if (from, self.state) == (State::Rts, State::Sqd) {
            self.notify_drained = mask.contains(Mask::SQD_NOTIFY) && change.to.notify_drained;
        }
        let (needed, allowed) = rule(qp_type, from, self.state)
            .ok_or(Error::Invalid("no such transition of QP states"))?;
        Error::check(
            mask.contains(needed),
            "the mask lacks an attribute that the transition needs",
        )?;
        Error::check(
            (needed | allowed | Mask::STATE).contains(mask),
            "the mask has an attribute that the transition does not allow",
        )?;

        Error::check(
            qp_type != QpType::XrcRecv || !mask.contains(Mask::RATE_LIMIT),
            "an XRC receive QP has no send queue to limit",
        )?;
        if mask.contains(Mask::PATH_MIG_STATE) {
            self.check_mig_state(change.to.mig_state)?;
        }
        let assumed = if mask.contains(Mask::CUR_STATE) { change.assumed } else { from };
        Error::check(assumed == from, "the QP is not in cur_qp_state")?;
        let alt_timeout = self.alt_path.map_or(0, |alt| alt.timeout);
        Error::check(
            self.timeout.max(alt_timeout).max(self.min_rnr_timer) < 32,
            "timer codes go up to 31",
        )?;
        Error::check(self.retry_count.max(self.rnr_retry) < 8, "retry counts go up to 7")?;
        Error::check(
            self.max_rd_atomic.max(self.max_dest_rd_atomic) <= limits::MAX_RD_ATOMIC,
            "more outstanding reads than the device's limit",
        )?;
        Ok(self)
    }

    /// A program can rearm a QP and migrate an armed one. Only its peer can arm it.
    fn check_mig_state(&self, to: MigState) -> Result<(), Error> {
        match (self.mig_state, to) {
            (_, MigState::Armed) => Err(Error::Invalid("only a packet of its peer arms a QP")),
            (MigState::Rearm, MigState::Migrated) => {
                Err(Error::Invalid("the QP cannot migrate before it is armed"))
            }
            (_, MigState::Migrated) => Ok(()),
            (MigState::Armed, MigState::Rearm) => Err(Error::Invalid("the QP is armed already")),
            (_, MigState::Rearm) => {
                Error::check(self.alt_path.is_some(), "the QP has no alternate path")?;
                Error::check(self.state == State::Rts, "only a QP in RTS can be rearmed")
            }
        }
    }
}
