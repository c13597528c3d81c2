// SPDX-License-Identifier: GPL-2.0

//! The command queue: slots in guest memory, each with two chains of mailboxes.

use crate::command::{status_code, Status};
use crate::field::{put, tail, Field};
use crate::host::{BadAddress, Host};

pub const SLOTS: u32 = 32;
pub const SLOT_SIZE: usize = 64;

// `struct mlx5_cmd_layout`.
const INPUT_LENGTH: Field = Field::bytes(0x04, 4);
const INPUT_MAILBOX: Field = Field::bytes(0x08, 8);
const INPUT_HEAD: usize = 0x10;
const OUTPUT_HEAD: usize = 0x20;
const OUTPUT_MAILBOX: Field = Field::bytes(0x30, 8);
const OUTPUT_LENGTH: Field = Field::bytes(0x38, 4);
const DELIVERY_STATUS_AND_OWNER: Field = Field::bytes(0x3f, 1);
/// How much of the input, and of the output, is in the slot itself.
const HEAD_SIZE: usize = 16;

// `struct mlx5_cmd_prot_block`.
const MAILBOX_SIZE: usize = 0x240;
const MAILBOX_DATA_SIZE: usize = 512;
const MAILBOX_NEXT: Field = Field::bytes(0x230, 8);

/// Far above the longest real message, which lists the pages of the largest CQ.
const MAX_LENGTH: u64 = 64 << 20;

const OPCODE: Field = Field::bits(0x00, 16);
const STATUS: Field = Field::bits(0x00, 8);

pub struct Command {
    pub slot: u32,
    pub input: Vec<u8>,
    address: u64,
    /// The slot as the driver wrote it.
    layout: Vec<u8>,
    output_length: usize,
}

fn length(field: Field, layout: &[u8]) -> Result<usize, BadAddress> {
    match field.get(layout) {
        length @ ..=MAX_LENGTH => Ok(length as usize),
        _ => Err(BadAddress),
    }
}

impl Command {
    pub fn fetch(host: &Host, queue: u64, slot: u32) -> Result<Self, BadAddress> {
        let offset = u64::from(slot).saturating_mul(SLOT_SIZE as u64);
        let address = queue.checked_add(offset).ok_or(BadAddress)?;
        let layout = host.read(address, SLOT_SIZE)?;

        let input_length = length(INPUT_LENGTH, &layout)?;
        let mut input = tail(&layout, INPUT_HEAD).to_vec();
        input.truncate(HEAD_SIZE);
        let mut next = INPUT_MAILBOX.get(&layout);
        while input.len() < input_length {
            let mut mailbox = host.read(next, MAILBOX_SIZE)?;
            next = MAILBOX_NEXT.get(&mailbox);
            mailbox.truncate(MAILBOX_DATA_SIZE);
            input.append(&mut mailbox);
        }
        input.truncate(input_length);

        Ok(Self {
            slot,
            input,
            address,
            output_length: length(OUTPUT_LENGTH, &layout)?,
            layout,
        })
    }

    pub fn code(&self) -> u64 {
        OPCODE.get(&self.input)
    }

    /// Writes the output, cut or zero-filled to the length asked for, and gives the slot back.
    pub fn complete(
        &self,
        host: &Host,
        outcome: Result<Vec<u8>, Status>,
    ) -> Result<(), BadAddress> {
        let status = status_code(&outcome);
        let mut output = outcome.unwrap_or_default();
        output.resize(self.output_length.max(HEAD_SIZE), 0);
        STATUS.set(&mut output, status);

        let mut next = OUTPUT_MAILBOX.get(&self.layout);
        for data in tail(&output, HEAD_SIZE).chunks(MAILBOX_DATA_SIZE) {
            host.write(next, data)?;
            next = MAILBOX_NEXT.get(&host.read(next, MAILBOX_SIZE)?);
        }
        output.truncate(HEAD_SIZE);
        let mut layout = self.layout.clone();
        put(&mut layout, OUTPUT_HEAD, &output);
        DELIVERY_STATUS_AND_OWNER.set(&mut layout, 0);
        host.publish(self.address, &layout)
    }
}
