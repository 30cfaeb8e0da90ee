//! How soon a link change reaches a program, and what watching for one costs.

use std::time::{Duration, Instant};

use uhca_tests::{Sandbox, Signal};

use crate::link_timer::{Delay, Flap, Link, LinkTimer, Listener, PEER, Pace, WATCHED};
use crate::report::{Report, Target};
use crate::samples::Samples;
use crate::usage::{Usage, resident_mib};

const MANY: usize = 1000;
/// The flaps that one listener times before the other has its turn.
const BLOCK: usize = 12;

const MAX_RATIO: f64 = 1.5;
const MAX_TAP_MS: f64 = 20.0;
const MAX_CPU_PERCENT: f64 = 1.0;
const MAX_RESIDENT_MIB: f64 = 10.0;

pub fn run(report: &mut Report) {
    let alone = (pace(1, 1), Duration::from_secs(5));
    // The pause must outlast the daemon's writes to the contexts that nobody waits for.
    let crowd = (pace(15, 1), Duration::from_secs(8));
    for (title, listener, (pace, period)) in [
        ("one context", Listener::Oldest(1), alone),
        ("1,000 contexts, only the oldest is read", Listener::Oldest(MANY), crowd),
        ("1,000 contexts, only the newest is read", Listener::Newest(MANY), crowd),
        ("1,000 contexts, all read through epoll", Listener::Epoll(MANY), crowd),
    ] {
        veth(report, title, listener, pace, period);
    }

    let sandbox = Sandbox::isolated(&[]);
    let mut timer = LinkTimer::start(&sandbox, Link::Tap, Listener::Oldest(1));
    tap(report, &sandbox, &mut timer);
    idle(report, &sandbox, &mut timer);
}

fn pace(gap_ms: u64, jitter_ms: u64) -> Pace {
    Pace { gap: Duration::from_millis(gap_ms), jitter: Duration::from_millis(jitter_ms) }
}

fn veth(report: &mut Report, title: &str, listener: Listener, pace: Pace, period: Duration) {
    let sandbox = Sandbox::isolated(&[]);
    // In a network of its own, neither listener is woken by the changes meant for the other.
    let bare_host = sandbox.add_host();
    let mut uhca_timer = LinkTimer::start(&sandbox, Link::Veth, listener);
    let mut bare_timer = LinkTimer::start(&bare_host, Link::Veth, Listener::Netlink);

    let mut causes = [("admin", WATCHED), ("carrier", PEER)]
        .map(|(cause, netdev)| (cause, netdev, Vec::new(), Vec::new()));
    let start = Instant::now();
    while start.elapsed() < period {
        for (_, netdev, uhca, bare) in &mut causes {
            // The first flap of a block finds the caches cold.
            let block = |timer: &mut LinkTimer| timer.flap(netdev, 1 + BLOCK, pace).split_off(1);
            uhca.extend(block(&mut uhca_timer));
            // The daemon's polling takes a lock that all networks share.
            sandbox.signal_daemon(Signal::SIGSTOP);
            bare.extend(block(&mut bare_timer));
            sandbox.signal_daemon(Signal::SIGCONT);
        }
    }

    report.table(
        &format!("Change of a veth to the event, in microseconds: {title}"),
        &["samples", "median", "p99", "bare median", "bare p99", "ratio"],
    );
    for (cause, _, uhca, bare) in &causes {
        let mut rows = |direction: &str, pick: fn(&Flap) -> Delay| {
            let label = format!("{cause} {direction}");
            let first = |flaps: &[Flap]| Samples::new(flaps.iter().map(|flap| pick(flap).first));
            let bare = first(bare);
            if let Listener::Epoll(_) = listener {
                let last = Samples::new(uhca.iter().map(|flap| pick(flap).last));
                compare(report, &format!("{label}, to the first"), &first(uhca), &bare);
                compare(report, &format!("{label}, to the last"), &last, &bare);
            } else {
                compare(report, &label, &first(uhca), &bare);
            }
        };
        rows("down", |flap| flap.down);
        rows("up", |flap| flap.up);
    }
}

fn compare(report: &mut Report, label: &str, uhca: &Samples, bare: &Samples) {
    let ratio = uhca.median() / bare.median();
    let times = [uhca.median(), uhca.percentile(99), bare.median(), bare.percentile(99)];
    let mut cells = vec![uhca.count().to_string()];
    cells.extend(times.map(|time| format!("{time:.0}")));
    cells.push(format!("{ratio:.2}"));
    report.row(label, &cells, Target::at_most(ratio, MAX_RATIO, ""));
}

fn tap(report: &mut Report, sandbox: &Sandbox, timer: &mut LinkTimer) {
    let losses = |flaps: Vec<Flap>| Samples::new(flaps.iter().map(|flap| flap.down.first / 1e3));
    let cells = |ms: &Samples| {
        [ms.count().to_string(), format!("{:.1}", ms.median()), format!("{:.1}", ms.max())]
    };
    report.table("Carrier loss on a tap, in milliseconds", &["samples", "median", "maximum"]);

    // The jitter spans the longest polling interval that could meet the target.
    let start = Instant::now();
    let mut flaps = Vec::new();
    while start.elapsed() < Duration::from_secs(3) {
        flaps.extend(timer.flap(WATCHED, 4, pace(1, MAX_TAP_MS as u64)));
    }
    let uhca = losses(flaps);
    let target = Target::at_most(uhca.max(), MAX_TAP_MS, " ms");
    report.row("ibv_get_async_event", &cells(&uhca), target);

    // Here it spans the second for which the kernel holds a change back.
    let bare_host = sandbox.add_host();
    let mut bare_timer = LinkTimer::start(&bare_host, Link::Tap, Listener::Netlink);
    let bare = losses(bare_timer.flap(WATCHED, 5, pace(1, 1000)));
    report.row("bare listener, tap not watched", &cells(&bare), None);
}

fn idle(report: &mut Report, sandbox: &Sandbox, timer: &mut LinkTimer) {
    let period = Duration::from_secs(2);
    let daemon = sandbox.daemon_pid().expect("a running daemon");
    // What came before may leave work behind, such as a connection to close or a last timer.
    let settled_usage = || {
        std::thread::sleep(Duration::from_secs(1));
        Usage::over(daemon, period)
    };
    report.table(&format!("The idle daemon with a device on a tap, over {period:?}"), &["value"]);

    let cpu = settled_usage().cpu_percent;
    let target = Target::under(cpu, MAX_CPU_PERCENT, "%");
    report.row("share of a core, one context (%)", &[format!("{cpu:.2}")], target);
    let mib = resident_mib(daemon);
    let target = Target::under(mib, MAX_RESIDENT_MIB, " MiB");
    report.row("resident memory, one context (MiB)", &[format!("{mib:.1}")], target);

    timer.close_contexts();
    let switches = settled_usage().switches;
    let target = Target::at_most(switches as f64, 0.0, "");
    report.row("wake-ups, no context", &[switches.to_string()], target);
}
