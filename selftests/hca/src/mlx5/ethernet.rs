// SPDX-License-Identifier: GPL-2.0

//! What the Ethernet driver needs in order to come up, since RoCE takes its GIDs from that
//! driver's interface. Frames that it sends are discarded, and none arrives.

use super::commands::{HEADER_SIZE, NUMBER};
use super::opcode::Opcode;
use super::{port, rings, Model};
use crate::command::Status;
use crate::engine::{Gid, RoceGid};
use crate::field::{build, Field};
use crate::host::Host;
use crate::mad::{port_guid, NODE_GUID};
use crate::qp::Transition;

const VPORT_STATE: Field = Field::bits(0x7c, 4);
const VPORT_UP: u64 = 1;

// `nic_vport_context`.
const VPORT_OUTPUT_SIZE: usize = HEADER_SIZE + 0x100;
const ROCE_IS_ENABLED: Field = Field::bits(0x1f, 1).within(HEADER_SIZE);
const MTU: Field = Field::bits(0x130, 16).within(HEADER_SIZE);
const SYSTEM_GUID: Field = Field::bits(0x140, 64).within(HEADER_SIZE);
const PORT_GUID: Field = Field::bits(0x180, 64).within(HEADER_SIZE);
const OWN_GUID: Field = Field::bits(0x1c0, 64).within(HEADER_SIZE);
const MAC: Field = Field::bits(0x7b0, 48).within(HEADER_SIZE);
/// Locally administered.
const MAC_ADDRESS: u64 = 0x0200_5e00_0101;

// `set_roce_address_in`.
const GID_INDEX: Field = Field::bits(0x40, 16);
const GID_VERSION: Field = Field::bits(0xd8, 8).within(HEADER_SIZE);
const ROCE_V2: u64 = 2;

const FLOW_TABLE_NUMBER: Field = Field::bits(0xa8, 24);
const FLOW_GROUP_NUMBER: Field = Field::bits(0xc0, 32);

// `modify_sq_in`.
const SQ_OLD_STATE: Field = Field::bits(0x40, 4);
const SQ_NEW_STATE: Field = Field::bits(0x08, 4).within(rings::QUEUE_CONTEXT);
const SQ_RESET: u64 = 0;
const SQ_READY: u64 = 1;
const SQ_ERROR: u64 = 3;

impl Model {
    /// Runs a command of the Ethernet driver that creates nothing.
    pub(super) fn execute_ethernet(
        &mut self,
        host: &Host,
        opcode: Opcode,
        input: &[u8],
    ) -> Result<Vec<u8>, Status> {
        use Opcode::*;

        let objects = &mut self.resources.ethernet;
        let pool = &mut self.pool;
        let number = NUMBER.get(input);
        match opcode {
            QueryVportState => return Ok(build(HEADER_SIZE, &[(VPORT_STATE, VPORT_UP)])),
            QueryNicVportContext => return Ok(vport_context()),
            SetRoceAddress => self.set_gid(input),
            ModifySq => self.modify_sq(host, number, input)?,
            // No frame arrives, so steering has no effect and every counter is zero.
            ModifyVportState
            | ModifyNicVportContext
            | QueryQCounter
            | SetFlowTableRoot
            | ModifyFlowTable
            | SetFlowTableEntry
            | DeleteFlowTableEntry => {}
            ModifyTir | ModifyTis | ModifyRq | ModifyRqt => _ = objects.get(number)?,
            DeallocTransportDomain | DestroyTir | DestroyTis | DestroyRq | DestroyRqt => {
                objects.destroy(pool, number)?
            }
            DestroyFlowTable => objects.destroy(pool, FLOW_TABLE_NUMBER.get(input))?,
            DestroyFlowGroup => objects.destroy(pool, FLOW_GROUP_NUMBER.get(input))?,
            DeallocQCounter => self.resources.counter_sets.destroy(pool, number)?,
            _ => return Err(Status::BadOpcode),
        }
        Ok(Vec::new())
    }

    fn set_gid(&mut self, input: &[u8]) {
        let table = &mut self.engine.fabric.roce_gids;
        let index = GID_INDEX.get(input);
        let is_v2 = GID_VERSION.get(input) == ROCE_V2;
        match Gid::at(input, HEADER_SIZE) {
            Gid(0) => table.remove(&index),
            gid => table.insert(index, RoceGid { gid, is_v2 }),
        };
    }

    /// The driver starts each channel by waiting for a NOP on one of these queues.
    fn modify_sq(&mut self, host: &Host, number: u64, input: &[u8]) -> Result<(), Status> {
        use Transition::*;

        let transitions: &[Transition] = match (SQ_OLD_STATE.get(input), SQ_NEW_STATE.get(input)) {
            (SQ_RESET, SQ_READY) => &[ResetToInit, InitToRtr, RtrToRts],
            (_, SQ_READY) => &[RtsToRts],
            (_, SQ_RESET) => &[ToReset],
            (_, SQ_ERROR) => &[ToError],
            _ => return Err(Status::BadParameter),
        };
        for transition in transitions {
            self.engine.modify_qp(host, number, *transition, 0, &[])?;
        }
        Ok(())
    }
}

fn vport_context() -> Vec<u8> {
    let fields = [
        (ROCE_IS_ENABLED, 1),
        (MTU, port::FRAME_SIZE),
        (SYSTEM_GUID, NODE_GUID),
        (PORT_GUID, port_guid(port::PORT)),
        (OWN_GUID, NODE_GUID),
        (MAC, MAC_ADDRESS),
    ];
    build(VPORT_OUTPUT_SIZE, &fields)
}
