// SPDX-License-Identifier: GPL-2.0

//! Finds the debug information of the running kernel and its modules.

use super::dwarf::{self, Call, Query};
use anyhow::{ensure, Context, Result};
use object::{
    elf::{FileHeader64, ELF_NOTE_GNU, NT_GNU_BUILD_ID},
    read::elf::NoteIterator,
    NativeEndian, Object, ReadCache, ReadRef,
};
use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

/// The suffixes of compressed modules, and the programs that unpack them.
const COMPRESSORS: [(&str, &str); 3] = [("xz", "xz"), ("zst", "zstd"), ("gz", "gzip")];

/// The calls at each frame that could be resolved, innermost first.
type Resolved = BTreeMap<Query, Vec<Call>>;

pub struct Machine {
    /// The root of the file system.
    root: PathBuf,
    release: String,
    /// Files that the user has named.
    debug_files: Vec<PathBuf>,
}

impl Machine {
    /// Describes this machine, with `debug_files` beside what is installed.
    pub fn running(debug_files: &[PathBuf]) -> Result<Self> {
        for path in debug_files {
            let name = path.display();
            let file = fs::metadata(path).with_context(|| format!("cannot open {name}"))?;
            ensure!(file.is_file(), "{name} is neither a module nor a vmlinux");
        }
        Ok(Self::at(Path::new("/"), debug_files))
    }

    pub(super) fn at(root: &Path, debug_files: &[PathBuf]) -> Self {
        let release = fs::read_to_string(root.join("proc/sys/kernel/osrelease"));
        Self {
            root: root.to_owned(),
            release: release.unwrap_or_default().trim_end().to_owned(),
            debug_files: debug_files.to_vec(),
        }
    }

    pub fn release(&self) -> &str {
        &self.release
    }

    /// Names the distribution's package of the kernel's debug information.
    pub(super) fn debug_package(&self) -> String {
        let release = &self.release;
        let os_release = fs::read_to_string(self.root.join("etc/os-release")).unwrap_or_default();
        let ids = os_release.lines().filter(|line| line.starts_with("ID"));
        let ids: String = ids.collect();
        if ids.contains("ubuntu") {
            format!("linux-image-{release}-dbgsym")
        } else if ids.contains("debian") {
            format!("linux-image-{release}-dbg")
        } else {
            format!("the kernel's debuginfo package for {release}")
        }
    }

    /// Looks up `queries` in `module`, or in the kernel itself. Returns `None` if no file has
    /// the debug information of the loaded code.
    pub(super) fn resolve(
        &self,
        module: Option<&str>,
        queries: &BTreeSet<Query>,
    ) -> Result<Option<Resolved>> {
        let name = module.unwrap_or("vmlinux");
        let id = self.build_id(module);
        let id = id.with_context(|| format!("{name} is not loaded, or has no build ID"))?;

        let mut first_error = None;
        for path in self.candidates(module, &id) {
            match resolve_in(&path, &id, queries) {
                Ok(Some(resolved)) => return Ok(Some(resolved)),
                Ok(None) => (),
                Err(error) => {
                    first_error.get_or_insert(error.context(path.display().to_string()));
                }
            }
        }
        first_error.map_or(Ok(None), Err)
    }

    fn build_id(&self, module: Option<&str>) -> Option<Vec<u8>> {
        let path = match module {
            Some(module) => format!("sys/module/{module}/notes/.note.gnu.build-id"),
            None => "sys/kernel/notes".into(),
        };
        let bytes = fs::read(self.root.join(path)).ok()?;
        let notes = NoteIterator::<FileHeader64<NativeEndian>>::new(NativeEndian, 4, &bytes);
        let note = notes.ok()?.map_while(Result::ok).find(|note| {
            note.name() == ELF_NOTE_GNU && note.n_type(NativeEndian) == NT_GNU_BUILD_ID
        })?;
        Some(note.desc().to_vec())
    }

    /// Lists the files that may have the debug information.
    fn candidates(&self, module: Option<&str>, id: &[u8]) -> Vec<PathBuf> {
        let release = &self.release;
        let hex: Vec<_> = id.iter().map(|byte| format!("{byte:02x}")).collect();
        let hex = hex.concat();
        let (directory, rest) = hex.split_at_checked(2).unwrap_or_default();
        let mut paths = vec![format!("usr/lib/debug/.build-id/{directory}/{rest}.debug")];

        let modules = format!("lib/modules/{release}");
        if module.is_none() {
            paths.extend([
                format!("usr/lib/debug/boot/vmlinux-{release}"),
                format!("usr/lib/debug/{modules}/vmlinux"),
                format!("{modules}/build/vmlinux"),
                format!("boot/vmlinux-{release}"),
            ]);
        }
        for file in module.iter().flat_map(|module| self.installed(module)) {
            let stem = file.rsplit_once(".ko").map_or(&*file, |(stem, _)| stem);
            // `INSTALL_MOD_STRIP` leaves the module in the build tree as it was.
            let in_tree = stem.strip_prefix("kernel/").unwrap_or(stem);
            paths.extend([
                format!("usr/lib/debug/{modules}/{stem}.ko"),
                format!("usr/lib/debug/{modules}/{stem}.ko.debug"),
                format!("{modules}/build/{in_tree}.ko"),
                format!("{modules}/{file}"),
            ]);
        }

        let installed = paths.iter().map(|path| self.root.join(path));
        let all = self.debug_files.iter().cloned().chain(installed);
        all.filter(|path| path.is_file()).collect()
    }

    /// Returns the file that `modprobe` loads for `module`, relative to the kernel's directory.
    fn installed(&self, module: &str) -> Option<String> {
        let list = format!("lib/modules/{}/modules.dep", self.release);
        let list = fs::read_to_string(self.root.join(list)).ok()?;
        let mut files = list.lines().filter_map(|line| line.split(':').next());
        let file = files.find(|file| {
            let name = file.rsplit('/').next().unwrap_or_default();
            let stem = name.split('.').next().unwrap_or_default();
            stem.replace('-', "_") == module
        });
        file.map(str::to_owned)
    }
}

fn resolve_in(path: &Path, id: &[u8], queries: &BTreeSet<Query>) -> Result<Option<Resolved>> {
    let suffix = path.extension().and_then(OsStr::to_str);
    let compressor = COMPRESSORS.iter().find(|(known, _)| Some(*known) == suffix);
    let Some((_, program)) = compressor else {
        // A vmlinux is hundreds of megabytes, and its build ID may well be another.
        return resolve_data(&ReadCache::new(File::open(path)?), id, queries);
    };
    let unpack = Command::new(program).args(["-dc", "--"]).arg(path).output();
    let unpacked = unpack.with_context(|| format!("cannot run {program}"))?;
    ensure!(unpacked.status.success(), "{program} cannot unpack it");
    resolve_data(unpacked.stdout.as_slice(), id, queries)
}

fn resolve_data<'data>(
    data: impl ReadRef<'data>,
    id: &[u8],
    queries: &BTreeSet<Query>,
) -> Result<Option<Resolved>> {
    let file = object::File::parse(data)?;
    if file.build_id()? != Some(id) || !file.has_debug_symbols() {
        return Ok(None);
    }
    dwarf::resolve(&file, queries).map(Some)
}
