// SPDX-License-Identifier: GPL-2.0

//! The two regions of the model, made in each way that a process has.

use crate::{
    cmd::check::contract::{layout, AccessFlags, Region},
    pair::{Pair, Side},
    port::Port,
    trials::{grant, need, Outcome},
};
use rdmastress_verbs::{c, BindInfo, Memory, Mr, Mw, SendWr, Span};
use std::{fmt, ops::Range};

/// What the keys of a script stand for.
#[derive(Clone, Copy, PartialEq)]
pub enum Backing {
    Pinned,
    AtIova,
    Reregistered,
    Moved,
    OnDemand,
    /// Only the remote region is a window. Its MR is all of the memory.
    Window(c::ibv_mw_type),
    ZeroBasedWindow,
}

impl Backing {
    pub const ALL: [Self; 8] = [
        Self::Pinned,
        Self::AtIova,
        Self::Reregistered,
        Self::Moved,
        Self::OnDemand,
        Self::Window(c::IBV_MW_TYPE_1),
        Self::Window(c::IBV_MW_TYPE_2),
        Self::ZeroBasedWindow,
    ];

    pub fn window_type(self) -> Option<c::ibv_mw_type> {
        match self {
            Self::Window(mw_type) => Some(mw_type),
            Self::ZeroBasedWindow => Some(c::IBV_MW_TYPE_2),
            _ => None,
        }
    }
}

impl fmt::Display for Backing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pinned => f.write_str("user MRs"),
            Self::AtIova => f.write_str("MRs at another address"),
            Self::Reregistered => f.write_str("MRs re-registered for their PD and rights"),
            Self::Moved => f.write_str("MRs re-registered for their memory"),
            Self::OnDemand => f.write_str("on-demand MRs"),
            Self::Window(mw_type) => write!(f, "a window of type {mw_type}"),
            Self::ZeroBasedWindow => f.write_str("a zero-based window"),
        }
    }
}

/// The memory of the scripts.
pub struct Arena {
    pub memory: Memory,
    /// All of it in each PD, where a kernel consumer has the PD's DMA key.
    pub mrs: [Mr; 2],
}

impl Arena {
    pub fn new(port: &Port, is_on_demand: bool) -> Outcome<Self> {
        const NEEDED: u32 = c::IBV_ODP_SUPPORT_SEND
            | c::IBV_ODP_SUPPORT_RECV
            | c::IBV_ODP_SUPPORT_WRITE
            | c::IBV_ODP_SUPPORT_READ;
        need(!is_on_demand || port.pages_on_demand(NEEDED))?;
        let memory = Memory::new(layout::BYTES)?;
        let access =
            c::IBV_ACCESS_LOCAL_WRITE | (c::IBV_ACCESS_ON_DEMAND * u32::from(is_on_demand));
        let register = |pd| grant("ibv_reg_mr", Mr::new(pd, Span::all(&memory), access));
        let mrs = [register(&port.pd)?, register(&port.other_pd)?];
        Ok(Self { memory, mrs })
    }

    /// Gives the memory new pages with the same contents, which the device has to notice.
    fn replace_pages(&self) -> Outcome {
        let mut contents = vec![0; layout::BYTES];
        self.memory.read(0, &mut contents)?;
        self.memory.discard()?;
        Ok(self.memory.write(0, &contents)?)
    }
}

/// How requests name a region. This outlives the region, for requests that must fail.
#[derive(Clone, Copy)]
pub struct Keys {
    pub lkey: u32,
    pub rkey: u32,
    /// The address of the region's first byte.
    pub start: u64,
}

/// Returns a key that no region has, given one that is in use.
pub fn wrong_key(key: u32) -> u32 {
    key ^ 0x0005_5500
}

fn extent(region: Region) -> Range<usize> {
    match region {
        Region::Remote => layout::REMOTE,
        Region::Local => layout::LOCAL,
    }
}

#[derive(Default)]
struct Slot {
    mr: Option<Mr>,
    window: Option<Mw>,
    is_bound: bool,
    keys: Option<Keys>,
}

pub struct Regions<'a> {
    pair: &'a Pair<'a>,
    pub arena: &'a Arena,
    backing: Backing,
    has_atomics: bool,
    remote: Slot,
    local: Slot,
}

impl<'a> Regions<'a> {
    pub fn new(pair: &'a Pair<'a>, arena: &'a Arena, backing: Backing, has_atomics: bool) -> Self {
        Self {
            pair,
            arena,
            backing,
            has_atomics,
            remote: Slot::default(),
            local: Slot::default(),
        }
    }

    fn slot(&mut self, region: Region) -> &mut Slot {
        match region {
            Region::Remote => &mut self.remote,
            Region::Local => &mut self.local,
        }
    }

    pub fn keys(&mut self, region: Region) -> Keys {
        let [mr, _] = &self.arena.mrs;
        let unused = Keys {
            lkey: wrong_key(mr.lkey()),
            rkey: wrong_key(mr.rkey()),
            start: self.arena.memory.address(extent(region).start),
        };
        self.slot(region).keys.unwrap_or(unused)
    }

