// SPDX-License-Identifier: GPL-2.0

//! The contents of messages, which differ for each QP, round and direction.

use super::Role;
use crate::util::random::Random;

/// Identifies one message, and so its contents.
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
pub(crate) struct Corruption {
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
        let id = u64::from(self.qp) << 33 | u64::from(self.round) << 1 | self.sender as u64;
        Random::new(self.seed ^ Random::new(id).bits())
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
    pub(crate) fn check(self, message: &[u8]) -> Result<(), Corruption> {
        let mut words = self.words();
        let mut corruption = None;
        for (index, part) in message.chunks(8).enumerate() {
            let pairs = part.iter().zip(words.bits().to_le_bytes()).enumerate();
            for (at, (&found, expected)) in pairs {
                if found != expected {
                    let first = Corruption {
                        offset: index * 8 + at,
                        expected,
                        found,
                        bytes: 0,
                    };
                    corruption.get_or_insert(first).bytes += 1;
                }
            }
        }
        corruption.map_or(Ok(()), Err)
    }
}
