// SPDX-License-Identifier: GPL-2.0

//! What an adapter's ports are connected to.

use std::str::FromStr;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Link {
    /// An InfiniBand subnet that holds only this adapter and a subnet administrator.
    #[default]
    InfiniBand,
    /// An Ethernet that holds only this adapter.
    Roce,
    /// Nothing: InfiniBand ports with no cable.
    Down,
}

impl FromStr for Link {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "ib" => Ok(Self::InfiniBand),
            "roce" => Ok(Self::Roce),
            "down" => Ok(Self::Down),
            _ => Err(format!("unknown link '{name}'; choose ib, roce or down")),
        }
    }
}
