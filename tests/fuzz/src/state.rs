//! The files that one daemon leaves for the next. Whatever one of them holds, the next starts and
//! serves a process.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use uhca_ipc::location::{FABRIC, STATE};

use crate::daemon::Site;
use crate::{requests, steps};

const FILES: [&str; 7] =
    [STATE, FABRIC, "cm.journal", "devices.jsonl", "blocks.jsonl", "sockets.jsonl", "holds.jsonl"];

/// A `state.json` that the daemon has to migrate.
const VERSION_1: &[u8] = br#"{"version":1,"incarnations":[1],"stays":true,"next_device":2,
    "devices":[{"id":1,"name":"a","guid":5,"made_by":"hand","ports":[{"netdev":"lo"}]}],
    "blocks":[{"block":4,"endpoint":11,"user":0}]}"#;

/// The first byte picks the file, and the session that follows.
pub fn run(input: &[u8]) {
    let (Some((&kind, contents)), Some(mut site)) = (input.split_first(), Site::new()) else {
        return;
    };
    let write = |name, contents| {
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(site.dir.path().join(name));
        file.and_then(|mut file| file.write_all(contents)).unwrap();
    };
    // Most logs are read only by a daemon that takes over.
    write(STATE, br#"{"version":2,"incarnations":[1]}"#);
    write(FILES[usize::from(kind) % FILES.len()], contents);
    let [on_lo, on_hca] = requests::sessions();
    requests::play(&mut site, &steps::encode(if kind < 128 { on_lo } else { on_hca }));
}

/// What each session leaves.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = vec![vec![0], vec![1], [b"\0", VERSION_1].concat()];
    for (first_kind, session) in [0, 133].into_iter().zip(requests::sessions()) {
        let Some(mut site) = Site::new() else { break };
        requests::play(&mut site, &steps::encode(session));
        let read = |(kind, name)| {
            Some([vec![kind], std::fs::read(site.dir.path().join(name)).ok()?].concat())
        };
        seeds.extend((first_kind..).zip(FILES).filter_map(read));
    }
    seeds
}
