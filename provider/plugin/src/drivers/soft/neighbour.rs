//! Resolving the next hop to a GID on Ethernet, which Linux does for every address vector.

use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_control::message::{Reply, Request};
use uhca_ipc::client::Error;
use uhca_pages::device::PortState;
use uhca_wire::{DEFAULT_HOP_LIMIT, Path};

use crate::client::Session;
use crate::process::boundary::uncancellable;

/// This is as long as `rdma_addr_find_l2_eth_by_grh` waits.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(1);

/// The hop limit of the route, once its first hop has answered. InfiniBand and multicast need no
/// route, and keep the program's.
pub fn resolve(session: &Session, port: &PortState, path: &Path) -> Result<u8, Errno> {
    if path.lrh.is_some() || path.dgid.is_multicast() {
        return Ok(path.hop_limit);
    }
    if port.gids.contains(&path.dgid.0) {
        return Ok(DEFAULT_HOP_LIMIT);
    }
    let ifindex = port.ifindex;
    let sgid = path.sgid.0;
    let dgid = path.dgid.0;
    let started = Instant::now();
    let mut solicit = true;
    loop {
        match session.call(&Request::FindNeighbour { ifindex, sgid, dgid, solicit }, &[]) {
            Ok((Reply::Neighbour(Some(hop_limit)), _)) => return Ok(hop_limit),
            Ok(_) if started.elapsed() < RESOLVE_TIMEOUT => {
                let pause = (started.elapsed() / 2).min(RESOLVE_TIMEOUT / 20);
                uncancellable(|| std::thread::sleep(pause));
                solicit = false;
            }
            Ok(_) => {
                log::warn!("nobody answers for {:?}", path.dgid);
                return Err(Errno::ETIMEDOUT);
            }
            Err(Error::Refused { errno, reason }) => {
                log::warn!("{reason}");
                return Err(Errno::from_raw(errno));
            }
            // While a daemon restarts, the packets themselves find out.
            Err(_) => return Ok(DEFAULT_HOP_LIMIT),
        }
    }
}
