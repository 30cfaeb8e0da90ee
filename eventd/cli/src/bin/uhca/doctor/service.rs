//! The daemon that commands reach, and its UDP port.

use std::net::{Ipv4Addr, UdpSocket};

use anyhow::{Result, anyhow};
use uhca_control::admin::{AdminReply, AdminRequest};
use uhca_ipc::client::Error;
use uhca_ipc::location::UDP_PORT_VAR;
use uhca_pages::device::LinkLayer;
use uhca_pages::version::VERSION;

use super::{Check, RELEASE};
use crate::daemon::Daemon;
use crate::one_line;

const RESTART: &str = "run `uhca stop`, or for the system's daemon `systemctl restart uhca-eventd`";

/// Also gives the daemon, or `None` if none runs, unless it cannot be asked.
pub(super) fn checks() -> (Vec<Check>, Result<Option<Daemon>, ()>) {
    match ask() {
        Ok(Some((mut daemon, release, port))) => {
            let checks = vec![version(&daemon, &release), udp_port(Some(&mut daemon), port)];
            (checks, Ok(Some(daemon)))
        }
        Ok(None) => {
            let port = uhca_daemon::udp_port(None).map_or_else(
                |error| Check::failure("udp_port", one_line(&error), "mend or unset the variable"),
                |port| udp_port(None, port),
            );
            (vec![Check::ok("version", "none runs; `uhca run` starts one"), port], Ok(None))
        }
        Err(error) => (vec![Check::failure("version", one_line(&error), RESTART)], Err(())),
    }
}

/// The daemon, its release and its UDP port.
fn ask() -> Result<Option<(Daemon, String, u16)>> {
    let Some(mut daemon) = Daemon::running()? else { return Ok(None) };
    match daemon.ask(AdminRequest::DescribeDaemon)? {
        AdminReply::Daemon { release, udp_port } => Ok(Some((daemon, release, udp_port))),
        _ => Err(Error::Unexpected.into()),
    }
}

fn version(daemon: &Daemon, release: &str) -> Check {
    let dir = &daemon.location.dir;
    let finding = format!("release {}, protocol {VERSION}, in {dir:?}", release.escape_debug());
    if release == RELEASE {
        return Check::ok("version", finding);
    }
    Check::warning("version", format!("{finding}; this command is release {RELEASE}"), RESTART)
}

fn udp_port(daemon: Option<&mut Daemon>, port: u16) -> Check {
    match try_port(daemon, port) {
        Ok(place) => Check::ok("udp_port", format!("{port} is available on {place}")),
        Err(error) => Check::warning(
            "udp_port",
            one_line(&error),
            format!(
                "`ss -uapn sport = :{port}` names a program that holds it, and `rdma link` Soft-RoCE; \
                 end that, or set {UDP_PORT_VAR} for all peers. Shared memory works without it"
            ),
        ),
    }
}

/// Says where it has tried. The daemon knows which of the sockets there are its own.
fn try_port(daemon: Option<&mut Daemon>, port: u16) -> Result<&'static str> {
    if let Some(daemon) = daemon {
        let mut devices = daemon.devices()?;
        devices.retain(|device| device.link_layer == LinkLayer::Ethernet);
        if !devices.is_empty() {
            for device in devices {
                daemon.ask(AdminRequest::CheckUdpPort { name: device.name })?;
            }
            return Ok("the interfaces of all devices");
        }
    }
    let bound = UdpSocket::bind((Ipv4Addr::LOCALHOST, port));
    bound.map(|_| "lo").map_err(|error| anyhow!("cannot bind UDP port {port} on lo: {error}"))
}
