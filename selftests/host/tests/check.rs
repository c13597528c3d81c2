// SPDX-License-Identifier: GPL-2.0

//! The model, the scripts and the keys of `check`.

mod drivers;
mod keys;
mod model;
mod scripts;

use crate::{
    cmd::check::contract::DeviceProfile,
    drivers::{rxe, siw},
    ib::types::{Properties, QpCap, Quirks},
};

/// A device like rxe.
const ROCE: DeviceProfile = DeviceProfile {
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
    is_process: false,
    has_window: false,
    atomics: true,
    resizes: true,
    driver: Properties {
        quirks: Quirks::NONE,
        ..rxe::DRIVER.properties
    },
};

/// One like siw.
const IWARP: DeviceProfile = DeviceProfile {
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
const ADAPTER: DeviceProfile = DeviceProfile {
    driver: Properties::UNKNOWN,
    queues: QpCap {
        inline: 0,
        ..ROCE.queues
    },
    mtu: 4096,
    regions: false,
    ..ROCE
};
