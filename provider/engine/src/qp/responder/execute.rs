//! Carrying out a request that is in sequence.

use uhca_hal::{Fault, Memory, memory};
use uhca_wire::{AtomicOp, Extra, Header, Operation, Position, Reth};

use super::reply::Reply;
use super::{Message, Outcome, Rejection};
use crate::keys::Access;
use crate::qp::{Common, Qp};
use crate::{CompletionOpcode, limits};

fn require(condition: bool, otherwise: &'static str) -> Result<(), Rejection> {
    if condition { Ok(()) } else { Err(Rejection::Invalid(otherwise)) }
}

const BROKEN_ORDER: &str = "the opcode does not continue the message before it";

impl Qp {
    #[inline]
    pub(super) fn execute(
        &mut self,
        header: &Header,
        payload: &[Memory],
        len: usize,
        common: &mut Common,
    ) -> Result<Outcome, Rejection> {
        let position = header.operation.position();
        require(position.first == (self.responder.message == Message::None), BROKEN_ORDER)?;
        match header.operation {
            Operation::Send { extra, .. } => self.execute_send(header, extra, payload, len, common),
            Operation::Write { reth, immediate, .. } => {
                self.execute_write(header, reth, immediate, payload, common)
            }
            _ => self.execute_fetch(header, payload, len, common).map(Outcome::Reply),
        }
    }

    #[inline]
    fn execute_send(
        &mut self,
        header: &Header,
        extra: Extra,
        payload: &[Memory],
        len: usize,
        common: &mut Common,
    ) -> Result<Outcome, Rejection> {
        let offset = match self.responder.message {
            Message::None => self.hold_receive().then_some(0).ok_or(Rejection::NotReady)?,
            Message::Send { received } => received,
            Message::Write { .. } => return Err(Rejection::Invalid(BROKEN_ORDER)),
        };
        let received = offset + len as u32;
        require(received <= limits::MAX_MESSAGE, "the message is longer than max_msg_sz")?;
        self.scatter(offset as usize, payload, common)?;
        if !header.operation.position().last {
            self.responder.message = Message::Send { received };
            return Ok(Outcome::Done);
        }
        if let Extra::Invalidate(key) = extra {
            common.checker.keys.invalidate(key, self.setup.domain, Some(self.number)).map_err(
                |error| {
                    log::warn!(
                        "QP {}: its peer cannot invalidate key {key:#x}: {error}",
                        self.number
                    );
                    Rejection::Access
                },
            )?;
        }
        self.responder.message = Message::None;
        Ok(Outcome::Received { opcode: CompletionOpcode::Receive, len: received, extra })
    }

    fn execute_write(
        &mut self,
        header: &Header,
        reth: Option<Reth>,
        immediate: Option<u32>,
        payload: &[Memory],
        common: &mut Common,
    ) -> Result<Outcome, Rejection> {
        let (reth, offset) = match (reth, self.responder.message) {
            (Some(reth), _) => (reth, 0),
            (None, Message::Write { reth, received }) => (reth, received),
            _ => return Err(Rejection::Invalid(BROKEN_ORDER)),
        };
        let target = self.reach(&reth, Access::REMOTE_WRITE, common)?;
        let (len, Position { last, .. }) = (memory::total(payload), header.operation.position());
        let left = (reth.len - offset) as usize;
        require(
            if last { len == left } else { len < left },
            "the payload does not match the DMA length",
        )?;
        let immediate = immediate.filter(|_| last);
        if immediate.is_some() && !self.hold_receive() {
            return Err(Rejection::NotReady);
        }
        // Programs watch the end of a buffer for a write to arrive, so that is written last.
        let (body, tail) =
            target.split(offset as usize).1.split(len).0.split(len.saturating_sub(8));
        if len > 0 {
            memory::copy(&[body, tail], payload).map_err(|fault| self.unmapped(&reth, fault))?;
        }
        if !last {
            self.responder.message = Message::Write { reth, received: offset + len as u32 };
            return Ok(Outcome::Done);
        }
        self.responder.message = Message::None;
        let Some(value) = immediate else {
            self.responder.to_grant = Some(reth.rkey);
            return Ok(Outcome::Done);
        };
        let (opcode, extra) = (CompletionOpcode::ReceiveWrite, Extra::Immediate(value));
        Ok(Outcome::Received { opcode, len: reth.len, extra })
    }

