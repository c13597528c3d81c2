// SPDX-License-Identifier: GPL-2.0

//! Tests of the pure modules, built from the same files as the kernel module.
//!
//! `RDMASTRESS_EFFORT=100` tries a hundred times as many seeds.

// The kernel's build lints these files, by its own rules and with all their callers in sight.
#[allow(unused, clippy::all)]
#[path = "../../../src"]
mod pure {
    pub(crate) mod admission;
    pub(crate) mod allocator;
    pub(crate) mod btf;
    pub(crate) mod command;
    pub(crate) mod contract;
    pub(crate) mod drivers;
    pub(crate) mod latency;
    pub(crate) mod pagemap;
    pub(crate) mod random;
    pub(crate) mod refusal;
    pub(crate) mod report;
    pub(crate) mod shape;
    pub(crate) mod sizing;
    pub(crate) mod table;
    pub(crate) mod text;
    pub(crate) mod traffic;
    pub(crate) mod verdict;
}
use pure::*;

mod sys {
    pub(crate) use kernel::error::code as compat;
}

mod seeded;

mod admissions;
mod allocators;
mod commands;
mod contracts;
mod exchanges;
mod figures;
pub mod fuzzed;
mod icm;
mod input;
mod judges;
mod layouts;
mod limits;
mod numbers;
mod reports;
mod samples;
mod symbols;
mod tables;
