//! perftest across a veth, beside TCP, and with loss beside itself.

use uhca_tests::{Host, Setting};

use crate::comparison::{Comparisons, Peer, Unit, row_name};
use crate::probe::{KIB, Probe, keep_devices};
use crate::report::Report;

const PROGRAMS: &[&str] = &["ib_send_lat", "qperf", "nft", "taskset"];
const SMALL: usize = 8;
const LARGE: usize = 64 * KIB;
const BANDWIDTH: Unit = Unit::GibPerSecond(LARGE);

/// Who drops 1% of the traffic, in each direction.
#[derive(Clone, Copy)]
enum Loss {
    /// The sender drops single packets.
    Injected,
    /// The receiver's kernel drops datagrams, and so a batch of packets as a whole.
    Nftables,
}

impl Loss {
    fn start(self, host: &Host, device: &str) {
        const RULES: &str = "add table inet loss; \
            add chain inet loss in { type filter hook input priority 0; }; \
            add rule inet loss in udp dport 4791 numgen random mod 100 0 counter drop";
        match self {
            Self::Injected => {
                host.uhca(["inject", "packets", &format!("{device}/1"), "--loss", "1%"])
            }
            Self::Nftables => host.admin(["nft", RULES]),
        }
        .succeed();
    }

    fn has_dropped(self, host: &Host) -> bool {
        match self {
            Self::Injected => host.counter("injected_losses") > 0,
            Self::Nftables => {
                !host.admin(["nft", "list ruleset"]).succeed().stdout.contains("packets 0 ")
            }
        }
    }
}

pub fn run(report: &mut Report) {
    let (jumbo, plain) = (Setting::veth_9000(PROGRAMS), Setting::veth_1500(PROGRAMS));
    let _devices = [&jumbo, &plain].map(keep_devices);
    let tcp_lat = || Peer::new("qperf tcp_lat", Probe::qperf(&jumbo, "tcp_lat", SMALL));
    let tcp_bw = |setting| Peer::new("qperf tcp_bw", Probe::qperf(setting, "tcp_bw", LARGE));
    let mut table = Comparisons::new(report, "Across a veth");

    let send_lat = row(&jumbo, "mtu9000", "ib_send_lat", SMALL);
    table.compare(Unit::Microseconds, send_lat, [tcp_lat().must(1.0).aim(0.6)]);
    let write_bw = row(&jumbo, "mtu9000", "ib_write_bw", LARGE);
    table.compare(BANDWIDTH, write_bw, [tcp_bw(&jumbo).must(0.8).aim(1.5)]);

    for (variant, loss) in [("loss-inject", Loss::Injected), ("loss-nft", Loss::Nftables)] {
        let lossy = Setting::veth_9000(PROGRAMS);
        let _devices = keep_devices(&lossy);
        lossy.hosts().for_each(|host| loss.start(host, lossy.device));
        let lossless = Probe::perftest(&jumbo, &[], "ib_write_bw", LARGE);
        let peer = Peer::new("itself, no loss", lossless).must(0.3).aim(0.7);
        if table.compare(BANDWIDTH, row(&lossy, variant, "ib_write_bw", LARGE), [peer]) {
            assert!(lossy.hosts().any(|host| loss.has_dropped(host)), "{variant} dropped nothing");
        }
    }

    table.compare(
        BANDWIDTH,
        row(&plain, "mtu1500", "ib_write_bw", LARGE),
        [tcp_bw(&plain).must(0.8).aim(1.5)],
    );
    let [write_lat] = row(&jumbo, "mtu9000", "ib_write_lat", SMALL);
    let sleeper = Probe::perftest(&jumbo, &[], "ib_send_lat -e", SMALL);
    let rows = [write_lat, (row_name("events", "ib_send_lat", SMALL), sleeper)];
    table.compare(Unit::Microseconds, rows, [tcp_lat()]);
}

fn row<'a>(
    setting: &'a Setting,
    variant: &str,
    test: &str,
    size: usize,
) -> [(String, Probe<'a>); 1] {
    [(row_name(variant, test, size), Probe::perftest(setting, &[], test, size))]
}
