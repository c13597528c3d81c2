// SPDX-License-Identifier: GPL-2.0

//! Which functions of some modules have run.

use crate::util::text::Text;
use kernel::prelude::*;

/// A function that can be hooked.
pub(crate) struct FunctionCoverage {
    /// Its symbol.
    pub(crate) name: Text,
    /// Whether it was called.
    pub(crate) is_reached: bool,
}

/// The functions of one module.
pub(crate) struct ModuleCoverage {
    /// The module's name.
    pub(crate) name: Text,
    /// Its functions, in the order of its symbol table.
    pub(crate) functions: KVVec<FunctionCoverage>,
}

impl ModuleCoverage {
    /// Returns the names of the functions that were not called.
    pub(super) fn missed(&self) -> impl Iterator<Item = &Text> + Clone {
        let missed = self.functions.iter().filter(|one| !one.is_reached);
        missed.map(|function| &function.name)
    }

    /// Returns how many were called.
    pub(super) fn reached(&self) -> usize {
        self.functions.len() - self.missed().count()
    }

    fn is_same_build(&self, other: &Self) -> bool {
        let mut pairs = self.functions.iter().zip(&other.functions);
        self.functions.len() == other.functions.len() && pairs.all(|(a, b)| a.name == b.name)
    }
}

/// The coverage of several modules.
#[derive(Default)]
pub(crate) struct Coverage(KVVec<ModuleCoverage>);

impl Coverage {
    /// Adds what `module` has reached. Another build of a module replaces the earlier one.
    pub(crate) fn add(&mut self, module: ModuleCoverage) -> Result {
        match self.0.iter_mut().find(|known| known.name == module.name) {
            Some(known) if known.is_same_build(&module) => {
                let pairs = known.functions.iter_mut().zip(&module.functions);
                pairs.for_each(|(sum, function)| sum.is_reached |= function.is_reached);
            }
            Some(known) => *known = module,
            None => self.0.push(module, GFP_KERNEL)?,
        }
        Ok(())
    }

    /// Adds all that `other` has reached.
    pub(super) fn merge(&mut self, other: Self) -> Result {
        other.0.into_iter().try_for_each(|module| self.add(module))
    }

    /// Returns a copy.
    pub(crate) fn try_clone(&self) -> Result<Self> {
        let mut copy = Self::default();
        for module in &self.0 {
            let mut functions = KVVec::new();
            for function in &module.functions {
                let name = Text::of(&function.name)?;
                functions.push(FunctionCoverage { name, ..*function }, GFP_KERNEL)?;
            }
            let name = Text::of(&module.name)?;
            copy.add(ModuleCoverage { name, functions })?;
        }
        Ok(copy)
    }

    /// Returns the modules.
    pub(super) fn modules(&self) -> &[ModuleCoverage] {
        &self.0
    }
}
