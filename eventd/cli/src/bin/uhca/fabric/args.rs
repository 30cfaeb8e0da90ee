//! The command line of `uhca fabric`.

use std::path::PathBuf;

use clap::{Subcommand, ValueEnum};
use uhca_subnet::topology::rate::Rate;

#[derive(Subcommand)]
pub enum FabricCommand {
    /// Build a fabric from ibnetdiscover's output or from a file for ibsim
    Load {
        /// The file, or - for standard input
        file: PathBuf,
    },
    /// Remove the fabric; programs on its HCAs get IBV_EVENT_DEVICE_FATAL
    Unload,
    /// Pull a cable out, or put it back
    Cable {
        /// Either end; a node is named by its description, id or GUID
        #[arg(value_name = "NODE/PORT")]
        port: String,
        #[arg(ignore_case = true)]
        state: CableState,
    },
    /// Print the topology file of a fat tree of two or three levels
    Generate {
        /// How many HCAs
        #[arg(long, value_name = "N")]
        hcas: usize,
        /// How many ports each switch has
        #[arg(long, value_name = "N", default_value = "36")]
        ports: usize,
        /// The width and speed of the links
        #[arg(long, default_value = "4xEDR")]
        rate: Rate,
    },
    /// Print the nodes, their ports and the cables
    Show(Format),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum CableState {
    Down,
    Up,
}

#[derive(Default, clap::Args)]
#[group(multiple = false)]
pub struct Format {
    /// Print a JSON object
    #[arg(long)]
    pub json: bool,
    /// Print a graph for Graphviz
    #[arg(long)]
    pub dot: bool,
    /// Print a topology file, in ibnetdiscover's form
    #[arg(long)]
    pub topology: bool,
}
