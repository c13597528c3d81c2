// SPDX-License-Identifier: GPL-2.0

//! The objects of one type that the firmware owns, by number.

use std::collections::BTreeMap;

use crate::command::Status;

pub struct Table<T> {
    /// Each object with its sequence number, which gives the order of creation.
    live: BTreeMap<u64, (u64, T)>,
    created: u64,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            live: BTreeMap::new(),
            created: 0,
        }
    }
}

impl<T> Table<T> {
    /// Adds an object, in place of any that a refused destroy left under the same number.
    pub fn insert(&mut self, number: u64, object: T) {
        self.created = self.created.saturating_add(1);
        self.live.insert(number, (self.created, object));
    }

    pub fn remove(&mut self, number: u64) -> Result<T, Status> {
        let (_, object) = self.live.remove(&number).ok_or(Status::BadResource)?;
        Ok(object)
    }

    pub fn get(&mut self, number: u64) -> Result<&mut T, Status> {
        let (_, object) = self.live.get_mut(&number).ok_or(Status::BadResource)?;
        Ok(object)
    }

    pub fn values(&mut self) -> impl Iterator<Item = &mut T> {
        self.live.values_mut().map(|(_, object)| object)
    }

    pub fn count(&self) -> u64 {
        self.live.len() as u64
    }

    /// The CQ for which to report an overrun: `wanted` if it exists, and by default the oldest.
    pub fn cq_to_overrun(&self, wanted: Option<u64>) -> Result<u64, String> {
        match wanted {
            Some(number) if self.live.contains_key(&number) => Ok(number),
            Some(number) => Err(format!("there is no CQ {number:#x}")),
            None => {
                let oldest = self.live.iter().min_by_key(|(_, (sequence, _))| sequence);
                Ok(*oldest.ok_or("there is no CQ: is the driver bound?")?.0)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_choice_is_the_oldest_and_not_the_lowest() {
        let mut table = Table::default();
        for number in [7, 9, 3] {
            table.insert(number, ());
        }
        table.remove(7).unwrap();
        assert_eq!(table.cq_to_overrun(None), Ok(9));
        assert_eq!(table.cq_to_overrun(Some(3)), Ok(3));
        assert!(table.cq_to_overrun(Some(7)).is_err());
    }
}
