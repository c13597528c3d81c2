// SPDX-License-Identifier: GPL-2.0

//! The state and the messages of `pingpong`, `bw` and `serve`.

mod bw;
mod diagnosis;
mod params;
mod pingpong;
mod stall;
mod wire;
