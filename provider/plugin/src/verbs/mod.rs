//! The provider's ops, one file for each kind of object.

mod ah;
pub mod channel;
pub mod context;
mod cq;
mod mr;
mod object;
mod owned;
mod pd;
mod post;
mod qp;
mod qp_attr;
pub mod query;

/// Every op that uhca has, by its name in `verbs_context_ops`. libibverbs answers the others with
/// EOPNOTSUPP.
fn ops() -> Vec<(&'static str, usize)> {
    macro_rules! table {
        ($($op:ident => $function:path,)*) => {
            vec![$((stringify!($op), $function as *const () as usize),)*]
        };
    }
    table! {
        free_context => context::free_context,
        query_device_ex => query::query_device_ex,
        query_port => query::query_port,
        alloc_pd => pd::alloc_pd,
        dealloc_pd => pd::dealloc_pd,
        reg_mr => mr::reg_mr,
        dereg_mr => mr::dereg_mr,
        create_cq => cq::create_cq,
        poll_cq => cq::poll_cq,
        req_notify_cq => cq::req_notify_cq,
        resize_cq => cq::resize_cq,
        destroy_cq => cq::destroy_cq,
        create_qp => qp::create_qp,
        destroy_qp => qp::destroy_qp,
        modify_qp => qp_attr::modify_qp,
        query_qp => qp_attr::query_qp,
        post_send => post::post_send,
        post_recv => post::post_recv,
    }
}

#[cfg(test)]
mod tests {
    use uhca_verbs::ops::LAYOUTS;

    #[test]
    fn every_op_has_a_slot_of_its_own() {
        let ops = super::ops();
        let table = LAYOUTS.last().unwrap().table(&ops);
        assert_eq!(table.iter().filter(|&&address| address != 0).count(), ops.len());
    }
}
