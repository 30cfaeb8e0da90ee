//! A stock server and its client, which find each other through librdmacm.

use std::time::Instant;

use crate::command::Cmd;
use crate::cores::all_cores;
use crate::process::Output;
use crate::wait::DEADLINE;

/// What the stock clients print when nothing listens.
const REFUSALS: [&str; 5] = [
    "RDMA_CM_EVENT_REJECTED, error 8",
    "RDMA_CM_EVENT_REJECTED, error: 8",
    "udaddy: event: RDMA_CM_EVENT_UNREACHABLE",
    "rdma_connect: Connection refused",
    "Unexpected CM event bl blka 8",
];

/// Runs both until they have ended with status 0. Returns the server's output and the client's.
///
/// The servers do not say when they have begun to listen, so a refused client is started again.
#[track_caller]
pub fn cm_pair(server: Cmd, client: Cmd) -> (Output, Output) {
    let _cores = all_cores();
    let mut server = server.spawn();
    let end = Instant::now() + DEADLINE;
    loop {
        let client = client.clone().output();
        let says = |text: &&str| client.stdout.contains(text) || client.stderr.contains(text);
        if !REFUSALS.iter().any(says) {
            assert!(client.status.success(), "{client}");
            return (server.succeed(), client);
        }
        assert!(server.is_running() && Instant::now() < end, "nothing listens: {client}");
    }
}
