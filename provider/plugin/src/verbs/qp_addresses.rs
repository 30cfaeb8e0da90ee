//! The address vectors of a queue pair, which change when it migrates.

use uhca_verbs::*;
use uhca_wire::{Path, QpType};

/// The address vectors as the program gave them, for `ibv_query_qp`.
#[derive(Default)]
pub struct Addresses {
    pub primary: ibv_ah_attr,
    /// With the path that was made of it.
    pub alternate: Option<(ibv_ah_attr, Path)>,
}

impl Addresses {
    /// Takes the alternate vector as the primary one if the QP has migrated to it.
    pub fn follow(&mut self, qp: &uhca_engine::qp::Qp) {
        let now = (qp.port().number(), qp.attributes().path);
        if let Some((attr, _)) = self.alternate.filter(|(attr, path)| (attr.port_num, *path) == now)
        {
            self.primary = attr;
        }
        // Another user of an XRC receive QP may have given it its paths.
        if qp.init().qp_type == QpType::XrcRecv {
            self.primary = address_vector(now.0, &now.1);
            let alternate = qp.alt_port().zip(qp.attributes().alt_path);
            self.alternate =
                alternate.map(|(port, alt)| (address_vector(port.number(), &alt.path), alt.path));
        }
    }
}

/// Gives the vector that would be made into this path.
fn address_vector(port_num: u8, path: &Path) -> ibv_ah_attr {
    let &Path { dgid, flow_label, sgid_index, hop_limit, traffic_class, .. } = path;
    let lrh = path.lrh.unwrap_or_default();
    ibv_ah_attr {
        grh: ibv_global_route {
            dgid: ibv_gid { raw: dgid.0 },
            flow_label,
            sgid_index,
            hop_limit,
            traffic_class,
        },
        dlid: lrh.dlid,
        sl: lrh.sl,
        src_path_bits: lrh.slid as u8,
        static_rate: 0,
        is_global: (!dgid.is_zero()).into(),
        port_num,
    }
}
