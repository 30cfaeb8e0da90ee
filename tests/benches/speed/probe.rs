//! The programs that measure uhca and its peers. Whatever unit one prints, its result here is the
//! mean time of one message, in seconds.

use uhca_tests::{Cmd, Host, Output, Pair, Process, Setting};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

const SERVER_CPU: [&str; 3] = ["taskset", "-c", "0"];
const CLIENT_CPU: [&str; 3] = ["taskset", "-c", "1"];
const RUN_SECONDS: f64 = 0.15;
/// perftest takes no fewer than 5, and leaves the 2 slowest out of a latency.
const MIN_COUNT: usize = 20;

/// One way to move messages of one size.
pub struct Probe<'a> {
    /// Times that many messages.
    time: Box<dyn Fn(usize) -> f64 + 'a>,
    count: usize,
    is_sized: bool,
}

impl<'a> Probe<'a> {
    /// `test` is a program such as `ib_send_lat` and its options. It runs under `wrapper`, which is
    /// the first words of a command, or none.
    pub fn perftest(setting: &'a Setting, wrapper: &'a [&str], test: &str, size: usize) -> Self {
        let Setting { device, gid_index, server_address, .. } = setting;
        let test = format!("{test} -d {device} -x {gid_index}");
        let sides = [setting.server(wrapper), setting.client(wrapper)];
        Self::perftest_between(sides, server_address, &test, size)
    }

    /// `sides` are the first words of the server's command and of the client's.
    pub fn perftest_between(sides: [Cmd; 2], address: &'a str, test: &str, size: usize) -> Self {
        let is_latency = test.contains("_lat");
        // -F: a CPU whose frequency varies is no error. -N: the search for a peak is quadratic.
        let flags = if is_latency { "-F" } else { "-F -N" };
        // perftest refuses a size for atomics, which have 8 bytes.
        let size_option =
            if test.contains("atomic") { String::new() } else { format!("-s {size} ") };
        let line = format!("{test} {flags} {size_option}-n");
        let [server, client] = sides;
        let sides = [server.args(SERVER_CPU), client.args(CLIENT_CPU)];
        Self::new(is_latency, size, move |count| {
            let sides = sides.clone().map(|side| side.args(line.split(' ')).arg(count.to_string()));
            let output = client_output(address, sides);
            let start = format!("{size} {count} ");
            let row = output.stdout.lines().find_map(|line| {
                let cells: Vec<_> = line.split_whitespace().collect();
                cells.join(" ").starts_with(&start).then_some(cells)
            });
            let cell =
                |index| number(row.as_ref().and_then(|row| row.get(index).copied()), &output);
            // Of the two rates, each has too few digits at one end of the sizes.
            match (is_latency, size < KIB) {
                (true, _) => cell(5) / 1e6,
                (false, true) => 1.0 / (cell(4) * 1e6),
                (false, false) => size as f64 / (cell(3) * MIB as f64),
            }
        })
    }

    /// `test` is a test of `ucx_perftest` and its options, and `transports` the value of `UCX_TLS`.
    pub fn ucx(setting: &'a Setting, transports: &'a str, test: &'a str, size: usize) -> Self {
        let is_latency = test.contains("_lat");
        Self::new(is_latency, size, move |count| {
            let line =
                format!("ucx_perftest -f -v -t {test} -s {size} -n {count} -w {}", count / 10);
            let sides = [(&*setting.sandbox, SERVER_CPU), (client_host(setting), CLIENT_CPU)]
                .map(|(host, cpu)| host.command(cpu).args(line.split(' ')));
            let sides = sides.map(|side| side.env("UCX_TLS", transports));
            let output = client_output(setting.server_address, sides);
            let cell = |column| {
                let mut lines = output.stdout.lines();
                let index = lines.find_map(|line| line.split(',').position(|name| name == column));
                number(index.and_then(|index| lines.last()?.split(',').nth(index)), &output)
            };
            if is_latency { cell("overall_lat") / 1e6 } else { 1.0 / cell("overall_mr") }
        })
    }

    /// `test` is `tcp_lat` or `tcp_bw`. qperf runs for whole seconds, and takes no count.
    pub fn qperf(setting: &'a Setting, test: &'a str, size: usize) -> Self {
        let sides = [setting.sandbox.command(SERVER_CPU), client_host(setting).command(CLIENT_CPU)];
        Self::qperf_between(sides, setting.server_address, test, size)
    }

    /// As [`Self::qperf`], for one of its RDMA tests, which polls.
    pub fn qperf_on_uhca(setting: &'a Setting, test: &str, size: usize) -> Self {
        let sides = [setting.server(&SERVER_CPU), setting.client(&CLIENT_CPU)];
        Self::qperf_between(sides, setting.server_address, &format!("-cm1 -cp1 {test}"), size)
    }

