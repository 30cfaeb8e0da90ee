//! Carrying out a request that is in sequence.

use uhca_hal::{Memory, memory};
use uhca_wire::{AtomicOp, Extra, Header, Operation, Reth};

use super::access::{check_flush, rd_atomic_limit, remote_memory, unmapped, update_word};
use super::{Message, Outcome, Rejection, Reply, Responder, require};
use crate::keys::Access;
use crate::qp::{Common, QpContext};
use crate::{CompletionOpcode, limits};

const BROKEN_ORDER: &str = "the opcode does not continue the message before it";

impl Responder {
    #[inline]
    pub(super) fn execute(
        &mut self,
        qp: &QpContext,
        header: &Header,
        payload: &[Memory],
        len: usize,
        common: &mut Common,
    ) -> Result<Outcome, Rejection> {
        let position = header.operation.position();
        require(position.first == (self.message == Message::None), BROKEN_ORDER)?;
        match header.operation {
            Operation::Send { extra, .. } => {
                self.execute_send(qp, header, extra, payload, len, common)
            }
            Operation::Write { reth, immediate, .. } => {
                self.execute_write(qp, header, reth, immediate, payload, common)
            }
            _ => self.execute_rd_atomic(qp, header, payload, len, common).map(Outcome::Reply),
        }
    }

    #[inline]
    fn execute_send(
        &mut self,
        qp: &QpContext,
        header: &Header,
        extra: Extra,
        payload: &[Memory],
        len: usize,
        common: &mut Common,
    ) -> Result<Outcome, Rejection> {
        let offset = match self.message {
            Message::None => {
                if !self.take_recv_wqe() {
                    return Err(Rejection::NotReady);
                }
                0
            }
            Message::Send { received } => received,
            Message::Write { .. } => return Err(Rejection::Invalid(BROKEN_ORDER)),
        };
        let received = offset + len as u32;
        require(received <= limits::MAX_MESSAGE, "the message is longer than max_msg_sz")?;
        self.scatter(qp, offset as usize, payload, common)?;
        if !header.operation.position().last {
            self.message = Message::Send { received };
            return Ok(Outcome::Done);
        }
        if let Extra::Invalidate(key) = extra {
            let keys = &common.checker.keys;
            if let Err(error) = keys.invalidate(key, qp.responder_pd, Some(qp.number)) {
                log::warn!("QP {}: its peer cannot invalidate key {key:#x}: {error}", qp.number);
                return Err(Rejection::Access);
            }
        }
        self.message = Message::None;
        Ok(Outcome::Received { opcode: CompletionOpcode::Receive, len: received, extra })
    }

    fn execute_write(
        &mut self,
        qp: &QpContext,
        header: &Header,
        reth: Option<Reth>,
        immediate: Option<u32>,
        payload: &[Memory],
        common: &mut Common,
    ) -> Result<Outcome, Rejection> {
        let (reth, offset) = match (reth, self.message) {
            (Some(reth), _) => (reth, 0),
            (None, Message::Write { reth, received }) => (reth, received),
            _ => return Err(Rejection::Invalid(BROKEN_ORDER)),
        };
        let target = remote_memory(qp, &reth, Access::REMOTE_WRITE, common)?;
        let len = memory::total(payload);
        let last = header.operation.position().last;
        let left = (reth.len - offset) as usize;
        require(
            if last { len == left } else { len < left },
            "the payload does not match the DMA length",
        )?;
        let immediate = immediate.filter(|_| last);
        if immediate.is_some() && !self.take_recv_wqe() {
            return Err(Rejection::NotReady);
        }
        let (_, rest) = target.split(offset as usize);
        let (part, _) = rest.split(len);
        if len > 0 {
            memory::copy(&part.in_landing_order(), payload)
                .map_err(|fault| unmapped(qp, &reth, fault))?;
        }
        if !last {
            self.message = Message::Write { reth, received: offset + len as u32 };
            return Ok(Outcome::Done);
        }
        self.message = Message::None;
        let Some(value) = immediate else {
            self.to_grant = Some(reth.rkey);
            return Ok(Outcome::Done);
        };
        let opcode = CompletionOpcode::ReceiveWrite;
        let extra = Extra::Immediate(value);
        Ok(Outcome::Received { opcode, len: reth.len, extra })
    }

    /// Copies the staged writes to their regions. If one fails, it is the expected request again.
    pub(super) fn land(&mut self, qp: &QpContext, common: &mut Common) -> Result<(), Rejection> {
        if self.first_staged.take().is_none() {
            return Ok(());
        }
        common.staging.land().map_err(|(write, fault)| {
            self.expected_psn = write.psn;
            unmapped(qp, &write.reth, fault)
        })
    }

    /// Executes a read, an atomic or a flush. A read is only checked here; its memory is read as the
    /// response goes out.
    fn execute_rd_atomic(
        &mut self,
        qp: &QpContext,
        header: &Header,
        payload: &[Memory],
        len: usize,
        common: &mut Common,
    ) -> Result<Reply, Rejection> {
        let limit = rd_atomic_limit(qp);
        require(
            self.responses.len() < limit || self.fresh_responses() < limit,
            "more reads than max_dest_rd_atomic",
        )?;
        match header.operation {
            Operation::ReadRequest(reth) if len == 0 => {
                remote_memory(qp, &reth, Access::REMOTE_READ, common)?;
                self.to_grant = Some(reth.rkey);
                Ok(Reply::Read(reth))
            }
            Operation::Atomic { op, address, rkey } if len == 0 => {
                let change = |value: u64| match op {
                    AtomicOp::CompareSwap { compare, swap } if value == compare => swap,
                    AtomicOp::CompareSwap { .. } => value,
                    AtomicOp::FetchAdd(addend) => value.wrapping_add(addend),
                };
                let reth = Reth { address, rkey, len: 8 };
                let original = update_word(qp, &reth, Access::REMOTE_ATOMIC, change, common)?;
                if self.atomics.len() >= rd_atomic_limit(qp) {
                    self.atomics.pop_front();
                }
                self.atomics.push_back((header.psn, original));
                self.to_grant = Some(rkey);
                Ok(Reply::Atomic(original))
            }
            Operation::AtomicWrite(reth) if len == 8 && reth.len == 8 => {
                let mut bytes = [0; 8];
                memory::copy(&[Memory::of_mut(&mut bytes)], payload)
                    .map_err(|_| Rejection::Access)?;
                update_word(
                    qp,
                    &reth,
                    Access::REMOTE_WRITE,
                    |_| u64::from_ne_bytes(bytes),
                    common,
                )?;
                Ok(Reply::EMPTY)
            }
            // Each earlier write has been placed by the time that it was accepted.
            Operation::Flush(feth, reth) if len == 0 => {
                check_flush(qp, feth, &reth, common).map(|()| Reply::EMPTY)
            }
            _ => Err(Rejection::Invalid("the payload does not suit the opcode")),
        }
    }
}
