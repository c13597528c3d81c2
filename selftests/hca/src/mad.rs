// SPDX-License-Identifier: GPL-2.0

//! The subnet management agent of an adapter's ports.

use crate::engine::{lid, SM_LID};
use crate::field::{fill, put, Field};
use crate::link::Link;
use crate::pci::Identity;

pub const SIZE: usize = 256;
pub const DEFAULT_PKEY: u64 = 0xffff;
pub const LINK_LOCAL_PREFIX: u64 = 0xfe80 << 48;
pub const PORT_DOWN: u64 = 1;
pub const PORT_ACTIVE: u64 = 4;
pub const PHYSICAL_POLLING: u64 = 2;
pub const PHYSICAL_LINK_UP: u64 = 5;
/// A locally administered EUI-64 whose low byte is left for the port.
pub const NODE_GUID: u64 = 0x0200_5e10_0000_0100;

const HEADER_SIZE: usize = 24;
pub const CLASS: Field = Field::bytes(0x01, 1);
pub const METHOD: Field = Field::bytes(0x03, 1);
pub const ATTRIBUTE: Field = Field::bytes(0x10, 2);
const ATTRIBUTE_MODIFIER: Field = Field::bytes(0x14, 4);
const DATA: usize = 0x40;
const DATA_SIZE: usize = 64;

const CLASS_SUBNET_LID_ROUTED: u64 = 0x01;
const CLASS_SUBNET_DIRECTED: u64 = 0x81;
pub const METHOD_GET_RESPONSE: u64 = 0x81;

const NODE_DESCRIPTION: u64 = 0x10;
const NODE_INFO: u64 = 0x11;
const GUID_INFO: u64 = 0x14;
const PORT_INFO: u64 = 0x15;
const PKEY_TABLE: u64 = 0x16;

const NODE_SYSTEM_GUID: Field = Field::bytes(0x04, 8);
const NODE_OWN_GUID: Field = Field::bytes(0x0c, 8);
const NODE_PORT_GUID: Field = Field::bytes(0x14, 8);
const NODE_DEVICE_ID: Field = Field::bytes(0x1e, 2);
const NODE_VENDOR_ID: Field = Field::bytes(0x25, 3);
const FIRST_GUID: Field = Field::bytes(0, 8);
const FIRST_PKEY: Field = Field::bytes(0, 2);
const PORT_GID_PREFIX: Field = Field::bytes(0x08, 8);
const PORT_LID: Field = Field::bytes(0x10, 2);
const PORT_SM_LID: Field = Field::bytes(0x12, 2);
const PORT_WIDTH_ACTIVE: Field = Field::word(0x1c, 7, 0);
const PORT_SPEED_SUPPORTED: Field = Field::word(0x20, 31, 28);
const PORT_STATE: Field = Field::word(0x20, 27, 24);
const PORT_PHYSICAL_STATE: Field = Field::word(0x20, 23, 20);
const PORT_SPEED_ACTIVE: Field = Field::word(0x20, 7, 4);
const PORT_SPEED_ENABLED: Field = Field::word(0x20, 3, 0);
const PORT_NEIGHBOUR_MTU: Field = Field::word(0x24, 31, 28);
const PORT_VL_CAPABILITY: Field = Field::word(0x24, 23, 20);
const PORT_MTU_CAPABILITY: Field = Field::word(0x28, 19, 16);

const OUI_MELLANOX: u64 = 0x0002c9;
const WIDTH_4X: u64 = 2;
const SPEED_SDR: u64 = 1;
pub const MTU_2048: u64 = 4;
pub const EIGHT_VLS: u64 = 4;

pub fn port_guid(port: u64) -> u64 {
    NODE_GUID | (port & 0xff)
}

/// Answers a management datagram. Attributes that no driver needs, counters among them, are zero.
pub fn respond(identity: &Identity, link: Link, port: u64, request: &[u8]) -> Vec<u8> {
    let mut response: Vec<u8> = request.iter().copied().take(HEADER_SIZE).collect();
    response.resize(SIZE, 0);
    METHOD.set(&mut response, METHOD_GET_RESPONSE);
    if let CLASS_SUBNET_LID_ROUTED | CLASS_SUBNET_DIRECTED = CLASS.get(request) {
        put(
            &mut response,
            DATA,
            &attribute(identity, link, port, request),
        );
    }
    response
}

fn attribute(identity: &Identity, link: Link, port: u64, request: &[u8]) -> [u8; DATA_SIZE] {
    let mut data = [0; DATA_SIZE];
    let first_block = !ATTRIBUTE_MODIFIER.is_set(request);
    match ATTRIBUTE.get(request) {
        NODE_DESCRIPTION => {
            let text = format!("rdmastress {} model", identity.name);
            put(&mut data, 0, text.as_bytes());
        }
        NODE_INFO => fill(
            &mut data,
            &[
                (NODE_SYSTEM_GUID, NODE_GUID),
                (NODE_OWN_GUID, NODE_GUID),
                (NODE_PORT_GUID, port_guid(port)),
                (NODE_DEVICE_ID, identity.device.into()),
                (NODE_VENDOR_ID, OUI_MELLANOX),
            ],
        ),
        GUID_INFO if first_block => FIRST_GUID.set(&mut data, port_guid(port)),
        PKEY_TABLE if first_block => FIRST_PKEY.set(&mut data, DEFAULT_PKEY),
        // The modifier names a port, or is 0 for the one that the request came to.
        PORT_INFO if first_block => port_info(&mut data, link, port),
        PORT_INFO => port_info(&mut data, link, ATTRIBUTE_MODIFIER.get(request)),
        _ => {}
    }
    data
}

fn port_info(data: &mut [u8], link: Link, port: u64) {
    let fixed = [
        (PORT_GID_PREFIX, LINK_LOCAL_PREFIX),
        (PORT_WIDTH_ACTIVE, WIDTH_4X),
        (PORT_SPEED_SUPPORTED, SPEED_SDR),
        (PORT_SPEED_ACTIVE, SPEED_SDR),
        (PORT_SPEED_ENABLED, SPEED_SDR),
        (PORT_NEIGHBOUR_MTU, MTU_2048),
        (PORT_VL_CAPABILITY, EIGHT_VLS),
        (PORT_MTU_CAPABILITY, MTU_2048),
    ];
    let down = [
        (PORT_STATE, PORT_DOWN),
        (PORT_PHYSICAL_STATE, PHYSICAL_POLLING),
    ];
    let active = [
        (PORT_STATE, PORT_ACTIVE),
        (PORT_PHYSICAL_STATE, PHYSICAL_LINK_UP),
        (PORT_LID, lid(port)),
        (PORT_SM_LID, SM_LID),
    ];
    fill(data, &fixed);
    fill(data, if link == Link::Down { &down } else { &active });
}
