// SPDX-License-Identifier: GPL-2.0

//! Reads registers of an adapter's firmware, for which there is no verb.

use super::Device;
use crate::sys::c;
use kernel::{error::to_result, prelude::*};

impl Device {
    /// Reads the access register `id`, which has `N` bytes. Fails with `EOPNOTSUPP` unless the
    /// device is a PCI function that `mlx5_core` drives.
    pub(crate) fn read_mlx5_register<const N: usize>(&self, id: u16) -> Result<[u8; N]> {
        let mut data = [0; N];
        // SAFETY: The device is valid by its invariant. The driver of its parent unregisters it
        // before it unbinds, and so stays bound meanwhile. `data` has `N` bytes.
        to_result(unsafe {
            c::rdmastress_mlx5_read_register(
                self.as_ptr(),
                id,
                data.as_mut_ptr().cast(),
                N as c_int,
            )
        })?;
        Ok(data)
    }
}
