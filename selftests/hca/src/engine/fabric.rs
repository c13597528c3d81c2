// SPDX-License-Identifier: GPL-2.0

//! The network: which port an address leads to, and the header with which a datagram arrives.
//!
//! As InfiniBand it is one subnet, which holds the adapter's ports and a subnet administrator. As
//! RoCE it is the addresses of the one port.

use std::collections::BTreeMap;

use crate::field::{build, put, Field};
use crate::link::Link;
use crate::mad::{port_guid, LINK_LOCAL_PREFIX};

pub const SM_LID: u64 = 0x10;
pub const GRH_SIZE: usize = 40;
const PORTS: [u64; 2] = [1, 2];
/// The largest InfiniBand MTU that fits an Ethernet frame of 1,500 bytes.
const ROCE_MTU: u64 = 1024;

const GRH_VERSION: Field = Field::bits(0, 4);
const GRH_TRAFFIC_CLASS: Field = Field::bits(4, 8);
const GRH_FLOW_LABEL: Field = Field::bits(12, 20);
const GRH_PAYLOAD_LENGTH: Field = Field::bytes(4, 2);
const GRH_NEXT_HEADER: Field = Field::bytes(6, 1);
const GRH_HOP_LIMIT: Field = Field::bytes(7, 1);
const GRH_SGID: usize = 8;
const GRH_DGID: usize = 24;

/// An IPv4 header takes the last 20 bytes of the GRH's place.
const IPV4: usize = 20;
const IPV4_VERSION_AND_LENGTH: Field = Field::bytes(0, 1).within(IPV4);
const IPV4_TYPE_OF_SERVICE: Field = Field::bytes(1, 1).within(IPV4);
const IPV4_TOTAL_LENGTH: Field = Field::bytes(2, 2).within(IPV4);
const IPV4_TIME_TO_LIVE: Field = Field::bytes(8, 1).within(IPV4);
const IPV4_PROTOCOL: Field = Field::bytes(9, 1).within(IPV4);
const IPV4_CHECKSUM: Field = Field::bytes(10, 2).within(IPV4);
const IPV4_SOURCE: Field = Field::bytes(12, 4).within(IPV4);
const IPV4_DESTINATION: Field = Field::bytes(16, 4).within(IPV4);

const NEXT_IS_BTH: u64 = 0x1b;
const NEXT_IS_UDP: u64 = 17;
/// The BTH, the DETH and the ICRC.
const TRANSPORT_OVERHEAD: u64 = 24;
const UDP_HEADER_SIZE: u64 = 8;

/// The LID of a port.
pub fn lid(port: u64) -> u64 {
    port
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Gid(pub u128);

impl Gid {
    /// The GID at byte `offset` of `bytes`.
    pub fn at(bytes: &[u8], offset: usize) -> Self {
        let high = Field::bytes(0, 8).within(offset).get(bytes);
        let low = Field::bytes(8, 8).within(offset).get(bytes);
        Self::new(high, low)
    }

    fn new(prefix: u64, guid: u64) -> Self {
        Self((u128::from(prefix) << 64) | u128::from(guid))
    }

    /// The one GID of an InfiniBand port.
    pub fn of_port(port: u64) -> Self {
        Self::new(LINK_LOCAL_PREFIX, port_guid(port))
    }

    /// The InfiniBand port that has this GID.
    pub fn port(self) -> Option<u64> {
        PORTS.into_iter().find(|port| Self::of_port(*port) == self)
    }

    fn ipv4(self) -> Option<u64> {
        (self.0 >> 32 == 0xffff).then_some((self.0 as u32).into())
    }
}

/// The part of an address that goes into a GRH or an IP header.
#[derive(Clone, Default)]
pub struct Global {
    pub gid: Gid,
    /// The index of the sender's own GID.
    pub source_index: u64,
    pub hop_limit: u64,
    pub traffic_class: u64,
    pub flow_label: u64,
}

impl Global {
    pub fn to(gid: Gid) -> Self {
        Self {
            gid,
            ..Self::default()
        }
    }
}

#[derive(Clone, Default)]
pub struct Route {
    pub lid: u64,
    pub service_level: u64,
    pub global: Option<Global>,
}

/// The network header of a datagram. RoCE v1 has a GRH.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Header {
    Grh,
    Ipv6,
    Ipv4,
}

pub struct RoceGid {
    pub gid: Gid,
    pub is_v2: bool,
}

