//! Reading what infiniband-diags prints.

use uhca_tests::{Fabric, Output};

/// The values of all lines `NAME:....VALUE` and `NAME....VALUE`.
pub fn values<'a>(output: &'a Output, name: &str) -> Vec<&'a str> {
    let value = |line: &'a str| {
        let rest = line.trim_start().strip_prefix(name)?.strip_prefix([':', '.'])?;
        Some(rest.trim_start_matches('.').trim())
    };
    output.stdout.lines().filter_map(value).collect()
}

/// Checks the first value of each name.
#[track_caller]
pub fn expect(output: &Output, wanted: &[(&str, &str)]) {
    for (name, value) in wanted {
        assert_eq!(values(output, name).first(), Some(value), "{name} in {output}");
    }
}

#[track_caller]
pub fn number(output: &Output, name: &str) -> u64 {
    let number = values(output, name).first().and_then(|value| value.parse().ok());
    number.unwrap_or_else(|| panic!("no number {name} in {output}"))
}

/// One counter of a port.
#[track_caller]
pub fn counter(fabric: &Fabric, lid: u16, port: u8, name: &str) -> u64 {
    number(&fabric.query(&format!("perfquery {lid} {port}")), name)
}

/// The port by which a switch forwards to a LID.
#[track_caller]
pub fn exit_port(fabric: &Fabric, switch: u16, lid: u16) -> u8 {
    let output = fabric.query(&format!("ibroute --no_dests {switch} {lid} {lid}"));
    let start = format!("{lid:#06x} ");
    let port = |line: &str| line.strip_prefix(&start)?.split(' ').next()?.parse().ok();
    output.stdout.lines().find_map(port).unwrap_or_else(|| panic!("no route in {output}"))
}

/// The lines of a topology file that say something, sorted, with every LID as 0.
pub fn records(topology: &str) -> Vec<String> {
    let mut owner = "";
    let mut records = Vec::new();
    for line in topology.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let mut words: Vec<_> = line.split_whitespace().collect();
        for index in 1..words.len() {
            if words[index - 1] == "lid" {
                words[index] = "0";
            }
        }
        if let ["Switch" | "Ca", _, id, ..] = words[..] {
            owner = id;
        }
        // A port's line does not say whose it is.
        records.push(format!(
            "{} {}",
            if line.starts_with('[') { owner } else { "" },
            words.join(" ")
        ));
    }
    records.sort();
    records
}
