//! perftest between two processes of one host, beside UCX and bare copies.

use uhca_ipc::location::{DIRECT_VAR, MAP_MEMORY_VAR};
use uhca_tests::Setting;

use crate::comparison::{Comparisons, Peer, Unit, row_name};
use crate::probe::{KIB, MIB, Probe, keep_devices};
use crate::report::Report;

const WITH_CMA: &str = "posix,cma,self";

const SMALL: usize = 8;
const PAGE: usize = 4 * KIB;
const LARGE: [usize; 2] = [64 * KIB, MIB];
const BANDWIDTHS: [&str; 3] = ["ib_write_bw", "ib_read_bw", "ib_send_bw"];
const ONE_SIDED_BANDWIDTHS: [&str; 2] = ["ib_write_bw", "ib_read_bw"];
const ONE_SIDED_LATENCIES: [&str; 2] = ["ib_write_lat", "ib_read_lat"];

pub fn run(report: &mut Report) {
    let setting =
        Setting::isolated_shared_memory(&["ib_send_lat", "ucx_perftest", "qperf", "taskset"]);
    let _devices = keep_devices(&setting);
    direct(report, &setting);
    events(report, &setting);
    denied(report, &setting);
    mapped(report, &setting);
}

fn direct(report: &mut Report, setting: &Setting) {
    let mut table = Comparisons::new(report, "One host").by_distance(&setting.sandbox);
    let row =
        |test, size| [(row_name("direct", test, size), Probe::perftest(setting, &[], test, size))];
    let ucx = |name, test, size| Peer::new(name, Probe::ucx(setting, WITH_CMA, test, size));
    let bare = |call, size| Peer::new(call, Probe::bare(&setting.sandbox, call, size));

    let peer = ucx("UCX tag_lat", "tag_lat", SMALL).must(1.25).aim(0.8);
    table.compare(Unit::Microseconds, row("ib_send_lat", SMALL), [peer]);
    let peer = ucx("UCX tag_bw", "tag_bw", SMALL).must(0.8).aim(1.5);
    table.compare(Unit::MillionsPerSecond, row("ib_send_bw", SMALL), [peer]);
    for test in ONE_SIDED_BANDWIDTHS {
        let peer = ucx("UCX tag_bw", "tag_bw", SMALL).must(0.5).aim(1.0);
        table.compare(Unit::MillionsPerSecond, row(test, SMALL), [peer]);
        let peer = ucx("UCX tag_bw", "tag_bw", PAGE).must(1.0).aim(2.0);
        table.compare(Unit::GibPerSecond(PAGE), row(test, PAGE), [peer]);
    }
    let reads = Peer::new("its read_lat", Probe::perftest(setting, &[], "ib_read_lat", SMALL));
    table.compare(Unit::Microseconds, row("ib_atomic_lat", SMALL), [reads.must(1.25).aim(0.5)]);
    // perftest 4.5 has no write with immediate.
    let qperf = |test| Probe::qperf_on_uhca(setting, test, SMALL);
    let with_immediate = (row_name("direct", "write_imm_lat", SMALL), qperf("rc_rdma_write_lat"));
    table.compare(Unit::Microseconds, [with_immediate], [Peer::new("its sends", qperf("rc_lat"))]);
    let program = setting.sandbox.program("interfaces");
    let calls = |kind| Probe::own_program(setting.server(&[&program, kind]));
    let extended = (row_name("direct", "ibv_wr", SMALL), calls("new"));
    table.compare(
        Unit::Microseconds,
        [extended],
        [Peer::new("the old calls", calls("old")).must(1.0)],
    );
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
    let mut table = Comparisons::new(report, "One host, sleeping until each completion")
        .by_distance(&setting.sandbox);
    // perftest has no events for writes. UCX is no peer here: even with `-E sleep` it seldom sleeps.
    let row = |test| {
        let probe = Probe::perftest(setting, &[], &format!("{test} -e"), SMALL);
        [(row_name("events", test, SMALL), probe)]
    };
    let tcp = Peer::new("qperf tcp_lat", Probe::qperf(setting, "tcp_lat", SMALL));
    table.compare(Unit::Microseconds, row("ib_send_lat"), [tcp.must(0.7).aim(0.4)]);
    let polling = Peer::new("itself, polling", Probe::perftest(setting, &[], "ib_read_lat", SMALL));
    table.compare(Unit::Microseconds, row("ib_read_lat"), [polling]);
}

fn denied(report: &mut Report, setting: &Setting) {
    let mut table = Comparisons::new(report, "One host, with no access to the peer's memory")
        .by_distance(&setting.sandbox);
    let (filter, switch) = (setting.sandbox.program("deny_process_vm"), format!("{DIRECT_VAR}=0"));
    let wrappers = [("seccomp", vec![filter.as_str()]), ("rings", vec!["env", &switch])];
    let rows = |test, size| {
        wrappers.each_ref().map(|(variant, wrapper)| {
            (row_name(variant, test, size), Probe::perftest(setting, wrapper, test, size))
        })
    };
    let with_access =
        |test, size| Peer::new("itself, with access", Probe::perftest(setting, &[], test, size));

    for test in ["ib_send_lat", "ib_atomic_lat"] {
        table.compare(Unit::Microseconds, rows(test, SMALL), [with_access(test, SMALL).must(2.0)]);
    }
    // These have no target, since the other process makes no call and has to be woken.
    for test in ONE_SIDED_LATENCIES {
        table.compare(Unit::Microseconds, rows(test, SMALL), [with_access(test, SMALL)]);
    }
    for test in BANDWIDTHS {
        table.compare(
            Unit::MillionsPerSecond,
            rows(test, SMALL),
            [with_access(test, SMALL).must(0.5)],
        );
        for size in [PAGE, LARGE[0], LARGE[1]] {
            let mut peers = vec![with_access(test, size).must(0.5)];
            if (test, size) == ("ib_write_bw", LARGE[0]) {
                let ucx = Probe::ucx(setting, WITH_CMA, "tag_bw", size);
                peers.push(Peer::new("UCX tag_bw with cma", ucx).must(0.9).aim(1.2));
            }
            table.compare(Unit::GibPerSecond(size), rows(test, size), peers);
        }
    }
}

fn mapped(report: &mut Report, setting: &Setting) {
    let mut table =
        Comparisons::new(report, "One host, with --map-memory").by_distance(&setting.sandbox);
    let switch = format!("{MAP_MEMORY_VAR}=1");
    let wrapper = ["env", &switch];
    let row = |test, size| {
        [(row_name("mapped", test, size), Probe::perftest(setting, &wrapper, test, size))]
    };
    let ucx = |name, test, size| Peer::new(name, Probe::ucx(setting, WITH_CMA, test, size));

    for test in ["ib_write_lat", "ib_read_lat", "ib_atomic_lat"] {
        let peer = ucx("UCX ucp_put_lat", "ucp_put_lat", SMALL).must(3.0).aim(1.25);
        table.compare(Unit::Microseconds, row(test, SMALL), [peer]);
    }
    let peer = ucx("UCX tag_bw", "tag_bw", SMALL);
    table.compare(Unit::MillionsPerSecond, row("ib_write_bw", SMALL), [peer]);
    let size = LARGE[0];
    let memcpy = Peer::new("memcpy", Probe::bare(&setting.sandbox, "memcpy", size));
    let peers = [ucx("UCX ucp_put_bw", "ucp_put_bw", size).must(0.8), memcpy.aim(1.0)];
    table.compare(Unit::GibPerSecond(size), row("ib_write_bw", size), peers);
}
