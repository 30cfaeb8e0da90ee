//! Open MPI with more ranks than CPUs, on uhca and on UCX's own shared memory.

use uhca_tests::{Setting, repository};

use crate::comparison::{Comparisons, Peer, Unit, row_name};
use crate::probe::{KIB, Probe, keep_devices};
use crate::report::Report;

const MPIRUN: &str = "taskset -c 0,1 mpirun -np 8 --oversubscribe --bind-to none \
                      --allow-run-as-root -x UCX_TLS --mca pml ucx --mca pml_ucx_tls any \
                      --mca pml_ucx_devices any ./collectives";

pub fn run(report: &mut Report) {
    let setting = Setting::isolated_shared_memory(&["mpirun", "mpicc", "taskset"]);
    let _devices = keep_devices(&setting);
    let host = &setting.sandbox;
    for name in ["collectives.c", "check.h"] {
        let source = std::fs::read(repository().join("tests/programs").join(name));
        host.write(name, source.expect("a test program"));
    }
    host.command("mpicc -O2 -o collectives collectives.c".split(' ')).succeed();

    let mut table = Comparisons::new(report, "Eight MPI ranks on two CPUs");
    for (operation, size) in [("allreduce", 4), ("alltoall", 16 * KIB)] {
        let words: Vec<_> = MPIRUN.split_whitespace().chain([operation]).collect();
        let on_uhca = setting.server(&words).env("UCX_TLS", "rc_v,ud_v,self");
        let on_ucx = host.command(&words).env("UCX_TLS", "posix,cma,self");
        let peer = Peer::new("UCX posix and cma", Probe::own_program(on_ucx));
        let row = (row_name("mpi", operation, size), Probe::mpi_job(on_uhca));
        table.compare(Unit::Microseconds, [row], [peer.must(1.25).aim(1.0)]);
    }
}
