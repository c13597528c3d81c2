// SPDX-License-Identifier: GPL-2.0

//! A shared pointer and a mutex, with the kernel's ways of creating them.

use crate::alloc::{AllocError, Flags};
use std::{ops::Deref, sync};

/// A reference-counted pointer.
pub struct Arc<T>(sync::Arc<T>);

impl<T> Arc<T> {
    pub fn new(value: T, flags: Flags) -> Result<Self, AllocError> {
        Self::pin_init(value, flags)
    }

    pub fn pin_init(value: T, _: Flags) -> Result<Self, AllocError> {
        Ok(Self(sync::Arc::new(value)))
    }
}

impl<T> Clone for Arc<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for Arc<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// A mutex that cannot be poisoned.
pub struct Mutex<T>(sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    pub fn lock(&self) -> sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

/// Creates a [`Mutex`].
#[macro_export]
macro_rules! new_mutex {
    ($value:expr) => {
        $crate::sync::Mutex::new($value)
    };
}
