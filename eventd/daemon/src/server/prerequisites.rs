//! What the kernel must be asked before a request can be answered.

use uhca_control::admin::AdminRequest as Admin;
use uhca_control::cm::{Action, CmRequest};
use uhca_control::message::Request;
use uhca_control::restart::RestartRequest;
use uhca_pages::device::DeviceId;

use crate::devices::Devices;

pub enum Prerequisite<'a> {
    /// An address that the caller has just added must be known.
    Addresses,
    /// The kernel's device of this name must have been looked for.
    Candidate(&'a str),
    /// The links of these devices must be current, and with `rescans` the adopted devices too.
    Links { devices: Vec<DeviceId>, rescans: bool },
}

/// `open` yields the devices on which the caller has a context.
pub fn prerequisite<'a>(
    request: &'a Request,
    open: impl Iterator<Item = DeviceId>,
    all: &Devices,
) -> Option<Prerequisite<'a>> {
    let named = |name: &str| Vec::from_iter(all.find(name).ok());
    let links = |devices, rescans| Some(Prerequisite::Links { devices, rescans });
    match request {
        Request::OpenContext { device, .. }
        | Request::Restart(RestartRequest::ReopenContext { device, .. }) => {
            links(vec![*device], false)
        }
        Request::Refresh => links(open.collect(), true),
        // Every program that opens any kernel device asks, so a refusal must cost nothing.
        Request::OpenAdopted { name, .. } => links(named(name), all.find_adopted(name).is_ok()),
        Request::Admin(Admin::RefreshFiles { name }) => {
            links(name.as_deref().map(named).unwrap_or_default(), false)
        }
        Request::Admin(Admin::Adopt { name }) => Some(Prerequisite::Candidate(name)),
        Request::Admin(
            Admin::DescribeDevice { name }
            | Admin::HoldPort { name, .. }
            | Admin::HoldWhileConnected { name, .. }
            | Admin::SetHoldDown { name, .. }
            | Admin::Inject { name, .. }
            | Admin::MoveGid { name, .. }
            | Admin::SetPacketFaults { name, .. },
        ) => links(named(name), true),
        Request::Admin(
            Admin::Prepare { .. }
            | Admin::AddDevice { .. }
            | Admin::Release { .. }
            | Admin::ListAdopted,
        ) => links(Vec::new(), true),
        Request::Cm(CmRequest::On(_, Action::Bind(_) | Action::ResolveAddress { .. })) => {
            Some(Prerequisite::Addresses)
        }
        _ => None,
    }
}
