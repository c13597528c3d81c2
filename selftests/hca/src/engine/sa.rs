// SPDX-License-Identifier: GPL-2.0

//! A subnet administrator that knows the paths between the adapter's ports, which is all that
//! rdma_cm needs. It leaves multicast joins unanswered, so IPoIB never has a carrier.

use super::fabric::{lid, Gid};
use crate::field::{fill, Field};
use crate::mad::{ATTRIBUTE, CLASS, DEFAULT_PKEY, METHOD, METHOD_GET_RESPONSE, SIZE};

const CLASS_ADMINISTRATION: u64 = 0x03;
const METHOD_GET: u64 = 0x01;
const CLASS_PORT_INFO: u64 = 0x01;
const PATH_RECORD: u64 = 0x35;
const STATUS: Field = Field::bytes(0x04, 2);
const STATUS_NO_RECORDS: u64 = 0x0300;

const RECORD: usize = 56;
const DGID: usize = RECORD + 8;
const SGID: usize = RECORD + 24;
const DLID: Field = Field::bytes(40, 2).within(RECORD);
const SLID: Field = Field::bytes(42, 2).within(RECORD);
const REVERSIBLE: Field = Field::word(48, 23, 23).within(RECORD);
const PKEY: Field = Field::bytes(50, 2).within(RECORD);
const MTU: Field = Field::bytes(54, 1).within(RECORD);
const RATE: Field = Field::bytes(55, 1).within(RECORD);
const LIFETIME: Field = Field::bytes(56, 1).within(RECORD);

/// The selector in the top bits of the MTU, the rate and the lifetime.
const EXACTLY: u64 = 0x80;
const RATE_10_GBPS: u64 = 3;
/// 4.096 us shifted left by this is 268 ms. Timeouts derive from it, and emulated guests are slow.
const LOG_LIFETIME: u64 = 16;

/// The answer to a management datagram, if it has one. `mtu` is the ports' MTU in bytes.
pub fn respond(request: &[u8], mtu: u64) -> Option<Vec<u8>> {
    let is_query = CLASS.get(request) == CLASS_ADMINISTRATION && METHOD.get(request) == METHOD_GET;
    if request.len() != SIZE || !is_query {
        return None;
    }
    let mut response = request.to_vec();
    METHOD.set(&mut response, METHOD_GET_RESPONSE);
    let ports = Gid::at(request, SGID)
        .port()
        .zip(Gid::at(request, DGID).port());
    match (ATTRIBUTE.get(request), ports) {
        // It has none of the optional capabilities.
        (CLASS_PORT_INFO, _) => {}
        (PATH_RECORD, None) => STATUS.set(&mut response, STATUS_NO_RECORDS),
        (PATH_RECORD, Some((source, destination))) => {
            // 1 stands for 256 bytes.
            let mtu_code = u64::from((mtu / 128).checked_ilog2()?);
            let fields = [
                (DLID, lid(destination)),
                (SLID, lid(source)),
                (REVERSIBLE, 1),
                (PKEY, DEFAULT_PKEY),
                (MTU, EXACTLY | mtu_code),
                (RATE, EXACTLY | RATE_10_GBPS),
                (LIFETIME, EXACTLY | LOG_LIFETIME),
            ];
            fill(&mut response, &fields);
        }
        _ => return None,
    }
    Some(response)
}
