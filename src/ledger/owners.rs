// SPDX-License-Identifier: GPL-2.0

//! The restrack ledger of a track: who holds the objects of every device, and since when.
//!
//! An owner whose objects keep growing is a finding. The objects' ages tell the other ledgers
//! which allocations still belong to something.

mod ages;

use super::{
    analysis::{tracked::TrackState, trend, Assessment, Merge, Readings, RunState},
    census::{for_each_object, HeldType},
    code::RdmaCode,
    interface::Levels,
    known_leaks::LeakSource,
    BoxedLedger, Ledger, ProvedLeak, RunSummary,
};
use crate::{
    ib::{Client, Owner, RestrackLayout},
    report::{record, Finding, Kind, Run},
    sys::{layout::Layouts, thread},
    util::{
        error::DetailedError,
        text::{display, Text},
    },
};
use ages::ObjectAges;
use kernel::{prelude::*, sync::Arc};

/// The most pairs of an owner's name and a type of object that are followed.
const MAX_HOLDINGS: usize = 1024;

/// One process's share of a [`Holding`], or the module's.
struct Member {
    owner: Owner,
    /// What it held at the first census that saw it, and at the one that is under way.
    initial: Option<i64>,
    current: i64,
}

/// The objects of one type that a module holds, or all the processes of one name.
struct Holding {
    /// A number that no other holding has had.
    id: u64,
    /// The one of `members` that had gained the most, when there last were any.
    owner: Owner,
    members: KVec<Member>,
    held_type: HeldType,
    counts: Readings,
    /// The count of the census that is under way.
    current: i64,
}

impl Holding {
    fn begin_census(&mut self) {
        self.current = 0;
        self.members
            .iter_mut()
            .for_each(|member| member.current = 0);
    }

    fn add(&mut self, owner: &Owner, count: i64) -> Result {
        self.current = self.current.saturating_add(count);
        match self
            .members
            .iter_mut()
            .find(|member| member.owner.pid == owner.pid)
        {
            Some(member) => member.current = member.current.saturating_add(count),
            None => {
                let member = Member {
                    owner: *owner,
                    initial: None,
                    current: count,
                };
                self.members.push(member, GFP_KERNEL)?;
            }
        }
        Ok(())
    }

    fn end_census(&mut self) {
        self.members.retain(|member| member.current > 0);
        let gains = self.members.iter_mut().map(|member| {
            let initial = *member.initial.get_or_insert(member.current);
            (member.current.saturating_sub(initial), member.owner)
        });
        if let Some((_, owner)) = gains.max_by_key(|(gain, _)| *gain) {
            self.owner = owner;
        }
    }

    fn judge(&self, state: &RunState) -> Assessment {
        // The objects are what is judged here, so they explain nothing. Nor are they a cache.
        let tracked = TrackState {
            objects_grow: false,
            ..state.tracked.unwrap_or_default()
        };
        tracked.judge_totals(self.counts.values(), 0, state)
    }

    /// Returns what was gained after the warm-up.
    fn growth(&self) -> u64 {
        let readings = self.counts.after(0).zip(self.counts.latest());
        readings.map_or(0, |(first, latest)| (latest - first).max(0).unsigned_abs())
    }

    fn finding(&self, summary: &RunSummary<'_>) -> Result<Finding> {
        // The owner may have started long after the track.
        let values = self.counts.values();
        let since = values
            .iter()
            .rposition(|value| Some(value) <= values.first())
            .unwrap_or(0);
        let (objects, _) = summary.work(since + 1..values.len());
        let rate = summary.rate(self.growth(), objects);
        let held = self.counts.latest();
        let finding = Finding::new(
            Kind::Growth,
            format_args!(
                "{} keeps creating {}: {rate} more per {}, and holds {}",
                self.owner,
                self.held_type.plural(),
                summary.noun(),
                held.unwrap_or(0),
            ),
        )?;
        let mut facts = record! {
            "owner": Text::of(self.owner.name()),
            "pid": self.owner.pid,
            "object": self.held_type.name(),
            "held": held,
        }?;
        let rate_key = if summary.is_timed() {
            "per_hour"
        } else {
            "per_repetition"
        };
        facts.set(rate_key, rate)?;
        Ok(finding.with_facts(facts))
    }
}

struct Owners {
    layout: RestrackLayout,
    code: Arc<RdmaCode>,
    /// Whether growth is a finding. The other ledgers need the ages either way.
    judges_growth: bool,
    holdings: KVVec<Holding>,
    next_id: u64,
    has_overflowed: bool,
    intervals: usize,
    ages: ObjectAges,
}

/// Opens the ledger, with room for so many `objects`.
pub(super) fn open(
    code: &Arc<RdmaCode>,
    objects: usize,
    judges_growth: bool,
) -> Result<BoxedLedger<Client>, DetailedError> {
    let layouts = Layouts::load()?;
    let owners = Owners {
        layout: RestrackLayout::new(&layouts)?,
        code: code.clone(),
        judges_growth,
        holdings: KVVec::new(),
        next_id: 0,
        has_overflowed: false,
        intervals: 0,
        ages: ObjectAges::new(&layouts, objects)?,
    };
    Ok(KBox::new(owners, GFP_KERNEL)?)
}

