//! Finds the node or host that a user means.

use nix::errno::Errno;
use uhca_control::fabric::{MAX_PLACED, NodeId, NodeSpec};

use crate::devices::check_name;
use crate::refusal::{Refusal, Result};

/// Of several nodes that fit, an error names this many.
const EXAMPLES: usize = 3;

/// The one node with this id, description or GUID, or else with this first word in its
/// description. Letter case counts only where it tells nodes apart.
pub fn find<'a>(nodes: impl Iterator<Item = &'a NodeSpec> + Clone, name: &str) -> Result<NodeId> {
    let name = name.trim();
    let guid = parse_guid(name);
    let first_word = |node: &'a NodeSpec| node.description.split_whitespace().next();
    let rules: [&dyn Fn(&'a NodeSpec) -> bool; 7] = [
        &|node| guid == Some(node.guid),
        &|node| node.id == name,
        &|node| node.description.trim() == name,
        &|node| node.end_ports.iter().any(|port| guid == Some(port.guid)),
        &|node| first_word(node) == Some(name),
        &|node| [&node.id, &node.description].iter().any(|it| it.trim().eq_ignore_ascii_case(name)),
        &|node| first_word(node).is_some_and(|word| word.eq_ignore_ascii_case(name)),
    ];
    for fits in rules.into_iter().filter(|_| !name.is_empty()) {
        let found: Vec<_> = (0..).zip(nodes.clone()).filter(|(_, node)| fits(node)).collect();
        match found[..] {
            [] => {}
            [(index, _)] => return Ok(NodeId(index)),
            _ => return Err(ambiguous(name, &found)),
        }
    }
    let reason = format!("the fabric has no node {name:?}; `uhca fabric show` lists them");
    Err(Refusal::new(Errno::ENODEV, reason))
}

/// The HCAs whose description starts with this word, each with the next word if that can be the
/// name of its device. rdma-ndd describes a node so, as in "node01 mlx5_0".
pub fn find_host<'a>(
    hcas: impl Iterator<Item = (NodeId, &'a NodeSpec)>,
    host: &str,
) -> Result<Vec<(NodeId, Option<String>)>> {
    let host = host.trim();
    let mut found = Vec::new();
    for (node, spec) in hcas {
        let mut words = spec.description.split_whitespace();
        if let Some(first) = words.next().filter(|first| first.eq_ignore_ascii_case(host)) {
            found.push((node, first, words.next()));
        }
    }
    if found.iter().any(|(_, first, _)| *first == host) {
        found.retain(|(_, first, _)| *first == host);
    }
    if found.is_empty() {
        let reason = format!(
            "no HCA's description starts with the word {host:?}; `uhca fabric show` lists them"
        );
        return Err(Refusal::new(Errno::ENODEV, reason));
    }
    if found.len() > MAX_PLACED {
        let count = found.len();
        let reason =
            format!("{host:?} fits {count} HCAs, and a host has at most {MAX_PLACED}; use --node");
        return Err(Refusal::new(Errno::EINVAL, reason));
    }
    // An HCA with no usable name keeps the daemon's, so no other may take one of those.
    let is_usable = |name: &&str| {
        let uses = found.iter().filter(|(.., other)| *other == Some(*name)).count();
        uses == 1 && check_name(name).is_ok() && !name.starts_with("uhca_ib")
    };
    let mut named: Vec<_> =
        found.iter().map(|(node, _, name)| (*node, name.filter(is_usable))).collect();
    // The shorter come first, which puts mlx5_2 before mlx5_10.
    named.sort_by_key(|(_, name)| (name.map_or(usize::MAX, str::len), *name));
    Ok(named.into_iter().map(|(node, name)| (node, name.map(str::to_owned))).collect())
}

fn ambiguous(name: &str, found: &[(u32, &NodeSpec)]) -> Refusal {
    let examples = found.iter().take(EXAMPLES);
    let examples: Vec<_> =
        examples.map(|(_, node)| format!("{:#018x} ({:?})", node.guid, node.description)).collect();
    let reason = format!(
        "{name:?} fits {} nodes; name one by its GUID, such as {}",
        found.len(),
        examples.join(" or ")
    );
    Refusal::new(Errno::EINVAL, reason)
}

/// Parses a GUID as ibstat prints one, as sysfs does, or as 16 bare digits.
fn parse_guid(text: &str) -> Option<u64> {
    let digits = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => digits.to_owned(),
        None => Some(text.replace(':', "")).filter(|digits| digits.len() == 16)?,
    };
    u64::from_str_radix(&digits, 16).ok()
}

#[cfg(test)]
mod tests {
    use uhca_control::fabric::{EndPort, NodeKind};

    use super::*;

    fn nodes(descriptions: &[&str]) -> Vec<NodeSpec> {
        let nodes = (0..).zip(descriptions).map(|(index, &description)| NodeSpec {
            kind: NodeKind::Hca,
            id: format!("H-{index}"),
            description: description.into(),
            guid: 0xa00 + 2 * index,
            system_guid: 0,
            vendor_id: 0,
            device_id: 0,
            ports: 1,
            enhanced_port_0: false,
            end_ports: vec![EndPort { guid: 0xa01 + 2 * index, lid: 0, lmc: 0 }],
        });
        nodes.collect()
    }

    fn look_up(name: &str) -> std::result::Result<u32, String> {
        let nodes = nodes(&["n1 mlx5_0", "n1 mlx5_1", "n2 mlx5_0", "n3", "n3 mlx5_1", "N3"]);
        find(nodes.iter(), name).map(|id| id.0).map_err(Refusal::into_reason)
    }

    fn host(descriptions: &[&str], name: &str) -> Result<String> {
        let found = find_host((0..).map(NodeId).zip(&nodes(descriptions)), name)?;
        let show = |(node, name): &(NodeId, Option<String>)| {
            format!("{}={} ", node.0, name.as_deref().unwrap_or_default())
        };
        Ok(found.iter().map(show).collect())
    }

    #[test]
    fn a_hosts_hcas_come_in_the_order_of_their_names() {
        let all = ["a mlx5_10", "a", "b mlx5_0", "a mlx5_2 rail 2", "A mlx5_0", "ab mlx5_0"];
        assert_eq!(host(&all, "a").unwrap(), "3=mlx5_2 0=mlx5_10 1= ");
        assert_eq!(host(&all, "B").unwrap(), "2=mlx5_0 ");
        assert!(host(&all, "c").is_err() && host(&["a"; MAX_PLACED + 1], "a").is_err());
    }

    #[test]
    fn a_word_that_cannot_name_one_device_names_none() {
        let all = ["a ../x", "a twice", "a twice", "a uverbs0", "a uhca_ib0"];
        assert_eq!(host(&all, "a").unwrap(), "0= 1= 2= 3= 4= ");
    }

    #[test]
    fn the_closest_kind_of_match_decides() {
        for name in ["n2 mlx5_0", "n2", " N2\r", "H-2", "h-2", "0xA04", "0xa05"] {
            assert_eq!(look_up(name), Ok(2), "{name:?}");
        }
        assert_eq!(look_up("0000:0000:0000:0a02"), Ok(1));
        assert_eq!((look_up("n3"), look_up("N3")), (Ok(3), Ok(5)));
    }

    #[test]
    fn no_node_and_several_are_told_apart() {
        assert!(look_up("n1").unwrap_err().starts_with("\"n1\" fits 2 nodes"));
        for name in ["n", "", "a04"] {
            assert!(look_up(name).unwrap_err().starts_with("the fabric has no node"), "{name:?}");
        }
    }
}
