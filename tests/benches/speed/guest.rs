//! uhca beside the kernel's Soft-RoCE, in one boot of a guest. The benchmark starts itself there,
//! and reports the figures that the copy inside prints.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use uhca_tests::{Cmd, Host, Pair, Setting, repository, require, wait_until};

use crate::report::{Report, Target};
use crate::scale::compare;

const PAIRS: usize = 5;
/// Begins each line of figures from the guest.
const MARK: &str = "guest-pair";

struct Test {
    program: &'static str,
    options: &'static [&'static str],
    size: u64,
    iterations: u64,
    /// Of the figure, in perftest's line of results.
    column: usize,
}

const BANDWIDTH: Test =
    Test { program: "ib_write_bw", options: &["-N"], size: 65536, iterations: 200, column: 3 };
const LATENCY: Test =
    Test { program: "ib_send_lat", options: &[], size: 8, iterations: 500, column: 4 };

/// Soft-RoCE works only in the initial namespace on Linux 6.1, so both ends of its veth are there.
/// The rules make what is sent to either address leave by the other end, and not by `lo`.
const SOFT_ROCE_NETWORK: &str = "
link add r0 type veth peer name r1
link set r0 addrgenmode none up
link set r1 addrgenmode none up
address add 198.51.100.1/24 dev r0
address add 198.51.100.2/24 dev r1
route add 198.51.100.2 dev r0 table 100
route add 198.51.100.1 dev r1 table 100
rule add priority 10 iif lo lookup 100
rule add priority 20 lookup local
rule delete priority 0
";

pub fn run(report: &mut Report) {
    if std::env::var_os("UHCA_TEST_GUEST").is_some() {
        return measure();
    }
    require(&["qemu-system-x86_64", "busybox", "cpio"]);
    // Both sides poll, so CPUs that take turns would measure the emulator's time slices.
    let accelerator = std::env::var("GUEST_ACCEL").unwrap_or_else(|_| "tcg".to_owned());
    let output = Command::new(repository().join("tests/guest/runner"))
        .arg(std::env::current_exe().expect("the benchmark's own path"))
        .args(["--bench", "guest"])
        .env("GUEST_ACCEL", &accelerator)
        .stderr(Stdio::inherit())
        .output()
        .expect("tests/guest/runner");
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "the guest failed:\n{text}");

    let kernel = text.lines().next().unwrap_or_default().trim();
    report.table(
        &format!("Across a veth with MTU 1500, in a guest ({kernel}, {accelerator})"),
        &["uhca", "Soft-RoCE", "ratio", "lowest", "highest"],
    );
    let (cells, ratio) = compare(&pairs(&text, &BANDWIDTH), 1.0);
    let [target, aim] = [2.0, 5.0].map(|limit| Target::at_least(ratio, limit, "x"));
    report.row_with_aim("ib_write_bw, 64 KiB (MiB/s)", &cells, target, aim);
    let (cells, ratio) = compare(&pairs(&text, &LATENCY), 1.0);
    let [target, aim] = [1.0, 0.5].map(|limit| Target::at_most(ratio, limit, "x"));
    report.row_with_aim("ib_send_lat, 8 B (us)", &cells, target, aim);
}

/// The pairs of figures that the guest printed for `test`.
fn pairs(text: &str, test: &Test) -> Vec<[f64; 2]> {
    let prefix = format!("{MARK} {} ", test.program);
    let lines = text.lines().filter_map(|line| line.strip_prefix(&prefix)?.split_once(' '));
    let number = |word: &str| word.trim().parse().expect("a figure");
    let pairs: Vec<_> = lines.map(|(uhca, rxe)| [uhca, rxe].map(number)).collect();
    assert_eq!(pairs.len(), PAIRS, "the guest printed:\n{text}");
    pairs
}

