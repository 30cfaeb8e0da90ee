//! XRC: its objects, the stock programs, and one receive QP that serves several processes.

use std::collections::BTreeSet;

use uhca_tests::{Cable, Cmd, Fabric, Process, Setting, Signal, all_cores, require, wait_until};

const REFUSED: &str = "status remote invalid request error";

/// tests/programs/xrc_rank.c.
struct Rank {
    process: Process,
    target: String,
}

impl Rank {
    fn start(command: Cmd) -> Self {
        let mut process = command.spawn();
        Self { target: process.wait_for("target"), process }
    }

    fn srqn(&self) -> &str {
        self.target.split(' ').nth(1).unwrap()
    }
}

/// A sender, and the ranks of one domain. The first of those has made the receive QP.
struct Job {
    sender: Process,
    ranks: Vec<Rank>,
    qpn: String,
}

impl Job {
    fn start(sender: Cmd, rank: &Cmd, count: usize) -> Self {
        let mut sender = Rank::start(sender).process;
        let mut ranks: Vec<_> = (0..count).map(|_| Rank::start(rank.clone())).collect();
        let address = ranks[0].process.ask("receiver");
        ranks[0].process.perform(&sender.ask("sender"));
        sender.perform(&address);
        ranks.iter().for_each(|rank| sender.perform(&rank.target));
        Self { sender, ranks, qpn: address.rsplit(' ').next().unwrap().to_owned() }
    }

    fn on(setting: &Setting, count: usize) -> Self {
        let program = setting.sandbox.program("xrc_rank");
        Self::start(setting.client(&[&program, "own"]), &rank_on(setting), count)
    }

    /// The ranks make no call until the sender has all its completions.
    #[track_caller]
    fn exchange(&mut self) {
        self.sender.perform("rounds 5");
        for rank in &mut self.ranks {
            assert_eq!(rank.process.ask("check 5"), format!("through {}", self.qpn));
        }
    }

    fn open_in(&mut self, rank: usize) -> String {
        self.ranks[rank].process.ask(&format!("open {}", self.qpn))
    }

    /// Makes the first rank the sender's latest target, and then takes it out of the job.
    fn without_creator(setting: &Setting, count: usize) -> (Self, Rank) {
        let mut job = Self::on(setting, 1);
        job.sender.perform("forget");
        let creator = job.ranks.remove(0);
        (0..count).for_each(|_| job.add(rank_on(setting)));
        (job, creator)
    }

    fn add(&mut self, command: Cmd) {
        let rank = Rank::start(command);
        self.sender.perform(&rank.target);
        self.ranks.push(rank);
    }
}

fn rank_on(setting: &Setting) -> Cmd {
    setting.server(&[&setting.sandbox.program("xrc_rank"), "domain"])
}

fn kill(mut rank: Rank) {
    rank.process.signal(Signal::SIGKILL);
    rank.process.finish();
}

fn a_qp_serves_three_processes_and_outlives_its_creator(setting: &Setting) {
    let _cores = all_cores();
    let (mut job, creator) = Job::without_creator(setting, 3);
    job.exchange();
    assert_eq!([job.open_in(0), job.open_in(1)], ["status success"; 2]);
    let dead_srq = creator.srqn().to_owned();
    kill(creator);
    job.exchange();

    assert_eq!(job.sender.ask(&format!("send {dead_srq}")), REFUSED);
    for user in &mut job.ranks[..2] {
        assert_eq!(user.process.ask("event"), "invalid request local work queue error");
        assert_eq!(user.process.ask("state"), "state 6");
        user.process.perform("close");
    }
    assert_eq!(job.open_in(2), "Invalid argument");
    setting.assert_carried(50);
}

