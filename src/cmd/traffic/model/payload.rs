// SPDX-License-Identifier: GPL-2.0

//! The contents of messages, which differ for each QP, round and direction.

use super::Role;
use crate::util::random::Random;

/// Names one message.
#[derive(Clone, Copy)]
pub(crate) struct Payload {
    /// The seed of the run.
    pub(crate) seed: u64,
    /// The index of its QP.
    pub(crate) qp: u32,
    /// Its round, from 0.
    pub(crate) round: u32,
    /// Who sends it.
    pub(crate) sender: Role,
}

/// How a message differs from what was sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Damage {
    /// The first wrong byte.
    pub(crate) offset: usize,
    /// What it should be.
    pub(crate) expected: u8,
    /// What it is.
    pub(crate) found: u8,
    /// How many bytes are wrong.
    pub(crate) bytes: usize,
}

impl Payload {
    fn words(self) -> Random {
        let name = u64::from(self.qp) << 33 | u64::from(self.round) << 1 | self.sender as u64;
        Random::new(self.seed ^ Random::new(name).bits())
    }

    /// Fills `message`.
    pub(crate) fn write(self, message: &mut [u8]) {
        let mut words = self.words();
        for part in message.chunks_mut(8) {
            let word = words.bits().to_le_bytes();
            part.iter_mut().zip(word).for_each(|(to, from)| *to = from);
        }
    }

    /// Compares `message` with what [`Self::write`] gives.
    pub(crate) fn check(self, message: &[u8]) -> Result<(), Damage> {
        let (mut words, mut damage) = (self.words(), None);
        for (index, part) in message.chunks(8).enumerate() {
            let pairs = part.iter().zip(words.bits().to_le_bytes()).enumerate();
            for (at, (&found, expected)) in pairs.filter(|(_, pair)| *pair.0 != pair.1) {
                let offset = index * 8 + at;
                damage
                    .get_or_insert(Damage {
                        offset,
                        expected,
                        found,
                        bytes: 0,
                    })
                    .bytes += 1;
            }
        }
        damage.map_or(Ok(()), Err)
    }
}
