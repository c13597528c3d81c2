// SPDX-License-Identifier: GPL-2.0

//! Lists of IP prefixes.

use crate::util::text::{display, joined};
use core::{fmt, net::IpAddr};

/// Some addresses, each with the number of leading bits that count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Networks([Option<(IpAddr, u8)>; Self::MAX]);

/// Returns the bits of `ip`, from the top, and how many it has.
fn bits(ip: IpAddr) -> (u128, u8) {
    match ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96, 32),
        IpAddr::V6(ip) => (ip.to_bits(), 128),
    }
}

impl Networks {
    pub(crate) const MAX: usize = 4;

    /// Reads `192.0.2.7,2001:db8::/32`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut list = [None; Self::MAX];
        for (index, word) in text.split(',').enumerate() {
            let (ip, length) = word
                .split_once('/')
                .map_or((word, None), |it| (it.0, Some(it.1)));
            let ip = ip.parse().ok()?;
            let (_, width) = bits(ip);
            let length = length.map_or(Ok(width), str::parse).ok();
            *list.get_mut(index)? = Some((ip, length.filter(|&it| it <= width)?));
        }
        Some(Self(list))
    }

    /// Tells whether `ip` is in one of them.
    pub(crate) fn contains(&self, ip: IpAddr) -> bool {
        let (ip, width) = bits(ip.to_canonical());
        self.0.iter().flatten().any(|&(network, length)| {
            let (network, family) = bits(network);
            family == width && (network ^ ip).leading_zeros() >= length.into()
        })
    }
}

impl fmt::Display for Networks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = self.0.iter().flatten();
        joined(
            list.map(|(ip, length)| display(move |f| write!(f, "{ip}/{length}"))),
            ",",
        )
        .fmt(f)
    }
}
