//! RoCE's sockets.

use uhca_tests::{
    Cmd, Connection, Host, Process, Setting, Signal, all_cores, require_root, wait_until,
};

use super::cm::{Daemons, stock_client};

const GROUP: &str = "239.1.2.3";

/// tests/programs/wire_peer.c, on the server's host and on the client's.
fn peers(setting: &Setting, service: &str) -> [Cmd; 2] {
    let (program, own) = (setting.sandbox.program("wire_peer"), setting.server_address);
    let other = if setting.client_host.is_some() { "192.0.2.2" } else { own };
    [setting.server(&[&program, service, own]), setting.client(&[&program, service, other])]
}

fn connect(setting: &Setting) -> [Process; 2] {
    Connection::join(peers(setting, "rc"))
}

#[track_caller]
fn exchange(ends: &mut [Process; 2]) {
    ends.iter_mut().for_each(|end| end.perform("rdma 3 20000"));
}

fn settings(programs: &[&str]) -> impl Iterator<Item = Setting> {
    [Setting::wire(programs), Setting::veth_1500(programs)].into_iter()
}

#[test]
fn several_processes_on_a_port_go_on_and_new_ones_join_them() {
    for setting in settings(&[]) {
        let (_cores, mut daemons) = (all_cores(), Daemons::start(&setting));
        let mut pairs: Vec<_> = (0..3).map(|_| connect(&setting)).collect();
        for signal in [Signal::SIGKILL, Signal::SIGTERM] {
            daemons.restart(signal, || {
                pairs.iter_mut().for_each(exchange);
                // The kernel would move the last socket into the place of one that closes.
                pairs.remove(0).into_iter().for_each(|end| drop(end.succeed()));
                pairs.iter_mut().for_each(exchange);
            });
            pairs.push(connect(&setting));
            pairs.iter_mut().for_each(exchange);
        }
        setting.assert_carried(100);
    }
}

#[test]
fn checked_transfers_go_on_under_load() {
    for setting in settings(&[]) {
        let mut daemons = Daemons::start(&setting);
        let transfer = setting.sandbox.program("transfer");
        let mut connection =
            Connection::open(setting.server(&[&transfer]), setting.client(&[&transfer]));
        for signal in [Signal::SIGKILL, Signal::SIGTERM] {
            connection.ends[1].send_line("recv 200 40000");
            connection.ends[0].send_line("send 200 40000");
            daemons.restart(signal, || ());
            connection.ends.iter_mut().for_each(|it| assert_eq!(it.next_line(), "status success"));
        }
        connection.close();
        setting.assert_carried(400);
    }
}

#[test]
fn perftest_goes_on_and_ends_its_connections() {
    let setting = Setting::veth_1500(&["ib_write_bw", "stdbuf"]);
    let (_cores, mut daemons) = (all_cores(), Daemons::start(&setting));
    let argv = ["stdbuf", "-oL", "ib_write_bw", "-R", "-F", "-D", "2", "-f", "0"];
    let mut server = setting.server(&argv).spawn();
    server.wait_for("Waiting for client");
    let client = stock_client(setting.client(&argv).arg(setting.server_address), "#bytes");
    server.wait_for("#bytes");
    daemons.restart(Signal::SIGKILL, || ());
    daemons.restart(Signal::SIGTERM, || ());
    [client, server].into_iter().for_each(|side| _ = side.succeed().assert_contains(" 65536 "));
    setting.assert_carried(100);
}

#[test]
fn members_of_a_group_go_on_hearing_and_new_ones_join() {
    for setting in settings(&[]) {
        let mut daemons = Daemons::start(&setting);
        let [member, sender] = peers(&setting, "ud");
        let start = |command: Cmd| {
            let mut peer = command.spawn();
            peer.wait_for("connected");
            peer
        };
        let join = || {
            let mut member = start(member.clone());
            member.perform(&format!("join {GROUP}"));
            member
        };
        let (mut members, mut sender) = (vec![join(), join()], start(sender));
        let mut tell = |members: &mut Vec<Process>, text: &str| {
            members.iter_mut().for_each(|member| member.perform("post"));
            sender.perform(&format!("tell {GROUP} {text}"));
            for member in members {
                member.send_line("take");
                assert_eq!(member.next_line(), format!("got {text}"));
            }
        };
        tell(&mut members, "before");
        daemons.restart(Signal::SIGKILL, || tell(&mut members, "meanwhile"));
        members.push(join());
        tell(&mut members, "after");
    }
}

#[test]
fn the_service_managers_store_stands_in_for_processes_that_do_not_return() {
    let setting = Setting::wire(&[]);
    let host: &Host = &setting.sandbox;
    let mut manager = host.command([host.program("fd_store")]).spawn();
    let mut start = || {
        manager.send_line("start");
        wait_until("the daemon", || host.daemon_pid().is_some());
    };
    start();
    let mut old = connect(&setting);
    old.iter_mut().for_each(|end| end.signal(Signal::SIGSTOP));
    host.signal_daemon(Signal::SIGKILL);
    start();
    exchange(&mut connect(&setting));
    old.iter_mut().for_each(|end| end.signal(Signal::SIGCONT));
    exchange(&mut old);
}

#[test]
fn users_who_may_not_keep_the_sockets_get_new_ones() {
    require_root("be two users");
    let setting = Setting::wire(&[]);
    let host: &Host = &setting.sandbox;
    let start = || host.start_daemon_by(host.command(["uhca-eventd", "--system"]));
    let _first = start();
    host.uhca(["link", "add", "uhca0", "netdev", "lo"]).succeed();
    let program = host.program("wire_peer");
    let peer =
        |user| host.command_as(user, ["uhca", "run", "--wire", "--", &program, "rc", "127.0.0.1"]);
    let mut old = Connection::join([61_001, 61_002].map(peer));
    exchange(&mut old);
    host.signal_daemon(Signal::SIGKILL);
    let _second = start();
    exchange(&mut old);
    exchange(&mut Connection::join([61_001, 61_002].map(peer)));
    exchange(&mut old);
}
