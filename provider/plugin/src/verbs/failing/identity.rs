//! A name for this process that is the same in each run of a script.

use std::os::unix::ffi::OsStrExt;

use uhca_control::failure::plain_name;

/// Launchers tell otherwise equal processes apart by these.
const RANK_VARS: [&str; 5] =
    ["PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "RANK"];

pub struct Identity {
    pub program: String,
    /// This is `PROGRAM+TAG`, where the tag stands for the arguments and the rank.
    pub name: String,
    pub command_line: String,
}

impl Identity {
    pub fn of_process() -> Self {
        let words = std::env::args_os().map(|it| String::from_utf8_lossy(it.as_bytes()).into());
        let rank = RANK_VARS.into_iter().find_map(|name| std::env::var(name).ok());
        Self::of(&words.collect::<Vec<_>>(), &rank.unwrap_or_default())
    }

    fn of(words: &[String], rank: &str) -> Self {
        let file = words.first().and_then(|path| path.rsplit('/').next());
        let program = plain_name(file.filter(|it| !it.is_empty()).unwrap_or("_"));
        let arguments: Vec<_> = words.iter().skip(1).map(|word| lasting_part(word)).collect();
        let text = format!("{rank}\0{}", arguments.join("\0"));
        let name = format!("{program}+{:04x}", crc32fast::hash(text.as_bytes()) & 0xffff);
        Self { program, name, command_line: words.join(" ") }
    }
}

/// Leaves out what scripts choose anew for each run: paths, and long numbers such as ports.
fn lasting_part(word: &str) -> String {
    if word.contains('/') {
        return String::new();
    }
    let runs = word.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let lasting = runs.filter(|run| !run[0].is_ascii_digit() || run.len() < 4);
    lasting.map(String::from_utf8_lossy).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(line: &str, rank: &str) -> String {
        Identity::of(&line.split(' ').map(String::from).collect::<Vec<_>>(), rank).name
    }

    #[test]
    fn roles_and_ranks_change_the_name_and_ports_and_paths_do_not() {
        let server = name("/bin/rping -s -p 18515 /tmp/a", "");
        assert!(server.starts_with("rping+"));
        assert_eq!(server, name("rping -s -p 40001 /tmp/b", ""));
        assert_ne!(server, name("rping -c -p 18515 /tmp/a", ""));
        assert_ne!(name("node 0", ""), name("node 1", ""));
        assert_ne!(name("node", "0"), name("node", "1"));
    }
}
