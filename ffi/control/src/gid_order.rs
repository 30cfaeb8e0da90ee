//! How the GID table of a port on a netdev is laid out. Scripts hard-code the index of an address.

use std::str::FromStr;

use borsh::{BorshDeserialize, BorshSerialize};
use serde::{Deserialize, Serialize};

#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    BorshSerialize,
    BorshDeserialize,
    Serialize,
    Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum GidOrder {
    /// The table has only the netdev's addresses, so IPv4 is at index 0.
    #[default]
    Uhca,
    /// As on Soft-RoCE, the link-local GID of the MAC address comes first, so IPv4 is at index 1.
    Rxe,
    /// As [`Self::Rxe`] with two slots for each GID, so IPv4 is at 2 and 3. On a ConnectX the first
    /// of each pair is RoCE v1.
    Mlx5,
}

impl FromStr for GidOrder {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.to_ascii_lowercase().as_str() {
            "uhca" => Ok(Self::Uhca),
            "rxe" => Ok(Self::Rxe),
            "mlx5" => Ok(Self::Mlx5),
            _ => Err(format!("{name:?} is no order of GIDs; choose uhca, rxe or mlx5")),
        }
    }
}
