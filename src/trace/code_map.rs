// SPDX-License-Identifier: GPL-2.0

//! Which code belongs to the RDMA stack, so that a probe can tell on whose behalf it was called.
//!
//! A module that is reloaded comes back at another address. So a place in a module is recorded as a
//! *stable address*, which consists of the module's slot in the map and an offset.

mod roles;

pub(crate) use roles::{Role, Selection, CORE_MODULES};

use super::stack::{self, Frames};
use crate::util::text::{text, Text};
use core::{
    ops::Range,
    sync::atomic::{
        AtomicU64, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The most modules that are followed.
pub(crate) const MAX_MODULES: usize = 96;
/// A module has two ranges of code: its text, and its init text while it is being loaded.
const RANGES: usize = 2;

// A range is one word, so that a probe never sees half of a change. From its low end, that has the
// role, the length in units, and the low bits of the first unit. Text starts on a page.
const ROLE_BITS: u32 = 2;
const LENGTH_BITS: u32 = 16;
const UNIT_BITS: u32 = 12;
const START_SHIFT: u32 = ROLE_BITS + LENGTH_BITS;

// A stable address has an offset, the index of a range, and this bit alone above those.
const OFFSET_BITS: u32 = LENGTH_BITS + UNIT_BITS;
const STABLE: usize = 1 << 48;

/// A module that is loaded.
pub(crate) struct Module {
    /// Its name.
    pub(crate) name: Text,
    /// Its text and its init text, either of which may be empty.
    pub(crate) code: [Range<usize>; RANGES],
    /// The names of the modules whose symbols it uses.
    pub(crate) uses: KVec<Text>,
}

/// A function of a module.
pub(crate) struct Symbol {
    /// Its name.
    pub(crate) name: Text,
    /// Its addresses.
    pub(crate) code: Range<usize>,
}

/// What is kept of a module for as long as the map lasts.
struct Slot {
    name: Text,
    role: Role,
    /// Its functions by stable address, for the code that the kernel no longer has.
    symbols: KVVec<Symbol>,
}

struct State {
    selection: Selection,
    loaded: KVVec<Module>,
    slots: KVec<Slot>,
    has_overflowed: bool,
}

impl State {
    fn loaded(&self, name: &str) -> Option<&Module> {
        self.loaded.iter().find(|module| &*module.name == name)
    }
}

/// A place in a module that the map has.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// Its stable address.
    pub(crate) address: usize,
    /// The role of the module.
    pub(crate) role: Role,
}

/// The code of the RDMA stack. Probes read it without a lock.
pub(crate) struct CodeMap {
    /// The ranges of each of [`State::slots`], and how many of these are in use.
    ranges: KVec<AtomicU64>,
    used_ranges: AtomicUsize,
    /// The lowest and the highest address that a range has ever had.
    bounds: (AtomicUsize, AtomicUsize),
    state: Arc<Mutex<State>>,
}

impl CodeMap {
    /// Creates a map with no module, which is to follow those of `selection`.
    pub(crate) fn new(selection: Selection) -> Result<Self> {
        let mut ranges = KVec::with_capacity(MAX_MODULES * RANGES, GFP_KERNEL)?;
        for _ in 0..MAX_MODULES * RANGES {
            ranges.push(AtomicU64::new(0), GFP_KERNEL)?;
        }
        let state = State {
            selection,
            loaded: KVVec::new(),
            slots: KVec::new(),
            has_overflowed: false,
        };
        Ok(Self {
            ranges,
            used_ranges: AtomicUsize::new(0),
            bounds: (AtomicUsize::new(usize::MAX), AtomicUsize::new(0)),
            state: Arc::pin_init(new_mutex!(state), GFP_KERNEL)?,
        })
    }

    /// Returns the place at `address`, if the map has its module. This is safe in any context.
    #[inline(always)]
    pub(crate) fn place(&self, address: usize) -> Option<Place> {
        // Nearly every allocation and free on the machine is in the kernel's own code.
        let (lowest, highest) = &self.bounds;
        if address < lowest.load(Relaxed) || address >= highest.load(Relaxed) {
            return None;
        }
        let unit = (address as u64 >> UNIT_BITS) << START_SHIFT >> START_SHIFT;
        let ranges = self.ranges.get(..self.used_ranges.load(Acquire))?;
        for (index, range) in ranges.iter().enumerate() {
            let range = range.load(Relaxed);
            let units = unit.wrapping_sub(range >> START_SHIFT);
            if units < (range >> ROLE_BITS) % (1 << LENGTH_BITS) {
                let offset = (units as usize) << UNIT_BITS | address % (1 << UNIT_BITS);
                return Some(Place {
                    address: STABLE | index << OFFSET_BITS | offset,
                    role: Role::from_bits(range % (1 << ROLE_BITS)),
                });
            }
        }
        None
    }

    /// Returns the stable address of `address`, or that itself if the map lacks its module.
    #[inline(always)]
    pub(crate) fn stable(&self, address: usize) -> usize {
        self.place(address).map_or(address, |place| place.address)
    }

    /// Lets `change` edit the loaded modules and the selection, and then maps them again.
    ///
    /// Other changes wait meanwhile.
    pub(crate) fn update(
        &self,
        change: impl FnOnce(&mut KVVec<Module>, &mut Selection) -> Result,
    ) -> Result {
        let state = &mut *self.state.lock();
        let result = change(&mut state.loaded, &mut state.selection);
        let assigned = Self::assign_slots(state);
        // Even after an error, the range of a module that has gone must not stay.
        for (slot, ranges) in state.slots.iter().zip(self.ranges.chunks(RANGES)) {
            let code = state.loaded(&slot.name).map(|module| module.code.clone());
            for (word, code) in ranges.iter().zip(code.unwrap_or_default()) {
                if !code.is_empty() {
                    self.bounds.0.fetch_min(code.start, Relaxed);
                    self.bounds.1.fetch_max(code.end, Relaxed);
                }
                let units = code.len().div_ceil(1 << UNIT_BITS) as u64;
                let length = units.min((1 << LENGTH_BITS) - 1);
                let start = code.start as u64 >> UNIT_BITS << START_SHIFT;
                word.store(start | length << ROLE_BITS | slot.role as u64, Relaxed);
            }
        }
        self.used_ranges.store(state.slots.len() * RANGES, Release);
        let result = result.and(assigned);
        state.has_overflowed |= result.is_err();
        result
    }

    fn assign_slots(state: &mut State) -> Result {
        for (module, role) in state.selection.roles(&state.loaded)? {
            let slots = &mut state.slots;
            if let Some(slot) = slots.iter_mut().find(|slot| slot.name == module.name) {
                slot.role = role;
            } else if slots.len() < MAX_MODULES {
                let slot = Slot {
                    name: Text::of(&module.name)?,
                    role,
                    symbols: KVVec::new(),
                };
                slots.push(slot, GFP_KERNEL)?;
            } else {
                state.has_overflowed = true;
            }
        }
        Ok(())
    }

    /// If the map has the loaded module called `name`, keeps the symbols that `read` returns.
    ///
    /// The kernel drops those of init text once a module is live, and the rest when it is unloaded.
    /// Unless the module `is_new`, what was kept as it was loaded stays.
    pub(crate) fn keep_symbols(
        &self,
        name: &str,
        is_new: bool,
        read: impl FnOnce() -> Result<KVVec<Symbol>>,
    ) -> Result {
        let mut state = self.state.lock();
        let slot = state.slots.iter_mut().find(|slot| &*slot.name == name);
        if let Some(slot) = slot.filter(|slot| is_new || slot.symbols.is_empty()) {
            slot.symbols = read()?;
            for Symbol { code, .. } in slot.symbols.iter_mut() {
                let start = self.stable(code.start);
                *code = start..start.saturating_add(code.len());
            }
        }
        Ok(())
    }

    /// Like [`stack::symbol`], for an address that may be a stable one.
    pub(crate) fn symbol(&self, address: usize) -> Result<Text> {
        if address / STABLE != 1 {
            return stack::symbol(address);
        }
        let index = (address - STABLE) >> OFFSET_BITS;
        let state = self.state.lock();
        let slot = state.slots.get(index / RANGES).ok_or(EINVAL)?;
        let mut symbols = slot.symbols.iter();
        if let Some(Symbol { name, code }) = symbols.find(|symbol| symbol.code.contains(&address)) {
            let offset = address - code.start;
            return text!("{name}+{offset:#x}/{:#x} [{}]", code.len(), slot.name);
        }
        let module = state.loaded(&slot.name);
        match module.and_then(|module| module.code.get(index % RANGES)) {
            Some(code) if !code.is_empty() => {
                stack::symbol(code.start.wrapping_add(address % (1 << OFFSET_BITS)))
            }
            _ => text!("(unknown) [{}]", slot.name),
        }
    }

    /// Like [`stack::symbols`], for frames that may be stable addresses.
    pub(crate) fn symbols(&self, frames: &Frames) -> Result<KVVec<Text>> {
        stack::symbols_by(frames, &|frame| self.symbol(frame))
    }

    /// Returns the role of the module called `name`, if it has ever been in the map.
    pub(crate) fn role_of(&self, name: &str) -> Option<Role> {
        let state = self.state.lock();
        let slot = state.slots.iter().find(|slot| &*slot.name == name);
        slot.map(|slot| slot.role)
    }

    /// Returns the names of the modules that have been followed.
    pub(crate) fn followed_modules(&self) -> Result<KVec<Text>> {
        let mut names = KVec::new();
        for slot in &self.state.lock().slots {
            if slot.role != Role::Helper {
                names.push(Text::of(&slot.name)?, GFP_KERNEL)?;
            }
        }
        Ok(names)
    }

    /// Returns the names of the drivers that have been selected.
    pub(crate) fn drivers(&self) -> Result<KVec<Text>> {
        let mut names = KVec::new();
        for name in &self.state.lock().selection.drivers {
            names.push(Text::of(name)?, GFP_KERNEL)?;
        }
        Ok(names)
    }

    /// Tells whether a module may have been left out, for lack of a slot or of memory.
    pub(crate) fn has_overflowed(&self) -> bool {
        self.state.lock().has_overflowed
    }
}
