// SPDX-License-Identifier: GPL-2.0

//! Finds members and arguments by name in BTF, a loaded module's description of its own types.
//!
//! The format is in `Documentation/bpf/btf.rst`. The kernel has a parser, but it does not export
//! enough of it.

use super::error::{error, DetailedError};
use core::ops::Range;
use kernel::prelude::*;

/// The magic number and the version.
const MAGIC: [u8; 3] = [0x9f, 0xeb, 1];
/// The most typedefs or anonymous members that are followed in a row.
const MAX_DEPTH: usize = 16;
const POINTER_SIZE: u64 = 8;

// The kinds of type.
const INT: u32 = 1;
const PTR: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FWD: u32 = 7;
const TYPEDEF: u32 = 8;
const VOLATILE: u32 = 9;
const CONST: u32 = 10;
const RESTRICT: u32 = 11;
const FUNC: u32 = 12;
const FUNC_PROTO: u32 = 13;
const VAR: u32 = 14;
const DATASEC: u32 = 15;
const FLOAT: u32 = 16;
const DECL_TAG: u32 = 17;
const TYPE_TAG: u32 = 18;
const ENUM64: u32 = 19;

/// Returns the 32-bit word at `index`.
fn word(bytes: &[u8], index: usize) -> Option<u32> {
    let bytes = bytes.get(index.checked_mul(4)?..)?;
    bytes.first_chunk().copied().map(u32::from_le_bytes)
}

/// The record of one type.
#[derive(Clone, Copy)]
struct Type<'a> {
    name: u32,
    kind: u32,
    has_bitfields: bool,
    /// A size or the id of another type, by kind.
    operand: u32,
    /// Members, parameters or the like, by kind.
    items: &'a [u8],
}

impl<'a> Type<'a> {
    const HEADER: usize = 12;

    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let info = word(bytes, 1)?;
        let kind = info >> 24 & 0x7f;
        let count = (info & 0xff_ffff) as usize;
        let length = match kind {
            PTR | FWD | TYPEDEF | VOLATILE | CONST | RESTRICT | FUNC | FLOAT | TYPE_TAG => 0,
            INT | VAR | DECL_TAG => 4,
            ARRAY => 12,
            ENUM | FUNC_PROTO => 8 * count,
            STRUCT | UNION | DATASEC | ENUM64 => 12 * count,
            _ => return None,
        };
        Some(Self {
            name: word(bytes, 0)?,
            kind,
            has_bitfields: info >> 31 == 1,
            operand: word(bytes, 2)?,
            items: bytes.get(Self::HEADER..Self::HEADER + length)?,
        })
    }

    fn size(self) -> Option<u64> {
        match self.kind {
            PTR => Some(POINTER_SIZE),
            INT | ENUM | ENUM64 | STRUCT | UNION => Some(self.operand.into()),
            _ => None,
        }
    }

    /// Returns the size of a number or a pointer that fits a register.
    fn scalar_size(self) -> Option<u64> {
        let size = self.size().filter(|size| (1..=8).contains(size));
        size.filter(|_| !matches!(self.kind, STRUCT | UNION))
    }
}

/// The BTF of the kernel or of one module.
pub(crate) struct Blob {
    bytes: KVVec<u8>,
    strings: Range<usize>,
    /// Where each type starts.
    types: KVVec<usize>,
}

impl Blob {
    /// Indexes `bytes`. Fails with `EINVAL` if they are not BTF of a known form.
    pub(crate) fn new(bytes: KVVec<u8>) -> Result<Self> {
        let section = |index: usize| {
            let start = word(&bytes, 1)? as usize + word(&bytes, index)? as usize;
            let range = start..start + word(&bytes, index + 1)? as usize;
            (bytes.starts_with(&MAGIC) && range.end <= bytes.len()).then_some(range)
        };
        // Words 2 and 3 of the header locate the types, and words 4 and 5 the strings.
        let (mut rest, strings) = section(2).zip(section(4)).ok_or(EINVAL)?;
        let mut types = KVVec::new();
        while !rest.is_empty() {
            let next = bytes.get(rest.clone()).and_then(Type::parse);
            types.push(rest.start, GFP_KERNEL)?;
            rest.start += Type::HEADER + next.ok_or(EINVAL)?.items.len();
        }
        Ok(Self {
            bytes,
            strings,
            types,
        })
    }

