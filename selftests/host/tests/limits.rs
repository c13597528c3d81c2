// SPDX-License-Identifier: GPL-2.0

//! `limits`: its keys, and its search and diagnosis against fake devices.

mod count;
pub(crate) mod device;
mod diagnosis;
mod keys;
mod survey;