fn a_qp_ends_with_its_last_user(setting: &Setting) {
    let (mut job, creator) = Job::without_creator(setting, 1);
    job.exchange();
    kill(creator);
    // The SRQ has receives for these, should its process not have heard of that end yet.
    let send = format!("send {}", job.ranks[0].srqn());
    wait_until("the QP to end", || match job.sender.ask(&send).as_str() {
        "status success" => false,
        "status transport retry counter exceeded" => true,
        other => panic!("{other}"),
    });
}

fn a_process_that_ends_on_a_write_leaves_the_qp_working(setting: &Setting) {
    let _cores = all_cores();
    let mut job = Job::on(setting, 1);
    for _ in 0..3 {
        job.add(rank_on(setting));
        let mut leaver = job.ranks.pop().unwrap().process;
        assert_eq!(leaver.ask("end-on-write"), "waiting");
        job.sender.perform("last-write");
        leaver.succeed();
        job.sender.perform("forget");
        job.exchange();
    }
}

fn nothing_is_lost_or_doubled_under_faults(setting: &Setting) {
    let _cores = all_cores();
    let mut job = Job::on(setting, 2);
    let faults = "inject packets uhca0/1 --loss 3% --duplicate 5% --reorder 5% --seed 1";
    setting.sandbox.uhca(faults.split(' ')).succeed();
    job.exchange();
    assert!(setting.sandbox.counter("retries") > 0);

    job.open_in(1);
    setting.sandbox.uhca(["inject", "qp", "uhca0", "--error", "--qpn", &job.qpn]).succeed();
    for user in &mut job.ranks {
        assert_eq!(user.process.ask("event"), "local work queue catastrophic error");
    }
}

fn a_domain_outlives_the_daemon(setting: &Setting) {
    let _cores = all_cores();
    let (mut job, creator) = Job::without_creator(setting, 1);
    job.open_in(0);
    job.exchange();
    setting.sandbox.signal_daemon_alone(Signal::SIGKILL);
    kill(creator);
    job.exchange();
    job.add(rank_on(setting));
    assert_eq!(job.open_in(1), "status success");
    job.exchange();
}

fn objects(setting: &Setting, case: &str) {
    setting.server(&[&setting.sandbox.program("xrc_objects"), case]).succeed();
}

/// The server sends to each client's SRQ through the receive QPs of all.
fn xsrq_pingpong(setting: &Setting, options: &str, clients: usize) {
    require(&["ibv_xsrq_pingpong"]);
    let _cores = all_cores();
    let line = format!("ibv_xsrq_pingpong -g 0 -n 20 -p 18515 {options}");
    let argv: Vec<_> = line.split_whitespace().collect();
    let mut server = setting.server(&argv).args(["-c", &clients.to_string()]).spawn();
    server.wait_listening(18515);
    let start = |_| setting.client(&argv).arg(setting.server_address).spawn();
    for side in (0..clients).map(start).collect::<Vec<_>>().into_iter().chain([server]) {
        side.succeed().assert_contains("success");
    }
    setting.assert_carried(20);
}

fn perftest(setting: &Setting, program: &str) {
    require(&[program]);
    let is_atomic = program.contains("atomic");
    let size = if is_atomic { "8" } else { "40000" };
    let mut argv = vec![program, "-c", "XRC", "-x", "0", "-F", "-n", "20"];
    argv.extend(["-s", size].into_iter().filter(|_| !is_atomic));
    let (_, client) = setting.pair(&argv).succeed();
    let is_result = |line: &str| line.split_whitespace().take(2).eq([size, "20"]);
    assert!(client.stdout.lines().any(is_result), "{client}");
    setting.assert_carried(1);
}

cases! {
    on [shared_memory, wire, veth_1500] { a_qp_serves_three_processes_and_outlives_its_creator }
    on [isolated_shared_memory, wire] {
        a_process_that_ends_on_a_write_leaves_the_qp_working,
        nothing_is_lost_or_doubled_under_faults,
        a_domain_outlives_the_daemon,
        pingpong_with_three_clients => xsrq_pingpong("", 3),
        pingpong_with_events => xsrq_pingpong("-e", 1),
    }
    on [shared_memory] with perftest() { ib_send_bw, ib_write_lat, ib_read_bw, ib_atomic_lat }
    on [wire] with perftest() { ib_send_lat, ib_write_bw, ib_read_lat, ib_atomic_bw }
    on [shared_memory] { a_qp_ends_with_its_last_user }
    on [shared_memory, wire] with objects() { keys, wrong_srqs }
    on [shared_memory] with objects() { files, refusals, full_domain, srq_limit, closed_device }
}

