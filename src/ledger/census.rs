// SPDX-License-Identifier: GPL-2.0

//! Who holds the objects of a device, by process and by module.
//!
//! A census takes no lock and no reference, so objects that come and go during it may be missed.

use crate::{
    ib::{types::Object, Device, ObjectInfo, Owner, Resource, Restrack, RestrackLayout},
    report::{record, Record, Value},
    util::{
        error::DetailedError,
        hash_table::Table,
        text::{display, joined, Named, Text},
    },
};
use core::{fmt, sync::atomic::Ordering::Relaxed};
use kernel::prelude::*;

/// The most processes and modules that are told apart.
const MAX_HOLDERS: usize = 8192;
/// The most objects of one type that are visited, since a busy consumer can keep ahead of a walk.
const MAX_VISITS: usize = 1 << 22;
/// A sentence names this many holders.
const NAMED_HOLDERS: usize = 3;
/// The table that goes with a refusal has this many.
const LISTED_HOLDERS: usize = 5;

/// A type of object that an owner can hold.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HeldType {
    /// One that restrack counts.
    Tracked(Resource),
    /// A process's handle on the device.
    Context,
    /// What uses a PD and is not in restrack. Those are mostly AHs.
    Ah,
}

impl HeldType {
    const ALL: [Self; 8] = [
        Self::Context,
        Self::Tracked(Resource::Pd),
        Self::Tracked(Resource::Cq),
        Self::Tracked(Resource::Qp),
        Self::Tracked(Resource::Mr),
        Self::Tracked(Resource::Srq),
        Self::Tracked(Resource::CmId),
        Self::Ah,
    ];

    /// Returns the type that `object` is counted as.
    pub(crate) fn of(object: Object) -> Option<Self> {
        match object {
            Object::Ah => Some(Self::Ah),
            Object::Conn => Some(Self::Tracked(Resource::Qp)),
            _ => Resource::of(object).map(Self::Tracked),
        }
    }

    /// Returns its name in reports.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Tracked(resource) => resource.name(),
            Self::Context => "ctx",
            Self::Ah => "ah",
        }
    }

    /// Returns the name of several such objects in messages.
    pub(crate) fn plural(self) -> &'static str {
        match self {
            Self::Tracked(Resource::Pd) => "PDs",
            Self::Tracked(Resource::Cq) => "CQs",
            Self::Tracked(Resource::Qp) => "QPs",
            Self::Tracked(Resource::Mr) => "MRs",
            Self::Tracked(Resource::Srq) => "SRQs",
            Self::Tracked(Resource::CmId) => "CM IDs",
            Self::Context => "device contexts",
            Self::Ah => "AHs or memory windows",
        }
    }

    /// Displays `count` such objects.
    fn counted(self, count: u64) -> impl fmt::Display {
        let noun = match self {
            _ if count != 1 => self.plural(),
            Self::Ah => "AH or memory window",
            _ => self.plural().trim_end_matches('s'),
        };
        display(move |f| write!(f, "{count} {noun}"))
    }
}

/// Calls `visit` with each object of `restrack`, its type, and what it adds to its owner's AHs.
///
/// Returns whether it came to the end of every list.
pub(super) fn for_each_object(
    restrack: &Restrack,
    visit: &mut dyn FnMut(&ObjectInfo, HeldType, i64) -> Result,
) -> Result<bool> {
    let mut is_whole = true;
    for held_type in HeldType::ALL {
        let resource = match held_type {
            HeldType::Tracked(resource) => Some(resource),
            HeldType::Context => None,
            HeldType::Ah => continue,
        };
        let mut objects = restrack.objects(resource);
        for object in objects.by_ref().take(MAX_VISITS).flatten() {
            // A PD's count of users includes those that restrack has.
            let pd_users = match resource {
                Some(Resource::Qp | Resource::Mr | Resource::Srq) => -1,
                _ => object.users.into(),
            };
            visit(&object, held_type, pd_users)?;
        }
        is_whole &= objects.next().is_none();
    }
    Ok(is_whole)
}

/// What one process or module holds.
pub(crate) struct Holder {
    /// Who that is.
    pub(crate) owner: Owner,
    /// In the order of [`HeldType::ALL`].
    counts: [i64; HeldType::ALL.len()],
}

impl Holder {
    fn add(&mut self, held_type: HeldType, count: i64) {
        let mut counts = self.counts.iter_mut().zip(HeldType::ALL);
        if let Some((total, _)) = counts.find(|(_, other)| *other == held_type) {
            *total = total.saturating_add(count);
        }
    }

    /// Returns how many objects of `held_type` it has, or else how many of all types.
    pub(crate) fn count(&self, held_type: Option<HeldType>) -> u64 {
        let counts = self.counts.iter().zip(HeldType::ALL);
        let wanted = counts.filter(|(_, other)| held_type.is_none_or(|wanted| wanted == *other));
        wanted.map(|(&count, _)| count.max(0).unsigned_abs()).sum()
    }

