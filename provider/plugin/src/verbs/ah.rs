//! Address vectors.

use nix::errno::Errno;
use uhca_verbs::*;
use uhca_wire::{Gid, Path};

use super::context::Context;
use super::object::require;

pub fn gid(raw: ibv_gid) -> Gid {
    // SAFETY: every member of the union is sixteen plain bytes.
    Gid(unsafe { raw.raw })
}

/// Checks an address vector as the kernel does for RoCE v2, and looks up its source GID.
pub fn path(context: &Context, attr: &ibv_ah_attr) -> Result<Path, Errno> {
    let (port, grh) = (context.port(attr.port_num)?, &attr.grh);
    require(attr.is_global != 0, "an Ethernet port needs a GRH: set is_global and give GIDs")?;
    let (sgid, dgid) = (
        Gid(port.gids.get(usize::from(grh.sgid_index)).copied().unwrap_or_default()),
        gid(grh.dgid),
    );
    require(!sgid.is_zero(), "the port has no GID at sgid_index")?;
    require(!dgid.is_zero(), "the destination GID is zero")?;
    require(
        sgid.ip().is_ipv4() == dgid.ip().is_ipv4() || dgid.is_multicast(),
        "one GID is IPv4 and the other IPv6",
    )?;
    let flow_label = grh.flow_label & 0xf_ffff;
    Ok(Path { sgid, dgid, flow_label, traffic_class: grh.traffic_class, hop_limit: grh.hop_limit })
}
