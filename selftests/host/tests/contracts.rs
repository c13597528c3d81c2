// SPDX-License-Identifier: GPL-2.0

//! The model, the tables and the keys of `check`.

mod drivers;
mod keys;
mod rules;
mod tables;

use crate::{
    cmd::check::contract::Profile,
    drivers::{rxe, siw},
    ib::types::{Properties, QpCap, Quirks},
};

/// A device like rxe.
const ROCE: Profile = Profile {
    iwarp: false,
    queues: QpCap {
        send_wr: 15,
        recv_wr: 15,
        send_sge: 32,
        recv_sge: 32,
        inline: 512,
        rdma_ctxs: 0,
    },
    read_sge: 32,
    mtu: 1024,
    regions: true,
    atomics: true,
    resizes: true,
    driver: Properties {
        quirks: Quirks::NONE,
        ..rxe::DRIVER.properties
    },
};

/// One like siw.
const IWARP: Profile = Profile {
    iwarp: true,
    driver: siw::DRIVER.properties,
    queues: QpCap {
        send_sge: 6,
        recv_sge: 6,
        inline: 80,
        ..ROCE.queues
    },
    read_sge: 1,
    atomics: false,
    ..ROCE
};

/// An old adapter, with no inline data and no MRs.
const ADAPTER: Profile = Profile {
    driver: Properties::UNKNOWN,
    queues: QpCap {
        inline: 0,
        ..ROCE.queues
    },
    mtu: 4096,
    regions: false,
    ..ROCE
};