    fn get(&self, index: usize) -> Option<Type<'_>> {
        Type::parse(self.bytes.get(*self.types.get(index)?..)?)
    }

    fn all(&self) -> impl Iterator<Item = Type<'_>> {
        (0..self.types.len()).filter_map(|index| self.get(index))
    }
}

/// Where a member lies in its structure. An array stands for its first element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Member {
    /// Bytes from the start of the structure.
    pub(crate) offset: u64,
    /// The bytes of one element.
    pub(crate) size: u64,
    /// The number of elements.
    pub(crate) length: u64,
}

/// Which argument of a function something is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Argument {
    /// Its position.
    pub(crate) index: usize,
    /// Its bytes. The rest of its register is undefined.
    pub(crate) size: u64,
}

/// The types of a module, which continue those of the kernel.
pub(crate) struct Types<'a> {
    module: &'static str,
    kernel: &'a Blob,
    own: Blob,
}

impl<'a> Types<'a> {
    /// Joins the BTF of `module` to that of the kernel.
    pub(crate) fn new(module: &'static str, kernel: &'a Blob, own: Blob) -> Self {
        Self {
            module,
            kernel,
            own,
        }
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        // A module's string offsets and type IDs continue those of the kernel.
        let (blob, offset) = match (offset as usize).checked_sub(self.kernel.strings.len()) {
            Some(offset) => (&self.own, offset),
            None => (self.kernel, offset as usize),
        };
        let text = blob
            .bytes
            .get(blob.strings.start + offset..blob.strings.end);
        let rest = text.and_then(|text| text.strip_prefix(name.as_bytes()));
        rest.is_some_and(|rest| rest.first() == Some(&0))
    }

