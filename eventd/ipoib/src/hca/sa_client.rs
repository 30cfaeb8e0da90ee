//! The line to the subnet administrator. The MAD layer copies each datagram, and repeats requests.

use std::ffi::{c_char, c_int, c_long, c_void};
use std::os::fd::BorrowedFd;

use anyhow::{Result, ensure};
use nix::errno::Errno;
use uhca_wire::cm::{QP1, QP1_QKEY};
use uhca_wire::mad::{MAD_LEN, Mad, class, sa};

use super::device::Device;
use super::{GONE, library, status};
use crate::interface::AddressVector;

const TIMEOUT_MS: c_int = 500;
const RETRIES: c_int = 3;

library!(Umad, "libibumad.so.3", "libibumad3 (Debian) or libibumad (Fedora)", {
    fn umad_init() -> c_int;
    fn umad_open_port(*const c_char, c_int) -> c_int;
    fn umad_get_fd(c_int) -> c_int;
    fn umad_register(c_int, c_int, c_int, u8, *mut c_long) -> c_int;
    fn umad_get_mad(*mut c_void) -> *mut c_void;
    fn umad_set_addr(*mut c_void, c_int, c_int, c_int, c_int) -> c_int;
    fn umad_set_pkey(*mut c_void, c_int) -> c_int;
    fn umad_send(c_int, c_int, *mut c_void, c_int, c_int, c_int) -> c_int;
    fn umad_recv(c_int, *mut c_void, *mut c_int, c_int) -> c_int;
    fn umad_status(*mut c_void) -> c_int;
});

/// Room for libibumad's header of 64 bytes and one datagram.
type Buffer = [u64; (64 + MAD_LEN) / 8];
const EMPTY: Buffer = [0; (64 + MAD_LEN) / 8];

pub struct SaClient {
    umad: Umad,
    port: c_int,
    agent: c_int,
}

impl SaClient {
    pub fn open(device: &Device) -> Result<Self> {
        let umad = Umad::load()?;
        let class = class::ADMINISTRATION.into();
        let version = sa::CLASS_VERSION.into();
        // SAFETY: the name is a C string. With no mask of methods, the agent gets only answers.
        unsafe {
            status((umad.umad_init)(), "umad_init")?;
            let port = (umad.umad_open_port)(device.name.as_ptr(), device.port.into());
            status(port.min(0), "umad_open_port")?;
            let agent = (umad.umad_register)(port, class, version, 0, std::ptr::null_mut());
            status(agent.min(0), "umad_register")?;
            Ok(Self { umad, port, agent })
        }
    }

    pub fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the port stays open.
        unsafe { BorrowedFd::borrow_raw((self.umad.umad_get_fd)(self.port)) }
    }

    pub fn ask(&self, request: &Mad, at: AddressVector, pkey_index: u16) -> Result<()> {
        let mut buffer = EMPTY;
        let umad = &self.umad;
        let buffer = buffer.as_mut_ptr().cast();
        // SAFETY: the buffer has room for the header and the datagram.
        unsafe {
            (umad.umad_get_mad)(buffer).cast::<[u8; MAD_LEN]>().write(request.0);
            (umad.umad_set_addr)(
                buffer,
                at.lid.into(),
                QP1.get() as c_int,
                at.sl.into(),
                QP1_QKEY as c_int,
            );
            (umad.umad_set_pkey)(buffer, pkey_index.into());
            let len = MAD_LEN as c_int;
            let sent = (umad.umad_send)(self.port, self.agent, buffer, len, TIMEOUT_MS, RETRIES);
            ensure!(sent == 0 || Errno::last() != Errno::EIO, GONE);
            status(sent, "umad_send")
        }
    }

    /// The transaction id of the next request that has ended, and its answer unless it timed out.
    pub fn next_answer(&self) -> Result<Option<(u32, Option<Mad>)>> {
        let mut buffer = EMPTY;
        let mut len = MAD_LEN as c_int;
        let umad = &self.umad;
        let buffer = buffer.as_mut_ptr().cast();
        // SAFETY: as above.
        unsafe {
            let agent = (umad.umad_recv)(self.port, buffer, &mut len, 0);
            if agent == -libc::EAGAIN {
                return Ok(None);
            }
            ensure!(agent != -libc::EIO, GONE);
            status(agent.min(0), "umad_recv")?;
            let mad = Mad((umad.umad_get_mad)(buffer).cast::<[u8; MAD_LEN]>().read());
            // The upper half of the id is the MAD layer's.
            Ok(Some((mad.tid() as u32, ((umad.umad_status)(buffer) == 0).then_some(mad))))
        }
    }
}
