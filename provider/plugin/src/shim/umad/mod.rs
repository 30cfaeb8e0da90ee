//! Stands in for `/dev/infiniband/umadN` and `issmN` of a fabric's HCA or a driver's device.
//!
//! Each is a socket to the daemon, so `poll`, `close`, `fork` and death need no help. Only a program
//! that has libibumad keeps more beside it: a shell takes all file descriptors to be its own.

mod file;
mod hooks;
mod ioctl;
mod kept;
mod pending;
mod reading;
mod writing;

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::sys::socket::{MsgFlags, recv};
use uhca_control::fabric::Placement;
use uhca_control::message::{Reply, Request};
use uhca_control::umad::{FileKind, UmadReply, UmadRequest};
use uhca_ipc::client::{Client, Error};
use uhca_ipc::location::{self, DAEMON_DIR_VAR, MAD_DIR};

use self::file::File;
use crate::process::logging;

/// Opens the file of this name in `/dev/infiniband`. None if it is not one of ours.
pub fn open(name: &[u8], flags: c_int) -> Option<Result<RawFd, Errno>> {
    let flags = OFlag::from_bits_retain(flags);
    let (kind, port) = parse(name, flags)?;
    if flags.intersects(OFlag::O_PATH | OFlag::O_DIRECTORY) {
        return None;
    }
    let found = match location::placement() {
        Some(placement) => fabric_port(placement, port),
        None => Ok(driver_port(name)?),
    };
    logging::init();
    Some(found.map_err(report).and_then(|(node, port)| {
        let reply = ask(UmadRequest::Open { node: node.clone(), port, kind }).map_err(report)?;
        let (UmadReply::Opened(id), Some(socket)) = reply else { return Err(Errno::EPROTO) };
        fcntl(&socket, FcntlArg::F_SETFL(OFlag::empty()))?;
        let has_libibumad = hooks::install();
        let file = (kind == FileKind::Umad).then(|| File::enter(&socket, id, port)).transpose()?;
        if file.is_none() && recv(socket.as_raw_fd(), &mut [0], MsgFlags::empty())? == 0 {
            return Err(Errno::ENXIO);
        }
        match has_libibumad.then(|| kept::keep(id, node, port, file.as_ref())) {
            // The closing of an issm file is not seen, but a manager has a umad file too.
            Some(Ok(session)) if file.is_some() => File::hold(socket.as_fd(), session),
            Some(Err(error)) => {
                log::warn!("a umad or issm file will end with this daemon: {error}")
            }
            _ => {}
        }
        fcntl(&socket, FcntlArg::F_SETFL(flags & OFlag::O_NONBLOCK))?;
        // The program has opened it, so the program decides this.
        if !flags.contains(OFlag::O_CLOEXEC) {
            fcntl(&socket, FcntlArg::F_SETFD(FdFlag::empty()))?;
        }
        Ok(socket.into_raw_fd())
    }))
}

/// Gives the node and the number there of a port, where all the program's ports count from 1.
fn fabric_port(placement: Placement, port: u8) -> Result<(String, u8), Error> {
    if let Placement::Nodes(nodes) = &placement
        && let [node] = &nodes[..]
    {
        return Ok((node.clone(), port));
    }
    let dir = location::provider_dir().ok_or(Error::NoDaemon)?;
    let hcas = Client::connect(&dir)?.place(&placement)?.devices;
    let mut ports = hcas.iter().flat_map(|hca| (1..=hca.ports).map(|number| (hca.guid, number)));
    let (guid, number) = ports.nth(usize::from(port - 1)).ok_or_else(|| Error::Refused {
        errno: libc::ENOENT,
        reason: format!("the HCAs have fewer than {port} ports"),
    })?;
    Ok((format!("{guid:#018x}"), number))
}

/// Gives the device and port that a file stands for, if the daemon lists it for a driver's device.
fn driver_port(name: &[u8]) -> Option<(String, u8)> {
    std::env::var_os(DAEMON_DIR_VAR)?;
    let class = location::sysfs_root(&location::provider_dir()?).join(MAD_DIR.1);
    let entry = class.join(str::from_utf8(name).ok()?.trim_start_matches('/'));
    // A link leads to the kernel's entry.
    if entry.is_symlink() {
        return None;
    }
    let read = |file| Some(std::fs::read_to_string(entry.join(file)).ok()?.trim_end().to_owned());
    Some((read("ibdev")?, read("port")?.parse().ok()?))
}

/// The kind of file, and the number of its port among those on the fabric.
fn parse(name: &[u8], flags: OFlag) -> Option<(FileKind, u8)> {
    let (stem, digits) = str::from_utf8(name).ok()?.trim_start_matches('/').split_at_checked(4)?;
    let index = digits.parse::<u8>().ok().filter(|index| index.to_string() == digits)?;
    let kind = match stem {
        "umad" => FileKind::Umad,
        "issm" => FileKind::Issm { waits: !flags.contains(OFlag::O_NONBLOCK) },
        _ => return None,
    };
    Some((kind, index.checked_add(1)?))
}

/// Sends a request to the daemon, on a connection of its own.
fn ask(request: UmadRequest) -> Result<(UmadReply, Option<OwnedFd>), Error> {
    let dir = location::provider_dir().ok_or(Error::NoDaemon)?;
    match Client::connect(&dir)?.call(&Request::Umad(request), &[])? {
        (Reply::Umad(reply), mut fds) => Ok((reply, fds.pop())),
        _ => Err(Error::Unexpected),
    }
}

fn report(error: Error) -> Errno {
    match error {
        // These are answers that the kernel gives too, and that programs expect.
        Error::Refused { errno: errno @ (libc::EINVAL | libc::EAGAIN | libc::ENOENT), reason } => {
            log::warn!("{reason}");
            Errno::from_raw(errno)
        }
        error => crate::client::report(error),
    }
}

fn invalid(reason: &str) -> Errno {
    log::warn!("a call on a umad file is refused: {reason}");
    Errno::EINVAL
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kernels_names_are_taken() {
        let parse = |name: &str| parse(name.as_bytes(), OFlag::empty());
        assert_eq!(parse("/umad0"), Some((FileKind::Umad, 1)));
        assert_eq!(parse("//issm12"), Some((FileKind::Issm { waits: true }, 13)));
        for name in ["", "/umad", "/umad00", "/umad+1", "/umad255", "/umad0/", "/uverbs0"] {
            assert_eq!(parse(name), None, "{name}");
        }
    }
}
