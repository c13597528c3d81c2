// SPDX-License-Identifier: GPL-2.0

//! A stand-in for the kernel's unwinder and symbol table, with a few functions of a made-up driver.

use crate::{
    trace::{
        code_map::{CodeMap, Module, Selection},
        stack::{Frames, DEPTH},
    },
    util::text::Text,
};
use kernel::{prelude::*, sync::Arc};
use std::{cell::Cell, ops::Range};

const DRIVER_CODE: Range<usize> = 0x1000..0x2000;
pub(crate) const CREATE_QP: usize = 0x1100;
pub(crate) const MODIFY_QP: usize = 0x1200;
pub(crate) const POST_BUFFER: usize = 0x1300;
pub(crate) const FREE_BUFFER: usize = 0x1400;
pub(crate) const KMEMDUP: usize = 0x9000;

thread_local! {
    /// The function that has called the one which allocates, or 0.
    pub(crate) static CALLER: Cell<usize> = const { Cell::new(0) };
}

/// Returns a map that has the made-up driver.
pub(crate) fn code_map() -> Arc<CodeMap> {
    let map = CodeMap::new(Selection::default()).unwrap();
    map.update(|loaded, selection| {
        selection.drivers.push(Text::of("drv")?, GFP_KERNEL)?;
        let driver = Module {
            name: Text::of("drv")?,
            code: [DRIVER_CODE, 0..0],
            uses: KVec::new(),
        };
        Ok(loaded.push(driver, GFP_KERNEL)?)
    })
    .unwrap();
    Arc::new(map, GFP_KERNEL).unwrap()
}

pub(crate) fn capture_context(site: usize) -> Frames {
    let mut frames = [0; DEPTH];
    frames[..2].copy_from_slice(&[site, CALLER.get()]);
    frames
}

pub(crate) fn symbol(address: usize) -> Result<Text> {
    Text::of(match address {
        CREATE_QP => "drv_create_qp+0x10/0x80 [drv]",
        MODIFY_QP => "drv_modify_qp+0x10/0x80 [drv]",
        POST_BUFFER => "drv_post_buffer+0x10/0x80 [drv]",
        FREE_BUFFER => "drv_free_buffer+0x10/0x80 [drv]",
        KMEMDUP => "kmemdup+0x20/0x40",
        _ => "(unknown)",
    })
}
