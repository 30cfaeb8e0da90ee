//! The umad and issm files that programs have open, each a socket.

mod returning;
mod socket;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant, SystemTime};

use nix::errno::Errno;
use nix::sys::socket::AddressFamily;
use uhca_control::fabric::PortId;
use uhca_control::umad::{FileId, FileKind, Header, MAX_LEN, UmadReply, UmadRequest};
use uhca_ipc::channel::Channel;
use uhca_subnet::fabric::Packet;
use uhca_subnet::umad::{Issm, MadLayer, Message, Refused};
use zerocopy::FromBytes;

use self::socket::{Buffers, Left, Socket};
use super::Subnet;
use crate::client_fd::{ClientFd, exactly};
use crate::connection::ConnectionId;
use crate::refusal::{Refusal, Result};
use crate::server::Daemon;
use crate::watch::Watcher;

/// The bytes that one file may have unread, and under way.
const BUDGET: usize = 2 * MAX_LEN;
/// Batches of one file that are served before the others get a turn.
const TURN: usize = 8;
/// More batches than a socket holds.
const ALL_WRITTEN: usize = 1024;

struct File {
    port: PortId,
    socket: Socket,
}

pub struct Umad {
    pub layer: MadLayer,
    issm: Issm,
    files: BTreeMap<FileId, File>,
    buffers: Buffers,
    last: FileId,
    /// The ports that had a manager under the last daemon, until it returns.
    awaited: BTreeSet<PortId>,
    pub awaited_until: Option<Instant>,
}

impl Umad {
    pub fn new() -> Self {
        // From the clock, so that a file of an earlier fabric or daemon is not taken for a new one.
        let last = FileId(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64);
        let (issm, files, awaited, awaited_until) = Default::default();
        Self {
            layer: MadLayer::new(BUDGET),
            issm,
            files,
            buffers: Buffers::new(),
            last,
            awaited,
            awaited_until,
        }
    }

    pub fn end_files(&self) {
        self.files.values().for_each(|file| file.socket.end());
    }

    /// Passes on what the layer has for programs. Call it once the fabric's outputs are drained.
    pub fn flush(&mut self, watcher: &Watcher) {
        while let Some(id) = self.layer.next_readable() {
            self.flush_file(id, watcher);
        }
    }

    pub fn flush_file(&mut self, id: FileId, watcher: &Watcher) {
        let Some(File { socket, .. }) = self.files.get_mut(&id) else { return };
        if let Err(error) = socket.flush(&mut self.buffers, watcher, || self.layer.read(id)) {
            // Its program would wait for ever, but gets an error this way.
            tracing::warn!("cannot pass on management datagrams, and ends their file: {error}");
            socket.end();
            self.layer.close(id);
            self.files.remove(&id);
        }
    }
}

impl Subnet {
    fn take_batch(&mut self, id: FileId) -> Option<Left> {
        let (Umad { layer, files, buffers, .. }, now) = (&mut self.umad, Instant::now());
        Some(files.get_mut(&id)?.socket.receive(buffers, |message| {
            if let Err(refused) = layer.write(&mut self.fabric, id, message, now) {
                tracing::debug!("a management datagram is dropped: {refused}");
            }
        }))
    }

    fn close_file(&mut self, id: FileId) {
        let Umad { layer, issm, files, .. } = &mut self.umad;
        let Some(File { port, socket }) = files.remove(&id) else { return };
        socket.end();
        let was_manager = issm.holder(port) == Some(id);
        layer.close(id);
        let heir = issm.close(&mut self.fabric, port, id, Instant::now());
        heir.into_iter().for_each(|heir| files[&heir].socket.grant());
        if was_manager {
            self.record_manager(port);
        }
    }
}

impl Daemon {
    pub(crate) fn call_umad(
        &mut self,
        id: ConnectionId,
        request: UmadRequest,
        fds: Vec<ClientFd>,
    ) -> Result<(UmadReply, Option<OwnedFd>)> {
        // The kernel's files are root's too: through them one can shut any port of the subnet.
        self.require_admin(id, "send management datagrams")?;
        let reply = match request {
            UmadRequest::Open { node, port, kind } => {
                let (file, socket) = self.open_umad(&node, port, kind)?;
                return Ok((UmadReply::Opened(file), Some(socket)));
            }
            UmadRequest::Register { file, registration } => {
                UmadReply::Agent(self.layer_behind(file)?.register(file, registration)?)
            }
            UmadRequest::Unregister { file, agent } => {
                self.layer_behind(file)?.unregister(file, agent)?;
                UmadReply::Done
            }
            UmadRequest::AskInFlight { file, transaction } => {
                UmadReply::InFlight(self.layer_behind(file)?.is_in_flight(file, transaction))
            }
            UmadRequest::Keep { file } => {
                let file = self.subnet()?.umad.files.get(&file).ok_or(Refused::NotOpen)?;
                let end = file.socket.share().map_err(Refusal::failed("share a socket"))?;
                return Ok((UmadReply::Done, Some(end)));
            }
            UmadRequest::Reopen { file, former } => {
                let [end] = exactly(fds)?;
                self.reopen_umad(file, former, end.trusted_socket(AddressFamily::Unix)?)?;
                UmadReply::Done
            }
            UmadRequest::TimeOut { file, record, millis } => {
                let (header, start) = Header::read_from_prefix(&record).expect("a whole record");
                let end = Instant::now() + Duration::from_millis(millis.into());
                let message = Message { header, bytes: start.to_vec() };
                self.subnet()?.umad.layer.time_out(file, message, end)?;
                UmadReply::Done
            }
        };
        Ok((reply, None))
    }

