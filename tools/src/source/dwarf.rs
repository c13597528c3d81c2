// SPDX-License-Identifier: GPL-2.0

//! Looks frames up in the symbols and the DWARF of one ELF file.
//!
//! A module has not been linked: each of its sections starts at address 0, and the addresses in its
//! DWARF are still relocations. So the sections are first given places, as the kernel's loader
//! would give them.

use super::Frame;
use addr2line::{
    gimli::{DwarfSections, EndianSlice, RunTimeEndian, SectionId},
    Context,
};
use anyhow::{bail, Context as _, Result};
use object::{
    elf::SHF_ALLOC, File, Object, ObjectKind, ObjectSection, ObjectSymbol, ReadRef, Relocation,
    RelocationKind, RelocationTarget, SectionFlags, SectionIndex, Symbol, SymbolKind,
};
use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Component, Path, PathBuf},
};

type Lines<'a> = Context<EndianSlice<'a, RunTimeEndian>>;

/// A frame to look up.
#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub struct Query {
    pub frame: Frame,
    /// Whether it is the address of an instruction, and not the return address that follows one.
    pub is_exact: bool,
}

/// A line in a function.
#[derive(Clone, PartialEq)]
pub struct Call {
    pub function: String,
    /// Relative to the kernel's tree, if it is in that.
    pub file: String,
    line: u32,
}

impl Call {
    /// Returns `file:line`.
    pub fn place(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }
}

/// Returns the calls at each frame that `file` leaves no doubt about, innermost first.
pub fn resolve<'data>(
    file: &File<'data, impl ReadRef<'data>>,
    queries: &BTreeSet<Query>,
) -> Result<BTreeMap<Query, Vec<Call>>> {
    let image = Image::new(file);
    let sections = DwarfSections::load(|id| image.debug_section(id))?;
    let endian = if file.is_little_endian() {
        RunTimeEndian::Little
    } else {
        RunTimeEndian::Big
    };
    let lines = Context::from_dwarf(sections.borrow(|section| EndianSlice::new(section, endian)))?;

    let mut resolved = BTreeMap::new();
    for query in queries {
        // A return address can belong to the next line, so look at the last byte of the call.
        let offset = (query.frame.offset).saturating_sub(u64::from(!query.is_exact));
        let mut answers = Vec::new();
        for start in image.starts(&query.frame) {
            answers.push(calls_at(&lines, start.wrapping_add(offset))?);
        }
        // Copies of a function from a header agree. Others of one name and length cannot be told
        // apart.
        answers.dedup();
        if let [calls] = answers.as_slice() {
            resolved.insert(query.clone(), calls.clone());
        }
    }
    Ok(resolved)
}

/// A file whose sections have been given addresses.
struct Image<'data, 'file, R: ReadRef<'data>> {
    file: &'file File<'data, R>,
    /// What to add to the symbols of each section. A linked file has none.
    bases: HashMap<SectionIndex, u64>,
    /// The address of each symbol that kallsyms has too, by section.
    boundaries: BTreeSet<(usize, u64)>,
    /// The symbols of code, by name.
    functions: HashMap<&'data str, Vec<Symbol<'data, 'file, R>>>,
}

