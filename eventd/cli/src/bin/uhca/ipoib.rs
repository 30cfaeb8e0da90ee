//! `uhca ipoib`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use serde_json::{Value, json};
use uhca_control::cm::{FoundPath, InterfaceSpec};
use uhca_control::message::{Notice, Request};
use uhca_ipc::channel::Channel;
use uhca_ipc::client::Error;
use uhca_ipc::location::FABRIC;
use uhca_ipoib::driver::{Driver, Wake};
use uhca_ipoib::interface::{HEADER, PathRecord};
use uhca_pages::device::DeviceInfo;

use crate::args::IpoibArgs;
use crate::daemon::Daemon;
use crate::selection::Selection;
use crate::{output, run};

/// Set for the second run of the command, which has the environment of `uhca run`.
const PREPARED_VAR: &str = "UHCA_IPOIB_PREPARED";
/// The wait between two looks for a restarted daemon.
const PAUSE: Duration = Duration::from_millis(50);

pub fn execute(args: IpoibArgs) -> Result<()> {
    if std::env::var_os(PREPARED_VAR).is_some() {
        return serve(&args);
    }
    let own = std::env::current_exe().context("cannot find this program's file")?;
    let words: Vec<OsString> =
        [own.into()].into_iter().chain(std::env::args_os().skip(1)).collect();
    let selection = Selection { nodes: vec![args.node], ..Selection::default() };
    run::run(&selection, args.capture.as_deref(), &words, &[(PREPARED_VAR, "1")])
}

/// Gives rdma_cm the interface's addresses, for as long as the connection lasts.
fn register(daemon: &mut Daemon, args: &IpoibArgs, ifindex: Option<u32>) -> Result<DeviceInfo> {
    let device = daemon.client.use_node(&args.node)?;
    let sockets = uhca_link::foreign::sockets().context("cannot open an rtnetlink socket")?;
    let interface = InterfaceSpec { device: device.id, port: args.port, pkey: args.pkey, ifindex };
    daemon.client.call(&Request::AddInterface(interface), &sockets.each_ref().map(AsFd::as_fd))?;
    Ok(device)
}

/// Registers the interface with each daemon that takes the fabric over.
fn stay_registered(mut daemon: Daemon, args: &IpoibArgs, ifindex: u32) -> Result<()> {
    loop {
        let hang_up = PollFd::new(daemon.client.as_fd(), PollFlags::empty());
        if poll(&mut [hang_up], PollTimeout::NONE).is_err() {
            continue;
        }
        if !daemon.location.dir.join(FABRIC).exists() {
            return Ok(());
        }
        let Ok(Some(next)) = Daemon::running() else {
            std::thread::sleep(PAUSE);
            continue;
        };
        daemon = next;
        match register(&mut daemon, args, Some(ifindex)) {
            // This one has gone too.
            Err(error) if matches!(error.downcast_ref(), Some(Error::Io(_))) => {}
            result => drop(result?),
        }
    }
}

/// Tells rdma_cm the paths to addresses in a real subnet, as the kernel's ARP and SA clients would.
struct PathFinder {
    daemon: Daemon,
    notices: Channel,
}

impl PathFinder {
    fn attach(mut daemon: Daemon) -> Result<Self> {
        let (notices, theirs) = Channel::pair()?;
        daemon.client.call(&Request::Attach, &[theirs.as_fd()])?;
        Ok(Self { daemon, notices })
    }

    /// Answers the questions that wait, where it can yet. Fails once the daemon has gone.
    fn answer(&mut self, driver: &mut Driver) -> Result<()> {
        loop {
            let address = match self.notices.try_receive() {
                Ok((Notice::FindPath(address), _)) => address,
                Ok(_) => continue,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(error.into()),
            };
            let neighbour = uhca_link::route::find_neighbour(address, driver.ifindex());
            if let Some(PathRecord { gid, lid, mtu, rate }) =
                neighbour.and_then(|it| driver.path_to(it))
            {
                let path = FoundPath { address, gid: gid.0, lid, mtu, rate };
                self.daemon.client.call(&Request::FoundPath(path), &[])?;
            }
        }
    }
}

fn serve(args: &IpoibArgs) -> Result<()> {
    let signals =
        SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGUSR1]);
    signals.thread_block()?;
    let signals = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let mut daemon = Daemon::running()?.context("the daemon has stopped")?;
    // First, since a second driver would leave the groups that the port has joined for the first.
    register(&mut daemon, args, None)?;
    let mut driver = Driver::start(&args.name, args.port, args.pkey)?;
    let ifindex = driver.ifindex();
    let device = register(&mut daemon, args, Some(ifindex))?;
    let wakes = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    wakes.add(&signals, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
    // A driver's device ends with its daemon, and an HCA of the fabric does not.
    let mut finder = None;
    if device.has_driver {
        let notices = &finder.insert(PathFinder::attach(daemon)?).notices;
        wakes.add(notices, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
    } else {
        let own = args.clone();
        std::thread::Builder::new().spawn(move || {
            if let Err(error) = stay_registered(daemon, &own, ifindex) {
                eprintln!("uhca: rdma_cm has lost the addresses of {:?}: {error:#}", own.name);
            }
        })?;
    }
    let address = driver.address().bytes().map(|byte| format!("{byte:02x}")).join(":");
    let pkey = format!("{:#06x}", args.pkey);
    report(args, "created", [("address", json!(address)), ("pkey", json!(pkey))])?;
    loop {
        match driver.run(wakes.0.as_fd())? {
            Wake::Carrier(Some(link)) => {
                let qkey = format!("{:#x}", link.qkey);
                report(args, "up", [("mtu", json!(link.mtu - HEADER)), ("qkey", json!(qkey))])?;
            }
            Wake::Carrier(None) => report(args, "down", [])?,
            Wake::Refused(status) => output::note(format_args!(
                "the subnet manager refuses the broadcast group of P_Key {pkey} (status \
                 {status:#06x}); mark the partition `ipoib` in its partitions.conf, with an MTU and \
                 a rate that the port has"
            )),
            Wake::Caller => {
                finder.take_if(|finder| finder.answer(&mut driver).is_err());
                let Some(signal) = signals.read_signal()? else { continue };
                let counters = driver.counters().named().map(|(name, count)| (name, json!(count)));
                report(args, "dropped", counters)?;
                if signal.ssi_signo != Signal::SIGUSR1 as u32 {
                    return Ok(());
                }
            }
        }
    }
}

fn report(
    args: &IpoibArgs,
    event: &str,
    details: impl IntoIterator<Item = (&'static str, Value)>,
) -> Result<()> {
    let line = if args.json {
        let head = [("interface", json!(args.name)), ("event", json!(event))];
        Value::from_iter(head.into_iter().chain(details)).to_string()
    } else {
        let word = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let details = details.into_iter().map(|(name, value)| format!(" {name} {}", word(value)));
        format!("{} {event}{}", args.name.escape_debug(), details.collect::<String>())
    };
    output::bytes((line + "\n").as_bytes())
}
