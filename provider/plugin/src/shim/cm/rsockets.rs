//! Keeps an `AF_IB` rsocket from depending on what uhca leaves on the stack.
//!
//! Its request starts with room for an IP header, which rdma-core never fills in. Linux reads that
//! header all the same, so there the connection is made if the stack happens to hold zeros. uhca's
//! code has run on that stack, and so has changed the odds.

use uhca_control::cm::ConnParam;
use uhca_wire::cm::IpHeader;

/// This is the size of `struct rs_conn_data`.
const CONN_DATA_LEN: usize = 40;

/// Clears the header of a request that has all the marks of an rsocket's.
pub fn clear_unset_header(param: &mut ConnParam) {
    let Some((header, data)) = param.private.split_at_mut_checked(IpHeader::LEN) else { return };
    // These are the version, the flags, the credits and three reserved bytes.
    let is_conn_data = data.len() == CONN_DATA_LEN && matches!(data, [1, 2 | 3, _, _, 0, 0, 0, ..]);
    if is_conn_data && param.flow_control && param.retry_count == 7 && param.rnr_retry_count == 7 {
        header.fill(0);
    }
}
