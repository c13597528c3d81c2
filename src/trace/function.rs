// SPDX-License-Identifier: GPL-2.0

//! A function that can be hooked, and a call to it.

use crate::util::{
    btf::{Argument, Types},
    error::DetailedError,
};
use kernel::prelude::*;

/// How many arguments a hook at the return delivers.
pub(super) const MAX_ARGUMENTS: usize = 8;
/// How many a hook at the entry does.
const MAX_ENTRY_ARGUMENTS: usize = 5;

const MAX_ERRNO: c_int = 4095;

/// The name of a function, as `module:function`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Function(pub(crate) &'static CStr);

impl Function {
    /// Returns the name without the module.
    pub(crate) fn name(self) -> &'static str {
        let Self(symbol) = self;
        let symbol = symbol.to_str().unwrap_or_default();
        symbol.rsplit(':').next().unwrap_or_default()
    }

    /// Returns the name of the module.
    pub(crate) fn module(self) -> &'static str {
        let Self(symbol) = self;
        let parts = symbol.to_str().unwrap_or_default().split_once(':');
        parts.map_or("", |(module, _)| module)
    }

    /// Finds the arguments called `names` in the `types` of the function's module. It must
    /// return an `int`.
    pub(crate) fn arguments<const N: usize>(
        self,
        types: &Types<'_>,
        names: [&str; N],
    ) -> Result<[Argument; N], DetailedError> {
        types.arguments(self.name(), names, MAX_ARGUMENTS)
    }

    /// Like [`Self::arguments`], for a hook at the entry. The function may return anything.
    pub(crate) fn entry_arguments<const N: usize>(
        self,
        types: &Types<'_>,
        names: [&str; N],
    ) -> Result<[Argument; N], DetailedError> {
        types.parameters(self.name(), names, MAX_ENTRY_ARGUMENTS)
    }
}

/// A call that is returning.
pub(crate) struct Call<'a> {
    /// What was called.
    pub(crate) function: Function,
    /// What it returned.
    pub(crate) result: c_int,
    /// Where it returns to.
    pub(crate) site: usize,
    /// All that it returned.
    pub(super) register: usize,
    pub(super) arguments: &'a [usize; MAX_ARGUMENTS],
}

impl Call<'_> {
    /// Returns the errno of a function that returns an `int`, if it has failed.
    pub(crate) fn error(&self) -> Option<Error> {
        (-MAX_ERRNO..0)
            .contains(&self.result)
            .then(|| Error::from_errno(self.result))
    }

    /// The same for a function that returns a pointer.
    pub(crate) fn pointer_error(&self) -> Option<Error> {
        self.error()
            .filter(|_| self.register as isize == self.result as isize)
    }

    /// Returns an argument as it was passed.
    pub(crate) fn get(&self, argument: Argument) -> u64 {
        let register = self.arguments.get(argument.index).copied().unwrap_or(0);
        // The bits of a register above a narrow argument are undefined.
        register as u64 & u64::MAX >> (64 - 8 * argument.size.clamp(1, 8))
    }
}
