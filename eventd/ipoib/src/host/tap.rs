//! A tap device, which lasts as long as its file.

use std::ffi::{c_char, c_int, c_short};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result, anyhow, ensure};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use crate::address::Mac;

pub struct Tap {
    pub file: File,
    pub ifindex: u32,
}

impl Tap {
    /// Makes the interface, and sets it up with no carrier.
    pub fn create(name: &str, mac: Mac) -> Result<Self> {
        let is_odd = |it: char| it.is_whitespace() || "%/:\0".contains(it);
        ensure!(
            (1..libc::IFNAMSIZ).contains(&name.len())
                && !name.contains(is_odd)
                && !matches!(name, "." | ".."),
            "{name:?} cannot name an interface; use a word of 1 to 15 bytes, with no %, / or :"
        );
        let mut options = File::options();
        let file =
            (options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun"))
                .context("cannot open /dev/net/tun; a container needs `--device /dev/net/tun`")?;
        let mut request = Request::named(name.as_bytes());
        request.0.ifr_ifru.ifru_flags =
            (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_TUN_EXCL) as c_short;
        request.make(file.as_fd(), libc::TUNSETIFF).map_err(|errno| match errno {
            Errno::EBUSY => anyhow!("there is an interface {name:?} already; choose another name"),
            Errno::EPERM => anyhow!(
                "no right to make an interface in this network namespace; `unshare -Urn` gives one \
                 of your own, from which UHCA_RUNTIME_DIR leads to the daemon"
            ),
            _ => anyhow!("cannot make the interface {name:?}: {errno}"),
        })?;
        let tap = Self { file, ifindex: nix::net::if_::if_nametoindex(name)? };
        tap.set_carrier(false)?;
        let mut address = libc::sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: [0; 14] };
        address.sa_data.iter_mut().zip(mac.0).for_each(|(slot, byte)| *slot = byte as c_char);
        tap.configure(libc::SIOCSIFHWADDR as _, |it| it.ifr_ifru.ifru_hwaddr = address)?;
        let flags = (libc::IFF_UP | libc::IFF_BROADCAST | libc::IFF_MULTICAST) as c_short;
        tap.configure(libc::SIOCSIFFLAGS as _, |it| it.ifr_ifru.ifru_flags = flags)?;
        Ok(tap)
    }

    pub fn set_carrier(&self, on: bool) -> Result<()> {
        // SAFETY: the request reads an int.
        let result =
            unsafe { libc::ioctl(self.file.as_raw_fd(), libc::TUNSETCARRIER, &c_int::from(on)) };
        Errno::result(result).map(drop).context("cannot set the interface's carrier")
    }

    pub fn set_mtu(&self, mtu: usize) -> Result<()> {
        self.configure(libc::SIOCSIFMTU as _, |it| it.ifr_ifru.ifru_mtu = mtu as c_int)
    }

    /// By the name that the interface has now.
    fn configure(&self, command: libc::Ioctl, fill: impl FnOnce(&mut libc::ifreq)) -> Result<()> {
        let configure = || {
            let mut request = Request::named(&[]);
            request.make(self.file.as_fd(), libc::TUNGETIFF)?;
            fill(&mut request.0);
            let any =
                socket(AddressFamily::Unix, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
            request.make(any.as_fd(), command)
        };
        configure().context("cannot configure the interface")
    }
}

struct Request(libc::ifreq);

impl Request {
    fn named(name: &[u8]) -> Self {
        // SAFETY: it holds only integers and pointers.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_name.iter_mut().zip(name).for_each(|(slot, &byte)| *slot = byte as c_char);
        Self(request)
    }

    fn make(&mut self, fd: BorrowedFd, command: libc::Ioctl) -> nix::Result<()> {
        // SAFETY: every command in this file reads or writes an `ifreq`, and nothing behind it.
        Errno::result(unsafe { libc::ioctl(fd.as_raw_fd(), command, &raw mut self.0) }).map(drop)
    }
}