    fn qperf_between(sides: [Cmd; 2], address: &str, test: &str, size: usize) -> Self {
        const PORT: u16 = 19765;
        let line = format!("qperf {address} -t 1 -uu -m {size} {test} quit");
        let time = move |_| {
            let [server, client] = sides.clone();
            let mut server = server.arg("qperf").spawn();
            server.wait_listening(PORT);
            let output = client.args(line.split(' ')).succeed();
            server.finish();
            let result = output.stdout.lines().find_map(|line| line.split_once('='));
            match result.and_then(|(_, result)| result.trim().split_once(' ')) {
                Some((value, "ns")) => number(Some(value), &output) / 1e9,
                Some((value, "bytes/sec")) => size as f64 / number(Some(value), &output),
                _ => panic!("no result in {output}"),
            }
        };
        Self { time: Box::new(time), count: 0, is_sized: true }
    }

    /// One second of TCP, in writes of `size`. `sides` are as for [`Self::perftest_between`].
    pub fn iperf3(sides: [Cmd; 2], address: &'a str, size: usize) -> Self {
        let time = move |_| {
            let [server, client] = sides.clone();
            let mut server = server.args(["iperf3", "--server", "--one-off"]).spawn();
            server.wait_listening(5201);
            let line = format!("iperf3 --json --time 1 --length {size} --client {address}");
            let output = client.args(line.split(' ')).succeed();
            server.succeed();
            let rate = output.json()["end"]["sum_received"]["bits_per_second"].to_string();
            8.0 * size as f64 / number(Some(&rate), &output)
        };
        Self { time: Box::new(time), count: 0, is_sized: true }
    }

    /// `call` is `memcpy` or `process_vm_writev`.
    pub fn bare(host: &'a Host, call: &'a str, size: usize) -> Self {
        Self::new(false, size, move |count| {
            let command = host.command(CLIENT_CPU).args([&host.program("bare_copy"), call]);
            let output = command.args([size, count].map(|number| number.to_string())).succeed();
            number(Some(output.field("nanoseconds")), &output) / 1e9
        })
    }

    /// `command` takes a count as its last argument, and prints the `nanoseconds` of one.
    pub fn own_program(command: Cmd) -> Self {
        Self::new(true, 0, move |count| {
            let output = command.clone().arg(count.to_string()).succeed();
            number(Some(output.field("nanoseconds")), &output) / 1e9
        })
    }

    /// As [`Self::own_program`], for a job on UCX's UD transport. A run that UCX ends for a stale ACK
    /// (openucx/ucx#8743, as with more ranks than CPUs) is made again, twice at most.
    pub fn mpi_job(command: Cmd) -> Self {
        Self::new(true, 0, move |count| {
            let run = || command.clone().arg(count.to_string()).output();
            let is_stale_ack =
                |output: &Output| output.stderr.contains("must be smaller than current_psn");
            let output = (0..2).map(|_| run()).find(|it| !is_stale_ack(it)).unwrap_or_else(run);
            assert!(output.status.success(), "{output}");
            number(Some(output.field("nanoseconds")), &output) / 1e9
        })
    }

    fn new(is_latency: bool, size: usize, time: impl Fn(usize) -> f64 + 'a) -> Self {
        let count = if is_latency { 100 } else { (32 * MIB / size).min(20_000) };
        Self { time: Box::new(time), count, is_sized: false }
    }

    /// Runs once. Speeds differ a thousandfold, so each run takes its length from the one before,
    /// and the first from a short one that is not counted.
    pub fn measure(&mut self) -> f64 {
        if !std::mem::replace(&mut self.is_sized, true) {
            self.measure();
        }
        let seconds = (self.time)(self.count);
        self.count = ((RUN_SECONDS / seconds) as usize).max(MIN_COUNT);
        seconds
    }
}

/// How far apart CPUs 0 and 1 are. A virtual machine's host may move them at any time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Distance {
    Near,
    Far,
}

impl Distance {
    pub fn measure(host: &Host) -> Self {
        /// A cache line's round trip takes less between cores that share a cache, and more otherwise.
        const BOUNDARY_NS: f64 = 250.0;
        let output = host.command([host.program("cache_line")]).succeed();
        let round_trip = number(Some(output.field("nanoseconds")), &output);
        if round_trip < BOUNDARY_NS { Self::Near } else { Self::Far }
    }
}

/// Keeps each host's daemon and device, with its faults and counters, from one run to the next.
pub fn keep_devices(setting: &Setting) -> Vec<Process> {
    let keep = |host: &Host| {
        let mut idler =
            host.run_with(setting.run_options, ["sh", "-c", "echo ready; exec cat"]).spawn();
        idler.wait_for("ready");
        idler
    };
    setting.hosts().map(keep).collect()
}

fn client_host(setting: &Setting) -> &Host {
    setting.client_host.as_ref().unwrap_or(&setting.sandbox)
}

fn client_output(address: &str, [server, client]: [Cmd; 2]) -> Output {
    let pair = Pair::start(server, client, address);
    // `Pair::succeed` polls, which would take time from the cores under measurement.
    let output = pair.client.succeed();
    pair.server.succeed();
    output
}

#[track_caller]
fn number(text: Option<&str>, output: &Output) -> f64 {
    match text.and_then(|text| text.trim().parse::<f64>().ok()) {
        Some(number) if number.is_finite() && number > 0.0 => number,
        _ => panic!("no result in {output}"),
    }
}
