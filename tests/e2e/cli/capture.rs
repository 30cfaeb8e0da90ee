//! `uhca run --capture`, read back by tshark.

use std::fs;

use uhca_tests::{Cmd, Host, Pair, Sandbox};
use uhca_wire::roce::{Envelope, UDP_PORT};

const PROGRAMS: [&str; 2] = ["ibv_rc_pingpong", "tshark"];
const FILE: &str = "a b.pcap";
const SEND_FIRST: u32 = 0;
const SEND_MIDDLE: u32 = 1;
const SEND_LAST: u32 = 2;
const ACKNOWLEDGE: u32 = 17;
const RECEIVED: u32 = 0;
const SENT: u32 = 4;

/// Messages of three packets, of which the last is padded.
fn pingpong(gid: &str, iterations: &str) -> Vec<String> {
    let line = format!("ibv_rc_pingpong -c -m 1024 -s 2501 -g {gid} -n {iterations}");
    line.split(' ').map(str::to_owned).collect()
}

/// Direction, opcode, PSN and UDP length of each packet. All must be InfiniBand, and whole.
fn decode(host: &Host) -> Vec<[u32; 4]> {
    let fields = ["sll.pkttype", "infiniband.bth.opcode", "infiniband.bth.psn", "udp.length"];
    let tshark = host.command(["tshark", "-n", "-r", FILE, "-Tfields"]);
    let output = tshark.args(fields.map(|field| format!("-e{field}"))).succeed();
    let packet = |line: &str| {
        let numbers: Vec<u32> = line.split('\t').filter_map(|it| it.parse().ok()).collect();
        numbers.try_into().unwrap_or_else(|_| panic!("{line:?} is not InfiniBand in {output}"))
    };
    output.stdout.lines().map(packet).collect()
}

/// tshark does not check the ICRC, so it is worked out again from the headers in the file.
fn check_icrcs(mut records: &[u8]) {
    while !records.is_empty() {
        let len = u32::from_le_bytes(records[8..12].try_into().unwrap()) as usize;
        let ip;
        (ip, records) = records[32..].split_at(len - 16);
        let v4 = |at| std::net::IpAddr::from(<[u8; 4]>::try_from(&ip[at..][..4]).unwrap()).into();
        let v6 = |at| uhca_wire::Gid(ip[at..][..16].try_into().unwrap());
        let (sgid, dgid, udp) =
            if ip[0] >> 4 == 4 { (v4(12), v4(16), &ip[20..]) } else { (v6(8), v6(24), &ip[40..]) };
        let path = &uhca_wire::Path { sgid, dgid, ..Default::default() };
        let source_port = u16::from_be_bytes([udp[0], udp[1]]);
        let mut sealed = udp[8..].to_vec();
        Envelope { path, source_port, destination_port: UDP_PORT, identification: 0 }
            .seal(&mut sealed);
        assert_eq!(sealed, udp[8..]);
    }
}

fn check_capture(options: &[&str], gid: &str) {
    let sandbox = Sandbox::isolated(&PROGRAMS);
    let server = sandbox.run_with(options, pingpong(gid, "4"));
    // The path has to hold wherever the command goes.
    let elsewhere = ["sh", "-c", "cd / && exec \"$@\"", "sh"];
    let client = sandbox.run_with([options, &["--capture", FILE]].concat(), elsewhere);
    let (_, client) = Pair::start(server, client.args(pingpong(gid, "4")), "127.0.0.1").succeed();
    let packets = decode(&sandbox);
    for (direction, side) in [(SENT, "local address"), (RECEIVED, "remote address")] {
        let line = client.stdout.lines().find(|line| line.contains(side)).unwrap();
        let first = u32::from_str_radix(&line.split_once("PSN 0x").unwrap().1[..6], 16).unwrap();
        let message = [(SEND_FIRST, 1048), (SEND_MIDDLE, 1048), (SEND_LAST, 480)];
        let expected: Vec<_> = (first..first + 12)
            .zip(message.into_iter().cycle())
            .map(|(psn, (opcode, len))| [direction, opcode, psn & 0xff_ffff, len])
            .collect();
        let mut sends = Vec::new();
        for packet in packets.iter().filter(|it| it[0] == direction && it[1] != ACKNOWLEDGE) {
            // On a busy machine a packet may be sent again.
            if !sends.contains(packet) {
                sends.push(*packet);
            }
        }
        assert_eq!(sends, expected);
        assert!(packets.iter().any(|it| it[..2] == [direction, ACKNOWLEDGE]), "{packets:?}");
    }
    check_icrcs(&fs::read(sandbox.dir().join(FILE)).unwrap()[24..]);
}

#[test]
fn shared_memory_is_captured_as_roce() {
    check_capture(&[], "0");
}

#[test]
fn the_wire_is_captured() {
    check_capture(&["--wire"], "0");
}

#[test]
fn ipv6_is_captured() {
    check_capture(&["--wire"], "1");
}

#[test]
fn processes_share_a_file() {
    let sandbox = Sandbox::new(&PROGRAMS);
    sandbox.run_with(["--capture", FILE], ["true"]).succeed();
    assert!(decode(&sandbox).is_empty());
    let side = sandbox.run(pingpong("0", "200")).env("UHCA_CAPTURE", sandbox.dir().join(FILE));
    Pair::start(side.clone(), side, "127.0.0.1").succeed();
    let packets = decode(&sandbox);
    for direction in [SENT, RECEIVED] {
        assert!(packets.iter().filter(|it| it[..2] == [direction, SEND_LAST]).count() >= 400);
    }
}

/// Runs a pair whose client cannot capture all of it, and says so.
fn survive(host: &Host, client: Cmd, complaint: &str) {
    let client = client.args(pingpong("0", "500")).env("UHCA_LOG", "error");
    let (_, client) = Pair::start(host.run(pingpong("0", "500")), client, "127.0.0.1").succeed();
    assert!(client.stderr.contains(complaint), "{client}");
}

#[test]
fn trouble_with_the_file_does_not_harm_the_traffic() {
    let sandbox = Sandbox::isolated(&["ibv_rc_pingpong", "mount", "prlimit"]);
    let small = sandbox.run_with(["--capture", "small/file"], [""; 0]);
    let small = small.with_mounts("mkdir small; mount -t tmpfs -o size=16k,mode=777 none small");
    survive(&sandbox, small, "the capture ends here");

    // The limit leaves room for shared memory, which it also bounds, and none in the file.
    let script = "truncate -s 1G big; exec prlimit --fsize=1073741824 \"$@\"";
    let limited = sandbox.run_with(["--capture", "big"], ["sh", "-c", script, "sh"]);
    survive(&sandbox, limited, "File too large");

    sandbox.command(["sh", "-c", "echo precious > notes"]).succeed();
    survive(&sandbox, sandbox.run([""; 0]).env("UHCA_CAPTURE", "notes"), "cannot capture");
    assert_eq!(fs::read(sandbox.dir().join("notes")).unwrap(), b"precious\n");
}

#[test]
fn a_file_that_will_not_do_is_refused_before_the_command_starts() {
    let sandbox = Sandbox::new(&["mkfifo"]);
    sandbox.command(["mkfifo", "pipe"]).succeed();
    for (file, cause) in [("pipe", "regular file"), (".", "regular file"), ("no/dir", "No such")] {
        let output = sandbox.run_with(["--capture", file], ["echo", "ran"]).output();
        assert_eq!((output.status.code(), &*output.stdout), (Some(1), ""));
        assert!(output.stderr.contains(cause) && output.stderr.lines().count() == 1, "{output}");
    }
}
