//! An InfiniBand fabric, and stock opensm to manage it.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::signal::Signal;

use crate::build::repository;
use crate::command::Cmd;
use crate::host::Host;
use crate::process::{Output, Process};
use crate::require::require;
use crate::sandbox::Sandbox;
use crate::wait::wait_until;

/// A sandbox whose daemon has a fabric loaded. A node is named by the first word of its description.
pub struct Fabric {
    pub sandbox: Sandbox,
}

/// One end of a cable with a link, as iblinkinfo shows it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkEnd {
    pub node: String,
    pub port: u8,
    pub lid: u16,
    /// `Initialize`, `Armed` or `Active`.
    pub state: String,
    pub peer: String,
}

impl Fabric {
    /// The HCA that every topology has, from which the fabric is managed and looked at.
    pub const FIRST: &str = "node0001";

    /// Loads tests/data/topologies/NAME.topo in a new sandbox.
    #[track_caller]
    pub fn new(name: &str, programs: &[&str]) -> Self {
        Self::load(Sandbox::new(programs), &Self::topology(name))
    }

    /// The text of tests/data/topologies/NAME.topo.
    pub fn topology(name: &str) -> String {
        let path = repository().join(format!("tests/data/topologies/{name}.topo"));
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }

    /// Loads the text of a topology file, which stays as `fabric.topo` in the host's directory.
    #[track_caller]
    pub fn load(sandbox: Sandbox, topology: &str) -> Self {
        require(&["opensm", "iblinkinfo"]);
        sandbox.uhca(["fabric", "load"]).arg(sandbox.write("fabric.topo", topology)).succeed();
        Self { sandbox }
    }

    /// `uhca run --node NODE -- LINE`, where blanks part the words of the line.
    pub fn on(&self, node: &str, line: &str) -> Cmd {
        self.sandbox.run_with(["--node", node], line.split_whitespace())
    }

    /// Runs a line on [`Self::FIRST`], and the status must be 0.
    #[track_caller]
    pub fn query(&self, line: &str) -> Output {
        self.on(Self::FIRST, line).succeed()
    }

    /// `uhca fabric cable NODE/PORT STATE`.
    #[track_caller]
    pub fn cable(&self, port: &str, state: &str) {
        self.sandbox.uhca(["fabric", "cable", port, state]).succeed();
    }

    /// Starts opensm with these lines of opensm.conf, and waits for nothing.
    #[track_caller]
    pub fn start_manager(&self, node: &str, options: &str) -> Manager {
        Manager::start(&self.sandbox, self.on(node, "opensm"), options)
    }

    /// Starts opensm on [`Self::FIRST`], and waits until every link is Active.
    #[track_caller]
    pub fn manage(&self, options: &str) -> Manager {
        let mut manager = self.start_manager(Self::FIRST, options);
        manager.wait_for_sweep();
        self.wait_active();
        manager
    }

    /// Waits until every link is Active, and returns their ends.
    #[track_caller]
    pub fn wait_active(&self) -> Vec<LinkEnd> {
        let mut ends = Vec::new();
        wait_until("every link to be Active", || {
            ends = self.link_ends();
            !ends.is_empty() && ends.iter().all(|end| end.state == "Active")
        });
        ends
    }

    /// Both ends of every link that [`Self::FIRST`] can reach, sorted.
    #[track_caller]
    pub fn link_ends(&self) -> Vec<LinkEnd> {
        let output = self.query("iblinkinfo --line");
        let linked = output.stdout.lines().filter(|line| line.contains("LinkUp)"));
        let parse = |line| LinkEnd::parse(line).unwrap_or_else(|| panic!("{line:?} in {output}"));
        let mut ends: Vec<_> = linked.map(parse).collect();
        ends.sort();
        ends
    }

    /// The LIDs of HCAs and switches.
    #[track_caller]
    pub fn lids<const N: usize>(&self, nodes: [&str; N]) -> [u16; N] {
        let ends = self.link_ends();
        nodes.map(|node| match ends.iter().find(|end| end.node == node) {
            Some(end) => end.lid,
            None => panic!("no {node} among {ends:?}"),
        })
    }
}

impl LinkEnd {
    /// `GUID "NODE" LID PORT[ ] ==( 4X 25 Gbps STATE/ LinkUp)==> GUID LID PORT[ ] "PEER" ( )`
    fn parse(line: &str) -> Option<Self> {
        let [_, node, middle, peer, _] = line.split('"').collect::<Vec<_>>()[..] else {
            return None;
        };
        let name = |description: &str| description.split_whitespace().next().map(str::to_owned);
        let (lid, port) = middle.split_once('[')?.0.trim().split_once(' ')?;
        Some(Self {
            node: name(node)?,
            port: port.trim().parse().ok()?,
            lid: lid.parse().ok()?,
            state: middle.split_once('/')?.0.split_whitespace().last()?.to_owned(),
            peer: name(peer)?,
        })
    }
}

/// Stock opensm, with a directory of its own for its cache and dumps. Its log is its output.
/// It never sweeps by the clock, so whatever it learns later it learns from a trap or SIGHUP.
pub struct Manager {
    pub process: Process,
}

impl Manager {
    /// `opensm` is the command less its arguments, and `options` are lines of opensm.conf.
    #[track_caller]
    pub fn start(host: &Host, opensm: Cmd, options: &str) -> Self {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let name = format!("opensm{}", STARTED.fetch_add(1, Ordering::Relaxed));
        let dir = host.files.user_dir(&name);
        // A test may write partitions.conf in the working directory.
        let config = format!(
            "log_file stdout\nforce_log_flush TRUE\nsweep_interval 0\nfsync_high_avail_files FALSE\n\
             partition_config_file partitions.conf\n{options}\n"
        );
        let opensm = opensm.arg("--config").arg(host.write(&format!("{name}.conf"), config));
        Self { process: opensm.env("OSM_CACHE_DIR", &dir).env("OSM_TMP_DIR", &dir).spawn() }
    }

    /// Waits for the end of the next full sweep that has not been waited for.
    #[track_caller]
    pub fn wait_for_sweep(&mut self) {
        self.process.wait_for("SUBNET UP");
    }

    /// Has it read its files again and set up the whole fabric.
    #[track_caller]
    pub fn sweep(&mut self) {
        self.process.signal(Signal::SIGHUP);
        self.wait_for_sweep();
    }

    /// Kills it, since it takes seconds to end by itself, and returns its log.
    #[track_caller]
    pub fn kill(mut self) -> Output {
        self.process.signal(Signal::SIGKILL);
        self.process.finish()
    }

    /// As [`Self::kill`], and the log must have no error.
    #[track_caller]
    pub fn kill_without_errors(self) -> Output {
        let log = self.kill();
        // The level of errors is 1.
        let is_error = |line: &str| line.contains("] 0x01 -> ") || line.contains("ERR ");
        assert!(!log.stdout.lines().any(is_error) && log.stderr.is_empty(), "errors in {log}");
        log
    }
}
