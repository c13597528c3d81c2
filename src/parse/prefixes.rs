// SPDX-License-Identifier: GPL-2.0

//! Lists of IP prefixes.

use crate::util::text::{display, joined};
use core::{fmt, net::IpAddr};

/// Some addresses, each with the number of leading bits that count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PrefixList([Option<(IpAddr, u8)>; Self::MAX]);

/// Returns the bits of `ip`, aligned to the most significant end, and how many it has.
fn bits(ip: IpAddr) -> (u128, u8) {
    match ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96, 32),
        IpAddr::V6(ip) => (ip.to_bits(), 128),
    }
}

impl PrefixList {
    pub(super) const MAX: usize = 4;

    /// Reads items such as `192.0.2.7` and `2001:db8::/32`.
    pub(super) fn parse<'a>(items: impl Iterator<Item = &'a str>) -> Option<Self> {
        let mut list = [None; Self::MAX];
        for (index, item) in items.enumerate() {
            let mut parts = item.splitn(2, '/');
            let ip = parts.next()?.parse().ok()?;
            let (_, width) = bits(ip);
            let length = parts.next().map_or(Ok(width), str::parse).ok();
            *list.get_mut(index)? = Some((ip, length.filter(|&length| length <= width)?));
        }
        Some(Self(list))
    }

    /// Tells whether `ip` is in one of them.
    pub(crate) fn contains(&self, ip: IpAddr) -> bool {
        let (ip, width) = bits(ip.to_canonical());
        self.0.iter().flatten().any(|&(network, length)| {
            let (network, network_width) = bits(network);
            network_width == width && (network ^ ip).leading_zeros() >= length.into()
        })
    }
}

impl fmt::Display for PrefixList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = self.0.iter().flatten();
        joined(
            list.map(|(ip, length)| display(move |f| write!(f, "{ip}/{length}"))),
            ",",
        )
        .fmt(f)
    }
}
