// SPDX-License-Identifier: GPL-2.0

//! Where each driver keeps its object numbers. Every name is checked against the module's BTF.
//!
//! A sort of object that a driver does not list is numbered by its firmware, or from a cache.

use crate::ib::{
    allocator::{
        Layout::{self, Counter, Ida, XArray},
        Step::{self, Container, Element, Pointer},
    },
    types::Object::{self, Ah, Cq, Mr, Pd, Qp, Srq},
};

/// The allocators of one driver.
pub(crate) struct Description {
    /// The module that registers the RDMA device.
    pub(crate) module: &'static str,
    /// The way from the `ib_device` to the driver's own structure, in that module's types.
    pub(crate) root: &'static [Step],
    /// The module that declares the rest, if it is another.
    pub(crate) core: Option<&'static str>,
    /// Each sort of object, with the way on to an allocator that it takes a number from.
    pub(crate) allocators: &'static [(Object, &'static [Step], Layout)],
    /// The sorts that need no number, unless an allocator is listed and the device has set it up.
    pub(crate) unnumbered: &'static [Object],
}

const fn bitmap(parent: &'static str, table: &'static str, bits: &'static str) -> Layout {
    Layout::Bitmap {
        parent,
        table,
        bits,
        marks_free: false,
    }
}

/// The form that mthca's allocator has, and those that descend from it.
const fn table(parent: &'static str) -> Layout {
    bitmap(parent, "table", "max")
}

const fn irdma(table: &'static str, bits: &'static str) -> Layout {
    bitmap("irdma_pci_f", table, bits)
}

/// The way to an allocator of erdma, by its `ERDMA_RES_TYPE_*`.
const fn erdma(index: u64) -> [Step; 1] {
    [Element("erdma_dev.res_cb", "erdma_resource_cb", index)]
}

const ERDMA_BITMAP: Layout = bitmap("erdma_resource_cb", "bitmap", "max_cap");
const MLX4_PRIV: Step = Container("mlx4_priv.dev", "mlx4_dev");
const MLX4_QPS: Step = Pointer("mlx4_priv.qp_table.bitmap_gen", "mlx4_bitmap");

