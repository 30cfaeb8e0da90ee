//! The multicast groups that the host listens to. Older kernels tell them only in /proc.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub fn of_interface(ifindex: u32) -> Vec<IpAddr> {
    // A file is missing where the kernel lacks the protocol.
    let read = |name| std::fs::read(format!("/proc/thread-self/net/{name}")).unwrap_or_default();
    let [igmp, igmp6] = ["igmp", "igmp6"].map(read);
    parse(&String::from_utf8_lossy(&igmp), &String::from_utf8_lossy(&igmp6), ifindex)
}

fn parse(igmp: &str, igmp6: &str, ifindex: u32) -> Vec<IpAddr> {
    let word = |line: &str, index| line.split_whitespace().nth(index).unwrap_or("").to_owned();
    let is_ours = |line: &&str| !line.starts_with('\t') && word(line, 0).parse() == Ok(ifindex);
    // An interface's groups are indented under it, each as it lies in memory.
    let below = igmp.lines().skip_while(|line| !is_ours(line)).skip(1);
    let v4 = (below.take_while(|line| line.starts_with('\t')))
        .filter_map(|line| u32::from_str_radix(&word(line, 0), 16).ok())
        .map(|group| Ipv4Addr::from(group.to_ne_bytes()).into());
    let v6 = (igmp6.lines().filter(is_ours))
        .filter_map(|line| u128::from_str_radix(&word(line, 2), 16).ok().map(Ipv6Addr::from))
        // Groups of interface-local scope never reach a link.
        .filter(|group| group.segments()[0] & 0xf > 1);
    v4.chain(v6.map(IpAddr::from)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_endian = "little")]
    fn only_the_groups_of_the_interface_are_taken() {
        let igmp = "Idx\tDevice    : Count Querier\tGroup    Users Timer\tReporter\n\
            1\tlo        :     1      V3\n\t\t\t\t00000002     1 0:00000000\t\t0\n\
            2\tib0       :     2      V3\n\t\t\t\t030201EF     1 0:00000000\t\t0\n\
            3\tib1       :     1      V3\n\t\t\t\t010000E0     1 0:00000000\t\t0\n";
        let igmp6 = "1    lo              ff020000000000000000000000000002     1 0000000C 0\n\
            2    ib0             ff020000000000000000000000000001     1 0000000C 0\n\
            2    ib0             ff010000000000000000000000000001     1 00000008 0\n";
        let groups = ["239.1.2.3", "ff02::1"].map(|text| text.parse::<IpAddr>().unwrap());
        assert_eq!(parse(igmp, igmp6, 2), groups);
    }
}
