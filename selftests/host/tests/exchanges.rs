// SPDX-License-Identifier: GPL-2.0

//! The bookkeeping and the messages of `pingpong`, `bw`, `serve` and `overrun`.

mod keys;
mod overflow;
mod params;
mod path;
mod rally;
mod stream;
mod timeout;
mod wire;