impl<'data, 'file, R: ReadRef<'data>> Image<'data, 'file, R> {
    fn new(file: &'file File<'data, R>) -> Self {
        let mut image = Self {
            file,
            bases: HashMap::new(),
            boundaries: BTreeSet::new(),
            functions: HashMap::new(),
        };

        // DWARF readers take code at address 0 for code that the linker has discarded.
        let mut next: u64 = 1;
        for section in file.sections() {
            let is_loaded = matches!(section.flags(),
                SectionFlags::Elf { sh_flags } if sh_flags & u64::from(SHF_ALLOC) != 0);
            if is_loaded && file.kind() == ObjectKind::Relocatable {
                image.bases.insert(section.index(), next);
                next = next.saturating_add(section.size());
            }
        }

        for symbol in file.symbols() {
            let (Some(section), Ok(name)) = (symbol.section_index(), symbol.name()) else {
                continue;
            };
            // As in the kernel's `is_mapping_symbol`.
            let is_label = name.is_empty() || name.starts_with(".L") || name.starts_with('$');
            if !is_label && symbol.kind() != SymbolKind::Section {
                image.boundaries.insert((section.0, symbol.address()));
                image.functions.entry(name).or_default().push(symbol);
            }
        }
        image
    }

    fn address(&self, symbol: &Symbol<'data, 'file, R>) -> u64 {
        let section = symbol.section_index();
        let base = section.and_then(|section| self.bases.get(&section));
        symbol.address().wrapping_add(base.copied().unwrap_or(0))
    }

    /// Returns the address of each symbol that has the name and the length of `frame`.
    fn starts<'a>(
        &'a self,
        frame: &'a Frame,
    ) -> impl Iterator<Item = u64> + use<'a, 'data, 'file, R> {
        let named = self.functions.get(frame.symbol.as_str());
        let fitting = (named.into_iter().flatten()).filter(|symbol| self.fits(symbol, frame));
        fitting.map(|symbol| self.address(symbol))
    }

    fn fits(&self, symbol: &Symbol<'data, 'file, R>, frame: &Frame) -> bool {
        let Some(SectionIndex(section)) = symbol.section_index() else {
            return false;
        };
        let start = symbol.address();
        let mut later = self
            .boundaries
            .range((section, start)..=(section, u64::MAX));
        match later.nth(1) {
            Some((_, next)) => next - start == frame.length && frame.offset <= frame.length,
            // What follows the last symbol of a section is up to the loader.
            None => symbol.size() <= frame.length && frame.offset <= symbol.size(),
        }
    }

    /// Returns the contents of a section of DWARF, uncompressed and relocated.
    fn debug_section(&self, id: SectionId) -> Result<Cow<'data, [u8]>> {
        // These say where variables are. They are large, and lines do not need them.
        let is_needed = !matches!(id, SectionId::DebugLoc | SectionId::DebugLocLists);
        let Some(section) = self.file.section_by_name(id.name()).filter(|_| is_needed) else {
            return Ok(Cow::default());
        };
        let mut data = section.uncompressed_data()?;
        // A vmlinux keeps its relocations for KASLR, although they have been applied.
        if self.file.kind() == ObjectKind::Relocatable {
            for (offset, relocation) in section.relocations() {
                (self.relocate(data.to_mut(), offset, &relocation))
                    .with_context(|| format!("cannot relocate {}", id.name()))?;
            }
        }
        Ok(data)
    }

    fn relocate(&self, data: &mut [u8], offset: u64, relocation: &Relocation) -> Result<()> {
        let is_plain = relocation.kind() == RelocationKind::Absolute
            && !relocation.has_implicit_addend()
            && self.file.is_little_endian();
        let (true, RelocationTarget::Symbol(index)) = (is_plain, relocation.target()) else {
            bail!("{:?} is not supported", relocation.flags());
        };
        let symbol = self.file.symbol_by_index(index)?;
        let value = self.address(&symbol);
        let value = value.wrapping_add_signed(relocation.addend()).to_le_bytes();

        let size = usize::from(relocation.size() / 8);
        let rest = data.get_mut(usize::try_from(offset)?..);
        let field = rest.and_then(|rest| rest.get_mut(..size));
        let (field, value) = field.zip(value.get(..size)).context("it is cut short")?;
        field.copy_from_slice(value);
        Ok(())
    }
}

fn calls_at(lines: &Lines<'_>, address: u64) -> Result<Vec<Call>> {
    let tree = kernel_tree(lines, address).unwrap_or_default();
    let mut frames = lines.find_frames(address).skip_all_loads()?;
    let mut calls = Vec::new();
    while let Some(frame) = frames.next()? {
        let Some((file, line)) = frame.location.and_then(|place| place.file.zip(place.line)) else {
            // The lines of its callers would be taken for its own.
            return Ok(Vec::new());
        };
        let file = normalized(Path::new(file));
        let function = frame.function.as_ref().map(|name| name.raw_name());
        calls.push(Call {
            function: function.transpose()?.unwrap_or_default().into_owned(),
            file: (file.strip_prefix(&tree).unwrap_or(&file).display()).to_string(),
            line,
        });
    }
    Ok(calls)
}

/// Returns the top of the kernel's tree, as the code at `address` was compiled. Every file
/// includes headers from `include/linux` there.
fn kernel_tree(lines: &Lines<'_>, address: u64) -> Option<PathBuf> {
    let unit = lines.find_dwarf_and_unit(address).skip_all_loads()?;
    let compiled_in = unit.comp_dir.unwrap_or_default().to_string_lossy();
    let directories = unit.line_program.as_ref()?.header().include_directories();
    directories.iter().find_map(|directory| {
        let directory = unit.attr_string(*directory).ok()?.to_string_lossy();
        let path = normalized(&Path::new(&*compiled_in).join(&*directory));
        let tree = path.parent()?.parent()?;
        path.ends_with("include/linux").then(|| tree.to_owned())
    })
}

/// Removes `.` and `..` from a path of the machine that compiled the code.
fn normalized(path: &Path) -> PathBuf {
    let mut result = PathBuf::new();
    for component in path.components() {
        match component {
            Component::CurDir => (),
            Component::ParentDir if result.file_name().is_some() => {
                result.pop();
            }
            _ => result.push(component),
        }
    }
    result
}
