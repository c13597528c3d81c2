// SPDX-License-Identifier: GPL-2.0

//! Checks that the loaded RDMA core is the one whose headers the module was built against.
//!
//! A vendor's stack exports the same names with other structures behind them. Without
//! `CONFIG_MODVERSIONS` the kernel does not notice, and the first verb would corrupt memory.

use crate::{
    sys::{
        c,
        layout::{is_out_of_tree, Layouts},
    },
    util::error::{error, DetailedError},
};
use core::mem::{offset_of, size_of};
use kernel::prelude::*;

/// A structure's name and size, and the path and offset of one of its last members.
struct Structure(&'static str, usize, &'static str, usize);

macro_rules! structures {
    ($($name:ident . $member:ident)+) => {
        &[$(Structure(
            stringify!($name),
            size_of::<c::$name>(),
            concat!(stringify!($name), ".", stringify!($member)),
            offset_of!(c::$name, $member),
        )),+]
    };
}

const MODULES: [(&str, &[Structure]); 2] = [
    (
        "ib_core",
        structures! {
            ib_device_ops.size_ib_qp ib_device_attr.max_sgl_rd ib_device.attrs
            ib_port_attr.port_cap_flags2 ib_gid_attr.port_num ib_client.client_id
            ib_pd.res ib_cq.res ib_qp.res ib_srq.res ib_mr.res ib_ah.sgid_attr
            ib_cq_init_attr.flags ib_qp_init_attr.source_qpn ib_qp_attr.rate_limit
            ib_srq_init_attr.ext rdma_ah_attr.ah_flags
            ib_send_wr.ex ib_recv_wr.num_sge ib_wc.network_hdr_type
        },
    ),
    (
        "rdma_cm",
        structures! { rdma_cm_id.port_num rdma_cm_event.param rdma_conn_param.qkey },
    ),
];

/// Fails if the layouts differ, or if a module from outside the kernel's tree hides its own.
pub(crate) fn check() -> Result<(), DetailedError> {
    let layouts = Layouts::load();
    for (module, structures) in MODULES {
        let types = layouts.as_ref().map_err(|it| it.errno);
        let types = match types.and_then(|it| it.of(module).map_err(|it| it.errno)) {
            Ok(types) => types,
            Err(ENOMEM) => return Err(ENOMEM.into()),
            Err(_) if !is_out_of_tree(module)? => continue,
            Err(_) => {
                return Err(error!(
                    ENOEXEC,
                    "{module} is not the kernel's own, and has no BTF to verify it by. If \
                     rdmastress was built against its headers (make RDMA_DIR=), load it with \
                     trust_core=1"
                ))
            }
        };
        for &Structure(name, size, path, offset) in structures {
            let theirs = types.member(name).zip(types.member(path));
            if theirs.map(|it| (it.0.size, it.1.offset)) != Some((size as u64, offset as u64)) {
                return Err(error!(
                    ENOEXEC,
                    "struct {name} of the loaded {module} is not the one that rdmastress was built \
                     for. Use the kernel's own RDMA stack, or build against the other's headers \
                     with make RDMA_DIR=/path/to/its/source"
                ));
            }
        }
    }
    Ok(())
}
