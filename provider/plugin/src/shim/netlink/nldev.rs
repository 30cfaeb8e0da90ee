//! Decides whether a request is for uhca, for the kernel or for both, and joins their answers.

use nix::errno::Errno;
use uhca_pages::device::DeviceInfo;
use uhca_verbs::*;

use super::devices::{self, Daemon};
use super::message::{ATTR_MONITOR_MODE, ATTR_PRIVILEGED_QKEY_MODE, Attributes, Message, Refusal};
use super::{kernel, resources};
use crate::shim::loader::listing::{self, DeviceDescription};

type Replies = Vec<Vec<u8>>;

/// `listed` has the devices that the socket's last listing added, whose nodes libibverbs asks for next.
pub fn answer(request: Message, listed: &mut Vec<DeviceDescription>) -> Replies {
    route(request, listed).unwrap_or_else(|refusal| request.answer(Err(refusal)))
}

fn route(request: Message, listed: &mut Vec<DeviceDescription>) -> Result<Replies, Refusal> {
    let Some(command) = request.command().filter(|_| request.is_request()) else {
        return forward(request);
    };
    let index = request.u32(RDMA_NLDEV_ATTR_DEV_INDEX);
    let own = |parts| Ok(request.answer(Ok(parts)));
    let is_for_verbs = request.text(RDMA_NLDEV_ATTR_CHARDEV_TYPE) == Some("uverbs");
    if command == RDMA_NLDEV_CMD_GET_CHARDEV
        && is_for_verbs
        && let Some(device) = take_listed(listed, index)
    {
        return own(vec![devices::node(&device)]);
    }
    match (command, index.filter(|index| listing::is_index(*index))) {
        (RDMA_NLDEV_CMD_GET, _) if request.is_dump() => list(request, listed),
        (RDMA_NLDEV_CMD_RES_GET, _) if request.is_dump() => {
            let mut daemon = Daemon::connect()?;
            let kernel = kernel_dump(request)?.unwrap_or_default();
            let devices = daemon.devices()?;
            let parts = devices.iter().map(|device| resources::summary(&mut daemon, device));
            Ok([kernel, request.answer(parts.collect())].concat())
        }
        (RDMA_NLDEV_CMD_SYS_GET, _) => own(vec![system(request)?]),
        (RDMA_NLDEV_CMD_NEWLINK, _) if request.text(RDMA_NLDEV_ATTR_LINK_TYPE) == Some("rxe") => {
            devices::add_soft_roce(request).and_then(|()| own(Vec::new()))
        }
        (_, Some(index)) => {
            let mut daemon = Daemon::connect()?;
            let device = daemon.devices()?.into_iter().find(|it| listing::index(it) == index);
            own(on_device(&mut daemon, &device.ok_or(Errno::EINVAL)?, command, request)?)
        }
        (_, None) => forward(request),
    }
}

fn on_device(
    daemon: &mut Daemon,
    device: &DeviceInfo,
    command: u32,
    request: Message,
) -> Result<Vec<Attributes>, Refusal> {
    match command {
        RDMA_NLDEV_CMD_GET => Ok(vec![devices::describe(device)]),
        RDMA_NLDEV_CMD_GET_CHARDEV
            if request.text(RDMA_NLDEV_ATTR_CHARDEV_TYPE) == Some("uverbs") =>
        {
            Ok(vec![devices::node(&listing::describe(device))])
        }
        RDMA_NLDEV_CMD_DELLINK => devices::delete(daemon, device).map(|()| Vec::new()),
        RDMA_NLDEV_CMD_PORT_GET => devices::ports(daemon, device, request),
        RDMA_NLDEV_CMD_STAT_GET | RDMA_NLDEV_CMD_STAT_GET_STATUS => {
            devices::statistics(daemon, device, request)
        }
        RDMA_NLDEV_CMD_RES_GET => Ok(vec![resources::summary(daemon, device)?]),
        _ => resources::list(daemon, device, command, request),
    }
}

/// A kernel with no RDMA netlink is taken for one with no devices and no link types.
fn forward(request: Message) -> Result<Replies, Refusal> {
    kernel::ask(request)?.ok_or(match request.command() {
        Some(RDMA_NLDEV_CMD_NEWLINK) => {
            Refusal(Errno::EINVAL, Some("uhca makes only links of type rxe".into()))
        }
        _ if request.u32(RDMA_NLDEV_ATTR_DEV_INDEX).is_some() => Errno::EINVAL.into(),
        _ => Errno::EOPNOTSUPP.into(),
    })
}

/// The kernel's messages without the one that ends them, unless it has no such answer.
fn kernel_dump(request: Message) -> Result<Option<Replies>, Errno> {
    let Some(mut replies) = kernel::ask(request)? else { return Ok(None) };
    Ok(replies.pop().filter(|last| Message(last).is_done()).map(|_| replies))
}

fn list(request: Message, listed: &mut Vec<DeviceDescription>) -> Result<Replies, Refusal> {
    let kernel = kernel_dump(request)?;
    *listed = if kernel.is_some() { Vec::new() } else { listing::kernel_devices() };
    let kernel = kernel.unwrap_or_default();
    let mut parts: Vec<_> = listed.iter().map(devices::identify).collect();
    for device in listing::refresh() {
        let name = Some(device.name.as_str());
        if kernel.iter().any(|reply| Message(reply).text(RDMA_NLDEV_ATTR_DEV_NAME) == name)
            || listed.iter().any(|other| other.name == device.name)
        {
            log::warn!("{} is hidden by the kernel's device of that name", device.name);
        } else {
            parts.push(devices::describe(&device));
            listed.push(listing::describe(&device));
        }
    }
    Ok([kernel, request.answer(Ok(parts))].concat())
}

/// libibverbs asks for nodes from the last device to the first, which is all that tells devices
/// without an index apart.
fn take_listed(
    listed: &mut Vec<DeviceDescription>,
    index: Option<u32>,
) -> Option<DeviceDescription> {
    let place = listed.iter().rposition(|device| device.index == index)?;
    Some(listed.remove(place))
}

/// The kernel's settings, or its defaults. Monitoring works even where the kernel has none.
fn system(request: Message) -> Result<Attributes, Refusal> {
    let replies = kernel::ask(request)?;
    let settings =
        match replies.iter().flatten().map(|it| Message(it)).find(|it| it.command().is_some()) {
            Some(reply) => (reply.attributes().filter(|(kind, _)| *kind != ATTR_MONITOR_MODE))
                .fold(Attributes::default(), |all, (kind, value)| all.bytes(kind, value)),
            None => {
                // uhca's regions survive a fork, but only the kernel can speak for its own devices.
                let is_fork_safe = replies.is_none() && listing::kernel_devices().is_empty();
                (Attributes::default().u8(RDMA_NLDEV_SYS_ATTR_NETNS_MODE, 1))
                    .u8(ATTR_PRIVILEGED_QKEY_MODE, 1)
                    .u8(RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK, is_fork_safe.into())
            }
        };
    Ok(settings.u8(ATTR_MONITOR_MODE, 1))
}