    /// Returns the type `id`, without its typedefs and qualifiers.
    fn resolve(&self, mut id: u32) -> Option<Type<'_>> {
        for _ in 0..MAX_DEPTH {
            let index = (id as usize).checked_sub(1)?;
            let found = match index.checked_sub(self.kernel.types.len()) {
                Some(index) => self.own.get(index)?,
                None => self.kernel.get(index)?,
            };
            match found.kind {
                TYPEDEF | VOLATILE | CONST | RESTRICT | TYPE_TAG => id = found.operand,
                _ => return Some(found),
            }
        }
        None
    }

    /// Returns what `pointer` points to, if it is one.
    fn target(&self, pointer: Type<'_>) -> Option<Type<'_>> {
        self.resolve(pointer.operand)
            .filter(|_| pointer.kind == PTR)
    }

    fn find(&self, kind: u32, name: &str) -> Option<Type<'_>> {
        let mut all = Iterator::chain(self.own.all(), self.kernel.all());
        all.find(|candidate| candidate.kind == kind && self.is_named(candidate.name, name))
    }

    /// Returns the offset and type of a member of `parent`, or of an anonymous member of it.
    fn child(&self, parent: Type<'_>, name: &str, depth: usize) -> Option<(u64, Type<'_>)> {
        if !matches!(parent.kind, STRUCT | UNION) {
            return None;
        }
        parent.items.chunks_exact(12).find_map(|member| {
            let label = word(member, 0)?;
            let bits = word(member, 2)?;
            // A bit field cannot be read by its offset and size.
            if bits % 8 != 0 || parent.has_bitfields && bits >> 24 != 0 {
                return None;
            }
            let offset = u64::from(bits / 8);
            let member_type = self.resolve(word(member, 1)?)?;
            if label != 0 {
                return self.is_named(label, name).then_some((offset, member_type));
            }
            let (inner, member_type) = self.child(member_type, name, depth.checked_sub(1)?)?;
            Some((offset + inner, member_type))
        })
    }

    fn follow(&self, path: &str) -> Option<(Member, Type<'_>)> {
        let mut names = path.split('.');
        let mut current = self.find(STRUCT, names.next()?)?;
        let mut offset = 0;
        let mut length = 1;
        for name in names {
            let (inner, member_type) = self.child(current, name, MAX_DEPTH)?;
            offset += inner;
            (current, length) = match member_type.kind {
                ARRAY => (
                    self.resolve(word(member_type.items, 0)?)?,
                    word(member_type.items, 2)?,
                ),
                _ => (member_type, 1),
            };
        }
        let member = Member {
            offset,
            size: current.size()?,
            length: length.into(),
        };
        Some((member, current))
    }

    /// Finds whatever is at `path`, which may be just the name of a structure.
    pub(crate) fn member(&self, path: &str) -> Option<Member> {
        self.follow(path).map(|(member, _)| member)
    }

    fn checked(
        &self,
        path: &str,
        fits: impl Fn(Type<'_>) -> bool,
    ) -> Result<Member, DetailedError> {
        let module = self.module;
        match self.follow(path) {
            Some((member, member_type)) if fits(member_type) => Ok(member),
            Some(_) => Err(error!(EINVAL, "{path} has an unknown type in {module}")),
            None => Err(error!(ENOENT, "the BTF of {module} has no {path}")),
        }
    }

    /// Finds the structure of type `name` at a path such as `structure.member.member`.
    pub(crate) fn structure(&self, path: &str, name: &str) -> Result<Member, DetailedError> {
        self.checked(path, |member| {
            member.kind == STRUCT && self.is_named(member.name, name)
        })
    }

    /// Finds the pointer to a structure of type `name` at `path`.
    pub(crate) fn pointer(&self, path: &str, name: &str) -> Result<Member, DetailedError> {
        self.checked(path, |member| {
            let target = self.target(member);
            target.is_some_and(|target| self.is_named(target.name, name))
        })
    }

    /// Finds the pointer at `path`, whatever it points to.
    pub(crate) fn any_pointer(&self, path: &str) -> Result<Member, DetailedError> {
        self.checked(path, |member| member.kind == PTR)
    }

    /// Finds the pointer to pointers to structures of type `name` at `path`.
    pub(crate) fn pointer_to_pointers(
        &self,
        path: &str,
        name: &str,
    ) -> Result<Member, DetailedError> {
        self.checked(path, |member| {
            let target = self.target(member).and_then(|inner| self.target(inner));
            target.is_some_and(|target| self.is_named(target.name, name))
        })
    }

    /// Finds the number at `path`.
    pub(crate) fn number(&self, path: &str) -> Result<Member, DetailedError> {
        self.checked(path, |member| {
            member.kind != PTR && member.scalar_size().is_some()
        })
    }

    /// Finds the arguments called `names` among the first `max` of `function`, which must return
    /// an `int`.
    pub(crate) fn arguments<const N: usize>(
        &self,
        function: &str,
        names: [&str; N],
        max: usize,
    ) -> Result<[Argument; N], DetailedError> {
        let module = self.module;
        let prototype = self.find(FUNC, function);
        let prototype = prototype.and_then(|function| self.resolve(function.operand));
        let prototype = prototype.filter(|prototype| {
            let result = self.resolve(prototype.operand);
            prototype.kind == FUNC_PROTO
                && result.is_some_and(|result| result.kind == INT && result.operand == 4)
        });
        prototype.ok_or_else(|| error!(ENOENT, "the BTF of {module} has no int {function}()"))?;
        self.parameters(function, names, max)
    }

    /// Like [`Self::arguments`], for a function whose result does not matter.
    pub(crate) fn parameters<const N: usize>(
        &self,
        function: &str,
        names: [&str; N],
        max: usize,
    ) -> Result<[Argument; N], DetailedError> {
        let module = self.module;
        let prototype = self.find(FUNC, function);
        let prototype = prototype.and_then(|function| self.resolve(function.operand));
        let prototype = prototype
            .filter(|prototype| prototype.kind == FUNC_PROTO)
            .ok_or_else(|| error!(ENOENT, "the BTF of {module} has no {function}()"))?;

        // After an argument that is no scalar, positions no longer match registers.
        let parameters = prototype.items.chunks_exact(8).take(max).enumerate();
        let parameters = parameters.map_while(|(index, parameter)| {
            let size = self.resolve(word(parameter, 1)?)?.scalar_size()?;
            Some((word(parameter, 0)?, Argument { index, size }))
        });
        let mut arguments = [Argument { index: 0, size: 0 }; N];
        for (argument, name) in arguments.iter_mut().zip(names) {
            let found = parameters
                .clone()
                .find(|&(label, _)| self.is_named(label, name));
            let missing = || error!(ENOENT, "{function}() of {module} has no argument {name}");
            (_, *argument) = found.ok_or_else(missing)?;
        }
        Ok(arguments)
    }
}
