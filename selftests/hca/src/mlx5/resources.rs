// SPDX-License-Identifier: GPL-2.0

//! The objects that the firmware owns. Unlike its predecessors, mlx5 numbers them itself.

use std::collections::BTreeSet;
use std::ops::Range;

use super::eq::{Eq, Event, DOORBELL_NUMBER, TYPE_PAGE_REQUEST};
use super::pages::Pool;
use super::{caps, FIRST_UAR};
use crate::command::Status;
use crate::engine;
use crate::firmware::Counters;
use crate::host::{Host, PAGE_SIZE};
use crate::objects::Table;
use crate::pci::BAR0_SIZE;

/// The numbers below this are reserved in each table, and count against its advertised size.
const FIRST_NUMBER: u64 = 16;

/// The objects of one type, each with the bytes of ICM that it was charged.
pub struct ObjectTable<T> {
    table: Table<(T, u64)>,
    /// The bytes of ICM that every object of the type takes.
    context_size: u64,
    never_used: Range<u64>,
    freed: BTreeSet<u64>,
}

impl<T> ObjectTable<T> {
    fn new(numbers: Range<u64>, context_size: u64) -> Self {
        Self {
            table: Table::default(),
            context_size,
            never_used: numbers,
            freed: BTreeSet::new(),
        }
    }

    /// Gives `object` the lowest free number, or none if the host must first give more pages.
    pub fn create(
        &mut self,
        pool: &mut Pool,
        object: T,
        extra: u64,
    ) -> Result<Option<u64>, Status> {
        if self.freed.is_empty() && self.never_used.is_empty() {
            return Err(Status::ExceedsLimit);
        }
        let bytes = self.context_size.saturating_add(extra);
        if !pool.charge(bytes)? {
            return Ok(None);
        }
        let number = self.freed.pop_first().or_else(|| self.never_used.next());
        let number = number.ok_or(Status::ExceedsLimit)?;
        self.table.insert(number, (object, bytes));
        Ok(Some(number))
    }

    pub fn destroy(&mut self, pool: &mut Pool, number: u64) -> Result<(), Status> {
        let (_, bytes) = self.table.remove(number)?;
        self.freed.insert(number);
        pool.uncharge(bytes);
        Ok(())
    }

    pub fn get(&mut self, number: u64) -> Result<&mut T, Status> {
        Ok(&mut self.table.get(number)?.0)
    }
}

pub struct Resources {
    pub pds: ObjectTable<()>,
    pub xrcds: ObjectTable<()>,
    /// CQs, each with the context that it was created with.
    pub cqs: ObjectTable<Vec<u8>>,
    /// QPs and Ethernet send queues.
    pub qps: ObjectTable<()>,
    /// The receive memory pools behind SRQs, each with its context.
    pub rmps: ObjectTable<Vec<u8>>,
    pub mkeys: ObjectTable<()>,
    pub eqs: ObjectTable<Eq>,
    pub uars: ObjectTable<()>,
    /// Transport domains, receive queues and steering objects, numbered from one range.
    pub ethernet: ObjectTable<()>,
    pub counter_sets: ObjectTable<()>,
    pub port_capabilities: u64,
}

impl Default for Resources {
    fn default() -> Self {
        Self {
            pds: ObjectTable::new(FIRST_NUMBER..1 << caps::LOG_PDS, 16),
            xrcds: ObjectTable::new(FIRST_NUMBER..1 << caps::LOG_PDS, 16),
            cqs: ObjectTable::new(FIRST_NUMBER..1 << caps::LOG_CQS, 256),
            qps: ObjectTable::new(FIRST_NUMBER..1 << caps::LOG_QPS, 1024),
            rmps: ObjectTable::new(FIRST_NUMBER..1 << caps::LOG_SRQS, 256),
            mkeys: ObjectTable::new(FIRST_NUMBER..1 << caps::LOG_MKEYS, 64),
            eqs: ObjectTable::new(FIRST_NUMBER..1 << caps::LOG_EQS, 256),
            uars: ObjectTable::new(FIRST_UAR..BAR0_SIZE / PAGE_SIZE, 64),
            ethernet: ObjectTable::new(FIRST_NUMBER..1 << 16, 64),
            counter_sets: ObjectTable::new(FIRST_NUMBER..1 << 8, 64),
            port_capabilities: 0,
        }
    }
}

impl Resources {
    fn eq_for(&mut self, kind: u64) -> Option<&mut Eq> {
        let mut eqs = self.eqs.table.values().map(|(eq, _)| eq);
        eqs.find(|eq| eq.takes(kind))
    }

    /// Delivers an event, if a queue takes its type.
    pub fn post(&mut self, host: &Host, event: Event) {
        if let Some(eq) = self.eq_for(event.kind()) {
            eq.push(host, event);
        }
    }

    /// Delivers an event of the data path.
    pub fn report(&mut self, host: &Host, event: engine::Event) {
        match event {
            engine::Event::Completion { eq, .. } => {
                if let Ok(eq) = self.eqs.get(eq) {
                    eq.push(host, event.into());
                }
            }
            _ => self.post(host, event.into()),
        }
    }

    pub fn can_request_pages(&mut self) -> bool {
        self.eq_for(TYPE_PAGE_REQUEST).is_some()
    }

    pub fn ring_eq(&mut self, host: &Host, doorbell: &[u8], arms: bool) {
        if let Ok(eq) = self.eqs.get(DOORBELL_NUMBER.get(doorbell)) {
            eq.ring(host, doorbell, arms);
        }
    }

    pub fn cq_to_overrun(&self, wanted: Option<u64>) -> Result<u64, String> {
        self.cqs.table.cq_to_overrun(wanted)
    }

    pub fn counts(&self) -> Counters {
        vec![
            ("pd", self.pds.table.count()),
            ("cq", self.cqs.table.count()),
            ("qp", self.qps.table.count()),
            ("srq", self.rmps.table.count()),
            ("mr", self.mkeys.table.count()),
            ("eq", self.eqs.table.count()),
            ("uar", self.uars.table.count()),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_run_out_and_are_reused() {
        let mut pool = Pool::default();
        pool.give(vec![0; 256]).unwrap();
        let mut table = ObjectTable::new(4..6, 64);
        assert_eq!(table.create(&mut pool, (), 0), Ok(Some(4)));
        assert_eq!(table.create(&mut pool, (), 0), Ok(Some(5)));
        assert_eq!(table.create(&mut pool, (), 0), Err(Status::ExceedsLimit));
        assert_eq!(table.destroy(&mut pool, 4), Ok(()));
        assert_eq!(table.destroy(&mut pool, 4), Err(Status::BadResource));
        assert_eq!(table.create(&mut pool, (), 0), Ok(Some(4)));
    }
}
