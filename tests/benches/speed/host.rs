//! perftest between two processes of one host, beside UCX and bare copies.

use uhca_ipc::location::DIRECT_VAR;
use uhca_tests::Setting;

use crate::comparison::{Comparisons, Peer, Unit, row_name};
use crate::probe::{KIB, MIB, Probe, keep_devices};
use crate::report::Report;

const WITH_CMA: &str = "posix,cma,self";
const WITHOUT_CMA: &str = "posix,self";

const SMALL: usize = 8;
const LARGE: [usize; 2] = [64 * KIB, MIB];
const BANDWIDTHS: [&str; 3] = ["ib_write_bw", "ib_read_bw", "ib_send_bw"];
const ONE_SIDED_LATENCIES: [&str; 2] = ["ib_write_lat", "ib_read_lat"];

pub fn run(report: &mut Report) {
    let setting = Setting::isolated_shared_memory(&["ib_send_lat", "ucx_perftest", "taskset"]);
    let _devices = keep_devices(&setting);
    direct(report, &setting);
    events(report, &setting);
    denied(report, &setting);
}

fn direct(report: &mut Report, setting: &Setting) {
    let mut table = Comparisons::new(report, "One host");
    let row =
        |test, size| [(row_name("direct", test, size), Probe::perftest(setting, &[], test, size))];
    let ucx = |name, test, size| Peer::new(name, Probe::ucx(setting, WITH_CMA, test, size));
    let bare = |call, size| Peer::new(call, Probe::bare(&setting.sandbox, call, size));

    let peer = ucx("UCX tag_lat", "tag_lat", SMALL).must(1.25).aim(0.7);
    table.compare(Unit::Microseconds, row("ib_send_lat", SMALL), [peer]);
    let peer = ucx("UCX tag_bw", "tag_bw", SMALL).must(0.8).aim(1.5);
    table.compare(Unit::MillionsPerSecond, row("ib_send_bw", SMALL), [peer]);
    for size in LARGE {
        for test in BANDWIDTHS {
            let peers =
                [ucx("UCX tag_bw", "tag_bw", size).must(1.0), bare("memcpy", size).aim(0.5)];
            table.compare(Unit::GibPerSecond(size), row(test, size), peers);
        }
    }
    for test in ONE_SIDED_LATENCIES {
        let peers = [
            bare("process_vm_writev", SMALL).must(1.5),
            ucx("UCX ucp_put_lat", "ucp_put_lat", SMALL).aim(1.0),
        ];
        table.compare(Unit::Microseconds, row(test, SMALL), peers);
    }
}

fn events(report: &mut Report, setting: &Setting) {
    let mut table = Comparisons::new(report, "One host, sleeping until each completion");
    // perftest has no events for writes. UCX is no peer here: even with `-E sleep` it seldom sleeps.
    for test in ["ib_send_lat", "ib_read_lat"] {
        let peer = Peer::new("itself, polling", Probe::perftest(setting, &[], test, SMALL));
        let probe = Probe::perftest(setting, &[], &format!("{test} -e"), SMALL);
        table.compare(Unit::Microseconds, [(row_name("events", test, SMALL), probe)], [peer]);
    }
}

fn denied(report: &mut Report, setting: &Setting) {
    let mut table = Comparisons::new(report, "One host, with no access to the peer's memory");
    let (filter, switch) = (setting.sandbox.program("deny_process_vm"), format!("{DIRECT_VAR}=0"));
    let wrappers = [("seccomp", vec![filter.as_str()]), ("rings", vec!["env", &switch])];
    let rows = |test, size| {
        wrappers.each_ref().map(|(variant, wrapper)| {
            (row_name(variant, test, size), Probe::perftest(setting, wrapper, test, size))
        })
    };
    let ucx = |name, test, size| [Peer::new(name, Probe::ucx(setting, WITHOUT_CMA, test, size))];
    let tag_bw = |size| ucx("UCX tag_bw, no cma", "tag_bw", size);

    let peer = ucx("UCX tag_lat, no cma", "tag_lat", SMALL);
    table.compare(Unit::Microseconds, rows("ib_send_lat", SMALL), peer);
    table.compare(Unit::MillionsPerSecond, rows("ib_send_bw", SMALL), tag_bw(SMALL));
    for size in LARGE {
        let rows = BANDWIDTHS.into_iter().flat_map(|test| rows(test, size));
        table.compare(Unit::GibPerSecond(size), rows, tag_bw(size));
    }
    // The peer of the rows with access, so that the ratios show what its loss costs.
    let call = "process_vm_writev";
    let peer = Peer::new(call, Probe::bare(&setting.sandbox, call, SMALL));
    let rows = ONE_SIDED_LATENCIES.into_iter().flat_map(|test| rows(test, SMALL));
    table.compare(Unit::Microseconds, rows, [peer]);
}