/// The drivers whose allocators are in host memory.
#[rustfmt::skip]
pub(crate) const DESCRIPTIONS: &[Description] = &[
    Description {
        module: "bnxt_re",
        root: &[Container("bnxt_re_dev.ibdev", "ib_device")],
        core: None,
        allocators: &[(Pd, &[], Layout::Bitmap {
            parent: "bnxt_re_dev.qplib_res.pd_tbl",
            table: "tbl",
            bits: "max",
            marks_free: true,
        })],
        unnumbered: &[],
    },
    Description {
        module: "erdma",
        root: &[Container("erdma_dev.ibdev", "ib_device")],
        core: None,
        allocators: &[
            (Pd, &erdma(0), ERDMA_BITMAP),
            (Mr, &erdma(1), ERDMA_BITMAP),
            (Ah, &erdma(2), ERDMA_BITMAP),
            (Cq, &[], XArray("erdma_dev.cq_xa")),
            (Qp, &[], XArray("erdma_dev.qp_xa")),
        ],
        unnumbered: &[],
    },
    Description {
        module: "hfi1",
        root: &[Container("rvt_dev_info.ibdev", "ib_device")],
        core: None,
        allocators: &[
            (Pd, &[], Counter("rvt_dev_info.n_pds_allocated")),
            (Cq, &[], Counter("rvt_dev_info.n_cqs_allocated")),
            (Srq, &[], Counter("rvt_dev_info.n_srqs_allocated")),
            (Ah, &[], Counter("rvt_dev_info.n_ahs_allocated")),
        ],
        unnumbered: &[],
    },
    Description {
        module: "hns_roce_hw_v2",
        root: &[Container("hns_roce_dev.ib_dev", "ib_device")],
        core: None,
        allocators: &[
            (Pd, &[], Ida("hns_roce_dev.pd_ida.ida")),
            (Mr, &[], Ida("hns_roce_dev.mr_table.mtpt_ida.ida")),
            (Srq, &[], Ida("hns_roce_dev.srq_table.srq_ida.ida")),
        ],
        unnumbered: &[Ah],
    },
    Description {
        module: "ib_mthca",
        root: &[Container("mthca_dev.ib_dev", "ib_device")],
        core: None,
        allocators: &[
            (Pd, &[], table("mthca_dev.pd_table.alloc")),
            (Cq, &[], table("mthca_dev.cq_table.alloc")),
            (Qp, &[], table("mthca_dev.qp_table.alloc")),
            (Srq, &[], table("mthca_dev.srq_table.alloc")),
            (Mr, &[], table("mthca_dev.mr_table.mpt_alloc")),
            // Only an adapter with memory of its own sets this up.
            (Ah, &[], table("mthca_dev.av_table.alloc")),
        ],
        unnumbered: &[Ah],
    },
    Description {
        module: "ionic_rdma",
        root: &[Container("ionic_ibdev.ibdev", "ib_device")],
        core: None,
        allocators: &[
            (Pd, &[], Ida("ionic_ibdev.inuse_pdid.inuse")),
            (Cq, &[], Ida("ionic_ibdev.inuse_cqid.inuse")),
            (Qp, &[], Ida("ionic_ibdev.inuse_qpid.inuse")),
            (Mr, &[], Ida("ionic_ibdev.inuse_mrid.inuse")),
            (Ah, &[], Ida("ionic_ibdev.inuse_ahid.inuse")),
        ],
        unnumbered: &[],
    },
    Description {
        module: "irdma",
        root: &[
            Container("irdma_device.ibdev", "ib_device"),
            Pointer("irdma_device.rf", "irdma_pci_f"),
        ],
        core: None,
        allocators: &[
            (Pd, &[], irdma("allocated_pds", "max_pd")),
            (Cq, &[], irdma("allocated_cqs", "max_cq")),
            (Qp, &[], irdma("allocated_qps", "max_qp")),
            (Srq, &[], irdma("allocated_srqs", "max_srq")),
            (Mr, &[], irdma("allocated_mrs", "max_mr")),
            (Ah, &[], irdma("allocated_ahs", "max_ah")),
        ],
        unnumbered: &[],
    },
    Description {
        module: "iw_cxgb4",
        root: &[Container("c4iw_dev.ibdev", "ib_device")],
        core: None,
        // The IDs of CQs and QPs go back to a list of their context, and not to the bitmap.
        allocators: &[
            (Pd, &[], table("c4iw_dev.rdev.resource.pdid_table")),
            (Srq, &[], table("c4iw_dev.rdev.resource.srq_table")),
            (Mr, &[], table("c4iw_dev.rdev.resource.tpt_table")),
        ],
        unnumbered: &[],
    },
    Description {
        module: "mlx4_ib",
        root: &[
            Container("mlx4_ib_dev.ib_dev", "ib_device"),
            Pointer("mlx4_ib_dev.dev", "mlx4_dev"),
        ],
        core: Some("mlx4_core"),
        // A virtual function sets up only the first, and asks its physical function for the rest.
        allocators: &[
            (Pd, &[MLX4_PRIV], table("mlx4_priv.pd_bitmap")),
            (Cq, &[MLX4_PRIV], table("mlx4_priv.cq_table.bitmap")),
            (Qp, &[MLX4_PRIV, MLX4_QPS], table("mlx4_bitmap")),
            (Srq, &[MLX4_PRIV], table("mlx4_priv.srq_table.bitmap")),
            (Mr, &[MLX4_PRIV], table("mlx4_priv.mr_table.mpt_bitmap")),
        ],
        unnumbered: &[Ah],
    },
    Description {
        module: "rdma_rxe",
        root: &[Container("rxe_dev.ib_dev", "ib_device")],
        core: None,
        // A create needs both an index and room under the pool's limit.
        allocators: &[
            (Pd, &[], XArray("rxe_dev.pd_pool.xa")),
            (Pd, &[], Counter("rxe_dev.pd_pool.num_elem.counter")),
            (Cq, &[], XArray("rxe_dev.cq_pool.xa")),
            (Cq, &[], Counter("rxe_dev.cq_pool.num_elem.counter")),
            (Qp, &[], XArray("rxe_dev.qp_pool.xa")),
            (Qp, &[], Counter("rxe_dev.qp_pool.num_elem.counter")),
            (Srq, &[], XArray("rxe_dev.srq_pool.xa")),
            (Srq, &[], Counter("rxe_dev.srq_pool.num_elem.counter")),
            (Mr, &[], XArray("rxe_dev.mr_pool.xa")),
            (Mr, &[], Counter("rxe_dev.mr_pool.num_elem.counter")),
            (Ah, &[], XArray("rxe_dev.ah_pool.xa")),
            (Ah, &[], Counter("rxe_dev.ah_pool.num_elem.counter")),
        ],
        unnumbered: &[],
    },
    Description {
        module: "siw",
        root: &[Container("siw_device.base_dev", "ib_device")],
        core: None,
        allocators: &[
            (Pd, &[], Counter("siw_device.num_pd.counter")),
            (Cq, &[], Counter("siw_device.num_cq.counter")),
            (Qp, &[], Counter("siw_device.num_qp.counter")),
            (Qp, &[], XArray("siw_device.qp_xa")),
            (Srq, &[], Counter("siw_device.num_srq.counter")),
            (Mr, &[], Counter("siw_device.num_mr.counter")),
            (Mr, &[], XArray("siw_device.mem_xa")),
        ],
        unnumbered: &[],
    },
];