    /// Returns the QP that binds a window, which has to be in the window's PD.
    fn binder(&self) -> &'a Side {
        if self.pair.setup.other_pd {
            &self.pair.a
        } else {
            &self.pair.b
        }
    }

    fn remote_rights(&self, flags: AccessFlags) -> c::ibv_access_flags {
        let writes = flags != AccessFlags::ReadOnly;
        let rights = [
            (c::IBV_ACCESS_REMOTE_WRITE, writes),
            (c::IBV_ACCESS_REMOTE_READ, flags != AccessFlags::NoRead),
            (
                c::IBV_ACCESS_REMOTE_ATOMIC,
                self.has_atomics && writes && flags != AccessFlags::NoAtomic,
            ),
        ];
        rights
            .iter()
            .map(|&(right, has)| right * u32::from(has))
            .sum()
    }

    /// Makes `region` valid with just these rights, whatever it was before.
    pub fn register(&mut self, region: Region, flags: AccessFlags) -> Outcome {
        let remote_rights = self.remote_rights(flags);
        if let (Region::Remote, Some(mw_type)) = (region, self.backing.window_type()) {
            return self.bind(mw_type, remote_rights);
        }
        let access =
            remote_rights | (c::IBV_ACCESS_LOCAL_WRITE * u32::from(flags != AccessFlags::ReadOnly));
        let Port { pd, other_pd, .. } = self.pair.port;
        let arena = self.arena;
        let extent = extent(region);
        let span = Span {
            memory: &arena.memory,
            offset: extent.start,
            bytes: extent.len(),
        };
        // The offset within a page has to stay.
        let start = span.address() ^ (u64::from(self.backing == Backing::AtIova) << 52);
        let reregister = |mr: Mr, pd, span| {
            grant("ibv_rereg_mr", mr.reregister(pd, span, Some(access))).map(|()| mr)
        };
        let mr = match (self.backing, self.slot(region).mr.take()) {
            (Backing::Reregistered, Some(mr)) => reregister(mr, None, None),
            (Backing::Reregistered, None) => reregister(
                Mr::new(other_pd, span, c::IBV_ACCESS_LOCAL_WRITE)?,
                Some(pd),
                None,
            ),
            (Backing::Moved, _) => reregister(
                Mr::new(pd, Span::all(&Memory::new(1)?), 0)?,
                None,
                Some(span),
            ),
            (Backing::OnDemand, _) => {
                let mr = grant(
                    "ibv_reg_mr",
                    Mr::new(pd, span, access | c::IBV_ACCESS_ON_DEMAND),
                )?;
                arena.replace_pages().map(|()| mr)
            }
            _ => grant("ibv_reg_mr", Mr::at(pd, span, start, access)),
        }?;
        let slot = self.slot(region);
        slot.keys = Some(Keys {
            lkey: mr.lkey(),
            rkey: mr.rkey(),
            start,
        });
        slot.mr = Some(mr);
        Ok(())
    }

    fn bind(&mut self, mw_type: c::ibv_mw_type, access: c::ibv_access_flags) -> Outcome {
        let port = self.pair.port;
        need(port.has_windows(mw_type))?;
        if mw_type == c::IBV_MW_TYPE_2 && self.remote.is_bound {
            self.invalidate(Region::Remote)?;
        }
        let memory = &self.arena.memory;
        let register = || {
            Mr::new(
                &port.pd,
                Span::all(memory),
                c::IBV_ACCESS_LOCAL_WRITE | c::IBV_ACCESS_MW_BIND,
            )
        };
        let mr = grant(
            "ibv_reg_mr",
            self.remote.mr.take().map_or_else(register, Ok),
        )?;
        let allocate = || Mw::new(&port.pd, mw_type);
        let window = grant(
            "ibv_alloc_mw",
            self.remote.window.take().map_or_else(allocate, Ok),
        )?;

        let is_zero_based = self.backing == Backing::ZeroBasedWindow;
        let info = BindInfo {
            mr: &mr,
            address: memory.address(layout::REMOTE.start),
            bytes: layout::REMOTE.len() as u64,
            access: access | (c::IBV_ACCESS_ZERO_BASED * u32::from(is_zero_based)),
        };
        let posted = window.bind(&self.binder().qp, 0, info);
        // No device says whether it has these.
        need(posted.is_ok() || !is_zero_based)?;
        self.binder().succeeds(posted)?;
        let keys = Keys {
            lkey: mr.lkey(),
            rkey: window.rkey(),
            start: info.address * u64::from(!is_zero_based),
        };
        self.remote = Slot {
            mr: Some(mr),
            window: Some(window),
            is_bound: true,
            keys: Some(keys),
        };
        Ok(())
    }

    /// Makes the keys of `region` invalid. Only a window outlives that.
    pub fn invalidate(&mut self, region: Region) -> Outcome {
        let binder = self.binder();
        let mw_type = self.backing.window_type();
        let slot = self.slot(region);
        let (Some(window), Some(mr)) = (&slot.window, &slot.mr) else {
            self.deregister(region);
            return Ok(());
        };
        slot.is_bound = false;
        let posted = if mw_type == Some(c::IBV_MW_TYPE_1) {
            window.bind(
                &binder.qp,
                0,
                BindInfo {
                    mr,
                    address: 0,
                    bytes: 0,
                    access: 0,
                },
            )
        } else {
            binder
                .qp
                .post_send(&[local_invalidate(window.rkey())])
                .map_err(Into::into)
        };
        binder.succeeds(posted).map(drop)
    }

    /// Notes that a message is on its way to invalidate the window.
    pub fn on_remote_invalidation(&mut self) {
        self.remote.is_bound = false;
    }

    pub fn deregister(&mut self, region: Region) {
        let slot = self.slot(region);
        *slot = Slot {
            keys: slot.keys,
            ..Slot::default()
        };
    }
}

pub fn local_invalidate(rkey: u32) -> SendWr<'static> {
    SendWr {
        opcode: c::IBV_WR_LOCAL_INV,
        flags: c::IBV_SEND_SIGNALED,
        invalidate_rkey: rkey,
        ..SendWr::default()
    }
}
