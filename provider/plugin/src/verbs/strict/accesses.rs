//! Checks each access to registered memory as the device is about to make it.

use std::ops::Range;

use uhca_engine::keys::{Access, KeyUse, Keys, Observer};
use uhca_hal::Memory;

use super::buffers::addresses;
use super::ledger::{self, AdapterId, Ledger, Usage, Write};
use super::report::Verdict;

#[derive(Debug)]
struct Accesses(AdapterId);

pub fn observe(keys: &Keys) {
    keys.observe(|| Box::new(Accesses(AdapterId::of(keys))));
}

impl Accesses {
    fn judge(
        &self,
        ledger: &Ledger,
        key_use: &KeyUse,
        judge: impl Fn(&Usage) -> Verdict,
    ) -> Verdict {
        let &KeyUse { qp, entry, key, needs, .. } = key_use;
        let Some(queue) = ledger.send_queues.get(&(self.0, qp)) else { return Ok(()) };
        let judge = |request: std::fmt::Arguments, posted_at| {
            judge(&Usage { subject: &queue.qp, adapter: self.0, key, request, posted_at })
        };
        let Some((id, index)) = entry else {
            let kind = match needs {
                Access::REMOTE_READ => "an RDMA read",
                Access::REMOTE_WRITE => "an RDMA write",
                _ => "an atomic",
            };
            return judge(format_args!("{kind} of its peer"), None);
        };
        // A receive request may have the id of a send.
        match queue.find(id).filter(|it| it.opcode.scatters() == writes(key_use)) {
            Some(posted) => judge(format_args!("{posted}, entry {index}"), Some(posted.site)),
            None => judge(format_args!("request {id:#x}, entry {index}"), None),
        }
    }

    fn on_write(&self, ledger: &mut Ledger, key_use: &KeyUse, mut target: Range<usize>) -> Verdict {
        ledger.buffers.forget_within(&target, |_| true);
        let request = (key_use.qp, key_use.entry.map(|(id, _)| id));
        if let Some(queue) = ledger.send_queues.get(&(self.0, key_use.qp)) {
            // All entries of a request are checked before any is written.
            let is_later_entry = key_use.entry.is_some_and(|(_, index)| index > 0);
            if let Some(last) = ledger.writes.get(&queue.shard)
                && is_later_entry
                && last.request == request
            {
                target = target.start.min(last.addresses.start)..target.end.max(last.addresses.end);
            }
            ledger.writes.insert(queue.shard, Write { request, addresses: target });
        }
        // A program sees a peer's write without a completion.
        if key_use.entry.is_none() { ledger.buffers.release_sent() } else { Ok(()) }
    }
}

fn writes(key_use: &KeyUse) -> bool {
    key_use.needs.intersects(Access::LOCAL_WRITE | Access::REMOTE_CHANGE)
}

impl Observer for Accesses {
    fn on_access(&self, key_use: &KeyUse, memory: Memory<'static>) {
        // Its addresses name no memory, though they may be those of a watched buffer.
        if memory.is_null() {
            return;
        }
        ledger::with(|ledger| {
            if memory.first_given_up().is_some() {
                self.judge(ledger, key_use, |usage| ledger.check_pages(usage, memory))?;
            }
            if writes(key_use) {
                return self.on_write(ledger, key_use, addresses(&memory));
            }
            let queue = ledger.send_queues.get_mut(&(self.0, key_use.qp));
            let Some((queue, (id, _))) = queue.zip(key_use.entry) else { return Ok(()) };
            queue
                .read(id, memory.address())
                .into_iter()
                .try_for_each(|it| ledger.buffers.on_read(it))
        });
    }

    /// A peer's bad request is not this program's doing, and ends with an error for the peer.
    fn on_denial(&self, key_use: &KeyUse, cause: &str) {
        if key_use.entry.is_some() {
            ledger::with(|it| self.judge(it, key_use, |usage| Err(it.denial(usage, cause))));
        }
    }
}
