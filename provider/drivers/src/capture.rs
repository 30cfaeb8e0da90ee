//! A queue that wraps another and records its packets in a pcap file.

#![forbid(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::{Duration, SystemTime};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use uhca_sys::cancel::uncancellable;
use uhca_wire::pcap::{Direction, Format};
use uhca_wire::{Header, Qpn};

use uhca_hal::direct::Direct;
use uhca_hal::receipt::Inquiry;
use uhca_hal::{Arrival, LocalPeers, Memory, Queue, Route, RouteLimits, TxCounts, TxError, memory};

pub struct Capture<Q> {
    inner: Q,
    recorder: Option<Box<Recorder>>,
}

impl<Q: Queue> Capture<Q> {
    /// Appends to `file`, which begins with a [`Format::file_header`]. Trouble with the file is
    /// logged, and ends nothing but the capture.
    pub fn new(inner: Q, file: Option<&std::path::Path>) -> Self {
        let recorder = file.and_then(|file| {
            let opened = Recorder::open(file).map(Box::new);
            opened.inspect_err(|error| log::error!("cannot capture to {file:?}: {error}")).ok()
        });
        Self { inner, recorder }
    }

    pub fn inner_mut(&mut self) -> &mut Q {
        &mut self.inner
    }

    #[cold]
    fn transmit_and_record(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        // The time is taken first, so that no packet seems to arrive before it was sent.
        let time = now();
        self.inner.transmit(route, header, payload)?;
        let path = &route.path;
        let segment = route.mtu.bytes();
        let burst = Arrival {
            port: None,
            path,
            header,
            payload,
            segment,
            source: Some(route.source),
            receipts: None,
        };
        record(&mut self.recorder, time, Direction::Sent, &burst);
        Ok(())
    }

    #[cold]
    fn receive_and_record(&mut self, deliver: &mut dyn FnMut(&Arrival)) -> bool {
        self.inner.receive(&mut |arrival| {
            if !arrival.is_corrupt() {
                record(&mut self.recorder, now(), Direction::Received, arrival);
            }
            deliver(arrival);
        })
    }
}

impl<Q: Queue> Queue for Capture<Q> {
    #[inline(always)]
    fn route_limits(&mut self, route: &mut Route) -> RouteLimits {
        self.inner.route_limits(route)
    }

    #[inline]
    fn transmit(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        match self.recorder {
            None => self.inner.transmit(route, header, payload),
            Some(_) => self.transmit_and_record(route, header, payload),
        }
    }

    #[inline(always)]
    fn transmit_at_once(&mut self, route: &mut Route, header: &Header, payload: Memory) -> bool {
        self.recorder.is_none() && self.inner.transmit_at_once(route, header, payload)
    }

    /// A capture shows only sound packets, as one on an adapter does.
    fn transmit_corrupt(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        self.inner.transmit_corrupt(route, header, payload)
    }

    fn is_resolved(&mut self, route: &mut Route, header: &Header) -> bool {
        self.inner.is_resolved(route, header)
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.inner.flush();
    }

    #[inline(always)]
    fn receive(&mut self, deliver: &mut impl FnMut(&Arrival)) -> bool {
        match self.recorder {
            None => self.inner.receive(deliver),
            Some(_) => self.receive_and_record(deliver),
        }
    }

    fn arm(&mut self, wake: bool) {
        self.inner.arm(wake);
    }

    fn woken(&mut self, token: u32) {
        self.inner.woken(token);
    }

    /// There is no direct access during a capture, so that everything shows as packets.
    #[inline(always)]
    fn direct(&mut self, route: &mut Route, peer: Qpn) -> Option<&mut dyn Direct> {
        if self.recorder.is_some() { None } else { self.inner.direct(route, peer) }
    }

    fn inquire(&mut self, route: &mut Route, peer: Qpn) -> Inquiry {
        self.inner.inquire(route, peer)
    }

    #[inline(always)]
    fn local_peers(&mut self) -> Option<&mut dyn LocalPeers> {
        self.inner.local_peers()
    }

    #[inline(always)]
    fn tx_counts(&mut self) -> TxCounts {
        self.inner.tx_counts()
    }

    fn mark_backlog(&mut self) {
        self.inner.mark_backlog();
    }

    fn has_backlog(&self) -> bool {
        self.inner.has_backlog()
    }

    #[inline(always)]
    fn deadline(&self) -> Option<Duration> {
        self.inner.deadline()
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn record(slot: &mut Option<Box<Recorder>>, time: Duration, direction: Direction, burst: &Arrival) {
    uncancellable(|| {
        if let Some(Err(error)) = slot.as_mut().map(|it| it.append(time, direction, burst)) {
            log::error!("the capture ends here: {error}");
            *slot = None;
        }
    });
}

struct Recorder {
    file: File,
    format: Format,
    records: Vec<u8>,
    /// Whether RLIMIT_FSIZE is set.
    is_limited: bool,
}

impl Recorder {
    fn open(path: &std::path::Path) -> io::Result<Self> {
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = File::options().read(true).append(true).custom_flags(flags).open(path)?;
        // A pipe could block the traffic, mix the writers' records, or raise SIGPIPE.
        let is_file = file.metadata()?.is_file();
        let begins_as = |format: &Format| {
            let expected = format.file_header();
            let mut found = vec![0; expected.len()];
            is_file && file.read_exact_at(&mut found, 0).is_ok() && found == expected
        };
        let Some(format) = [Format::Cooked, Format::Erf].into_iter().find(begins_as) else {
            return Err(io::Error::other("it is not a file that `uhca run --capture` has made"));
        };
        let is_limited = getrlimit(Resource::RLIMIT_FSIZE)?.0 != RLIM_INFINITY;
        Ok(Self { file, format, records: Vec::new(), is_limited })
    }

    /// One write for the whole burst, which O_APPEND keeps apart from those of other writers.
    fn append(&mut self, time: Duration, direction: Direction, burst: &Arrival) -> io::Result<()> {
        if !self.format.holds(burst.path) {
            return Err(io::Error::other("for InfiniBand packets, give `--capture` with `--node`"));
        }
        // Only a program that unmaps a buffer in flight gets here with one that cannot be read.
        let Ok(payload) = memory::to_vec(burst.payload) else { return Ok(()) };
        let mut parts = payload.chunks(burst.segment.max(1));
        let count = parts.len().max(1) as u32;
        self.records.clear();
        for index in 0..count {
            let header = burst.header.part(index, index + 1 == count);
            let part = parts.next().unwrap_or_default();
            self.format.record(&mut self.records, time, direction, burst.path, &header, part);
        }
        let write = || (&self.file).write(&self.records);
        let written = if self.is_limited { without_sigxfsz(write) } else { write() }?;
        if written < self.records.len() {
            return Err(io::Error::other("the file has no more room"));
        }
        Ok(())
    }
}

/// A write past RLIMIT_FSIZE raises a signal that would end the program.
fn without_sigxfsz(write: impl FnOnce() -> io::Result<usize>) -> io::Result<usize> {
    let signal = SigSet::from(Signal::SIGXFSZ);
    let mask = signal.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let result = write();
    if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::FileTooLarge) {
        // If the signal cannot be taken, it had better stay blocked.
        SignalFd::with_flags(&signal, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?
            .read_signal()?;
    }
    mask.thread_set_mask()?;
    result
}
