//! libfabric, UCX and Open MPI, unmodified, on one host and between two.

use uhca_tests::{Cmd, DataPath, Output, Pair, Setting, all_cores, repository, require};

/// Checks for the programs, and starts daemons, so that their counters outlast the programs.
fn prepare(setting: &Setting, programs: &[&str]) {
    require(programs);
    for host in setting.hosts() {
        host.uhca(["env"]).args(setting.run_options).succeed();
    }
}

/// Middleware falls back to other transports unasked, so its success alone proves little.
#[track_caller]
fn assert_uhca_carried(setting: &Setting, bytes: u64) {
    for name in ["tx_bytes", "rx_bytes"] {
        let counts: Vec<_> = setting.hosts().map(|host| host.counter(name)).collect();
        assert!(counts.iter().sum::<u64>() >= bytes, "{name} is {counts:?}, under {bytes}");
    }
    setting.assert_carried((setting.data_path != DataPath::SharedMemory).into());
}

fn fi_pingpong(setting: &Setting, endpoint: &str, provider: &str) {
    const PORT: u16 = 47592;
    prepare(setting, &["fi_pingpong"]);
    let _cores = all_cores();
    // A checked round trip of each size, from those sent inline to those sent by rendezvous.
    let argv = ["fi_pingpong", "-p", provider, "-e", endpoint, "-c", "-I", "1", "-S", "all"];
    let mut server = setting.server(&argv).spawn();
    server.wait_listening(PORT);
    let client = setting.client(&argv).arg(setting.server_address).succeed();
    server.succeed();
    let all_answered = |line: &str| line.split_whitespace().take(3).eq(["4m", "1", "=1"]);
    assert!(client.stdout.lines().any(all_answered), "{client}");
    assert_uhca_carried(setting, 2 * (4 << 20));
}

fn with_ucx(command: Cmd) -> Cmd {
    command.env("UCX_TLS", "rc_v,ud_v")
}

#[track_caller]
fn assert_ucx_is_content(output: &Output) {
    let mut lines = output.stdout.lines().chain(output.stderr.lines());
    let complaint = |line: &str| line.contains("UCX  WARN") || line.contains("UCX  ERROR");
    assert!(!lines.any(complaint), "{output}");
}

fn ucx_perftest(setting: &Setting) {
    const ROUNDS: u64 = 20;
    const TESTS: [(&str, u64); 4] =
        [("tag_lat", 8), ("tag_bw", 1 << 18), ("ucp_put_bw", 1 << 18), ("ucp_fadd", 8)];
    prepare(setting, &["ucx_perftest"]);
    // UCX is slow to start, so one pair of processes runs them all.
    let lines = TESTS.map(|(test, size)| format!("{test} -t {test} -s {size} -n {ROUNDS} -w 1\n"));
    let batch = setting.sandbox.write("batch", lines.concat());
    let argv = ["ucx_perftest", "-f", "-b", batch.to_str().unwrap()];
    let (server, client) = (with_ucx(setting.server(&argv)), with_ucx(setting.client(&argv)));
    let (server, client) = Pair::start(server, client, setting.server_address).succeed();
    assert_ucx_is_content(&server);
    assert_ucx_is_content(&client);
    for (test, _) in TESTS {
        let rounds = ROUNDS.to_string();
        let finished = |line: &str| line.split_whitespace().take(2).eq([test, &rounds]);
        assert!(client.stdout.lines().any(finished), "no result of {test} in {client}");
    }
    assert_uhca_carried(setting, TESTS.iter().map(|(_, size)| ROUNDS * size).sum());
}

/// Stands in for ssh: it leaves the command in a FIFO, which a shell on the other host reads.
const AGENT: &str = "shift; printf '%s\\n' \"$*\" > commands";

/// Builds tests/programs/NAME.c, and runs it as two ranks.
fn mpirun(setting: &Setting, name: &str, argument: &str) -> Output {
    let (host, source) = (&setting.sandbox, format!("{name}.c"));
    for name in [&source, "check.h"] {
        host.write(name, std::fs::read(repository().join("tests/programs").join(name)).unwrap());
    }
    host.command("mpicc -O1 -Wall -Wextra -Werror -o".split(' ')).args([name, &source]).succeed();

    let _cores = all_cores();
    let options = "mpirun -np 2 --oversubscribe --bind-to none -x UCX_TLS --mca pml ucx";
    let argv: Vec<_> = options.split_whitespace().collect();
    // In a user namespace the ordinary user's id is 0.
    let mut mpirun = with_ucx(setting.server(&argv)).arg("--allow-run-as-root");
    let remote_shell = setting.client_host.as_ref().map(|_| {
        host.write("agent", AGENT);
        host.command(["mkfifo", "commands"]).succeed();
        setting.client(&["sh"]).arg(host.dir().join("commands")).spawn()
    });
    if remote_shell.is_some() {
        mpirun = mpirun.args(["--host", "192.0.2.1,192.0.2.2", "--leave-session-attached"]).args([
            "--mca",
            "plm_rsh_agent",
            "sh agent",
        ]);
    }
    let output = mpirun.arg(host.dir().join(name)).arg(argument).env("UHCA_LOG", "warn").succeed();
    assert!(!output.stderr.contains("cannot follow registered memory"), "{output}");
    remote_shell.map(|shell| shell.succeed());
    assert_ucx_is_content(&output);
    output
}

fn mpi_with_reallocated_buffers(setting: &Setting) {
    prepare(setting, &["mpirun", "mpicc"]);
    let output = mpirun(setting, "reallocated", "");
    for rank in 0..2 {
        output.assert_contains(&format!("rank {rank}: all messages are right"));
    }
    assert_uhca_carried(setting, 100 << 20);
}

fn mpi_allreduce(setting: &Setting) {
    const ELEMENTS: u64 = 1 << 18;
    prepare(setting, &["mpirun", "mpicc"]);
    let output = mpirun(setting, "allreduce", &ELEMENTS.to_string());
    for rank in 0..2 {
        output.assert_contains(&format!("rank {rank} of 2: all sums are right"));
    }
    // Whatever the algorithm, each of two ranks sends a vector's worth.
    assert_uhca_carried(setting, 2 * 8 * ELEMENTS);
}

/// Its registration cache patches `munmap`, and outlives the buffers.
#[test]
fn open_mpi_with_mapped_memory() {
    mpi_with_reallocated_buffers(&Setting {
        run_options: &["--map-memory"],
        ..Setting::isolated_shared_memory(&[])
    });
}

cases! {
    // libfabric offers no connected endpoints on `lo`.
    on [shared_memory_on_veth, veth_1500] {
        libfabric_msg => fi_pingpong("msg", "verbs"),
        libfabric_rdm => fi_pingpong("rdm", "verbs;ofi_rxm"),
    }
    on [isolated_shared_memory, veth_1500] {
        ucx => ucx_perftest(),
        open_mpi => mpi_allreduce(),
        open_mpi_with_reallocated_buffers => mpi_with_reallocated_buffers(),
    }
}
