// SPDX-License-Identifier: GPL-2.0

//! The engine on fake memory, with a format and a driver that exist only here.

#![allow(clippy::arithmetic_side_effects, clippy::indexing_slicing)]

mod connected;
mod datagrams;
mod queues;
mod rig;
