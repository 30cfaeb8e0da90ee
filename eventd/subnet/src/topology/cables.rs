//! Pairs the lines of ports into cables.

use uhca_control::fabric::{Cable, PortId};

use super::draft::{Draft, End, Far};
use super::rate::Rate;
use super::{Remark, end_index};

/// The cables are in the order of their ends, whatever that of the lines.
pub fn join(draft: &mut Draft) -> Result<Vec<Cable>, Remark> {
    let mut peers = Vec::with_capacity(draft.ends.len());
    for end in &draft.ends {
        peers.push(far_end(draft, end).map_err(|cause| draft.remark(end.location, cause))?);
    }
    let mut cables = Vec::new();
    for near in 0..peers.len() {
        let Some(far) = peers[near] else { continue };
        let one = &draft.ends[near];
        let other = &draft.ends[far];
        if near == far {
            let cause = format!("{} leads to itself, and is left open", draft.name(one.port));
            draft.warn(one.location, cause);
            continue;
        }
        let is_by_alias = matches!((&one.far, &other.far), (Far::Alias(_), Far::Open));
        match peers[far] {
            Some(back) if back == near => {}
            None if is_by_alias => peers[far] = Some(near),
            back => {
                let instead = back.map_or("has an alias, by which it must be named".into(), |it| {
                    format!("leads to {}", draft.name(draft.ends[it].port))
                });
                let from = draft.name(one.port);
                let to = draft.name(other.port);
                let there = draft.cite(other.location);
                let cause = format!("{from} leads to {to}, but at {there} that port {instead}");
                return Err(draft.remark(one.location, cause));
            }
        }
        // The line of an alias leads nowhere until it is named, so it may have been passed over.
        if near < far || is_by_alias {
            let Rate(width, speed) = one.limits.agree(other.limits);
            let ends = [one.port.min(other.port), one.port.max(other.port)];
            cables.push(Cable { ends, width, speed });
        }
        note_far_guid(draft, near, far);
    }
    cables.sort_by_key(|cable| cable.ends);
    Ok(cables)
}

/// The index in `Draft::ends` of the port that this line names.
fn far_end(draft: &Draft, end: &End) -> Result<Option<usize>, String> {
    let from = || draft.name(end.port);
    let far = match &end.far {
        Far::Open => return Ok(None),
        Far::Alias(name) => {
            *draft.aliases.get(name).ok_or_else(|| format!("no port has the alias {name:?}"))?
        }
        Far::Port(id, number) => {
            let Some(&node) = draft.ids.get(id) else {
                return Err(format!("{} leads to the node {id:?}, which is not defined", from()));
            };
            let port = PortId { node, number: *number };
            let ports = draft.spec(node).ports;
            if *number > ports {
                return Err(format!("{id:?} has no port {number}, only {ports}"));
            }
            *draft.by_port.get(&port).ok_or_else(|| {
                let to = draft.name(port);
                let there = draft.records[node.0 as usize].location;
                let there = draft.cite(there);
                format!(
                    "{} leads to {to}, but the node at {there} has no line for that port",
                    from()
                )
            })?
        }
    };
    Ok(Some(far))
}

/// Both lines of a cable may give a port's GUID. If they differ, the port's own line is right.
fn note_far_guid(draft: &mut Draft, near: usize, far: usize) {
    let End { location, far_guid, .. } = draft.ends[near];
    let port = draft.ends[far].port;
    let Some(guid) = far_guid else { return };
    let spec = &mut draft.records[port.node.0 as usize].spec;
    let known = &mut spec.end_ports[end_index(spec.kind, port.number)].guid;
    if *known == 0 {
        *known = guid;
    } else if *known != guid {
        let old = *known;
        let name = draft.name(port);
        let there = draft.cite(draft.ends[far].location);
        let cause = format!("{name} has the GUID {guid:#x} here, but {old:#x} at {there}");
        draft.warn(location, cause);
    }
}
