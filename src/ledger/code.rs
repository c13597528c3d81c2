// SPDX-License-Identifier: GPL-2.0

//! Finds the code of the RDMA stack on whose behalf the caller runs.

use crate::{
    trace::{
        code_map::{CodeMap, Role, Selection},
        modules::{self, ModuleAddress, ModuleEvent, ModuleSubscriber},
        stack::{self, Frames},
        StackWalker,
    },
    util::text::Text,
};
use kernel::{prelude::*, sync::Arc};

/// The modules of the RDMA stack, and a way to find them on the caller's stack.
pub(crate) struct RdmaCode {
    /// Where they are.
    pub(crate) map: Arc<CodeMap>,
    walker: StackWalker,
}

impl RdmaCode {
    /// Creates the map, which has no module until [`Self::read_modules`].
    pub(crate) fn new(selection: Selection) -> Result<Arc<Self>> {
        let code = Self {
            map: Arc::new(CodeMap::new(selection)?, GFP_KERNEL)?,
            walker: StackWalker::new()?,
        };
        Ok(Arc::new(code, GFP_KERNEL)?)
    }

    /// Maps the modules that are loaded now, for work on a device of `driver`.
    pub(super) fn of_driver(driver: Text) -> Result<Arc<Self>> {
        let mut selection = Selection::default();
        selection.drivers.push(driver, GFP_KERNEL)?;
        let code = Self::new(selection)?;
        code.read_modules()?;
        Ok(code)
    }

    /// Maps the modules that are loaded now.
    pub(super) fn read_modules(&self) -> Result {
        self.map.update(|loaded, _| {
            *loaded = modules::loaded()?;
            Ok(())
        })
    }

    /// Notes that `driver` has a device, so that the modules which it uses count as its helpers.
    pub(super) fn add_driver(&self, driver: Text) -> Result {
        if self.map.role_of(&driver) == Some(Role::Provider) {
            return Ok(());
        }
        self.map.update(|_, selection| {
            if !selection.drivers.contains(&driver) {
                selection.drivers.push(driver, GFP_KERNEL)?;
            }
            Ok(())
        })
    }

    /// Returns the stable address of the owner of what the caller allocates. Safe in any context.
    ///
    /// The kernel's own code, and a driver's helper modules, work for whoever calls them. Any other
    /// module, such as a file system below a storage target, answers for its own allocations.
    #[inline(never)]
    pub(super) fn owner(&self) -> Option<usize> {
        // The innermost module nearly always decides, which spares the rest of the walk.
        let innermost = self
            .walker
            .with_module_frames(1, |frames| self.map.place(*frames.first()?))?;
        if innermost.role != Role::Helper {
            return Some(innermost.address);
        }
        self.owner_and_consumer().map(|(owner, _)| owner)
    }

    /// Like [`Self::owner`], and tells whether a consumer is on the stack too, or is the owner.
    #[inline(never)]
    pub(super) fn owner_and_consumer(&self) -> Option<(usize, bool)> {
        self.walker
            .with_module_frames(StackWalker::MAX_FRAMES, |frames| {
                let mut places = frames.iter().map(|&frame| self.map.place(frame));
                let owner =
                    places.find(|place| place.is_none_or(|place| place.role != Role::Helper))??;
                let mut outwards = Iterator::chain([owner].into_iter(), places.flatten());
                let has_consumer = outwards.any(|place| place.role == Role::Consumer);
                Some((owner.address, has_consumer))
            })
    }

    /// Returns the stable address of `site`, if that is in a followed module. Safe in any context.
    #[inline(always)]
    pub(super) fn followed(&self, site: usize) -> Option<usize> {
        let place = self.map.place(site)?;
        (place.role != Role::Helper).then_some(place.address)
    }

    /// Returns the caller's stack from `site` outwards, in stable addresses. Safe in any context.
    #[inline(never)]
    pub(super) fn stable_stack(&self, site: usize) -> Frames {
        let mut frames = stack::capture_context(site);
        for frame in &mut frames {
            *frame = self.map.stable(*frame);
        }
        frames
    }

    /// Returns a number other than 0 for the caller's stack, if a followed module is on that.
    /// A stack with a consumer on it has one only with `allows_consumers`.
    ///
    /// It goes by `salt`, by `site` and by the frames in the map. This is safe in any context.
    #[inline(never)]
    pub(super) fn stack_key(&self, site: usize, salt: u64, allows_consumers: bool) -> Option<u64> {
        let mix = |hash: u64, address: usize| {
            (hash.rotate_left(23) ^ address as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        self.walker
            .with_module_frames(StackWalker::MAX_FRAMES, |frames| {
                let mut key = mix(salt, self.map.stable(site));
                let mut is_followed = false;
                for place in frames.iter().filter_map(|&frame| self.map.place(frame)) {
                    if place.role == Role::Consumer && !allows_consumers {
                        return None;
                    }
                    key = mix(key, place.address);
                    is_followed |= place.role != Role::Helper;
                }
                is_followed.then_some(key | 1)
            })
    }

    fn apply(&self, event: ModuleEvent, module: ModuleAddress) -> Result {
        let name = module.name()?;
        if event == ModuleEvent::Going {
            self.map.keep_symbols(&name, false, || module.symbols())?;
        }
        self.map.update(|loaded, _| {
            loaded.retain(|other| other.name != name);
            if event == ModuleEvent::Going {
                return Ok(());
            }
            let mut module = module.read()?;
            // A module that has just become live still lists its init text.
            if let (ModuleEvent::Live, [_, init_text]) = (event, &mut module.code) {
                *init_text = 0..0;
            }
            Ok(loaded.push(module, GFP_KERNEL)?)
        })?;
        if event == ModuleEvent::Coming {
            self.map.keep_symbols(&name, true, || module.symbols())?;
        }
        Ok(())
    }
}

impl ModuleSubscriber for RdmaCode {
    fn module_event(&self, event: ModuleEvent, module: ModuleAddress) {
        if event == ModuleEvent::Coming {
            self.walker.clear();
        }
        if let Err(error) = self.apply(event, module) {
            // The map remembers the failure, which makes the track inconclusive.
            let _ = self.map.update(|_, _| Err(error));
        }
    }
}