#[test]
fn a_qp_serves_the_processes_of_an_hca_under_strict() {
    let fabric = Fabric::new("two-spine", &[]);
    let _manager = fabric.manage("");
    let program = fabric.sandbox.program("xrc_rank");
    let on = |node| fabric.sandbox.run_with(["--strict", "--node", node], [&program, "domain"]);
    let mut job = Job::start(on("node0002"), &on("node0004"), 2);
    job.exchange();
    // The same file names another domain on another HCA.
    assert_eq!(job.sender.ask(&format!("open {}", job.qpn)), "Invalid argument");
}

#[test]
fn listings_and_captures_show_xrc() {
    let setting = Setting::shared_memory(&["rdma", "tshark"]);
    let host = &setting.sandbox;
    let sender = host.run_with(["--capture", "xrc.pcap"], [&host.program("xrc_rank"), "own"]);
    let mut job = Job::start(sender, &rank_on(&setting), 2);
    job.open_in(1);
    job.exchange();

    let listing = host.uhca(["resource"]).succeed();
    listing.assert_contains("processes 3 qp 2 ").assert_contains("type XRC_INI state RTS");
    assert_eq!(listing.stdout.matches("type XRC_TGT state RTS").count(), 2, "{listing}");
    listing.assert_contains(&format!("srqn {} type XRC xrcdn", job.ranks[1].srqn()));
    let qps = host.run(["rdma", "resource", "show", "qp"]).succeed();
    assert_eq!(["XRC_INI", "XRC_TGT"].map(|it| qps.stdout.matches(it).count()), [1, 1], "{qps}");
    let srqs = host.run(["rdma", "resource", "show", "srq"]).succeed();
    assert_eq!(srqs.stdout.matches("type XRC").count(), 3, "{srqs}");

    job.sender.succeed();
    let tshark = ["tshark", "-n", "-r", "xrc.pcap", "-Tfields", "-einfiniband.bth.opcode"];
    // A packet that is marked as malformed gets a second field, and so is no number.
    let decoded = host.command(tshark).arg("-e_ws.malformed").succeed();
    let opcodes: BTreeSet<u8> =
        decoded.stdout.lines().map(|it| it.trim().parse().expect(it)).collect();
    let expected = [0, 1, 2, 4, 6, 7, 9, 0xb, 0xc, 0xd, 0xe, 0xf, 0x10, 0x11, 0x12, 0x14];
    assert_eq!(opcodes, expected.map(|operation| 0xa0 | operation).into());
}

#[test]
fn an_injected_failure_ends_a_request_as_on_rc() {
    let setting = Setting::shared_memory(&[]);
    let program = setting.sandbox.program("xrc_rank");
    let sender =
        setting.sandbox.run_with(["--fail", "completion:1:REM_ACCESS_ERR"], [&program, "own"]);
    let mut job = Job::start(sender, &rank_on(&setting), 1);
    job.sender.send_line(&format!("send {}", job.ranks[0].srqn()));
    assert_eq!(job.sender.wait_for("status "), "status remote access error");
    assert_eq!(job.ranks[0].process.ask("event"), "local access violation work queue error");
}

#[test]
fn a_loaded_driver_has_no_xrc() {
    let setting = Setting::shared_memory(&[]);
    let cable = Cable::new(&setting.sandbox, "cable");
    cable.link_add(&setting.sandbox, "uhca0", "address 198.51.100.1/24").succeed();
    objects(&setting, "unsupported");
}