    fn open_umad(&mut self, node: &str, number: u8, kind: FileKind) -> Result<(FileId, OwnedFd)> {
        let port = self.subnet()?.find_hca_port(node, number)?;
        self.catch_up_with(port);
        let watcher = self.watcher.clone();
        let subnet = self.subnet()?;
        if kind != FileKind::Umad {
            subnet.forget_manager(port);
        }
        let Subnet { umad, fabric, .. } = subnet;
        if kind == (FileKind::Issm { waits: false }) && umad.issm.holder(port).is_some() {
            let reason = format!("a subnet manager runs on port {number} of {node:?} already");
            return Err(Refusal::new(Errno::EAGAIN, reason));
        }
        umad.last.0 += 1;
        let id = umad.last;
        let (ours, theirs) = Channel::pair().map_err(Refusal::failed("make a socket"))?;
        let socket = Socket::new(id, ours.into(), &watcher).map_err(Refusal::failed("watch it"))?;
        match kind {
            FileKind::Umad => umad.layer.open(id, port),
            FileKind::Issm { .. } => umad.issm.open(fabric, port, id, Instant::now()),
        }
        if umad.issm.holder(port) == Some(id) {
            socket.grant();
            subnet.record_manager(port);
        }
        subnet.umad.files.insert(id, File { port, socket });
        self.run_fabric();
        Ok((id, theirs.into()))
    }

    fn layer_behind(&mut self, file: FileId) -> Result<&mut MadLayer> {
        let port = self.fabric.as_ref().and_then(|it| Some(it.umad.files.get(&file)?.port));
        self.catch_up_with(port.ok_or(Refused::NotOpen)?);
        Ok(&mut self.subnet()?.umad.layer)
    }

    /// Takes in what was written to the port's files, and which were closed, before now.
    fn catch_up_with(&mut self, port: PortId) {
        let files = self.fabric.iter().flat_map(|subnet| &subnet.umad.files);
        let ids: Vec<_> = files.filter(|(_, file)| file.port == port).map(|(id, _)| *id).collect();
        ids.into_iter().for_each(|id| self.take_batches(id, ALL_WRITTEN));
    }

    pub(super) fn deliver_mad(&mut self, port: PortId, packet: &Packet) {
        if let Some(Subnet { umad, fabric, .. }) = &mut self.fabric {
            umad.layer.deliver(fabric, port, packet, Instant::now());
        }
    }

    pub(crate) fn serve_mads(&mut self, id: FileId) {
        self.take_batches(id, TURN);
    }

    pub(crate) fn flush_mads(&mut self, id: FileId) {
        self.fabric.iter_mut().for_each(|subnet| subnet.umad.flush_file(id, &self.watcher));
    }

    fn take_batches(&mut self, id: FileId, most: usize) {
        self.account_flows();
        for _ in 0..most {
            let Some(left) = self.fabric.as_mut().and_then(|it| it.take_batch(id)) else { return };
            self.run_fabric();
            if left == Left::Closed {
                self.fabric.iter_mut().for_each(|subnet| subnet.close_file(id));
                self.run_fabric();
            }
            if left != Left::PerhapsMore {
                return;
            }
        }
        let file = self.fabric.as_ref().and_then(|subnet| subnet.umad.files.get(&id));
        if let Some(Err(error)) = file.map(|file| file.socket.rearm()) {
            tracing::warn!("cannot wait for management datagrams: {error}");
        }
    }
}

impl From<Refused> for Refusal {
    fn from(refused: Refused) -> Self {
        let errno = match refused {
            Refused::TooManyAgents => Errno::ENOMEM,
            Refused::NotOpen => Errno::EPIPE,
            Refused::Invalid(_) | Refused::MethodInUse | Refused::NoAgent => Errno::EINVAL,
        };
        Self::new(errno, refused.to_string())
    }
}