    /// Reads and atomics. A read is only checked here; its memory is read as the response goes out.
    fn execute_fetch(
        &mut self,
        header: &Header,
        payload: &[Memory],
        len: usize,
        common: &mut Common,
    ) -> Result<Reply, Rejection> {
        require(
            self.responder.fresh_responses() < self.fetch_limit(),
            "more reads than max_dest_rd_atomic",
        )?;
        match header.operation {
            Operation::ReadRequest(reth) if len == 0 => {
                self.reach(&reth, Access::REMOTE_READ, common)?;
                self.responder.to_grant = Some(reth.rkey);
                Ok(Reply::Read(reth))
            }
            Operation::Atomic { op, address, rkey } if len == 0 => {
                let change = |value: u64| match op {
                    AtomicOp::CompareSwap { compare, swap } if value == compare => swap,
                    AtomicOp::CompareSwap { .. } => value,
                    AtomicOp::FetchAdd(addend) => value.wrapping_add(addend),
                };
                let reth = Reth { address, rkey, len: 8 };
                let original = self.update_word(&reth, Access::REMOTE_ATOMIC, change, common)?;
                if self.responder.atomics.len() >= self.fetch_limit() {
                    self.responder.atomics.pop_front();
                }
                self.responder.atomics.push_back((header.psn, original));
                Ok(Reply::Atomic(original))
            }
            Operation::AtomicWrite(reth) if len == 8 && reth.len == 8 => {
                let mut bytes = [0; 8];
                memory::copy(&[Memory::of_mut(&mut bytes)], payload)
                    .map_err(|_| Rejection::Access)?;
                self.update_word(
                    &reth,
                    Access::REMOTE_WRITE,
                    |_| u64::from_ne_bytes(bytes),
                    common,
                )?;
                Ok(Reply::EMPTY)
            }
            _ => Err(Rejection::Invalid("the payload does not suit the opcode")),
        }
    }

    /// Hardware keeps this limit as a power of two.
    pub(super) fn fetch_limit(&self) -> usize {
        match usize::from(self.attributes.max_dest_rd_atomic) {
            0 => 0,
            limit => limit.next_power_of_two(),
        }
    }

    fn update_word(
        &self,
        reth: &Reth,
        needs: Access,
        change: impl Fn(u64) -> u64,
        common: &mut Common,
    ) -> Result<u64, Rejection> {
        const MISALIGNED: &str = "the address of an atomic is not a multiple of 8";
        require(reth.address.is_multiple_of(8), MISALIGNED)?;
        let word = self.reach(reth, needs, common)?;
        require(word.address().is_multiple_of(8), MISALIGNED)?;
        word.update_word(&change).map_err(|fault| self.unmapped(reth, fault))
    }

    /// The memory that a request names, if both the queue pair and the key give the right.
    pub(super) fn reach(
        &self,
        reth: &Reth,
        needs: Access,
        common: &mut Common,
    ) -> Result<Memory<'static>, Rejection> {
        require(
            self.attributes.access.contains(needs),
            "the QP's access flags do not allow the operation",
        )?;
        require(reth.len <= limits::MAX_MESSAGE, "the DMA length is above max_msg_sz")?;
        common
            .checker
            .remote(self.number, self.setup.domain, reth, needs)
            .map_err(|_| Rejection::Access)
    }

    #[cold]
    pub(super) fn unmapped(&self, Reth { address, rkey, len }: &Reth, fault: Fault) -> Rejection {
        if fault == Fault::Withdrawn {
            return Rejection::Lost;
        }
        let (qp, end) = (self.number, address.wrapping_add((*len).into()));
        log::warn!(
            "QP {qp}, a request of its peer: {address:#x}..{end:#x} in region {rkey:#x}: {fault}"
        );
        Rejection::Access
    }
}
