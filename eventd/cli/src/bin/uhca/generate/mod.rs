//! `uhca generate`: manual pages and shell completions, made from the command lines.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_complete::{Generator, Shell};
use clap_mangen::Man;
use uhca_cli::DaemonArgs;

use crate::args::Args;

/// An empty argument of `.TH`, which would otherwise be left out and shift the others.
const NO_DATE: &str = "\"\"";

pub fn write_all(dir: &Path) -> Result<()> {
    let mut uhca = visible(Args::command());
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut uhca, "uhca", &mut script);
        write(&dir.join("completions"), &shell.file_name("uhca"), &script)?;
    }
    let mut uhca = visible(Args::command()).disable_help_subcommand(true);
    uhca.build();
    write_pages(dir, &uhca, "1", include_str!("uhca.roff"))?;
    write_pages(dir, &DaemonArgs::command(), "8", include_str!("uhca-eventd.roff"))
}

/// The command without its hidden subcommands, which the completions would offer.
fn visible(command: Command) -> Command {
    let shown = command.get_subcommands().filter(|it| !it.is_hide_set()).cloned();
    let about = command.get_about().cloned().unwrap_or_default();
    Command::new("uhca")
        .version(env!("CARGO_PKG_VERSION"))
        .about(about)
        .subcommand_required(true)
        .subcommands(shown)
}

/// The page of a command, which ends in `closing`, and those of its subcommands.
fn write_pages(dir: &Path, command: &Command, section: &str, closing: &str) -> Result<()> {
    let name = command.get_display_name().unwrap_or(command.get_name());
    let man = Man::new(command.clone()).section(section).date(NO_DATE);
    let man = man.source(concat!("uhca ", env!("CARGO_PKG_VERSION"))).manual("uhca manual");
    let mut page = Vec::new();
    man.render(&mut page)?;
    page.extend(closing.as_bytes());
    write(&dir.join(format!("man/man{section}")), &man.get_filename(), &page)?;
    let closing =
        format!(".SH SEE ALSO\n.BR {} ({section}),\n.BR uhca (7)\n", name.replace('-', "\\-"));
    command.get_subcommands().try_for_each(|it| write_pages(dir, it, section, &closing))
}

fn write(dir: &Path, name: &str, contents: &[u8]) -> Result<()> {
    let file = dir.join(name);
    let written = fs::create_dir_all(dir).and_then(|()| fs::write(&file, contents));
    written.with_context(|| format!("cannot write {file:?}"))
}
