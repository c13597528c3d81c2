// SPDX-License-Identifier: GPL-2.0

//! The keys of failure injection, which `check`, `cycle` and `track` share.

use crate::{
    parse::{optional, Args, Key, ValueType},
    util::error::{error, DetailedError},
};
use core::fmt;
use kernel::prelude::*;

pub(crate) const INJECT: Key = Key::flag(
    "inject",
    "fail each allocation, DMA mapping and firmware command in turn; needs force=1",
);
pub(crate) const SITE: Key = Key::new(
    "site",
    ValueType::NumberOrAll {
        max: u32::MAX as u64,
    },
    "the one site to fail, as a finding names it; all includes those that a quirk spares",
);
pub(crate) const CALL: Key = Key::number(
    "call",
    1,
    u16::MAX as u64,
    "which of a site's calls to fail; by default the first, and then the last",
);

/// What to fail.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Inject {
    /// The ID of the one site, or 0.
    pub(super) site: u32,
    /// The one call, or 0.
    pub(super) call: u16,
    /// Whether the sites that a quirk spares are failed too.
    pub(super) ignores_quirks: bool,
}

impl Inject {
    /// Returns the settings, if any of the keys asks for injection.
    pub(crate) fn new(args: &Args) -> Option<Self> {
        (args.flag(&INJECT) || args.has(&SITE) || args.has(&CALL)).then(|| Self {
            site: args.number(&SITE),
            call: args.number(&CALL),
            ignores_quirks: args.has(&SITE),
        })
    }

    /// Fails with `EPERM` if there are `settings`, and no `force`.
    pub(crate) fn allow(settings: Option<Self>, force: bool) -> Result<(), DetailedError> {
        if settings.is_some() && !force {
            return Err(error!(EPERM, "{}", Self::NEEDS_FORCE));
        }
        Ok(())
    }

    /// Why injection is refused.
    pub(crate) const NEEDS_FORCE: &str =
        "an injected failure can crash any driver; add force=1 to allow it";
}

/// Writes the keys, each after a space, so that parsing them gives the same settings.
impl fmt::Display for Inject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        optional(f, &INJECT, Some(1))?;
        match self.site {
            0 => optional(f, &SITE, self.ignores_quirks.then_some("all")),
            site => optional(f, &SITE, Some(format_args!("{site:#010x}"))),
        }?;
        optional(f, &CALL, Some(self.call).filter(|&call| call != 0))
    }
}
