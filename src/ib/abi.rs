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

/// A structure as the headers declare it.
struct Structure {
    name: &'static str,
    size: usize,
    /// The path of one of its last members.
    path: &'static str,
    /// The offset of that member.
    offset: usize,
}

macro_rules! structures {
    ($($name:ident . $member:ident)+) => {
        &[$(Structure {
            name: stringify!($name),
            size: size_of::<c::$name>(),
            path: concat!(stringify!($name), ".", stringify!($member)),
            offset: offset_of!(c::$name, $member),
        }),+]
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

/// Fails if the layouts differ, or if a module from outside the kernel's tree has no BTF.
pub(crate) fn check() -> Result<(), DetailedError> {
    let layouts = Layouts::load();
    for (module, structures) in MODULES {
        let types = layouts.as_ref().map_err(|error| error.errno);
        let types = match types.and_then(|layouts| layouts.of(module).map_err(|error| error.errno))
        {
            Ok(types) => types,
            Err(ENOMEM) => return Err(ENOMEM.into()),
            // The kernel's own module matches the kernel's headers, with or without BTF.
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
        for &Structure {
            name,
            size,
            path,
            offset,
        } in structures
        {
            let loaded_size = types.member(name).map(|structure| structure.size);
            let loaded_offset = types.member(path).map(|member| member.offset);
            if loaded_size != Some(size as u64) || loaded_offset != Some(offset as u64) {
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
