//! `uhca monitor --mads`.

mod decode;
mod line;
mod names;

use anyhow::Result;
use uhca_control::admin::AdminRequest;
use uhca_control::message::Notice;

use self::line::MadLine;
use super::feed::{Feed, timestamp_of};
use crate::output;

pub fn run(json: bool) -> Result<()> {
    let feed = Feed::open(AdminRequest::MonitorMads)?;
    output::note("listening for management datagrams");
    let print = |notice| {
        let Notice::Mad { nanos, missed, trace, nodes } = notice else { return Ok(()) };
        let line = MadLine::new(timestamp_of(nanos), missed, *trace, nodes);
        let text = if json { serde_json::to_string(&line)? } else { line.to_string() };
        output::bytes((text + "\n").as_bytes())
    };
    while feed.wait(None, None, print)?.is_continue() {}
    Ok(())
}
