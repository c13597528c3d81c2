// SPDX-License-Identifier: GPL-2.0

//! The bookkeeping and the messages of `pingpong`, `bw` and `serve`.

mod keys;
mod rally;
mod stream;
mod wire;
