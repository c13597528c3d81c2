// SPDX-License-Identifier: GPL-2.0

//! What each doorbell does. Every UAR page has the same ones, whoever it was given to.

use super::dma::Dma;
use super::Model;
use crate::engine::{Announced, Arm, Service};
use crate::field::Field;
use crate::host::Host;

pub const UAR_PAGE_SIZE: usize = 4096;
/// In a UAR page.
pub const ARM_CQ: usize = 0x20;
const ARM_SEQUENCE: Field = Field::word(0, 29, 28);
const ARM_COMMAND: Field = Field::word(0, 25, 24);
const ARM_NUMBER: Field = Field::word(0, 23, 0);
const ARM_CONSUMED: Field = Field::word(4, 23, 0);
const SOLICITED_ONLY: u64 = 1;
const EQ_CONSUMED: Field = Field::word(0, 23, 0);

pub enum Doorbell {
    Send {
        qp: u64,
        announced: Option<Announced>,
    },
    ArmCq {
        cq: u64,
        arm: Arm,
    },
    /// The driver has read this many entries of an EQ.
    EqConsumed {
        eq: u64,
        count: u64,
    },
}

impl Doorbell {
    pub fn arm_cq(value: &[u8]) -> Self {
        let arm = Arm {
            sequence: ARM_SEQUENCE.get(value),
            solicited_only: ARM_COMMAND.get(value) == SOLICITED_ONLY,
            consumed: ARM_CONSUMED.get(value),
        };
        let cq = ARM_NUMBER.get(value);
        Self::ArmCq { cq, arm }
    }

    pub fn eq_consumed(eq: u64, value: &[u8]) -> Self {
        let count = EQ_CONSUMED.get(value);
        Self::EqConsumed { eq, count }
    }
}

impl Model {
    pub(super) fn ring(&mut self, host: &Host, doorbell: Doorbell) {
        match doorbell {
            Doorbell::Send { qp, announced } => {
                let announced = announced.filter(|_| self.reads_doorbell(qp));
                let icm = &self.icm;
                self.engine.ring(&Dma { host, icm }, qp, announced);
            }
            Doorbell::ArmCq { cq, arm } => self.engine.arm_cq(cq, arm),
            Doorbell::EqConsumed { eq, count } => self.resources.eqs.consumed(host, eq, count),
        }
        self.deliver_events(host);
    }

    /// Counts a send doorbell against `fault doorbells`, and returns whether its contents are used.
    fn reads_doorbell(&mut self, qp: u64) -> bool {
        match &mut self.doorbells_left {
            Some(left) if self.engine.service(qp) == Some(Service::Rc) => {
                std::mem::replace(left, left.saturating_sub(1)) != 0
            }
            _ => true,
        }
    }
}
