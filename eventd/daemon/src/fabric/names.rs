//! Finds the node that a user means.

use nix::errno::Errno;
use uhca_control::fabric::{NodeId, NodeSpec};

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

    fn look_up(name: &str) -> std::result::Result<u32, String> {
        let descriptions = ["n1 mlx5_0", "n1 mlx5_1", "n2 mlx5_0", "n3", "n3 mlx5_1", "N3"];
        let nodes = (0..).zip(descriptions).map(|(index, description)| NodeSpec {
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
        find(nodes.collect::<Vec<_>>().iter(), name).map(|id| id.0).map_err(Refusal::into_reason)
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