pub struct Fabric {
    link: Link,
    /// The GID table of a RoCE port, which the driver fills.
    pub roce_gids: BTreeMap<u64, RoceGid>,
}

impl Fabric {
    pub(super) fn new(link: Link) -> Self {
        Self {
            link,
            roce_gids: BTreeMap::new(),
        }
    }

    pub fn link(&self) -> Link {
        self.link
    }

    /// The longest datagram of a port whose InfiniBand MTU is `mtu`.
    pub(super) fn mtu(&self, mtu: u64) -> u64 {
        match self.link {
            Link::Roce => ROCE_MTU,
            _ => mtu,
        }
    }

    pub(super) fn source_lid(&self, port: u64) -> u64 {
        match self.link {
            Link::Roce => 0,
            _ => lid(port),
        }
    }

    pub(super) fn reaches_sm(&self, route: &Route) -> bool {
        self.link == Link::InfiniBand && route.lid == SM_LID
    }

    /// The port at which a packet sent along `route` arrives.
    pub(super) fn port_at(&self, route: &Route) -> Option<u64> {
        let gid = route.global.as_ref().map(|global| global.gid);
        match self.link {
            Link::Down => None,
            Link::InfiniBand => PORTS.into_iter().find(|port| {
                lid(*port) == route.lid && gid.is_none_or(|gid| gid == Gid::of_port(*port))
            }),
            Link::Roce => {
                let mut entries = self.roce_gids.values();
                entries.any(|entry| Some(entry.gid) == gid).then_some(1)
            }
        }
    }

    /// What precedes a payload of `length` bytes from `port`. `None` if the sender has no such GID.
    pub(super) fn header(
        &self,
        port: u64,
        global: &Global,
        length: usize,
    ) -> Option<(Header, Vec<u8>)> {
        let (source, is_v2) = match self.link {
            Link::Roce => {
                let entry = self.roce_gids.get(&global.source_index)?;
                (entry.gid, entry.is_v2)
            }
            _ => (Gid::of_port(port), false),
        };
        let length = (length.next_multiple_of(4) as u64).saturating_add(TRANSPORT_OVERHEAD);
        let with_udp = length.saturating_add(UDP_HEADER_SIZE);
        Some(match (is_v2, source.ipv4()) {
            (false, _) => (Header::Grh, grh(source, global, NEXT_IS_BTH, length)),
            (true, None) => (Header::Ipv6, grh(source, global, NEXT_IS_UDP, with_udp)),
            (true, Some(source)) => (Header::Ipv4, ipv4(source, global, with_udp)?),
        })
    }
}

fn grh(source: Gid, global: &Global, next_header: u64, length: u64) -> Vec<u8> {
    let fields = [
        (GRH_VERSION, 6),
        (GRH_TRAFFIC_CLASS, global.traffic_class),
        (GRH_FLOW_LABEL, global.flow_label),
        (GRH_PAYLOAD_LENGTH, length),
        (GRH_NEXT_HEADER, next_header),
        (GRH_HOP_LIMIT, global.hop_limit),
    ];
    let mut header = build(GRH_SIZE, &fields);
    put(&mut header, GRH_SGID, &source.0.to_be_bytes());
    put(&mut header, GRH_DGID, &global.gid.0.to_be_bytes());
    header
}

/// The RDMA core tells this from a GRH by its checksum.
fn ipv4(source: u64, global: &Global, length: u64) -> Option<Vec<u8>> {
    const HALF_WORD: Field = Field::bytes(0, 2);

    let fields = [
        (IPV4_VERSION_AND_LENGTH, 0x45),
        (IPV4_TYPE_OF_SERVICE, global.traffic_class),
        (
            IPV4_TOTAL_LENGTH,
            length.saturating_add((GRH_SIZE - IPV4) as u64),
        ),
        (IPV4_TIME_TO_LIVE, global.hop_limit),
        (IPV4_PROTOCOL, NEXT_IS_UDP),
        (IPV4_SOURCE, source),
        (IPV4_DESTINATION, global.gid.ipv4()?),
    ];
    let mut header = build(GRH_SIZE, &fields);
    let sum: u64 = header.chunks(2).map(|half| HALF_WORD.get(half)).sum();
    let fold = |sum: u64| (sum & 0xffff).saturating_add(sum >> 16);
    IPV4_CHECKSUM.set(&mut header, !fold(fold(sum)));
    Some(header)
}
