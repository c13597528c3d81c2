// SPDX-License-Identifier: GPL-2.0

//! The keys of the commands that connect, the model of `overrun`, and the choice of a path.

mod keys;
mod overflow;
mod path;
