// SPDX-License-Identifier: GPL-2.0

//! Tests of the pure modules, built from the same files as the kernel module.
//!
//! `RDMASTRESS_EFFORT=100` tries a hundred times as many seeds.

// The kernel's build lints these files, by its own rules and with all their callers in sight.
#[allow(unused, clippy::all)]
#[path = "../../../src"]
mod pure {
    pub(crate) mod drivers;
    pub(crate) mod parse;
    pub(crate) mod report;
    pub(crate) mod util;

    pub(crate) mod ib {
        pub(crate) mod allocator;
        pub(crate) mod types;
        pub(crate) use crate::stand_ins::Device;
    }
    pub(crate) mod sys {
        pub(crate) mod layout;

        use crate::stand_ins as driver;
        pub(crate) use kernel::error::code as compat;

        pub(crate) const MILLISECOND: u64 = 1_000_000;
        pub(crate) const SECOND: u64 = 1000 * MILLISECOND;

        pub(crate) fn flush_rcu() {}
    }
    pub(crate) mod trace {
        mod allocator;
        pub(crate) mod code_map;
        mod function;
        mod request;
        pub(crate) mod stack;
        mod stack_depot;

        pub(crate) use crate::unwind;
        pub(crate) use {
            allocator::Allocator,
            function::{Call, Function},
            request::Request,
            stack_depot::StackDepot,
        };
    }
    pub(crate) mod ledger {
        pub(crate) mod account;
        pub(crate) mod allocations;
        pub(crate) mod analysis;
        pub(crate) mod gauge_report;
        pub(crate) mod injection;
        pub(crate) mod interface;
        pub(crate) mod known_leaks;
        pub(crate) mod leaking_trials;
        pub(crate) mod plan;
        pub(crate) mod session;
        pub(crate) mod track;
    }
    pub(crate) mod run {
        pub(crate) mod keys;
    }
    pub(crate) mod cmd {
        mod conn_keys;
        pub(crate) mod help;
        mod size_keys;
        pub(crate) mod table;

        pub(crate) mod admission {
            pub(crate) mod caps;
            pub(crate) mod policy;
        }
        pub(crate) mod check {
            pub(crate) mod cases;
            pub(crate) mod contract;
            pub(crate) mod keys;
        }
        pub(crate) mod cycle {
            pub(crate) mod keys;
        }
        pub(crate) mod limits {
            pub(crate) mod keys;
            pub(crate) mod sizing;
        }
        pub(crate) mod overrun {
            pub(crate) mod keys;
            pub(crate) mod model;
        }
        pub(crate) mod track {
            pub(crate) mod keys;
        }
        pub(crate) mod traffic {
            pub(crate) mod keys;
            pub(crate) mod model;
        }
        pub(crate) mod watch {
            pub(crate) mod keys;
        }
    }
}
use pure::*;

mod seeded;
mod stand_ins;
mod unwind;

mod admissions;
mod allocators;
mod check;
mod code_maps;
mod commands;
mod cq_rings;
mod driver_table;
mod exchanges;
mod figures;
pub mod fuzzed;
mod icm;
mod injection;
mod input;
mod judges;
mod layouts;
mod limits;
mod numbers;
mod reports;
mod samples;
mod symbols;
mod tables;
mod takers;
mod traffic;
mod wait;
