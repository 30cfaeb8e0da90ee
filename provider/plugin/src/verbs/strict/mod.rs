//! `uhca run --strict`: a table of ops that ends the program at its first misuse of verbs.
//!
//! The ops note what the program has made and posted in the [`ledger`], and [`accesses`] sees each
//! use of a key by the device. No other table leads here, so no other process pays for any of it.

mod accesses;
mod buffers;
pub mod cm_events;
mod ledger;
mod memlock;
mod objects;
mod polls;
mod posts;
mod regions;
mod report;
mod send_queue;
mod site;

use std::sync::OnceLock;

use uhca_ipc::location::STRICT_VAR;
use uhca_verbs::ContextOps;

use super::context;
use super::leftovers::{self, Leftovers};
use super::object::ACK_LIMIT;
use crate::process::logging;

/// Returns whether the strict mode is asked for, and prepares it if so.
pub fn start() -> bool {
    static STARTED: OnceLock<()> = OnceLock::new();
    if std::env::var_os(STRICT_VAR).is_none_or(|value| value != "1") {
        return false;
    }
    site::find_own_code();
    STARTED.get_or_init(|| {
        ACK_LIMIT.get_or_init(|| objects::ACK_LIMIT);
        leftovers::at_exit(at_exit);
    });
    true
}

/// Gives `plain` unless the strict mode is asked for.
pub fn wrap(plain: ContextOps) -> ContextOps {
    if !start() {
        return plain;
    }
    ContextOps {
        free_context: objects::free_context,
        reg_mr: regions::reg_mr,
        reg_mr_ex: regions::reg_mr_ex,
        reg_dmabuf_mr: regions::reg_dmabuf_mr,
        reg_dm_mr: regions::reg_dm_mr,
        alloc_null_mr: regions::alloc_null_mr,
        rereg_mr: regions::rereg_mr,
        dereg_mr: regions::dereg_mr,
        create_cq: objects::create_cq,
        create_cq_ex: objects::create_cq_ex,
        destroy_cq: objects::destroy_cq,
        poll_cq: polls::poll_cq,
        create_qp: objects::create_qp,
        create_qp_ex: objects::create_qp_ex,
        open_qp: objects::open_qp,
        modify_qp: objects::modify_qp,
        destroy_qp: objects::destroy_qp,
        create_srq: objects::create_srq,
        create_srq_ex: objects::create_srq_ex,
        destroy_srq: objects::destroy_srq,
        post_send: posts::post_send,
        post_recv: posts::post_recv,
        post_srq_recv: posts::post_srq_recv,
        bind_mw: posts::bind_mw,
        ..plain
    }
}

fn at_exit(left: &Leftovers) {
    report::yield_to_report();
    // What the program has posted last may still be held back.
    for context in context::all_open() {
        for shard in context.owned().iter().flat_map(|owned| owned.adapter.shards.iter()) {
            let _ = shard.with(|_| ());
        }
    }
    if !left.kinds().is_empty() {
        let pid = std::process::id();
        logging::write_line(format_args!("uhca[{pid}]: strict: left at exit: {left}"));
    }
}
