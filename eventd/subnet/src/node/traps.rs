//! Traps, which are repeated until the manager represses them.

use uhca_wire::mad::attributes::port_info::{CAPABILITY_MASK, M_KEY, MASTER_SM_LID};
use uhca_wire::mad::attributes::{id, notice};
use uhca_wire::mad::{Mad, class, header, method, smp};

use super::{Effect, Node};

/// How often a trap is sent. A manager that has heard none of these finds out in its next sweep.
const ATTEMPTS: u8 = 5;
const URGENT: u8 = 1;
const INFORMATIONAL: u8 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trap {
    LinkStateChange = 128,
    CapabilityChange = 144,
}

#[derive(Debug, Clone, Copy)]
struct Pending {
    port: u8,
    trap: Trap,
    tid: u32,
    sent: u8,
}

#[derive(Debug, Clone, Default)]
pub struct Traps {
    pending: Vec<Pending>,
    last_tid: u32,
}

impl Traps {
    /// Says whether the agent has sent a trap with that id, pending or not.
    pub(crate) fn repress(&mut self, port: u8, tid: u64) -> bool {
        self.pending.retain(|it| it.port != port || u64::from(it.tid) != tid);
        tid <= self.last_tid.into()
    }
}

impl Node {
    /// A port that knows of no manager keeps silent.
    pub(crate) fn raise(&mut self, port: u8, trap: Trap, effects: &mut Vec<Effect>) {
        if self.port(port).get(MASTER_SM_LID) != 0 {
            self.traps.last_tid = self.traps.last_tid.wrapping_add(1);
            let pending = Pending { port, trap, tid: self.traps.last_tid, sent: 1 };
            self.traps.pending.retain(|it| (it.port, it.trap) != (port, trap));
            self.traps.pending.push(pending);
            effects.push(self.trap(pending));
        }
    }

    /// Sends the traps again that have not been repressed. The owner calls it about once a second
    /// after an [`Effect::Trap`].
    pub fn repeat_traps(&mut self, effects: &mut Vec<Effect>) {
        self.traps.pending.retain_mut(|pending| {
            pending.sent += 1;
            pending.sent <= ATTEMPTS
        });
        effects.extend(self.traps.pending.iter().map(|&pending| self.trap(pending)));
    }

    /// A trap that asks for a sweep, and is not repeated.
    pub(crate) fn alert(&mut self, port: u8) -> Mad {
        self.traps.last_tid = self.traps.last_tid.wrapping_add(1);
        self.notice(Pending {
            port,
            trap: Trap::LinkStateChange,
            tid: self.traps.last_tid,
            sent: 1,
        })
    }

    fn trap(&self, pending: Pending) -> Effect {
        Effect::Trap(pending.port, Box::new(self.notice(pending)))
    }

    fn notice(&self, pending: Pending) -> Mad {
        let port = self.port(pending.port);
        let mut mad = Mad::new(class::SUBNET, method::TRAP, id::NOTICE, 0);
        mad.set(header::TID, pending.tid);
        mad.set(smp::M_KEY, port.get(M_KEY));
        let data = &mut mad.0[Mad::DATA..];
        notice::IS_GENERIC.set(data, true);
        notice::PRODUCER_TYPE.set(data, self.spec.kind as u8);
        notice::TRAP_NUMBER.set(data, pending.trap as u8);
        notice::ISSUER_LID.set(data, port.lid());
        match pending.trap {
            Trap::LinkStateChange => {
                notice::TYPE.set(data, URGENT);
                notice::SWITCH_LID.set(data, port.lid());
            }
            Trap::CapabilityChange => {
                notice::TYPE.set(data, INFORMATIONAL);
                notice::PORT_LID.set(data, port.lid());
                notice::CAPABILITY_MASK.set(data, port.get(CAPABILITY_MASK));
            }
        }
        mad
    }
}