    /// Returns the facts that name it.
    pub(crate) fn identify(&self) -> Result<Record> {
        record! { "owner": Text::of(self.owner.name()), "pid": self.owner.pid }
    }

    /// Returns its row in a table of holders.
    pub(crate) fn describe(&self) -> Result<Record> {
        let mut row = self.identify()?;
        for held_type in HeldType::ALL {
            row.set(held_type.name(), self.count(Some(held_type)))?;
        }
        Ok(row)
    }

    /// Displays it with its objects of `held_type`, or else of the type that it has most of.
    fn display(&self, held_type: Option<HeldType>) -> impl fmt::Display + '_ {
        let types = HeldType::ALL.into_iter();
        let commonest = types.max_by_key(|&held_type| self.count(Some(held_type)));
        let shown = held_type.or(commonest).unwrap_or(HeldType::Context);
        let objects = shown.counted(self.count(Some(shown)));
        display(move |f| write!(f, "{} with {objects}", self.owner))
    }
}

/// The holders of one device's objects at one moment.
pub(crate) struct Census {
    holders: KVVec<Holder>,
    /// Whether some objects were left out, since there were too many of them or of their owners.
    pub(crate) is_partial: bool,
}

impl Census {
    /// Counts the objects of `device`, and calls `beat` at each, which may sleep.
    #[inline(never)]
    pub(crate) fn take(device: &Device, beat: &dyn Fn()) -> Result<Self, DetailedError> {
        let restrack = Restrack::open(device, RestrackLayout::of_core()?)?;
        let mut holders = KVVec::<Holder>::new();
        // From one more than a process's ID to its index in `holders`. Modules are few.
        let processes = Table::<1>::new(MAX_HOLDERS)?;
        let mut modules = KVec::new();
        let mut has_overflowed = false;
        let is_whole = for_each_object(&restrack, &mut |object, held_type, pd_users| {
            beat();
            let owner = &object.owner;
            let key = owner.pid.map(|pid| u64::from(pid) + 1);
            let is_owner = |&index: &usize| holders.get(index).is_some_and(|h| h.owner == *owner);
            let known = match key {
                Some(key) => processes.get(key).map(|[at]| at.load(Relaxed) as usize),
                None => modules.iter().copied().find(is_owner),
            };
            let index = known.unwrap_or(holders.len());
            if known.is_none() && index < MAX_HOLDERS {
                match key {
                    Some(key) => processes.insert(key, [index as u64]),
                    None => modules.push(index, GFP_KERNEL)?,
                }
                let holder = Holder {
                    owner: *owner,
                    counts: Default::default(),
                };
                holders.push(holder, GFP_KERNEL)?;
            }
            match holders.get_mut(index) {
                Some(holder) => {
                    holder.add(held_type, 1);
                    holder.add(HeldType::Ah, pd_users);
                }
                None => has_overflowed = true,
            }
            Ok(())
        })?;
        Ok(Self {
            holders,
            is_partial: has_overflowed || !is_whole,
        })
    }

    /// Returns every holder, in no particular order.
    pub(crate) fn holders(&self) -> &[Holder] {
        &self.holders
    }

    /// Returns how many objects of `held_type` they have together.
    pub(crate) fn total(&self, held_type: HeldType) -> u64 {
        let counts = self
            .holders
            .iter()
            .map(|holder| holder.count(Some(held_type)));
        counts.fold(0, u64::saturating_add)
    }

    /// Yields those that have objects of `held_type`, or else of any type, the largest first.
    ///
    /// Each step looks at all holders, so take only a few.
    pub(crate) fn largest(
        &self,
        held_type: Option<HeldType>,
    ) -> impl Iterator<Item = &Holder> + Clone {
        let mut last = (u64::MAX, usize::MAX);
        core::iter::from_fn(move || {
            let counts = self.holders.iter().map(|holder| holder.count(held_type));
            let ranks = counts.zip(0..);
            last = ranks.filter(|&rank| rank.0 > 0 && rank < last).max()?;
            self.holders.get(last.1)
        })
    }

    /// Adds to `facts` the table of the first few of [`Self::largest`].
    pub(crate) fn list_largest(&self, held_type: Option<HeldType>, facts: &mut Record) -> Result {
        let holders = self.largest(held_type).take(LISTED_HOLDERS);
        facts.set("holders", Value::list(holders.map(Holder::describe)))
    }

    /// Displays a sentence about the first few of [`Self::largest`].
    pub(crate) fn name_largest(&self, held_type: Option<HeldType>) -> impl fmt::Display + '_ {
        display(move |f| {
            let holders = self.largest(held_type).take(NAMED_HOLDERS);
            let names = joined(holders.clone().map(|h| h.display(held_type)), ", ");
            if self.is_partial {
                f.write_str("there are too many objects or holders to count them all; so far, ")?;
            }
            match holders.count() {
                0 => {
                    let objects = held_type.map_or("objects", HeldType::plural);
                    write!(f, "no consumer holds any {objects} now")
                }
                1 => write!(f, "the only holder is {names}"),
                _ => write!(f, "the largest holders are {names}"),
            }
        })
    }
}
