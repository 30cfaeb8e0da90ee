//! Lost packets, small buffers and outages.

use uhca_tests::{Connection, Host, wait_until};

use super::rig::{IPV4, IPV6, NETDEV, Rig};

fn drop_arrivals(host: &Host, percent: u32) {
    let rules = format!(
        "add table inet loss; add chain inet loss in {{ type filter hook input priority 0; }}; \
         add rule inet loss in udp dport 4791 numgen random mod 100 < {percent} counter drop"
    );
    host.admin(["nft", &rules]).succeed();
}

fn dropped(host: &Host) -> u64 {
    let rules = host.admin(["nft", "list", "ruleset"]).succeed().stdout;
    let mut words = rules.split_whitespace().skip_while(|word| *word != "packets");
    words.nth(1).and_then(|count| count.parse().ok()).expect("the rule's counter")
}

/// With offloads a batch crosses the veth whole, and is dropped whole. Without, single packets are.
fn transfers_survive(percent: u32, addresses: [&str; 2]) {
    for offload in ["1", "0"] {
        let rig = Rig::new(&["nft"], addresses);
        let mut connection = rig.connect_with(addresses, |end| end.env("UHCA_OFFLOAD", offload));
        rig.hosts().into_iter().for_each(|host| drop_arrivals(host, percent));
        // Enough datagrams that some are dropped, but for a chance below one in a million.
        connection.exchange(400 / percent, 61);
        connection.exchange(4, 100_001);
        connection.ends[0].perform("rdma 4 100001");
        connection.ends[1].perform("rdma 20 3501");
        assert!(dropped(&rig.a) + dropped(&rig.b) > 0);
        connection.close();
    }
}

#[test]
fn transfers_are_intact_with_one_packet_in_a_hundred_lost() {
    transfers_survive(1, IPV6);
}

#[test]
fn transfers_are_intact_with_one_packet_in_ten_lost() {
    transfers_survive(10, IPV4);
}

#[test]
fn a_small_receive_buffer_does_not_collapse_the_sender() {
    const DEFAULT: u32 = 208 << 10;
    const COUNT: u64 = 4;
    const SIZE: u64 = 2 << 20;
    // The smaller buffer overflows as soon as the receiver falls a little behind.
    for (offload, bytes) in [("1", DEFAULT), ("0", DEFAULT), ("0", DEFAULT / 4)] {
        let rig = Rig::new(&[], IPV4);
        let mut connection = rig.connect_with(IPV4, |end| end.env("UHCA_OFFLOAD", offload));
        connection.ends.iter_mut().for_each(|end| end.perform(&format!("buffer {bytes}")));
        connection.ends[0].perform(&format!("rdma {COUNT} {SIZE}"));
        let needed = COUNT * SIZE / 1024;
        // Each side sends the data once, and besides it acknowledgements or read requests.
        for sent in rig.hosts().map(|host| host.counter("tx_packets")) {
            eprintln!("offload {offload}, {bytes} bytes: {sent} packets for {needed}");
            assert!((needed..2 * needed).contains(&sent));
        }
        connection.close();
    }
}

/// Host `a` sends while the link is out, and `restore` runs once it has used up a retry.
fn send_across_outage(rig: &Rig, connection: &mut Connection, restore: impl FnOnce()) {
    let timeouts = rig.a.counter("ack_timeouts");
    connection.ends[1].send_line("recv 2 50000");
    connection.ends[0].send_line("send 2 50000");
    wait_until("a timeout", || rig.a.counter("ack_timeouts") > timeouts);
    restore();
    assert_eq!(connection.ends.each_mut().map(|end| end.next_line()), ["status success"; 2]);
    connection.exchange(2, 5000);
}

#[test]
fn an_outage_within_the_retry_budget_costs_only_time() {
    let rig = Rig::new(&[], IPV4);
    let mut connection = rig.connect(IPV4);
    connection.exchange(1, 5000);
    rig.b.ip("link set v0 down");
    send_across_outage(&rig, &mut connection, || drop(rig.b.ip("link set v0 up")));
    connection.close();
}

#[test]
fn a_longer_outage_exceeds_the_retries_and_new_qps_work_afterwards() {
    let rig = Rig::new(&[], IPV4);
    let mut connection = rig.connect_with(IPV4, |end| end.arg("14"));
    connection.exchange(1, 5000);
    rig.b.ip("link set v0 down");
    connection.expect_sends_to_fail();
    assert_eq!(rig.hosts().map(|host| host.counter("retry_exceeded")), [1, 1]);
    rig.b.ip("link set v0 up");
    rig.connect(IPV4).exchange(2, 5000);
    connection.close();
}

#[test]
fn a_netdev_that_is_deleted_and_made_again_is_followed() {
    let rig = Rig::new(&[], IPV4);
    let mut connection = rig.connect(IPV4);
    connection.exchange(1, 5000);
    rig.a.ip("link delete v0");
    send_across_outage(&rig, &mut connection, || rig.link(NETDEV, IPV4));
    rig.connect(IPV4).exchange(2, 5000);
    connection.close();
}
