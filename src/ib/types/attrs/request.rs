// SPDX-License-Identifier: GPL-2.0

//! The arguments of one create.

use super::{Field, Object, ObjectAttrs, QpType, Receives};
use crate::util::text::Named;

/// The sort and the sizes of an object that is to be created.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CreateRequest {
    /// The sort of object.
    pub(crate) object: Object,
    /// Its type, if it is a QP.
    pub(crate) qp_type: QpType,
    /// Its sizes.
    pub(crate) attrs: ObjectAttrs,
}

impl CreateRequest {
    /// Returns the request for an `object` of these sizes. Its QPs, if it has any, are RC.
    pub(crate) fn new(object: Object, attrs: ObjectAttrs) -> Self {
        Self {
            object,
            qp_type: QpType::Rc,
            attrs,
        }
    }

    /// Returns the value of `field`.
    pub(crate) fn get(&self, field: Field) -> u32 {
        self.attrs.get(field)
    }

    /// Returns the request with `field` set to `value`.
    pub(crate) fn with(self, field: Field, value: u32) -> Self {
        let attrs = self.attrs.with(field, value);
        Self { attrs, ..self }
    }

    /// Returns the fields that mean something for it.
    pub(crate) fn fields(&self) -> impl DoubleEndedIterator<Item = Field> + Clone {
        let has_mrs = self.object == Object::Qp && self.attrs.mrs > 0;
        let has_receives = self.attrs.receives != Receives::None;
        let own = Field::of(self.object);
        let fields = Field::ALL.iter().copied();
        fields.filter(move |field| match field {
            Field::Pages | Field::Mrs if has_mrs => true,
            Field::RecvWr | Field::RecvSge if !has_receives => false,
            _ => own.contains(field),
        })
    }

    /// Returns the fields that are above their minimum.
    pub(crate) fn raised_fields(self) -> impl DoubleEndedIterator<Item = Field> + Clone {
        let fields = self.fields();
        fields.filter(move |&field| self.get(field) > field.min_value())
    }

    /// Returns the request with every field at its minimum.
    pub(crate) fn smallest(self) -> Self {
        let attrs = ObjectAttrs {
            mr_type: self.attrs.mr_type,
            receives: self.attrs.receives,
            ..ObjectAttrs::MIN
        };
        Self { attrs, ..self }
    }
}
