//! The ids as `rdma resource` lists them.

use uhca_control::inventory::{CmIdReport, CmIdState};
use uhca_pages::device::DeviceId;

use crate::ib_cm::State;
use crate::id::{IdState, Owner};
use crate::manager::Manager;

/// Describes the ids that are bound to `device` or listen on it. `pid_of` chooses the owners.
pub fn report_ids(
    manager: &Manager,
    device: DeviceId,
    pid_of: impl Fn(Owner) -> Option<u32>,
) -> impl Iterator<Item = CmIdReport> {
    manager.ids.iter().filter_map(move |(&handle, id)| {
        let mut qpn = None;
        let state = match id.state {
            IdState::Idle | IdState::Removed => return None,
            IdState::Bound => CmIdState::AddrBound,
            IdState::Resolving => CmIdState::AddrQuery,
            IdState::AddressResolved => CmIdState::AddrResolved,
            IdState::ServiceQuery => CmIdState::AddrinfoQuery,
            IdState::ServiceResolved => CmIdState::AddrinfoResolved,
            IdState::RouteQuery => CmIdState::RouteQuery,
            IdState::RouteResolved => CmIdState::RouteResolved,
            IdState::Listening { .. } => CmIdState::Listen,
            IdState::Connecting(local_id) => {
                let cm_id = manager.cm_ids.get(&local_id).filter(|it| it.handle == Some(handle));
                qpn = cm_id.map(|it| it.local_qpn).filter(|qpn| *qpn != 0);
                match cm_id.map(|it| it.state) {
                    None | Some(State::DreqReceived | State::TimeWait | State::Closed) => {
                        CmIdState::Disconnect
                    }
                    Some(_) => CmIdState::Connect,
                }
            }
        };
        let is_on_device = match id.route {
            Some(route) => route.device == device,
            None => state == CmIdState::Listen && id.devices.contains(&device),
        };
        is_on_device.then_some(CmIdReport {
            handle,
            pid: pid_of(id.owner)?,
            port: id.route.map(|route| route.port),
            port_space: id.port_space,
            transport: id.transport,
            state,
            qpn,
            source: id.source,
            destination: id.destination,
        })
    })
}
