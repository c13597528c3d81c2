// SPDX-License-Identifier: GPL-2.0

//! Numbers that mlx5 firmware hands out. One is lost if the driver never asks for its destruction.
//!
//! The firmware's allocators cannot be read, so the run's own creates are recorded, and matched
//! with destroys from anywhere. That works on a virtual function too.

use super::{Coverage, Source, Supply, SORTS};
use crate::{
    ib::{types::Object, Device, Resource},
    ledger::{scope::Scope, Setup},
    sys::layout::Layouts,
    trace::{
        mlx5::{Command, Commands, Core, Field, COMMAND, OPCODE, STATUS},
        Call, Context, ReturnHandler, ReturnHooks,
    },
    util::{error::DetailedError, hash_table::Table},
};
use core::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use kernel::{prelude::*, sync::Arc};

pub(super) const MODULE: &str = "mlx5_ib";

/// The opcodes that create and destroy each sort. Newer firmware backs an SRQ with an RMP.
const COMMANDS: [(Object, u32, u32); 6] = [
    (Object::Mr, 0x200, 0x202),
    (Object::Cq, 0x400, 0x401),
    (Object::Qp, 0x500, 0x501),
    (Object::Srq, 0x700, 0x701),
    (Object::Pd, 0x800, 0x801),
    (Object::Srq, 0x90c, 0x90e),
];
/// The number, in the output of each of those creates and in the input of each destroy.
const NUMBER: Field = Field(0x48, 24);
/// Room for two numbers with each object, as a PD has its key, in the intervals that prove a loss.
const ENTRIES_PER_OBJECT: usize = 8;
/// Six entries share a bucket of 64 bytes.
pub(super) const BYTES_PER_OBJECT: u64 = ENTRIES_PER_OBJECT as u64 * 11;

struct Recorder {
    commands: Commands,
    scope: Arc<Scope>,
    /// The numbers that the run was given and that have not been destroyed.
    live: Table<0>,
    /// How many those are, in the order of [`SORTS`].
    counts: [AtomicI64; SORTS.len()],
    /// Whether a command went unseen, or could not be read.
    has_missed: AtomicBool,
}

impl Recorder {
    fn count(&self, sort: Object) -> Option<&AtomicI64> {
        self.counts
            .get(SORTS.iter().position(|&known| known == sort)?)
    }

    fn record(&self, call: &Call<'_>) -> Option<()> {
        let Some(Command { input, output }) = self.commands.decode(call) else {
            return Some(());
        };
        let opcode = OPCODE.of(&input.bytes::<4>()?)?;
        let Some(&(sort, create, _)) = COMMANDS
            .iter()
            .find(|(_, create, destroy)| [*create, *destroy].contains(&opcode))
        else {
            return Some(());
        };
        // The table keeps keys together that differ only in their low bits, so spread them.
        let key = |number: u32| u64::from(number) << 16 | u64::from(create);

        if opcode != create {
            // The driver has done its part. A refusal is a finding of its own.
            if self.live.remove(key(NUMBER.of(&input.bytes::<12>()?)?)) {
                self.count(sort)?.fetch_sub(1, Relaxed);
            }
        } else if let Some(output) = output.filter(|_| self.scope.contains(Context::current())) {
            let output = &output.bytes::<12>()?;
            if STATUS.of(output)? == 0 {
                self.live.insert(key(NUMBER.of(output)?), []);
                self.count(sort)?.fetch_add(1, Relaxed);
            }
        }
        Some(())
    }
}

impl ReturnHandler for Recorder {
    fn returned(&self, call: &Call<'_>) {
        if self.record(call).is_none() {
            self.has_missed.store(true, Relaxed);
        }
    }
}

pub(super) fn open(setup: &Setup<'_>) -> Result<KBox<dyn Source>, DetailedError> {
    let layouts = Layouts::load()?;
    let types = layouts.of("mlx5_core")?;
    let recorder = Recorder {
        commands: Commands::new(&Core::of(setup.port.device(), &layouts)?, &types)?,
        scope: setup.scope.clone(),
        live: Table::new(
            setup
                .plan
                .table_objects()
                .saturating_mul(ENTRIES_PER_OBJECT),
        )?,
        counts: Default::default(),
        has_missed: AtomicBool::new(false),
    };
    Ok(KBox::new(
        ReturnHooks::new(&[COMMAND], recorder)?,
        GFP_KERNEL,
    )?)
}

impl Source for ReturnHooks<Recorder> {
    fn coverage(&self, sort: Object) -> Coverage<'_> {
        match sort {
            Object::Ah => Coverage::Unnumbered,
            _ => Coverage::Counted,
        }
    }

    fn supply(&self, device: &Device, sort: Object) -> Option<Supply> {
        let capacity = device.most(sort)?;
        let free = capacity.saturating_sub(device.count(Resource::of(sort)?).into());
        Some(Supply { free, capacity })
    }

    fn taken(&self, sort: Object) -> Option<i64> {
        // A destroy that was missed would look like a loss from then on.
        if !self.is_armed() || self.missed() > 0 || self.live.lost() > 0 {
            self.has_missed.store(true, Relaxed);
        }
        let count = self.count(sort)?.load(Relaxed);
        (!self.has_missed.load(Relaxed)).then_some(count)
    }
}
