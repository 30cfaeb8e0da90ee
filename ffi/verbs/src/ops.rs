//! The layouts of `verbs_context_ops`, the table of a provider's functions.
//!
//! rdma-core keeps the table in alphabetical order, so a new op moves the later ones, and it has
//! done that without changing the private ABI number. A layout is therefore recognised by where
//! the running library takes four well-spread ops from.

/// Every op, in the table's order, with the first supported release that has it.
const OPS: &[(&str, u32)] = &[
    ("advise_mr", 39),
    ("alloc_buf", 64),
    ("alloc_dm", 39),
    ("alloc_dmah", 59),
    ("alloc_mw", 39),
    ("alloc_null_mr", 39),
    ("alloc_parent_domain", 39),
    ("alloc_pd", 39),
    ("alloc_td", 39),
    ("async_event", 39),
    ("attach_counters_point_flow", 39),
    ("attach_mcast", 39),
    ("bind_mw", 39),
    ("close_xrcd", 39),
    ("cq_event", 39),
    ("create_ah", 39),
    ("create_comp_cntr", 65),
    ("create_counters", 39),
    ("create_cq", 39),
    ("create_cq_ex", 39),
    ("create_flow", 39),
    ("create_flow_action_esp", 39),
    ("create_qp", 39),
    ("create_qp_ex", 39),
    ("create_rwq_ind_table", 39),
    ("create_srq", 39),
    ("create_srq_ex", 39),
    ("create_wq", 39),
    ("dealloc_dmah", 59),
    ("dealloc_mw", 39),
    ("dealloc_pd", 39),
    ("dealloc_td", 39),
    ("dereg_mr", 39),
    ("destroy_ah", 39),
    ("destroy_comp_cntr", 65),
    ("destroy_counters", 39),
    ("destroy_cq", 39),
    ("destroy_flow", 39),
    ("destroy_flow_action", 39),
    ("destroy_qp", 39),
    ("destroy_rwq_ind_table", 39),
    ("destroy_srq", 39),
    ("destroy_wq", 39),
    ("detach_mcast", 39),
    ("dm_export_dmabuf_fd", 62),
    ("free_buf", 64),
    ("free_context", 39),
    ("free_dm", 39),
    ("get_srq_num", 39),
    ("import_dm", 39),
    ("import_mr", 39),
    ("import_pd", 39),
    ("inc_comp_cntr", 65),
    ("inc_err_comp_cntr", 65),
    ("modify_cq", 39),
    ("modify_flow_action_esp", 39),
    ("modify_qp", 39),
    ("modify_qp_rate_limit", 39),
    ("modify_srq", 39),
    ("modify_wq", 39),
    ("open_qp", 39),
    ("open_xrcd", 39),
    ("poll_cq", 39),
    ("post_recv", 39),
    ("post_send", 39),
    ("post_srq_ops", 39),
    ("post_srq_recv", 39),
    ("qp_attach_comp_cntr", 65),
    ("query_comp_cntr_caps", 65),
    ("query_device_ex", 39),
    ("query_ece", 39),
    ("query_port", 39),
    ("query_port_speed", 62),
    ("query_qp", 39),
    ("query_qp_data_in_order", 39),
    ("query_rt_values", 39),
    ("query_srq", 39),
    ("read_comp_cntr", 65),
    ("read_counters", 39),
    ("read_err_comp_cntr", 65),
    ("reg_dm_mr", 39),
    ("reg_dmabuf_mr", 39),
    ("reg_mr", 39),
    ("reg_mr_ex", 59),
    ("req_notify_cq", 39),
    ("rereg_mr", 39),
    ("resize_cq", 39),
    ("set_comp_cntr", 65),
    ("set_ece", 39),
    ("set_err_comp_cntr", 65),
    ("unimport_dm", 39),
    ("unimport_mr", 39),
    ("unimport_pd", 39),
];

/// The ops that `verbs_set_ops` copies into the public `ibv_context_ops`, where they can be seen.
pub const LANDMARKS: [&str; 4] = ["create_cq", "poll_cq", "req_notify_cq", "resize_cq"];

/// More slots than any library reads.
pub const TABLE_LEN: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    /// The first release with this layout.
    pub since: u32,
    /// The private ABI numbers that it has come with: the N of `verbs_register_driver_N`.
    pub abis: &'static [u32],
}

pub const LAYOUTS: [Layout; 5] = [
    Layout { since: 39, abis: &[34, 57] },
    Layout { since: 59, abis: &[59] },
    Layout { since: 62, abis: &[59] },
    Layout { since: 64, abis: &[64] },
    Layout { since: 65, abis: &[65] },
];

impl Layout {
    /// The layout of a library of this private ABI that has the [`LANDMARKS`] in these slots.
    pub fn recognise(abi: u32, slots: [usize; 4]) -> Option<Self> {
        LAYOUTS.into_iter().find(|layout| {
            layout.abis.contains(&abi) && LANDMARKS.map(|op| layout.slot(op)) == slots.map(Some)
        })
    }

    /// The names of the ops, slot by slot.
    pub fn ops(self) -> impl Iterator<Item = &'static str> {
        OPS.iter().filter(move |(_, since)| *since <= self.since).map(|(name, _)| *name)
    }

    pub fn slot(self, op: &str) -> Option<usize> {
        self.ops().position(|name| name == op)
    }

    /// A table for `verbs_set_ops` from names and addresses. Ops that this layout lacks are left out.
    pub fn table(self, functions: &[(&str, usize)]) -> [usize; TABLE_LEN] {
        let mut table = [0; TABLE_LEN];
        for &(op, address) in functions {
            if let Some(slot) = self.slot(op) {
                table[slot] = address;
            }
        }
        table
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slots_seen_in_real_libraries_are_recognised() {
        for (abi, slots, since, len) in [
            (34, [15, 53, 69, 71], 39, 76),
            (57, [15, 53, 69, 71], 39, 76),
            (59, [16, 55, 72, 74], 59, 79),
            (59, [16, 56, 74, 76], 62, 81),
            (64, [17, 58, 76, 78], 64, 83),
            (65, [18, 62, 84, 86], 65, 93),
        ] {
            let layout = Layout::recognise(abi, slots).unwrap();
            assert_eq!((layout.since, layout.ops().count()), (since, len));
        }
    }

    #[test]
    fn a_moved_op_or_a_new_abi_is_refused() {
        assert_eq!(Layout::recognise(65, [18, 62, 84, 87]), None);
        assert_eq!(Layout::recognise(66, [18, 62, 84, 86]), None);
        assert_eq!(Layout::recognise(34, [18, 62, 84, 86]), None);
    }

    #[test]
    fn a_table_holds_only_the_ops_of_its_layout() {
        let filled = |layout: Layout| -> Vec<_> {
            let table = layout.table(&[("poll_cq", 1), ("reg_mr_ex", 2)]);
            table.into_iter().enumerate().filter(|&(_, address)| address != 0).collect()
        };
        assert_eq!(filled(LAYOUTS[0]), [(53, 1)]);
        assert_eq!(filled(LAYOUTS[1]), [(55, 1), (71, 2)]);
    }
}
