// SPDX-License-Identifier: GPL-2.0

//! The object numbers of mlx5, which its firmware hands out. This works on a virtual function too.

use super::commands::{IfcField, Mailboxes, Mlx5Commands, COMMAND, OPCODE, STATUS};
use crate::{
    drivers::internals::{
        boxed,
        numbers::{NumberDecoder, NumberEvent, NumberSource},
        CallHooks,
    },
    ib::types::Object,
    trace::Call,
};

pub(super) const NUMBERS: NumberSource = NumberSource::Firmware(CallHooks {
    functions: &[COMMAND],
    decoder: |device| Ok(boxed(Mlx5Commands::new(device)?)?),
});

/// The opcodes that create and destroy each type. Newer firmware backs an SRQ with an RMP.
const OPCODES: [(Object, u32, u32); 6] = [
    (Object::Mr, 0x200, 0x202),
    (Object::Cq, 0x400, 0x401),
    (Object::Qp, 0x500, 0x501),
    (Object::Srq, 0x700, 0x701),
    (Object::Pd, 0x800, 0x801),
    (Object::Srq, 0x90c, 0x90e),
];
/// The number, in the output of each of those creates and in the input of each destroy.
const NUMBER: IfcField = IfcField::new(0x48, 24);

impl NumberDecoder for Mlx5Commands {
    fn decode(&self, call: &Call<'_>) -> Option<NumberEvent> {
        let Some(Mailboxes { input, output }) = self.mailboxes(call) else {
            return Some(NumberEvent::Unrelated);
        };
        let opcode = OPCODE.of(&input.bytes::<4>()?)?;
        let Some(&(object, create, destroy)) = OPCODES
            .iter()
            .find(|(_, create, destroy)| [*create, *destroy].contains(&opcode))
        else {
            return Some(NumberEvent::Unrelated);
        };
        // The ledger's table keeps keys together that differ only in their low bits, so spread
        // them.
        let key = |number: u32| u64::from(number) << 16 | u64::from(create);

        if opcode == destroy {
            // The driver has done its part even if the firmware refuses, which the ICM ledger
            // reports.
            let number = NUMBER.of(&input.bytes::<12>()?)?;
            return Some(NumberEvent::Destroyed(object, key(number)));
        }
        let Some(output) = output else {
            return Some(NumberEvent::Unrelated);
        };
        let output = &output.bytes::<12>()?;
        match STATUS.of(output)? {
            0 => Some(NumberEvent::Created(object, key(NUMBER.of(output)?))),
            _ => Some(NumberEvent::Unrelated),
        }
    }

    fn is_numbered(&self, object: Object) -> bool {
        OPCODES.iter().any(|&(numbered, ..)| numbered == object)
    }
}