/// The part that runs in the guest.
fn measure() {
    administer("modprobe -a veth crc32_generic ib_uverbs rdma_rxe", "");
    let setting = Setting::veth_1500(&["ib_write_bw", "ib_send_lat", "rdma", "taskset"]);
    let outer = setting.sandbox.add_outer_host();
    let gid_indices = add_soft_roce();

    for test in [BANDWIDTH, LATENCY] {
        let argv = |cpu| [&["taskset", "-c", cpu, test.program], test.options].concat();
        for _ in 0..PAIRS {
            let device = ["-d", setting.device, "-x", setting.gid_index];
            let ends = [setting.server(&argv("0")), setting.client(&argv("1"))];
            let ends = ends.map(|end| end.args(device));
            let uhca = test.run(ends, setting.server_address, || bytes_in(&setting.sandbox, "v0"));

            let ends = [("0", "rxe0", &gid_indices[0]), ("1", "rxe1", &gid_indices[1])]
                .map(|(cpu, device, gid)| outer.command(argv(cpu)).args(["-d", device, "-x", gid]));
            let rxe = test.run(ends, "127.0.0.1", || bytes_in(&outer, "r0"));
            println!("{MARK} {} {uhca} {rxe}", test.program);
        }
    }
}

impl Test {
    /// `received` counts the bytes at the server's end of the veth, which the data must cross.
    fn run(&self, ends: [Cmd; 2], address: &str, received: impl Fn() -> u64) -> f64 {
        let result = [self.size, self.iterations].map(|number| number.to_string());
        // -u: an emulated CPU can stall for longer than the default ACK timeout.
        let options = ["-F", "-u", "20", "-m", "1024", "-s", &result[0], "-n", &result[1]];
        let [server, client] = ends.map(|end| end.args(options));
        let before = received();
        let (_, output) = Pair::start(server, client, address).succeed();
        let crossed = received() - before;
        // Each packet has more than 40 bytes of headers, which the meeting by TCP cannot make up.
        assert!(crossed >= (self.size + 40) * self.iterations, "only {crossed} bytes on the veth");

        let line = output.stdout.lines().find(|line| line.split_whitespace().take(2).eq(&result));
        line.and_then(|line| line.split_whitespace().nth(self.column)?.parse().ok())
            .filter(|figure: &f64| figure.is_normal())
            .unwrap_or_else(|| panic!("no figure: {output}"))
    }
}

fn bytes_in(host: &Host, netdev: &str) -> u64 {
    let table = host.command(["cat", "/proc/net/dev"]).succeed();
    let row =
        table.stdout.lines().find_map(|line| line.trim().strip_prefix(netdev)?.strip_prefix(':'));
    row.and_then(|row| row.split_whitespace().next()?.parse().ok()).expect("a count of bytes")
}

/// Makes `rxe0` and `rxe1`, and returns the index of each one's IPv4 GID.
fn add_soft_roce() -> [String; 2] {
    administer("ip -batch -", SOFT_ROCE_NETWORK);
    [0, 1].map(|end| {
        fs::write(format!("/proc/sys/net/ipv4/conf/r{end}/accept_local"), "1").expect("a sysctl");
        administer(&format!("rdma link add rxe{end} type rxe netdev r{end}"), "");
        let find = || {
            (0..8).find(|index| {
                fs::read_to_string(format!("/sys/class/infiniband/rxe{end}/ports/1/gids/{index}"))
                    .is_ok_and(|gid| gid.starts_with("0000:0000:0000:0000:0000:ffff:"))
            })
        };
        wait_until("Soft-RoCE's GID", || find().is_some());
        find().expect("a GID").to_string()
    })
}

/// Runs a command as the guest's root.
fn administer(line: &str, input: &str) {
    let words: Vec<_> = line.split(' ').collect();
    let mut child =
        Command::new(words[0]).args(&words[1..]).stdin(Stdio::piped()).spawn().expect(line);
    child.stdin.take().expect("a pipe").write_all(input.as_bytes()).expect(line);
    assert!(child.wait().expect(line).success(), "{line} failed");
}
