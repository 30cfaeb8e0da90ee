//! Version 1 of `state.json`, which held in one value what now has four logs.
//!
//! The logs are made as version 1 of a table, so this file never has to follow their types.

use std::collections::HashMap;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::file::json_line;

/// The contents of logs, by their names.
pub type Logs = HashMap<&'static str, Vec<u8>>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Version1 {
    incarnations: Vec<u64>,
    /// The first release has one hold, without a number.
    stays: bool,
    holds: Vec<u64>,
    next_device: u32,
    devices: Vec<Value>,
    adopted: Vec<Map<String, Value>>,
    blocks: Vec<Value>,
    socket_groups: Vec<Value>,
}

/// Returns the incarnations and the logs.
pub fn from_version_1(bytes: &[u8]) -> Result<(Vec<u64>, Logs)> {
    let mut state: Version1 = serde_json::from_slice(bytes)?;
    if state.stays && state.holds.is_empty() {
        state.holds.push(0);
    }
    let holds = (0..).zip(state.holds).map(|(order, hold)| json!({ "order": order, "hold": hold }));
    let mut devices = vec![json!({ "next_id": state.next_device })];
    devices.extend(state.devices.into_iter().map(|device| json!({ "ethernet": device })));
    for (id, mut device) in (0..).zip(state.adopted) {
        device.insert("id".into(), json!(id));
        devices.push(json!({ "adopted": device }));
    }
    let logs = Logs::from([
        ("holds.jsonl", table(holds)),
        ("devices.jsonl", table(devices)),
        ("blocks.jsonl", table(state.blocks)),
        ("sockets.jsonl", table(state.socket_groups)),
    ]);
    Ok((state.incarnations, logs))
}

fn table(rows: impl IntoIterator<Item = Value>) -> Vec<u8> {
    let mut log = json_line(&json!({ "version": 1 }));
    for row in rows {
        log.extend(json_line(&json!({ "put": row })));
    }
    log
}