impl Owners {
    /// Counts the objects of every device into [`Holding::current`].
    fn take_census(&mut self, client: &Client) -> Result {
        self.holdings.iter_mut().for_each(Holding::begin_census);
        self.ages.begin_census(self.intervals)?;
        for restrack in client.restracks(self.layout)? {
            self.code.add_driver(restrack.driver()?)?;
            let is_whole = for_each_object(&restrack, &mut |object, held_type, pd_users| {
                thread::cond_resched();
                self.ages.record(object.entry);
                self.add(&object.owner, held_type, 1)?;
                self.add(&object.owner, HeldType::Ah, pd_users)
            })?;
            self.has_overflowed |= !is_whole;
        }
        self.holdings.iter_mut().for_each(Holding::end_census);
        self.ages.end_census()
    }

    fn add(&mut self, owner: &Owner, held_type: HeldType, count: i64) -> Result {
        if count == 0 {
            return Ok(());
        }
        let is_match = |holding: &&mut Holding| {
            holding.held_type == held_type && holding.owner.has_name_of(owner)
        };
        if let Some(holding) = self.holdings.iter_mut().find(is_match) {
            holding.add(owner, count)?;
        } else if self.holdings.len() < MAX_HOLDINGS {
            let mut holding = Holding {
                id: self.next_id,
                owner: *owner,
                held_type,
                counts: Readings::default(),
                members: KVec::new(),
                current: 0,
            };
            holding.add(owner, count)?;
            (0..self.intervals).try_for_each(|_| holding.counts.push(0))?;
            self.holdings.push(holding, GFP_KERNEL)?;
            self.next_id += 1;
        } else {
            self.has_overflowed = true;
        }
        Ok(())
    }

    fn judged_holdings(&self) -> impl Iterator<Item = &Holding> {
        self.holdings.iter().filter(|_| self.judges_growth)
    }

    fn has_lost_objects(&self) -> bool {
        self.has_overflowed || self.ages.has_overflowed()
    }
}

impl Ledger<Client> for Owners {
    fn begin_interval(&mut self, client: &Client, index: usize) -> Result {
        // The objects that exist by now are older than the track.
        if index == 0 {
            self.take_census(client)?;
        }
        Ok(())
    }

    fn end_interval(&mut self, client: &Client, _: u64, _: &RunState) -> Result {
        self.take_census(client)?;
        self.ages.end_interval()?;
        self.intervals += 1;
        for holding in self.holdings.iter_mut() {
            holding.counts.push(holding.current.max(0))?;
        }
        // An owner that has held nothing for the whole history makes room for others.
        self.holdings
            .retain(|holding| holding.counts.values().iter().any(|&count| count > 0));
        Ok(())
    }

    /// The counts are not revised, since an application that exits frees what it has piled up. The
    /// ages are, so that they stay in step with the allocations.
    fn read_idle(&mut self, client: &Client) -> Result<bool> {
        self.take_census(client).map(|()| false)
    }

    fn assess(&self, state: &RunState) -> Assessment {
        let baseline = if self.has_lost_objects() {
            Assessment::Inconclusive
        } else {
            Assessment::Pass
        };
        let assessments = self.judged_holdings().map(|holding| holding.judge(state));
        assessments.fold(baseline, Assessment::max)
    }

    fn merge_intervals(&mut self, merge: Merge) {
        self.intervals = merge.count(self.intervals);
        self.ages.merge(merge);
        for holding in self.holdings.iter_mut() {
            holding.counts.merge(merge);
        }
    }

    fn add_track_state(&self, state: &mut TrackState) {
        // AHs have no ages, so while they grow, anything could belong to one.
        let is_unknown = self.has_lost_objects()
            || self.holdings.iter().any(|holding| {
                let is_growing = || {
                    holding.current > holding.counts.after(0).unwrap_or(0)
                        && trend::may_be_rising(holding.counts.values())
                };
                holding.held_type == HeldType::Ah && is_growing()
            });
        state.with_objects = if is_unknown {
            u64::MAX
        } else {
            self.ages.intervals_with_objects()
        };
        let mut holdings = self.holdings.iter();
        state.has_processes =
            holdings.any(|holding| holding.held_type == HeldType::Context && holding.current > 0);
        // One owner's slow growth can be lost among the ups and downs of all objects.
        let mut counts = self.holdings.iter().map(|holding| holding.counts.values());
        state.objects_grow =
            is_unknown || self.ages.are_growing() || counts.any(trend::may_be_rising);
    }

    fn add_levels(&self, levels: &mut Levels) {
        let counts = self
            .holdings
            .iter()
            .map(|holding| holding.current.max(0).unsigned_abs());
        levels.objects = Some(counts.sum());
    }

    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        if self.has_lost_objects() {
            run.mark_inconclusive(
                "there were too many objects or owners to follow; mem= makes room for more objects",
            )?;
        }
        for holding in self.judged_holdings() {
            let objects = holding.held_type.plural();
            match holding.judge(&summary.state) {
                Assessment::Pass => (),
                Assessment::Fail => {
                    let name = display(|f| write!(f, "{objects} of {}", holding.owner.name()));
                    let leak = ProvedLeak {
                        name: &name,
                        sources: &[LeakSource::Holding(holding.id)],
                        finding: holding.finding(summary)?,
                        consequence: "growth is the owner's doing and no leak of the driver: the \
                                      objects and their memory go when it destroys them, or exits",
                    };
                    summary.report_leak(leak, run)?;
                }
                _ if holding.growth() == 0 => (),
                _ => run.mark_inconclusive(format_args!(
                    "{} holds {} more {objects} than after the warm-up; a longer track would tell \
                     whether they keep growing",
                    holding.owner,
                    holding.growth()
                ))?,
            }
        }
        Ok(())
    }
}
